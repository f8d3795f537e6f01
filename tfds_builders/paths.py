"""Paths that are local, or in a bucket that fsspec can reach."""

import pathlib
import posixpath
from typing import Any

from tfds_builders.buckets import create_bucket_path
from tfds_builders.errors import InputError


def is_remote(path: object) -> bool:
  return "://" in str(path)


def as_path(value: Any) -> pathlib.Path:
  """A remote path has a `Path`'s methods, but `open` and the `os` module do not take it."""
  if not is_remote(value):
    return pathlib.Path(value).expanduser().absolute()
  return create_bucket_path(str(value))


def reachable_path(what: str, value: Any) -> pathlib.Path:
  """`as_path`, with a message for a kind of bucket that is unknown or needs a package."""
  try:
    path = as_path(value)
    file_system(path)
  except ImportError as error:
    raise InputError(
      f'{what} {value} needs a package: {error}. For gs://, add ".[gcs]".'
    ) from error
  except ValueError as error:
    raise InputError(f"{what} {value} is neither a folder nor a known bucket: {error}") from error
  return path


def file_system(path: Any) -> tuple[Any, str]:
  """fsspec's object for a path, and the name that it knows the path by."""
  import fsspec

  return (path.fs, path.path) if is_remote(path) else (fsspec.filesystem("file"), str(path))


def list_directory(directory: pathlib.Path) -> list[str]:
  """The sorted names in `directory`, if it can be listed. A glob would recurse in a bucket."""
  system, root = file_system(directory)
  try:
    paths = system.ls(root, detail=False)
  except (FileNotFoundError, PermissionError):
    return []
  return sorted(posixpath.basename(path.rstrip("/")) for path in paths)
