"""Synthesises photos and masks, and writes two small cues from them."""

import pathlib
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco

from tfds_builders import SPLITS

PAIRS_PER_IMAGE = 6
MASK_KEYS = ("red_obj_mask", "green_obj_mask")
_OCTAVE_COUNT = 7


def write_photo(path: pathlib.Path, size: Sequence[int], rng: np.random.Generator) -> None:
  """Writes fractal noise of `size` (width, height), which compresses as a photo does.

  Decoding time depends on the file size: about 4 bits a pixel for JPEG and 14 for PNG.
  """
  image = Image.new("RGB", (1, 1), "grey")
  for octave in reversed(range(_OCTAVE_COUNT)):
    width, height = (max(side >> octave, 1) for side in size)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.float32)
    # As in a photo, the finest detail is in luminance only.
    noise = rng.standard_normal((height, width, 3 if octave else 1), np.float32)
    image = Image.fromarray((pixels + 5 * 1.3**octave * noise).clip(0, 255).astype(np.uint8))
  image.save(path, quality=92)


def create_mask(size: Sequence[int], radius: float, rng: np.random.Generator) -> Any:
  """Returns the COCO run-length code of a disc at a random position."""
  width, height = size
  rows, columns = np.ogrid[:height, :width]
  inside = (rows - rng.integers(height)) ** 2 + (columns - rng.integers(width)) ** 2 < radius**2
  return coco.encode(np.asfortranarray(inside, np.uint8))


def write_photos(data_dir: pathlib.Path, counts: Sequence[int]) -> pathlib.Path:
  """Writes `elevation` and `texture_grad`, with `counts` JPEGs of about 640 × 480 by split."""
  rng = np.random.default_rng(0)
  tokens, regions = data_dir / "elevation_v1", data_dir / "texturegrad_v1"
  (tokens / "images").mkdir(parents=True)
  regions.mkdir()
  (regions / "images").symlink_to(tokens / "images")
  for split, count in zip(SPLITS, counts, strict=True):
    horizons, pairs = [], []
    for name in (f"{split}{number}.jpg" for number in range(count)):
      size = rng.integers((560, 420), (720, 540)).tolist()
      write_photo(tokens / "images" / name, size, rng)
      horizons.append({"fname": name, "label": rng.uniform(0.2, 0.4, 2).tolist()})
      masks = {key: create_mask(size, 80, rng) for key in MASK_KEYS}
      pairs += [{"fname": name, "label": i % 2, **masks} for i in range(PAIRS_PER_IMAGE)]
    for folder, entries in ((tokens, horizons), (regions, pairs)):
      (folder / f"{split}_data.pkl").write_bytes(pickle.dumps(entries))
  return data_dir
