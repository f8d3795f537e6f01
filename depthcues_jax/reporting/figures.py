"""A ranking's charts."""

import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from depthcues_jax.reporting.analyses import Correlations, correlations, label
from depthcues_jax.reporting.comparisons import tuned_rows
from depthcues_jax.reporting.entries import Entry
from depthcues_jax.reporting.standings import Ranking, Row

_STYLE: Any = {
  "text.parse_math": False,  # A model's name may have dollar signs.
  "font.size": 9,
  "axes.spines.top": False,
  "axes.spines.right": False,
  "figure.constrained_layout.hspace": 0.08,
  "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
}
_PANEL_INCHES = (3.3, 2.4)
_GREY = "#8a8a8a"


class Chart(NamedTuple):
  name: str  # Of its file.
  title: str
  svg: bytes
  pdf: bytes


def charts(ranking: Ranking) -> Iterator[Chart]:
  painters: dict[tuple[str, str], Callable[[Ranking], Figure | None]] = {
    ("scores", "Test scores, with 95% intervals"): _scores,
    ("layers", "Validation score against layer"): _layers,
    ("training", "Validation score in training, at the chosen layer"): functools.partial(
      _training, "validation"
    ),
    ("losses", "Training loss, at the chosen layer"): functools.partial(_training, "loss"),
    ("fine-tuning", "Loss in fine-tuning: lines for training, and dots for validation"): _tuning,
  }
  for found in correlations(ranking):
    name = found.title.lower().replace(" ", "-")
    painters[name, f"{found.title}: Spearman's ρ"] = functools.partial(_heat_map, found)
  for (name, title), paint in painters.items():
    with matplotlib.style.context(["default", _STYLE]):  # A user's own may send names to LaTeX.
      figure = paint(ranking)
      files = [_render(figure, kind) for kind in ("svg", "pdf")] if figure else None
    if files:
      yield Chart(name, title, files[0], files[1])


def _render(figure: Figure, kind: str) -> bytes:
  file = io.BytesIO()
  figure.savefig(file, format=kind)
  figure.set_layout_engine("none")  # It has been laid out once, which takes most of the time.
  return file.getvalue()


