"""What can be checked of the GPU and TPU paths on a CPU: their arithmetic, and that they lower."""

import contextlib
import functools
import os
import subprocess
import sys
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from toys import relative_error

import depthcues_jax as dc
from depthcues_jax import batches, buffers, extraction, hardware, image_loading, training
from depthcues_jax.backbones import attention, find_checkpoint, kernels
from depthcues_jax.backbones.backbone import forward
from depthcues_jax.compilation import Program
from depthcues_jax.tuning import steps


def device(platform, version="", capability=None):
  client = types.SimpleNamespace(platform_version=version)
  return types.SimpleNamespace(platform=platform, client=client, compute_capability=capability)


DEVICES = {"tpu": device("tpu"), "cuda": device("gpu", "PJRT C API\ncuda 13000", "9.0")}
SPLASH = functools.partial(kernels.splash, interpret=True)
FUSED_CALLS = {"tpu": "tpu_custom_call", "cuda": "__cudnn$fmhaSoftmax"}


@contextlib.contextmanager
def pretending(platform):
  """Chooses that platform's kernels. Tracing cuDNN's asks for the library's version."""
  jax.clear_caches()
  with (
    mock.patch.object(
      attention, "choose_kernel", lambda _, *rest: kernels.choose_kernel(DEVICES[platform], *rest)
    ),
    mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", return_value=91200),
  ):
    yield lambda stage, *args: stage.trace(*args).lower(lowering_platforms=(platform,)).as_text()
  jax.clear_caches()


def test_fused_kernels_are_chosen_only_where_they_work():
  def chosen(where, dtype="bfloat16", channels=64, causal=False):
    kernel = kernels.choose_kernel(where, dtype, channels, causal)
    return getattr(kernel, "func", kernel).__name__

  assert [chosen(each) for each in DEVICES.values()] == ["splash", "cudnn"]
  assert chosen(device("gpu", "cuda 13000", "10.0")) == "cudnn"
  for other in (jax.devices()[0], device("gpu", "cuda", "7.5"), device("gpu", "rocm", "gfx942")):
    assert chosen(other) == "plain"
  for each in DEVICES.values():
    assert chosen(each, "float32") == chosen(each, channels=512) == "plain"
    assert chosen(each, causal=True) == "plain"


@pytest.fixture
def cudnn_by_xla(monkeypatch):
  real = jax.nn.dot_product_attention

  def stand_in(*arrays, implementation, **options):
    assert {x.shape[-1] % 8 for x in arrays} == {0}
    return real(*arrays, **options)

  monkeypatch.setattr("jax.nn.dot_product_attention", stand_in)


@pytest.mark.parametrize("kernel", [kernels.plain, SPLASH, kernels.cudnn])
@pytest.mark.parametrize(("length", "context", "channels"), [(133, 133, 64), (128, 77, 92)])
def test_a_kernel_attends_despite_its_padding(kernel, length, context, channels, cudnn_by_xla):
  rng = np.random.default_rng(0)
  shapes = [(2, length, 3, channels), (2, context, 3, channels), (2, context, 3, 64)]
  queries, keys, values = (rng.normal(0, 0.5, shape).astype(np.float32) for shape in shapes)
  weights = special.softmax(np.einsum("bqnk,btnk->bnqt", queries, keys), axis=-1)
  expected = np.einsum("bnqt,btnk->bqnk", weights, values)
  assert relative_error(kernel(queries, keys, values), expected) < 2e-6


def hand_differentiated(*heads):
  """The rule that a CPU uses in bfloat16, here in float32."""
  return jax.vmap(jax.vmap(kernels._attend_head, 1, 1))(heads)


@pytest.mark.parametrize(
  "kernel",
  [kernels.plain, hand_differentiated, pytest.param(SPLASH, marks=pytest.mark.slow), kernels.cudnn],
)
def test_a_kernels_gradient_is_that_of_plain_softmax_attention(kernel, cudnn_by_xla):
  rng = np.random.default_rng(0)
  heads = [rng.normal(0, 0.5, (2, length, 2, 12)).astype("f") for length in (9, 133, 133)]
  change = rng.standard_normal(heads[0].shape, np.float32)

  def attend(queries, keys, values):
    weights = jax.nn.softmax(jnp.einsum("bqnk,btnk->bnqt", queries, keys))
    return jnp.einsum("bnqt,btnk->bqnk", weights, values)

  ours, expected = (jax.jit(lambda f=f: jax.vjp(f, *heads)[1](change))() for f in (kernel, attend))
  assert max(map(relative_error, ours, expected)) < 2e-6


