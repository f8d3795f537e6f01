"""What a workdir keeps about a result for its reports: the run, the curves and some examples."""

import dataclasses
import io
import json
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

from PIL import Image

from depthcues_jax import storage
from depthcues_jax.curves import Point
from depthcues_jax.gallery import Example
from depthcues_jax.progress import say
from depthcues_jax.results_file import find_format_errors
from tfds_builders.errors import InputError

DETAIL_FILES = _RUN, _CURVES, _EXAMPLES = ("run.json", "curves.jsonl", "examples.jsonl")
# The loss and the score of an epoch that diverged are not finite.
_POINT_FORMAT = {"layer": int, "seed": int, "epoch": int, "loss": object, "validation": object}
_EXAMPLE_FORMAT = dict.fromkeys(Example._fields, str)


@dataclasses.dataclass(frozen=True)
class Details:
  """A report does without any part that is absent."""

  folder: pathlib.Path

  def write_run(self, run: Mapping[str, Any], curves: Iterable[Point]) -> None:
    write_lines(self.folder / _RUN, [run])
    write_lines(self.folder / _CURVES, curves)

  def write_examples(self, examples: Iterable[Example]) -> None:
    self.folder.mkdir(parents=True)
    listed = []
    for index, example in enumerate(examples):
      (self.folder / f"{index}.jpg").write_bytes(example.jpeg)
      listed.append(example._asdict() | {"jpeg": f"{index}.jpg"})
    write_lines(self.folder / _EXAMPLES, listed)

  def run(self) -> dict[str, Any]:
    return next(iter(read_lines(self.folder / _RUN, {"config": dict})), {})

  def curves(self) -> list[Point]:
    return read_lines(self.folder / _CURVES, _POINT_FORMAT)

  def examples(self) -> list[Example]:
    """Omits those whose images cannot be read, and names their files."""
    examples = []
    for index, fields in enumerate(read_lines(self.folder / _EXAMPLES, _EXAMPLE_FORMAT)):
      path = self.folder / f"{index}.jpg"
      try:
        Image.open(io.BytesIO(jpeg := path.read_bytes())).load()
      except OSError:
        say(f"{path} is missing or damaged, so the report omits that example.")
      else:
        examples.append(Example(fields["verdict"], fields["image"], fields["caption"], jpeg))
    return examples


def write_lines(path: pathlib.Path, values: Iterable[Any]) -> None:
  with storage.writing(path) as file:
    file.write("".join(f"{json.dumps(value)}\n" for value in values).encode())


def read_lines(path: pathlib.Path, line_format: Mapping[str, Any]) -> list[Any]:
  """`line_format` is as for `find_format_errors`. An absent file has no lines."""
  try:
    values = list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []
    for error_text in find_format_errors(values, [line_format], "lines"):
      raise ValueError(error_text)
  except ValueError as error:
    raise InputError(f"{path} is damaged: {error}. A report can do without it.") from error
  return values
