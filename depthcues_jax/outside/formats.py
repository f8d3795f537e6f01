"""The options that state the units and the geometry of predictions."""

import dataclasses
import math
import re
from typing import Any, NamedTuple

from tfds_builders import nyuv2
from tfds_builders.errors import InputError, unknown


class Crop(NamedTuple):
  """The slice [top:bottom, left:right] of a NYUv2 frame."""

  top: int
  bottom: int
  left: int
  right: int

  @property
  def shape(self) -> tuple[int, int]:
    return self.bottom - self.top, self.right - self.left

  def intersect(self, other: "Crop") -> "Crop":
    return Crop(*(f(a, b) for f, a, b in zip((max, min, max, min), self, other, strict=True)))


NAMED_CROPS = {
  "frame": Crop(0, nyuv2.FRAME[0], 0, nyuv2.FRAME[1]),
  "square": Crop(0, nyuv2.SIDE, nyuv2.LEFT, nyuv2.LEFT + nyuv2.SIDE),
  "eigen": Crop(45, 471, 41, 601),
}
CENTER_CROP = "12:468,16:624"  # 608 × 456, which many networks predict at half size.
_COORDINATE_SYSTEMS = ("pixels", "normalized")


@dataclasses.dataclass(frozen=True)
class PredictionFormat:
  """What the numbers in prediction files mean.

  Attributes:
    scale: The divisor of depth maps: 1000 for millimetres, -1 for negative z.
    inverse: Depth maps hold inverse depth, so larger means nearer.
    align: Depth maps are right up to a scale and a shift, which are fitted to each target.
    covers: The crop that NYUv2 maps show, as `parse_crop` takes it. By default, their names and
      shapes must agree on it.
    transpose: Depth maps are stored as [width, height].
    coordinates: Regression answers are in "pixels" or "normalized" to the range 0 to 1, from the
      image's top left corner. By default they are in the targets' coordinates.
  """

  scale: float | None = None
  inverse: bool = False
  align: bool = False
  covers: str | None = None
  transpose: bool = False
  coordinates: str | None = None

  def __post_init__(self) -> None:
    if self.scale is not None:
      object.__setattr__(self, "scale", _parse_scale(self.scale))
    for name in ("inverse", "align", "transpose"):
      check_boolean(name, getattr(self, name))
    if self.covers is not None:
      parse_crop(self.covers)
    if self.coordinates not in (None, *_COORDINATE_SYSTEMS):
      raise unknown("coordinates", self.coordinates, _COORDINATE_SYSTEMS)

  @property
  def depth_sign(self) -> int:
    """1 if a larger stored value is farther, and -1 if it is nearer."""
    return -1 if self.inverse != ((self.scale or 1) < 0) else 1

  def to_settings(self) -> dict[str, Any]:
    """Omits unused options that release 0.2.0 lacked, so that its results' settings stay equal.

    "crop" is the scored region, if the maps cover only part of the central square.
    """
    square = NAMED_CROPS["square"]
    scored = square.intersect(parse_crop(self.covers or "square"))
    settings = dataclasses.asdict(self) | {"crop": scored != square and list(scored)}
    unused = [name for name in ("transpose", "coordinates", "crop") if not settings[name]]
    return {name: value for name, value in settings.items() if name not in unused}


def check_boolean(name: str, value: Any) -> None:
  if not isinstance(value, bool):
    raise InputError(f"{name} got {value!r}, but takes True or False.")


def parse_crop(covers: Any) -> Crop:
  """Takes a key of `NAMED_CROPS`, or slices such as "45:471,41:601"."""
  if str(covers) in NAMED_CROPS:
    return NAMED_CROPS[covers]
  if not (match := re.fullmatch(r"(\d{1,4}):(\d{1,4}), ?(\d{1,4}):(\d{1,4})", str(covers))):
    raise unknown("covers", covers, NAMED_CROPS, ", or TOP:BOTTOM,LEFT:RIGHT in pixels")
  crop = Crop(*map(int, match.groups()))
  is_inside = crop.intersect(NAMED_CROPS["frame"]) == crop
  if not is_inside or min(crop.intersect(NAMED_CROPS["square"]).shape) <= 0:
    raise InputError(
      f"covers got {covers!r}, but must lie within 0:480,0:640 and overlap columns 80:560."
    )
  return crop


def _parse_scale(value: Any) -> float:
  try:
    scale = float(str(value))
  except ValueError:
    scale = math.nan
  if not scale or not math.isfinite(scale):
    raise InputError(f"scale got {value!r}, but takes a number above 0, or below 0 for negative z.")
  return scale
