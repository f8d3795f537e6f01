"""Applies the tests of `plausibility` to a sample of depth maps."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from depthcues_jax.outside import map_sampling, plausibility
from depthcues_jax.outside.formats import CENTER_CROP, Crop, PredictionFormat, parse_crop

DENSE_SAMPLE_SIZE, PAIR_SAMPLE_SIZE = 64, 1_000  # Images, evenly spaced over the split.
_GRID_SIZE = 28
# Depth is smooth, so a map's pixels are worth few independent samples. The extra ones let a nearly
# perfect correlation, of 0.98, be significant for a single map.
_SAMPLES_PER_MAP, _EXTRA_SAMPLES = 4, 7
# Limits on the ratio of predicted to true depth: for any map, and for maps in the right order.
_MAX_RATIO, _MAX_INFORMATIVE_RATIO = 30, 5
_STATED = "stated"


class DenseSummary(NamedTuple):
  agreements: dict[str, float]  # Rank correlations with the target, by interpretation.
  depth_ratio: float  # The median of |predicted / true depth|; NaN if no value is usable.
  negative_share: float  # Of the values, after division by `scale`.


class PairSummary(NamedTuple):
  signs: dict[str, np.ndarray]  # Of depth A less depth B, by interpretation.
  is_shape_transposed: bool | None  # None if the image is nearly square.


def summarize_dense(
  values: np.ndarray, crop: Crop, target: np.ndarray, form: PredictionFormat
) -> DenseSummary:
  """Compares every interpretation with `target` on the same coarse grid of valid pixels."""
  views = {name: (view, crop) for name, view in _get_orientations(values, form).items()}
  for covers in ("frame", "square", "eigen", CENTER_CROP):
    views[f"the maps as another crop. Set covers={covers}."] = values, parse_crop(covers)
  stride = max(len(target) // _GRID_SIZE, 1)
  samples, is_valid = {}, target[::stride, ::stride] > 0
  for name, (view, view_crop) in views.items():
    rows, columns, is_covered = map_sampling.locate_target(view_crop, len(target), stride)
    rows = ((rows + 0.5) * view.shape[0] / view_crop.shape[0]).astype(int)
    columns = ((columns + 0.5) * view.shape[1] / view_crop.shape[1]).astype(int)
    samples[name] = view[rows[:, None], columns].astype(float)
    is_valid &= is_covered & ~np.isnan(samples[name])
  depths = target[::stride, ::stride][is_valid]
  depth_ranks = _compute_ranks(depths)
  agreements = {
    name: form.depth_sign
    * plausibility.compute_correlation(_compute_ranks(x[is_valid]), depth_ranks)
    for name, x in samples.items()
  }
  scaled = samples[_STATED][is_valid] / (form.scale or 1)
  if not (is_usable := np.isfinite(scaled) & (scaled != 0)).any():
    return DenseSummary(agreements, math.nan, 0)
  ratios = np.abs(scaled[is_usable]) ** (-1 if form.inverse else 1) / depths[is_usable]
  return DenseSummary(agreements, float(np.median(ratios)), float(np.mean(scaled[is_usable] < 0)))


def diagnose_dense(summaries: Sequence[DenseSummary], form: PredictionFormat) -> str | None:
  names = summaries[0].agreements
  agreements = {name: float(np.mean([x.agreements[name] for x in summaries])) for name in names}
  stated, sample_count = agreements[_STATED], _SAMPLES_PER_MAP * len(summaries) + _EXTRA_SAMPLES
  is_negative = np.mean([x.negative_share for x in summaries]) > 0.9
  if is_negative and (not form.align or plausibility.is_informative(-stated, sample_count)):
    return f"Its depths are negative. Set scale={-(form.scale or 1):g} if it holds negative z."
  diagnosis = _diagnose_order(agreements, sample_count, form)
  ratios = [x.depth_ratio for x in summaries if 0 < x.depth_ratio < math.inf]
  if diagnosis or form.align or not ratios:
    return diagnosis
  return _diagnose_unit(ratios, plausibility.is_informative(stated, sample_count), form)


def summarize_pairs(
  values: np.ndarray, points: np.ndarray, image_shape: Sequence[int], form: PredictionFormat
) -> PairSummary:
  """`points` [P, 2, 2] has each pair's rows and columns, from 0 to 1."""
  signs = {}
  for name, view in _get_orientations(values, form).items():
    indices = np.clip(points * view.shape, 0, np.subtract(view.shape, 1)).astype(int)
    a, b = view[indices[..., 0], indices[..., 1]].T
    signs[name] = form.depth_sign * ((a > b).astype(float) - (a < b))
  aspect = image_shape[1] / image_shape[0]
  is_transposed = math.isclose(values.shape[0] / values.shape[1], aspect, rel_tol=0.1)
  return PairSummary(signs, None if math.isclose(aspect, 1, rel_tol=0.15) else is_transposed)


