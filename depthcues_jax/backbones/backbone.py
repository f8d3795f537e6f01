"""The record that describes a frozen model, built in or a user's own."""

import dataclasses
import functools
import inspect
import pathlib
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from depthcues_jax.backbones.architecture import Architecture, Forward, check_image_size
from depthcues_jax.backbones.pytorch import Features, TorchForward, call_module, share_gpu
from depthcues_jax.backbones.tracing import Apply, KeyedApply, create_user_forward, forward
from depthcues_jax.hashing import digest, hash_sources, program_digest
from depthcues_jax.numerics import resolve_dtype
from depthcues_jax.preprocessing import Preprocessing
from tfds_builders.errors import InputError, unknown

LAYER_CHOICES = ("search", "published", "last")
_PACKAGE = pathlib.Path(__file__).parents[1]
# With the module of its `apply`, all the code that a built-in model's features depend on.
_SOURCE_FILES = (
  *sorted(_PACKAGE.glob("backbones/*.py")),
  _PACKAGE / "numerics.py",
  _PACKAGE / "resampling.py",
)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Backbone:
  """A frozen model that turns images into feature grids.

  Attributes:
    name: What results call it.
    apply: A pure function of `params`, normalised images [B, H, W, 3] and a tuple of layers,
      giving {layer: [B, h, w, C]}. An image's features must not depend on the rest of its batch.
    params: A tree of arrays.
    layers: The candidates of the layer search.
    preprocessing: How images are resized and normalised.
    size_step: What an image's size must be a multiple of, such as the patch size.
    depth: If given, every layer below it can be asked for, not only the candidates.
    published_layers: The authors' choice of layer for each task.
    tuning_recipe: The default one, if the model can be fine-tuned.
    released_batch_sizes: Training batch sizes that replace the tasks' under protocol=released.
    dtype: The dtype of `apply`'s products, if it fixes one. "auto" is as in `load_backbone`.
    source: The checkpoint of a built-in model.
    protocol_size: The input size of a complete result. By default, `preprocessing.size`.
  """

  name: str
  apply: Apply
  params: Any = dataclasses.field(repr=False)
  layers: Sequence[int]
  preprocessing: Preprocessing = dataclasses.field(default_factory=Preprocessing)
  size_step: int = 1
  depth: int | None = None
  published_layers: Mapping[str, int] = dataclasses.field(default_factory=dict)
  tuning_recipe: str | None = None
  dtype: str | None = None
  source: str | None = None
  protocol_size: int | None = None
  released_batch_sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)

  def __post_init__(self) -> None:
    if not self.name:
      raise InputError("A Backbone needs a name.")
    object.__setattr__(self, "layers", _layer_numbers(self.layers))
    check_image_size(self.preprocessing.size, self.size_step)
    if self.dtype is not None:
      object.__setattr__(self, "dtype", _resolve_any_dtype(self.dtype))
    object.__setattr__(self, "protocol_size", self.protocol_size or self.preprocessing.size)
    if not isinstance(self.apply, Hashable):  # JAX finds compiled programs by hash.
      object.__setattr__(self, "apply", functools.partial(self.apply))

  def __getstate__(self) -> dict[str, Any]:
    """Leaves out the cached properties, as a jitted closure cannot be pickled."""
    return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

  @classmethod
  def from_torch(
    cls, module: Any, *, features: Features = call_module, **fields: Any
  ) -> "Backbone":
    """Wraps a PyTorch module, which runs in evaluation mode, and on the GPU if there is one.

    Args:
      module: A `torch.nn.Module`. Its parameters and buffers identify the features.
      features: A function of the module, normalised images [B, 3, H, W] and a tuple of layers.
        It gives grids [B, C, h, w]: a dict by layer, a list of every layer, or one grid, which
        is layer 0. By default it calls the module on the images.
      **fields: `name`, `layers`, and any other attribute except `apply` and `params`. `dtype`
        is "float32" by default. With "bfloat16", the module runs under autocast.
    """
    if not hasattr(module, "named_parameters"):
      raise InputError(f"from_torch takes a torch.nn.Module, not a {type(module).__name__}.")
    share_gpu()  # Resolving "auto" starts JAX.
    dtype = _resolve_any_dtype(fields.pop("dtype", None) or "float32")
    apply = TorchForward(lambda _: module, features, dtype)
    return cls(apply=apply, params=None, dtype=dtype, **fields)

  def __call__(self, images: Any, layers: Sequence[int] | None = None) -> dict[int, jax.Array]:
    """Turns normalised images [B, H, W, 3] into {layer: [B, h, w, C]}."""
    images = jnp.asarray(images)
    if images.ndim != 4 or images.shape[-1] != 3 or not jnp.issubdtype(images.dtype, jnp.floating):
      raise InputError(
        f"Expected normalised floats [B, H, W, 3], but got {images.dtype} {list(images.shape)}."
      )
    chosen = self.select_layers("search" if layers is None else layers)
    grids = self._forward(self.apply, chosen, self.dtype or "float32", self.params, images)
    if isinstance(self.apply, Forward):  # On an accelerator, a ViT's activations may be bfloat16.
      return {layer: grid.astype(jnp.float32) for layer, grid in grids.items()}
    return grids

  @property
  def is_built_in(self) -> bool:
    """Whether `apply` is a baseline's, or this package's function of a built-in architecture."""
    has_spec = isinstance(getattr(self.apply, "spec", None), Architecture)
    is_ours = type(self.apply).__module__.startswith("depthcues_jax.")
    return self.source == "baseline" or (has_spec and is_ours)

  @functools.cached_property
  def keyed_apply(self) -> Apply:
    """`apply` as a static argument of `jax.jit`: equal only if the traced program is too."""
    if self.is_built_in or isinstance(self.apply, TorchForward):
      return self.apply
    return KeyedApply(self.apply, self.program_digest)

  @functools.cached_property
  def _forward(self) -> Any:
    """`forward`, with a trace cache for this record alone unless the model is built in."""
    return forward if self.is_built_in else create_user_forward()

  @property
  def is_resumable(self) -> bool:
    """Whether it can continue from a hidden state."""
    return isinstance(self.apply, Forward) and self.apply.is_resumable

  @property
  def all_layers(self) -> tuple[int, ...]:
    return tuple(range(self.depth) if self.depth else self.layers)

  def select_layers(self, choice: str | Sequence[int], task: str = "") -> tuple[int, ...]:
    """Turns numbers or one of `LAYER_CHOICES` into valid layers, the shallowest first."""
    if isinstance(choice, str) and choice in LAYER_CHOICES:
      if choice == "published" and task not in self.published_layers:
        raise InputError(f"{self.name} has no published layers. Use layers=search, or numbers.")
      named = {"search": self.layers, "last": self.all_layers[-1:]}
      choice = named.get(choice) or [self.published_layers[task]]
    layers = _layer_numbers(choice)
    for layer in layers:
      if layer not in self.all_layers:
        raise unknown(f"{self.name} layer", layer, self.all_layers)
    return layers

  def at_size(self, image_size: int | None) -> "Backbone":
    """The same model with another input size, if one is given."""
    # Always a new record, so that digests are taken afresh if the weights have been changed.
    size = image_size or self.preprocessing.size
    preprocessing = dataclasses.replace(self.preprocessing, size=size)
    return dataclasses.replace(self, preprocessing=preprocessing)

  def under(self, protocol: str) -> "Backbone":
    """The model as a protocol reads it. Only MAE's layers differ, and "standard" is the default."""
    if not isinstance(self.apply, Forward):
      return self
    apply = dataclasses.replace(self.apply, spec=self.apply.spec.under(protocol))
    return self if apply == self.apply else dataclasses.replace(self, apply=apply)

  @functools.cached_property
  def weights_digest(self) -> str:
    if isinstance(self.apply, TorchForward):
      return digest(self.apply.weights(self.preprocessing.size))
    return digest(self.params)

  @property
  def code_digest(self) -> str:
    """Identifies the code behind a result."""
    # Lowered code changes with JAX's version, which must not orphan a built-in model's results.
    return digest(self.apply) if isinstance(self.apply, Forward) else self.program_digest

  @functools.cached_property
  def program_digest(self) -> str:
    """Identifies the code behind cached features and checkpoints."""
    if self.is_built_in:  # Its lowered program would differ by device and by JAX's version.
      description = self.name if self.source == "baseline" else self.apply
      module_file = inspect.getfile(sys.modules[self.apply.__module__])
      return digest(description, hash_sources(*_SOURCE_FILES, module_file))

    def sample_output() -> Any:
      size = self.preprocessing.size
      return self(np.random.default_rng(0).random((1, size, size, 3), np.float32), self.all_layers)

    return program_digest(self._trace(self.all_layers), sample_output)

  def grid_shapes(self, layers: tuple[int, ...]) -> dict[int, jax.ShapeDtypeStruct]:
    """The shape of one image's features at each layer, found without computing them."""
    if isinstance(self.apply, Forward) and self.is_resumable:  # One trace serves any layers.
      states: Any = self.apply.get_state_shapes(self.preprocessing.size)
      return {layer: states[layer].grid for layer in layers}
    return self._trace(layers).out_info

  def _trace(self, layers: tuple[int, ...]) -> Any:
    size = self.preprocessing.size
    images = jax.ShapeDtypeStruct((1, size, size, 3), jnp.float32)
    return self._forward.trace(self.apply, layers, "float32", self.params, images)


def _resolve_any_dtype(dtype: Any) -> str:
  return resolve_dtype(dtype if isinstance(dtype, str) else jnp.dtype(dtype).name)


def _layer_numbers(layers: Any) -> tuple[int, ...]:
  numbers = np.ravel(layers)
  if not numbers.size or numbers.dtype.kind not in "iu":
    raise InputError(f"Expected one or more layer numbers, but got {layers!r}.")
  return tuple(np.unique(numbers).tolist())
