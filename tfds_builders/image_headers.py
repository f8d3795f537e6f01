"""Recognises plain JPEG and PNG files, without the per-file overhead of `Image.open`."""

import struct
from typing import NamedTuple

JPEG_END = b"\xff\xd9"
_JPEG_START = b"\xff\xd8"
_JPEG_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)  # Baseline, extended and progressive.
_JPEG_SEGMENTS = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}  # Tables and metadata.
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_PNG_CHANNELS = {0: 1, 2: 3, 6: 4}  # By colour type.


class PngFile(NamedTuple):
  height: int
  width: int
  channel_count: int
  chunks: list[tuple[bytes, memoryview]]  # The type and data of those between IHDR and IEND.


def parse_jpeg_size(content: bytes) -> tuple[int, int] | None:
  """The height and width of an 8-bit grey or colour JPEG that has its end marker, or else None."""
  if not (content.startswith(_JPEG_START) and content.endswith(JPEG_END)):
    return None
  offset = len(_JPEG_START)
  while offset + 10 <= len(content):
    marker, length, bits, height, width, channels = struct.unpack_from(">HHBHHB", content, offset)
    if marker not in _JPEG_SEGMENTS:
      return (
        (height, width) if marker in _JPEG_FRAMES and bits == 8 and channels in (1, 3) else None
      )
    offset += length + 2
  return None


def parse_png(content: bytes) -> PngFile | None:
  """Splits a whole 8-bit grey, RGB or RGBA PNG, not interlaced or animated, or returns None."""
  offset, end = len(_PNG_START) + 17, len(content) - len(_PNG_END)
  if not (content.startswith(_PNG_START) and content.endswith(_PNG_END) and offset < end):
    return None
  width, height, bits, colour, interlaced = struct.unpack_from(">IIBBxxB", content, len(_PNG_START))
  if bits != 8 or colour not in _PNG_CHANNELS or interlaced:
    return None
  view, chunks = memoryview(content), []
  while offset < end:
    length, chunk_type = struct.unpack_from(">I4s", content, offset)
    if chunk_type in (b"acTL", b"fcTL"):
      return None
    chunks.append((chunk_type, view[offset + 8 : offset + 8 + length]))
    offset += length + 12
  return PngFile(height, width, _PNG_CHANNELS[colour], chunks) if offset == end else None
