"""Uncertainty from resampling both seeds and test images."""

from collections.abc import Sequence

import numpy as np

RESAMPLES = 2_000
_AT_ONCE = 50  # Of DIW's 70,000 images, this many resamples take 28 MB.


def replicates(scores: Sequence[np.ndarray], images: np.ndarray, stream: int = 0) -> np.ndarray:
  """Resampled mean scores [models, RESAMPLES]. All models get the same images, so they are paired.

  Args:
    scores: For each model, [seeds, examples].
    images: Each example's image, numbered from 0. Examples of one image are correlated, so they
      are drawn together.
    stream: Tasks whose replicates are to be combined need one each.
  """
  rng, sizes = np.random.default_rng(stream), np.bincount(images)
  totals = [np.stack([np.bincount(images, weights=row) for row in each]) for each in scores]

  def counts(length: int) -> np.ndarray:
    draws = rng.integers(length, size=(_AT_ONCE, length)) + length * np.arange(_AT_ONCE)[:, None]
    return np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)

  def block() -> list[np.ndarray]:
    drawn = counts(len(sizes))
    return [(drawn @ x.T * counts(len(x))).mean(axis=1) / (drawn @ sizes) for x in totals]

  return np.concatenate([block() for _ in range(RESAMPLES // _AT_ONCE)], axis=1)


def interval(resampled: np.ndarray) -> list[float]:
  """The middle 95%."""
  return np.percentile(resampled, [2.5, 97.5]).tolist()


def p_value(differences: np.ndarray) -> float:
  """Two-sided, for the hypothesis that two paired models are equally good."""
  fewest = min(np.sum(differences <= 0), np.sum(differences >= 0))
  return min(2 * float(fewest + 1) / (len(differences) + 1), 1)
