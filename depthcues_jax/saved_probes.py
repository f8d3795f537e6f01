"""A result's trained probes, as an Orbax checkpoint."""

import dataclasses
import pathlib
import tempfile
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from depthcues_jax import storage
from depthcues_jax.numerics import precision_for
from depthcues_jax.tasks import TASKS
from tfds_builders.errors import InputError

# The files of an Orbax checkpoint.
FILE_PATTERN = r"_\w+|commit_success\.txt|manifest\.ocdbt|(d|ocdbt\.\w+|array_\w+)/.+"


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
  """A trained probe. `feature_config` has the arguments that `extract_features` needs for it."""

  layer: int
  feature_config: dict[str, Any]
  variables: Any = dataclasses.field(repr=False)

  def __call__(self, features: Any) -> np.ndarray:
    """Turns what `extract_features` gave, or rows of it, into logits, coordinates or metres."""
    task = TASKS[self.feature_config["task"]]
    rows = features[self.layer] if isinstance(features, Mapping) else features
    # A few rows at a time, because a split's tokens can exceed memory.
    batches = (jnp.asarray(rows[start : start + 64]) for start in range(0, len(rows), 64))
    with precision_for("float32"):
      outputs: list[Any] = [task.probe.apply(self.variables, batch) for batch in batches]
    return np.asarray(task.answer.predict(jnp.concatenate(outputs)))


def save_variables(directory: pathlib.Path, variables_by_seed: Mapping[int, Any]) -> None:
  """`directory` is local, and does not exist yet."""
  with _checkpointer() as checkpointer:
    checkpointer.save(directory, {f"seed_{k}": value for k, value in variables_by_seed.items()})


def load_variables(directory: pathlib.Path, seed: int) -> Any:
  with _checkpointer() as checkpointer, tempfile.TemporaryDirectory() as scratch:
    storage.copy_folder(directory, pathlib.Path(scratch))
    try:
      return checkpointer.restore(scratch)[f"seed_{seed}"]
    except Exception as error:  # Orbax and TensorStore share no base error.
      raise create_damage_error(directory) from error


def create_damage_error(path: pathlib.Path) -> InputError:
  return InputError(
    f"The saved probe {path} is damaged or missing. Restore it, or run the task in another workdir."
  )


def _checkpointer() -> Any:
  import orbax.checkpoint as ocp  # Slow to import, and a run that fails early never needs it.

  host = jax.process_index()  # It must wait for no other.
  alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
  handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
  return ocp.Checkpointer(handler, multiprocessing_options=alone)
