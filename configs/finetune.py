"""Trains a LoRA adapter on the cues, then compares the original, tuned and joined models on depth.

python -m depthcues_jax.main --config=finetune --config.data_dir=data/depthcues --workdir=runs/ft

It needs NYUv2 and DIW, which are fetched by hand (docs/data.md). It is meant for an accelerator:
there are 15,120 steps of fine-tuning, and then about 800,000 backbone passes.
The backbone chooses the recipe, and docs/finetuning.md has the fields that change it.
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
  config = ml_collections.ConfigDict()
  config.backbone = "dinov2-b14"
  config.data_dir = ml_collections.config_dict.placeholder(str)
  config.tune_on = "elevation,light_shadow,occlusion,perspective,size,texture_grad"
  config.tasks = "nyuv2,diw"
  return config