def _panels(count: int, height: float, margin: float = 0, **options: Any) -> tuple[Figure, Any]:
  columns = min(count, 3 if count in (5, 6) else 4)
  rows = -(-count // columns)
  size = (columns * _PANEL_INCHES[0] + margin, rows * height + 0.3)
  figure = Figure(size, layout="constrained")
  axes = figure.subplots(rows, columns, squeeze=False, **options).ravel()
  for unused in axes[count:]:
    unused.remove()
  return figure, axes[:count]


def _look(ranking: Ranking, row: Row) -> dict[str, Any]:
  number = ranking.rows.index(row)
  colour = _GREY if row.is_baseline else f"C{number % 10}"
  return {"color": colour, "linestyle": ("-", "--", "-.", ":")[number // 10 % 4]}


def _short(name: str) -> str:
  return name if len(name) <= 32 else f"…{name[-31:]}"


def _scores(ranking: Ranking) -> Figure:
  figure, axes = _panels(len(ranking.tasks), 0.9 + 0.22 * len(ranking.rows), 1, sharey=True)
  for panel, task in zip(axes, ranking.tasks, strict=True):
    for place, row in enumerate(ranking.rows):
      if entry := row.entries.get(task):
        result = entry.result
        panel.barh(place, result["mean"], 0.7, color=_look(ranking, row)["color"], alpha=0.8)
        panel.plot(result["interval"], [place] * 2, color="black", linewidth=1.2)
        panel.set(xlabel=f"{result['metric']}, %")
    panel.set(title=label(task), xlim=(0, 100), ylim=(len(ranking.rows) - 0.4, -0.6))
  axes[0].set_yticks(range(len(ranking.rows)), [_short(row.name) for row in ranking.rows])
  return figure


def _lines(
  ranking: Ranking, curves: Callable[[Entry], Sequence[Any]], across: str, up: str | None = None
) -> Figure | None:
  """A panel for each task. `curves` gives arrays [points, 2] of a result."""
  rows = ranking.primary_rows
  found = {
    task: [(row, x, curves(x)) for row in rows if (x := row.entries.get(task))]
    for task in ranking.tasks
  }
  found = {task: drawn for task, drawn in found.items() if any(each for _, _, each in drawn)}
  if not found:
    return None
  figure, axes = _panels(len(found), _PANEL_INCHES[1] + 0.03 * len(rows))
  for panel, (task, drawn) in zip(axes, found.items(), strict=True):
    for row, entry, lines in drawn:
      for line in lines:
        faint = {"alpha": 0.6, "linewidth": 1} if len(lines) > 1 else {}
        marker = "o" if len(line) < 10 else None
        panel.plot(*np.transpose(line), marker=marker, markersize=3, **_look(ranking, row), **faint)
        panel.set(ylabel=up or entry.result["validation"]["metric"].replace("_", " "))
    panel.set(title=label(task), xlabel=across)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
  return _with_legend(figure, ranking, rows, len(found))


def _with_legend(figure: Figure, ranking: Ranking, rows: Sequence[Row], panels: int) -> Figure:
  handles = [Line2D([], [], **_look(ranking, row)) for row in rows]
  names = [f" {_short(row.name)}" for row in rows]
  figure.legend(handles, names, loc="outside lower center", ncols=min(panels + 1, 5), frameon=False)
  return figure


def _tuning(ranking: Ranking) -> Figure | None:
  losses = {row: x[0].workdir.tuning_losses(name) for row, name, x in tuned_rows(ranking)}
  cues = list(dict.fromkeys(point["cue"] for points in losses.values() for point in points))
  if not cues:
    return None
  figure, axes = _panels(len(cues), _PANEL_INCHES[1])
  for panel, cue in zip(axes, cues, strict=True):
    for row, points in losses.items():
      own = [(x["epoch"], x["loss"], x["validation"]) for x in points if x["cue"] == cue]
      epochs, training, validation = np.array(own, float).reshape(-1, 3).T
      panel.plot(epochs, training, **_look(ranking, row))
      panel.plot(epochs, validation, "o", markersize=4, color=_look(ranking, row)["color"])
    panel.set(title=label(cue), xlabel="epoch", ylabel="loss", ylim=(0, None))
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
  return _with_legend(figure, ranking, list(losses), len(cues))


def _layers(ranking: Ranking) -> Figure | None:
  def curve(entry: Entry) -> list[Any]:
    scores = (entry.result["validation"] or {}).get("per_layer")
    return [[(int(layer), score) for layer, score in scores.items()]] if scores else []

  return _lines(ranking, curve, "layer")


def _training(quantity: str, ranking: Ranking) -> Figure | None:
  def by_seed(entry: Entry) -> list[Any]:
    points = [x for x in entry.details.curves() if x["layer"] == entry.result["layer"]]
    seeds = sorted({point["seed"] for point in points})
    return [[(x["epoch"], x[quantity]) for x in points if x["seed"] == seed] for seed in seeds]

  return _lines(ranking, by_seed, "epoch", "loss" if quantity == "loss" else None)


def _heat_map(found: Correlations, _: Ranking) -> Figure:
  figure = Figure(
    (2.6 + 0.7 * len(found.columns), 1.4 + 0.4 * len(found.rows)), layout="constrained"
  )
  panel = figure.subplots()
  panel.pcolormesh(np.ma.masked_invalid(found.values), cmap="RdBu", vmin=-1, vmax=1)
  for (row, column), value in np.ndenumerate(found.values):
    colour, text = (
      "white" if abs(value) > 0.6 else "black",
      "" if np.isnan(value) else f"{value:.2f}",
    )
    panel.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour)
  panel.set_xticks(np.arange(len(found.columns)) + 0.5, found.columns, rotation=35, ha="right")
  panel.set_yticks(np.arange(len(found.rows)) + 0.5, found.rows)
  panel.invert_yaxis()
  return figure
