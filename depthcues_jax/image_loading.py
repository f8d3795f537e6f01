"""Decodes a split's images on the host's threads, and puts them on the devices in batches."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from depthcues_jax import device_resize, hardware
from depthcues_jax.augmentation import Augmentation
from depthcues_jax.data import Split, View
from depthcues_jax.execution import CostMeter
from depthcues_jax.preprocessing import Preprocessing
from depthcues_jax.readouts import Record
from tfds_builders.regions import select_instance

_MAX_DECODE_THREADS = 48  # More would only contend for the GIL.
_MAX_UPLOADS = 5  # Each holds a batch of full-size images.


class Pass(NamedTuple):
  """One forward pass of an image, and the rows that its instances fill."""

  record: int
  view: View
  rows: Sequence[int]
  augmentation: Augmentation | None = None
  slot: int | None = None  # Set if the pass is for only one of the image's instances.


def list_passes(split: Split, *, per_instance: bool = False) -> list[Pass]:
  """An image's passes are adjacent, so that they share one decode."""
  count = len(split.views)
  passes = [
    Pass(record, view, [position * count + offset for position in positions])
    for record, positions in enumerate(split.positions)
    for offset, view in enumerate(split.views)
  ]
  if per_instance:
    return [x._replace(rows=[row], slot=slot) for x in passes for slot, row in enumerate(x.rows)]
  return passes


@dataclasses.dataclass(frozen=True)
class ImageLoader:
  """`compute_queries` gives the readout's input for a batch of records."""

  preprocessing: Preprocessing
  compute_queries: Callable[[Sequence[Record]], dict[str, np.ndarray]]
  mesh: Mesh
  batch_size: int
  cost: CostMeter

  def load_batches(self, split: Split, passes: Sequence[Pass]) -> Iterator[dict[str, Any]]:
    """Yields "pixels", "queries" and, if augmented, "augmentation" and "depth", padded with 0."""
    by_record = [list(x) for _, x in itertools.groupby(passes, operator.attrgetter("record"))]
    cores = min(hardware.core_count(), _MAX_DECODE_THREADS)
    decoded = (
      grain.MapDataset.source(by_record)
      .map(functools.partial(self._decode_record, split))
      .to_iter_dataset(grain.ReadOptions(cores, prefetch_buffer_size=4 * self.batch_size + cores))
    )
    examples = itertools.chain.from_iterable(decoded if passes else ())
    batches = itertools.batched(examples, self.batch_size)
    # Full-size images take longer to copy than the first blocks take to run.
    return hardware.map_ahead(
      self._upload_batch, batches, workers=min(-(-cores // 3), _MAX_UPLOADS)
    )

  @functools.cached_property
  def _resizes_on_device(self) -> bool:
    return hardware.on_accelerator() and device_resize.supports(self.preprocessing)

  def _decode_record(self, split: Split, passes: Sequence[Pass]) -> list[dict[str, Any]]:
    record = split.records[passes[0].record]
    name = f"{record['file'].decode()} of the {split.name} split"
    if self._resizes_on_device:
      pixels = device_resize.decode_unresized(self.preprocessing, record["image"], name)
    else:
      pixels = self.preprocessing.decode(record["image"], name)
    self.cost.add_counts(decodes=1)

    def create_example(each: Pass) -> dict[str, Any]:
      example = {"pixels": pixels, "view": each.view, "record": record}
      if each.slot is not None:
        example["record"] = select_instance(record, each.slot)
      if each.augmentation:
        example["augmentation"] = each.augmentation
        example["depth"] = each.augmentation.apply_to_depth(split.labels.of_record(record))
      return example

    return list(map(create_example, passes))

  def _upload_batch(self, examples: Sequence[dict[str, Any]]) -> dict[str, Any]:
    images, views, records = ([x.pop(k) for x in examples] for k in ("pixels", "view", "record"))
    batch = jax.tree.map(lambda *each: self._stack_padded(each), *examples)
    batch["queries"] = self.compute_queries(records + [{}] * (self.batch_size - len(records)))
    sharding = hardware.split_by_rows(self.mesh)
    if not self._resizes_on_device:
      mirrored = [image[::y, ::x] for image, (x, y) in zip(images, views, strict=True)]
      return jax.device_put(batch | {"pixels": self._stack_padded(mirrored)}, sharding)
    canvas = device_resize.stack_images(self.preprocessing, images, self.batch_size)
    batch, *inputs = jax.device_put((batch, canvas, self._stack_padded(views) < 0), sharding)
    return batch | {"pixels": _resize_and_mirror(self.mesh, *inputs)}

  def _stack_padded(self, arrays: Sequence[Any]) -> np.ndarray:
    """Zeros make a black image without instances."""
    padding = [np.zeros_like(arrays[0])] * (self.batch_size - len(arrays))
    return np.stack([*arrays, *padding])


@functools.partial(jax.jit, static_argnums=0)
def _resize_and_mirror(mesh: Mesh, canvas: Any, is_mirrored: jax.Array) -> jax.Array:
  """`is_mirrored` [B, 2] is for the x and y axes."""

  def process_shard(canvas: Any, is_mirrored: jax.Array) -> jax.Array:
    pixels = device_resize.resize_batch(canvas)
    for column, axis in ((0, 2), (1, 1)):
      pixels = jnp.where(is_mirrored[:, column, None, None, None], jnp.flip(pixels, axis), pixels)
    return pixels

  return hardware.map_shards(process_shard, mesh)(canvas, is_mirrored)
