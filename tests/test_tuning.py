"""Fine-tuning: its schedule, what reaches the adapter, and the three-way comparison."""

import collections
import itertools
import json
import pathlib
import shutil
import signal
import types

import jax
import numpy as np
import pytest
import safetensors.numpy
import toys
import watched
from PIL import Image
from scipy import stats

import depthcues_jax as dc
from depthcues_jax import api, lineup, workdir
from depthcues_jax.reporting import comparisons, publishing
from depthcues_jax.settings import Settings
from depthcues_jax.tasks import CUE_NAMES
from depthcues_jax.tuning import steps
from depthcues_jax.tuning.recipes import RECIPES
from depthcues_jax.tuning.schedule import Schedule
from depthcues_jax.tuning.tuner import Tuner

TUNING = {"tune_on": "occlusion,perspective,size", "tune_epochs": 3, "tune_rate": 0.03}
TUNING |= {"image_size": 16}
PROBING = {"tasks": "diw", "epochs": 2, "seeds": "23,1"}
# Of the training and validation images. Perspective's four flips are only for training.
PASSES = 3 * (toys.IMAGES["train"] + toys.IMAGES["val"]) + 3 * toys.IMAGES["train"]


def factors_in(root):
  (path,) = pathlib.Path(root).rglob("adapter.safetensors")
  return safetensors.numpy.load_file(path)


def assert_same_adapter(root, expected_root, tolerance=0):
  ours, expected = factors_in(root), factors_in(expected_root)
  assert set(ours) == set(expected)
  assert max(toys.relative_error(ours[name], expected[name]) for name in ours) <= tolerance


@pytest.fixture(scope="module")
def tuned(checkpoint, data_dir, tmp_path_factory):
  """A job of fine-tuning alone, with its folders; and the work that it took."""
  root, work = tmp_path_factory.mktemp("tuned"), collections.Counter()
  job = TUNING | {"backbone": checkpoint, "data_dir": data_dir}
  job |= {"cache_dir": root / "cache", "workdir": root / "work"}
  with watched.watching(lambda kind: work.update([kind])):
    dc.train_adapter(**job)
  return job, work


def train(job, root, **changes):
  """Again in another workdir. Gives the work that it took."""
  work = collections.Counter()
  with watched.watching(lambda kind: work.update([kind])):
    dc.train_adapter(**job | {"workdir": root / "work"} | changes)
  return work


