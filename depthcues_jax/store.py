"""The folder of stored features. Vectors, which are small, stay for good; tokens up to a limit."""

import contextlib
import dataclasses
import pathlib
import re
from collections.abc import Mapping

from depthcues_jax import storage
from depthcues_jax.hardware import MemoryBudget
from depthcues_jax.planning import Budget
from tfds_builders.paths import is_remote

_DEFAULT_SHARE_OF_DISK = 0.5
_DEFAULT_BUCKET_BYTES = 1e12
# `cache_dir` may be shared with a user's own `features/`, which must not be evicted.
_TOKEN_DIRECTORY = re.compile(r"layer_-?\d+\.tokens")
_TOKEN_FILE = re.compile(r"(used|\d+-\d+)(\.[0-9a-f]{12}\.partial)?")


@dataclasses.dataclass(frozen=True)
class FeatureStore:
  root: pathlib.Path
  limit_gb: float | None

  def room(self) -> float:
    """The bytes that are free, or would be without any tokens."""
    return storage.free_bytes(self.root) + self.count_token_bytes()

  def count_token_bytes(self) -> int:
    return sum(self._tokens().values())

  def get_budget(self, memory: MemoryBudget, reserved: float = 0) -> Budget:
    """Temporary files go beside the cache or, if that is a bucket, on this host's disk."""
    cache = disk = self.token_budget(reserved)
    if is_remote(self.root):
      disk = min(cache, _DEFAULT_SHARE_OF_DISK * storage.free_bytes(storage.local_twin(self.root)))
    return Budget(*memory, disk, cache)

  def reserve_temporary_space(self, size: int) -> None:
    if not is_remote(self.root):
      self.make_room({self.root / "temporary.tokens": size})

  def token_budget(self, reserved: float = 0) -> float:
    """Bytes of tokens that may be stored, beside `reserved` bytes of other files to come."""
    room = max(self.room() - reserved, 0)
    if self.limit_gb is not None:
      return min(self.limit_gb * 1e9, 0.95 * room)
    return _DEFAULT_BUCKET_BYTES if is_remote(self.root) else _DEFAULT_SHARE_OF_DISK * room

  def make_room(self, wanted: Mapping[pathlib.Path, int]) -> None:
    """Evicts tokens, least recently used first, until the `wanted` arrays are within bounds.

    Those that another process or another task is using stay.
    """
    tokens = self._tokens()
    bulky = any(path.suffix == ".tokens" for path in wanted)
    others = {path: size for path, size in tokens.items() if path not in wanted}
    growth = sum(size - sum(storage.sizes(path).values()) for path, size in wanted.items())
    excess = growth - 0.95 * storage.free_bytes(self.root)
    if bulky:
      excess = max(excess, sum(wanted.values()) + sum(others.values()) - self.token_budget())
    own_entries = {path.parent for path in wanted}
    for path in sorted(others, key=_last_use):
      if excess <= 0:
        return
      if path.parent not in own_entries and storage.is_claimed_by_this_process(path.parent):
        continue
      with contextlib.suppress(TimeoutError), storage.lock(path.parent / "lock", wait=False):
        if not any(storage.claims(path.parent)):
          storage.remove(path)
          excess -= others[path]

  def _tokens(self) -> dict[pathlib.Path, int]:
    """The bytes of each layer's folder."""
    paths = [x for x in self.root.glob("*/*.tokens") if _TOKEN_DIRECTORY.fullmatch(x.name)]
    return {
      path: sum(sizes.values())
      for path, sizes in zip(paths, map(storage.sizes, paths), strict=True)
      if all(map(_TOKEN_FILE.fullmatch, sizes))
    }


def _last_use(folder: pathlib.Path) -> float:
  try:
    return (folder / "used").stat().st_mtime
  except FileNotFoundError:  # Another run is evicting it.
    return 0
