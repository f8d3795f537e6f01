"""Depth estimation: δ1 on NYUv2 and WHDR on DIW, with a search over four layers and five seeds.

python -m depthcues_jax.main --config=depth --config.data_dir=data/depthcues --workdir=runs/a

Both data sets are fetched by hand, and take about 100 GB of cache (docs/data.md). It is meant for
an accelerator: the backbone makes about 800,000 passes.
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
  config = ml_collections.ConfigDict()
  config.backbone = "dinov2-b14"
  config.tasks = "nyuv2,diw"
  config.data_dir = ml_collections.config_dict.placeholder(str)
  return config
