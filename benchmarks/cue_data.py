"""Writes the six cues in their published layouts, for timing only: the labels are random.

python -m benchmarks.cue_data OUTPUT_DIRECTORY --fraction=1

The instance counts are the paper's. The resolutions, the formats and the image counts by split are
estimates from the source data sets, with the paper's totals.
"""

import json
import pathlib
import pickle
import struct
import zlib
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags

from benchmarks import photos
from depthcues_jax.tasks import TASKS
from tfds_builders import SPLITS

FRACTION = flags.DEFINE_float("fraction", 0.001, "The synthetic data's share of the paper's sizes.")
flags.register_validator(FRACTION, lambda value: 0 < value <= 1, "Expected a value in (0, 1].")

# Only this many images of a split are encoded. The others are copies with a unique comment.
_POOL_SIZE = 64
_MIN_SPLIT_SIZE = 2
_PNG_HEADER_BYTES = 33  # The signature and the IHDR chunk.

Entry = dict[str, Any]


class _Source(NamedTuple):
  """Images of one size and format. Paths are relative to the cue's directory."""

  cue: str
  image_directory: str
  annotation_file: str
  size: tuple[int, int]
  suffix: str
  image_counts: tuple[int, int, int] | None = None  # By default, one image an instance.
  instance_counts: tuple[int, int, int] | None = None  # By default, all of the cue's.


_SOURCES = (
  _Source("elevation", "images", "{split}_data.pkl", (1024, 768), "jpg"),
  _Source(
    "light_shadow", "images/{split}", "{split}_annotations.pkl", (800, 600), "png", (584, 107, 107)
  ),
  _Source(
    "occlusion", "images_COCO/{split}", "{split}_data.pkl", (640, 480), "jpg", (2_700, 1_423, 1_450)
  ),
  _Source("perspective", "images/ava", "train_val_test_split.json", (500, 375), "jpg"),
  _Source(
    "size",
    "images_indoor",
    "{split}_data_indoor.pkl",
    (730, 530),
    "jpg",
    image_counts=(1_390, 230, 500),
    instance_counts=(1_550, 258, 556),
  ),
  _Source(
    "size",
    "images_outdoor",
    "{split}_data_outdoor.pkl",
    (1242, 375),
    "png",
    image_counts=(392, 65, 140),
    instance_counts=(436, 72, 156),
  ),
  _Source("texture_grad", "images", "{split}_data.pkl", (512, 512), "png"),
)


def write_cues(data_dir: pathlib.Path, fraction: float) -> pathlib.Path:
  """Writes `fraction` of each split's images and instances into the new directory `data_dir`."""
  data_dir.mkdir(parents=True)
  for seed, source in enumerate(_SOURCES):
    rng, directory = np.random.default_rng(seed), data_dir / TASKS[source.cue].builder.FOLDER
    images = dict(_write_images(source, directory, fraction, rng))
    if source.cue == "perspective":
      _write_vanishing_points(source, directory, images, rng)
      continue
    create_entries = _create_horizons if source.cue == "elevation" else _create_regions
    for split, paths in images.items():
      entries = create_entries(source, paths, rng)
      content = dict(enumerate(entries)) if source.cue == "light_shadow" else entries
      (directory / source.annotation_file.format(split=split)).write_bytes(pickle.dumps(content))
  return data_dir


def _write_images(
  source: _Source, directory: pathlib.Path, fraction: float, rng: np.random.Generator
) -> Iterator[tuple[str, list[pathlib.Path]]]:
  """Yields each split with the image path of each of its instances."""
  full_counts = source.instance_counts or TASKS[source.cue].published_sizes
  image_counts, instance_counts = (
    [max(round(count * fraction), _MIN_SPLIT_SIZE) for count in counts]
    for counts in (source.image_counts or full_counts, full_counts)
  )
  for split, image_count, instance_count in zip(SPLITS, image_counts, instance_counts, strict=True):
    image_directory = directory / source.image_directory.format(split=split)
    image_directory.mkdir(parents=True, exist_ok=True)
    paths = [image_directory / f"{split}{index}.{source.suffix}" for index in range(image_count)]
    pool = paths[:_POOL_SIZE]
    with futures.ThreadPoolExecutor() as executor:
      list(executor.map(photos.write_photo, pool, [source.size] * len(pool), rng.spawn(len(pool))))
    contents = [path.read_bytes() for path in pool]
    for index in range(len(pool), image_count):
      paths[index].write_bytes(_insert_comment(contents[index % len(pool)], b"%d" % index))
    # Real images differ widely in their instance counts, which affects the padding of a batch.
    shares = rng.dirichlet(np.full(image_count, 2))
    repeat_counts = 1 + rng.multinomial(instance_count - image_count, shares)
    yield split, [paths[index] for index in np.arange(image_count).repeat(repeat_counts)]


def _insert_comment(content: bytes, text: bytes) -> bytes:
  """Makes a JPEG or PNG file distinct, because a run refuses a split of identical files."""
  if not content.startswith(b"\x89PNG"):
    return content[:2] + b"\xff\xfe" + struct.pack(">H", 2 + len(text)) + text + content[2:]
  body = b"tEXtComment\0" + text
  chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
  return content[:_PNG_HEADER_BYTES] + chunk + content[_PNG_HEADER_BYTES:]


def _create_horizons(
  _: _Source, paths: Sequence[pathlib.Path], rng: np.random.Generator
) -> list[Entry]:
  return [{"fname": path.name, "label": [rng.random(), rng.normal(0, 0.05)]} for path in paths]


def _create_regions(
  source: _Source, paths: Sequence[pathlib.Path], rng: np.random.Generator
) -> list[Entry]:
  """Each entry has the keys of all four region cues. A builder ignores those of the others."""
  radii = min(source.size) * rng.uniform(0.05, 0.3, min(2 * len(paths), _POOL_SIZE))
  masks = [photos.create_mask(source.size, radius, rng) for radius in radii]
  labels = (rng.permutation(len(paths)) % 2).tolist()
  return [
    {"fname": path.name, "img_fname": path.name, "source": "COCO", "label": label, "class": label}
    | {key: masks[i] for key, i in zip(photos.MASK_KEYS, rng.permutation(len(masks)), strict=False)}
    for path, label in zip(paths, labels, strict=True)
  ]


def _write_vanishing_points(
  source: _Source,
  directory: pathlib.Path,
  images: dict[str, list[pathlib.Path]],
  rng: np.random.Generator,
) -> None:
  width, height = source.size
  names: dict[str, list[str]] = {}
  for split, paths in images.items():
    names[split] = [path.relative_to(directory / "images").as_posix() for path in paths]
    for path in paths:
      x, y = rng.integers(source.size)
      lines = (f"{width} {height}", f"0 {height} {x} {y}", f"{width} {height} {x} {y}")
      path.with_suffix(".txt").write_text("\n".join(lines))
  (directory / source.annotation_file).write_text(json.dumps(names))


def main(arguments: list[str]) -> None:
  if len(arguments) != 2 or pathlib.Path(arguments[1]).exists():
    raise app.UsageError(f"Expected one output directory that does not exist, got {arguments[1:]}.")
  write_cues(pathlib.Path(arguments[1]), FRACTION.value)


if __name__ == "__main__":
  app.run(main)
