"""One split's features on disk: a sealed file for each layer, array and chunk of passes.

Files never change once they are written, so hosts and runs can add theirs side by side.
"""

import contextlib
import dataclasses
import itertools
import math
import pathlib
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent import futures
from typing import Any

import numpy as np

from depthcues_jax import hosts, storage
from depthcues_jax.extraction import Features
from depthcues_jax.image_loading import Pass
from depthcues_jax.workload import Rows, count_bytes
from tfds_builders.paths import is_remote

Table = dict[str, Any]  # A readout's arrays for one layer of one split. Each has `array[rows]`.
Extract = Callable[[Sequence[Pass], tuple[int, ...]], Generator[Features, None, None]]

# What a kill can lose. It does not depend on the hardware, so any layout can continue the work.
CHUNK_PASSES = 256
_SMALL_ROW_BYTES = 2**16  # Taking such rows from a whole file is faster than seeking to each.
_READERS = 8


class Entry:
  """Arrays with rows of `shapes`, by layer, which are stored in the order of the passes."""

  def __init__(self, folder: pathlib.Path, passes: Sequence[Pass], shapes: dict[int, Rows]) -> None:
    self.folder, self._shapes = folder, shapes
    self._chunks = [passes[i : i + CHUNK_PASSES] for i in range(0, len(passes), CHUNK_PASSES)]
    counts = (sum(len(trip.rows) for trip in chunk) for chunk in self._chunks)
    self._starts = np.array([0, *itertools.accumulate(counts)])
    self._places = np.argsort([row for trip in passes for row in trip.rows])

  def arrays(self, layers: Sequence[int]) -> dict[pathlib.Path, int]:
    """The folder of each array, and its bytes."""
    return {
      self.folder / _array_name(layer, name): len(self._places) * count_bytes(shape)
      for layer in layers
      for name, shape in self._shapes[layer].items()
    }

  def missing_bytes(self) -> int:
    """Going by the files' sizes alone."""
    there = storage.sizes(self.folder)
    return sum(
      size
      for chunk, layer in itertools.product(range(len(self._chunks)), self._shapes)
      for name, size in self._files(chunk, layer).values()
      if there.get(name) != size + storage.SEAL_BYTES
    )

  def fetch(
    self, layers: tuple[int, ...], extract: Extract, check_cancelled: Callable[[], None]
  ) -> dict[int, Table]:
    """Each host checks its share of the chunks, and extracts those that are absent or damaged."""
    lock = storage.lock(self.folder / "lock", check_cancelled=check_cancelled)
    with contextlib.ExitStack() as held:
      hosts.from_leader(lambda: held.enter_context(lock))
      hosts.from_leader(lambda: self._take_over(layers))
      hosts.everywhere(lambda: self._complete(layers, extract))
    return {k: {name: self._stored(k, name) for name in self._shapes[k]} for k in layers}

  def _take_over(self, layers: tuple[int, ...]) -> None:
    for abandoned in self.folder.glob("*/*.partial"):
      storage.remove(abandoned)
    for folder in self.arrays(layers):
      # In a shared cache, the folder may be someone else's.
      with contextlib.suppress(PermissionError), storage.writing(folder / "used"):
        pass

  def _complete(self, layers: tuple[int, ...], extract: Extract) -> None:
    def is_lost(part: tuple[int, int]) -> bool:
      files = self._files(*part).values()
      return not all(storage.is_sealed(self.folder / name, size) for name, size in files)

    parts = list(itertools.product(hosts.share(range(len(self._chunks))), layers))
    with futures.ThreadPoolExecutor(_READERS) as pool:
      lost = list(itertools.compress(parts, pool.map(is_lost, parts)))
    if not lost:
      return
    chunks, wanted = (tuple(sorted(set(each))) for each in zip(*lost, strict=True))
    passes = [trip for chunk in chunks for trip in self._chunks[chunk]]
    with contextlib.closing(extract(passes, wanted)) as extracted:
      for chunk in chunks:
        self._write(chunk, wanted, itertools.islice(extracted, len(self._chunks[chunk])))

  def _write(self, chunk: int, layers: tuple[int, ...], extracted: Iterable[Features]) -> None:
    with contextlib.ExitStack() as files:
      appenders = {
        (layer, array): files.enter_context(storage.sealing(self.folder / name))
        for layer in layers
        for array, (name, _) in self._files(chunk, layer).items()
      }
      for features in extracted:
        for (layer, array), append in appenders.items():
          append(np.ravel(features[layer][array]).view(np.uint8).data)

  def _files(self, chunk: int, layer: int) -> dict[str, tuple[str, int]]:
    """For each array, its file's name and the bytes of its rows."""
    start, stop = self._starts[chunk : chunk + 2].tolist()
    return {
      name: (f"{_array_name(layer, name)}/{start}-{stop}", (stop - start) * count_bytes(shape))
      for name, shape in self._shapes[layer].items()
    }

  def _stored(self, layer: int, name: str) -> "Stored":
    files = [self.folder / self._files(i, layer)[name][0] for i in range(len(self._chunks))]
    shape = self._shapes[layer][name]
    return Stored((len(self._places), *shape.shape), shape.dtype, files, self._starts, self._places)


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
  """Stands in for an array, by reading the rows that it is indexed with."""

  shape: tuple[int, ...]
  dtype: np.dtype
  files: Sequence[pathlib.Path]
  starts: np.ndarray  # The place of each file's first row.
  places: np.ndarray  # That of each row.

  def __getitem__(self, rows: np.ndarray) -> np.ndarray:
    places, size = self.places[rows], math.prod(self.shape[1:]) * self.dtype.itemsize
    chunks = np.searchsorted(self.starts, places, "right") - 1
    content = np.empty((len(places), size), np.uint8)

    def read(chunk: int) -> None:
      path: Any = self.files[chunk]
      wanted = np.flatnonzero(chunks == chunk)
      offsets = places[wanted] - self.starts[chunk]
      if size <= _SMALL_ROW_BYTES:
        whole = (
          np.frombuffer(path.read_bytes(), "B") if is_remote(path) else np.memmap(path, mode="r")
        )
        content[wanted] = whole[: -storage.SEAL_BYTES].reshape(-1, size)[offsets]
        return
      with path.open("rb", **({"cache_type": "none"} if is_remote(path) else {})) as file:
        for row, offset in zip(wanted, offsets.tolist(), strict=True):
          file.seek(offset * size)
          if file.readinto(content[row].data) != size:
            raise OSError(f"{path} was cut short while in use. Run the command again.")

    with futures.ThreadPoolExecutor(_READERS) as pool:
      list(pool.map(read, np.unique(chunks).tolist()))
    return content.view(self.dtype).reshape(len(places), *self.shape[1:])


def _array_name(layer: int, name: str) -> str:
  return f"layer_{layer}.{name}"
