"""Renders synthetic scenes and scores DINOv2-S on them. It needs no data set.

python -m depthcues_jax.main --config=demo

Expect a minute or two on two CPU cores, and every cue well above chance. These are not DepthCues
scores. Add --config.tasks=nyuv2,diw for depth estimation.
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
  config = ml_collections.ConfigDict()
  config.backbone = "dinov2-s14"
  config.data_dir = "@demo"
  config.image_size = 168
  config.epochs = 30
  config.seeds = "23,1,2"
  return config