@pytest.mark.parametrize("seed", range(5))
def test_an_epoch_draws_evenly_in_rounds_of_eight_batches(seed):
  rng = np.random.default_rng(seed)
  sizes = {cue: (int(rng.integers(600, 3000)), 1 + 3 * (cue == "perspective")) for cue in CUE_NAMES}
  schedule, drawn = Schedule(RECIPES["dinov2"], sizes), min(sizes.values())[0]
  epoch, next_epoch = schedule.steps(seed), schedule.steps(seed + 1)
  assert len(epoch) == schedule.epoch_steps
  for cue, (count, views) in sizes.items():
    batches, later = ([x.rows for x in each if x.cue == cue] for each in (epoch, next_epoch))
    assert list(map(len, batches)) == [32] * (drawn // 32) + [drawn % 32] * bool(drawn % 32)
    examples, chosen_views = np.divmod(np.concatenate(batches), views)
    assert len(set(examples) & set(range(count))) == drawn
    assert set(chosen_views) == set(range(views))
    assert (set(np.concatenate(later) // views) == set(examples)) == (count == drawn)
  rounds = [[step.cue for step in epoch[i : i + 48]] for i in range(0, len(epoch), 48)]
  for cues in rounds:
    visits = [len(list(visit)) for _, visit in itertools.groupby(cues)]
    assert visits == [len(cues) // 6] * 6
  assert len({tuple(dict.fromkeys(cues)) for cues in rounds}) > 1


@pytest.mark.parametrize(("name", "peak", "least"), [("dinov2", 1e-3, 1e-5), ("clip", 1e-4, 1e-6)])
def test_the_rate_warms_up_for_five_epochs_of_forty(name, peak, least):
  schedule = Schedule(RECIPES[name], {"size": (64, 1)})
  rates = [step.rate for epoch in range(40) for step in schedule.steps(epoch)]
  np.testing.assert_allclose(rates[:11], np.linspace(least, peak, 11))
  assert (rates[45], schedule.rate(80)) == pytest.approx(((peak + least) / 2, least))
  assert (np.diff(rates[10:]) < 0).all()


@pytest.mark.parametrize(
  ("name", "config", "expected"),
  [
    ("dinov2-b14", {}, ([11], ["query", "value"], 4, 40, 1e-3, 0.1)),
    ("clip-b16", {}, (list(range(12)), ["fc1", "fc2"], 4, 40, 1e-4, 0.01)),
    ("dinov2-l14", {"tune_weight_decay": "0"}, ([23], ["query", "value"], 4, 40, 1e-3, 0)),
    ("mae-b16", {"protocol": "released"}, ([10], ["query", "value"], 4, 40, 1e-3, 0.1)),
    (
      "clip-b16",
      {"tune_recipe": "dinov2", "tune_blocks": "9,7", "tune_targets": "fc2,key", "tune_rank": 8},
      ([7, 9], ["key", "fc2"], 8, 40, 1e-3, 0.1),
    ),
  ],
)
def test_a_backbone_chooses_its_recipe_and_fields_override_it(name, config, expected):
  settings = Settings.from_config({"backbone": name, "tune_on": "size", **config})
  choices = Tuner(lineup.find_backbones(settings)[0].backbone, settings).choices()
  fields = ("blocks", "targets", "rank", "epochs", "rate", "weight_decay")
  assert tuple(choices[f"tune_{field}"] for field in fields) == expected


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"tune_on": "size,nyuv2"}, "Unknown cue 'nyuv2'"),
    ({"tune_on": None}, "tune_epochs needs tune_on"),
    ({"tune_blocks": "2,4"}, "block 4. Valid choices: 0, 1, 2, 3"),
    ({"tune_targets": "querry"}, "Did you mean 'query'"),
    ({"tune_rank": 17}, "above the width 16"),
    ({"layers": "1,3"}, "layers has 1, which comes before the first adapted block, 3"),
    ({"tune_rate": 0}, "a number above 0"),
    ({"workdir": None}, "needs a workdir"),
    ({"backbone": "resnet18"}, "resnet18 cannot take an adapter"),
    ({"backbone": "sam-b16"}, "sam-b16 cannot take an adapter"),
    ({"backbone": "chance"}, "chance cannot take an adapter"),
  ],
)
def test_a_mistake_stops_the_job_before_any_work(changes, message, checkpoint, config, tmp_path):
  with pytest.raises(dc.InputError, match=message):
    dc.evaluate(**config | TUNING | {"backbone": checkpoint, "workdir": tmp_path / "w"} | changes)
  assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
  ("name", "layers", "expected"),
  [
    ("clip-b16", None, (11,)),
    ("clip-b16", "search", (2, 5, 8, 11)),
    ("dinov2-b14", "search", (11,)),
    ("midas-l16", "published", (23,)),
  ],
)
def test_all_three_models_are_probed_where_the_adapter_acts(name, layers, expected):
  settings = Settings.from_config({"backbone": name, "tune_on": "size", "layers": layers})
  assert Tuner(lineup.find_backbones(settings)[0].backbone, settings).probed_layers() == expected


def test_a_cue_without_its_photos_is_not_skipped(checkpoint, own_data_dir, config, tmp_path):
  shutil.rmtree(own_data_dir / "perspective_v1/images")
  config |= TUNING | {"data_dir": own_data_dir, "tasks": "size,perspective"}
  with pytest.raises(dc.InputError, match="Or leave perspective out of tune_on"):
    dc.evaluate(checkpoint, workdir=tmp_path / "work", **config)


def test_frozen_blocks_run_once_an_image_and_never_again(tuned, tmp_path):
  job, work = tuned
  assert work == {"pass": PASSES, "step": 9}
  assert train(job, tmp_path, tune_seed=1) == {"step": 9}
  assert train(job, tmp_path, tune_seed=1) == {}
  with pytest.raises(AssertionError):
    assert_same_adapter(tmp_path, job["workdir"], tolerance=0.1)
  need, _ = dc.check(**job | PROBING | {"workdir": tmp_path / "other"})["needs"]
  stored = job["cache_dir"].glob("features/*/layer_3.tokens/*-*")
  assert (need["passes"], need["disk"]) == (PASSES, sum(x.stat().st_size - 8 for x in stored))


