"""The device of the PyTorch job: its dtype, its memory, its timer and its CUDA graphs."""

import collections
import contextlib
import gc
import time
from collections.abc import Callable, Iterator

import psutil
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
_ACTIVATION_BYTES = 6e9
_WARM_UP_CALL_COUNT = 3 if ON_GPU else 1


def initialise_device() -> str:
  """Returns the device's name."""
  if not ON_GPU:
    return "cpu"
  torch.backends.cudnn.benchmark = True
  # The default stream cannot be captured. One other stream for all work needs no synchronisation.
  torch.cuda.set_stream(torch.cuda.Stream())
  return torch.cuda.get_device_name()


def create_autocast() -> torch.autocast:
  # A CUDA graph must cast the current weights in each replay, so the casts are not cached.
  return torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU, cache_enabled=False)


def get_feature_budget() -> float:
  """Returns the bytes of device memory that features may occupy."""
  if ON_GPU:
    return torch.cuda.mem_get_info()[0] - _ACTIVATION_BYTES
  return psutil.virtual_memory().available / 2


def release_memory() -> None:
  """Frees cached GPU blocks, which small tensors would otherwise split and keep reserved."""
  if ON_GPU:
    gc.collect()
    torch.cuda.empty_cache()


class StageTimer:
  """Sums seconds by stage. The seconds of a nested stage count only for that stage."""

  def __init__(self) -> None:
    self.seconds: dict[str, float] = collections.defaultdict(float)
    self._active_stages: list[str] = []
    self._last_time = time.perf_counter()

  @contextlib.contextmanager
  def measure_stage(self, stage: str) -> Iterator[None]:
    self._record_elapsed_time()
    self._active_stages.append(stage)
    yield
    self._record_elapsed_time()
    self._active_stages.pop()

  def _record_elapsed_time(self) -> None:
    if ON_GPU:
      torch.cuda.synchronize()
    current_time = time.perf_counter()
    if self._active_stages:
      self.seconds[self._active_stages[-1]] += current_time - self._last_time
    self._last_time = current_time


class GraphedStep:
  """Runs `step(rows)` for `rows` of one shape: on a GPU, as a CUDA graph after its warm-up.

  The warm-up calls are real steps. They and the capture are timed as compilation.
  """

  def __init__(self, step: Callable[[torch.Tensor], None], timer: StageTimer) -> None:
    self._step, self._timer, self._call_count = step, timer, 0
    self._graph: torch.cuda.CUDAGraph | None = None

  def __call__(self, rows: torch.Tensor) -> None:
    self._call_count += 1
    if self._graph is not None:
      self._static_rows.copy_(rows)
      self._graph.replay()
    elif self._call_count > _WARM_UP_CALL_COUNT:
      self._step(rows)
    else:
      with self._timer.measure_stage("compilation"):
        self._static_rows: torch.Tensor = rows.clone()
        self._step(self._static_rows)
        if ON_GPU and self._call_count == _WARM_UP_CALL_COUNT:
          self._capture_graph()

  def _capture_graph(self) -> None:
    """Records the kernels of one step without running them."""
    self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    # In the default mode, a CUDA call in the DataLoader's pinning thread would fail the capture.
    with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
      self._step(self._static_rows)
