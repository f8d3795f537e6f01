"""Races contenders in turn, so that a machine's changing speed affects them alike."""

import contextlib
import dataclasses
import io
import pathlib
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import psutil
import torch

from depthcues_jax import hardware, numerics

TORCH_DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
OURS = "ours"
_ROUND_SECONDS = 3  # Slower rounds are repeated less often.

Work = Callable[[], Any]


class Timing(NamedTuple):
  seconds: float  # The median, for one unit of the work.
  peak_bytes: int  # The process's, with both frameworks and all that they hold.


def time_once(work: Work) -> Timing:
  process, finished, peaks = psutil.Process(), threading.Event(), [0]

  def watch() -> None:
    while not finished.wait(0.02):
      peaks.append(process.memory_info().rss)

  time.sleep(0.25)  # The last contender's threads spin for a while after their work.
  threading.Thread(target=watch, daemon=True).start()
  start = time.perf_counter()
  with contextlib.redirect_stderr(io.StringIO()):
    jax.block_until_ready(work())
  if TORCH_DEVICE == "cuda":
    torch.cuda.synchronize()
  seconds = time.perf_counter() - start
  finished.set()
  return Timing(seconds, max(process.memory_info().rss, *peaks))


@dataclasses.dataclass
class Session:
  """One run of the benchmark. It remembers what later sections build on."""

  folder: pathlib.Path
  rounds: int
  _remembered: dict[Any, Any] = dataclasses.field(default_factory=dict)

  def once(self, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function(self, *arguments)`, unless an earlier section has."""
    if (function, arguments) not in self._remembered:
      self._remembered[function, arguments] = function(self, *arguments)
    return self._remembered[function, arguments]

  def product_rate(self, dtype: str) -> float:
    return self.once(_product_rate, dtype)

  def race(self, contenders: Mapping[str, tuple[Work, int]]) -> dict[str, Timing]:
    """Each contender is some work, and the number of units in it."""
    rounds: list[list[Timing]] = []
    while len(rounds) <= self.rounds:  # The first only warms up.
      rounds.append([time_once(work) for work, _ in contenders.values()])
      if sum(each.seconds for timed in rounds[1:] for each in timed) > self.rounds * _ROUND_SECONDS:
        break
    timed = zip(contenders.items(), zip(*rounds[1:], strict=True), strict=True)
    return {
      name: Timing(
        statistics.median(each.seconds for each in runs) / units,
        max(each.peak_bytes for each in runs),
      )
      for (name, (_, units)), runs in timed
    }


def _product_rate(_: Session, dtype: str) -> float:
  """The best FLOP/s of a large square product, in either framework."""
  side = 8192 if hardware.on_accelerator() else 2048
  ours = jax.numpy.ones((side, side), dtype)
  theirs = torch.ones(side, side, dtype=getattr(torch, dtype), device=TORCH_DEVICE)
  multiply = jax.jit(lambda x: numerics.product("ij,jk->ik", x, x, dtype))
  with numerics.precision_for(dtype):
    products = (
      lambda: [multiply(ours) for _ in range(8)],
      lambda: [theirs @ theirs for _ in range(8)],
    ) * 3
    return 8 * 2 * side**3 / min(time_once(product).seconds for product in products)


def print_heading(title: str) -> None:
  print(f"\n| {title} | Ours | Fastest peer | Ratio | Product rate | Peak GB, ours / peer |")
  print("|---" * 6 + "|")


def print_row(name: str, timings: Mapping[str, Timing], floor: float | None = None) -> None:
  """`floor` is the time that our products alone would take at the machine's best rate."""
  ours, peer = timings[OURS], fastest_peer(timings)
  cells = (
    name,
    duration(ours.seconds),
    f"{duration(timings[peer].seconds)}, {peer}",
    f"{timings[peer].seconds / ours.seconds:.2f}",
    f"{floor / ours.seconds:.0%}" if floor else "",
    f"{ours.peak_bytes / 1e9:.1f} / {timings[peer].peak_bytes / 1e9:.1f}",
  )
  print(f"| {' | '.join(cells)} |", flush=True)


def fastest_peer(timings: Mapping[str, Timing]) -> str:
  return min(set(timings) - {OURS}, key=lambda name: timings[name].seconds)


def duration(seconds: float) -> str:
  units = {"days": 86_400, "h": 3_600, "s": 1}
  unit = next((name for name, length in units.items() if seconds >= length), "ms")
  return f"{seconds / units.get(unit, 1e-3):.3g} {unit}"
