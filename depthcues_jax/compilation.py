"""How programs are compiled, and kept on disk for later runs."""

import contextlib
import functools
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

# For inference. Training steps move less memory with the defaults, which fuse their casts.
GPU_OPTIONS = {
  # cuBLASLt absorbs biases, activations and residual additions, and needs little autotuning.
  "xla_gpu_enable_triton_gemm": False,
  # Merging the matmuls of queries and keys would add a pass to separate their outputs.
  "xla_gpu_dot_merger_threshold_mb": 0,
}


class Program:
  """`jax.jit`, with `GPU_OPTIONS` on a GPU. Asking for the backend at import would start it."""

  def __init__(self, function: Callable[..., Any], **options: Any) -> None:
    functools.update_wrapper(self, function)
    self._create_jitted = functools.partial(jax.jit, function, **options)

  @functools.cached_property
  def jitted(self) -> Any:
    is_gpu = jax.default_backend() == "gpu"
    return self._create_jitted(compiler_options=GPU_OPTIONS if is_gpu else None)

  def __call__(self, *arguments: Any) -> Any:
    return self.jitted(*arguments)

  def compile(self, *arguments: Any) -> None:
    """Fills JAX's cache for a later call. Arrays may be abstract."""
    self.jitted.lower(*arguments).compile()


@contextlib.contextmanager
def cached_in(cache_dir: pathlib.Path) -> Iterator[None]:
  """Leaves JAX as it found it, and a cache that the user has set up alone."""
  chosen = {
    "jax_compilation_cache_dir": str(cache_dir / "compiled"),
    "jax_persistent_cache_min_compile_time_secs": 0.1,
  }
  before = {name: jax.config.values[name] for name in chosen}
  _configure(before if before["jax_compilation_cache_dir"] else chosen)
  try:
    yield
  finally:
    _configure(before)


def _configure(options: dict[str, object]) -> None:
  for name, value in options.items():
    jax.config.update(name, value)
  compilation_cache.reset_cache()
