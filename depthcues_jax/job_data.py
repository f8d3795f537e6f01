"""All the splits of a job. Only the first host reads `data_dir`; the others get its records."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from depthcues_jax import data, data_checks, hosts
from depthcues_jax.progress import say
from depthcues_jax.settings import Settings
from depthcues_jax.tasks import TASKS
from depthcues_jax.tuning.recipes import TUNING_SPLITS
from tfds_builders import SPLITS, TaskBuilder
from tfds_builders.errors import ManualDownloadError

# Both are by task, then by split.
Builders = Mapping[str, Mapping[str, TaskBuilder]]
Splits = Mapping[str, Mapping[str, data.Split]]
Skipped = dict[str, str]  # The reason for each task.


def list_required_splits(probed: Sequence[str], settings: Settings) -> dict[str, tuple[str, ...]]:
  """By task. A cue that is only fine-tuned on needs no test split."""
  tasks = [*probed, *(settings.tune_on or ())]
  return {task: SPLITS if task in probed else TUNING_SPLITS for task in tasks}


def open_builders(probed: Sequence[str], settings: Settings) -> tuple[Builders, Skipped]:
  """Checks all the annotations. Tasks that await a manual download are skipped, if not all do."""
  builders, skipped, tuned = {}, {}, settings.tune_on or ()
  for task, names in list_required_splits(probed, settings).items():
    try:
      builders[task] = {name: data.open_builder(TASKS[task], name, settings) for name in names}
    except ManualDownloadError as error:
      if task in tuned:  # Skipping it would give another adapter.
        raise ManualDownloadError(f"{error} Or leave {task} out of tune_on.") from error
      skipped[task] = str(error)
  if probed and len(skipped) == len(probed):
    raise ManualDownloadError(" ".join(skipped.values()))
  for name, reason in skipped.items():
    say(f"Skipping {name}. {reason}")
  return builders, skipped


def verify_splits(builders: Builders, settings: Settings) -> None:
  """Raises what `load_splits` would, and writes no records."""
  for task, splits in builders.items():
    for builder in splits.values():
      data.verify(TASKS[task], builder)
  for task in builders:
    _check_overlaps(task, builders, settings)


def load_splits(
  probed: Sequence[str],
  settings: Settings,
  needed: Collection[str],
  approve: Callable[[Builders], object],
) -> tuple[Splits, Skipped]:
  """`approve` comes before any records are built. Those of `needed` tasks are checked in full."""

  def on_leader() -> tuple[Any, Skipped]:
    builders, skipped = open_builders(probed, settings)
    approve(builders)
    loaded = {
      task: {
        name: data.load_split(TASKS[task], builder, settings, thoroughly=task in needed)
        for name, builder in splits.items()
      }
      for task, splits in builders.items()
    }
    for task, splits in loaded.items():
      for name, counts in _check_overlaps(task, builders, settings).items():
        splits[name] = dataclasses.replace(splits[name], anomalies=splits[name].anomalies | counts)
    return {task: [x.to_plain() for x in loaded[task].values()] for task in loaded}, skipped

  described, skipped = hosts.from_leader(on_leader)
  splits = {
    task: {each["name"]: data.Split.from_plain(each, settings) for each in parts}
    for task, parts in described.items()
  }
  in_use = [split for task in splits if task in needed for split in splits[task].values()]
  hosts.everywhere(lambda: [split.records.source for split in in_use])
  return splits, skipped


def _check_overlaps(
  task: str, builders: Builders, settings: Settings
) -> dict[str, data_checks.AnomalyCounts]:
  other_cues = {cue: builders[cue]["train"] for cue in settings.tune_on or () if cue != task}
  return data_checks.check_overlaps(builders[task], other_cues)
