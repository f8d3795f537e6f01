"""Runs a PyTorch module from inside a JAX program. PyTorch is imported only when there is one."""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from depthcues_jax.backbones.architecture import is_aligned
from tfds_builders.errors import InputError

# From a module, normalised images [B, 3, H, W] and layers to grids [B, C, h, w], by layer.
Features = Callable[[Any, Any, tuple[int, ...]], Any]

# JAX calls back from a thread for each device and batch, and modules need not be thread-safe.
_LOCK = threading.RLock()
_ON_GPU: list[Any] = []  # The module that was last moved there, if any.


def import_extra(package: str, purpose: str) -> Any:
  try:
    return importlib.import_module(package)
  except ImportError as error:
    raise InputError(
      f"{purpose} needs {package}, which cannot be imported ({error}). Install the `torch` extra:"
      ' in a clone of the project, pip install -e ".[torch]".'
    ) from error


def share_gpu() -> None:
  """Stops JAX from reserving most of the GPU's memory, unless JAX has already started."""
  os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def call_module(module: Any, images: Any, layers: tuple[int, ...]) -> Any:
  return module(images)


class TorchForward:
  """A `Backbone.apply` that calls back into PyTorch. Its weights are not among the `params`."""

  def __init__(self, module_for: Callable[[int], Any], features: Features, dtype: str) -> None:
    """`module_for` gives the module for an image size, since some are built for only one."""
    share_gpu()
    self._torch = import_extra("torch", "A PyTorch backbone")
    self._module_for, self._features, self._dtype = module_for, features, dtype
    self._shapes: dict[Any, dict[int, tuple[int, ...]]] = {}

  def __call__(self, params: Any, images: jax.Array, layers: tuple[int, ...]) -> Any:
    key = (images.shape[1:], layers)
    if key not in self._shapes:
      sample = self._run(np.zeros((1, *images.shape[1:]), np.float32), layers)
      self._shapes[key] = {layer: grid.shape[1:] for layer, grid in sample.items()}
    shapes = {
      layer: jax.ShapeDtypeStruct((len(images), *shape), np.float32)
      for layer, shape in self._shapes[key].items()
    }
    return jax.pure_callback(lambda batch: self._run(batch, layers), shapes, images)

  def weights(self, size: int) -> dict[str, np.ndarray]:
    """The bytes of every parameter and buffer, as they are now."""
    with _LOCK:
      module = self._module_for(size)
      return {
        name: tensor.detach().cpu().contiguous().view(-1).view(self._torch.uint8).numpy()
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
      }

  def get_module_id(self, size: int) -> int:
    """Identifies the module among the objects that are alive in this process."""
    return id(self._module_for(size))

  def count_parameters(self, size: int) -> int:
    with _LOCK:
      return sum(tensor.numel() for tensor in self._module_for(size).parameters())

  def _run(self, images: Any, layers: tuple[int, ...]) -> dict[int, np.ndarray]:
    torch = self._torch
    batch = torch.from_numpy(np.array(images, np.float32)).permute(0, 3, 1, 2)
    with _LOCK, self._ready(self._module_for(batch.shape[-1])) as (module, device):
      grids = self._features(module, batch.to(device, _input_dtype(module)).contiguous(), layers)
      selected = {layer: _select_grid(grids, layer, batch.shape[2:]) for layer in layers}
      return {layer: x.permute(0, 2, 3, 1).float().cpu().numpy() for layer, x in selected.items()}

  @contextlib.contextmanager
  def _ready(self, module: Any) -> Iterator[tuple[Any, Any]]:
    """Sets up inference at the chosen precision, and afterwards restores the module's modes."""
    torch = self._torch
    device = self._place(module)
    modes = [(each, each.training) for each in module.modules()]
    try:
      with (
        torch.no_grad(),
        torch.autocast(device.type, torch.bfloat16, enabled=self._dtype == "bfloat16"),
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
      ):
        yield module.eval(), device
    finally:
      for each, training in modes:
        each.training = training

  def _place(self, module: Any) -> Any:
    """Moves a module from the CPU to the GPU, if there is one, in place of the last such module."""
    torch = self._torch
    first = next(module.parameters(), torch.empty(0))
    if first.device.type != "cpu" or not torch.cuda.is_available():
      return first.device
    while _ON_GPU:
      _ON_GPU.pop().cpu()
    _ON_GPU.append(module.cuda())
    return torch.device("cuda")


def _input_dtype(module: Any) -> Any:
  """That of the weights, which may have been saved in half precision."""
  return next((each.dtype for each in module.parameters() if each.is_floating_point()), None)


def _select_grid(grids: Any, layer: int, image_shape: Sequence[int]) -> Any:
  by_layer = dict(enumerate(grids)) if isinstance(grids, list | tuple) else grids
  by_layer = by_layer if isinstance(by_layer, Mapping) else {0: grids}
  grid: Any = by_layer.get(layer)
  if getattr(grid, "ndim", None) != 4:
    found = {key: list(getattr(value, "shape", ())) for key, value in by_layer.items()}
    raise InputError(
      f"A PyTorch backbone must give a grid [B, C, h, w] for layer {layer}, but this one gave"
      f" {found}. Pass `features=` to Backbone.from_torch to choose and reshape its outputs."
    )
  # If h, w and C are all equal, only the other outputs show the axis order.
  for other in by_layer.values() if len(set(grid.shape[1:])) == 1 else [grid]:
    shape = list(getattr(other, "shape", ()))
    if len(shape) == 4 and is_aligned(shape[1:3], image_shape) > is_aligned(shape[2:], image_shape):
      raise InputError(
        f"A PyTorch backbone must give grids [B, C, h, w], but this one gave {shape}, which is"
        " channels-last. Pass Backbone.from_torch a `features=` function that returns"
        " grid.permute(0, 3, 1, 2) for each layer."
      )
  return grid
