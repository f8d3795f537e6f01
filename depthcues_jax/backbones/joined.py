"""A ViT and a tuned copy of it in one network, which runs the blocks that they share once."""

import dataclasses
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthcues_jax.backbones.architecture import Architecture, Grids
from depthcues_jax.backbones.vit import Block, ViT, ViTSpec, grid_of, on_grid, round_stream

# Layer k of the network is layer k % depth of the form numbered k // depth.
FORMS = ("joined", "tuned", "original")


@dataclasses.dataclass(frozen=True, repr=False)
class JoinedSpec(Architecture):
  """The tuned model differs from block `first` on. Joined, its channels come first."""

  base: ViTSpec
  first: int

  @property
  def size_step(self) -> int:
    return self.base.size_step

  @property
  def layer_count(self) -> int:
    return len(FORMS) * self.base.depth

  def network(self, dtype: str) -> nn.Module:
    return _Joined(self, dtype)

  def under(self, protocol: str) -> Self:
    return dataclasses.replace(self, base=self.base.under(protocol))

  def join(self, original: Any, tuned: Any) -> Any:
    """The network's parameters, from those of the two models."""
    names = (f"block{index}" for index in range(self.first, self.base.depth))
    return {"original": original, **{name: tuned[name] for name in names}}


class _Joined(nn.Module):
  spec: JoinedSpec
  dtype: str

  @nn.compact
  def __call__(self, images: jax.Array, layers: tuple[int, ...]) -> Grids:
    spec, first = self.spec.base, self.spec.first
    blocks = max(spec.blocks_in(layer % spec.depth) for layer in layers)
    original, grid = (
      ViT(spec, self.dtype, name="original").streams(images, blocks),
      grid_of(images, spec),
    )
    tuned = dict(original)
    for index in range(first, blocks):
      block = Block(spec, self.dtype, name=f"block{index}")
      tuned[index + 1] = round_stream(block(tuned[index], grid), self.dtype)

    def read(form: int, layer: int) -> jax.Array:
      parts = {"joined": [tuned, original], "tuned": [tuned], "original": [original]}[FORMS[form]]
      return jnp.concatenate([on_grid(x[spec.blocks_in(layer)], grid) for x in parts], axis=-1)

    return {layer: read(*divmod(layer, spec.depth)) for layer in layers}
