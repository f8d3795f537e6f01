"""Errors that the user can fix, and wording that they share."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
  """A setting or a file is wrong. The message is complete without a traceback."""


class MissingDataError(InputError):
  """A cue's files are not where they should be."""


class ManualDownloadError(MissingDataError):
  """Files that users must fetch by hand are absent. Other cues can still run."""


def unknown(kind: str, name: object, choices: Iterable[object], more: str = "") -> InputError:
  """The error for a misspelt name, with the nearest choice and all the valid ones."""
  names = [str(choice) for choice in choices]
  nearest = [] if str(name).isdigit() else difflib.get_close_matches(str(name), names, n=1)
  hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
  return InputError(f"Unknown {kind} {name!r}.{hint} Valid choices: {', '.join(names)}{more}.")


def first_few(items: Sequence[str], separator: str = ", ") -> str:
  """Lists the first three items and counts the rest."""
  rest = f" and {len(items) - 3:,} more" if len(items) > 3 else ""
  return separator.join(items[:3]) + rest
