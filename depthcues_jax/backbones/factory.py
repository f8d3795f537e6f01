"""A user's function that makes a `Backbone`, named as package.module:factory:ARG."""

import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from depthcues_jax.backbones import pytorch
from depthcues_jax.backbones.backbone import Backbone
from tfds_builders.errors import InputError


@dataclasses.dataclass(frozen=True)
class Factory:
  make: Callable[[], Any]

  @classmethod
  def find(cls, module: str, function: str, argument: str | None) -> "Factory":
    try:
      found = getattr(importlib.import_module(module), function, None)
    except (ImportError, TypeError) as error:
      raise InputError(
        f"Cannot import {module} for the backbone {module}:{function}: {error}. It must be"
        " installed, on PYTHONPATH, or in the current folder."
      ) from error
    if not callable(found):
      raise InputError(f"The module {module} has no function {function!r}.")
    if "torch" in sys.modules:
      pytorch.share_gpu()
    return cls(found if argument is None else functools.partial(found, argument))

  def outline(self, name: str, image_size: int | None, dtype: str) -> Backbone:
    """Lets go of the weights, so that a long series of checkpoints is never in memory at once."""
    model = self._call(name).at_size(image_size)
    shapes = jax.eval_shape(lambda params: params, model.params)
    apply = model.apply if jax.tree.leaves(shapes) else functools.partial(self._blank_grids, name)
    chosen = model.dtype or (None if dtype == "auto" else dtype)
    return dataclasses.replace(model, name=name, apply=apply, params=shapes, dtype=chosen)

  def fill(self, outline: Backbone) -> Backbone:
    """Calls the factory again, since it may load every checkpoint into one module."""
    model = self._call(outline.name)
    return dataclasses.replace(outline, apply=model.apply, params=model.params)

  def download(self) -> None:
    """Only the factory knows which files it needs, so it is called."""
    self.make()

  def _blank_grids(self, name: str, params: Any, images: Any, layers: tuple[int, ...]) -> Any:
    """Stands in for an `apply` that holds its own weights, as PyTorch's does."""
    shapes = jax.eval_shape(lambda batch: self._call(name).apply(params, batch, layers), images)
    return jax.tree.map(jnp.zeros_like, shapes)

  def _call(self, name: str) -> Backbone:
    model = self.make()
    if not isinstance(model, Backbone):
      raise InputError(
        f"{name} returned a {type(model).__name__}, not a Backbone. Wrap a JAX function in"
        " Backbone(...), or a PyTorch module in Backbone.from_torch(...)."
      )
    return model