def diagnose_pairs(
  summaries: Sequence[PairSummary], labels: np.ndarray, form: PredictionFormat
) -> str | None:
  """`labels` has those of the summaries' pairs, in the same order."""
  shapes = [x.is_shape_transposed for x in summaries if x.is_shape_transposed is not None]
  if shapes and np.mean(shapes) > 0.9:
    return f"Its maps have the transposed shapes of their images. {_get_transpose_fix(form)}"
  agreements = {
    name: plausibility.compute_correlation(
      np.concatenate([x.signs[name] for x in summaries]), labels
    )
    for name in summaries[0].signs
  }
  return _diagnose_order(agreements, len(labels), form)


def _diagnose_unit(
  ratios: Sequence[float], is_informative: bool, form: PredictionFormat
) -> str | None:
  limit = _MAX_INFORMATIVE_RATIO if is_informative else _MAX_RATIO
  outliers = [ratio for ratio in ratios if not 1 / limit < ratio < limit]
  extreme_count = sum(not 1 / _MAX_RATIO < ratio < _MAX_RATIO for ratio in ratios)
  # The second test detects a directory that mixes units.
  if len(outliers) <= len(ratios) / 2 and extreme_count <= len(ratios) / 10:
    return None
  ratio = float(np.median(outliers))
  scale = (form.scale or 1) * ratio ** (-1 if form.inverse else 1)
  return (
    f"In {len(outliers)} of {len(ratios)} sampled maps, depths are about {ratio:.3g} times the true"
    f" depths in metres. Set scale={np.sign(scale) * 10 ** np.log10(abs(scale)).round():g} if that"
    " is the unit of every map, or align if it holds relative depth."
  )


def _diagnose_order(
  agreements: Mapping[str, float], sample_count: int, form: PredictionFormat
) -> str | None:
  fix = (
    "Leave inverse out" if form.inverse else "Set inverse if it holds inverse depth or disparity"
  )
  stated = agreements[_STATED]
  # Magnitudes, because a map can be both misoriented and inverse.
  geometries = {name: abs(value) for name, value in agreements.items() if name != _STATED}
  if diagnosis := plausibility.select_interpretation(abs(stated), geometries, sample_count):
    return diagnosis
  reversal = {f"near and far swapped. {fix}.": -stated}
  return plausibility.select_interpretation(stated, reversal, sample_count)


def _get_orientations(values: np.ndarray, form: PredictionFormat) -> dict[str, np.ndarray]:
  """Returns views of a map, by the diagnosis that each would confirm."""
  return {
    _STATED: values,
    f"the maps transposed. {_get_transpose_fix(form)}": values.T,
    "the maps flipped vertically. Store the top row first.": values[::-1],
    "the maps flipped horizontally. Store the left column first.": values[:, ::-1],
  }


def _get_transpose_fix(form: PredictionFormat) -> str:
  return "Leave transpose out." if form.transpose else "Set transpose."


def _compute_ranks(values: np.ndarray) -> np.ndarray:
  """Equal values share their mean rank."""
  ordered = np.sort(values)
  return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2
