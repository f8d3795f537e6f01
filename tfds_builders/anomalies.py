"""Finds instances that are readable but implausible. A description completes "The split has …"."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from tfds_builders.builder import Instance, TaskBuilder
from tfds_builders.summaries import Anomalies, ImageSummary

# Masks may be stored at another resolution. This factor allows for the rounding of their sides.
_MAX_ASPECT_RATIO_FACTOR = 1.2
_POINT_MARGIN = 0.05  # Of the frame's side, in addition to one pixel.
_MAX_TARGET = 10  # In image sides.
_MAX_LABEL_SHARE = 0.95
# Fewer instances may have equal labels by chance.
_MIN_BINARY_LABEL_COUNT, _MIN_TARGET_COUNT = 8, 2

Size = tuple[int, int]  # Height and width.


def find_label_anomalies(builder: TaskBuilder, split: str) -> Anomalies:
  """Reads no image."""
  labels = [instance.label for instance in builder.instances[split]]
  anomalies = {
    f"targets more than {_MAX_TARGET} image sides from the image, as if in pixels": [
      index
      for index, label in enumerate(labels)
      if isinstance(label, tuple) and max(map(abs, label)) > _MAX_TARGET
    ]
  }
  ((mode, count),) = collections.Counter(labels).most_common(1)
  min_count = _MIN_TARGET_COUNT if isinstance(mode, tuple) else _MIN_BINARY_LABEL_COUNT
  is_constant = mode is not None and count >= min_count and count > _MAX_LABEL_SHARE * len(labels)
  if is_constant and not builder.is_truncated(split):  # The annotations may be sorted by label.
    anomalies["a constant label"] = [index for index, label in enumerate(labels) if label == mode]
  return {description: indices for description, indices in anomalies.items() if indices}


def find_image_anomalies(builder: TaskBuilder, split: str) -> Anomalies:
  """Requires `builder.prepare` or `builder.verify`."""
  instances, summaries = builder.instances[split], builder.get_summaries(split)
  sizes = {image: (summary.height, summary.width) for image, summary in summaries.items()}
  anomalies = collections.defaultdict(list)
  for index, instance in enumerate(instances):
    for description in _describe_geometry_anomalies(instance, sizes[instance.image]):
      anomalies[description].append(index)
  anomalies["questions repeated on a copy of the image"] = _find_repeats(instances, summaries)
  for found in (*(x.anomalies for x in summaries.values()), builder.find_anomalies(split, sizes)):
    for description, indices in found.items():
      anomalies[description] += indices
  return {description: sorted(indices) for description, indices in anomalies.items() if indices}


def find_copies(builder: TaskBuilder, split: str, content_hashes: set[int]) -> list[int]:
  """The indices of the instances whose image has one of `content_hashes`."""
  summaries = builder.get_summaries(split)
  return [
    index
    for index, instance in enumerate(builder.instances[split])
    if summaries[instance.image].content_hash in content_hashes
  ]


def _describe_geometry_anomalies(instance: Instance, image_size: Size) -> Iterator[str]:
  masks, points, frame = instance.masks, instance.points, instance.frame
  for mask in masks:
    if _has_other_aspect_ratio(mask[:2], image_size):
      yield "masks with another aspect ratio than their image"
      break
  if len(masks) == 2 and masks[0] == masks[1]:
    yield "identical red and green masks"
  if not points:
    return
  if frame and _has_other_aspect_ratio(frame, image_size):
    yield "points whose stated width and height have another aspect ratio than their image"
  height, width = frame or image_size
  if any(_is_outside(row, height) or _is_outside(column, width) for row, column in points):
    yield "points outside their image"
  if len(set(points)) < len(points):
    yield "identical points A and B"


def _has_other_aspect_ratio(size: Size, image_size: Size) -> bool:
  factor = size[0] * image_size[1] / (size[1] * image_size[0])
  return not 1 / _MAX_ASPECT_RATIO_FACTOR <= factor <= _MAX_ASPECT_RATIO_FACTOR


def _is_outside(coordinate: int, length: int) -> bool:
  return not -1 - _POINT_MARGIN * length <= coordinate <= (1 + _POINT_MARGIN) * length


def _find_repeats(
  instances: Sequence[Instance], summaries: Mapping[str, ImageSummary]
) -> list[int]:
  """Finds a placeholder that replaced many photos. One file for each mask of a photo is valid."""
  file_counts = collections.Counter(summary.content_hash for summary in summaries.values())
  first_images: dict[object, str] = {}
  return [
    index
    for index, x in enumerate(instances)
    if file_counts[content_hash := summaries[x.image].content_hash] > 1
    and first_images.setdefault((content_hash, x.masks, x.points), x.image) != x.image
  ]
