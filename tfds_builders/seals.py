"""Tells whether a folder of records is as it was written."""

import pathlib
from concurrent import futures

import numpy as np
import xxhash

_NAME = "checksums"
_READ_BYTES = 2**21  # Large, because each read and each update reacquires the GIL.


def seal(folder: pathlib.Path) -> None:
  (folder / _NAME).write_bytes(_checksums(folder, thoroughly=True))


def is_whole(folder: pathlib.Path, *, thoroughly: bool) -> bool:
  """Without `thoroughly`, the shards are judged by their sizes alone."""
  try:
    return (folder / _NAME).read_bytes().startswith(_checksums(folder, thoroughly))
  except FileNotFoundError:  # There is no seal, or another process is replacing the records.
    return False


def _checksums(folder: pathlib.Path, thoroughly: bool) -> bytes:
  descriptions, shards = (sorted(folder.glob(each)) for each in ("*.json", "*.array_record*"))
  checksums = [str([path.stat().st_size for path in (*descriptions, *shards)]).encode()]
  checksums += map(_hash_file, descriptions)
  if thoroughly:
    with futures.ThreadPoolExecutor() as pool:
      checksums += pool.map(_hash_file, shards)
  return b"".join(checksums)


def _hash_file(path: pathlib.Path) -> bytes:
  digest, buffer = xxhash.xxh3_64(), np.empty(_READ_BYTES, np.uint8).data
  with path.open("rb", buffering=0) as file:
    while byte_count := file.readinto(buffer):
      digest.update(buffer[:byte_count])
  return digest.digest()
