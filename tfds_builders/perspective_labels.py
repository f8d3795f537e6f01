"""Parses perspective's label files: `width height`, then two lines of `x1 y1 x2 y2`."""

import codecs
import math
import re
from fractions import Fraction
from typing import NamedTuple

from tfds_builders.errors import InputError

# The digit counts bound the cost of exact arithmetic.
_NUMBER = re.compile(rb"[+-]?(\d{1,30}(\.\d{0,30})?|\.\d{1,30})([eE][+-]?\d{1,3})?")
_MAX_COORDINATE = 10**9  # Keeps the target finite in float32.
_MIN_DETERMINANT = Fraction(1, 10**6)  # In square pixels. Less is rounding of parallel lines.
# The usual photo formats differ by 6% or more.
_ASPECT_RATIO_TOLERANCE = 0.03


class PerspectiveLabel(NamedTuple):
  width: float
  height: float
  target: tuple[float, float]  # The vanishing point's (x, y) from the centre, in image sides.

  def matches_aspect_ratio(self, height: int, width: int) -> bool:
    """Whether a photo of this size can be a resized copy of the annotated one."""
    rounding = 1 / min(height, width)
    difference = abs(math.log(width / height * self.height / self.width))
    return difference <= _ASPECT_RATIO_TOLERANCE + rounding


def parse_label(content: bytes, name: str) -> PerspectiveLabel:
  """Intersects the two annotated lines, in the frame that the header gives."""
  tokens = content.removeprefix(codecs.BOM_UTF8).split(maxsplit=10)
  if len(tokens) != 10 or not all(map(_NUMBER.fullmatch, tokens)):
    raise InputError(f"{name} must hold `width height`, then two lines of `x1 y1 x2 y2`.")
  numbers = [Fraction(token.decode()) for token in tokens]
  width, height, x1, y1, x2, y2, x3, y3, x4, y4 = numbers
  if min(width, height) < 1 or max(map(abs, numbers)) > _MAX_COORDINATE:
    raise InputError(
      f"{name} must hold a width and height of at least 1, and no number beyond"
      f" ±{_MAX_COORDINATE:,}."
    )
  determinant = (x2 - x1) * (y4 - y3) - (y2 - y1) * (x4 - x3)
  if abs(determinant) < _MIN_DETERMINANT:
    raise InputError(f"the lines in {name} are parallel.")
  step = ((x3 - x1) * (y4 - y3) - (y3 - y1) * (x4 - x3)) / determinant
  x, y = float(x1 + step * (x2 - x1)), float(y1 + step * (y2 - y1))
  # The format puts the first pixel's centre at 1.
  target = (x - 0.5) / width - 0.5, (y - 0.5) / height - 0.5
  return PerspectiveLabel(float(width), float(height), target)
