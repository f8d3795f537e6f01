"""Digests that identify weights, programs and data."""

import functools
import hashlib
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core
import numpy as np


def digest(*parts: Any) -> str:
  """Hashes trees of arrays and plain values, structure included."""
  state = hashlib.sha256()
  for path, leaf in jax.tree.leaves_with_path(parts):
    state.update(jax.tree_util.keystr(path).encode())
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
      leaf = jax.random.key_data(leaf)
    if hasattr(leaf, "__array__"):  # An array's repr leaves out most of its values.
      leaf = np.asarray(leaf)
      state.update(f"{leaf.dtype}{leaf.shape}".encode())
      state.update(np.ravel(leaf).view(np.uint8).data)
    else:
      state.update(repr(leaf).encode())
  return state.hexdigest()[:24]


@functools.cache
def hash_sources(*paths: str | pathlib.Path) -> str:
  """Hashes the text of source files, but not their paths, which differ between installations."""
  return digest([pathlib.Path(path).read_text("utf-8") for path in paths])


def program_digest(traced: jax.stages.Traced, sample_output: Callable[[], Any]) -> str:
  """Hashes what a traced function computes, with all the arrays that it closes over.

  A function that calls back into Python cannot be read, so `sample_output()` stands for that part.
  """
  jaxprs = list(_nested(traced.jaxpr))
  equations = [equation for jaxpr in jaxprs for equation in jaxpr.eqns]
  # JAX passes large constants as hidden arguments, so the text alone would miss them.
  constants = [getattr(jaxpr, "consts", []) for jaxpr in jaxprs]
  atoms = (atom for equation in equations for atom in equation.invars)
  literals = [atom.val for atom in atoms if isinstance(atom, jax.extend.core.Literal)]
  opaque = any("callback" in each.primitive.name and each.outvars for each in equations)
  return digest(traced.lower().as_text(), constants, literals, opaque and sample_output())


def _nested(jaxpr: Any) -> Iterator[Any]:
  """A jaxpr and all those within it, each with its constants if it is closed."""
  yield jaxpr
  for equation in jaxpr.eqns:
    for value in equation.params.values():
      for inner in value if isinstance(value, tuple) else [value]:
        if hasattr(inner, "eqns"):
          yield from _nested(inner)
