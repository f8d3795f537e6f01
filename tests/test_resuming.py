"""Runs that are killed, stopped, starved of disk, or that share a cache."""

import collections
import errno
import itertools
import json
import os
import pickle
import signal

import numpy as np
import pytest
import toys
import watched

import depthcues_jax as dc
from depthcues_jax import batches, storage, training

JOB = {"tasks": "size,perspective,nyuv2", "epochs": 3, "seeds": "23,1", "image_size": 16}
JOB |= {"report": False}


def scores(workdir):
  return json.loads((workdir / "results.json").read_text())["results"]


def folders(root):
  return {"cache_dir": root / "cache", "workdir": root / "work"}


def rerun(root, job):
  """In this process, whose programs are compiled already."""
  work = collections.Counter()
  with watched.watching(lambda kind: work.update([kind])):
    dc.evaluate("toys:backbone", **job, **folders(root))
  return work


@pytest.fixture(scope="module")
def unbroken(data_dir, tmp_path_factory):
  """The job, a function that starts it in a folder, its results and its work."""
  root, job = tmp_path_factory.mktemp("unbroken"), JOB | {"data_dir": data_dir}
  programs = {
    "JAX_COMPILATION_CACHE_DIR": tmp_path_factory.mktemp("programs"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
  }

  def start(folder, **variables):
    return watched.start(folder, job | folders(folder), **programs, **variables)

  code, output = watched.finish(start(root))
  assert code == 0, output
  return job, start, scores(root / "work"), watched.work_done(root)


def assert_resumes(unbroken, root, earlier):
  job, _, expected, needed = unbroken
  work = earlier + rerun(root, job)
  assert scores(root / "work") == expected
  assert work["pass"] <= needed["pass"] + watched.CHUNK_PASSES
  assert work["chunk"] <= needed["chunk"] + max(2, os.cpu_count())  # Of each probe in training.


@pytest.mark.parametrize(
  "seed",
  [
    0,
    1,
    *(
      pytest.param(x, marks=pytest.mark.slow if x < 6 else pytest.mark.exhaustive)
      for x in range(2, 20)
    ),
  ],
)
def test_a_killed_run_continues_to_the_same_results(seed, unbroken, tmp_path):
  _, start, _, needed = unbroken
  point = np.random.default_rng(seed).integers(1, 0.95 * needed["file"])
  code, output = watched.finish(start(tmp_path, KILL_AT=point))
  assert code == -signal.SIGKILL, output
  assert_resumes(unbroken, tmp_path, watched.work_done(tmp_path))
  probe = dc.load_probe(tmp_path / "work", "toys:backbone", "nyuv2", seed=1)
  assert probe.variables["params"]["conv"]["weight"].shape[0] == 256


@pytest.mark.parametrize(("place", "number"), [("pass:6", 15), ("chunk:14", 2)])
def test_sigterm_and_ctrl_c_stop_cleanly(place, number, unbroken, tmp_path):
  code, output = watched.finish(unbroken[1](tmp_path, SIGNAL_AT=f"{place}:{number}"))
  assert code == 128 + number, output
  assert "Stopped. The same command continues" in output
  assert "Traceback" not in output
  assert not [*tmp_path.rglob("*.partial"), *tmp_path.rglob("*.claim")]
  assert_resumes(unbroken, tmp_path, watched.work_done(tmp_path))


@pytest.mark.parametrize(
  "victim", ["layer_1.tokens/0-", "checkpoints", "seed_1.csv", "results.json"]
)
def test_a_full_disk_loses_nothing_that_was_finished(victim, unbroken, tmp_path, monkeypatch):
  replace, matches, work = os.replace, itertools.count(), collections.Counter()

  def fail_from_the_second(source, target):
    if victim in str(target) and next(matches):
      raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    replace(source, target)

  with monkeypatch.context() as patch, watched.watching(lambda kind: work.update([kind])):
    patch.setattr(os, "replace", fail_from_the_second)
    with pytest.raises(OSError, match=f"No space left on device.*{victim}"):
      dc.evaluate("toys:backbone", **unbroken[0], **folders(tmp_path))
  assert not list(tmp_path.rglob("*.partial"))
  assert_resumes(unbroken, tmp_path, work)
  assert not storage.sizes(tmp_path / "cache/checkpoints")


@pytest.mark.slow
@pytest.mark.parametrize("damaged", [False, True])
def test_training_continues_within_an_epoch_under_another_plan(damaged, config, monkeypatch):
  """It is stopped while it streams a step at a time, and goes on with resident tokens."""
  monkeypatch.setattr(batches, "_CHUNK_BYTES", 200)  # An epoch's labels, but no step's tokens.
  monkeypatch.setattr("depthcues_jax.journal.CHECKPOINT_SECONDS", 0)
  monkeypatch.setitem(dc.api.TASKS, "elevation", toys.with_batch_size("elevation", 2))
  config |= {"tasks": "elevation", "layers": 0}
  (expected,) = dc.evaluate(toys.backbone(), **config)["results"]
  train_chunk, steps = training.train_chunk, []

  def stopping_once(recipe, state, chunk, *rest):
    steps.append(len(chunk.steps.rows))
    if len(steps) == 9:
      raise KeyboardInterrupt
    return train_chunk(recipe, state, chunk, *rest)

  monkeypatch.setattr(training, "train_chunk", stopping_once)
  with pytest.raises(KeyboardInterrupt):
    dc.evaluate(toys.backbone(), memory_limit=0, **config)
  (checkpoint,) = config["cache_dir"].glob("checkpoints/*/*")
  if damaged:
    toys.flip_a_bit(checkpoint)
  (result,) = dc.evaluate(toys.backbone(), **config)["results"]
  assert steps[9:] == ([6, 6] if damaged else [4])
  assert result["secondary"] == pytest.approx(expected["secondary"], rel=1e-5)


def test_two_runs_share_a_cache_at_once(unbroken, tmp_path):
  job, _, expected, needed = unbroken
  job = job | {"tasks": "size", "cache_dir": tmp_path / "cache"}
  runs = [watched.start(tmp_path / name, job | {"workdir": "work"}) for name in "ab"]
  for name, (code, output) in zip("ab", map(watched.finish, runs), strict=True):
    assert code == 0, output
    assert scores(tmp_path / name / "work") == expected[:1]
  assert sum(watched.work_done(tmp_path / name)["pass"] for name in "ab") == toys.IMAGE_COUNT
  assert needed["pass"] > toys.IMAGE_COUNT


def test_one_failing_backbone_costs_the_others_nothing(config, tmp_path):
  config |= {"tasks": "size", "seeds": 23, "workdir": tmp_path / "work"}
  names = ["toys:backbone", "toys:broken", "toys:backbone:1"]
  code, output = watched.finish(watched.start(tmp_path, config | {"backbone": ",".join(names)}))
  assert code == 1
  assert "1 backbone(s) failed, and the others are done. toys:broken: " in output.splitlines()[-1]
  assert [result["backbone"] for result in scores(tmp_path / "work")] == names[::2]
  with pytest.raises(dc.SweepError, match="not finite") as error:
    dc.evaluate(names, **config)
  assert error.value.report["results"] == scores(tmp_path / "work")


def list_subclasses(base):
  return [base, *(each for child in base.__subclasses__() for each in list_subclasses(child))]


def test_every_exception_can_cross_a_process_pool():
  packages = ("depthcues_jax", "tfds_builders")
  classes = {x for x in list_subclasses(BaseException) if x.__module__.startswith(packages)}
  assert {dc.SweepError, dc.InputError} < classes
  for error_class in classes:
    is_sweep_error = error_class is dc.SweepError
    error = error_class(*(({"a": "failed"}, {"results": [1]}) if is_sweep_error else ("message",)))
    error.add_note("note")
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), str(restored), vars(restored)) == (error_class, str(error), vars(error))
