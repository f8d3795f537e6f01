"""The tables that open and close a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from depthcues_jax.curves import Point
from depthcues_jax.forecast import Forecast
from depthcues_jax.progress import gigabytes, say
from depthcues_jax.results import Result

SYNTHETIC_NOTICE = "These are synthetic scenes, not DepthCues scores."


def say_forecast(forecast: Forecast) -> None:
  if not forecast.needs:
    return
  table = Table("Backbone", "Task", box=box.SIMPLE, pad_edge=False)
  for heading in ("Decodes", "Passes", "Memory", "Disk"):
    table.add_column(heading, justify="right")
  table.add_column("Features")
  for need in forecast.needs:
    counts = (f"{need.decodes:,}", f"{need.passes:,}", gigabytes(need.memory), gigabytes(need.disk))
    table.add_row(need.backbone, need.task, *counts, need.note)
  console = Console(markup=False, highlight=False, emoji=False, stderr=True, width=200)
  console.print(table)
  console.print(
    f"That is {sum(need.passes for need in forecast.needs):,} forward passes, or fewer if features"
    " are cached. New records take"
    f" {gigabytes(forecast.record_bytes)}, and the results {gigabytes(forecast.result_bytes)}."
  )


def say_losses(losses: Sequence[Point]) -> None:
  """Of fine-tuning."""
  measured: dict[str, list[str]] = {}
  for point in losses:
    if point["validation"] is not None:
      measured.setdefault(point["cue"], []).append(f"{point['validation']:.3g}")
  changes = (f"{cue} {each[0]} → {each[-1]}" for cue, each in measured.items())
  say(f"Validation losses, first and last: {', '.join(changes)}")


def print_summary(report: Mapping[str, Any]) -> None:
  """Prints a table for each backbone in what `evaluate` returned, then what limits its meaning."""
  console = Console(markup=False, highlight=False, emoji=False)
  for backbone in dict.fromkeys(result["backbone"] for result in report["results"]):
    results = [result for result in report["results"] if result["backbone"] == backbone]
    settings = results[0]["settings"]
    kind, seeds = settings.get("dtype", "predictions from files"), len(results[0]["per_seed"])
    heading = f"{backbone}: {settings['protocol']} protocol, {kind}, {seeds} seed(s)"
    console.print(f"\n{heading}", style="bold", soft_wrap=True)
    console.print(_table(results, report["averages"].get(backbone)))
    for note in (note for result in results for note in _format_notes(result)):
      console.print(note, soft_wrap=True)
    departures = dict.fromkeys(each for result in results for each in result["departures"])
    if any(result["settings"]["synthetic"] for result in results):
      console.print(SYNTHETIC_NOTICE, style="bold yellow", soft_wrap=True)
    elif departures:
      console.print(f"Not the full benchmark. It differs in: {', '.join(departures)}.")
  for task, reason in report["skipped"].items():
    console.print(f"Skipped {task}. {reason}", soft_wrap=True)


def _format_notes(result: Result) -> list[str]:
  """Only results that were scored from files have `unanswered` and `warnings`."""
  notes = [f"Warning: {warning}" for warning in result.get("warnings", ())]
  if count := result.get("unanswered"):
    total = result["test_examples"] * len(result["per_seed"])
    notes.append(f"{count:,} of {total:,} questions are unanswered, and count as wrong.")
  return notes


def _table(results: list[Result], average: float | None) -> Table:
  table = Table(box=box.SIMPLE, pad_edge=False, collapse_padding=True, show_edge=False)
  for heading in ("Task", "Metric"):
    table.add_column(heading, no_wrap=True)
  for heading in ("%", "Std", "95% interval", "Layer", "Examples"):
    table.add_column(heading, justify="right", no_wrap=True)
  table.add_column("Also")
  for result in results:
    table.add_row(
      result["task"],
      result["metric"],
      f"{result['mean']:.1f}",
      "" if result["std"] is None else f"{result['std']:.1f}",
      "{:.1f} to {:.1f}".format(*result["interval"]),
      "" if result["layer"] is None else str(result["layer"]),
      f"{result['test_examples']:,}",
      "\n".join(f"{name} {value:.3g}" for name, value in result["secondary"].items()),
    )
  if average is not None:
    table.add_section()
    table.add_row("cue average", "accuracy", f"{average:.1f}", style="bold")
  return table
