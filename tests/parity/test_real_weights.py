"""Pretrained models, from a JPEG file to features. The weights are downloaded."""

import io
import os
import pathlib

import numpy as np
import pytest
import timm
import torch
import transformers
from oracles import ORACLES, TimmConvolutional, TimmViT, TransformersConvolutional, TransformersViT
from PIL import Image
from torchvision import transforms
from toys import relative_error

import depthcues_jax as dc

TOLERANCE = 1e-4
IMAGENET = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
PATCH_14 = {"patch_size": 14}
BY_HUB_ID = {
  "timm/vit_base_patch14_dinov2.lvd142m": (ORACLES["dinov2-b14"], 518),
  "facebook/dinov2-base": (TransformersViT(transformers.Dinov2Model, PATCH_14), 518),
  "facebook/sam-vit-base": (ORACLES["sam-b16"], 1024),
  "google/siglip-base-patch16-224": (TransformersViT(transformers.SiglipModel, {}), 224),
  "google/vit-base-patch16-224": (TransformersViT(transformers.ViTForImageClassification, {}), 224),
  "timm/resnet18.a1_in1k": (TimmConvolutional("resnet18"), 224),
  "timm/resnet50.a1_in1k": (TimmConvolutional("resnet50"), 224),
  "microsoft/resnet-50": (
    TransformersConvolutional(transformers.ResNetForImageClassification, {}),
    224,
  ),
}


def nearest(size):
  return [
    transforms.ToTensor(),
    IMAGENET,
    lambda x: torch.nn.functional.interpolate(x[None], size, mode="nearest")[0],
  ]


def pillow(size, resample, normalise=IMAGENET):
  return [lambda image: image.resize((size, size), resample), transforms.ToTensor(), normalise]


# The checkpoint, the paper's transform, and what its config must be told.
BY_NAME = {
  "dino-b16": ("timm/vit_base_patch16_224.dino", nearest(512), {}),
  "dinov2-b14": ("timm/vit_base_patch14_dinov2.lvd142m", pillow(518, Image.BICUBIC), {}),
  "dinov2-s14-reg": ("facebook/dinov2-with-registers-small", pillow(518, Image.BICUBIC), {}),
  "mae-b16": ("facebook/vit-mae-base", nearest(512), {}),
  "midas-l16": ("Intel/dpt-large", nearest(512), {"layer_norm_eps": 1e-6}),
  "resnet18": ("timm/resnet18.tv_in1k", pillow(518, Image.BILINEAR), {}),
  "resnet50": ("timm/resnet50.tv_in1k", pillow(518, Image.BILINEAR), {}),
  "sam-b16": ("facebook/sam-vit-base", nearest(512), {}),
}
# These add 3 GB of downloads, so only `pytest -m exhaustive` runs them.
EXHAUSTIVE_BY_NAME = {
  "dinov2-b14-reg": ("facebook/dinov2-with-registers-base", pillow(518, Image.BICUBIC), {}),
  "dinov2-l14": ("facebook/dinov2-large", pillow(518, Image.BICUBIC), {}),
  "dinov2-l14-reg": ("facebook/dinov2-with-registers-large", pillow(518, Image.BICUBIC), {}),
  "vit-b16": (
    "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k",
    pillow(512, Image.BICUBIC, transforms.Normalize(0.5, 0.5)),
    {},
  ),
}


@pytest.fixture(scope="module")
def jpeg():
  """A photograph if there is one to hand, and otherwise blurred noise."""
  if "DEPTHCUES_REFERENCE_DIR" in os.environ:
    return pathlib.Path(
      os.environ["DEPTHCUES_REFERENCE_DIR"], "realset/frames/0001.jpg"
    ).read_bytes()
  file, noise = io.BytesIO(), np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
  Image.fromarray(noise).resize((640, 480)).save(file, "JPEG")
  return file.getvalue()


def pretrained(oracle, hub_id, **options):
  if hub_id.startswith("timm/"):
    return timm.create_model(f"hf-hub:{hub_id}", pretrained=True).eval()
  return oracle.kind.from_pretrained(hub_id, **options).eval()


def check(name, oracle, model, steps, jpeg):
  pixels = transforms.Compose(steps)(Image.open(io.BytesIO(jpeg)).convert("RGB"))
  expected = oracle.features(model, pixels.permute(1, 2, 0)[None].numpy())
  ours = dc.load_backbone(name, dtype="float32")
  images = ours.preprocessing.normalise(ours.preprocessing.decode(jpeg, "photo")[None])
  error = max(relative_error(grid, expected[layer]) for layer, grid in ours(images).items())
  print(f"error: {error:.1e}")
  assert error < TOLERANCE


@pytest.mark.parity
@pytest.mark.parametrize("hub_id", BY_HUB_ID)
def test_a_hub_id_with_its_own_preprocessing(hub_id, jpeg):
  oracle, size = BY_HUB_ID[hub_id]
  model = pretrained(oracle, hub_id)
  if isinstance(oracle, TimmViT | TimmConvolutional):
    stated = timm.data.resolve_model_data_config(model)
    resample, statistics = Image.Resampling[stated["interpolation"].upper()], ("mean", "std")
  else:
    stated = transformers.AutoImageProcessor.from_pretrained(hub_id).to_dict()
    resample, statistics = stated["resample"], ("image_mean", "image_std")
  normalise = transforms.Normalize(*(stated[key] for key in statistics))
  check(hub_id, oracle, model, pillow(size, resample, normalise), jpeg)


@pytest.mark.parametrize(
  "name",
  [pytest.param(name, marks=pytest.mark.parity) for name in BY_NAME]
  + [pytest.param(name, marks=pytest.mark.exhaustive) for name in EXHAUSTIVE_BY_NAME],
)
def test_a_registry_entry_with_the_papers_preprocessing(name, jpeg):
  hub_id, steps, options = (BY_NAME | EXHAUSTIVE_BY_NAME)[name]
  try:
    model = pretrained(ORACLES[name], hub_id, **options)
  except OSError as error:
    pytest.skip(f"{hub_id} cannot be downloaded: {error}")
  check(name, ORACLES[name], model, steps, jpeg)


@pytest.mark.parity
def test_timm_in_pytorch_agrees_with_the_same_weights_in_jax():
  images = np.random.default_rng(0).normal(size=(2, 96, 96, 3)).astype(np.float32)
  theirs, ours = (dc.load_backbone(f"timm{each}resnet18.a1_in1k") for each in ":/")
  assert (theirs.layers, theirs.preprocessing) == (ours.layers, ours.preprocessing)
  expected = ours(images)
  assert max(relative_error(x, expected[k]) for k, x in theirs(images).items()) < TOLERANCE
