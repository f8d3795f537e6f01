"""The PyTorch job's input pipeline: worker processes decode images and fold masks into weights.

Shapes: B images, S instance slots of an image, T tokens, N instances of a batch.
"""

import functools
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torch.utils import data

from benchmarks.torch_device import ON_GPU
from tfds_builders import TaskBuilder, folders
from tfds_builders.builder import Instance
from tfds_builders.images import decode_image
from tfds_builders.masks import Mask


class Request(NamedTuple):
  """The images of one batch, each as the list of its instances."""

  builder: type[TaskBuilder]
  images: Sequence[Sequence[Instance]]


class Batch(NamedTuple):
  pixels: torch.Tensor  # [B, size, size, 3] in uint8.
  weights: torch.Tensor | None  # [B, S, T], for the red region's mean less the green one's.
  slots: torch.Tensor | None  # [N], the indices in B × S that are not padding.


class BatchLoader:
  """Starts its workers once, for all cues."""

  def __init__(self, data_dir: pathlib.Path, image_size: int, grid_size: int) -> None:
    self._requests: list[Request] = []
    self._loader = data.DataLoader(
      _BatchDataset(data_dir, image_size, grid_size),
      batch_size=None,
      sampler=self._requests,
      num_workers=len(os.sched_getaffinity(0)),
      pin_memory=ON_GPU,
      persistent_workers=True,
      multiprocessing_context="fork",  # With another method, each worker would import PyTorch.
    )

  def load_batches(self, requests: Sequence[Request]) -> Iterator[Batch]:
    self._requests[:] = requests
    return iter(self._loader)


class _BatchDataset(data.Dataset[Batch]):
  def __init__(self, data_dir: pathlib.Path, image_size: int, grid_size: int) -> None:
    self._data_dir, self._image_size, self._grid_size = data_dir, image_size, grid_size

  def __getitem__(self, request: Request) -> Batch:
    directory = _open_directory(self._data_dir, request.builder.FOLDER, request.builder.LANDMARKS)
    names = [instances[0].image for instances in request.images]
    size = (self._image_size, self._image_size)
    images = (decode_image(directory.read(name), name) for name in names)
    arrays = [np.asarray(image.resize(size, Image.Resampling.BICUBIC)) for image in images]
    pixels = torch.from_numpy(np.stack(arrays))
    if not request.images[0][0].masks:
      return Batch(pixels, None, None)
    slot_count, slots = max(map(len, request.images)), []
    weights = torch.zeros(len(names), slot_count, self._grid_size**2)
    for index, instances in enumerate(request.images):
      for slot, instance in enumerate(instances):
        red, *green = (fold_mask(x, self._image_size, self._grid_size) for x in instance.masks)
        weights[index, slot] = red - sum(green)
        slots.append(index * slot_count + slot)
    return Batch(pixels, weights, torch.tensor(slots))


# Each worker opens its own, because forked processes would share a zip file's read offset.
_open_directory = functools.cache(folders.find_folder)


def fold_mask(mask: Mask, image_size: int, grid_size: int) -> torch.Tensor:
  """Returns the weights [T] that give the mean, over `mask`, of the grid at `image_size`."""
  rows, columns = (_fold_axis(x, image_size, grid_size) for x in (mask.height, mask.width))
  weights = (rows @ torch.from_numpy(mask.decode()).float() @ columns.T).flatten()
  return weights / weights.sum().clamp(min=1)  # A mask can vanish in the resize.


@functools.lru_cache(maxsize=4096)
def _fold_axis(pixel_count: int, image_size: int, grid_size: int) -> torch.Tensor:
  """Composes the mask's resize with the grid's, as a matrix [grid_size, pixel_count]."""
  pixels = torch.arange(pixel_count, dtype=torch.float32)[None, None]
  indices = functional.interpolate(pixels, image_size, mode="nearest")[0, 0].long()
  enlargement = functional.interpolate(torch.eye(grid_size)[None], image_size, mode="linear")[0]
  return torch.zeros(grid_size, pixel_count).index_add_(1, indices, enlargement)
