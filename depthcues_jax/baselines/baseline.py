"""What the baselines share."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax

from depthcues_jax.backbones import Backbone
from depthcues_jax.data import Split
from depthcues_jax.experiments import Experiment
from depthcues_jax.preprocessing import Preprocessing


class Baseline(Experiment):
  """An experiment whose backbone has no weights and one layer."""

  NAME: ClassVar[str]
  SIZE: ClassVar[int] = 518

  @staticmethod
  def apply(params: Any, images: jax.Array, layers: tuple[int, ...]) -> dict[int, jax.Array]:
    return {0: images}

  @classmethod
  def stand_in(cls) -> Backbone:
    pixels = Preprocessing(cls.SIZE, "bilinear", mean=(0, 0, 0), std=(1, 1, 1))
    return Backbone(
      name=cls.NAME,
      apply=cls.apply,
      params=None,
      layers=(0,),
      preprocessing=pixels,
      source="baseline",
    )

  @property
  def layers(self) -> tuple[int, ...]:
    return (0,)

  def check_backbone_fits(self) -> None:
    """It always does."""

  def identity(self, splits: Mapping[str, Split]) -> dict[str, Any]:
    return super().identity(splits) | {"code": self.NAME}  # Whatever JAX's version.
