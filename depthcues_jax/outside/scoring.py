"""Turns files of predictions into an entry of `results.json`."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from depthcues_jax import data, results
from depthcues_jax.answers import Coordinates, Graded
from depthcues_jax.hashing import digest
from depthcues_jax.outside import answer_files, depth_maps, seed_paths
from depthcues_jax.outside.formats import PredictionFormat
from depthcues_jax.settings import Settings
from depthcues_jax.tasks import Task
from tfds_builders.errors import InputError


def choices(task: Task, split: str, form: PredictionFormat, settings: Settings) -> dict[str, Any]:
  """What decides the result and is known before any file is read."""
  return {
    "protocol": settings.protocol,
    "split": split,
    "limit": settings.limit,
    "threshold": task.answer.threshold(settings),
    "image_size": (settings.image_size or task.image_size) if task.answer.dense else None,
    **form.to_settings(),
  }


def score(
  path: pathlib.Path,
  task: Task,
  split_name: str,
  form: PredictionFormat,
  settings: Settings,
  *,
  allow_implausible: bool,
) -> tuple[results.Result, data.Split, dict[int, Graded]]:
  """Scores a CSV file, a directory of depth maps, or a directory with one of either a seed."""
  sources = seed_paths.find_seed_paths(path, task)
  has_maps = any(source.is_dir() for source in sources.values())
  _check_format(path, task, form, has_maps)
  builder = data.open_builder(task, split_name, settings)
  known = choices(task, split_name, form, settings)
  size, threshold = known["image_size"], known["threshold"]
  split = data.load_split(task, builder, settings, images=False)
  split = split.at_size(size) if size else split
  _check_label_convention(task, split, builder)

  def grade(source: pathlib.Path) -> tuple[Graded, str | None]:
    if not has_maps:
      return answer_files.grade_answers(source, form, task.answer, split, builder)
    if task.answer.dense:
      return depth_maps.grade_dense(source, form, task.answer, split)
    return depth_maps.grade_pairs(source, form, task.answer, split, builder)

  graded, warnings = {}, []
  for seed, source in sources.items():
    graded[seed], diagnosis = grade(source)
    if diagnosis:
      warnings.append(f"{source} is implausible. {diagnosis}")
    if warnings and not allow_implausible:
      raise InputError(f"{warnings[0]} To score it as it is, set allow_implausible.")
  departs = {
    **dict.fromkeys(split.departures, True),
    "split": split_name != "test",
    "image size": size not in (None, task.image_size),
    "threshold": threshold != task.answer.threshold(Settings),
    "alignment": form.align,
    "crop": "crop" in known,
  }
  identity = known | {
    "predictions": _digest_predictions(graded),
    "data": digest(split.digest, split.images, split.labels),
    "synthetic": data.SYNTHETIC in split.departures,
  }
  result = {
    "backbone": settings.backbone[0],
    "task": task.name,
    "protocol": settings.protocol,
    "layer": None,
    **_compute_scores(task, graded, split, threshold),
    "validation": None,
    **results.completeness(departs),
    "warnings": warnings,
    "anomalies": data.get_anomalies([split]),
    "source": str(path),
    "settings": identity,
  }
  return result, split, graded


def _compute_scores(
  task: Task, graded: Mapping[int, Graded], split: data.Split, threshold: Any
) -> results.Result:
  """An unanswered question is wrong in the primary metric, and is left out of the others."""
  scores = results.score(task, graded, split, threshold)
  predictions = [each.predictions for each in graded.values() if each.predictions is not None]
  unanswered = sum(int(np.isnan(x.reshape(len(split), -1)[:, 0]).sum()) for x in predictions)
  if unanswered:
    by_seed = [task.answer.scores(each.measures, threshold) for each in graded.values()]
    for name in scores["secondary"]:
      scores["secondary"][name] = float(np.mean([np.nanmean(each[name]) for each in by_seed]))
  return scores | {"unanswered": unanswered}


def _digest_predictions(graded: Mapping[int, Graded]) -> str:
  """Omits `abs_rel`, so that maps scored by release 0.2.0 keep their digest."""
  return digest(
    {
      seed: each._replace(measures={k: v for k, v in each.measures.items() if k != "abs_rel"})
      for seed, each in graded.items()
    }
  )


def _check_label_convention(task: Task, split: data.Split, builder: Any) -> None:
  """A probe learns either convention, but prediction files assume that 1 means A is farther."""
  if not task.takes_maps or task.answer.dense:
    return
  if builder.farther_label is None or any("label convention" in x for x in split.departures):
    raise InputError(
      f"The label convention of {task.name} is unknown. Only DIW's own DIW_test.csv says which"
      f" point is farther. Put it in {builder.folder.path}. If it is there, its pairs do not match"
      " the pickles: move those away to use it alone."
    )


def _check_format(path: pathlib.Path, task: Task, form: PredictionFormat, has_maps: bool) -> None:
  if has_maps and not task.takes_maps:
    raise InputError(f"{path} has no seed_N.csv files. {task.name} is scored from a CSV file.")
  if not has_maps and task.answer.dense:
    raise InputError(f"{path} is a file. {task.name} is scored from a folder of depth maps.")
  if form.coordinates and not isinstance(task.answer, Coordinates):
    raise InputError(f"{task.name} is not a coordinate regression: it takes no coordinates.")
  if not has_maps and dataclasses.replace(form, coordinates=None) != PredictionFormat():
    raise InputError(
      "scale, inverse, align, covers and transpose apply to depth maps, not to a CSV file."
    )
  if (form.align or form.covers) and not task.answer.dense:
    raise InputError(
      f"{task.name} compares two depths in a whole image: it takes no align or covers."
    )
