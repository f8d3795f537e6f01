"""Downloads files from the Hugging Face hub into a directory that may hold the user's files too."""

import hashlib
import pathlib
import re
from collections.abc import Iterable
from typing import Any

import huggingface_hub

from tfds_builders.errors import MissingDataError
from tfds_builders.locks import hold_lock

# Where the hub's client keeps partial downloads, and a `.metadata` file for each finished one.
_METADATA_DIRECTORY = ".cache/huggingface/download"
_LISTING_TIMEOUT_SECONDS = 30


class DownloadError(MissingDataError):
  """The hub is unreachable, or a transfer failed."""


def download_files(
  repo_id: str, repo_type: str, pattern: re.Pattern[str], output_directory: pathlib.Path
) -> None:
  """Downloads the files whose paths start with a match of `pattern`.

  An existing file is replaced only if it is an earlier download whose size is no longer the hub's.
  """
  api = huggingface_hub.HfApi()
  url = f"{api.endpoint}/{'datasets/' if repo_type == 'dataset' else ''}{repo_id}"
  try:
    # `snapshot_download` would only log a warning if the hub is unreachable.
    repository: Any = api.repo_info(
      repo_id, repo_type=repo_type, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS
    )
    files = [file for file in repository.siblings or () if pattern.match(file.rfilename)]
    with hold_lock(output_directory / ".cache/lock"):
      for file in files:
        name, path = file.rfilename, output_directory / file.rfilename
        is_outdated = path.is_file() and path.stat().st_size != file.size
        if is_outdated and _is_downloaded(output_directory, name):
          path.unlink()
        if not path.exists():
          api.hf_hub_download(
            repo_id, name, repo_type=repo_type, revision=repository.sha, local_dir=output_directory
          )
  except Exception as error:  # The hub's client and its transport share no base error.
    cause = f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(". :")
    raise DownloadError(
      f"Cannot download from {url} to {output_directory} ({cause}). Run again with access to the"
      " hub, or set data_dir to a copy of the data."
    ) from error
  if not files:
    raise MissingDataError(f"{url} has no file that matches {pattern.pattern!r}.")


def list_downloads(
  directory: pathlib.Path, patterns: Iterable[re.Pattern[str]]
) -> list[pathlib.Path]:
  """The files that `download_files` wrote for `patterns`, with metadata and partial downloads."""
  metadata_directory, patterns = directory / _METADATA_DIRECTORY, list(patterns)
  paths = list(metadata_directory.rglob("*.incomplete"))
  for metadata in metadata_directory.rglob("*.metadata"):
    name = metadata.relative_to(metadata_directory).with_suffix("").as_posix()
    if any(pattern.match(name) for pattern in patterns) and _is_downloaded(directory, name):
      paths += [directory / name, metadata]
  return paths


def _is_downloaded(directory: pathlib.Path, name: str) -> bool:
  """Whether the file `name` has the content that the hub's client recorded in its ETag."""
  path, metadata = directory / name, directory / _METADATA_DIRECTORY / f"{name}.metadata"
  if path.is_symlink() or not (path.is_file() and metadata.is_file()):
    return False
  etag = "".join(metadata.read_text(errors="replace").splitlines()[1:2])
  # A file in large-file storage has its SHA-256, and any other its Git blob id.
  is_blob = len(etag) == hashlib.sha1().digest_size * 2
  state = hashlib.sha1(b"blob %d\0" % path.stat().st_size) if is_blob else hashlib.sha256()
  with path.open("rb") as file:
    return hashlib.file_digest(file, lambda: state).hexdigest() == etag
