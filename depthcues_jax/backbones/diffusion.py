"""Stable Diffusion 2: the UNet's view of an image's latents, after one step of noise.

Grids are [B, H, W, C].
"""

import dataclasses
import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from depthcues_jax import resampling
from depthcues_jax.backbones import prompt, vit
from depthcues_jax.backbones.architecture import Architecture, Arrays, Grids, Renames
from depthcues_jax.backbones.attention import cross_attention, self_attention
from depthcues_jax.backbones.convolution import Conv
from depthcues_jax.backbones.layers import Dense, GroupNorm, layer_norm, mlp, parameter
from depthcues_jax.backbones.positions import frequencies

BETAS, TRAINING_STEPS = (0.00085, 0.012), 1000  # Their square roots rise linearly.
_TIMESTEP = 1
_LATENT_CHANNELS = 4
_FEATURE_STRIDE = 16
_TEXT = "text_encoder."
# From diffusers' names, old and new.
_RENAMES: Renames = {
  r"^vae\.(decoder|post_quant_conv)\.|^unet\.conv_(norm_)?out\.": None,
  r"^vae\.encoder\.": "vae.",
  r"\.(down|up)_blocks\.(\d)\.": r".\1\2_",
  r"\.mid_block\.": ".mid_",
  r"_(resnet|attention)s\.": r"_\1",
  r"_(down|up)samplers\.0\.conv\.": "_resample.",
  r"\.time_embedding\.linear_": ".time",
  r"\.transformer_blocks\.0\.": ".",
  r"\.attn1\.": ".",
  r"\.attn2\.": ".cross_",
  r"to_q\.": "query.",
  r"to_k\.": "key.",
  r"to_v\.": "value.",
  r"(to_out\.0|proj_attn)\.": "proj.",
  r"\.ff\.net\.0\.proj\.": ".fc1.",
  r"\.ff\.net\.2\.": ".fc2.",
  r"(norm\d?|norm_out)\.weight$": r"\1.scale",
  r"\.weight$": ".kernel",
}


