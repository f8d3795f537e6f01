"""Masks as COCO run-length codes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfds_builders.images import MAX_PIXELS

# Each character holds five bits, lowest first. Bit 5 says more follow; else bit 4 is a sign.
_CODES = np.arange(256) - ord("0")
_IS_FINAL = _CODES & 32 == 0
_DIGITS = (_CODES & 31) - 2 * (_CODES & 16) * _IS_FINAL
_ALPHABET = bytes(range(ord("0"), ord("0") + 64))
_MAX_DIGIT_COUNT = 6  # Enough for ±`MAX_PIXELS`.


class Mask(NamedTuple):
  """A binary image, compressed."""

  height: int
  width: int
  counts: bytes

  @classmethod
  def from_annotation(cls, code: Mapping[str, Any]) -> "Mask":
    """Reads a COCO dictionary whose counts are bytes, text or a list of run lengths."""
    height, width = map(int, code["size"])
    if height < 1 or width < 1 or height * width > MAX_PIXELS:
      raise ValueError(f"a mask is {width} × {height}; the limit is 1 to {MAX_PIXELS:,} pixels")
    counts = code["counts"]
    if not isinstance(counts, (str, bytes)):
      counts = _encode_runs(counts)
    return cls(height, width, counts.encode() if isinstance(counts, str) else bytes(counts))

  def decode(self) -> np.ndarray:
    """Returns zeros and ones, [height, width]."""
    runs = self.runs()
    values = (np.arange(len(runs)) % 2).astype(np.uint8)
    return values.repeat(runs).reshape(self.width, self.height).T

  def runs(self) -> np.ndarray:
    """The lengths of the runs of zeros and ones in turn, down the columns."""
    return decode_runs([self])[0]


def decode_runs(masks: Sequence[Mask]) -> np.ndarray:
  """The run lengths of one or more masks, as rows padded with zeros. Raises if one is damaged.

  Not left to pycocotools, which fills a mask with stale memory when its runs fall short.
  """
  strings = [mask.counts or b"0" for mask in masks]
  characters = np.frombuffer(joined := b"".join(strings), np.uint8)
  string_ends = np.array([len(string) for string in strings]).cumsum()
  is_start = np.empty(len(characters) + 1, bool)
  is_start[1:] = _IS_FINAL.take(characters)
  is_start[0] = is_start[string_ends] = True  # A truncated number must not join the next mask.
  (bounds,) = is_start.nonzero()
  starts = bounds[:-1]
  digit_index = np.arange(len(characters)) - starts.repeat(bounds[1:] - starts)
  if joined.translate(None, _ALPHABET) or digit_index.max() >= _MAX_DIGIT_COUNT:
    raise ValueError("its counts are not a COCO run-length code")
  numbers = np.add.reduceat(_DIGITS.take(characters) << 5 * digit_index, starts)

  run_counts = starts.searchsorted(string_ends)
  run_counts[1:] -= run_counts[:-1].copy()
  is_run = np.arange(run_counts.max()) < run_counts[:, None]
  runs = np.zeros(is_run.shape, np.int64)
  runs[is_run] = numbers
  for first in (1, 2):  # From the fourth on, each is a difference from the one two before.
    runs[:, first::2] = runs[:, first::2].cumsum(axis=1)
  runs *= is_run

  minima, totals = np.array([runs.min(axis=1), runs.sum(axis=1, dtype=float)]).tolist()
  for mask, minimum, total in zip(masks, minima, totals, strict=True):
    is_truncated = mask.counts[-1:] >= b"P"  # The first character with bit 5.
    if is_truncated or minimum < 0 or total != mask.height * mask.width:
      raise ValueError(f"its runs do not add up to its size of {mask.width} × {mask.height}")
  return runs


def _encode_runs(counts: Iterable[Any]) -> bytes:
  """Not left to pycocotools, which wraps invalid lengths and has no bounds check on its buffer."""
  runs = np.array([int(run) for run in counts], np.int64)
  if not 0 <= runs.min(initial=0) <= runs.max(initial=0) <= MAX_PIXELS:
    raise ValueError(f"a mask has a run length outside 0 to {MAX_PIXELS:,}")
  runs[3:] -= runs[1:-2].copy()
  shifted = runs[:, None] >> 5 * np.arange(_MAX_DIGIT_COUNT)
  has_next = (shifted < -16) | (shifted > 15)
  is_used = np.c_[np.ones(len(runs), bool), has_next[:, :-1]]
  return ((shifted & 31) + 32 * has_next + ord("0"))[is_used].astype(np.uint8).tobytes()
