"""Reads a depth map file. Its size is checked before its pixels are read, and no code is run."""

import io
import math
import pathlib
import zipfile
from typing import IO

import numpy as np
from PIL import Image

from tfds_builders.errors import InputError
from tfds_builders.images import MAX_PIXELS

SUFFIXES = (".npy", ".npz", ".png", ".tif", ".tiff", ".pfm", ".exr")
DESCRIPTION = "A map is a 2-D array in .npy or .npz, or a 16-bit or float32 PNG, TIFF, PFM or EXR."
# Pillow chooses a decoder by content, and its EPS decoder runs Ghostscript. PPM includes PFM.
_IMAGE_FORMATS = ("PNG", "TIFF", "PPM")
_MAX_HEADER_BYTES = 4096


class BadMapError(ValueError):
  """One file is invalid. The text completes a sentence that starts with its name."""


def read_map(path: pathlib.Path) -> np.ndarray:
  """Returns the stored values [H, W], which may include NaN and infinity."""
  readers = {".npy": _read_npy, ".npz": _read_npz, ".exr": _read_exr}
  read = readers.get(path.suffix.lower(), _read_image)
  try:
    with path.open("rb") as file:
      values = read(file)
  except (BadMapError, InputError):
    raise
  except Exception as error:  # A damaged file can raise nearly anything.
    raise BadMapError(f"cannot be read ({error!s:.200})") from error
  return values.squeeze() if values.ndim > 2 else values


def _read_npy(file: IO[bytes]) -> np.ndarray:
  # NumPy would read a header of any stated length, and allocate an array of any stated shape.
  header, npy = io.BytesIO(file.read(_MAX_HEADER_BYTES)), np.lib.format
  is_version_1 = npy.read_magic(header) == (1, 0)
  shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(
    header
  )
  if dtype.hasobject:
    raise BadMapError("cannot be read (it holds pickled objects)")
  _check_shape(shape, str(dtype), is_numeric=dtype.kind in "fiu")
  file.seek(0)
  return npy.read_array(file, allow_pickle=False)


def _read_npz(file: IO[bytes]) -> np.ndarray:
  with zipfile.ZipFile(file) as archive:
    names = archive.namelist()
    if len(names) != 1 and "depth.npy" not in names:
      raise BadMapError(f"holds {len(names)} arrays, of which none is named depth")
    member = archive.getinfo(names[0] if len(names) == 1 else "depth.npy")
    # zipfile does not bound the output of the other methods, and NumPy never writes them.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
      raise BadMapError("is compressed by a method other than deflate")
    with archive.open(member) as content:
      return _read_npy(content)


def _read_image(file: IO[bytes]) -> np.ndarray:
  with Image.open(file, formats=_IMAGE_FORMATS) as image:
    if image.mode != "F" and not image.mode.startswith("I"):
      raise BadMapError("is an 8-bit or colour picture")
    if getattr(image, "is_animated", False):
      raise BadMapError("holds more than one image")
    _check_shape((image.height, image.width), image.mode, is_numeric=True)
    return np.asarray(image)


def _read_exr(file: IO[bytes]) -> np.ndarray:
  try:
    import OpenEXR
  except ImportError as error:
    raise InputError(
      'EXR maps need their extra: in a clone of the project, pip install -e ".[exr]".'
    ) from error
  header, *others = (part.header for part in OpenEXR.File(file, header_only=True).parts)
  is_deep = header["type"] not in (OpenEXR.scanlineimage, OpenEXR.tiledimage)
  if others or is_deep or len(header["channels"]) != 1:
    raise BadMapError("is not one flat image with a single channel")
  start, end = (corner.astype(int) for corner in header["dataWindow"])
  _check_shape(tuple((end - start + 1)[::-1].tolist()), "EXR", is_numeric=True)
  file.seek(0)
  (channel,) = OpenEXR.File(file, separate_channels=True).channels().values()
  return channel.pixels


def _check_shape(shape: tuple[int, ...], dtype: str, *, is_numeric: bool) -> None:
  axes = [length for length in shape if length != 1] if len(shape) > 2 else shape
  if len(axes) != 2 or min(axes) < 1 or not is_numeric:
    raise BadMapError(f"is {dtype:.40} of shape {shape}")
  if math.prod(shape) > MAX_PIXELS:
    raise BadMapError(f"has shape {shape}, which exceeds the limit of {MAX_PIXELS:,} pixels")
