"""Checks that predictions answer every question exactly once."""

import collections
import pathlib
from collections.abc import Collection, Iterable, Mapping, Sequence

from tfds_builders.errors import InputError, first_few


def mismatches(given: Iterable[str], expected: Collection[str], noun: str) -> dict[str, list[str]]:
  counts = collections.Counter(given)
  return {
    f"missing {noun}": [name for name in expected if name not in counts],
    f"repeated {noun}": [name for name, count in counts.items() if count > 1],
    f"unknown {noun}": [repr(name) for name in counts if name not in expected],
  }


def refuse_faults(path: pathlib.Path, faults: Mapping[str, Sequence[str]], advice: str) -> None:
  """Raises one error with the count and the first few of each kind of fault, if there are any."""
  if found := [f"{len(each):,} {kind}: {first_few(each)}" for kind, each in faults.items() if each]:
    raise InputError(f"{path} has {'; '.join(found)}. {advice}")
