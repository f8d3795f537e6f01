"""Trains and tests probes. A leading axis S runs over seeds that train together."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from depthcues_jax import hardware, loop
from depthcues_jax.answers import Graded, Measures
from depthcues_jax.batches import AugmentedSource, BatchSource, Chunk, Steps
from depthcues_jax.journal import Checkpoint
from depthcues_jax.numerics import precision_for
from depthcues_jax.probes import AttentiveProbe, Training
from depthcues_jax.tasks import Task

Variables = dict[str, Any]  # A probe's "params", and its "statistics" if it has batch norm.


@dataclasses.dataclass(frozen=True)
class Recipe:
  """What the compiled steps depend on."""

  task: Task
  protocol: str
  mesh: Mesh | None = None

  def whole(self, arrays: Any) -> Any:
    """Results are whole on every device, so that any host can read and save them."""
    if self.mesh is None:
      return arrays
    return jax.lax.with_sharding_constraint(arrays, hardware.replicated(self.mesh))

  def inputs(self, chunk: Chunk, step: Steps) -> jax.Array:
    stored: dict[str, Any] = chunk.select(step, self.mesh)
    if not isinstance(self.task.probe, AttentiveProbe):  # Which reads its tokens in place.
      stored = {name: rows.take() for name, rows in stored.items()}
    return self.task.readout.probe_input(stored, step.valid, self.protocol)

  def optimiser(self, total_steps: Any) -> optax.GradientTransformation:
    def rate(step: Any) -> jax.Array:
      return self.task.learning_rate * (1 + jnp.cos(jnp.pi * step / total_steps)) / 2

    return optax.adamw(rate, weight_decay=self.task.weight_decay)


class State(NamedTuple):
  variables: Variables
  optimiser: optax.OptState


class Best(NamedTuple):
  """The first epoch with the lowest validation error so far."""

  variables: Variables
  error: jax.Array
  epoch: jax.Array


Layers = list[tuple[State, Best]]


class Fit(NamedTuple):
  """One trained probe, at its best epoch, counted from 1."""

  variables: Variables
  validation_error: float
  epoch: int
  curve: np.ndarray  # [epochs, 2]: the mean loss of the steps, and the validation error.


def fit(
  recipe: Recipe,
  train: BatchSource | AugmentedSource,
  vals: Sequence[BatchSource],
  *,
  seeds: Sequence[int],
  order_seeds: Sequence[int],
  epochs: int,
  advance: Callable[[int], object] = int,
  checkpoint: Checkpoint | None = None,
) -> list[list[Fit]]:
  """Trains a probe for each of `train`'s layers and each seed.

  `vals` has the validation split of each layer. `order_seeds` has one for all, or one for each
  seed. `advance` is told of each finished step.
  """
  batch_size, mesh = recipe.task.batch_size, train.mesh
  recipe = dataclasses.replace(recipe, mesh=mesh)
  epoch_steps = step_count(len(train.split), batch_size)
  total_steps = epochs * epoch_steps
  seed_array = hardware.replicate(np.array(seeds, np.uint32), mesh)

  def begin(val: BatchSource) -> tuple[State, Best]:
    variables = [
      draw_variables(recipe.task.probe, seed, _get_example(recipe, val)) for seed in seeds
    ]
    return start(recipe, hardware.replicate(variables, mesh))

  def take_steps(layers: Layers, chunks: Sequence[Chunk], epoch: int) -> tuple[Layers, loop.Values]:
    states, losses = [], []
    for (state, best), chunk in zip(layers, chunks, strict=True):
      state, loss = train_chunk(recipe, state, chunk, seed_array, epoch, total_steps)
      states.append((state, best))
      losses.append(loss)
    return states, losses

  def validate(layers: Layers, epoch: int) -> tuple[Layers, loop.Values]:
    states, means = [], []
    for (state, best), val in zip(layers, vals, strict=True):
      errors = [measures["error"] for _, measures in _grade(recipe, state.variables, val)]
      best, mean = _keep_best(best, state.variables, errors, len(val.split), epoch + 1)
      states.append((state, best))
      means.append(mean)
    return states, means

  course = loop.Course(
    name=f"{recipe.task.name} probe",
    epochs=epochs,
    epoch_steps=epoch_steps,
    losses=(len(vals), len(seeds)),
    chunks=functools.partial(train.shuffled, batch_size, order_seeds),
    take_steps=take_steps,
    validate=validate,
  )
  layers, curves = loop.run(
    course, list(map(begin, vals)), mesh, checkpoint, lambda n: advance(n * len(vals) * len(seeds))
  )
  return [
    [Fit(x.variables, float(x.error), int(x.epoch), curve) for x, curve in _by_seed(layer)]
    for layer in zip(jax.device_get([best for _, best in layers]), curves, strict=True)
  ]


def predict(recipe: Recipe, fits: Sequence[Fit], source: BatchSource) -> list[Graded]:
  """Each probe's predictions, and how good they are, for each example in annotation order."""
  variables = jax.tree.map(lambda *each: np.stack(each), *(each.variables for each in fits))
  variables = hardware.replicate(variables, source.mesh)
  recipe = dataclasses.replace(recipe, mesh=source.mesh)
  chunks = map(jax.device_get, _grade(recipe, variables, source))
  whole = jax.tree.map(lambda *each: np.concatenate(each, axis=1)[:, : len(source.split)], *chunks)
  return _by_seed(Graded(*whole))


def compile_training(recipe: Recipe, source: BatchSource, seed_count: int) -> None:
  """Compiles what `fit` will call for seeds that share a data order. The table may be abstract."""
  recipe = dataclasses.replace(recipe, mesh=source.mesh)
  state = _get_abstract_state(recipe, source, seed_count)
  seeds = hardware.replicate(np.zeros(seed_count, np.uint32), source.mesh)
  chunk = next(source.in_order(recipe.task.batch_size))
  train_chunk.lower(recipe, state, chunk, seeds, 0, 1).compile()


