"""The layer search on one buffer: its results, its work and its memory, in every location."""

import collections
import gc
import pathlib
import weakref

import jax
import numpy as np
import pytest
import toys
from toys import IMAGE_COUNT, IMAGES, relative_error

import depthcues_jax as dc
from depthcues_jax import buffers, data, execution, extraction, hidden_states, planning, training
from depthcues_jax.hardware import MemoryBudget
from depthcues_jax.settings import Settings
from depthcues_jax.tasks import TASKS

GOLDEN = pathlib.Path(__file__).parent / "golden/backbones"
PASS_COUNT = IMAGE_COUNT + 3 * IMAGES["train"]  # Perspective's training images have four views.
LAYER_BYTES = PASS_COUNT * 17 * 16 * 4  # Of the small ViT, with its class token.
JOB = {"tasks": "perspective", "epochs": 2, "seeds": [23, 1], "image_size": 16, "report": False}


@pytest.fixture(scope="module")
def expected(checkpoint, data_dir, tmp_path_factory):
  """The result with all layers in the cache."""
  cache_dir = tmp_path_factory.mktemp("cache")
  return dc.evaluate(checkpoint, data_dir=data_dir, cache_dir=cache_dir, **JOB)["results"][0]


def assert_same_result(actual, expected):
  assert (actual["layer"], actual["per_seed"]) == (expected["layer"], expected["per_seed"])
  assert actual["secondary"] == pytest.approx(expected["secondary"], rel=1e-4)
  assert actual["validation"]["per_layer"] == pytest.approx(
    expected["validation"]["per_layer"], rel=1e-4
  )


def set_budgets(monkeypatch, location, size):
  """Leaves room only in `location`, and returns the config that goes with it."""
  budget = MemoryBudget(*(size * (location == name) for name in ("device", "host")))
  monkeypatch.setattr(execution, "measure_memory_budget", lambda _: budget)
  if location == "host":  # A CPU has no memory apart from its devices'.
    monkeypatch.setattr(planning, "_list_locations", lambda _: ("device", "host"))
  return {"cache_limit": size * (location == "disk") / 1e9}


@pytest.mark.parametrize("name", ["convnext", "dinov3", "dust3r", "lrm", "resnet", "sam"])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_a_network_resumes_from_its_stored_state_at_any_layer(name, dtype):
  model, recorded = (
    dc.load_backbone(GOLDEN / name, dtype=dtype),
    np.load(GOLDEN / name / "expected.npz"),
  )
  images = recorded["input"].astype(np.float32)

  @jax.jit
  def advance_through_layers(params, state):
    grids = {}
    for layer in model.all_layers:
      state = jax.lax.optimization_barrier(model.apply.advance(params, state, layer))
      grids[layer] = state.grid
    return grids

  direct = model(images, model.all_layers)
  for layer, grid in advance_through_layers(model.params, images).items():
    assert grid.dtype == dtype
    assert relative_error(grid, np.asarray(direct[layer].astype(dtype), float)) < 1e-6
    if dtype == "float32":
      assert relative_error(grid, recorded[f"layer_{layer}"]) < 1e-5


@pytest.mark.parametrize(
  ("location", "layer_count"),
  [("device", 1), ("device", 2), ("device", 4), ("host", 1), ("disk", 1), ("disk", 2)],
)
def test_each_image_is_decoded_once_and_passes_each_block_once(
  location, layer_count, expected, checkpoint, config, monkeypatch
):
  config |= JOB | set_budgets(monkeypatch, location, 1.01 * layer_count * LAYER_BYTES)
  block_runs, decodes = collections.Counter(), []
  advance, decode = extraction.Extractor.advance_batch, dc.Preprocessing.decode

  def count_blocks(self, start, stop, batch):
    block_runs.update(range(0 if start is None else start + 1, stop + 1))
    return advance(self, start, stop, batch)

  monkeypatch.setattr(extraction.Extractor, "advance_batch", count_blocks)
  monkeypatch.setattr(dc.Preprocessing, "decode", lambda *x: decodes.append(1) or decode(*x))
  (need,) = dc.check(checkpoint, **config)["needs"]
  report = dc.evaluate(checkpoint, **config)
  (cost,) = report["costs"]
  assert_same_result(report["results"][0], expected)
  assert cost["location"] == need["location"] == location
  assert cost["decodes"] == need["decodes"] == len(decodes) == IMAGE_COUNT
  assert cost["forward_passes"] == need["passes"] == PASS_COUNT
  assert min(cost["seconds"].values()) > 0
  batch_count = 6 + 1 + 1  # Of eight passes, in the three splits.
  assert block_runs == (dict.fromkeys(range(4), batch_count) if layer_count < 4 else {})
  assert not toys.stored_features(config["cache_dir"])


