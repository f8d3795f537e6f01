"""What the blocks before the first adapted one make of each image, which training never changes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from depthcues_jax.backbones import Backbone
from depthcues_jax.backbones.adapter import plain_vit
from depthcues_jax.backbones.vit import ViT, ViTSpec
from depthcues_jax.data import Split
from depthcues_jax.execution import Context
from depthcues_jax.extraction import Extractor
from depthcues_jax.features import TaskFeatures
from depthcues_jax.readouts import Tokens
from depthcues_jax.settings import Settings
from depthcues_jax.tuning.schedule import BATCH_SIZE
from depthcues_jax.workload import SplitSize, Workload

Part = tuple[str, str]  # A cue, and the name of one of its splits.


@dataclasses.dataclass(frozen=True)
class _Streams:
  """Layer k is all the tokens that enter block k, as a grid of one row."""

  spec: ViTSpec
  dtype: str

  def __call__(self, params: Any, images: jax.Array, layers: tuple[int, ...]) -> Any:
    network = ViT(self.spec, self.dtype)
    streams: Any = network.apply({"params": params}, images, max(layers), method="streams")
    return {layer: streams[layer][:, None] for layer in layers}


class _StepExtractor(Extractor):
  """Its batch is at most a step's, or tokens that are recomputed would be mostly padding."""

  def __init__(self, *arguments: Any) -> None:
    super().__init__(*arguments)
    share = -(-BATCH_SIZE // jax.device_count())
    self.batch_size = min(self.batch_size, self.mesh.size * share)


def get_frozen_workload(
  model: Backbone, first: int, sizes: Mapping[Part, SplitSize], recomputed_passes: int
) -> Workload:
  """The input of block `first`, with a row for each view of each image."""
  apply = _Streams(plain_vit(model), str(model.dtype))
  return Workload(
    name="fine-tuning",
    backbone=dataclasses.replace(model, apply=apply, layers=(first,), depth=None),
    readout=Tokens(),
    dtype=str(model.dtype),
    layers=(first,),
    sizes={" ".join(k): x._replace(example_count=x.image_count) for k, x in sizes.items()},
    consumer="tuning",
    recomputed_passes=recomputed_passes,
    is_cheap_to_recompute=first == 0,  # Only the patch embedding is frozen.
  )


class FrozenStreams(TaskFeatures):
  """Of several cues' splits, which share one plan."""

  def __init__(
    self, workload: Workload, splits: Mapping[Part, Split], settings: Settings, context: Context
  ) -> None:
    by_image = {" ".join(part): _by_image(split) for part, split in splits.items()}
    super().__init__(workload, by_image, settings, context, _StepExtractor)

  def of(self, part: Part) -> Any:
    return self.table(self.workload.layers[0], " ".join(part))["tokens"]


def _by_image(split: Split) -> Split:
  count = len(split.positions)
  return dataclasses.replace(
    split,
    positions=[[record] for record in range(count)],
    images=[split.images[positions[0]] for positions in split.positions],
    labels=np.zeros(count),
  )
