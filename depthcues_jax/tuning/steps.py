"""The compiled loss and step of fine-tuning, from the frozen blocks' output onwards.

Shapes: B batch, T tokens, P patches, D width, R = 2 regions.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from depthcues_jax import hardware
from depthcues_jax.backbones import lora
from depthcues_jax.backbones.positions import Grid
from depthcues_jax.backbones.vit import Block, Means, ViTSpec
from depthcues_jax.numerics import gelu, precision_for
from depthcues_jax.probes import Linear
from depthcues_jax.tasks import CUES, Task

# Where each cue's answer starts among the head's eight outputs.
_OUTPUTS = [0, *itertools.accumulate(len(cue.answer.answer_columns) for cue in CUES)]
# A step is compiled for regions that cover up to these shares of the tokens, and for all of them.
_SHARES = (1 / 8, 1 / 4, 1 / 2)


class Head(nn.Module):
  """Turns a vector [B, D] into the outputs of all six cues."""

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    return Linear(_OUTPUTS[-1], name="fc2")(gelu(Linear(x.shape[-1], name="fc1")(x)))


class Batch(NamedTuple):
  """Examples of one cue. The head reads a sum of weighted means of the last block's patches."""

  streams: Any  # [B, T, D], what the frozen blocks gave.
  weights: Any  # [B, R, P], for the means.
  signs: Any  # [B, R], for their sum.
  labels: Any  # [B, 2]. A binary cue has only the first.
  valid: Any  # [B], false on padding.


class State(NamedTuple):
  trained: dict[str, Any]  # The adapter's "factors", and the "head".
  optimiser: optax.OptState


@dataclasses.dataclass(frozen=True)
class Program:
  """What the compiled functions depend on. A device takes `group` examples at a time."""

  spec: ViTSpec
  dtype: str
  blocks: range  # From the first that is adapted to the last.
  grid: Grid
  group: int
  mesh: Mesh

  def loss_sum(self, kept: int, frozen: Any, trained: Any, cue: Any, batch: Batch) -> jax.Array:
    """Over the valid examples, none of which may give weight to more than `kept` tokens."""
    params, x = lora.attach(frozen, trained["factors"]), batch.streams.astype("float32")
    weights = jnp.pad(batch.weights, [(0, 0), (0, 0), (x.shape[1] - math.prod(self.grid), 0)])
    means = Means(weights)
    if kept < x.shape[1]:
      tokens = jnp.argsort(~weights.any(axis=1))[:, :kept]
      means = Means(jnp.take_along_axis(weights, tokens[:, None], axis=2), tokens)

    def block(params: Any, x: jax.Array, means: Means | None) -> Any:
      return Block(self.spec, self.dtype).apply({"params": params}, x, self.grid, means)

    # The gradient runs each earlier block again, where it would otherwise keep all their insides.
    # A CPU, with an example or two at a time, has room for their products.
    products = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    rematerialised = jax.checkpoint(block, policy=None if hardware.on_accelerator() else products)
    with precision_for(self.dtype):
      for index in self.blocks[:-1]:
        x = rematerialised(params[f"block{index}"], x, None)
      regions = block(params[f"block{self.blocks[-1]}"], x, means)
    with precision_for("float32"):
      outputs: Any = Head().apply(trained["head"], jnp.einsum("br,brd->bd", batch.signs, regions))
    losses = jax.vmap(_losses)(outputs, batch.labels)
    return losses[:, cue].sum(where=batch.valid)

  def total(self, function: Callable[..., Any], *shared: Any, batch: Batch, like: Any) -> Any:
    """Sums `function(kept, *shared, group)`, a tree of the shapes of `like`, on all devices."""
    tokens = batch.streams.shape[1]
    # With several blocks, the last is too small a part of the work to compile it many times.
    shares = _SHARES if len(self.blocks) == 1 else ()
    sizes = [math.ceil(share * tokens) for share in (0, *shares, 1)]

    def on_each_device(shared: Any, batch: Batch) -> Any:
      counts = batch.weights.any(axis=1).sum(axis=-1).clip(min=1) * batch.valid
      groups = jnp.argsort(counts).reshape(-1, math.gcd(self.group, len(counts)))

      def add(kept: int, total: Any, rows: jax.Array) -> Any:
        if not kept:  # All are padding.
          return total
        group = jax.tree.map(lambda x: x[rows], batch)
        return jax.tree.map(jnp.add, total, function(kept, *shared, group))

      def add_smallest(total: Any, rows: jax.Array) -> tuple[Any, None]:
        branches = [functools.partial(add, size) for size in sizes]
        smallest = jnp.searchsorted(np.array(sizes), counts[rows].max())
        return jax.lax.switch(smallest, branches, total, rows), None

      zeros = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.float32), like)
      return jax.lax.psum(jax.lax.scan(add_smallest, zeros, groups)[0], hardware.AXIS)

    return jax.shard_map(
      on_each_device,
      mesh=self.mesh,
      in_specs=(PartitionSpec(), PartitionSpec(hardware.AXIS)),
      out_specs=PartitionSpec(),
      check_vma=False,  # The fused attention kernels know nothing of the mesh.
    )(shared, batch)


def _losses(outputs: jax.Array, labels: jax.Array) -> jax.Array:
  """One example's loss if it were of each cue, so that all of them share a compiled step."""

  def of_cue(cue: Task, own: jax.Array) -> jax.Array:
    predictions = cue.answer.predict(own[None])
    return cue.answer.loss(predictions, labels[None, : len(own)], None, "standard")

  return jnp.stack(list(map(of_cue, CUES, jnp.split(outputs, _OUTPUTS[1:-1]))))


@functools.partial(jax.jit, static_argnums=0)
def start(width: int, factors: lora.Factors, seed: int) -> State:
  trained = {"factors": factors, "head": Head().init(jax.random.key(seed), jnp.zeros((1, width)))}
  return State(trained, optax.adamw(0.0).init(trained))


@functools.partial(jax.jit, static_argnums=0)
def loss_sum(program: Program, frozen: Any, trained: Any, batch: Batch, cue: int) -> jax.Array:
  """`cue` is a place in `CUES`."""
  return program.total(program.loss_sum, frozen, trained, cue, batch=batch, like=0.0)


def loss_and_gradients(program: Program, frozen: Any, trained: Any, batch: Batch, cue: int) -> Any:
  """Of the batch's mean loss."""
  both = jax.value_and_grad(program.loss_sum, argnums=2)
  sums = program.total(both, frozen, trained, cue, batch=batch, like=(0.0, trained))
  return jax.tree.map(lambda x: x / batch.valid.sum(), sums)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def take_step(
  program: Program, frozen: Any, state: State, batch: Batch, cue: int, rate: float, decay: float
) -> tuple[State, jax.Array]:
  loss, gradients = loss_and_gradients(program, frozen, state.trained, batch, cue)
  adamw = optax.adamw(rate, weight_decay=decay)
  updates, optimiser = adamw.update(gradients, state.optimiser, state.trained)
  return State(optax.apply_updates(state.trained, updates), optimiser), loss
