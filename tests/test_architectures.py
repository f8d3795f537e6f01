"""Every built-in architecture, small, against recorded outputs and through whole runs."""

import dataclasses
import pathlib
import re
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import toys
from toys import relative_error

import depthcues_jax as dc
from depthcues_jax import lineup
from depthcues_jax.backbones import find_checkpoint
from depthcues_jax.backbones.diffusion import image_noise
from depthcues_jax.backbones.registry import PAPER, REGISTRY
from depthcues_jax.settings import Settings

GOLDEN = pathlib.Path(__file__).parent / "golden/backbones"
# Without CroCo, whose file only PyTorch can read.
RECORDED = ["clip", "convnext", "dinov3", "dust3r", "lrm", "resnet", "sam", "stablediffusion"]
QUICK = ["dust3r", "resnet", "sam"]


@pytest.mark.parametrize("name", [*RECORDED, pytest.param("croco", marks=pytest.mark.parity)])
def test_every_layer_matches_the_recorded_one(name):
  model, expected = dc.load_backbone(GOLDEN / name), dict(np.load(GOLDEN / name / "expected.npz"))
  grids = model(expected.pop("input").astype(np.float32), model.all_layers)
  assert [f"layer_{layer}" for layer in grids] == sorted(expected)
  error = max(relative_error(grid, expected[f"layer_{layer}"]) for layer, grid in grids.items())
  print(f"error: {error:.1e}")
  assert error < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDED)
def test_bfloat16_changes_the_features_only_slightly(name):
  model = dc.load_backbone(GOLDEN / name, dtype="bfloat16")
  expected, layer = np.load(GOLDEN / name / "expected.npz"), model.all_layers[-1]
  grid = model(expected["input"].astype(np.float32), [layer])[layer]
  assert grid.dtype == np.float32
  assert 1e-4 < relative_error(grid, expected[f"layer_{layer}"]) < 3e-2


@pytest.mark.parametrize(
  "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in RECORDED]
)
def test_a_region_task_and_a_token_task_complete(name, config):
  model = dc.load_backbone(GOLDEN / name)
  config |= {"layers": model.layers[-1], "image_size": max(16, 2 * model.size_step), "seeds": 1}
  results = dc.evaluate(model, tasks="size,elevation", **config)["results"]
  assert [(result["task"], result["test_examples"]) for result in results] == [
    ("size", 8),
    ("elevation", 5),
  ]
  assert np.isfinite(results[1]["secondary"]["mean_error"])


def test_dust3r_with_one_decoder_uses_it_for_both_views(tmp_path):
  tensors = safetensors.numpy.load_file(GOLDEN / "dust3r/model.safetensors")
  one = {name: x for name, x in tensors.items() if not name.startswith("dec_blocks2")}
  safetensors.numpy.save_file(one, tmp_path / "model.safetensors")
  (tmp_path / "config.json").write_bytes((GOLDEN / "dust3r/config.json").read_bytes())
  params = dc.load_backbone(tmp_path).params
  jax.tree.map(np.testing.assert_array_equal, params["second1"], params["first1"])


def test_diffusion_loads_under_the_names_that_its_published_files_have(tmp_path):
  """Libraries have renamed some of them since."""
  shutil.copytree(GOLDEN / "stablediffusion", tmp_path, dirs_exist_ok=True)
  older = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
  for part, rename in {
    "vae": lambda name: re.sub(r"to_([qkv]|out\.0)", lambda match: older[match[0]], name),
    "text_encoder": lambda name: f"text_model.{name}",
  }.items():
    (file,) = tmp_path.glob(f"{part}/*.safetensors")
    tensors = {rename(name): x for name, x in safetensors.numpy.load_file(file).items()}
    if part == "text_encoder":
      tensors["text_model.embeddings.position_ids"] = np.arange(77)[None]
    safetensors.numpy.save_file(tensors, file)
  models = [dc.load_backbone(folder) for folder in (tmp_path, GOLDEN / "stablediffusion")]
  assert models[0].weights_digest == models[1].weights_digest


