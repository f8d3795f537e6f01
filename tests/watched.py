"""The command line with tiny chunks and a log of its work, for tests that start processes.

With KILL_AT=N, it kills itself shortly after its Nth operation on a file in the current folder.
With SIGNAL_AT=KIND:N:NUMBER, it sends itself that signal after the Nth piece of that kind of work.
"""

import collections
import contextlib
import itertools
import os
import pathlib
import random
import signal
import socket
import subprocess
import sys
import threading
from functools import partial
from unittest import mock

from depthcues_jax import chunks, extraction, journal, main, training
from depthcues_jax.tuning import steps

CHUNK_PASSES = 4


@contextlib.contextmanager
def watching(note):
  """Calls `note` with "pass" for each stored image, and "chunk" or "step" in probing or tuning."""
  each = extraction.Extractor.each

  def noted_each(*args):
    for features in each(*args):
      note("pass")
      yield features

  def noted(kind, function, *args):
    note(kind)
    return function(*args)

  with (
    mock.patch.object(chunks, "CHUNK_PASSES", CHUNK_PASSES),
    mock.patch.object(journal, "CHECKPOINT_SECONDS", 0),
    mock.patch.object(extraction.Extractor, "each", noted_each),
    mock.patch.object(training, "train_chunk", partial(noted, "chunk", training.train_chunk)),
    mock.patch.object(steps, "take_step", partial(noted, "step", steps.take_step)),
  ):
    yield


def start(folder, config, *flags, **variables):
  """`config` is as for `evaluate`, with comma strings for lists."""
  folder.mkdir(parents=True, exist_ok=True)
  config = {"backbone": "toys:backbone"} | config
  options = [f"--{'config.' * (k != 'workdir')}{k}={v}" for k, v in config.items()]
  return subprocess.Popen(
    [sys.executable, __file__, *options, *flags],
    cwd=folder,
    env=os.environ | {name: str(value) for name, value in variables.items()},
    stdout=subprocess.PIPE,
    stderr=subprocess.STDOUT,
    text=True,
  )


def finish(process, seconds=300):
  """Gives the exit code and all that was printed."""
  try:
    output, _ = process.communicate(timeout=seconds)
  finally:
    process.kill()
  return process.returncode, output


def free_address():
  with socket.create_server(("127.0.0.1", 0)) as free:
    return f"127.0.0.1:{free.getsockname()[1]}"


def two_hosts(root, job, second=None, **second_variables):
  """Each has two devices. Gives their exit codes and what they printed."""
  address = free_address()
  job = {"cache_dir": root / "cache", "workdir": root / "work"} | job
  processes = [
    start(
      root / f"host{host}",
      job | ((second or {}) if host else {}),
      *(f"--coordinator={address}", "--hosts=2", f"--host_id={host}"),
      JAX_NUM_CPU_DEVICES=2,
      JAX_COORDINATOR_BIND_ADDRESS=address,
      **(second_variables if host else {}),
    )
    for host in (0, 1)
  ]
  try:
    return tuple(zip(*map(finish, processes), strict=True))
  finally:
    for process in processes:
      process.kill()


def work_done(folder):
  return collections.Counter((folder / "work.log").read_text().split())


def _run():
  log, here = pathlib.Path("work.log").open("a", buffering=1), str(pathlib.Path.cwd())  # noqa: SIM115
  counts = collections.defaultdict(lambda: itertools.count(1))

  def note(kind):
    log.write(f"{kind}\n")
    place, _, number = os.environ.get("SIGNAL_AT", "").rpartition(":")
    reached = next(counts[kind])
    if place == f"{kind}:{reached}":
      os.kill(os.getpid(), int(number))
    if kind == "file" and os.environ.get("KILL_AT") == str(reached):
      delay = random.Random(reached).choice([0, 0.0005, 0.005])
      threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

  def audit(event, args):
    if event in ("open", "os.rename", "os.remove") and str(args[0]).startswith(here):
      note("file")

  sys.addaudithook(audit)
  with watching(note):
    main.run()


if __name__ == "__main__":
  _run()
