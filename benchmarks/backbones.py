"""The backbone's forward pass, and the way from files to stored features."""

import functools
import tempfile
from typing import Any

import jax
import numpy as np
import torch
from torch.utils import flop_counter

import depthcues_jax as dc
from benchmarks import photos, timing
from benchmarks.timing import OURS, TORCH_DEVICE, Session, Timing, Work
from benchmarks.torch_backbones import PEERS
from depthcues_jax import compilation, hardware
from depthcues_jax.backbones.backbone import forward

_DTYPES = ("float32", "bfloat16")
_FAMILIES = ("resnet50", "resnext50", "convnext-b16", "sam-b16", "dust3r-l16", "stablediffusion")
_ROUND_FLOPS = 4e11  # Sets the number of images in a round.


def vits(session: Session) -> None:
  _table(session, "ViTs at 518, an image", ("dinov2-s14", "dinov2-b14"))


def families(session: Session) -> None:
  _table(session, "Other families, an image", _FAMILIES)


def _table(session: Session, title: str, names: tuple[str, ...]) -> None:
  timing.print_heading(title)
  for name in names:
    for dtype, timings in session.once(race_forward, name).items():
      floor = _flops(name) / session.product_rate(dtype)
      timing.print_row(f"`{name}`, {dtype}", timings, floor)


def race_forward(session: Session, name: str) -> dict[str, dict[str, Timing]]:
  """By dtype. The ViTs also run compiled; compiling every family would take too long."""
  batch, calls = _batch_size(name), max(round(_ROUND_FLOPS / _flops(name)), 1)
  theirs = PEERS[name]().eval().to(TORCH_DEVICE, memory_format=torch.channels_last)
  results = {}
  for dtype in _DTYPES:
    model = dc.load_backbone(f"random:{name}", dtype=dtype)
    theirs = theirs.to(getattr(torch, dtype))
    peers = {"eager": theirs}
    if name.startswith("dinov2"):
      peers["compiled"] = _with_compiled_blocks(name, dtype)
    images = torch.randn(batch, 3, *[model.preprocessing.size] * 2, device=TORCH_DEVICE)
    images = images.to(getattr(torch, dtype), memory_format=torch.channels_last)
    contenders = {
      kind: (functools.partial(_repeat, peer, images, calls), calls * batch)
      for kind, peer in peers.items()
    }
    results[dtype] = session.race(contenders | {OURS: _our_forward(model, batch, calls)})
  return results


def _with_compiled_blocks(name: str, dtype: str) -> Any:
  """The blocks are alike, so they share one compilation."""
  peer: Any = PEERS[name]().eval().to(TORCH_DEVICE, getattr(torch, dtype))
  for block in peer.model.blocks:
    block.compile(dynamic=False, options={"freezing": False})
  return peer


@torch.inference_mode()
def _repeat(peer: Any, images: torch.Tensor, calls: int) -> None:
  for _ in range(calls):
    peer(images)


def _our_forward(model: dc.Backbone, batch: int, calls: int) -> tuple[Work, int]:
  """Overlaps calls, as extraction does."""
  size, workers = model.preprocessing.size, hardware.overlapping_batches()
  images = jax.device_put(np.random.default_rng(0).normal(size=(batch, size, size, 3)).astype("f"))
  calls = -(-calls // workers) * workers

  program = compilation.Program(
    functools.partial(forward, model.apply, tuple(model.layers), str(model.dtype))
  )

  def call(_: int) -> None:
    jax.block_until_ready(program(model.params, images))

  return lambda: list(hardware.map_ahead(call, range(calls), workers)), calls * batch


def _batch_size(name: str) -> int:
  """On a CPU, both frameworks are fastest on one image at a time."""
  return (8 if name == "stablediffusion" else 32) if hardware.on_accelerator() else 1


@functools.cache
def _flops(name: str) -> float:
  """Of the products and convolutions in one image's pass."""
  size = dc.backbones.registry.REGISTRY[name].preprocessing.size
  with torch.device("meta"), flop_counter.FlopCounterMode(display=False) as counter:
    PEERS[name]()(torch.empty(1, 3, size, size))
  return counter.get_total_flops()


def extraction(session: Session) -> None:
  """Against our own bare forward pass followed by bare decoding, on all cores."""
  timing.print_heading("Files to stored features, an image")
  for name, count in (("dinov2-s14", 12), ("resnet18", 48)):
    count *= 16 if hardware.on_accelerator() else 1
    for task, timings in _race_extraction(session, name, count).items():
      timing.print_row(f"`{name}`, {task}", timings)


def _race_extraction(session: Session, name: str, count: int) -> dict[str, dict[str, Timing]]:
  model, batch = dc.load_backbone(f"random:{name}"), _batch_size(name)
  data_dir = photos.write_photos(session.folder / name, (1, 1, count))
  files = sorted(data_dir.glob("elevation_v1/images/test*"))
  run_forward, _ = _our_forward(model, batch, count // batch)

  def bare() -> None:
    decode = functools.partial(model.preprocessing.decode, name="photo")
    list(hardware.map_ahead(decode, (file.read_bytes() for file in files), hardware.core_count()))
    run_forward()

  def extract(task: str) -> None:
    # A new cache each time, so that the records and all four layers are written again.
    with tempfile.TemporaryDirectory(dir=session.folder) as cache_dir:
      dc.extract_features(model, task=task, data_dir=data_dir, cache_dir=cache_dir)

  tasks, peer = {"regions": "texture_grad", "tokens": "elevation"}, "decoding and forward"
  contenders = {kind: (functools.partial(extract, task), count) for kind, task in tasks.items()}
  timings = session.race(contenders | {peer: (bare, count)})
  return {kind: {OURS: timings[kind], peer: timings[peer]} for kind in tasks}
