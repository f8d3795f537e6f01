"""The order of fine-tuning's batches, and the learning rate of each."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from depthcues_jax.training import step_count
from depthcues_jax.tuning.recipes import Recipe

BATCH_SIZE = 32
_BATCHES_A_VISIT = 8  # Of one cue, before the next has its turn.
_WARM_UP = 1 / 8  # Of the steps: 5 epochs of 40.
_LEAST_RATE = 1 / 100  # Of the peak, at the start and at the end.


class Step(NamedTuple):
  cue: str
  rows: np.ndarray  # Of its training split, which has one for each view of each example.
  rate: float


@dataclasses.dataclass(frozen=True)
class Schedule:
  """`splits` has the number of each cue's training examples, and of the views of each."""

  recipe: Recipe
  splits: Mapping[str, tuple[int, int]]

  @property
  def drawn(self) -> int:
    """The examples of each cue in an epoch."""
    return min(examples for examples, _ in self.splits.values())

  @property
  def epoch_steps(self) -> int:
    return len(self.splits) * step_count(self.drawn, BATCH_SIZE)

  def steps(self, epoch: int) -> list[Step]:
    rng, batches = np.random.default_rng([self.recipe.seed, epoch]), {}
    for cue, (examples, views) in self.splits.items():
      rows = rng.permutation(examples)[: self.drawn] * views + rng.integers(views, size=self.drawn)
      batches[cue] = np.split(rows, range(BATCH_SIZE, self.drawn, BATCH_SIZE))
    visits = [
      (cue, rows)
      for start in range(0, step_count(self.drawn, BATCH_SIZE), _BATCHES_A_VISIT)
      for cue in rng.permutation(list(batches)).tolist()
      for rows in batches[cue][start : start + _BATCHES_A_VISIT]
    ]
    first = epoch * self.epoch_steps
    return [Step(*visit, self.rate(first + number)) for number, visit in enumerate(visits)]

  def rate(self, step: int) -> float:
    """A linear warm-up, and then a cosine."""
    done = step / (self.recipe.epochs * self.epoch_steps)
    if done < _WARM_UP:
      height = done / _WARM_UP
    else:
      height = (1 + np.cos(np.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2
    return self.recipe.rate * (_LEAST_RATE + (1 - _LEAST_RATE) * float(height))
