"""Draws a few right and wrong test examples, with their questions and answers on the photos."""

import io
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from depthcues_jax.answers import HORIZON, VANISHING_POINT, Graded
from depthcues_jax.data import Split
from depthcues_jax.tasks import Task
from tfds_builders import masks_of, nyuv2
from tfds_builders.images import decode_image

_EACH_KIND = 3
_SIDE = 400
_MASK_COLOURS = ((255, 40, 40), (0, 230, 60))
_TRUTH, _PREDICTION = "#00e5ff", "#ffd600"


class Example(NamedTuple):
  verdict: str
  image: str
  caption: str
  jpeg: bytes


def examples(task: Task, split: Split, graded: Graded, threshold: Any) -> Iterator[Example]:
  """They are spread over the split. Of depth maps, which are never just right, the extremes."""
  columns = task.answer.columns(graded, split.labels, threshold)
  if task.answer.dense:
    order, count = np.argsort(columns["delta1"]), min(_EACH_KIND, len(split) // 2)
    chosen = {"best": order[::-1][: max(count, 1)], "worst": order[:count]}
  else:
    correct = np.asarray(columns["correct"], bool)
    chosen = {"right": _spread(np.flatnonzero(correct)), "wrong": _spread(np.flatnonzero(~correct))}
  records = split.record_of_example()
  for verdict, numbers in chosen.items():
    for number in numbers.tolist():
      record, slot = split.records[records[number]], split.positions[records[number]].index(number)
      photo = decode_image(record["image"], split.images[number])
      photo = photo.resize([max(side * _SIDE // max(photo.size), 1) for side in photo.size])
      prediction = None if graded.predictions is None else graded.predictions[number]
      photo = _annotate(photo, task, record, slot, split.labels[number], prediction)
      photo.save(file := io.BytesIO(), "JPEG", quality=80)
      cells = {name: values[number] for name, values in columns.items()}
      yield Example(verdict, split.images[number], _caption(cells), file.getvalue())


def _spread(numbers: np.ndarray) -> np.ndarray:
  parts = np.array_split(numbers, _EACH_KIND)
  return np.array([part[len(part) // 2] for part in parts if len(part)], int)


def _caption(cells: Mapping[str, Any]) -> str:
  shown = ("label", "prediction", "error", "delta1", "rmse", "abs_rel")
  return ", ".join(f"{name} {float(cells[name]):.3g}" for name in shown if name in cells)


def _annotate(
  photo: Image.Image, task: Task, record: Any, slot: int, label: Any, prediction: Any
) -> Image.Image:
  if task.answer.dense:
    return _beside(photo, [label] if prediction is None else [label, prediction])
  if not task.readout.bulky:  # Nothing else should be red or green.
    photo = photo.convert("L").convert("RGB")
  for masks in masks_of(record)[slot : slot + 1]:
    for mask, colour in zip(masks, _MASK_COLOURS, strict=False):
      cover = Image.fromarray(140 * mask.decode()).resize(photo.size, Image.Resampling.BOX)
      photo.paste(colour, mask=cover)
  pen, size = ImageDraw.Draw(photo), np.array(photo.size)
  if "points" in record:
    places = ((record["points"][slot] + 0.5) / record["frame"][slot])[:, ::-1] * size
    for place, colour, letter in zip(places, _MASK_COLOURS, "AB", strict=True):
      pen.circle(place.tolist(), 9, colour, "white", 2)
      pen.text(place.tolist(), letter, "black", anchor="mm", font_size=12)
  for answer, ink, width in ((label, _TRUTH, 5), (prediction, _PREDICTION, 3)):
    if task.answer == HORIZON:
      ends = size * [(0, answer[0] + 0.5), (1, answer[0] + answer[1] + 0.5)]
      pen.line(ends.ravel().tolist(), ink, width)
    elif task.answer == VANISHING_POINT:
      place = (answer + 0.5) * size
      inside = np.clip(place, 0, size)
      # One that lies beyond the photo is an empty ring at its edge.
      fill = ink if np.array_equal(place, inside) else None
      pen.circle(inside.tolist(), 2 * width + 1, fill, ink, 3)
  return photo


def _beside(photo: Image.Image, maps: list[np.ndarray]) -> Image.Image:
  """Near is bright, on the scale of the first map. Holes are black."""
  import matplotlib  # Slow to import.

  known = maps[0][maps[0] > 0]
  near, far = (known.min(), known.max()) if known.size else (0, nyuv2.MAX_DEPTH)
  panels = [np.asarray(photo)]
  for depth in maps:
    colours = matplotlib.colormaps["viridis_r"]((depth - near) / max(far - near, 1e-3), bytes=True)
    picture = Image.fromarray(colours[..., :3] * (depth > 0)[..., None])
    panels.append(np.asarray(picture.resize(photo.size)))
  return Image.fromarray(np.hstack(panels)).reduce(2)
