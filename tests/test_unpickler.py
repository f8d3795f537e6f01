"""Any pickle gives the value that `pickle` gives or an `InputError`, within bounded memory."""

import collections
import datetime
import decimal
import io
import pathlib
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
import toys

import tfds_builders
from tfds_builders.errors import InputError
from tfds_builders.pickles import load_pickle

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
STRUCTURED = np.dtype([("name", "O"), ("box", "f4", (2,))])
LEAVES = [
  *(None, True, -1, 300, 2**70, 0.5, 1j, "é", b"", b"\xff", bytearray(b"ab"), range(2, 9, 3)),
  *({1, (2, "a")}, frozenset([0.5]), datetime.date(2024, 2, 29), datetime.timedelta(3, 4)),
  datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.UTC),
  *(np.float32(2), np.bool_(True), np.str_("ab"), np.str_(""), np.datetime64("2024-01-02")),
  *(np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype=">i2"), np.zeros((0, 4)), np.array(7)),
  np.arange(8).reshape(2, 2, 2).transpose(1, 0, 2),
  np.array(["a", "bc"]),
  np.array([[1], np.arange(2), None], object),
  np.array([(np.array(["a", None]), (1, 2))], STRUCTURED),
  np.array([(1, 2)], np.dtype("i1,f8", align=True)),
  np.dtype("u2"),
]


def load_bytes(content):
  return load_pickle(io.BytesIO(content), "file")


def generate_value(rng, depth=3):
  if not depth or rng.random() < 0.2:
    return LEAVES[rng.integers(len(LEAVES))]
  items = [generate_value(rng, depth - 1) for _ in range(rng.integers(4))]
  pairs = zip(("a", 1, (2, "b")), items, strict=False)
  return [items * 2, tuple(items), dict(pairs), collections.OrderedDict(a=items)][rng.integers(4)]


def normalize(value):
  """A form that `==` compares by type and content, NaN included."""
  if isinstance(value, np.ndarray | np.generic):
    content = normalize(value.tolist()) if value.dtype.hasobject else value.tobytes()
    return type(value), value.dtype.descr, value.shape, content
  if isinstance(value, dict):
    return type(value), normalize(list(value.items()))
  if isinstance(value, list | tuple):
    return type(value), list(map(normalize, value))
  if isinstance(value, set | frozenset):
    return type(value), sorted(map(repr, value))
  return "callable" if callable(value) else (type(value), repr(value))


def mutate(content, rng):
  """Truncates, deletes or repeats a range, or changes a byte."""
  start = rng.integers(len(content))
  stop = start + rng.integers(1, 12)
  return [
    content[:start],
    content[:start] + content[stop:],
    content[:stop] + content[start:],
    content[:start] + rng.bytes(1) + content[start + 1 :],
    content[:start] + bytes([content[start] ^ 1 << rng.integers(8)]) + content[start + 1 :],
  ][rng.integers(5)]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_valid_pickles_load_as_with_pickle(protocol):
  rng = np.random.default_rng(protocol)
  for value in [*LEAVES, *(generate_value(rng) for _ in range(50))]:
    content = pickle.dumps(value, protocol)
    assert normalize(load_bytes(content)) == normalize(pickle.loads(content))


@pytest.mark.filterwarnings("ignore")  # `pickle` and NumPy warn about some mutations.
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_mutated_pickles_load_as_with_pickle_or_raise_input_error(protocol):
  rng, compared_count = np.random.default_rng(protocol), 0
  for _ in range(1500):
    content = mutate(pickle.dumps(generate_value(rng, 2), protocol), rng)
    try:
      actual = load_bytes(content)
    except InputError:
      continue
    try:  # Not `pickle.loads`, which allocates a memo as long as its largest index.
      expected = normalize(pickle._loads(content))
    except Exception:  # The mutation is in an argument that the replacement ignores.
      continue
    assert normalize(actual) == expected
    compared_count += 1
  assert compared_count > 50


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_standard_library_types_load_as_plain_values(protocol):
  cases = [
    (pathlib.Path("/data/a b.jpg"), "/data/a b.jpg"),
    (pathlib.PureWindowsPath(r"C:\data\a.jpg"), "C:/data/a.jpg"),
    (collections.Counter("aab"), {"a": 2, "b": 1}),
    (collections.deque([1, 2], maxlen=3), [1, 2]),
    (slice(1, None), (1, None, None)),
    (decimal.Decimal("0.25"), 0.25),
    *(
      (collections.defaultdict(factory, a=1), {"a": 1})
      for factory in (None, int, str, list, set, collections.Counter)
    ),
  ]
  for value, expected in cases:
    assert normalize(load_bytes(pickle.dumps(value, protocol))) == normalize(expected)


