"""The DepthCues benchmark of monocular depth cues in frozen vision models, in JAX."""

from depthcues_jax import metrics
from depthcues_jax.api import (
  check,
  download,
  evaluate,
  export_questions,
  extract_features,
  leaderboard,
  load_probe,
  score_predictions,
  train_adapter,
)
from depthcues_jax.backbones import Backbone, list_backbones, load_backbone
from depthcues_jax.cluster import join_hosts
from depthcues_jax.preprocessing import Preprocessing
from depthcues_jax.runner import SweepError
from tfds_builders.errors import InputError

__version__ = "0.4.0"

__all__ = [
  "Backbone",
  "InputError",
  "Preprocessing",
  "SweepError",
  "__version__",
  "check",
  "download",
  "evaluate",
  "export_questions",
  "extract_features",
  "join_hosts",
  "leaderboard",
  "list_backbones",
  "load_backbone",
  "load_probe",
  "metrics",
  "score_predictions",
  "train_adapter",
]
