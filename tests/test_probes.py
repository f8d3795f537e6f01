"""Probes and their training steps, against the authors' code and the plain formulas."""

import dataclasses
import pathlib

import jax
import numpy as np
import pytest
from flax import traverse_util
from jax import flatten_util
from scipy import special
from toys import relative_error, resize

from depthcues_jax import pooling, probes, training
from depthcues_jax.batches import Chunk, Steps
from depthcues_jax.tasks import TASKS

GOLDEN = np.load(pathlib.Path(__file__).parent / "golden/probes.npz")
GOLDEN_TASKS = {
  "mlp": dataclasses.replace(TASKS["occlusion"], probe=probes.MLPProbe(dropout=0)),
  "elevation": TASKS["elevation"],
  "perspective": TASKS["perspective"],
  "linear": TASKS["diw"],
  "depth": TASKS["nyuv2"],
}


def torch_weights(name):
  prefix = f"{name}/initial/"
  return {key.removeprefix(prefix): GOLDEN[key] for key in GOLDEN if key.startswith(prefix)}


def our_variables(name):
  weights = torch_weights(name)
  if name == "depth":
    weights["conv.weight"] = weights["conv.weight"][..., 0, 0]
  if name in ("mlp", "linear", "depth"):
    return {"params": traverse_util.unflatten_dict(weights, sep=".")}
  keys, values = weights.pop("kv.weight").reshape(2, 8, 2, 16)
  params = {
    "latent": weights.pop("latent")[0],
    "key_weight": keys,
    "value_weight": values,
    "value_bias": weights.pop("kv.bias")[16:],
  }
  for key, value in weights.items():
    params[key.replace("q.", "query.").replace("mlp.", "").replace("linear.", "head.")] = value
  statistics = {"mean": np.zeros((1, 16), "f"), "variance": np.ones((1, 16), "f")}
  params = traverse_util.unflatten_dict(params, sep=".")
  return {"params": params, "statistics": {"norm": statistics}}


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("name", GOLDEN_TASKS)
def test_five_steps_match_the_authors_code_however_batches_are_padded(name, padding):
  task = dataclasses.replace(GOLDEN_TASKS[name], learning_rate=0.01, weight_decay=0.01)
  recipe, inputs = training.Recipe(task, "standard"), GOLDEN[f"{name}/inputs"]
  flat, labels = (np.concatenate(each) for each in (inputs, GOLDEN[f"{name}/labels"]))
  table, count = {"means": flat[:, None], "tokens": flat, "differences": flat}, 5 * len(inputs[0])
  rows = np.pad(np.arange(count).reshape(5, -1), [(0, 0), (0, padding)], constant_values=count)
  chunk = Chunk(table, Steps(rows, rows, rows < count, labels[rows]))

  state, _ = training.start(recipe, [our_variables(name)])
  state, losses = training.train_chunk(recipe, state, chunk, np.zeros(1, np.uint32), 0, 5)

  np.testing.assert_allclose(losses[:, 0], GOLDEN[f"{name}/losses"], rtol=1e-4)
  output = task.probe.apply(jax.tree.map(lambda x: x[0], state.variables), inputs[5])
  if name == "depth":
    output = [resize(each, 28) for each in output]
  assert relative_error(output, GOLDEN[f"{name}/output"]) < 1e-4


