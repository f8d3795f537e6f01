"""Takes an adapter and its head through the training loop. A chunk is one step."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from depthcues_jax import hardware, loop
from depthcues_jax.backbones.lora import Factors
from depthcues_jax.curves import Point
from depthcues_jax.hosts import SharedError
from depthcues_jax.journal import Checkpoint
from depthcues_jax.progress import progress_bar
from depthcues_jax.tasks import CUE_NAMES
from depthcues_jax.tuning import steps
from depthcues_jax.tuning.examples import Examples
from depthcues_jax.tuning.frozen import Part
from depthcues_jax.tuning.recipes import Recipe
from depthcues_jax.tuning.schedule import BATCH_SIZE, Schedule, Step

Loaded = tuple[Step, steps.Batch]


class Training:
  """`frozen` has the parameters of the program's blocks."""

  def __init__(
    self, program: steps.Program, frozen: Any, examples: Mapping[Part, Examples], recipe: Recipe
  ) -> None:
    self._program, self._examples, self._recipe = program, examples, recipe
    self._frozen = hardware.replicate(frozen, program.mesh)
    splits = {cue: each.split for (cue, name), each in examples.items() if name == "train"}
    self._cues = list(splits)
    self._schedule = Schedule(recipe, {cue: (len(x), len(x.views)) for cue, x in splits.items()})

  def run(self, factors: Factors, checkpoint: Checkpoint) -> tuple[Factors, list[Point]]:
    """Gives the last epoch's factors, and the losses of each cue and epoch. The head is dropped."""
    course = loop.Course(
      name="adapter",
      epochs=self._recipe.epochs,
      epoch_steps=self._schedule.epoch_steps,
      losses=(len(self._cues),),
      chunks=lambda epoch, start: self._load("train", self._schedule.steps(epoch)[start:]),
      take_steps=self._take_step,
      validate=lambda state, epoch: (state, list(self._validation_losses(state, epoch + 1))),
    )
    mesh = self._program.mesh
    first = hardware.replicate(
      steps.start(self._program.spec.width, factors, self._recipe.seed), mesh
    )
    before = self._validation_losses(first, 0)
    with progress_bar("fine-tuning", course.epochs * course.epoch_steps, "steps") as bar:
      last, curves = loop.run(course, first, mesh, checkpoint, bar.update)
    factors = jax.device_get(last.trained["factors"])
    if not all(np.isfinite(x).all() for x in factors.values()):
      raise SharedError("The adapter is not finite after its last step.")
    return factors, [
      {"cue": cue, "epoch": epoch, "loss": _measured(loss), "validation": _measured(validation)}
      for cue, start, curve in zip(self._cues, before, curves, strict=True)
      for epoch, (loss, validation) in enumerate([(np.nan, start), *curve])
    ]

  def _load(self, split: str, planned: Sequence[Step]) -> Iterator[Loaded]:
    def load(step: Step) -> Loaded:
      return step, self._examples[step.cue, split].batch(step.rows)

    return hardware.map_ahead(load, planned, workers=1)

  def _take_step(self, state: steps.State, loaded: Loaded, _: int) -> tuple[Any, loop.Values]:
    (cue, _rows, rate), batch = loaded
    number, decay = CUE_NAMES.index(cue), self._recipe.weight_decay
    state, loss = steps.take_step(self._program, self._frozen, state, batch, number, rate, decay)
    # Scaled, so that the mean over all the steps of an epoch is the mean over this cue's.
    scaled = loss[None] * len(self._cues)
    return state, [scaled if each == cue else np.zeros(1) for each in self._cues]

  def _validation_losses(self, state: steps.State, epoch: int) -> np.ndarray:
    """Each cue's mean over its whole split, if this epoch is validated."""
    if epoch not in self._recipe.validated_epochs:
      return np.full(len(self._cues), np.nan)
    counts = {cue: len(self._examples[cue, "val"].split) for cue in self._cues}
    planned = [
      Step(cue, rows, 0)
      for cue, count in counts.items()
      for rows in np.split(np.arange(count), range(BATCH_SIZE, count, BATCH_SIZE))
    ]
    totals: dict[str, list[jax.Array]] = {cue: [] for cue in counts}
    previous = None
    with progress_bar(f"fine-tuning: validation {epoch}", len(planned), "batches") as bar:
      for (cue, _, _), batch in self._load("val", planned):
        number = CUE_NAMES.index(cue)
        total = steps.loss_sum(self._program, self._frozen, state.trained, batch, number)
        totals[cue].append(total)
        jax.block_until_ready(previous)  # Or batches would accumulate in memory.
        previous = total
        bar.update()
    return np.array(
      [np.sum(jax.device_get(totals[cue]), dtype=float) / counts[cue] for cue in counts]
    )


def _measured(loss: float) -> float | None:
  return float(loss) if np.isfinite(loss) else None