def compile_grading(recipe: Recipe, source: BatchSource, seed_count: int) -> None:
  recipe = dataclasses.replace(recipe, mesh=source.mesh)
  variables = _get_abstract_state(recipe, source, seed_count).variables
  grade_chunk.lower(recipe, variables, next(source.in_order(recipe.task.batch_size))).compile()


def _get_abstract_state(recipe: Recipe, source: BatchSource, seed_count: int) -> State:
  variables = draw_variables.eval_shape(recipe.task.probe, 0, _get_example(recipe, source))
  state, _ = start.eval_shape(recipe, [variables] * seed_count)
  sharding = hardware.replicated(source.mesh)
  return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), state)


def _get_example(recipe: Recipe, source: BatchSource) -> jax.Array:
  return recipe.task.readout.probe_input(source.blank_row, np.ones(1, bool), "standard")


def _by_seed(stacked: Any) -> list[Any]:
  count = len(jax.tree.leaves(stacked)[0])
  return [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(count)]


def step_count(examples: int, batch_size: int) -> int:
  return -(-examples // batch_size)  # An epoch keeps its last, smaller batch.


@functools.partial(jax.jit, static_argnums=0)
def draw_variables(probe: nn.Module, seed: int, example: jax.Array) -> Variables:
  """A seed's starting weights. One at a time, since each new shape takes seconds to compile."""
  return dict(probe.init(jax.random.key(seed), example))


@functools.partial(jax.jit, static_argnums=0)
def start(recipe: Recipe, variables: Sequence[Variables]) -> tuple[State, Best]:
  """Stacks each seed's starting weights, before any step or validation."""

  def start_one(variables: Variables) -> tuple[State, Best]:
    state = State(variables, recipe.optimiser(1).init(variables["params"]))
    return state, Best(variables, jnp.float32(jnp.inf), jnp.int32(0))

  return jax.vmap(start_one)(jax.tree.map(lambda *each: jnp.stack(each), *variables))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train_chunk(
  recipe: Recipe, state: State, chunk: Chunk, seeds: jax.Array, epoch: int, total_steps: int
) -> tuple[State, jax.Array]:
  """Takes all of a chunk's steps, and gives their losses [steps, S]."""
  task, optimiser = recipe.task, recipe.optimiser(total_steps)

  def update(state: State, seed: jax.Array, step: Steps) -> tuple[State, Any]:
    inputs = recipe.inputs(chunk, step)
    epoch_key = jax.random.fold_in(jax.random.key(seed), epoch)
    keys = jax.vmap(functools.partial(jax.random.fold_in, epoch_key))(step.rows)

    def loss_at(params: Any) -> tuple[jax.Array, Any]:
      outputs, statistics = task.probe.apply(
        state.variables | {"params": params},
        inputs,
        Training(jnp.asarray(step.valid), keys),
        mutable=["statistics"],
      )
      predictions = task.answer.predict(outputs)
      return task.answer.loss(predictions, step.labels, step.valid, recipe.protocol), statistics

    params = state.variables["params"]
    (loss, statistics), gradients = jax.value_and_grad(loss_at, has_aux=True)(params)
    updates, optimiser_state = optimiser.update(gradients, state.optimiser, params)
    variables = {**statistics, "params": optax.apply_updates(params, updates)}
    return State(variables, optimiser_state), loss

  def take_step(state: State, step: Steps) -> tuple[State, jax.Array]:
    return jax.vmap(update, (0, 0, 0 if step.rows.ndim == 2 else None))(state, seeds, step)

  with precision_for("float32"):
    return recipe.whole(jax.lax.scan(take_step, state, chunk.steps))


@functools.partial(jax.jit, static_argnums=0)
def grade_chunk(recipe: Recipe, variables: Variables, chunk: Chunk) -> tuple[jax.Array, Measures]:
  """Gives predictions and their measures, all [S, steps · batch, ...], padding included."""
  task = recipe.task

  def grade(variables: Variables, step: Steps) -> tuple[jax.Array, Measures]:
    outputs = task.probe.apply(variables, recipe.inputs(chunk, step))
    predictions = task.answer.predict(jnp.asarray(outputs))
    return predictions, task.answer.measure(predictions, step.labels)

  def grade_batch(step: Steps) -> tuple[jax.Array, Measures]:
    return jax.vmap(grade, (0, 0 if step.rows.ndim == 2 else None), out_axes=1)(variables, step)

  with precision_for("float32"):
    by_step = jax.lax.map(grade_batch, chunk.steps)
  return recipe.whole(jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2).swapaxes(0, 1), by_step))


def _grade(recipe: Recipe, variables: Variables, source: BatchSource) -> Iterator[Any]:
  graded = None
  for chunk in source.in_order(recipe.task.batch_size):
    jax.block_until_ready(graded)  # Or streamed chunks would accumulate in memory.
    yield (graded := grade_chunk(recipe, variables, chunk))


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _keep_best(
  best: Best, variables: Variables, errors: list[Any], count: int, epoch: int
) -> tuple[Best, jax.Array]:
  """Also gives the latest mean errors [S]."""

  def keep(best: Best, variables: Variables, errors: jax.Array) -> tuple[Best, jax.Array]:
    latest = Best(variables, errors[:count].mean(), jnp.int32(epoch))
    choose = functools.partial(jnp.where, latest.error < best.error)
    return jax.tree.map(choose, latest, best), latest.error

  return jax.vmap(keep)(best, variables, jnp.concatenate(errors, axis=1))
