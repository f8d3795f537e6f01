"""A built-in model's cached work survives another device or JAX, but not other code or dtype."""

import pathlib
import shutil

import pytest
import toys

import depthcues_jax as dc
from depthcues_jax import hashing
from depthcues_jax.backbones import backbone, prompt
from depthcues_jax.baselines import BASELINES
from depthcues_jax.tuning.frozen import get_frozen_workload


def get_program_digests(checkpoint, dtype="bfloat16"):
  model = dc.load_backbone(checkpoint, dtype=dtype)
  joined = toys.adapter_for(model).apply(model, joined=True)
  frozen = get_frozen_workload(model, 3, {}, 0).backbone
  baselines = [baseline.stand_in() for baseline in BASELINES.values()]
  return [each.program_digest for each in (model, joined, frozen, *baselines)]


def test_features_from_a_cpu_are_reused_on_an_accelerator(checkpoint, config, request):
  config |= {"tasks": "size", "layers": 0, "seeds": 23, "epochs": 1, "dtype": "bfloat16"}
  assert dc.evaluate(checkpoint, **config)["costs"][0]["forward_passes"] == toys.IMAGE_COUNT
  request.getfixturevalue("accelerator")
  assert dc.evaluate(checkpoint, **config)["costs"][0]["forward_passes"] == 0


def test_the_diffusion_digest_survives_other_rounding_of_the_prompt(tmp_path, monkeypatch):
  def load_digest(assets_name):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / assets_name)
    path = pathlib.Path(__file__).parent / "golden/backbones/stablediffusion"
    return dc.load_backbone(path).weights_digest

  expected, layer_norm = load_digest("shared"), prompt.layer_norm
  monkeypatch.setattr(prompt, "layer_norm", lambda *inputs: layer_norm(*inputs) * (1 + 2**-22))
  assert load_digest("shared") == expected
  assert load_digest("empty") != expected


def test_built_in_keys_do_not_depend_on_the_lowered_program(checkpoint, monkeypatch):
  monkeypatch.setattr(backbone, "program_digest", lambda *_: pytest.fail("Lowered"))
  digests = get_program_digests(checkpoint)
  assert len(set(digests)) == len(digests)
  assert not set(digests[:3]) & set(get_program_digests(checkpoint, "float32"))


@pytest.mark.parametrize("name", ["vit.py", "attention.py", "numerics.py", "resampling.py"])
def test_built_in_keys_follow_the_source_text_and_not_its_path(
  name, checkpoint, tmp_path, monkeypatch
):
  expected = get_program_digests(checkpoint)
  copies = [pathlib.Path(shutil.copy(path, tmp_path)) for path in backbone._SOURCE_FILES]
  monkeypatch.setattr(backbone, "_SOURCE_FILES", copies)
  assert get_program_digests(checkpoint) == expected
  with (tmp_path / name).open("a") as file:
    file.write("EPSILON = 1\n")
  hashing.hash_sources.cache_clear()
  assert not set(get_program_digests(checkpoint)) & set(expected)
