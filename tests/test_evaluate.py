"""Whole runs through the Python API, and what they leave in the workdir."""

import dataclasses
import json
import shutil
import statistics

import numpy as np
import pytest
import toys
from flax import traverse_util
from PIL import Image
from toys import read_csv, read_pickle, write_pickle

import depthcues_jax as dc
from depthcues_jax import bootstrap, results, tasks, training

CUES = ["elevation", "light_shadow", "occlusion", "perspective", "size", "texture_grad"]


@pytest.fixture(scope="module")
def run(data_dir, tmp_path_factory):
  root = tmp_path_factory.mktemp("run")
  config = {
    "data_dir": data_dir,
    "cache_dir": root / "cache",
    "epochs": 2,
    "seeds": "23,1",
    "report": False,
  }
  return dc.evaluate(toys.backbone(), workdir=root / "work", **config), root / "work", config


def test_results_json_has_the_documented_form(run):
  report, workdir, _ = run
  saved = json.loads((workdir / "results.json").read_text())
  assert saved | {"skipped": {}} == report
  assert (saved["schema"], saved["config"]["seeds"]) == (1, [23, 1])
  assert [result["task"] for result in saved["results"]] == CUES
  assert saved["averages"] == {"toy": pytest.approx(np.mean([r["mean"] for r in saved["results"]]))}
  for result in saved["results"]:
    assert (result["backbone"], result["protocol"]) == ("toy", "standard")
    assert (result["metric"], result["complete"]) == ("accuracy", False)
    assert result["mean"] == pytest.approx(statistics.mean(result["per_seed"].values()))
    assert result["std"] == pytest.approx(statistics.stdev(result["per_seed"].values()))
    assert result["interval"][0] <= result["mean"] <= result["interval"][1]
    scores = result["validation"]["per_layer"]
    best = max if result["validation"]["metric"] == "accuracy" else min
    assert str(result["layer"]) == best(scores, key=scores.get)
    assert result["validation"]["per_seed"]["23"]["score"] == scores[str(result["layer"])]


@pytest.mark.parametrize("task", CUES)
def test_saved_probes_and_predictions_reproduce_the_scores(task, run):
  report, workdir, config = run
  result = report["results"][CUES.index(task)]
  for seed in (23, 1):
    rows = read_csv(workdir / f"predictions/toy/{task}/seed_{seed}.csv")
    assert [int(row["id"]) for row in rows] == list(range(result["test_examples"]))

    def column(*names, rows=rows):
      return np.array([[float(row[name]) for name in names] for row in rows]).squeeze()

    if task == "elevation":
      predictions = column("prediction_offset", "prediction_slope")
      offset, slope = (predictions - column("label_offset", "label_slope")).T
      correct = np.maximum(abs(offset), abs(offset + slope)) < 0.1
    elif task == "perspective":
      predictions = column("prediction_x", "prediction_y")
      correct = np.hypot(*(predictions - column("label_x", "label_y")).T) < 0.2
    else:
      predictions, correct = column("logit"), column("prediction") == column("label")
    np.testing.assert_array_equal(column("correct"), correct)
    assert 100 * correct.mean() == pytest.approx(result["per_seed"][str(seed)])
    probe = dc.load_probe(workdir, "toy", task, seed=seed)
    features = dc.extract_features(toys.backbone(), **probe.feature_config, **config)
    np.testing.assert_allclose(probe(features), predictions, atol=1e-6)


def test_the_released_protocol_reaches_the_probes_and_the_targets(own_data_dir, config, tmp_path):
  photo = own_data_dir / "perspective_v1/images/ava/test0.jpg"
  Image.new("RGB", (50, 25), "grey").save(photo)
  photo.with_suffix(".txt").write_text("100 50\n0 0 10 10\n25.5 0 25.5 9")
  config["data_dir"] = own_data_dir
  released = {"tasks": "size,perspective", "protocol": "released", "workdir": tmp_path}
  dc.evaluate(toys.backbone(), **released, **config)

  first = read_csv(tmp_path / "predictions/toy/perspective/seed_23.csv")[0]
  assert (float(first["label_x"]), float(first["label_y"])) == (-0.25, 0)
  logits = [float(row["logit"]) for row in read_csv(tmp_path / "predictions/toy/size/seed_23.csv")]
  probe = dc.load_probe(tmp_path, "toy", "size")
  assert probe.feature_config["protocol"] == "released"
  features = dc.extract_features(toys.backbone(), **probe.feature_config, **config)
  np.testing.assert_allclose(probe(features[probe.layer]), logits, atol=1e-6)


