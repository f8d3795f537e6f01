"""Fine-tuning: its steps, the whole schedule projected, and a small one for real."""

import functools
import pickle
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import timm
import torch
from PIL import Image
from pycocotools import mask as coco
from torch.nn import functional

import depthcues_jax as dc
from benchmarks import photos, projection, timing, torch_tuning
from benchmarks.timing import OURS, TORCH_DEVICE, Session, Work
from depthcues_jax import hardware, numerics
from depthcues_jax.backbones import lora
from depthcues_jax.backbones.adapter import plain_vit
from depthcues_jax.backbones.backbone import Backbone
from depthcues_jax.extraction import get_default_batch_size
from depthcues_jax.tasks import CUE_NAMES, CUES
from depthcues_jax.tuning import steps
from depthcues_jax.tuning.frozen import get_frozen_workload
from depthcues_jax.tuning.recipes import RECIPES, Recipe
from depthcues_jax.tuning.schedule import BATCH_SIZE

_RECIPE, _BLOCK, _SIZE, _GRID = RECIPES["dinov2"], 11, 518, 37
# The cue, and the share of the image that its masks cover.
_CASES = {
  "whole image": ("elevation", 1),
  "small regions": ("size", 0.2),
  "large regions": ("size", 1),
}
_VALIDATION_SHARE = 1 / 2  # Of a training step, since there is no backward pass.
_PLAIN, _STORED = "plain", "stored blocks"


def recipes(session: Session) -> None:
  # On a CPU a whole batch would take the plain loop a minute, and 14 GB for its enlarged grids.
  batch = BATCH_SIZE if hardware.on_accelerator() else 2
  model, peer = dc.load_backbone("random:dinov2-b14"), _peer("vit_base_patch14_dinov2", _SIZE)
  contenders = {}
  for name, (cue, share) in _CASES.items():
    contenders[f"{name} {OURS}"] = _our_step(model, _RECIPE, cue, share, 4 * batch), 4 * batch
    contenders[f"{name} {_PLAIN}"] = _peer_step(peer, cue, batch, stored=False), batch
    contenders[f"{name} {_STORED}"] = _peer_step(peer, cue, batch, stored=True), batch
  contenders |= {
    f"pass {k}": (work, batch) for k, work in _frozen_passes(model, peer, batch).items()
  }
  seconds = {name: each.seconds for name, each in session.race(contenders).items()}

  print(f"\n| Fine-tuning `dinov2-b14` | Ours | PyTorch, {_PLAIN} | Ratio | {_STORED} | Ratio |")
  print("|---" * 6 + "|")
  kinds = (OURS, _PLAIN, _STORED)
  for name in _CASES:
    _print_row(f"An example, {name}", [seconds[f"{name} {kind}"] for kind in kinds])
  for regions in ("small regions", "large regions"):
    _print_row(f"Projected schedule, {regions}", [_project(seconds, x, regions) for x in kinds])
  _clip_recipe(session, batch)
  _small_schedule(session)


def _print_row(name: str, seconds: list[float]) -> None:
  peers = (f"{timing.duration(each)} | {each / seconds[0]:.1f}" for each in seconds[1:])
  print(f"| {name} | {timing.duration(seconds[0])} | {' | '.join(peers)} |", flush=True)


def _project(seconds: Mapping[str, float], kind: str, regions: str) -> float:
  """Ours is charged for its validations, and for a pass of even the test images."""
  total = projection.PASSES * seconds.get(f"pass {kind}", 0)
  for cue in CUES:
    examples: float = _RECIPE.epochs * min(each.published_sizes[0] for each in CUES)
    if kind == OURS:
      examples += _VALIDATION_SHARE * len(_RECIPE.validated_epochs) * cue.published_sizes[1]
    total += examples * seconds[f"{'whole image' if cue.readout.bulky else regions} {kind}"]
  return total


def _clip_recipe(session: Session, batch: int) -> None:
  recipe, model = RECIPES["clip"], dc.load_backbone("random:clip-b16")
  ours = _our_step(model, recipe, "elevation", 1, 4 * batch)
  peer = _peer("vit_base_patch16_clip_224", model.preprocessing.size, recipe)
  theirs = _peer_step(peer, "elevation", batch, stored=False)
  timings = session.race({OURS: (ours, 4 * batch), _PLAIN: (theirs, batch)})
  _print_row("An example of `clip-b16`, by its recipe", [x.seconds for x in timings.values()])


def _blocks(recipe: Recipe) -> range:
  return range(_BLOCK if recipe.blocks == "last" else 0, _BLOCK + 1)


def _peer(name: str, pixels: int, recipe: Recipe = _RECIPE) -> torch_tuning.Tuned:
  vit = timm.create_model(name, img_size=pixels)
  return torch_tuning.Tuned(vit, _blocks(recipe), recipe.targets, recipe.rank).to(TORCH_DEVICE)


def _autocast() -> Any:
  enabled = numerics.resolve_dtype("auto") == "bfloat16"
  return torch.autocast(TORCH_DEVICE, enabled=enabled, dtype=torch.bfloat16)


