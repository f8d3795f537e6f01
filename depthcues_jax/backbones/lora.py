"""LoRA's factors for a plain ViT: a layer with weight W computes (W + B·A)·x, with no scale."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from depthcues_jax.backbones.attention import QKV
from depthcues_jax.backbones.vit import ViTSpec

TARGETS = (*QKV, "proj", "fc1", "fc2")
# By names such as "block11.query_lora.A". A is [rank, inputs], and B is [outputs, rank].
Factors = Mapping[str, Any]


def shapes(
  spec: ViTSpec, rank: int, blocks: Iterable[int], targets: Iterable[str]
) -> dict[str, tuple[int, int]]:
  width, hidden = spec.width, spec.hidden_width
  sides = {"fc1": (width, hidden * (1 + spec.gated)), "fc2": (hidden, width)}
  found: dict[str, tuple[int, int]] = {}
  for block in blocks:
    for target in targets:
      inputs, outputs = sides.get(target, (width, width))
      name = f"block{block}.{target}_lora"
      found |= {f"{name}.A": (rank, inputs), f"{name}.B": (outputs, rank)}
  return found


def draw(wanted: Mapping[str, tuple[int, int]], seed: int) -> dict[str, np.ndarray]:
  """New factors. B is zero, so they change nothing."""

  def start(name: str, shape: tuple[int, int]) -> np.ndarray:
    rng, bound = np.random.default_rng([seed, zlib.crc32(name.encode())]), shape[1] ** -0.5
    return rng.uniform(-bound, bound, shape) if name.endswith(".A") else np.zeros(shape)

  return {name: start(name, shape).astype(np.float32) for name, shape in wanted.items()}


def attach(params: Any, factors: Factors) -> Any:
  """The parameters with the factors beside them, where the blocks will find them."""
  return traverse_util.unflatten_dict(traverse_util.flatten_dict(params, sep=".") | factors, ".")


def merge(params: Any, factors: Factors) -> Any:
  """The parameters with the updates added to their kernels, which then costs nothing to run."""
  flat = traverse_util.flatten_dict(params, sep=".")
  for layer in (name.removesuffix("_lora.A") for name in factors if name.endswith(".A")):
    down, up = (np.asarray(factors[f"{layer}_lora.{factor}"], float) for factor in "AB")
    block, target = layer.split(".")
    name, part = (f"{block}.qkv", QKV.index(target)) if target in QKV else (layer, 0)
    kernel = np.array(flat[f"{name}.kernel"])
    kernel[:, part * len(up) : (part + 1) * len(up)] += (up @ down).T
    flat[f"{name}.kernel"] = jax.device_put(kernel)
  return traverse_util.unflatten_dict(flat, sep=".")
