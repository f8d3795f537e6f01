"""Downloads a checkpoint's files from the Hugging Face hub, or finds them in its cache."""

import contextlib
import http
import pathlib
from collections.abc import Sequence

import huggingface_hub.errors

from tfds_builders.errors import InputError


class UnreachableError(InputError):
  """The hub did not answer, and its cache does not tell whether the file exists."""


def download_first(repo_id: str, names: Sequence[str]) -> pathlib.Path | None:
  """Returns the local path of the first of `names` that the repository has, or None."""
  for index, name in enumerate(names):
    try:
      if path := _download_file(repo_id, name):
        return path
    except UnreachableError:
      # Any alternative will do. Only the cache is read, as each request would repeat the retries.
      for alternative in names[index + 1 :]:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repo_id, alternative), str):
          return pathlib.Path(cached)
      raise
  return None


def get_commit(repo_id: str, path: pathlib.Path) -> str:
  """Returns the commit of a cached file, from <repository>/snapshots/<commit>/<name>."""
  return path.parts[path.parts.index(_get_cache_directory(repo_id).name) + 2]


def _download_file(repo_id: str, name: str) -> pathlib.Path | None:
  try:
    return pathlib.Path(huggingface_hub.hf_hub_download(repo_id, name))
  except huggingface_hub.errors.RemoteEntryNotFoundError:
    return None
  except huggingface_hub.errors.GatedRepoError as error:
    raise InputError(
      f"{repo_id} is gated. Accept its terms at https://huggingface.co/{repo_id}, then run"
      " `hf auth login`."
    ) from error
  except huggingface_hub.errors.RepositoryNotFoundError as error:
    raise InputError(
      f"{repo_id!r} is neither a folder nor a model on the Hugging Face hub. Check the name; if"
      " the model is private, run `hf auth login`."
    ) from error
  except huggingface_hub.errors.LocalEntryNotFoundError as error:
    # A mirror of the hub may answer with a bare 404, which the client takes for an outage.
    status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
    if status == http.HTTPStatus.NOT_FOUND:
      _record_absence(repo_id, name)
      return None
    if _is_known_absent(repo_id, name):
      return None
    raise UnreachableError(
      f"{name} of {repo_id!r} is not in {huggingface_hub.constants.HF_HUB_CACHE}, and the Hugging"
      f" Face hub did not serve it ({type(error.__cause__ or error).__name__}). Check the name, the"
      " connection and HF_HUB_OFFLINE. For an offline machine, first run the `download` command on"
      " an online one with the same HF_HOME."
    ) from error
  except Exception as error:  # The hub's client and its transport share no base error.
    raise InputError(
      f"The download of {name} from {repo_id!r} on the Hugging Face hub failed or was cut off"
      f" ({type(error).__name__}). Check the name and the connection, and run the command again."
    ) from error


def _is_known_absent(repo_id: str, name: str) -> bool:
  """The cache records each 404, and the file listing of a repository after `hf download`."""
  if not isinstance(huggingface_hub.try_to_load_from_cache(repo_id, name), str | None):
    return True
  try:
    return all(file.path != name for file in huggingface_hub.get_cached_repo_tree(repo_id))
  except huggingface_hub.errors.CachedRepoTreeNotFoundError:
    return False


def _record_absence(repo_id: str, name: str) -> None:
  """Writes the marker that the client writes for the hub's own 404, for later offline loads."""
  directory = _get_cache_directory(repo_id)
  with contextlib.suppress(OSError):  # The cache may be read-only, or have no commit yet.
    marker = directory / ".no_exist" / (directory / "refs/main").read_text() / name
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()


def _get_cache_directory(repo_id: str) -> pathlib.Path:
  name = f"models--{repo_id.replace('/', '--')}"
  return pathlib.Path(huggingface_hub.constants.HF_HUB_CACHE, name)
