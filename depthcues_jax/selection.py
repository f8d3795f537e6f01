"""A batch of rows that has not been copied out of its table."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh


class Selection(NamedTuple):
  """`table[lookup]`. With a `mesh`, the table is sharded by rows over its devices."""

  table: jax.Array
  lookup: Any
  mesh: Mesh | None = None

  @classmethod
  def of(cls, rows: "jax.Array | Selection") -> "Selection":
    return rows if isinstance(rows, cls) else cls(jnp.asarray(rows), jnp.arange(len(rows)))

  def take(self) -> jax.Array:
    return self.table.at[self.lookup].get(mode="promise_in_bounds")