def test_diffusions_noise_is_normal_and_depends_only_on_the_image():
  images = np.random.default_rng(0).normal(size=(3, 16, 16, 3)).astype(np.float32)
  images[1] = images[0, :, ::-1]
  noise = np.asarray(image_noise(images, (10_000,)))
  np.testing.assert_array_equal(image_noise(images[1:2] * (1 + 2e-7), (10_000,))[0], noise[1])
  np.testing.assert_allclose(noise @ noise.T / 10_000, np.eye(3), atol=0.05)


def create_mae_table():
  """[1, 17, 16] for a 4 × 4 grid, after a zero row for the class token."""
  rates = 10_000 ** -np.array([0, 0.25, 0.5, 0.75])
  rows = [
    np.concatenate([wave(index * rates) for index in (x, y) for wave in (np.sin, np.cos)])
    for y in range(4)
    for x in range(4)
  ]
  return np.array([[np.zeros(16), *rows]], np.float32)


def write_mae(directory, table, model_type="vit_mae"):
  tensors = {name: x for name, x in toys.vit_tensors().items() if "layer_scale" not in name}
  tensors["embeddings.position_embeddings"] = table
  return toys.write_checkpoint(directory, tensors, model_type=model_type, intermediate_size=64)


@pytest.mark.parametrize("row", [0, 7])
def test_a_trained_mae_position_table_is_refused_and_loads_as_a_vit(row, tmp_path):
  table = create_mae_table()
  dc.load_backbone(write_mae(tmp_path, table.astype(ml_dtypes.bfloat16)))
  table[0, row, 3] += 0.02
  with pytest.raises(dc.InputError, match=r'position_embeddings that differs.*to "vit"'):
    dc.load_backbone(write_mae(tmp_path, table))
  (tmp_path / "preprocessor_config.json").write_text('{"image_mean": 0.4}')
  model = dc.load_backbone(write_mae(tmp_path, table, "vit"))
  np.testing.assert_array_equal(model.params["positions"], table)


def test_stored_position_ids_must_be_in_order(tmp_path):
  def load(ids):
    tensors = toys.vit_tensors() | {"embeddings.position_ids": ids[None].copy()}
    return dc.load_backbone(toys.write_checkpoint(tmp_path, tensors))

  assert load(np.arange(17)).weights_digest == load(np.arange(17) - 1e-3).weights_digest
  with pytest.raises(dc.InputError, match="position_ids that is not 0, 1, 2"):
    load(np.arange(17)[::-1])


def test_released_mae_reads_each_layer_one_block_earlier(config, tmp_path):
  folder = write_mae(tmp_path / "m", create_mae_table())
  model, images = dc.load_backbone(folder), np.ones((1, 16, 16, 3), np.float32)
  released = model.under("released")
  assert relative_error(released(images, [0, 2])[2], model(images, [1])[1]) < 1e-6
  assert released.code_digest != model.code_digest == released.under("standard").code_digest
  assert [name for name, x in REGISTRY.items() if x.spec.under("released") != x.spec] == ["mae-b16"]
  config |= {"task": "elevation", "layers": (1, 2)}
  tokens = {p: dc.extract_features(folder, protocol=p, **config) for p in ("standard", "released")}
  assert relative_error(tokens["released"][2], tokens["standard"][1]) < 1e-6


@pytest.mark.parametrize(
  ("name", "protocol", "expected"),
  [
    ("stablediffusion", "released", [12, 8, 8]),
    ("stablediffusion", "standard", [64, 64, 8]),
    ("dinov2-b14", "released", [64, 64, 8]),
  ],
)
def test_released_diffusion_trains_with_the_authors_batch_sizes(name, protocol, expected):
  settings = Settings.from_config({"backbone": name, "protocol": protocol})
  tasks = ["elevation", "perspective", "size"]
  experiments = lineup.experiments_of([outline(name)], tasks, settings)
  assert [each.task.batch_size for each in experiments] == expected
  recorded = [each.choices().get("training_batch_size") for each in experiments]
  assert recorded == ([12, 8, None] if expected[0] == 12 else [None] * 3)


