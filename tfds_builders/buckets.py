"""Paths in a bucket, whose failures are all `OSError`s, as those of a local disk are."""

import contextlib
import functools
import pathlib
from collections.abc import Iterator
from typing import Any, Self

# These report a fault of the caller or of a file's content, and not a failed request.
_UNTRANSLATED_ERRORS = (
  OSError,
  AttributeError,
  MemoryError,
  NotImplementedError,
  TypeError,
  UnicodeError,
)


def create_bucket_path(url: str) -> pathlib.Path:
  """Returns a `UPath`. The paths derived from it, and their open files, translate errors too."""
  import upath  # Few runs need it.

  # Other hosts and runs change a bucket, so its listings must not be remembered.
  path: Any = upath.UPath(url, use_listings_cache=False)
  # UPath has no public way to set this, and hands it on to each derived path.
  path._fs_cached = _ErrorTranslatingProxy(path.fs, url)
  return path


class _ErrorTranslatingProxy:
  """Wraps an fsspec file system or file.

  Their libraries share no base error: gcsfs alone raises its own `HttpError` and `ChecksumError`,
  `ValueError`, and the errors of aiohttp and google-auth.
  """

  def __init__(self, target: Any, location: str) -> None:
    self._target, self._location = target, location

  def __getattr__(self, name: str) -> Any:
    attribute = getattr(object.__getattribute__(self, "_target"), name)
    if not callable(attribute):
      return attribute

    @functools.wraps(attribute)
    def call_method(*args: Any, **kwargs: Any) -> Any:
      with self._translate_errors():
        result = attribute(*args, **kwargs)
      return _ErrorTranslatingProxy(result, self._location) if name == "open" else result

    return call_method

  def __enter__(self) -> Self:
    self._target.__enter__()
    return self

  def __exit__(self, *exception_info: object) -> None:
    with self._translate_errors():  # Closing a file uploads it.
      self._target.__exit__(*exception_info)

  def __iter__(self) -> Iterator[Any]:
    while line := self.readline():
      yield line

  @contextlib.contextmanager
  def _translate_errors(self) -> Iterator[None]:
    try:
      yield
    except _UNTRANSLATED_ERRORS:
      raise
    except Exception as error:
      message = f"A request to {self._location} failed with {type(error).__name__}: {error}"
      raise OSError(message) from error
