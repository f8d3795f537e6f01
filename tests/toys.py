"""Tiny stand-ins for the data set and for pretrained models."""

import csv
import dataclasses
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import scipy.io
from PIL import Image
from pycocotools import mask as coco

import depthcues_jax as dc
from depthcues_jax.backbones import lora
from depthcues_jax.backbones.adapter import Adapter, fingerprint
from depthcues_jax.execution import Context
from depthcues_jax.features import TaskFeatures
from depthcues_jax.hardware import MemoryBudget
from depthcues_jax.tasks import TASKS
from depthcues_jax.workload import Workload, measure_splits

# None divides by 4 or 8, and one is smaller than four devices.
IMAGES = {"train": 11, "val": 3, "test": 5}
IMAGE_COUNT = sum(IMAGES.values())
PASSES = []


def rle(mask):
  return coco.encode(np.asfortranarray(mask, np.uint8))


def read_pickle(path):
  return pickle.loads(path.read_bytes())


def write_pickle(path, value):
  path.write_bytes(pickle.dumps(value))


def write_data(root, seed=0):
  """Writes the published layouts, with images of many sizes whose instances are not adjacent."""
  rng = np.random.default_rng(seed)

  def image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = Image.fromarray(rng.integers(20, 256, (4, 4, 3), np.uint8))
    size = rng.integers(17, 60, 2).tolist()
    coarse.resize(size).save(path)
    return size[::-1]

  def mask(shape):
    box = np.zeros(shape, bool)
    top, left = rng.integers(0, np.subtract(shape, 6))
    box[top : top + rng.integers(5, 20), left : left + rng.integers(5, 20)] = True
    return rle(box)

  def instances(folder, names, label="label"):
    shapes = [image(root / folder / name) for name in names]
    owners = rng.permutation([i for i in range(len(names)) for _ in range(1 + i % 3)])
    return [
      {
        "fname": names[i],
        label: int(rng.integers(2)),
        "red_obj_mask": mask(shapes[i]),
        "green_obj_mask": mask(shapes[i]),
      }
      for i in owners
    ]

  photos = {}
  for split, count in IMAGES.items():
    names = [f"{split}{i}.png" for i in range(count)]
    for name in names:
      image(root / "elevation_v1/images" / name)
    horizons = [{"fname": name, "label": list(rng.uniform(0.1, 0.5, 2))} for name in names]
    write_pickle(root / f"elevation_v1/{split}_data.pkl", horizons)

    shadows = instances(f"lightshadow_v1/images/{split}", names, label="class")
    stale = {9 - i: each | {"fname": f"/old/{each['fname']}"} for i, each in enumerate(shadows)}
    write_pickle(root / f"lightshadow_v1/{split}_annotations.pkl", stale)

    objects = [
      each | {"source": source, "img_fname": each["fname"]}
      for source, part in (("COCO", names[1:]), ("BSDS", names[:1]))
      for each in instances(f"occlusion_v4/images_{source}/{split}", part)
    ]
    write_pickle(root / f"occlusion_v4/{split}_data.pkl", objects)

    for place, part in (("indoor", names[:-1]), ("outdoor", names[:1])):  # They share a name.
      pairs = instances(f"size_v2/images_{place}", part)
      write_pickle(root / f"size_v2/{split}_data_{place}.pkl", pairs)

    pairs = instances("texturegrad_v1/images", names)
    write_pickle(root / f"texturegrad_v1/{split}_data.pkl", pairs)

    photos[split] = [f"{('ava', 'flickr')[i % 2]}/{split}{i}.jpg" for i in range(count)]
    for name in photos[split]:
      path = root / "perspective_v1/images" / name
      height, width = image(path)
      x, y = rng.uniform(2, 15, 2)
      lines = f"{width} {height}\n0 {height} {x} {y}\n{width} {height} {x} {y}\n"
      path.with_suffix(".txt").write_text(lines)
  (root / "perspective_v1/train_val_test_split.json").write_text(json.dumps(photos))
  return root


