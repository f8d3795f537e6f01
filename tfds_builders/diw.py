"""Depth in the Wild, from the DepthCues authors' pickles or from its own CSV files."""

import collections
import csv
import functools
import itertools
import pathlib
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfds_builders.archives import UnreadableArchiveError
from tfds_builders.builder import Instance, TaskBuilder, per_instance
from tfds_builders.downloads import DownloadError
from tfds_builders.errors import InputError, ManualDownloadError, MissingDataError
from tfds_builders.folders import TaskFolder, inside
from tfds_builders.images import image_size
from tfds_builders.pickles import binary_label, read_entries

_TEST_PICKLE, _TEST_CSV = "test_data.pkl", "DIW_test.csv"
_VALIDATION_STRIDE = 20
_PAIR_FORMAT = "y_A,x_A,y_B,x_B,relation,width,height"
# DIW_Annotations.tar.gz unpacks into a directory, which some tools put inside another.
_CSV_PREFIXES = ("", "DIW_Annotations/", "DIW_Annotations/DIW_Annotations/")
# The share of the pairs in both the CSV file and the pickle that must imply the same convention.
_MIN_AGREEMENT = 0.9


def _image_folder(split: str) -> str:
  return "DIW_test" if split == "test" else "DIW_train_val"


def _points(y_a: Any, x_a: Any, y_b: Any, x_b: Any) -> tuple[tuple[int, int], ...]:
  """DIW counts from 1."""
  return (int(y_a) - 1, int(x_a) - 1), (int(y_b) - 1, int(x_b) - 1)


def _from_pickle(entry: Any, split: str) -> Instance:
  points = _points(*(entry[key] for key in ("y_A", "x_A", "y_B", "x_B")))
  image = inside(_image_folder(split), entry["img_path"])
  return Instance(image, binary_label(entry["label"]), points=points)


def _parse_integer(cell: str) -> int:
  """Accepts `640.0`, which pandas writes for a column that has empty cells."""
  if not (number := float(cell)).is_integer():
    raise ValueError(f"{cell!r} is not an integer")
  return int(number)


def _from_lines(entry: tuple[str, Sequence[str]], split: str) -> Instance:
  name, cells = entry
  try:
    *coordinates, width, height = map(_parse_integer, (*cells[:4], *cells[5:]))
    is_valid = len(cells) == 7 and cells[4] in ("<", ">") and min(width, height) >= 1
  except ValueError:
    is_valid = False
  if not is_valid:
    raise ValueError(f"{name} is followed by {','.join(cells)!r}, not by {_PAIR_FORMAT}")
  image, points = inside(_image_folder(split), name), _points(*coordinates)
  return Instance(image, float(cells[4] == ">"), points=points, frame=(height, width))


def _get_pair_key(instance: Instance) -> tuple[Any, ...]:
  """Ignores the suffix, because users rename DIW's `.thumb` files."""
  return posixpath.splitext(posixpath.basename(instance.image))[0], instance.points


