"""What can be had without a pretrained model. Each goes by its name wherever a backbone can."""

from depthcues_jax.baselines.baseline import Baseline
from depthcues_jax.baselines.chance import Chance
from depthcues_jax.baselines.coordinates import Coordinates
from depthcues_jax.baselines.end_to_end import EndToEnd

BASELINES: dict[str, type[Baseline]] = {each.NAME: each for each in (Chance, Coordinates, EndToEnd)}
FREE = (Chance.NAME, Coordinates.NAME)  # They cost so little that every report has them.
