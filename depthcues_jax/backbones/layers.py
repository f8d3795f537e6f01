"""The layers that architectures share.

Matmuls take inputs in `dtype` and accumulate in float32. A layer's output has the dtype of its
input, which is float32 except in a ViT on an accelerator. Initialisers only fix shapes, since
values come from a checkpoint. The functions add their layers to the compact module that calls them.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from depthcues_jax.numerics import gelu, product

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
  "gelu": gelu,
  "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
  "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
  "silu": jax.nn.silu,
}


def parameter(module: nn.Module, name: str, *shape: int) -> jax.Array:
  return module.param(name, nn.initializers.zeros, shape)


def _linear(x: jax.Array, kernel: jax.Array, dtype: str) -> jax.Array:
  return product("ri,io->ro", x, kernel, dtype)


def _linear_backward(dtype: str, inputs: tuple[jax.Array, ...], change: jax.Array) -> Any:
  x, kernel = inputs
  of_x = product("ro,io->ri", change, kernel, dtype)
  of_kernel = product("ri,ro->io", x, change, dtype)
  return of_x.astype(x.dtype), of_kernel.astype(kernel.dtype)


# The automatic gradient multiplies in float32 whatever `dtype` is. It also transposes the change
# of the outputs, which for LoRA is the large operand.
_trainable_linear = jax.custom_vjp(_linear, nondiff_argnums=(2,))
_trainable_linear.defvjp(
  lambda x, kernel, dtype: (_linear(x, kernel, dtype), (x, kernel)), _linear_backward
)


class Dense(nn.Module):
  """A linear layer on the last axis. Its output has the dtype of its input."""

  width: int
  dtype: str
  bias: bool = True

  def __call__(self, x: jax.Array, scale: jax.Array | None = None) -> jax.Array:
    """`scale` multiplies each output channel."""
    return self.compute_parts(x, 1, scale)[0]

  @nn.compact
  def compute_parts(self, x: jax.Array, count: int, scale: Any = None) -> list[jax.Array]:
    """Returns the output, split into `count` equal parts along its channels."""
    kernel, rows = parameter(self, "kernel", x.shape[-1], self.width), x.reshape(-1, x.shape[-1])
    bias = parameter(self, "bias", self.width)[None] if self.bias else None
    if x.dtype == jnp.bfloat16:
      parts = _compute_bfloat16_parts(rows, kernel, bias, scale, count)
    else:
      y = (_linear if self.dtype == "float32" else _trainable_linear)(rows, kernel, self.dtype)
      y = y if bias is None else y + bias
      parts = jnp.split(y if scale is None else scale[None] * y, count, axis=1)
    return [part.reshape(*x.shape[:-1], -1) for part in parts]


def _compute_bfloat16_parts(
  rows: jax.Array, kernel: jax.Array, bias: Any, scale: Any, count: int
) -> list[jax.Array]:
  """Splits and scales the parameters and not the output, so that each part is one GPU kernel."""

  def split_parameter(array: jax.Array) -> list[jax.Array]:
    scaled = array if scale is None else scale[None] * array
    return jnp.split(scaled.astype(rows.dtype), count, axis=1)

  parts = [rows @ each for each in split_parameter(kernel)]
  return parts if bias is None else list(map(jnp.add, parts, split_parameter(bias)))


class LowRank(nn.Module):
  """Adds LoRA's update B·A·x to a linear layer's output y, if the parameters have one."""

  dtype: str

  def is_present(self) -> bool:
    return self.has_variable("params", "A")

  def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
    if not self.is_present():
      return y
    down, up = self.variables["params"]["A"], self.variables["params"]["B"]
    narrow = product("ti,ri->tr", x.reshape(-1, x.shape[-1]), down, self.dtype)
    return y + _trainable_linear(narrow, up.T, self.dtype).reshape(y.shape)


def adaptable(
  name: str, x: jax.Array, width: int, dtype: str, bias: bool = True, scale: Any = None
) -> jax.Array:
  """A linear layer that an adapter may add to, before `scale` multiplies each output channel."""
  dense, low_rank = Dense(width, dtype, bias, name=name), LowRank(dtype, name=f"{name}_lora")
  if not low_rank.is_present():
    return dense(x, scale)
  y = low_rank(x, dense(x.astype(jnp.float32)))  # An output in bfloat16 would lose a small update.
  return (y if scale is None else scale * y).astype(x.dtype)


def layer_norm(name: str, x: jax.Array, epsilon: float) -> jax.Array:
  """Computes in float32, and returns the dtype of `x`."""
  # The fast variance, E[x²] − E[x]², loses digits in tokens with a large mean.
  return nn.LayerNorm(epsilon, use_fast_variance=False, name=name)(x).astype(x.dtype)


class GroupNorm(nn.Module):
  """Normalises [B, H, W, C]. Flax's sums pixels and channels at once, which a CPU does slowly."""

  groups: int
  epsilon: float

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    width = x.shape[-1]

    def group_mean(values: jax.Array) -> jax.Array:
      by_channel = values.mean(axis=(1, 2))
      by_group = by_channel.reshape(len(x), 1, 1, self.groups, -1).mean(axis=-1)
      return by_group.repeat(width // self.groups, axis=-1)

    x -= group_mean(x)
    scale = parameter(self, "scale", width) * jax.lax.rsqrt(group_mean(x * x) + self.epsilon)
    return x * scale + parameter(self, "bias", width)


def mlp(
  x: jax.Array,
  hidden: int,
  dtype: str,
  activation: str = "gelu",
  *,
  gated: bool = False,
  average: Callable[[jax.Array], jax.Array] = lambda x: x,
  scale: jax.Array | None = None,
) -> jax.Array:
  """Two linear layers. If `gated`, the first has twice the outputs, and the gate comes first.

  `average` takes means over tokens. They commute with the second layer, so they come before it.
  """
  inner = adaptable("fc1", x, hidden * (1 + gated), dtype)
  activated = _activate(activation, inner[..., :hidden])
  if gated:
    activated *= inner[..., hidden:]
  return adaptable("fc2", average(activated), x.shape[-1], dtype, scale=scale)


def _activate(activation: str, x: jax.Array) -> jax.Array:
  if x.dtype == jnp.bfloat16 and activation in ("gelu", "gelu_tanh"):
    # cuBLASLt fuses this form into the matmul. It is within 5e-4 of the exact GELU.
    return ACTIVATIONS["gelu_tanh"](x)
  return ACTIVATIONS[activation](x.astype(jnp.float32)).astype(x.dtype)


def cut_patches(images: jax.Array, patch: int) -> jax.Array:
  """Gives [B, H / patch, W / patch, patch² C], on which a linear layer is a strided convolution."""
  batch, rows, columns = len(images), images.shape[1] // patch, images.shape[2] // patch
  patches = images.reshape(batch, rows, patch, columns, -1).swapaxes(2, 3)
  return patches.reshape(batch, rows, columns, -1)


def resize_grid(
  grid: jax.Array, shape: tuple[int, ...], matrix: Callable[[int, int], np.ndarray]
) -> jax.Array:
  """Resizes [..., H, W, C] to (rows, columns), with a matrix from `resampling` for each axis."""
  if grid.shape[-3:-1] == shape:
    return grid
  down, across = (matrix(grid.shape[axis - 3], shape[axis]).astype(grid.dtype) for axis in (0, 1))
  return jnp.einsum("hy,wx,...yxc->...hwc", down, across, grid, precision="highest")
