"""The published layout of each cue."""

import json
import math
import pathlib
import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfds_builders.builder import SPLITS, Instance, TaskBuilder
from tfds_builders.downloads import DownloadError
from tfds_builders.errors import InputError, ManualDownloadError, MissingDataError
from tfds_builders.folders import TaskFolder, inside
from tfds_builders.perspective_files import FileFinder, get_label_name
from tfds_builders.perspective_labels import PerspectiveLabel, parse_label
from tfds_builders.pickles import binary_label, read_entries
from tfds_builders.regions import RegionBuilder

Entry = Mapping[str, Any]


def _finite_pair(first: float, second: float) -> tuple[float, float]:
  if not (math.isfinite(first) and math.isfinite(second)):
    raise ValueError("the label is not finite")
  return float(first), float(second)


class Elevation(TaskBuilder):
  """Where is the horizon? The label is its height at the left edge less ½, and its slope."""

  name = "depthcues_elevation"
  FOLDER = "elevation_v1"
  LABEL_SHAPE = (2,)

  def _annotations(self, split: str) -> list[Entry]:
    return read_entries(self.folder, f"{split}_data.pkl")

  def _instance(self, entry: Entry, split: str) -> Instance:
    offset, slope = np.asarray(entry["label"]).astype(float).ravel().tolist()
    return Instance(inside("images", entry["fname"]), _finite_pair(offset - 0.5, slope))


class LightShadow(RegionBuilder):
  """Does the green shadow belong to the red object?"""

  name = "depthcues_light_shadow"
  FOLDER = "lightshadow_v1"
  LANDMARKS = ("train_annotations.pkl",)

  def _annotations(self, split: str) -> list[Entry]:
    return read_entries(self.folder, f"{split}_annotations.pkl")

  def _instance(self, entry: Entry, split: str) -> Instance:
    # The rest of `fname` is a folder on the authors' machine.
    image = inside(f"images/{split}", posixpath.basename(entry["fname"]))
    return Instance(image, binary_label(entry["class"]), self._masks(entry))


class Occlusion(RegionBuilder):
  """Is the red object occluded?"""

  name = "depthcues_occlusion"
  FOLDER = "occlusion_v4"
  COLOURS = ("red",)

  def _annotations(self, split: str) -> list[Entry]:
    return read_entries(self.folder, f"{split}_data.pkl")

  def _instance(self, entry: Entry, split: str) -> Instance:
    if entry["source"] not in ("COCO", "BSDS"):
      raise ValueError(f"the source is {entry['source']!r}, not COCO or BSDS")
    image = inside(f"images_{entry['source']}/{split}", entry["img_fname"])
    return Instance(image, binary_label(entry["label"]), self._masks(entry))


class Perspective(TaskBuilder):
  """Where is the vanishing point? The label is its (x, y) from the centre, in image sides."""

  name = "depthcues_perspective"
  FOLDER = "perspective_v1"
  LANDMARKS = ("train_val_test_split.json",)
  LABEL_SHAPE = (2,)

  def find_anomalies(
    self, split: str, image_sizes: Mapping[str, tuple[int, int]]
  ) -> dict[str, list[int]]:
    """A cropped or rotated photo has its vanishing point elsewhere than the label says."""
    indices = [
      index
      for index, instance in enumerate(self.instances[split])
      if not self._labels[instance.image].matches_aspect_ratio(*image_sizes[instance.image])
    ]
    return {"labels whose header has another aspect ratio than the photo": indices}

  def _find_folder(self, source: pathlib.Path, *, download: bool) -> TaskFolder:
    self._file_finder = FileFinder(source, self._root, download=download)
    self._labels: dict[str, PerspectiveLabel] = {}
    try:
      return super()._find_folder(source, download=download)
    except DownloadError as error:  # The other cues can still run.
      raise ManualDownloadError(str(error)) from error
    except MissingDataError as error:
      raise ManualDownloadError(
        f"{error} Perspective needs the DepthCues authors' split list, which cannot be derived from"
        f" the photos. If their zip lacks it, ask them for it and put it at"
        f" {source / self.FOLDER / self.LANDMARKS[0]}."
      ) from error

  def _annotations(self, split: str) -> list[str]:
    content = self.folder.read(self.folder.landmark)
    try:
      split_lists = json.loads(content)
      images = [inside("images", name) for name in split_lists[split]]
      all_images = [inside("images", name) for key in SPLITS for name in split_lists.get(key, ())]
    except (ValueError, KeyError, TypeError) as error:
      raise InputError(
        f"{self.folder.path / self.folder.landmark} does not list the photos of {split!r}: {error}."
      ) from error
    self._file_finder.link_files(self.folder, images, all_images)
    return images

  def _instance(self, entry: str, split: str) -> Instance:
    # The authors' code divides by the photo's size, which mislabels a resized copy. The header
    # gives the annotated size, so it is used under both protocols.
    name = get_label_name(entry)
    self._labels[entry] = label = parse_label(self.folder.read(name), self.folder.join(name))
    return Instance(entry, label.target)


class Size(RegionBuilder):
  """Which of the red and green objects is larger in 3D?"""

  name = "depthcues_size"
  FOLDER = "size_v2"
  LANDMARKS = ("train_data_indoor.pkl",)

  def _annotations(self, split: str) -> list[tuple[str, Entry]]:
    return [
      (place, entry)
      for place in ("indoor", "outdoor")
      for entry in read_entries(self.folder, f"{split}_data_{place}.pkl")
    ]

  def _instance(self, entry: tuple[str, Entry], split: str) -> Instance:
    place, fields = entry
    image = inside(f"images_{place}", fields["fname"])
    return Instance(image, binary_label(fields["label"]), self._masks(fields))


class TextureGrad(RegionBuilder):
  """Which of the red and green regions of a textured plane is nearer?"""

  name = "depthcues_texture_grad"
  FOLDER = "texturegrad_v1"

  def _annotations(self, split: str) -> list[Entry]:
    return read_entries(self.folder, f"{split}_data.pkl")

  def _instance(self, entry: Entry, split: str) -> Instance:
    image = inside("images", entry["fname"])
    return Instance(image, binary_label(entry["label"]), self._masks(entry))
