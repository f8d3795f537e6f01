"""Depth metrics and the depth loss, against the authors' code and plain loops."""

import pathlib

import jax
import numpy as np
import pytest

from depthcues_jax import answers, metrics
from depthcues_jax.depth_loss import depth_loss

GOLDEN = np.load(pathlib.Path(__file__).parent / "golden/metrics.npz")
SEEDS = range(8)


def random_maps(seed, count=8):
  """Targets with holes, negatives, NaN and depths past 10 metres."""
  rng = np.random.default_rng(seed)
  targets = rng.uniform(-1, 12, (count, 13, 15)).astype("f")
  predictions = np.abs(targets) * rng.lognormal(0, 0.4, targets.shape).astype("f")
  targets[rng.random(targets.shape) < 0.1] = rng.choice([0, np.nan])
  return predictions, targets


def valid_pairs(prediction, target):
  return [(p, t) for p, t in zip(prediction.flat, target.flat, strict=True) if 0 < t <= 10]


def numpy_loss(predictions, targets, protocol):
  with np.errstate(invalid="ignore"):
    errors = np.log(predictions.astype(float) + 1e-3) - np.log(targets.astype(float) + 1e-3)
  errors[~((targets > 0) & (targets <= 10))] = np.nan
  loss = 10 * np.sqrt(np.nanmean(errors**2) - 0.85 * np.nanmean(errors) ** 2)
  for stride in (1, 2, 4, 6):
    kept = errors[::stride] if protocol == "released" else errors[:, ::stride, ::stride]
    steps = [kept[2:] - kept[:-2]]
    if protocol == "standard":
      steps = [kept[:, 2:] - kept[:, :-2], kept[..., 2:] - kept[..., :-2]]
    loss += 0.5 * sum(np.nansum(np.abs(step)) for step in steps) / np.isfinite(kept).sum()
  return loss


def test_metrics_and_losses_match_the_authors_code():
  maps = GOLDEN["depth/predictions"], GOLDEN["depth/targets"]
  for power in (1, 2, 3):
    expected = 100 * GOLDEN[f"depth/d{power}"]
    np.testing.assert_allclose(metrics.depth_delta(*maps, power), expected, rtol=1e-6)
  np.testing.assert_allclose(metrics.depth_rmse(*maps), GOLDEN["depth/rmse"], rtol=1e-6)
  for protocol in ("standard", "released"):
    assert depth_loss(*maps, protocol) == pytest.approx(GOLDEN[f"depth/loss_{protocol}"], rel=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_metrics_under_jit_match_plain_loops(seed):
  predictions, targets = random_maps(seed, count=3)
  pairs = list(map(valid_pairs, predictions, targets))
  predictions[~((targets > 0) & (targets <= 10))] = np.nan  # Holes may hold anything.
  for power in (1, 2, 3):
    expected = [100 * np.mean([max(p / t, t / p) < 1.25**power for p, t in each]) for each in pairs]
    actual = jax.jit(metrics.depth_delta, static_argnums=2)(predictions, targets, power)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
  expected = [np.sqrt(np.mean([(p - t) ** 2 for p, t in each])) for each in pairs]
  np.testing.assert_allclose(jax.jit(metrics.depth_rmse)(predictions, targets), expected, rtol=1e-5)
  expected = [np.mean([abs(p - t) / t for p, t in each]) for each in pairs]
  actual = jax.jit(metrics.depth_abs_rel)(predictions, targets)
  np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_holes_negatives_and_depths_above_ten_are_left_out():
  targets = [[[2, 4, 10, 0, -2, 10.01]]]
  predictions = [[[2, 7, 10, 5, -2, 10.01]]]
  assert metrics.depth_delta(predictions, targets) == pytest.approx(200 / 3)
  assert metrics.depth_rmse(predictions, targets) == pytest.approx(np.sqrt(9 / 3))
  assert metrics.depth_abs_rel(predictions, targets) == pytest.approx(0.75 / 3)


def test_the_ratio_is_two_sided_and_strict():
  predictions = np.array([0, 0.4, -4, np.nan, 5, 3.2, 4.99, 3.21]).reshape(-1, 1, 1)
  actual = metrics.depth_delta(predictions, np.full_like(predictions, 4))
  np.testing.assert_array_equal(actual, [0, 0, 0, 0, 0, 0, 100, 100])


def test_an_image_with_no_valid_pixel_scores_zero_and_trains_nothing():
  ones, holes = np.ones((1, 4, 4), "f"), np.zeros((1, 4, 4), "f")
  assert (metrics.depth_delta(ones, holes), metrics.depth_rmse(ones, holes)) == (0, 0)
  assert metrics.depth_abs_rel(ones, holes) == 0
  for targets in (holes, ones):  # A perfect prediction is at the root's kink too.
    loss, gradient = jax.value_and_grad(depth_loss)(ones, targets, "standard")
    assert loss == 0
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("protocol", ["standard", "released"])
@pytest.mark.parametrize("count", [8, 5, 1])
def test_the_loss_matches_numpy_and_ignores_padding(count, protocol):
  predictions, targets = random_maps(count)
  loss = jax.jit(answers.DepthMap().loss, static_argnums=3)
  actual = loss(predictions, targets, np.arange(8) < count, protocol)
  assert actual == pytest.approx(numpy_loss(predictions[:count], targets[:count], protocol), 1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_whdr_under_jit_matches_a_plain_loop_and_ignores_padding(seed):
  rng = np.random.default_rng(seed)
  differences, labels = rng.integers(-2, 3, 30).astype("f"), rng.integers(2, size=30)
  weights, mask = rng.random(30), np.arange(30) < rng.integers(1, 30)
  rows = zip(differences[mask], labels[mask], weights[mask], strict=True)
  wrong = sum(weight for difference, label, weight in rows if np.sign(difference) != 2 * label - 1)
  expected = 100 * wrong / weights[mask].sum()
  differences[~mask] = weights[~mask] = np.nan
  assert jax.jit(metrics.whdr)(differences, labels, weights, mask) == pytest.approx(expected, 1e-5)


def test_whdr_weighs_pairs_and_counts_ties_as_wrong():
  assert metrics.whdr([1, 1, -1], [1, 0, 0], weights=[1, 3, 4]) == pytest.approx(37.5)
  assert metrics.whdr([1, 1, -1, -1], [1, 0, 0, 0]) == 25
  assert metrics.whdr([0, 0, np.nan], [0, 1, 0]) == 100