@pytest.mark.parametrize(
  ("memory_rows", "disk_rows", "note", "decode_repeats"),
  [
    (512 + 768, 0, "on the devices, each from the pixels", 1),
    (512, 768, "on the devices, each from the pixels", 1),
    (512, 0, "on the devices, each from the files", 3),
    (0, 512, "in a temporary file, each from the files", 3),
  ],
)
def test_a_model_that_cannot_resume_keeps_its_pixels_if_they_fit(
  memory_rows, disk_rows, note, decode_repeats, config, passes, monkeypatch
):
  """An image has 768 bytes of pixels, and 512 of tokens at each of the three layers."""

  def apply(params, images, layers):
    grid = toys.toy_apply(params, images, (0,))[0]
    return {layer: grid ** (1 + layer) for layer in layers}

  model, config = toys.backbone(apply=apply, layers=(0, 1, 2)), config | JOB
  (expected,) = dc.evaluate(model, **config | {"cache_limit": 0})["results"]
  passes.clear()
  limits = {"memory_limit": memory_rows, "cache_limit": disk_rows}
  config |= {name: 1.01e-9 * PASS_COUNT * size for name, size in limits.items()}
  (need,), report = dc.check(model, **config)["needs"], dc.evaluate(model, **config)
  assert note in need["note"]
  assert_same_result(report["results"][0], expected)
  assert report["costs"][0]["decodes"] == need["decodes"] == IMAGE_COUNT * decode_repeats
  assert report["costs"][0]["forward_passes"] == need["passes"] == len(passes) == 3 * PASS_COUNT


def test_recomputing_every_batch_gives_the_same_result(expected, checkpoint, config):
  report = dc.evaluate(checkpoint, **config | JOB, memory_limit=0, cache_limit=0)
  assert report["costs"][0]["location"] == "none"
  assert_same_result(report["results"][0], expected)


@pytest.mark.parametrize("layer_count", [1, 2])
def test_the_buffers_never_exceed_the_budget(layer_count, checkpoint, config, monkeypatch):
  """Every later layer is made to lead, so that the retained one keeps changing."""
  config |= JOB | set_budgets(monkeypatch, "device", 1.01 * layer_count * LAYER_BYTES)
  alive, peaks, fit, errors = weakref.WeakSet(), [], training.fit, iter([9, 8, 10, 7])

  class TrackedBuffer(buffers.DeviceBuffer):
    def __init__(self, layout, row):
      super().__init__(layout, row)
      self.byte_count = len(layout.items) * row.size * 4
      alive.add(self)
      peaks.append(sum(each.byte_count for each in alive))

  def fit_with_error(*arguments, seeds, **options):
    ((result,),) = fit(*arguments, seeds=seeds, **options)
    return [[result._replace(validation_error=next(errors)) if 23 in seeds else result]]

  monkeypatch.setattr(hidden_states, "DeviceBuffer", TrackedBuffer)
  monkeypatch.setattr(training, "fit", fit_with_error)
  gc.disable()  # A reference cycle must not be what frees gigabytes.
  try:
    assert dc.evaluate(checkpoint, **config)["results"][0]["layer"] == 3
    assert not alive
  finally:
    gc.enable()
  assert 0.95 * layer_count * LAYER_BYTES < max(peaks) <= layer_count * LAYER_BYTES


