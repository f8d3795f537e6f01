"""How experiments overlap on an accelerator, and what keeps its device from waiting."""

import json
import threading
import weakref
from concurrent import futures

import filelock
import jax
import numpy as np
import pytest
import toys

import depthcues_jax as dc
from depthcues_jax import (
  buffers,
  chunks,
  execution,
  extraction,
  hardware,
  hidden_states,
  loop,
  storage,
  store,
  training,
)

BUDGET = hardware.MemoryBudget(0, 0)


def test_overlapped_tasks_give_the_results_of_sequential_ones(
  checkpoint, config, tmp_path, request, monkeypatch
):
  config |= {"tasks": "size,perspective,occlusion", "image_size": 16, "seeds": [23, 1, 2]}
  expected = dc.evaluate(checkpoint, workdir=tmp_path / "a", **config)
  request.getfixturevalue("accelerator")
  fit, programs, second_started = training.fit, [], threading.Event()
  load_batches, loading = extraction.Extractor.load_batches, set()

  def record_loading(self, *arguments):
    loading.add(self.readout)
    if sum(not readout.bulky for readout in loading) == 2:
      second_started.set()
    return load_batches(self, *arguments)

  def record_fit(recipe, *sources, seeds, **options):
    assert second_started.wait(60)  # No probe finishes until both vector tasks have extracted.
    programs.append((recipe.task.name, list(seeds)))
    return fit(recipe, *sources, seeds=seeds, **options)

  monkeypatch.setattr(extraction.Extractor, "load_batches", record_loading)
  monkeypatch.setattr(training, "fit", record_fit)
  config |= {"cache_dir": tmp_path / "other", "batch_size": 5}
  actual = dc.evaluate(checkpoint, workdir=tmp_path / "b", **config)
  assert [seeds for task, seeds in programs if task == "size"] == [[23] * 4, [1, 2]]
  for ours, theirs in zip(actual["results"], expected["results"], strict=True):
    assert [ours[key] for key in ("task", "layer", "per_seed")] == [
      theirs[key] for key in ("task", "layer", "per_seed")
    ]
    curves = (tmp_path.glob(f"{name}/details/*/{ours['task']}/curves.jsonl") for name in "ab")
    first, second = (
      {(x["layer"], x["seed"], x["epoch"]): x["loss"] for x in toys.read_lines(path)}
      for (path,) in curves
    )
    assert second == pytest.approx(first, rel=1e-4)
  saved = json.loads((tmp_path / "b/results.json").read_text())
  assert sorted(map(str, saved["costs"])) == sorted(map(str, actual["costs"]))


def test_programs_that_are_compiled_ahead_are_those_that_run(
  checkpoint, config, accelerator, monkeypatch
):
  compiled = []

  def record(event, duration, fun_name=None, **_):
    if event.endswith("backend_compile_duration"):
      compiled.append(fun_name)

  def compile_now(self, compile_program, *arguments):
    compile_program(*arguments)
    ahead[:] = compiled

  ahead = []
  monkeypatch.setattr(execution.Context, "compile_ahead", compile_now)
  jax.monitoring.register_event_duration_secs_listener(record)
  try:
    config |= {"tasks": "elevation", "image_size": 16, "seeds": [23, 1, 2], "batch_size": 2}
    dc.evaluate(checkpoint, layers="1,3", memory_limit=3e-5, **config)
  finally:
    jax.monitoring.unregister_event_duration_listener(record)
  names = ("jit(_advance)", "jit(train_chunk)", "jit(grade_chunk)")
  assert [ahead.count(name) for name in names] == [2, 2, 3]
  assert [compiled.count(name) for name in names] == [2, 2, 3]


def test_a_failure_cancels_the_other_runs_and_keeps_finished_results(monkeypatch):
  monkeypatch.setattr(hardware, "on_accelerator", lambda: True)

  def wait_for_cancellation(context):
    assert context.cancelled.wait(60)
    context.check_cancelled()

  def fail(_):
    raise dc.InputError("the cause")

  results = execution.run_experiments([wait_for_cancellation, fail, lambda _: "done"], BUDGET)
  assert next(results) == "done"
  with pytest.raises(dc.InputError, match="the cause"):
    next(results)


