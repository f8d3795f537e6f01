"""What the data checks need to know about each image, stored so that they read no image again."""

import json
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

Anomalies = dict[str, list[int]]  # The indices of the affected instances, by description.


class ImageSummary(NamedTuple):
  content_hash: int  # Of the file's bytes.
  height: int
  width: int
  anomalies: Anomalies  # Those that only the record's content shows.


def write_summaries(directory: pathlib.Path, split: str, summaries: Sequence[ImageSummary]) -> None:
  _get_path(directory, split).write_text(json.dumps(summaries, separators=(",", ":")))


def read_summaries(directory: pathlib.Path, split: str) -> list[ImageSummary]:
  return list(map(ImageSummary._make, json.loads(_get_path(directory, split).read_bytes())))


def _get_path(directory: pathlib.Path, split: str) -> pathlib.Path:
  return directory / f"{split}-images.json"  # The seal has a checksum of every JSON file.
