"""A workdir beside a user's files, with unusual model names, and with damaged files."""

import importlib.metadata
import io
import json
import pathlib
import re
import shutil
import xml.etree.ElementTree as ET
from base64 import b64decode
from concurrent import futures

import numpy as np
import pytest
import toys
from matplotlib.figure import Figure
from test_manifest import read_files, write_files

import depthcues_jax as dc
from depthcues_jax import api, listing, model_names, results
from depthcues_jax.reporting import publishing
from depthcues_jax.workdir import Workdir

LEGACY_WORKDIR = pathlib.Path(__file__).parent / "golden/workdir-1"


@pytest.fixture(scope="module")
def job(data_dir, tmp_path_factory):
  config = {"data_dir": data_dir, "cache_dir": tmp_path_factory.mktemp("cache"), "report": False}
  return config | {"tasks": "size", "layers": 0, "epochs": 2, "seeds": 23}


@pytest.fixture(scope="module")
def finished_workdir(job, tmp_path_factory):
  """One result, with its report and its tables."""
  directory = tmp_path_factory.mktemp("finished")
  dc.evaluate(toys.backbone(), workdir=directory, **job)
  dc.leaderboard(directory, output=directory)
  return directory


@pytest.fixture
def workdir(finished_workdir, tmp_path):
  return shutil.copytree(finished_workdir, tmp_path / "work")


@pytest.fixture
def score_answers(job, finished_workdir):
  def score(workdir, name="scored", path=None, **options):
    path = path or finished_workdir / "predictions/toy/size/seed_23.csv"
    config = {key: job[key] for key in ("data_dir", "cache_dir", "report")} | options
    return dc.score_predictions(path, task="size", name=name, workdir=workdir, **config)

  return score


def edit_document(workdir, change):
  document = json.loads((workdir / "results.json").read_text())
  change(document)
  (workdir / "results.json").write_text(json.dumps(document))


def create_user_figure():
  Figure().savefig(file := io.BytesIO(), format="pdf")
  return file.getvalue()


def test_score_keeps_its_input_and_the_users_files(score_answers, finished_workdir, tmp_path):
  answers = (finished_workdir / "predictions/toy/size/seed_23.csv").read_bytes()
  names = ["figures/losses-2024.pdf", "figures/training.pdf", "results.csv", ".lock"]
  names += [f"{kind}/scored/size/notes" for kind in ("probes", "details", "tensorboard")]
  user_files = dict.fromkeys([*names, "baselines/resnet/results.json"], b"user")
  user_files["predictions/scored/size/answers.csv"] = answers
  write_files(tmp_path, user_files)
  score_answers(tmp_path, path=tmp_path / "predictions/scored/size/answers.csv", report=True)
  assert user_files.items() <= read_files(tmp_path).items()
  assert "scored" in (tmp_path / "report.html").read_text()


def test_score_refuses_to_replace_its_input(score_answers, finished_workdir, tmp_path):
  rows = toys.read_csv(finished_workdir / "predictions/toy/size/seed_23.csv")
  answers = "id,prediction\n" + "".join(f"{row['id']},1\n" for row in rows)
  write_files(tmp_path, user_files := {"predictions/scored/size/seed_1.csv": answers.encode()})
  with pytest.raises(dc.InputError, match=r"Refusing to replace predictions/scored/size/seed_1\."):
    score_answers(tmp_path, path=tmp_path / "predictions/scored/size")
  assert read_files(tmp_path) == user_files


@pytest.mark.parametrize(
  "name",
  ["predictions/toy/size/seed_23.csv", "probes/toy/size/_METADATA", "probes", "details/toy"],
)
def test_a_conflict_stops_a_run_before_any_work(name, job, tmp_path):
  write_files(tmp_path, {name: b"user"})
  with pytest.raises(dc.InputError, match=f"Refusing to replace {name} in"):
    dc.evaluate(toys.backbone(), workdir=tmp_path, **job | {"cache_dir": tmp_path / "cache"})
  assert read_files(tmp_path) == {name: b"user"}


@pytest.mark.parametrize("name", ["report.html", "figures/scores.pdf"])
def test_a_conflict_with_the_report_stops_a_command_early(name, job, score_answers, tmp_path):
  write_files(tmp_path, {name: b"user"})
  with pytest.raises(dc.InputError, match=f"Refusing to replace {name} in"):
    dc.evaluate(toys.backbone(), workdir=tmp_path, **job | {"report": True})
  with pytest.raises(dc.InputError, match=f"Refusing to replace {name} in"):
    score_answers(tmp_path, report=True)
  assert read_files(tmp_path) == {name: b"user"}


