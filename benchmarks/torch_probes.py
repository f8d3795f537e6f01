"""The probes and their losses in stock PyTorch, as the protocol states them."""

import timm
import torch
from torch import nn
from torch.nn import functional


class MLP(nn.Sequential):
  def __init__(self, width: int) -> None:
    super().__init__(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.3), nn.Linear(width, 1))

  def loss(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.binary_cross_entropy_with_logits(self(inputs)[:, 0], labels)

  def compute_errors(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Returns 1 for each misclassified example, and 0 for the others."""
    return ((self(inputs)[:, 0] > 0) != (labels == 1)).float()


class Attentive(nn.Sequential):
  """Predicts the vanishing point."""

  def __init__(self, width: int) -> None:
    pool = timm.layers.AttentionPoolLatent(width, num_heads=8)
    super().__init__(pool, nn.BatchNorm1d(width, 1e-6, affine=False), nn.Linear(width, 2))

  def predict_coordinates(self, inputs: torch.Tensor) -> torch.Tensor:
    return 3 * self(inputs).float().sigmoid() - 1.5

  def loss(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.mse_loss(self.predict_coordinates(inputs), labels)

  def compute_errors(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return (self.predict_coordinates(inputs) - labels).norm(dim=1)


class AttentiveHorizon(Attentive):
  """Predicts the horizon's offset and slope."""

  def predict_coordinates(self, inputs: torch.Tensor) -> torch.Tensor:
    offset, slope = self(inputs).float().tanh().unbind(1)
    return torch.stack([offset, 0.625 * slope], 1)

  def compute_errors(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    offset, slope = (self.predict_coordinates(inputs) - labels).unbind(1)
    return torch.maximum(offset.abs(), (offset + slope).abs())


class DepthBins(nn.Conv2d):
  def __init__(self, width: int) -> None:
    super().__init__(width, 256, 1)

  def loss(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    grid = functional.interpolate(inputs.permute(0, 3, 1, 2), scale_factor=4, mode="bilinear")
    weights = self(grid).relu() + 0.1
    centres = torch.linspace(0.001, 10, 256, device=inputs.device)
    depth = torch.einsum("bkhw,k->bhw", weights, centres) / weights.sum(1)
    depth = functional.interpolate(depth[:, None], labels.shape[1:], mode="bilinear")[:, 0]
    valid = labels > 0
    errors = ((depth + 1e-3).log() - (labels + 1e-3).log()) * valid
    mean, mean_square = errors.sum() / valid.sum(), errors.square().sum() / valid.sum()
    loss = 10 * (mean_square - 0.85 * mean**2).sqrt()
    for stride in (1, 2, 4, 6):
      d, v = errors[:, ::stride, ::stride], valid[:, ::stride, ::stride]
      down = ((d[:, 2:] - d[:, :-2]).abs() * (v[:, 2:] & v[:, :-2])).sum()
      across = ((d[..., 2:] - d[..., :-2]).abs() * (v[..., 2:] & v[..., :-2])).sum()
      loss = loss + 0.5 * (down + across) / v.sum()
    return loss


def enlarged_regions(grid: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
  """The published readout: the means [R, C] of a grid [1, C, h, w] under masks [R, H, W]."""
  enlarged = functional.interpolate(grid, masks.shape[1:], mode="bilinear")[0]
  return masks.flatten(1) @ enlarged.flatten(1).T / masks.sum((1, 2))[:, None]
