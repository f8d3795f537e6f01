"""Chance, coordinates and the end-to-end network, against what they are defined to be."""

import dataclasses

import jax
import numpy as np
import pytest
import toys
from PIL import Image
from pycocotools import mask as coco
from toys import read_csv, read_pickle

import depthcues_jax as dc
from depthcues_jax.baselines import Coordinates
from depthcues_jax.baselines.end_to_end import ResNet18


def test_chance_answers_with_the_training_majority_or_mean(config, data_dir, tmp_path):
  def labels(folder, split):
    entries = read_pickle(data_dir / folder / f"{split}_data.pkl")
    return np.array([entry["label"] for entry in entries])

  tasks = "texture_grad,elevation,nyuv2"
  report = dc.evaluate("chance", tasks=tasks, image_size=16, workdir=tmp_path, **config)
  binary, horizon, depth = report["results"]
  majority = labels("texturegrad_v1", "train").mean() > 0.5
  assert binary["mean"] == pytest.approx(
    100 * np.mean(labels("texturegrad_v1", "test") == majority)
  )
  offset, slope = (labels("elevation_v1", "test") - labels("elevation_v1", "train").mean(0)).T
  errors = np.maximum(abs(offset), abs(offset + slope))
  assert horizon["secondary"]["mean_error"] == pytest.approx(errors.mean(), rel=1e-5)

  def maps(numbers):
    found = np.array([toys.nyu_frame(number)[1][::30, 80:560:30] for number in numbers])
    return np.ma.masked_where(~((found > 0) & (found <= 10)), found)

  train = maps(range(1, 11))
  squares = (maps((20, 21, 24)) - train.mean(axis=0).filled(train.mean())) ** 2
  assert depth["secondary"]["rmse"] == pytest.approx(np.mean(squares.mean((1, 2)) ** 0.5), rel=1e-5)
  assert len(read_csv(tmp_path / "predictions/chance/nyuv2/seed_23.csv")) == 3


@pytest.mark.parametrize("protocol", ["standard", "released"])
@pytest.mark.parametrize("task", ["occlusion", "size", "diw"])
def test_coordinates_are_what_the_readouts_take_from_the_map(task, protocol, config):
  config |= {"task": task, "protocol": protocol, "image_size": 23}
  ordinary = dataclasses.replace(Coordinates.stand_in(), source=None)
  expected = dc.extract_features(ordinary, **config | {"cache_dir": config["cache_dir"] / "map"})[0]
  assert np.abs(expected).max() > 0.05
  np.testing.assert_allclose(dc.extract_features("coordinates", **config)[0], expected, atol=1e-6)


def test_a_baseline_finds_its_own_result_in_a_workdir(config, tmp_path):
  first, second = (
    dc.evaluate("chance", tasks="size", workdir=tmp_path, **config) for _ in range(2)
  )
  assert first == second


def test_a_baseline_skips_the_tasks_that_it_does_not_apply_to(config):
  report = dc.evaluate("coordinates", tasks="elevation,size", layers="published", **config)
  assert [result["task"] for result in report["results"]] == ["size"]
  with pytest.raises(dc.InputError, match="end-to-end applies to none of the tasks diw"):
    dc.evaluate("end-to-end", tasks="diw", **config)


@pytest.mark.parametrize("limits", [{}, {"cache_limit": 0}])
def test_the_network_sees_each_instances_pixels_and_masks(limits, config, data_dir):
  config |= {"task": "texture_grad", "image_size": 16} | limits
  canvases = dc.extract_features("end-to-end", **config)[0]
  entries = read_pickle(data_dir / "texturegrad_v1/test_data.pkl")
  for canvas, entry in zip(canvases, entries, strict=True):
    image = Image.open(data_dir / "texturegrad_v1/images" / entry["fname"])
    np.testing.assert_array_equal(
      canvas[..., :3], image.resize((16, 16), Image.Resampling.BILINEAR)
    )
    for plane, colour in zip(np.moveaxis(canvas[..., 3:], -1, 0), ("red", "green"), strict=True):
      mask = coco.decode(entry[f"{colour}_obj_mask"])
      rows, columns = (np.arange(16) * side // 16 for side in mask.shape)
      np.testing.assert_array_equal(plane, 255 * mask[rows][:, columns])


def test_the_network_has_the_size_of_resnet_18():
  shapes = jax.eval_shape(ResNet18(1000).init, jax.random.key(0), np.zeros((1, 32, 32, 3), "B"))
  assert sum(each.size for each in jax.tree.leaves(shapes["params"])) == 11_689_512


@pytest.mark.slow
def test_the_network_learns_its_training_split_wherever_its_inputs_live(config, tmp_path):
  config |= {"tasks": "occlusion", "image_size": 32, "epochs": 8}
  dc.evaluate("end-to-end", workdir=tmp_path / "a", **config)
  limits = {"cache_dir": tmp_path / "other", "cache_limit": 0, "memory_limit": 0}
  dc.evaluate("end-to-end", workdir=tmp_path / "b", **config | limits)
  stored, recomputed = (
    [point["loss"] for point in toys.read_lines(path) if point["seed"] == 1]
    for path in sorted(tmp_path.glob("*/details/end-to-end/occlusion/curves.jsonl"))
  )
  assert stored[-1] < stored[0] / 3
  assert recomputed[0] == pytest.approx(stored[0], rel=1e-3)
