"""Records whose instances are masks."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from tfds_builders.builder import Instance, TaskBuilder, per_instance
from tfds_builders.errors import InputError
from tfds_builders.masks import Mask, decode_runs
from tfds_builders.summaries import Anomalies

_DECODE_BATCH_SIZE = 64  # Bounds the padding: `decode_runs` pads each mask to the longest.


def masks_of(record: Mapping[str, Any]) -> list[list[Mask]]:
  """The red and green masks of each instance in a record, as far as the task has them."""
  sizes = np.asarray(record.get("mask_size", ())).tolist()
  return [
    [Mask(height, width, counts) for (height, width), counts in zip(*instance, strict=True)]
    for instance in zip(sizes, record.get("mask_counts", ()), strict=True)
  ]


def select_instance(record: Mapping[str, Any], index: int) -> dict[str, Any]:
  """Returns the masks of one instance, as a record that `masks_of` reads."""
  return {key: record[key][index : index + 1] for key in ("mask_size", "mask_counts")}


class RegionBuilder(TaskBuilder):
  """A task that asks about a red region, or about a red and a green one."""

  COLOURS: ClassVar[tuple[str, ...]] = ("red", "green")

  def _masks(self, entry: Mapping[str, Any]) -> tuple[Mask, ...]:
    return tuple([Mask.from_annotation(entry[f"{colour}_obj_mask"]) for colour in self.COLOURS])

  def _features(self) -> dict[str, Any]:
    return super()._features() | {
      "mask_size": per_instance(np.int64, len(self.COLOURS), 2),
      "mask_counts": per_instance(np.bytes_, len(self.COLOURS)),
    }

  def _record(self, image: str, instances: Sequence[Instance]) -> dict[str, Any]:
    masks = [instance.masks for instance in instances]
    return super()._record(image, instances) | {
      "mask_size": [[(mask.height, mask.width) for mask in each] for each in masks],
      "mask_counts": [[mask.counts for mask in each] for each in masks],
    }

  def _inspect_record(self, record: Mapping[str, Any], instances: Sequence[Instance]) -> Anomalies:
    masks, areas = [mask for instance in instances for mask in instance.masks], []
    try:
      for batch in itertools.batched(masks, _DECODE_BATCH_SIZE):
        areas += decode_runs(batch)[:, 1::2].sum(axis=1).tolist()
    except ValueError as error:
      path = self.folder.join(instances[0].image)
      raise InputError(f"A mask of {path} is damaged: {error}.") from error
    indices = {record["position"][i // len(self.COLOURS)] for i, x in enumerate(areas) if not x}
    return {"empty masks": sorted(indices)} if indices else {}
