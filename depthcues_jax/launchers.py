"""What the environment variables of `srun` and `mpirun` say about this process and its GPUs."""

import importlib.util
import math
import os
import pathlib
from collections.abc import Mapping
from typing import NamedTuple

_VISIBLE_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


class Launch(NamedTuple):
  """This process's position among those that a launcher started."""

  process_count: int
  process_index: int
  local_count: int  # Processes on this node. For Slurm it is the mean over nodes, rounded up.
  local_index: int
  detection_method: str | None  # JAX's method that finds the coordinator's address, if any does.
  node_gpu_count: int = 0  # Allocated to all the processes on this node, or 0 if unknown.
  is_interactive: bool = False  # A shell started this process, so the other tasks do not run it.


def detect_launch(variables: Mapping[str, str]) -> Launch | None:
  """Returns None without a launcher, as in an `sbatch` script that does not call `srun`."""
  # MPI comes first: `mpirun` starts its daemons with `srun`, and ranks inherit their variables.
  if "OMPI_COMM_WORLD_SIZE" in variables:
    # Open MPI 5 does not export the address of `mpirun`, so JAX needs mpi4py to find a coordinator.
    detectable = "OMPI_MCA_orte_hnp_uri" in variables or bool(importlib.util.find_spec("mpi4py"))
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")]
    return _read_mpi_launch(variables, names, "ompi" if detectable else None)
  names = ["PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"]  # MPICH and Intel MPI.
  if all(name in variables for name in names):
    detectable = "SLURM_STEP_NODELIST" in variables
    return _read_mpi_launch(variables, names, "slurm" if detectable else None)
  return _read_slurm_launch(variables) if "SLURM_STEP_NUM_TASKS" in variables else None


def select_gpus(launch: Launch, variables: Mapping[str, str]) -> list[int]:
  """Indices into this process's visible GPUs. To JAX, an empty list means all of them."""
  visible_count = min(
    (len(variables[name].split(",")) for name in _VISIBLE_GPU_VARIABLES if name in variables),
    default=math.inf,
  )
  # Only counts reveal a binding: with device cgroups, Slurm numbers every task's GPUs from 0.
  is_bound = visible_count < max(launch.local_count, launch.node_gpu_count)
  return [] if is_bound or launch.local_count == 1 else [launch.local_index]


def _read_mpi_launch(
  variables: Mapping[str, str], names: list[str], detection_method: str | None
) -> Launch:
  count, index, local_count, local_index = (int(variables[name]) for name in names)
  return Launch(count, index, local_count, local_index, detection_method)


def _read_slurm_launch(variables: Mapping[str, str]) -> Launch:
  task_count, node_count = (int(variables[f"SLURM_STEP_NUM_{name}"]) for name in ("TASKS", "NODES"))
  return Launch(
    process_count=task_count,
    process_index=int(variables["SLURM_PROCID"]),
    local_count=math.ceil(task_count / node_count),
    local_index=int(variables.get("SLURM_LOCALID", 0)),
    detection_method="slurm",
    node_gpu_count=int(variables.get("SLURM_GPUS_ON_NODE", 0)),
    is_interactive=_is_interactive_step(variables),
  )


def _is_interactive_step(variables: Mapping[str, str]) -> bool:
  """Whether this process descends from the shell of `srun --pty` or `salloc`, within its task."""
  if "SLURM_PTY_PORT" not in variables:
    return False
  task_pid = variables.get("SLURM_TASK_PID")
  if task_pid == str(os.getpid()):  # `srun` started this program itself, in every task.
    return False
  # An `srun` in that shell passes SLURM_PTY_PORT on. Only without `--pty` is a task's stdin a pipe.
  stdin_path = f"/proc/{task_pid}/fd/0"
  return not (os.access(stdin_path, os.F_OK) and pathlib.Path(stdin_path).is_fifo())
