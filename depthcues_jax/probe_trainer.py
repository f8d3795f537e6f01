"""Groups a task's probes into programs, spreads those over the hardware, and resumes them."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from depthcues_jax import hardware, hosts, training
from depthcues_jax.answers import Graded
from depthcues_jax.batches import BatchSource
from depthcues_jax.features import TaskFeatures
from depthcues_jax.hashing import digest
from depthcues_jax.journal import Checkpoint, Journal
from depthcues_jax.progress import progress_bar
from depthcues_jax.tasks import Task
from depthcues_jax.training import Fit, Recipe

# The search has its own seed, so the layer does not depend on which seeds are tested.
SEARCH_SEED = 23

Job = tuple[Sequence[int], Sequence[int]]  # Layers and seeds that train together.
Fits = dict[tuple[int, int], Fit]  # By layer and seed.
SerializedFits = dict[tuple[int, int], Any]  # The same, as tuples that hosts can exchange.


def group_seeds(task: Task, seeds: Sequence[int], *, resident: bool) -> list[Sequence[int]]:
  """The seeds that train in one program.

  Tokens are costly to read, so all seeds share them. A vector probe is tiny: a CPU is fastest with
  one to a core, and an accelerator with as many at once as there are.
  """
  if task.readout.bulky:
    return [[seed] for seed in seeds] if task.seeds_apart else [seeds]
  devices = jax.device_count() if hardware.on_accelerator() and resident else len(seeds)
  return [seeds[first::devices] for first in range(min(devices, len(seeds)))]


def get_order_seeds(task: Task, seeds: Sequence[int]) -> Sequence[int]:
  """Seeds that share tokens must share a data order. Others keep their own, whatever the group."""
  return [SEARCH_SEED] if task.readout.bulky else seeds


class ProbeTrainer:
  """Token probes take all hosts' devices, and a group of vector probes takes one device."""

  def __init__(self, features: TaskFeatures, recipe: Recipe, epochs: int, journal: Journal) -> None:
    self.features, self.task, self.is_augmented = features, recipe.task, recipe.task.augmented
    self._recipe, self._epochs, self._journal = recipe, epochs, journal
    self._context, self._is_shared = features.context, self.task.readout.bulky
    if self._is_shared:
      self._meshes = [hardware.global_mesh()]
    else:
      self._meshes = [hardware.device_mesh([device]) for device in jax.local_devices()]
    # Vector probes are bound by launch latency on an accelerator, so layers share a program too.
    self._stacks_layers = (
      hardware.on_accelerator() and not self._is_shared and features.plan.is_uploaded
    )
    self._stacked_sources: dict[Any, BatchSource] = {}

  def train(self, layers: Sequence[int], seeds: Sequence[int], stage: str) -> Fits:
    """Gives a probe for each layer and seed, and trains those that no earlier run has finished."""
    probes = list(itertools.product(layers, seeds))
    fits = hosts.from_leader(
      lambda: {each: self._journal.read(_format_name(each)) for each in probes}
    )
    groups = group_seeds(self.task, seeds, resident=self.features.plan.is_uploaded)
    jobs = [
      job
      for job in itertools.product(self._group_layers(layers), groups)
      if not all(fits[each] for each in itertools.product(*job))
    ]
    if jobs:
      for split in ["val"] if self.is_augmented else ["train", "val"]:
        self.features.table(jobs[0][0][0], split)  # Extracts now, not from several threads at once.
      with self._context.cost.time_stage("training"):
        if self._is_shared:
          fits |= self._run_jobs(jobs, stage)
        else:
          for host_fits in hosts.gather(lambda: self._run_jobs(hosts.share(jobs), stage)):
            fits |= host_fits
    return {probe: Fit(*fit) for probe, fit in fits.items()}

  def test(self, layer: int, seeds: Sequence[int], fits: Fits) -> dict[int, Graded]:
    self.features.table(layer, "test")
    with self._context.cost.time_stage("testing"):
      source = self._create_source(layer, "test", self._meshes[0])
      graded = [
        training.predict(self._recipe, [fits[layer, seed] for seed in group], source)
        for group in ([[seed] for seed in seeds] if self.task.seeds_apart else [seeds])
      ]
    return dict(zip(seeds, itertools.chain(*graded), strict=True))

  def compile_ahead(self, seeds: Sequence[int], *, is_search: bool) -> None:
    """Starts to compile the token probes, which the extraction would otherwise have to precede."""
    if self.features.plan.location != "device" or self.is_augmented or self.task.seeds_apart:
      return
    layer = self.features.workload.layers[0]
    train, val, test = (
      BatchSource(self.features.get_abstract_table(layer, name), split, self._meshes[0])
      for name, split in self.features.splits.items()
    )
    other_count = len(set(seeds) - {SEARCH_SEED})
    for count in filter(None, dict.fromkeys([1, other_count] if is_search else [len(seeds)])):
      self._context.compile_ahead(training.compile_training, self._recipe, train, count)
      self._context.compile_ahead(training.compile_grading, self._recipe, val, count)
    self._context.compile_ahead(training.compile_grading, self._recipe, test, len(seeds))

  def _group_layers(self, layers: Sequence[int]) -> list[Sequence[int]]:
    if self.is_augmented:  # One pass serves all of them.
      return [layers]
    if not self._stacks_layers:
      return [[layer] for layer in layers]
    stacks = dict.fromkeys(map(self._get_stack, layers))
    return [[layer for layer in layers if layer in stack] for stack in stacks]

  def _get_stack(self, layer: int) -> tuple[int, ...]:
    """Returns all the layers whose features have this one's shape."""
    rows = self.features.workload.feature_rows
    return tuple(other for other in rows if rows[other] == rows[layer])

  def _create_source(self, layer: int, split: str, mesh: Mesh) -> BatchSource:
    table, is_uploaded = self.features.table(layer, split), self.features.plan.is_uploaded
    return BatchSource(table, self.features.splits[split], mesh, upload=is_uploaded)

  def _get_stacked_source(self, layers: Sequence[int], split: str, mesh: Mesh) -> BatchSource:
    """Probe i reads `layers[i]`. The table has the whole stack, so every round has one shape."""
    stack, rows = self._get_stack(layers[0]), np.arange(self.features.splits[split].row_count)
    if (key := (stack, split, mesh)) not in self._stacked_sources:
      tables = [self.features.table(layer, split) for layer in stack]
      table = {name: np.concatenate([x[name][rows] for x in tables]) for name in tables[0]}
      self._stacked_sources[key] = BatchSource(
        table, self.features.splits[split], mesh, upload=True
      )
    return self._stacked_sources[key].with_offsets([len(rows) * stack.index(k) for k in layers])

  def _run_jobs(self, jobs: Sequence[Job], stage: str) -> SerializedFits:
    task, stopping = self.task, threading.Event()
    steps = self._epochs * training.step_count(len(self.features.splits["train"]), task.batch_size)
    total = steps * sum(len(layers) * len(seeds) for layers, seeds in jobs)
    bar = progress_bar(f"{task.name}: {stage}", total, "steps")

    def advance(steps: int) -> None:
      self._context.check_cancelled()
      if stopping.is_set():
        raise futures.CancelledError
      with bar.get_lock():
        bar.update(steps)

    workers = len(self._meshes) if hardware.on_accelerator() else hardware.core_count()
    fit = functools.partial(self._fit_job, advance)
    with bar, futures.ThreadPoolExecutor(workers) as pool:
      try:
        finished = (map if self._is_shared else pool.map)(fit, jobs, itertools.cycle(self._meshes))
        return {probe: each for fits in finished for probe, each in fits.items()}
      finally:
        stopping.set()  # After Ctrl-C or a failure, the other threads stop at their next chunk.

  def _fit_job(self, advance: Callable[[int], None], job: Job, mesh: Mesh) -> SerializedFits:
    (layers, seeds), probes = job, list(itertools.product(*job))
    checkpoint = Checkpoint(
      self._journal, digest(list(layers), list(seeds)), on_all_hosts=self._is_shared
    )
    train: Any
    if self._stacks_layers:
      layers, seeds = zip(*probes, strict=True)
      train, *vals = (self._get_stacked_source(layers, name, mesh) for name in ("train", "val"))
    else:
      vals = [self._create_source(layer, "val", mesh) for layer in layers]
      if self.is_augmented:
        train = self.features.augmented_source(layers)
      else:
        train = self._create_source(layers[0], "train", mesh)
    fits = training.fit(
      self._recipe,
      train,
      vals,
      seeds=seeds,
      order_seeds=get_order_seeds(self.task, seeds),
      epochs=self._epochs,
      advance=advance,
      checkpoint=checkpoint,
    )
    serialized = dict(zip(probes, map(tuple, itertools.chain(*fits)), strict=True))
    if hosts.is_leader() or not self._is_shared:
      for probe, fit in serialized.items():
        self._journal.write(_format_name(probe), fit)
      checkpoint.discard()
    return serialized


def _format_name(numbers: Sequence[int]) -> str:
  return "-".join(map(str, numbers))
