"""Mistakes in a config fail before any heavy work, with the cause and the valid choices."""

import pathlib

import huggingface_hub
import numpy as np
import pytest
import toys

import depthcues_jax as dc
from depthcues_jax.config_files import read_config
from depthcues_jax.settings import Settings


@pytest.mark.parametrize(
  ("mistake", "message"),
  [
    ({"taks": "size"}, "field 'taks'. Did you mean 'tasks'. Valid choices: backbone, tasks, "),
    ({"tasks": "size,oclusion"}, "Did you mean 'occlusion'. Valid choices: elevation, light_sh"),
    ({"tasks": "size,size"}, "lists 'size' more than once"),
    ({"tasks": []}, "tasks is empty"),
    ({"backbone": "dinov2-s41"}, "Valid choices: clip-b16, .*, vit-b16, a Hugging Face id"),
    ({"backbone": "dinov2-s14,./gone"}, "Unknown backbone './gone'"),
    ({"backbone": __file__}, "is a file. Give the folder"),
    ({"backbone": pathlib.Path(__file__).parent}, "tests has no config.json"),
    ({"backbone": toys.backbone(apply=lambda p, x, k: {0: x, 1: x})}, "multiple of 8 channels"),
    (
      {
        "backbone": toys.backbone(apply=lambda p, x, k: {0: x, 1: x + np.ones((1, 16, 16, 3))}),
        "tasks": "diw",
      },
      "cannot run diw at 448 pixels. Set image_size=16",
    ),
    ({"backbone": None}, "No backbone"),
    ({"layers": "12"}, "Unknown dinov2-s14 layer 12. Valid choices: 0, 1, .*, 11"),
    ({"layers": "serach"}, "'serach'.*`search` or `published`"),
    ({"layers": "published", "backbone": toys.backbone()}, "toy has no published layers"),
    ({"protocol": "release"}, "Valid choices: standard, released"),
    ({"dtype": "float16"}, "Valid choices: auto, float32, bfloat16"),
    ({"dtype": "bfloat16", "backbone": toys.backbone(dtype="float32")}, "loaded as float32"),
    ({"seeds": "(1,2)"}, r"seeds got '\(1'"),
    ({"epochs": 0}, "epochs got 0, but takes whole numbers from 1"),
    ({"limit": 2.5}, "limit got 2.5"),
    ({"cache_limit": "nan"}, "cache_limit got 'nan'"),
    ({"image_size": 512}, "values of image_size are 504 and 518"),
    ({"data_dir": "no/such/folder"}, "no/such/folder is not a folder.*elevation_v1, lightshadow"),
    ({"data_dir": pathlib.Path(__file__).parent}, "neither elevation_v1/train_data.pkl nor "),
    ({"workdir": f"{__file__}/run"}, "test_settings.py is not a writable folder"),
    ({"cache_dir": "nowhere://cache"}, "neither a folder nor a known bucket"),
    ({"backbone": toys.backbone(apply=lambda p, x, k: x)}, r"must return \{layer: "),
  ],
)
def test_a_mistake_fails_before_anything_is_fetched_or_built(mistake, message, config, monkeypatch):
  monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: pytest.fail("downloaded"))
  with pytest.raises(dc.InputError, match=message):
    dc.evaluate(**{"backbone": "dinov2-s14"} | config | mistake)
  assert not list(config["cache_dir"].glob("*"))


def test_text_and_python_values_mean_the_same():
  typed = {"backbone": "a, b", "tasks": "size", "seeds": "23", "layers": "8,2", "limit": "5"}
  given = {"backbone": ["a", "b"], "tasks": ("size",), "seeds": 23, "layers": np.array([8, 2])}
  assert Settings.from_config(typed) == Settings.from_config(given | {"limit": 5, "epochs": ""})


def test_the_shipped_configs():
  demo, full, reproduce = (
    Settings.from_config(read_config(name)) for name in ("demo", "depthcues", "reproduce")
  )
  assert (demo.backbone, demo.data_dir) == (("dinov2-s14",), "@demo")
  assert full == Settings.from_config({"backbone": "dinov2-b14"})
  assert (reproduce.protocol, reproduce.layers) == ("released", "published")
  assert Settings.from_config(read_config("depth")).tasks == ("nyuv2", "diw")
  assert demo.backbone[0] in dc.list_backbones()
