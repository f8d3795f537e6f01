"""The peers' backbones, which stop at the same layer as ours. Their weights are random."""

import functools
from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import nn
from torch.nn import functional


class Timm(nn.Module):
  def __init__(self, name: str, **options: Any) -> None:
    super().__init__()
    self.model: Any = timm.create_model(name, **options)

  def forward(self, images: torch.Tensor) -> object:
    return self.model.forward_intermediates(images, 4, stop_early=True, intermediates_only=True)


class Dust3r(nn.Module):
  """A ViT-L encoder, and two decoders that read each other, all with rotary positions."""

  def __init__(self) -> None:
    super().__init__()
    self.patches, self.bridge = nn.Conv2d(3, 1024, 16, 16), nn.Linear(1024, 768)
    self.encoder = nn.ModuleList(_RotaryBlock(1024, cross=False) for _ in range(24))
    self.first, self.second = (
      nn.ModuleList(_RotaryBlock(768, cross=True) for _ in range(12)) for _ in range(2)
    )
    self.register_buffer("turns", torch.rand(2, 1024, 64))

  def forward(self, images: torch.Tensor) -> torch.Tensor:
    x = self.patches(images).flatten(2).transpose(1, 2)
    for block in self.encoder:
      x = block(x, None, self.turns)
    x = y = self.bridge(functional.layer_norm(x, x.shape[-1:]))
    for first, second in zip(self.first[:-1], self.second, strict=False):
      x, y = first(x, y, self.turns), second(y, x, self.turns)
    return self.first[-1](x, y, self.turns)


class _RotaryBlock(nn.Module):
  def __init__(self, width: int, *, cross: bool) -> None:
    super().__init__()
    self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
    self.attentions = nn.ModuleList(_RotaryAttention(width) for _ in range(1 + cross))
    self.mlp = timm.layers.Mlp(width, 4 * width)

  def forward(self, x: torch.Tensor, other: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    normed = self.norms[0](x)
    x = x + self.attentions[0](normed, normed, turns)
    if other is not None:
      x = x + self.attentions[1](self.norms[1](x), self.norms[2](other), turns)
    return x + self.mlp(self.norms[3](x))


class _RotaryAttention(nn.Module):
  def __init__(self, width: int) -> None:
    super().__init__()
    self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

  def forward(self, x: torch.Tensor, context: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    parts = (self.query(x), self.key(context), self.value(context))
    queries, keys, values = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in parts)
    queries, keys = (
      each * turns[0] + each.unflatten(-1, (2, 2, 16)).flip(-2).flatten(-3) * turns[1]
      for each in (queries, keys)
    )
    mixed = functional.scaled_dot_product_attention(queries, keys, values)
    return self.out(mixed.transpose(1, 2).flatten(2))


class StableDiffusion(nn.Module):
  def __init__(self) -> None:
    # Imported here, so that the other peers run without diffusers.
    import diffusers
    from diffusers.models.autoencoders import vae

    super().__init__()
    self.encoder = vae.Encoder(
      out_channels=4,
      down_block_types=("DownEncoderBlock2D",) * 4,
      block_out_channels=(128, 256, 512, 512),
    )
    self.unet: Any = diffusers.UNet2DConditionModel(
      attention_head_dim=(5, 10, 20, 20), cross_attention_dim=1024, use_linear_projection=True
    )
    self.prompt: torch.Tensor
    self.register_buffer("prompt", torch.randn(1, 77, 1024))

  def forward(self, images: torch.Tensor) -> object:
    latents = self.encoder(images)[:, :4]
    return self.unet(latents, 1, self.prompt.expand(len(images), -1, -1)).sample


PEERS: dict[str, Callable[..., nn.Module]] = {
  "dinov2-s14": functools.partial(Timm, "vit_small_patch14_dinov2"),
  "dinov2-b14": functools.partial(Timm, "vit_base_patch14_dinov2"),
  "resnet18": functools.partial(Timm, "resnet18"),
  "resnet50": functools.partial(Timm, "resnet50"),
  "resnext50": functools.partial(Timm, "resnext50_32x4d"),
  "convnext-b16": functools.partial(Timm, "convnext_base"),
  "sam-b16": functools.partial(Timm, "samvit_base_patch16", img_size=512),
  "dust3r-l16": Dust3r,
  "stablediffusion": StableDiffusion,
}
