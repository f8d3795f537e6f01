"""The table of tasks. No other code branches on a task's name."""

import dataclasses
from typing import Any

import flax.linen as nn

import tfds_builders
from depthcues_jax.answers import HORIZON, VANISHING_POINT, Answer, DepthMap, Order, YesOrNo
from depthcues_jax.probes import AttentiveProbe, DepthBinProbe, LinearProbe, MLPProbe
from depthcues_jax.readouts import Points, Readout, Regions, Tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
  """Where a task's data come from, and how its probe is trained and scored."""

  name: str
  question: str
  builder: type[tfds_builders.TaskBuilder]
  published_sizes: tuple[int, int, int]  # Instances in train, val and test.
  sizes_are_minimums: bool = False  # Where the published ones are not known exactly.
  readout: Readout
  probe: nn.Module
  answer: Answer
  batch_size: int
  epochs: int
  flips: bool = False  # Whether training images are mirrored at random, along either axis.
  augmented: bool = False  # Whether they are jittered and cropped, anew in each epoch.
  learning_rate: float = 1e-3
  weight_decay: float = 0.01
  image_size: int | None = None  # By default, the backbone's own.
  synthetic: bool = False  # Whether its published images are rendered.
  seeds_apart: bool = False  # Whether its probes are too large to train in one program.
  takes_maps: bool = False  # Whether depth maps from elsewhere can answer it.

  def with_batch_size(self, batch_size: int | None) -> "Task":
    return dataclasses.replace(self, batch_size=batch_size) if batch_size else self

  def is_whole(self, split: str, examples: int) -> bool:
    published = self.published_sizes[tfds_builders.SPLITS.index(split)]
    return examples >= published if self.sizes_are_minimums else examples == published


def _region_task(
  name: str, builder: type[tfds_builders.RegionBuilder], sizes: tuple[int, int, int], **fields: Any
) -> Task:
  return Task(
    name=name,
    builder=builder,
    published_sizes=sizes,
    readout=Regions(len(builder.COLOURS)),
    probe=MLPProbe(),
    answer=YesOrNo(),
    batch_size=8,
    **fields,
  )


CUES = (
  Task(
    name="elevation",
    question="Where is the horizon?",
    builder=tfds_builders.Elevation,
    published_sizes=(15_761, 828, 1_801),
    readout=Tokens(),
    probe=AttentiveProbe(),
    answer=HORIZON,
    batch_size=64,
    epochs=16,
  ),
  _region_task(
    "light_shadow",
    tfds_builders.LightShadow,
    (4_716, 862, 860),
    epochs=50,
    question="Does the green shadow belong to the red object?",
  ),
  _region_task(
    "occlusion",
    tfds_builders.Occlusion,
    (24_402, 12_906, 14_862),
    epochs=10,
    question="Is the red object occluded?",
  ),
  Task(
    name="perspective",
    question="Where is the vanishing point?",
    builder=tfds_builders.Perspective,
    published_sizes=(2_000, 125, 150),
    readout=Tokens(),
    probe=AttentiveProbe(),
    answer=VANISHING_POINT,
    batch_size=64,
    epochs=120,
    flips=True,
  ),
  _region_task(
    "size",
    tfds_builders.Size,
    (1_986, 330, 712),
    epochs=120,
    question="Which object is larger in 3D?",
  ),
  _region_task(
    "texture_grad",
    tfds_builders.TextureGrad,
    (4_000, 1_000, 1_000),
    epochs=60,
    question="Which region is nearer?",
    synthetic=True,
  ),
)
CUE_NAMES = tuple(cue.name for cue in CUES)
DEPTH_TASKS = (
  Task(
    name="nyuv2",
    question="How far is each pixel?",
    builder=tfds_builders.NyuV2,
    published_sizes=(28_500, 1_500, 654),
    sizes_are_minimums=True,
    readout=Tokens(flat=False),
    probe=DepthBinProbe(),
    answer=DepthMap(),
    batch_size=8,
    epochs=10,
    augmented=True,
    weight_decay=0.001,
    image_size=448,
    takes_maps=True,
  ),
  Task(
    name="diw",
    question="Which of the points A and B is farther?",
    builder=tfds_builders.Diw,
    published_sizes=(300_000, 1_000, 70_000),
    sizes_are_minimums=True,
    readout=Points(),
    probe=LinearProbe(),
    answer=Order(),
    batch_size=8,
    epochs=1,
    weight_decay=0.001,
    image_size=448,
    takes_maps=True,
  ),
)
TASKS = {task.name: task for task in (*CUES, *DEPTH_TASKS)}
