"""Runs a backbone's experiments, concurrently where that keeps an accelerator busy."""

import collections
import contextlib
import dataclasses
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

from depthcues_jax import hardware, hosts
from depthcues_jax.hardware import MemoryBudget
from tfds_builders.errors import InputError

STAGES = ("records", "extraction", "training", "testing")


class CostMeter:
  """The decodes, forward passes and seconds of one experiment. Any thread may count."""

  def __init__(self) -> None:
    self.location: str | None = None
    self.seconds = dict.fromkeys(STAGES, 0.0)
    self._counts: collections.Counter[str] = collections.Counter()
    self._lock = threading.Lock()

  def add_counts(self, **increments: int) -> None:
    with self._lock:
      self._counts.update(increments)

  @contextlib.contextmanager
  def time_stage(self, stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    self.seconds[stage] += time.perf_counter() - start

  def gather_totals(self) -> dict[str, Any]:
    """Returns the counts of all hosts together, and this host's seconds."""
    counts = hosts.gather(lambda: dict(self._counts))
    return {
      "location": self.location,
      **{name: sum(x.get(name, 0) for x in counts) for name in ("decodes", "forward_passes")},
      "seconds": {stage: round(seconds, 3) for stage, seconds in self.seconds.items()},
    }


@dataclasses.dataclass(frozen=True)
class Context:
  """What an experiment shares with those that run beside it, and its own `cost`.

  Attributes:
    token_lock: Held while tokens are in memory, since the budget is for one task's.
    vector_lock: Held while vectors are extracted, so that one task's probes can start early.
    compiler: Threads that compile programs before their first use, if there are spare cores.
  """

  memory: MemoryBudget
  cost: CostMeter = dataclasses.field(default_factory=CostMeter)
  token_lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
  vector_lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
  cancelled: threading.Event = dataclasses.field(default_factory=threading.Event)
  compiler: futures.Executor | None = None

  def check_cancelled(self) -> None:
    if self.cancelled.is_set():
      raise futures.CancelledError

  def compile_ahead(self, compile_program: Callable[..., object], *arguments: Any) -> None:
    """A failure is ignored here, because the program's first call repeats it."""
    if self.compiler:
      self.compiler.submit(compile_program, *arguments)


def measure_memory_budget(limit_gb: float | None) -> MemoryBudget:
  """Of all hosts together. Each holds an equal part, so the smallest decides."""
  local_count = hosts.gather(socket.gethostname).count(socket.gethostname())
  by_host = hosts.gather(lambda: tuple(hardware.measure_memory_budget(limit_gb, local_count)))
  return MemoryBudget(*(min(sizes) * len(sizes) for sizes in zip(*by_host, strict=True)))


@contextlib.contextmanager
def explain_out_of_memory() -> Iterator[None]:
  """Names the settings that help. XLA and PyTorch have no error class of their own in common."""
  try:
    yield
  except Exception as error:  # JAX raises a ValueError from its fast path.
    if not re.search("RESOURCE_EXHAUSTED|out of memory|MemoryError", repr(error), re.IGNORECASE):
      raise
    cause = str(error).partition("\n")[0][:200] or type(error).__name__
    raise (hosts.SharedError if isinstance(error, hosts.SharedError) else InputError)(
      f"Out of memory ({cause}). Lower batch_size, the images per device in extraction, or"
      " memory_limit, the GB of tokens in memory. The same command then continues from here."
    ) from error


def run_experiments[Result](
  runs: Sequence[Callable[[Context], Result]], memory: MemoryBudget, *, may_overlap: bool = True
) -> Iterator[Result]:
  """Yields each run's result in order. The first failure cancels the others, and is raised.

  On an accelerator each run has a thread, so the device works for one while another decodes,
  compiles or saves. Several hosts must issue their collectives in one order, so they run in turn.
  """
  if not (may_overlap and hardware.on_accelerator()) or hosts.count() > 1:
    yield from (run(Context(memory)) for run in runs)
    return
  compiler = futures.ThreadPoolExecutor(max(hardware.core_count() // 2, 1))
  shared, pool = Context(memory, compiler=compiler), futures.ThreadPoolExecutor(len(runs) or 1)
  failures: list[BaseException] = []

  def run_or_cancel(run: Callable[[Context], Result]) -> Result:
    try:
      return run(dataclasses.replace(shared, cost=CostMeter()))
    except BaseException as error:
      failures.append(error)
      shared.cancelled.set()
      raise

  try:
    pending = [pool.submit(run_or_cancel, run) for run in runs]
    yield from (future.result() for future in pending if not future.exception())
    if failures:
      raise failures[0]
  finally:
    shared.cancelled.set()
    pool.shutdown()
    compiler.shutdown(cancel_futures=True)
