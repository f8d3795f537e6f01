"""The PyTorch job's probe training. The host waits for the device only at a probe's end."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.torch_cues import Cue, Probe
from benchmarks.torch_device import DEVICE, ON_GPU, GraphedStep, StageTimer, create_autocast
from benchmarks.torch_extraction import Examples

_LEARNING_RATE, _WEIGHT_DECAY = 1e-3, 0.01
_EVALUATION_VECTORS, _EVALUATION_IMAGES = 16_384, 128  # In a batch.

LossFunction = Callable[[Probe, torch.Tensor, torch.Tensor], torch.Tensor]

# The warm-up steps and each epoch's last batch run outside the CUDA graph on purpose.
warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")


class Fit(NamedTuple):
  probe: Probe  # With the weights of the first epoch that has the lowest validation error.
  validation_error: float


def _compute_loss(probe: Probe, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
  return probe.loss(inputs, labels)


class Trainer:
  """Trains one probe after another. Probes of one class share one compilation."""

  def __init__(self, timer: StageTimer, *, compile_probes: bool) -> None:
    self._timer = timer
    self._compute_loss = torch.compile(_compute_loss, dynamic=False, disable=not compile_probes)

  def fit_probe(self, cue: Cue, train: Examples, validation: Examples, seed: int) -> Fit:
    torch.manual_seed(seed)
    with DEVICE:
      probe = cue.probe(train.features.shape[-1])
    step = _create_step(probe, train, cue.epochs * math.ceil(len(train.labels) / cue.batch_size))
    full_step = GraphedStep(functools.partial(step, self._compute_loss), self._timer)
    state = probe.state_dict()  # Its tensors share their memory with the probe's.
    best_state = {name: tensor.clone() for name, tensor in state.items()}
    best_error = torch.full((), math.inf, device=DEVICE)
    for _ in range(cue.epochs):
      probe.train()
      for rows in _shuffle_rows(train).split(cue.batch_size):
        if len(rows) == cue.batch_size:
          full_step(rows)
        else:  # Batch norm rejects a single row. Repeating it leaves the loss unchanged.
          step(_compute_loss, rows.repeat(2) if len(rows) == 1 else rows)
      error = compute_errors(cue, probe, validation).mean()
      improved = error < best_error
      best_error = torch.where(improved, error, best_error)
      best_state = {name: torch.where(improved, state[name], best_state[name]) for name in state}
    probe.load_state_dict(best_state)
    probe.zero_grad()  # The gradients would keep the CUDA graph's memory pool allocated.
    return Fit(probe, best_error.item())


@torch.no_grad()
def compute_errors(cue: Cue, probe: Probe, examples: Examples) -> torch.Tensor:
  """Returns the error of each example."""
  probe.eval()
  batch_size = _EVALUATION_VECTORS if cue.uses_regions else _EVALUATION_IMAGES
  batches = zip(*(tensor[:, 0].split(batch_size) for tensor in examples), strict=True)
  with create_autocast():
    return torch.cat([probe.compute_errors(inputs, labels) for inputs, labels in batches])


def _shuffle_rows(examples: Examples) -> torch.Tensor:
  """Returns indices into the N × V rows: each example once, with a random one of its flips."""
  example_count, flip_count = examples.labels.shape[:2]
  flips = torch.randint(flip_count, (example_count,), device=DEVICE)
  return torch.randperm(example_count, device=DEVICE) * flip_count + flips


def _create_step(
  probe: Probe, examples: Examples, step_count: int
) -> Callable[[LossFunction, torch.Tensor], None]:
  """The schedule and its index are on the device, so that a CUDA graph can advance them."""
  features, labels = (tensor.flatten(0, 1) for tensor in examples)
  angles = torch.arange(step_count, device=DEVICE) * (math.pi / step_count)
  schedule = _LEARNING_RATE * (1 + angles.cos()) / 2
  step_index = torch.zeros((), dtype=torch.long, device=DEVICE)
  learning_rate = schedule[0].clone()
  optimiser = torch.optim.AdamW(
    probe.parameters(), learning_rate, weight_decay=_WEIGHT_DECAY, fused=True, capturable=ON_GPU
  )

  def take_step(compute_loss: LossFunction, rows: torch.Tensor) -> None:
    learning_rate.copy_(schedule.take(step_index))  # A subscript would read the index on the host.
    step_index.add_(1)
    optimiser.zero_grad()
    with create_autocast():
      loss = compute_loss(probe, features[rows], labels[rows])
    loss.backward()
    optimiser.step()

  return take_step
