"""Decides where a task's features are stored, and counts the work. `check` and runs both use it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax

from depthcues_jax import hardware, hosts
from depthcues_jax.backbones.pytorch import TorchForward
from depthcues_jax.progress import format_duration, gigabytes
from depthcues_jax.workload import Rows, Source, Workload, count_bytes
from tfds_builders.errors import InputError

Location = Literal["device", "host", "disk", "cache", "none"]

# On a CPU, vectors beyond this are streamed: each probe in training would hold a copy.
_RESIDENT_VECTOR_BYTES = 2**29
_VECTOR_SHARE_OF_DEVICE = 1 / 8  # Of the token budget, which leaves them room beside the tokens.
_MAX_RECOMPUTE_SECONDS = 3600
# Nominal rates, for a projection that is right within a small factor.
_CORE_FLOPS, _ACCELERATOR_FLOPS = 5e10, {"bfloat16": 4e14, "float32": 4e13}
_DECODE_SECONDS, _PATCH_SIZE = 0.005, 14
_LOCATION_NAMES = {
  "device": "on the devices",
  "host": "in host memory",
  "disk": "in a temporary file",
  "cache": "in the cache",
}


class Budget(NamedTuple):
  """Bytes of tokens in each location, over all hosts."""

  device: float
  host: float
  disk: float  # For temporary files.
  cache: float


@dataclasses.dataclass(frozen=True)
class Plan:
  """How features get from the backbone to the probes.

  Attributes:
    location: Where features are kept. With "none" they are computed whenever they are read.
    resumes_from: If set, one layer is kept at a time, and the next is computed from this.
    carry_location: Where the pixels are kept, or what a hidden state has beside its tokens.
    retains_best: Whether the best layer so far is kept too, so that only it needs every seed.
    is_uploaded: For the cache, whether a layer in training is put on the devices, or streamed.
    memory_bytes: The most that features take on the devices and in host memory.
  """

  location: Location
  resumes_from: Source | None = None
  carry_location: Location = "none"
  retains_best: bool = False
  is_uploaded: bool = False
  memory_bytes: int = 0
  disk_bytes: int = 0

  def count_decodes(self, workload: Workload) -> int:
    if self.location == "none":
      return self.count_passes(workload)
    repeats = len(workload.layers) if self.resumes_from == "files" else 1
    return workload.unstored_passes + repeats * workload.image_count

  def count_passes(self, workload: Workload) -> int:
    """A pass that is resumed from a hidden state counts once."""
    if self.location == "none":
      return workload.unstored_passes + workload.recomputed_passes
    repeats = len(workload.layers) if self.resumes_from in ("pixels", "files") else 1
    return workload.unstored_passes + repeats * workload.pass_count

  def describe(self) -> str:
    if self.location == "none":
      return "recomputed for every batch"
    where = _LOCATION_NAMES[self.location]
    if self.resumes_from:
      return f"one layer at a time {where}, each from the {self.resumes_from}"
    is_streamed = self.location != "device" and not self.is_uploaded
    return f"all layers {where}{', streamed' * is_streamed}"


def plan_features(workload: Workload, budget: Budget, may_recompute: bool) -> Plan:
  """Returns the fastest plan within `budget`. Without `may_recompute`, it refuses a slow one."""
  if not workload.readout.bulky:
    return plan_cached(workload, budget)
  if workload.is_cheap_to_recompute:
    return Plan("none")
  plan = next(_list_plans(workload, budget), Plan("none"))
  if plan.location == "none" and (workload.consumer == "caller" or not may_recompute):
    _check_recomputation(workload, budget)
  return plan


def plan_cached(workload: Workload, budget: Budget) -> Plan:
  sizes = workload.layer_bytes
  resident_bytes = max(sizes)
  if workload.readout.bulky:
    is_uploaded = workload.consumer == "search" and resident_bytes <= budget.device
  elif hardware.on_accelerator():
    resident_bytes, available = (
      sum(sizes),
      _VECTOR_SHARE_OF_DEVICE * budget.device / jax.device_count(),
    )
    is_uploaded = resident_bytes <= max(available, _RESIDENT_VECTOR_BYTES)
  else:
    is_uploaded = resident_bytes <= _RESIDENT_VECTOR_BYTES
  return Plan(
    "cache",
    is_uploaded=is_uploaded,
    memory_bytes=resident_bytes * is_uploaded,
    disk_bytes=sum(sizes),
  )


def _list_locations(workload: Workload) -> Sequence[Location]:
  """An accelerator recomputes tokens faster than a disk returns them, and a CPU does not."""
  is_tuning = workload.consumer == "tuning"
  if is_tuning and hosts.count() > 1:  # A buffer's rows can be read only by their own host.
    return ("cache",)
  if workload.consumer == "caller" or (is_tuning and jax.device_count() > 1):
    return ("cache", "host", "disk")
  if hardware.on_accelerator():
    return ("device", "host", "cache", "disk")
  return ("cache", "device", "disk")


def _list_plans(workload: Workload, budget: Budget) -> Iterator[Plan]:
  """Yields the plans that fit, the fastest first."""
  locations, total = _list_locations(workload), sum(workload.layer_bytes)
  sources: list[Source] = ["hidden state", "pixels"][not workload.backbone.is_resumable :]  # type: ignore[assignment]
  for location in locations:
    if total <= getattr(budget, location):
      yield (
        plan_cached(workload, budget) if location == "cache" else _create_plan({location: total})
      )
    for source in sources:
      yield from _list_sequential_plans(workload, budget, location, source)
  for location in locations:
    yield from _list_sequential_plans(workload, budget, location, "files")


def _list_sequential_plans(
  workload: Workload, budget: Budget, location: Location, source: Source
) -> Iterator[Plan]:
  if workload.consumer != "search" or location == "cache":
    return
  largest, layers = max(workload.layer_bytes), workload.layers
  tokens = largest
  if source == "hidden state":
    tokens = workload.pass_count * _count_peak_bytes(list(workload.feature_rows.values()))
  carry = workload.pass_count * _count_peak_bytes(
    [workload.get_carry_rows(k, source) for k in layers]
  )
  carry_locations = [x for x in _list_locations(workload) if x != "cache"]
  for carry_location, retains_best in itertools.product(carry_locations, (True, False)):
    usage: dict[Location, int] = {location: tokens + largest * retains_best}
    usage[carry_location] = usage.get(carry_location, 0) + carry
    if all(size <= getattr(budget, key) for key, size in usage.items()):
      yield _create_plan(
        usage, resumes_from=source, carry_location=carry_location, retains_best=retains_best
      )


def _create_plan(usage: dict[Location, int], **fields: Any) -> Plan:
  """The first key of `usage` is the tokens' location."""
  disk_bytes = usage.get("disk", 0)
  memory_bytes = sum(usage.values()) - disk_bytes
  return Plan(next(iter(usage)), memory_bytes=memory_bytes, disk_bytes=disk_bytes, **fields)


