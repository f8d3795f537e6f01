"""Writes to an output directory, and replaces or deletes only files that it wrote there.

A file is owned if a record in the manifest has its name and its checksum. A record is written
before its files and is never changed, so neither a kill nor a concurrent run can leave a file
unowned, even in a bucket, which has no locks.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import pathlib
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import xxhash

from depthcues_jax import storage
from depthcues_jax.progress import say
from tfds_builders.errors import InputError, first_few
from tfds_builders.paths import file_system, is_remote

STATE_DIRECTORY = ".depthcues"
_STAGING_PREFIX = f"{STATE_DIRECTORY}-staging-"

Content = bytes | pathlib.Path  # A path is a local file to copy.


def lock_directory(root: pathlib.Path) -> contextlib.AbstractContextManager[Any]:
  """Serialises the writers of an output directory. It is not reentrant."""
  return storage.lock(root / STATE_DIRECTORY / "lock")


@dataclasses.dataclass(frozen=True)
class Manifest:
  """The records of one group of files, such as a report. File names are relative to `root`.

  Attributes:
    root: The output directory.
    group: The relative path under which the records are stored.
    find_legacy_files: Lists the group's files by their content. It is called only if the group has
      no record, as in the directories of releases before 0.4.0.
    advice: The end of the error message for a conflict.
  """

  root: pathlib.Path
  group: str
  find_legacy_files: Callable[[pathlib.Path], Iterable[str]] = lambda root: ()
  advice: str = "or use another directory"

  def check_writable(self, names: Iterable[str]) -> None:
    """Raises `InputError` if writing one of `names` would replace a file that is not owned."""
    self._check_owned(self._read_checksums(names), self._list_legacy_files())

  def find_modified_files(self, names: Iterable[str]) -> list[str]:
    """Those of `names` that were recorded, and now have another content."""
    checksums, recorded = self._read_checksums(names), self._read_records()
    return [name for name, value in checksums.items() if value not in recorded.get(name, {value})]

  def write_files(self, files: Mapping[str, Content], *, delete_others: bool = False) -> None:
    """Writes `files` in order, or nothing if there is a conflict. The caller holds the lock.

    With `delete_others`, the group's other owned files are deleted.
    """
    checksums = {name: _compute_checksum(content) for name, content in files.items()}
    existing, legacy_names = self._read_checksums(files), self._list_legacy_files()
    # A file that already has the new content cannot be lost.
    changed = {name: value for name, value in existing.items() if value != checksums.get(name, "")}
    self._check_owned(changed, legacy_names)
    self._adopt_files(legacy_names)
    recorded = self._read_records()
    self._delete_partial_files(recorded)
    self._write_record(checksums)
    if delete_others:
      for name, value in self._read_checksums(recorded.keys() - files.keys()).items():
        if value in recorded.get(name, ()):
          self._delete_file(name)
    for name, content in files.items():
      _write_file(self.root / name, content)

  @property
  def _record_directory(self) -> pathlib.Path:
    return self.root / STATE_DIRECTORY / "manifest" / self.group

  def _list_records(self) -> list[pathlib.Path]:
    directory = self._record_directory
    return [directory / name for name in storage.sizes(directory) if name.endswith(".json")]

  def _read_records(self) -> dict[str, set[str]]:
    """Every checksum that each file was written with. A damaged record owns nothing."""
    recorded: dict[str, set[str]] = {}
    for path in self._list_records():
      with contextlib.suppress(ValueError, TypeError, AttributeError):
        for name, checksum in json.loads(path.read_bytes()).items():
          recorded.setdefault(name, set()).add(checksum)
    return recorded

  def _write_record(self, checksums: Mapping[str, str | None]) -> None:
    content = json.dumps(checksums, indent=2).encode()
    _write_file(self._record_directory / f"{_compute_checksum(content)}.json", content)

  def _read_checksums(self, names: Iterable[str]) -> dict[str, str | None]:
    """Of the names that exist. None marks a directory or a dangling link, or a file as a parent."""

    @functools.cache  # One request covers all the files of a new directory in a bucket.
    def is_directory(relative_path: pathlib.PurePosixPath) -> bool:
      if not relative_path.name:
        return True
      path = self.root / str(relative_path)
      if not is_directory(relative_path.parent):
        return False
      if not (found := path.is_dir()) and _path_exists(path):
        checksums[str(relative_path)] = None
      return found

    checksums: dict[str, str | None] = {}
    for name in names:
      if is_directory(pathlib.PurePosixPath(name).parent) and _path_exists(self.root / name):
        with contextlib.suppress(FileNotFoundError):  # Another run has just deleted it.
          path = self.root / name
          checksums[name] = _compute_checksum(path) if path.is_file() else None
    return checksums

  def _check_owned(self, checksums: Mapping[str, str | None], legacy: Collection[str]) -> None:
    # The records are read after the files, so they cover what a concurrent run has written.
    recorded = self._read_records() if checksums else {}
    unowned = [name for name, value in checksums.items() if value not in recorded.get(name, ())]
    if conflicts := [name for name in unowned if name not in legacy]:
      raise InputError(
        f"Refusing to replace {first_few(conflicts)} in {self.root}: not written by depthcues-jax,"
        f" or modified since. Move or delete the file(s), {self.advice}."
      )

  def _list_legacy_files(self) -> set[str]:
    return set() if self._list_records() else set(self.find_legacy_files(self.root))

  def _adopt_files(self, names: Collection[str]) -> None:
    """Keeps a backup, because an edit cannot be detected in a file that has no record."""
    if not names:
      return
    backup_directory = self.root / STATE_DIRECTORY / "backup"
    for name in names:
      _write_file(backup_directory / name, self.root / name)
    self._write_record(self._read_checksums(sorted(names)))
    say(f"An earlier release wrote {first_few(sorted(names))}. A copy is in {backup_directory}.")

  def _delete_partial_files(self, names: Collection[str]) -> None:
    """Those that `storage.writing` left when its process was killed."""
    for directory in {pathlib.PurePosixPath(name).parent for name in names}:
      for path in (self.root / str(directory)).glob("*.partial"):
        match = re.fullmatch(r"(.+)\.[0-9a-f]{12}\.partial", path.name)
        if match and str(directory / match[1]) in names:
          self._delete_file(str(directory / path.name))

  def _delete_file(self, name: str) -> None:
    system, location = file_system(path := self.root / name)
    with contextlib.suppress(FileNotFoundError):
      system.rm_file(location)  # In a bucket, `rm` would expand the location as a glob pattern.
    if not is_remote(path) and path.parent != self.root:
      with contextlib.suppress(OSError):  # It has other files.
        path.parent.rmdir()


@contextlib.contextmanager
def stage_directory(output_directory: pathlib.Path) -> Iterator[pathlib.Path]:
  """Yields a temporary directory, whose entries move to `output_directory` if the block succeeds.

  `output_directory` must be local, and empty or absent. A failure deletes only the temporary one.
  """
  names = [path.name for path in output_directory.glob("*")]
  if any(not name.startswith(_STAGING_PREFIX) for name in names):
    raise InputError(
      f"{output_directory} is not empty. Use a new directory, so that nothing is replaced."
    )
  output_directory.mkdir(parents=True, exist_ok=True)
  with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=output_directory) as staging:
    yield pathlib.Path(staging)
    # Files come last, so that an index appears only after the directories that it refers to.
    entries = sorted(pathlib.Path(staging).iterdir(), key=pathlib.Path.is_file)
    Manifest(output_directory, "staged").check_writable(entry.name for entry in entries)
    for entry in entries:
      entry.rename(output_directory / entry.name)


def list_staged_files(directory: pathlib.Path) -> dict[str, Content]:
  """The argument of `write_files` that copies a local directory's files."""
  return {name: directory / name for name in storage.sizes(directory)}


def _path_exists(path: pathlib.Path) -> bool:
  return path.exists() or path.is_symlink()


def _compute_checksum(content: Content) -> str:
  if isinstance(content, bytes):
    return xxhash.xxh3_128_hexdigest(content)
  create_hash: Any = xxhash.xxh3_128
  with content.open("rb") as file:
    return hashlib.file_digest(file, create_hash).hexdigest()


def _write_file(path: pathlib.Path, content: Content) -> None:
  with storage.writing(path, durably=True) as file:
    file.write(content if isinstance(content, bytes) else content.read_bytes())
