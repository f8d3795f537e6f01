"""Finds a task's published files: unpacked, still zipped, or on the Hugging Face hub."""

import functools
import os
import pathlib
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from fsspec.utils import tokenize

from tfds_builders import archives, downloads
from tfds_builders.errors import InputError, MissingDataError
from tfds_builders.paths import file_system, is_remote, list_directory

HUB_DATASET = "danier97/depthcues"


def get_archive_pattern(folder_name: str) -> re.Pattern[str]:
  """Ignores the version and the case: not every archive is known to be named after its folder."""
  return re.compile(re.sub(r"_v\d+$", "", folder_name), re.IGNORECASE)


def download(folder_name: str, data_dir: pathlib.Path) -> None:
  """Fetches one task's archive into `data_dir`."""
  downloads.download_files(HUB_DATASET, "dataset", get_archive_pattern(folder_name), data_dir)


def find_folder(data_dir: pathlib.Path, name: str, landmarks: Sequence[str]) -> "TaskFolder":
  """Finds the folder or the zip that has one of `landmarks` at its top, trying them in order."""
  found = [entry for entry in list_directory(data_dir) if not entry.startswith(".")]
  zip_names = [x for x in found if get_archive_pattern(name).match(x) and x.endswith(".zip")]
  zip_names.sort(key=lambda zip_name: zip_name != f"{name}.zip")
  for landmark in landmarks:
    for path in (data_dir / name / name, data_dir / name):  # It may be unpacked one too deep.
      if (path / landmark).is_file():
        return TaskFolder(path, landmark)
    errors = []
    for zip_name in zip_names:
      try:
        archive = archives.open_zip(data_dir / zip_name)
      except archives.UnreadableArchiveError as error:
        errors.append(error)
        continue
      if any(posixpath.basename(entry) == landmark for entry in archive.namelist()):
        return TaskFolder(data_dir / name, landmark, archive)
      archive.close()
    if errors:  # An unreadable zip may hold this landmark, which takes precedence over the next.
      raise errors[0]
  raise MissingDataError(
    f"{data_dir} has neither {name}/{' or '.join(landmarks)} nor {name}.zip with that file in it."
    f" It has: {', '.join(found[:12]) or 'nothing'}{', …' if found[12:] else ''}."
  )


class TaskFolder:
  """One task's files, by their published names. A file on disk hides its copy in the zip.

  Zips are read in place, which saves the disk and leaves no entry a way out of its folder.
  """

  def __init__(
    self, path: pathlib.Path, landmark: str = "", archive: zipfile.ZipFile | None = None
  ) -> None:
    """`landmark` is a file that lies at the top of the folder, however deep that is in the zip."""
    self.path, self.landmark, self._archive = path, landmark, archive
    self._is_remote, self._prefix = is_remote(path), str(path).removesuffix("/") + "/"
    self._listing = functools.cache(self._list)
    self._aliases: dict[str, tuple[TaskFolder, str]] = {}
    infos = archive.infolist() if archive else ()
    entries = {entry.filename: entry for entry in infos if not entry.is_dir()}
    landmarks = (name for name in entries if posixpath.basename(name) == landmark)
    top = min(landmarks, key=len, default="").removesuffix(landmark)
    self._zipped = {
      name.removeprefix(top): entry for name, entry in entries.items() if name.startswith(top)
    }

  def add_alias(self, name: str, source: "TaskFolder", source_name: str) -> None:
    """Makes `name` refer to the file `source_name` of `source`."""
    self._aliases[name] = source, source_name

  def list_files(self) -> list[str]:
    """The sorted names of the files at any depth, without aliases."""
    if self._is_remote:
      system, root = file_system(self.path)
      paths = system.find(root) if system.isdir(root) else []
    else:
      root = str(self.path)
      paths = _walk_files(root)
    return sorted({*self._zipped, *(posixpath.relpath(path, root) for path in paths)})

  def join(self, name: str) -> str:
    """A file's full path, as a string: a `Path` takes longer to construct than a file to stat."""
    if alias := self._aliases.get(name):
      return alias[0].join(alias[1])
    return self._prefix + name

  def stamp(self, name: str) -> tuple[int, Any] | None:
    """A file's size, and something that changes when it does; or None if there is no such file."""
    if alias := self._aliases.get(name):
      return alias[0].stamp(alias[1])
    entry = self._zipped.get(name)
    return self._stamp_unzipped(name) or ((entry.file_size, entry.CRC) if entry else None)

  def _stamp_unzipped(self, name: str) -> tuple[int, Any] | None:
    if self._is_remote:  # One request for each folder, and not for each file.
      folder, file = posixpath.split(name)
      return self._listing(folder).get(file)
    try:
      status = os.stat(self.join(name))
    except (FileNotFoundError, NotADirectoryError):
      return None
    return status.st_size, status.st_mtime_ns

  def _list(self, folder: str) -> dict[str, tuple[int, Any]]:
    system, root = file_system(self.path / folder if folder else self.path)
    found = system.ls(root, detail=True) if system.isdir(root) else []
    return {posixpath.basename(each["name"]): (each["size"], tokenize(each)) for each in found}

  def read(self, name: str) -> bytes:
    if alias := self._aliases.get(name):
      return alias[0].read(alias[1])
    path = self.join(name)
    try:
      if self._archive and name in self._zipped and not self._stamp_unzipped(name):
        return self._archive.read(self._zipped[name])
      if self._is_remote:
        return (self.path / name).read_bytes()
      with open(path, "rb", buffering=0) as file:
        return file.readall()
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
      raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error


def _walk_files(root: str) -> Iterator[str]:
  """Follows symbolic links, and visits each directory once."""
  visited = set()
  for directory, subdirectories, names in os.walk(root, followlinks=True):
    if (real_path := os.path.realpath(directory)) in visited:
      subdirectories.clear()
    else:
      visited.add(real_path)
      subdirectories.sort()
      yield from (f"{directory}/{name}" for name in names)


def inside(folder: str, name: str) -> str:
  """Joins a name from an annotation to its folder, refusing one that leaves it."""
  path = posixpath.normpath(posixpath.join(folder, name))
  if not path.startswith(f"{folder}/"):
    raise ValueError(f"the path {name!r} leaves the folder {folder}/")
  return path
