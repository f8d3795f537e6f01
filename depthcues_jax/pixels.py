"""Decodes image files into NumPy arrays, with Pillow's pixels but without its copies.

`np.asarray(image)` holds the GIL for about a millisecond a megapixel, which limits the throughput
of a thread pool. OpenCV decodes straight into an array with the GIL released.
"""

import functools
import io
from collections.abc import Callable

import numpy as np
from PIL import Image

from tfds_builders.image_headers import parse_jpeg_size, parse_png
from tfds_builders.images import decode_image, image_size


def decode_pixels(content: bytes, name: str, *, max_side: int) -> np.ndarray | None:
  """Returns `decode_image` as uint8 [H, W, 3], or None if a side exceeds `max_side`."""
  plain_size = _parse_plain_size(content)
  if max(plain_size or image_size(content, name)) > max_side:
    return None
  decode = _load_opencv_decoder() if plain_size and min(plain_size) else None
  pixels = decode(content) if decode else None
  return np.asarray(decode_image(content, name)) if pixels is None else pixels


def _parse_plain_size(content: bytes) -> tuple[int, int] | None:
  """The height and width, if both libraries decode this kind of file alike."""
  if png := parse_png(content):
    # OpenCV's libpng prints warnings about common colour profiles.
    return None if b"iCCP" in dict(png.chunks) else (png.height, png.width)
  return parse_jpeg_size(content)


@functools.cache
def _load_opencv_decoder() -> Callable[[bytes], np.ndarray | None] | None:
  """Returns None unless OpenCV is usable and matches Pillow, which depends on their libjpeg."""
  try:
    import cv2  # Slow to import, and runs on a CPU do not need it.

    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
  except (
    ImportError,
    AttributeError,
  ):  # Another distribution of `cv2` may shadow the required one.
    return None

  def decode(content: bytes) -> np.ndarray | None:
    return cv2.imdecode(np.frombuffer(content, np.uint8), flags)

  file = io.BytesIO()
  noise = np.random.default_rng(0).integers(256, size=(35, 37, 3), dtype=np.uint8)
  Image.fromarray(noise).save(file, "JPEG", subsampling="4:2:0")
  pixels, expected = decode(file.getvalue()), np.asarray(Image.open(file))
  return decode if pixels is not None and np.array_equal(pixels, expected) else None
