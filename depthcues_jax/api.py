"""The functions that users call. Each checks all that it can before any heavy work."""

import dataclasses
import functools
import os
import pathlib
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from depthcues_jax import data, execution, hosts, lineup, outside, prefetch, runner, storage
from depthcues_jax.backbones.loading import format_backbone_name
from depthcues_jax.batches import pad_into_batches
from depthcues_jax.chunks import Table
from depthcues_jax.readouts import Regions
from depthcues_jax.reporting import publishing, standings, tables
from depthcues_jax.search import Outcome
from depthcues_jax.settings import Settings, is_unset, local_path, output_folder
from depthcues_jax.tasks import CUE_NAMES, TASKS, Task
from depthcues_jax.workdir import Probe, Workdir, document
from depthcues_jax.workload import count_bytes
from tfds_builders import SPLITS
from tfds_builders.errors import InputError, first_few, unknown
from tfds_builders.paths import as_path

PathLike = str | os.PathLike[str]
_LARGEST_IN_MEMORY = 2**28  # Bytes of an array that `extract_features` returns.


def evaluate(backbone: Any, *, workdir: PathLike | None = None, **config: Any) -> dict[str, Any]:
  """Scores backbones on the depth cues, NYUv2 and DIW.

  Args:
    backbone: A registry name, a Hugging Face id, a folder or a `Backbone`; or a list of them.
    workdir: Where `results.json`, the predictions and the probes go. Results that are already
      there are reused. Without one, nothing is written outside the cache.
    **config: Any other config field, such as `tasks`, `data_dir` or `seeds`.

  Returns:
    The requested results, in the form of `results.json`, and under "skipped" the reason for
    each task that could not run. With `tune_on`, "adapters" has the folder of each backbone's,
    and "comparisons" the rows of `comparisons.csv`.

  Raises:
    InputError: If a setting or a file is wrong.
    SweepError: If some of several backbones failed. Its `report` has the others' results.
  """
  settings = Settings.from_config({"backbone": backbone, **config})
  return runner.Job(settings, _open_workdir(workdir)).run()


def train_adapter(backbone: Any, *, workdir: PathLike, **config: Any) -> str:
  """Fine-tunes one backbone, probes nothing, and gives the adapter's folder, which is a backbone.

  `config` is any other config field. `tune_on` is all six cues by default.
  """
  settings = tuning_settings({"backbone": backbone, **config})
  if len(settings.backbone) > 1:
    raise InputError("This takes one backbone at a time.")
  (folder,) = train_adapters(settings, workdir).values()
  return folder


def tuning_settings(config: Mapping[str, Any]) -> Settings:
  unset = is_unset(config.get("tune_on"))
  return Settings.from_config({**config, "tune_on": CUE_NAMES} if unset else config)


def train_adapters(settings: Settings, workdir: PathLike) -> dict[str, str]:
  return runner.Job(settings, _open_workdir(workdir), probing=False).run()["adapters"]


def check(backbone: Any, *, workdir: PathLike | None = None, **config: Any) -> dict[str, Any]:
  """A dry run of `evaluate`: it reads all the data, and fails if the disk is too small.

  Returns:
    Under "needs", the `decodes`, the `passes` and the bytes of `memory` and `disk` that each
    `backbone` and `task` takes at most, with the features' `location`; "record_bytes" and
    "result_bytes"; and "skipped".
  """
  settings = Settings.from_config({"backbone": backbone, **config})
  return runner.Job(settings, _open_workdir(workdir)).check()


def download(backbone: Any, **config: Any) -> None:
  """Fetches the data and the weights that `evaluate` would, so that it then needs no network.

  Raises:
    InputError: If anything is still missing. All the rest has been downloaded by then.
  """
  prefetch.download_inputs(Settings.from_config({"backbone": backbone, **config}))


