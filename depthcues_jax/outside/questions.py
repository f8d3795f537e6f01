"""Writes a split's questions as plain files, for models that the runner cannot load."""

import io
import pathlib
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from depthcues_jax import data, hardware, spreadsheets
from depthcues_jax.manifest import stage_directory
from depthcues_jax.progress import progress_bar
from depthcues_jax.settings import Settings
from depthcues_jax.tasks import Task
from tfds_builders.builder import Instance, TaskBuilder
from tfds_builders.errors import InputError
from tfds_builders.images import convert_to_rgb
from tfds_builders.validation import validate_image


def export(folder: pathlib.Path, task: Task, split: str, settings: Settings) -> pathlib.Path:
  """Writes the images and masks, and then the table of questions, whose path it returns."""
  with stage_directory(folder) as staging:
    builder = data.open_builder(task, split, settings)
    table = _write_split(staging, task, split, builder, settings.protocol)
  return folder / table.name


def _write_split(
  folder: pathlib.Path, task: Task, split: str, builder: TaskBuilder, protocol: str
) -> pathlib.Path:
  instances, images = builder.instances[split], builder.instances_by_image(split)

  def write(image: str) -> dict[int, dict[str, Any]]:
    size = _write_image(builder.read_image(image), folder / image)
    return {i: _question(instances[i], i, size, folder) for i in images[image]}

  rows: dict[int, dict[str, Any]] = {}
  with progress_bar(f"{task.name}: {split} questions", len(images), "images") as bar:
    for written in hardware.map_ahead(write, images, hardware.core_count(), ahead=16):
      rows |= written
      bar.update()
  columns = {name: [rows[i][name] for i in range(len(rows))] for name in rows[0]}
  if not task.answer.dense:
    if split != "test":  # They show what an answer means, and can serve as examples in a prompt.
      columns |= _labels(task, builder.labels(split, released=protocol == "released"))
    columns |= {name: [""] * len(rows) for name in task.answer.answer_columns}
  spreadsheets.write_rows(folder / "questions.csv", [each.image for each in instances], columns)
  return folder / "questions.csv"


def _write_image(content: bytes, path: pathlib.Path) -> tuple[int, int]:
  """Copies a file, and gives its height and width."""
  validate_image(content, path.name)
  image = Image.open(io.BytesIO(content))
  path.parent.mkdir(parents=True, exist_ok=True)
  if image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
    path.write_bytes(content)
  else:  # Most readers would turn it, and the masks and points would no longer fit.
    Image.fromarray(np.asarray(convert_to_rgb(image))).save(path, image.format, quality=100)
  return image.height, image.width


def _question(
  instance: Instance, number: int, size: tuple[int, int], folder: pathlib.Path
) -> dict[str, Any]:
  cells: dict[str, Any] = {}
  for colour, mask in zip(("red", "green"), instance.masks, strict=False):
    cells[f"{colour}_mask"] = name = f"masks/{number}_{colour}.png"
    (folder / name).parent.mkdir(exist_ok=True)
    try:
      Image.fromarray(255 * mask.decode()).save(folder / name, compress_level=1)
    except ValueError as error:
      raise InputError(f"A mask of {instance.image} is damaged: {error}.") from error
  for letter, point in zip("ab", instance.points, strict=False):
    pixel = (np.array(point) + 0.5) * size / (instance.frame or size)
    cells[f"y_{letter}"], cells[f"x_{letter}"] = np.clip(pixel, 0, np.subtract(size, 1)).astype(int)
  return cells


def _labels(task: Task, labels: np.ndarray) -> dict[str, Any]:
  names = [name.replace("prediction", "label") for name in task.answer.answer_columns]
  columns = labels.reshape(len(labels), -1).T
  return {name: [f"{x:.7g}" for x in column] for name, column in zip(names, columns, strict=True)}