def test_only_training_splits_reach_the_adapter(tuned, own_data_dir, tmp_path):
  """Test splits are gone, and all the validation images and the labels of a cue are others."""

  def flip_labels(split):
    path = own_data_dir / f"occlusion_v4/{split}_data.pkl"
    toys.write_pickle(path, [x | {"label": 1 - x["label"]} for x in toys.read_pickle(path)])

  job = tuned[0] | {"data_dir": own_data_dir}
  for path in list(own_data_dir.rglob("test*.*")):
    path.unlink()
  for path in [*own_data_dir.rglob("val*.png"), *own_data_dir.rglob("val*.jpg")]:
    Image.open(path).point(lambda value: 255 - value).save(path)
  flip_labels("val")
  train(job, tmp_path / "val")
  assert_same_adapter(tmp_path / "val", job["workdir"])
  ours, theirs = (
    toys.read_lines(next(x.rglob("losses.jsonl"))) for x in (tmp_path, job["workdir"])
  )
  assert [x["loss"] for x in ours] == [x["loss"] for x in theirs]
  assert ours[-1]["validation"] != theirs[-1]["validation"]

  flip_labels("train")
  with pytest.raises(dc.InputError, match=r"already has an adapter for .* whose data is"):
    train(job, tmp_path / "val")
  train(job, tmp_path / "train")
  with pytest.raises(AssertionError):
    assert_same_adapter(tmp_path / "train", job["workdir"], tolerance=0.1)


def test_training_changes_no_base_weight(tuned, checkpoint, tmp_path):
  model = dc.load_backbone(checkpoint)
  before = jax.tree.map(np.array, model.params)
  train(tuned[0], tmp_path, backbone=model)
  jax.tree.map(np.testing.assert_array_equal, model.params, before)
  assert_same_adapter(tmp_path, tuned[0]["workdir"])
  assert sorted(factors_in(tmp_path)) == [
    f"block3.{target}_lora.{factor}" for target in ("query", "value") for factor in "AB"
  ]


def test_other_settings_or_a_second_adapter_are_refused(tuned, tmp_path):
  job, _ = tuned
  with pytest.raises(dc.InputError, match=r"an adapter for .* whose tune_rank is 4, not 2"):
    dc.train_adapter(**job | {"tune_rank": 2})
  with pytest.raises(dc.InputError, match="cannot take an adapter"):
    train(job, tmp_path, backbone=dc.train_adapter(**job))


def test_a_stopped_run_continues_within_its_epoch(tuned, tmp_path, monkeypatch):
  take_step, count = steps.take_step, itertools.count(1)

  def stopping_once(*args):
    if next(count) == 5:
      raise KeyboardInterrupt
    return take_step(*args)

  monkeypatch.setattr(steps, "take_step", stopping_once)
  with pytest.raises(KeyboardInterrupt):
    train(tuned[0], tmp_path)
  assert train(tuned[0], tmp_path) == {"step": 5}
  assert_same_adapter(tmp_path, tuned[0]["workdir"])
  ours, theirs = (next(x.rglob("losses.jsonl")) for x in (tmp_path, tuned[0]["workdir"]))
  assert ours.read_text() == theirs.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["pass:30", "step:2", "step:7", "step:9"])
