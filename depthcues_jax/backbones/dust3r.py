"""DUSt3R: a rotary encoder, and two decoders that attend to each other's tokens."""

import dataclasses
import functools

import flax.linen as nn
import jax

from depthcues_jax.backbones import vit
from depthcues_jax.backbones.architecture import (
  Arrays,
  HiddenState,
  NetworkInput,
  Renames,
  ResumableNetwork,
)
from depthcues_jax.backbones.attention import cross_attention, self_attention
from depthcues_jax.backbones.encoder_decoder import EncoderDecoder
from depthcues_jax.backbones.layers import Dense, layer_norm, mlp
from depthcues_jax.backbones.positions import Grid, Rope
from depthcues_jax.numerics import round_to

_RENAMES: Renames = {
  r"^(mask_token$|dec_norm\.|downstream_head)": None,
  r"^dec_blocks\.": "first",
  r"^dec_blocks2\.": "second",
  r"\.cross_attn\.projq\.": ".cross_query.",
  r"\.cross_attn\.projk\.": ".cross_key.",
  r"\.cross_attn\.projv\.": ".cross_value.",
  r"\.cross_attn\.proj\.": ".cross_proj.",
  r"\.(attn|mlp)\.": ".",
  r"(norm\w*)\.weight$": r"\1.scale",
  r"\.weight$": ".kernel",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Dust3rSpec(EncoderDecoder):
  """There are two decoders of one size. Features come from the first."""

  renames = _RENAMES

  def network(self, dtype: str) -> nn.Module:
    return _Dust3r(self, dtype)

  def rename(self, name: str) -> str | None:
    if name.startswith(("patch_embed.", "enc_blocks.")):
      return f"encoder.{self.encoder.rename(name)}"
    # Nothing reads what the second decoder's last block gives.
    return None if name.startswith(f"dec_blocks2.{self.depth - 1}.") else super().rename(name)

  def adapt(self, params: Arrays, location: str) -> Arrays:
    """A checkpoint with one decoder uses it for both views."""
    if any(name.startswith("second") for name in params):
      return params
    copied = tuple(f"first{index}." for index in range(self.depth - 1))
    return params | {
      name.replace("first", "second"): x for name, x in params.items() if name.startswith(copied)
    }


class _DecoderBlock(nn.Module):
  spec: Dust3rSpec
  dtype: str

  @nn.compact
  def __call__(self, x: jax.Array, other: jax.Array, grid: Grid) -> jax.Array:
    spec, rope = self.spec, self.spec.encoder.positions
    assert isinstance(rope, Rope)
    norm = functools.partial(layer_norm, epsilon=spec.encoder.epsilon)
    locate = functools.partial(rope.locate, grid)
    x += self_attention(norm("norm1", x), spec.heads, self.dtype, locate=locate)
    context = norm("norm_y", other)
    x += cross_attention(norm("norm2", x), context, spec.heads, self.dtype, locate=locate)
    return x + mlp(norm("norm3", x), round(spec.encoder.mlp_ratio * spec.width), self.dtype)


class _Dust3r(ResumableNetwork):
  spec: Dust3rSpec
  dtype: str

  @nn.compact
  def compute_states(self, inputs: NetworkInput, last_layer: int) -> dict[int, HiddenState]:
    spec, encoder, grid = self.spec, self.spec.encoder, vit.grid_of(inputs, self.spec.encoder)
    if spec.is_decoder_state(inputs):
      states = {inputs.layer: inputs}
      first = jax.lax.collapse(inputs.grid, 1, 3).astype("float32")
      second = inputs.carry["second"].astype("float32")
    else:
      states = spec.encode(inputs, last_layer, self.dtype)
      if last_layer < encoder.depth:
        return states
      tokens = vit.join_tokens(states[encoder.depth - 1]).astype("float32")
      encoded = layer_norm("enc_norm", tokens, encoder.epsilon)
      # The one image serves as both views.
      first = second = Dense(spec.width, self.dtype, name="decoder_embed")(encoded)

    def run_block(name: str, x: jax.Array, other: jax.Array) -> jax.Array:
      return round_to(_DecoderBlock(spec, self.dtype, name=name)(x, other, grid), self.dtype)

    for layer in range(max(states) + 1, last_layer + 1):
      index, previous = layer - encoder.depth, first
      first = run_block(f"first{index}", first, second)
      if index < spec.depth - 1:
        second = run_block(f"second{index}", second, previous)
      states[layer] = HiddenState(layer, vit.on_grid(first, grid), {"second": second})
    return states
