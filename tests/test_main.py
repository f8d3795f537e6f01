"""The command line, run in a process of its own from outside the checkout."""

import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import depthcues_jax as dc


def main(folder, *flags, devices=1):
  command = [sys.executable, "-m", "depthcues_jax.main", *flags]
  environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "COLUMNS": "80"}
  return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
  ("flag", "message"),
  [
    ("--config.taks=size", "Did you mean '--config.tasks'? Valid choices: --config, --workdir"),
    ("--config=dmeo", "Valid choices: demo, depth, depthcues, finetune, reproduce"),
    ("--config.tasks=sise", "Did you mean 'size'?"),
    ("occlusion", "Unexpected argument 'occlusion'. The commands are evaluate, download, check"),
    ("score", "score needs --task, --predictions, --name"),
    ("--task=size", "--task belongs to export and score, not to evaluate"),
  ],
)
def test_a_mistake_gets_one_line_and_no_traceback(flag, message, tmp_path):
  process = main(tmp_path, "--config=demo", "--config.cache_dir=cache", flag)
  assert process.returncode == 1
  (line,) = process.stderr.splitlines()
  assert message in line
  assert not list(tmp_path.iterdir())


def test_list_names_every_backbone_and_task(tmp_path):
  words = main(tmp_path, "list").stdout.split()
  assert {*dc.list_backbones(), "texture_grad", "diw", "package.module:factory:ARG."} <= set(words)


@pytest.mark.slow
def test_four_devices_give_the_features_and_predictions_of_one(checkpoint, data_dir, tmp_path):
  (tmp_path / "mine.py").write_text(
    f"def get_config(): return dict(backbone={str(checkpoint)!r}, epochs=2, seeds=[1, 2])"
  )
  for devices in (1, 4):
    process = main(
      tmp_path,
      "--config=mine.py",
      f"--workdir=work{devices}",
      f"--config.cache_dir=cache{devices}",
      f"--config.data_dir={data_dir}",
      "--config.tasks=perspective,size,nyuv2,diw",
      "--config.image_size=16",
      "--config.layers=1,3",
      "--config.report=false",
      "--config.protocol=released",
      devices=devices,
    )
    assert process.returncode == 0, process.stderr
    assert "images/s" in process.stderr
    assert "Not the full benchmark" in process.stdout
    report = json.loads((tmp_path / f"work{devices}/results.json").read_text())
    assert report["environment"]["device_count"] == devices

  def pairs(folder, pattern):
    for path in sorted((tmp_path / f"{folder}1").glob(pattern)):
      yield path, tmp_path / f"{folder}4" / path.relative_to(tmp_path / f"{folder}1")

  features = list(pairs("cache", "features/*/layer_*/*-*"))
  assert len(features) == 2 * (3 * 4 + 2)  # For each layer, four arrays a split, and two of NYUv2.
  for one, four in features:
    np.testing.assert_allclose(
      *(np.fromfile(x, "f")[:-2] for x in (four, one)), rtol=1e-5, atol=1e-5
    )

  predictions = list(pairs("work", "predictions/*/*/*.csv"))
  assert len(predictions) == 8
  for files in predictions:
    one, four = (np.array(list(csv.reader(file.read_text().splitlines()))[1:]) for file in files)
    count = {"perspective": 5, "size": 8, "nyuv2": 3, "diw": 15}[files[0].parent.name]
    assert four[:, 0].tolist() == [str(i) for i in range(count)]
    np.testing.assert_allclose(four[:, 2:].astype(float), one[:, 2:].astype(float), atol=1e-4)


def test_the_demo_says_that_it_is_synthetic(checkpoint, tmp_path):
  flags = [f"--config.backbone={checkpoint}", "--config.image_size=16", "--config.layers=0"]
  flags += ["--config.tasks=texture_grad", "--config.cache_dir=cache", "--config.seeds=23"]
  process = main(tmp_path, "--config=demo", *flags)
  assert "synthetic scenes, not DepthCues scores" in process.stdout, process.stderr
  (result,) = json.loads((tmp_path / "runs/demo/results.json").read_text())["results"]
  assert "synthetic scenes" in result["departures"]


@pytest.mark.slow
def test_the_demo_scores_every_cue_well_above_chance(tmp_path):
  process = main(tmp_path, "--config=demo", "--config.cache_dir=cache")
  assert process.returncode == 0, process.stderr
  results = json.loads((tmp_path / "runs/demo/results.json").read_text())["results"]
  assert len(results) == 6
  for result in results:
    # Predicting the training mean scores under 15 on the regressions.
    chance = 15 if "mean_error" in result["secondary"] else 50
    assert result["interval"][0] > chance + 15, result["task"]


def test_the_demo_exports_questions_and_scores_answers(tmp_path):
  flags = ["--config=demo", "--config.cache_dir=cache", "--task=diw"]
  assert "out/questions.csv" in main(tmp_path, "export", "--output=out", *flags).stdout
  (tmp_path / "maps").mkdir()
  for photo in tmp_path.glob("out/DIW_test/*"):
    np.save(tmp_path / "maps" / photo.stem, np.ones((8, 8)))
  flags += ["--inverse", "--transpose", "--scale=-1", "--allow_implausible"]
  process = main(tmp_path, "score", "--predictions=maps", "--name=flat, v2", *flags)
  assert "flat, v2: standard protocol, predictions from files" in process.stdout, process.stderr
  (result,) = json.loads((tmp_path / "runs/demo/results.json").read_text())["results"]
  assert (result["metric"], result["mean"], result["settings"]["inverse"]) == ("whdr", 100, True)
  assert (result["settings"]["transpose"], result["settings"]["scale"]) == (True, -1)


@pytest.mark.exhaustive
def test_the_demo_learns_depth(tmp_path):
  process = main(tmp_path, "--config=demo", "--config.cache_dir=cache", "--config.tasks=nyuv2,diw")
  assert process.returncode == 0, process.stderr
  nyuv2, diw = json.loads((tmp_path / "runs/demo/results.json").read_text())["results"]
  assert nyuv2["interval"][0] > 60
  assert diw["interval"][1] < 15
