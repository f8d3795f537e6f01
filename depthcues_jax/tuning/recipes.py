"""The published recipes of fine-tuning."""

import dataclasses

# The test splits are never opened. Validation losses are only reported, and decide nothing.
TUNING_SPLITS = ("train", "val")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
  """Each field has a config field, tune_<name>. `blocks` are numbers, "last" or "all"."""

  blocks: tuple[int, ...] | str
  targets: tuple[str, ...]
  rate: float
  weight_decay: float
  rank: int = 4
  epochs: int = 40
  seed: int = 23

  @property
  def validated_epochs(self) -> set[int]:
    """Counted from 1, with 0 for the start. The validation splits are larger than an epoch."""
    return {*range(0, self.epochs, 10), self.epochs}


RECIPES = {
  "dinov2": Recipe(blocks="last", targets=("query", "value"), rate=1e-3, weight_decay=0.1),
  "clip": Recipe(blocks="all", targets=("fc1", "fc2"), rate=1e-4, weight_decay=0.01),
}
