"""One split's tokens in buffers, advanced in place from one candidate layer to the next."""

import functools
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from depthcues_jax import hardware, hosts
from depthcues_jax.buffers import Buffer, DeviceBuffer, HostBuffer, Layout
from depthcues_jax.data import Split
from depthcues_jax.extraction import Extractor
from depthcues_jax.image_loading import Pass, list_passes
from depthcues_jax.planning import Plan
from depthcues_jax.workload import Workload

Arrays = Mapping[
  Any, jax.Array
]  # One batch. Tokens are keyed by their layer, and the rest by name.


class HiddenStates:
  """Each host computes and holds a contiguous range of the split's images."""

  def __init__(
    self,
    extractor: Extractor,
    split: Split,
    workload: Workload,
    plan: Plan,
    temporary_directory: pathlib.Path,
  ) -> None:
    self._extractor, self._split, self._workload, self._plan = extractor, split, workload, plan
    self._directory = temporary_directory
    self._passes, self.layout = _distribute_passes(split, extractor)
    self.tokens: dict[int, Buffer] = {}  # The latest layer, and any that is retained.
    self._carry: dict[str, Buffer] = {}  # What else is needed to compute the next layer.
    self._layer: int | None = None

  def extract_all(self, count_images: Callable[[int], object]) -> None:
    """Fills a buffer for every layer, in one pass."""
    layers = self._workload.layers
    self.tokens = {layer: self._allocate_tokens(layer) for layer in layers}
    compute = functools.partial(self._extractor.compute_tokens, layers)
    self._store_batches(self._load_images(layers), compute, count_images)

  def advance_to_layer(
    self, layer: int, retained: int | None, count_images: Callable[[int], object]
  ) -> None:
    """Replaces the latest layer with `layer`, and keeps the layer `retained` if it is held."""
    start, self._layer, source = self._layer, layer, self._plan.resumes_from or "files"
    inputs: dict[str, Buffer] = dict(self._carry)
    if source == "hidden state" and start is not None:
      inputs["tokens"] = self.tokens[start]
    reusable = None if start == retained else inputs.get("tokens")
    # Before anything is allocated, so that a layer that is no longer needed is freed first.
    self.tokens = {k: buffer for k, buffer in self.tokens.items() if k == retained}
    self.tokens[layer] = self._allocate_tokens(layer, reusable)
    self._carry = {
      name: self._allocate(row, self._plan.carry_location, inputs.get(name))
      for name, row in self._workload.get_carry_rows(layer, source).items()
    }

    def compute(batch: Arrays) -> tuple[Arrays, jax.Array]:
      if source == "hidden state":
        return self._extractor.advance_batch(start, layer, batch)
      tokens, finite = self._extractor.compute_tokens((layer,), batch)
      return {**tokens, **(batch if start is None else {})}, finite

    batches = self._read_batches(inputs) if inputs else self._load_images((layer,))
    self._store_batches(batches, compute, count_images)

  def _allocate_tokens(self, layer: int, reusable: Buffer | None = None) -> Buffer:
    return self._allocate(self._workload.token_rows[layer], self._plan.location, reusable)

  def _allocate(self, row: jax.ShapeDtypeStruct, location: str, reusable: Buffer | None) -> Buffer:
    if reusable is not None and reusable.row == row:
      return reusable
    if location == "device":
      return DeviceBuffer(self.layout, row)
    return HostBuffer(self.layout, row, self._directory if location == "disk" else None)

  def _load_images(self, layers: tuple[int, ...]) -> Iterable[Arrays]:
    return self._extractor.load_batches(self._split, self._passes, layers)

  def _read_batches(self, buffers: Mapping[str, Buffer]) -> Iterable[Arrays]:
    def read_batch(index: int) -> Arrays:
      return {name: buffer.read_batch(index) for name, buffer in buffers.items()}

    batch_count = -(-len(self._passes) // self.layout.batch_size)
    return hardware.map_ahead(read_batch, range(batch_count), workers=1)

  def _store_batches(
    self,
    batches: Iterable[Arrays],
    compute: Callable[[Arrays], tuple[Arrays, jax.Array]],
    count_images: Callable[[int], object],
  ) -> None:
    outputs: dict[Any, Buffer] = {**self.tokens, **self._carry}

    def store_batch(index: int, passes: Any, batch: Arrays) -> tuple[None, jax.Array]:
      arrays, finite = compute(batch)
      finite.block_until_ready()  # A pending write would delay the reads of the next batches.
      for key in outputs.keys() & arrays.keys():
        outputs[key].write_batch(index, arrays[key])
      count_images(len(passes))
      return None, finite

    for _ in self._extractor.map_batches(store_batch, self._split, self._passes, batches):
      pass


def _distribute_passes(split: Split, extractor: Extractor) -> tuple[list[Pass], Layout]:
  """Returns this host's passes. All the passes of an image are on one host, which decodes it."""
  passes = list_passes(split, per_instance=extractor.has_pass_per_instance)
  by_host: list[list[Pass]] = [[] for _ in range(hosts.count())]
  for each in passes:
    by_host[each.record * hosts.count() // len(split.positions)].append(each)
  owners, items = np.empty((2, split.row_count), np.int32)
  for host, host_passes in enumerate(by_host):
    rows = [row for each in host_passes for row in each.rows]
    owners[rows], items[rows] = (
      host,
      [item for item, each in enumerate(host_passes) for _ in each.rows],
    )
  return by_host[hosts.index()], Layout(hardware.global_mesh(), extractor.batch_size, owners, items)
