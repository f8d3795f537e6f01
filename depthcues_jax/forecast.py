"""Works out from shapes alone what a job will need, and refuses one that the disk cannot hold."""

import collections
import dataclasses
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from depthcues_jax import data, storage
from depthcues_jax.experiments import Experiment
from depthcues_jax.hardware import MemoryBudget
from depthcues_jax.job_data import Builders
from depthcues_jax.planning import Plan, plan_features
from depthcues_jax.progress import gigabytes
from depthcues_jax.settings import Settings
from depthcues_jax.store import FeatureStore
from depthcues_jax.tasks import TASKS
from depthcues_jax.tuning.tuner import Tuner
from depthcues_jax.workload import SplitSize, Workload, count_bytes
from tfds_builders.errors import InputError
from tfds_builders.paths import is_remote

# A checkpoint has Adam's two moments and the best weights too, and is written beside the last.
_CHECKPOINT_COPIES = 2 * 4
_CSV_ROW_BYTES = 100


class Need(NamedTuple):
  """What one experiment takes at most, that is, if none of its features are stored yet."""

  backbone: str
  task: str
  passes: int
  memory: int  # Bytes of weights and of resident features.
  disk: int  # Bytes of stored features.
  note: str
  decodes: int
  location: str


@dataclasses.dataclass(frozen=True)
class Forecast:
  needs: list[Need]
  record_bytes: int  # Of those that are not built yet.
  result_bytes: int


def forecast(
  tuners: Sequence[Tuner],
  experiments: Sequence[Experiment],
  builders: Builders,
  settings: Settings,
  workdir: pathlib.Path | None,
  memory: MemoryBudget,
) -> Forecast:
  """Raises `InputError` if the files do not fit, or tokens that are slow to recompute."""
  store = FeatureStore(settings.cache_dir / "features", settings.cache_limit)
  sized = [_Sized(each, builders) for each in experiments if each.extractor]
  records = sum(each.bytes_to_write() for splits in builders.values() for each in splits.values())
  vectors = sum(sum(x.workload.layer_bytes) for x in sized if not x.workload.readout.bulky)
  checkpoint = _CHECKPOINT_COPIES * max((each.training_bytes for each in sized), default=0)
  results = sum(each.result_bytes for each in sized)

  stored = sum(storage.sizes(store.root).values()) if experiments else 0
  # What is stored may be these very features, or else tokens that can be evicted for them.
  wanted = [
    ("records", storage.local_twin(settings.cache_dir), records),
    ("features", settings.cache_dir, max(vectors - stored, 0)),
    ("checkpoints", settings.cache_dir, checkpoint),
    *([("results", workdir, results)] if workdir else []),
  ]
  _check_disks(wanted)
  tuned = [
    x.get_workload({cue: _measure_builders(cue, builders) for cue in x.cues}) for x in tuners
  ]
  if not tuned and not sized:
    return Forecast([], records, results)
  budget = store.get_budget(memory, reserved=records + vectors)
  cached_bytes = store.count_token_bytes()

  def plan_need(workload: Workload, decodes_images: bool = True) -> Need:
    # If the cache may hold these very tokens, only the task can tell whether to refuse.
    may_recompute = settings.recompute or cached_bytes >= sum(workload.layer_bytes)
    need = _create_need(workload, plan_features(workload, budget, may_recompute))
    return need if decodes_images else need._replace(passes=0, decodes=0)

  needs = [*map(plan_need, tuned), *(plan_need(x.workload, x.decodes_images) for x in sized)]
  return Forecast(needs, records, results)


def _measure_builders(task: str, builders: Builders) -> dict[str, SplitSize]:
  return {
    name: SplitSize.from_positions(
      builder.instances_by_image(name).values(), len(data.views_of(TASKS[task], name))
    )
    for name, builder in builders[task].items()
  }


def _create_need(workload: Workload, plan: Plan) -> Need:
  return Need(
    backbone=workload.backbone.name,
    task=workload.name,
    passes=plan.count_passes(workload),
    memory=plan.memory_bytes + count_bytes(workload.backbone.params),
    disk=plan.disk_bytes,
    note=plan.describe(),
    decodes=plan.count_decodes(workload),
    location=plan.location,
  )


def _check_disks(wanted: Sequence[tuple[str, pathlib.Path, int]]) -> None:
  by_disk = collections.defaultdict(list)
  for kind, folder, size in wanted:
    if size and not is_remote(folder):
      by_disk[storage.nearest_existing(folder).stat().st_dev].append((kind, folder, size))
  for parts in by_disk.values():
    folder, total = parts[0][1], sum(size for _, _, size in parts)
    if total > (free := storage.free_bytes(folder)):
      listed = ", ".join(f"{gigabytes(size)} of {kind}" for kind, _, size in parts)
      raise InputError(
        f"This job needs {gigabytes(total)} on the disk of {folder}, which has {gigabytes(free)}"
        f" free: {listed}. Free some with the command `cache`, or choose another folder."
      )


class _Sized:
  """An experiment, and the sizes that follow from its annotations."""

  def __init__(self, experiment: Experiment, builders: Builders) -> None:
    task, seed_count = experiment.task, len(experiment.settings.seeds)
    sizes = _measure_builders(task.name, builders)
    self.workload = experiment.get_workload(sizes)
    self.decodes_images = bool(experiment.extractor and experiment.extractor.DECODES_IMAGES)

    def probe_and_answer(stored: dict[str, jax.Array]) -> tuple[jax.Array, object]:
      batch = {name: row[None] for name, row in stored.items()}
      inputs = task.readout.probe_input(batch, np.ones(1, bool), "standard")
      return task.probe.init_with_output(jax.random.key(0), inputs)

    shapes = [jax.eval_shape(probe_and_answer, x) for x in self.workload.feature_rows.values()]
    answer, probe = (max(map(count_bytes, each)) for each in zip(*shapes, strict=True))
    self.training_bytes = probe * (len(shapes) * (seed_count + 1) if task.augmented else seed_count)
    answers = seed_count * sizes["test"].example_count * (answer + _CSV_ROW_BYTES)
    self.result_bytes = len(experiment.members) * (seed_count * probe + answers)
