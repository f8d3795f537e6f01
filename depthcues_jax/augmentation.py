"""NYUv2's random training augmentation: drawn on the host, and applied on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from depthcues_jax import resampling

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
_GREY = (0.2989, 0.587, 0.114)  # torchvision's weights, which add up to just under 1.

Planes = list[jax.Array]  # Red, green and blue, each [H, W], so that all arithmetic is elementwise.


class Augmentation(NamedTuple):
  """A colour jitter as torchvision does it, then a square crop that is resized back."""

  jittered: np.ndarray
  order: np.ndarray  # [4], a permutation of the four adjustments.
  amounts: np.ndarray  # [4]: factors for the first three, and the hue's shift in turns.
  crop: np.ndarray  # [3]: top, left and side, in pixels.

  @classmethod
  def draw(cls, seed: Sequence[int], size: int) -> "Augmentation":
    rng = np.random.default_rng(seed)
    jittered, cropped = rng.random(2) < (0.8, 0.5)
    amounts = rng.uniform(-0.2, 0.2, 4) + np.array([1, 1, 1, 0])
    side = round(size * np.sqrt(rng.uniform(0.5, 1))) if cropped else size
    crop = np.array([*rng.integers(size - side + 1, size=2), side], np.int32)
    return cls(jittered, rng.permutation(4).astype(np.int32), amounts.astype(np.float32), crop)

  def apply_to_depth(self, depth: np.ndarray) -> np.ndarray:
    top, left, side = self.crop
    nearest = resampling.nearest_indices(side, len(depth))
    return depth[top + nearest][:, left + nearest]

  def apply_to_pixels(self, pixels: jax.Array) -> jax.Array:
    """Takes [size, size, 3] on a scale of 0 to 255, and gives the same in float32."""
    pixels = pixels.astype(jnp.float32)
    jittered = 255 * jnp.stack(self._jitter(list(jnp.unstack(pixels / 255, axis=-1))), axis=-1)
    top, left, side = jnp.unstack(self.crop)
    rows = _stretch(jnp.where(self.jittered, jittered, pixels), top, side, axis=0)
    return _stretch(rows, left, side, axis=1)

  def _jitter(self, planes: Planes) -> Planes:
    """The order is data, so each blend gets a turn before the hue and after, and idles in one."""
    order, amounts = jnp.asarray(self.order), jnp.asarray(self.amounts)
    hue_turn = jnp.argmax(order == HUE)
    for turn in range(3):
      planes = _blend(planes, order[turn], jnp.where(turn < hue_turn, amounts[order[turn]], 1))
    planes = _shift_hue(planes, amounts[HUE])
    for turn in range(1, 4):
      planes = _blend(planes, order[turn], jnp.where(turn > hue_turn, amounts[order[turn]], 1))
    return planes


def _blend(planes: Planes, kind: jax.Array, factor: jax.Array) -> Planes:
  """Brightness blends with black, contrast with the mean grey, saturation with each pixel's."""
  grey = jnp.asarray(sum(weight * plane for weight, plane in zip(_GREY, planes, strict=True)))
  other = (kind == CONTRAST) * grey.mean() + (kind == SATURATION) * grey
  return [jnp.clip(factor * plane + (1 - factor) * other, 0, 1) for plane in planes]


def _shift_hue(planes: Planes, turns: jax.Array) -> Planes:
  red, green, blue = planes
  value = jnp.maximum(jnp.maximum(red, green), blue)
  chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
  from_green_or_blue = jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
  hue = jnp.where(value == red, green - blue, from_green_or_blue) / jnp.where(chroma > 0, chroma, 1)

  def channel(offset: int) -> jax.Array:
    sixths = hue + 6 * turns + offset
    sixths -= 6 * jnp.floor(sixths / 6)
    return value - chroma * jnp.clip(jnp.minimum(sixths, 4 - sixths), 0, 1)

  return [channel(offset) for offset in (5, 3, 1)]


def _stretch(pixels: jax.Array, start: jax.Array, side: jax.Array, axis: int) -> jax.Array:
  """Enlarges `side` samples from `start` to fill an axis, linearly with half-pixel centres."""
  size = pixels.shape[axis]
  centres = jnp.clip((jnp.arange(size) + 0.5) * (side / size) - 0.5, 0, side - 1)
  below, above = (
    jnp.take(pixels, start + rounded.astype(int), axis, mode="clip")
    for rounded in (jnp.floor(centres), jnp.ceil(centres))
  )
  return below + (above - below) * jnp.expand_dims(centres - jnp.floor(centres), (1 - axis, 2))
