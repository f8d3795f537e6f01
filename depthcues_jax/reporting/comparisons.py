"""What fine-tuning changed: the tuned and the joined model against the original, on equal terms."""

from collections.abc import Iterator
from typing import Any

from depthcues_jax import bootstrap
from depthcues_jax.backbones.adapter import name_of
from depthcues_jax.reporting.entries import Entry
from depthcues_jax.reporting.standings import Ranking, Row
from depthcues_jax.workdir import Workdir

Comparison = dict[str, Any]
CHANGED = ("tuned", "joined")
_SHARED_SETTINGS = ("protocol", "data", "seeds", "epochs", "dtype", "preprocessing", "threshold")


def compare(workdir: Workdir, backbone: str, task: str) -> Comparison | None:
  """None unless the workdir has all three results, with equal settings. Changes are in points."""
  finished = {each["backbone"]: each for each in workdir.results() if each["task"] == task}
  results = [finished.get(name_of(backbone, form), {}) for form in ("original", *CHANGED)]
  if not all(results):
    return None
  settings = [[each["settings"].get(name) for name in _SHARED_SETTINGS] for each in results]
  if any(each != settings[0] for each in settings):
    return None
  original, images = workdir.example_scores(results[0])
  found = {"backbone": backbone, "task": task, "metric": results[0]["metric"]}
  found |= {"original": results[0]["mean"], "original_layer": results[0]["layer"]}
  for form, result in zip(CHANGED, results[1:], strict=True):
    # A seed gives its probes one order of the data, so seeds are paired as well as images.
    (changes,) = bootstrap.replicates([workdir.example_scores(result)[0] - original], images)
    low, high = bootstrap.interval(changes)
    found |= {form: result["mean"], f"{form}_layer": result["layer"]}
    found |= {f"{form}_change": result["mean"] - found["original"]}
    found |= {f"{form}_low": low, f"{form}_high": high, f"{form}_p": bootstrap.p_value(changes)}
  return found


def tuned_rows(ranking: Ranking) -> Iterator[tuple[Row, str, list[Entry]]]:
  """Each model that was tuned in its workdir, with its original's name and its results there."""
  for row in ranking.models:
    name = next(iter(row.entries.values())).result["backbone"]
    original = name.removesuffix(name_of("", "tuned"))
    entries = [row.entries[task] for task in ranking.tasks if task in row.entries]
    entries = [each for each in entries if name != original and each.workdir.has_adapter(original)]
    if entries:
      yield row, original, entries


def of_ranking(ranking: Ranking) -> list[Comparison]:
  """Several adapters of one model are told apart by their workdirs."""
  tuned, listed = list(tuned_rows(ranking)), []
  for _, original, entries in tuned:
    has_rivals = sum(name == original for _, name, _ in tuned) > 1
    for entry in entries:
      if found := compare(entry.workdir, original, entry.task):
        listed.append(found | {"backbone": original + f" ({entry.workdir.path})" * has_rivals})
  return listed
