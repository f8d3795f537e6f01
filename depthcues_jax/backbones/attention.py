"""The attention layers.

Shapes: B batch, T tokens, D width, N heads, K head size.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from depthcues_jax.backbones.kernels import choose_kernel, cudnn
from depthcues_jax.backbones.layers import Dense, LowRank, adaptable

# Tells queries and keys [B, T, N, K] where their tokens are.
Locate = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
QKV = ("query", "key", "value")


def self_attention(
  tokens: jax.Array,
  heads: int,
  dtype: str,
  *,
  locate: Locate | None = None,
  qkv_bias: bool = True,
  proj_bias: bool = True,
  causal: bool = False,
  pick: Callable[[jax.Array], jax.Array] = lambda x: x,
  scale: jax.Array | None = None,
) -> jax.Array:
  """An attention layer on [B, T, D], within the compact module that calls it.

  `pick` chooses the tokens whose outputs are computed. `scale` multiplies each output channel.
  """
  batch, length, width = tokens.shape
  updates = [LowRank(dtype, name=f"{name}_lora") for name in QKV]
  # An output in bfloat16 would lose a small update.
  inputs = tokens.astype("float32") if any(x.is_present() for x in updates) else tokens
  parts = Dense(3 * width, dtype, qkv_bias, name="qkv").compute_parts(inputs, 3)
  queries, keys, values = (
    add_update(tokens, part).reshape(batch, length, heads, -1)
    for add_update, part in zip(updates, parts, strict=True)
  )
  if locate:
    queries, keys = locate(queries, keys)
  mixed = attend(pick(queries), keys, values, dtype, causal).reshape(batch, -1, width)
  return adaptable("proj", mixed.astype(tokens.dtype), width, dtype, proj_bias, scale)


def cross_attention(
  tokens: jax.Array,
  context: jax.Array,
  heads: int,
  dtype: str,
  *,
  locate: Locate | None = None,
  qkv_bias: bool = True,
  proj_bias: bool = True,
) -> jax.Array:
  """Like `self_attention`, with keys and values from `context`, whose batch may be 1."""
  batch, _, width = tokens.shape

  def project(name: str, x: jax.Array) -> jax.Array:
    y = Dense(width, dtype, qkv_bias, name=f"cross_{name}")(x)
    return jnp.broadcast_to(y, (batch, *y.shape[1:])).reshape(batch, -1, heads, width // heads)

  queries, keys = project("query", tokens), project("key", context)
  if locate:
    queries, keys = locate(queries, keys)
  mixed = attend(queries, keys, project("value", context), dtype).reshape(tokens.shape)
  return Dense(width, dtype, proj_bias, name="cross_proj")(mixed.astype(tokens.dtype))


@functools.partial(jax.jit, static_argnums=(3, 4))  # Traced once, however deep the model.
def attend(
  queries: jax.Array, keys: jax.Array, values: jax.Array, dtype: str, causal: bool = False
) -> jax.Array:
  """Attends within each head, with products in `dtype`.

  All arrays are [B, T, N, K]. Queries and keys may have further channels, which add to the scores.
  """
  kernel = choose_kernel(jax.local_devices()[0], dtype, queries.shape[-1], causal)
  scale, keys, values = values.shape[-1] ** -0.5, keys.astype(dtype), values.astype(dtype)
  if kernel is cudnn:  # It scales the scores itself, which saves a pass over the queries.
    return cudnn(queries.astype(dtype), keys, values, scale)
  return kernel((queries.astype("float32") * scale).astype(dtype), keys, values)
