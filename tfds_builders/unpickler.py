"""An unpickler for untrusted data, whose time and memory are linear in the file's size.

It extends the Python implementation, because the C one has no hook but `find_class`. That cannot
stop a pickle from changing a class, crashing NumPy, or overflowing the stack while hashing a key.
"""

import collections
import io
import math
import operator
import pickle
from collections.abc import Callable, Collection, Iterable
from typing import Any, BinaryIO, ClassVar

import numpy as np

from tfds_builders import pickle_globals

_MAX_DEPTH = 32
# The budget of items, with each counted as often as it is copied or referred to.
_BASE_ITEM_BUDGET, _ITEMS_PER_BYTE = 2**22, 16
_MAX_HASH_COLLISIONS = 64
_READ_BYTES = 2**24
_ARGUMENT_TYPES = {id(x.function): x.argument_types for x in pickle_globals.CONSTRUCTORS.values()}
_CONTAINERS = (list, tuple, dict, set, frozenset, range, np.ndarray, np.dtype)
_SCALAR_TYPES = {str, bytes, int, float, bool, type(None)}

# Typeshed omits the attributes that the opcodes' handlers use.
_Unpickler: Any = pickle._Unpickler


def _reject_opcode(_: object) -> None:
  raise pickle.UnpicklingError("it is damaged, or holds more than plain containers and NumPy data")


