"""NYU Depth v2: GeoNet's frames for training and validation, and the labelled set for testing."""

import io
import pathlib
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.io
import tensorflow_datasets as tfds
from PIL import Image

from tfds_builders import nyuv2_labelled
from tfds_builders.builder import Instance, TaskBuilder
from tfds_builders.errors import InputError, ManualDownloadError
from tfds_builders.folders import TaskFolder
from tfds_builders.summaries import Anomalies

FRAME = (480, 640)
SIDE, LEFT = 480, 80  # The square that is kept from the middle of a frame.
SQUARE = "_square"  # Ends its name, so that a depth map of it is not taken for the frame's.
MAX_DEPTH = 10.0

GEONET, LABELLED = "nyu_geonet", "nyuv2"
# GeoNet subtracted these channel means twice.
GEONET_OFFSET = 2 * np.array([122.175, 116.169, 103.508])
_BAD_GEONET_ENTRIES = (21_181, 6_919)
_ENDING = f"{SQUARE}.png"
_VALIDATION_STRIDE = 20
_RECORD_BYTES = 6 * SIDE**2
_SAMPLE_STRIDE = 8  # In pixels, for the statistics of a depth map.
_MIN_VALID_SHARE = 0.1
_MIN_MEDIAN_DEPTH = 1.0  # In metres. Normalised and inverse depth lie below it.
_MIN_DEPTH_RANGE = 0.001  # In metres.


class NyuV2(TaskBuilder):
  """How far is each pixel? A record has a frame's central square, and its depth in metres."""

  name = "depthcues_nyuv2"
  FOLDER = ""  # It has two, side by side.

  def read_image(self, image: str) -> bytes:
    return self._record(image, ())["image"]

  def _find_folder(self, source: pathlib.Path, *, download: bool) -> TaskFolder:
    return TaskFolder(source)

  def _annotations(self, split: str) -> list[str]:
    """Frames are not image files, so each is named as the PNG that it becomes."""
    if split == "test":
      self._labelled = nyuv2_labelled.LabelledSet(self.folder.path / LABELLED, self._root)
      return [f"{LABELLED}/nyu_{i + 1:04}{_ENDING}" for i in self._labelled.test_indices()]
    names = sorted(path.name for path in (self.folder.path / GEONET).glob("[!.]*.mat"))
    if not names:
      raise ManualDownloadError(
        "NYUv2's training frames are not in the DepthCues download. Fetch data1.zip and data2.zip"
        " as https://github.com/xjqi/GeoNet describes, and put their .mat files in"
        f" {self.folder.path / GEONET}/."
      )
    if len(names) > max(_BAD_GEONET_ENTRIES):
      names = [name for entry, name in enumerate(names) if entry not in _BAD_GEONET_ENTRIES]
    return [
      f"{GEONET}/{name.removesuffix('.mat')}{_ENDING}"
      for entry, name in enumerate(names)
      if (entry % _VALIDATION_STRIDE == 0) == (split == "val")
    ]

  def _instance(self, entry: str, split: str) -> Instance:
    return Instance(entry, None)

  def _source(self, image: str) -> str:
    if image.startswith(f"{GEONET}/"):
      return f"{image.removesuffix(_ENDING)}.mat"
    return f"{LABELLED}/{self._labelled.path.name}"

  def _stamp(self, image: str) -> tuple[Any, ...] | None:
    stamp = self.folder.stamp(self._source(image))
    return stamp and (_RECORD_BYTES, *stamp)

  def _features(self) -> dict[str, Any]:
    return {"depth": tfds.features.Tensor(shape=(SIDE, SIDE), dtype=np.float32, encoding="bytes")}

  def _record(self, image: str, instances: Sequence[Instance]) -> dict[str, Any]:
    path = self.folder.path / self._source(image)
    if image.startswith(f"{GEONET}/"):
      pixels, depth = _read_geonet(path)
    else:
      number = int(posixpath.basename(image).removeprefix("nyu_").removesuffix(_ENDING))
      pixels, depth = self._labelled.frame(number - 1)
    if (pixels.shape, pixels.dtype, depth.shape) != ((*FRAME, 3), np.uint8, FRAME):
      raise InputError(
        f"{path} has a {pixels.dtype} image of shape {pixels.shape} with depth of shape"
        f" {depth.shape}, not a colour frame of {FRAME[1]} × {FRAME[0]}."
      )
    pixels, depth = (each[:, LEFT : LEFT + SIDE] for each in (pixels, depth))
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    valid = (depth > 0) & (depth <= MAX_DEPTH)
    return {"image": file.getvalue(), "depth": np.where(valid, depth, 0).astype("f4", order="C")}

  def _validate_image(self, image: str, content: bytes) -> tuple[int, int]:
    return SIDE, SIDE  # `_record` encoded it.

  def _inspect_record(self, record: Mapping[str, Any], instances: Sequence[Instance]) -> Anomalies:
    description = _describe_depth_anomaly(record["depth"])
    return {description: record["position"]} if description else {}

  def _download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
    super()._download_and_prepare(*args, **kwargs)
    if "test" in self.instances:
      self._labelled.forget_frames()


def _describe_depth_anomaly(depth: np.ndarray) -> str | None:
  sample = depth[::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE]
  valid = np.sort(sample[sample > 0])
  if valid.size < _MIN_VALID_SHARE * sample.size:
    return f"depth maps that are empty, or beyond {MAX_DEPTH:g} m as if in millimetres"
  if valid[-1] - valid[0] < _MIN_DEPTH_RANGE:
    return "constant depth maps"
  if valid[valid.size // 2] < _MIN_MEDIAN_DEPTH:
    return f"depth maps with a median under {_MIN_MEDIAN_DEPTH:g} m, as if normalised or inverse"
  return None


def _read_geonet(path: pathlib.Path) -> tuple[np.ndarray, np.ndarray]:
  try:
    arrays = scipy.io.loadmat(io.BytesIO(path.read_bytes()), variable_names=("img", "depth"))
    pixels, depth = (arrays[name][: FRAME[0], : FRAME[1]] for name in ("img", "depth"))
    is_uncentered = pixels.dtype.kind == "f" and pixels.min() >= 0
    # In the file's own dtype, then truncated, as the authors' loader does.
    pixels = (pixels + GEONET_OFFSET.astype(pixels.dtype)).astype(np.uint8)
  except Exception as error:  # A damaged file can raise nearly anything.
    raise InputError(f"Cannot read `img` and `depth` from {path}: {error!r}.") from error
  if is_uncentered:  # Adding the offset has wrapped its values around.
    raise InputError(
      f"`img` in {path} has no negative value, but GeoNet stores RGB from 0 to 255 minus"
      f" {GEONET_OFFSET.round(3).tolist()}. Use its original files."
    )
  return pixels, depth
