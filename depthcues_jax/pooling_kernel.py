"""Attention pooling on Hopper GPUs, reading each token once per direction of differentiation.

XLA copies the batch out of its table and then reads the copy four times. These Pallas kernels load
tiles of tokens straight from the table, and use each tile for two matmuls.

Shapes: R table rows, B batch, T tokens, C channels, N queries, G groups of `_QUERIES` queries,
P partitions of an example's tokens.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu as plgpu

_TILE = 64  # Tokens in a tile, and the rows of a tensor-core matmul.
_QUERIES = 16  # Per thread block, whose accumulator [C, _QUERIES] must fit in registers.
_ALIGNMENT = 8  # A tile starts at a multiple of this many tokens.
_MAX_CHANNELS = 1024
_SHARED_MEMORY_BYTES = 200_000  # For tiles. The queries take the rest of Hopper's 227 KiB.
_THREAD_BLOCKS = 128  # One for nearly every multiprocessor.
_MASKED = -1e30  # Finite, so that a tile without valid tokens gives no NaN.


def is_supported(table: jax.Array) -> bool:
  row_count, token_count, channel_count = table.shape
  return (
    table.dtype == jnp.bfloat16
    and channel_count % _TILE == 0
    and channel_count <= _MAX_CHANNELS
    and row_count * token_count % _ALIGNMENT == 0
    and token_count >= 2 * _TILE
  )


@jax.custom_vjp
def pool_rows(table: jax.Array, rows: jax.Array, queries: jax.Array) -> jax.Array:
  """Returns softmax(queries · tokens) · tokens [B, N, C] for `table[rows]`.

  A negative row is skipped, and gives zeros. Only `queries` [N, C] has a gradient.
  """
  return _pool_forward(table, rows, queries)[0]


def _pool_forward(table: jax.Array, rows: jax.Array, queries: jax.Array) -> tuple[jax.Array, Any]:
  means, weights = _compute_means(table, rows, queries)
  return means.swapaxes(0, 1), (table, rows, means, weights)


def _pool_backward(residuals: Any, cotangent: jax.Array) -> tuple[None, None, jax.Array]:
  return None, None, _compute_gradient(*residuals, cotangent.swapaxes(0, 1))


pool_rows.defvjp(_pool_forward, _pool_backward)


def _fold_vmap_into_queries(function: Callable[..., Any]) -> Callable[..., Any]:
  """Lets the seeds of a `vmap` share the loads. All arrays but the first two start with axis N."""
  folded = jax.custom_batching.custom_vmap(function)

  @folded.def_vmap
  def apply_rule(seed_count: int, is_batched: list[bool], *arguments: jax.Array) -> Any:
    if is_batched != [False, False] + [True] * (len(arguments) - 2):
      raise NotImplementedError("All seeds must share the table and the rows, and nothing else.")
    outputs = folded(*arguments[:2], *(jax.lax.collapse(x, 0, 2) for x in arguments[2:]))
    unfolded = jax.tree.map(lambda x: x.reshape(seed_count, -1, *x.shape[1:]), outputs)
    return unfolded, jax.tree.map(lambda _: True, outputs)

  return folded


@_fold_vmap_into_queries
def _compute_means(table: jax.Array, rows: jax.Array, queries: jax.Array) -> tuple[jax.Array, ...]:
  """Returns the means [N, B, C] and the softmax weights [N, B, padded T]."""
  token_count, grouped = table.shape[1], _group(queries, table.dtype)
  group_count, partition_count = len(grouped), _count_partitions(rows, grouped)
  tile_shape = (_TILE, _QUERIES)

  def weigh_tile(refs: Any, tile: Any, offset: Any, scores: Any, state: Any) -> Any:
    (scores_ref, _, _), (maximum, total) = refs, state
    token = plgpu.broadcasted_iota(jnp.int32, tile_shape, 0, layout=plgpu.Layout.WGMMA) + offset
    scores = jnp.where((token >= 0) & (token < token_count), scores, _MASKED)
    scores_ref[tile] = scores
    new_maximum = jnp.maximum(maximum, scores.max(axis=0))
    rescale = jnp.exp(maximum - new_maximum)
    weights = jnp.exp(scores - _broadcast_rows(new_maximum, _TILE)).astype(table.dtype)
    # The rounded weights are summed, so that the means are exact convex combinations.
    total = total * _broadcast_rows(rescale, _TILE) + weights.astype(jnp.float32)
    return weights, rescale, (new_maximum, total)

  def create_state() -> Any:
    maximum = jnp.full(_QUERIES, _MASKED, jnp.float32)
    return (
      plgpu.layout_cast(maximum, plgpu.Layout.WGMMA.reduce(0)),
      plgpu.layout_cast(jnp.zeros(tile_shape, jnp.float32), plgpu.Layout.WGMMA),
    )

  def store_state(refs: Any, block: Any, state: Any) -> None:
    refs[1][block], refs[2][block] = _broadcast_rows(state[0], _TILE), state[1]

  by_token = (len(rows), group_count, _count_tiles(table) * _TILE, _QUERIES)
  by_block = (len(rows), group_count, partition_count, *tile_shape)
  sums, scores, maxima, totals = _accumulate_tiles(
    table,
    rows,
    grouped[None],
    (),
    [by_token, by_block, by_block],
    weigh_tile,
    create_state,
    store_state,
  )
  maxima = maxima[:, :, :, :1]
  maximum = maxima.max(axis=2, keepdims=True)
  rescale = jnp.exp(maxima - maximum)
  total = (totals * rescale).sum(axis=(2, 3))[:, :, None]
  is_present = (rows >= 0)[:, None, None, None]
  means = jnp.where(is_present, (sums * rescale).sum(axis=2) / total, 0)
  weights = jnp.where(is_present, jnp.exp(scores - maximum[:, :, 0]) / total, 0)
  return tuple(_ungroup(x)[: len(queries)] for x in (means, weights))


@_fold_vmap_into_queries
def _compute_gradient(
  table: jax.Array, rows: jax.Array, means: jax.Array, weights: jax.Array, cotangent: jax.Array
) -> jax.Array:
  """Returns Σ weight · (token · cotangent − mean · cotangent) · token [N, C]."""
  rounded = jax.lax.reduce_precision(cotangent, exponent_bits=8, mantissa_bits=7)
  centred = weights * (means * rounded).sum(axis=-1, keepdims=True)

  def weigh_tile(refs: Any, tile: Any, _: Any, scores: Any, state: Any) -> Any:
    factor, shift = (
      plgpu.load(ref.at[tile], layout=plgpu.Layout.WGMMA, optimized=False) for ref in refs
    )
    return (factor * scores - shift).astype(table.dtype), None, state

  by_token = [_group(x, jnp.float32).transpose(2, 0, 3, 1) for x in (weights, centred)]
  grouped = _group(rounded, table.dtype).transpose(2, 0, 1, 3)
  (sums,) = _accumulate_tiles(
    table, rows, grouped, by_token, [], weigh_tile, tuple, lambda *_: None
  )
  return _ungroup(sums.sum(axis=(0, 2))[None])[: len(means), 0]


def _accumulate_tiles(
  table: jax.Array,
  rows: jax.Array,
  vectors: jax.Array,
  inputs: Any,
  output_shapes: list[tuple[int, ...]],
  weigh_tile: Callable[..., Any],
  create_state: Callable[[], Any],
  store_state: Callable[..., None],
) -> Any:
  """Returns Σ tileᵀ · weights [B, G, P, C, `_QUERIES`], then the arrays of `output_shapes`.

  Args:
    table: The tokens [R, T, C].
    rows: The batch's indices into `table`.
    vectors: What each tile is multiplied by to give its scores: [B or 1, G, `_QUERIES`, C].
    inputs: Arrays that the callbacks read. Their `refs` are these, then the outputs.
    output_shapes: Of the float32 arrays that the callbacks write.
    weigh_tile: From `refs`, the tile's index in a per-token array, its first token's number, its
      scores and the state, to its weights, a factor for the sums so far or None, and the state.
    create_state: Returns a thread block's initial state.
    store_state: Takes `refs`, the thread block's index and its final state.
  """
  _, token_count, channel_count = table.shape
  tile_count, partition_count = _count_tiles(table), _count_partitions(rows, vectors[0])
  stage_count = min(_SHARED_MEMORY_BYTES // (2 * _TILE * channel_count), 2)
  sums_shape = (channel_count, _QUERIES)

  def run_block(tokens_ref: Any, rows_ref: Any, vectors_ref: Any, *others: Any) -> None:
    *refs, sums_ref, tiles_smem, vectors_smem, weights_smem, barriers = others
    block = example, group, partition = tuple(map(jax.lax.axis_index, ("b", "g", "p")))
    row = rows_ref[example]
    first = jax.lax.div(partition * tile_count, partition_count)
    last = jax.lax.div((partition + 1) * tile_count, partition_count)
    step_count = jnp.where(row >= 0, last - first, 0)
    start = jax.lax.div(row * token_count, _ALIGNMENT)

    def fetch_tile(step: Any) -> None:
      @pallas.when(step < step_count)
      def _() -> None:
        stage, offset = jax.lax.rem(step, stage_count), (first + step) * (_TILE // _ALIGNMENT)
        source = tokens_ref.at[pallas.ds((start + offset) * _ALIGNMENT, _TILE)]
        plgpu.copy_gmem_to_smem(source, tiles_smem.at[stage], barriers.at[stage])

    def add_tile(step: Any, carry: Any) -> Any:
      (sums, state), stage = carry, jax.lax.rem(step, stage_count)
      tile, token = tiles_smem.at[stage], (first + step) * _TILE
      plgpu.barrier_wait(barriers.at[stage])
      scores = multiply(jnp.zeros((_TILE, _QUERIES)), tile, vectors_smem)
      index = (example, group, pallas.ds(token, _TILE))
      offset = token + start * _ALIGNMENT - row * token_count
      weights, rescale, state = weigh_tile(refs, index, offset, scores, state)
      weights_smem.transpose((1, 0))[...] = plgpu.layout_cast(
        weights, plgpu.Layout.WGMMA_TRANSPOSED
      )
      plgpu.commit_smem()
      if rescale is not None:
        sums *= _broadcast_rows(rescale, channel_count)
      sums = multiply(sums, tile.transpose((1, 0)), weights_smem)
      plgpu.commit_smem()  # Every warp must have read the tile before it is overwritten.
      fetch_tile(step + stage_count)
      return sums, state

    def multiply(initial: Any, left: Any, right: Any) -> Any:
      def accumulate(accumulator: Any) -> None:
        plgpu.wgmma(accumulator, left, right.transpose((1, 0)))

      return pallas.run_state(accumulate)(plgpu.ACC.init(initial))

    source = vectors_ref.at[example if len(vectors) > 1 else 0, group]
    plgpu.copy_gmem_to_smem(source, vectors_smem, barriers.at[stage_count])
    for step in range(stage_count):
      fetch_tile(step)
    plgpu.barrier_wait(barriers.at[stage_count])
    sums = plgpu.layout_cast(jnp.zeros(sums_shape, jnp.float32), plgpu.Layout.WGMMA)
    sums_ref[block], state = jax.lax.fori_loop(0, step_count, add_tile, (sums, create_state()))
    store_state(refs, block, state)

  grid = (len(rows), vectors.shape[1], partition_count)
  transforms = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
  shared = functools.partial(plgpu.SMEM, dtype=table.dtype, transforms=transforms)
  *outputs, sums = plgpu.kernel(
    run_block,
    out_type=[jax.ShapeDtypeStruct(x, jnp.float32) for x in (*output_shapes, grid + sums_shape)],
    scratch_types=[
      shared((stage_count, _TILE, channel_count)),
      shared((_QUERIES, channel_count)),
      shared((_QUERIES, _TILE)),
      plgpu.Barrier(num_barriers=stage_count + 1),
    ],
    grid=grid,
    grid_names=("b", "g", "p"),
  )(table.reshape(-1, channel_count), rows, vectors, *inputs)
  return sums, *outputs


def _count_tiles(table: jax.Array) -> int:
  return -(-(table.shape[1] + _ALIGNMENT - 1) // _TILE)


def _count_partitions(rows: jax.Array, groups: jax.Array) -> int:
  return min(max(_THREAD_BLOCKS // (len(rows) * len(groups)), 1), 2)


def _broadcast_rows(vector: jax.Array, row_count: int) -> jax.Array:
  return jax.lax.broadcast_in_dim(vector, (row_count, _QUERIES), [1])


def _group(array: jax.Array, dtype: Any) -> jax.Array:
  """Pads and reshapes [N, ...] to [G, `_QUERIES`, ...]."""
  padding = [(0, -len(array) % _QUERIES)] + [(0, 0)] * (array.ndim - 1)
  return jnp.pad(array.astype(dtype), padding).reshape(-1, _QUERIES, *array.shape[1:])


def _ungroup(array: jax.Array) -> jax.Array:
  """Turns [B, G, X, `_QUERIES`] into [G · `_QUERIES`, B, X]."""
  return jax.lax.collapse(array.transpose(1, 3, 0, 2), 0, 2)
