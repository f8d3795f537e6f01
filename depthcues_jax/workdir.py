"""What a run leaves: `results.json`, predictions, probes and adapters. None is overwritten."""

import contextlib
import dataclasses
import functools
import json
import pathlib
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from depthcues_jax import (
  curves,
  gallery,
  legacy_files,
  model_names,
  results,
  saved_probes,
  spreadsheets,
  storage,
)
from depthcues_jax.answers import Graded
from depthcues_jax.backbones import adapter
from depthcues_jax.data import Split
from depthcues_jax.details import DETAIL_FILES, Details, read_lines, write_lines
from depthcues_jax.manifest import Manifest, list_staged_files, lock_directory
from depthcues_jax.progress import say
from depthcues_jax.results import Cost, Result
from depthcues_jax.results_file import document, read_document
from depthcues_jax.saved_probes import Probe
from depthcues_jax.search import Outcome
from depthcues_jax.settings import Settings
from depthcues_jax.tasks import TASKS, Task
from tfds_builders.errors import InputError, unknown

_KINDS = ("predictions", "probes", "details", "tensorboard")
_LOSSES = "losses.jsonl"
_LOSS_FORMAT = {"cue": str, "epoch": object, "loss": object, "validation": object}
_ADAPTER_FILES = (_LOSSES, adapter.TENSORS, adapter.CONFIG)  # The config marks a complete adapter.
_CONFLICT_ADVICE = "or use another workdir"


