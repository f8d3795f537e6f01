"""Chooses a layer by validation, and scores every seed of that layer on the test split."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from depthcues_jax import hosts
from depthcues_jax.answers import Graded
from depthcues_jax.probe_trainer import SEARCH_SEED, Fits, ProbeTrainer
from depthcues_jax.training import Fit


@dataclasses.dataclass(frozen=True)
class Outcome:
  layer: int | None  # None if no probe was trained.
  searched: dict[int, float]  # Each candidate's validation error; empty without a search.
  fits: dict[int, Fit]  # By seed.
  graded: dict[int, Graded]  # By seed, on the test split.
  trained: Fits = dataclasses.field(default_factory=dict)  # All that the search needed.


def search_and_test(
  trainer: ProbeTrainer, candidate_sets: Sequence[Sequence[int]], seeds: Sequence[int]
) -> list[Outcome]:
  """Each set has one model's candidates among the features' layers, and gets an outcome."""
  features, context = trainer.features, trainer.features.context
  features.compile_ahead()
  trainer.compile_ahead(seeds, is_search=any(len(layers) > 1 for layers in candidate_sets))
  is_bulky, no_lock = features.workload.readout.bulky, contextlib.nullcontext()
  with context.token_lock if is_bulky else no_lock, features.claimed():
    if features.plan.resumes_from:
      return [_search_layer_by_layer(trainer, layers, seeds) for layers in candidate_sets]
    with no_lock if is_bulky else context.vector_lock:
      for split in features.workload.sizes:  # Any failure to extract comes before the training.
        features.table(features.workload.layers[0], split)
    return _search_all_layers(trainer, candidate_sets, seeds)


def _search_all_layers(
  trainer: ProbeTrainer, candidate_sets: Sequence[Sequence[int]], seeds: Sequence[int]
) -> list[Outcome]:
  fits: Fits = {}
  if candidates := [layer for layers in candidate_sets if len(layers) > 1 for layer in layers]:
    # An augmented batch costs a backbone pass, which is worth more than the probes that lose.
    early = list(dict.fromkeys([SEARCH_SEED, *seeds])) if trainer.is_augmented else [SEARCH_SEED]
    fits = trainer.train(candidates, early, "layer search")
  winners = [_choose_layer(layers, fits) for layers in candidate_sets]
  fits |= _train_other_seeds(trainer, winners, seeds, fits)
  return [
    _create_outcome(trainer, layers, winner, fits, trainer.test(winner, seeds, fits))
    for layers, winner in zip(candidate_sets, winners, strict=True)
  ]


def _search_layer_by_layer(
  trainer: ProbeTrainer, layers: Sequence[int], seeds: Sequence[int]
) -> Outcome:
  """A layer that leads is tested before it is overwritten. If it loses, that is discarded."""
  fits: Fits = {}

  def test_layer(layer: int) -> tuple[Fits, dict[int, Graded]]:
    others = _train_other_seeds(trainer, [layer], seeds, fits)
    return others, trainer.test(layer, seeds, fits | others)

  tested = None
  for index, layer in enumerate(layers):
    if len(layers) > 1:
      fits |= trainer.train([layer], [SEARCH_SEED], f"layer {layer} search")
    if _choose_layer(layers[: index + 1], fits) != layer:
      continue
    if trainer.features.plan.retains_best and len(layers) > 1:
      trainer.features.retain_layer(layer)
    else:
      tested = test_layer(layer)
  winner = _choose_layer(layers, fits)
  others, graded = tested or test_layer(winner)
  return _create_outcome(trainer, layers, winner, fits | others, graded)


def _choose_layer(layers: Sequence[int], fits: Fits) -> int:
  """Ties go to the first, the shallowest."""

  def get_error(layer: int) -> float:
    return fit.validation_error if (fit := fits.get((layer, SEARCH_SEED))) else math.inf

  return min(layers, key=get_error)


def _train_other_seeds(
  trainer: ProbeTrainer, layers: Sequence[int], seeds: Sequence[int], fits: Fits
) -> Fits:
  remaining = [seed for seed in seeds if any((layer, seed) not in fits for layer in layers)]
  stage = f"layer {layers[0]} probes" if len(layers) == 1 else "probes"
  return trainer.train(layers, remaining, stage) if remaining else {}


def _create_outcome(
  trainer: ProbeTrainer, layers: Sequence[int], winner: int, fits: Fits, graded: dict[int, Graded]
) -> Outcome:
  trained = {probe: fit for probe, fit in fits.items() if probe[0] in layers}
  finite = all(np.isfinite(array).all() for array in jax.tree.leaves(graded))
  if not finite or not all(fit.epoch for fit in trained.values()):
    raise hosts.SharedError(f"The {trainer.task.name} probe's predictions are not finite.")
  searched = {k: fits[k, SEARCH_SEED].validation_error for k in layers if len(layers) > 1}
  return Outcome(winner, searched, {seed: fits[winner, seed] for seed in graded}, graded, trained)
