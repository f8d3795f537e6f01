"""Samples depth maps at the targets' pixels, and converts their values to metres."""

import math

import numpy as np

from depthcues_jax import resampling
from depthcues_jax.outside.formats import CENTER_CROP, Crop, PredictionFormat
from depthcues_jax.outside.map_files import BadMapError
from tfds_builders import nyuv2

_MIN_DEPTH, _INFINITE_DEPTH = 1e-3, 1e3  # Metres. The second keeps RMSE and AbsRel finite.
# Common crops by (height, width). Their aspect ratios are too close to 4:3 to identify them.
_CROPS_BY_SHAPE = {
  (426, 560): "eigen",
  (427, 561): "eigen",
  (213, 280): "eigen",
  (427, 565): "45:472,43:608",
  (456, 608): CENTER_CROP,
  (228, 304): CENTER_CROP,
}


def infer_covers(stem: str, height: int, width: int) -> str:
  """Networks squash and stretch, so a shape alone cannot say what a map covers, nor can a name."""
  if covers := _CROPS_BY_SHAPE.get((height, width)):
    raise BadMapError(
      f"is {width} × {height}, the size of a common crop (set covers={covers} if it is that crop,"
      " or covers=frame if it is the whole frame, resized)"
    )
  named = "square" if nyuv2.SQUARE in stem else "frame"
  aspect = 1 if named == "square" else nyuv2.FRAME[1] / nyuv2.FRAME[0]
  if not math.isclose(width / height, aspect, rel_tol=0.1):
    fix = "set covers to frame for all 640 columns, or to square for the central 480"
    if math.isclose(height / width, aspect, rel_tol=0.1):
      fix = "set transpose if its axes are swapped, or else covers"
    raise BadMapError(f"is {width} × {height}, but named for a {named} ({fix})")
  return named


def locate_target(crop: Crop, size: int, stride: int = 1) -> tuple[np.ndarray, ...]:
  """Returns the rows and columns of `crop` that a target samples, and a mask of those inside it."""
  indices = resampling.nearest_indices(nyuv2.SIDE, size)[::stride]
  rows, columns = indices - crop.top, indices + nyuv2.LEFT - crop.left
  clipped_rows, clipped_columns = (
    rows.clip(0, crop.shape[0] - 1),
    columns.clip(0, crop.shape[1] - 1),
  )
  return clipped_rows, clipped_columns, np.outer(rows == clipped_rows, columns == clipped_columns)


def resize_to_target(values: np.ndarray, crop: Crop, size: int) -> np.ndarray:
  """Samples a map of `crop` at the [size, size] pixels of the central square's target."""
  if values.shape == crop.shape:  # On the sensor's own grid, so sampled as the truth is.
    rows, columns, _ = locate_target(crop, size)
    return values[rows][:, columns].astype(float)
  centres = (np.arange(size) + 0.5) / size * nyuv2.SIDE
  rows = (centres - crop.top) / crop.shape[0] * values.shape[0]
  columns = (nyuv2.LEFT - crop.left + centres) / crop.shape[1] * values.shape[1]
  return interpolate(values, rows - 0.5, columns - 0.5)


def interpolate(values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
  """Bilinear samples at every row and column given. Equal neighbours give exactly their value.

  NaN and infinity do not spread: a sample that has finite neighbours uses only those.
  """
  for positions in (rows, columns):
    positions = np.clip(positions.round(9), 0, len(values) - 1)
    below, above = (values[f(positions).astype(int)].astype(float) for f in (np.floor, np.ceil))
    with np.errstate(invalid="ignore", over="ignore"):
      values = below + (above - below) * (positions % 1)[:, None]
    if not (is_finite := np.isfinite(values)).all():
      fallback = np.where(np.isfinite(below) | np.isnan(above), below, above)
      values = np.where(is_finite, values, fallback)
    values = values.T
  return values


def convert_to_metres(values: np.ndarray, target: np.ndarray, form: PredictionFormat) -> np.ndarray:
  """Alignment is a least-squares fit over the pixels with a valid target and a finite value."""
  is_infinite, is_far = np.isinf(values), values == form.depth_sign * np.inf
  values = np.where(is_infinite, 0, values) / (form.scale or 1)
  if form.align and (fitted := (target > 0) & ~is_infinite).any():
    expected = target[fitted].astype(float) ** (-1 if form.inverse else 1)
    values = values - values[fitted].mean()
    covariance = (values[fitted] * (expected - expected.mean())).sum()
    values = expected.mean() + covariance / (np.square(values[fitted]).sum() or 1) * values
  if form.inverse:
    values = 1 / np.maximum(values, 1 / _INFINITE_DEPTH)
  values[is_infinite] = is_far[is_infinite] * _INFINITE_DEPTH
  # A fitted shift can push pixels behind the camera or to infinity, which no model predicted.
  return np.clip(values, _MIN_DEPTH, nyuv2.MAX_DEPTH) if form.align else values
