"""Converts records to and from `tf.train.Example`, as TFDS does but in a fraction of the time.

TFDS walks its feature tree for every record, and holds the GIL while it does.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

_LIST_NAMES = {"f": "float_list", "i": "int64_list"}  # By the dtype's kind.


class _Field(NamedTuple):
  shape: tuple[int, ...]  # With -1 for the number of instances.
  dtype: np.dtype
  is_buffer: bool  # An array that is stored as one string of bytes.
  list_name: str


class RecordCodec:
  """Supports the builders' features: strings, and tensors with at most one unknown dimension."""

  def __init__(self, features: tfds.features.FeaturesDict) -> None:
    self._fields = {}
    for name, feature in features.items():
      shape = tuple(-1 if length is None else length for length in feature.shape)
      dtype, stored = np.dtype(feature.np_dtype), feature.get_serialized_info()
      list_name = _LIST_NAMES.get(np.dtype(stored.np_dtype).kind, "bytes_list")
      is_buffer = dtype.kind in _LIST_NAMES and list_name == "bytes_list"
      self._fields[name] = _Field(shape, dtype, is_buffer, list_name)

  def serialize(self, record: Mapping[str, Any]) -> bytes:
    """Strings in `record` must be `bytes`."""
    example = tf_example_pb2.Example()
    for name, field in self._fields.items():
      values = [record[name]]
      if field.shape:
        array = np.asarray(record[name], field.dtype)
        values = [array.tobytes()] if field.is_buffer else array.ravel().tolist()
      getattr(example.features.feature[name], field.list_name).value.extend(values)
    return example.SerializeToString()

  def deserialize(self, serialized: bytes) -> dict[str, Any]:
    features, record = tf_example_pb2.Example.FromString(serialized).features.feature, {}
    for name, field in self._fields.items():
      values = getattr(features[name], field.list_name).value[:]
      if field.is_buffer:
        record[name] = np.frombuffer(values[0], field.dtype).reshape(field.shape)
      elif field.shape:
        record[name] = np.array(values, field.dtype).reshape(field.shape)
      else:
        record[name] = values[0]
    return record
