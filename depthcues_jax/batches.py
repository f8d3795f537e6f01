"""Feeds features to the compiled training loop, a chunk of many steps at a time."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from depthcues_jax import hardware
from depthcues_jax.augmentation import Augmentation
from depthcues_jax.buffers import DeviceBuffer, DeviceRows, HostBuffer, Layout
from depthcues_jax.chunks import Table
from depthcues_jax.data import Split
from depthcues_jax.extraction import Extractor
from depthcues_jax.image_loading import Pass
from depthcues_jax.selection import Selection
from depthcues_jax.workload import count_bytes

# Of streamed features in a chunk. Three chunks can be in memory at once.
_CHUNK_BYTES = 128 * 2**20


class Steps(NamedTuple):
  """Batches, as arrays [steps, batch, ...], or [steps, seeds, batch, ...] if each seed has its own.

  The last one may end in padding.
  """

  lookup: np.ndarray  # Into the chunk's table.
  rows: np.ndarray  # Of the split, which identify the examples.
  valid: np.ndarray
  labels: Any


class Chunk(NamedTuple):
  table: Table  # On the devices: the whole split if it is resident, or else the rows needed.
  steps: Steps

  def select(self, step: Steps, mesh: Mesh | None = None) -> dict[str, Selection]:
    """The stored features of one step's batch."""
    return {name: Selection(jnp.asarray(x), step.lookup, mesh) for name, x in self.table.items()}


Epoch = Iterator[Sequence[Chunk]]  # Each chunk comes once for each of a source's layers.


