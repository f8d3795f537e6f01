"""Frozen models that turn images into feature grids."""

from depthcues_jax.backbones.backbone import Backbone
from depthcues_jax.backbones.loading import download_weights, find_checkpoint, load_backbone
from depthcues_jax.backbones.registry import list_backbones

__all__ = ["Backbone", "download_weights", "find_checkpoint", "list_backbones", "load_backbone"]
