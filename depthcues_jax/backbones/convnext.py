"""ConvNeXt."""

import dataclasses

import flax.linen as nn
import jax

from depthcues_jax import resampling
from depthcues_jax.backbones.architecture import (
  Architecture,
  HiddenState,
  NetworkInput,
  Renames,
  ResumableNetwork,
)
from depthcues_jax.backbones.convolution import Conv
from depthcues_jax.backbones.layers import (
  Dense,
  cut_patches,
  layer_norm,
  mlp,
  parameter,
  resize_grid,
)
from depthcues_jax.numerics import round_to

_EPSILON = 1e-6
_FEATURE_STRIDE = 16
# From the names of timm and transformers.
_RENAMES: Renames = {
  r"^(convnext\.)?(encoder\.)?": "",
  r"^(head|classifier|layernorm)\.": None,
  r"^(stem\.0|embeddings\.patch_embeddings)\.": "patches0.",
  r"^(stem\.1|embeddings\.layernorm)\.": "norm0.",
  r"^stages\.(\d)\.downsampl\w+\.0\.": r"norm\1.",
  r"^stages\.(\d)\.downsampl\w+\.1\.": r"patches\1.",
  r"^stages\.(\d)\.(?:blocks|layers)\.": r"stage\1_",
  r"\.(conv_dw|dwconv)\.": ".depthwise.",
  r"\.(mlp\.fc|pwconv)": ".fc",
  r"\.layernorm\.": ".norm.",
  r"\.(gamma|layer_scale_parameter)$": ".scale",
  r"(norm\d?)\.weight$": r"\1.scale",
  r"\.weight$": ".kernel",
}


@dataclasses.dataclass(frozen=True, repr=False)
class ConvNeXtSpec(Architecture):
  """Layer k is the output of stage k, resized to a sixteenth of the image as the paper does."""

  depths: tuple[int, ...]
  widths: tuple[int, ...]

  renames = _RENAMES

  @property
  def size_step(self) -> int:
    return max(2 * 2 ** len(self.depths), _FEATURE_STRIDE)

  @property
  def layer_count(self) -> int:
    return len(self.depths)

  def network(self, dtype: str) -> nn.Module:
    return _ConvNeXt(self, dtype)


class _Block(nn.Module):
  dtype: str

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    width = x.shape[-1]
    mixed = Conv(width, 7, self.dtype, groups=width, name="depthwise")(x)
    branch = mlp(layer_norm("norm", mixed, _EPSILON), 4 * width, self.dtype)
    return x + parameter(self, "scale", width) * branch


class _ConvNeXt(ResumableNetwork):
  spec: ConvNeXtSpec
  dtype: str

  @nn.compact
  def compute_states(self, inputs: NetworkInput, last_layer: int) -> dict[int, HiddenState]:
    if isinstance(inputs, HiddenState):
      first, x = inputs.layer + 1, inputs.carry["stage"].astype("float32")
      shape = inputs.grid.shape[1:3]
    else:
      first, x, shape = 0, inputs, tuple(side // _FEATURE_STRIDE for side in inputs.shape[1:3])
    states = {}
    for stage in range(first, last_layer + 1):
      embed = Dense(self.spec.widths[stage], self.dtype, name=f"patches{stage}")
      if stage == 0:
        x = layer_norm("norm0", embed(cut_patches(x, 4)), _EPSILON)
      else:
        x = embed(cut_patches(layer_norm(f"norm{stage}", x, _EPSILON), 2))
      for index in range(self.spec.depths[stage]):
        x = _Block(self.dtype, name=f"stage{stage}_{index}")(x)
      x = round_to(x, self.dtype)
      grid = resize_grid(x, shape, resampling.bilinear_matrix)
      states[stage] = HiddenState(stage, grid, {"stage": x})
    return states
