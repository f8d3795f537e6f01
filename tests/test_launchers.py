"""How a process finds its rank and its GPUs. The variables are those that each launcher exports."""

import os
import signal
import subprocess
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import jax
import psutil
import pytest
import watched
from jax._src import distributed

import depthcues_jax as dc
from depthcues_jax import hardware
from depthcues_jax.cluster import joining_options

ADDRESS = "127.0.0.1:1234"
PTY = {"SLURM_PTY_PORT": "40405"}
OPEN_MPI_4 = {"OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://127.0.0.1:34911"}


def create_srun_variables(tasks=4, nodes=1, rank=3, node_gpus=None, **visible_gpus):
  values = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "NTASKS": tasks, "STEP_NUM_TASKS": tasks}
  values |= {"STEP_NUM_NODES": nodes, "PROCID": rank, "LOCALID": rank % (tasks // nodes)}
  values |= {"GPUS_ON_NODE": node_gpus} if node_gpus else {}
  return {f"SLURM_{name}": str(value) for name, value in values.items()} | {
    f"{vendor}_VISIBLE_DEVICES": indices for vendor, indices in visible_gpus.items()
  }


def create_mpirun_variables(local_count=2):
  values = {"SIZE": 4, "RANK": 3, "LOCAL_SIZE": local_count, "LOCAL_RANK": 3 % local_count}
  return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


@pytest.fixture
def join_hosts(monkeypatch):
  """Runs JAX's own detection, without sockets. Returns the address, the rank and the GPUs."""
  monkeypatch.setitem(sys.modules, "mpi4py", None)
  monkeypatch.setattr(distributed, "global_state", state := distributed.State())
  monkeypatch.setattr(distributed, "_jax", mock.Mock())
  monkeypatch.setattr(distributed.xla_bridge, "backends_are_initialized", lambda: False)
  monkeypatch.setattr(distributed.config, "update", update_config := mock.Mock())
  monkeypatch.setattr(jax.config, "update", mock.Mock())

  def join(variables, coordinator=None):
    with mock.patch.dict(os.environ, variables, clear=True):
      dc.join_hosts(coordinator)
    options = dict(call.args for call in update_config.call_args_list)
    return state.coordinator_address, state.process_id, options.get("jax_cuda_visible_devices")

  return join


@pytest.mark.parametrize(
  "variables",
  [
    pytest.param({}, id="no launcher"),
    pytest.param({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, id="sbatch"),
    pytest.param({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}, id="salloc"),
    pytest.param(create_srun_variables(tasks=1, rank=0), id="one task"),
    pytest.param(create_srun_variables(tasks=16, rank=0) | PTY, id="srun --pty"),
    pytest.param({"TPU_WORKER_HOSTNAMES": "localhost"}, id="one TPU host"),
  ],
)
def test_a_host_on_its_own_joins_nothing_and_so_keeps_all_its_gpus(variables):
  assert joining_options(variables, None, None, None) == {}


@pytest.mark.parametrize("flags", [(None, 1, None), (None, 1, 0), (ADDRESS, 1, 0)])
@pytest.mark.parametrize(
  "variables", [create_srun_variables(), create_mpirun_variables(), {"TPU_WORKER_HOSTNAMES": "a,b"}]
)
def test_one_host_is_possible_under_any_launcher(variables, flags):
  assert joining_options(variables, *flags) == {}


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("stdin", ["pty", "null", "pipe"])
def test_srun_from_an_interactive_shell_joins_despite_the_inherited_pty_port(stdin):
  """Slurm gives the tasks of `--pty` a terminal or /dev/null, and those of other steps a pipe."""
  descriptors = os.openpty()
  source = {"pty": descriptors[1], "null": subprocess.DEVNULL, "pipe": subprocess.PIPE}[stdin]
  with subprocess.Popen(["sleep", "60"], stdin=source) as task:
    variables = create_srun_variables() | PTY | {"SLURM_TASK_PID": str(task.pid)}
    options = joining_options(variables, None, None, None)
    task.kill()
  for descriptor in descriptors:
    os.close(descriptor)
  assert options.get("num_processes") == (4 if stdin == "pipe" else None)


def test_a_pty_step_joins_if_it_runs_the_program_itself_or_names_a_coordinator():
  variables = create_srun_variables() | PTY
  assert joining_options(variables, ADDRESS, None, None)["num_processes"] == 4
  variables["SLURM_TASK_PID"] = str(os.getpid())
  assert joining_options(variables, None, None, None)["num_processes"] == 4


@pytest.mark.parametrize(
  ("layout", "expected_gpus"),
  [
    pytest.param({"nodes": 4, "node_gpus": 2, "CUDA": "0,1"}, None, id="one task a node"),
    pytest.param({"node_gpus": 4, "CUDA": "0,1,2,3"}, "3", id="no binding"),
    pytest.param({"nodes": 2, "node_gpus": 2, "ROCR": "0,1"}, "1", id="no binding on ROCm"),
    pytest.param({}, "3", id="GPUs that Slurm does not manage"),
    pytest.param({"node_gpus": 8, "CUDA": "0,1"}, None, id="2 a task, with cgroups"),
    pytest.param({"node_gpus": 8, "CUDA": "6,7"}, None, id="2 a task, without cgroups"),
    pytest.param({"nodes": 2, "node_gpus": 8, "CUDA": "0,1,2,3"}, None, id="4 a task"),
    pytest.param({"node_gpus": 4, "CUDA": "0"}, None, id="1 a task, with cgroups"),
    pytest.param({"node_gpus": 4, "ROCR": "3"}, None, id="1 a task on ROCm"),
    pytest.param({"ROCR": "0,1,2,3", "HIP": "3"}, None, id="narrowed by a wrapper script"),
  ],
)
def test_a_slurm_task_uses_the_gpus_bound_to_it_or_else_one(layout, expected_gpus, join_hosts):
  """None stands for all the visible GPUs. JAX derives the port from the job's id."""
  assert join_hosts(create_srun_variables(**layout)) == ("127.0.0.1:61441", 3, expected_gpus)


@pytest.mark.parametrize(
  ("variables", "expected_gpus"),
  [
    (create_mpirun_variables(), "1"),
    (create_mpirun_variables() | OPEN_MPI_4, "1"),
    (create_mpirun_variables(local_count=1), None),
    (create_mpirun_variables() | {"CUDA_VISIBLE_DEVICES": "5"}, None),
    (create_mpirun_variables() | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
    ({"PMI_SIZE": "4", "PMI_RANK": "3", "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "1"}, "1"),
  ],
)
@pytest.mark.parametrize(
  "inherited", [{}, create_srun_variables(tasks=2, nodes=2, rank=1, node_gpus=4, CUDA="0,1") | PTY]
)
def test_an_mpi_rank_needs_no_mpi4py_and_ignores_slurm(
  variables, expected_gpus, inherited, join_hosts
):
  assert join_hosts(inherited | variables, ADDRESS) == (ADDRESS, 3, expected_gpus)


def test_open_mpi_4_needs_no_coordinator(join_hosts):
  address, _, _ = join_hosts(create_mpirun_variables() | OPEN_MPI_4)
  assert address.startswith("127.0.0.1:")


def test_open_mpi_5_needs_a_coordinator_or_mpi4py(join_hosts, monkeypatch):
  variables = create_mpirun_variables()
  with pytest.raises(dc.InputError, match="Give --coordinator=HOST:PORT"):
    join_hosts(variables)
  assert join_hosts(variables | {"JAX_COORDINATOR_ADDRESS": ADDRESS}) == (ADDRESS, 3, "1")
  monkeypatch.setitem(sys.modules, "mpi4py", mock.Mock(__spec__=ModuleSpec("mpi4py", None)))
  assert joining_options(variables, None, None, None)["cluster_detection_method"] == "ompi"


@pytest.mark.parametrize(
  "flags",
  [
    (ADDRESS, None, None),
    (ADDRESS, 2, 2),
    (ADDRESS, 2, None),
    (None, 2, 0),
    (None, 1, 1),
    ("a", 2, 0),
  ],
)
def test_incomplete_flags_are_refused(flags):
  with pytest.raises(dc.InputError, match="HOST:PORT"):
    joining_options({}, *flags)


def test_joining_restores_the_signal_handlers(join_hosts):
  handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
  join_hosts(create_srun_variables())
  assert signal.signal(signal.SIGTERM, handler) is signal.default_int_handler


@pytest.mark.slow
def test_a_wait_for_hosts_is_announced_and_can_be_stopped(config, tmp_path):
  address = watched.free_address()
  flags = (f"--coordinator={address}", "--hosts=2", "--host_id=0")
  process = watched.start(
    tmp_path, config | {"seeds": 23}, *flags, JAX_COORDINATOR_BIND_ADDRESS=address
  )
  try:
    message = next(line for line in process.stdout if line.startswith("Waiting"))
    while process.poll() is None and not psutil.Process(process.pid).net_connections():
      pass  # Until the coordinator listens.
    process.terminate()
  finally:
    code, _ = watched.finish(process, 30)
  assert "for all 2 hosts" in message
  assert "--hosts=1" in message
  assert code == -signal.SIGTERM


def test_the_processes_on_a_node_divide_its_memory(monkeypatch):
  monkeypatch.setattr(psutil, "virtual_memory", lambda: mock.Mock(available=80e9))
  monkeypatch.setattr(hardware, "_cgroup_limits", list)
  assert hardware.measure_memory_budget(None, local_process_count=8).host == 4e9
  assert hardware.measure_memory_budget(5, local_process_count=8).host == 5e9
