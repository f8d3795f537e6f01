"""Users' PyTorch modules, timm's models, and PyTorch's pickles."""

import argparse
import dataclasses
import os
import pathlib
import subprocess
import sys

import numpy as np
import oracles
import pytest
import timm
import torch
from toys import relative_error

import depthcues_jax as dc
from depthcues_jax.backbones import find_checkpoint
from depthcues_jax.backbones.registry import REGISTRY

pytestmark = pytest.mark.parity
SMALL = dc.Preprocessing(size=16)


def convolution(seed="0"):
  torch.manual_seed(int(seed))
  module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.Dropout(0.5))
  return dc.Backbone.from_torch(module, name="mine", layers=[0], preprocessing=SMALL)


def patches(params, images, layers):
  cut = images.reshape(len(images), 4, 4, 4, 12).swapaxes(2, 3).reshape(len(images), 4, 4, 48)
  return {0: cut @ params["kernel"] + params["bias"]}


def test_a_module_gives_the_features_of_the_same_function_in_jax(config):
  module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.Dropout(0.5))
  shared = {"name": "mine", "layers": [0], "preprocessing": SMALL}
  wrapped = dc.Backbone.from_torch(module, **shared)
  for _ in range(2):  # The second time, as if training had gone on.
    weight, bias = (x.detach().numpy().copy() for x in module.parameters())
    params = {"kernel": weight.transpose(2, 3, 1, 0).reshape(48, 8), "bias": bias}
    models = (wrapped, dc.Backbone(apply=patches, params=params, **shared))
    for task in ("size", "elevation"):
      assert (
        relative_error(*(dc.extract_features(x, task=task, **config)[0] for x in models)) < 1e-5
      )
    module[0].weight.data[0] += 1
  assert all(each.training for each in module.modules())


def test_weights_that_no_sample_image_reaches_still_change_the_key():
  module = torch.nn.Conv2d(3, 8, 4, 4)
  module.register_buffer("rarely_used", torch.zeros((), dtype=torch.bfloat16))
  model = dc.Backbone.from_torch(module, name="mine", layers=[0], preprocessing=SMALL)
  before = model.weights_digest
  module.rarely_used += 1
  assert model.at_size(None).weights_digest != before


def test_a_factory_runs_on_four_devices_and_resumes_in_another_process(data_dir, tmp_path):
  """The second run would be refused if anything in the model's identity were an address."""
  script = (
    "import sys, depthcues_jax as dc;"
    "names = [f'test_pytorch_models:convolution:{seed}' for seed in (1, 2)];"
    "report = dc.evaluate(names, tasks='elevation', epochs=1, seeds=1, data_dir=sys.argv[1],"
    " cache_dir='cache', workdir='work');"
    "print(*(result['secondary']['mean_error'] for result in report['results']))"
  )
  tests = pathlib.Path(__file__).parents[1]
  path = os.pathsep.join(map(str, (tests / "parity", tests, tests.parent)))
  environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": path}
  command = [sys.executable, "-c", script, data_dir]
  first, second = (subprocess.check_output(command, cwd=tmp_path, env=environment) for _ in "12")
  assert first == second
  assert len(set(first.split())) == 2


SHARED = torch.nn.Conv2d(3, 8, 4, 4)


def into_one_module(value):
  SHARED.weight.data.zero_()
  SHARED.bias.data.fill_(float(value))
  return dc.Backbone.from_torch(SHARED, name="mine", layers=[0], preprocessing=SMALL)


def test_a_factory_may_load_every_checkpoint_into_one_module(config):
  names = [f"test_pytorch_models:into_one_module:{value}" for value in (1, 2)]
  series = dc.evaluate(names, tasks="size", **config)["results"]
  alone = [dc.evaluate(name, tasks="size", **config)["results"][0] for name in names]
  assert series == alone


