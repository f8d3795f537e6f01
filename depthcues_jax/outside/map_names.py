"""Matches the depth map files in a directory with a split's images."""

import pathlib
import re
from collections.abc import Collection, Iterable, Sequence

from depthcues_jax.outside import coverage, map_files
from tfds_builders import nyuv2
from tfds_builders.errors import first_few

_OUTPUT_SUFFIX = re.compile(r"_(pred|depth|disp)$")  # Inference scripts append these.


def find_maps(directory: pathlib.Path, images: Sequence[str]) -> list[pathlib.Path]:
  """Returns the map of each image. That of `photo.jpg` is `photo.npy` or `photo.jpg.npy`.

  Subdirectories are searched if `directory` itself holds no map.
  """
  stems = {
    spelling: path.stem
    for path in map(pathlib.PurePath, images)
    for spelling in (path.name, path.stem, path.stem.removesuffix(nyuv2.SQUARE))
  }
  expected = dict.fromkeys(stems.values())
  files = _select_maps(directory.glob("[!.]*")) or _select_maps(directory.rglob("[!.]*"))
  names = [
    stems.get(path.stem) or stems.get(_OUTPUT_SUFFIX.sub("", path.stem), path.stem)
    for path in files
  ]
  if not any(name in expected for name in names):
    names = _match_frame_numbers(names, expected)
  contents = first_few(sorted(path.name for path in directory.glob("[!.]*"))) or "nothing"
  advice = (
    f"It needs one map for each image, such as {next(iter(expected))}.npy, and no other."
    f" {map_files.DESCRIPTION} The directory holds {contents}."
  )
  coverage.refuse_faults(directory, coverage.mismatches(names, expected, "map(s)"), advice)
  by_name = dict(zip(names, files, strict=True))
  return [by_name[pathlib.PurePath(image).stem] for image in images]


def _select_maps(paths: Iterable[pathlib.Path]) -> list[pathlib.Path]:
  return sorted(x for x in paths if x.suffix.lower() in map_files.SUFFIXES and x.is_file())


def _match_frame_numbers(names: list[str], expected: Collection[str]) -> list[str]:
  """Translates names such as `kitchen_rgb_00000` and `pred_0001` to those of NYUv2's test frames.

  Extractions of the labelled set count from 0 or from 1. Every frame needs exactly one map, which
  only one of the two offsets can give. A name's frame number is its last longest run of digits.
  """
  matches = (re.fullmatch(rf"nyu_(\d+){nyuv2.SQUARE}", name) for name in expected)
  frames = {int(match[1]): match[0] for match in matches if match}
  numbers = [int(max(re.findall("[0-9]+", x)[::-1], key=len, default=-2)) for x in names]
  offset = max((0, 1), key=lambda offset: sum(number + offset in frames for number in numbers))
  return [frames.get(number + offset, name) for number, name in zip(numbers, names, strict=True)]
