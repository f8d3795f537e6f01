"""What every built-in architecture provides, and what follows from that."""

import abc
import dataclasses
import functools
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct, traverse_util

from depthcues_jax.numerics import precision_for
from tfds_builders.errors import InputError

Grids = dict[int, jax.Array]
Arrays = dict[str, np.ndarray]  # By dotted name.
# Patterns, applied in turn to a tensor's name. A match with None marks the tensor as unused.
Renames = Mapping[str, str | Callable[[re.Match[str]], str] | None]


@struct.dataclass
class HiddenState:
  """All that the blocks after `layer` need: its feature grid [B, h, w, C], and arrays [B, ...]."""

  layer: int = struct.field(pytree_node=False)
  grid: jax.Array
  carry: dict[str, jax.Array]


NetworkInput = jax.Array | HiddenState  # Images [B, H, W, 3], or the state to resume from.


class ResumableNetwork(nn.Module):
  """A network that can continue from the hidden state of any layer.

  Every state is rounded to the network's dtype, so storing one at that precision changes nothing.
  """

  def __call__(self, images: jax.Array, layers: tuple[int, ...]) -> Grids:
    states = self.compute_states(images, max(layers))
    return {layer: states[layer].grid for layer in layers}

  def compute_states(self, inputs: NetworkInput, last_layer: int) -> dict[int, HiddenState]:
    """Returns at least the states of the layers after `inputs`, up to `last_layer`."""
    raise NotImplementedError


class Architecture(abc.ABC):
  """The base of the frozen records that describe networks. Those must keep this class's repr."""

  renames: ClassVar[Renames] = {}
  # The subfolders that hold weights. Each tensor's name starts with its own, and a dot.
  parts: ClassVar[tuple[str, ...]] = ("",)

  @property
  @abc.abstractmethod
  def size_step(self) -> int:
    """What the sides of an image must be a multiple of."""

  @property
  @abc.abstractmethod
  def layer_count(self) -> int:
    """Layers are numbered from 0."""

  @abc.abstractmethod
  def network(self, dtype: str) -> nn.Module:
    """A module from images and layers to `Grids`, which stops at the deepest of the layers."""

  @property
  def candidates(self) -> tuple[int, ...]:
    """The layers that the search tries."""
    return quarters(self.layer_count)

  def under(self, protocol: str) -> Self:
    """The architecture as that protocol reads it."""
    return self

  def rename(self, name: str) -> str | None:
    """The parameter that a checkpoint's tensor fills, or None if no feature depends on it."""
    return apply_renames(self.renames, name)

  def adapt(self, params: Arrays, location: str) -> Arrays:
    """Whatever else a checkpoint's renamed tensors need before they can be the parameters."""
    return params

  def __repr__(self) -> str:
    # It identifies results, so keyword options appear only when set: a new one orphans nothing.
    shown = [
      f"{field.name}={getattr(self, field.name)!r}"
      for field in dataclasses.fields(self)  # type: ignore[arg-type]
      if not field.kw_only or getattr(self, field.name) != field.default
    ]
    return f"{type(self).__name__}({', '.join(shown)})"


@dataclasses.dataclass(frozen=True)
class Forward:
  """A network as a pure function. Equal ones share compiled programs, whatever their weights."""

  spec: Architecture
  dtype: str

  def __call__(self, params: Any, images: jax.Array, layers: tuple[int, ...]) -> Any:
    for side in images.shape[1:3]:
      check_image_size(side, self.spec.size_step)
    return self.spec.network(self.dtype).apply({"params": params}, images, layers)

  @property
  def is_resumable(self) -> bool:
    return isinstance(self.spec.network(self.dtype), ResumableNetwork)

  def get_state_shapes(self, image_size: int) -> Mapping[int, HiddenState]:
    """Of a resumable network's states for one image, at every layer."""
    return _trace_states(self.spec, image_size)

  def advance(self, params: Any, inputs: NetworkInput, layer: int) -> HiddenState:
    """Runs a resumable network up to `layer`. The state's arrays have the network's dtype."""
    network = self.spec.network(self.dtype)
    with precision_for(self.dtype):
      states: Any = network.apply({"params": params}, inputs, layer, method="compute_states")
    return jax.tree.map(lambda x: x.astype(self.dtype), states[layer])


@functools.cache
def _trace_states(spec: Architecture, image_size: int) -> Mapping[int, HiddenState]:
  def compute_states(params: Any, images: jax.Array) -> Any:
    last_layer = spec.layer_count - 1
    return spec.network("float32").apply(
      {"params": params}, images, last_layer, method="compute_states"
    )

  params = make_parameters(spec, lambda _, shape: jax.ShapeDtypeStruct(shape, jnp.float32))
  images = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32)
  return jax.eval_shape(compute_states, params, images)


def quarters(depth: int) -> tuple[int, ...]:
  """The last block of each quarter of a stack."""
  return tuple(sorted({max(depth * quarter // 4 - 1, 0) for quarter in (1, 2, 3, 4)}))


def check_image_size(size: int, step: int) -> None:
  if size % step or size < 1:
    below = max(size // step, 1) * step
    raise InputError(
      f"The image size {size} is not a multiple of the patch size {step}."
      f" The nearest valid values of image_size are {below} and {below + step}."
    )


def is_aligned(axes: Sequence[int], image_shape: Sequence[int]) -> bool:
  """Whether two axes of a grid have the images' aspect ratio, as its rows and columns do."""
  return axes[0] * image_shape[1] == axes[1] * image_shape[0]


def apply_renames(renames: Renames, name: str) -> str | None:
  for pattern, replacement in renames.items():
    if replacement is not None:
      name = re.sub(pattern, replacement, name)
    elif re.search(pattern, name):
      return None
  return name


@functools.cache
def parameter_shapes(spec: Architecture) -> Mapping[str, tuple[int, ...]]:
  """The dotted name and the shape of every parameter that a checkpoint must fill."""
  images = jax.ShapeDtypeStruct((1, spec.size_step, spec.size_step, 3), jnp.float32)
  return shapes_of(spec.network("float32"), images, layers=(spec.layer_count - 1,))


def shapes_of(module: nn.Module, *inputs: Any, **options: Any) -> dict[str, tuple[int, ...]]:
  """The shapes of a module's parameters, by dotted name, found without computing anything."""
  variables = jax.eval_shape(lambda *x: module.init(jax.random.key(0), *x, **options), *inputs)
  flat = traverse_util.flatten_dict(variables["params"], sep=".")
  return {name: leaf.shape for name, leaf in flat.items()}


def make_parameters(spec: Architecture, make: Callable[[str, tuple[int, ...]], Any]) -> Any:
  """The tree of parameters, with `make(name, shape)` for each."""
  flat = {name: make(name, shape) for name, shape in parameter_shapes(spec).items()}
  return traverse_util.unflatten_dict(flat, sep=".")


def untrained(name: str, shape: tuple[int, ...]) -> np.ndarray:
  """A parameter as it might be before training. It depends on nothing but its name and shape."""
  kind = name.rpartition(".")[2]
  if kind in ("bias", "mean"):
    return np.zeros(shape, np.float32)
  if kind.startswith("scale") or kind == "variance":
    return np.ones(shape, np.float32)
  deviation = math.prod(shape[:-1]) ** -0.5 if kind == "kernel" else 0.02
  rng = np.random.default_rng(zlib.crc32(name.encode()))
  return rng.standard_normal(shape, np.float32) * deviation
