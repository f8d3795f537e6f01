"""A whole job: the checks, the data, and each backbone on each task, on one host or on many."""

import contextlib
import dataclasses
import functools
import gc
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import jax

from depthcues_jax import (
  cluster,
  compilation,
  curves,
  execution,
  hosts,
  job_data,
  storage,
  summary,
)
from depthcues_jax.backbones.adapter import CONFIG, Adapter
from depthcues_jax.backbones.pytorch import TorchForward
from depthcues_jax.baselines import BASELINES, FREE
from depthcues_jax.execution import Context
from depthcues_jax.experiments import Experiment
from depthcues_jax.forecast import Forecast, forecast
from depthcues_jax.hashing import digest
from depthcues_jax.job_data import Builders, Splits
from depthcues_jax.lineup import Outline, experiments_of, find_backbones
from depthcues_jax.progress import say
from depthcues_jax.reporting import publishing
from depthcues_jax.results import Cost, Result
from depthcues_jax.settings import Settings
from depthcues_jax.tuning.tuner import Tuner
from depthcues_jax.workdir import Workdir, document
from tfds_builders.errors import InputError
from tfds_builders.paths import is_remote


class SweepError(InputError):
  """Some of several backbones failed. `report` has the results of the others."""

  def __init__(self, failures: dict[str, str], report: dict[str, Any]) -> None:
    listed = " ".join(f"{name}: {reason}" for name, reason in failures.items())
    super().__init__(f"{len(failures)} backbone(s) failed, and the others are done. {listed}")
    self.failures, self.report = failures, report

  def __reduce__(self) -> tuple[Any, ...]:
    """By default, unpickling would call `__init__` with the message alone."""
    return type(self), (self.failures, self.report), vars(self)


@contextlib.contextmanager
def using_cache(settings: Settings) -> Iterator[None]:
  """Keeps the cache from being cleared, and JAX's programs in it."""
  claim = storage.claim(settings.cache_dir) if hosts.is_leader() else contextlib.nullcontext()
  programs = compilation.cached_in(storage.local_twin(settings.cache_dir))
  # Only one host writes programs. If the others could not read them, they would compile without it.
  unshared = hosts.count() > 1 and is_remote(settings.cache_dir)
  with claim, contextlib.nullcontext() if unshared else programs:
    yield


