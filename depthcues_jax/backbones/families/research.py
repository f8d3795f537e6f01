"""Configs of CroCo, DUSt3R and OpenLRM, whose keys are their constructors' arguments."""

import dataclasses
import re

from depthcues_jax.backbones.architecture import Architecture
from depthcues_jax.backbones.dust3r import Dust3rSpec
from depthcues_jax.backbones.families import timm
from depthcues_jax.backbones.families.config import Config
from depthcues_jax.backbones.lrm import LRMSpec
from depthcues_jax.backbones.positions import Rope
from depthcues_jax.backbones.vit import ViTSpec
from depthcues_jax.preprocessing import HALF, Preprocessing

_LRM_ENCODERS = {
  f"dinov2_vit{size[0]}14_reg": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")
}


def read_croco(config: Config) -> tuple[Architecture, Preprocessing]:
  """CroCo's encoder alone, or with its decoders if it has DUSt3R's head."""
  config = config.with_defaults(
    img_size=224,
    patch_size=16,
    mlp_ratio=4,
    pos_embed="cosine",
    enc_embed_dim=768,
    enc_depth=12,
    enc_num_heads=12,
    dec_embed_dim=512,
    dec_depth=8,
    dec_num_heads=16,
  )
  config.require(norm_im2_in_dec=True)
  rope = re.fullmatch(r"RoPE(\d+)", str(config["pos_embed"]))
  if not rope and (config["pos_embed"] != "cosine" or "head_type" in config):
    raise config.refusal("pos_embed", ["RoPE100"])
  size, patch = config.side("img_size"), config.side("patch_size")
  encoder = ViTSpec(
    width=config["enc_embed_dim"],
    depth=config["enc_depth"],
    heads=config["enc_num_heads"],
    patch=patch,
    grid=size // patch,
    mlp_ratio=config["mlp_ratio"],
    positions=Rope("croco", float(rope[1])) if rope else "plain",
    class_token=False,
    layer_scale=False,
  )
  if "head_type" not in config:
    return encoder, Preprocessing(size, "lanczos")
  decoder = (config[f"dec_{key}"] for key in ("embed_dim", "depth", "num_heads"))
  return Dust3rSpec(encoder, *decoder), Preprocessing(size, "lanczos", **HALF)


def read_lrm(config: Config) -> tuple[Architecture, Preprocessing]:
  config.require(encoder_type="dinov2")
  named = timm.architecture(config.choose("encoder_model_name", _LRM_ENCODERS))
  size = config.get("encoder_img_size", named.grid * named.patch)
  encoder = dataclasses.replace(
    named,
    width=config["encoder_feat_dim"],
    depth=config.get("encoder_depth", named.depth),
    heads=config.get("encoder_num_heads", named.heads),
    grid=size // named.patch,
    registers=4,
  )
  spec = LRMSpec(
    encoder,
    width=config["transformer_dim"],
    depth=config["transformer_layers"],
    heads=config["transformer_heads"],
    camera_width=config["camera_embed_dim"],
    plane_side=config["triplane_low_res"],
  )
  return spec, Preprocessing(size, mean=(0, 0, 0), std=(1, 1, 1))
