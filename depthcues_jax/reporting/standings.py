"""Sorts results into rankings, each of which holds only what can be compared."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from depthcues_jax import bootstrap
from depthcues_jax.baselines import BASELINES
from depthcues_jax.model_names import escape_unprintable
from depthcues_jax.reporting.entries import Entry
from depthcues_jax.results import Result, compute_average, get_average_key
from depthcues_jax.tasks import CUE_NAMES, TASKS
from depthcues_jax.workdir import Workdir


@dataclasses.dataclass(eq=False)
class Row:
  """One model. Only those with all six cues have an average, and only backbones a rank."""

  name: str
  entries: dict[str, Entry]
  is_baseline: bool = False
  is_reference: bool = False  # A baseline that was added to a ranking of other rows.
  rank: int | None = None
  interval: list[float] | None = None
  p_value: float | None = None  # Of the difference from the next in the ranking.

  def mean(self, column: str) -> float | None:
    """`column` is a task, or "average"."""
    if column == "average":
      return compute_average(entry.result for entry in self.entries.values())
    return self.entries[column].result["mean"] if column in self.entries else None

  @property
  def average_std(self) -> float | None:
    """The spread of the average over seeds, if all cues have the same two or more."""
    by_cue = [self.entries[cue].result["per_seed"] for cue in CUE_NAMES]
    seeds = by_cue[0].keys()
    if len(seeds) < 2 or any(each.keys() != seeds for each in by_cue):
      return None
    return float(np.std([np.mean([x[seed] for x in by_cue]) for seed in sorted(seeds)], ddof=1))


@dataclasses.dataclass(eq=False)
class Ranking:
  rows: list[Row]

  @property
  def models(self) -> list[Row]:
    return [row for row in self.rows if not row.is_baseline]

  @property
  def primary_rows(self) -> list[Row]:
    """Those that set its conditions: the models, or the baselines that fit beside no model."""
    return [row for row in self.rows if not row.is_reference]

  @property
  def entries(self) -> list[Entry]:
    return [entry for row in self.primary_rows for entry in row.entries.values()]

  @property
  def tasks(self) -> list[str]:
    return [task for task in TASKS if any(entry.task == task for entry in self.entries)]

  def admits(self, entry: Entry) -> bool:
    return all(entry.comparable_with(other) for other in self.entries)


def rank(workdirs: Iterable[Workdir]) -> list[Ranking]:
  """The ranking with the most models comes first."""
  own, free = [], []
  for workdir in workdirs:
    own += [Entry(result, workdir) for result in workdir.results()]
    free += [Entry(result, each) for each in workdir.baselines() for result in each.results()]
  baselines = [entry for entry in own if entry.is_baseline]
  rankings = _separate(_rows([entry for entry in own if not entry.is_baseline]))
  for ranking in rankings:
    _add_baselines(ranking, baselines + free)
  shown = [_list_results(row) for each in rankings for row in each.rows if row.is_baseline]
  # A baseline's row stays whole, so that it has the average that results.json gives it.
  remaining = [
    row
    for row in _rows(baselines)
    if not any(all(result in results for result in _list_results(row)) for results in shown)
  ]
  for ranking in _separate(remaining):
    _add_baselines(ranking, baselines + free)
    rankings.append(ranking)
  for ranking in rankings:
    _order_and_test(ranking)
    for row in ranking.rows:
      row.name = escape_unprintable(row.name)
  return sorted(rankings, key=lambda ranking: -len(ranking.models))


def _list_results(row: Row) -> list[Result]:
  return [entry.result for entry in row.entries.values()]


def _rows(entries: Sequence[Entry]) -> list[Row]:
  """Joins a model's tasks, also across workdirs. A result that is in several counts once."""

  def join(parts: Iterable[Row], fits: Callable[[Entry, Entry], bool]) -> list[Row]:
    rows: list[Row] = []
    for part in parts:
      for row in rows:
        if all(fits(a, b) for a in row.entries.values() for b in part.entries.values()):
          row.entries = part.entries | row.entries
          break
      else:
        rows.append(part)
    return rows

  # Whole runs first, so that no row mixes two that disagree on a task.
  singles = (Row(x.result["backbone"], {x.task: x}, x.is_baseline) for x in entries)
  runs = join(singles, lambda a, b: a.workdir == b.workdir and a.same_row_as(b))
  return join(runs, Entry.same_row_as)


