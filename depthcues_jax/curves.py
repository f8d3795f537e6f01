"""How each probe's training went, epoch by epoch."""

import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

from depthcues_jax.tasks import Task
from depthcues_jax.training import Fit
from tfds_builders.errors import InputError

Point = dict[str, Any]


def points(task: Task, fits: Mapping[tuple[int, int], Fit]) -> list[Point]:
  """`fits` has the probes by layer and seed."""
  return [
    {"layer": layer, "seed": seed, "epoch": epoch, "loss": loss}
    | {"validation": task.answer.validation_score(error), "metric": task.answer.validation_metric}
    for (layer, seed), fit in sorted(fits.items())
    for epoch, (loss, error) in enumerate(fit.curve.tolist(), start=1)
  ]


def tensorboard() -> Any:
  try:
    import tensorboardX
  except ImportError as error:
    raise InputError(
      'tensorboard needs its extra: in a clone of the project, pip install -e ".[tensorboard]".'
    ) from error
  return tensorboardX


def write_events(folder: pathlib.Path, task: Task, curve: Iterable[Point]) -> None:
  with tensorboard().SummaryWriter(str(folder)) as writer:
    for point in curve:
      probe = f"layer_{point['layer']}/seed_{point['seed']}"
      writer.add_scalar(f"{task.name}_loss/{probe}", point["loss"], point["epoch"])
      writer.add_scalar(
        f"{task.name}_{point['metric']}/{probe}", point["validation"], point["epoch"]
      )
