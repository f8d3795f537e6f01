"""The small networks that are trained on frozen features.

Each is called with a batch of inputs and, only in training, a `Training` record.
Shapes: B batch, H W grid, T tokens, C channels, N heads, K = C/N.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from depthcues_jax import hardware, resampling
from depthcues_jax.numerics import gelu, product
from depthcues_jax.pooling import mix_rows, pool_tokens
from depthcues_jax.selection import Selection
from tfds_builders.errors import InputError
from tfds_builders.nyuv2 import MAX_DEPTH

_BINS = np.linspace(0.001, MAX_DEPTH, 256, dtype=np.float32)  # In metres.
_LEAST_WEIGHT = 0.1  # Of a bin.


class Training(NamedTuple):
  valid: jax.Array  # [B], false on padding.
  keys: jax.Array  # [B], so that an example's noise does not depend on its batch.


def _uniform(fan_in: int) -> nn.initializers.Initializer:
  """How PyTorch starts both the weights and the biases of a linear layer."""
  bound = fan_in**-0.5
  return lambda key, shape, dtype=jnp.float32: jax.random.uniform(key, shape, dtype, -bound, bound)


class Linear(nn.Module):
  """A linear layer on [B, C].

  Its weight is (out, in), the order in which the gradient arrives. Flax's (in, out) puts a
  transposition inside the optimiser's update, which doubles the time of a step on a CPU.
  """

  outputs: int
  train_bias: bool = True

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    weight = self.param("weight", _uniform(x.shape[-1]), (self.outputs, x.shape[-1]))
    bias = self.param("bias", _uniform(x.shape[-1]), (self.outputs,))
    bias = bias if self.train_bias else jax.lax.stop_gradient(bias)
    return product("bi,oi->bo", x, weight, x.dtype) + bias[None]


class LinearProbe(nn.Module):
  """Turns a vector [B, C] into a logit [B]."""

  @nn.compact
  def __call__(self, x: jax.Array, training: Training | None = None) -> jax.Array:
    return Linear(1, name="linear")(x)[:, 0]


class MLPProbe(nn.Module):
  """Turns a vector [B, C] into a logit [B]."""

  dropout: float = 0.3

  @nn.compact
  def __call__(self, x: jax.Array, training: Training | None = None) -> jax.Array:
    width, keep = x.shape[-1], 1.0 - self.dropout
    x = gelu(Linear(width, name="fc1")(x))
    if training:
      kept = jax.vmap(lambda key: jax.random.bernoulli(key, keep, (width,)))(training.keys)
      x = jnp.where(kept, x / keep, 0)
    return Linear(1, name="fc2")(x)[:, 0]


class AttentiveProbe(nn.Module):
  """Pools tokens [B, T, C] with one learnt query, and turns the result into two numbers [B, 2]."""

  heads: int = 8

  @nn.compact
  def __call__(self, tokens: jax.Array | Selection, training: Training | None = None) -> jax.Array:
    tokens = Selection.of(tokens)
    width = tokens.table.shape[-1]
    if width % self.heads:
      raise InputError(f"The attentive probe needs a multiple of {self.heads} channels: {width}.")
    x = Linear(width, name="proj")(self._pool(tokens, width))
    hidden = gelu(Linear(4 * width, name="fc1")(x))
    # Batch norm cancels this bias, so its gradient is only rounding, which Adam would amplify.
    x += Linear(width, train_bias=False, name="fc2")(hidden)
    return Linear(2, name="head")(MaskedBatchNorm(name="norm")(x, training))

  def _pool(self, tokens: Selection, width: int) -> jax.Array:
    """Attention with a single query, without the keys and values that would cost T·C·C.

    The scores are X·(W_k·q), and W_v is applied after the weighted sum. A key bias would add
    the same to all of a head's scores, so there is none.
    """
    size = width // self.heads
    latent = self.param("latent", nn.initializers.truncated_normal(width**-0.5), (1, width))
    to_keys = self.param("key_weight", _uniform(width), (self.heads, size, width))
    to_values = self.param("value_weight", _uniform(width), (self.heads, size, width))
    value_bias = self.param("value_bias", _uniform(width), (width,))

    query = Linear(width, name="query")(latent).reshape(self.heads, size)
    directions = jnp.einsum("nk,nkc->nc", query, to_keys) * size**-0.5

    means = pool_tokens(tokens, directions)
    return jnp.einsum("bnc,nkc->bnk", means, to_values).reshape(-1, width) + value_bias[None]


class DepthBinProbe(nn.Module):
  """Turns a grid [B, H, W, C] into metres [B, 4H, 4W], each a weighted mean of evenly spaced bins.

  The protocol enlarges the features and then applies a 1×1 convolution. The two commute, so the
  convolution comes first, on a sixteenth of the pixels.
  """

  @nn.compact
  def __call__(self, grid: jax.Array, training: Training | None = None) -> jax.Array:
    logits = Linear(len(_BINS), name="conv")(grid.reshape(-1, grid.shape[-1]))
    logits = logits.reshape(*grid.shape[:3], -1).transpose(1, 2, 0, 3)
    rows = mix_rows(_enlargement(len(logits)), logits.reshape(len(logits), -1))
    # A few rows at a time: all the enlarged logits would take 134 MB a probe, or more.
    at_once = 32 if hardware.on_accelerator() else None
    moment, total = jax.lax.map(_sum_bins, rows.reshape(-1, *logits.shape[1:]), batch_size=at_once)
    depth = (moment + _LEAST_WEIGHT * _BINS.sum()) / (total + _LEAST_WEIGHT * len(_BINS))
    return depth.transpose(2, 0, 1)


def _enlargement(length: int) -> np.ndarray:
  return resampling.bilinear_matrix(length, 4 * length).astype(np.float32)


def _enlarge(row: jax.Array) -> jax.Array:
  return jnp.tensordot(_enlargement(len(row)), row, 1)


@jax.custom_vjp
def _sum_bins(row: jax.Array) -> tuple[jax.Array, jax.Array]:
  """Enlarges logits [W, B, bins], and sums the positive ones with and without their depths."""
  weights = jax.nn.relu(_enlarge(row))
  return (weights * _BINS[None, None]).sum(axis=-1), weights.sum(axis=-1)


def _sum_bins_backward(row: jax.Array, changes: tuple[jax.Array, jax.Array]) -> tuple[jax.Array]:
  """One pass, where the automatic gradient makes four."""
  of_moment, of_total = (each[..., None] for each in changes)
  of_logits = jnp.where(_enlarge(row) > 0, of_moment * _BINS[None, None] + of_total, 0)
  return (jnp.tensordot(_enlargement(len(row)).T, of_logits, 1),)


_sum_bins.defvjp(lambda row: (_sum_bins(row), row), _sum_bins_backward)


class MaskedBatchNorm(nn.Module):
  """PyTorch's batch norm without scale or shift, over a batch's valid rows.

  Unlike Flax's, it normalises by the biased variance but tracks the unbiased one.
  """

  momentum: float = 0.1
  epsilon: float = 1e-6

  @nn.compact
  def __call__(self, x: jax.Array, training: Training | None) -> jax.Array:
    running_mean = self.variable("statistics", "mean", jnp.zeros, (1, x.shape[-1]))
    running_variance = self.variable("statistics", "variance", jnp.ones, (1, x.shape[-1]))
    mean, variance = running_mean.value, running_variance.value
    if training:
      rows, count = training.valid[:, None], training.valid.sum()
      mean, variance = x.mean(0, keepdims=True, where=rows), x.var(0, keepdims=True, where=rows)
      unbiased = variance * count / jnp.maximum(count - 1, 1)
      rate = jnp.where(count > 1, self.momentum, 0)  # A lone example has no variance to track.
      running_mean.value += rate * (mean - running_mean.value)
      running_variance.value += rate * (unbiased - running_variance.value)
    return (x - mean) * jax.lax.rsqrt(variance + self.epsilon)
