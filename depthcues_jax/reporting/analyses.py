"""The paper's questions: do the cues go with depth estimation, and with each other?"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from depthcues_jax.reporting.standings import Ranking
from depthcues_jax.tasks import CUE_NAMES, DEPTH_TASKS, TASKS

FEWEST_MODELS = 4


class Correlations(NamedTuple):
  """Spearman's ρ across models. It is NaN where there are too few, or all have one score."""

  title: str
  rows: Sequence[str]
  columns: Sequence[str]
  values: np.ndarray
  counts: np.ndarray  # Of the models that have both scores.


def correlations(ranking: Ranking) -> list[Correlations]:
  """Baselines are left out. WHDR is negated, so that a positive ρ always means agreement."""
  depth = [task.name for task in DEPTH_TASKS if task.name in ranking.tasks]
  cues = [cue for cue in CUE_NAMES if cue in ranking.tasks]
  wanted = {
    "Cues against depth": ([*cues, "average"], depth),
    "Cues against each other": (cues, cues),
  }
  found = []
  for title, (rows, columns) in wanted.items():
    cells = np.array([[_spearman(ranking, a, b) for b in columns] for a in rows])
    if cells.size > 2 and not np.isnan(cells[..., 0]).all():
      down, across = ([label(name) for name in each] for each in (rows, columns))
      found.append(Correlations(title, down, across, cells[..., 0], cells[..., 1].astype(int)))
  return found


def label(column: str) -> str:
  return f"{column} (synthetic)" if column in TASKS and TASKS[column].synthetic else column


def _spearman(ranking: Ranking, *columns: str) -> tuple[float, int]:
  from scipy import stats  # Slow to import.

  signs = [-1 if each in TASKS and TASKS[each].answer.lower_is_better else 1 for each in columns]
  means = [[row.mean(column) for column in columns] for row in ranking.models]
  pairs = np.array([pair for pair in means if None not in pair]).reshape(-1, 2) * signs
  if len(pairs) < FEWEST_MODELS or not np.ptp(pairs, axis=0).all():
    return np.nan, len(pairs)
  return stats.spearmanr(*pairs.T).statistic, len(pairs)