def test_a_cpu_takes_long_sequences_in_blocks_of_queries(monkeypatch):
  heads = np.random.default_rng(0).standard_normal((3, 1, 50, 2, 8), np.float32)
  whole = kernels.plain(*heads)
  monkeypatch.setattr(kernels, "_CACHED_SCORES", 700)
  assert relative_error(kernels.plain(*heads), whole) < 1e-6


def test_unfused_attention_takes_a_group_of_heads_at_a_time():
  """Stable Diffusion's scores for a whole batch would take 10 GiB."""
  heads = jax.ShapeDtypeStruct((32, 4096, 5, 64), "float32")
  with pretending("cuda") as lower:
    text = lower(attention.attend, heads, heads, heads, "float32")
  assert "64x4096x4096" in text
  assert "160x4096x4096" not in text


@pytest.mark.slow
@pytest.mark.parametrize("platform", DEVICES)
def test_every_family_lowers_at_full_size(platform):
  transformers = ["dinov2-b14", "dinov3-s16", "sam-b16", "dust3r-l16", "lrm-b14", "stablediffusion"]
  with pretending(platform) as lower:
    for name in [*transformers, "resnext50", "convnext-b16"]:
      model = find_checkpoint(name).outline(name, None, "bfloat16")
      images = jax.ShapeDtypeStruct((32, *[model.preprocessing.size] * 2, 3), jnp.float32)
      text = lower(forward, model.apply, model.layers, "bfloat16", model.params, images)
      assert (FUSED_CALLS[platform] in text) == (name in transformers), name


@pytest.mark.slow
def test_every_stage_of_a_run_lowers_over_eight_devices(checkpoint, data_dir, tmp_path):
  command = [sys.executable, __file__, checkpoint, data_dir, tmp_path]
  environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
  process = subprocess.run(command, env=environment, capture_output=True, text=True)
  assert process.returncode == 0, process.stderr[-5000:]


def lower_every_stage(checkpoint, data_dir, cache_dir):
  """Records what a run on an accelerator passes to each jitted function, and lowers those calls."""
  stages = {
    (module, name): value
    for module in (image_loading, extraction, buffers, batches, training, steps)
    for name, value in vars(module).items()
    if isinstance(value, jax.stages.Wrapped | Program) and value.__module__ == module.__name__
  }
  calls = {}

  def outline(x):
    if not isinstance(x, jax.Array):
      return x
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if x.committed else None)

  def record(stage, *args):
    shapes = jax.tree.map(outline, args)  # The arrays themselves may be donated.
    calls[stage, str(jax.tree.map(np.shape, args))] = shapes
    return stage(*args)

  with contextlib.ExitStack() as patches:
    patches.enter_context(mock.patch.object(hardware, "on_accelerator", return_value=True))
    for (module, name), stage in stages.items():
      spy = functools.partial(record, stage)
      patches.enter_context(mock.patch.object(module, name, spy))
    patches.enter_context(mock.patch("depthcues_jax.execution.Context.compile_ahead"))
    patches.enter_context(mock.patch.object(batches, "_CHUNK_BYTES", 512))
    config = {"data_dir": data_dir, "cache_dir": cache_dir, "image_size": 16, "dtype": "bfloat16"}
    dc.evaluate(checkpoint, tasks="elevation,size,nyuv2,diw", layers=1, epochs=1, seeds=1, **config)
    dc.evaluate(
      checkpoint, tasks="elevation", layers="2,3", epochs=1, seeds=23, memory_limit=1.2e-5, **config
    )
    config |= {"tune_on": "size", "tune_epochs": 1}
    for recipe in ("dinov2", "clip"):
      dc.train_adapter(checkpoint, workdir=f"{cache_dir}/{recipe}", tune_recipe=recipe, **config)
    assert {stage for stage, _ in calls} == set(stages.values())
    for platform, fused_call in FUSED_CALLS.items():
      with pretending(platform) as lower:
        for (stage, _), args in calls.items():
          text = lower(getattr(stage, "jitted", stage), *args)
          if stage.__name__ in ("take_step", "loss_sum", "_advance") or (
            stage.__name__ == "_compute_grids" and args[1] != (0,)
          ):
            assert fused_call in text
            assert "num_partitions = 8" in text
          if stage.__name__ in ("train_chunk", "take_step", "_write_batch"):
            assert "tf.aliasing_output" in text or "jax.buffer_donor" in text


if __name__ == "__main__":
  lower_every_stage(*sys.argv[1:])
