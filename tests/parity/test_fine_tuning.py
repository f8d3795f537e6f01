"""Whole runs of fine-tuning against timm and autograd, from the files to the last adapter."""

import copy

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import toys
from oracles import GRID, TimmViT
from PIL import Image
from torch.nn import functional

import depthcues_jax as dc
from benchmarks import torch_tuning
from depthcues_jax.tasks import CUE_NAMES, TASKS
from depthcues_jax.tuning import examples, steps

pytestmark = pytest.mark.parity
DINOV2, CLIP = TimmViT("vit_base_patch14_reg4_dinov2"), TimmViT("vit_base_patch16_clip_224")
DINOV3 = TimmViT("vit_small_patch16_dinov3")
EVERY_TARGET = ("query", "key", "value", "proj", "fc1", "fc2")
# The model and the config; and what should follow: blocks, targets, rank, rate and weight decay.
CASES = {
  "dinov2": (DINOV2, {}, ([3], ("query", "value"), 4, 1e-3, 0.1)),
  "released": (DINOV2, {"protocol": "released"}, ([3], ("query", "value"), 4, 1e-3, 0.1)),
  "clip": (CLIP, {"tune_recipe": "clip"}, (range(4), ("fc1", "fc2"), 4, 1e-4, 0.01)),
  "rotary": (DINOV3, {"tune_targets": EVERY_TARGET}, ([3], EVERY_TARGET, 4, 1e-3, 0.1)),
  "middle": (
    DINOV2,
    {"tune_blocks": "0,2", "tune_targets": EVERY_TARGET, "tune_rank": 2, "tune_rate": 3e-3},
    ([0, 2], EVERY_TARGET, 2, 3e-3, 0.1),
  ),
}
EPOCHS = 4  # Of six steps each, so that the warm-up has three.


def read_batch(cue, rows, config, preprocessing):
  """Pixels, masks and labels, with nothing of ours but the annotations' reader."""
  builder = TASKS[cue].builder(source_dir=config["data_dir"], data_dir=config["cache_dir"])
  size, views = preprocessing.size, 4 if cue == "perspective" else 1
  labels = builder.labels("train", released="protocol" in config)[rows // views].astype("f")
  images, masks = [], []
  for place, row in enumerate(rows):
    instance = builder.instances["train"][row // views]
    image = Image.open(builder.folder.path / instance.image).convert("RGB")
    pixels = np.asarray(image.resize((size, size), Image.Resampling.BICUBIC)) / 255
    for axis in (axis for axis in (0, 1) if row % views >> axis & 1):  # x, then y.
      pixels, labels[place, axis] = np.flip(pixels, 1 - axis), -labels[place, axis]
    images.append((pixels - preprocessing.mean) / preprocessing.std)
    if instance.masks:
      planes = torch.tensor(np.array([[mask.decode() for mask in instance.masks]], "f"))
      masks.append(functional.interpolate(planes, size, mode="nearest"))
  images = torch.tensor(np.array(images, "f")).permute(0, 3, 1, 2)
  return images, torch.cat(masks) if masks else None, torch.tensor(labels)


def paired(theirs, ours):
  """Each of PyTorch's trained parameters, with our array for it."""
  for name, array in ours["factors"].items():
    block, target, factor = name.split(".")
    yield getattr(theirs.adapter[f"{block}_{target.removesuffix('_lora')}"], factor), array
  for layer, name in ((0, "fc1"), (2, "fc2")) if "head" in ours else ():
    for kind, array in ours["head"]["params"][name].items():
      yield getattr(theirs.head[layer], kind), array


def adopt(theirs, ours):
  for parameter, array in paired(theirs, ours):
    parameter.data = torch.tensor(array)


@pytest.mark.parametrize("case", CASES)
def test_losses_gradients_and_the_last_adapter(case, data_dir, tmp_path, monkeypatch):
  oracle, config, (blocks, targets, rank, rate, decay) = CASES[case]
  (tmp_path / "base").mkdir()
  oracle.save(vit := oracle.small(), tmp_path / "base")
  model = dc.load_backbone(tmp_path / "base", image_size=GRID * oracle.patch)
  config = config | {"data_dir": data_dir, "cache_dir": tmp_path / "cache", "tune_epochs": EPOCHS}

  taken, rows_of, take_step, batch = [], {}, steps.take_step, examples.Examples.batch
  differentiate = jax.jit(steps.loss_and_gradients, static_argnums=0)

  def noted_batch(self, rows):
    made = batch(self, rows)
    rows_of[id(made)] = rows
    return made

  def noted_step(program, frozen, state, made, cue, *rest):
    found = state.trained, *differentiate(program, frozen, state.trained, made, cue)
    taken.append((CUE_NAMES[cue], rows_of[id(made)], *jax.tree.map(np.array, found)))
    return take_step(program, frozen, state, made, cue, *rest)

  monkeypatch.setattr(examples.Examples, "batch", noted_batch)
  monkeypatch.setattr(steps, "take_step", noted_step)
  folder = dc.train_adapter(model, workdir=tmp_path / "work", **config)

  def backward(theirs, cue, rows):
    images, masks, labels = read_batch(cue, rows, config, model.preprocessing)
    features = torch_tuning.read(theirs.grid(images), masks, "protocol" in config)
    theirs.zero_grad()
    (loss := theirs.loss(cue, features, labels)).backward()
    return loss.item()

  # One is given our weights at each step. The other has them only at the start, and trains.
  twin, theirs = (torch_tuning.Tuned(copy.deepcopy(vit), blocks, targets, rank) for _ in range(2))
  adopt(theirs, taken[0][2])
  adamw, schedule = theirs.optimiser(rate, decay, steps=len(taken))
  errors = []
  for cue, rows, trained, our_loss, our_gradients in taken:
    adopt(twin, trained)
    errors.append(abs(our_loss / backward(twin, cue, rows) - 1))
    for parameter, gradient in paired(twin, our_gradients):
      if gradient.any() or parameter.grad.any():  # A's is zero while B is.
        errors.append(toys.relative_error(gradient, parameter.grad.numpy()))
    backward(theirs, cue, rows)
    adamw.step()
    schedule.step()
  factors = safetensors.numpy.load_file(f"{folder}/adapter.safetensors")
  last = [
    toys.relative_error(x, y.detach().numpy()) for y, x in paired(theirs, {"factors": factors})
  ]
  print(f"{case}: losses and gradients {max(errors):.1e}, adapter {max(last):.1e}")
  assert (len(taken), len(last)) == (6 * EPOCHS, 2 * len(theirs.adapter))
  assert max(*errors, *last) < 5e-5

  images, _, _ = read_batch(cue, rows, config, model.preprocessing)
  with torch.no_grad():
    expected = theirs.grid(images).permute(0, 2, 3, 1).numpy()
  tuned = dc.load_backbone(folder)(images.permute(0, 2, 3, 1).numpy(), [3])[3]
  assert toys.relative_error(tuned, expected) < 2e-5
