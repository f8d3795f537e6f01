"""Attention pooling of a batch's tokens, on the devices that hold them.

Shapes: B batch, T tokens, C channels, N queries.
"""

import functools
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from depthcues_jax import compilation, hardware
from depthcues_jax.numerics import product
from depthcues_jax.progress import say
from depthcues_jax.selection import Selection

_VERIFICATION_LOCK = threading.Lock()


def pool_tokens(tokens: Selection, queries: jax.Array) -> jax.Array:
  """Returns softmax(queries · tokens) · tokens [B, N, C], for `queries` [N, C]."""
  table, lookup, mesh = tokens
  if mesh is None or mesh.size == 1:
    return (_find_kernel(table) or _pool_rows)(table, lookup, queries)

  def pool_shard(shard: jax.Array, lookup: jax.Array, queries: jax.Array) -> jax.Array:
    rows = lookup - jax.lax.axis_index(hardware.AXIS) * len(shard)
    is_local = (rows >= 0) & (rows < len(shard))
    pool = _find_kernel(shard) or functools.partial(_pool_in_groups, mesh.size)
    means = pool(shard, jnp.where(is_local, rows, -1), queries)
    return jax.lax.psum(jnp.where(is_local[:, None, None], means, 0), hardware.AXIS)

  return jax.shard_map(
    pool_shard,
    mesh=mesh,
    in_specs=(PartitionSpec(hardware.AXIS), PartitionSpec(), PartitionSpec()),
    out_specs=PartitionSpec(),
    check_vma=False,  # The kernel has no rule for it.
  )(table, lookup, queries)


def _find_kernel(table: jax.Array) -> Callable[..., jax.Array] | None:
  if not hardware.is_hopper_gpu():
    return None
  from depthcues_jax import pooling_kernel  # Pallas is slow to import.

  if not pooling_kernel.is_supported(table):
    return None
  with _VERIFICATION_LOCK, futures.ThreadPoolExecutor(1) as pool:  # A thread that is not tracing.
    is_correct = pool.submit(_verify_kernel, pooling_kernel.pool_rows, table.shape[1:]).result()
  return pooling_kernel.pool_rows if is_correct else None


@functools.cache
def _verify_kernel(kernel: Callable[..., jax.Array], row_shape: tuple[int, ...]) -> bool:
  """Compares a kernel with XLA on this device, because Pallas's GPU backend changes often."""
  rng, channel_count = np.random.default_rng(0), row_shape[-1]
  table = rng.standard_normal((8, *row_shape), np.float32).astype(jnp.bfloat16)
  queries = rng.standard_normal((8, channel_count), np.float32) * 2 * channel_count**-0.5

  def run_pooling(pool: Callable[..., jax.Array], table: jax.Array, queries: jax.Array) -> Any:
    means, pull_back = jax.vjp(functools.partial(pool, table, jnp.arange(64) % 8), queries)
    return means, *pull_back(jnp.cos(jnp.arange(means.size)).reshape(means.shape))

  try:
    actual, expected = (
      jax.device_get(compilation.Program(functools.partial(run_pooling, pool))(table, queries))
      for pool in (kernel, _pool_rows)
    )
    for ours, reference in zip(actual, expected, strict=True):
      if not (error := np.linalg.norm(ours - reference) / np.linalg.norm(reference)) < 0.02:
        raise ArithmeticError(f"its relative error is {error:.2g}")
  except Exception as failure:
    say(f"Attentive probes use XLA, because their kernel failed its check: {failure!s:.200}")
    return False
  return True


def _pool_in_groups(
  group_count: int, table: jax.Array, rows: jax.Array, queries: jax.Array
) -> jax.Array:
  """Sorts the negative rows to the end, and skips the groups that have no other."""
  padded = jnp.pad(rows, (0, -len(rows) % group_count), constant_values=-1)
  order = jnp.argsort(padded < 0)

  @jax.checkpoint  # Or the loop would save the table for each group.
  def pool_group(group: jax.Array) -> jax.Array:
    skipped = jnp.zeros((len(group), *queries.shape), jnp.float32)
    return jax.lax.cond(group[0] >= 0, lambda: _pool_rows(table, group, queries), lambda: skipped)

  means = jax.lax.map(pool_group, padded[order].reshape(group_count, -1))
  return jax.lax.collapse(means, 0, 2)[jnp.argsort(order)[: len(rows)]]


def _pool_rows(table: jax.Array, rows: jax.Array, queries: jax.Array) -> jax.Array:
  def pool_row(row: jax.Array) -> jax.Array:
    x = Selection(table, row).take()
    return mix_rows(jax.nn.softmax(product("tc,nc->tn", x, queries, x.dtype).T), x)

  if hardware.on_accelerator():
    return jax.vmap(pool_row)(rows)
  # A CPU takes one row at a time, which stays in its cache. The gradient reads each row again,
  # where it would otherwise keep a copy of them all.
  return jax.lax.map(jax.checkpoint(pool_row, policy=jax.checkpoint_policies.dots_saveable), rows)


@jax.custom_vjp
def mix_rows(weights: jax.Array, x: jax.Array) -> jax.Array:
  """Turns [N, T] and [T, C] into [N, C]. The automatic gradient transposes the large operand."""
  return product("nt,tc->nc", weights, x, x.dtype)


def _mix_rows_backward(inputs: tuple[jax.Array, jax.Array], change: jax.Array) -> tuple[Any, Any]:
  weights, x = inputs
  of_x = product("tn,nc->tc", weights.T, change, x.dtype).astype(x.dtype)
  return product("tc,nc->tn", x, change, x.dtype).T, of_x


mix_rows.defvjp(lambda *inputs: (mix_rows(*inputs), inputs), _mix_rows_backward)
