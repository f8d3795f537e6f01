"""PyTorch's ways of resizing one axis, as indices and matrices.

Each resize is linear, so a matrix can be folded into whatever is applied next.
"""

import numpy as np


def nearest_indices(source: int, target: int) -> np.ndarray:
  """The source sample that `interpolate(mode="nearest")` takes for each target sample."""
  # In float32, as PyTorch does it: exact arithmetic picks a different sample now and then.
  ratio = np.float32(source) / np.float32(target)
  return np.minimum((np.arange(target, dtype=np.float32) * ratio).astype(int), source - 1)


def resize_nearest(array: np.ndarray, size: int) -> np.ndarray:
  """Squashes [H, W, ...] to [size, size, ...]."""
  rows, columns = (nearest_indices(length, size) for length in array.shape[:2])
  return array[rows][:, columns]


def bilinear_matrix(source: int, target: int) -> np.ndarray:
  """[target, source] weights of a linear resize with half-pixel centres and no antialiasing."""
  centres = np.clip(_centres(source, target), 0, source - 1)
  return np.maximum(1 - np.abs(centres[:, None] - np.arange(source)), 0)


def bicubic_matrix(source: int, target: int) -> np.ndarray:
  """[target, source] weights of an antialiased bicubic resize, which is also Pillow's."""
  distances = (_centres(source, target)[:, None] - np.arange(source)) / max(source / target, 1)
  weights = _keys_kernel(distances, a=-0.5)
  return weights / weights.sum(axis=1, keepdims=True)


def plain_bicubic_matrix(source: int, target: int, offset: float = 0) -> np.ndarray:
  """[target, source] weights of a bicubic resize without antialiasing, which is also OpenCV's.

  The samples are spaced as if there were `target + offset` of them.
  """
  centres = _centres(source, target, offset)[:, None]
  taps = np.floor(centres).astype(int) + np.arange(-1, 3)
  matrix = np.zeros((target, source))
  places = (np.arange(target)[:, None], np.clip(taps, 0, source - 1))
  np.add.at(matrix, places, _keys_kernel(centres - taps, a=-0.75))
  return matrix


def _keys_kernel(distances: np.ndarray, a: float) -> np.ndarray:
  x = np.abs(distances)
  near, far = ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)
  return np.select([x < 1, x < 2], [near, far])


def _centres(source: int, target: int, offset: float = 0) -> np.ndarray:
  return (np.arange(target) + 0.5) * source / (target + offset) - 0.5
