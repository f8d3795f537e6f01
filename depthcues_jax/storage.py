"""Files that survive a kill or a full disk, and that runs can share, in a folder or a bucket."""

import contextlib
import functools
import glob
import os
import pathlib
import posixpath
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any

import platformdirs
import xxhash

from depthcues_jax.hashing import digest
from tfds_builders import locks
from tfds_builders.paths import file_system, is_remote

SEAL_BYTES = 8
_THIS_PROCESS = uuid.uuid4().hex[:12]
_REMOTE_CLAIM_SECONDS = 900  # A claim in a bucket lapses unless it is renewed.
_VISIBILITY_TIMEOUT_SECONDS = 90  # NFS caches a failed lookup for `acdirmax`, by default 60.


def local_twin(cache_dir: pathlib.Path) -> pathlib.Path:
  """`cache_dir` or, if that is a bucket, this host's folder for what must be on a disk."""
  if not is_remote(cache_dir):
    return cache_dir
  return platformdirs.user_cache_path("depthcues-jax") / "buckets" / digest(str(cache_dir))


@contextlib.contextmanager
def writing(path: pathlib.Path, *, durably: bool = False) -> Iterator[IO[bytes]]:
  """The file gets its name only when it is whole."""
  if is_remote(path):  # fsspec would publish what had been written before a failure.
    system, name = file_system(path)
    scratch = platformdirs.user_cache_path("depthcues-jax", ensure_exists=True)
    with tempfile.NamedTemporaryFile(dir=scratch, suffix=".partial") as local:
      yield local
      local.flush()
      system.put_file(local.name, name)
    return
  path.parent.mkdir(parents=True, exist_ok=True)
  unfinished = path.with_name(f"{path.name}.{uuid.uuid4().hex[:12]}.partial")
  try:
    with unfinished.open("wb") as file:
      yield file
      if durably:
        file.flush()
        os.fsync(file)
    unfinished.replace(path)
  except OSError as error:
    error.filename = error.filename or str(path)  # A full disk names no file.
    raise
  finally:
    unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def sealing(path: pathlib.Path) -> Iterator[Callable[[Any], None]]:
  """Gives a function that appends bytes. The file ends in their checksum."""
  checksum = xxhash.xxh3_64()
  with writing(path) as file:

    def append(content: Any) -> None:
      checksum.update(content)
      file.write(content)

    yield append
    file.write(checksum.digest())


def is_sealed(path: pathlib.Path, size: int) -> bool:
  """Whether a file has `size` bytes and then their checksum."""
  checksum = xxhash.xxh3_64()
  with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
    for start in range(0, size, 2**22):
      checksum.update(file.read(min(2**22, size - start)))
    return file.read() == checksum.digest()
  return False


def read_sealed(path: pathlib.Path) -> bytes | None:
  """What `sealing` wrote, unless the file is absent or damaged."""
  with contextlib.suppress(FileNotFoundError):
    whole = path.read_bytes()
    if xxhash.xxh3_64_digest(content := whole[:-SEAL_BYTES]) == whole[-SEAL_BYTES:]:
      return content
  return None


def sizes(folder: pathlib.Path) -> dict[str, int]:
  """The bytes in each file at any depth of a folder, by its relative name."""
  system, root = file_system(folder)
  found = system.find(root, detail=True)
  return {posixpath.relpath(name, root): info["size"] for name, info in found.items()}


def remove(path: pathlib.Path) -> None:
  """A file or a folder, if it is there."""
  system, name = file_system(path)
  with contextlib.suppress(FileNotFoundError):
    # In a bucket, `rm` expands glob patterns: `run[1]` would delete `run1`.
    system.rm(glob.escape(name) if is_remote(path) else name, recursive=True)


def copy_folder(source: pathlib.Path, target: pathlib.Path) -> None:
  for name in sizes(source):
    with (source / name).open("rb") as old, writing(target / name, durably=True) as new:
      shutil.copyfileobj(old, new, 2**22)


def free_bytes(folder: pathlib.Path) -> float:
  """Where a folder is or will be."""
  return float("inf") if is_remote(folder) else shutil.disk_usage(nearest_existing(folder)).free


def nearest_existing(path: pathlib.Path) -> pathlib.Path:
  return next(each for each in (path, *path.parents) if os.path.lexists(each))


def wait_until_visible(path: pathlib.Path) -> bool:
  """Waits for a path that another host has created. Returns False after the timeout."""
  start_time, is_announced = time.monotonic(), False
  while not path.exists():
    elapsed_seconds = time.monotonic() - start_time
    if elapsed_seconds > _VISIBILITY_TIMEOUT_SECONDS:
      return False
    if elapsed_seconds > locks.SILENT_WAIT_SECONDS and not is_announced:
      is_announced = True
      locks.announce_wait(f"up to {_VISIBILITY_TIMEOUT_SECONDS} seconds for {path} to appear here")
    time.sleep(0.2)
    # Opening a directory makes NFS revalidate its cached lookups, unless it is mounted `nocto`.
    for directory in () if is_remote(path) else reversed(path.parents):
      with contextlib.suppress(OSError):
        os.scandir(directory).close()
  return True


def lock(
  path: pathlib.Path, *, wait: bool = True, check_cancelled: Callable[[], None] = lambda: None
) -> contextlib.AbstractContextManager[Any]:
  """`locks.hold_lock`, except in a bucket, which has no locks."""
  if is_remote(path):
    return contextlib.nullcontext()
  return locks.hold_lock(path, wait=wait, check_cancelled=check_cancelled)


@contextlib.contextmanager
def claim(folder: pathlib.Path) -> Iterator[None]:
  """Tells other processes that a folder is in use, until this one is done with it or dies."""
  path = folder / f".{_THIS_PROCESS}-{uuid.uuid4().hex[:12]}.claim"
  write_claim = functools.partial(path.write_bytes, b"")
  try:
    with locks.keep_renewing(write_claim, _REMOTE_CLAIM_SECONDS) if is_remote(path) else lock(path):
      write_claim()
      yield
  finally:
    with contextlib.suppress(OSError):  # It expires anyway, so this must not fail the run.
      remove(path)


def is_claimed_by_this_process(directory: pathlib.Path) -> bool:
  return any(directory.glob(f".{_THIS_PROCESS}-*.claim"))


def claims(folder: pathlib.Path) -> Iterator[pathlib.Path]:
  """Those of other processes."""
  for path in folder.glob(".*.claim"):
    if _THIS_PROCESS in path.name:
      continue
    try:
      with lock(path, wait=False):
        held = is_remote(path) and time.time() - path.stat().st_mtime < _REMOTE_CLAIM_SECONDS
    except (TimeoutError, PermissionError):  # Another user's cannot be tested.
      held = True
    except FileNotFoundError:
      held = False
    if held:
      yield path
