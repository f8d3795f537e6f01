"""Perspective's label files: the parser, the header's aspect ratio, and the real labels."""

import json
import os
import pathlib
import random
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest

from tfds_builders import Perspective
from tfds_builders.errors import InputError
from tfds_builders.perspective_labels import parse_label

VALID = b"501 358\r\n 20.00 220.00 200.00 190.50\r\n260.00 310.00 240.00 195.00\r\n"


def solve_target(content):
  """Solves the two lines' equations with LAPACK."""
  numbers = np.array(content.split(), float)
  starts, ends = numbers[2:].reshape(2, 2, 2).swapaxes(0, 1)
  normals = (ends - starts)[:, ::-1] * [1, -1]
  point = np.linalg.solve(normals, np.sum(normals * starts, axis=1))
  return (point - 0.5) / numbers[:2] - 0.5


@pytest.mark.parametrize("seed", range(3))
def test_lines_through_a_known_point_give_that_point(seed):
  rng = np.random.default_rng(seed)
  for _ in range(200):
    size, point = rng.integers(1, 5000, 2), rng.uniform(-9000, 9000, 2)
    angles = rng.uniform(0, np.pi) + np.array([0, rng.uniform(0.01, 3.13)])
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    distances = rng.uniform(-900, 900, (2, 1)) + np.array([0, rng.uniform(5, 500)])
    ends = point + distances[..., None] * directions[:, None]
    number_format, separator = rng.choice(["", ".18e", "+.13f"]), rng.choice([" ", "\t", " \r\n"])
    text = separator.join(format(x, number_format) for x in [*size.tolist(), *ends.flat])
    target = parse_label(text.encode(), "file").target
    np.testing.assert_allclose((np.add(target, 0.5) * size + 0.5), point, atol=1e-6, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_a_mutated_label_gives_the_right_target_or_an_input_error(seed):
  rng, accepted_count = random.Random(seed), 0
  fragments = [*(bytes([x]) for x in b"0123456789 \n.-+e_,/\0\xff"), b"", b"nan", b"inf", b"e400"]
  for _ in range(1000):
    content = bytearray(VALID)
    for _ in range(rng.randint(1, 3)):
      start = rng.randrange(len(content))
      content[start : start + rng.randint(0, 3)] = rng.choice(fragments)
    try:
      target = parse_label(bytes(content), "file").target
    except InputError:
      continue
    accepted_count += 1
    assert np.isfinite(np.float32(target)).all()
    np.testing.assert_allclose(target, solve_target(bytes(content)), rtol=1e-6, atol=1e-9)
  assert 100 < accepted_count < 900


@pytest.mark.parametrize(
  ("prefix", "repeated"),
  [
    (b"inf", b""),
    (b"0", b""),
    (b"1e-9", b""),
    (b"1e999", b""),
    (b"5_0", b""),
    (b"1", b"1"),
    (b"1.", b"1"),
    (b"1e", b"9"),
    (b"1", b" 1"),
  ],
)
def test_an_invalid_width_is_refused_in_memory_proportional_to_the_file(prefix, repeated):
  content = VALID.replace(b"501", prefix + repeated * 10**6)
  tracemalloc.start()
  try:
    with pytest.raises(InputError, match="file must hold"):
      parse_label(content, "file")
    assert tracemalloc.get_traced_memory()[1] < 2 * len(content) + 10**6
  finally:
    tracemalloc.stop()


def test_only_photos_of_another_aspect_ratio_are_anomalies(data_dir, tmp_path):
  shutil.copytree(data_dir / "perspective_v1", tmp_path / "perspective_v1")
  for path in tmp_path.rglob("*.txt"):
    path.write_bytes(VALID)
  builder = Perspective(source_dir=tmp_path, data_dir=tmp_path, splits=["train"])
  resized = [(358, 501), (357, 500), (571, 800), (2858, 4000), (12, 16), (91, 128)]
  distorted = [(501, 358), (512, 512), (375, 500), (333, 500), (281, 500)]
  images = [instance.image for instance in builder.instances["train"]]
  anomalies = builder.find_anomalies("train", dict(zip(images, resized + distorted, strict=True)))
  assert list(anomalies.values()) == [[6, 7, 8, 9, 10]]


@pytest.mark.skipif("DEPTHCUES_REFERENCE_DIR" not in os.environ, reason="needs the real labels")
def test_all_real_labels_are_found_and_give_the_intersection_of_their_lines(tmp_path):
  path = pathlib.Path(os.environ["DEPTHCUES_REFERENCE_DIR"], "data/vp-labels.zip")
  with zipfile.ZipFile(shutil.copy(path, tmp_path)) as archive:
    labels = {x: archive.read(x) for x in archive.namelist() if "/" in x and x.endswith(".txt")}
  photos = [x.lower().replace("_landscape", "").replace(".txt", ".jpg") for x in labels]
  with zipfile.ZipFile(tmp_path / "perspective.zip", "w") as archive:
    archive.writestr("train_val_test_split.json", json.dumps({"test": photos}))
    for photo in photos:  # In one directory, which is refused if two share a base name.
      archive.writestr(photo.partition("/")[2], b"")
  builder = Perspective(source_dir=tmp_path, data_dir=tmp_path, splits=["test"])
  targets = [instance.label for instance in builder.instances["test"]]
  assert len(targets) == 2275
  np.testing.assert_allclose(targets, list(map(solve_target, labels.values())), atol=1e-12, rtol=0)
  # Copies with a long side of 800 pixels.
  headers = np.array([content.split()[1::-1] for content in labels.values()], float)
  sizes = np.rint(headers * 800 / headers.max(axis=1, keepdims=True)).astype(int).tolist()
  image_sizes = {f"images/{photo}": size for photo, size in zip(photos, sizes, strict=True)}
  assert not any(builder.find_anomalies("test", image_sizes).values())
