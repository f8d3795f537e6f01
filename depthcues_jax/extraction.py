"""The compiled programs from pixels or hidden states to features, and the loop that runs them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from depthcues_jax import compilation, hardware
from depthcues_jax.augmentation import Augmentation
from depthcues_jax.backbones.architecture import HiddenState
from depthcues_jax.backbones.backbone import Backbone, forward
from depthcues_jax.data import Split
from depthcues_jax.execution import Context
from depthcues_jax.hashing import digest
from depthcues_jax.image_loading import ImageLoader, Pass
from depthcues_jax.preprocessing import Preprocessing
from depthcues_jax.readouts import Readout
from depthcues_jax.workload import Workload
from tfds_builders.errors import InputError

# Part of every cache key. Raise it when decoding, a readout or the stored layout changes.
FEATURE_VERSION = 3
# Pixels in each device's share of a batch. A CPU is fastest when activations stay in its cache.
_CPU_PIXELS, _ACCELERATOR_PIXELS = 518**2, 32 * 518**2

Features = dict[int, dict[str, np.ndarray]]  # By layer and the readout's names: one pass's rows.


class Extracted(NamedTuple):
  """A batch of passes, and what they left on the devices. The last batch ends in padding."""

  passes: Sequence[Pass]
  features: dict[int, dict[str, Any]]  # {layer: {name: [B, slots, ...]}}
  depth: jax.Array | None  # The targets of augmented passes, which follow their crops.


def get_default_batch_size(size: int) -> int:
  """On one device. A power of two, so that a few batches make a whole number of training steps."""
  pixels, max_size = (_ACCELERATOR_PIXELS, 128) if hardware.on_accelerator() else (_CPU_PIXELS, 8)
  return 1 << (min(max(pixels // size**2, 1), max_size).bit_length() - 1)


@dataclasses.dataclass(frozen=True)
class _Network:
  """Everything that a compiled backbone depends on, other than its layers and arguments."""

  apply: Any
  preprocessing: Preprocessing
  dtype: str
  mesh: Mesh

  def normalise(self, batch: Mapping[str, Any]) -> jax.Array:
    pixels = batch["pixels"]
    if "augmentation" in batch:
      pixels = jax.vmap(Augmentation.apply_to_pixels)(batch["augmentation"], pixels)
    return self.preprocessing.normalise(pixels)


def _check_finite(arrays: Any) -> jax.Array:
  """Returns a flag for each image."""
  finite = [jnp.isfinite(x).reshape(len(x), -1).all(axis=1) for x in jax.tree.leaves(arrays)]
  return jnp.stack(finite).all(axis=0)


@functools.partial(compilation.Program, static_argnums=(0, 1))
def _compute_grids(network: _Network, layers: tuple[int, ...], params: Any, batch: Any) -> Any:
  """It excludes the readout, so that all tasks share one compiled backbone."""

  def compute_shard(batch: Any) -> Any:
    return forward(network.apply, layers, network.dtype, params, network.normalise(batch))

  return hardware.map_shards(compute_shard, network.mesh)(batch)


@functools.partial(compilation.Program, static_argnums=(0, 1, 2, 3))
def _apply_readout(
  readout: Readout, dtype: str, mesh: Mesh, has_slots: bool, grids: Any, queries: Any
) -> tuple[Any, jax.Array]:
  """Returns {layer: {name: [B, slots, ...]}}, or without the one slot, and the finite flags."""

  def read_shard(grids: Any, queries: Any) -> tuple[Any, jax.Array]:
    features = {k: readout.read(grid, queries, dtype) for k, grid in grids.items()}
    features = features if has_slots else jax.tree.map(lambda x: x[:, 0], features)
    # Padding is not checked, and pooling may multiply its tokens by zero.
    sanitised = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), features)
    return sanitised, _check_finite(features)

  return hardware.map_shards(read_shard, mesh)(grids, queries)


@functools.partial(compilation.Program, static_argnums=(0, 1, 2, 3))
def _advance(
  network: _Network, readout: Readout, start: int | None, stop: int, params: Any, batch: Any
) -> tuple[Any, jax.Array]:
  """From pixels, or from the tokens and the carry of layer `start`, to those of layer `stop`."""

  def advance_shard(batch: Any) -> tuple[Any, jax.Array]:
    if start is None:
      inputs: Any = network.normalise(batch)
    else:
      shape = network.apply.get_state_shapes(network.preprocessing.size)[start].grid.shape[1:]
      inputs = HiddenState(start, batch.pop("tokens").reshape(-1, *shape), batch)
    state = network.apply.advance(params, inputs, stop)
    tokens = readout.read(state.grid, {}, network.dtype)["tokens"][:, 0]
    return (tokens, state.carry), _check_finite(tokens)

  return hardware.map_shards(advance_shard, network.mesh)(batch)


class Extractor:
  """One backbone and one readout, ready to run on all of this host's devices."""

  DECODES_IMAGES: ClassVar[bool] = True

  def __init__(
    self, workload: Workload, slot_count: int, device_batch_size: int | None, context: Context
  ) -> None:
    """`slot_count` is the most instances that any image has."""
    self.backbone: Backbone = workload.backbone
    self.readout, self.dtype, self.context = workload.readout, workload.dtype, context
    self.has_pass_per_instance = workload.has_pass_per_instance
    self.mesh, preprocessing = hardware.device_mesh(), self.backbone.preprocessing
    device_batch_size = device_batch_size or get_default_batch_size(preprocessing.size)
    self.batch_size = self.mesh.size * device_batch_size
    # Rounded up, so that tasks share the compiled readout.
    self._slot_count = 1 if self.has_pass_per_instance else 1 << (slot_count - 1).bit_length()
    self._workload = workload
    self._network = _Network(self.backbone.keyed_apply, preprocessing, self.dtype, self.mesh)

  def cache_key(self, split: Split) -> str:
    """Covers all that changes a layer's features, and nothing else: not labels, nor protocol."""
    model = self.backbone
    return digest(
      FEATURE_VERSION,
      (model.weights_digest, model.program_digest, model.preprocessing, self.dtype),
      (self.readout, split.digest, split.views),
    )

  def each(
    self, split: Split, passes: Sequence[Pass], layers: tuple[int, ...]
  ) -> Iterator[Features]:
    """Makes the passes, each for all the layers at once, and gives their rows on the host."""

    def get_rows(values: np.ndarray, count: int) -> np.ndarray:
      return values[:count] if len(values) >= count else values.repeat(count, axis=0)

    for batch in self.stream(split, passes, layers, on_host=True):
      for index, each in enumerate(batch.passes):
        yield {
          layer: {name: get_rows(x[index], len(each.rows)) for name, x in arrays.items()}
          for layer, arrays in batch.features.items()
        }

  def stream(
    self, split: Split, passes: Sequence[Pass], layers: tuple[int, ...], *, on_host: bool = False
  ) -> Iterator[Extracted]:
    """Makes the passes a little ahead of their use."""

    def extract_batch(_: int, batch_passes: Sequence[Pass], batch: Any) -> tuple[Extracted, Any]:
      outputs = self._compute_features(layers, batch, has_slots=True)
      features, finite = (jax.device_get if on_host else jax.block_until_ready)(outputs)
      if on_host:  # Before anything is stored.
        self._raise_unless_finite(split, batch_passes, finite)
      return Extracted(batch_passes, features, batch.get("depth")), finite

    return self.map_batches(extract_batch, split, passes, self.load_batches(split, passes, layers))

  def load_batches(
    self, split: Split, passes: Sequence[Pass], layers: tuple[int, ...]
  ) -> Iterator[dict[str, Any]]:
    preprocessing = self.backbone.preprocessing
    grids = {grid.shape[1:3] for grid in self.backbone.grid_shapes(layers).values()}

    compute_queries = functools.partial(
      self.readout.queries, grids=grids, size=preprocessing.size, slots=self._slot_count
    )
    loader = ImageLoader(
      preprocessing, compute_queries, self.mesh, self.batch_size, self.context.cost
    )
    return loader.load_batches(split, passes)

  def map_batches[Result](
    self,
    process: Callable[[int, Sequence[Pass], Any], tuple[Result, Any]],
    split: Split,
    passes: Sequence[Pass],
    batches: Iterable[Any],
  ) -> Iterator[Result]:
    """The extraction loop. `process` takes a batch's index, passes and arrays, on a worker thread.

    It also returns the batch's finite flags, which stay on the devices until the end.
    """

    def process_batch(index: int, batch_passes: Sequence[Pass], batch: Any) -> tuple[Result, Any]:
      self.context.check_cancelled()
      self.context.cost.add_counts(forward_passes=len(batch_passes) * ("pixels" in batch))
      return process(index, batch_passes, batch)

    items = zip(itertools.count(), itertools.batched(passes, self.batch_size), batches)
    flags = []
    for result, finite in hardware.map_ahead(
      lambda item: process_batch(*item), items, hardware.overlapping_batches()
    ):
      flags.append(finite)
      yield result
    self._raise_unless_finite(split, passes, np.ravel(jax.device_get(flags)))

  def compute_tokens(self, layers: tuple[int, ...], batch: Any) -> tuple[dict[int, Any], jax.Array]:
    """From a batch of pixels to {layer: [B, ...]}, and the finite flags."""
    features, finite = self._compute_features(layers, batch, has_slots=False)
    return {layer: arrays["tokens"] for layer, arrays in features.items()}, finite

  def advance_batch(
    self, start: int | None, stop: int, batch: Any
  ) -> tuple[dict[Any, Any], jax.Array]:
    """Returns the tokens under the key `stop` and the carry by name, and the finite flags."""
    inputs = batch if start is not None else {"pixels": batch["pixels"]}
    (tokens, carry), finite = _advance(
      self._network, self.readout, start, stop, self._params, inputs
    )
    return {stop: tokens, **carry}, finite

  def compile_grids(self, layers: tuple[int, ...]) -> None:
    batch = self._get_abstract_batch(self._workload.get_carry_rows(layers[0], "pixels"))
    _compute_grids.compile(self._network, layers, self._params, batch)

  def compile_advance(self, start: int | None, stop: int) -> None:
    if start is None:
      rows = self._workload.get_carry_rows(stop, "pixels")
    else:
      rows = self._workload.get_carry_rows(start, "hidden state")
      rows = rows | {"tokens": self._workload.token_rows[start]}
    batch = self._get_abstract_batch(rows)
    _advance.compile(self._network, self.readout, start, stop, self._params, batch)

  @functools.cached_property
  def _params(self) -> Any:
    return jax.device_put(self.backbone.params, hardware.replicated(self.mesh))

  def _get_abstract_batch(self, rows: Mapping[str, jax.ShapeDtypeStruct]) -> Any:
    sharding = hardware.split_by_rows(self.mesh)
    return {
      name: jax.ShapeDtypeStruct((self.batch_size, *row.shape), row.dtype, sharding=sharding)
      for name, row in rows.items()
    }

  def _compute_features(self, layers: tuple[int, ...], batch: Any, *, has_slots: bool) -> Any:
    inputs = {key: batch[key] for key in ("pixels", "augmentation") if key in batch}
    grids = _compute_grids(self._network, layers, self._params, inputs)
    queries = batch.get("queries", {})
    return _apply_readout(self.readout, self.dtype, self.mesh, has_slots, grids, queries)

  def _raise_unless_finite(self, split: Split, passes: Sequence[Pass], finite: np.ndarray) -> None:
    if not finite[: len(passes)].all():
      name = split.images[split.positions[passes[int(finite.argmin())].record][0]]
      raise InputError(f"{self.backbone.name} gives features that are not finite for {name}.")
