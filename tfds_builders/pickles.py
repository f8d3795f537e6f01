"""Reads pickles that hold only plain containers and NumPy data."""

import io
import reprlib
from typing import Any, BinaryIO

import numpy as np

from tfds_builders.errors import InputError
from tfds_builders.folders import TaskFolder
from tfds_builders.unpickler import DataUnpickler


def load_pickle(file: BinaryIO, name: str) -> Any:
  """Unpickles a seekable file without running any code that it names.

  Paths become strings, `Counter` and `defaultdict` a dict, `deque` a list, `slice` a tuple and
  `Decimal` a float.
  """
  try:
    return DataUnpickler(file).load()
  except EOFError as error:
    raise InputError(f"Cannot read {name}: it is truncated.") from error
  except Exception as error:  # A damaged pickle can raise nearly anything.
    raise InputError(f"Cannot read {name}: {error}.") from error


def read_entries(folder: TaskFolder, name: str) -> list[Any]:
  """The annotations in a pickle, which may be a list or a dictionary of them."""
  entries = load_pickle(io.BytesIO(folder.read(name)), str(folder.path / name))
  if not (isinstance(entries, dict | list | tuple) or getattr(entries, "ndim", 0) > 0):
    raise InputError(f"{folder.path / name} holds a {type(entries).__name__}, not annotations.")
  return list(entries.values() if isinstance(entries, dict) else entries)


def binary_label(label: Any) -> float:
  """Reads 0 or 1 from any of the types that a pickle may use for it."""
  values = [label] if isinstance(label, int) else np.ravel(label).tolist()
  if values not in ([0], [1]):
    raise ValueError(f"the label is {reprlib.repr(label)}, not 0 or 1")
  return float(values[0])
