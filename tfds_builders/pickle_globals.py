"""The globals that a pickle may name, and the validation of NumPy's pickled state."""

import collections
import datetime
import pathlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# NumPy gives these two no public name, but its pickles are made of them.
_NUMPY_SCALAR: Any = np.float32(0).__reduce__()[0]
_NUMPY_FROMBUFFER: Any = np.zeros(1).__reduce_ex__(5)[0]
# Flags of a dtype. The second are those that say how its items are stored and pickled.
_ALIGNED_STRUCT, _ITEM_FLAGS = 0x80, 0x67


class Constructor(NamedTuple):
  function: Callable[..., Any]
  argument_types: tuple[type, ...] = ()  # Each argument must have one of these.


def create_empty_array(*_: object) -> np.ndarray:
  """Replaces NumPy's constructor, which can wrap raw memory. The state fills it in."""
  return np.empty(0, np.int8)


def create_dtype(code: str, *_: object) -> np.dtype:
  if not re.fullmatch(r"[biufcOSUVMm]\d+", code):
    raise ValueError(f"the dtype {code[:20]!r} is not supported")
  return np.dtype(code, copy=True)


def set_dtype_state(dtype: Any, state: tuple[Any, ...]) -> None:
  """`__setstate__` trusts offsets and flags, so the public constructor recomputes them."""
  _, byte_order, subarray, names, fields, itemsize, _, flags, *metadata = state
  if names is not None:
    formats, offsets = ([fields[name][index] for name in names] for index in (0, 1))
    layout: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
    expected: Any = np.dtype(layout, align=bool(flags & _ALIGNED_STRUCT))
  elif subarray is not None:
    expected = np.dtype(subarray)
  elif dtype.kind in "Mm":
    unit, count, *_ = metadata[0][1]
    expected = np.dtype(f"{byte_order}{dtype.kind}8[{count:d}{unit.decode()}]")
  else:
    expected = dtype.newbyteorder(byte_order)
  _, arguments, expected_state = expected.__reduce__()
  is_consistent = arguments == dtype.__reduce__()[1] and expected_state[1:7] == state[1:7]
  if not is_consistent or (flags ^ expected.flags) & _ITEM_FLAGS:
    raise ValueError("a dtype's state is inconsistent")
  dtype.__setstate__(expected_state)


def _check_raw_dtype(dtype: object) -> None:
  if not isinstance(dtype, np.dtype) or dtype.hasobject:
    raise ValueError("raw bytes need a dtype without objects")


def _create_scalar(dtype: np.dtype, content: bytes) -> Any:
  _check_raw_dtype(dtype)
  return _NUMPY_SCALAR(dtype, content)


def _create_array_from_buffer(content: bytes, dtype: np.dtype, *layout: object) -> np.ndarray:
  _check_raw_dtype(dtype)
  return _NUMPY_FROMBUFFER(content, dtype, *layout)


def _create_path_constructor(path_type: type[pathlib.PurePath]) -> Constructor:
  return Constructor(lambda *parts: path_type(*parts).as_posix(), (str,))


# These may be named, as the factory of a defaultdict is, but not called.
TYPES: dict[str, type] = {
  **{f"builtins.{x.__name__}": x for x in (bool, dict, float, int, list, str, tuple)},
  "numpy.ndarray": np.ndarray,
}
# Other containers become a dict, list or tuple, whose deallocation cannot overflow the C stack.
CONSTRUCTORS = {
  "builtins.bytes": Constructor(bytes),
  "builtins.bytearray": Constructor(bytearray, (bytes,)),
  "builtins.complex": Constructor(complex, (float,)),
  "builtins.frozenset": Constructor(frozenset, (list,)),
  "builtins.range": Constructor(range, (int,)),
  "builtins.set": Constructor(set, (list,)),
  "builtins.slice": Constructor(lambda start, stop, step: (start, stop, step), (object,)),
  "collections.Counter": Constructor(lambda counts: counts.copy(), (dict,)),
  "collections.OrderedDict": Constructor(collections.OrderedDict),
  "collections.defaultdict": Constructor(lambda factory=None: {}, (object,)),
  "collections.deque": Constructor(lambda items=(), maxlen=None: list(items), (tuple, list, int)),
  "datetime.date": Constructor(datetime.date, (bytes,)),
  "datetime.datetime": Constructor(datetime.datetime, (bytes, datetime.timezone)),
  "datetime.time": Constructor(datetime.time, (bytes, datetime.timezone)),
  "datetime.timedelta": Constructor(datetime.timedelta, (int,)),
  "datetime.timezone": Constructor(datetime.timezone, (datetime.timedelta, str)),
  "decimal.Decimal": Constructor(lambda text: float(text), (str,)),
  "pathlib.PosixPath": _create_path_constructor(pathlib.PurePosixPath),
  "pathlib.PurePosixPath": _create_path_constructor(pathlib.PurePosixPath),
  "pathlib.PureWindowsPath": _create_path_constructor(pathlib.PureWindowsPath),
  "pathlib.WindowsPath": _create_path_constructor(pathlib.PureWindowsPath),
  # Protocols 0 to 2 spell bytes as a call that encodes Latin-1 text.
  "_codecs.encode": Constructor(lambda text, _: text.encode("latin1"), (str,)),
  "numpy.dtype": Constructor(create_dtype, (str, int)),
  "numpy._core.multiarray._reconstruct": Constructor(create_empty_array, (type, tuple, bytes)),
  "numpy._core.multiarray.scalar": Constructor(_create_scalar, (np.dtype, bytes)),
  "numpy._core.numeric._frombuffer": Constructor(
    _create_array_from_buffer, (bytes, bytearray, np.dtype, tuple, str, type(None))
  ),
}
_CURRENT_MODULES = {
  "__builtin__": "builtins",
  "numpy.core.multiarray": "numpy._core.multiarray",
  "numpy.core.numeric": "numpy._core.numeric",
  "pathlib._local": "pathlib",  # Python 3.13.
}
# Protocols 0 to 2 use the names of Python 2.
_CURRENT_NAMES = {"long": "int", "unicode": "str", "xrange": "range"}


def find_global(module: str, name: str) -> Any:
  key = f"{_CURRENT_MODULES.get(module, module)}.{_CURRENT_NAMES.get(name, name)}"
  if key not in TYPES and key not in CONSTRUCTORS:
    raise ValueError(
      f"it refers to {module}.{name}, and only plain containers and NumPy data are allowed"
    )
  return TYPES[key] if key in TYPES else CONSTRUCTORS[key].function
