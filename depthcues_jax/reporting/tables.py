"""A ranking as a table: for the terminal, Markdown, LaTeX and spreadsheets."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from depthcues_jax.model_names import escape_unprintable
from depthcues_jax.reporting.analyses import Correlations
from depthcues_jax.reporting.comparisons import CHANGED, Comparison
from depthcues_jax.reporting.entries import Entry
from depthcues_jax.reporting.standings import Ranking, Row
from depthcues_jax.spreadsheets import write_csv
from depthcues_jax.summary import SYNTHETIC_NOTICE
from depthcues_jax.tasks import TASKS

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {"±": r"$\pm$", "↓": r"$\downarrow$", "ρ": r"$\rho$", "*": "{*}"}
_LATEX |= {each: f"\\{each}" for each in "&%$#_{}"}
STANDARD_NOTICE = "Scores under the standard protocol are not comparable with the published ones."
LEGEND = (
  "Scores are percentages: the mean ± the standard deviation over seeds, and a 95% bootstrap"
  " interval over seeds and test images. p is from a paired bootstrap test against the next model."
)


class Cell(NamedTuple):
  text: str = ""
  detail: str = ""  # An interval.
  value: float | None = None  # What it is sorted by, if not its text.

  def __str__(self) -> str:
    return f"{self.text} {self.detail}".strip()


class Table(NamedTuple):
  caption: str
  headings: Sequence[str]
  rows: Sequence[Sequence[Cell]]


def conditions(ranking: Ranking) -> str:
  """What a reader must know before comparing these scores with any others."""
  entries = ranking.entries
  stated = entries[0].setting
  facts = [
    f"Protocol: {stated('protocol')}",
    f"dtype: {stated('dtype') or 'none, for scored files'}",
  ]
  facts += _describe_seeds(ranking)
  facts += [f"{name}: {stated(name)}" for name in ("limit", "split") if stated(name)]
  thresholds = {entry.task: entry.setting("threshold") for entry in entries}
  facts += [f"{task} threshold: {x:g}" for task, x in thresholds.items() if x is not None]
  departures = dict.fromkeys(each for entry in entries for each in entry.result["departures"])
  for name in ("epochs", "image size", "layers"):
    if values := {_format_setting(x, name) for x in entries if name in x.result["departures"]}:
      facts.append(f"{name}: {' or '.join(sorted(values))}")
  sentences = ["; ".join(facts) + "."]
  if stated("synthetic"):
    sentences.append(SYNTHETIC_NOTICE)
  elif departures:
    sentences.append(f"Not the full benchmark: it differs in {', '.join(departures)}.")
  if stated("protocol") == "standard":
    sentences.append(STANDARD_NOTICE)
  return " ".join(sentences)


def _describe_seeds(ranking: Ranking) -> list[str]:
  """Names the tasks only if their seeds differ."""
  tasks_by_seeds: dict[str, list[str]] = {}
  seeds_by_task = {entry.task: entry.setting("seeds") for entry in ranking.entries}
  for task in ranking.tasks:
    if seeds := seeds_by_task[task]:
      tasks_by_seeds.setdefault(", ".join(map(str, seeds)), []).append(task)
  if len(tasks_by_seeds) == 1:
    return [f"seeds: {seeds}" for seeds in tasks_by_seeds]
  return [f"seeds of {', '.join(tasks)}: {seeds}" for seeds, tasks in tasks_by_seeds.items()]


def _format_setting(entry: Entry, name: str) -> str:
  return "last" if name == "layers" and entry.uses_last_layer else str(entry.setting(name))


def scores(ranking: Ranking) -> Table:
  headings = [task + " ↓" * TASKS[task].answer.lower_is_better for task in ranking.tasks]

  def cells(row: Row) -> list[Cell]:
    results = (row.entries[task].result if task in row.entries else {} for task in ranking.tasks)
    average = row.mean("average")
    return [
      Cell(str(row.rank or ""), value=row.rank),
      Cell(row.name + " (baseline)" * row.is_baseline),
      Cell() if average is None else _score(average, row.average_std, row.interval),
      Cell() if row.p_value is None else Cell(f"{row.p_value:.3f}", value=row.p_value),
      *(_score(x["mean"], x["std"], x["interval"]) if x else Cell() for x in results),
    ]

  caption = f"{conditions(ranking)} {LEGEND}"
  return Table(
    caption, ["Rank", "Model", "Average", "p", *headings], list(map(cells, ranking.rows))
  )


def _score(mean: float, std: float | None, interval: Any) -> Cell:
  spread = "" if std is None else f" ± {std:.1f}"
  return Cell(f"{mean:.1f}{spread}", "[{:.1f}, {:.1f}]".format(*interval), mean)


def of_correlations(found: Correlations, ranking: Ranking) -> Table:
  rows = [
    [
      Cell(name),
      *(
        Cell() if np.isnan(x) else Cell(f"{x:.2f}", f"({n})", x) for x, n in zip(*row, strict=True)
      ),
    ]
    for name, *row in zip(found.rows, found.values, found.counts, strict=True)
  ]
  caption = (
    f"{found.title}: Spearman's ρ across models, whose number is in brackets. WHDR is negated, so a"
    f" positive ρ means agreement. {conditions(ranking)}"
  )
  return Table(caption, ["", *found.columns], rows)


def of_comparisons(found: Iterable[Comparison]) -> Table:
  def cells(x: Comparison) -> Iterator[Cell]:
    yield Cell(x["task"] + " ↓" * TASKS[x["task"]].answer.lower_is_better)
    yield Cell(escape_unprintable(x["backbone"]))
    for form in ("original", *CHANGED):
      yield Cell(f"{x[form]:.2f}", f"layer {x[f'{form}_layer']}", x[form])
    for form in CHANGED:
      change, low, high, p = (x[f"{form}_{name}"] for name in ("change", "low", "high", "p"))
      yield Cell(f"{change:+.2f}", f"[{low:+.2f}, {high:+.2f}]", change)
      yield Cell(f"{p:.3f}", value=p)

  headings = ["Task", "Model", "Original", "Tuned", "Joined"]
  headings += ["Tuned change", "p", "Joined change", "p"]
  caption = (
    "What fine-tuning changed. Scores are percentages. Changes are from the original, with paired"
    " 95% bootstrap intervals over the probes' seeds and the test images. There is one adapter, so"
    " they leave out its own seed."
  )
  return Table(caption, headings, [list(cells(each)) for each in found])


def markdown(table: Table) -> str:
  def escape(text: object) -> str:
    return re.sub(r"[\\`*_<>\[\]|&~$#!]", r"\\\g<0>", " ".join(str(text).split()))

  lines = [list(map(escape, row)) for row in (table.headings, *table.rows)]
  lines.insert(1, ["---"] * len(table.headings))
  return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{escape(table.caption)}\n"


def latex(table: Table) -> str:
  """It needs the packages booktabs and graphicx."""

  def escape(text: object) -> str:
    return " ".join(str(text).split()).translate(str.maketrans(_LATEX))

  heading, *rows = (" & ".join(map(escape, row)) + r" \\" for row in (table.headings, *table.rows))
  tabular = [r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"]
  lines = [
    r"\begin{table*}",
    r"\centering",
    rf"\caption{{{escape(table.caption)}}}",
    r"\resizebox{\ifdim\width>\textwidth\textwidth\else\width\fi}{!}{%",
    rf"\begin{{tabular}}{{{'l' * len(table.headings)}}}",
    *tabular,
    r"\end{tabular}}",
    r"\end{table*}",
  ]
  return "\n".join(lines) + "\n"


def records(rankings: Iterable[Ranking]) -> list[dict[str, Any]]:
  """One for each model and column, with its numbers unrounded."""
  found = []
  for number, ranking in enumerate(rankings, start=1):
    stated = conditions(ranking)
    for row in ranking.rows:
      columns = {task: row.entries[task].result for task in ranking.tasks if task in row.entries}
      if (mean := row.mean("average")) is not None:
        average = {"metric": "accuracy", "mean": mean, "std": row.average_std, "layer": None}
        columns = {"average": average | {"interval": row.interval}} | columns
      for task, result in columns.items():
        found.append(
          {"table": number, "rank": row.rank, "model": row.name, "baseline": row.is_baseline}
          | {"task": task, **{name: result[name] for name in ("metric", "mean", "std", "layer")}}
          | dict(zip(("low", "high"), result["interval"], strict=True))
          | {"p": row.p_value if task == "average" else None, "conditions": stated}
        )
  return found


def spreadsheet(rows: Sequence[dict[str, Any]]) -> str:
  def as_text(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell

  file = io.StringIO()
  write_csv(file, [list(rows[0]), *(map(as_text, row.values()) for row in rows)])
  return file.getvalue()