class DataUnpickler(_Unpickler):
  def __init__(self, file: BinaryIO) -> None:
    super().__init__(file)
    start = file.tell()
    self._byte_count = file.seek(0, io.SEEK_END) - start
    file.seek(start)
    self._item_budget = _BASE_ITEM_BUDGET + _ITEMS_PER_BYTE * self._byte_count
    # By id. An array or dtype takes its state once, before any use.
    self._awaiting_state: dict[int, Any] = {}
    self._keys_by_hash: dict[int, set[Any]] = collections.defaultdict(set)

  def load(self) -> Any:
    value = super().load()
    self._check_nesting([value])
    return value

  def find_class(self, module: str, name: str) -> Any:
    return pickle_globals.find_global(module, name)

  def _charge_items(self, count: int) -> None:
    self._item_budget -= count
    if self._item_budget < 0:
      raise pickle.UnpicklingError(f"it expands far beyond its {self._byte_count:,} bytes")

  def _check_initialized(self, values: Iterable[Any]) -> None:
    if self._awaiting_state and not self._awaiting_state.keys().isdisjoint(map(id, values)):
      raise pickle.UnpicklingError("it uses an array or dtype that has no state")

  def _check_nesting(self, values: Iterable[Any]) -> None:
    """Bounds the work of any traversal, which visits a shared container once for each reference."""
    for _ in range(_MAX_DEPTH):
      level = [x for x in values if type(x) not in _SCALAR_TYPES and isinstance(x, _CONTAINERS)]
      if not level:
        return
      self._check_initialized(level)
      self._charge_items(sum(map(operator.length_hint, level)))
      values = (child for container in level for child in self._get_children(container))
    raise pickle.UnpicklingError(f"it is cyclic, or nested more than {_MAX_DEPTH} levels deep")

  def _get_children(self, container: Any) -> Iterable[Any]:
    if isinstance(container, dict):
      return container.values()  # `_check_keys` has seen the keys.
    if isinstance(container, np.ndarray):
      if not container.dtype.hasobject:
        return ()
      self._charge_items(container.size)
      return container.ravel().tolist()
    if isinstance(container, np.dtype):
      return container.subdtype or [field[0] for field in (container.fields or {}).values()]
    return () if isinstance(container, range) else container

  def _check_keys(self, keys: Collection[Any]) -> None:
    """Strings need no check: their hashes are cached and randomised."""
    if keys := [key for key in keys if type(key) is not str]:
      self._check_nesting(keys)
      for key in keys:
        (colliding := self._keys_by_hash[hash(key)]).add(key)
        if len(colliding) > _MAX_HASH_COLLISIONS:
          raise pickle.UnpicklingError("it has many keys with one hash")

  def _set_items(self, items: list[Any]) -> None:
    target, keys = self.stack[-1], items[::2]
    if not isinstance(target, dict):
      _reject_opcode(self)
    self._check_keys(keys)
    target.update(zip(keys, items[1::2], strict=True))

  def _load_setitems(self) -> None:
    self._set_items(self.pop_mark())

  def _load_setitem(self) -> None:
    value, key = self.stack.pop(), self.stack.pop()
    self._set_items([key, value])

  def _load_dict(self) -> None:
    items = self.pop_mark()
    self.append({})
    self._set_items(items)

  def _load_additems(self) -> None:
    self._check_keys(self.stack)
    self.load_additems()

  def _load_frozenset(self) -> None:
    self._check_keys(self.stack)
    self.load_frozenset()

  def _load_bytearray(self) -> None:
    """Grows with what it reads. The base class allocates the declared length."""
    length, content = int.from_bytes(self.read(8), "little"), bytearray()
    while chunk := self.read(min(length - len(content), _READ_BYTES)):
      content += chunk
    self.append(content)

  def _load_reduce(self) -> None:
    arguments, function = self.stack.pop(), self.stack[-1]
    types = _ARGUMENT_TYPES.get(id(function))
    if types is None or type(arguments) is not tuple:
      _reject_opcode(self)
    self._charge_items(len(arguments) + sum(map(operator.length_hint, arguments)))
    if not all(isinstance(argument, types or ()) for argument in arguments):
      _reject_opcode(self)
    self._check_initialized(arguments)
    if function in (set, frozenset) and arguments:
      self._check_keys(arguments[0])
    self.stack[-1] = value = function(*arguments)
    if function in (pickle_globals.create_dtype, pickle_globals.create_empty_array):
      self._awaiting_state[id(value)] = value

  def _load_build(self) -> None:
    state, target = self.stack.pop(), self.stack[-1]
    if id(target) not in self._awaiting_state or type(state) is not tuple:
      _reject_opcode(self)
    if isinstance(target, np.dtype):
      self._check_nesting(state)
      pickle_globals.set_dtype_state(target, state)
    else:
      self._check_array_state(*state)
      target.__setstate__(state)
    del self._awaiting_state[id(target)]

  def _check_array_state(self, _: int, shape: Any, dtype: Any, __: bool, content: Any) -> None:
    """NumPy allocates the declared shape, and reads past the end of a short list of objects."""
    if not (isinstance(dtype, np.dtype) and type(shape) is tuple and len(shape) <= _MAX_DEPTH):
      _reject_opcode(self)
    self._check_initialized([dtype])
    size = math.prod(map(operator.index, shape))
    self._charge_items(abs(size) * max(dtype.itemsize, 1))
    if dtype.hasobject:
      self._check_nesting([dtype, content])
    if len(content) != (size if dtype.hasobject else size * dtype.itemsize):
      raise pickle.UnpicklingError("an array's data does not match its shape")

  _OVERRIDES: ClassVar[dict[bytes, Callable[[Any], None]]] = {
    pickle.ADDITEMS: _load_additems,
    pickle.BUILD: _load_build,
    pickle.BYTEARRAY8: _load_bytearray,
    pickle.DICT: _load_dict,
    pickle.FROZENSET: _load_frozenset,
    pickle.REDUCE: _load_reduce,
    pickle.SETITEM: _load_setitem,
    pickle.SETITEMS: _load_setitems,
    # These instantiate classes, use external state, or make integers that are slow to hash.
    **dict.fromkeys((pickle.INST, pickle.OBJ, pickle.NEWOBJ, pickle.NEWOBJ_EX), _reject_opcode),
    **dict.fromkeys((pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.LONG4), _reject_opcode),
    pickle.READONLY_BUFFER: _reject_opcode,
  }
  dispatch = (
    dict.fromkeys(range(256), _reject_opcode)
    | _Unpickler.dispatch
    | {opcode[0]: handler for opcode, handler in _OVERRIDES.items()}
  )
