import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tfds_builders import validation
from tfds_builders.errors import InputError
from tfds_builders.images import decode_image

ENCODINGS = [
  {"format": "JPEG"},
  {"format": "JPEG", "restart_marker_blocks": 2},
  {"format": "JPEG", "progressive": True},
  {"format": "PNG"},
]


def encode_noise(options):
  noise = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
  Image.fromarray(noise).save(file := io.BytesIO(), **options)
  return file.getvalue()


def encode_png(rows, width, height):
  """An 8-bit RGB file with valid checksums. Each of the `rows` starts with its filter type."""
  header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
  return b"\x89PNG\r\n\x1a\n" + b"".join(
    struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
  )


def get_error_message(function, content):
  try:
    function(content, "photo")
  except InputError as error:
    return str(error)
  return None


def corrupt(content, rng):
  """Truncates the file, deletes a range, overwrites a byte or inserts a JPEG marker."""
  start, stop = sorted(rng.integers(len(content), size=2))
  return [
    content[:start],
    content[:start] + content[stop:],
    content[:start] + rng.bytes(1) + content[start + 1 :],
    content[:start] + b"\xff" + rng.bytes(1) + content[start:],
  ][rng.integers(4)]


@pytest.mark.parametrize("options", ENCODINGS, ids=str)
def test_intact_files_take_a_shortcut(options):
  content = encode_noise(options)
  assert (validation._validate_jpeg(content) or validation._validate_png(content)) == (40, 50)


@pytest.mark.parametrize("options", ENCODINGS, ids=str)
def test_corrupted_files_raise_what_decoding_raises(options):
  rng, content, outcomes = np.random.default_rng(1), encode_noise(options), set()
  for _ in range(500):
    corrupted = corrupt(content, rng)
    expected = get_error_message(decode_image, corrupted)
    assert get_error_message(validation.validate_image, corrupted) == expected
    outcomes.add(expected is None)
  assert outcomes == {True, False}  # Some corruptions are harmless.


@pytest.mark.parametrize(
  "rows", [bytes(31) * 9 + b"\5" + bytes(30), bytes(31 * 10 - 7)], ids=["filter", "partial_row"]
)
def test_a_png_with_valid_checksums_and_invalid_rows_is_rejected(rows):
  with pytest.raises(InputError, match="Cannot decode photo"):
    validation.validate_image(encode_png(rows, width=10, height=10), "photo")