@pytest.mark.parametrize("name", ["config.json", "adapter.safetensors", "losses.jsonl"])
def test_a_users_own_adapter_is_not_replaced(name, tmp_path):
  write_files(tmp_path, {f"adapters/toy/{name}": b"{}"})
  with pytest.raises(dc.InputError, match=f"Refusing to replace adapters/toy/{name}"):
    Workdir(tmp_path).find_adapter("toy", {})


@pytest.mark.parametrize("name", ["figures/training.pdf", "report.html", "leaderboard.tex"])
@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_leaderboard_does_not_replace_a_users_file(name, has_manifest, workdir):
  if not has_manifest:
    shutil.rmtree(workdir / ".depthcues")
  write_files(workdir, {name: create_user_figure()})
  expected = read_files(workdir)
  with pytest.raises(dc.InputError, match=f"Refusing to replace {name}"):
    dc.leaderboard([workdir, LEGACY_WORKDIR], output=workdir)
  assert read_files(workdir) == expected


def test_an_edited_report_is_kept_and_costs_no_result(workdir, score_answers, capsys):
  edited = (workdir / "report.html").read_bytes() + b"<p>A note</p>"
  write_files(workdir, {"report.html": edited})
  with pytest.raises(dc.InputError, match=r"Refusing to replace report\.html"):
    score_answers(workdir, report=True)
  score_answers(workdir)
  publishing.report_on(Workdir(workdir))  # As if it was edited during a run.
  assert "results are saved, but report.html was not written" in capsys.readouterr().err
  assert (workdir / "report.html").read_bytes() == edited
  assert len(Workdir(workdir).results()) == 2


def test_a_directory_without_a_manifest_is_updated(workdir, score_answers, tmp_path):
  shutil.rmtree(workdir / ".depthcues")
  edited = (workdir / "leaderboard.tex").read_bytes() + b"% A note"
  user_files = {f"figures/{name}.pdf": create_user_figure() for name in ("losses-2024", "scores-2")}
  write_files(workdir, user_files | {"leaderboard.tex": edited})
  score_answers(tmp_path / "other")
  dc.leaderboard(tmp_path / "other", output=workdir)
  files = read_files(workdir)
  assert {name for name in files if "figures" in name} == {*user_files, "figures/scores.pdf"}
  assert user_files.items() <= files.items()
  for name in ("report.html", "leaderboard.md", "leaderboard.tex", "leaderboard.csv"):
    assert b"scored" in files[name]
  assert (workdir / ".depthcues/backup/leaderboard.tex").read_bytes() == edited


@pytest.mark.parametrize("has_manifest", [True, False])
def test_the_files_of_an_unlisted_result_are_replaced(has_manifest, workdir, job):
  if not has_manifest:
    shutil.rmtree(workdir / ".depthcues")
  edit_document(workdir, lambda document: document.update(results=[], costs=[], note="mine"))
  write_files(workdir, {"predictions/toy/size/seed_9.csv": b"user"})
  dc.evaluate(toys.backbone(), workdir=workdir, **job | {"seeds": 1})
  assert set(read_files(workdir / "predictions")) == {"toy/size/seed_1.csv", "toy/size/seed_9.csv"}
  assert dc.load_probe(workdir, "toy", "size", seed=1).layer == 0
  assert json.loads((workdir / "results.json").read_text())["note"] == "mine"


def test_concurrent_runs_keep_each_others_results(score_answers, tmp_path):
  names = ["a", "b", "c", "a"]
  with futures.ThreadPoolExecutor(len(names)) as pool:
    list(pool.map(lambda name: score_answers(tmp_path, name), names))
  assert sorted(row["model"] for row in dc.leaderboard(tmp_path)) == ["a", "b", "c"]


@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
def test_a_result_is_saved_before_its_examples(error_type, job, tmp_path, monkeypatch, capsys):
  def fail(*_):
    raise error_type("no font")

  monkeypatch.setattr("depthcues_jax.gallery._annotate", fail)
  if error_type is KeyboardInterrupt:
    with pytest.raises(KeyboardInterrupt):
      dc.evaluate(toys.backbone(), workdir=tmp_path, **job)
  else:
    dc.evaluate(toys.backbone(), workdir=tmp_path, **job)
    assert "is saved, but not its examples: RuntimeError('no font')" in capsys.readouterr().err
  assert dc.load_probe(tmp_path, "toy", "size").layer == 0


