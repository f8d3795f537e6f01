"""Fine-tuning in stock PyTorch, as the protocol states it. The parity tests compare with this."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

_OUTPUTS = {"elevation": 0, "light_shadow": 2, "occlusion": 3, "perspective": 4, "size": 6}
_OUTPUTS |= {"texture_grad": 7}
_PLACES = {"query": ("attn.qkv", 0, 3), "key": ("attn.qkv", 1, 3), "value": ("attn.qkv", 2, 3)}
_PLACES |= {"proj": ("attn.proj", 0, 1), "fc1": ("mlp.fc1", 0, 1), "fc2": ("mlp.fc2", 0, 1)}


class _LoRA(nn.Module):
  """Adds to one of the equal parts of a linear layer's outputs."""

  def __init__(self, layer: Any, part: int, parts: int, rank: int) -> None:
    super().__init__()
    width = layer.out_features // parts
    self.A = nn.Linear(layer.in_features, rank, bias=False).weight
    self.B = nn.Parameter(torch.zeros(width, rank))
    self.padding = (part * width, (parts - 1 - part) * width)
    layer.register_forward_hook(self.add)

  def add(self, _: nn.Module, inputs: tuple[torch.Tensor], outputs: torch.Tensor) -> torch.Tensor:
    return outputs + functional.pad(inputs[0] @ self.A.T @ self.B.T, self.padding)


class Tuned(nn.Module):
  """A timm ViT that is frozen, with an adapter and the head."""

  def __init__(self, vit: Any, blocks: Iterable[int], targets: Sequence[str], rank: int) -> None:
    super().__init__()
    self.vit, width = vit.eval().requires_grad_(False), vit.embed_dim
    self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 8))
    self.adapter = nn.ModuleDict()
    for block in blocks:
      for target in targets:
        path, part, parts = _PLACES[target]
        layer = vit.blocks[block].get_submodule(path)
        self.adapter[f"block{block}_{target}"] = _LoRA(layer, part, parts, rank)

  def grid(self, images: torch.Tensor) -> torch.Tensor:
    return self.vit.forward_intermediates(images, 1, intermediates_only=True)[0]

  def loss(self, cue: str, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    outputs = self.head(features)[:, _OUTPUTS[cue] :].float()
    if cue == "elevation":
      return functional.mse_loss(outputs[:, :2].tanh() * labels.new_tensor([1, 0.625]), labels)
    if cue == "perspective":
      return functional.mse_loss(3 * outputs[:, :2].sigmoid() - 1.5, labels)
    return functional.binary_cross_entropy_with_logits(outputs[:, 0], labels)

  def optimiser(self, rate: float, decay: float, steps: int) -> tuple[Any, Any]:
    """AdamW and its schedule."""
    trained = [each for each in self.parameters() if each.requires_grad]
    adamw, warm_up = torch.optim.AdamW(trained, rate, weight_decay=decay), steps // 8
    phases = [
      lr_scheduler.LinearLR(adamw, 0.01, total_iters=warm_up),
      lr_scheduler.CosineAnnealingLR(adamw, steps - warm_up, rate / 100),
    ]
    return adamw, lr_scheduler.SequentialLR(adamw, phases, [warm_up])


def read(grid: torch.Tensor, masks: torch.Tensor | None, released: bool = False) -> torch.Tensor:
  """The head's input, from a grid [B, C, h, w] and any masks [B, R, H, W] at the input size."""
  if masks is None:
    return grid.mean((2, 3))
  enlarged = functional.interpolate(grid, scale_factor=7, mode="bilinear")
  masks = functional.interpolate(masks, enlarged.shape[2:], mode="nearest")
  sums, areas = masks.flatten(2) @ enlarged.flatten(2).mT, masks.sum((2, 3))
  means = sums / (areas.sum(0) if released else areas).clamp(min=1)[..., None]
  return means[:, 0] - means[:, 1:].sum(1)
