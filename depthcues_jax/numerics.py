"""Arithmetic that backbones and probes share, with the precision spelt out."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp

from tfds_builders.errors import unknown

DTYPES = ("auto", "float32", "bfloat16")


def resolve_dtype(name: str) -> str:
  """Turns "auto" into bfloat16 on accelerators, and into float32 on CPUs."""
  if name not in DTYPES:
    raise unknown("dtype", name, DTYPES)
  if name != "auto":
    return name
  return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def precision_for(dtype: Any) -> contextlib.AbstractContextManager[Any]:
  """Makes float32 mean float32: by default, GPUs and TPUs round the inputs of a product."""
  return jax.default_matmul_precision("highest" if jnp.dtype(dtype) == jnp.float32 else "default")


def product(subscripts: str, left: jax.Array, right: jax.Array, dtype: Any) -> jax.Array:
  """An einsum of inputs rounded to `dtype`, accumulated and returned in float32."""
  return jnp.einsum(
    subscripts, left.astype(dtype), right.astype(dtype), preferred_element_type=jnp.float32
  )


def round_to(x: jax.Array, dtype: Any) -> jax.Array:
  """Rounds to the precision of `dtype`, and keeps the dtype of `x`. XLA may elide two casts."""
  info = jnp.finfo(dtype)
  return x if x.dtype == dtype else jax.lax.reduce_precision(x, info.nexp, info.nmant)


def gelu(x: jax.Array) -> jax.Array:
  """The exact GELU. `jax.nn.gelu` goes through erfc, which takes over twice as long on a CPU."""
  return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))