def extract_features(
  backbone: Any, *, task: str, split: str = "test", **config: Any
) -> dict[int, np.ndarray]:
  """Gives the probe's input for each example of a split, in annotation order.

  Args:
    backbone: A registry name, a Hugging Face id, a folder or a `Backbone`.
    task: One task.
    split: "train", "val" or "test". Images are never flipped or augmented.
    **config: Any other config field, such as `layers`, `data_dir` or `protocol`.

  Returns:
    For each layer, [N, C] for regions and points. Tokens are [N, T, C], or [N, h, w, C] for
    NYUv2. Large arrays are read-only, and mapped from a temporary file in the cache.
  """
  chosen, settings = _one_task(backbone, task, split, config)
  if settings.tune_on:
    raise InputError("extract_features trains nothing. Give it an adapter's folder as backbone.")
  if hosts.count() > 1:
    raise InputError("extract_features runs on one host, since it returns whole arrays.")
  ((outline, fill),) = lineup.find_backbones(settings)
  planned = lineup.experiments_of([outline], [chosen.name], settings)
  if not planned:
    raise InputError(f"The baseline {outline.name} does not apply to {chosen.name}.")
  planned[0].check_backbone_runs()
  context = execution.Context(execution.measure_memory_budget(settings.memory_limit))
  with runner.using_cache(settings), execution.explain_out_of_memory():
    examples = data.load_split(chosen, data.open_builder(chosen, split, settings), settings)
    upright = {split: dataclasses.replace(examples, views=data.UPRIGHT)}
    (experiment,) = lineup.experiments_of([fill(outline)], [chosen.name], settings)
    with experiment.extract_features(upright, context).claimed() as features:
      found = {layer: features.table(layer, split) for layer in experiment.layers}
      return {k: _probe_inputs(experiment.task, table, settings) for k, table in found.items()}


def score_predictions(
  predictions: PathLike,
  *,
  task: str,
  name: str,
  split: str = "test",
  scale: float | None = None,
  inverse: bool = False,
  align: bool = False,
  covers: str | None = None,
  transpose: bool = False,
  coordinates: str | None = None,
  allow_implausible: bool = False,
  workdir: PathLike | None = None,
  **config: Any,
) -> dict[str, Any]:
  """Scores predictions that were made elsewhere.

  Args:
    predictions: A CSV file of answers; a folder of depth maps, for NYUv2 and DIW; or a folder with
      one of those for each seed, as `evaluate` writes them.
    task: One task.
    name: What results call the model.
    split: "train", "val" or "test".
    scale: Divides the maps' values: 1000 for millimetres, -1 for negative z.
    inverse: Whether the maps hold inverse depth.
    align: Whether to fit a scale and a shift of each map to its target.
    covers: What NYUv2 maps show: "frame", "square", "eigen" or "TOP:BOTTOM,LEFT:RIGHT". By default
      their names and shapes must agree on the whole frame or its central square.
    transpose: Whether the maps are stored as [width, height].
    coordinates: "pixels", or "normalized" for 0 to 1, if elevation's or perspective's answers are
      measured from the image's top left corner.
    allow_implausible: Whether to score predictions that appear to follow another convention than
      the stated one. The result's "warnings" then has the diagnosis.
    workdir: Where `results.json` goes. Without one, nothing is written outside the cache.
    **config: Any other config field, such as `data_dir` or `limit`.

  Returns:
    The result, in the form of `results.json`.
  """
  if not isinstance(name, str) or not name.strip():
    raise InputError(f"name got {name!r}, but takes what results should call the model.")
  chosen, settings = _one_task([name], task, split, config)
  form = outside.PredictionFormat(scale, inverse, align, covers, transpose, coordinates)
  outside.check_boolean("allow_implausible", allow_implausible)
  path, folder = local_path("predictions", predictions), _open_workdir(workdir)
  if folder:
    folder.find(name, chosen.name, outside.choices(chosen, split, form, settings))
    if settings.report:
      publishing.check_report_writable(folder.path, has_curves=False)
  result, examples, graded = outside.score(
    path, chosen, split, form, settings, allow_implausible=allow_implausible
  )
  if folder:
    folder.add(result, settings, examples, Outcome(None, {}, {}, graded))
    if settings.report:
      publishing.report_on(folder)
  return document(settings.to_json(), [result]) | {"skipped": {}}


