"""Names and shapes at full size, against models built on PyTorch's meta device."""

import dataclasses
import pathlib
import re
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from oracles import ORACLES

from depthcues_jax.backbones import weights
from depthcues_jax.backbones.families.timm import architecture
from depthcues_jax.backbones.registry import REGISTRY
from depthcues_jax.backbones.vit import ViTSpec

pytestmark = pytest.mark.parity
GOLDEN = pathlib.Path(__file__).parents[1] / "golden/backbones"
# No library builds these, so the small models from their authors' code are scaled up to the
# published sizes: the length that each axis grows to, and the depth of each stack.
WITHOUT_LIBRARY = {
  "croco-b16": ({48: 768, 144: 2304, 192: 3072}, {"enc_blocks": 12, "dec_blocks": 8}),
  "dust3r-l16": (
    {48: 1024, 144: 3072, 192: 4096, 32: 768, 96: 2304, 128: 3072},
    {"enc_blocks": 24, "dec_blocks": 12, "dec_blocks2": 12},
  ),
  "lrm-b14": (
    {48: 768, 144: 2304, 192: 3072, 96: 1536, 40: 1024, 50: 1 + 37**2},
    {"encoder.model.blocks": 12, "transformer.layers": 12},
  ),
}
TABLES = {"enc_pos_embed": (14**2, 768), "pos_embed": (1, 3 * 32**2, 768)}


def check_shapes(shapes, spec):
  """The real loader's check, on arrays that take no memory."""
  blanks = {name: np.broadcast_to(np.int8(0), shape) for name, shape in shapes.items()}
  with mock.patch.object(weights, "check_recomputed"):  # It compares values.
    weights.convert(blanks, spec, "the oracle")


def check_transformer(block, spec):
  """What shapes cannot show."""
  modules = list(block.modules())
  assert {each.eps for each in modules if hasattr(each, "eps")} == {spec.epsilon}
  counts = ("num_heads", "num_attention_heads")
  assert {getattr(x, key) for x in modules for key in counts if hasattr(x, key)} == {spec.heads}


def test_every_entry_is_covered():
  assert {*ORACLES, *WITHOUT_LIBRARY} == set(REGISTRY)


@pytest.mark.parametrize("name", ORACLES)
def test_a_registry_entry(name):
  oracle, spec = ORACLES[name], REGISTRY[name].spec
  with torch.device("meta"):
    model = oracle.full()
  check_shapes({key: tensor.shape for key, tensor in oracle.tensors(model).items()}, spec)
  if isinstance(spec, ViTSpec):
    check_transformer(oracle.blocks(model)[0], spec)
  if name == "stablediffusion":
    check_transformer(model.text_encoder.encoder.layers[0], spec.text)
    assert spec.heads == model.unet.config.attention_head_dim
    assert (spec.groups, spec.vae_groups) == (32, 32)


@pytest.mark.parametrize("name", WITHOUT_LIBRARY)
def test_an_entry_that_no_library_builds(name):
  folder, (lengths, depths) = GOLDEN / name.partition("-")[0], WITHOUT_LIBRARY[name]
  if name == "croco-b16":
    small = torch.load(folder / "CroCo.pth", weights_only=True)["model"]
  else:
    small = safetensors.torch.load_file(folder / "model.safetensors")
  shapes = {}
  for key, tensor in small.items():
    shape = TABLES.get(key, [lengths.get(length, length) for length in tensor.shape])
    if match := re.fullmatch(rf"({'|'.join(depths)})\.\d+\.(.*)", key):
      shapes |= {f"{match[1]}.{index}.{match[2]}": shape for index in range(depths[match[1]])}
    else:
      shapes[key] = shape
  check_shapes(shapes, REGISTRY[name].spec)


@pytest.mark.parametrize("name", [name for name in timm.list_models() if architecture(name)])
def test_every_timm_name_that_is_accepted(name):
  """A transformer's blocks are all alike, so only the first one's tensors are checked."""
  spec = architecture(name)
  with torch.device("meta"):
    model = timm.create_model(name)
  shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
  if isinstance(spec, ViTSpec):
    assert len(model.blocks) == spec.depth
    check_transformer(model.blocks[0], spec)
    activation = type(model.blocks[0].mlp.act).__name__.lower()
    assert activation == spec.activation.replace("_", "")
    if spec.window:
      assert [not block.window_size for block in model.blocks] == [
        index in spec.global_blocks for index in range(spec.depth)
      ]
    shapes = {key: x for key, x in shapes.items() if not re.match(r"blocks\.[1-9]", key)}
    spec = dataclasses.replace(spec, depth=1)
  check_shapes(shapes, spec)