@dataclasses.dataclass(frozen=True, repr=False)
class DiffusionSpec(Architecture):
  """Layer k is the output of the UNet's up block k, resized to a sixteenth of the image.

  Attributes:
    text: The blocks of the text model, which runs once, as the weights are loaded.
    widths: Those of the UNet's levels, the finest first. All but the coarsest have attention.
    heads: Those of each level.
    depth: The residual blocks in a level on the way down. There is one more on the way up.
    groups: Those of the group norms.
    latent_scale: What the autoencoder's output is multiplied by.
  """

  text: vit.ViTSpec
  vocabulary: int = 49408
  widths: tuple[int, ...] = (320, 640, 1280, 1280)
  heads: tuple[int, ...] = (5, 10, 20, 20)
  depth: int = 2
  groups: int = 32
  vae_widths: tuple[int, ...] = (128, 256, 512, 512)
  vae_depth: int = 2
  vae_groups: int = 32
  latent_scale: float = 0.18215

  renames = _RENAMES
  parts = ("unet", "vae", "text_encoder")

  @property
  def size_step(self) -> int:
    return max(2 ** (len(self.vae_widths) + len(self.widths) - 2), _FEATURE_STRIDE)

  @property
  def layer_count(self) -> int:
    return len(self.widths)

  def network(self, dtype: str) -> nn.Module:
    return _Diffusion(self, dtype)

  def rename(self, name: str) -> str | None:
    if not name.startswith(_TEXT):
      return super().rename(name)
    new = prompt.rename(self.text, name.removeprefix(_TEXT))
    return new and _TEXT + new

  def adapt(self, params: Arrays, location: str) -> Arrays:
    names = [name for name in params if name.startswith(_TEXT)]
    text = {name.removeprefix(_TEXT): params.pop(name) for name in names}
    params["prompt"] = prompt.encode_empty(self.text, self.vocabulary, text, location)
    for name in [name for name in params if ".fc1." in name]:  # diffusers puts the gate second.
      params[name] = np.roll(params[name], len(params[name]) // 2, axis=0)
    return params


def image_noise(images: jax.Array, shape: tuple[int, ...]) -> jax.Array:
  """Standard normal noise [B, *shape], seeded by each image so that its features can be stored."""

  def draw(image: jax.Array) -> jax.Array:
    # Coarse whole numbers, so that neither the last bit nor the order of the sum matters.
    levels = jnp.round(image.ravel() * 16).astype(jnp.int32).astype(jnp.uint32)
    key = jax.random.key(0, impl="threefry2x32")
    seed = jnp.sum(levels * jax.random.bits(key, levels.shape, jnp.uint32), dtype=jnp.uint32)
    return jax.random.normal(jax.random.fold_in(key, seed), shape, jnp.float32)

  return jax.vmap(draw)(images)


def _group_norm(name: str, x: jax.Array, groups: int, epsilon: float = 1e-6) -> jax.Array:
  return GroupNorm(groups, epsilon, name=name)(x)


class _Residual(nn.Module):
  width: int
  groups: int
  epsilon: float
  dtype: str

  @nn.compact
  def __call__(self, x: jax.Array, time: jax.Array | None = None) -> jax.Array:
    def convolve(number: int, x: jax.Array) -> jax.Array:
      x = jax.nn.silu(_group_norm(f"norm{number}", x, self.groups, self.epsilon))
      return Conv(self.width, 3, self.dtype, name=f"conv{number}")(x)

    y = convolve(1, x)
    if time is not None:
      y += Dense(self.width, self.dtype, name="time_emb_proj")(jax.nn.silu(time))
    if x.shape[-1] != self.width:
      x = Dense(self.width, self.dtype, name="conv_shortcut")(x)
    return x + convolve(2, y)


class _PixelAttention(nn.Module):
  groups: int
  dtype: str

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    tokens = _group_norm("group_norm", x, self.groups).reshape(len(x), -1, x.shape[-1])
    return x + self_attention(tokens, 1, self.dtype).reshape(x.shape)


class _Encoder(nn.Module):
  """The autoencoder's first half. It gives the mean of the posterior, not a sample."""

  spec: DiffusionSpec
  dtype: str

  @nn.compact
  def __call__(self, images: jax.Array) -> jax.Array:
    spec, dtype = self.spec, self.dtype
    residual = functools.partial(_Residual, groups=spec.vae_groups, epsilon=1e-6, dtype=dtype)
    x = Conv(spec.vae_widths[0], 3, dtype, name="conv_in")(images)
    for level, width in enumerate(spec.vae_widths):
      for index in range(spec.vae_depth):
        x = residual(width, name=f"down{level}_resnet{index}")(x)
      if level + 1 < len(spec.vae_widths):
        x = Conv(width, 3, dtype, stride=2, padding=(0, 1), name=f"down{level}_resample")(x)
    x = residual(width, name="mid_resnet0")(x)
    x = _PixelAttention(spec.vae_groups, dtype, name="mid_attention0")(x)
    x = residual(width, name="mid_resnet1")(x)
    x = jax.nn.silu(_group_norm("conv_norm_out", x, spec.vae_groups))
    x = Conv(2 * _LATENT_CHANNELS, 3, dtype, name="conv_out")(x)
    return Dense(2 * _LATENT_CHANNELS, dtype, name="quant_conv")(x)[..., :_LATENT_CHANNELS]


class _Transformer(nn.Module):
  heads: int
  groups: int
  dtype: str

  @nn.compact
  def __call__(self, grid: jax.Array, context: jax.Array) -> jax.Array:
    width, dtype, norm = grid.shape[-1], self.dtype, functools.partial(layer_norm, epsilon=1e-5)
    x = _group_norm("norm", grid, self.groups).reshape(len(grid), -1, width)
    x = Dense(width, dtype, name="proj_in")(x)
    x += self_attention(norm("norm1", x), self.heads, dtype, qkv_bias=False)
    x += cross_attention(norm("norm2", x), context, self.heads, dtype, qkv_bias=False)
    x += mlp(norm("norm3", x), 4 * width, dtype, gated=True)
    return grid + Dense(width, dtype, name="proj_out")(x).reshape(grid.shape)


class _UNet(nn.Module):
  """Gives the outputs of its first `count` up blocks, each after its enlargement."""

  spec: DiffusionSpec
  dtype: str

  @nn.compact
  def __call__(self, latents: jax.Array, context: jax.Array, count: int) -> list[jax.Array]:
    spec, dtype, coarsest = self.spec, self.dtype, len(self.spec.widths) - 1
    time = self._embed_time()

    def block(x: jax.Array, level: int, place: str, index: int, attend: bool) -> jax.Array:
      x = _Residual(spec.widths[level], spec.groups, 1e-5, dtype, name=f"{place}_resnet{index}")(
        x, time
      )
      if not attend:
        return x
      name = f"{place}_attention{index}"
      return _Transformer(spec.heads[level], spec.groups, dtype, name=name)(x, context)

    skips = [Conv(spec.widths[0], 3, dtype, name="conv_in")(latents)]
    for level, width in enumerate(spec.widths):
      for index in range(spec.depth):
        skips.append(block(skips[-1], level, f"down{level}", index, attend=level < coarsest))
      if level < coarsest:
        skips.append(Conv(width, 3, dtype, stride=2, name=f"down{level}_resample")(skips[-1]))
    x = block(skips[-1], coarsest, "mid", 0, attend=True)
    x = block(x, coarsest, "mid", 1, attend=False)
    outputs = []
    for step in range(count):
      level = coarsest - step
      for index in range(spec.depth + 1):
        joined = jnp.concatenate([x, skips.pop()], axis=-1)
        x = block(joined, level, f"up{step}", index, attend=level < coarsest)
      if level:
        x = Conv(x.shape[-1], 3, dtype, name=f"up{step}_resample")(x.repeat(2, 1).repeat(2, 2))
      outputs.append(x)
    return outputs

  def _embed_time(self) -> jax.Array:
    width = self.spec.widths[0]
    angles = _TIMESTEP * frequencies(width // 2, 10_000)
    waves = jnp.array(np.concatenate([np.cos(angles), np.sin(angles)]), jnp.float32, ndmin=4)
    hidden = jax.nn.silu(Dense(4 * width, self.dtype, name="time1")(waves))
    return Dense(4 * width, self.dtype, name="time2")(hidden)


class _Diffusion(nn.Module):
  spec: DiffusionSpec
  dtype: str

  @nn.compact
  def __call__(self, images: jax.Array, layers: tuple[int, ...]) -> Grids:
    spec = self.spec
    latents = spec.latent_scale * _Encoder(spec, self.dtype, name="vae")(images)
    betas = np.linspace(BETAS[0] ** 0.5, BETAS[1] ** 0.5, TRAINING_STEPS) ** 2
    kept = np.prod(1 - betas[: _TIMESTEP + 1])
    noisy = math.sqrt(kept) * latents + math.sqrt(1 - kept) * image_noise(images, latents.shape[1:])
    context = parameter(self, "prompt", 1, prompt.LENGTH, spec.text.width)
    grids = _UNet(spec, self.dtype, name="unet")(noisy, context, max(layers) + 1)

    def resize(grid: jax.Array) -> jax.Array:
      for axis in (1, 2):
        indices = resampling.nearest_indices(
          grid.shape[axis], images.shape[axis] // _FEATURE_STRIDE
        )
        grid = grid.take(indices, axis)
      return grid

    return {layer: resize(grids[layer]) for layer in layers}
