"""Opens archives for random access. No member is ever written to a path that its name gives."""

import contextlib
import hashlib
import lzma
import os
import pathlib
import posixpath
import shutil
import tarfile
import uuid
import zipfile
from collections.abc import Iterable
from typing import IO

from fsspec.utils import tokenize

from tfds_builders.errors import InputError, MissingDataError, first_few
from tfds_builders.locks import hold_lock
from tfds_builders.paths import file_system, is_remote

_READ_BYTES = 2**20


class UnreadableArchiveError(MissingDataError):
  """An archive is empty, truncated or corrupt."""


def open_zip(path: pathlib.Path) -> zipfile.ZipFile:
  try:
    archive = zipfile.ZipFile(path.open("rb") if is_remote(path) else path)
  except (zipfile.BadZipFile, OSError) as error:
    is_empty = path.is_file() and not path.stat().st_size
    cause = "the file is empty" if is_empty else f"{error}. Delete it and download it again"
    raise UnreadableArchiveError(f"Cannot open {path}: {cause}.") from error
  try:
    _check_member_names(path, archive.namelist())
  except InputError:
    archive.close()
    raise
  return archive


def open_tar_xz(path: pathlib.Path, cache_directory: pathlib.Path) -> zipfile.ZipFile:
  """Opens an uncompressed zip of the archive's regular files, which is written on first use."""
  system, name = file_system(path)
  info = system.info(name)
  version = tokenize(info) if is_remote(path) else (info["size"], info["mtime"])
  key = hashlib.sha256(repr((str(path.resolve()), version)).encode()).hexdigest()[:24]
  output_path = cache_directory / key / "unpacked.zip"
  with hold_lock(output_path.with_name("lock")):
    with contextlib.suppress(UnreadableArchiveError):
      return open_zip(output_path)
    for abandoned in output_path.parent.glob("*.partial"):  # Left by a killed process.
      abandoned.unlink()
    partial_path = output_path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
      with partial_path.open("wb") as output_file:
        _convert_to_zip(path, output_file)
        output_file.flush()
        os.fsync(output_file)
      partial_path.replace(output_path)
    except (lzma.LZMAError, tarfile.TarError, EOFError) as error:
      raise UnreadableArchiveError(
        f"Cannot unpack {path}: {error}. Delete it and download it again."
      ) from error
    except OSError as error:
      raise InputError(f"Cannot unpack {path} to {output_path.parent}: {error}.") from error
    finally:
      partial_path.unlink(missing_ok=True)
    return open_zip(output_path)


def _convert_to_zip(path: pathlib.Path, output_file: IO[bytes]) -> None:
  with (
    path.open("rb") as compressed,
    lzma.open(compressed) as stream,
    tarfile.open(fileobj=stream, mode="r|", errors="replace") as source,
    zipfile.ZipFile(output_file, "w") as target,
  ):
    for member in source:
      _check_member_names(path, [member.name])
      # Links and devices are omitted.
      if content := member.isfile() and source.extractfile(member):
        with target.open(posixpath.normpath(member.name), "w", force_zip64=True) as entry:
          shutil.copyfileobj(content, entry, _READ_BYTES)
    while stream.read(_READ_BYTES):  # The checksum follows the end of the tar stream.
      pass


def _check_member_names(path: pathlib.Path, names: Iterable[str]) -> None:
  if outside := [name for name in names if name.startswith("/") or ".." in name.split("/")]:
    raise InputError(f"{path} has {len(outside):,} entries that leave it: {first_few(outside)}.")
