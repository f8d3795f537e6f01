"""The leaderboard, its exported tables, and the page."""

import csv
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import toys
from PIL import Image
from scipy import stats

import depthcues_jax as dc
from depthcues_jax import data, gallery, results, tasks
from depthcues_jax.answers import Graded
from depthcues_jax.reporting import analyses, publishing, standings
from depthcues_jax.settings import Settings
from depthcues_jax.workdir import Workdir

NAMES = ["<script>alert(1)</script>", "=1+1", r"a_b|$\input{x}$ 50%", "plain"]
CUES = list(standings.CUE_NAMES)


def loud(params, images, layers):
  """After so few steps, a probe on quieter features would answer with its bias alone."""
  return {layer: 50 * grid for layer, grid in toys.toy_apply(params, images - 0.5, layers).items()}


@pytest.fixture(scope="module")
def root(data_dir, tmp_path_factory):
  """`a` has four models on the cues, `b` on DIW at another size, and `board` ranks both."""
  root = tmp_path_factory.mktemp("reports")
  models = [toys.backbone(seed, name=name, apply=loud) for seed, name in enumerate(NAMES)]
  config = {"data_dir": data_dir, "cache_dir": root / "cache", "epochs": 2, "seeds": [23, 1]}
  dc.evaluate(models, workdir=root / "a", image_size=16, **config)
  dc.evaluate(models, workdir=root / "b", image_size=32, tasks="diw", tensorboard=True, **config)
  dc.leaderboard([root / "a", root / "b"], output=root / "board")
  return root


def results_in(workdir):
  saved = json.loads((workdir / "results.json").read_text())["results"]
  return {(result["backbone"], result["task"]): result for result in saved}


def test_models_are_ranked_by_their_mean_with_baselines_beside_them(root):
  rows, saved = dc.leaderboard([root / "a", root / "b", root / "a"]), results_in(root / "a")
  means = {name: np.mean([saved[name, cue]["mean"] for cue in CUES]) for name in NAMES}
  ranked = [row for row in rows if row["task"] == "average" and not row["baseline"]]
  assert [row["mean"] for row in ranked] == pytest.approx(sorted(means.values(), reverse=True))
  assert {row["model"]: row["mean"] for row in ranked} == pytest.approx(means)
  assert [row["p"] is None for row in ranked] == [False, False, False, True]
  for row in ranked:
    by_seed = [np.mean([saved[row["model"], x]["per_seed"][k] for x in CUES]) for k in ("23", "1")]
    assert row["std"] == pytest.approx(np.std(by_seed, ddof=1))
    assert row["low"] < row["mean"] < row["high"]
  assert {row["table"] for row in rows} == {1}

  def columns(name):
    return [row["task"] for row in rows if row["model"] == name]

  assert columns("plain") == columns("chance") == ["average", *CUES, "diw"]
  assert columns("coordinates") == ["light_shadow", "occlusion", "size", "texture_grad", "diw"]
  assert {row["rank"] for row in rows if row["baseline"]} == {None}


@pytest.mark.parametrize(
  "change",
  [
    {"protocol": "released"},
    {"data": "0"},
    {"epochs": 9},
    {"dtype": "bfloat16"},
    {"threshold": 2},
    {"seeds": [5]},
    {"crop": [45, 471, 80, 560]},
  ],
)
def test_other_data_or_settings_are_never_ranked_together(change, root, tmp_path):
  # The last model's elevation.
  rows = dc.leaderboard(
    edited(root / "a", tmp_path / "a", lambda x: x[-6]["settings"].update(change))
  )
  tables = {(row["model"], row["task"]): row["table"] for row in rows}
  assert tables["plain", "elevation"] != tables["=1+1", "elevation"] == 1
  assert tables.get(("plain", "average")) != 1


def edited(workdir, folder, change):
  shutil.copytree(workdir, folder)
  document = json.loads((folder / "results.json").read_text())
  change(document["results"])
  (folder / "results.json").write_text(json.dumps(document))
  return folder


def test_a_depth_task_that_differs_leaves_the_cues_ranked(root, tmp_path):
  other = edited(root / "b", tmp_path / "b", lambda x: x[-1]["settings"].update(data="0"))
  rows = dc.leaderboard([root / "a", other])
  assert [(row["model"], row["task"]) for row in rows if row["table"] == 2] == [("plain", "diw")]
  assert sum(row["task"] == "average" and not row["baseline"] for row in rows) == 4


