"""Finds perspective's photos and label files, which the DepthCues download lacks, by base name."""

import collections
import pathlib
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence

from tfds_builders import archives, downloads
from tfds_builders.errors import ManualDownloadError, MissingDataError, first_few
from tfds_builders.folders import TaskFolder
from tfds_builders.paths import list_directory

# NeurVPS (Zhou, Qi, Huang and Ma, NeurIPS 2019) publishes the labelled set with its photos.
_REPO_ID, _ARCHIVE = "yichaozhou/neurvps", "Data/tmm17.tar.xz"
DOWNLOAD_PATTERN = re.compile(f"{re.escape(_ARCHIVE)}$")
# The directories and archives that are searched. The rest of a data directory can be huge.
_SOURCE_PATTERN = re.compile(r"(?i)perspective(_v\d+|.*\.zip)?|(tmm17|vp[-_]labels).*")
_COLLECTION_PATTERN = re.compile(r"(?i)ava(_landscape)?|flickr")
_COLLECTIONS = {"ava", "flickr"}
_PHOTO_SUFFIXES = {".jpg", ".jpeg", ".png"}


def get_label_name(image: str) -> str:
  return f"{posixpath.splitext(image)[0]}.txt"


class FileFinder:
  """Makes each photo and label file readable in the task's folder, under its published name."""

  def __init__(
    self, source_directory: pathlib.Path, cache_directory: pathlib.Path, *, download: bool
  ) -> None:
    self._source_directory, self._cache_directory = source_directory, cache_directory
    self._download = download

  def link_files(self, folder: TaskFolder, images: Sequence[str], all_images: list[str]) -> None:
    """`all_images` has every split's photos, among which two may share a base name."""
    names = dict.fromkeys(name for image in images for name in (image, get_label_name(image)))
    missing = [name for name in names if folder.stamp(name) is None]
    if not missing:
      return
    stem_counts = collections.Counter(_get_key(image)[0] for image in set(all_images))
    errors: list[str] = []
    for source in self._open_sources(errors):
      index = _index_files(source)
      for name in missing:
        key = _get_key(name)
        if match := _select_match(source, name, index[key], is_unique=stem_counts[key[0]] == 1):
          folder.add_alias(name, source, match)
      if not (missing := [name for name in missing if folder.stamp(name) is None]):
        return
    raise ManualDownloadError(
      f"{folder.path} lacks {len(missing):,} photos and label files: {first_few(missing)}."
      f" {''.join(errors)}They are not in the DepthCues download. Put"
      f" https://huggingface.co/{_REPO_ID}/resolve/main/{_ARCHIVE} in {self._source_directory}/,"
      f" or each photo and its .txt in {folder.path}/images/ava/ and {folder.path}/images/flickr/."
    )

  def _open_sources(self, errors: list[str]) -> Iterator[TaskFolder]:
    """Yields the sources by priority, and appends to `errors` why any cannot be opened."""
    root, hub_archive = self._source_directory, self._source_directory / _ARCHIVE
    names = list_directory(root)
    paths = [root / name for name in names if _SOURCE_PATTERN.fullmatch(name)]
    # Files that the user unpacked take precedence, and a .tar.xz is the slowest to open.
    paths.sort(key=lambda path: (path.name.endswith(".tar.xz"), path.name.endswith(".zip")))
    paths += [root / name for name in names if _COLLECTION_PATTERN.fullmatch(name)]
    for path in (*paths, hub_archive):
      try:
        if path == hub_archive and self._download and not path.exists():
          downloads.download_files(_REPO_ID, "model", DOWNLOAD_PATTERN, root)
        if path.is_dir():
          yield TaskFolder(path)
        elif path.name.endswith(".zip"):
          yield TaskFolder(path, archive=archives.open_zip(path))
        elif path.name.endswith(".tar.xz") and path.exists():
          yield TaskFolder(path, archive=archives.open_tar_xz(path, self._cache_directory))
      except MissingDataError as error:
        errors.append(f"{error} ")


def _get_key(name: str) -> tuple[str, str]:
  """The lower-case stem and suffix. All photo formats share one suffix."""
  stem, suffix = posixpath.splitext(posixpath.basename(name).lower())
  return stem, ".jpg" if suffix in _PHOTO_SUFFIXES else suffix


def _index_files(source: TaskFolder) -> dict[tuple[str, str], list[str]]:
  index = collections.defaultdict(list)
  for name in source.list_files():
    index[_get_key(name)].append(name)
  return index


def _get_collections(name: str) -> set[str]:
  """The collections in the innermost directory name that has any: {"ava"} for `AVA_x/y/1.jpg`."""
  directories = reversed(name.lower().split("/")[:-1])
  named = (_COLLECTIONS.intersection(re.findall("[a-z]+", directory)) for directory in directories)
  return next(filter(None, named), set())


def _select_match(
  source: TaskFolder, name: str, candidates: Iterable[str], *, is_unique: bool
) -> str | None:
  """The file that is `name`. `is_unique` tells whether no other listed photo has its stem."""
  expected = _get_collections(name)
  found = {x: _get_collections(f"{source.path.name}/{x}") for x in candidates}
  # AVA and Flickr number their photos independently, so the other's file is another photo.
  compatible = [x for x, actual in found.items() if actual & expected or not (actual and expected)]
  attributed = [x for x in compatible if expected and found[x] == expected]
  matches = attributed or compatible
  matches = [x for x in matches if posixpath.basename(x) == posixpath.basename(name)] or matches
  if not matches:
    return None
  if not (attributed or is_unique):
    cause = "another listed photo has the same base name"
  elif len(matches) > 1 and len({source.read(match) for match in matches}) > 1:
    cause = "their contents differ"
  else:
    return matches[0]
  raise ManualDownloadError(
    f"{name} is ambiguous in {source.path}: it may be {first_few(matches)}, and {cause}. Put the"
    f" right file at perspective_v1/{name}."
  )
