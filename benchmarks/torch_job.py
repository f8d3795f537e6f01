"""The whole job in PyTorch: for each cue, a layer search, five seeds and the test scores.

python -m benchmarks.torch_job --data_dir=DATA_DIRECTORY

It prints a line of JSON for each cue and one for the totals. The stage `compilation` does not grow
with the data, and `records` is the time to read the annotations.
"""

import json
import pathlib
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from absl import app, flags, logging

from benchmarks import job_flags, torch_device
from benchmarks.torch_cues import CUES, Cue
from benchmarks.torch_extraction import Examples, Extractor
from benchmarks.torch_training import Fit, Trainer, compute_errors
from tfds_builders import TaskBuilder

_OUTPUT_FILE = flags.DEFINE_string("output_file", None, "A JSON file for the results and seconds.")
flags.adopt_module_key_flags(job_flags)

_LAYERS = (2, 5, 8, 11)
_SEARCH_SEED, _OTHER_SEEDS = 23, (1, 2, 3, 4)
_TRAINING_SPLITS = ("train", "val")


class Job:
  def __init__(self, data_dir: pathlib.Path) -> None:
    self._data_dir, self.timer = data_dir, torch_device.StageTimer()
    self._extractor = Extractor(job_flags.BACKBONE.value, job_flags.IMAGE_SIZE.value, data_dir)
    with self.timer.measure_stage("compilation"):
      self._extractor.compile_blocks()
    torch_device.release_memory()
    feature_gb = job_flags.TORCH_FEATURE_GB.value
    self._budget = torch_device.get_feature_budget() if feature_gb is None else feature_gb * 1e9
    compile_probes = job_flags.TORCH_COMPILE_PROBES.value
    self._trainer = Trainer(
      self.timer, compile_probes=torch_device.ON_GPU if compile_probes is None else compile_probes
    )

  def evaluate_cue(self, cue: Cue) -> dict[str, Any]:
    initial_seconds, initial_passes = dict(self.timer.seconds), self._extractor.forward_passes
    with self.timer.measure_stage("records"), tempfile.TemporaryDirectory() as unused_directory:
      builder = cue.builder(source_dir=self._data_dir, data_dir=unused_directory)
    layer, fits = self._train_probes(cue, builder)
    # Only the chosen layer is tested, so this pass can stop at that block.
    (test,) = self._extract_splits(cue, builder, ["test"], [layer])[layer]
    with self.timer.measure_stage("testing"):
      errors = torch.stack([compute_errors(cue, fit.probe, test) for fit in fits])
      accuracy = 100 * (errors < cue.threshold).float().mean().item()
    return {
      "layer": layer,
      "accuracy": accuracy,
      "forward_passes": self._extractor.forward_passes - initial_passes,
      "seconds": {
        stage: round(seconds - initial_seconds.get(stage, 0), 3)
        for stage, seconds in self.timer.seconds.items()
      },
    }

  def _train_probes(self, cue: Cue, builder: TaskBuilder) -> tuple[int, list[Fit]]:
    """Returns the chosen layer, and each seed's probe on it."""
    layer_bytes = self._extractor.count_layer_bytes(cue, builder, _TRAINING_SPLITS)
    all_layers_fit = len(_LAYERS) * layer_bytes <= self._budget
    examples: dict[int, list[Examples]] = {}

    def fit_probe(layer: int, seed: int) -> Fit:
      if layer not in examples:
        examples.clear()  # Frees the previous layer before the next is allocated.
        layers = _LAYERS if all_layers_fit else [layer]
        examples.update(self._extract_splits(cue, builder, _TRAINING_SPLITS, layers))
      train, validation = examples[layer]
      with self.timer.measure_stage("training"):
        return self._trainer.fit_probe(cue, train, validation, seed)

    searched = {layer: fit_probe(layer, _SEARCH_SEED) for layer in _LAYERS}
    layer = min(_LAYERS, key=lambda layer: searched[layer].validation_error)
    return layer, [searched[layer], *(fit_probe(layer, seed) for seed in _OTHER_SEEDS)]

  def _extract_splits(
    self, cue: Cue, builder: TaskBuilder, splits: Sequence[str], layers: Sequence[int]
  ) -> Mapping[int, list[Examples]]:
    with self.timer.measure_stage("extraction"):
      torch_device.release_memory()
      return self._extractor.extract_splits(cue, builder, splits, layers)


def main(_: list[str]) -> None:
  logging.set_verbosity(logging.ERROR)
  if job_flags.DATA_DIR.value is None:
    raise app.UsageError("--data_dir is required. `python -m benchmarks.cue_data` writes one.")
  device = f"PyTorch {torch.__version__} on {torch_device.initialise_device()}"
  job, results = Job(pathlib.Path(job_flags.DATA_DIR.value)), []
  for name, cue in CUES.items():
    result = job.evaluate_cue(cue._replace(epochs=job_flags.EPOCHS.value or cue.epochs))
    results.append({"task": name} | result)
    print(json.dumps(results[-1]), flush=True)
  seconds = {stage: round(value, 3) for stage, value in job.timer.seconds.items()}
  totals = {"device": device, "seconds": seconds}
  print(json.dumps(totals))
  if _OUTPUT_FILE.value:
    pathlib.Path(_OUTPUT_FILE.value).write_text(json.dumps(totals | {"results": results}))


if __name__ == "__main__":
  app.run(main)
