"""Checks that a user's model gives an image the same features in any batch and on any call."""

import jax.numpy as jnp
import numpy as np
from PIL import Image

from depthcues_jax.backbones.backbone import Backbone
from depthcues_jax.backbones.tracing import forward
from tfds_builders.errors import InputError

# A model may compute in bfloat16 whatever its `dtype` says, and an accelerator's reduction order
# may vary. That moves a pretrained model's feature vectors by up to 3%, and its outlier tokens by
# more. Dropout of 0.1, or batch norm in training mode, moves them by over 50%.
_TOLERANCE = 0.1
_QUANTILE = 0.8


def check_batch_independence(model: Backbone, layers: tuple[int, ...], batch_size: int) -> None:
  """Runs one image in two batches, at another index in each. `batch_size` is 1 or 2."""
  dark, shared, bright = _create_images(model)

  def compute_grids(images: list[np.ndarray], index: int) -> dict[int, np.ndarray]:
    dtype = model.dtype or "float32"
    grids = forward(model.keyed_apply, layers, dtype, model.params, np.stack(images))
    return {layer: np.asarray(grid, np.float32)[index] for layer, grid in grids.items()}

  first_batch, second_batch = [shared, dark][:batch_size], [bright, shared][-batch_size:]
  expected = compute_grids(first_batch, 0)
  if not (change := _describe_change(expected, compute_grids(second_batch, -1))):
    return
  if batch_size == 1 or _describe_change(expected, compute_grids(first_batch, 0)):
    raise InputError(
      f"{model.name} is random: between two calls, one image's {change}. Turn off dropout and"
      " random masking, and seed any noise by the image."
    )
  raise InputError(
    f"{model.name} depends on the rest of its batch: between two batches, one image's {change}."
    " Use batch norm's running statistics, turn off dropout, and seed any noise by the image."
  )


def _create_images(model: Backbone) -> list[np.ndarray]:
  """Three smooth normalised images, whose statistics differ so that batch norm shows."""
  rng, size = np.random.default_rng(0), model.preprocessing.size
  coarse = [rng.integers(*span, (8, 8, 3), np.uint8) for span in ((0, 96), (0, 256), (160, 256))]
  pixels = np.stack([np.array(Image.fromarray(each).resize((size, size))) for each in coarse])
  return list(np.asarray(model.preprocessing.normalise(jnp.asarray(pixels))))


def _describe_change(expected: dict[int, np.ndarray], actual: dict[int, np.ndarray]) -> str | None:
  """Returns None if every layer is within tolerance. Extraction reports non-finite features."""
  for layer, grid in expected.items():
    with np.errstate(all="ignore"):
      difference = np.quantile(np.linalg.norm(actual[layer] - grid, axis=-1), _QUANTILE)
      change = difference / np.quantile(np.linalg.norm(grid, axis=-1), _QUANTILE)
    if change > _TOLERANCE:
      return f"features at layer {layer} changed by {change:.0%}"
  return None