def test_a_modules_dtype_is_its_own(config):
  with pytest.raises(dc.InputError, match="dtype is bfloat16, but mine was loaded as float32"):
    dc.evaluate(convolution(), tasks="size", dtype="bfloat16", **config)
  halved = torch.nn.Conv2d(3, 8, 4, 4).bfloat16()
  model = dc.Backbone.from_torch(halved, name="mine", layers=[0], preprocessing=SMALL)
  np.testing.assert_array_equal(
    model(np.zeros((1, 4, 4, 3), "f"))[0][0, 0, 0], halved.bias.tolist()
  )


def test_a_size_that_a_module_cannot_take_is_explained(config):
  embed = timm.layers.PatchEmbed(16, 4, flatten=False)
  model = dc.Backbone.from_torch(embed, name="mine", layers=[0], preprocessing=SMALL)
  with pytest.raises(dc.InputError, match=r"cannot run nyuv2 at 448 pixels\. Set image_size=16"):
    dc.evaluate(model, tasks="nyuv2", **config)
  with pytest.raises(dc.InputError, match="230 is not a multiple of the patch size 16"):
    dc.evaluate("timm:mixer_s16_224", image_size=230, **config)


def test_outputs_that_are_not_grids_are_explained():
  model = dc.Backbone.from_torch(torch.nn.Flatten(), name="flat", layers=[0], preprocessing=SMALL)
  with pytest.raises(dc.InputError, match=r"gave \{0: \[1, 768\]\}. Pass `features=`"):
    model.grid_shapes((0,))


@pytest.mark.parametrize("size", [224, 96])  # At 96, the first grid is 24 × 24 × 24.
def test_channels_last_grids_are_refused_and_the_advice_fixes_them(size):
  options = {"embed_dim": 24, "depths": (1, 1, 1, 1), "img_size": size}
  swin = timm.create_model("swin_tiny_patch4_window7_224", features_only=True, **options).eval()
  fields = {"name": "swin", "layers": [0], "preprocessing": dc.Preprocessing(size)}
  images = np.random.default_rng(0).normal(size=(1, size, size, 3)).astype(np.float32)
  with pytest.raises(dc.InputError, match=r"channels-last.*permute\(0, 3, 1, 2\)"):
    dc.Backbone.from_torch(swin, **fields)(images)
  model = dc.Backbone.from_torch(
    swin, features=lambda m, x, _: [y.permute(0, 3, 1, 2) for y in m(x)], dtype="auto", **fields
  )
  expected = swin(oracles.channels_first(images))[0].detach().numpy()
  assert relative_error(model(images)[0], expected) < 1e-5


@pytest.mark.parametrize(
  ("transform", "message"),
  [
    (lambda x: torch.nn.functional.batch_norm(x, None, None, training=True), "rest of its batch"),
    (lambda x: torch.nn.functional.dropout(x, 0.1), "mine is random"),
  ],
)
def test_functions_that_ignore_evaluation_mode_are_refused(transform, message, config):
  torch.manual_seed(0)
  model = dc.Backbone.from_torch(
    torch.nn.Conv2d(3, 64, 4, 4),
    features=lambda module, images, _: transform(module(images)),
    name="mine",
    layers=[0],
    preprocessing=SMALL,
  )
  with pytest.raises(dc.InputError, match=message):
    dc.evaluate(model, tasks="size", **config)


def test_two_backbones_that_wrap_one_module_are_refused(config):
  models = [dataclasses.replace(into_one_module(value), name=value) for value in "12"]
  with pytest.raises(dc.InputError, match="1 and 2 call the same object"):
    dc.evaluate(models, tasks="size", **config)


