"""Any run-length code gives pycocotools's mask, or the error that builders report as bad input."""

import tracemalloc

import numpy as np
import pytest
import toys
from pycocotools import mask as coco

import tfds_builders
from tfds_builders.errors import InputError
from tfds_builders.masks import MAX_PIXELS, Mask, decode_runs


def mutate(counts, rng):
  """Truncates, deletes a character, or inserts or substitutes some. Most are in the alphabet."""
  index = rng.integers(len(counts))
  low, high = (48, 112) if rng.random() < 0.7 else (0, 256)
  new = bytes([rng.integers(low, high)]) * rng.choice([1, 1, 1, 14])
  head, tail = counts[:index], counts[index:]
  return [head, head + tail[1:], head + new + tail, head + new + tail[1:], counts + new][
    rng.integers(5)
  ]


@pytest.mark.parametrize("seed", range(3))
def test_a_mutated_code_decodes_as_with_pycocotools_or_raises(seed):
  rng, outcomes = np.random.default_rng(seed), set()
  for _ in range(2000):
    code = toys.rle(rng.random(rng.integers(1, 12, 2)) < rng.choice([0.02, 0.5, 0.98]))
    code["counts"] = mutate(code["counts"], rng)
    mask, intact = Mask.from_annotation(code), Mask(2, 3, b"24")
    try:
      actual = mask.decode()
    except ValueError:
      outcomes.add("refused")
      with pytest.raises(ValueError, match=r"^its "):
        decode_runs([intact, mask, intact])
    else:
      outcomes.add("decoded")
      assert all(48 <= character < 112 for character in code["counts"])
      np.testing.assert_array_equal(actual, coco.decode(code))
  assert outcomes == {"refused", "decoded"}


def test_lists_of_runs_are_encoded_as_by_pycocotools():
  """The code enters the digest of a result's data."""
  rng = np.random.default_rng(0)
  for _ in range(500):
    # The first run is short, because pycocotools overflows its buffer if all are long.
    runs = [1, *(rng.integers(2 ** rng.integers(27, size=rng.integers(6)))).tolist()]
    code = {"size": [1, min(sum(runs), MAX_PIXELS)], "counts": runs}
    assert Mask.from_annotation(code).counts == coco.frPyObjects(code, *code["size"])["counts"]


@pytest.mark.parametrize(
  "code",
  [
    {"size": [2, 3], "counts": b"V"},  # 6, with a continuation bit.
    {"size": [2, 3], "counts": b"\xb6"},  # 6, outside the alphabet.
    {"size": [2, 3], "counts": b"V" + b"P" * 100_000 + b"1"},
    {"size": [2, 3], "counts": [2**32 + 6]},
    {"size": [2, 3], "counts": [2**70]},
    {"size": [2, 3], "counts": [7, -1]},
    {"size": [2, 3], "counts": [MAX_PIXELS] * 100},
    {"size": [2, 3], "counts": [float("nan")]},
    {"size": [2, 3], "counts": [[6]]},
    {"size": [2, 3], "counts": []},
    {"size": [2, 3], "counts": None},
    {"size": [2**40, 2**40], "counts": b"6"},
    {"size": [-2, -3], "counts": b"6"},
    {"size": [float("inf"), 3], "counts": b"6"},
    {"size": [6], "counts": b"6"},
    [[0, 0, 1, 1, 0, 1]],  # A polygon.
    None,
  ],
  ids=lambda code: str(code)[:50],
)
def test_an_invalid_mask_raises_input_error_within_bounded_memory(code, tmp_path):
  directory = tmp_path / "occlusion_v4"
  (directory / "images_COCO/train").mkdir(parents=True)
  (directory / "images_COCO/train/a.pgm").write_bytes(b"P5 3 2 255 abcdef")
  entry = {"source": "COCO", "img_fname": "a.pgm", "label": 1, "red_obj_mask": code}
  toys.write_pickle(directory / "train_data.pkl", [entry])
  options = {"source_dir": tmp_path, "data_dir": tmp_path / "records", "splits": ["train"]}
  tracemalloc.start()
  try:
    with pytest.raises(InputError, match=r"1 bad annotation|A mask of .*a\.pgm is damaged"):
      tfds_builders.Occlusion(**options).verify()
    assert tracemalloc.get_traced_memory()[1] < 2**25
  finally:
    tracemalloc.stop()
