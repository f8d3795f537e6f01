"""Reads a checkpoint's architecture and preprocessing from its own config files."""

from depthcues_jax.backbones import files
from depthcues_jax.backbones.architecture import Architecture
from depthcues_jax.backbones.families import diffusers, research, timm, transformers
from depthcues_jax.backbones.families.config import Config
from depthcues_jax.preprocessing import Preprocessing


def identify(location: str) -> tuple[Architecture, Preprocessing]:
  """Downloads no weights. Refuses whatever would only be approximated."""
  if files.is_diffusers_layout(location):
    return diffusers.read(location)
  config = Config.read(location, "config.json")
  if "enc_embed_dim" in config or {"head_type", "output_mode"} <= config.keys():
    return research.read_croco(config)
  if "triplane_low_res" in config:
    return research.read_lrm(config)
  return transformers.read(config) if "model_type" in config else timm.read(config)
