"""The six cues by the paper's method: a search over four layers, then five seeds.

python -m depthcues_jax.main --config=depthcues --config.backbone=dinov2-b14 --workdir=runs/a

Without `data_dir`, it downloads 6.7 GB. It is meant for an accelerator: on a CPU, it needs
155 GB of free disk (docs/execution.md). These scores are not comparable with the published
ones, which come from code that departs from the method: see `reproduce`.
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
  config = ml_collections.ConfigDict()
  config.backbone = "dinov2-b14"
  config.tasks = "elevation,light_shadow,occlusion,perspective,size,texture_grad"
  config.data_dir = ml_collections.config_dict.placeholder(str)
  config.protocol = "standard"
  config.layers = "search"
  config.seeds = "23,1,2,3,4"
  return config
