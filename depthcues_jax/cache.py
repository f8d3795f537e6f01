"""Shows what is in `cache_dir`, and clears it. Files that no run wrote are never touched."""

import pathlib
import re
from collections.abc import Iterable

from depthcues_jax import storage
from depthcues_jax.tasks import TASKS
from tfds_builders import downloads, folders, perspective_files
from tfds_builders.errors import InputError, unknown

_KEY = "[0-9a-f]{24}"
# Each part's folder, and the names of what runs write there.
_PARTS = {
  "features": ("features", _KEY),
  "records": ("records", rf"{_KEY}(\.json)?"),
  "checkpoints": ("checkpoints", _KEY),
  "compiled": ("compiled", r".*-[0-9a-f]{64}-cache"),
  "demo": ("", r"demo-v\d+"),
}
KINDS = (*_PARTS, "downloads")
_DOWNLOAD_PATTERNS = (
  *(folders.get_archive_pattern(x.builder.FOLDER) for x in TASKS.values() if x.builder.FOLDER),
  perspective_files.DOWNLOAD_PATTERN,
)

# An entry with any other child is a user's directory whose name only looks like ours.
_CHILD_PATTERNS = {
  "features": r"layer_-?\d+\.\w+",
  "records": r"depthcues_\w+|downloads|unpacked\.zip|[0-9a-f]{32}\.partial",
  "checkpoints": rf"(\d+-\d+|{_KEY}|adapter)(\.[0-9a-f]{{12}}\.partial)?",
  "demo": rf"({'|'.join(TASKS)})(\.partial)?",
}
_LOCK_PATTERN = r"(\.?lock|\..+\.claim)(\.lease)?|\.DS_Store"


def usage(cache_dir: pathlib.Path) -> dict[str, int]:
  """The bytes of each kind."""
  return {
    kind: sum(sum(storage.sizes(path).values()) for path in _entries(cache_dir, kind))
    for kind in KINDS
  }


def clear(cache_dir: pathlib.Path, kinds: Iterable[str]) -> None:
  """`kinds` may be just "all"."""
  kinds = list(kinds)
  for kind in kinds:
    if kind not in (*KINDS, "all"):
      raise unknown("part of the cache", kind, (*KINDS, "all"))
  for claim in storage.claims(cache_dir):
    raise InputError(f"A run is using {cache_dir}, as {claim.name} there shows. Wait for it.")
  for kind in KINDS if "all" in kinds else kinds:
    for path in _entries(cache_dir, kind):
      storage.remove(path)


def _entries(cache_dir: pathlib.Path, kind: str) -> list[pathlib.Path]:
  if kind == "downloads":  # Users put files there too, so a name alone does not tell.
    return downloads.list_downloads(storage.local_twin(cache_dir) / kind, _DOWNLOAD_PATTERNS)
  (folder, pattern), roots = _PARTS[kind], {cache_dir, storage.local_twin(cache_dir)}
  found = (path for root in roots for path in root.glob(f"{folder}/*".lstrip("/")))
  return [x for x in found if re.fullmatch(pattern, x.name) and _has_only_cache_files(x, kind)]


def _has_only_cache_files(entry: pathlib.Path, kind: str) -> bool:
  if not entry.is_dir():
    return kind == "compiled" or entry.suffix == ".json"
  pattern = f"{_CHILD_PATTERNS.get(kind, '')}|{_LOCK_PATTERN}"
  return all(re.fullmatch(pattern, child.name) for child in entry.iterdir())
