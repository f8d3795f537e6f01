"""A split's records in the cache. ArrayRecord needs a disk, so a bucket's are copied to one."""

import dataclasses
import functools
import pathlib
from typing import Any

import tensorflow_datasets as tfds

from depthcues_jax import storage
from depthcues_jax.progress import progress_bar
from tfds_builders import TaskBuilder, seals
from tfds_builders.paths import is_remote
from tfds_builders.serialization import RecordCodec

_UPLOADED = "uploaded"


@dataclasses.dataclass(frozen=True)
class Records:
  """A sequence that is opened at its first use, on whichever host that is."""

  cache_dir: pathlib.Path
  folder: str  # Within `cache_dir`.
  split: str
  count: int

  @classmethod
  def build(
    cls, builder: TaskBuilder, cache_dir: pathlib.Path, description: str, *, thoroughly: bool
  ) -> "Records":
    """Writes them unless they exist. `thoroughly` also reads existing ones, to find any damage."""
    (split,) = builder.instances
    folder = str(pathlib.Path(builder.data_dir).relative_to(storage.local_twin(cache_dir)))
    records = cls(cache_dir, folder, split, len(builder.instances_by_image(split)))
    local, shared = records._download(thoroughly), cache_dir / folder
    bar = functools.partial(progress_bar, description, unit="images")
    written = builder.prepare(bar, thoroughly=thoroughly)
    if is_remote(shared) and (written or not (shared / _UPLOADED).exists()):
      storage.copy_folder(local, shared)
      (shared / _UPLOADED).write_bytes(b"")
    return records

  def __len__(self) -> int:
    return self.count

  def __getitem__(self, index: int) -> Any:
    return self._codec.deserialize(self.source[index])

  @functools.cached_property
  def source(self) -> Any:
    """The serialised records. Any number of threads may read them at once."""
    builder = tfds.builder_from_directory(self._download(thoroughly=True))
    raw_bytes = tfds.decode.DeserializeMethod.RAW_BYTES
    return builder.as_data_source(self.split, deserialize_method=raw_bytes)

  @functools.cached_property
  def _codec(self) -> RecordCodec:
    return RecordCodec(self.source.dataset_info.features)

  def _download(self, thoroughly: bool) -> pathlib.Path:
    local, shared = storage.local_twin(self.cache_dir) / self.folder, self.cache_dir / self.folder
    if is_remote(shared):
      with storage.lock(local.parents[1] / "lock"):
        if not seals.is_whole(local, thoroughly=thoroughly) and (shared / _UPLOADED).exists():
          storage.remove(local)
          storage.copy_folder(shared, local)
    return local