def test_a_killed_run_continues_to_the_same_adapter(place, tuned, tmp_path):
  job = tuned[0] | {"cache_dir": tmp_path / "cache", "workdir": tmp_path / "work"}
  process = watched.start(tmp_path, job, "tune", SIGNAL_AT=f"{place}:{signal.SIGKILL:d}")
  code, output = watched.finish(process)
  assert code == -signal.SIGKILL, output
  work = watched.work_done(tmp_path) + train(job, tmp_path)
  assert_same_adapter(tmp_path, tuned[0]["workdir"])
  assert work["step"] <= 9 + 1
  assert work["pass"] <= PASSES + watched.CHUNK_PASSES


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{"cache_limit": 0}, {"cache_limit": 0, "memory_limit": 0}])
def test_every_plan_gives_the_same_adapter(limits, tuned, tmp_path):
  job = tuned[0] | limits | {"cache_dir": tmp_path / "cache", "workdir": tmp_path / "work"}
  need, _ = dc.check(**job | PROBING)["needs"]
  work = train(job, tmp_path)
  assert need["location"] == ("none" if "memory_limit" in limits else "device")
  if need["location"] == "none":
    assert 0.5 * need["passes"] < work["pass"] <= need["passes"]
  assert not toys.stored_features(tmp_path / "cache")
  assert_same_adapter(tmp_path, tuned[0]["workdir"], tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("config", [{}, {"tune_recipe": "clip", "dtype": "bfloat16"}])
def test_two_hosts_train_the_adapter_of_one_device(config, tuned, tmp_path):
  job = tuned[0] | PROBING | config | {"protocol": "released", "tune_rate": 1e-3}
  del job["cache_dir"], job["workdir"]
  codes, outputs = watched.two_hosts(tmp_path / "two", job)
  assert codes == (0, 0), outputs
  assert "What fine-tuning changed" in outputs[0]
  train(job, tmp_path / "one", cache_dir=tmp_path / "cache")
  assert_same_adapter(tmp_path / "two", tmp_path / "one", tolerance=0.05 if config else 1e-4)


def test_one_job_compares_the_three_models_and_survives_a_stop(tuned, tmp_path, monkeypatch):
  job, name = tuned[0] | PROBING | {"workdir": tmp_path / "work"}, str(tuned[0]["backbone"])
  shutil.copytree(tuned[0]["workdir"], job["workdir"])
  add, count, work = workdir.Workdir.add, itertools.count(1), []

  def stopping_once(*args):
    if next(count) == 2:
      raise KeyboardInterrupt
    return add(*args)

  monkeypatch.setattr(workdir.Workdir, "add", stopping_once)
  with watched.watching(work.append), pytest.raises(KeyboardInterrupt):
    dc.evaluate(**job)
  assert (work.count("pass"), work.count("chunk")) == (toys.IMAGE_COUNT, 3 * 2 * 2)
  work.clear()
  with watched.watching(work.append):
    report = dc.evaluate(**job, report=False)
  assert not work
  assert [x["backbone"] for x in report["results"]] == [name, f"{name}-tuned", f"{name}-joined"]
  assert {x["layer"] for x in report["results"]} == {3}

  (found,), means = report["comparisons"], [x["mean"] for x in report["results"]]
  assert [found[form] for form in ("original", "tuned", "joined")] == means
  assert (
    found["joined_low"] <= found["joined_change"] == means[2] - means[0] <= found["joined_high"]
  )
  text = (job["workdir"] / "comparisons.csv").read_text("utf-8-sig")
  assert text.splitlines() == [",".join(found), ",".join(map(str, found.values()))]
  dc.leaderboard(job["workdir"], output=tmp_path / "board")
  for file in ("report.html", "leaderboard.md", "leaderboard.tex"):
    assert "What fine-tuning changed" in (tmp_path / "board" / file).read_text()
  assert (tmp_path / "board/figures/fine-tuning.pdf").exists()

  other = dc.evaluate(**job | {"workdir": tmp_path / "other", "tune_seed": 1}, report=False)
  tuning = publishing.all_tables(*api.publish([job["workdir"], tmp_path / "other"], None))[1]
  assert {(row[1].text, row[3].value) for row in tuning.rows} == {
    (f"{name} ({tmp_path / 'work'})", found["tuned"]),
    (f"{name} ({tmp_path / 'other'})", other["comparisons"][0]["tuned"]),
  }

  # The original, run again on other terms, is no longer compared.
  document = json.loads((path := tmp_path / "other/results.json").read_text())
  path.write_text(json.dumps(document | {"results": document["results"][1:]}))
  untuned = {key: value for key, value in job.items() if not key.startswith("tune_")}
  dc.evaluate(**untuned | {"workdir": path.parent, "layers": 3, "epochs": 3}, report=False)
  assert comparisons.compare(workdir.Workdir(path.parent), name, found["task"]) is None
  assert not (path.parent / "comparisons.csv").exists()

  # Damage to a workdir costs no result, and starts no training.
  next(tmp_path.glob("work/adapters/*/losses.jsonl")).write_text("{")
  with pytest.raises(dc.InputError, match=r"losses.jsonl is damaged"):
    dc.leaderboard(job["workdir"], output=tmp_path / "board")
  shutil.rmtree(job["workdir"] / "predictions")
  assert dc.evaluate(**job, report=False) == report | {"comparisons": []}
  assert (job["workdir"] / "comparisons.csv").exists()
  shutil.rmtree(job["workdir"] / "adapters")
  with pytest.raises(dc.InputError, match="no longer has its adapter"):
    dc.check(**job)


def test_intervals_are_paired_by_image_and_by_seed():
  """Images and seeds differ by tens of points, and the models by 0 and by 1 ± 0.1."""
  rng = np.random.default_rng(0)
  original = rng.normal(50, 10, (1, 100)) + rng.normal(0, 10, (3, 1))
  scores = {"a": original, "a-tuned": original, "a-joined": original + rng.normal(1, 1, (1, 100))}
  shared = {"task": "nyuv2", "metric": "delta1", "layer": 0, "settings": {}}
  folder = types.SimpleNamespace(
    results=lambda: [shared | {"backbone": k, "mean": x.mean()} for k, x in scores.items()],
    example_scores=lambda result: (scores[result["backbone"]], np.arange(100)),
  )
  found = comparisons.compare(folder, "a", "nyuv2")
  assert (found["tuned_low"], found["tuned_high"], found["tuned_p"]) == (0, 0, 1)
  expected = stats.ttest_rel(scores["a-joined"][0], original[0]).confidence_interval()
  assert (found["joined_low"], found["joined_high"]) == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"cache_limit": 0, "memory_limit": 0}])
