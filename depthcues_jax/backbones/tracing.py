"""Calls a backbone's `apply` under `jax.jit`, and checks the shapes that it returns."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from depthcues_jax.backbones.architecture import Grids, is_aligned
from depthcues_jax.numerics import precision_for
from tfds_builders.errors import InputError

Apply = Callable[[Any, jax.Array, tuple[int, ...]], Mapping[int, jax.Array]]


@dataclasses.dataclass(frozen=True)
class KeyedApply:
  """A user's function, whose attributes or globals may have changed since it was last traced."""

  function: Apply
  program_digest: str

  def __call__(self, params: Any, images: jax.Array, layers: tuple[int, ...]) -> Any:
    return self.function(params, images, layers)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def forward(
  apply: Apply, layers: tuple[int, ...], dtype: str, params: Any, images: jax.Array
) -> Grids:
  """Calls `apply` at the precision that `dtype` stands for, and checks what it returns."""
  return _compute_grids(apply, layers, dtype, params, images)


def create_user_forward() -> Any:
  """Returns a `forward` with an empty trace cache, which also checks each grid's axis order."""

  def forward(*arguments: Any) -> Grids:  # The lowered text has this name, and identifies results.
    grids = _compute_grids(*arguments)
    for layer, grid in grids.items():
      _check_axes(layer, list(grid.shape), list(arguments[-1].shape))
    return grids

  return jax.jit(forward, static_argnums=(0, 1, 2))


def _compute_grids(
  apply: Apply, layers: tuple[int, ...], dtype: str, params: Any, images: jax.Array
) -> Grids:
  with precision_for(dtype):
    grids = apply(params, images, layers)
  if not isinstance(grids, Mapping) or any(jnp.ndim(grids.get(layer, 0)) != 4 for layer in layers):
    raise InputError(
      f"A backbone must return {{layer: [B, h, w, C]}} for the layers {list(layers)},"
      f" but this one returned {jax.tree.map(lambda grid: list(jnp.shape(grid)), grids)}."
    )
  return {layer: grids[layer] for layer in layers}


def _check_axes(layer: int, shape: list[int], batch_shape: list[int]) -> None:
  image_shape = batch_shape[1:3]
  is_channels_first = is_aligned(shape[2:], image_shape) and not is_aligned(shape[1:3], image_shape)
  is_sequence = min(shape[1:3]) == 1 < max(shape[1:3]) and image_shape[0] == image_shape[1]
  if is_channels_first or is_sequence or shape[0] != batch_shape[0]:
    advice = " It is a sequence: reshape its patch tokens to a grid." * is_sequence
    if is_channels_first:
      advice = " It is channels-first: return grid.transpose(0, 2, 3, 1)."
    raise InputError(
      f"A backbone must return [B, h, w, C], but layer {layer} has the shape {shape} for images of"
      f" {batch_shape}.{advice}"
    )
