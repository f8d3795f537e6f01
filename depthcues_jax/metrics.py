"""The benchmark's metrics, as pure functions that work under `jit`.

Those that reduce take an optional boolean `mask` [N], which is false on padding. Whatever the
padding holds, NaN included, has no effect. With no example at all, the result is NaN.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from tfds_builders.nyuv2 import MAX_DEPTH

__all__ = [
  "accuracy",
  "depth_abs_rel",
  "depth_delta",
  "depth_rmse",
  "horizon_error",
  "masked_mean",
  "misclassified",
  "misordered",
  "threshold_accuracy",
  "valid_depth",
  "vanishing_point_error",
  "whdr",
]


def masked_mean(values: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
  """The mean of `values` [N] over the examples that `mask` keeps, in float32."""
  keep = None if mask is None else jnp.asarray(mask, bool)
  return jnp.mean(jnp.asarray(values, jnp.float32), where=keep)


def misclassified(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
  """True where (logit > 0) differs from the label, which is 0 or 1, or the logit is NaN."""
  logits, labels = _same_shape(logits, labels)
  return ((logits > 0) != (labels == 1)) | jnp.isnan(logits)


def accuracy(logits: ArrayLike, labels: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
  """The percentage of examples for which (logit > 0) equals the label."""
  return 100 * masked_mean(~misclassified(logits, labels), mask)


def horizon_error(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
  """The larger of the gaps between two horizons at the image's two edges, in image heights.

  Args:
    predictions: [N, 2], each a height at the left edge and its change towards the right edge.
    targets: The same for the true horizons.

  Returns:
    The error of each example, [N].
  """
  offset, slope = jnp.unstack(jnp.subtract(*_same_shape(predictions, targets)), axis=-1)
  return jnp.maximum(jnp.abs(offset), jnp.abs(offset + slope))


def vanishing_point_error(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
  """The Euclidean distance [N] between points [N, 2] whose units are the image's sides."""
  return jnp.linalg.norm(jnp.subtract(*_same_shape(predictions, targets)), axis=-1)


def threshold_accuracy(
  errors: ArrayLike, threshold: ArrayLike, mask: ArrayLike | None = None
) -> jax.Array:
  """The percentage of `errors` [N] that are strictly below `threshold`."""
  return 100 * masked_mean(jnp.asarray(errors) < threshold, mask)


def misordered(differences: ArrayLike, labels: ArrayLike) -> jax.Array:
  """True unless the difference is positive where the label is 1, or negative where it is 0."""
  differences, labels = _same_shape(differences, labels)
  return ~jnp.where(labels == 1, differences > 0, differences < 0)


def whdr(
  differences: ArrayLike,
  labels: ArrayLike,
  weights: ArrayLike | None = None,
  mask: ArrayLike | None = None,
) -> jax.Array:
  """The weighted percentage of point pairs in the wrong order. A tie is in the wrong order.

  Args:
    differences: [N], each the predicted depth of point A less that of B, or a logit.
    labels: [N], 1 where A is farther and 0 where B is.
    weights: [N], by default all alike.
    mask: [N], false on padding.
  """
  wrong = misordered(differences, labels)
  wrong, weights = _same_shape(wrong, jnp.ones(wrong.shape) if weights is None else weights)
  return 100 * masked_mean(wrong * weights, mask) / masked_mean(weights, mask)


def valid_depth(targets: ArrayLike) -> jax.Array:
  """True for depths above 0 and up to 10 metres. Other pixels take no part in a depth metric."""
  return jnp.greater(targets, 0) & jnp.less_equal(targets, MAX_DEPTH)


def depth_delta(predictions: ArrayLike, targets: ArrayLike, power: int = 1) -> jax.Array:
  """The percentage [N] of each map's valid pixels with max(p/t, t/p) below 1.25 ** `power`.

  Maps are [N, H, W], in metres. One without a valid pixel scores 0.
  """
  predictions, targets = _depth_maps(predictions, targets)
  ratios = jnp.maximum(predictions / targets, targets / predictions)
  return 100 * _mean_over_valid((predictions > 0) & (ratios < 1.25**power), targets)


def depth_rmse(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
  """The root mean squared error [N] over each map's valid pixels, or 0 if it has none.

  The benchmark's RMSE is the mean of these roots.
  """
  predictions, targets = _depth_maps(predictions, targets)
  return jnp.sqrt(_mean_over_valid(jnp.square(predictions - targets), targets))


def depth_abs_rel(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
  """The mean [N] of |p − t| / t over each map's valid pixels, or 0 if it has none."""
  predictions, targets = _depth_maps(predictions, targets)
  divisors = jnp.where(valid_depth(targets), targets, 1)  # Keeps the gradient finite at holes.
  return _mean_over_valid(jnp.abs(predictions - targets) / divisors, targets)


def _depth_maps(predictions: ArrayLike, targets: ArrayLike) -> tuple[jax.Array, jax.Array]:
  return _same_shape(jnp.asarray(predictions, jnp.float32), jnp.asarray(targets, jnp.float32))


def _mean_over_valid(values: jax.Array, targets: jax.Array) -> jax.Array:
  valid = valid_depth(targets)
  return values.sum((-2, -1), where=valid) / jnp.maximum(valid.sum((-2, -1)), 1)


def _same_shape(predictions: ArrayLike, targets: ArrayLike) -> tuple[jax.Array, jax.Array]:
  """Refuses to broadcast, which would silently compare [N, 1] with [N] pair by pair."""
  predictions, targets = jnp.asarray(predictions), jnp.asarray(targets)
  if predictions.shape != targets.shape:
    raise ValueError(f"Predictions are {predictions.shape}, but targets are {targets.shape}.")
  return predictions, targets
