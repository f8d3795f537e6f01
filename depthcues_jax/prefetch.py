"""Downloads a job's data and weights in advance, for compute nodes without a network."""

import functools
from collections.abc import Callable

from depthcues_jax import data, storage
from depthcues_jax.backbones.loading import download_weights
from depthcues_jax.job_data import list_required_splits
from depthcues_jax.progress import say
from depthcues_jax.settings import DEMO_DATA, Settings
from depthcues_jax.tasks import TASKS
from tfds_builders.errors import InputError


def download_inputs(settings: Settings) -> None:
  """Tries every task and backbone, and then raises one `InputError` for all that failed."""
  steps: dict[str, Callable[[], object]] = {}
  if settings.data_dir != DEMO_DATA:
    for task, splits in list_required_splits(settings.tasks, settings).items():
      steps[f"the data of {task}"] = functools.partial(_download_task, task, splits, settings)
  for backbone in settings.backbone:
    name = backbone if isinstance(backbone, str) else backbone.name
    steps[f"the weights of {name}"] = functools.partial(download_weights, backbone)
  failures = []
  with storage.claim(settings.cache_dir):
    for description, download in steps.items():
      try:
        download()
        say(f"Ready: {description}")
      except (InputError, OSError) as error:
        failures.append(f"Cannot get {description}. {error}")
  if failures:
    raise InputError("\n".join(failures))


def _download_task(task: str, splits: tuple[str, ...], settings: Settings) -> None:
  """A builder downloads what it lacks, and checks that every annotated file exists."""
  for split in splits:
    data.open_builder(TASKS[task], split, settings)