def test_versions_need_no_package_metadata(monkeypatch):
  expected = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "pillow")}
  monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda **_: iter(()))
  versions = results.environment()["versions"]
  assert versions.items() >= (expected | {"depthcues-jax": dc.__version__}).items()


@pytest.mark.parametrize("name", ["caf\udce9", "a\x00b", "a\x1b[2Jb", "a\nb", "a\uffff"])
def test_an_unprintable_name_is_refused(name, score_answers, job, tmp_path):
  with pytest.raises(dc.InputError, match="control character or is not valid UTF-8"):
    score_answers(tmp_path, name)
  with pytest.raises(dc.InputError, match="control character or is not valid UTF-8"):
    dc.evaluate(name, workdir=tmp_path, **job)
  assert not read_files(tmp_path)


def test_an_unprintable_name_in_an_old_workdir_is_escaped(tmp_path, capsys):
  workdir, name = shutil.copytree(LEGACY_WORKDIR, tmp_path / "w\udce9"), "caf\udce9\x01"
  edit_document(workdir, lambda x: x["results"][0].update(backbone=name, source=str(workdir)))
  for directory in workdir.glob("*/toy"):
    directory.rename(directory.with_name(model_names.get_directory_name(name)))
  listing.print_rankings(api.publish(workdir, tmp_path / "board"))
  page, table = ((tmp_path / "board" / x).read_text() for x in ("report.html", "leaderboard.csv"))
  for text in (page, table, capsys.readouterr().out):
    assert r"caf\udce9\x01" in text
  assert page.count("data:image/jpeg") == 3
  for image in re.findall(r'svg\+xml;base64,([^"]+)', page):
    ET.fromstring(b64decode(image))


@pytest.mark.parametrize("name", ["x" * 5000, "𠀀" * 80, "模" * 85 + "/"], ids=len)
def test_a_long_name_is_saved_and_leaves_the_scores_readable(name, score_answers, tmp_path, capsys):
  (result,) = score_answers(tmp_path, name)["results"]
  listing.print_rankings(api.publish(tmp_path, None))
  printed = capsys.readouterr().out
  assert "[{:.1f}, {:.1f}]".format(*result["interval"]) in printed
  assert printed.count(name[0]) >= len(name) - 1


def test_directory_names_are_those_of_schema_1():
  names = ["toy", "模" * 80, "facebook/dinov2-base"]
  assert list(map(model_names.get_directory_name, names)) == [
    *names[:2],
    "facebook_dinov2-base-094d037b",
  ]


@pytest.mark.parametrize("names", [("GPT", "gpt"), ("\u00c5", "\u212b"), ("a/b", None)])
def test_names_that_share_a_directory_are_refused(names, score_answers, tmp_path):
  score_answers(tmp_path, names[0])
  (directory,) = tmp_path.glob("predictions/*")
  with pytest.raises(dc.InputError, match="would share on a case-insensitive file system"):
    score_answers(tmp_path, names[1] or directory.name)


def test_an_old_workdir_keeps_names_that_differ_in_case(workdir):
  edit_document(workdir, lambda x: x["results"].append(x["results"][0] | {"backbone": "Toy"}))
  assert Workdir(workdir).find("Toy", "size", {})["backbone"] == "Toy"
  assert Workdir(workdir).find("Toy", "occlusion", {}) is None


@pytest.mark.parametrize(
  ("change", "message"),
  [
    (lambda x: x.update(results=None), "results is null, expected list"),
    (lambda x: x.update(costs=3), "costs is 3, expected list"),
    (lambda x: x["results"].append(1), r"results\[1\] is 1, expected dict"),
    (lambda x: x["results"][0].pop("settings"), r"results\[0\].settings is missing"),
    (lambda x: x["results"][0].pop("source"), r"results\[0\].source is missing"),
    (lambda x: x["results"][0].update(mean=np.nan), r"results\[0\].mean is NaN"),
    (lambda x: x["results"][0].update(task="depth"), r"results\[0\].task is 'depth'"),
    (lambda x: x["results"][0].update(interval=[]), r"results\[0\].interval is \[\]"),
  ],
)
def test_a_damaged_results_file_is_named(change, message, workdir, score_answers):
  edit_document(workdir, change)
  for command in (dc.leaderboard, score_answers, lambda x: dc.load_probe(x, "toy", "size")):
    with pytest.raises(dc.InputError, match=f"work/results.json is damaged: {message}"):
      command(workdir)