class Job:
  """Making one checks all that can be checked without the data or the weights."""

  def __init__(self, settings: Settings, workdir: Workdir | None, *, probing: bool = True) -> None:
    """Without `probing`, it only trains the adapters."""
    self._settings, self._workdir = settings, workdir
    self._tasks = settings.tasks if probing else ()
    if settings.tune_on and not workdir:
      raise InputError("Fine-tuning needs a workdir, to keep the adapter in.")
    hosts.check_alike(settings.to_json() | {"workdir": str(workdir and workdir.path)})
    if settings.tensorboard:
      hosts.everywhere(curves.tensorboard)
    self._outlines = hosts.everywhere(lambda: find_backbones(settings))
    cluster.check_joined()
    hosts.check_alike({"the number of devices": jax.local_device_count()})
    cluster.check_shared("cache_dir", settings.cache_dir)
    if workdir:
      cluster.check_shared("workdir", workdir.path)
    self._untrained, self._unfinished = hosts.everywhere(self._check_work)
    self._memory = execution.measure_memory_budget(settings.memory_limit)
    self._costs: list[Cost] = []
    self._save_lock = threading.Lock()  # A workdir in a bucket has no lock of its own.

  def check(self) -> dict[str, Any]:
    """Reads all the data, and writes no records."""

    def on_leader() -> dict[str, Any]:
      builders, skipped = job_data.open_builders(self._tasks, self._settings)
      expected = self._forecast(builders)
      job_data.verify_splits(builders, self._settings)
      needs = [need._asdict() for need in expected.needs]
      return dataclasses.asdict(expected) | {"needs": needs, "skipped": skipped}

    return hosts.from_leader(on_leader)

  def run(self) -> dict[str, Any]:
    """Raises `SweepError` at the end if some of several backbones failed."""
    settings, workdir, entries, failures = self._settings, self._workdir, [], {}
    needed = [each.task.name for each in self._unfinished]
    needed += [cue for tuner in self._untrained for cue in tuner.cues]
    with using_cache(settings):
      splits, skipped = job_data.load_splits(self._tasks, settings, needed, self._forecast)
      tasks = [task for task in self._tasks if task not in skipped]
      for outline in self._outlines:
        try:
          with execution.explain_out_of_memory():
            for result in self._run_backbone(outline, tasks, splits):
              entries.append(result)
        except Exception as error:
          # After a failure that the other hosts know nothing of, they cannot be followed.
          in_step = hosts.count() == 1 or isinstance(error, hosts.SharedError)
          if len(self._outlines) == 1 or not in_step:
            raise
          known = isinstance(error, InputError | OSError)
          failures[outline.backbone.name] = str(error) if known else repr(error)
          say(f"{outline.backbone.name} failed. {error if known else traceback.format_exc()}")
        if outline.backbone.name in failures:
          gc.collect()  # The traceback's reference cycles may hold the buffers.
      if workdir and tasks and settings.report:
        self._write_report(workdir, tasks, splits)
    costs = hosts.from_leader(lambda: workdir.read_costs() if workdir else self._costs)
    by_result = {(cost["backbone"], cost["task"]): cost for cost in costs}
    found = (by_result.get((entry["backbone"], entry["task"])) for entry in entries)
    report = document(settings.to_json(), entries, filter(None, found)) | {"skipped": skipped}
    if workdir:
      names = [x.backbone.name for x in self._outlines if x.backbone.name not in failures]
      # Also without tune_on, since this job may have replaced one of the three results.
      comparisons = hosts.from_leader(
        lambda: publishing.write_comparisons(workdir, names, tasks) if tasks else []
      )
      if settings.tune_on:
        report["adapters"] = {name: str(workdir.adapter_folder(name)) for name in names}
        report["comparisons"] = comparisons
    if failures:
      raise SweepError(failures, report)
    return report

  def _check_work(self) -> tuple[list[Tuner], list[Experiment]]:
    """Gives the adapters and the experiments that the workdir does not have."""
    untrained, unfinished = [], []
    for model, _ in self._outlines:
      adapted = []
      if self._settings.tune_on and self._workdir:
        tuner = Tuner(model, self._settings)
        adapted = [tuner.new_adapter().outline(model, joined=x) for x in (False, True)]
        if not self._workdir.find_adapter(model.name, tuner.choices()):
          self._workdir.check_never_tuned(model.name)
          untrained.append(tuner)
      experiments = experiments_of([model, *adapted], self._tasks, self._settings)
      if self._tasks and not experiments:
        tasks = ", ".join(self._tasks)
        raise InputError(f"The baseline {model.name} applies to none of the tasks {tasks}.")
      for experiment in experiments:
        for member in experiment.members:
          member.check_backbone_fits()
        if missing := [x for x in experiment.members if not self._find(x, x.choices())]:
          unfinished.append(experiment.only(missing))
    if self._workdir and unfinished and self._settings.report:
      has_curves = any(each.extractor for each in unfinished)
      publishing.check_report_writable(self._workdir.path, has_curves=has_curves)
    if self._workdir and unfinished and self._settings.tune_on:
      publishing.check_comparisons_writable(self._workdir)
    return untrained, unfinished

  def _find(self, experiment: Experiment, facts: dict[str, Any]) -> Result | None:
    name, task = experiment.backbone.name, experiment.task.name
    return self._workdir.find(name, task, facts) if self._workdir else None

  def _forecast(self, builders: Builders) -> Forecast:
    experiments = [each for each in self._unfinished if each.task.name in builders]
    path = self._workdir.path if self._workdir else None
    expected = forecast(self._untrained, experiments, builders, self._settings, path, self._memory)
    summary.say_forecast(expected)
    return expected

  def _run_backbone(self, outline: Outline, tasks: list[str], splits: Splits) -> Iterator[Result]:
    model, adapted = hosts.everywhere(lambda: outline.fill(outline.backbone)), []
    if self._settings.tune_on and self._workdir:
      # A clash with the original's results must not wait for the training.
      self._finished(experiments_of([model], tasks, self._settings), splits)
      adapter = self._adapter(Tuner(model, self._settings), splits, self._workdir)
      if not tasks:
        return
      adapted = hosts.everywhere(lambda: [adapter.apply(model, joined=x) for x in (False, True)])
    experiments = experiments_of([model, *adapted], tasks, self._settings)
    found = self._finished(experiments, splits)

    def complete(
      experiment: Experiment, old: list[Result | None], context: Context
    ) -> list[Result]:
      missing = [x for x, result in zip(experiment.members, old, strict=True) if not result]
      new = self._run(experiment.only(missing), splits, self._workdir, context) if missing else []
      results = [each or new.pop(0) for each in old]
      for result in results:
        score = f"{result['metric']} {result['mean']:.1f}%"
        score += "" if result["layer"] is None else f" at layer {result['layer']}"
        say(f"{result['backbone']} on {result['task']}: {score}")
      return results

    for experiment, old in zip(experiments, found, strict=True):
      if not all(old):  # Or every task's thread would lower the backbone for itself.
        _ = experiment.backbone.program_digest
    runs = [functools.partial(complete, *each) for each in zip(experiments, found, strict=True)]
    # PyTorch keeps one module on the GPU, and tasks of different sizes may need different ones.
    may_overlap = not isinstance(model.apply, TorchForward)
    for results in execution.run_experiments(runs, self._memory, may_overlap=may_overlap):
      yield from results

  def _finished(self, experiments: list[Experiment], splits: Splits) -> list[list[Result | None]]:
    """Of each member. All at once, so that a clash with the workdir comes before any work."""

    def identify(experiment: Experiment) -> list[tuple[Experiment, dict[str, Any]]]:
      resized = experiment.resize(splits[experiment.task.name])
      return [(member, member.identity(resized)) for member in experiment.members]

    identified = hosts.everywhere(lambda: list(map(identify, experiments)))
    return hosts.from_leader(lambda: [[self._find(*x) for x in each] for each in identified])

  def _adapter(self, tuner: Tuner, splits: Splits, workdir: Workdir) -> Adapter:
    """Trains it, unless the workdir has it."""
    name, identity = tuner.model.name, hosts.everywhere(lambda: tuner.identity(splits))
    if not hosts.from_leader(lambda: workdir.find_adapter(name, identity)):
      say(tuner.describe())
      adapter, losses = tuner.train(splits, Context(self._memory))
      hosts.from_leader(lambda: workdir.add_adapter(name, adapter, losses))
      hosts.from_leader(tuner.journal(splits).discard)
      summary.say_losses(losses)
    # NFS may have cached this host's failed lookup from before the training.
    hosts.everywhere(lambda: storage.wait_until_visible(workdir.adapter_folder(name) / CONFIG))
    return hosts.everywhere(lambda: Adapter.read(str(workdir.adapter_folder(name))))

  def _write_report(self, workdir: Workdir, tasks: list[str], splits: Splits) -> None:
    if hosts.from_leader(lambda: publishing.is_current(workdir)):
      return
    models = [BASELINES[name].stand_in() for name in FREE if name not in self._settings.backbone]
    runs = [
      functools.partial(self._add_baseline, experiment, splits, workdir)
      for model in models
      for experiment in experiments_of([model], tasks, self._settings)
    ]
    list(execution.run_experiments(runs, self._memory))
    hosts.from_leader(lambda: publishing.report_on(workdir))

  def _add_baseline(
    self, experiment: Experiment, splits: Splits, workdir: Workdir, context: Context
  ) -> None:
    name, task = experiment.backbone.name, experiment.task.name
    key = digest(experiment.identity(experiment.resize(splits[task])))
    own = Workdir(workdir.path / "baselines" / f"{name}-{task}-{key[:8]}")
    if not hosts.from_leader(own.results):
      say(f"For the report: {name} on {task}")
      self._run(experiment, splits, own, context)

  def _run(
    self, experiment: Experiment, splits: Splits, workdir: Workdir | None, context: Context
  ) -> list[Result]:
    resized = experiment.resize(splits[experiment.task.name])
    outcomes = experiment.outcomes(resized, context)
    context.cost.seconds["records"] = sum(split.load_seconds for split in resized.values())
    cost = context.cost.gather_totals()

    def save() -> list[Result]:
      made = []
      for member, outcome in zip(experiment.members, outcomes, strict=True):
        made.append(member.result(outcome, resized))
        own_cost = {"backbone": member.backbone.name, "task": member.task.name} | cost
        self._costs.append(own_cost)
        if workdir:
          with self._save_lock:
            workdir.add(made[-1], self._settings, resized["test"], outcome, own_cost)
      experiment.journal(resized).discard()
      return made

    return hosts.from_leader(save)