@pytest.mark.parametrize(
  ("name", "size", "shapes"),
  [
    ("test_vit", 64, [(4, 4, 64)] * 4),
    ("test_efficientnet", 64, [(16, 16, 24), (8, 8, 32), (4, 4, 48), (2, 2, 64)]),
    ("swin_tiny_patch4_window7_224", 448, [(112 >> k, 112 >> k, 96 << k) for k in range(4)]),
    ("dla34", 64, [(16 >> k, 16 >> k, 64 << k) for k in range(4)]),
  ],
)
def test_timm_runs_any_of_its_models_at_another_size(name, size, shapes, tmp_path):
  source = timm.create_model(name).eval()
  timm.models._hub.save_for_hf(source, tmp_path, safe_serialization=True)
  model = dc.load_backbone(f"timm:local-dir:{tmp_path}", image_size=size)
  images = np.random.default_rng(0).normal(size=(1, size, size, 3)).astype(np.float32)
  grids = model(images)
  assert [grid.shape[1:] for grid in grids.values()] == shapes
  if name == "test_vit":
    expected = oracles.TimmViT("test_vit_patch16")
    expected.rebuild = lambda _, size: timm.create_model(name, img_size=size)
    assert relative_error(grids[5], expected.features(source, images)[5]) < 1e-6
    with pytest.raises(dc.InputError, match="patch size 16"):
      model.at_size(70)


def test_an_unknown_timm_model_is_explained():
  with pytest.raises(dc.InputError, match=r"features of 'resnet19'.*Unknown model"):
    dc.load_backbone("timm:resnet19")


@pytest.mark.parametrize(
  ("raw_key", "averaged_key"), [("state_dict", "state_dict_ema"), ("model", "model_ema")]
)
def test_averaged_weights_are_chosen_printed_and_recorded(raw_key, averaged_key, tmp_path, capsys):
  oracle = oracles.ORACLES["resnet18"]
  oracle.save(model := oracle.small(), tmp_path)
  expected = dc.load_backbone(tmp_path).weights_digest
  (tmp_path / "model.safetensors").unlink()
  torch.save({raw_key: model.state_dict(), averaged_key: None, "epoch": 3}, tmp_path / "last.pth")
  single = dc.load_backbone(tmp_path)
  assert (single.weights_digest, single.source) == (expected, str(tmp_path))
  assert not capsys.readouterr().err

  averaged = torch.optim.swa_utils.AveragedModel(model).state_dict()
  raw = oracles.randomise(model, seed=1).state_dict()
  torch.save({raw_key: raw, averaged_key: averaged}, tmp_path / "last.pth")
  chosen = dc.load_backbone(tmp_path)
  assert (chosen.weights_digest, chosen.source) == (expected, f"{tmp_path} ({averaged_key})")
  assert f"Loading {averaged_key!r}" in capsys.readouterr().err


def test_ibots_pickle_is_read_with_its_prefixes_and_extras(tmp_path):
  oracle = oracles.ORACLES["ibot-b16"]
  oracle.save(model := oracle.small(), tmp_path)
  plain = find_checkpoint(str(tmp_path))
  expected = dc.load_backbone(tmp_path).weights_digest
  (tmp_path / "model.safetensors").unlink()
  extras = {"masked_embed": torch.ones(1, 48), "head.mlp.0.weight": torch.ones(2, 48)}
  state = {f"module.{name}": x for name, x in (model.state_dict() | extras).items()}
  torch.save({"state_dict": state, "args": argparse.Namespace(epochs=1)}, tmp_path / "student.pth")
  entry = dataclasses.replace(REGISTRY["ibot-b16"], location=str(tmp_path), spec=plain.spec)
  assert entry.fill(entry.outline("ibot", None, "float32")).weights_digest == expected

  (tmp_path / "student.pth").write_bytes((tmp_path / "student.pth").read_bytes()[:-100])
  with pytest.raises(dc.InputError, match="fetch it again"):
    dc.load_backbone(tmp_path)
  torch.save({"state_dict": state, "path": tmp_path}, tmp_path / "student.pth")
  with pytest.raises(dc.InputError, match="could run code"):
    dc.load_backbone(tmp_path)
