"""Configs in transformers' layout. The defaults are that library's, as its files leave them out."""

import dataclasses
from collections.abc import Callable
from typing import Any

from depthcues_jax.backbones import hub
from depthcues_jax.backbones.architecture import Architecture
from depthcues_jax.backbones.convnext import ConvNeXtSpec
from depthcues_jax.backbones.families.config import Config
from depthcues_jax.backbones.positions import Rope
from depthcues_jax.backbones.resnet import ResNetSpec
from depthcues_jax.backbones.vit import ViTSpec
from depthcues_jax.preprocessing import CLIP, HALF, Preprocessing
from tfds_builders.errors import InputError

_ACTIVATIONS = {
  "gelu": "gelu",
  "gelu_new": "gelu_tanh",
  "gelu_pytorch_tanh": "gelu_tanh",
  "quick_gelu": "quick_gelu",
  "silu": "silu",
}
_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.


def transformer(config: Config, **options: Any) -> ViTSpec:
  """What all the transformers share. `options` are those of the spec."""
  config = config.with_defaults(
    hidden_size=768,
    num_hidden_layers=12,
    num_attention_heads=12,
    intermediate_size=3072,
    patch_size=16,
    image_size=224,
    layer_norm_eps=1e-6,
    hidden_act="gelu",
  )
  config.require(num_channels=3)
  width, heads, patch = (
    config["hidden_size"],
    config["num_attention_heads"],
    config.side("patch_size"),
  )
  if width % heads:
    raise config.refusal("num_attention_heads")
  shared = {
    "mlp_ratio": config["intermediate_size"] / width,
    "epsilon": config["layer_norm_eps"],
    "activation": config.choose("hidden_act", _ACTIVATIONS),
    "biases": "qkv" if config.get("qkv_bias", True) else "",
    "layer_scale": False,
  }
  grid = config.side("image_size") // patch
  return ViTSpec(width, config["num_hidden_layers"], heads, patch, grid, **shared | options)


def _vit(config: Config, **options: Any) -> ViTSpec:
  return transformer(config.with_defaults(layer_norm_eps=1e-12), **options)


def _mae(config: Config) -> ViTSpec:
  return _vit(config, positions="sincos", released_lag=1)


def _dpt(config: Config) -> ViTSpec:
  config.require(is_hybrid=False, backbone_config=None)
  return _vit(config.with_defaults(image_size=384))