def test_what_counts_is_the_size_that_ran_and_one_size_for_all_cues(root, tmp_path):
  native = edited(
    root / "a", tmp_path / "native", lambda x: x[0]["departures"].append("image size")
  )
  assert {row["table"] for row in dc.leaderboard(native)} == {1}
  mixed = edited(
    root / "a", tmp_path / "mixed", lambda x: x[-1]["settings"]["preprocessing"].update(size=64)
  )
  assert ("plain", "average") not in {(row["model"], row["task"]) for row in dc.leaderboard(mixed)}


def get_averages(rows):
  return {row["model"]: row["mean"] for row in rows if row["task"] == "average"}


@pytest.mark.parametrize(
  ("change", "has_average"),
  [
    ({"seeds": [5]}, True),
    ({"epochs": 9}, True),
    ({"weights": "0"}, False),
    ({"code": "0"}, False),
    ({"limit": 3}, False),
  ],
)
def test_results_json_and_the_leaderboard_average_by_one_rule(change, has_average, root, tmp_path):
  workdir = edited(root / "a", tmp_path / "a", lambda x: x[-1]["settings"].update(change))
  expected = results.averages(Workdir(workdir).results())
  assert ("plain" in expected) == has_average
  assert {k: x for k, x in get_averages(dc.leaderboard(workdir)).items() if k in NAMES} == expected


def test_cues_with_different_seeds_have_an_average_without_a_spread(root, data_dir, tmp_path):
  config = {"data_dir": data_dir, "cache_dir": root / "cache", "epochs": 2, "report": False}

  def keep_five_cues(entries):
    entries[:] = [x for x in entries if x["backbone"] == "plain" and x["task"] != "size"]

  workdir = edited(root / "a", tmp_path / "a", keep_five_cues)
  model = toys.backbone(3, name="plain", apply=loud)
  dc.evaluate(model, workdir=workdir, tasks="size", seeds=[1, 2, 23], **config)
  row = dc.leaderboard(workdir)[0]
  assert get_averages([row]) == json.loads((workdir / "results.json").read_text())["averages"]
  assert (row["rank"], row["std"]) == (1, None)
  assert "texture_grad: 1, 23; seeds of size: 1, 2, 23;" in row["conditions"]


def test_the_last_layers_of_different_depths_share_a_table(root, data_dir, tmp_path):
  def apply_deeper(params, images, layers):
    return dict.fromkeys(layers, loud(params, images, [1])[1])

  config = {"data_dir": data_dir, "cache_dir": root / "cache", "epochs": 2, "seeds": 23}
  config |= {"tasks": "size", "workdir": tmp_path, "report": False}
  deep = {"apply": apply_deeper, "layers": (0, 4, 5)}
  models = [toys.backbone(apply=loud), toys.backbone(name="deep", **deep)]
  dc.evaluate(models, layers="last", **config)
  dc.evaluate(toys.backbone(name="numbered", **deep), layers=4, **config)
  rows = {row["model"]: row for row in dc.leaderboard(tmp_path)}
  assert {k: row["table"] for k, row in rows.items()} == {"toy": 1, "deep": 1, "numbered": 2}
  assert "layers: last." in rows["deep"]["conditions"]
  assert "layers: [4]." in rows["numbered"]["conditions"]


def test_a_released_table_has_no_notice_about_the_standard_protocol(root, tmp_path):
  def set_protocol(entries):
    for entry in entries:
      entry["settings"]["protocol"] = "released"

  row, *_ = dc.leaderboard(edited(root / "b", tmp_path / "b", set_protocol))
  assert "Protocol: released" in row["conditions"]
  assert "standard" not in row["conditions"]


@pytest.mark.parametrize("model_tasks", [[], ["size"]])
def test_a_baseline_in_results_json_has_all_its_scores_in_a_table(model_tasks, root, tmp_path):
  workdir = shutil.copytree(root / "a", tmp_path / "a")
  saved = [results_in(workdir)["plain", task] for task in model_tasks]
  for baseline in reversed(Workdir(workdir).baselines()):  # The one with fewer tasks comes first.
    saved += baseline.results()
    shutil.copytree(baseline.path / "predictions", workdir / "predictions", dirs_exist_ok=True)
  shutil.rmtree(workdir / "baselines")

  def replace_entries(entries):
    entries[:] = saved

  rows = dc.leaderboard(edited(workdir, tmp_path / "b", replace_entries))
  shown = {(row["model"], row["task"], row["mean"]) for row in rows}
  assert shown >= {(result["backbone"], result["task"], result["mean"]) for result in saved}
  assert get_averages(rows) == results.averages(saved) != {}


