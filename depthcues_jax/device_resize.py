"""Pillow's resize on an accelerator, bit for bit, so that the host only has to decode.

Shapes: B batch, H W canvas, S output size, K filter taps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from depthcues_jax import pillow_filters
from depthcues_jax.buffer_pool import BufferPool
from depthcues_jax.pixels import decode_pixels
from depthcues_jax.preprocessing import Preprocessing

# Each pair of these is one compiled program. Larger images cost more to upload than to resize.
_CANVAS_SIDES = (512, 768, 1024, 1536)
# Unrolled taps fuse into one kernel. The limit bounds the compile time of extreme reductions.
_MAX_UNROLLED_TAPS = 32
_CANVAS_POOL = BufferPool(capacity=4)


class ImageBatch(NamedTuple):
  """Images of different sizes, with their filters. The fields are NumPy or JAX arrays.

  An image that Pillow resizes vertically first is stored transposed, so that one program serves
  both orders.
  """

  canvas: Any  # uint8 [B, H, W, 3]. Arbitrary outside each image, where coefficients are zero.
  column_starts: Any  # int32 [B, S]: the first canvas column of each output column.
  column_coefficients: Any  # int32 [B, K, S].
  row_starts: Any
  row_coefficients: Any
  transposed: Any  # bool [B].


def supports(preprocessing: Preprocessing) -> bool:
  """Whether `resize_batch` implements the filter of `preprocessing`."""
  return preprocessing.resize in pillow_filters.FILTERS


def decode_unresized(preprocessing: Preprocessing, content: bytes, name: str) -> np.ndarray:
  """Decodes a file to uint8 [h, w, 3]. Only an image that exceeds every canvas is resized."""
  pixels = decode_pixels(content, name, max_side=_CANVAS_SIDES[-1])
  return preprocessing.decode(content, name) if pixels is None else pixels


def stack_images(
  preprocessing: Preprocessing, images: Sequence[np.ndarray], batch_size: int
) -> ImageBatch:
  """Copies uint8 images [h, w, 3] into one batch. Rows past `len(images)` resize to black."""
  if len(images) > batch_size:
    raise ValueError(f"Received {len(images)} images for a batch_size of {batch_size}.")
  transposed = np.zeros(batch_size, bool)
  transposed[: len(images)] = [
    pillow_filters.is_vertical_first(image.shape[0], image.shape[1], preprocessing.size)
    for image in images
  ]
  images = [x.swapaxes(0, 1) if transposed[index] else x for index, x in enumerate(images)]
  heights, widths = ([image.shape[axis] for image in images] for axis in (0, 1))
  canvas = _CANVAS_POOL.allocate(
    (batch_size, _get_canvas_side(heights), _get_canvas_side(widths), 3)
  )
  for index, image in enumerate(images):
    region = canvas[index, : heights[index], : widths[index]]
    if transposed[index]:  # By channel, or else NumPy's inner loop copies only three bytes.
      for channel in range(3):
        region[..., channel] = image[..., channel]
    else:
      region[...] = image
  return ImageBatch(
    canvas,
    *_stack_filters(preprocessing, widths, batch_size),
    *_stack_filters(preprocessing, heights, batch_size),
    transposed,
  )


def resize_batch(batch: ImageBatch) -> jax.Array:
  """Returns uint8 [B, S, S, 3], equal to `Preprocessing.decode` of each image."""
  pixels = jnp.asarray(batch.canvas)
  for starts, coefficients in (
    (batch.column_starts, batch.column_coefficients),
    (batch.row_starts, batch.row_coefficients),
  ):
    pixels = jax.vmap(_resize_rows)(pixels.swapaxes(1, 2), starts, coefficients)
  return jnp.where(batch.transposed[:, None, None, None], pixels.swapaxes(1, 2), pixels)


def _resize_rows(pixels: jax.Array, starts: jax.Array, coefficients: jax.Array) -> jax.Array:
  """Turns [H, W, 3] into [S, W, 3], in integer arithmetic, which is exact on every device."""
  # Without the barrier XLA may recompute the previous pass for each tap.
  rows = jax.lax.optimization_barrier(pixels.reshape(len(pixels), -1))

  def weigh_tap(tap: Any) -> jax.Array:
    samples = jnp.take(rows, starts + tap, axis=0, mode="clip")
    return samples.astype(jnp.int32) * coefficients[tap][:, None]

  total = jax.lax.fori_loop(
    1,
    len(coefficients),
    lambda tap, total: total + weigh_tap(tap),
    weigh_tap(0) + (1 << pillow_filters.FRACTION_BITS - 1),
    unroll=min(len(coefficients) - 1, _MAX_UNROLLED_TAPS),
  )
  resized = jnp.clip(total >> pillow_filters.FRACTION_BITS, 0, 255).astype(jnp.uint8)
  return resized.reshape(len(starts), -1, 3)


def _get_canvas_side(lengths: Sequence[int]) -> int:
  longest = max(lengths, default=1)
  return next((side for side in _CANVAS_SIDES if side >= longest), longest)


def _stack_filters(
  preprocessing: Preprocessing, lengths: Sequence[int], batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
  """The starts [B, S] and coefficients [B, K, S] of one axis. K depends only on the canvas."""
  filter_name, size = preprocessing.resize, preprocessing.size
  tap_count = pillow_filters.count_taps(filter_name, _get_canvas_side(lengths), size)
  starts = np.zeros((batch_size, size), np.int32)
  coefficients = np.zeros((batch_size, tap_count, size), np.int32)
  # One assignment for each distinct length: every large copy releases and reacquires the GIL.
  for length in set(lengths):
    indices = np.flatnonzero(np.equal(lengths, length))
    starts[indices], taps = pillow_filters.compute_coefficients(filter_name, length, size)
    coefficients[indices, : len(taps)] = taps
  return starts, coefficients
