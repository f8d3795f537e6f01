import pathlib

import jax
import numpy as np
import pytest

from depthcues_jax import answers, metrics

GOLDEN = np.load(pathlib.Path(__file__).parent / "golden/metrics.npz")
SEEDS = range(10)


def numpy_horizon_error(predictions, targets):
  """Walks along both lines, so it does not assume that the largest gap is at an edge."""
  x = np.linspace(0, 1, 11)
  heights = [line[:, :1] + line[:, 1:] * x for line in (predictions, targets)]
  return np.abs(heights[0] - heights[1]).max(axis=1)


def numpy_distance(predictions, targets):
  return np.hypot(*(predictions - targets).T)


ERRORS = [
  (metrics.horizon_error, numpy_horizon_error),
  (metrics.vanishing_point_error, numpy_distance),
]


def padded(values, filler):
  return np.concatenate([values, np.full((37 - len(values), *values.shape[1:]), filler)])


def test_accuracy_matches_the_authors_code():
  actual = metrics.accuracy(GOLDEN["binary/logits"], GOLDEN["binary/labels"])
  assert actual == pytest.approx(GOLDEN["binary/accuracy"], rel=1e-6)


@pytest.mark.parametrize(
  ("task", "answer"), [("elevation", answers.HORIZON), ("perspective", answers.VANISHING_POINT)]
)
def test_regressions_match_the_authors_code(task, answer):
  predictions = answer.predict(GOLDEN["regression/logits"])
  np.testing.assert_allclose(predictions, GOLDEN[f"{task}/predictions"], atol=1e-6)
  error = metrics.masked_mean(answer.measure(predictions, GOLDEN["regression/labels"])["error"])
  assert error == pytest.approx(GOLDEN[f"{task}/mean_error"], rel=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_accuracy_under_jit_ignores_padding(seed):
  rng = np.random.default_rng(seed)
  count = rng.integers(1, 37)
  logits, labels = rng.normal(size=count), rng.integers(2, size=count)
  expected = 100 * sum((z > 0) == bool(y) for z, y in zip(logits, labels, strict=True)) / count
  accuracy, mask = jax.jit(metrics.accuracy), np.arange(37) < count
  for filler in (np.nan, np.inf, 1.0):
    assert accuracy(padded(logits, filler), padded(labels, 1), mask) == pytest.approx(expected)
  assert accuracy(padded(-logits, 0), padded(labels, 0), mask) == pytest.approx(100 - expected)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("error", "reference"), ERRORS)
def test_regression_metrics_under_jit_ignore_padding(error, reference, seed):
  rng = np.random.default_rng(seed)
  count = rng.integers(1, 37)
  predictions, targets = rng.normal(0, 0.1, (2, count, 2))
  expected, mask = reference(predictions, targets), np.arange(37) < count
  errors = jax.jit(error)(padded(predictions, np.nan), padded(targets, 0))
  np.testing.assert_allclose(errors[:count], expected, atol=1e-7)
  assert jax.jit(metrics.masked_mean)(errors, mask) == pytest.approx(expected.mean(), rel=1e-6)
  accuracy = jax.jit(metrics.threshold_accuracy)(errors, 0.2, mask)
  assert accuracy == pytest.approx(100 * np.mean(expected < 0.2))


@pytest.mark.parametrize("error", [metrics.horizon_error, metrics.vanishing_point_error])
def test_errors_are_distances(error):
  a, b, c = np.random.default_rng(0).normal(size=(3, 200, 2))
  np.testing.assert_array_equal(error(a, a), 0)
  np.testing.assert_array_equal(error(a, b), error(b, a))
  assert np.all(error(a, c) <= error(a, b) + error(b, c) + 1e-6)


def test_boundaries():
  assert metrics.accuracy([0.0, 0.0], [0, 0]) == 100  # A logit of zero says no.
  assert metrics.accuracy([np.nan, np.nan], [0, 1]) == 0
  assert metrics.threshold_accuracy([0.25, 0.125, np.nan, 1], 0.25) == 25
  assert np.isnan(metrics.accuracy([1.0], [1], [False]))


def test_shapes_are_not_broadcast():
  with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
    metrics.accuracy(np.zeros((3, 1)), np.zeros(3))
