"""A step of each probe on features of 768 channels that are already in memory."""

from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from benchmarks import timing, torch_probes
from benchmarks.timing import OURS, TORCH_DEVICE, Session, Timing, Work
from depthcues_jax import data, hardware, numerics, probe_trainer, training
from depthcues_jax.batches import BatchSource
from depthcues_jax.tasks import TASKS

WIDTH = 768


class Case(NamedTuple):
  task: str
  peer: Any
  inputs: tuple[int, ...]  # The shape for one example.
  labels: tuple[int, ...]
  steps: int  # In a round.
  compile_peer: bool = False


MLP = Case("occlusion", torch_probes.MLP, (WIDTH,), (), 500)
ATTENTIVE = Case("perspective", torch_probes.Attentive, (37**2, WIDTH), (2,), 1)
DEPTH = Case("nyuv2", torch_probes.DepthBins, (32, 32, WIDTH), (448, 448), 2, compile_peer=True)


def steps(session: Session) -> None:
  timing.print_heading("Training, a step of one probe")
  for name, case in {"MLP": MLP, "Attentive": ATTENTIVE, "Depth": DEPTH}.items():
    for seeds, timings in session.once(race_steps, case, (1, 4, 5)).items():
      timing.print_row(f"{name}, {seeds} seed(s)", timings)


def race_steps(
  session: Session, case: Case, seed_counts: tuple[int, ...]
) -> dict[int, dict[str, Timing]]:
  """By the number of seeds that we train at once. The peer trains one probe after another."""
  rng, task = np.random.default_rng(0), TASKS[case.task]
  count = case.steps * task.batch_size
  inputs = rng.standard_normal((count, *case.inputs), np.float32)
  labels = rng.random((count, *case.labels), np.float32)
  peers = {"eager": (_peer(case, inputs, labels, compiled=False), case.steps)}
  if case.compile_peer:
    peers["compiled"] = (_peer(case, inputs, labels, compiled=True), case.steps)
  ours = {str(n): (our_epoch(case, inputs, labels, n), n * case.steps) for n in seed_counts}
  timings = session.race(peers | ours)
  return {n: {OURS: timings[str(n)]} | {name: timings[name] for name in peers} for n in seed_counts}


def our_epoch(case: Case, inputs: np.ndarray, labels: np.ndarray, seeds: int) -> Work:
  """Groups the seeds and spreads the groups as a run does."""
  task, mesh = TASKS[case.task], hardware.device_mesh()
  recipe, split = training.Recipe(task, "standard"), data.Split("train", [], [], [], labels, "")
  stored = inputs.astype(numerics.resolve_dtype("auto"))
  table = {"tokens": stored} if task.readout.bulky else {"means": inputs[:, None]}
  source = BatchSource(table, split, mesh, upload=True)
  groups = probe_trainer.group_seeds(task, range(seeds), resident=True)
  variables = training.draw_variables(task.probe, 0, inputs[:1])
  variables = jax.device_put(variables, hardware.replicated(mesh))
  states = [training.start(recipe, [variables] * len(group))[0] for group in groups]

  def train(i: int) -> None:
    numbers = np.array(groups[i], np.uint32)
    for (chunk,) in source.shuffled(
      task.batch_size, probe_trainer.get_order_seeds(task, groups[i]), 0
    ):
      states[i], losses = training.train_chunk(recipe, states[i], chunk, numbers, 0, 10**6)
      losses.block_until_ready()

  return lambda: list(hardware.map_ahead(train, range(len(groups)), hardware.core_count()))


def _peer(case: Case, inputs: np.ndarray, labels: np.ndarray, *, compiled: bool) -> Work:
  probe, dtype = case.peer(WIDTH).to(TORCH_DEVICE), getattr(torch, numerics.resolve_dtype("auto"))
  features, targets = (torch.from_numpy(each).to(TORCH_DEVICE) for each in (inputs, labels))
  features = features.to(dtype) if inputs.ndim > 2 else features  # As our tokens are stored.
  optimiser = torch.optim.AdamW(probe.parameters(), fused=True)
  loss_of = torch.compile(probe.loss) if compiled else probe.loss

  def epoch() -> None:
    for rows in torch.randperm(len(features)).split(TASKS[case.task].batch_size):
      optimiser.zero_grad()
      with torch.autocast(TORCH_DEVICE, enabled=dtype == torch.bfloat16, dtype=torch.bfloat16):
        loss = loss_of(features[rows], targets[rows])
      loss.backward()
      optimiser.step()

  return epoch
