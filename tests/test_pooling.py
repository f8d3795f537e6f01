"""Attention pooling of rows in a table, against NumPy in float64."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from scipy import special
from toys import relative_error

from depthcues_jax import hardware, pooling, pooling_kernel, training
from depthcues_jax.batches import Chunk, Steps
from depthcues_jax.selection import Selection
from depthcues_jax.tasks import TASKS


def create_inputs(seed_count, token_count, channel_count):
  """The tokens share a large mean, as a ViT's do, which the gradient must cancel."""
  rng = np.random.default_rng(0)
  table = (rng.standard_normal((24, token_count, channel_count)) + 2).astype(jnp.bfloat16)
  rows = np.r_[23, 0, rng.integers(24, size=2)].astype(np.int32)
  queries = rng.normal(0, 2 * channel_count**-0.5, (seed_count, 8, channel_count))
  cotangent = rng.standard_normal((seed_count, len(rows), 8, channel_count))
  return table, rows, *(x.astype(jnp.bfloat16).astype("f") for x in (queries, cotangent))


def pool_with_numpy(table, rows, queries, cotangent):
  tokens = table[rows].astype(float)
  weights = special.softmax(queries[:, None] @ tokens.swapaxes(1, 2), axis=-1)
  of_weights = cotangent @ tokens.swapaxes(1, 2)
  of_scores = weights * (of_weights - (weights * of_weights).sum(axis=-1, keepdims=True))
  return weights @ tokens, (of_scores @ tokens).sum(axis=1)


def create_pooling_program(pool):
  def pool_one_seed(table, rows, queries, cotangent):
    means, pull_back = jax.vjp(lambda x: pool(table, rows, x), queries)
    return means, *pull_back(cotangent)

  return jax.jit(jax.vmap(pool_one_seed, (None, None, 0, 0)))


def test_pooling_and_its_gradient_match_numpy(any_backend):
  table, *others = create_inputs(3, 21, 16)
  program = create_pooling_program(lambda x, rows, q: pooling.pool_tokens(Selection(x, rows), q))
  with jax.default_matmul_precision("highest"):
    actual = program(table.astype("f"), *others)
  assert max(map(relative_error, actual, pool_with_numpy(table, *others))) < 1e-5


@pytest.mark.parametrize(
  "shape", [(3, 129, 128), (1, 1369, 768), (4, 1369, 768), (5, 256, 1024), (3, 129, 384)]
)
def test_the_hopper_kernel_matches_numpy_and_skips_negative_rows(shape):
  """Without that GPU, the smallest shape runs in Pallas's interpreter."""
  mode = contextlib.nullcontext()
  if not hardware.is_hopper_gpu():
    if shape[2] > 128 or jax.__version_info__ < (0, 12):
      pytest.skip("needs a Hopper GPU and JAX_PLATFORMS=cuda")
    mode = plgpu.force_gpu_interpret_mode()
  table, rows, queries, cotangent = create_inputs(*shape)
  assert pooling_kernel.is_supported(table)
  program = create_pooling_program(pooling_kernel.pool_rows)
  with mode:
    means, gradient = program(table, np.array([*rows[:-1], -1], "i"), queries, cotangent)
  expected = pool_with_numpy(table, rows[:-1], queries, cotangent[:, :-1])
  np.testing.assert_array_equal(means[:, -1], 0)
  # The weights of both sums over tokens are rounded to bfloat16, by about 2⁻⁹ each. In the
  # gradient that error meets the tokens' mean too, which multiplies it by √5.
  assert relative_error(means[:, :-1], expected[0]) < 2**-9
  assert relative_error(gradient, expected[1]) < 3 * 2**-9


def test_a_probes_training_step_uses_the_kernel_on_a_hopper_gpu(accelerator, monkeypatch):
  monkeypatch.setattr(hardware, "is_hopper_gpu", lambda: True)
  monkeypatch.setattr(pooling, "_verify_kernel", lambda *_: True)
  recipe, table = training.Recipe(TASKS["elevation"], "standard"), create_inputs(1, 137, 128)[0]
  variables = training.draw_variables.eval_shape(recipe.task.probe, 0, table[:1])
  state, _ = training.start.eval_shape(recipe, [variables] * 2)
  rows = np.zeros((3, 64), np.int32)
  chunk = Chunk({"tokens": table}, Steps(rows, rows, rows == 0, np.zeros((3, 64, 2), "f")))
  traced = training.train_chunk.trace(recipe, state, chunk, np.zeros(2, np.uint32), 0, 3)
  text = traced.lower(lowering_platforms=("cuda",)).as_text()
  assert text.count("custom_call @mosaic_gpu") == 2
  assert "64x137x128" not in text  # A copy of the batch.


@pytest.mark.parametrize(
  ("kernel", "message"),
  [
    (lambda x, rows, q: pooling._pool_rows(x.astype("f"), rows, q), ""),
    (lambda x, rows, q: pooling._pool_rows(x[:, 1:], rows, q), "its relative error is"),
    (lambda x, rows, q: pooling._pool_rows(x, rows, jax.lax.stop_gradient(q)), "error is 1"),
    (pooling_kernel.pool_rows, "failed its check"),  # A CPU cannot run it.
  ],
)
def test_a_kernel_is_used_only_if_it_agrees_with_xla(kernel, message, monkeypatch, capsys):
  if kernel is pooling_kernel.pool_rows and hardware.is_hopper_gpu():
    message = ""
  monkeypatch.setattr(hardware, "is_hopper_gpu", lambda: True)
  monkeypatch.setattr(pooling_kernel, "pool_rows", kernel)
  found = []
  jax.eval_shape(lambda x: found.append(pooling._find_kernel(x)), create_inputs(1, 129, 64)[0])
  assert found == [None if message else kernel]
  assert message in capsys.readouterr().err


def test_groups_without_a_local_row_are_skipped(any_backend):
  table, rows, queries, cotangent = create_inputs(2, 21, 16)
  sparse_rows = np.full(11, -1, np.int32)
  sparse_rows[local := [1, 4, 9, 10]] = rows
  sparse_cotangent = np.zeros((2, 11, 8, 16), "f")
  sparse_cotangent[:, local] = cotangent
  program = create_pooling_program(functools.partial(pooling._pool_in_groups, 4))
  with jax.default_matmul_precision("highest"):
    means, gradient = program(table.astype("f"), sparse_rows, queries, sparse_cotangent)
  expected = pool_with_numpy(table, rows, queries, cotangent)
  assert max(map(relative_error, (means[:, local], gradient), expected)) < 1e-5
  assert np.asarray(means).any(axis=(0, 2, 3)).sum() == 6  # Two groups of three.
