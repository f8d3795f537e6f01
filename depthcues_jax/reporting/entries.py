"""A result in a workdir, and the rules for what it may stand beside."""

import dataclasses
import functools
from typing import Any

from depthcues_jax.details import Details
from depthcues_jax.results import Result, get_average_key
from depthcues_jax.tasks import CUE_NAMES
from depthcues_jax.workdir import Workdir

_SHARED_BY_ALL_TASKS = ("protocol", "dtype", "synthetic", "limit", "split")
_SHARED_WITHIN_TASK = ("data", "threshold", "seeds", "epochs", "align", "crop")


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
  result: Result
  workdir: Workdir

  @property
  def task(self) -> str:
    return self.result["task"]

  @property
  def is_baseline(self) -> bool:
    return self.result["source"] == "baseline"

  @property
  def details(self) -> Details:
    return self.workdir.details(self.result)

  @functools.cached_property
  def uses_last_layer(self) -> bool:
    """Whether its config asked for the last layer. A result has only that layer's number."""
    config = self.details.run().get("config", {})
    choices = ("last", "published") if config.get("tune_on") else ("last",)
    return config.get("layers") in choices and not self.is_baseline

  def setting(self, name: str) -> Any:
    """None if it has no such setting, as scored files have no seeds."""
    settings = self.result["settings"]
    if name == "image size":
      return (settings.get("preprocessing") or {}).get("size") or settings.get("image_size")
    return settings.get(name)

  def comparable_with(self, other: "Entry") -> bool:
    """Models may each have their own size and layers, unless one of them was given others."""
    if self.task != other.task:
      return self._agrees(other, *_SHARED_BY_ALL_TASKS)
    departures = self.result["departures"] + other.result["departures"]
    if not self._agrees(other, *_SHARED_BY_ALL_TASKS, *_SHARED_WITHIN_TASK):
      return False
    if "image size" in departures and not self._agrees(other, "image size"):
      return False
    if "layers" in departures and not self._agrees(other, "layers"):
      return self.uses_last_layer and other.uses_last_layer
    return True

  def same_row_as(self, other: "Entry") -> bool:
    """Whether both are of one model, under settings that allow an average."""
    if self.result["backbone"] != other.result["backbone"] or not self.comparable_with(other):
      return False
    if self.task == other.task:
      return self.result["settings"] == other.result["settings"]
    if {self.task, other.task} <= set(CUE_NAMES):
      return get_average_key(self.result) == get_average_key(other.result)
    if self._agrees(other, "image size"):
      return self._agrees(other, "weights", "code", "preprocessing")
    # At another size a user's model is another program, and timm may resize its weights.
    return self._agrees(other, "weights") or str(self.result["source"]).startswith("timm:")

  def is_baseline_for(self, other: "Entry") -> bool:
    """Scored files had no training data, so for them the same test questions are enough."""
    same_test = self.result["questions"] == other.result["questions"]
    same_data = other.setting("epochs") is None or self._agrees(other, "data")
    return same_test and same_data and self._agrees(other, "protocol", "threshold")

  def schedule_unlike(self, other: "Entry") -> list[str]:
    """How a baseline that was trained differs from a probe."""
    if self.result["layer"] is None or other.result["layer"] is None:
      return []
    facts = {
      "epochs": f"{self.setting('epochs')} epoch(s)",
      "seeds": f"{len(self.result['per_seed'])} seed(s)",
    }
    if "image size" in self.result["departures"]:
      facts["image size"] = f"{self.setting('image size')} pixels"
    return [text for name, text in facts.items() if not self._agrees(other, name)]

  def _agrees(self, other: "Entry", *names: str) -> bool:
    return all(self.setting(name) == other.setting(name) for name in names)
