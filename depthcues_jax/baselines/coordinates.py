"""The usual probes on a map of each pixel's row and column, to show what position alone can do."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from depthcues_jax import hardware
from depthcues_jax.baselines.baseline import Baseline
from depthcues_jax.data import Split
from depthcues_jax.extraction import Extractor, Features
from depthcues_jax.image_loading import Pass
from depthcues_jax.mask_weights import compute_moments
from depthcues_jax.readouts import Regions, resized_points
from depthcues_jax.tasks import Task
from tfds_builders import masks_of


class _FromAnnotations(Extractor):
  """Gives what the readouts would take from the map, without decoding an image or making one."""

  DECODES_IMAGES = False

  def each(
    self, split: Split, passes: Sequence[Pass], layers: tuple[int, ...]
  ) -> Iterator[Features]:
    size = self.backbone.preprocessing.size

    def read(trip: Pass) -> Features:
      record = split.records[trip.record]
      if isinstance(self.readout, Regions):
        masks = [mask for instance in masks_of(record) for mask in instance]
        both = compute_moments(masks, size).astype("f").reshape(-1, self.readout.colours, 3)
        return {0: {"means": both[..., :2] / max(size - 1, 1), "areas": both[..., 2]}}
      points = resized_points(record["points"], record["frame"][:, None], size).astype("f")
      return {0: {"differences": (points[:, 0] - points[:, 1]) / max(size - 1, 1)}}

    return hardware.map_ahead(read, passes, hardware.core_count(), ahead=16)


class Coordinates(Baseline):
  NAME = "coordinates"
  extractor = _FromAnnotations

  @staticmethod
  def apply(params: Any, images: jax.Array, layers: tuple[int, ...]) -> dict[int, jax.Array]:
    batch, size, _, _ = images.shape
    places = jnp.moveaxis(jnp.indices((size, size), jnp.float32), 0, -1) / max(size - 1, 1)
    return {0: jnp.broadcast_to(places, (batch, size, size, 2))}

  @classmethod
  def adapt(cls, task: Task) -> Task | None:
    return None if task.readout.bulky else task