def _count_peak_bytes(states: Sequence[Rows]) -> int:
  """For one image. An array is overwritten in place unless its shape changes."""
  return max(
    count_bytes([old, [row for name, row in new.items() if old.get(name) != row]])
    for old, new in itertools.pairwise([{}, *states])
  )


def _check_recomputation(workload: Workload, budget: Budget) -> None:
  """Refuses to recompute if that would more than double the passes, and add over an hour."""
  passes, necessary = (Plan(x).count_passes(workload) for x in ("none", "cache"))
  pass_seconds = project_pass_seconds(workload)
  is_minor = (
    passes <= 2 * necessary or (passes - necessary) * pass_seconds <= _MAX_RECOMPUTE_SECONDS
  )
  if is_minor and workload.consumer != "caller":
    return
  sizes, locations = workload.layer_bytes, _list_locations(workload)
  needed, part = (max(sizes), "one layer") if workload.consumer == "search" else (sum(sizes), "all")
  memory = max((getattr(budget, x) for x in locations if x in ("device", "host")), default=0)
  message = (
    f"{workload.name} needs {gigabytes(needed)} for {part} of the tokens of"
    f" {workload.backbone.name}, but the limits are {gigabytes(memory)} in memory and"
    f" {gigabytes(budget.cache)} on disk. Raise memory_limit or cache_limit, move cache_dir to a"
    f" larger disk, {'set dtype=bfloat16, ' * (workload.dtype == 'float32')}or lower limit or"
    " image_size."
  )
  if workload.consumer == "caller":
    raise InputError(f"{message} Fewer layers need less too.")
  raise InputError(
    f"{message} With recompute=true it runs without storing them, in {passes:,} forward passes"
    f" instead of {necessary:,}, projected to take {format_duration(passes * pass_seconds)}."
  )


def project_pass_seconds(workload: Workload) -> float:
  """Assumes one multiply-add for each parameter and patch, and compiles nothing."""
  model, size = workload.backbone, workload.backbone.preprocessing.size
  if isinstance(model.apply, TorchForward):
    parameter_count = model.apply.count_parameters(size)
  else:
    parameter_count = sum(math.prod(jax.numpy.shape(x)) for x in jax.tree.leaves(model.params))
  cores = hardware.core_count() * hosts.count()
  rate = _CORE_FLOPS * cores
  if hardware.on_accelerator():
    rate = _ACCELERATOR_FLOPS[workload.dtype] * jax.device_count()
  return 2 * parameter_count * (size / _PATCH_SIZE) ** 2 / rate + _DECODE_SECONDS / cores