@pytest.mark.parametrize("name", ["run.json", "curves.jsonl", "examples.jsonl"])
def test_a_damaged_detail_file_is_named(name, workdir, monkeypatch):
  monkeypatch.setattr("depthcues_jax.reporting.figures._render", lambda *_: b"")
  (workdir / "details/toy/size" / name).write_text("{}")
  with pytest.raises(dc.InputError, match=f"size/{name} is damaged"):
    dc.leaderboard(workdir, output=workdir)


def test_a_damaged_probe_is_named(workdir):
  path = max(workdir.glob("probes/toy/size/**/d/*"), key=lambda path: path.stat().st_size)
  toys.flip_a_bit(path)
  with pytest.raises(dc.InputError, match=f"{path.name} is damaged"):
    dc.load_probe(workdir, "toy", "size")
  shutil.rmtree(workdir / ".depthcues")
  for damage in (lambda: path.write_bytes(b""), lambda: shutil.rmtree(workdir / "probes")):
    damage()
    with pytest.raises(dc.InputError, match="work/probes/toy/size is damaged or missing"):
      dc.load_probe(workdir, "toy", "size")


def test_the_page_omits_unreadable_examples_and_lists_optional_keys(workdir, capsys):
  example_count = (workdir / "report.html").read_text().count("data:image/jpeg")
  (workdir / "details/toy/size/0.jpg").unlink()
  (workdir / "details/toy/size/1.jpg").write_bytes(b"")
  optional = {"secondary": {"abs_rel": 0.125}, "unanswered": 7, "anomalies": {"test": {"masks": 2}}}
  edit_document(workdir, lambda document: document["results"][0].update(optional))
  dc.leaderboard(workdir, output=workdir)
  page = (workdir / "report.html").read_text().replace("&#34;", '"')
  assert page.count("data:image/jpeg") == example_count - 2 > 0
  assert "size/0.jpg is missing or damaged" in capsys.readouterr().err
  for key, value in optional.items():
    assert f"{key}: {json.dumps(value)}" in page


def remove_entries(workdir):
  edit_document(workdir, lambda document: document["results"].clear())


def test_scoring_does_not_replace_the_files_of_a_removed_entry(workdir, score_answers):
  remove_entries(workdir)
  expected = read_files(workdir)
  with pytest.raises(dc.InputError, match="probes and predictions of an earlier run"):
    score_answers(workdir, "toy", workdir / "predictions/toy/size")
  assert read_files(workdir) == expected


def test_a_repeated_task_has_one_cost(workdir, job):
  remove_entries(workdir)
  dc.evaluate(toys.backbone(), workdir=workdir, **job)
  assert len(Workdir(workdir).read_costs()) == 1


def test_every_unowned_probe_file_is_refused_before_training(tmp_path):
  workdir = shutil.copytree(LEGACY_WORKDIR, tmp_path / "old")
  remove_entries(workdir)
  for name in ("details", "predictions"):
    shutil.rmtree(workdir / name)
  (workdir / "probes/toy/size/_METADATA").unlink()
  with pytest.raises(dc.InputError, match="Refusing to replace probes/toy/size/"):
    Workdir(workdir).find("toy", "size", {"seeds": [23]})


def test_a_partial_probe_file_from_a_kill_is_no_conflict(workdir, job):
  remove_entries(workdir)
  path = next(workdir.glob("probes/toy/size/d/*"))
  path.rename(f"{path}.0123456789ab.partial")
  dc.evaluate(toys.backbone(), workdir=workdir, **job)
  assert not list(workdir.rglob("*.partial"))


def test_git_has_no_line_endings_to_convert(finished_workdir):
  tables = [*finished_workdir.rglob("*.csv")]
  assert len(tables) == 2
  assert not any(b"\r" in path.read_bytes() for path in tables)


def test_a_report_is_current_by_its_results_and_files_and_not_by_its_date(workdir, score_answers):
  publishing.report_on(Workdir(workdir))
  (workdir / "results.json").touch()
  assert publishing.is_current(Workdir(workdir))
  score_answers(workdir)
  (workdir / "report.html").touch()
  assert not publishing.is_current(Workdir(workdir))
  publishing.report_on(Workdir(workdir))
  shutil.rmtree(workdir / "figures")
  assert not publishing.is_current(Workdir(workdir))


def test_a_refused_leaderboard_changes_no_file(workdir, score_answers):
  score_answers(workdir)
  (workdir / "figures/losses.pdf").write_bytes(b"annotated")
  expected = read_files(workdir)
  with pytest.raises(dc.InputError, match=r"losses\.pdf"):
    dc.leaderboard(workdir, output=workdir)
  assert read_files(workdir) == expected