def test_folded_attention_equals_attention_with_keys_and_values():
  weights, tokens = torch_weights("elevation"), GOLDEN["elevation/inputs"][0].astype(float)

  def linear(name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

  query = linear("q", weights["latent"]).reshape(8, 2)
  keys, values = np.moveaxis(linear("kv", tokens).reshape(8, 9, 2, 8, 2), 2, 0)
  attention = special.softmax(np.einsum("nk,btnk->btn", query, keys) / np.sqrt(2), axis=1)
  pooled = linear("proj", np.einsum("btn,btnk->bnk", attention, values).reshape(8, 16))
  hidden = linear("mlp.fc1", pooled)
  pooled += linear("mlp.fc2", hidden * special.ndtr(hidden))
  expected = linear("linear", pooled / np.sqrt(1 + 1e-6))

  actual = probes.AttentiveProbe().apply(our_variables("elevation"), tokens.astype("f"))
  assert relative_error(actual, expected) < 1e-6


def test_convolving_before_the_enlargement_equals_convolving_after():
  conv = our_variables("depth")["params"]["conv"]
  grid = np.random.default_rng(0).normal(size=(5, 5, 16)).astype("f")
  weights = np.maximum(resize(grid, 20).astype(float) @ conv["weight"].T + conv["bias"], 0) + 0.1
  expected = weights @ np.linspace(0.001, 10, 256) / weights.sum(axis=-1)
  actual = probes.DepthBinProbe().apply(our_variables("depth"), grid[None])
  assert relative_error(actual[0], expected) < 1e-6


@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize(("name", "shape"), [("elevation", (3, 5, 16)), ("depth", (2, 3, 4, 16))])
def test_gradients_written_by_hand_match_automatic_ones(name, shape, accelerator, monkeypatch):
  monkeypatch.setattr("depthcues_jax.hardware.on_accelerator", lambda: accelerator)
  probe, x = GOLDEN_TASKS[name].probe, np.random.default_rng(0).standard_normal(shape, np.float32)

  def gradients():
    loss = jax.grad(lambda *inputs: (probe.apply(*inputs) ** 2).sum(), argnums=(0, 1))
    return flatten_util.ravel_pytree(jax.jit(loss)(our_variables(name), x))[0]

  by_hand = gradients()
  for module, function in ((pooling, "mix_rows"), (probes, "mix_rows"), (probes, "_sum_bins")):
    monkeypatch.setattr(module, function, getattr(module, function).fun)
  assert relative_error(by_hand, gradients()) < 1e-6


def test_weights_start_as_pytorchs_do():
  variables = training.draw_variables(probes.AttentiveProbe(), 0, np.zeros((1, 2, 256), "f"))
  params = traverse_util.flatten_dict(variables["params"], sep=".")
  latent = params.pop("latent") * 16
  assert 1.8 < np.abs(latent).max() <= 2
  assert latent.std() == pytest.approx(0.88, abs=0.1)  # A normal cut at ±2, and not rescaled.
  del params["head.bias"]  # Two numbers say nothing about their distribution.
  for name, values in params.items():
    scaled = values * np.sqrt(1024 if name.startswith("fc2") else 256)
    assert 0.95 < np.abs(scaled).max() <= 1, name
    assert scaled.std() == pytest.approx(3**-0.5, abs=0.06), name


def test_dropout_keeps_the_mean_and_drops_three_in_ten():
  def logits(fc2):
    fc1 = {"weight": np.zeros((100, 100), "f"), "bias": np.full(100, 10, "f")}
    params = {"fc1": fc1, "fc2": {"weight": fc2[None], "bias": np.zeros(1, "f")}}
    mode = probes.Training(np.ones(2000, bool), jax.random.split(jax.random.key(0), 2000))
    return probes.MLPProbe().apply({"params": params}, np.zeros((2000, 100), "f"), mode)

  assert logits(np.full(100, 0.01, "f")).mean() == pytest.approx(10, rel=0.01)
  assert np.mean(logits(np.eye(100, dtype="f")[0]) == 0) == pytest.approx(0.3, abs=0.03)


def test_a_last_batch_of_one_leaves_the_running_statistics_alone():
  norm, x = probes.MaskedBatchNorm(), np.full((4, 3), 5.0, "f")
  before = norm.init(jax.random.key(0), x, None)
  output, after = norm.apply(before, x, probes.Training(np.arange(4) < 1, None), mutable=True)
  np.testing.assert_array_equal(output, 0)
  jax.tree.map(np.testing.assert_array_equal, after, before)
