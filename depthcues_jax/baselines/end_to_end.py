"""A ResNet-18 trained from scratch on the image and its masks, to show that a cue can be learnt."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from depthcues_jax import resampling
from depthcues_jax.baselines.baseline import Baseline
from depthcues_jax.probes import Linear, MaskedBatchNorm, Training
from depthcues_jax.readouts import Arrays, Grid, Record, Regions, Tokens
from depthcues_jax.tasks import CUE_NAMES, Task
from tfds_builders import masks_of


@dataclasses.dataclass(frozen=True)
class _Canvas(Tokens):
  """Each instance's pixels, with a channel for each of its masks, as bytes."""

  colours: int = 0

  def queries(
    self, records: Sequence[Record], grids: Iterable[Grid], size: int, slots: int
  ) -> dict[str, np.ndarray]:
    """Each record has at most one instance with masks."""
    planes = np.zeros((len(records), 1, size, size, self.colours), np.uint8)
    for index, record in enumerate(records):
      for colour, mask in enumerate(itertools.chain(*masks_of(record))):
        planes[index, 0, ..., colour] = 255 * resampling.resize_nearest(mask.decode(), size)
    return {"masks": planes}

  def read(self, grid: jax.Array, queries: Arrays, dtype: str) -> Arrays:
    """Gives [B, S, H, W, 3 + colours]."""
    masks, pixels = queries["masks"], jnp.round(255 * grid).astype(jnp.uint8)
    pixels = jnp.broadcast_to(pixels[:, None], (*masks.shape[:-1], 3))
    return {"tokens": jnp.concatenate([pixels, masks], axis=-1)}


class _Unit(nn.Module):
  """A convolution and a batch norm."""

  width: int
  size: int
  stride: int = 1

  @nn.compact
  def __call__(self, x: jax.Array, training: Training | None) -> jax.Array:
    start = nn.initializers.variance_scaling(2, "fan_out", "normal")
    shape, padding = (self.size, self.size), self.size // 2
    x = nn.Conv(self.width, shape, self.stride, padding, use_bias=False, kernel_init=start)(x)
    pixels = training and training._replace(valid=training.valid.repeat(x.shape[1] * x.shape[2]))
    rows = MaskedBatchNorm(epsilon=1e-5)(x.reshape(-1, self.width), pixels)
    scale = self.param("scale", nn.initializers.ones, (1, self.width))
    bias = self.param("bias", nn.initializers.zeros, (1, self.width))
    return (rows * scale + bias).reshape(x.shape)


class ResNet18(nn.Module):
  """Turns bytes [B, H, W, C] into a logit [B], or into [B, outputs].

  The backbones' ResNet cannot serve, because its batch norm is frozen.
  """

  outputs: int

  @nn.compact
  def __call__(self, pixels: jax.Array, training: Training | None = None) -> jax.Array:
    x = jax.nn.relu(_Unit(64, 7, stride=2)(pixels / 127.5 - 1, training))
    x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
      stride = 1 if width == x.shape[-1] else 2
      branch = _Unit(width, 3)(jax.nn.relu(_Unit(width, 3, stride)(x, training)), training)
      x = jax.nn.relu(branch + (x if stride == 1 else _Unit(width, 1, stride)(x, training)))
    answers = Linear(self.outputs, name="head")(x.mean(axis=(1, 2)))
    return answers[:, 0] if self.outputs == 1 else answers


class EndToEnd(Baseline):
  NAME = "end-to-end"
  SIZE = 224

  @classmethod
  def adapt(cls, task: Task) -> Task | None:
    if task.name not in CUE_NAMES:
      return None
    colours = task.readout.colours if isinstance(task.readout, Regions) else 0
    network: Any = ResNet18(len(task.answer.answer_columns))
    return dataclasses.replace(
      task, readout=_Canvas(colours=colours), probe=network, seeds_apart=True
    )
