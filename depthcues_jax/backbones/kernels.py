"""Softmax attention within each head, in the form that is fastest on the device at hand.

Shapes: B batch, T tokens, N heads, K head size. Every kernel takes scaled queries, keys and values
[B, T, N, K] of one dtype. Queries and keys may have further channels, which add to the scores.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from depthcues_jax.numerics import precision_for, product

Kernel = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_MOST_SCORES = 2**30  # On an accelerator at one time: 4 GiB.
_CACHED_SCORES = 2**21  # On a CPU.
_WIDEST_FUSED_HEAD = 128  # cuDNN's limit before Hopper.
_TPU_LANES = 128


def choose_kernel(device: jax.Device, dtype: str, channels: int, causal: bool) -> Kernel:
  """A fused kernel never stores the scores, but computes only in bfloat16."""
  if dtype == "bfloat16" and channels <= _WIDEST_FUSED_HEAD and not causal:
    if device.platform == "tpu":
      return splash
    # AMD's devices are "gpu" too.
    if "cuda" in device.client.platform_version and float(device.compute_capability) >= 8:
      return cudnn
  return functools.partial(plain, causal=causal)


def plain(
  queries: jax.Array, keys: jax.Array, values: jax.Array, *, causal: bool = False
) -> jax.Array:
  batch, length, heads, _ = queries.shape
  by_head = tuple(jax.lax.collapse(x.swapaxes(1, 2), 0, 2) for x in (queries, keys, values))
  attend_heads = functools.partial(_attend_heads, causal=causal)
  one_by_one = functools.partial(jax.lax.map, attend_heads if causal else _attend_in_cache)
  fitting = max(_MOST_SCORES // (length * keys.shape[1]), 1)
  in_groups = functools.partial(jax.lax.map, attend_heads, batch_size=fitting)
  # A CPU wants the scores in its cache, and an accelerator as many heads at once as fit.
  mixed = jax.lax.platform_dependent(
    by_head, cpu=one_by_one, default=attend_heads if batch * heads <= fitting else in_groups
  )
  return mixed.reshape(batch, heads, length, -1).swapaxes(1, 2)


def _attend_in_cache(head: tuple[jax.Array, ...]) -> jax.Array:
  queries, keys, values = head
  if len(queries) * len(keys) <= _CACHED_SCORES:
    return _attend_heads(head) if values.dtype == jnp.float32 else _attend_head(head)
  rows = max(_CACHED_SCORES // 2 // len(keys), 1)
  return jax.lax.map(
    lambda query: _attend_heads((query[None], keys, values))[0], queries, batch_size=rows
  )


def _attend_heads(heads: tuple[jax.Array, ...], causal: bool = False) -> jax.Array:
  return _attend_and_normalise(heads, causal)[0]


def _attend_and_normalise(heads: tuple[jax.Array, ...], causal: bool) -> tuple[Any, jax.Array]:
  """Also gives the log of each softmax's divisor."""
  queries, keys, values = heads
  scores = product("...qk,...tk->...qt", queries, keys, keys.dtype)
  if causal:
    scores = jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, -jnp.inf)
  highest = jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True)  # It cancels.
  weights = jnp.exp(scores - highest).astype(values.dtype)
  # Dividing after the product touches K numbers a query instead of T.
  total = weights.sum(axis=-1, keepdims=True, dtype=jnp.float32)
  mixed = product("...qt,...tk->...qk", weights, values, values.dtype) / total
  return mixed, highest + jnp.log(total)


@jax.custom_vjp
def _attend_head(head: tuple[jax.Array, ...]) -> jax.Array:
  """Its gradient computes the scores again, which in bfloat16 is faster than fetching them."""
  return _attend_heads(head)


