"""Reads and grades a CSV file of answers."""

import math
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from depthcues_jax import spreadsheets
from depthcues_jax.answers import Graded
from depthcues_jax.data import Split
from depthcues_jax.outside import coverage, plausibility
from depthcues_jax.outside.formats import PredictionFormat
from tfds_builders.builder import TaskBuilder
from tfds_builders.errors import InputError
from tfds_builders.images import image_size

_WORDS = {"false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}
_MARKUP = "*_`\"'“”‘’ \t\r\n"  # Markdown and quotes, which chat models put around an answer.
_NUMBER = re.compile(r"[-+]?(\d++[.,]?\d*+|[.,]\d++)(e[-+]?\d++)?")
_ID = re.compile(r"(\d{1,18})(?:[.,]0*+)?")  # Data frames write 7 as 7.0, and some people pad it.
_LARGEST = 1e15  # Beyond it, an error's square overflows float32.


def grade_answers(
  path: pathlib.Path, form: PredictionFormat, answer: Any, split: Split, builder: TaskBuilder
) -> tuple[Graded, str | None]:
  """Also returns the diagnosis, if the answers are implausible. Unanswered predictions are NaN."""
  values = read_answers(path, answer, split.images)
  if form.coordinates == "pixels":
    sizes = np.array([image_size(builder.read_image(image), image) for image in split.images])
    values = answer.normalize_pixels(values, sizes)
  if form.coordinates:
    values = values - answer.center
  predictions = answer.from_columns(values.astype(np.float32))
  is_answered = ~np.isnan(values[:, 0])
  answered = predictions[is_answered], split.labels[is_answered]
  if answer.choices:
    diagnosis = plausibility.diagnose_choices(*answered)
  else:
    diagnosis = plausibility.diagnose_coordinates(answered[0], answered[1], answer, form)
  return Graded(predictions, jax.device_get(answer.measure(predictions, split.labels))), diagnosis


def read_answers(path: pathlib.Path, answer: Any, images: Sequence[str]) -> np.ndarray:
  """Returns the `answer_columns` [N, C] in the order of `images`, with NaN where they are empty.

  `answer` is any kind that has `choices`. No other column has an effect on the values.
  """
  columns = answer.answer_columns
  rows = spreadsheets.read_rows(path, ("id", *columns), optional=("image",))
  ids = [_normalize_id(row["id"]) for row in rows]
  image_by_id = {str(index): image for index, image in enumerate(images)}
  values = [[_parse_number(row[name], answer.choices) for name in columns] for row in rows]
  allowed = " or ".join(map(str, answer.choices)) or "a finite number"
  faults = coverage.mismatches(ids, image_by_id, "id(s)") | {
    f"answer(s) that are not {allowed}": [
      f"id {key} has {' and '.join(repr(_truncate(row[name])) for name in columns)}"
      for key, row, numbers in zip(ids, rows, values, strict=True)
      if any(map(math.isnan, numbers)) and any(row[name] for name in columns)
    ],
    "row(s) for another image": [
      f"id {key} is {image_by_id[key]}, not {_truncate(row['image'])}"
      for key, row in zip(ids, rows, strict=True)
      if key in image_by_id and not _matches_image(row, image_by_id[key])
    ],
  }
  advice = (
    f"The split needs one row for each id from 0 to {len(images) - 1}. For an unanswered question,"
    f" leave {' and '.join(columns)} empty."
  )
  coverage.refuse_faults(path, faults, advice)
  ordered = np.array(values)[np.argsort([int(key) for key in ids])]
  if np.isnan(ordered).all():
    raise InputError(f"{path} has no answers: every {' and '.join(columns)} cell is empty.")
  return ordered


def _normalize_id(cell: str) -> str:
  match = _ID.fullmatch(cell)
  return str(int(match[1])) if match else _truncate(cell) or "(empty)"


def _parse_number(cell: str, choices: tuple[float, ...]) -> float:
  """NaN for all that is not an answer. No answer has thousands, so a comma is a decimal point."""
  text = cell.lower().replace("−", "-").lstrip(_MARKUP).rstrip(f"{_MARKUP}.!。")
  if choices and text in _WORDS:
    return _WORDS[text]
  value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
  return value if (value in choices if choices else abs(value) < _LARGEST) else math.nan


def _matches_image(row: Mapping[str, str], image: str) -> bool:
  """Catches answers to another split or task. Folders and accents may have changed on the way."""

  def normalize_name(name: str) -> str:
    return re.sub(r"[^!-~]", "", pathlib.PureWindowsPath(name).stem).lower()

  stated = row.get("image")
  return not stated or normalize_name(stated) == normalize_name(image)


def _truncate(cell: str) -> str:
  return cell if len(cell) <= 80 else f"{cell[:80]}…"
