"""Other conventions are diagnosed, and poor or chance-level predictions are not."""

import numpy as np
import pytest
from PIL import Image

from depthcues_jax.answers import HORIZON, VANISHING_POINT
from depthcues_jax.outside import map_plausibility, plausibility
from depthcues_jax.outside.formats import NAMED_CROPS, PredictionFormat


def generate_field(rng, cell_count=8, size=(160, 120)):
  """Returns smooth noise from 0 to 1."""
  coarse = Image.fromarray(rng.random((cell_count, cell_count), "f"))
  return np.asarray(coarse.resize(size, Image.Resampling.BILINEAR))


@pytest.fixture(scope="module")
def depths():
  rng = np.random.default_rng(0)
  return [1 + 4 * generate_field(rng) for _ in range(20)]


def diagnose_dense(depths, predict, **options):
  """`predict` takes a random generator and the true depth, at a quarter of the frame's size."""
  rng, form, crop = np.random.default_rng(1), PredictionFormat(**options), NAMED_CROPS["frame"]
  summaries = [
    map_plausibility.summarize_dense(predict(rng, depth), crop, depth[:, 20:140], form)
    for depth in depths
  ]
  return map_plausibility.diagnose_dense(summaries, form)


def diagnose_pairs(depths, predict, **options):
  rng, form, summaries, labels = np.random.default_rng(1), PredictionFormat(**options), [], []
  for depth in depths:
    points = rng.random((20, 2, 2))
    a, b = depth[*(points * depth.shape).astype(int).T]
    labels.append(a > b)
    summaries.append(map_plausibility.summarize_pairs(predict(rng, depth), points, (3, 4), form))
  return map_plausibility.diagnose_pairs(summaries, np.concatenate(labels).astype(float), form)


def add_error(rng, depth):
  return depth * (0.85 + 0.3 * generate_field(rng, 20))


@pytest.mark.parametrize(
  ("convert", "options", "fix"),
  [
    (lambda d: 1000 * d, {}, "Set scale=1000 "),
    (lambda d: 100 * d, {}, "Set scale=100 "),
    (lambda d: d, {"scale": 1000}, "Set scale=1 "),
    (lambda d: 1000 / d, {"inverse": True}, "Set scale=1000 "),
    (lambda d: (d - d.min()) / np.ptp(d), {}, "align if it holds relative depth"),
    (lambda d: -d, {}, "Set scale=-1 "),
    (lambda d: -d, {"align": True}, "Set scale=-1 "),
    (lambda d: 1 / d, {}, "Set inverse"),
    (lambda d: d, {"inverse": True}, "Leave inverse out"),
    (lambda d: d.T, {}, "Set transpose"),
    (lambda d: d[::-1], {}, "flipped vertically"),
    (lambda d: d[:, ::-1], {}, "flipped horizontally"),
    (lambda d: d[11:118, 10:150], {}, "Set covers=eigen"),
    (lambda d: d[:, 20:140], {}, "Set covers=square"),
  ],
)
def test_dense_maps_in_another_convention_are_diagnosed(convert, options, fix, depths):
  assert fix in diagnose_dense(depths, lambda rng, d: convert(add_error(rng, d)), **options)


def test_a_minority_of_maps_in_another_unit_is_diagnosed(depths):
  scales = iter([1000] * 3 + [1] * 17)
  assert "In 3 of 20 sampled maps" in diagnose_dense(depths, lambda _, d: next(scales) * d)


