"""Grades a directory of depth maps, one an image, against dense targets or pairs of points."""

import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from depthcues_jax import hardware
from depthcues_jax.answers import Answer, Graded, Measures
from depthcues_jax.data import Split
from depthcues_jax.outside import coverage, map_files, map_names, map_plausibility, map_sampling
from depthcues_jax.outside.formats import PredictionFormat, parse_crop
from depthcues_jax.outside.map_files import BadMapError
from depthcues_jax.progress import progress_bar
from tfds_builders.builder import TaskBuilder
from tfds_builders.images import image_size


def grade_dense(
  directory: pathlib.Path, form: PredictionFormat, answer: Answer, split: Split
) -> tuple[Graded, str | None]:
  """Also returns the diagnosis, if the maps are implausible."""
  sample = _select_sample(split, map_plausibility.DENSE_SAMPLE_SIZE)

  def grade(index: int, stem: str, values: np.ndarray) -> Any:
    if values.dtype.kind != "f" and not (form.scale or form.align):
      raise BadMapError("holds whole numbers, so it needs a scale (1000 for millimetres)")
    crop = parse_crop(form.covers or map_sampling.infer_covers(stem, *values.shape))
    (target,) = split.labels[split.positions[index]]
    target = target * map_sampling.locate_target(crop, len(target))[2]  # 0 is not scored.
    resized = map_sampling.resize_to_target(values, crop, len(target))
    if nan_count := np.count_nonzero(np.isnan(resized) & (target > 0)):
      raise BadMapError(f"has NaN at {nan_count:,} scored pixel(s)")
    with np.errstate(over="ignore", invalid="ignore"):
      metres = map_sampling.convert_to_metres(resized, target, form).astype(np.float32)
    measures = jax.device_get(_measure_maps(answer, metres[None], target[None]))
    if not np.isfinite(list(measures.values())).all():
      raise BadMapError("has values so large that their errors overflow")
    summary = index in sample and map_plausibility.summarize_dense(values, crop, target, form)
    return measures, summary

  measures, summaries = zip(*_process_maps(directory, form, split, grade), strict=True)
  graded = Graded(None, jax.tree.map(lambda *values: np.concatenate(values), *measures))
  return graded, map_plausibility.diagnose_dense([summaries[index] for index in sample], form)


def grade_pairs(
  directory: pathlib.Path,
  form: PredictionFormat,
  answer: Answer,
  split: Split,
  builder: TaskBuilder,
) -> tuple[Graded, str | None]:
  """Also returns the diagnosis, if the maps are implausible."""
  instances = builder.instances[split.name]
  sample = _select_sample(split, map_plausibility.PAIR_SAMPLE_SIZE)

  def grade(index: int, stem: str, values: np.ndarray) -> Any:
    pairs = [instances[position] for position in split.positions[index]]
    image = pairs[0].image
    frames = [pair.frame or image_size(builder.read_image(image), image) for pair in pairs]
    points = (np.array([pair.points for pair in pairs]) + 0.5) / np.array(frames)[:, None]
    signs = form.depth_sign * _compare_points(values, points)
    if np.isnan(signs).any():
      raise BadMapError("has NaN at a scored point")
    summary = index in sample and map_plausibility.summarize_pairs(values, points, frames[0], form)
    return signs, summary

  map_signs, summaries = zip(*_process_maps(directory, form, split, grade), strict=True)
  signs = np.empty(len(split), np.float32)
  signs[np.concatenate(split.positions)] = np.concatenate(map_signs) + 0.0  # A tie is never -0.
  labels = split.labels[np.concatenate([split.positions[index] for index in sample])]
  diagnosis = map_plausibility.diagnose_pairs([summaries[index] for index in sample], labels, form)
  return Graded(signs, jax.device_get(answer.measure(signs, split.labels))), diagnosis


@functools.partial(jax.jit, static_argnums=0)
def _measure_maps(answer: Answer, maps: jax.Array, targets: jax.Array) -> Measures:
  return answer.measure(maps, targets)


def _compare_points(values: np.ndarray, points: np.ndarray) -> np.ndarray:
  """Returns the sign of the value at A less that at B. `points` [P, 2, 2] range from 0 to 1."""
  pixels = points * values.shape - 0.5
  a, b = np.transpose([map_sampling.interpolate(values, *pair.T).diagonal() for pair in pixels])
  return np.select([a > b, a < b, a == b], [1, -1, 0], np.nan)


def _select_sample(split: Split, max_count: int) -> Sequence[int]:
  """Returns the indices of at most `max_count` evenly spaced images."""
  return range(0, len(split.positions), -(-len(split.positions) // max_count))


def _process_maps(
  directory: pathlib.Path,
  form: PredictionFormat,
  split: Split,
  function: Callable[[int, str, np.ndarray], Any],
) -> list[Any]:
  """Calls `function` with each image's index, and its map's file stem and values."""
  files = map_names.find_maps(directory, [split.images[each[0]] for each in split.positions])

  def process_map(index: int) -> Any:
    try:
      values = map_files.read_map(files[index])
      return function(index, files[index].stem, values.T if form.transpose else values)
    except BadMapError as error:
      return BadMapError(f"{files[index].name} {error}")

  results, indices = [], range(len(files))
  with progress_bar(f"{directory.name}: depth maps", len(files), "images") as bar:
    for result in hardware.map_ahead(process_map, indices, hardware.core_count(), ahead=16):
      results.append(result)
      bar.update()
  faults = {"bad map(s)": [str(each) for each in results if isinstance(each, BadMapError)]}
  coverage.refuse_faults(directory, faults, map_files.DESCRIPTION)
  return results
