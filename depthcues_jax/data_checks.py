"""Refuses a split of which a large share is anomalous, and prints and counts other anomalies."""

from collections.abc import Iterable, Mapping

from depthcues_jax.progress import say
from tfds_builders import TaskBuilder, anomalies
from tfds_builders.errors import InputError, first_few
from tfds_builders.summaries import Anomalies

AnomalyCounts = dict[str, int]  # The number of affected instances, by description.

_MAX_SHARE = 0.25  # Of a split's instances, for each anomaly.
# What `limit` keeps is no random sample: a few odd images may hold most of its instances.
_MIN_IMAGE_COUNT_IF_TRUNCATED = 10


def check_split(builder: TaskBuilder, *, images: bool = True) -> AnomalyCounts:
  """Checks a builder's only split. `images` requires that it was prepared or verified."""
  (split,) = builder.instances
  found = anomalies.find_label_anomalies(builder, split)
  if images:
    found |= anomalies.find_image_anomalies(builder, split)
  return _report_anomalies(builder, found, "Correct those files, or download them again.")


def check_overlaps(
  builders: Mapping[str, TaskBuilder], tuning_builders: Mapping[str, TaskBuilder]
) -> dict[str, AnomalyCounts]:
  """Finds images that occur in two splits, and returns the counts by split.

  Args:
    builders: One task's, by split.
    tuning_builders: Those of the training splits of other tasks that are fine-tuned on, by task.
  """
  train, val, test = builders["train"], builders["val"], builders.get("test")
  counts = {"val": _check_copies(val, "training images", [train])}
  if test:
    counts["test"] = _check_copies(
      test, "training images", [train], "Remove them from one of the two splits."
    )
    counts["test"] |= _check_copies(test, "validation images", [val])
    cues = [cue for cue, source in tuning_builders.items() if _find_copies(test, [source])]
    advice = f"Remove the cues that have them from tune_on: {', '.join(cues)}."
    sources = [tuning_builders[cue] for cue in cues]
    counts["test"] |= _check_copies(test, "fine-tuning images", sources, advice)
  return counts


def _check_copies(
  builder: TaskBuilder, source_name: str, sources: Iterable[TaskBuilder], advice: str | None = None
) -> AnomalyCounts:
  indices = _find_copies(builder, sources)
  return _report_anomalies(
    builder, {f"copies of {source_name}": indices} if indices else {}, advice
  )


def _find_copies(builder: TaskBuilder, sources: Iterable[TaskBuilder]) -> list[int]:
  (split,) = builder.instances
  content_hashes = {
    summary.content_hash
    for source in sources
    for source_split in source.instances
    for summary in source.get_summaries(source_split).values()
  }
  return anomalies.find_copies(builder, split, content_hashes) if content_hashes else []


def _report_anomalies(builder: TaskBuilder, found: Anomalies, advice: str | None) -> AnomalyCounts:
  """`advice` ends the error message. Without it, no share is refused."""
  ((split, instances),) = builder.instances.items()
  min_image_count = _MIN_IMAGE_COUNT_IF_TRUNCATED if builder.is_truncated(split) else 1
  errors = []
  for description, indices in found.items():
    images = list(dict.fromkeys(instances[index].image for index in indices))
    message = (
      f"The {split} split of {builder.folder.path} has {description}, in {len(indices):,} of"
      f" {len(instances):,} examples: {first_few(images)}."
    )
    if advice and len(indices) > _MAX_SHARE * len(instances) and len(images) >= min_image_count:
      errors.append(message)
    else:
      say(message)
  if errors:
    raise InputError(f"{' '.join(errors)} The limit is {_MAX_SHARE:.0%} of a split. {advice}")
  return {description: len(indices) for description, indices in found.items()}
