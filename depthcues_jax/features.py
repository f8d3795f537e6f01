"""Supplies one task's features for one backbone: from the cache, or extracted as planned."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from depthcues_jax import hosts, planning, storage
from depthcues_jax.batches import AugmentedSource
from depthcues_jax.buffers import DeviceRows
from depthcues_jax.chunks import Entry, Table
from depthcues_jax.data import Split
from depthcues_jax.execution import Context
from depthcues_jax.extraction import Extractor, Features
from depthcues_jax.hidden_states import HiddenStates
from depthcues_jax.image_loading import Pass, list_passes
from depthcues_jax.planning import Plan
from depthcues_jax.progress import gigabytes, progress_bar, say
from depthcues_jax.settings import Settings
from depthcues_jax.store import FeatureStore
from depthcues_jax.workload import Workload
from tfds_builders.errors import InputError


class TaskFeatures:
  """The features of some splits at some layers. Nothing is extracted until it is asked for."""

  def __init__(
    self,
    workload: Workload,
    splits: Mapping[str, Split],
    settings: Settings,
    context: Context,
    extractor: type[Extractor] = Extractor,
  ) -> None:
    self.workload, self.splits, self.context = workload, splits, context
    slots = max(len(positions) for split in splits.values() for positions in split.positions)
    self._extractor = extractor(workload, slots, settings.batch_size, context)
    self._store = FeatureStore(settings.cache_dir / "features", settings.cache_limit)
    keys = {name: self._extractor.cache_key(splits[name]) for name in workload.sizes}
    hosts.check_alike({f"the key of the {name} features": key for name, key in keys.items()})
    self._entries = {
      name: Entry(self._store.root / key, self._list_passes(name), workload.feature_rows)
      for name, key in keys.items()
    }
    self.plan = Plan(**hosts.from_leader(lambda: vars(self._plan(settings.recompute))))
    context.cost.location = self.plan.location
    self._cached: dict[str, dict[int, Table]] = {}
    self._buffers: dict[str, HiddenStates] = {}
    if self.plan.location in ("device", "host", "disk"):
      inputs = (workload, self.plan, storage.local_twin(settings.cache_dir))
      self._buffers = {name: HiddenStates(self._extractor, splits[name], *inputs) for name in keys}
    self._latest_layer: int | None = None
    self._retained_layer: int | None = None

  @contextlib.contextmanager
  def claimed(self) -> Iterator[Self]:
    """Keeps other runs from evicting these features, and frees the buffers at the end."""
    with contextlib.ExitStack() as claims:
      if hosts.is_leader() and self.plan.location == "cache":
        for entry in self._entries.values():
          claims.enter_context(storage.claim(entry.folder))
      claims.callback(self._buffers.clear)
      yield self

  def table(self, layer: int, split: str) -> Table:
    """One layer of one split.

    If the plan has one layer at a time, this invalidates the tables of all others but the retained
    one. Hidden states only go forward, so their layers must be asked for in order.
    """
    with self.context.cost.time_stage("extraction"):
      if self.plan.location == "none":
        row, rows = self.workload.token_rows[layer], self.splits[split].row_count
        inputs = (self._extractor, self.splits[split], layer, self._list_passes(split))
        return {"tokens": _Recomputed((rows, *row.shape), row.dtype, *inputs)}
      if self.plan.location == "cache":
        if split not in self._cached:
          self._cached[split] = self._fetch_cached(split)
        return self._cached[split][layer]
      while layer not in self._buffers[split].tokens:
        self._advance(layer)
      return {"tokens": self._buffers[split].tokens[layer].get_rows()}

  def retain_layer(self, layer: int) -> None:
    """Keeps `layer`, in place of any retained before, when the buffers advance past it."""
    self._retained_layer = layer

  def get_abstract_table(self, layer: int, split: str) -> Table:
    """What `table` will give for tokens on the devices, without the data."""
    row = self.workload.token_rows[layer]
    return {"tokens": DeviceRows.create_abstract(self._buffers[split].layout, row)}

  def compile_ahead(self) -> None:
    layers, extractor = self.workload.layers, self._extractor
    if self.plan.resumes_from == "hidden state":
      for start, stop in itertools.pairwise([None, *layers]):
        self.context.compile_ahead(extractor.compile_advance, start, stop)
    elif self._buffers:
      for group in [(layer,) for layer in layers] if self.plan.resumes_from else [layers]:
        self.context.compile_ahead(extractor.compile_grids, group)

  def augmented_source(self, layers: Sequence[int]) -> AugmentedSource:
    return AugmentedSource(self._extractor, self.splits["train"], tuple(layers))

  def _list_passes(self, split: str) -> list[Pass]:
    return list_passes(self.splits[split], per_instance=self.workload.has_pass_per_instance)

  def _plan(self, may_recompute: bool) -> Plan:
    workload, budget = self.workload, self._store.get_budget(self.context.memory)
    missing = sum(entry.missing_bytes() for entry in self._entries.values())
    if not missing:
      return planning.plan_cached(workload, budget)
    if not workload.readout.bulky and missing > (room := self._store.room()):
      raise InputError(
        f"The {workload.name} features need {gigabytes(missing)}, but {self._store.root} has"
        f" room for {gigabytes(room)}."
      )
    plan = planning.plan_features(workload, budget, may_recompute)
    if workload.readout.bulky:
      size = gigabytes(max(workload.layer_bytes))
      say(f"{workload.name}: up to {size} of tokens a layer; {plan.describe()}.")
    return plan

  def _advance(self, layer: int) -> None:
    """Takes every split towards `layer`, or to all the layers if they fit together."""
    self.context.check_cancelled()
    latest = self._latest_layer
    if self.plan.disk_bytes and latest is None:
      hosts.from_leader(lambda: self._store.reserve_temporary_space(self.plan.disk_bytes))
    if self.plan.resumes_from == "hidden state":
      # No candidate is skipped, so that a resumed run calls the programs of an uninterrupted one.
      layer = min(k for k in self.workload.layers if latest is None or k > latest)
    self._latest_layer = layer
    stage = f"layer {layer}" if self.plan.resumes_from else "features"
    total = -(-self.workload.pass_count // hosts.count())

    def advance_splits(count_images: Callable[[int], object]) -> None:
      for states in self._buffers.values():
        if self.plan.resumes_from:
          states.advance_to_layer(layer, self._retained_layer, count_images)
        else:
          states.extract_all(count_images)

    with progress_bar(f"{self.workload.name}: {stage}", total, "images") as bar:
      hosts.everywhere(lambda: advance_splits(bar.update))

  def _fetch_cached(self, name: str) -> dict[int, Table]:
    def extract(passes: Sequence[Pass], layers: tuple[int, ...]) -> Generator[Features, None, None]:
      with progress_bar(f"{self.workload.name}: {name} features", len(passes), "images") as bar:
        for features in self._extractor.each(self.splits[name], passes, layers):
          bar.update()
          yield features

    layers = self.workload.layers
    arrays = (entry.arrays(layers).items() for entry in self._entries.values())
    hosts.from_leader(lambda: self._store.make_room({k: v for each in arrays for k, v in each}))
    return self._entries[name].fetch(layers, extract, self.context.check_cancelled)


@dataclasses.dataclass(frozen=True, eq=False)
class _Recomputed:
  """Stands in for an array of tokens that is stored nowhere, by running the backbone on demand."""

  shape: tuple[int, ...]
  dtype: np.dtype
  extractor: Extractor
  split: Split
  layer: int
  passes: Sequence[Pass]

  @functools.cached_property
  def _pass_of_row(self) -> dict[int, int]:
    return {row: index for index, each in enumerate(self.passes) for row in each.rows}

  def __getitem__(self, rows: np.ndarray) -> np.ndarray:
    # Padding repeats a row.
    indices, inverse = np.unique([self._pass_of_row[x] for x in rows.tolist()], return_inverse=True)
    extracted = self.extractor.each(self.split, [self.passes[i] for i in indices], (self.layer,))
    tokens = [features[self.layer]["tokens"][0] for features in extracted]
    return np.stack([tokens[index] for index in inverse])