def test_only_token_probes_share_a_data_order_between_seeds(run, monkeypatch, tmp_path):
  orders, fit = [], training.fit

  def spy(recipe, *sources, seeds, order_seeds, **options):
    orders.append((recipe.task.name, list(seeds), list(order_seeds)))
    return fit(recipe, *sources, seeds=seeds, order_seeds=order_seeds, **options)

  monkeypatch.setattr(training, "fit", spy)
  dc.evaluate(toys.backbone(), tasks="elevation,size", layers=0, **run[2] | {"seeds": [1, 2]})
  assert sorted(orders) == [("elevation", [1, 2], [23]), ("size", [1], [1]), ("size", [2], [2])]

  # An accelerator trains vector probes in one program, each still in its own order.
  config = run[2] | {"seeds": [1, 2], "tasks": "size", "layers": 0, "protocol": "released"}
  for name in ("apart", "together"):
    dc.evaluate(toys.backbone(), workdir=tmp_path / name, **config)
    monkeypatch.setattr("depthcues_jax.hardware.on_accelerator", lambda: True)
  assert orders[-1] == ("size", [1, 2], [1, 2])
  apart, together = (
    [float(row["logit"]) for row in read_csv(path)]
    for path in sorted(tmp_path.glob("*/predictions/toy/size/seed_2.csv"))
  )
  np.testing.assert_allclose(together, apart, atol=1e-6)


def test_a_wrapped_built_in_model_can_resume_its_workdir(checkpoint, config, tmp_path):
  def run():
    model = dc.load_backbone(checkpoint)
    wrapped = dataclasses.replace(model, apply=lambda *arguments: model.apply(*arguments))
    return wrapped, dc.evaluate(wrapped, tasks="size", layers=0, workdir=tmp_path, **config)

  first, second = run(), run()  # Both stay alive, so the functions have different addresses.
  assert first[1] == second[1]


def test_the_names_in_saved_probes_are_those_of_schema_1(run):
  """Changing them would orphan users' probes, so it takes a new schema and a migration."""

  def names(task):
    return set(traverse_util.flatten_dict(dc.load_probe(run[1], "toy", task).variables, sep="/"))

  def linear(*layers):
    return {f"params/{layer}/{part}" for layer in layers for part in ("weight", "bias")}

  assert names("size") == linear("fc1", "fc2")
  assert names("elevation") == linear("query", "proj", "fc1", "fc2", "head") | {
    *(f"params/{name}" for name in ("latent", "key_weight", "value_weight", "value_bias")),
    *(f"statistics/norm/{name}" for name in ("mean", "variance")),
  }


def test_a_seeds_result_does_not_depend_on_the_others(run):
  report, _, config = run
  alone = dc.evaluate(toys.backbone(), tasks="elevation,size", **config | {"seeds": 1})
  for result in alone["results"]:
    expected = report["results"][CUES.index(result["task"])]
    assert (result["layer"], result["std"]) == (expected["layer"], None)
    assert result["per_seed"] == {"1": expected["per_seed"]["1"]}
  assert alone["averages"] == {}


def test_test_labels_take_no_part_in_any_choice(run, own_data_dir, config):
  path = own_data_dir / "texturegrad_v1/test_data.pkl"
  write_pickle(path, [entry | {"label": 1 - entry["label"]} for entry in read_pickle(path)])
  report = dc.evaluate(toys.backbone(), tasks="texture_grad", **config | {"data_dir": own_data_dir})
  (flipped,), original = report["results"], run[0]["results"][-1]
  assert flipped["validation"] == original["validation"]
  assert flipped["mean"] == pytest.approx(100 - original["mean"])


def test_equal_layers_tie_to_the_shallower(config):
  def same_twice(params, images, layers):
    return dict.fromkeys(layers, toys.toy_apply(params, images, [0])[0])

  report = dc.evaluate(toys.backbone(apply=same_twice, layers=(7, 3)), tasks="size", **config)
  assert report["results"][0]["layer"] == 3


