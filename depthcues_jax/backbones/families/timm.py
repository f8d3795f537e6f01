"""Configs in timm's layout, where the architecture is a name and at most a few arguments."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from depthcues_jax.backbones.architecture import Architecture
from depthcues_jax.backbones.convnext import ConvNeXtSpec
from depthcues_jax.backbones.families.config import Config
from depthcues_jax.backbones.positions import Rope
from depthcues_jax.backbones.resnet import ResNetSpec
from depthcues_jax.backbones.vit import ViTSpec
from depthcues_jax.preprocessing import Preprocessing

# Width, depth, heads and MLP ratio.
_SIZES = {
  "tiny": (192, 12, 3, 4),
  "small": (384, 12, 6, 4),
  "base": (768, 12, 12, 4),
  "large": (1024, 24, 16, 4),
  "so400m": (1152, 27, 16, 4304 / 1152),
  "huge": (1280, 32, 16, 4),
  "giant": (1408, 40, 16, 48 / 11),
  "small_plus": (384, 12, 6, 4),
  "huge_plus": (1280, 32, 20, 4),
  "7b": (4096, 40, 32, 2),
}
_VIT_NAME = re.compile(
  rf"(vit|deit3?|samvit)_({'|'.join(_SIZES)})_patch(\d+)"
  r"(?:_(clip(?:_quickgelu)?|siglip|(?:reg4_)?dinov2|dinov3(?:_qkvb)?))?(?:_(\d+))?"
)
_SWIGLU = {"activation": "silu", "gated": True}
# Each pattern that matches a transformer's name changes its spec, in this order.
_VIT_OPTIONS: dict[str, dict[str, Any]] = {
  "^(vit_|deit_|samvit_)(?!.*dinov)": {"layer_scale": False},
  "^deit3|reg4": {"class_position": False},
  "clip": {"pre_norm": True, "epsilon": 1e-5},
  "quickgelu": {"activation": "quick_gelu"},
  "siglip": {"class_token": False},
  "patch32_siglip|large_patch16_siglip_512|so400m_patch16_siglip": {"activation": "gelu_tanh"},
  "dinov2": {"grid": 37},
  "giant.*dinov2": {"width": 1536, "heads": 24, "mlp_ratio": 8 / 3, **_SWIGLU},
  "reg4|dinov3": {"registers": 4},
  "dinov3": {"grid": 16, "epsilon": 1e-5, "positions": Rope("dinov3"), "biases": ""},
  "qkvb": {"biases": "qv"},
  "(_plus|7b)_.*dinov3": _SWIGLU,
  "samvit": {"grid": 64, "positions": "plain", "class_token": False, "window": 14, "epsilon": 1e-5},
}

_STAGES = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}
_STAGES |= {101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_CONVOLUTIONAL: dict[str, Architecture] = {
  **{f"resnet{n}": ResNetSpec(_STAGES[n], (64, 128, 256, 512), ()) for n in (18, 34)},
  **{f"resnet{n}": ResNetSpec(_STAGES[n]) for n in (50, 101, 152)},
  **{f"seresnet{n}": ResNetSpec(_STAGES[n], squeeze_excite=True) for n in (50, 101, 152)},
  **{f"wide_resnet{n}_2": ResNetSpec(_STAGES[n], bottleneck=(0.5, 0.5)) for n in (50, 101)},
  **{
    f"resnext{n}_{groups}x{width}d": ResNetSpec(
      _STAGES[n], bottleneck=(groups * width / 256,) * 2, groups=groups
    )
    for n, groups, width in [(50, 32, 4), (101, 32, 4), (101, 32, 8), (101, 32, 16), (101, 64, 4)]
  },
  "senet154": ResNetSpec(
    _STAGES[152],
    bottleneck=(0.5, 1),
    stem=(64, 64, 128),
    groups=64,
    shortcut_size=3,
    squeeze_excite=True,
  ),
  "convnext_tiny": ConvNeXtSpec((3, 3, 9, 3), (96, 192, 384, 768)),
  **{
    f"convnext_{size}": ConvNeXtSpec((3, 3, 27, 3), (width, 2 * width, 4 * width, 8 * width))
    for size, width in {"small": 96, "base": 128, "large": 192, "xlarge": 256}.items()
  },
}

# The model_args that are understood, and the fields that they set.
_ARGUMENTS: dict[type, dict[str, str]] = {
  ViTSpec: {
    "embed_dim": "width",
    "depth": "depth",
    "num_heads": "heads",
    "mlp_ratio": "mlp_ratio",
    "patch_size": "patch",
    "window_size": "window",
    "global_attn_indexes": "global_blocks",
  },
  ResNetSpec: {"layers": "depths", "channels": "widths"},
  ConvNeXtSpec: {"depths": "depths", "dims": "widths"},
}
_WITHOUT_EFFECT = re.compile(
  r"num_classes|global_pool|fc_norm|(\w+_)?drop(_path)?_rate|(dynamic_)?img_size"
)


def architecture(name: str) -> Any:
  """The spec that timm builds under a name, or None if there is none like it here."""
  match = _VIT_NAME.fullmatch(name)
  if not match or (match[1] == "samvit" and match[5]):  # That SAM has no position table.
    return _CONVOLUTIONAL.get(name)
  width, depth, heads, mlp_ratio = _SIZES[match[2]]
  patch = int(match[3])
  spec = ViTSpec(width, depth, heads, patch, int(match[5] or 224) // patch, mlp_ratio)
  for pattern, options in _VIT_OPTIONS.items():
    if re.search(pattern, name):
      spec = dataclasses.replace(spec, **options)
  return dataclasses.replace(spec, global_blocks=spec.candidates) if spec.window else spec


def read(config: Config) -> tuple[Architecture, Preprocessing]:
  spec = architecture(str(config["architecture"]))
  if spec is None:
    raise config.refusal("architecture")
  arguments = config.section("model_args")
  stated = config.section("pretrained_cfg") or config  # Older files are flat.
  spec = dataclasses.replace(spec, **_changes(spec, arguments))
  preprocessing = preprocessing_of(stated)
  if not isinstance(spec, ViTSpec):
    return spec, preprocessing
  if "img_size" in arguments:
    spec = dataclasses.replace(spec, grid=arguments.side("img_size") // spec.patch)
  elif "input_size" in stated:
    spec = dataclasses.replace(spec, grid=preprocessing.size // spec.patch)
  return spec, dataclasses.replace(preprocessing, size=spec.grid * spec.patch)


def preprocessing_of(pretrained_cfg: Mapping[str, Any]) -> Preprocessing:
  return Preprocessing(
    size=pretrained_cfg.get("input_size", [224])[-1],
    resize=pretrained_cfg.get("interpolation", "bicubic"),
    **{key: pretrained_cfg[key] for key in ("mean", "std") if key in pretrained_cfg},
  )


def _changes(spec: Architecture, arguments: Config) -> dict[str, Any]:
  fields, changes = _ARGUMENTS[type(spec)], {}
  for key, value in arguments.items():
    if key == "channels" and isinstance(spec, ResNetSpec) and spec.bottleneck:
      value = [4 * width for width in value]
    if key in fields:
      value = arguments.side(key) if key.endswith("_size") else value
      changes[fields[key]] = tuple(value) if isinstance(value, list) else value
    elif not _WITHOUT_EFFECT.fullmatch(key):
      raise arguments.refusal(key)
  return changes
