"""Convolutions on [B, H, W, C], rearranged where XLA's own are slow on a CPU."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from depthcues_jax.backbones.layers import parameter
from depthcues_jax.numerics import product

_VECTOR_CHANNELS = 16  # The floats in a CPU's widest register.


class Conv(nn.Module):
  """A square convolution. By default, both sides get `size // 2` zeros."""

  width: int
  size: int
  dtype: str
  stride: int = 1
  groups: int = 1
  bias: bool = True
  padding: tuple[int, int] | None = None

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    kernel = parameter(self, "kernel", self.size, self.size, x.shape[-1] // self.groups, self.width)
    padding = self.padding or (self.size // 2,) * 2
    y = convolve(x.astype(self.dtype), kernel.astype(self.dtype), self.stride, padding)
    return y + parameter(self, "bias", self.width) if self.bias else y


@functools.partial(jax.jit, static_argnums=(2, 3))  # Traced once for each shape.
def convolve(x: jax.Array, kernel: jax.Array, stride: int, padding: tuple[int, int]) -> jax.Array:
  """Gives float32. A kernel [size, size, C / groups, outputs] implies its groups."""
  size, _, inputs, outputs = kernel.shape
  if inputs < x.shape[-1]:
    form = _row_by_row if inputs == 1 and outputs == x.shape[-1] else _group_by_group
  else:  # Copying out the windows pays when they are not much larger than the kernel.
    form = _as_product if size == 1 or math.prod(x.shape[:3]) <= 5 * outputs else _plain
  on_cpu, elsewhere = (functools.partial(f, stride=stride, padding=padding) for f in (form, _plain))
  return jax.lax.platform_dependent(x, kernel, cpu=on_cpu, default=elsewhere)


def _plain(x: jax.Array, kernel: jax.Array, stride: int, padding: tuple[int, int]) -> jax.Array:
  return jax.lax.conv_general_dilated(
    x,
    kernel,
    window_strides=(stride, stride),
    padding=(padding, padding),
    dimension_numbers=("NHWC", "HWIO", "NHWC"),
    feature_group_count=x.shape[-1] // kernel.shape[2],
    preferred_element_type=jnp.float32,
  )


def _as_product(
  x: jax.Array, kernel: jax.Array, stride: int, padding: tuple[int, int]
) -> jax.Array:
  """A product gains from bfloat16, and a convolution does not."""
  windows = jnp.concatenate(_shifts(_pad(x, padding), len(kernel), stride), axis=-1)
  rows, matrix = (jax.lax.collapse(each, 0, 3) for each in (windows, kernel))
  return product("ri,io->ro", rows, matrix, x.dtype).reshape(*windows.shape[:3], -1)


def _row_by_row(
  x: jax.Array, kernel: jax.Array, stride: int, padding: tuple[int, int]
) -> jax.Array:
  """A depthwise convolution. The loop keeps XLA from repeating the sum for each of its uses."""
  padded, size = _pad(x.astype(jnp.float32), padding), len(kernel)
  taps = jax.lax.collapse(kernel, 0, 2).astype(jnp.float32)

  def row(top: jax.Array) -> jax.Array:
    shifts = _shifts(jax.lax.dynamic_slice_in_dim(padded, top, size, axis=1), size, stride)
    return functools.reduce(jnp.add, map(jnp.multiply, shifts, taps))[:, 0]

  return jax.lax.map(row, np.arange(0, padded.shape[1] - size + 1, stride)).swapaxes(0, 1)


def _group_by_group(
  x: jax.Array, kernel: jax.Array, stride: int, padding: tuple[int, int]
) -> jax.Array:
  """Narrow groups are joined, with zeros between them, so that each step fills the registers."""
  size, _, inputs, outputs = kernel.shape
  groups = x.shape[-1] // inputs
  joined = np.gcd(max(_VECTOR_CHANNELS // inputs, 1), groups)
  own = np.arange(outputs) // (outputs // groups) % joined == np.arange(joined)[:, None]
  kernel = jnp.where(own[:, None], kernel[:, :, None], 0).reshape(size, size, -1, outputs)
  parts = [jnp.moveaxis(a.reshape(*a.shape[:3], groups // joined, -1), 3, 0) for a in (x, kernel)]
  y = jax.lax.map(lambda part: _plain(part[0], part[1], stride, padding), parts)
  return jax.lax.collapse(jnp.moveaxis(y, 0, 3), 3)


def _pad(x: jax.Array, padding: tuple[int, int]) -> jax.Array:
  return jnp.pad(x, [(0, 0), padding, padding, (0, 0)])


def _shifts(padded: jax.Array, size: int, stride: int) -> list[jax.Array]:
  """What each tap of a window sees."""
  rows, columns = (side - size + 1 for side in padded.shape[1:3])
  taps = np.ndindex(size, size)
  return [padded[:, i : i + rows : stride, j : j + columns : stride] for i, j in taps]
