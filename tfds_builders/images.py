"""Opens image files."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, TiffImagePlugin

from tfds_builders.errors import InputError

# Pillow's own limit, past which it suspects a decompression bomb.
MAX_PIXELS = 89_478_485
# Greyscale of more than 8 bits, which Pillow's conversion clips at 255 instead of scaling.
WIDE_MODES = ("I;16", "I;16B", "I;16L", "I;16N", "I", "F")
_WHITE_IS_ZERO = 0  # A photometric interpretation of TIFF.


def decode_image(content: bytes, name: str) -> Image.Image:
  """Decodes a file to RGB.

  EXIF orientation is left alone, because annotations refer to the stored pixels.
  """
  with open_image(content, name) as image:
    return convert_to_rgb(image)


def convert_to_rgb(image: Image.Image) -> Image.Image:
  """Raises `ValueError` if the values have no conventional white level."""
  if image.mode not in WIDE_MODES:
    return image.convert("RGB")
  values, tags = np.asarray(image), getattr(image, "tag_v2", {})
  if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
    # Pillow scales a PGM to 16 bits, whatever its maximum, but leaves a 12-bit TIFF as it is.
    grey = values >> tags.get(TiffImagePlugin.BITSPERSAMPLE, [16])[0] - 8
  else:
    grey = _scale_by_value_range(values)
  if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
    grey = 255 - grey
  return Image.fromarray(grey.astype(np.uint8)).convert("RGB")


def _scale_by_value_range(values: np.ndarray) -> np.ndarray:
  """For floats and signed or 32-bit integers, whose type does not define white."""
  low, high = values.min(), values.max()
  if values.dtype.kind == "f" and 0 <= low <= high <= 1:
    return np.round(255 * values)
  if 0 <= low <= high < 2**16 and np.array_equal(values, np.round(values)):
    return values if high < 2**8 else values // 2**8
  raise ValueError(
    f"its values, from {low:g} to {high:g}, are neither floats in [0, 1] nor integers of up to 16"
    " bits. Convert it to 8 bits"
  )


def image_size(content: bytes, name: str) -> tuple[int, int]:
  """The height and width, from the header alone."""
  with open_image(content, name) as image:
    return image.height, image.width


@contextlib.contextmanager
def open_image(content: bytes, name: str) -> Iterator[Image.Image]:
  """Reads the header. Pillow's errors, here or within the block, become an `InputError`."""
  try:
    image = Image.open(io.BytesIO(content))
    if image.width * image.height > MAX_PIXELS:
      raise Image.DecompressionBombError
    yield image
  except Image.DecompressionBombError as error:
    raise InputError(f"{name} has more pixels than the limit of {MAX_PIXELS:,}.") from error
  except Image.UnidentifiedImageError as error:
    raise InputError(f"{name} is not an image.") from error
  except (OSError, SyntaxError, ValueError) as error:
    raise InputError(f"Cannot decode {name}: {error}.") from error
