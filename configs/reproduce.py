"""The six cues as the authors' released code computes them, at the layers that they chose.

python -m depthcues_jax.main --config=reproduce --config.backbone=dinov2-b14 --workdir=runs/b

Use it to compare with published numbers. Without `data_dir`, it downloads 6.7 GB.
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
  config = ml_collections.ConfigDict()
  config.backbone = "dinov2-b14"
  config.data_dir = ml_collections.config_dict.placeholder(str)
  config.protocol = "released"
  config.layers = "published"
  config.dtype = "float32"
  return config