def test_neighbours_are_tested_on_the_same_images(root, tmp_path):
  """Scored files have no seeds. These differ by one image of each cue, always in one direction."""
  config = json.loads((root / "a/results.json").read_text())["config"]
  config = {name: config[name] for name in ("data_dir", "cache_dir")} | {"report": False}
  for cue in CUES:
    rows = toys.read_csv(root / f"a/predictions/plain/{cue}/seed_1.csv")
    answers = [name for name in rows[0] if name.startswith("prediction")]
    for name, wrong in (("better", {0, 1}), ("worse", {0, 1, 2})):
      lines = [",".join(["id", *answers])]
      for i, row in enumerate(rows):
        truth = [float(row[each.replace("prediction", "label")]) for each in answers]
        lines.append(",".join(f"{x:g}" for x in (i, *(1 - x if i in wrong else x for x in truth))))
      (tmp_path / "answers.csv").write_text("\n".join(lines))
      dc.score_predictions(
        tmp_path / "answers.csv", task=cue, name=name, workdir=tmp_path, **config
      )
  averages = [row for row in dc.leaderboard([root / "a", tmp_path]) if row["task"] == "average"]
  better, worse, chance = (row for row in averages if row["table"] == 2)
  assert (better["model"], chance["model"]) == ("better", "chance")
  assert better["low"] < worse["high"]
  assert better["p"] < 0.02


def test_a_missing_cue_means_no_average_and_an_edited_file_no_interval(root, tmp_path):
  assert "average" not in {row["task"] for row in dc.leaderboard(root / "b")}
  shutil.copytree(root / "a", tmp_path / "a")
  path = tmp_path / "a/predictions/plain/size/seed_1.csv"
  path.write_text("\n".join(path.read_text().splitlines()[:-1]))
  with pytest.raises(dc.InputError, match="no longer give the score"):
    dc.leaderboard(tmp_path / "a")
  with pytest.raises(dc.InputError, match=r"no results in .*nowhere"):
    dc.leaderboard([root / "a", tmp_path / "nowhere"])


def test_correlations_are_those_of_ranks(root):
  (ranking,) = standings.rank([Workdir(root / "a"), Workdir(root / "b")])
  saved = results_in(root / "a") | results_in(root / "b")
  scores = {task: [saved[name, task]["mean"] for name in NAMES] for task in (*CUES, "diw")}
  scores |= {
    "average": np.mean([scores[cue] for cue in CUES], 0),
    "diw": np.negative(scores["diw"]),
  }
  with_depth, between = analyses.correlations(ranking)
  assert with_depth.rows[-2:] == ["texture_grad (synthetic)", "average"]
  for found in (with_depth, between):
    for (row, column), value in np.ndenumerate(found.values):
      pair = [scores[name.split()[0]] for name in (found.rows[row], found.columns[column])]
      varied = np.ptp(pair, axis=1).all()
      expected = np.corrcoef(stats.rankdata(pair, axis=1))[0, 1] if varied else np.nan
      assert value == pytest.approx(expected, nan_ok=True)
  ranking.rows.pop(0)
  assert not analyses.correlations(ranking)


