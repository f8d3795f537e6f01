"""Arrays that are written and read one batch at a time: on the devices, in memory or on disk.

Each host holds its own items. Item i of a host is row `i % batch_size` of its batch number
`i // batch_size`.
"""

import dataclasses
import functools
import math
import os
import pathlib
import tempfile
import threading
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from depthcues_jax import hardware


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
  """Where a split's rows are. `owners` and `items` give each row's host, and its index there."""

  mesh: Mesh  # Of all the hosts that hold a part.
  batch_size: int  # On one host.
  owners: np.ndarray
  items: np.ndarray

  @property
  def batch_count(self) -> int:
    """The same on every host."""
    return int(self.items.max()) // self.batch_size + 1

  @property
  def capacity(self) -> int:
    return self.batch_count * self.batch_size

  @property
  def local_mesh(self) -> Mesh:
    return hardware.device_mesh(self.mesh.local_devices)


@dataclasses.dataclass(frozen=True, eq=False)
class DeviceRows:
  """A split's rows on the devices of all hosts. Row r is `array[indices[r]]`."""

  array: Any  # It may be abstract, to compile a program ahead of the data.
  indices: np.ndarray

  @property
  def shape(self) -> tuple[int, ...]:
    return (len(self.indices), *self.array.shape[1:])

  @property
  def dtype(self) -> np.dtype:
    return self.array.dtype

  def __getitem__(self, rows: np.ndarray) -> jax.Array:
    return self.array[self.indices[rows]]

  @classmethod
  def create_abstract(cls, layout: Layout, row: jax.ShapeDtypeStruct) -> "DeviceRows":
    """Each device's shard holds its part of every batch, so no batch crosses between devices."""
    device_count = layout.local_mesh.size
    part = layout.batch_size // device_count
    batch, device, offset = np.unravel_index(layout.items, (layout.batch_count, device_count, part))
    shard = layout.owners * device_count + device
    shape = (layout.mesh.size * layout.batch_count * part, *row.shape)
    array = jax.ShapeDtypeStruct(shape, row.dtype, sharding=hardware.split_by_rows(layout.mesh))
    return cls(array, ((shard * layout.batch_count + batch) * part + offset).astype(np.int32))


class DeviceBuffer:
  """Each write donates the array, so its rows must not be in use then."""

  def __init__(self, layout: Layout, row: jax.ShapeDtypeStruct) -> None:
    self.row, self._layout, self._mesh = row, layout, layout.local_mesh
    sharding = hardware.split_by_rows(self._mesh)
    self._array = jnp.zeros((layout.capacity, *row.shape), row.dtype, device=sharding)
    self._lock = threading.Lock()

  def read_batch(self, index: int) -> jax.Array:
    with self._lock:
      return _read_batch(self._mesh, self._layout.batch_size, self._array, index)

  def write_batch(self, index: int, batch: jax.Array) -> None:
    with self._lock:
      self._array = _write_batch(self._mesh, self._array, batch, index)

  def get_rows(self) -> DeviceRows:
    rows = DeviceRows.create_abstract(self._layout, self.row)
    return dataclasses.replace(rows, array=hardware.join_shards(self._array, self._layout.mesh))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _read_batch(mesh: Mesh, batch_size: int, array: jax.Array, index: int) -> jax.Array:
  size = batch_size // mesh.size
  return hardware.map_shards(lambda x: jax.lax.dynamic_slice_in_dim(x, index * size, size), mesh)(
    array
  )


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _write_batch(mesh: Mesh, array: jax.Array, batch: jax.Array, index: int) -> jax.Array:
  def write_shard(shard: jax.Array, part: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(shard, part, index * len(part), axis=0)

  return hardware.map_shards(write_shard, mesh)(array, batch)


class HostBuffer:
  """In memory or, with a `directory`, in a temporary file there. A host reads only its own rows."""

  def __init__(
    self, layout: Layout, row: jax.ShapeDtypeStruct, directory: pathlib.Path | None = None
  ) -> None:
    self.row, self.layout = row, layout
    self.shape, self.dtype = (len(layout.items), *row.shape), row.dtype
    self._array: Any = (
      _FileArray(directory, row)
      if directory
      else np.empty((layout.capacity, *row.shape), row.dtype)
    )

  def read_batch(self, index: int) -> jax.Array:
    items = np.arange(self.layout.batch_size) + index * self.layout.batch_size
    return jax.device_put(self._array[items], hardware.split_by_rows(self.layout.local_mesh))

  def write_batch(self, index: int, batch: jax.Array) -> None:
    self._array[index * len(batch) : (index + 1) * len(batch)] = np.asarray(batch)

  def get_rows(self) -> "HostBuffer":
    return self

  def __getitem__(self, rows: np.ndarray) -> np.ndarray:
    return self._array[self.layout.items[rows]]


class _FileArray:
  """Rows in a file without a name, which the system deletes even after a kill.

  It is not mapped, because a full disk would then end the process with SIGBUS.
  """

  def __init__(self, directory: pathlib.Path, row: jax.ShapeDtypeStruct) -> None:
    self._directory, self._row = directory, row
    self._row_bytes = math.prod(row.shape) * row.dtype.itemsize
    self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    self._lock = threading.Lock()
    weakref.finalize(self, self._file.close)

  def __getitem__(self, rows: np.ndarray) -> np.ndarray:
    content = np.empty((len(rows), self._row_bytes), np.uint8)
    for target, row in zip(content, rows.tolist(), strict=True):
      if os.preadv(self._file.fileno(), [target.data], row * self._row_bytes) != len(target):
        raise OSError(f"A temporary file in {self._directory} is truncated at row {row}.")
    return content.view(self._row.dtype).reshape(len(rows), *self._row.shape)

  def __setitem__(self, rows: slice, values: np.ndarray) -> None:
    try:
      with self._lock:
        self._file.seek(rows.start * self._row_bytes)
        self._file.write(np.ravel(values).view(np.uint8).data)
        self._file.flush()
    except OSError as error:
      error.filename = str(self._directory)
      raise


Buffer = DeviceBuffer | HostBuffer
