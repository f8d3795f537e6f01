"""The one training loop, for probes and adapters: epochs of chunks of steps, with checkpoints."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from depthcues_jax import hardware
from depthcues_jax.hosts import SharedError
from depthcues_jax.journal import Checkpoint

# Losses stay on the devices for this long. It is a count, so that all hosts fail at the same point.
_CHUNKS_BETWEEN_CHECKS = 128

Values = Sequence[Any]  # An array for each index of the first axis of `Course.losses`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Course:
  """What is trained, and for how long. Its state is a tree of arrays, whole on every device.

  Attributes:
    losses: The shape of one step's losses, and of a validation's errors.
    chunks: From an epoch and a step within it, to the rest of that epoch.
    take_steps: From the state, a chunk and the epoch, to the state and losses [steps, ...].
    validate: From the state and the epoch that has ended, to the state and the errors.
  """

  name: str
  epochs: int
  epoch_steps: int
  losses: tuple[int, ...]
  chunks: Callable[[int, int], Iterable[Any]]
  take_steps: Callable[[Any, Any, int], tuple[Any, Values]]
  validate: Callable[[Any, int], tuple[Any, Values]]


def run(
  course: Course,
  state: Any,
  mesh: Mesh,
  checkpoint: Checkpoint | None,
  advance: Callable[[int], object],
) -> tuple[Any, np.ndarray]:
  """Gives the last state, and each epoch's mean losses and validation errors [..., epochs, 2].

  `advance` is told how many steps have been taken since its last call.
  """
  total_steps = course.epochs * course.epoch_steps
  done, curves = 0, np.zeros((*course.losses, course.epochs, 2))
  if checkpoint:
    done, (state, curves) = checkpoint.restore([state, curves])
  if done:
    state, curves = hardware.replicate(state, mesh), curves.copy()
  advance(done)
  pending: list[tuple[int, Values, Values | None]] = []

  def read_curves() -> np.ndarray:
    for epoch, losses, errors in jax.device_get(pending):
      curves[..., epoch, 0] += np.sum(losses, axis=1, dtype=float) / course.epoch_steps
      if errors is not None:
        curves[..., epoch, 1] = errors
    pending.clear()
    return curves

  previous, chunk_count = None, 0
  while done < total_steps:
    epoch, step = divmod(done, course.epoch_steps)
    for chunk in course.chunks(epoch, step):
      state, losses = course.take_steps(state, chunk, epoch)
      done, chunk_count, errors = done + len(losses[0]), chunk_count + 1, None
      if done % course.epoch_steps == 0:
        state, errors = course.validate(state, epoch)
      pending.append((epoch, losses, errors))
      # One chunk stays queued, so the device is never idle and chunks do not accumulate in memory.
      jax.block_until_ready(previous)
      previous = losses
      if done == total_steps or chunk_count % _CHUNKS_BETWEEN_CHECKS == 0:
        _check_losses(course.name, read_curves())
      if checkpoint and done < total_steps:
        checkpoint.offer(done, lambda: [state, read_curves()])  # noqa: B023
      advance(len(losses[0]))
  return state, curves


def _check_losses(name: str, curves: np.ndarray) -> None:
  is_finite = np.isfinite(curves[..., 0]).reshape(-1, curves.shape[-2]).all(axis=0)
  if not is_finite.all():
    raise SharedError(f"The {name}'s loss is not finite in epoch {is_finite.argmin() + 1}.")