@pytest.mark.parametrize("location", ["device", "host"])
def test_tokens_that_fit_on_the_devices_never_reach_the_host(
  location, expected, checkpoint, config, accelerator, monkeypatch
):
  """A CPU's arrays bypass `jax.transfer_guard`, so this watches their conversion to NumPy."""
  config |= JOB | set_budgets(monkeypatch, location, 1.01 * LAYER_BYTES) | {"batch_size": 3}
  shapes, device_get, asarray = [], jax.device_get, np.asarray

  def record_shapes(function):
    def convert(tree, *arguments, **options):
      shapes.extend(x.shape for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
      return function(tree, *arguments, **options)

    return convert

  monkeypatch.setattr(jax, "device_get", record_shapes(device_get))
  monkeypatch.setattr(np, "asarray", record_shapes(asarray))
  assert_same_result(dc.evaluate(checkpoint, **config)["results"][0], expected)
  token_batches = [shape for shape in shapes if shape[1:] == (16, 16) and shape[0] > 2]
  assert len(token_batches) == (4 * (15 + 1 + 2) if location == "host" else 0)


@pytest.mark.parametrize("stop_at", [2, 5, 8])
def test_a_stopped_search_resumes_to_the_same_result(stop_at, checkpoint, config, monkeypatch):
  config |= JOB | set_budgets(monkeypatch, "device", 1.01 * LAYER_BYTES)
  monkeypatch.setattr("depthcues_jax.journal.CHECKPOINT_SECONDS", 0)
  train_chunk, calls = training.train_chunk, []

  def train_or_stop(*arguments):
    calls.append(1)
    if len(calls) == limit:
      raise KeyboardInterrupt
    return train_chunk(*arguments)

  monkeypatch.setattr(training, "train_chunk", train_or_stop)
  limit = None
  uninterrupted, chunk_count = dc.evaluate(checkpoint, **config)["results"], len(calls)
  limit = chunk_count + stop_at
  with pytest.raises(KeyboardInterrupt):
    dc.evaluate(checkpoint, **config)
  assert dc.evaluate(checkpoint, **config)["results"] == uninterrupted
  assert len(calls) == 2 * chunk_count + 1


def test_a_network_whose_layers_change_shape_is_searched_in_one_pass(config):
  model = dc.load_backbone(GOLDEN / "resnet")
  config |= JOB | {"tasks": "elevation", "image_size": 32, "layers": "0,1,2", "cache_limit": 0}
  (together,) = dc.check(model, **config)["needs"]
  weight_bytes = sum(x.nbytes for x in jax.tree.leaves(model.params))
  report = dc.evaluate(model, memory_limit=(together["memory"] - weight_bytes - 1) / 1e9, **config)
  assert report["costs"][0]["forward_passes"] == IMAGE_COUNT
  assert_same_result(report["results"][0], dc.evaluate(model, **config)["results"][0])


def test_features_that_are_not_finite_name_their_image(config):
  with pytest.raises(dc.InputError, match=r"not finite for images/train0\.png"):
    dc.evaluate(toys.broken(), tasks="elevation", cache_limit=0, **config)


def test_padding_that_is_not_finite_is_stored_as_zeros(config, data_dir):
  """Pooling multiplies it by zero, and a model that standardises each image turns black to NaN."""
  model = toys.backbone(
    apply=lambda _, x, layers: {0: x / x.max((1, 2, 3), keepdims=True)}, layers=[0]
  )
  task, settings = (
    TASKS["elevation"],
    Settings.from_config(config | {"backbone": "x", "cache_limit": 0}),
  )
  splits = {"val": data.load_split(task, data.open_builder(task, "val", settings), settings)}
  tokens = toys.create_features(model, task, splits, settings).table(0, "val")["tokens"].array
  assert tokens.max(axis=(1, 2)).tolist() == pytest.approx([1] * 3 + [0] * 5)