def _dinov2(config: Config, **options: Any) -> ViTSpec:
  config = config.with_defaults(patch_size=14, mlp_ratio=4, hidden_size=768)
  spec = transformer(config, mlp_ratio=config["mlp_ratio"], layer_scale=True, **options)
  if not config.get("use_swiglu_ffn"):
    return spec
  # Two thirds as wide, to make up for the gate, and then a multiple of 8.
  hidden = -(-(int(spec.mlp_ratio * spec.width) * 2 // 3) // 8) * 8
  return dataclasses.replace(spec, mlp_ratio=hidden / spec.width, activation="silu", gated=True)


def _dinov2_with_registers(config: Config) -> ViTSpec:
  config = config.with_defaults(patch_size=16, num_register_tokens=4)
  return _dinov2(config, registers=config["num_register_tokens"])


def _depth_anything(config: Config) -> ViTSpec:
  small = {"image_size": 518, "hidden_size": 384, "num_attention_heads": 6}
  encoder = config.with_defaults(backbone_config=small).section("backbone_config")
  encoder = encoder.with_defaults(model_type="dinov2")
  return encoder.choose("model_type", {"dinov2": _dinov2})(encoder, positions="offset")


def _dinov3(config: Config) -> ViTSpec:
  config = config.with_defaults(
    hidden_size=384, num_attention_heads=6, intermediate_size=1536, layer_norm_eps=1e-5
  ).with_defaults(query_bias=True, key_bias=False, value_bias=True)
  config.require(proj_bias=True, mlp_bias=True, value_bias=config["query_bias"])
  biases = {False: "qv", True: "qkv"} if config["query_bias"] else {False: ""}
  return transformer(
    config,
    positions=Rope("dinov3", config.get("rope_theta", 100.0)),
    registers=config.get("num_register_tokens", 0),
    layer_scale=True,
    gated=config.get("use_gated_mlp", False),
    biases=config.choose("key_bias", biases),
  )


def _clip(config: Config) -> ViTSpec:
  config = config.with_defaults(patch_size=32, layer_norm_eps=1e-5, hidden_act="quick_gelu")
  return transformer(config, pre_norm=True)


def _siglip(config: Config) -> ViTSpec:
  return transformer(config.with_defaults(hidden_act="gelu_pytorch_tanh"), class_token=False)


def _sam(config: Config) -> ViTSpec:
  config = config.with_defaults(image_size=1024, hidden_size=768, mlp_ratio=4, window_size=14)
  config.require(use_abs_pos=True, use_rel_pos=True)
  hidden = config.get("mlp_dim") or int(config["mlp_ratio"] * config["hidden_size"])
  return transformer(
    config,
    mlp_ratio=hidden / config["hidden_size"],
    positions="plain",
    class_token=False,
    window=config.side("window_size"),
    global_blocks=tuple(config.get("global_attn_indexes", (2, 5, 8, 11))),
  )


def _resnet(config: Config) -> ResNetSpec:
  config = config.with_defaults(
    layer_type="bottleneck",
    depths=(3, 4, 6, 3),
    hidden_sizes=(256, 512, 1024, 2048),
    embedding_size=64,
  )
  config.require(
    num_channels=3,
    hidden_act="relu",
    downsample_in_first_stage=False,
    downsample_in_bottleneck=False,
  )
  bottleneck = config.choose("layer_type", {"basic": (), "bottleneck": ResNetSpec.bottleneck})
  depths, widths = tuple(config["depths"]), tuple(config["hidden_sizes"])
  return ResNetSpec(depths, widths, bottleneck, stem=(config["embedding_size"],))


def _convnext(config: Config) -> ConvNeXtSpec:
  config = config.with_defaults(depths=(3, 3, 9, 3), hidden_sizes=(96, 192, 384, 768))
  config.require(num_channels=3, patch_size=4, hidden_act="gelu")
  return ConvNeXtSpec(tuple(config["depths"]), tuple(config["hidden_sizes"]))


# By model_type: the reader, and how the family's image processor departs from `Preprocessing()`.
_FAMILIES: dict[str, tuple[Callable[[Config], Architecture], dict[str, Any]]] = {
  "clip": (_clip, CLIP),
  "clip_vision_model": (_clip, CLIP),
  "convnext": (_convnext, {}),
  "depth_anything": (_depth_anything, {}),
  "dinov2": (_dinov2, {}),
  "dinov2_with_registers": (_dinov2_with_registers, {}),
  "dinov3_vit": (_dinov3, {"resize": "bilinear"}),
  "dpt": (_dpt, HALF),
  "resnet": (_resnet, {}),
  "sam": (_sam, {"resize": "bilinear"}),
  "sam_vision_model": (_sam, {"resize": "bilinear"}),
  "siglip": (_siglip, HALF),
  "siglip_vision_model": (_siglip, HALF),
  "vit": (_vit, HALF | {"resize": "bilinear"}),
  "vit_mae": (_mae, {"resize": "bilinear"}),
}
# DINO is a `vit` and DINOv2's depth heads are a `dpt`, and both take ImageNet's statistics.
_TYPES_WITH_VARIED_STATISTICS = ("vit", "dpt")


def read(config: Config) -> tuple[Architecture, Preprocessing]:
  reader, usual = config.choose("model_type", _FAMILIES)
  config.require(quantization_config=None)
  # In the order in which transformers lets them override one another.
  spec = reader(config.section("vision_config_dict") or config.section("vision_config") or config)
  processor = _image_processor(config.location)
  if not processor and config["model_type"] in _TYPES_WITH_VARIED_STATISTICS:
    raise InputError(
      f"{config.location} has no preprocessor_config.json, and {config['model_type']} checkpoints"
      " differ in their image_mean and image_std. Save the model's image processor there."
    )
  size = spec.grid * spec.patch if isinstance(spec, ViTSpec) else _stated_size(processor)
  return spec, Preprocessing(size, **usual | _stated_pixels(processor))


def _image_processor(location: str) -> Config:
  """Newer checkpoints nest it in another file, which then takes precedence."""
  older = Config.read(location, "preprocessor_config.json", optional=True)
  try:
    whole = Config.read(location, "processor_config.json", optional=True)
  except hub.UnreachableError:
    if not older:
      raise
    return older  # Offline, a cache without a file listing cannot say that the newer is absent.
  return whole.section("image_processor") or older


def _stated_size(processor: Config) -> int:
  size = processor.get("crop_size") or processor.get("size") or {}
  if isinstance(size, int):
    return size
  return size.get("height") or size.get("shortest_edge") or 224


def _stated_pixels(processor: Config) -> dict[str, Any]:
  processor.require(do_rescale=True, rescale_factor=1 / 255)
  stated = {
    key: processor[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in processor
  }
  if not processor.get("do_normalize", True):
    stated = {"mean": 0, "std": 1}
  if "resample" in processor:
    stated["resize"] = processor.choose("resample", _FILTERS)
  return stated