def _attend_head_forward(head: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
  mixed, log_total = _attend_and_normalise(head, False)
  return mixed, (head, mixed, log_total)


def _attend_head_backward(saved: Any, change: jax.Array) -> tuple[Any]:
  (queries, keys, values), mixed, log_total = saved
  times = functools.partial(product, dtype=values.dtype)
  # Keys by queries, so that no product has to transpose an array of that size.
  weights = jnp.exp(times("tk,qk->tq", keys, queries) - log_total.T)
  of_scores = weights * (times("tk,qk->tq", values, change) - (mixed * change).sum(axis=-1)[None])
  of_head = (
    times("kt,tq->kq", keys.T, of_scores).T,
    times("tq,qk->tk", of_scores, queries),
    times("tq,qk->tk", weights, change),
  )
  return (tuple(each.astype(values.dtype) for each in of_head),)


_attend_head.defvjp(_attend_head_forward, _attend_head_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def cudnn(queries: jax.Array, keys: jax.Array, values: jax.Array, scale: float = 1.0) -> jax.Array:
  """NVIDIA's flash attention. `scale` multiplies the scores."""
  return _cudnn(1, scale, queries, keys, values)


def _cudnn(
  step: int, scale: float, queries: jax.Array, keys: jax.Array, values: jax.Array
) -> jax.Array:
  """Pads to one head size that is a multiple of 8, and to lengths that are multiples of `step`."""
  (batch, length, _, channels), context = queries.shape, keys.shape[1]
  padded = (
    _pad(_pad(x, 3, _round_up(channels, 8)), 1, _round_up(x.shape[1], step))
    for x in (queries, keys, values)
  )
  real_keys = jnp.full(batch, context, jnp.int32) if context % step else None
  mixed = jax.nn.dot_product_attention(
    *padded, scale=scale, key_value_seq_lengths=real_keys, implementation="cudnn"
  )
  return mixed[:, :length, :, : values.shape[-1]]


# JAX differentiates cuDNN's kernel only at even lengths, and CLIP has 1,025 tokens.
cudnn.defvjp(
  lambda *inputs: jax.vjp(functools.partial(_cudnn, 2, inputs[3]), *inputs[:3]),
  lambda _, backward, change: backward(change),
)


def splash(
  queries: jax.Array, keys: jax.Array, values: jax.Array, *, interpret: bool = False
) -> jax.Array:
  """The TPU's flash attention, which wants whole tiles of tokens."""
  from jax.experimental.pallas.ops.tpu import splash_attention  # It is slow to import.

  (_, length, heads, _), context = queries.shape, keys.shape[1]
  rows, columns = _round_up(length, _TPU_LANES), _round_up(context, _TPU_LANES)
  # As large as is safe in 16 MB of vector memory, since each block has a fixed cost.
  blocks = dataclasses.replace(
    splash_attention.BlockSizes.get_default(),
    block_q=_largest_block(rows, 1536),
    block_kv=_largest_block(columns, 1536),
  )
  mask = splash_attention.MultiHeadMask([splash_attention.FullMask((rows, columns))] * heads)
  kernel = splash_attention.make_splash_mha_single_device(
    mask, block_sizes=blocks, interpret=interpret
  )
  # The padded keys form a segment of their own, which no query sees.
  is_padding = (jnp.arange(columns) >= context).astype(jnp.int32)
  segments = splash_attention.SegmentIds(jnp.zeros(rows, jnp.int32), is_padding)
  padded = (_pad(queries, 1, rows), _pad(keys, 1, columns), _pad(values, 1, columns))
  with precision_for(values.dtype):
    mixed = jax.vmap(kernel, (0, 0, 0, None))(*(x.swapaxes(1, 2) for x in padded), segments)
  return mixed[:, :, :length].swapaxes(1, 2)


def _largest_block(length: int, most: int) -> int:
  return max(size for size in range(_TPU_LANES, most + 1, _TPU_LANES) if length % size == 0)


def _round_up(number: int, step: int) -> int:
  return number + -number % step


def _pad(x: jax.Array, axis: int, length: int) -> jax.Array:
  return jnp.pad(x, [(0, (length - x.shape[axis]) * (each == axis)) for each in range(x.ndim)])
