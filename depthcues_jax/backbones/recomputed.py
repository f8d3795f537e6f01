"""Stored tensors that a network recomputes. They are read only to be compared."""

import math

import numpy as np

from depthcues_jax.backbones import positions
from depthcues_jax.backbones.architecture import Architecture, Arrays, apply_renames
from depthcues_jax.backbones.vit import ViTSpec
from tfds_builders.errors import InputError

_TABLE_TOLERANCE = 2**-8  # One bfloat16 ulp below 1.


def is_recomputed(spec: Architecture, name: str) -> bool:
  return name.endswith("position_ids") or (
    isinstance(spec, ViTSpec)
    and spec.positions == "sincos"
    and apply_renames(spec.renames, name) == "positions"
  )


def check_recomputed(tensors: Arrays, spec: Architecture, location: str) -> None:
  """Raises if a stored tensor differs from the one that the network uses instead."""
  for name, tensor in tensors.items():
    if name.endswith("position_ids"):
      # Checkpoint merging tools turn them into inexact floats.
      if not np.array_equal(np.rint(tensor).ravel(), np.arange(tensor.size)):
        raise InputError(
          f"{location} has a {name} that is not 0, 1, 2, ..., and only that order is supported."
          " If the model does not use the tensor, delete it from the checkpoint."
        )
    elif is_recomputed(spec, name) and not _is_sincos_table(tensor):
      raise InputError(
        f"{location} has a {name} that differs from MAE's fixed sine-cosine table, which would"
        ' replace it. To use the stored table, set "model_type" to "vit" in config.json.'
      )


def _is_sincos_table(tensor: np.ndarray) -> bool:
  """`tensor` is [1, 1 + H·W, D], and the class token's row must be zero."""
  rows = tensor.reshape(-1, tensor.shape[-1])
  side, width = math.isqrt(len(rows)), rows.shape[1]
  table = positions.sincos_table((side, side), width).reshape(side * side, -1)
  expected = np.pad(table, [(1, 0), (0, 0)])
  return rows.shape == expected.shape and np.allclose(rows, expected, 0, _TABLE_TOLERANCE)
