"""Turns rows of one cue's split into batches on the devices."""

from typing import Any

import numpy as np

from depthcues_jax import hardware
from depthcues_jax.batches import pad_into_batches, upload_rows
from depthcues_jax.data import Split
from depthcues_jax.mask_weights import compute_patch_weights
from depthcues_jax.readouts import Grid, Regions
from depthcues_jax.tasks import Task
from depthcues_jax.tuning.schedule import BATCH_SIZE
from depthcues_jax.tuning.steps import Batch
from tfds_builders import masks_of

_ENLARGEMENT = 7  # Of the grid under a mask. Probing enlarges it to the input size instead.


class Examples:
  """`streams` has a row for each view of each image. The small patch weights stay in memory."""

  def __init__(
    self, cue: Task, split: Split, streams: Any, size: int, grid: Grid, protocol: str
  ) -> None:
    self.split, self._streams, self._protocol = split, streams, protocol
    self._readout, self._mesh = cue.readout, hardware.global_mesh()
    self._records = split.record_of_example()
    targets = split.targets().reshape(split.row_count, -1).astype(np.float32)
    self._labels = _two_wide(targets)
    if isinstance(cue.readout, Regions):
      self._weights = _region_weights(split, cue.readout.colours, size, grid)
    else:  # One region, of all the patches.
      self._weights = np.broadcast_to(np.float32(1), (len(split), 1, grid[0] * grid[1]))

  def batch(self, rows: np.ndarray) -> Batch:
    """It needs no other host, so any thread may call it."""
    (rows,), (valid,) = pad_into_batches(rows, BATCH_SIZE + -BATCH_SIZE % self._mesh.size)
    views = len(self.split.views)
    examples, view = np.divmod(rows, views)
    weights = self._weights[examples] * valid[:, None, None]
    areas = weights.sum(axis=-1)
    weights /= np.where(areas > 0, areas, 1)[..., None]
    small = (_two_wide(weights), _two_wide(self._signs(areas, valid)), self._labels[rows], valid)
    return Batch(
      upload_rows(self._streams, self._records[examples] * views + view, self._mesh),
      *(upload_rows(array, np.arange(len(rows)), self._mesh) for array in small),
    )

  def _signs(self, areas: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """A probe's input is linear in the regions' means, so unit vectors give its coefficients."""
    if not isinstance(self._readout, Regions):
      return np.ones_like(areas)
    units = np.eye(self._readout.colours, dtype=np.float32) * (areas > 0)[..., None]
    stored: Any = {"means": units, "areas": areas}
    return np.asarray(self._readout.probe_input(stored, valid, self._protocol))


def _region_weights(split: Split, colours: int, size: int, grid: Grid) -> np.ndarray:
  """[examples, colours, patches]."""
  weights = np.empty((len(split), colours, *grid), np.float32)

  def fill(record: int) -> None:
    masks = [mask for instance in masks_of(split.records[record]) for mask in instance]
    flat = compute_patch_weights(masks, size, grid, _ENLARGEMENT)
    weights[split.positions[record]] = flat.reshape(-1, colours, *grid)

  list(hardware.map_ahead(fill, range(len(split.positions)), hardware.core_count()))
  return weights.reshape(len(split), colours, -1)


def _two_wide(array: np.ndarray) -> np.ndarray:
  """Pads the second axis, so that all cues share one compiled step."""
  return np.pad(array, [(0, (2 - array.shape[1]) * (axis == 1)) for axis in range(array.ndim)])