def test_every_export_states_its_conditions_and_keeps_names_as_text(root):
  texts = {
    x: (root / f"board/leaderboard.{x}").read_text("utf-8-sig") for x in ("md", "tex", "csv")
  }
  texts["html"] = (root / "board/report.html").read_text()
  for text in texts.values():
    for fact in ("Protocol: standard", "dtype: float32", "threshold: 0.1", "threshold: 0.2"):
      assert fact in text
    assert "not comparable with the published ones" in text
  names = {row["model"] for row in csv.DictReader(texts["csv"].splitlines())}
  assert {NAMES[0], "'=1+1", NAMES[2]} <= names
  assert r"a\_b\textbar{}\$\textbackslash{}input\{x\}\$ 50\%" in texts["tex"]
  assert r"\textless{}script\textgreater{}" in texts["tex"]
  assert texts["tex"].isascii()
  assert r"\<script\>" in texts["md"]
  first_table = texts["md"].split("\n\n")[0].splitlines()
  assert {len(re.findall(r"(?<!\\)\|", line)) for line in first_table} == {12}
  assert texts["html"].count("<script>") == 1
  for name in ("scores", "layers", "training", "losses", "cues-against-depth"):
    assert (root / f"board/figures/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_curves_end_where_the_results_say(root):
  result = results_in(root / "a")["plain", "perspective"]
  points = toys.read_lines(root / "a/details/plain/perspective/curves.jsonl")
  assert len(points) == 3 * 2  # Two layers of the search, one more seed, and two epochs.
  for seed, best in result["validation"]["per_seed"].items():
    own = [
      x["validation"] for x in points if (x["layer"], x["seed"]) == (result["layer"], int(seed))
    ]
    assert own[best["epoch"] - 1] == min(own) == pytest.approx(best["score"])
  (events,) = root.glob("b/tensorboard/plain/diw/events*")
  assert b"diw_whdr/layer_0/seed_23" in events.read_bytes()


def test_a_finished_run_leaves_its_report_alone_unless_it_is_behind(root, data_dir, monkeypatch):
  config = {"data_dir": data_dir, "cache_dir": root / "cache", "epochs": 2, "seeds": [23, 1]}
  config |= {"workdir": root / "b", "image_size": 32, "tasks": "diw"}
  written = []
  monkeypatch.setattr(publishing, "report_on", lambda *_: written.append(1))
  monkeypatch.delattr("depthcues_jax.training.fit")
  for expected in ([], [1]):
    dc.evaluate(toys.backbone(3, name="plain", apply=loud), **config)
    assert written == expected
    (root / "b/.depthcues/report-index.txt").unlink(missing_ok=True)  # As in an older workdir.


def test_the_gallery_draws_a_horizon_where_the_label_says(config, own_data_dir):
  folder = own_data_dir / "elevation_v1"
  Image.new("RGB", (200, 100)).save(folder / "images/black.png")
  toys.write_pickle(folder / "test_data.pkl", [{"fname": "black.png", "label": [0.2, 0.4]}])
  task, settings = (
    tasks.TASKS["elevation"],
    Settings.from_config(config | {"backbone": "x", "data_dir": own_data_dir}),
  )
  split = data.load_split(task, data.open_builder(task, "test", settings), settings)
  graded = Graded(np.array([[0.4, 0]]), {"error": np.array([0.7])})
  (example,) = gallery.examples(task, split, graded, 0.1)
  (path := own_data_dir / "drawn.jpg").write_bytes(example.jpeg)
  pixels = np.asarray(Image.open(path), int)
  assert (example.verdict, pixels.shape) == ("wrong", (200, 400, 3))
  cyan = pixels[..., 2] - pixels[..., 0]
  np.testing.assert_allclose(cyan.argmax(axis=0)[[2, 397]], [40, 120], atol=3)
  assert cyan[:, 200].argmin() == pytest.approx(180, abs=2)


def test_the_command_prints_the_table(root):
  command = [sys.executable, "-m", "depthcues_jax.main", "leaderboard", root / "a", root / "b"]
  printed = subprocess.check_output(command, text=True)
  assert all(name in printed for name in (*NAMES, "chance (baseline)", "Spearman"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on PATH")
@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_sorts_with_no_error_and_no_request(width, root):
  from playwright.sync_api import sync_playwright

  address, events = (root / "board/report.html").as_uri(), []
  with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": width, "height": 800})
    for kind in ("console", "pageerror", "dialog"):
      page.on(kind, lambda event: events.append(event))
    page.on("request", lambda each: each.url.startswith("data:") or events.append(each.url))
    page.goto(address)

    def column(number):
      return page.locator(f"tbody td:nth-child({number})").all_inner_texts()

    assert set(NAMES) <= set(column(2))
    for descending in (True, False):
      page.get_by_role("button", name="occlusion").click()
      scores = [float(text.split()[0]) for text in column(7)]
      assert scores == sorted(scores, reverse=descending)
      assert len(set(scores)) > 1
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
  assert events == [address]