class Diw(TaskBuilder):
  """Which of two points is farther? The label is 1 where A is, if `farther_label` is known."""

  name = "depthcues_diw"
  FOLDER = "diw"
  LANDMARKS = (_TEST_PICKLE, _TEST_CSV)

  def departures(self, split: str) -> list[str]:
    conditions = {
      "validation split": self._from_csv and split != "test",
      "label convention": self.farther_label is None,
    }
    return super().departures(split) + [name for name, holds in conditions.items() if holds]

  @property
  def _from_csv(self) -> bool:
    return self.folder.landmark == _TEST_CSV

  def _find_folder(self, source: pathlib.Path, *, download: bool) -> TaskFolder:
    self._source_folder = TaskFolder(source)
    try:
      return super()._find_folder(source, download=download)
    except MissingDataError as error:
      path = source / self.FOLDER
      folder = TaskFolder(path / self.FOLDER if (path / self.FOLDER).is_dir() else path, _TEST_CSV)
      # The CSV files give other splits, so they must not replace pickles that are inaccessible.
      is_inaccessible = isinstance(error, DownloadError | UnreadableArchiveError)
      if is_inaccessible or not self._find_csv(folder, _TEST_CSV):
        raise ManualDownloadError(f"{error} {self._instructions(path)}") from error
      return folder

  def _find_csv(self, folder: TaskFolder, name: str) -> tuple[TaskFolder, str] | None:
    """The folder that has the CSV file `name`, in `folder` or beside it, and its path there."""
    roots = ((folder, ""), (self._source_folder, f"{self.FOLDER}/"), (self._source_folder, ""))
    candidates = ((root, top + prefix + name) for root, top in roots for prefix in _CSV_PREFIXES)
    return next(((root, path) for root, path in candidates if root.stamp(path)), None)

  def _stamp_images(self) -> dict[str, Any]:
    try:
      return super()._stamp_images()
    except MissingDataError as error:
      raise ManualDownloadError(f"{error} {self._instructions(self.folder.path)}") from error

  @functools.cached_property
  def farther_label(self) -> int | None:
    """The published label that means "A is farther", if DIW's own test pairs settle it."""
    if self._from_csv:
      return 1
    if not self._find_csv(self.folder, _TEST_CSV):
      return None
    csv_pairs = self._csv_pairs(_TEST_CSV)
    try:
      own = (_from_lines(entry, "test") for entry in csv_pairs)
      relations = {_get_pair_key(each): each.label for each in own}
      pickled = [_from_pickle(entry, "test") for entry in read_entries(self.folder, _TEST_PICKLE)]
    except (LookupError, TypeError, ValueError, OverflowError) as error:
      raise InputError(
        f"Cannot compare {self.folder.path / _TEST_PICKLE} with {_TEST_CSV}: {error}."
      ) from error
    votes = collections.Counter(
      int(each.label == relations[key])
      for each in pickled
      if (key := _get_pair_key(each)) in relations
    )
    return next((x for x, count in votes.items() if count >= _MIN_AGREEMENT * votes.total()), None)

  def _annotations(self, split: str) -> Sequence[Any]:
    if not self._from_csv:
      entries = read_entries(self.folder, f"{split}_data.pkl")
      return [(entry, self.farther_label == 0) for entry in entries]
    pairs = self._csv_pairs(f"{_image_folder(split)}.csv")
    if split == "test":
      return pairs
    held_out = set(sorted({name for name, _ in pairs})[::_VALIDATION_STRIDE])
    return [pair for pair in pairs if (pair[0] in held_out) == (split == "val")]

  def _csv_pairs(self, name: str) -> list[Any]:
    """Each image's name, and the cells of the line below it."""
    if not (found := self._find_csv(self.folder, name)):
      folder = self.folder.path
      raise ManualDownloadError(f"{folder} has no {name}. {self._instructions(folder)}")
    root, path = found
    reader = csv.reader(root.read(path).decode("utf-8-sig", "replace").splitlines())
    try:
      rows = ([cell.strip() for cell in row if cell.strip()] for row in reader)
      lines = [row for row in rows if row]
    except csv.Error as error:
      raise InputError(
        f"Cannot read line {reader.line_num} of {root.join(path)}: {error}."
      ) from error
    # Only the name counts, because DIW's own instructions have users rewrite the folders.
    images = [posixpath.basename(row[0].replace("\\", "/")) for row in lines[::2]]
    return list(itertools.zip_longest(images, lines[1::2], fillvalue=()))

  def _instance(self, entry: Any, split: str) -> Instance:
    if self._from_csv:
      instance = _from_lines(entry, split)
      return instance._replace(image=self._resolve_image(instance.image))
    fields, reversed_ = entry
    instance = _from_pickle(fields, split)
    return instance._replace(label=float(instance.label != reversed_))

  def _resolve_image(self, image: str) -> str:
    """The published `.thumb` file, if the CSV file gives it a suffix that no file has."""
    published = f"{posixpath.splitext(image)[0]}.thumb"
    is_renamed = (
      image != published and not self.folder.stamp(image) and self.folder.stamp(published)
    )
    return published if is_renamed else image

  def _features(self) -> dict[str, Any]:
    return super()._features() | {
      "points": per_instance(np.int64, 2, 2),
      "frame": per_instance(np.int64, 2),
    }

  def _record(self, image: str, instances: Sequence[Instance]) -> dict[str, Any]:
    record = super()._record(image, instances)
    size = image_size(record["image"], image)
    return record | {
      "points": [instance.points for instance in instances],
      "frame": [instance.frame or size for instance in instances],
    }

  @staticmethod
  def _instructions(folder: pathlib.Path) -> str:
    return (
      "DIW's images and CSV files are not in the DepthCues download. Fetch them from"
      " https://wfchen-umich.github.io/wfchen.github.io/depth-in-the-wild/ and unpack them as"
      f" DIW_test/, DIW_train_val/ and DIW_Annotations/ in {folder}/."
    )
