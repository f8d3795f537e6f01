"""The original, tuned and joined models on one task, all from one pass an image."""

import dataclasses
from collections.abc import Mapping, Sequence

from depthcues_jax.backbones import Backbone
from depthcues_jax.backbones.adapter import name_of
from depthcues_jax.backbones.joined import FORMS
from depthcues_jax.data import Split
from depthcues_jax.execution import Context
from depthcues_jax.experiments import Experiment
from depthcues_jax.journal import Journal
from depthcues_jax.search import Outcome


@dataclasses.dataclass(frozen=True)
class SideBySide(Experiment):
  """Its backbone is the joined network, with the layers of all its `FORMS`."""

  forms: Mapping[str, Experiment]  # Those that are to be probed.
  whole: "SideBySide | None" = None  # The one with every form, if this has fewer.

  @classmethod
  def of(cls, original: Experiment, tuned: Experiment, joined: Experiment) -> "SideBySide":
    backbone: Backbone = dataclasses.replace(
      joined.backbone,
      name=name_of(original.backbone.name, "three-way"),
      depth=len(FORMS) * len(joined.backbone.all_layers),
    )
    forms = {"original": original, "tuned": tuned, "joined": joined}
    return cls(backbone, joined.task, joined.settings, forms)

  @property
  def members(self) -> Sequence[Experiment]:
    return list(self.forms.values())

  @property
  def layers(self) -> tuple[int, ...]:
    return tuple(sorted(layer for candidates in self._candidate_sets for layer in candidates))

  @property
  def _depth(self) -> int:
    return len(self.backbone.all_layers) // len(FORMS)

  @property
  def _candidate_sets(self) -> list[list[int]]:
    return [
      [FORMS.index(form) * self._depth + layer for layer in member.layers]
      for form, member in self.forms.items()
    ]

  def only(self, members: Sequence[Experiment]) -> "SideBySide":
    forms = {form: each for form, each in self.forms.items() if each in members}
    return dataclasses.replace(self, forms=forms, whole=self.whole or self)

  def journal(self, splits: Mapping[str, Split]) -> Journal:
    """A run that is killed between two results must find the probes of the other."""
    return self.whole.journal(splits) if self.whole else super().journal(splits)

  def outcomes(self, splits: Mapping[str, Split], context: Context) -> list[Outcome]:
    return [
      dataclasses.replace(
        outcome,
        layer=(outcome.layer or 0) % self._depth,
        searched={layer % self._depth: error for layer, error in outcome.searched.items()},
        trained={(layer % self._depth, seed): x for (layer, seed), x in outcome.trained.items()},
      )
      for outcome in self._search(self._candidate_sets, splits, context)
    ]
