"""How a feature grid becomes what is stored for an instance, and then a probe's input.

Shapes: B batch, H W grid, T = H·W tokens, C channels, S instance slots of an image, R regions
of an instance.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from depthcues_jax import resampling
from depthcues_jax.mask_weights import compute_patch_weights
from tfds_builders import masks_of

Grid = tuple[int, int]
Arrays = dict[str, jax.Array]
Record = Mapping[str, Any]  # An image with its instances. An empty one pads a batch.


@dataclasses.dataclass(frozen=True)
class Tokens:
  """Every patch token of the image, in a sequence or else on their grid."""

  flat: bool = True
  bulky: ClassVar[bool] = True

  def queries(
    self, records: Sequence[Record], grids: Iterable[Grid], size: int, slots: int
  ) -> dict[str, np.ndarray]:
    return {}

  def read(self, grid: jax.Array, queries: Arrays, dtype: str) -> Arrays:
    """Gives [B, 1, T, C] or [B, 1, H, W, C]: one slot serves all of an image's instances."""
    tokens = jax.lax.collapse(grid, 1, 3) if self.flat else grid
    return {"tokens": tokens[:, None].astype(dtype)}

  def probe_input(self, stored: Arrays, valid: Any, protocol: str) -> jax.Array:
    return stored["tokens"]


@dataclasses.dataclass(frozen=True)
class Regions:
  """The mean feature under the red mask, less that under the green one if there is one."""

  colours: int
  bulky: ClassVar[bool] = False

  def queries(
    self, records: Sequence[Record], grids: Iterable[Grid], size: int, slots: int
  ) -> dict[str, np.ndarray]:
    """On the host, turns a batch's masks into patch weights [B, S, R, H, W] for each grid shape."""
    masks, rows = [], []
    for index, record in enumerate(records):
      for slot, instance in enumerate(masks_of(record)):
        masks += instance[: self.colours]
        rows.append((index, slot))
    queries = {}
    for grid in grids:
      queries[str(grid)] = weights = np.zeros((len(records), slots, self.colours, *grid), "f")
      if masks:
        flat = compute_patch_weights(masks, size, grid)
        weights[*np.array(rows).T] = flat.reshape(-1, self.colours, *grid)
    return queries

  def read(self, grid: jax.Array, queries: Arrays, dtype: str) -> Arrays:
    """Gives each region's mean [B, S, R, C] and area [B, S, R], which serve both protocols."""
    weights = queries[str(grid.shape[1:3])]
    # Always in float32, because the probe's input is a difference of similar vectors.
    sums = jnp.einsum("bsrhw,bhwc->bsrc", weights, grid.astype(jnp.float32), precision="highest")
    areas = weights.sum(axis=(-2, -1))
    return {"means": sums / _nonzero(areas)[..., None], "areas": areas}

  def probe_input(self, stored: Arrays, valid: Any, protocol: str) -> jax.Array:
    """Combines a batch of stored instances, of which `valid` [B] are not padding, into [B, C]."""
    regions = stored["means"]
    if protocol == "released":
      # The authors' code divides each sum by the area of that colour in the whole batch.
      areas = stored["areas"] * valid[:, None]
      regions *= (areas / _nonzero(areas.sum(axis=0, keepdims=True)))[..., None]
    return regions[:, 0] - regions[:, 1] if self.colours == 2 else regions[:, 0]


@dataclasses.dataclass(frozen=True)
class Points:
  """The feature at point A less that at point B, on the grid enlarged to the input size."""

  bulky: ClassVar[bool] = False

  def queries(
    self, records: Sequence[Record], grids: Iterable[Grid], size: int, slots: int
  ) -> dict[str, np.ndarray]:
    """On the host, turns a batch's pairs into patch weights [B, S, H, W] for each grid shape."""
    weights = {grid: np.zeros((len(records), slots, *grid), np.float32) for grid in grids}
    for index, record in enumerate(records):
      for slot, points in enumerate(record.get("points", ())):
        rows, columns = resized_points(points, record["frame"][slot], size).T
        for grid, array in weights.items():
          down, across = _enlargement(grid[0], size)[rows], _enlargement(grid[1], size)[columns]
          array[index, slot] = np.outer(down[0], across[0]) - np.outer(down[1], across[1])
    return {str(grid): array for grid, array in weights.items()}

  def read(self, grid: jax.Array, queries: Arrays, dtype: str) -> Arrays:
    """Gives [B, S, C]."""
    weights, grid = queries[str(grid.shape[1:3])], grid.astype(jnp.float32)
    return {"differences": jnp.einsum("bshw,bhwc->bsc", weights, grid, precision="highest")}

  def probe_input(self, stored: Arrays, valid: Any, protocol: str) -> jax.Array:
    return stored["differences"]


Readout = Tokens | Regions | Points
_enlargement = functools.lru_cache(maxsize=64)(resampling.bilinear_matrix)


def resized_points(points: np.ndarray, frame: np.ndarray, size: int) -> np.ndarray:
  """Where (row, column) pairs land when a `frame` is squashed to `size`. Halves round to even."""
  return np.clip(np.round(points * size / frame), 0, size - 1).astype(int)


def _nonzero(areas: jax.Array) -> jax.Array:
  """Padding has no area, and nor has a mask that vanished in the resize. Both give zeros."""
  return jnp.where(areas > 0, areas, 1)