def resize(planes, size):
  """Pillow's bilinear enlargement of [H, W] or [H, W, C]."""
  if np.ndim(planes) == 3:
    return np.stack([resize(plane, size) for plane in np.moveaxis(planes, -1, 0)], axis=-1)
  image = Image.fromarray(np.asarray(planes, np.float32))
  return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def nyu_frame(number):
  """Pixels and depth that are smooth, but for a hole, negative depth and depth past 10 metres."""
  coarse = np.random.default_rng(number).integers(40, 216, (3, 4, 3), np.uint8)
  pixels = np.asarray(Image.fromarray(coarse).resize((640, 480), Image.Resampling.BILINEAR))
  depth = pixels[..., 0].astype(np.float32) / 30
  depth[:40, 200:300], depth[100:140, 300:400], depth[300:340, 100:200] = 0, -1, 10.5
  return pixels, depth


def write_depth_data(root):
  """NYUv2 with 10 / 1 / 3 frames, and DIW with three pairs an image, in both of its formats."""
  for folder in ("nyu_geonet", "nyuv2", "diw/DIW_train_val", "diw/DIW_test"):
    (root / folder).mkdir(parents=True)
  for number in range(11):
    pixels, depth = (np.pad(x, [(0, 1), (0, 1), (0, 0)][: x.ndim]) for x in nyu_frame(number))
    centred = (pixels + 0.5 - 2 * np.array([122.175, 116.169, 103.508])).astype("f")
    scipy.io.savemat(root / f"nyu_geonet/room_{number:02}.mat", {"img": centred, "depth": depth})
  images, depths = map(np.stack, zip(*map(nyu_frame, range(20, 25)), strict=True))
  labelled = {"images": images.transpose(0, 3, 1, 2), "depths": depths}
  write_pickle(root / "nyuv2/nyuv2_test.pkl", labelled | {"test_indices": np.array([0, 1, 4])})

  rng = np.random.default_rng(0)
  for split, count in IMAGES.items():
    part, entries, lines = "DIW_test" if split == "test" else "DIW_train_val", [], []
    sizes = rng.integers(17, 60, (count, 2)).tolist()
    for i, size in enumerate(sizes):
      coarse = Image.fromarray(rng.integers(20, 256, (4, 4, 3), np.uint8))
      coarse.resize(size).save(root / f"diw/{part}/{split}{i}.thumb", "JPEG")
    for i in rng.permutation(list(range(count)) * 3):
      width, height = sizes[i]
      y_a, y_b = (rng.choice(height, 2, replace=False) + 1).tolist()
      x_a, x_b = (rng.integers(width, size=2) + 1).tolist()
      name, points = f"{split}{i}.thumb", {"y_A": y_a, "x_A": x_a, "y_B": y_b, "x_B": x_b}
      # Higher is farther. The pickles' 1 stands for "<", as it may in the real ones.
      entries.append({"img_path": name, "label": int(y_a > y_b), **points})
      relation = ">" if y_a < y_b else "<"
      lines.append(f"./{part}/{name}\n{y_a},{x_a},{y_b},{x_b},{relation},{width},{height}\n")
    write_pickle(root / f"diw/{split}_data.pkl", entries)
    with (root / f"diw/{part}.csv").open("a") as file:
      file.writelines(lines)
  return root


def read_csv(path):
  with path.open(newline="") as file:
    return list(csv.DictReader(file))


def read_lines(path):
  return [json.loads(line) for line in path.read_text().splitlines()]


def toy_apply(params, images, layers):
  """Layer 0 has a 4 × 4 grid of 8 channels, and layer 1 a 2 × 2 grid of 16, at 16 pixels."""
  # Padding is black, and no toy image is.
  jax.debug.callback(lambda real: PASSES.extend([1] * int(real)), (images > 0).any((1, 2, 3)).sum())
  grids, x = {}, images
  for layer, patch in enumerate((4, 2)):
    batch, side = len(x), x.shape[1] // patch
    x = x.reshape(batch, side, patch, side, -1).swapaxes(2, 3).reshape(batch, side, side, -1)
    grids[layer] = x = jnp.tanh(x @ params[layer])
  return {layer: grids[layer] for layer in layers}