def _peer_step(peer: Any, cue: str, batch: int, *, stored: bool) -> Work:
  """With `stored`, it starts from the frozen blocks' output, and its masks are patch weights."""
  adamw, _ = peer.optimiser(_RECIPE.rate, _RECIPE.weight_decay, 10**4)
  draw = functools.partial(torch.rand, batch, device=TORCH_DEVICE)
  images = draw(3, *peer.vit.patch_embed.img_size)
  streams, weights = draw(_GRID**2 + 1, 768), draw(1, _GRID**2 + 1)
  masks, labels = (None, draw(2)) if cue == "elevation" else (draw(2, _SIZE, _SIZE), draw())

  def step() -> None:
    adamw.zero_grad()
    with _autocast():
      if stored:
        features = (weights @ peer.vit.blocks[_BLOCK](streams))[:, 0] / _GRID**2
      else:
        features = torch_tuning.read(peer.grid(images), masks)
      loss = peer.loss(cue, features, labels)
    loss.backward()
    adamw.step()

  return step


def _our_step(model: Backbone, recipe: Recipe, cue: str, share: float, count: int) -> Work:
  spec, size, dtype = plain_vit(model), model.preprocessing.size, str(model.dtype)
  side, blocks, mesh = size // spec.patch, _blocks(recipe), hardware.global_mesh()
  program = steps.Program(spec, dtype, blocks, (side, side), get_default_batch_size(size), mesh)
  frozen = hardware.replicate({f"block{i}": model.params[f"block{i}"] for i in blocks}, mesh)
  factors = lora.draw(lora.shapes(spec, recipe.rank, blocks, recipe.targets), 0)
  states = [hardware.replicate(steps.start(spec.width, factors, 0), mesh)]
  streams = np.random.default_rng(0).random((count, side**2 + 1, spec.width), np.float32)
  weights, ones = np.zeros((count, 2, side**2), np.float32), np.ones((count, 2), np.float32)
  weights[..., : int(share * side**2)] = 1 / int(share * side**2)
  batch = steps.Batch(streams.astype(dtype), weights, ones, ones, np.ones(count, bool))

  def step() -> Any:
    states[0], loss = steps.take_step(
      program, frozen, states[0], batch, CUE_NAMES.index(cue), 0.0, 0.1
    )
    return loss

  return step


def _frozen_passes(model: Backbone, peer: Any, batch: int) -> dict[str, Work]:
  part = get_frozen_workload(model, _BLOCK, {}, 0).backbone
  images = np.zeros((batch, _SIZE, _SIZE, 3), np.float32)
  groups = np.array_split(images, max(batch // get_default_batch_size(_SIZE), 1))

  def run(group: np.ndarray) -> None:
    jax.block_until_ready(part(group))

  def ours() -> None:
    list(hardware.map_ahead(run, groups, hardware.overlapping_batches()))

  def theirs() -> None:
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2).to(TORCH_DEVICE)
    with torch.inference_mode(), _autocast():
      peer.vit.forward_intermediates(pixels, [_BLOCK - 1], stop_early=True, intermediates_only=True)

  return {OURS: ours, _STORED: theirs}


def _small_schedule(session: Session) -> None:
  """All 40 epochs, from the files on. Both of our runs extract, but only the first compiles."""
  size, count = 224, 12
  data_dir = photos.write_photos(session.folder / "tuning", (count, 2, 1))
  config: dict[str, Any] = {"data_dir": data_dir, "image_size": size}
  train = functools.partial(dc.train_adapter, "random:dinov2-s14", tune_on="elevation,texture_grad")
  first, second = (
    timing.time_once(functools.partial(train, workdir=x, cache_dir=x, **config)).seconds
    for x in (data_dir / "first", data_dir / "second")
  )
  theirs = timing.time_once(lambda: _plain_loop(data_dir, size, count)).seconds
  print(f"\nMeasured: `dinov2-s14` at {size} pixels, on two cues of {count} images.")
  _print_row("The whole schedule", [second, theirs])
  _print_row("The same with its compilation", [first, theirs])


def _plain_loop(data_dir: Any, size: int, count: int) -> None:
  """An epoch is one batch of each cue. Images are decoded only once."""
  peer, rng, cues = _peer("vit_small_patch14_dinov2", size), np.random.default_rng(0), {}
  adamw, schedule = peer.optimiser(_RECIPE.rate, _RECIPE.weight_decay, 2 * _RECIPE.epochs)
  for cue, folder in (("elevation", "elevation_v1"), ("texture_grad", "texturegrad_v1")):
    entries = pickle.loads((data_dir / folder / "train_data.pkl").read_bytes())
    cues[cue] = [_example(data_dir / folder / "images", entry, size) for entry in entries]
  for cue in list(cues) * _RECIPE.epochs:
    drawn = [cues[cue][row] for row in rng.permutation(len(cues[cue]))[:count]]
    images, labels, *masks = (torch.stack(x).to(TORCH_DEVICE) for x in zip(*drawn, strict=True))
    adamw.zero_grad()
    with _autocast():
      loss = peer.loss(cue, torch_tuning.read(peer.grid(images), *masks or [None]), labels)
    loss.backward()
    adamw.step()
    schedule.step()


def _example(folder: Any, entry: Mapping[str, Any], size: int) -> list[torch.Tensor]:
  image = Image.open(folder / entry["fname"]).resize((size, size))
  pixels = torch.tensor(np.asarray(image) / 255, dtype=torch.float32).permute(2, 0, 1)
  parts = [pixels, torch.tensor(entry["label"], dtype=torch.float32)]
  if "red_obj_mask" in entry:
    masks = coco.decode([entry["red_obj_mask"], entry["green_obj_mask"]]).transpose(2, 0, 1)
    parts.append(functional.interpolate(torch.tensor(masks[None]).float(), size)[0])
  return parts
