"""Turns a task's test predictions into its entry in `results.json`."""

import collections
import importlib
import json
import platform
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from depthcues_jax import bootstrap
from depthcues_jax.answers import Graded
from depthcues_jax.data import Split
from depthcues_jax.hashing import digest
from depthcues_jax.search import Outcome
from depthcues_jax.tasks import CUE_NAMES, Task

Result = dict[str, Any]
Cost = dict[str, Any]  # The work that a result took, with its backbone and task.

# Cues can be averaged only if they agree on these settings. Seeds, epochs and layers may differ.
_SHARED_BY_CUES = (
  "protocol",
  "dtype",
  "preprocessing",
  "limit",
  "weights",
  "code",
  "synthetic",
  "split",
)

# The module of each distribution. A checkout that is not installed has no package metadata.
_MODULES = {"depthcues-jax": "depthcues_jax"}
_MODULES |= {name: name for name in ("jax", "jaxlib", "flax", "optax", "numpy")} | {"pillow": "PIL"}


def score(task: Task, graded: Mapping[int, Graded], split: Split, threshold: Any) -> Result:
  """The headline metric with its spread over seeds and its interval, and the other metrics."""
  scores = {seed: task.answer.scores(graded[seed].measures, threshold) for seed in graded}
  # In one order, so that the interval does not depend on how the seeds were listed.
  stacked = jax.tree.map(lambda *each: np.array(each, float), *map(scores.get, sorted(scores)))
  headline = stacked.pop(task.answer.metric)
  means = dict(zip(sorted(scores), headline.mean(axis=1).tolist(), strict=True))
  return {
    "metric": task.answer.metric,
    "mean": float(headline.mean()),
    "std": statistics.stdev(means.values()) if len(means) > 1 else None,
    "per_seed": {str(seed): means[seed] for seed in graded},
    "interval": bootstrap.interval(bootstrap.replicates([headline], split.record_of_example())),
    "secondary": {name: float(values.mean()) for name, values in stacked.items()},
    "test_examples": len(split),
    "questions": digest(task.name, "\n".join(split.images), split.labels),
  }


def validation(task: Task, outcome: Outcome) -> dict[str, Any]:
  """How the layer and each seed's epoch were chosen."""
  answer = task.answer
  return {
    "metric": answer.validation_metric,
    "per_layer": {str(k): answer.validation_score(v) for k, v in outcome.searched.items()},
    "per_seed": {
      str(seed): {"score": answer.validation_score(fit.validation_error), "epoch": fit.epoch}
      for seed, fit in outcome.fits.items()
    },
  }


def completeness(departs: Mapping[str, bool]) -> Result:
  """`departs` tells, for each way to fall short of the published benchmark, whether this does."""
  departures = [name for name, holds in departs.items() if holds]
  return {"complete": not departures, "departures": departures}


def averages(results: Iterable[Result]) -> dict[str, float]:
  """The average of each backbone that has one."""
  by_backbone: dict[str, list[Result]] = collections.defaultdict(list)
  for result in results:
    by_backbone[result["backbone"]].append(result)
  computed = {backbone: compute_average(own) for backbone, own in by_backbone.items()}
  return {backbone: average for backbone, average in computed.items() if average is not None}


def compute_average(results: Iterable[Result]) -> float | None:
  """The mean accuracy of one model, if it has all six cues with the same `get_average_key`."""
  cues = [result for result in results if result["task"] in CUE_NAMES]
  if len(cues) != len(CUE_NAMES) or len(set(map(get_average_key, cues))) > 1:
    return None
  return statistics.fmean(result["mean"] for result in cues)  # It is independent of their order.


def get_average_key(result: Result) -> str:
  return json.dumps([result["settings"].get(name) for name in _SHARED_BY_CUES], sort_keys=True)


def environment() -> dict[str, Any]:
  return {
    "python": platform.python_version(),
    "platform": platform.platform(),
    "device": jax.local_devices()[0].device_kind,
    "device_count": jax.device_count(),
    "hosts": jax.process_count(),
    "versions": {name: importlib.import_module(x).__version__ for name, x in _MODULES.items()},
  }
