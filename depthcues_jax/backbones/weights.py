"""Fits PyTorch's tensors to a network's parameters, with nothing left over on either side."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from depthcues_jax.backbones.architecture import Architecture, Arrays, parameter_shapes
from depthcues_jax.backbones.recomputed import check_recomputed
from tfds_builders.errors import InputError, first_few

Shapes = Mapping[str, tuple[int, ...]]

# Linear layers that some checkpoints store as one and others in parts.
_FUSED = {"qkv": ("query", "key", "value"), "fc1": ("gate", "up")}


def convert(tensors: Arrays, spec: Architecture, location: str) -> dict[str, Any]:
  """Gives the parameters. Each must be filled, and each tensor used or known to be unused."""
  check_recomputed(tensors, spec, location)
  names = {old: new for old in tensors if (new := spec.rename(old)) is not None}
  origins = {new: old for old, new in names.items()}
  if len(origins) < len(names):
    raise InputError(f"{location} holds some parameters twice, under different names.")
  params = spec.adapt({new: tensors[old] for new, old in origins.items()}, location)
  return fit(params, parameter_shapes(spec), location, origins)


def fit(
  tensors: Arrays, shapes: Shapes, location: str, origins: Mapping[str, str] | None = None
) -> dict[str, Any]:
  """Nests renamed tensors, in Flax's axis order. Errors call them by their `origins`."""
  params = {
    name: _to_flax_axes(tensor, len(shapes[name])) if _is_kernel(name, tensor, shapes) else tensor
    for name, tensor in _regroup(tensors, shapes).items()
  }
  faults = {
    "parameters left unfilled": [name for name in shapes if name not in params],
    "tensors unaccounted for": [
      (origins or {}).get(name, name) for name in params if name not in shapes
    ],
    "wrong shapes": [
      f"{name} is {params[name].shape}, not {shape}"
      for name, shape in shapes.items()
      if name in params and params[name].shape != shape
    ],
  }
  if found := [f"{fault}: {first_few(names)}" for fault, names in faults.items() if names]:
    raise InputError(f"{location} does not fit its architecture. It has {'; '.join(found)}.")
  return traverse_util.unflatten_dict(params, sep=".")


def _regroup(tensors: Arrays, shapes: Shapes) -> Arrays:
  """Joins or splits linear layers, along their outputs, as the network wants them."""
  tensors = dict(tensors)
  for name in [*shapes, *tensors]:
    for whole, pieces in _FUSED.items():
      parts = [name.replace(f"{whole}.", f"{piece}.") for piece in pieces]
      if name not in tensors and all(part in tensors for part in parts):
        if name in shapes and len({tensors[part].shape for part in parts}) == 1:
          tensors[name] = np.concatenate([tensors.pop(part) for part in parts])
      elif name not in shapes and all(part in shapes and part not in tensors for part in parts):
        tensors |= zip(parts, np.array_split(tensors.pop(name), len(parts)), strict=True)
  return tensors


def _is_kernel(name: str, tensor: np.ndarray, shapes: Shapes) -> bool:
  return name in shapes and name.endswith(".kernel") and tensor.ndim >= 2


def _to_flax_axes(kernel: np.ndarray, rank: int) -> np.ndarray:
  """(out, in, row, column) becomes (row, column, in, out), which a linear layer flattens."""
  kernel = np.moveaxis(kernel, (0, 1), (-1, -2))
  return kernel.reshape(-1, kernel.shape[-1]) if rank == 2 else kernel
