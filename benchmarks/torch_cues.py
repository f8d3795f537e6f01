"""The six cues for the PyTorch job, which must not pay for importing the runner and JAX."""

from typing import NamedTuple

import tfds_builders
from benchmarks.torch_probes import MLP, Attentive, AttentiveHorizon

Probe = MLP | Attentive


class Cue(NamedTuple):
  builder: type[tfds_builders.TaskBuilder]
  epochs: int
  probe: type[Probe] = MLP
  batch_size: int = 8
  threshold: float = 0.5  # A prediction is correct if its error is below this.
  flips: bool = False

  @property
  def uses_regions(self) -> bool:
    return issubclass(self.builder, tfds_builders.RegionBuilder)


CUES = {
  "elevation": Cue(tfds_builders.Elevation, 16, AttentiveHorizon, batch_size=64, threshold=0.1),
  "light_shadow": Cue(tfds_builders.LightShadow, 50),
  "occlusion": Cue(tfds_builders.Occlusion, 10),
  "perspective": Cue(
    tfds_builders.Perspective, 120, Attentive, batch_size=64, threshold=0.2, flips=True
  ),
  "size": Cue(tfds_builders.Size, 120),
  "texture_grad": Cue(tfds_builders.TextureGrad, 60),
}
