"""Times the runner and its PyTorch peers in turn, with random weights and no network.

pip install ".[benchmark]" && python -m benchmarks --sections=vits,probes
"""

import os
import pathlib
import pkgutil
import tempfile

from absl import app, flags, logging

from benchmarks import whole_job

_WHOLE_JOB = "whole_job"
# By name, because importing these modules initialises JAX's backend, which allocates GPU memory.
_IN_PROCESS_SECTIONS = {
  "vits": "backbones:vits",
  "extraction": "backbones:extraction",
  "probes": "probes:steps",
  "projection": "projection:six_cues",
  "tuning": "tuning:recipes",
  "interfaces": "interfaces:commands",
  "families": "backbones:families",  # Last, because the process never shrinks back from them.
}
SECTIONS = (_WHOLE_JOB, *_IN_PROCESS_SECTIONS)
_CHOSEN = flags.DEFINE_list("sections", list(SECTIONS), f"Of {', '.join(SECTIONS)}.")
flags.register_validator(_CHOSEN, lambda names: set(names) <= set(SECTIONS), "See --help.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed rounds, after one to warm up.", lower_bound=1)
flags.adopt_module_key_flags(whole_job)


def main(_: list[str]) -> None:
  logging.set_verbosity(logging.ERROR)
  if _WHOLE_JOB in _CHOSEN.value:  # First, while its subprocesses can have the whole GPU.
    whole_job.compare_contenders()
  if names := [name for name in _CHOSEN.value if name != _WHOLE_JOB]:
    _run_in_process(names)


def _run_in_process(section_names: list[str]) -> None:
  # Both frameworks share one GPU here.
  os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

  import jax
  import torch

  from benchmarks.timing import Session
  from depthcues_jax import hardware

  device = jax.local_devices()[0].device_kind
  print(
    f"JAX {jax.__version__}, PyTorch {torch.__version__}, {device}, {hardware.core_count()} cores"
  )
  with tempfile.TemporaryDirectory() as directory:
    session = Session(pathlib.Path(directory), _ROUNDS.value)
    for dtype in ("float32", "bfloat16"):
      print(f"Products in {dtype} run at {session.product_rate(dtype) / 1e9:,.0f} GFLOP/s.")
    for name in section_names:
      pkgutil.resolve_name(f"benchmarks.{_IN_PROCESS_SECTIONS[name]}")(session)


if __name__ == "__main__":
  app.run(main)