def test_the_shared_passes_give_each_model_the_results_that_it_has_alone(limits, tuned, tmp_path):
  probing = PROBING | {"tasks": "perspective,size,nyuv2,diw", "layers": "2,3", "report": False}
  probing |= {"tune_blocks": 2}
  job = tuned[0] | probing | limits | {"workdir": tmp_path / "a", "cache_dir": tmp_path / "cache"}
  together = dc.evaluate(**job)
  (folder,) = together["adapters"].values()
  job = {name: value for name, value in job.items() if not name.startswith("tune_")}
  names = [job["backbone"], folder, f"joined:{folder}"]
  apart = dc.evaluate(**job | {"backbone": names, "workdir": tmp_path / "b"})["results"]
  assert len(apart) == len(together["comparisons"]) * 3 == 12
  for ours, alone in zip(
    together["results"], (apart[i + 4 * k] for i in range(4) for k in range(3)), strict=True
  ):
    assert (ours["layer"], ours["settings"]) == (alone["layer"], alone["settings"])
    assert ours["validation"]["per_layer"] == pytest.approx(alone["validation"]["per_layer"], 1e-3)
    assert ours["per_seed"] == pytest.approx(alone["per_seed"], abs=0.1)
    assert ours["secondary"] == pytest.approx(alone["secondary"], rel=1e-3)

  probe = dc.load_probe(tmp_path / "a", together["results"][5]["backbone"], "size")
  folders = {name: job[name] for name in ("data_dir", "cache_dir")}
  logits = probe(dc.extract_features(names[2], **probe.feature_config, **folders))
  (file,) = tmp_path.glob("a/predictions/*-joined*/size/seed_23.csv")
  np.testing.assert_allclose(logits, [float(x["logit"]) for x in toys.read_csv(file)], atol=1e-4)


def test_an_adapter_names_its_base_from_any_folder(tuned, tmp_path, monkeypatch):
  shutil.copytree(tuned[0]["backbone"], tmp_path / "base")
  monkeypatch.chdir(tmp_path)
  train(tuned[0], tmp_path, backbone="base")
  config = json.loads((tmp_path / "work/adapters/base/config.json").read_text())
  assert (config["version"], config["base"]) == (1, str(tmp_path / "base"))
