"""Intervals and paired tests, in simulations whose truth is known."""

import numpy as np
import pytest

from depthcues_jax import bootstrap

IMAGES = np.arange(60).repeat(np.arange(60) % 7 + 2)  # Two to eight instances each.


def simulate(rng, skills=(0,)):
  """Each model's scores for five seeds. With a skill of 0, the truth is 50 by symmetry."""
  difficulty = rng.normal(size=60)[IMAGES] + rng.normal(0, 0.7, len(IMAGES))
  luck = rng.normal(0, 0.1, (len(skills), 5, 1)) + rng.normal(0, 0.5, (len(skills), 5, len(IMAGES)))
  return 100.0 * (np.reshape(skills, (-1, 1, 1)) + luck > difficulty)


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
  monkeypatch.setattr(bootstrap, "RESAMPLES", 500)


@pytest.mark.parametrize("cues", [1, 3])
def test_intervals_cover_the_truth_95_times_in_100_only_if_images_are_drawn_whole(cues):
  rng = np.random.default_rng(0)

  def covers(images):
    by_cue = [bootstrap.replicates(simulate(rng), images, cue) for cue in range(cues)]
    low, high = bootstrap.interval(np.mean(by_cue, axis=0))
    return low <= 50 <= high

  coverage = np.mean([covers(IMAGES) for _ in range(600)])
  print(coverage)
  assert 0.925 <= coverage <= 0.975  # Three standard errors of the simulation.
  assert np.mean([covers(np.arange(len(IMAGES))) for _ in range(100)]) < 0.88


def test_the_paired_test_finds_a_gap_that_the_intervals_hide_and_invents_none():
  rng = np.random.default_rng(0)

  def compare(skills):
    first, second = bootstrap.replicates(simulate(rng, skills), IMAGES)
    overlap = bootstrap.interval(first)[0] < bootstrap.interval(second)[1]
    return bootstrap.p_value(first - second) < 0.05, overlap

  false_alarms = np.mean([compare((0, 0))[0] for _ in range(400)])
  found, hidden = np.mean([compare((0.35, 0)) for _ in range(100)], axis=0)
  print(false_alarms, found, hidden)
  assert false_alarms < 0.08
  assert min(found, hidden) > 0.9
