"""The compiled step of fine-tuning, against the plain form of its rewrites."""

import jax
import numpy as np
import pytest
import toys

from depthcues_jax import hardware
from depthcues_jax.backbones import lora
from depthcues_jax.backbones.architecture import make_parameters
from depthcues_jax.backbones.positions import Rope
from depthcues_jax.backbones.vit import Block, ViTSpec
from depthcues_jax.tasks import CUE_NAMES
from depthcues_jax.tuning import steps

SPEC = ViTSpec(16, 3, 2, 4, 5, positions=Rope("croco"), registers=2, gated=True)
GRID, TOKENS = (5, 5), 28
# On both sides of an eighth, a quarter and a half of the tokens. The last example is padding.
COVERED = [0, 1, 4, 5, 7, 8, 14, 15, 25, 3]


def step_inputs(blocks):
  rng = np.random.default_rng(0)

  def draw(_, shape):
    return rng.normal(0, 0.3, shape).astype("f")

  params = make_parameters(SPEC, draw)
  factors = {k: draw(k, x) for k, x in lora.shapes(SPEC, 2, blocks, lora.TARGETS).items()}
  weights = np.zeros((len(COVERED), 2, 25), "f")
  for example, count in enumerate(COVERED):
    weights[example][:, rng.permutation(25)[:count]] = rng.dirichlet(np.ones(count), 2)
  signs = rng.normal(size=(len(COVERED), 2)).astype("f") * weights.any(axis=-1)
  labels, valid = rng.integers(2, size=signs.shape).astype("f"), np.arange(len(COVERED)) < 9
  batch = steps.Batch(draw("", (len(COVERED), TOKENS, 16)), weights, signs, labels, valid)
  program = steps.Program(SPEC, "float32", blocks, GRID, 1, hardware.global_mesh())
  frozen = {f"block{index}": params[f"block{index}"] for index in blocks}
  return program, frozen, steps.start(16, factors, 0).trained, batch, CUE_NAMES.index("size")


def test_skipping_tokens_and_averaging_early_change_neither_loss_nor_gradients():
  _, frozen, trained, batch, _ = inputs = step_inputs(range(2, 3))

  def plain_loss(trained):
    params = lora.attach(frozen, trained["factors"])["block2"]
    patches = Block(SPEC, "float32").apply({"params": params}, batch.streams, GRID)[:, 3:]
    features = jax.numpy.einsum("br,brp,bpd->bd", batch.signs, batch.weights, patches)
    logits = steps.Head().apply(trained["head"], features)[:, 6]
    return (jax.nn.softplus(logits) - logits * batch.labels[:, 0])[batch.valid].mean()

  ours = jax.jit(steps.loss_and_gradients, static_argnums=0)(*inputs)
  expected = jax.jit(jax.value_and_grad(plain_loss))(trained)
  assert max(jax.tree.leaves(jax.tree.map(toys.relative_error, ours, expected))) < 1e-5


@pytest.mark.slow
def test_an_accelerator_keeps_little_of_the_blocks_before_the_last(monkeypatch):
  monkeypatch.setattr(hardware, "on_accelerator", lambda: True)

  def kept_numbers(blocks):
    program, frozen, trained, batch, cue = step_inputs(blocks)

    def backward(trained):
      return jax.vjp(lambda x: program.loss_sum(TOKENS, frozen, x, cue, batch), trained)[1]

    saved = jax.tree.leaves(jax.eval_shape(backward, trained))
    return sum(x.size for x in saved if x.size % (len(COVERED) * TOKENS) == 0), batch.streams.size

  (two, stream), (three, _) = kept_numbers(range(1, 3)), kept_numbers(range(3))
  assert three - two == stream
