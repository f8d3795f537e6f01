"""The ways in which transformers learn where a token is.

Shapes: B batch, H W grid, T tokens, D width, N heads, K head size.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from depthcues_jax import resampling

Grid = tuple[int, ...]  # Rows and columns.

# How a stored table is fitted to another grid. Each model keeps the way of its authors' code.
TABLE_RESIZES: dict[str, Callable[[int, int], np.ndarray]] = {
  "antialiased": resampling.bicubic_matrix,
  "plain": resampling.plain_bicubic_matrix,
  "offset": functools.partial(resampling.plain_bicubic_matrix, offset=0.1),
}


def frequencies(count: int, base: float) -> np.ndarray:
  """A geometric series that starts at 1 and stops short of 1 / base."""
  return base ** -(np.arange(count) / count)


def sincos_table(grid: Grid, width: int) -> np.ndarray:
  """MAE's fixed table [H, W, D]: sines and cosines of the column, then of the row."""
  row, column = np.indices(grid)[..., None] * frequencies(width // 4, 10_000)
  waves = [np.sin(column), np.cos(column), np.sin(row), np.cos(row)]
  return np.concatenate(waves, axis=-1).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Rope:
  """Rotary positions on a grid. Half of a head's channel pairs follow the row, half the column.

  Attributes:
    style: "croco" counts patches, and pairs channels within each half of a head. "dinov3" spans
      two turns whatever the grid, and pairs one half of a head with the other.
    base: The ratio of the fastest frequency to the slowest, roughly.
  """

  style: str
  base: float = 100.0

  def locate(self, grid: Grid, queries: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rotates [B, T, N, K]. Tokens that come before the grid's stay as they are."""
    _, length, _, size = queries.shape
    places: np.ndarray = np.indices(grid).reshape(2, -1).T
    if self.style == "dinov3":
      places = 2 * np.pi * ((2 * places + 1) / grid - 1)
    places = np.pad(places, [(length - len(places), 0), (0, 0)])
    angles = places[None, :, None, :, None] * frequencies(size // 4, self.base)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    pair_axis = -3 if self.style == "dinov3" else -2

    def rotate(x: jax.Array) -> jax.Array:
      a, b = jnp.unstack(x.reshape(*x.shape[:3], 2, 2, -1), axis=pair_axis)
      return jnp.stack([a * cos - b * sin, b * cos + a * sin], pair_axis).reshape(x.shape)

    return rotate(queries), rotate(keys)


def locate_by_offsets(
  tables: list[jax.Array], grid: Grid, queries: jax.Array, keys: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """SAM's relative positions, from a table [offsets, K] for the rows and one for the columns.

  A score gains q·R[query's row − key's row], and the same for columns. Each query carries that
  term for every row, and each key a one-hot row to pick it, so no [T, T] bias is ever built.
  """
  query_parts, key_parts = [queries], [keys]
  for axis, (table, side) in enumerate(zip(tables, grid, strict=True)):
    offsets = np.subtract.outer(np.arange(side), np.arange(side)) + side - 1
    resize = resampling.bilinear_matrix(len(table), 2 * side - 1).astype(np.float32)
    vectors = jnp.matmul(resize, table, precision="highest")[offsets]
    on_grid = queries.reshape(len(queries), *grid, *queries.shape[2:])
    terms = jnp.einsum(f"bhwnk,{'hw'[axis]}sk->bhwns", on_grid, vectors)
    # Attention divides all scores by √K, which these terms must escape.
    query_parts.append(terms.reshape(*queries.shape[:3], side) * queries.shape[-1] ** 0.5)
    one_hot = jax.nn.one_hot(np.indices(grid)[axis].reshape(1, -1, 1), side)
    key_parts.append(jnp.broadcast_to(one_hot, (*keys.shape[:3], side)))
  return jnp.concatenate(query_parts, axis=-1), jnp.concatenate(key_parts, axis=-1)