@dataclasses.dataclass(frozen=True)
class Workdir:
  path: pathlib.Path

  def results(self) -> list[Result]:
    return read_document(self.path / "results.json")["results"]

  def read_costs(self) -> list[Cost]:
    """Results that were scored from files, or made by release 0.2.0, have none."""
    return read_document(self.path / "results.json").get("costs") or []

  def find(self, backbone: str, task: str, settings: Mapping[str, Any]) -> Result | None:
    """The finished result, or None if there is none and it could be saved.

    Raises:
      InputError: If the result differs in any of `settings`, or another file has one of its names.
    """
    if result := self._find_result(backbone, task, settings):
      return result
    if _is_scored(settings) and self._list_probe_files(backbone, task):
      raise InputError(
        f"{self.path} has the {task} probes and predictions of an earlier run of {backbone}, which"
        " scored files of that name would replace. Use another workdir or name."
      )
    names = self._list_result_files(backbone, task, settings.get("seeds", ()))
    self._get_result_manifest(backbone, task).check_writable(names)
    return None

  def add(
    self, result: Result, settings: Settings, split: Split, outcome: Outcome, *costs: Cost
  ) -> None:
    """Saves a result. `results.json` lists it only once its predictions and probes are complete."""
    backbone, task = result["backbone"], result["task"]
    manifest = self._get_result_manifest(backbone, task)
    with lock_directory(self.path):
      if self._find_result(backbone, task, result["settings"]):
        return  # A concurrent run has saved it.
      with _create_staging_workdir() as staging:
        staging._write_result_files(result, settings, split, outcome)
        manifest.write_files(list_staged_files(staging.path), delete_others=True)
      self._append_result(result, settings, costs)
      writers = {"TensorBoard logs": Workdir._write_logs, "examples": Workdir._write_examples}
      for description, write in writers.items():
        try:
          with _create_staging_workdir() as staging:
            write(staging, result, settings, split, outcome)
            if files := list_staged_files(staging.path):
              manifest.write_files(files)
        except Exception as error:  # These files are optional, and the run has other tasks.
          say(f"The {task} result for {backbone} is saved, but not its {description}: {error!r}")

  def baselines(self) -> list["Workdir"]:
    """Those that runs added for their reports. Each has a workdir, so that none can clash."""
    pattern = rf".+-({'|'.join(TASKS)})-[0-9a-f]{{8}}"
    directories = sorted(path.parent for path in self.path.glob("baselines/*/results.json"))
    return [Workdir(path) for path in directories if re.fullmatch(pattern, path.name)]

  def details(self, result: Result) -> Details:
    return Details(self._folder("details", result["backbone"], result["task"]))

  def example_scores(self, result: Result) -> tuple[np.ndarray, np.ndarray]:
    """The scores [seeds, examples] whose mean is the result, and a number for each one's image."""
    folder = self._folder("predictions", result["backbone"], result["task"])
    answer = TASKS[result["task"]].answer
    files = [folder / f"seed_{seed}.csv" for seed in sorted(result["per_seed"])]
    if missing := [path for path in files if not path.is_file()]:
      raise InputError(f"{missing[0]} is missing. Intervals and tests need it, so restore it.")
    tables = [spreadsheets.read_rows(path, ("image", answer.score_column)) for path in files]
    with contextlib.suppress(ValueError):
      scores = answer.headline(np.array([[x[answer.score_column] for x in y] for y in tables]))
      if scores.shape[1] == result["test_examples"] and np.isclose(scores.mean(), result["mean"]):
        return scores, np.unique([row["image"] for row in tables[0]], return_inverse=True)[1]
    raise InputError(f"The files in {folder} no longer give the score in results.json.")

  def adapter_folder(self, backbone: str) -> pathlib.Path:
    return self._folder("adapters", backbone)

  def has_adapter(self, backbone: str) -> bool:
    return (self.adapter_folder(backbone) / adapter.CONFIG).exists()

  def find_adapter(self, backbone: str, training: Mapping[str, Any]) -> bool:
    """Whether a backbone has its adapter. One that differs in any of `training` is an error."""
    location = str(self.adapter_folder(backbone))
    if found := self.has_adapter(backbone) and adapter.is_adapter(location):
      there = adapter.Adapter.read(location).training
      self._check_same(f"an adapter for {backbone}", there, training, "Use another workdir.")
    else:
      self._get_adapter_manifest(backbone).check_writable(_list_adapter_files(backbone))
    return found

  def check_never_tuned(self, backbone: str) -> None:
    """A new adapter must not stand beside the results of one that was removed."""
    names = [adapter.name_of(backbone, form) for form in ("tuned", "joined")]
    if any(result["backbone"] in names for result in self.results()):
      raise InputError(
        f"{self.path} has results for {names[0]}, but {self.adapter_folder(backbone)} no longer has"
        " its adapter. Put that back, or use another workdir."
      )

  def add_adapter(self, backbone: str, new: adapter.Adapter, losses: list[curves.Point]) -> None:
    with lock_directory(self.path), _create_staging_workdir() as staging:
      if not self.find_adapter(backbone, new.training):  # A concurrent run may have saved it.
        write_lines(staging.adapter_folder(backbone) / _LOSSES, losses)
        new.write(staging.adapter_folder(backbone))
        files = {name: staging.path / name for name in _list_adapter_files(backbone)}
        self._get_adapter_manifest(backbone).write_files(files)

  def tuning_losses(self, backbone: str) -> list[curves.Point]:
    return read_lines(self.adapter_folder(backbone) / _LOSSES, _LOSS_FORMAT)

  def _check_same(
    self, what: str, there: Mapping[str, Any], wanted: Mapping[str, Any], advice: str
  ) -> None:
    if changed := [name for name in wanted if there.get(name) != wanted[name]]:
      changes = "; ".join(f"{key} is {there.get(key)}, not {wanted[key]}" for key in changed)
      raise InputError(f"{self.path} already has {what} whose {changes}. {advice}")

  def _find_result(self, backbone: str, task: str, settings: Mapping[str, Any]) -> Result | None:
    for result in (finished := self.results()):
      if (result["backbone"], result["task"]) == (backbone, task):
        advice = f"Use another workdir{' or name' if _is_scored(settings) else ''}."
        self._check_same(f"a {task} result for {backbone}", result["settings"], settings, advice)
        return result
    names = {result["backbone"] for result in finished}
    key = model_names.get_collision_key(backbone)
    colliding = [name for name in names if model_names.get_collision_key(name) == key]
    if colliding and backbone not in names:
      raise InputError(
        f"{self.path} already has results for {colliding[0]!r}, whose directory {backbone!r} would"
        " share on a case-insensitive file system. Use another name or workdir."
      )
    return None

  def _list_result_files(self, backbone: str, task: str, seeds: Iterable[int]) -> Iterator[str]:
    """The names of a result's files, as far as they are known before it is computed."""
    directories = _get_result_directories(backbone, task)
    yield from (f"{directories['details']}/{name}" for name in DETAIL_FILES)
    yield from self._list_probe_files(backbone, task)
    for seed in seeds:  # Those of scored files are not known yet.
      stem = f"{directories['predictions']}/seed_{seed}"
      yield from (f"{stem}.csv", f"{directories['probes']}/_METADATA")
      if TASKS[task].answer.dense:
        yield from (f"{stem}/{x}" for x in storage.sizes(self.path / stem) if x.endswith(".npy"))

  def _list_probe_files(self, backbone: str, task: str) -> list[str]:
    directory = _get_directory("probes", backbone, task)
    # A kill may have left a partial file, which the next write deletes.
    names = (x for x in storage.sizes(self.path / directory) if not x.endswith(".partial"))
    return [f"{directory}/{x}" for x in names if re.fullmatch(saved_probes.FILE_PATTERN, x)]

  def _get_result_manifest(self, backbone: str, task: str) -> Manifest:
    directories = _get_result_directories(backbone, task)
    find_legacy_files = functools.partial(legacy_files.find_result_files, directories)
    group = _get_directory("results", backbone, task)
    return Manifest(self.path, group, find_legacy_files, _CONFLICT_ADVICE)

  def _get_adapter_manifest(self, backbone: str) -> Manifest:
    return Manifest(self.path, _get_directory("adapters", backbone), advice=_CONFLICT_ADVICE)

  def _append_result(self, result: Result, settings: Settings, costs: Iterable[Cost]) -> None:
    """`results.json` needs no record: it is validated and extended, and keeps a user's edits."""
    content = read_document(path := self.path / "results.json")
    key = (result["backbone"], result["task"])  # A user may have removed only the entry.
    other_costs = [x for x in content.get("costs") or [] if (x["backbone"], x["task"]) != key]
    updated = document(settings.to_json(), [*content["results"], result], [*other_costs, *costs])
    updated |= {key: value for key, value in content.items() if key not in updated}
    with storage.writing(path, durably=True) as file:
      file.write(f"{json.dumps(updated, indent=2, allow_nan=False)}\n".encode())

  def _write_result_files(
    self, result: Result, settings: Settings, split: Split, outcome: Outcome
  ) -> None:
    task, threshold = TASKS[result["task"]], result["settings"]["threshold"]
    predictions = self._folder("predictions", result["backbone"], task.name)
    for seed, answers in outcome.graded.items():
      _write_predictions(predictions / f"seed_{seed}", task, answers, split, threshold)
    if outcome.fits and result["source"] != "baseline":
      variables = {seed: fit.variables for seed, fit in outcome.fits.items()}
      saved_probes.save_variables(self._folder("probes", result["backbone"], task.name), variables)
    run = {"config": settings.to_json(), "environment": results.environment()}
    self.details(result).write_run(run, curves.points(task, outcome.trained))

  def _write_logs(self, result: Result, settings: Settings, _: Split, outcome: Outcome) -> None:
    task = TASKS[result["task"]]
    if settings.tensorboard and (points := curves.points(task, outcome.trained)):
      curves.write_events(self._folder("tensorboard", result["backbone"], task.name), task, points)

  def _write_examples(self, result: Result, _: Settings, split: Split, outcome: Outcome) -> None:
    if split.records and result["source"] != "baseline":
      task, first_seed = TASKS[result["task"]], next(iter(outcome.graded.values()))
      examples = gallery.examples(task, split, first_seed, result["settings"]["threshold"])
      self.details(result).write_examples(examples)

  def _folder(self, kind: str, backbone: str, task: str = "") -> pathlib.Path:
    return self.path / _get_directory(kind, backbone, task)

  def load_probe(self, backbone: str, task: str, seed: int) -> Probe:
    finished = {f"{each['backbone']} {each['task']}": each for each in self.results()}
    if not finished:
      raise InputError(f"{self.path} has no results.")
    if not (result := finished.get(f"{backbone} {task}")):
      raise unknown("result", f"{backbone} {task}", finished)
    if result["source"] == "baseline":
      raise InputError(f"{backbone} is a baseline, whose probes are not saved.")
    if result["layer"] is None:
      raise InputError(f"{backbone} has no {task} probe: its predictions were scored from files.")
    if str(seed) not in result["per_seed"]:
      raise unknown("seed", seed, result["per_seed"])
    directory = _get_directory("probes", backbone, task)
    names = self._list_probe_files(backbone, task)
    # Orbax has no checksum of the arrays, so it could load damaged weights.
    for name in self._get_result_manifest(backbone, task).find_modified_files(names):
      raise saved_probes.create_damage_error(self.path / name)
    variables = saved_probes.load_variables(self.path / directory, seed)
    settings = result["settings"]
    feature_config = {
      "task": task,
      "layers": [result["layer"]],
      "protocol": settings["protocol"],
      "image_size": settings["preprocessing"]["size"],
      "dtype": settings["dtype"],
    }
    return Probe(result["layer"], feature_config, variables)


