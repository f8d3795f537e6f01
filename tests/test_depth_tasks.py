"""Whole runs of NYUv2 and DIW through the Python API."""

import dataclasses
import shutil

import numpy as np
import pytest
import scipy.io
import toys
from PIL import Image
from toys import read_csv, relative_error, write_pickle

import depthcues_jax as dc
from depthcues_jax import data, planning, tasks
from depthcues_jax.settings import Settings

QUICK = {"epochs": 2, "seeds": [23, 1], "image_size": 16, "report": False}


@pytest.fixture(scope="module")
def run(data_dir, tmp_path_factory):
  root = tmp_path_factory.mktemp("depth")
  config = {"data_dir": data_dir, "cache_dir": root / "cache"} | QUICK
  toys.PASSES.clear()
  report = dc.evaluate(toys.backbone(), tasks="nyuv2,diw", workdir=root, **config)
  return report["results"], root, config, len(toys.PASSES)


def test_one_pass_feeds_every_probe_and_only_augmented_images_repeat(run, passes):
  assert run[3] == (2 * 10 + 1 + 3) + toys.IMAGE_COUNT  # With two layers and two seeds.
  dc.evaluate(toys.backbone(), tasks="nyuv2,diw", **run[2] | {"protocol": "released"})
  assert len(passes) == 2 * 10


def test_results_name_their_metrics(run):
  nyuv2, diw = run[0]
  assert nyuv2["metric"] == "delta1"
  assert list(nyuv2["secondary"]) == ["abs_rel", "delta2", "delta3", "rmse"]
  assert (diw["metric"], diw["secondary"], diw["test_examples"]) == ("whdr", {}, 15)
  for result, best in ((nyuv2, max), (diw, min)):
    scores = result["validation"]["per_layer"]
    assert str(result["layer"]) == best(scores, key=scores.get)


def test_saved_maps_and_probes_give_the_scores(run):
  (nyuv2, diw), workdir, config, _ = run
  maps = [
    np.load(workdir / f"predictions/toy/nyuv2/seed_1/nyu_000{i}_square.npy") for i in (1, 2, 5)
  ]
  deltas, relative_errors = [], []
  for prediction, number in zip(maps, (20, 21, 24), strict=True):
    target = toys.nyu_frame(number)[1][::30, 80:560:30]
    ratios = (toys.resize(prediction, 16) / target.clip(1e-9))[(target > 0) & (target <= 10)]
    deltas.append(100 * np.mean(np.maximum(ratios, 1 / ratios) < 1.25))
    relative_errors.append(np.abs(ratios - 1).mean())
  assert nyuv2["per_seed"]["1"] == pytest.approx(np.mean(deltas))
  rows = read_csv(workdir / "predictions/toy/nyuv2/seed_1.csv")
  assert [float(row["abs_rel"]) for row in rows] == pytest.approx(relative_errors, rel=1e-5)
  rows = read_csv(workdir / "predictions/toy/diw/seed_1.csv")
  wrong = [row["prediction"] != row["label"] for row in rows]
  assert diw["per_seed"]["1"] == pytest.approx(100 * np.mean(wrong))

  for task, expected in (("nyuv2", maps), ("diw", [float(row["logit"]) for row in rows])):
    probe = dc.load_probe(workdir, "toy", task, seed=1)
    inputs = dc.extract_features(toys.backbone(), **config | probe.feature_config)
    assert relative_error(probe(inputs), expected) < 1e-6


@pytest.mark.parametrize("task", ["nyuv2", "diw"])
def test_scoring_a_runs_own_files_reproduces_its_numbers(task, run):
  expected = next(result for result in run[0] if result["task"] == task)
  report = dc.score_predictions(
    run[1] / "predictions/toy" / task, task=task, name="again", **run[2]
  )
  for key in ("mean", "std", "per_seed", "interval", "secondary"):
    assert report["results"][0][key] == pytest.approx(expected[key], rel=1e-6)


@pytest.mark.parametrize("limits", [{}, {"cache_limit": 0}, {"cache_limit": 0, "memory_limit": 0}])
def test_a_probe_depends_on_neither_its_neighbours_nor_where_tokens_live(limits, run, config):
  expected = run[0][0]
  config |= QUICK | limits | {"seeds": 1, "layers": None if limits else expected["layer"]}
  (alone,) = dc.evaluate(toys.backbone(), tasks="nyuv2", **config)["results"]
  assert alone["per_seed"] == pytest.approx({"1": expected["per_seed"]["1"]})
  assert alone["validation"]["per_seed"]["1"] == pytest.approx(
    expected["validation"]["per_seed"]["1"]
  )


