"""A built-in architecture, and where its weights come from."""

import dataclasses
from collections.abc import Mapping

import jax

from depthcues_jax.backbones import files, weights
from depthcues_jax.backbones.architecture import Architecture, Forward, make_parameters, untrained
from depthcues_jax.backbones.backbone import Backbone
from depthcues_jax.backbones.tensors import read_tensors
from depthcues_jax.backbones.vit import is_plain_vit
from depthcues_jax.numerics import resolve_dtype
from depthcues_jax.preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True)
class Checkpoint:
  """Where a model's weights are, and all that is known of it before they are loaded.

  Attributes:
    location: A folder, a hub id or a URL. With None, the weights are random.
    licence: That of the weights.
    tuning_recipe: The default one, if the model is a plain ViT.
    released_batch_sizes: The authors' training batch size, for tasks where it is not the usual one.
  """

  location: str | None
  spec: Architecture
  preprocessing: Preprocessing
  licence: str = ""
  published_layers: Mapping[str, int] = dataclasses.field(default_factory=dict)
  tuning_recipe: str = "dinov2"
  released_batch_sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)

  def outline(self, name: str, image_size: int | None, dtype: str) -> Backbone:
    """The backbone with only the shapes of its weights, which is enough to check a config."""
    size = self.preprocessing.size if image_size is None else image_size
    return Backbone(
      name=name,
      apply=Forward(self.spec, resolve_dtype(dtype)),
      params=make_parameters(self.spec, lambda _, shape: jax.ShapeDtypeStruct(shape, "float32")),
      layers=self.spec.candidates,
      preprocessing=dataclasses.replace(self.preprocessing, size=size),
      size_step=self.spec.size_step,
      depth=self.spec.layer_count,
      published_layers=self.published_layers,
      tuning_recipe=self.tuning_recipe if is_plain_vit(self.spec) else None,
      released_batch_sizes=self.released_batch_sizes,
      dtype=resolve_dtype(dtype),
      protocol_size=self.preprocessing.size,
    )

  def download(self) -> None:
    if self.location is not None:
      for part in self.spec.parts:
        files.weight_files(self.location, part)

  def fill(self, outline: Backbone) -> Backbone:
    """Loads the weights."""
    if self.location is None:
      params, source = make_parameters(self.spec, untrained), "random weights"
    else:
      tensors, source = read_tensors(self.location, self.spec)
      params = weights.convert(tensors, self.spec, self.location)
    # Products round their kernels anyway. Doing it once saves time and half of the memory.
    params = jax.tree.map_with_path(
      lambda path, x: x.astype(outline.dtype, copy=False) if path[-1].key == "kernel" else x, params
    )
    return dataclasses.replace(outline, params=jax.device_put(params), source=source)
