"""OpenLRM: a DINOv2 encoder, and a decoder that turns its tokens into three planes."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthcues_jax.backbones import vit
from depthcues_jax.backbones.architecture import (
  HiddenState,
  NetworkInput,
  Renames,
  ResumableNetwork,
)
from depthcues_jax.backbones.attention import cross_attention, self_attention
from depthcues_jax.backbones.encoder_decoder import EncoderDecoder
from depthcues_jax.backbones.layers import Dense, layer_norm, mlp, parameter
from depthcues_jax.numerics import round_to

# The pose [3, 4] and the intrinsics that OpenLRM assumes for a single photograph.
_CAMERA = (1, 0, 0, 0, 0, 0, -1, -2, 0, 1, 0, 0, 0.75, 0.75, 0.5, 0.5)
_EPSILON = 1e-6
_RENAMES: Renames = {
  r"^(transformer\.norm|upsampler|synthesizer)\.": None,
  r"^encoder\.model\.norm\.": "encoder_norm.",
  r"^camera_embedder\.mlp\.": "camera",
  r"^pos_embed$": "planes",
  r"^transformer\.layers\.": "block",
  r"\.norm(\d)\.norm\.": r".norm\1.",
  r"\.norm(\d)\.mlp\.1\.": r".modulation\1.",
  r"\.mlp\.0\.": ".fc1.",
  r"\.mlp\.3\.": ".fc2.",
  r"in_proj_weight$": "qkv.weight",
  r"q_proj_weight$": "query.weight",
  r"k_proj_weight$": "key.weight",
  r"v_proj_weight$": "value.weight",
  r"out_proj\.": "proj.",
  r"\.self_attn\.": ".",
  r"\.cross_attn\.": ".cross_",
  r"(norm\d?)\.weight$": r"\1.scale",
  r"\.weight$": ".kernel",
}


@dataclasses.dataclass(frozen=True, repr=False)
class LRMSpec(EncoderDecoder):
  """The decoder's norms are modulated by a camera, and its tokens are three square planes."""

  camera_width: int
  plane_side: int

  renames = _RENAMES

  def network(self, dtype: str) -> nn.Module:
    return _LRM(self, dtype)

  def rename(self, name: str) -> str | None:
    inner = name.removeprefix("encoder.model.")
    if inner == name or inner.startswith("norm."):
      return super().rename(name)
    new = self.encoder.rename(inner)
    return new and f"encoder.{new}"


class _DecoderBlock(nn.Module):
  spec: LRMSpec
  dtype: str

  @nn.compact
  def __call__(self, x: jax.Array, context: jax.Array, camera: jax.Array) -> jax.Array:
    spec, dtype = self.spec, self.dtype

    def norm(number: int, x: jax.Array) -> jax.Array:
      modulate = Dense(2 * spec.width, dtype, name=f"modulation{number}")
      shift, scale = jnp.split(modulate(jax.nn.silu(camera)), 2, axis=-1)
      return layer_norm(f"norm{number}", x, _EPSILON) * (1 + scale) + shift

    x += cross_attention(norm(1, x), context, spec.heads, dtype, qkv_bias=False, proj_bias=False)
    x += self_attention(norm(2, x), spec.heads, dtype, qkv_bias=False, proj_bias=False)
    return x + mlp(norm(3, x), 4 * spec.width, dtype)


class _LRM(ResumableNetwork):
  """A decoder layer is three planes joined by channel, which do not align with the image."""

  spec: LRMSpec
  dtype: str

  @nn.compact
  def compute_states(self, inputs: NetworkInput, last_layer: int) -> dict[int, HiddenState]:
    spec, encoder, side = self.spec, self.spec.encoder, self.spec.plane_side
    if spec.is_decoder_state(inputs):
      states, context = {inputs.layer: inputs}, inputs.carry["context"].astype("float32")
      planes = jnp.stack(jnp.split(inputs.grid.astype("float32"), 3, axis=-1), axis=1)
      x = jax.lax.collapse(planes, 1, 4)
    else:
      states = spec.encode(inputs, last_layer, self.dtype)
      if last_layer < encoder.depth:
        return states
      tokens = vit.join_tokens(states[encoder.depth - 1]).astype("float32")
      tokens = jnp.concatenate([tokens[:, :1], tokens[:, 1 + encoder.registers :]], axis=1)
      context = layer_norm("encoder_norm", tokens, encoder.epsilon)
      x = jnp.repeat(parameter(self, "planes", 1, 3 * side**2, spec.width), len(tokens), axis=0)
    camera = Dense(spec.camera_width, self.dtype, name="camera0")(jnp.array([[_CAMERA]]))
    camera = Dense(spec.camera_width, self.dtype, name="camera2")(jax.nn.silu(camera))
    for layer in range(max(states) + 1, last_layer + 1):
      block = _DecoderBlock(spec, self.dtype, name=f"block{layer - encoder.depth}")
      x = round_to(block(x, context, camera), self.dtype)
      grid = jnp.concatenate(jnp.unstack(x.reshape(len(x), 3, side, side, -1), axis=1), axis=-1)
      states[layer] = HiddenState(layer, grid, {"context": context})
    return states
