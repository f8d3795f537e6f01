"""Synthetic scenes with exact labels for every task, in the published file layouts."""

import pathlib
from collections.abc import Callable, Iterator

import numpy as np

from depthcues_jax.demo import balance, labels, layouts, raycast, scenes
from depthcues_jax.tasks import TASKS
from tfds_builders import SPLITS, nyuv2

VERSION = 2  # Names the cache folder, so raise it whenever the scenes or their labels change.
# In each task's folder, so that results say what they are wherever it goes.
MARKER = "SYNTHETIC.txt"

# Images in each split. Every one costs the demo a backbone pass. Those that train `perspective`
# cost four, because of the flips, and those that train `nyuv2` one an epoch.
_IMAGES = {
  "elevation": (192, 32, 64),
  "light_shadow": (160, 30, 70),
  "occlusion": (110, 30, 90),
  "perspective": (128, 24, 64),
  "size": (70, 20, 70),
  "texture_grad": (40, 15, 55),
  "nyuv2": (64, 0, 32),  # The builder takes its validation frames from the training ones.
  "diw": (80, 20, 50),
}
# Examples of a binary cue kept for each image, on average. The fewer, the closer the twins.
_KEPT = {"light_shadow": 4, "occlusion": 3, "size": 4, "texture_grad": 5}

Advance = Callable[[int], object]


def scene_count(task: str) -> int:
  """The number of images that `write_task` renders, over all three splits."""
  return sum(_split_sizes(task).values())


def write_task(task: str, data_dir: pathlib.Path, advance: Advance = int) -> None:
  """Writes a task's train, val and test splits, the same on every call.

  Args:
    task: Its name, such as "size".
    data_dir: Gets the task's published folder, such as `size_v2`.
    advance: Called with the number of images finished since its last call.
  """
  sizes = _split_sizes(task)
  folder = data_dir / TASKS[task].builder.FOLDER
  if TASKS[task].answer.dense:
    for split, count in sizes.items():
      layouts.write_frames(_frames(task, split, count, advance), folder, split)
  else:
    _write_examples(task, folder, advance)
  (folder / MARKER).write_text("Scenes rendered by depthcues-jax. They are not DepthCues.\n")


def _random_stream(task: str, split: str) -> np.random.Generator:
  return np.random.default_rng(list(f"{task}/{split}".encode()))


def _frames(task: str, split: str, count: int, advance: Advance) -> Iterator[raycast.View]:
  rng = _random_stream(task, split)
  for _ in range(count):
    yield raycast.render(getattr(scenes, task)(rng), max(nyuv2.FRAME))
    advance(1)


def _write_examples(task: str, folder: pathlib.Path, advance: Advance) -> None:
  splits = {}
  for split, count in _split_sizes(task).items():
    rng, examples = _random_stream(task, split), []
    for number in range(count):
      name, scene = f"{split}_{number:03}.jpg", getattr(scenes, task)(rng)
      view = raycast.render(scene)
      layouts.write_image(view.image, folder, task, split, name)
      examples += [(name, example) for example in getattr(labels, task)(scene, view, rng)]
      advance(1)
    if task in _KEPT:
      kept = balance.matched([example for _, example in examples], _KEPT[task] * count)
      examples = [examples[i] for i in kept]
    splits[split] = examples
  layouts.write_labels(splits, folder, task)


def _split_sizes(task: str) -> dict[str, int]:
  if task not in _IMAGES:
    raise ValueError(f"There are no demo scenes for {task!r}. Choose from {', '.join(_IMAGES)}.")
  return dict(zip(SPLITS, _IMAGES[task], strict=True))
