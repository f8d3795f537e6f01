"""The vision transformer that serves every plain ViT, and SAM.

Shapes: B batch, H W grid, T tokens, D width.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from depthcues_jax import hardware
from depthcues_jax.backbones import positions
from depthcues_jax.backbones.architecture import (
  Architecture,
  Arrays,
  HiddenState,
  NetworkInput,
  Renames,
  ResumableNetwork,
)
from depthcues_jax.backbones.attention import self_attention
from depthcues_jax.backbones.layers import (
  Dense,
  cut_patches,
  layer_norm,
  mlp,
  parameter,
  resize_grid,
)
from depthcues_jax.backbones.positions import Grid, Rope
from depthcues_jax.numerics import round_to

# From the names of timm, transformers, and the original DINO, iBOT and CroCo.
_RENAMES: Renames = {
  r"^(module\.)?(backbone|vit|dinov2\w*|dpt|model|vision_model|vision_encoder)\.|^module\.": "",
  # Features are taken before the final norm, and no patch is ever masked.
  r"^(norm|fc_norm|enc_norm|layernorm|post_layernorm)\.|mask_token$|^masked_embed$": None,
  r"^(head|classifier|pooler|attn_pool|neck|auxiliary_head|prediction_head)\.|position_ids$": None,
  r"^(dec_|decoder|text_|logit_|visual_projection|mask_decoder|prompt_encoder|shared_image)": None,
  r"^embeddings\.": "",
  r"^(cls_token|class_embedding)$": "class_token",
  r"^(reg_token|register_tokens)$": "registers",
  r"^((enc_)?pos_embed|position_embeddings|position_embedding\.weight)$": "positions",
  r"^patch_embed\w*(\.proj\w*)?\.": "patches.",
  r"^(norm_pre|pre_layrnorm)\.": "pre_norm.",
  r"^((enc_)?blocks|(encoder\.)?layers?)\.": "block",
  r"\.(attention\.output\.dense|o_proj|out_proj)\.": ".proj.",
  r"\.(attn|self_attn|mlp|attention(\.attention)?)\.": ".",
  r"\.q(_proj\.|_(?=bias))": ".query.",
  r"\.k_proj\.": ".key.",
  r"\.v(_proj\.|_(?=bias))": ".value.",
  r"\.(intermediate\.dense|lin1|weights_in)\.": ".fc1.",
  r"\.(output\.dense|lin2|weights_out|down_proj)\.": ".fc2.",
  r"\.(gate_proj|fc1_g)\.": ".gate.",
  r"\.(up_proj|fc1_x)\.": ".up.",
  r"\.(layernorm_before|layer_norm1)\.": ".norm1.",
  r"\.(layernorm_after|layer_norm2)\.": ".norm2.",
  r"\.(?:ls|layer_scale|gamma_)(\d)(\.gamma|\.lambda1)?$": r".scale\1",
  r"\.rel_pos_([hw])$": r".offsets_\1",
  r"(norm\d?)\.weight$": r"\1.scale",
  r"\.weight$": ".kernel",
}


@dataclasses.dataclass(frozen=True, repr=False)
class ViTSpec(Architecture):
  """A transformer's architecture. The defaults are DINOv2's.

  Attributes:
    grid: The side of the stored position table.
    mlp_ratio: The MLP's hidden width over the model's. A gate does not count towards it.
    positions: A key of `TABLE_RESIZES` for a stored table, "sincos" for one computed on the
      image's grid, or a `Rope`.
    class_position: Whether a stored table has a row for the class token.
    biases: Which of the queries, keys and values have one: "qkv", "qv" or "".
    pre_norm: Whether there is a norm before the first block, and no bias on the patches.
    window: If not 0, the side of the windows that attention keeps to, as in SAM. All blocks then
      have relative positions.
    global_blocks: Those that have no windows.
    released_lag: How many blocks earlier the authors' released code reads each layer.
    lag: How many blocks earlier this model does.
  """

  width: int
  depth: int
  heads: int
  patch: int = 14
  grid: int = 37
  mlp_ratio: float = 4
  epsilon: float = 1e-6
  _: dataclasses.KW_ONLY
  positions: str | Rope = "antialiased"
  class_token: bool = True
  class_position: bool = True
  registers: int = 0
  layer_scale: bool = True
  activation: str = "gelu"
  gated: bool = False
  biases: str = "qkv"
  pre_norm: bool = False
  window: int = 0
  global_blocks: tuple[int, ...] = ()
  released_lag: int = 0
  lag: int = 0

  renames = _RENAMES

  @property
  def size_step(self) -> int:
    return self.patch

  @property
  def layer_count(self) -> int:
    return self.depth

  @property
  def hidden_width(self) -> int:
    return round(self.mlp_ratio * self.width)

  def network(self, dtype: str) -> "ViT":
    return ViT(self, dtype)

  def blocks_in(self, layer: int) -> int:
    """How many blocks run before a layer is read."""
    return layer + 1 - self.lag

  def under(self, protocol: str) -> Self:
    return dataclasses.replace(self, lag=self.released_lag if protocol == "released" else 0)

  def rename(self, name: str) -> str | None:
    new = super().rename(name)
    if new == "positions" and self.positions == "sincos":
      return None
    return new if new is None or self.gated else new.replace(".up.", ".fc1.")

  def adapt(self, params: Arrays, location: str) -> Arrays:
    for name, tensor in list(params.items()):
      if name in ("class_token", "positions"):
        params[name] = tensor.reshape(1, -1, tensor.shape[-1])
      elif name == "registers" and not tensor.size:
        del params[name]
      elif self.biases == "qv" and name.endswith(".query.bias"):
        params.setdefault(name.replace("query", "key"), np.zeros_like(tensor))
    return params


class Means(NamedTuple):
  """Asks a block for R weighted means of its output, so that it can skip the other tokens."""

  weights: jax.Array  # [B, R, N], adding up to 1 over the N tokens.
  tokens: jax.Array | None = None  # [B, N]. By default, all T.


class Block(nn.Module):
  """A pre-norm block on [B, T, D], whose last tokens lie on `grid`."""

  spec: ViTSpec
  dtype: str
  windowed: bool = False
  causal: bool = False

  @nn.compact
  def __call__(self, x: jax.Array, grid: Grid, means: Means | None = None) -> jax.Array:
    spec = self.spec

    def pick(y: jax.Array) -> jax.Array:
      if means is None or means.tokens is None:
        return y
      return jax.vmap(lambda rows, kept: rows.at[kept].get(unique_indices=True))(y, means.tokens)

    def average(y: jax.Array) -> jax.Array:
      return jnp.einsum("brn,bnc->brc", means.weights, y, precision="highest") if means else y

    def get_scale(name: str) -> jax.Array | None:
      return parameter(self, name, spec.width) if spec.layer_scale else None

    normed = layer_norm("norm1", x, spec.epsilon)
    if self.windowed:
      mixed = pick(self._attend_in_windows(normed, grid, scale=get_scale("scale1")))
    else:
      mixed = self._attend(normed, grid, pick=pick, scale=get_scale("scale1"))
    x = pick(x) + mixed
    normed, hidden = layer_norm("norm2", x, spec.epsilon), spec.hidden_width
    options: Any = {"gated": spec.gated, "average": average, "scale": get_scale("scale2")}
    return average(x) + mlp(normed, hidden, self.dtype, spec.activation, **options)

  def _attend(self, x: jax.Array, grid: Grid, **options: Any) -> jax.Array:
    spec, locate = self.spec, None
    if isinstance(spec.positions, Rope):
      locate = functools.partial(spec.positions.locate, grid)
    elif spec.window:
      shape = (2 * (spec.window if self.windowed else spec.grid) - 1, spec.width // spec.heads)
      tables = [parameter(self, f"offsets_{axis}", *shape) for axis in "hw"]
      locate = functools.partial(positions.locate_by_offsets, tables, grid)
    options |= {"locate": locate, "qkv_bias": bool(spec.biases), "causal": self.causal}
    return self_attention(x, spec.heads, self.dtype, **options)

  def _attend_in_windows(self, x: jax.Array, grid: Grid, **options: Any) -> jax.Array:
    side, (batch, _, width) = self.spec.window, x.shape
    # SAM does not mask this padding, so its biases take part in the attention.
    padding = [(0, 0), *((0, -length % side) for length in grid), (0, 0)]
    padded = jnp.pad(x.reshape(batch, *grid, width), padding)
    windows = cut_patches(padded, side)
    mixed = self._attend(windows.reshape(-1, side * side, width), (side, side), **options)
    mixed = mixed.reshape(*windows.shape[:3], side, -1).swapaxes(2, 3).reshape(padded.shape)
    return mixed[:, : grid[0], : grid[1]].reshape(x.shape)


class ViT(ResumableNetwork):
  """A layer is a block's output, with no final norm."""

  spec: ViTSpec
  dtype: str

  def compute_states(self, inputs: NetworkInput, last_layer: int) -> dict[int, HiddenState]:
    spec, grid = self.spec, grid_of(inputs, self.spec)
    streams = self.streams(inputs, spec.blocks_in(last_layer))
    by_layer = {count - spec.blocks_in(0): tokens for count, tokens in streams.items()}
    return {
      layer: HiddenState(layer, on_grid(tokens, grid), _get_prefix(tokens, grid))
      for layer, tokens in by_layer.items()
    }

  @nn.compact
  def streams(self, inputs: NetworkInput, block_count: int) -> dict[int, jax.Array]:
    """All the tokens [B, T, D] (class, registers, patches), by the number of blocks before them."""
    spec, grid = self.spec, grid_of(inputs, self.spec)
    if isinstance(inputs, HiddenState):
      first, tokens = spec.blocks_in(inputs.layer), join_tokens(inputs)
    else:
      first, tokens = 0, self._embed(inputs)
    streams = {first: round_stream(tokens, self.dtype)}
    for index in range(first, block_count):
      windowed = bool(spec.window) and index not in spec.global_blocks
      block = Block(spec, self.dtype, windowed, name=f"block{index}")
      streams[index + 1] = round_stream(block(streams[index], grid), self.dtype)
    return streams

  def _embed(self, images: jax.Array) -> jax.Array:
    spec, grid = self.spec, grid_of(images, self.spec)
    embed = Dense(spec.width, self.dtype, bias=not spec.pre_norm, name="patches")
    patches = embed(cut_patches(images, spec.patch))
    leading = [parameter(self, "class_token", 1, 1, spec.width)] if spec.class_token else []
    if spec.positions == "sincos":
      patches += positions.sincos_table(grid, spec.width)[None]
    elif isinstance(spec.positions, str):
      class_rows = int(spec.class_token and spec.class_position)
      table = parameter(self, "positions", 1, class_rows + spec.grid**2, spec.width)
      stored = on_grid(table, (spec.grid, spec.grid))
      patches += resize_grid(stored, grid, positions.TABLE_RESIZES[spec.positions])
      if class_rows:
        leading[0] += table[:, :1]
    if spec.registers:
      leading.append(parameter(self, "registers", 1, spec.registers, spec.width))
    leading = [jnp.repeat(each, len(images), axis=0) for each in leading]
    tokens = jnp.concatenate([*leading, patches.reshape(len(images), -1, spec.width)], axis=1)
    return layer_norm("pre_norm", tokens, spec.epsilon) if spec.pre_norm else tokens


