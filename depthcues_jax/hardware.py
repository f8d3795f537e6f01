"""The devices, cores and memory at hand, and how arrays are laid out over the devices."""

import collections
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "devices"


def on_accelerator() -> bool:
  return jax.default_backend() != "cpu"


def is_hopper_gpu() -> bool:
  return getattr(jax.local_devices()[0], "compute_capability", None) == "9.0"


def core_count() -> int:
  """The cores that this process may use, which under a scheduler are fewer than the host's."""
  return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()


def overlapping_batches() -> int:
  """Overlapping them hides an accelerator's transfers, and fills a CPU's gaps between kernels."""
  return 3 if on_accelerator() else min(core_count(), 16)


def device_mesh(devices: Iterable[jax.Device] | None = None) -> Mesh:
  """One axis over `devices`, or over all of this host's."""
  return Mesh(list(devices or jax.local_devices()), (AXIS,))


def global_mesh() -> Mesh:
  """One axis over the devices of all hosts, host by host."""
  return device_mesh(sorted(jax.devices(), key=lambda device: (device.process_index, device.id)))


def replicate(tree: Any, mesh: Mesh) -> Any:
  """Puts arrays, of which every host has the same, whole on each device."""
  if not mesh.is_multi_process:
    return jax.device_put(tree, replicated(mesh))

  def put(x: Any) -> jax.Array:
    return jax.make_array_from_process_local_data(replicated(mesh), np.asarray(x), np.shape(x))

  return jax.tree.map(put, tree)


def replicated(mesh: Mesh) -> NamedSharding:
  return NamedSharding(mesh, PartitionSpec())


def split_by_rows(mesh: Mesh) -> NamedSharding:
  return NamedSharding(mesh, PartitionSpec(AXIS))


def map_shards(function: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
  """Applies `function` to each device's rows of the arguments. What it closes over is whole."""
  rows = PartitionSpec(AXIS)
  # Users' functions and the fused attention kernels know nothing of the mesh.
  return jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)


def join_shards(local: jax.Array, mesh: Mesh) -> jax.Array:
  """Treats the hosts' arrays, each split by rows over its devices, as one. It moves nothing."""
  if not mesh.is_multi_process:
    return local
  shape = (len(local) * jax.process_count(), *local.shape[1:])
  shards = [shard.data for shard in local.addressable_shards]
  return jax.make_array_from_single_device_arrays(shape, split_by_rows(mesh), shards)


class MemoryBudget(NamedTuple):
  """Bytes of tokens. On a CPU the two are the same memory, and a plan uses only one of them."""

  device: float
  host: float


def measure_memory_budget(limit_gb: float | None, local_process_count: int = 1) -> MemoryBudget:
  """Of this host. The rest of each memory is for weights, activations and probes.

  The node's memory is divided among the `local_process_count` processes of the job that run on it.
  """
  available = min([psutil.virtual_memory().available, *_cgroup_limits()]) / local_process_count
  host = 0.4 * available if limit_gb is None else limit_gb * 1e9
  statistics = [device.memory_stats() for device in jax.local_devices()]
  if not on_accelerator() or not all(statistics):
    return MemoryBudget(host, host)
  device = 0.75 * sum(each["bytes_limit"] - each["bytes_in_use"] for each in statistics)
  return MemoryBudget(device if limit_gb is None else min(device, host), host)


def _cgroup_limits() -> Iterator[int]:
  """Containers and batch schedulers kill a job at these, whatever the host has free."""
  membership = pathlib.Path("/proc/self/cgroup")
  for line in membership.read_text().splitlines() if membership.exists() else ():
    group = pathlib.PurePath(line.split(":", 2)[2].lstrip("/"))
    for level in (group, *group.parents):
      for name in (f"{level}/memory.max", f"memory/{level}/memory.limit_in_bytes"):
        path = pathlib.Path("/sys/fs/cgroup", name)
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdecimal():
          yield int(limit)


def map_ahead[Item, Result](
  function: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int = 1
) -> Iterator[Result]:
  """Like `map`, on threads. Unlike `Executor.map`, it takes only `workers + ahead` items early."""
  pool = futures.ThreadPoolExecutor(workers)
  pending: collections.deque[futures.Future[Result]] = collections.deque()
  try:
    for item in items:
      pending.append(pool.submit(function, item))
      if len(pending) >= workers + ahead:
        yield pending.popleft().result()
    while pending:
      yield pending.popleft().result()
  finally:
    pool.shutdown(cancel_futures=True)