def test_a_released_batch_size_reaches_the_training(config):
  config |= {"tasks": "elevation", "layers": 0, "seeds": 23, "protocol": "released"}
  errors = [
    dc.evaluate(toys.backbone(released_batch_sizes=sizes), **config)["results"][0]["secondary"]
    for sizes in ({}, {"elevation": 3})
  ]
  assert errors[0] != errors[1]


def outline(name, image_size=None):
  return find_checkpoint(name).outline(name, image_size, "float32")


def test_patch_14_at_546_pixels_gives_39_by_39(tmp_path):
  assert outline("dinov2-b14", 546).grid_shapes((0,))[0].shape == (1, 39, 39, 768)
  toys.write_checkpoint(tmp_path, toys.vit_tensors(), patch_size=14, image_size=518)
  model = dc.load_backbone(f"random:{tmp_path}", image_size=546)
  assert model(np.ones((1, 546, 546, 3), np.float32), [0])[0].shape == (1, 39, 39, 16)


def test_a_size_that_the_patch_does_not_divide_is_refused_wherever_it_is_given():
  for attempt in (
    lambda: outline("dinov2-s14", 512),
    lambda: outline("dinov2-s14").at_size(512),
    lambda: outline("dinov2-s14").apply(None, np.ones((1, 518, 512, 3)), (0,)),
  ):
    with pytest.raises(dc.InputError, match=r"512 is not a multiple of .* 14.* are 504 and 518"):
      attempt()


def test_the_registry_is_consistent():
  assert len(PAPER) == 20
  for name, entry in REGISTRY.items():
    assert entry.licence, name
    assert entry.preprocessing.size % entry.spec.size_step == 448 % entry.spec.size_step == 0, name
    assert set(entry.published_layers.values()) <= set(entry.spec.candidates), name
    assert len(entry.published_layers) == 8 or name not in PAPER
  assert REGISTRY["dust3r-l16"].spec.candidates == (17, 23, 32, 35)


def test_the_docs_table_has_every_entry():
  statistics = {
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)): "ImageNet",
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)): "CLIP",
    ((0.5,) * 3, (0.5,) * 3): "0.5",
    ((0,) * 3, (1,) * 3): "none",
  }
  lines = (pathlib.Path(__file__).parents[1] / "docs/backbones.md").read_text().splitlines()
  for name, entry in REGISTRY.items():
    line = next(line for line in lines if line.startswith(f"| `{name}` |"))
    _, _, location, *cells = (cell.strip() for cell in line.split("|"))
    given = entry.preprocessing
    assert entry.location in location
    assert cells[:4] == [
      entry.licence,
      f"{given.size}, {given.resize}, {statistics[given.mean, given.std]}",
      ", ".join(map(str, entry.spec.candidates)),
      " ".join(str(layer) for task, layer in entry.published_layers.items() if task != "diw"),
    ]


def test_random_weights_are_seeded_and_need_no_download(monkeypatch):
  monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("downloaded"))
  first, second = (dc.load_backbone("random:resnet18", image_size=32) for _ in range(2))
  assert first.weights_digest == second.weights_digest
  assert first.preprocessing == dataclasses.replace(REGISTRY["resnet18"].preprocessing, size=32)
  images = np.random.default_rng(0).normal(size=(2, 32, 32, 3)).astype(np.float32)
  assert 0.01 < np.std(np.diff(first(images, [4])[4], axis=0)) < 100


def test_the_identity_of_dinov2s_code_is_that_of_saved_results():
  """A change to it would make users' workdirs refuse to continue."""
  assert outline("dinov2-s14").code_digest == "54a45e7ea488ce3c308d5c43"
