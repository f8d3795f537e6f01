"""Rewrites the small checkpoints and outputs that the default tests compare with.

python tests/parity/record.py
"""

import pathlib
import shutil

import numpy as np
import oracles
import transformers
from oracles import TransformersConvolutional, TransformersViT

GOLDEN = pathlib.Path(__file__).parents[1] / "golden/backbones"
NARROW = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16], "num_stages": 2}


def record(name, oracle, model, size):
  shutil.rmtree(GOLDEN / name, ignore_errors=True)
  oracle.save(model.half(), GOLDEN / name)
  images = np.random.default_rng(0).normal(size=(1, size, size, 3)).astype(np.float16)
  grids = oracle.features(model.float(), images.astype(np.float32))
  layers = {f"layer_{layer}": grid for layer, grid in enumerate(grids)}
  np.savez_compressed(GOLDEN / name / "expected.npz", input=images, **layers)


def main():
  sam = {"mlp_dim": 24, "global_attn_indexes": [1], "output_channels": 4}
  dinov3 = {"num_register_tokens": 2, "use_gated_mlp": True, "hidden_act": "silu"}
  for name, kind, table, options in [
    ("clip", transformers.CLIPVisionModel, "antialiased", {}),
    ("dinov3", transformers.DINOv3ViTModel, "", dinov3),
    ("sam", transformers.SamVisionModel, "plain", sam),
  ]:
    oracle = TransformersViT(kind, {"patch_size": 4}, table)
    record(name, oracle, oracle.small(**NARROW, **options), 20)
  for name, kind in [
    ("resnet", transformers.ResNetModel),
    ("convnext", transformers.ConvNextModel),
  ]:
    oracle = TransformersConvolutional(kind, STAGES)
    record(name, oracle, oracle.small(), 32)
  oracle = oracles.StableDiffusion()
  model = oracle.full((8, 16), (1, 2), vae=(4, 8), depth=1, groups=2, text=(8, 1, 2, 10))
  record("stablediffusion", oracle, oracles.randomise(model), 32)


if __name__ == "__main__":
  main()
