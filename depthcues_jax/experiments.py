"""One backbone on one task, with every default filled in."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax

from depthcues_jax import results
from depthcues_jax.backbones import Backbone
from depthcues_jax.data import SYNTHETIC, Split, get_anomalies
from depthcues_jax.execution import Context
from depthcues_jax.extraction import FEATURE_VERSION, Extractor
from depthcues_jax.features import TaskFeatures
from depthcues_jax.hashing import digest
from depthcues_jax.journal import Journal
from depthcues_jax.probe_trainer import SEARCH_SEED, ProbeTrainer
from depthcues_jax.search import Outcome, search_and_test
from depthcues_jax.settings import PROTOCOL_SEEDS, Settings
from depthcues_jax.tasks import TASKS, Task
from depthcues_jax.training import Recipe
from depthcues_jax.workload import SplitSize, Workload, measure_splits
from tfds_builders.errors import InputError

JOURNAL_VERSION = 3  # Raise it when training changes, so that no run continues an older one.


def input_size(backbone: Backbone, task: Task, settings: Settings) -> int:
  """The first that is set: the config's size, one given on loading, the task's, the model's own."""
  size = backbone.preprocessing.size
  given = settings.image_size or (size if size != backbone.protocol_size else None)
  return given or task.image_size or size


@dataclasses.dataclass(frozen=True)
class Experiment:
  backbone: Backbone  # At the task's input size.
  task: Task
  settings: Settings

  extractor: ClassVar[type[Extractor] | None] = Extractor

  @classmethod
  def adapt(cls, task: Task) -> Task | None:
    """The task as this kind of experiment runs it, or None if it does not apply."""
    return task

  @property
  def layers(self) -> tuple[int, ...]:
    return self.backbone.select_layers(self.settings.layers, self.task.name)

  @property
  def members(self) -> Sequence["Experiment"]:
    """The experiments that get their results from this one's passes."""
    return (self,)

  @property
  def epochs(self) -> int:
    return self.settings.epochs or self.task.epochs

  def check_backbone_runs(self) -> None:
    """Fails now, and not after the data is built, if a user's model cannot take these images."""
    model, _ = self.backbone, self.layers
    try:
      if not model.is_built_in:
        model.grid_shapes(model.all_layers)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
      if model.preprocessing.size == model.protocol_size:
        raise
      raise InputError(
        f"{model.name} cannot run {self.task.name} at {model.preprocessing.size} pixels. Set"
        f" image_size={model.protocol_size}, or let it take other sizes. It says: {error}"
      ) from error

  def check_backbone_fits(self) -> None:
    """The same, and if it is too narrow for the probe."""
    self.check_backbone_runs()
    readout, probe = self.task.readout, self.task.probe

    def initialise(grid: jax.Array) -> Any:
      return probe.init(jax.random.key(0), readout.read(grid, {}, "float32")["tokens"][0])

    if readout.bulky and not self.backbone.is_built_in:
      for grid in self.backbone.grid_shapes(self.layers).values():
        jax.eval_shape(initialise, grid)

  def resize(self, splits: Mapping[str, Split]) -> dict[str, Split]:
    return {name: split.at_size(self.backbone.preprocessing.size) for name, split in splits.items()}

  def choices(self) -> dict[str, Any]:
    """What decides the result and is known before the weights or the data are read."""
    choices = {
      "protocol": self.settings.protocol,
      "layers": self.layers,
      "seeds": sorted(self.settings.seeds),
      "epochs": self.epochs,
      "preprocessing": dataclasses.asdict(self.backbone.preprocessing),
      "dtype": self.settings.dtype_for(self.backbone),
      "limit": self.settings.limit,
      "threshold": self.task.answer.threshold(self.settings),
    }
    if self.task.batch_size != TASKS[self.task.name].batch_size:  # Older results have no such key.
      choices["training_batch_size"] = self.task.batch_size
    return json.loads(json.dumps(choices))  # As they will be read back, to compare equal.

  def identity(self, splits: Mapping[str, Split]) -> dict[str, Any]:
    """Everything that decides the result."""
    return self.choices() | {
      "weights": self.backbone.weights_digest,
      "code": self.backbone.code_digest,
      "data": digest([(split.digest, split.labels) for split in splits.values()]),
      "synthetic": SYNTHETIC in splits["test"].departures,
    }

  def journal(self, splits: Mapping[str, Split]) -> Journal:
    code = (JOURNAL_VERSION, FEATURE_VERSION, self.backbone.program_digest)
    key = digest(code, self.task.name, self.identity(splits))
    return Journal(self.settings.cache_dir / "checkpoints" / key)

  def get_workload(self, sizes: Mapping[str, SplitSize]) -> Workload:
    """`sizes` has the train, val and test splits."""
    task, layer_count, model_count = self.task, len(self.layers), len(self.members)
    train, val, test = (size.image_count * size.view_count for size in sizes.values())
    if task.augmented:
      sizes = {name: size for name, size in sizes.items() if name != "train"}
      recomputed = self.epochs * layer_count * val + model_count * test
    else:
      retrains = layer_count > model_count and self.settings.seeds != (SEARCH_SEED,)
      epoch_count = (layer_count + model_count * retrains) * self.epochs
      recomputed = epoch_count * (sizes["train"].example_count + val) + model_count * test
    return dataclasses.replace(
      self._create_base_workload(sizes, "joint search" if task.augmented else "search"),
      unstored_passes=self.epochs * train * task.augmented,
      recomputed_passes=recomputed,
    )

  def extract_features(self, splits: Mapping[str, Split], context: Context) -> TaskFeatures:
    """For a caller that reads every layer on the host."""
    return self._create_features(
      self._create_base_workload(measure_splits(splits), "caller"), splits, context
    )

  def outcomes(self, splits: Mapping[str, Split], context: Context) -> list[Outcome]:
    """One for each member."""
    return self._search([self.layers], splits, context)

  def _create_base_workload(self, sizes: Mapping[str, SplitSize], consumer: Any) -> Workload:
    return Workload(
      name=self.task.name,
      backbone=self.backbone,
      readout=self.task.readout,
      dtype=self.settings.dtype_for(self.backbone),
      layers=self.layers,
      sizes=sizes,
      consumer=consumer,
    )

  def _create_features(
    self, workload: Workload, splits: Mapping[str, Split], context: Context
  ) -> TaskFeatures:
    if self.extractor is None:
      raise InputError(f"{self.backbone.name} has no features.")
    return TaskFeatures(workload, splits, self.settings, context, self.extractor)

  def _search(
    self, candidate_sets: Sequence[Sequence[int]], splits: Mapping[str, Split], context: Context
  ) -> list[Outcome]:
    features = self._create_features(self.get_workload(measure_splits(splits)), splits, context)
    recipe = Recipe(self.task, self.settings.protocol)
    trainer = ProbeTrainer(features, recipe, self.epochs, self.journal(splits))
    return search_and_test(trainer, candidate_sets, self.settings.seeds)

  def only(self, members: Sequence["Experiment"]) -> "Experiment":
    """The same for one or more of the members."""
    return self

  def result(self, outcome: Outcome, splits: Mapping[str, Split]) -> results.Result:
    task, settings = self.task, self.settings
    return {
      "backbone": self.backbone.name,
      "task": task.name,
      "protocol": settings.protocol,
      "layer": outcome.layer,
      **results.score(task, outcome.graded, splits["test"], task.answer.threshold(settings)),
      "validation": results.validation(task, outcome) if outcome.fits else None,
      **results.completeness(self._departs(splits)),
      "anomalies": get_anomalies(splits.values()),
      "source": self.backbone.source,
      "settings": self.identity(splits),
    }

  def _departs(self, splits: Mapping[str, Split]) -> dict[str, bool]:
    """How this falls short of the full published splits at the protocol's settings."""
    model, answer = self.backbone, self.task.answer
    standard_layers = (model.select_layers("search"), (model.published_layers.get(self.task.name),))
    return {
      **{name: True for split in splits.values() for name in split.departures},
      "label convention": False,  # A probe learns DIW's labels under either sign.
      "image size": model.preprocessing.size != (self.task.image_size or model.protocol_size),
      "epochs": self.epochs != self.task.epochs,
      "layers": self.layers not in standard_layers,
      "seeds": set(self.settings.seeds) != set(PROTOCOL_SEEDS),
      "threshold": answer.threshold(self.settings) != answer.threshold(Settings),
    }
