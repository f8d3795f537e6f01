"""The training split's majority label or mean target, as the answer to every question."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from depthcues_jax.answers import Graded, YesOrNo
from depthcues_jax.baselines.baseline import Baseline
from depthcues_jax.data import Split
from depthcues_jax.execution import Context
from depthcues_jax.metrics import valid_depth
from depthcues_jax.search import Outcome

_MOST_MAPS = 500  # Of NYUv2's 30,000, evenly spaced. Reading all of them would take minutes.


class Chance(Baseline):
  NAME = "chance"
  extractor = None

  def outcomes(self, splits: Mapping[str, Split], context: Context) -> list[Outcome]:
    answer, test = self.task.answer, splits["test"]
    guess = self._guess(splits["train"].labels)

    def measure(rows: np.ndarray) -> Any:
      return answer.measure(np.broadcast_to(guess, (len(rows), *guess.shape)), test.labels[rows])

    step = 8 if answer.dense else len(test)
    parts = map(measure, np.split(np.arange(len(test)), range(step, len(test), step)))
    measures = jax.tree.map(lambda *each: np.concatenate(each), *parts)
    predictions = None if answer.dense else np.broadcast_to(guess, (len(test), *guess.shape))
    return [Outcome(None, {}, {}, {self.settings.seeds[0]: Graded(predictions, measures)})]

  def _guess(self, labels: Any) -> np.ndarray:
    if isinstance(self.task.answer, YesOrNo):
      return np.array(1 if labels.mean() > 0.5 else -1, np.float32)  # A logit.
    if not self.task.answer.dense:
      return labels.mean(axis=0)
    totals, counts = np.zeros((2, labels.size, labels.size))
    for row in range(0, len(labels), -(-len(labels) // _MOST_MAPS)):
      totals += (depth := labels[row])  # Holes are 0.
      counts += np.asarray(valid_depth(depth))
    overall = totals.sum() / max(counts.sum(), 1)
    return np.where(counts > 0, totals / np.maximum(counts, 1), overall).astype(np.float32)
