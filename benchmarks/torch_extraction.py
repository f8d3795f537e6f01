"""The PyTorch job's feature extraction, into tensors that stay on the device.

Shapes: N instances, V flips of an image, B images, T tokens, D width.
"""

import itertools
import math
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import timm
import torch
from torch.nn import functional

from benchmarks.torch_backbones import PEERS
from benchmarks.torch_cues import Cue
from benchmarks.torch_device import DEVICE, DTYPE, ON_GPU
from benchmarks.torch_loading import Batch, BatchLoader, Request
from tfds_builders import TaskBuilder
from tfds_builders.builder import Instance

_BATCH_SIZE = 32 if ON_GPU else 1  # A CPU is fastest on one image at a time.
# The flipped axes of images [B, H, W, 3], and the resulting signs of the label (x, y).
_FLIPS = {(): (1, 1), (2,): (-1, 1), (1,): (1, -1), (1, 2): (-1, -1)}


class Examples(NamedTuple):
  """One layer's features of one split."""

  features: torch.Tensor  # [N, V, D] for regions, and [N, V, T, D] for tokens.
  labels: torch.Tensor  # [N, V] or [N, V, 2].


class Extractor:
  """Holds timm's model, with compiled blocks, and the workers that feed it."""

  def __init__(self, backbone: str, image_size: int, data_dir: pathlib.Path) -> None:
    with DEVICE:
      peer: Any = PEERS[backbone](img_size=image_size)
    self._model = peer.model.eval().to(DTYPE, memory_format=torch.channels_last)
    for block in self._model.blocks:  # They are alike, so they share one compilation.
      block.compile(dynamic=False)
    self._mean = 255 * torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN, device=DEVICE)
    self._std = 255 * torch.tensor(timm.data.IMAGENET_DEFAULT_STD, device=DEVICE)
    self._image_size = image_size
    self._loader = BatchLoader(data_dir, image_size, self._model.patch_embed.grid_size[0])
    self.forward_passes = 0

  def compile_blocks(self) -> None:
    shape = (_BATCH_SIZE, self._image_size, self._image_size, 3)
    pixels = torch.zeros(shape, dtype=torch.uint8, device=DEVICE)
    self._compute_tokens(pixels, [len(self._model.blocks) - 1])

  def count_layer_bytes(self, cue: Cue, builder: TaskBuilder, splits: Sequence[str]) -> int:
    tables = (self._allocate_table(cue, builder, split, torch.device("meta")) for split in splits)
    return sum(table.nbytes for table in tables)

  def extract_splits(
    self, cue: Cue, builder: TaskBuilder, splits: Sequence[str], layers: Sequence[int]
  ) -> dict[int, list[Examples]]:
    """Returns each split's examples for each of the ascending `layers`, from one pass an image."""
    images = {split: _group_instances(cue, builder, split) for split in splits}
    requests = {
      split: [Request(cue.builder, x) for x in itertools.batched(images[split], _BATCH_SIZE)]
      for split in splits
    }
    # One iteration serves all splits, so that the workers prefetch across their boundaries.
    batches = self._loader.load_batches(list(itertools.chain(*requests.values())))
    examples: dict[int, list[Examples]] = {layer: [] for layer in layers}
    for split in splits:
      tables = {layer: self._allocate_table(cue, builder, split, DEVICE) for layer in layers}
      flips, start = _select_flips(cue, split), 0
      for batch in itertools.islice(batches, len(requests[split])):
        start += self._store_batch(batch, flips, tables, start)
      labels = _create_labels(images[split], flips)
      for layer, table in tables.items():
        examples[layer].append(Examples(table, labels))
    return examples

  def _allocate_table(
    self, cue: Cue, builder: TaskBuilder, split: str, device: torch.device
  ) -> torch.Tensor:
    shape = (len(builder.instances[split]), len(_select_flips(cue, split)))
    if cue.uses_regions:  # In float32, since each is a difference of similar vectors.
      return torch.empty(*shape, self._model.embed_dim, device=device)
    token_count = math.prod(self._model.patch_embed.grid_size)
    return torch.empty(*shape, token_count, self._model.embed_dim, dtype=DTYPE, device=device)

  def _store_batch(
    self,
    batch: Batch,
    flips: Sequence[tuple[int, ...]],
    tables: dict[int, torch.Tensor],
    start: int,
  ) -> int:
    """Writes the features from row `start` of each layer's table, and returns the row count."""
    pixels = batch.pixels.to(DEVICE, non_blocking=True)
    weights, slots = (x if x is None else x.to(DEVICE, non_blocking=True) for x in batch[1:])
    row_count = len(pixels if slots is None else slots)
    for flip_index, axes in enumerate(flips):
      outputs = self._compute_tokens(pixels.flip(axes) if axes else pixels, list(tables))
      self.forward_passes += len(pixels)
      for table, tokens in zip(tables.values(), outputs, strict=True):
        rows = tokens if weights is None else (weights @ tokens.float()).flatten(0, 1)[slots]
        table[start : start + row_count, flip_index] = rows
    return row_count

  @torch.no_grad()
  def _compute_tokens(self, pixels: torch.Tensor, layers: list[int]) -> list[torch.Tensor]:
    """Returns [B, T, D] for each layer, and runs no block beyond the last of them."""
    # Padding a split's last batch avoids a recompilation.
    padded = functional.pad(pixels, (0, 0) * 3 + (0, _BATCH_SIZE - len(pixels)))
    images = ((padded - self._mean) / self._std).to(DTYPE).permute(0, 3, 1, 2)
    outputs = self._model.forward_intermediates(
      images, layers, stop_early=True, output_fmt="NLC", intermediates_only=True
    )
    return [tokens[: len(pixels)] for tokens in outputs]


def _select_flips(cue: Cue, split: str) -> list[tuple[int, ...]]:
  return list(_FLIPS) if cue.flips and split == "train" else [()]


def _group_instances(cue: Cue, builder: TaskBuilder, split: str) -> list[list[Instance]]:
  """Returns the instances of each forward pass, in the order of the table's rows."""
  instances = builder.instances[split]
  if not cue.uses_regions:
    return [[instance] for instance in instances]
  return [[instances[i] for i in indices] for indices in builder.instances_by_image(split).values()]


def _create_labels(
  images: Sequence[Sequence[Instance]], flips: Sequence[tuple[int, ...]]
) -> torch.Tensor:
  values = [instance.label for instance in itertools.chain(*images)]
  labels = torch.tensor(values, dtype=torch.float32)[:, None]
  if len(flips) > 1:
    labels = labels * torch.tensor([_FLIPS[axes] for axes in flips])
  return labels.to(DEVICE)
