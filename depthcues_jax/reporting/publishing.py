"""Writes the page, the figures and the tables of some rankings to a folder."""

import base64
import contextlib
import json
import pathlib
from collections.abc import Collection, Sequence
from typing import Any

from depthcues_jax import legacy_files
from depthcues_jax.hashing import digest
from depthcues_jax.manifest import STATE_DIRECTORY, Manifest, lock_directory
from depthcues_jax.progress import say
from depthcues_jax.reporting import comparisons, tables
from depthcues_jax.reporting.analyses import FEWEST_MODELS, correlations
from depthcues_jax.reporting.standings import Ranking, rank
from depthcues_jax.summary import SYNTHETIC_NOTICE
from depthcues_jax.tasks import TASKS
from depthcues_jax.workdir import Workdir
from tfds_builders.errors import InputError

# The digest of a report's results, and its files. Modification times do not survive a copy.
_REPORT_INDEX = f"{STATE_DIRECTORY}/report-index.txt"
# The score table has these keys of a result. The page lists all the others below it.
_TABLE_KEYS = {"backbone", "task", "protocol", "metric", "mean", "std", "interval", "settings"}


def is_current(workdir: Workdir) -> bool:
  """Whether the workdir's report is of its present results, and has all of its files."""
  if not (results := workdir.results()):
    return True
  with contextlib.suppress(FileNotFoundError, ValueError):
    results_digest, *names = (workdir.path / _REPORT_INDEX).read_text().split()
    return results_digest == digest(results) and all((workdir.path / x).exists() for x in names)
  return False


def check_report_writable(output_directory: pathlib.Path, *, has_curves: bool) -> None:
  """Checks the files that are known before the results are. `has_curves` is true for probes."""
  charts = ("scores", "training", "losses") if has_curves else ("scores",)
  names = ["report.html", *(f"figures/{name}.pdf" for name in charts)]
  _get_report_manifest(output_directory).check_writable(names)


def report_on(workdir: Workdir) -> None:
  """A run's results are saved by now, and must not be lost to a fault in their report."""
  try:
    with lock_directory(workdir.path):
      files = _render_report(rank([workdir]))
      files[_REPORT_INDEX] = "\n".join([digest(workdir.results()), *files]).encode()
      _get_report_manifest(workdir.path).write_files(files, delete_others=True)
  except (InputError, OSError) as error:
    say(f"The results are saved, but report.html was not written. {error}")


def write_leaderboard(rankings: Sequence[Ranking], output_directory: pathlib.Path) -> None:
  """Writes the tables and the report, or nothing if any of their files is refused."""
  report_files, report = _render_report(rankings), _get_report_manifest(output_directory)
  table_files = _render_tables(rankings)
  with lock_directory(output_directory):
    report.check_writable(reversed(report_files))  # So that a refusal names the page first.
    Manifest(output_directory, "tables", legacy_files.find_table_files).write_files(table_files)
    report.write_files(report_files, delete_others=True)


def _get_report_manifest(output_directory: pathlib.Path) -> Manifest:
  return Manifest(output_directory, "report", legacy_files.find_report_files)


def _render_report(rankings: Sequence[Ranking]) -> dict[str, bytes]:
  import jinja2

  from depthcues_jax.reporting import figures  # Matplotlib is slow to import.

  files, sections = {}, []
  for number, ranking in enumerate(rankings, start=1):
    charts = list(figures.charts(ranking))
    for chart in charts:
      files[f"figures/{chart.name}{f'-{number}' * (number > 1)}.pdf"] = chart.pdf
    tuning = tables.of_comparisons(comparisons.of_ranking(ranking))
    sections.append(
      {"ranking": ranking, "table": tables.scores(ranking), "tuning": tuning, "charts": charts}
    )
  loader = jinja2.PackageLoader("depthcues_jax.reporting", ".")
  templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
  templates.filters |= {
    "base64": lambda content: base64.b64encode(content).decode(),
    "pretty": _pretty,
    "omit_table_keys": lambda result: {k: x for k, x in result.items() if k not in _TABLE_KEYS},
  }
  page = templates.get_template("report.html").render(
    sections=sections, tasks=TASKS, fewest_models=FEWEST_MODELS, synthetic_notice=SYNTHETIC_NOTICE
  )
  return files | {"report.html": _encode_text(page)}


def _render_tables(rankings: Sequence[Ranking]) -> dict[str, bytes]:
  found = [table for ranking in rankings for table in all_tables(ranking)]
  return {
    "leaderboard.md": _encode_text("\n".join(map(tables.markdown, found))),
    "leaderboard.tex": _encode_text("\n".join(map(tables.latex, found))),
    "leaderboard.csv": _encode_text(tables.spreadsheet(tables.records(rankings)), "utf-8-sig"),
  }


def all_tables(ranking: Ranking) -> list[tables.Table]:
  analysed = [tables.of_correlations(each, ranking) for each in correlations(ranking)]
  tuning = tables.of_comparisons(comparisons.of_ranking(ranking))
  return [table for table in (tables.scores(ranking), tuning, *analysed) if table.rows]


def check_comparisons_writable(workdir: Workdir) -> None:
  _get_comparisons_manifest(workdir).check_writable(["comparisons.csv"])


def write_comparisons(
  workdir: Workdir, backbones: Collection[str], tasks: Collection[str]
) -> list[comparisons.Comparison]:
  """Writes all that a workdir has to `comparisons.csv`, and gives those that were asked for."""
  found: list[comparisons.Comparison] = []
  if not (workdir.path / "adapters").exists():
    return found
  is_readable = True
  with lock_directory(workdir.path):
    for backbone, task in ((result["backbone"], result["task"]) for result in workdir.results()):
      try:
        if workdir.has_adapter(backbone) and (row := comparisons.compare(workdir, backbone, task)):
          found.append(row)
      except (InputError, OSError) as error:
        is_readable = False
        say(f"The results are saved, but {backbone} was not compared on {task}. {error}")
    # An outdated file is deleted, unless it may be the only record of a comparison.
    if found or (is_readable and (workdir.path / "comparisons.csv").exists()):
      files = (
        {"comparisons.csv": _encode_text(tables.spreadsheet(found), "utf-8-sig")} if found else {}
      )
      try:
        _get_comparisons_manifest(workdir).write_files(files, delete_others=True)
      except InputError as error:
        say(f"The results are saved, but comparisons.csv was not written. {error}")
  return [each for each in found if each["backbone"] in backbones and each["task"] in tasks]


def _get_comparisons_manifest(workdir: Workdir) -> Manifest:
  return Manifest(workdir.path, "comparisons", legacy_files.find_comparison_files)


def _pretty(facts: dict[str, Any]) -> str:
  return "\n".join(
    f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in facts.items()
  )


def _encode_text(text: str, encoding: str = "utf-8") -> bytes:
  return text.encode(encoding, "backslashreplace")  # A stored path may not be valid UTF-8.