def test_closing_the_results_cancels_what_still_runs(monkeypatch):
  monkeypatch.setattr(hardware, "on_accelerator", lambda: True)
  outcome = futures.Future()
  runs = [lambda _: 1, lambda context: outcome.set_result(context.cancelled.wait(60))]
  results = execution.run_experiments(runs, BUDGET)
  assert next(results) == 1
  results.close()
  assert outcome.result(0)


def test_the_training_loop_reads_its_losses_back_only_at_the_end(monkeypatch):
  events, device_get = [], jax.device_get
  monkeypatch.setattr(jax, "device_get", lambda x: events.append("read") or device_get(x))
  course = loop.Course(
    name="probe",
    epochs=3,
    epoch_steps=2,
    losses=(1,),
    chunks=lambda epoch, step: [[epoch], [epoch + 1]],
    take_steps=lambda state, chunk, _: (events.append("step"), [jax.numpy.array(chunk)]),
    validate=lambda state, epoch: (state, [jax.numpy.array(-epoch)]),
  )
  _, curves = loop.run(course, None, hardware.device_mesh(), None, int)
  assert events == ["step"] * 6 + ["read"]
  np.testing.assert_array_equal(curves, [[[0.5, 0], [1.5, -1], [2.5, -2]]])


@pytest.mark.parametrize("allocate", [jax.numpy.ones, np.ones])
def test_running_out_of_memory_names_the_settings(allocate, config, monkeypatch):
  monkeypatch.setattr(extraction, "_compute_grids", lambda *_: allocate(2**47).sum().item())
  with pytest.raises(dc.InputError, match=r"Out of memory .* batch_size.* memory_limit"):
    dc.evaluate(toys.backbone(), tasks="size", **config)


def test_the_batch_size_changes_no_feature(config, tmp_path):
  default = dc.extract_features(toys.backbone(), task="size", **config)
  config |= {"cache_dir": tmp_path / "other", "batch_size": 3}
  for layer, features in dc.extract_features(toys.backbone(), task="size", **config).items():
    np.testing.assert_allclose(features, default[layer], atol=1e-6)


def test_running_out_of_memory_on_jaxs_fast_path_is_explained_too():
  with pytest.raises(dc.InputError, match="batch_size"), execution.explain_out_of_memory():
    raise ValueError("RESOURCE_EXHAUSTED: Out of memory allocating 4096 bytes.")


def test_a_failed_backbones_buffers_are_freed_before_the_next(config, monkeypatch):
  monkeypatch.setattr(hardware, "on_accelerator", lambda: True)
  alive, counts = weakref.WeakSet(), []

  class TrackedBuffer(buffers.DeviceBuffer):
    def __init__(self, *arguments):
      super().__init__(*arguments)
      counts.append(len(alive))
      alive.add(self)

  monkeypatch.setattr(hidden_states, "DeviceBuffer", TrackedBuffer)
  with pytest.raises(dc.SweepError):
    dc.evaluate("toys:broken,toys:backbone", tasks="elevation", layers=0, **config)
  assert counts == [0, 0, 1, 2]  # The broken model's training split, then three splits.


def test_a_task_that_waits_for_another_runs_lock_can_be_cancelled(tmp_path):
  context = execution.Context(BUDGET)
  entry = chunks.Entry(tmp_path, [], {})
  with filelock.FileLock(tmp_path / "lock"), futures.ThreadPoolExecutor() as pool:
    fetching = pool.submit(entry.fetch, (), None, context.check_cancelled)
    assert not futures.wait([fetching], timeout=0.2).done
    context.cancelled.set()
    assert isinstance(fetching.exception(timeout=30), futures.CancelledError)


def test_a_task_does_not_evict_the_tokens_of_one_beside_it(tmp_path):
  for name in ("in-use", "idle"):
    (tmp_path / name / "layer_0.tokens").mkdir(parents=True)
    (tmp_path / name / "layer_0.tokens/0-1").write_bytes(b"tokens")
  with storage.claim(tmp_path / "in-use"):
    store.FeatureStore(tmp_path, limit_gb=0).reserve_temporary_space(1)
  assert [path.parent.name for path in tmp_path.glob("*/*.tokens")] == ["in-use"]
