"""The backbones that a config names, and the experiments that each of them gets."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from depthcues_jax.backbones import Backbone, find_checkpoint
from depthcues_jax.backbones.independence import check_batch_independence
from depthcues_jax.backbones.loading import Loadable
from depthcues_jax.backbones.pytorch import TorchForward
from depthcues_jax.baselines import BASELINES
from depthcues_jax.experiments import Experiment, input_size
from depthcues_jax.settings import Settings
from depthcues_jax.tasks import TASKS
from depthcues_jax.tuning.side_by_side import SideBySide
from depthcues_jax.tuning.tuner import Tuner
from tfds_builders.errors import InputError


class Outline(NamedTuple):
  """A backbone that may still lack its weights, and the function that adds and checks them."""

  backbone: Backbone
  fill: Callable[[Backbone], Backbone]


def find_backbones(settings: Settings) -> list[Outline]:
  # All are found before any starts JAX, which must know whether to leave PyTorch the GPU's memory.
  models = [BASELINES[x].stand_in() if x in BASELINES else x for x in settings.backbone]
  found = {each: find_checkpoint(each) for each in models if isinstance(each, str)}
  _check_distinct([each for each in models if isinstance(each, Backbone)])

  def fill_and_check(loader: Loadable | None, outline: Backbone) -> Backbone:
    model = loader.fill(outline) if loader else outline
    if not model.is_built_in:
      _check_user_model(model, settings)
    return model

  def create_outline(entry: str | Backbone) -> Outline:
    if isinstance(entry, Backbone):
      return Outline(entry, functools.partial(fill_and_check, None))
    outline = found[entry].outline(entry, settings.image_size, settings.dtype)
    return Outline(outline, functools.partial(fill_and_check, found[entry]))

  return list(map(create_outline, models))


def _check_distinct(models: Sequence[Backbone]) -> None:
  """Checkpoints that were loaded in turn into one object would all get the last one's score."""
  candidates = [x for x in models if not x.is_built_in and not jax.tree.leaves(x.params)]
  if len(candidates) < 2:
    return
  names: dict[Any, str] = {}
  for model in candidates:
    apply, size = model.apply, model.preprocessing.size
    module_id = apply.get_module_id(size) if isinstance(apply, TorchForward) else None
    # By the program, since each may have its own lambda. A copy has no digest from an earlier call.
    key = (module_id, dataclasses.replace(model).program_digest, model.preprocessing, model.dtype)
    if (name := names.setdefault(key, model.name)) != model.name:
      raise InputError(
        f"{name} and {model.name} call the same object and have no `params`, so they would get"
        " the same features. Give each its own object, or evaluate each after loading it."
      )


def _check_user_model(model: Backbone, settings: Settings) -> None:
  """Once, at the smallest input size of the job and at the layers of all its tasks."""
  experiments = _on_its_own(model, settings.tasks, settings)
  smallest = min((each.backbone for each in experiments), key=lambda x: x.preprocessing.size)
  layers = tuple(sorted({layer for each in experiments for layer in each.layers}))
  check_batch_independence(smallest, layers, min(settings.batch_size or 2, 2))


def experiments_of(
  models: Sequence[Backbone], tasks: Sequence[str], settings: Settings
) -> list[Experiment]:
  """Of one model; or of an original, a tuned and a joined one, which share their passes."""
  if tasks and settings.tune_on and models[0].tuning_recipe:
    settings = dataclasses.replace(settings, layers=Tuner(models[0], settings).probed_layers())
  each = [_on_its_own(model, tasks, settings) for model in models]
  return each[0] if len(models) == 1 else list(map(SideBySide.of, *each))


def _on_its_own(model: Backbone, tasks: Iterable[str], settings: Settings) -> list[Experiment]:
  # Tasks of one size share the weights' digest.
  at_size = functools.cache(model.under(settings.protocol).at_size)
  kind = BASELINES[model.name] if model.source == "baseline" else Experiment
  batch_sizes = model.released_batch_sizes if settings.protocol == "released" else {}
  adapted = filter(None, (kind.adapt(TASKS[x].with_batch_size(batch_sizes.get(x))) for x in tasks))
  return [kind(at_size(input_size(model, task, settings)), task, settings) for task in adapted]