def test_a_workdir_keeps_what_it_has_and_refuses_to_replace_it(config, tmp_path, monkeypatch):
  config["workdir"] = tmp_path / "work"
  first = dc.evaluate(toys.backbone(), tasks="size", **config)["results"]
  other = toys.backbone(seed=1, name="../=org/model")
  second = dc.evaluate([toys.backbone(), other], tasks="size,occlusion", **config)["results"]
  assert second[:1] == first
  saved = (tmp_path / "work/results.json").read_text()
  assert json.loads(saved)["results"] == second
  assert len(list(tmp_path.glob("work/predictions/*/*/seed_1.csv"))) == 4

  monkeypatch.delattr("depthcues_jax.training.fit")  # Nothing below may train.
  assert dc.evaluate(toys.backbone(), tasks="size", **config)["results"] == first
  with pytest.raises(dc.InputError, match="protocol is standard, not released; epochs is 2, not 3"):
    dc.evaluate(toys.backbone(), **config | {"epochs": 3, "protocol": "released"})
  with pytest.raises(dc.InputError, match="whose weights is"):
    dc.evaluate(toys.backbone(seed=1), **config)
  assert (tmp_path / "work/results.json").read_text() == saved


def test_a_foreign_results_json_is_left_alone(config, tmp_path):
  (tmp_path / "results.json").write_text('{"loss": 1}')
  with pytest.raises(dc.InputError, match="not a depthcues-jax result"):
    dc.evaluate(toys.backbone(), workdir=tmp_path, **config)


def test_five_cues_run_without_perspectives_photos(own_data_dir, config):
  shutil.rmtree(own_data_dir / "perspective_v1/images")
  config["data_dir"] = own_data_dir
  report = dc.evaluate(toys.backbone(), **config)
  assert [result["task"] for result in report["results"]] == CUES[:3] + CUES[4:]
  assert "perspective_v1/images/ava/" in report["skipped"]["perspective"]
  assert report["averages"] == {}
  with pytest.raises(dc.InputError, match="tmm17"):
    dc.evaluate(toys.backbone(), tasks="perspective", **config)


def test_complete_means_the_published_sizes_and_the_protocols_settings(config, monkeypatch):
  task = dataclasses.replace(tasks.TASKS["elevation"], published_sizes=(11, 3, 5), epochs=2)
  monkeypatch.setitem(tasks.TASKS, "elevation", task)

  def run(**changes):
    settings = config | {"tasks": "elevation", "seeds": None, "epochs": None} | changes
    (result,) = dc.evaluate(toys.backbone(), **settings)["results"]
    return result["complete"], result["departures"]

  assert run() == (True, [])
  changes = {"limit": 4, "image_size": 8, "epochs": 1, "layers": 0, "seeds": 1}
  expected = ["split sizes", "image size", "epochs", "layers", "seeds", "threshold"]
  assert run(**changes, elevation_threshold=0.3) == (False, expected)


def test_bfloat16_runs_and_stores_tokens_at_that_precision(checkpoint, config):
  config |= {"layers": 3, "dtype": "bfloat16"}
  halved = dc.evaluate(checkpoint, tasks="elevation", **config)["results"][0]
  full = dc.evaluate(checkpoint, tasks="elevation", **config | {"dtype": "float32"})["results"][0]
  assert halved["secondary"] == pytest.approx(full["secondary"], rel=0.02)
  assert dc.extract_features(checkpoint, task="elevation", **config)[3].dtype == "bfloat16"
  assert dc.extract_features(checkpoint, task="size", **config)[3].dtype == "float32"


def test_cues_with_different_settings_have_no_average(run):
  first, *rest = run[0]["results"]
  for change in ({"protocol": "released"}, {"split": "val"}):
    assert results.averages([first | {"settings": first["settings"] | change}, *rest]) == {}


def test_the_interval_resamples_images_and_seeds():
  def interval(scores, images):
    return bootstrap.interval(bootstrap.replicates([scores], images))

  hits = 100.0 * (np.random.default_rng(0).random((1, 400)) < 0.7)
  margin = 1.96 * np.sqrt(hits.var() / 400)
  expected = pytest.approx([hits.mean() - margin, hits.mean() + margin], abs=0.5)
  assert interval(hits, np.arange(400)) == expected
  # Nine more copies of each example add no information.
  assert interval(hits.repeat(10, 1), np.arange(400).repeat(10)) == expected
  one_good_seed = np.array([[100] * 400, [0] * 400])
  assert interval(one_good_seed, np.arange(400)) == [0, 100]
