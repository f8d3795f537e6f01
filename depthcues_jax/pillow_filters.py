"""Pillow's 8-bit resize as data: its fixed-point coefficients and the order of its passes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

FRACTION_BITS = 22


class _Filter(NamedTuple):
  kernel: Callable[[np.ndarray], np.ndarray]  # Of the absolute distance, within the support.
  support: int


def _evaluate_cubic(x: np.ndarray) -> np.ndarray:
  return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


# Floating-point operations are in Pillow's order, here and below, so that they round alike.
FILTERS = {
  "bilinear": _Filter(lambda x: 1 - x, 1),
  "bicubic": _Filter(_evaluate_cubic, 2),
  "lanczos": _Filter(lambda x: np.sinc(x) * np.sinc(x / 3), 3),
}


def count_taps(filter_name: str, source: int, target: int) -> int:
  """An upper bound on the source samples that one target sample depends on."""
  return math.floor(2 * FILTERS[filter_name].support * max(source / target, 1)) + 1


@functools.lru_cache(maxsize=4096)
def compute_coefficients(
  filter_name: str, source: int, target: int
) -> tuple[np.ndarray, np.ndarray]:
  """Each target sample's first source index [target], and its coefficients [taps, target]."""
  kernel, support = FILTERS[filter_name]
  stretch = max(source / target, 1)
  centres = (np.arange(target) + 0.5) * (source / target)
  starts = np.maximum(centres - support * stretch + 0.5, 0).astype(np.int32)
  stops = np.minimum(centres + support * stretch + 0.5, source).astype(np.int32)
  indices = starts + np.arange(count_taps(filter_name, source, target))[:, None]
  distances = np.abs((indices - centres + 0.5) * (1 / stretch))
  weights = np.where((indices < stops) & (distances < support), kernel(distances), 0)
  weights /= weights.cumsum(axis=0)[-1]  # `sum` may add pairwise.
  return starts, (weights * 2**FRACTION_BITS + np.copysign(0.5, weights)).astype(np.int32)


def is_vertical_first(height: int, width: int, size: int) -> bool:
  """Whether Pillow resizes the height before the width. It rounds in between, so this matters."""
  if height - size <= max(2 * (width - size), 0):
    return False
  # Recent releases reorder all the remaining shapes; older ones none, or only the narrowest.
  return _detect_vertical_first(aspect_ratio=101 if height > 100 * width else 4)


@functools.cache
def _detect_vertical_first(aspect_ratio: int) -> bool:
  width, size = 8, 16
  noise = np.random.default_rng(0).integers(256, size=(aspect_ratio * width, width), dtype=np.uint8)
  image = Image.fromarray(noise)
  return image.resize((size, size)) == image.resize((width, size)).resize((size, size))
