"""A model's name as input, as a directory name, and as text in a report."""

import re
import unicodedata

from depthcues_jax.hashing import digest
from tfds_builders.errors import InputError

# Control characters, line separators, the surrogates that stand for bytes that are not UTF-8, and
# the two noncharacters that XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
_MAX_FILE_NAME_BYTES = 255


def check_name(name: str) -> None:
  if match := _UNPRINTABLE.search(name):
    raise InputError(
      f"The model name {name!r:.200} contains {match[0]!r}, which is a control character or is not"
      " valid UTF-8. Use a printable name; for a checkpoint, rename its directory or link to it."
    )


def escape_unprintable(text: str) -> str:
  """Stored names and paths may have any character."""
  return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def get_directory_name(name: str) -> str:
  """Hub ids and paths are not directory names. A digest keeps their simplified forms distinct."""
  simplified = re.sub(r"[^\w.-]+", "_", name).strip("._")[-80:]
  if simplified == name and len(name.encode()) <= _MAX_FILE_NAME_BYTES:
    return name
  suffix = f"-{digest(name)[:8]}"
  return simplified.encode()[len(suffix) - _MAX_FILE_NAME_BYTES :].decode(errors="ignore") + suffix


def get_collision_key(name: str) -> str:
  """Names with equal keys share a directory on a case-insensitive file system, as on macOS."""
  return unicodedata.normalize("NFD", get_directory_name(name)).casefold()