def _is_scored(settings: Mapping[str, Any]) -> bool:
  """Whether `settings` are those of scored files. Probes have no choice of split."""
  return "split" in settings


def _get_directory(kind: str, backbone: str, task: str = "") -> str:
  """Relative to the workdir."""
  return f"{kind}/{model_names.get_directory_name(backbone)}/{task}".rstrip("/")


def _get_result_directories(backbone: str, task: str) -> dict[str, str]:
  return {kind: _get_directory(kind, backbone, task) for kind in _KINDS}


def _list_adapter_files(backbone: str) -> list[str]:
  return [f"{_get_directory('adapters', backbone)}/{name}" for name in _ADAPTER_FILES]


@contextlib.contextmanager
def _create_staging_workdir() -> Iterator[Workdir]:
  """Orbax, NumPy and TensorBoard write to a local disk, and not atomically."""
  with tempfile.TemporaryDirectory() as directory:
    yield Workdir(pathlib.Path(directory))


def _write_predictions(
  stem: pathlib.Path, task: Task, graded: Graded, split: Split, threshold: Any
) -> None:
  """Writes `stem`.csv and, if there are depth maps, a folder of them beside it."""
  columns = task.answer.columns(graded, split.labels, threshold)
  spreadsheets.write_rows(stem.with_suffix(".csv"), split.images, columns)
  if task.answer.dense and graded.predictions is not None:
    stem.mkdir(exist_ok=True)
    for image, depth in zip(split.images, graded.predictions, strict=True):
      np.save(stem / f"{pathlib.PurePath(image).stem}.npy", depth)
