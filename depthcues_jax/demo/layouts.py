"""Writes images and labels where, and as, the published DepthCues folders hold them."""

import itertools
import json
import pathlib
import pickle
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import scipy.io
from PIL import Image
from pycocotools import mask as coco_mask

from depthcues_jax.demo.labels import Example
from depthcues_jax.demo.raycast import SIDE, View
from tfds_builders import nyuv2

Split = Sequence[tuple[str, Example]]  # Each example with its image's file name.

# The layouts sort images by where the photos came from, so the scenes borrow one source each.
_IMAGE_FOLDERS = {
  "diw": "DIW_{part}",
  "elevation": "images",
  "light_shadow": "images/{split}",
  "occlusion": "images_COCO/{split}",
  "perspective": "images/flickr",
  "size": "images_outdoor",
  "texture_grad": "images",
}


def write_image(image: np.ndarray, folder: pathlib.Path, task: str, split: str, name: str) -> None:
  part = "test" if split == "test" else "train_val"
  path = folder / _IMAGE_FOLDERS[task].format(split=split, part=part) / name
  path.parent.mkdir(parents=True, exist_ok=True)
  Image.fromarray(image).save(path, quality=95, subsampling=0)


def write_labels(splits: Mapping[str, Split], folder: pathlib.Path, task: str) -> None:
  """Writes a task's annotations, once its images are in place."""
  if task == "perspective":
    _write_vanishing_points(splits, folder)
    return
  if task == "diw":
    _write_pairs([*splits["train"], *splits["val"]], folder, "DIW_train_val")
    _write_pairs(splits["test"], folder, "DIW_test")
  for split, examples in splits.items():
    records = [_record(task, name, example) for name, example in examples]
    if task == "light_shadow":
      _pickle(dict(enumerate(records)), folder / f"{split}_annotations.pkl")
    elif task == "size":
      _pickle([], folder / f"{split}_data_indoor.pkl")
      _pickle(records, folder / f"{split}_data_outdoor.pkl")
    else:
      _pickle(records, folder / f"{split}_data.pkl")


def _record(task: str, name: str, example: Example) -> dict[str, object]:
  record: dict[str, object] = {"class" if task == "light_shadow" else "label": example.label}
  for key, mask in zip(("red_obj_mask", "green_obj_mask"), example.masks, strict=False):
    record[key] = coco_mask.encode(np.asfortranarray(mask, np.uint8))
  if task == "diw":
    points = zip(("y_A", "x_A", "y_B", "x_B"), example.points, strict=True)
    return record | {"img_path": name} | {key: value + 1 for key, value in points}
  if task == "occlusion":
    return record | {"source": "COCO", "img_fname": name, "name": "solid"}
  return record | {"fname": name}


def _write_vanishing_points(splits: Mapping[str, Split], folder: pathlib.Path) -> None:
  for name, example in itertools.chain(*splits.values()):
    x, y = np.array(example.label) * SIDE + 0.5  # The format puts the first pixel's centre at 1.
    lines = "".join(f"{corner} {SIDE} {x:.4f} {y:.4f}\n" for corner in (1, SIDE))
    path = folder / _IMAGE_FOLDERS["perspective"] / name
    path.with_suffix(".txt").write_text(f"{SIDE} {SIDE}\n{lines}")
  paths = {split: [f"flickr/{name}" for name, _ in examples] for split, examples in splits.items()}
  (folder / "train_val_test_split.json").write_text(json.dumps(paths))


def _write_pairs(examples: Split, folder: pathlib.Path, part: str) -> None:
  """DIW's own format, against which depth maps are scored."""
  with (folder / f"{part}.csv").open("w") as file:
    for name, example in examples:
      cells = (*(value + 1 for value in example.points), ">" if example.label else "<", SIDE, SIDE)
      print(f"./{part}/{name}", ",".join(map(str, cells)), sep="\n", file=file)


def write_frames(views: Iterable[View], data_dir: pathlib.Path, split: str) -> None:
  """Cuts square views down to NYUv2's frames, with no depth in the sky, as a sensor would have."""
  rows = slice(nyuv2.LEFT, nyuv2.LEFT + nyuv2.FRAME[0])
  frames = ((view.image[rows], np.nan_to_num(view.depth[rows], posinf=0)) for view in views)
  folder = data_dir / (nyuv2.LABELLED if split == "test" else nyuv2.GEONET)
  folder.mkdir(parents=True, exist_ok=True)
  if split == "test":
    images, depths = map(np.stack, zip(*frames, strict=True))
    content = {"images": np.moveaxis(images, -1, 1), "depths": depths}
    _pickle(content | {"test_indices": list(range(len(images)))}, folder / "nyuv2_test.pkl")
    return
  for number, (image, depth) in enumerate(frames):
    centred = image.astype(np.int16) - nyuv2.GEONET_OFFSET.astype(np.int16)
    scipy.io.savemat(folder / f"{split}_{number:03}.mat", {"img": centred, "depth": depth})


def _pickle(records: object, path: pathlib.Path) -> None:
  path.write_bytes(pickle.dumps(records))
