"""Small models in which every tensor is random, saved by their library and read by our loader."""

import dataclasses
import json

import cv2
import diffusers
import numpy as np
import oracles
import pytest
import torch
import transformers
from oracles import (
  GRID,
  ORACLES,
  TimmConvolutional,
  TimmViT,
  TransformersConvolutional,
  TransformersViT,
)
from toys import relative_error

import depthcues_jax as dc
from depthcues_jax.backbones import find_checkpoint
from depthcues_jax.backbones.families import transformers as transformers_family
from depthcues_jax.backbones.registry import REGISTRY
from depthcues_jax.backbones.vit import ViTSpec

pytestmark = pytest.mark.parity
TOLERANCE = 2e-5  # Tight enough to tell the exact GELU from the tanh one.
# The fields that make a model small. All its other options stay as the registry has them.
SIZES = {
  *("width", "depth", "heads", "grid", "window", "global_blocks", "depths", "widths"),
  *("vae_widths", "vae_groups", "vocabulary"),
}
OTHER_SIZES = {"dinov2-l14", "dinov2-b14-reg", "dinov2-l14-reg", "dinov2-g14-reg", "siglip2-l16"}
OTHER_SIZES |= {"dinov3-s16", "dinov3-l16"}
OTHER_LAYOUTS = {
  "vit": TransformersViT(transformers.ViTForImageClassification, {}),
  "vit without biases": TransformersViT(transformers.ViTModel, {"qkv_bias": False}),
  "clip": TransformersViT(transformers.CLIPModel, {"patch_size": 32}),
  "clip's vision half": TransformersViT(transformers.CLIPVisionModel, {"patch_size": 14}),
  "siglip's vision half": TransformersViT(transformers.SiglipVisionModel, {}),
  "dinov3": TransformersViT(transformers.DINOv3ViTModel, {"num_register_tokens": 4}),
  "gated dinov3": TransformersViT(
    transformers.DINOv3ViTModel,
    {"use_gated_mlp": True, "hidden_act": "silu", "query_bias": False, "value_bias": False},
  ),
  "resnet": TransformersConvolutional(transformers.ResNetForImageClassification, {}),
  "basic resnet": TransformersConvolutional(transformers.ResNetModel, {"layer_type": "basic"}),
  "convnext": TransformersConvolutional(transformers.ConvNextForImageClassification, {}),
  "timm's sam": oracles.TimmSam("samvit_base_patch16", "plain"),
  "timm's quick clip": TimmViT("vit_base_patch16_clip_quickgelu_224"),
  "timm's tanh siglip": TimmViT("vit_large_patch16_siglip_512"),
  "timm's giant dinov2 with registers": TimmViT("vit_giant_patch14_reg4_dinov2"),
  "timm's gated dinov3 with biases": TimmViT("vit_small_plus_patch16_dinov3_qkvb"),
  "timm's wide resnet": TimmConvolutional("wide_resnet50_2"),
}


def check(checkpoint, oracle, model, sizes):
  """Compares every layer. A transformer's sizes are in patches."""
  ours = checkpoint.fill(checkpoint.outline("small", None, "float32"))
  for size in sizes:
    size *= getattr(oracle, "patch", 1)
    images = np.random.default_rng(size).normal(size=(2, size, size, 3)).astype(np.float32)
    expected, grids = oracle.features(model, images), ours(images, ours.all_layers)
    errors = [relative_error(*pair) for pair in zip(grids.values(), expected, strict=True)]
    print(f"error at {size} pixels: {max(errors):.1e}")
    assert max(errors) < TOLERANCE


def sizes_for(spec):
  """The first is never the native one."""
  if isinstance(spec, ViTSpec):
    return (7, GRID, 3)
  return (70, 64) if spec.size_step == 1 else (3 * spec.size_step,)


