"""For predictions that come from elsewhere: exports the questions, and scores the answers."""

from depthcues_jax.outside.formats import PredictionFormat, check_boolean
from depthcues_jax.outside.questions import export
from depthcues_jax.outside.scoring import choices, score

__all__ = ["PredictionFormat", "check_boolean", "choices", "export", "score"]
