"""What DUSt3R and LRM share: a ViT, and a decoder whose layers are numbered on from it."""

import dataclasses
from typing import TypeGuard

from depthcues_jax.backbones import vit
from depthcues_jax.backbones.architecture import Architecture, HiddenState, NetworkInput, quarters


@dataclasses.dataclass(frozen=True, repr=False)
class EncoderDecoder(Architecture):
  """The encoder, and the decoder's size."""

  encoder: vit.ViTSpec
  width: int
  depth: int
  heads: int

  @property
  def size_step(self) -> int:
    return self.encoder.patch

  @property
  def layer_count(self) -> int:
    return self.encoder.depth + self.depth

  @property
  def candidates(self) -> tuple[int, ...]:
    """The ends of the last two quarters of each stack."""
    decoder = (self.encoder.depth + layer for layer in quarters(self.depth)[-2:])
    return (*self.encoder.candidates[-2:], *decoder)

  def encode(self, inputs: NetworkInput, last_layer: int, dtype: str) -> dict[int, HiddenState]:
    """Within a compact module, the states of the encoder's layers up to `last_layer`."""
    encoder = vit.ViT(self.encoder, dtype, name="encoder")
    return encoder.compute_states(inputs, min(last_layer, self.encoder.depth - 1))

  def is_decoder_state(self, inputs: NetworkInput) -> TypeGuard[HiddenState]:
    return isinstance(inputs, HiddenState) and inputs.layer >= self.encoder.depth