@pytest.mark.parametrize("name", sorted(set(ORACLES) - OTHER_SIZES))
def test_a_registry_entry(name, tmp_path):
  oracle, entry = ORACLES[name], REGISTRY[name]
  oracle.save(model := oracle.small(), tmp_path)
  stated = find_checkpoint(str(tmp_path)).spec
  shrunk = SIZES | ({"text", "groups"} if name == "stablediffusion" else set())
  sizes = {key: value for key, value in vars(stated).items() if key in shrunk}
  small = dataclasses.replace(
    entry, location=str(tmp_path), spec=dataclasses.replace(entry.spec, **sizes)
  )
  check(small, oracle, model, sizes_for(small.spec))
  # Config files do not record that DINO and iBOT resize their tables in their own way.
  own_resize = {"positions": "offset"} if name in ("dino-b16", "ibot-b16") else {}
  assert small.spec == dataclasses.replace(stated, **own_resize)


@pytest.mark.parametrize("name", OTHER_LAYOUTS)
def test_a_folder_in_another_layout(name, tmp_path):
  oracle = OTHER_LAYOUTS[name]
  oracle.save(model := oracle.small(), tmp_path)
  checkpoint = find_checkpoint(str(tmp_path))
  check(checkpoint, oracle, model, sizes_for(checkpoint.spec)[:1])


def test_released_mae_reads_transformers_hidden_states(tmp_path):
  oracle = ORACLES["mae-b16"]
  model = oracle.small(mask_ratio=0.0)
  oracle.save(model, tmp_path)
  images = np.random.default_rng(0).normal(size=(1, 64, 64, 3)).astype(np.float32)
  with torch.no_grad():
    order = torch.arange(16.0)[None]
    states = model.vit(
      oracles.channels_first(images), order, output_hidden_states=True
    ).hidden_states
  for layer, grid in dc.load_backbone(tmp_path).under("released")(images, range(4)).items():
    assert relative_error(grid.reshape(1, 16, -1), states[layer][:, 1:].numpy()) < TOLERANCE


@pytest.mark.parametrize("model_type", transformers_family._FAMILIES)
def test_omitted_config_fields_have_transformers_defaults(model_type, tmp_path):
  config = transformers.AutoConfig.for_model(model_type)
  config.to_json_file(tmp_path / "config.json", use_diff=False)
  (tmp_path / "preprocessor_config.json").write_text('{"image_mean": 0.5}')
  expected = find_checkpoint(f"random:{tmp_path}")
  (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
  assert find_checkpoint(f"random:{tmp_path}") == expected


def test_omitted_config_fields_have_diffusers_defaults(tmp_path):
  stated = {"unet": {"use_linear_projection": True, "sample_size": 64}, "vae": {}}
  with torch.device("meta"):
    diffusers.UNet2DConditionModel(**stated["unet"]).save_config(tmp_path / "unet")
    diffusers.AutoencoderKL().save_config(tmp_path / "vae")
  transformers.CLIPTextConfig().save_pretrained(tmp_path / "text_encoder")
  expected = find_checkpoint(f"random:{tmp_path}")
  for part in expected.spec.parts:
    (tmp_path / part / "config.json").write_text(json.dumps(stated.get(part, {})))
  assert find_checkpoint(f"random:{tmp_path}") == expected
  (tmp_path / "scheduler").mkdir()
  (tmp_path / "scheduler/scheduler_config.json").write_text('{"num_train_timesteps": 1000}')
  with pytest.raises(dc.InputError, match=repr(diffusers.DDIMScheduler().config.beta_schedule)):
    find_checkpoint(f"random:{tmp_path}")


def test_shards_in_half_precision(tmp_path):
  oracle = OTHER_LAYOUTS["vit"]
  model = oracle.small().bfloat16()
  oracle.save(model, tmp_path, max_shard_size="100KB")
  assert len(list(tmp_path.glob("*.safetensors"))) > 2
  check(find_checkpoint(str(tmp_path)), oracle, model.float(), [5])


@pytest.mark.parametrize("shape", [(30, 47), (300, 200)])
def test_depth_anythings_filter_is_opencvs(shape):
  pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
  content = cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()
  expected = cv2.resize(pixels / 255, (70, 70), interpolation=cv2.INTER_CUBIC)
  preprocessing = dataclasses.replace(REGISTRY["depthanythingv2-b14"].preprocessing, size=70)
  assert relative_error(preprocessing.decode(content, "") / 255, expected) < TOLERANCE