def backbone(seed=0, **changes):
  rng = np.random.default_rng(int(seed))
  fields = {
    "name": "toy",
    "apply": toy_apply,
    "params": [rng.normal(0, 0.2, shape).astype(np.float32) for shape in ((48, 8), (32, 16))],
    "layers": (0, 1),
    "preprocessing": dc.Preprocessing(size=16, mean=0, std=1),
  }
  return dc.Backbone(**fields | changes)


def create_features(model, task, splits, settings, layers=(0,)):
  """Of the given splits, other than an augmented one."""
  kept = {name: split for name, split in splits.items() if not task.augmented or name != "train"}
  workload = Workload(
    name=task.name,
    backbone=model,
    readout=task.readout,
    dtype=settings.dtype_for(model),
    layers=layers,
    sizes=measure_splits(kept),
    consumer="search",
  )
  return TaskFeatures(workload, splits, settings, Context(MemoryBudget(1e9, 1e9)))


def broken():
  model = backbone()
  return dataclasses.replace(model, params=[np.nan * each for each in model.params])


def with_batch_size(task, size):
  return dataclasses.replace(TASKS[task], batch_size=size)


def stored_features(cache_dir):
  """Every chunk in a cache, as float32, by its name."""
  paths = sorted(cache_dir.glob("features/*/layer_*/*-*"))
  return {path.relative_to(cache_dir): np.frombuffer(path.read_bytes()[:-8], "f") for path in paths}


def flip_a_bit(path):
  content = bytearray(path.read_bytes())
  content[len(content) // 2] ^= 1
  path.write_bytes(content)


VIT_CONFIG = {
  "model_type": "dinov2",
  "hidden_size": 16,
  "num_hidden_layers": 4,
  "num_attention_heads": 2,
  "patch_size": 4,
  "image_size": 16,
}


def vit_tensors():
  """A DINOv2 in transformers' layout, in which every tensor is random."""
  shapes = {
    "embeddings.cls_token": (1, 1, 16),
    "embeddings.mask_token": (1, 16),
    "embeddings.position_embeddings": (1, 17, 16),
  }
  weights = {"embeddings.patch_embeddings.projection": (16, 3, 4, 4), "layernorm": (16,)}
  for block in (f"encoder.layer.{i}" for i in range(4)):
    shapes |= {f"{block}.layer_scale{i}.lambda1": (16,) for i in (1, 2)}
    weights |= {f"{block}.norm{i}": (16,) for i in (1, 2)}
    weights |= {f"{block}.mlp.fc1": (64, 16), f"{block}.mlp.fc2": (16, 64)}
    for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
      weights[f"{block}.attention.{part}"] = (16, 16)
  for name, shape in weights.items():
    shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
  rng = np.random.default_rng(0)
  return {name: rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}


def write_checkpoint(folder, tensors, **config):
  folder.mkdir(exist_ok=True)
  safetensors.numpy.save_file(tensors, folder / "model.safetensors")
  (folder / "config.json").write_text(json.dumps(VIT_CONFIG | config))
  return folder


def adapter_for(model, blocks=(3,), targets=("query", "value"), spread=0.1):
  """As if trained, unless `spread` is 0."""
  layout = {"rank": 2, "blocks": list(blocks), "targets": list(targets)}
  rng, new = np.random.default_rng(0), lora.draw(lora.shapes(model.apply.spec, **layout), 0)
  factors = {k: x + spread * rng.standard_normal(x.shape, np.float32) for k, x in new.items()}
  return Adapter(base=model.name, base_weights=fingerprint(model), **layout, factors=factors)


def relative_error(actual, expected):
  assert np.shape(actual) == np.shape(expected)
  return np.linalg.norm(np.asarray(actual, float) - expected) / np.linalg.norm(expected)
