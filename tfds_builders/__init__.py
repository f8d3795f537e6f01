"""TFDS builders for the six DepthCues cues, NYUv2 and DIW. They need no TensorFlow."""

from tfds_builders.builder import SPLITS, TaskBuilder
from tfds_builders.cues import Elevation, LightShadow, Occlusion, Perspective, Size, TextureGrad
from tfds_builders.diw import Diw
from tfds_builders.nyuv2 import NyuV2
from tfds_builders.regions import RegionBuilder, masks_of

__all__ = [
  "SPLITS",
  "Diw",
  "Elevation",
  "LightShadow",
  "NyuV2",
  "Occlusion",
  "Perspective",
  "RegionBuilder",
  "Size",
  "TaskBuilder",
  "TextureGrad",
  "masks_of",
]
