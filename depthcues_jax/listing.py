"""The tables that the commands `list`, `cache` and `leaderboard` print."""

from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Console
from rich.table import Column, Table

from depthcues_jax.backbones.loading import OTHER_NAMES
from depthcues_jax.backbones.registry import REGISTRY
from depthcues_jax.baselines import BASELINES
from depthcues_jax.progress import gigabytes
from depthcues_jax.reporting import tables
from depthcues_jax.reporting.publishing import all_tables
from depthcues_jax.reporting.standings import Ranking
from depthcues_jax.tasks import TASKS


def print_listing() -> None:
  """Downloads nothing."""
  console = _console()
  backbones = (
    (name, each.preprocessing.size, ",".join(map(str, each.spec.candidates)), each.licence)
    for name, each in sorted(REGISTRY.items())
  )
  console.print(_table(("Backbone", "Pixels", "Searched layers", "Licence"), backbones))
  console.print(f"A backbone may also be {OTHER_NAMES}.")
  console.print(f"The baselines are {', '.join(BASELINES)}.")
  tasks = ((task.name, task.answer.metric, task.batch_size, task.epochs) for task in TASKS.values())
  console.print(_table(("Task", "Metric", "Batch", "Epochs"), tasks))


def print_usage(cache_dir: object, sizes: Mapping[str, int]) -> None:
  rows = {**sizes, "all": sum(sizes.values())}
  _console().print(_table((str(cache_dir), "Size"), ((k, gigabytes(v)) for k, v in rows.items())))


def print_rankings(rankings: Iterable[Ranking]) -> None:
  for table in (each for ranking in rankings for each in all_tables(ranking)):
    print_table(table)


def print_table(table: tables.Table) -> None:
  console = _console()
  rows = ([f"{cell.text}\n{cell.detail}".strip() for cell in row] for row in table.rows)
  console.print(_table(table.headings, rows))
  console.print(table.caption, soft_wrap=True)


def _console() -> Console:
  # Wider than a terminal, so that no name is cut short or split.
  return Console(markup=False, highlight=False, emoji=False, width=200)


def _table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
  columns = (Column(heading, overflow="fold") for heading in headings)  # No name is truncated.
  table = Table(*columns, box=box.SIMPLE, pad_edge=False)
  for row in rows:
    table.add_row(*map(str, row))
  return table
