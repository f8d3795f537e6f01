"""The loss of the depth probe: a scale-invariant term, and one that matches gradients."""

import jax
import jax.numpy as jnp

from depthcues_jax.metrics import valid_depth

_STRIDES = (1, 2, 4, 6)


def depth_loss(predictions: jax.Array, targets: jax.Array, protocol: str) -> jax.Array:
  """Pools the valid pixels of a whole batch [B, H, W]. With none, it is 0."""
  valid = valid_depth(targets)
  ratios = (predictions + 1e-3) / (jnp.where(valid, targets, 1) + 1e-3)
  log_errors = jnp.where(valid, jnp.log(ratios), 0)
  # The authors' code slices the batch axis where it means the rows and columns.
  axes = (0,) if protocol == "released" else (1, 2)
  gradients = sum(_gradient_term(log_errors, valid, stride, axes) for stride in _STRIDES)
  return 10 * _scale_invariant_term(log_errors, valid) + 0.5 * gradients


def _scale_invariant_term(log_errors: jax.Array, valid: jax.Array) -> jax.Array:
  count = jnp.maximum(valid.sum(), 1)
  variance = jnp.square(log_errors).sum() / count - 0.85 * jnp.square(log_errors.sum() / count)
  positive = variance > 0  # The root has no gradient at 0.
  return positive * jnp.sqrt(jnp.where(positive, variance, 1))


def _gradient_term(
  log_errors: jax.Array, valid: jax.Array, stride: int, axes: tuple[int, ...]
) -> jax.Array:
  """Subsamples `axes`, then compares pixels that lie two apart along each of them."""
  kept = tuple(slice(None, None, stride if axis in axes else 1) for axis in range(3))
  log_errors, valid = log_errors[kept], valid[kept]
  total = jnp.zeros(())
  for axis in axes:
    first, second = ((slice(None),) * axis + (part,) for part in (slice(-2), slice(2, None)))
    total += jnp.abs(log_errors[first] - log_errors[second]).sum(where=valid[first] & valid[second])
  return total / jnp.maximum(valid.sum(), 1)