def _separate(rows: list[Row]) -> list[Ranking]:
  """A depth task that cannot be compared goes to another table, and leaves the cues ranked."""
  rankings: list[Ranking] = []
  for row in rows:  # It grows.
    cues = [entry for entry in row.entries.values() if entry.task in CUE_NAMES]
    needed = cues or list(row.entries.values())
    ranking = next((each for each in rankings if all(map(each.admits, needed))), None)
    if ranking is None:
      rankings.append(Ranking([row]))
      continue
    if clashing := [task for task, entry in row.entries.items() if not ranking.admits(entry)]:
      rows.append(Row(row.name, {k: row.entries.pop(k) for k in clashing}, row.is_baseline))
    if any(other.name == row.name for other in ranking.rows):  # Other weights under one name.
      row.name = f"{row.name} ({needed[0].workdir.path})"
    ranking.rows.append(row)
  return rankings


def _add_baselines(ranking: Ranking, entries: Sequence[Entry]) -> None:
  """They are not ranked, so their schedules may differ. Their names then say how."""
  examples = {entry.task: entry for entry in ranking.entries}
  for name in BASELINES:
    chosen: dict[str, Entry] = {}
    differences: dict[str, None] = {}
    named = [entry for entry in entries if entry.result["backbone"] == name]
    candidates = {k: [x for x in named if x.is_baseline_for(v)] for k, v in examples.items()}
    task_counts = collections.Counter(
      key for own in candidates.values() for key in {get_average_key(x.result) for x in own}
    )
    for task, own in candidates.items():
      if own:
        # Of equally close schedules, the settings that cover the most tasks allow an average.
        own.sort(key=lambda entry: -task_counts[get_average_key(entry.result)])
        unlike = [x.schedule_unlike(examples[task]) for x in own]
        chosen[task] = own[unlike.index(least := min(unlike, key=len))]
        differences |= dict.fromkeys(least)
    if chosen and not any(row.is_baseline and row.name == name for row in ranking.rows):
      label = ", ".join([name, *differences])
      ranking.rows.append(Row(label, chosen, is_baseline=True, is_reference=True))


def _order_and_test(ranking: Ranking) -> None:
  def place(row: Row) -> tuple[float, ...]:
    """Without an average, by each task in turn."""
    signs = {"average": -1} | {
      k: 1 if TASKS[k].answer.lower_is_better else -1 for k in ranking.tasks
    }
    means = ((sign, row.mean(column)) for column, sign in signs.items())
    return tuple(np.inf if mean is None else sign * mean for sign, mean in means)

  ranking.rows[: len(ranking.models)] = sorted(ranking.models, key=place)
  averaged = [row for row in ranking.rows if row.mean("average") is not None]
  if not averaged:
    return
  by_cue = []
  for stream, cue in enumerate(CUE_NAMES):
    read = [row.entries[cue].workdir.example_scores(row.entries[cue].result) for row in averaged]
    by_cue.append(bootstrap.replicates([scores for scores, _ in read], read[0][1], stream))
  resampled = dict(zip(averaged, np.mean(by_cue, axis=0), strict=True))
  ranked = [row for row in averaged if not row.is_baseline]
  for row in averaged:
    row.interval = bootstrap.interval(resampled[row])
  for row in ranked:
    row.rank = 1 + [each.mean("average") for each in ranked].index(row.mean("average"))
  for upper, lower in itertools.pairwise(ranked):
    upper.p_value = bootstrap.p_value(resampled[upper] - resampled[lower])