def pad_into_batches(rows: np.ndarray, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
  """Gives rows and their validity, both [steps, batch]. Padding repeats the last row."""
  padded = np.pad(rows, (0, -len(rows) % batch_size), "edge").astype(np.int32)
  valid = np.arange(len(padded)) < len(rows)
  return padded.reshape(-1, batch_size), valid.reshape(-1, batch_size)


def _shuffled_rows(split: Split, seed: int, epoch: int) -> np.ndarray:
  """Every example once, in a random order and a random one of its views."""
  rng = np.random.default_rng([seed, epoch])
  count, views = len(split), len(split.views)
  return rng.permutation(np.arange(count) * views + rng.integers(views, size=count))


class BatchSource:
  """One layer of one split, either resident on a mesh or streamed to it.

  If the mesh spans several hosts, each reads only its share of the rows.
  """

  def __init__(self, table: Table, split: Split, mesh: Mesh, *, upload: bool = False) -> None:
    """With `upload`, a table that is not on the devices is put there whole."""
    self.split, self.mesh = split, mesh
    self._targets = split.targets()
    self.blank_row: Table = {k: np.zeros((1, *x.shape[1:]), x.dtype) for k, x in table.items()}
    self._table = _upload_table(table, mesh) if upload else table
    self._offsets: np.ndarray | None = None

  def with_offsets(self, offsets: Sequence[int]) -> "BatchSource":
    """For a resident table of several layers in turn: probe i reads from row `offsets[i]` on."""
    source = copy.copy(self)
    source._offsets = np.array(offsets)[None, :, None]
    return source

  def shuffled(self, batch_size: int, seeds: Sequence[int], epoch: int, start: int = 0) -> Epoch:
    """The chunks from step `start` on. Several seeds get an order each, in a resident table."""
    orders = [_shuffled_rows(self.split, seed, epoch)[start * batch_size :] for seed in seeds]
    return zip(self._chunks(orders, batch_size))

  def in_order(self, batch_size: int) -> Iterator[Chunk]:
    count = 1 if self._offsets is None else self._offsets.size
    return self._chunks([np.arange(self.split.row_count)] * count, batch_size)

  def _chunks(self, orders: Sequence[np.ndarray], batch_size: int) -> Iterator[Chunk]:
    padded = [pad_into_batches(order, batch_size) for order in orders]
    rows, valid = padded[0]
    if len(orders) > 1 or self._offsets is not None:
      rows, valid = (np.stack(arrays, axis=1) for arrays in zip(*padded, strict=True))
    first = next(iter(self._table.values()))
    is_resident = isinstance(first, DeviceRows)
    row_bytes = count_bytes([self._targets[np.arange(1)], () if is_resident else self.blank_row])
    length = max(_CHUNK_BYTES // (rows[0].size * row_bytes), 1)

    def load_chunk(start: int) -> Chunk:
      part = rows[start : start + length]
      if is_resident:
        table = {name: x.array for name, x in self._table.items()}
        lookup = first.indices[part if self._offsets is None else part + self._offsets]
      else:
        table, lookup = _upload_chunk(self._table, part, self.mesh)
      return Chunk(table, Steps(lookup, part, valid[start : start + length], self._targets[part]))

    if len(rows) <= length:
      return iter([load_chunk(0)])
    return hardware.map_ahead(load_chunk, range(0, len(rows), length), workers=1)


def _upload_table(table: Table, mesh: Mesh) -> Table:
  """A batch at a time, so that no host holds a second copy."""
  row_count, device_count = next(iter(table.values())).shape[0], len(mesh.local_devices)
  batch_count = -(-count_bytes(table) // (_CHUNK_BYTES * mesh.size))
  batch_size = device_count * -(-row_count // (batch_count * mesh.size))
  owners, items = np.divmod(np.arange(row_count), batch_count * batch_size)
  layout = Layout(mesh, batch_size, owners, items)
  first_row = batch_count * batch_size * jax.process_index() * mesh.is_multi_process

  def upload_array(array: Any) -> DeviceRows:
    def load_batch(index: int) -> jax.Array:
      rows = (first_row + index * batch_size + np.arange(batch_size)).clip(max=row_count - 1)
      return jax.device_put(array[rows], hardware.split_by_rows(layout.local_mesh))

    batches = hardware.map_ahead(load_batch, range(layout.batch_count), workers=1)
    if layout.batch_count == 1:
      return DeviceRows(hardware.join_shards(next(batches), mesh), np.arange(row_count, dtype="i"))
    buffer = DeviceBuffer(layout, jax.ShapeDtypeStruct(array.shape[1:], array.dtype))
    for index, batch in enumerate(batches):
      buffer.write_batch(index, batch)
    return buffer.get_rows()

  return {name: upload_array(array) for name, array in table.items()}


def _upload_chunk(table: Table, rows: np.ndarray, mesh: Mesh) -> tuple[Table, np.ndarray]:
  """Returns the rows on the devices, and their indices there. Any thread may call it."""
  flat, first = rows.ravel(), next(iter(table.values()))
  if not (isinstance(first, HostBuffer) and mesh.is_multi_process):
    padded = np.pad(flat, (0, -len(flat) % mesh.size), "edge")
    lookup = np.arange(rows.size)
  else:  # Each host uploads the rows that it holds. Rounding their number limits recompilation.
    owners, step = first.layout.owners[flat], math.lcm(len(mesh.local_devices), 16)
    capacity = step * -(-np.bincount(owners).max() // step)
    padded, lookup = np.full(capacity * jax.process_count(), -1), np.empty(rows.size, int)
    for host in range(jax.process_count()):
      (own,) = np.nonzero(owners == host)
      lookup[own] = host * capacity + np.arange(len(own))
    padded[lookup] = flat
  uploaded = {name: upload_rows(array, padded, mesh) for name, array in table.items()}
  return uploaded, lookup.astype(np.int32).reshape(rows.shape)


def upload_rows(array: Any, rows: np.ndarray, mesh: Mesh) -> jax.Array:
  """Gives each device of the mesh an equal part of the rows. A host reads only its own.

  A host's rows may end in −1, for zeros.
  """
  if mesh.is_multi_process:
    rows = rows.reshape(jax.process_count(), -1)[jax.process_index()]
  content = array[rows[rows >= 0]]
  if padding := len(rows) - len(content):
    content = np.pad(content, [(0, padding)] + [(0, 0)] * (content.ndim - 1))
  local_mesh = hardware.device_mesh(mesh.local_devices)
  return hardware.join_shards(jax.device_put(content, hardware.split_by_rows(local_mesh)), mesh)


class AugmentedSource:
  """A training split whose images change in every epoch, so that nothing can be stored.

  The backbone runs on the way, once a batch for all the layers, and each host on its share of the
  images. Its output stays on the devices.
  """

  def __init__(self, extractor: Extractor, split: Split, layers: tuple[int, ...]) -> None:
    self.split, self.mesh = split, hardware.global_mesh()
    self._extractor, self._layers = extractor, layers

  def shuffled(self, batch_size: int, seeds: Sequence[int], epoch: int, start: int = 0) -> Epoch:
    size, (view,), (seed,) = self._extractor.backbone.preprocessing.size, self.split.views, seeds
    order = mine = _shuffled_rows(self.split, seed, epoch)[start * batch_size :]
    width = self._extractor.batch_size * jax.process_count()
    if self.mesh.is_multi_process:
      batches, _ = pad_into_batches(order, width)
      mine = np.split(batches, jax.process_count(), axis=1)[jax.process_index()].ravel()
    passes = [
      Pass(row, view, [row], Augmentation.draw([seed, epoch, row, 1], size))
      for row in mine.tolist()
    ]
    extracted = self._extractor.stream(self.split, passes, self._layers)
    length = math.lcm(batch_size, width)
    for rows in np.split(order, range(length, len(order), length)):
      group = [(x.features, x.depth) for x in itertools.islice(extracted, -(-len(rows) // width))]
      lookup, valid = pad_into_batches(np.arange(len(rows)), batch_size)
      tables, depth = _join(
        jax.tree.map(lambda x: hardware.join_shards(x, self.mesh), group), lookup
      )
      steps = Steps(lookup, rows[lookup].astype(np.int32), valid, depth)
      yield [Chunk(tables[layer], steps) for layer in self._layers]
    next(extracted, None)  # The stream ends by checking that its features were finite.


@jax.jit
def _join(batches: list[Any], lookup: np.ndarray) -> tuple[dict[int, Table], jax.Array]:
  features, depth = jax.tree.map(lambda *each: jnp.concatenate(each), *batches)
  return jax.tree.map(lambda x: x[:, 0], features), depth[lookup]