def test_annotations_may_have_paths_and_unused_fields(own_data_dir, tmp_path):
  options = {"source_dir": own_data_dir, "data_dir": tmp_path, "splits": ["val"]}
  expected = tfds_builders.LightShadow(**options).instances
  path = own_data_dir / "lightshadow_v1/val_annotations.pkl"
  entries = toys.read_pickle(path)
  for entry in entries.values():
    entry["fname"] = pathlib.Path(entry["fname"])
    entry["unused"] = [collections.Counter("ab"), range(1000), collections.defaultdict(str)]
  toys.write_pickle(path, entries)
  assert tfds_builders.LightShadow(**options).instances == expected


class Reduced:
  """Pickles as the given result of `__reduce__`."""

  def __init__(self, *reduced):
    self.reduced = reduced

  def __reduce__(self):
    return self.reduced


def create_array(shape, dtype, content):
  return Reduced(*np.zeros(1).__reduce__()[:2], (1, shape, dtype, False, content))


def create_dtype(code, *, fields=None, itemsize=-1, flags=0):
  state = (3, "|", None, fields and tuple(fields), fields, itemsize, 1, flags)
  return Reduced(np.dtype, (code, False, True), state)


def create_doubling(container_type, depth=28):
  value = container_type()
  for _ in range(depth):
    value = container_type([value, value])
  return value


def create_nested_arrays(depth):
  """An object array in an object array, and so on. `pickle.dumps` would exceed its stack."""
  dtype = pickle.dumps(np.dtype(object), 0)[:-1] + b"p99\n0"
  start = b"cnumpy._core.multiarray\n_reconstruct\n)R(K\1K\1\x85g99\n\x89]"
  return dtype + start * depth + b"N" + b"atb" * depth + b"."


HUGE = struct.pack("<Q", 2**33)
DEEP_TUPLE = b")" + b"\x85" * 200_000
LARGE_LIST = list(range(10_000))
# Bytes are a pickle, and anything else is pickled.
BOMBS = {
  "bytes_length": b"\x8e" + HUGE + b"a.",
  "bytearray_length": b"\x96" + HUGE + b"a.",
  "frame_length": b"\x95" + HUGE + b"N",
  "bytes_call": Reduced(bytes, (2**33,)),
  "bytearray_call": Reduced(bytearray, (2**33,)),
  "range": range(2**40),
  "list_of_range": Reduced(list, (range(2**40),)),
  "set_of_range": Reduced(set, (range(2**40),)),
  "repeated_copies": [Reduced(collections.deque, (LARGE_LIST,)) for _ in range(2000)],
  "array_shape": create_array((2**20, 2**13), np.dtype("u1"), b""),
  "array_of_empty_items": create_array((2**40,), np.dtype("V0"), b""),
  "array_of_empty_rows": np.zeros((2**40, 0)),
  "array_constructor": Reduced(np.ndarray, ((2**33,),)),
  "short_object_list": create_array((1000,), np.dtype(object), [1]),
  "pointers_as_bytes": create_array((1,), create_dtype("O8"), b"\1" * 8),
  "field_outside_item": create_dtype("V1", fields={"a": (np.dtype("f8"), 2**30)}, itemsize=1),
  "second_state": pickle.dumps(np.dtype("f4"), 0)[:-1] + b"(K\3V>\nNNNJ\0\0\0\1K\0K?tb.",
  "class_attribute": b"ccollections\nCounter\nN}Vupdate\nNs\x86b.",
  "shared_lists": create_doubling(list),
  "shared_tuples_as_key": b"}" + pickle.dumps(create_doubling(tuple, 60), 2)[2:-1] + b"Ns.",
  "colliding_keys": dict.fromkeys(range(0, 1000 * (2**61 - 1), 2**61 - 1)),
  "cycle": b"]q\0h\0a.",
  "deep_tuple": DEEP_TUPLE + b".",
  "deep_key": b"}" + DEEP_TUPLE + b"Ns.",
  "deep_set_item": b"\x8f(" + DEEP_TUPLE + b"\x90.",
  "deep_frozenset_item": b"(" + DEEP_TUPLE + b"\x91.",
  "deep_defaultdict": b"ccollections\ndefaultdict\nq\0"
  + b"h\0)RN" * 30_000
  + b"Ns"
  + b"s" * 29_999
  + b".",
  "deep_arrays": create_nested_arrays(20_000),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_raises_input_error_within_bounded_memory(name):
  content = BOMBS[name] if isinstance(BOMBS[name], bytes) else pickle.dumps(BOMBS[name])
  tracemalloc.start()
  try:
    with pytest.raises(InputError, match="Cannot read file"):
      load_bytes(content)
    assert tracemalloc.get_traced_memory()[1] < 2**26
  finally:
    tracemalloc.stop()


def test_the_nested_arrays_of_the_bomb_are_valid_at_a_small_depth():
  assert load_bytes(create_nested_arrays(3))[0][0][0] is None


def test_a_huge_memo_index_allocates_nothing():
  assert load_bytes(b"K\7r\xff\xff\xff\xff0j\xff\xff\xff\xff.") == 7