def is_plain_vit(spec: object) -> bool:
  return isinstance(spec, ViTSpec) and not spec.window


def round_stream(tokens: jax.Array, dtype: str) -> jax.Array:
  """On an accelerator, blocks then keep their activations in `dtype`, to cut their traffic."""
  if hardware.on_accelerator():
    return tokens.astype(dtype)
  return round_to(tokens.astype(jnp.float32), dtype)


def grid_of(inputs: NetworkInput, spec: ViTSpec) -> Grid:
  if isinstance(inputs, HiddenState):
    return inputs.grid.shape[1:3]
  return tuple(side // spec.patch for side in inputs.shape[1:3])


def join_tokens(state: HiddenState) -> jax.Array:
  """Returns all of a ViT's tokens [B, T, D]."""
  return jnp.concatenate([*state.carry.values(), jax.lax.collapse(state.grid, 1, 3)], axis=1)


def _get_prefix(tokens: jax.Array, grid: Grid) -> dict[str, jax.Array]:
  """The class and register tokens, if there are any."""
  prefix = tokens[:, : -math.prod(grid)]
  return {"prefix": prefix} if prefix.size else {}


def on_grid(tokens: jax.Array, grid: Grid) -> jax.Array:
  """The last tokens of [B, T, D], as [B, H, W, D]."""
  return tokens[:, -math.prod(grid) :].reshape(len(tokens), *grid, -1)