@pytest.mark.parametrize(
  ("convert", "options", "fix"),
  [
    (lambda d: 1 / d, {}, "Set inverse"),
    (lambda d: d, {"inverse": True}, "Leave inverse out"),
    (lambda d: d.T, {}, "transposed shapes of their images. Set transpose"),
    (lambda d: d[:, np.arange(120) * 4 // 3].T, {}, "maps transposed. Set transpose"),
    (lambda d: d[::-1], {}, "flipped vertically"),
  ],
)
def test_pair_maps_in_another_convention_are_diagnosed(convert, options, fix, depths):
  assert fix in diagnose_pairs(depths, lambda rng, d: convert(add_error(rng, d)), **options)


@pytest.mark.parametrize(
  "predict",
  [
    add_error,
    lambda rng, d: 3 * d,
    lambda rng, d: d + 10 * generate_field(rng),
    lambda rng, d: 10 * generate_field(rng, 2),
    lambda rng, d: generate_field(rng),
    lambda rng, d: rng.normal(size=d.shape),
    lambda rng, d: np.full_like(d, 10),
    lambda rng, d: np.zeros_like(d),
    lambda rng, d: np.full_like(d, np.inf),
  ],
)
def test_poor_maps_are_plausible(predict, depths):
  assert diagnose_dense(depths, predict) is None
  assert diagnose_dense(depths, predict, align=True) is None
  assert diagnose_pairs(depths, predict) is None


def test_a_few_smooth_random_maps_are_plausible():
  """Smooth maps correlate strongly by chance, and a small `limit` leaves few to average over."""
  rng = np.random.default_rng(0)
  for count in rng.integers(1, 6, 60):
    depths = [1 + 4 * generate_field(rng, 3) for _ in range(count)]
    assert diagnose_dense(depths, lambda rng, _: 1 + 4 * generate_field(rng, 3)) is None


def test_swapped_choices_are_diagnosed_but_not_guesses_or_the_minority_class():
  rng = np.random.default_rng(0)
  labels = (rng.random(700) < 0.1).astype(float)
  logits = (2 * labels - 1) * np.where(rng.random(700) < 0.9, 1, -1)
  assert plausibility.diagnose_choices(logits, labels) is None
  assert "0 and 1 swapped" in plausibility.diagnose_choices(-logits, labels)
  assert plausibility.diagnose_choices(np.ones(700), labels) is None  # 10% accuracy.
  for count in rng.integers(1, 700, 200):
    assert plausibility.diagnose_choices(rng.choice([-1, 1], count), labels[:count]) is None


@pytest.mark.parametrize(
  ("answer", "convert", "coordinates", "fix"),
  [
    (VANISHING_POINT, lambda p: 500 * (p + 0.5), None, "Set coordinates=pixels"),
    (VANISHING_POINT, lambda p: p + 0.5, None, "Set coordinates=normalized"),
    (VANISHING_POINT, lambda p: p - 0.5, "normalized", "Leave coordinates out"),
    (VANISHING_POINT, lambda p: p / 500 - 0.5, "pixels", "Leave coordinates out"),
    (VANISHING_POINT, lambda p: p[:, ::-1], None, "Swap the two columns"),
    (VANISHING_POINT, lambda p: p * [[1, -1]], None, "prediction_y negated"),
    (HORIZON, lambda p: np.add(p, [[0.5, 0]]), None, "Set coordinates=normalized"),
    (HORIZON, lambda p: -p, None, "both columns negated"),
    (HORIZON, lambda p: p.cumsum(axis=1), None, "Give the change"),
    (HORIZON, lambda p: np.add(p.cumsum(axis=1), [[0, 0.5]]), "normalized", "Give the change"),
    (HORIZON, lambda p: p * [[1, 8]], None, "another unit"),
    (VANISHING_POINT, lambda p: 2 * p + 0.5, "pixels", "another unit"),
    (VANISHING_POINT, lambda p: 0.4 * p - 0.3, "pixels", "another unit"),
  ],
)
def test_coordinates_in_another_convention_are_diagnosed(answer, convert, coordinates, fix):
  labels, errors = np.random.default_rng(0).normal(0, 0.2, (2, 150, 2))
  form = PredictionFormat(coordinates=coordinates)
  assert plausibility.diagnose_coordinates(labels + errors / 2, labels, answer, form) is None
  assert fix in plausibility.diagnose_coordinates(
    convert(labels + errors / 2), labels, answer, form
  )


def test_poor_coordinates_are_plausible():
  rng, form = np.random.default_rng(0), PredictionFormat()
  for count in rng.integers(3, 300, 50):
    labels, noise = rng.normal(0, 0.2, (count, 2)), rng.normal(size=(count, 2))
    shrunk = (labels + noise / 5) / 5
    for guesses in (noise, noise / 5, labels + noise, 0 * noise, rng.random((count, 2)), shrunk):
      assert plausibility.diagnose_coordinates(guesses, labels, VANISHING_POINT, form) is None
