"""The sizes of one task's features for one backbone, from shapes and annotations alone."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from depthcues_jax.backbones import Backbone
from depthcues_jax.data import Split
from depthcues_jax.readouts import Readout

# What the next candidate layer is computed from.
Source = Literal["hidden state", "pixels", "files"]
Rows = dict[str, jax.ShapeDtypeStruct]  # By name, the shape of one row of each array.


class SplitSize(NamedTuple):
  image_count: int
  example_count: int
  view_count: int

  @classmethod
  def from_positions(cls, positions: Collection[Sequence[int]], view_count: int) -> "SplitSize":
    return cls(len(positions), sum(map(len, positions)), view_count)


def measure_splits(splits: Mapping[str, Split]) -> dict[str, SplitSize]:
  return {k: SplitSize.from_positions(x.positions, len(x.views)) for k, x in splits.items()}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Workload:
  """All that the planner needs. The backbone need not have its weights.

  Attributes:
    name: What messages call it.
    sizes: Of the splits whose features can be kept.
    consumer: "search" reads one layer at a time, and "joint search" all of them in every epoch.
      "tuning" reads any row from any host, and "caller" needs every layer on the host.
    unstored_passes: Those of an augmented split, whose features cannot be kept.
    recomputed_passes: Those that the kept splits take if nothing is kept after all.
    is_cheap_to_recompute: Whether that costs less than storing them.
  """

  name: str
  backbone: Backbone
  readout: Readout
  dtype: str
  layers: tuple[int, ...]
  sizes: Mapping[str, SplitSize]
  consumer: Literal["search", "joint search", "tuning", "caller"]
  unstored_passes: int = 0
  recomputed_passes: int = 0
  is_cheap_to_recompute: bool = False

  @property
  def has_pass_per_instance(self) -> bool:
    """Whether tokens depend on an instance's masks, so that an image has no single row."""
    return self.readout.bulky and bool(getattr(self.readout, "colours", 0))

  @property
  def image_count(self) -> int:
    return sum(size.image_count for size in self.sizes.values())

  @property
  def row_count(self) -> int:
    return sum(size.example_count * size.view_count for size in self.sizes.values())

  @property
  def pass_count(self) -> int:
    if self.has_pass_per_instance:
      return self.row_count
    return sum(size.image_count * size.view_count for size in self.sizes.values())

  @functools.cached_property
  def feature_rows(self) -> dict[int, Rows]:
    """What the readout keeps for one instance, by layer."""

    def read_grid(grid: Any) -> Any:
      queries = self.readout.queries([{}], [grid.shape[1:3]], self.backbone.preprocessing.size, 1)
      batch = jax.tree.map(jnp.asarray, queries)
      return {name: x[0, 0] for name, x in self.readout.read(grid, batch, self.dtype).items()}

    grids = self.backbone.grid_shapes(self.layers)
    return {layer: _strip(jax.eval_shape(read_grid, grid)) for layer, grid in grids.items()}

  @property
  def token_rows(self) -> dict[int, jax.ShapeDtypeStruct]:
    return {layer: rows["tokens"] for layer, rows in self.feature_rows.items()}

  @property
  def layer_bytes(self) -> list[int]:
    return [self.row_count * count_bytes(rows) for rows in self.feature_rows.values()]

  def get_carry_rows(self, layer: int, source: Source) -> Rows:
    """What an image needs, beside its tokens at `layer`, to reach the next candidate."""
    preprocessing, apply = self.backbone.preprocessing, self.backbone.apply
    if source == "pixels":
      dtype = "float32" if preprocessing.resize == "opencv_cubic" else "uint8"
      return {"pixels": jax.ShapeDtypeStruct((preprocessing.size, preprocessing.size, 3), dtype)}
    if source == "files" or layer == self.layers[-1]:
      return {}
    carry = apply.get_state_shapes(preprocessing.size)[layer].carry  # type: ignore[attr-defined]
    return {name: jax.ShapeDtypeStruct(x.shape[1:], self.dtype) for name, x in carry.items()}


def _strip(rows: Rows) -> Rows:
  """Drops any sharding, so that rows compare by shape and dtype."""
  return {name: jax.ShapeDtypeStruct(row.shape, row.dtype) for name, row in rows.items()}


def count_bytes(shapes: Any) -> int:
  return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(shapes))
