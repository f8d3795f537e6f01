"""Adapters as files and as backbones. Nothing here is trained."""

import json
import shutil
import sys

import jax
import numpy as np
import pytest
import toys
from toys import adapter_for, relative_error

import depthcues_jax as dc
from depthcues_jax.backbones import lora
from depthcues_jax.backbones.backbone import forward
from depthcues_jax.backbones.checkpoint import Checkpoint
from depthcues_jax.backbones.positions import Rope
from depthcues_jax.backbones.vit import ViTSpec

IMAGES = np.random.default_rng(0).standard_normal((2, 16, 16, 3), np.float32)


def last(model):
  return np.asarray(model(IMAGES, [3])[3])


@pytest.fixture
def saved(checkpoint, tmp_path):
  shutil.copytree(checkpoint, tmp_path / "base")
  adapter_for(dc.load_backbone(tmp_path / "base")).write(tmp_path / "adapter")
  return tmp_path / "adapter"


def test_factors_start_uniform_and_at_zero():
  spec = ViTSpec(256, 2, 2)
  factors = lora.draw(lora.shapes(spec, 4, [0, 1], ["query", "fc2"]), 23)
  for name, fan_in in (("block0.query_lora", 256), ("block1.fc2_lora", 1024)):
    scaled = factors[f"{name}.A"] * fan_in**0.5
    assert 0.99 < np.abs(scaled).max() <= 1
    assert scaled.std() == pytest.approx(3**-0.5, rel=0.05)
    np.testing.assert_array_equal(factors[f"{name}.B"], np.zeros((256, 4)))
  assert not np.allclose(factors["block0.query_lora.A"], factors["block1.query_lora.A"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_new_adapter_changes_no_feature(dtype, checkpoint):
  base = dc.load_backbone(checkpoint, dtype=dtype)
  tuned = adapter_for(base, range(4), lora.TARGETS, spread=0).apply(base, joined=False)
  np.testing.assert_array_equal(last(tuned), last(base))


@pytest.mark.parametrize("options", [{}, {"gated": True, "positions": Rope("croco"), "biases": ""}])
def test_merged_and_unmerged_adapters_agree_and_leave_the_base_alone(options):
  source = Checkpoint(None, ViTSpec(16, 4, 2, 4, 4, **options), dc.Preprocessing(16))
  base = source.fill(source.outline("small", None, "float32"))
  before = jax.tree.map(np.array, base.params)
  adapter = adapter_for(base, (1, 3), lora.TARGETS)
  merged, unmerged = adapter.apply(base, joined=False), adapter.outline(base, joined=False)
  assert jax.tree.structure(merged.params) == jax.tree.structure(base.params)
  assert relative_error(last(merged), last(unmerged)) < 1e-6
  assert relative_error(last(merged), last(base)) > 0.05
  jax.tree.map(np.testing.assert_array_equal, base.params, before)


def test_bfloat16_keeps_an_update_that_a_rounded_kernel_would_lose(checkpoint, any_backend):
  exact, rounded = (dc.load_backbone(checkpoint, dtype=x) for x in ("float32", "bfloat16"))
  small, zero = (adapter_for(exact, targets=["fc2"], spread=spread) for spread in (1e-3, 0))
  images = np.random.default_rng(1).standard_normal((2000, 16, 16, 3), np.float32)
  expected, actual = (
    np.subtract(*(each.apply(x, joined=False)(images, [3])[3] for each in (small, zero))).ravel()
    for x in (exact, rounded)
  )
  # The update is below the features' own rounding, so it shows in their mean and not in each.
  assert actual @ expected / (expected @ expected) == pytest.approx(1, abs=0.05)


def test_gradients_agree_in_both_dtypes_and_with_forward_mode(checkpoint):
  def energy(dtype):
    model = dc.load_backbone(checkpoint, dtype=dtype)
    return lambda images: (model(images, [1])[1] ** 2).sum()

  exact, rounded = (jax.grad(energy(dtype))(IMAGES) for dtype in ("float32", "bfloat16"))
  assert relative_error(rounded, exact) < 0.05
  _, slope = jax.jvp(energy("float32"), [IMAGES], [exact])
  assert float(slope) == pytest.approx(float((exact**2).sum()), rel=1e-4)


def test_the_joined_model_has_the_tuned_channels_first_and_runs_shared_blocks_once(saved):
  base, tuned = dc.load_backbone(saved.parent / "base"), dc.load_backbone(saved)
  joined = dc.load_backbone(f"joined:{saved}")
  assert relative_error(last(joined), np.concatenate([last(tuned), last(base)], -1)) < 1e-6

  def flops(model, layer):
    lowered = forward.lower(model.apply, (layer,), "float32", model.params, IMAGES)
    return lowered.compile().cost_analysis()["flops"]

  block = flops(base, 3) - flops(base, 2)
  assert flops(joined, 3) == pytest.approx(flops(base, 3) + block, rel=0.02)
  with pytest.raises(dc.InputError, match=r"Valid choices: 0, 1, 2, 3."):
    joined(IMAGES, [4])


def test_an_adapter_for_other_weights_is_refused(saved, config, tmp_path):
  tensors = toys.vit_tensors()
  tensors["encoder.layer.0.mlp.fc1.weight"][0, 0] *= 1.02
  toys.write_checkpoint(tmp_path / "base", tensors)
  for load in (dc.load_backbone, lambda name: dc.evaluate(name, tasks="size", **config)):
    with pytest.raises(dc.InputError, match="was trained on other weights"):
      load(f"joined:{saved}")
  toys.write_checkpoint(tmp_path / "base", toys.vit_tensors(), num_attention_heads=4)
  with pytest.raises(dc.InputError, match="or another architecture"):
    dc.load_backbone(saved)
  with pytest.raises(dc.InputError, match="does not fit random:dinov2-s14"):
    dc.load_backbone(saved, base="random:dinov2-s14")
  with pytest.raises(dc.InputError, match="cannot take an adapter"):
    dc.load_backbone(saved, base=toys.backbone())


def test_a_base_that_has_moved_can_be_named(saved, checkpoint, tmp_path):
  expected = last(dc.load_backbone(saved))
  shutil.rmtree(tmp_path / "base")
  with pytest.raises(
    dc.InputError, match=r'needs the model .*base. If that has moved, change "base"'
  ):
    dc.load_backbone(saved)
  np.testing.assert_array_equal(last(dc.load_backbone(saved, base=checkpoint)), expected)
  edit_config(saved, base=str(checkpoint))
  np.testing.assert_array_equal(last(dc.load_backbone(saved)), expected)


def edit_config(folder, **changes):
  config = json.loads((folder / "config.json").read_text()) | changes
  (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")  # As Notepad may.


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"version": 2}, "has version 2, not 1. Upgrade"),
    ({"base": None}, "has base=None"),
    ({"blocks": []}, r"has blocks=\[\]"),
    ({"blocks": [2]}, "does not fit"),
    ({"blocks": ["3"]}, "does not fit"),
    ({"targets": [["query"]]}, "does not fit"),
    ({"training": None}, "has training=None"),
    ({"rank": 3}, "does not fit"),
    ({"base": "this:factory"}, "Unknown backbone 'this:factory'"),
  ],
)
def test_a_wrong_config_is_refused(changes, message, saved):
  edit_config(saved, **changes)
  with pytest.raises(dc.InputError, match=message):
    dc.load_backbone(saved)
  assert "this" not in sys.modules


def test_damaged_tensors_are_refused(saved):
  toys.flip_a_bit(file := saved / "adapter.safetensors")
  with pytest.raises(dc.InputError, match=r"adapter.safetensors is damaged"):
    dc.load_backbone(saved)
  file.unlink()
  with pytest.raises(dc.InputError, match=r"has no adapter.safetensors"):
    dc.load_backbone(saved)


def test_only_an_adapter_can_be_joined_or_given_a_base(checkpoint):
  for name in (checkpoint, "dinov2-b14", "nowhere"):
    with pytest.raises(dc.InputError, match="joined: takes the folder of an adapter"):
      dc.load_backbone(f"joined:{name}")
  with pytest.raises(dc.InputError, match="neither a folder nor a known bucket"):
    dc.load_backbone("nowhere://adapter")
  with pytest.raises(dc.InputError, match="base is for adapters"):
    dc.load_backbone(checkpoint, base=checkpoint)
