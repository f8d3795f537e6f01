"""Checks that an image file decodes, skipping the steps of decoding that cannot fail."""

import contextlib
import itertools
import struct
import zlib

import numpy as np

from tfds_builders.errors import InputError
from tfds_builders.image_headers import JPEG_END, parse_jpeg_size, parse_png
from tfds_builders.images import WIDE_MODES, convert_to_rgb, image_size, open_image

_START_OF_SCAN = 0xDA
# What may follow 0xFF within a scan: a stuffed zero, or a restart marker.
_SCAN_CODES = bytes([0, *range(0xD0, 0xD8)])
_LAST_PNG_FILTER = 4


def validate_image(content: bytes, name: str) -> tuple[int, int]:
  """Returns the height and width, or raises the `InputError` that `decode_image` would."""
  # The shortcuts only ever accept a file. Pillow decides about all others, and words the error.
  with contextlib.suppress(InputError, struct.error, zlib.error):
    if size := _validate_jpeg(content) or _validate_png(content):
      return size
  return _load_image(content, name)


def _load_image(content: bytes, name: str) -> tuple[int, int]:
  with open_image(content, name) as image:
    size = image.height, image.width
    image.draft(None, (1, 1))  # A JPEG is then read through at an eighth of its size.
    image.load()
    if image.mode in WIDE_MODES:  # Their values may be out of range.
      convert_to_rgb(image)
  return size


def _validate_jpeg(content: bytes) -> tuple[int, int] | None:
  """Decodes the file without the data of its last scan, which is normally its only one.

  libjpeg only warns about a bad Huffman code, so that data can cause an error only if it is
  truncated or contains a marker.
  """
  if not parse_jpeg_size(content):
    return None
  data = np.frombuffer(content, np.uint8)
  (offsets,) = (data[: -len(JPEG_END)] == 0xFF).nonzero()
  codes = data[1:][offsets].tobytes().rstrip(_SCAN_CODES)
  if codes[-1] != _START_OF_SCAN:
    return None
  header_start = int(offsets[len(codes) - 1]) + 2
  scan_start = header_start + struct.unpack_from(">H", content, header_start)[0]
  if scan_start > len(content) - len(JPEG_END):
    return None
  return _load_image(content[:scan_start] + JPEG_END, "")


def _validate_png(content: bytes) -> tuple[int, int] | None:
  """Inflates the rows of a plain 8-bit file, and checks their filter types without unfiltering."""
  png = parse_png(content)
  if not png:
    return None
  chunks = list(itertools.dropwhile(lambda chunk: chunk[0] != b"IDAT", png.chunks))
  if any(chunk_type != b"IDAT" for chunk_type, _ in chunks):
    return None
  # Pillow checks the number of pixels, and the chunks that precede them.
  height, width = image_size(content, "")
  stride, inflater = 1 + width * png.channel_count, zlib.decompressobj()
  rows = inflater.decompress(b"".join(data for _, data in chunks), height * stride + 1)
  is_complete = inflater.eof and len(rows) == height * stride
  return (height, width) if is_complete and max(rows[::stride]) <= _LAST_PNG_FILTER else None
