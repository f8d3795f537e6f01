"""Finds each seed's predictions: a CSV file, or a directory of depth maps."""

import pathlib
import re

from depthcues_jax.outside import coverage, map_files
from depthcues_jax.progress import say
from depthcues_jax.tasks import Task
from tfds_builders.errors import InputError, first_few

_SEED_NAME = re.compile(r"seed[-_ ]?([0-9]+)(\.csv)?", re.IGNORECASE)
_CANDIDATE_SUFFIXES = (".csv", ".tsv", *map_files.SUFFIXES)


def find_seed_paths(path: pathlib.Path, task: Task) -> dict[int, pathlib.Path]:
  """Finds the `seed_N.csv` files or `seed_N` directories in `path`, or else returns `path` itself.

  No other entry that could hold predictions is skipped without an error or a message.
  """
  if not path.exists():
    raise InputError(f"The predictions {path} do not exist.")
  if not (path.is_dir() or path.is_file()):
    raise InputError(f"{path} is neither a regular file nor a directory.")
  entries = sorted(path.glob("[!.]*"))
  seeds = {entry: seed for entry in entries if (seed := _parse_seed(entry)) is not None}
  directories = {entry: seed for entry, seed in seeds.items() if task.takes_maps and entry.is_dir()}
  files = {entry: seed for entry, seed in seeds.items() if not entry.is_dir()}
  map_count = sum(entry.suffix.lower() in map_files.SUFFIXES for entry in entries)
  # A few images beside CSV files are taken for plots, and more for depth maps.
  prefers_maps = task.answer.dense or (task.takes_maps and map_count > len(files))
  if not (selected := directories or ({} if prefers_maps else files)):
    if files and map_count:
      say(f"Scoring the depth maps in {path}, and not {first_few([x.name for x in files])}.")
    return {_parse_seed(path) or 0: path}

  # A run writes seed_N.csv, with the scores of the maps, beside each seed_N directory.
  score_files = [entry for entry, seed in files.items() if seed in directories.values()]
  skipped = [entry for entry in entries if entry not in selected and entry not in score_files]
  faults = {
    "name(s) with a repeated seed": [
      entry.name for entry, seed in selected.items() if list(selected.values()).count(seed) > 1
    ],
    "seed name(s) of another form": [
      entry.name for entry in skipped if re.match(r"seed(?![a-z])", entry.name, re.IGNORECASE)
    ],
  }
  expected = "seed_N directory" if directories else "seed_N.csv file"
  coverage.refuse_faults(path, faults, f"Keep one {expected} for each seed, and move the rest.")
  if names := [x.name for x in skipped if x.is_dir() or x.suffix.lower() in _CANDIDATE_SUFFIXES]:
    say(f"Scoring each {expected} in {path}, and not {first_few(names)}.")
  return dict(sorted((seed, entry) for entry, seed in selected.items()))


def _parse_seed(path: pathlib.Path) -> int | None:
  match = _SEED_NAME.fullmatch(path.name)
  return int(match[1]) if match and bool(match[2]) != path.is_dir() else None