def export_questions(
  output: PathLike, *, task: str, split: str = "test", **config: Any
) -> pathlib.Path:
  """Writes a split's images, masks and points to a new folder, and returns its `questions.csv`.

  `config` is any other config field, such as `data_dir` or `limit`.
  """
  chosen, settings = _one_task("none", task, split, config)
  return outside.export(
    output_folder("output", local_path("output", output)), chosen, split, settings
  )


def leaderboard(
  workdirs: PathLike | Iterable[PathLike], *, output: PathLike | None = None
) -> list[dict[str, Any]]:
  """Ranks the results in some workdirs.

  Args:
    workdirs: One or more. Results that differ in their data or settings get separate tables.
    output: A folder for `report.html`, the figures, and the tables as Markdown, CSV and LaTeX.

  Returns:
    The rows of `leaderboard.csv`: one for each model's average, and one for each of its tasks.
  """
  return tables.records(publish(workdirs, output))


def publish(workdirs: Any, output: PathLike | None) -> list[standings.Ranking]:
  """`leaderboard`, giving the rankings themselves."""
  single = isinstance(workdirs, str) or not isinstance(workdirs, Iterable)
  folders = [Workdir(as_path(path)) for path in ([workdirs] if single else workdirs)]
  if not folders:
    raise InputError("A leaderboard needs one or more workdirs.")
  if empty := [str(folder.path) for folder in folders if not folder.results()]:
    raise InputError(f"There are no results in {first_few(empty)}. Give the workdirs of runs.")
  folder = None if output is None else output_folder("output", output)
  rankings = standings.rank(folders)
  if folder:
    publishing.write_leaderboard(rankings, folder)
  return rankings


def load_probe(workdir: PathLike, backbone: PathLike, task: str, *, seed: int = 23) -> Probe:
  """Loads a probe that `evaluate` trained for the backbone of that name."""
  folder = Workdir(as_path(workdir))
  return folder.load_probe(format_backbone_name(backbone), task, seed)


def _one_task(
  backbone: Any, task: str, split: str, config: Mapping[str, Any]
) -> tuple[Task, Settings]:
  settings = Settings.from_config({**config, "backbone": backbone, "tasks": task})
  if len(settings.backbone) > 1 or len(settings.tasks) > 1:
    raise InputError("This takes one backbone and one task at a time.")
  if split not in SPLITS:
    raise unknown("split", split, SPLITS)
  return TASKS[settings.tasks[0]], settings


def _open_workdir(path: PathLike | None) -> Workdir | None:
  return None if path is None else Workdir(output_folder("workdir", path))


def _probe_inputs(task: Task, table: Table, settings: Settings) -> np.ndarray:
  folder = storage.local_twin(settings.cache_dir)
  table = {name: _as_array(array, folder) for name, array in table.items()}
  if not isinstance(task.readout, Regions):
    return np.asarray(task.readout.probe_input(table, None, settings.protocol))
  # In the batches that evaluation uses, because under `released` batch-mates matter.
  rows, valid = pad_into_batches(np.arange(len(table["means"])), task.batch_size)
  combine = jax.vmap(functools.partial(task.readout.probe_input, protocol=settings.protocol))
  return np.asarray(combine({name: array[rows] for name, array in table.items()}, valid))[valid]


def _as_array(stored: Any, folder: pathlib.Path) -> np.ndarray:
  """A large one is mapped from a nameless file, which lasts as long as the array."""
  rows, size = np.arange(stored.shape[0]), count_bytes(stored)
  if size <= _LARGEST_IN_MEMORY:
    return stored[rows]
  with tempfile.TemporaryFile(dir=folder) as file:
    for block in np.array_split(rows, min(-(-size // _LARGEST_IN_MEMORY), len(rows))):
      file.write(stored[block].view(np.uint8).data)
    file.flush()
    return np.asarray(np.memmap(file, stored.dtype, "r", shape=stored.shape))
