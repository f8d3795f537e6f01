"""Projects the six cues at the paper's sizes from measured steps, and checks the method."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

import depthcues_jax as dc
from benchmarks import backbones, photos, probes, timing, torch_probes
from benchmarks.timing import OURS, TORCH_DEVICE, Session, Timing
from depthcues_jax import numerics
from depthcues_jax.tasks import CUES, TASKS, Task
from depthcues_jax.training import step_count

_MODEL = "dinov2-b14"
PASSES = 41_753  # One for each image, and three more for each that trains perspective.
_LAYERS, _OTHER_SEEDS = 4, 4
_VALIDATION_SHARE = 1 / 3  # Of a training step, since there is no backward pass.


class Costs(NamedTuple):
  """Seconds for an image's pass, and for one probe's step: alone, and among the other seeds."""

  image: float
  vector: tuple[float, float]
  tokens: tuple[float, float]

  def total(self, tasks: Iterable[Task], passes: int) -> float:
    seconds = passes * self.image
    for task in tasks:
      alone, together = self.tokens if task.readout.bulky else self.vector
      train, val, _ = (step_count(size, task.batch_size) for size in task.published_sizes)
      steps = task.epochs * (train + _VALIDATION_SHARE * val)
      seconds += steps * (_LAYERS * alone + _OTHER_SEEDS * together)
    return seconds


def six_cues(session: Session) -> None:
  forward = session.once(backbones.race_forward, _MODEL)
  passes = forward[numerics.resolve_dtype("auto")]
  mlp, attentive = (
    session.once(probes.race_steps, case, (1, 4, 5)) for case in (probes.MLP, probes.ATTENTIVE)
  )
  # The layer search's vector probes run side by side, as seeds do.
  ours = Costs(
    passes[OURS].seconds,
    (mlp[4][OURS].seconds,) * 2,
    (attentive[1][OURS].seconds, attentive[4][OURS].seconds),
  )
  cached = Costs(_peer(passes), (_peer(mlp[1]),) * 2, (_peer(attentive[1]),) * 2)
  totals = {
    OURS: ours.total(CUES, PASSES),
    "cached": cached.total(CUES, PASSES),
    "published": cached.total(CUES, 0) + _repeated_passes(session, forward["float32"]),
  }
  print(f"\n| Projected: six cues, `{_MODEL}` | Time | Ratio |\n|---|---|---|")
  for name, seconds in totals.items():
    print(f"| {name} | {timing.duration(seconds)} | {seconds / totals[OURS]:,.1f} |")
  _check(session, ours)


def _peer(timings: Mapping[str, Timing]) -> float:
  return timings[timing.fastest_peer(timings)].seconds


def _repeated_passes(session: Session, forward: Mapping[str, Timing]) -> float:
  """The published procedure passes each instance in every epoch of every probe."""
  grid = torch.randn(1, 37, 37, probes.WIDTH, device=TORCH_DEVICE).permute(0, 3, 1, 2)
  masks = torch.ones(2, 518, 518, device=TORCH_DEVICE)
  (readout,) = session.race({"": (lambda: torch_probes.enlarged_regions(grid, masks), 1)}).values()
  seconds = 0.0
  for task in CUES:
    train, val, test = task.published_sizes
    passes = (_LAYERS + _OTHER_SEEDS) * (task.epochs * (train + val) + test)
    seconds += passes * (forward["eager"].seconds + (0 if task.readout.bulky else readout.seconds))
  return seconds


def _check(session: Session, costs: Costs) -> None:
  """Projects a small run by the same formula, and then makes it."""
  images, epochs = (4, 2, 2), {"elevation": 4, "texture_grad": 100}
  data_dir = photos.write_photos(session.folder / "projected", images)
  model, projected, measured = dc.load_backbone(f"random:{_MODEL}"), 0.0, [0.0, 0.0]
  for name, each in (("elevation", 1), ("texture_grad", photos.PAIRS_PER_IMAGE)):
    sizes = (each * images[0], each * images[1], each * images[2])
    task = dataclasses.replace(TASKS[name], published_sizes=sizes, epochs=epochs[name])
    projected += costs.total([task], sum(images))
    for run in (0, 1):  # Both extract everything, but only the first compiles.
      config: dict[str, Any] = {
        "data_dir": data_dir,
        "cache_dir": data_dir / str(run),
        "epochs": task.epochs,
      }
      work = functools.partial(dc.evaluate, model, tasks=name, **config)
      measured[run] += timing.time_once(work).seconds
  first, second = map(timing.duration, measured)
  print(
    f"\nA complete run of two cues on {sum(images)} images was projected at"
    f" {timing.duration(projected)}. It took {second}, or {first} with its compilation."
  )