def test_training_targets_follow_their_images_through_the_augmentation(own_depth_dir, config):
  """Depth is near where the image is dark, which no jitter changes, and far where it is bright."""
  for number, path in enumerate(sorted(own_depth_dir.glob("nyu_geonet/*"))):
    bright = np.random.default_rng(number).random((4, 4)).repeat(120, 0).repeat(160, 1) < 0.5
    image = 200.0 * bright[..., None] + [-234, -222, -197]
    scipy.io.savemat(path, {"img": image, "depth": 1 + number / 100 + 4 * bright})
  task, settings = (
    tasks.TASKS["nyuv2"],
    Settings.from_config(config | {"backbone": "x", "data_dir": own_depth_dir}),
  )
  splits = {
    name: data.load_split(task, data.open_builder(task, name, settings), settings).at_size(64)
    for name in ("train", "val")
  }
  pixels = toys.backbone(apply=lambda _, images, layers: {0: images}, layers=[0]).at_size(64)
  source = toys.create_features(pixels, task, splits, settings).augmented_source([0])

  def epoch(number):
    seen = {}
    for (chunk,) in source.shuffled(8, [23], number):
      for lookup, row, valid, depth in zip(*(np.concatenate(x) for x in chunk.steps), strict=True):
        if valid:
          assert row not in seen
          seen[row] = image = np.asarray(chunk.table["tokens"][lookup, ..., 0])
          assert np.mean((image > 0.4) == (depth > 3)) > 0.9
          assert depth.min() == pytest.approx(1 + (row + 1) / 100)
    return np.array([seen[row] for row in range(10)])

  first = epoch(0)
  np.testing.assert_array_equal(first, epoch(0))
  assert (first != epoch(1)).any(axis=(1, 2)).sum() >= 9


def test_a_point_in_the_last_column_of_a_wide_greyscale_thumb(own_depth_dir, config):
  ramp = np.tile(np.arange(1000) * 255 // 999, (10, 1)).astype(np.uint8)
  Image.fromarray(ramp).save(own_depth_dir / "diw/DIW_test/wide.thumb", "PNG")
  pair = {"img_path": "wide.thumb", "label": 1, "y_A": 10, "x_A": 1000, "y_B": 1, "x_B": 1}
  write_pickle(own_depth_dir / "diw/test_data.pkl", [pair])

  def with_columns(_, images, layers):
    return {0: images.at[..., 0].set(np.arange(images.shape[2], dtype="f"))}

  model = toys.backbone(apply=with_columns, layers=[0])
  inputs = dc.extract_features(model, task="diw", **config | {"data_dir": own_depth_dir})
  np.testing.assert_allclose(inputs[0], [[447, 1, 1]], atol=0.005)


def test_depth_tasks_run_at_448_unless_a_size_was_given(checkpoint, config):
  def size(backbone, **changes):
    report = dc.evaluate(backbone, tasks="diw", layers=0, limit=1, **config | changes)
    return report["results"][0]["settings"]["preprocessing"]["size"]

  assert size(toys.backbone()) == 448
  assert size(toys.backbone(), image_size=16) == 16
  assert size(dc.load_backbone(checkpoint, image_size=8)) == 8


def test_a_partial_geonet_folder_runs_and_is_incomplete(own_depth_dir, config, monkeypatch):
  small = dataclasses.replace(
    tasks.TASKS["nyuv2"], published_sizes=(10, 1, 3), image_size=16, epochs=1
  )
  monkeypatch.setitem(tasks.TASKS, "nyuv2", small)
  config |= {"data_dir": own_depth_dir, "tasks": "nyuv2", "seeds": None, "epochs": None}
  assert dc.evaluate(toys.backbone(), **config)["results"][0]["complete"]
  (own_depth_dir / "nyu_geonet/room_10.mat").unlink()
  (result,) = dc.evaluate(toys.backbone(), **config)["results"]
  assert (result["complete"], result["departures"]) == (False, ["split sizes"])


def test_diw_is_complete_only_with_the_authors_whole_splits(own_depth_dir, config, monkeypatch):
  small = dataclasses.replace(
    tasks.TASKS["diw"], published_sizes=(9, 1, 9), image_size=16, epochs=2
  )
  monkeypatch.setitem(tasks.TASKS, "diw", small)
  config |= {"data_dir": own_depth_dir, "tasks": "diw", "seeds": None}

  def departures(**changes):
    return dc.evaluate(toys.backbone(), **config | changes)["results"][0]["departures"]

  assert (departures(), departures(limit=20)) == ([], ["split sizes"])
  for path in own_depth_dir.glob("diw/*.pkl"):
    path.unlink()
  assert departures() == ["validation split"]


def test_streamed_vectors_give_the_result_of_resident_ones(run, monkeypatch):
  monkeypatch.setattr(planning, "_RESIDENT_VECTOR_BYTES", 0)
  assert dc.evaluate(toys.backbone(), tasks="diw", **run[2])["results"] == run[0][1:]


def test_a_task_that_awaits_its_download_is_skipped_unless_all_do(own_depth_dir, config):
  config |= QUICK | {"data_dir": own_depth_dir, "tasks": "nyuv2,diw"}
  shutil.rmtree(own_depth_dir / "nyu_geonet")
  assert list(dc.evaluate(toys.backbone(), **config)["skipped"]) == ["nyuv2"]
  shutil.rmtree(own_depth_dir / "diw")
  with pytest.raises(dc.InputError, match=r"GeoNet.*depth-in-the-wild"):
    dc.evaluate(toys.backbone(), **config)
