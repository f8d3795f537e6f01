import jax
import numpy as np
import pytest
from PIL import Image
from toys import relative_error, resize, rle

from depthcues_jax import resampling
from depthcues_jax.readouts import Points, Regions, resized_points


def stored(grid, masks, size):
  readout, shape = Regions(2), grid.shape[:2]
  record = {
    "mask_size": np.array([[mask.shape for mask in pair] for pair in masks]),
    "mask_counts": [[rle(mask)["counts"] for mask in pair] for pair in masks],
  }
  queries = readout.queries([record], {shape}, size, slots=len(masks))
  features = readout.read(grid[None], queries, "float32")
  return jax.tree.map(lambda x: x[0], features)


@pytest.mark.parametrize("seed", range(8))
def test_regions_equal_sums_over_the_enlarged_grid(seed):
  rng = np.random.default_rng(seed)
  size, (height, width) = 56, rng.integers(9, 130, 2)
  grid = rng.normal(size=(4, 7, 5)).astype(np.float32)
  masks = rng.random((3, 2, height, width)) < rng.uniform(0.05, 0.9, (3, 2, 1, 1))

  enlarged = resize(grid, size)
  rows, columns = (resampling.nearest_indices(side, size) for side in (height, width))
  resized = masks[:, :, rows][..., columns]
  sums, areas = np.einsum("srhw,hwc->src", resized, enlarged.astype(float)), resized.sum((2, 3))

  features, valid = stored(grid, masks, size), np.array([True, True, False])
  np.testing.assert_allclose(features["areas"], areas, rtol=1e-6)
  for protocol, divisor in (("standard", areas[:2]), ("released", areas[:2].sum(0, keepdims=True))):
    red, green = (sums[:2] / divisor[..., None]).swapaxes(0, 1)
    actual = Regions(2).probe_input(features, valid, protocol)[:2]
    assert relative_error(actual, red - green) < 1e-5


@pytest.mark.parametrize("protocol", ["standard", "released"])
def test_a_mask_that_vanishes_in_the_resize_gives_zeros(protocol):
  speck = np.zeros((40, 40), bool)
  speck[1, 1] = True  # Only every fifth row and column is sampled.
  features = stored(np.ones((2, 2, 3), np.float32), [[np.ones_like(speck), speck]], size=8)
  np.testing.assert_allclose(Regions(2).probe_input(features, np.ones(1, bool), protocol), 1)


@pytest.mark.parametrize("seed", range(8))
def test_points_equal_pixels_of_the_enlarged_grid(seed):
  rng = np.random.default_rng(seed)
  frame, grid = rng.integers(9, 130, 2), rng.normal(size=(4, 7, 5)).astype(np.float32)
  points = rng.integers(frame, size=(3, 2, 2))
  queries = Points().queries([{"points": points, "frame": [frame] * 3}], {(4, 7)}, 56, slots=4)
  features = Points().read(grid[None], queries, "float32")

  def pixel(point):
    row, column = (min(round(int(i) * 56 / int(n)), 55) for i, n in zip(point, frame, strict=True))
    return resize(grid, 56)[row, column]

  expected = [*(pixel(a) - pixel(b) for a, b in points), np.zeros(5)]
  assert relative_error(features["differences"][0], expected) < 1e-5


def test_points_round_halves_to_even_and_stay_inside():
  points = np.array([[1, 999], [3, 998], [-1, 1005]])  # 999 · 448 / 1000 rounds to 448.
  assert resized_points(points, (896, 1000), 448).tolist() == [[0, 447], [2, 447], [0, 447]]


def test_nearest_takes_the_left_sample_with_pytorchs_rounding():
  assert resampling.nearest_indices(5, 3).tolist() == [0, 1, 3]
  assert resampling.nearest_indices(2, 5).tolist() == [0, 0, 0, 1, 1]
  assert resampling.nearest_indices(480, 448)[238] == 254  # Exactly, 238 · 480 / 448 is 255.


@pytest.mark.parametrize(("source", "target"), [(37, 32), (37, 12), (4, 9), (37, 39)])
def test_bicubic_matches_pillow(source, target):
  row = np.random.default_rng(0).normal(size=(1, source)).astype(np.float32)
  expected = Image.fromarray(row).resize((target, 1), Image.Resampling.BICUBIC)
  np.testing.assert_allclose(row @ resampling.bicubic_matrix(source, target).T, expected, atol=1e-6)
