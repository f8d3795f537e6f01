"""Times the whole job, from files to test scores, with each contender in a subprocess.

Nothing here initialises a GPU backend, so each subprocess has all of the GPU's memory.
"""

import collections
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from absl import flags

from benchmarks import cue_data, job_flags
from depthcues_jax import cache, hardware

_CONTENDER_NAMES = ("ours", "pytorch")
_CONTENDERS = flags.DEFINE_list(
  "contenders", list(_CONTENDER_NAMES), f"Of {', '.join(_CONTENDER_NAMES)}, for the whole job."
)
flags.register_validator(
  _CONTENDERS,
  lambda names: bool(names) and set(names) <= set(_CONTENDER_NAMES),
  f"Expected one or more of {', '.join(_CONTENDER_NAMES)}.",
)
flags.adopt_module_key_flags(cue_data)
flags.adopt_module_key_flags(job_flags)

_STAGES = ("records", "compilation", "extraction", "training", "testing")
# These would disable JAX's default preallocation, or supply programs that are already compiled.
_UNSET_VARIABLES = (
  "XLA_PYTHON_CLIENT_PREALLOCATE",
  "JAX_COMPILATION_CACHE_DIR",
  "TRITON_CACHE_DIR",
)


class Measurement(NamedTuple):
  name: str
  device: str
  total_seconds: float  # Of the subprocess, including its start-up.
  stage_seconds: Mapping[str, float]
  forward_passes: int


def compare_contenders() -> None:
  measurements, peer = [], None
  with tempfile.TemporaryDirectory() as name:
    directory = pathlib.Path(name)
    data_dir = pathlib.Path(
      job_flags.DATA_DIR.value or cue_data.write_cues(directory / "data", cue_data.FRACTION.value)
    )
    try:
      if "pytorch" in _CONTENDERS.value:
        peer = _measure_pytorch(data_dir, directory)
        measurements.append(peer)
      if "ours" in _CONTENDERS.value:
        cache_dir = directory / "cache"
        for label, workdir in (("empty cache", "cold"), ("programs and records cached", "warm")):
          measurements.append(_measure_ours(label, data_dir, cache_dir, directory / workdir))
          cache.clear(cache_dir, ["features", "checkpoints"])
    finally:  # A contender's failure must not discard the earlier measurements.
      if measurements:
        _print_table(measurements, peer)


def _measure_ours(
  label: str, data_dir: pathlib.Path, cache_dir: pathlib.Path, workdir: pathlib.Path
) -> Measurement:
  config = {
    "backbone": f"random:{job_flags.BACKBONE.value}",
    "data_dir": data_dir,
    "cache_dir": cache_dir,
    "image_size": job_flags.IMAGE_SIZE.value,
    "epochs": job_flags.EPOCHS.value,
    "report": "false",
  }
  arguments = ["--config=depthcues", f"--workdir={workdir}"]
  arguments += [f"--config.{name}={value}" for name, value in config.items() if value is not None]
  total_seconds = _time_module("depthcues_jax.main", arguments)
  report = json.loads((workdir / "results.json").read_text())
  costs = report["costs"]
  stage_seconds: collections.Counter[str] = collections.Counter()
  for cost in costs:
    stage_seconds.update(cost["seconds"])
  device = f"JAX {report['environment']['versions']['jax']} on {report['environment']['device']}"
  forward_passes = sum(cost["forward_passes"] for cost in costs)
  return Measurement(f"Ours, {label}", device, total_seconds, stage_seconds, forward_passes)


def _measure_pytorch(data_dir: pathlib.Path, directory: pathlib.Path) -> Measurement:
  output_file = directory / "pytorch.json"
  arguments = [f"--data_dir={data_dir}", f"--output_file={output_file}"]
  arguments += job_flags.serialize_torch_options()
  total_seconds = _time_module(
    "benchmarks.torch_job", arguments, TORCHINDUCTOR_CACHE_DIR=str(directory / "inductor")
  )
  report = json.loads(output_file.read_text())
  forward_passes = sum(result["forward_passes"] for result in report["results"])
  return Measurement(
    "PyTorch, empty cache", report["device"], total_seconds, report["seconds"], forward_passes
  )


def _time_module(module: str, arguments: Sequence[str], **variables: str) -> float:
  """Runs `python -m module`, with its output on stderr, and returns the elapsed seconds."""
  environment = {key: value for key, value in os.environ.items() if key not in _UNSET_VARIABLES}
  command = [sys.executable, "-m", module, *arguments]
  start_time = time.perf_counter()
  subprocess.run(command, env=environment | variables, stdout=sys.stderr, check=True)
  seconds = time.perf_counter() - start_time
  print(f"{module} took {seconds:.1f} s.", file=sys.stderr, flush=True)
  return seconds


def _print_table(measurements: Sequence[Measurement], peer: Measurement | None) -> None:
  data = job_flags.DATA_DIR.value or f"{cue_data.FRACTION.value:g} of the paper's sizes"
  print(
    f"\nSix cues ({data}), `{job_flags.BACKBONE.value}` at {job_flags.IMAGE_SIZE.value} pixels,"
    f" epochs: {job_flags.EPOCHS.value or 'as published'}, {hardware.core_count()} cores."
    f" {', '.join(dict.fromkeys(each.device for each in measurements))}.\n"
  )
  peer_seconds = {}
  if peer:
    peer_seconds["Ratio"] = peer.total_seconds
    # A lower bound on PyTorch's time with a full compilation cache.
    peer_seconds["Ratio, without PyTorch's compilation"] = (
      peer.total_seconds - peer.stage_seconds["compilation"]
    )
  headings = ["Whole job, seconds", "Total", *map(str.capitalize, _STAGES), "Start-up and other"]
  headings += ["Forward passes", *peer_seconds]
  print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
  for each in measurements:
    stages = [each.stage_seconds.get(stage) for stage in _STAGES]
    seconds = [each.total_seconds, *stages, each.total_seconds - sum(filter(None, stages))]
    cells = [each.name, *("" if value is None else f"{value:,.1f}" for value in seconds)]
    cells.append(f"{each.forward_passes:,}")
    cells += [
      "" if each is peer else f"{value / each.total_seconds:.2f}" for value in peer_seconds.values()
    ]
    print(f"| {' | '.join(cells)} |")
  print(flush=True)
