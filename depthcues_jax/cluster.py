"""Joins the other hosts of a job, if the flags or a launcher's variables say that there are any."""

import contextlib
import os
import signal
import threading
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from depthcues_jax import hosts, launchers, storage
from depthcues_jax.progress import say
from tfds_builders.errors import InputError
from tfds_builders.paths import is_remote

_HEARTBEAT_SECONDS = 30  # After this long without one, a host counts as dead.
_JOIN_TIMEOUT_SECONDS = 300


def join_hosts(
  coordinator: str | None = None, count: int | None = None, index: int | None = None
) -> None:
  """Joins a job's other hosts, if there are any. It must come before JAX's first computation.

  Args:
    coordinator: The first host's "HOST:PORT", or "auto" on a TPU pod.
    count: The number of hosts, unless `srun` or `mpirun` started them. With 1, it joins none.
    index: This host's number, from 0, likewise.
  """
  if not (options := joining_options(os.environ, coordinator, count, index)):
    return
  # Every host prints this, because each counts as the leader until it has joined.
  say(
    f"Waiting up to {_JOIN_TIMEOUT_SECONDS} seconds for all {options.get('num_processes', 'TPU')}"
    " hosts to start. To run on this host alone, give --hosts=1."
  )
  jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
  try:
    with _use_default_signal_handlers():
      jax.distributed.initialize(
        initialization_timeout=_JOIN_TIMEOUT_SECONDS,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        **options,
      )
  except ValueError as error:
    raise InputError(
      f"Cannot find the other hosts ({error}). Give --coordinator=HOST:PORT, where HOST is the"
      " first one, or --hosts=1 to run on this host alone."
    ) from error


@contextlib.contextmanager
def _use_default_signal_handlers() -> Iterator[None]:
  """Lets Ctrl-C and SIGTERM end the process. Python's handlers cannot run while JAX connects."""
  is_main_thread = threading.current_thread() is threading.main_thread()
  with contextlib.ExitStack() as stack:
    for number in (signal.SIGINT, signal.SIGTERM) if is_main_thread else ():
      if callable(signal.getsignal(number)):
        stack.callback(signal.signal, number, signal.signal(number, signal.SIG_DFL))
    yield


def joining_options(
  variables: Mapping[str, str], coordinator: str | None, count: int | None, index: int | None
) -> dict[str, Any]:
  """The arguments of `jax.distributed.initialize`, or none for a host on its own."""
  if coordinator and coordinator != "auto" and not coordinator.rpartition(":")[2].isdecimal():
    raise InputError(f"--coordinator got {coordinator!r}, but takes HOST:PORT or `auto`.")
  if count == 1 and not index:
    return {}
  if coordinator == "auto" or (
    not coordinator and "," in variables.get("TPU_WORKER_HOSTNAMES", "")
  ):
    return {"cluster_detection_method": None}
  gpu_indices, detection_method = [], None
  has_layout_flags = count is not None or index is not None
  launch = None if has_layout_flags else launchers.detect_launch(variables)
  if launch:
    if launch.process_count == 1 or (launch.is_interactive and not coordinator):
      return {}
    count, index = launch.process_count, launch.process_index
    gpu_indices = launchers.select_gpus(launch, variables)
    if not coordinator and "JAX_COORDINATOR_ADDRESS" not in variables:
      detection_method = launch.detection_method
      if not detection_method:
        raise InputError(
          f"mpirun started {count} processes, but does not export the first one's address. Give"
          " --coordinator=HOST:PORT, where HOST is the node of rank 0 and PORT is any free port."
        )
  elif not has_layout_flags and not coordinator:
    return {}
  elif not coordinator or count is None or index is None or not 0 <= index < count:
    raise InputError("Give --coordinator=HOST:PORT, --hosts=N and --host_id=0 to N − 1 together.")
  return {
    "coordinator_address": coordinator,
    "num_processes": count,
    "process_id": index,
    # JAX reads that variable only if this is None.
    "local_device_ids": None if variables.get("JAX_LOCAL_DEVICE_IDS") else gpu_indices,
    "cluster_detection_method": detection_method or "deactivate",
  }


def check_joined() -> None:
  if jax.process_count() != hosts.count():
    raise InputError(
      f"This host is one of {jax.process_count()} in a pod. Run the same command on all of them,"
      " with --coordinator=auto; or from Python, call join_hosts('auto') first."
    )


def check_shared(field: str, directory: Path) -> None:
  """Fails unless a file that the first host writes there is seen by all."""
  if hosts.count() == 1 and not is_remote(directory):
    return

  def write_marker() -> str:
    name = f".{uuid.uuid4().hex}"
    try:
      with storage.writing(directory / name) as file:
        file.write(b"shared")
    except OSError as error:
      raise InputError(f"Cannot write to {field} {directory}: {error}") from error
    return name

  def find_marker() -> None:
    if not storage.wait_until_visible(marker):
      raise InputError(
        f"{field} {directory} is not the directory that the first host sees. All hosts must share"
        " it: use a network file system or a gs:// path."
      )

  marker = directory / hosts.from_leader(write_marker)
  try:
    hosts.everywhere(find_marker)
  finally:
    if hosts.is_leader():
      storage.remove(marker)
