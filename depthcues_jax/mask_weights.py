"""Sums over resized masks, computed from their run lengths without decoding a bitmap.

Each function handles one or more masks of any sizes in a fixed number of NumPy calls, because
every call contends for the GIL. Shapes: M masks, H W grid, N segments.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from depthcues_jax import resampling
from tfds_builders.masks import Mask, decode_runs


class _Segments(NamedTuple):
  """Resized masks as vertical line segments, which may be empty. Each field is [N]."""

  mask_index: np.ndarray
  column: np.ndarray
  top: np.ndarray
  bottom: np.ndarray  # Exclusive.


def compute_patch_weights(
  masks: Sequence[Mask], size: int, grid: tuple[int, int], enlargement: int = 0
) -> np.ndarray:
  """The float32 weight [M, H, W] of each patch in a sum over each mask.

  The protocol resizes a mask to `size` and enlarges the features bilinearly to match, so a mask's
  weights add up to its resized area. With `enlargement`, the grid is enlarged by that factor
  instead, and the mask is resized a second time to match.
  """
  height, width = (enlargement * side or size for side in grid)
  segments = _resize_to_segments(masks, size, (height, width))
  # Prefix sums are constant outside a patch's support, so their difference is exactly zero there.
  prefix_sums = _compute_prefix_sums(grid[0], height)
  vertical = prefix_sums.take(segments.bottom, axis=0)
  vertical -= prefix_sums.take(segments.top, axis=0)
  patches, weights = (x.take(segments.column, axis=0) for x in _compute_taps(grid[1], width))
  patches += grid[1] * segments.mask_index[:, None]
  # Sparse, which also keeps BLAS threads from competing with the backbone.
  horizontal = scipy.sparse.csc_array(
    (weights.ravel(), patches.ravel(), np.arange(0, patches.size + 1, patches.shape[1])),
    shape=(len(masks) * grid[1], len(patches)),
  )
  sums = (horizontal @ vertical).reshape(len(masks), grid[1], grid[0])
  return sums.swapaxes(1, 2).astype(np.float32, order="C")


def compute_moments(masks: Sequence[Mask], size: int) -> np.ndarray:
  """The mean row, the mean column and the area [M, 3] of each mask, resized to `size`."""
  mask_index, column, top, bottom = _resize_to_segments(masks, size, (size, size))
  length = bottom - top
  row_sum, column_sum, area = (
    np.bincount(mask_index, values, minlength=len(masks))
    for values in (length * (top + bottom - 1) / 2, length * column, length)
  )
  return np.stack([row_sum / np.maximum(area, 1), column_sum / np.maximum(area, 1), area], axis=-1)


def _resize_to_segments(masks: Sequence[Mask], size: int, shape: tuple[int, int]) -> _Segments:
  """Resizes by nearest neighbour to a square of `size`, and from there to `shape`."""
  runs = decode_runs(masks)
  # The foreground runs, as offsets into their column-major bitmaps.
  mask_index, pair = runs[:, 1::2].nonzero()
  ends = runs.cumsum(axis=1)
  start, stop = ends[:, ::2][mask_index, pair], ends[:, 1::2][mask_index, pair]
  table, layouts = _concatenate_samplings(masks, size, shape)
  height, first_rows, first_columns, source_columns = layouts[:, mask_index]
  # A run has one segment in each resized column that samples one of the columns it spans.
  left = table[first_columns + start // height]
  counts = table[first_columns + (stop - 1) // height + 1] - left
  run = np.arange(len(counts)).repeat(counts)
  column = np.arange(len(run)) + (left + counts - counts.cumsum())[run]
  height, first_rows = height[run], first_rows[run]
  offset = table[source_columns[run] + column] * height
  top = table[first_rows + np.maximum(start[run] - offset, 0)]
  bottom = table[first_rows + np.minimum(stop[run] - offset, height)]
  return _Segments(mask_index[run], column, top, bottom)


def _concatenate_samplings(
  masks: Sequence[Mask], size: int, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
  """One lookup table for all masks, and [4, M]: each mask's height and its three table offsets."""
  tables: list[np.ndarray] = []
  layouts, table_length = {}, 0
  for height, width in {mask[:2] for mask in masks}:
    _, first_rows = _compute_sampling(height, size, shape[0])
    source_columns, first_columns = _compute_sampling(width, size, shape[1])
    layouts[height, width] = layout = [height]
    for table in (first_rows, first_columns, source_columns):
      layout.append(table_length)
      tables.append(table)
      table_length += len(table)
  return np.concatenate(tables), np.array([layouts[mask[:2]] for mask in masks]).T


@functools.lru_cache(maxsize=4096)
def _compute_sampling(source: int, size: int, target: int) -> tuple[np.ndarray, np.ndarray]:
  """The source index of each target index, and the first target at or after each source index."""
  sampled = resampling.nearest_indices(source, size)[resampling.nearest_indices(size, target)]
  return sampled, sampled.searchsorted(np.arange(source + 1))


@functools.lru_cache(maxsize=64)
def _compute_prefix_sums(patch_count: int, length: int) -> np.ndarray:
  """[length + 1, patch_count]: each patch's total weight in the pixels before an index."""
  return np.pad(resampling.bilinear_matrix(patch_count, length).cumsum(axis=0), ((1, 0), (0, 0)))


@functools.lru_cache(maxsize=64)
def _compute_taps(patch_count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
  """The indices and weights [length, 2] of the patches that each pixel interpolates."""
  matrix = resampling.bilinear_matrix(patch_count, length)
  patches = matrix.argsort(axis=1)[:, -2:].copy()
  return patches, np.take_along_axis(matrix, patches, axis=1)
