"""One backbone's fine-tuning, with every default filled in."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from depthcues_jax import hardware
from depthcues_jax.backbones import Backbone, lora
from depthcues_jax.backbones.adapter import Adapter, fingerprint, plain_vit
from depthcues_jax.backbones.loading import lasting_name
from depthcues_jax.curves import Point
from depthcues_jax.execution import Context
from depthcues_jax.experiments import JOURNAL_VERSION
from depthcues_jax.extraction import FEATURE_VERSION, get_default_batch_size
from depthcues_jax.hashing import digest
from depthcues_jax.job_data import Splits
from depthcues_jax.journal import Checkpoint, Journal
from depthcues_jax.settings import Settings
from depthcues_jax.tasks import CUE_NAMES, TASKS
from depthcues_jax.tuning import steps
from depthcues_jax.tuning.examples import Examples
from depthcues_jax.tuning.frozen import FrozenStreams, get_frozen_workload
from depthcues_jax.tuning.recipes import RECIPES, TUNING_SPLITS, Recipe
from depthcues_jax.tuning.training import Training
from depthcues_jax.workload import SplitSize, Workload, measure_splits
from tfds_builders.errors import InputError, unknown


class Tuner:
  """Making one checks the recipe against the model, which need not have its weights."""

  def __init__(self, model: Backbone, settings: Settings) -> None:
    self.settings = settings
    self.model = model.under(settings.protocol).at_size(settings.image_size)
    self.spec, self.dtype = plain_vit(self.model), settings.dtype_for(model)
    self.cues = [cue for cue in CUE_NAMES if cue in (settings.tune_on or ())]
    given = {x.name: getattr(settings, f"tune_{x.name}") for x in dataclasses.fields(Recipe)}
    self.recipe = dataclasses.replace(
      RECIPES[settings.tune_recipe or str(model.tuning_recipe)],
      **{name: value for name, value in given.items() if value is not None},
    )
    self._running = range(self.spec.blocks_in(self.spec.depth - 1))
    named: dict[Any, Sequence[int]] = {"last": self._running[-1:], "all": self._running}
    self.blocks: list[Any] = sorted(named.get(self.recipe.blocks, self.recipe.blocks))
    if self.blocks[-1] not in self._running:
      raise unknown(f"{model.name} block", self.blocks[-1], self._running)
    if self.recipe.rank > self.spec.width:
      raise InputError(f"tune_rank is {self.recipe.rank}, above the width {self.spec.width}.")
    self.targets = [target for target in lora.TARGETS if target in self.recipe.targets]

  def probed_layers(self) -> tuple[int, ...]:
    """The candidates of all three models. At any other layer, the adapter would change nothing."""
    choice = self.settings.layers
    # The paper probes all three at the last block, whatever it chose for the original elsewhere.
    wanted = self.model.select_layers("last" if choice == "published" else choice)
    changed = tuple(x for x in wanted if self.spec.blocks_in(x) > self.blocks[0])
    if changed != wanted and choice != "search":
      raise InputError(
        f"layers has {wanted[0]}, which comes before the first adapted block, {self.blocks[0]}, so"
        " the tuned model would not differ there. Leave layers unset for the last."
      )
    return changed

  def new_adapter(self) -> Adapter:
    layout: Any = {"rank": self.recipe.rank, "blocks": self.blocks, "targets": self.targets}
    factors = lora.draw(lora.shapes(self.spec, **layout), self.recipe.seed)
    name = lasting_name(self.model.name)
    return Adapter(base=name, base_source=self.model.source, **layout, factors=factors)

  def describe(self) -> str:
    recipe, blocks = self.recipe, ", ".join(map(str, self.blocks))
    return (
      f"Fine-tuning {self.model.name} on {', '.join(self.cues)}: rank {recipe.rank} for"
      f" {', '.join(self.targets)} in block(s) {blocks}, with {recipe.epochs} epoch(s), a peak rate"
      f" of {recipe.rate:g} and a weight decay of {recipe.weight_decay:g}."
    )

  def choices(self) -> dict[str, Any]:
    """What decides the adapter and is known before the weights or the data are read."""
    recipe = vars(self.recipe) | {"blocks": self.blocks, "targets": self.targets}
    choices = {
      "tune_on": self.cues,
      **{f"tune_{name}": value for name, value in recipe.items()},
      "protocol": self.settings.protocol,
      "preprocessing": dataclasses.asdict(self.model.preprocessing),
      "dtype": self.dtype,
      "limit": self.settings.limit,
    }
    return json.loads(json.dumps(choices))  # As they will be read back, to compare equal.

  def identity(self, splits: Splits) -> dict[str, Any]:
    """Everything that decides the adapter."""
    trained_on = [splits[cue]["train"] for cue in self.cues]
    data = digest([(split.digest, split.labels) for split in trained_on])
    return self.choices() | {"weights": self._weights, "code": self.model.code_digest, "data": data}

  def journal(self, splits: Splits) -> Journal:
    validated = [(splits[cue]["val"].digest, splits[cue]["val"].labels) for cue in self.cues]
    code = (JOURNAL_VERSION, FEATURE_VERSION, self.model.program_digest)
    key = digest(code, self.identity(splits), validated)
    return Journal(self.settings.cache_dir / "checkpoints" / key)

  @functools.cached_property
  def _weights(self) -> str:
    return fingerprint(self.model)

  def get_workload(self, sizes: Mapping[str, Mapping[str, SplitSize]]) -> Workload:
    """Of the frozen blocks. `sizes` is by cue, then by split."""
    train, val = ([sizes[cue][name].example_count for cue in self.cues] for name in TUNING_SPLITS)
    recomputed = self.recipe.epochs * min(train) * len(train)
    recomputed += len(self.recipe.validated_epochs) * sum(val)
    by_part = {(cue, name): sizes[cue][name] for cue in self.cues for name in TUNING_SPLITS}
    return get_frozen_workload(self.model, self.blocks[0], by_part, recomputed)

  def train(self, splits: Splits, context: Context) -> tuple[Adapter, list[Point]]:
    """Gives the last epoch's adapter, and each cue's losses on the way."""
    adapter, size, mesh = self.new_adapter(), self.model.preprocessing.size, hardware.global_mesh()
    grid, blocks = (size // self.spec.patch,) * 2, self._running[self.blocks[0] :]
    group = self.settings.batch_size or get_default_batch_size(size)
    program = steps.Program(self.spec, self.dtype, blocks, grid, group, mesh)
    frozen = {f"block{index}": self.model.params[f"block{index}"] for index in blocks}
    parts = {(cue, name): splits[cue][name] for cue in self.cues for name in TUNING_SPLITS}
    checkpoint = Checkpoint(self.journal(splits), "adapter", on_all_hosts=True)
    workload = self.get_workload({cue: measure_splits(splits[cue]) for cue in self.cues})
    with FrozenStreams(workload, parts, self.settings, context).claimed() as streams:
      examples = {
        part: Examples(TASKS[part[0]], split, streams.of(part), size, grid, self.settings.protocol)
        for part, split in parts.items()
      }
      factors, losses = Training(program, frozen, examples, self.recipe).run(
        adapter.factors, checkpoint
      )
    adapter = dataclasses.replace(adapter, factors=factors, training=self.identity(splits))
    return dataclasses.replace(adapter, base_weights=self._weights), losses
