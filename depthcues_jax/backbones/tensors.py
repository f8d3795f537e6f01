"""Reads a checkpoint's tensors. Only PyTorch's own pickles need PyTorch."""

import argparse
import pathlib
import pickle
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16, in which some checkpoints are stored.
import numpy as np
import safetensors

from depthcues_jax.backbones import files, hub
from depthcues_jax.backbones.architecture import Architecture, Arrays
from depthcues_jax.backbones.pytorch import import_extra
from depthcues_jax.backbones.recomputed import is_recomputed
from depthcues_jax.progress import say
from tfds_builders.errors import InputError

_FLOATS = ("F16", "BF16", "F32", "F64")
# Where a pickle may hold a state dict, in order of preference: averaged weights first, as in timm.
_AVERAGED_KEYS, _RAW_KEYS = ("state_dict_ema", "model_ema"), ("model", "state_dict")

NameFilter = Callable[[str], bool]


def read_tensors(location: str, spec: Architecture) -> tuple[Arrays, str]:
  """Gives the tensors that `spec` may need, in float32, and their source.

  The source is a folder, a URL, or a hub id and its commit. If a file holds several models, the
  key of the chosen one follows.
  """
  tensors: Arrays = {}
  chosen_keys = ""
  for part in spec.parts:
    prefix = f"{part}." if part else ""

    def is_needed(name: str, prefix: str = prefix) -> bool:
      return spec.rename(prefix + name) is not None or is_recomputed(spec, prefix + name)

    for path in files.weight_files(location, part):
      if path.suffix == ".safetensors":
        found = _read_safetensors(path, is_needed)
      else:
        found, key = _read_pickle(path, is_needed)
        chosen_keys += f" ({prefix}{key})" if key else ""
      tensors |= {prefix + name: tensor for name, tensor in found.items()}
  is_on_hub = not (files.is_folder(location) or files.is_url(location))
  commit = f"@{hub.get_commit(location, path)}" if is_on_hub else ""
  return tensors, f"{location}{commit}{chosen_keys}"


def _read_safetensors(path: pathlib.Path, is_needed: NameFilter) -> Arrays:
  try:
    with safetensors.safe_open(path, "numpy") as file:
      names = list(filter(is_needed, file.keys()))
      for name in names:
        kind = file.get_slice(name).get_dtype()
        if kind not in _FLOATS and not name.endswith("position_ids"):
          raise InputError(f"{path} holds {name} as {kind}. Quantised weights are not supported.")
      return {name: file.get_tensor(name).astype(np.float32, copy=False) for name in names}
  except safetensors.SafetensorError as error:
    raise _unreadable(path, error) from error


def _read_pickle(path: pathlib.Path, is_needed: NameFilter) -> tuple[Arrays, str | None]:
  """Also returns the key of the chosen state dict, if the file has several."""
  torch = import_extra("torch", f"Reading {path}")
  try:
    # Training scripts often save their flags, which are harmless, beside the weights.
    with torch.serialization.safe_globals([argparse.Namespace]):
      state = torch.load(path, map_location="cpu", weights_only=True)
  except pickle.UnpicklingError as error:
    raise InputError(
      f"{path} is damaged, or holds objects that could run code as they load. If you trust it, save"
      " its tensors alone."
    ) from error
  except (RuntimeError, EOFError, OSError) as error:
    raise _unreadable(path, error) from error

  def is_state_dict(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(torch.is_tensor, value.values()))

  keys, has_alternatives = [], False
  while isinstance(state, dict) and not is_state_dict(state):  # The keys may be nested.
    candidates = [key for key in _AVERAGED_KEYS if is_state_dict(state.get(key))]
    candidates += [key for key in _RAW_KEYS if isinstance(state.get(key), dict)]
    if not candidates:
      break
    keys.append(candidates[0])
    others = (x for key, x in state.items() if key != keys[-1])
    has_alternatives |= len(candidates) > 1 or any(map(is_state_dict, others))
    state = state[keys[-1]]
  if not is_state_dict(state):
    expected = ", ".join(_AVERAGED_KEYS + _RAW_KEYS)
    raise InputError(f"{path} has no state dict, at its top or under any of {expected}.")
  if keys and keys[-1] in _AVERAGED_KEYS:  # Undoes the wrapping of PyTorch's AveragedModel.
    state = {name.removeprefix("module."): x for name, x in state.items() if name != "n_averaged"}
  key = ".".join(keys) if has_alternatives else None
  if key:
    say(f"{path} holds several state dicts. Loading {key!r}; to use another, save it alone.")
  return {name: state[name].detach().float().numpy() for name in filter(is_needed, state)}, key


def _unreadable(path: pathlib.Path, error: Exception) -> InputError:
  reason = str(error).partition(". ")[0] or "it ends early"
  return InputError(f"Cannot read {path}: {reason}. Delete it and fetch it again.")
