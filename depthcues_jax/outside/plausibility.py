"""Detects predictions that follow another convention than the stated one.

A low score is no evidence of that. Predictions are implausible only if their magnitude is far from
the labels', or if another interpretation of them agrees with the labels significantly better than
both chance and the stated one. Agreement is a correlation, from −1 to 1.

Each `diagnose_` function returns the cause and its fix, or None.
"""

import math
from collections.abc import Mapping

import numpy as np

from depthcues_jax.answers import Coordinates
from depthcues_jax.outside.formats import PredictionFormat

_MIN_AGREEMENT = 0.4  # 70% accuracy on balanced binary labels.
_MIN_IMPROVEMENT = 0.15  # In Fisher's z. Near an agreement of 1, a quarter less disagreement.
_MIN_Z_SCORE = 3.1  # One-sided p < 0.001.
_MIN_RESCALED_AGREEMENT = 0.85  # A weak model with poor calibration gains from rescaling too.
_MAX_COORDINATE = 3.0  # In image sides from the centre. The probes' outputs end at 1.5.


def compute_correlation(predictions: np.ndarray, labels: np.ndarray) -> float:
  """Pearson's correlation of values [N], or 0 if either side is constant."""
  is_defined = len(labels) and np.ptp(predictions) and np.ptp(labels)
  return float(np.corrcoef(predictions, labels)[0, 1]) if is_defined else 0


def _compute_concordance(predictions: np.ndarray, labels: np.ndarray) -> float:
  """Lin's concordance correlation of values [N, C], which a shift lowers, unlike Pearson's."""
  covariance = np.mean((predictions - predictions.mean(0)) * (labels - labels.mean(0)))
  denominator = np.mean(np.square(predictions - labels)) + 2 * covariance
  return float(2 * covariance / denominator) if denominator > 0 else 0


def _match_quantiles(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
  """Scales and shifts each column of [N, C] to the labels' median and interdecile range."""
  source, target = (np.quantile(x, [0.1, 0.5, 0.9], axis=0) for x in (predictions, labels))
  spread = np.ptp(source, axis=0)
  scale = np.ptp(target, axis=0) / np.where(spread > 0, spread, np.inf)
  return (predictions - source[1]) * scale + target[1]


def is_informative(agreement: float, sample_count: int) -> bool:
  """Under independence, a correlation has a variance of 1 / (`sample_count` − 1)."""
  return agreement > _MIN_AGREEMENT and agreement**2 * (sample_count - 1) > _MIN_Z_SCORE**2


def select_interpretation(
  stated: float, alternatives: Mapping[str, float], sample_count: int
) -> str | None:
  """Returns the diagnosis whose agreement is significantly the best, unless that is `stated`.

  `alternatives` has the agreement under each diagnosis, with the more common mistakes first.
  """
  best, diagnosis = stated, None
  for description, agreement in alternatives.items():
    before, after = np.arctanh(np.clip([best, agreement], -0.9999, 0.9999))
    margin = max(_MIN_IMPROVEMENT, _MIN_Z_SCORE * math.sqrt(2 / max(sample_count, 1)))
    if is_informative(agreement, sample_count) and after - before > margin:
      best, diagnosis = agreement, description
  return diagnosis and (
    f"Its correlation with the labels is {stated:.2f} as stated, but {best:.2f} with {diagnosis}"
  )


def diagnose_choices(logits: np.ndarray, labels: np.ndarray) -> str | None:
  """`logits` [N] are -1, 0 or 1, and `labels` are 0 or 1."""
  agreement = compute_correlation(logits, labels)
  diagnosis = "0 and 1 swapped. Swap them in the file; the exported val split shows their meaning."
  return select_interpretation(agreement, {diagnosis: -agreement}, len(labels))


def diagnose_coordinates(
  predictions: np.ndarray, labels: np.ndarray, answer: Coordinates, form: PredictionFormat
) -> str | None:
  """`predictions` and `labels` are [N, 2], in the targets' coordinates."""
  magnitude, expected = (np.median(np.abs(each).max(axis=1)) for each in (predictions, labels))
  if magnitude > _MAX_COORDINATE * max(expected, 1):
    return (
      f"Its median coordinate is {magnitude:.3g} image sides, and the labels' is {expected:.2g}."
      " Set coordinates=pixels if it is in pixels, or else convert it to image sides."
    )
  if form.coordinates and np.median(np.abs(predictions + answer.center).max(axis=1)) < 0.02:
    return (
      f"With coordinates={form.coordinates}, most answers are at the image's top left corner."
      " Leave coordinates out, or set it to normalized for values from 0 to 1."
    )
  first, second = answer.answer_columns
  if form.coordinates:
    origin = "the origin at the image's centre. Leave coordinates out."
  else:
    origin = "the origin at the image's top left corner. Set coordinates=normalized."
  offset = answer.center if form.coordinates else 0  # Which was subtracted from the file's values.
  interpretations = {
    origin: predictions + np.multiply(answer.center, 1 if form.coordinates else -1),
    f"{first} and {second} swapped. Swap the two columns.": predictions[:, ::-1],
    f"{second} negated. Make y point down.": predictions * [[1, -1]],
    f"{first} negated. Make x point right and y point down.": predictions * [[-1, 1]],
    "both columns negated. Make x point right and y point down.": -predictions,
    f"{first} subtracted from {second}. Give the change, and not the end point.": np.stack(
      [predictions[:, 0], np.diff(predictions + offset)[:, 0]], 1
    ),
  }

  def compare(values: np.ndarray) -> float:  # Clipped, so that no single outlier decides.
    return _compute_concordance(np.clip(values, -1, 1), np.clip(labels, -1, 1))

  alternatives = {diagnosis: compare(values) for diagnosis, values in interpretations.items()}
  if (agreement := compare(_match_quantiles(predictions, labels))) > _MIN_RESCALED_AGREEMENT:
    rescaled = (
      "each column rescaled. It may be in another unit, such as percent, degrees, a 0 to 1000 grid"
      " or the pixels of a resized image. Convert it to image sides."
    )
    alternatives[rescaled] = agreement
  return select_interpretation(compare(predictions), alternatives, len(labels))
