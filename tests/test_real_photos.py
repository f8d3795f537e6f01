"""Pretrained DINOv2-S on real photographs, against outputs of the authors' code.

The photographs are not ours to ship, so these run only with DEPTHCUES_REFERENCE_DIR set.
"""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
from toys import read_lines, relative_error

import depthcues_jax as dc
import tfds_builders
from depthcues_jax import data, readouts

REFERENCE = pathlib.Path(os.environ.get("DEPTHCUES_REFERENCE_DIR", ""))
BINARY_CUES = {
  "light_shadow": tfds_builders.LightShadow,
  "occlusion": tfds_builders.Occlusion,
  "size": tfds_builders.Size,
  "texture_grad": tfds_builders.TextureGrad,
}
REGRESSIONS = {"elevation": tfds_builders.Elevation, "perspective": tfds_builders.Perspective}

pytestmark = pytest.mark.skipif(
  "DEPTHCUES_REFERENCE_DIR" not in os.environ, reason="DEPTHCUES_REFERENCE_DIR is not set"
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
  root = tmp_path_factory.mktemp("real")
  subprocess.run([sys.executable, REFERENCE / "realset/assemble.py", root / "data"], check=True)
  yield {"data_dir": root / "data", "cache_dir": root / "cache"}
  shutil.rmtree(root)  # Gigabytes.


@pytest.fixture(scope="module")
def golden():
  return dict(np.load(REFERENCE / "golden/features.npz"))


@pytest.fixture(scope="module")
def scores():
  return json.loads((REFERENCE / "golden/scores.json").read_text())


@pytest.fixture(scope="module")
def model():
  return dc.load_backbone("dinov2-s14")


@pytest.mark.parametrize(
  ("task", "builder"), (BINARY_CUES | REGRESSIONS | {"diw": tfds_builders.Diw}).items()
)
def test_targets(task, builder, folders, golden):
  expected = golden[f"{task}/labels"]
  labels = builder(source_dir=folders["data_dir"], data_dir=folders["cache_dir"]).labels("test")
  np.testing.assert_allclose(labels[: len(expected)], expected, atol=1e-6)


@pytest.mark.parametrize("task", BINARY_CUES)
def test_region_features(task, model, folders, golden):
  for protocol, layers in (("standard", [2, 11]), ("released", [11])):
    features = dc.extract_features(
      model, task=task, layers=layers, protocol=protocol, limit=8, **folders
    )
    for layer in layers:
      error = relative_error(features[layer], golden[f"{task}/{protocol}/layer_{layer}"])
      print(task, protocol, layer, error)
      assert error < 1e-4


def test_pixels_and_tokens(model, folders, golden):
  builder = tfds_builders.Elevation(source_dir=folders["data_dir"], data_dir=folders["cache_dir"])
  content = builder.folder.read(builder.instances["test"][0].image)
  pixels = model.preprocessing.normalise(model.preprocessing.decode(content, "photo")[None])
  np.testing.assert_allclose(pixels[0, ::37, ::37], golden["image/pixels"], atol=1e-6)

  for layer, tokens in dc.extract_features(model, task="elevation", limit=1, **folders).items():
    error = relative_error(tokens.reshape(37, 37, -1)[::9, ::9], golden[f"image/layer_{layer}"])
    print(layer, error)
    assert error < 1e-4


def test_tokens_in_an_accelerators_bfloat16(folders, golden, accelerator):
  config = folders | {"task": "elevation", "limit": 1, "batch_size": 1, "dtype": "bfloat16"}
  for layer, tokens in dc.extract_features("dinov2-s14", **config).items():
    error = relative_error(tokens.reshape(37, 37, -1)[::9, ::9], golden[f"image/layer_{layer}"])
    print(layer, error)
    # Rounding only the matmuls' inputs gives up to 1.7e-2, and their outputs nearly double that.
    assert 1e-3 < error < 3.4e-2


def test_points_and_their_features(model, folders, golden):
  """They are at 448 pixels, where DINOv2's position table is 32 × 32, not 37 × 37."""
  builder = tfds_builders.Diw(source_dir=folders["data_dir"], data_dir=folders["cache_dir"])
  points = np.array([instance.points for instance in builder.instances["test"][:8]])
  np.testing.assert_array_equal(
    readouts.resized_points(points, (480, 640), 448), golden["diw/points"]
  )
  features = dc.extract_features(model, task="diw", layers=11, limit=8, **folders)
  print(error := relative_error(features[11], golden["diw/layer_11"]))
  assert error < 1e-4


@pytest.mark.parametrize("split", ["val", "test"])
def test_nyuv2_pixels_and_depth(split, model, folders, golden):
  builder = tfds_builders.NyuV2(
    source_dir=folders["data_dir"], data_dir=folders["cache_dir"], splits=[split], limit=1
  )
  builder.prepare()
  records, preprocessing = builder.as_data_source(split), model.at_size(448).preprocessing
  pixels = preprocessing.normalise(preprocessing.decode(records[0]["image"], "frame")[None])
  np.testing.assert_allclose(pixels[0, ::16, ::16], golden[f"nyuv2/{split}/pixels"], atol=1e-6)
  depth = data.DepthTargets(records, 448)[0]
  np.testing.assert_array_equal(depth[::16, ::16], golden[f"nyuv2/{split}/depth"])


def _evaluate(model, folders, task, **config):
  # Each protocol and dtype has a workdir, so that tests share the results that they have in common.
  workdir = folders["cache_dir"] / f"{config.get('protocol', 'standard')}-{model.dtype}"
  config |= {"image_size": 224, "layers": "published", "workdir": workdir}
  return dc.evaluate(model, tasks=task, **folders, **config)["results"][0]


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["standard", "released"])
@pytest.mark.parametrize("task", BINARY_CUES)
def test_binary_scores(task, protocol, model, folders, scores):
  result, expected = (
    _evaluate(model, folders, task, protocol=protocol),
    scores[f"{task}/{protocol}"],
  )
  print(f"{task}/{protocol}: {result['mean']:.2f} against {expected['mean']:.2f}")
  assert result["mean"] == pytest.approx(expected["mean"], abs=2.5)


@pytest.mark.slow
@pytest.mark.parametrize("task", REGRESSIONS)
def test_regression_scores(task, model, folders, scores):
  error = _evaluate(model, folders, task, epochs=120)["secondary"]["mean_error"]
  print(f"{task}: {error:.4f} against {scores[task]['mean']:.4f}")
  assert error == pytest.approx(scores[task]["mean"], rel=0.15)
  assert error < scores[task]["predicting_the_training_mean"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("task", "seeds", "margin"), [("diw", None, 2.5), ("nyuv2", "23,1,2", 4)])
def test_depth_scores(task, seeds, margin, model, folders, scores):
  result = _evaluate(model, folders, task, seeds=seeds)
  print(f"{task}: {result['mean']:.2f} against {scores[task]['mean']:.2f}")
  assert result["mean"] == pytest.approx(scores[task]["mean"], abs=margin)


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", [*BINARY_CUES, *REGRESSIONS, "diw"])
def test_bfloat16_scores_are_within_the_spread_of_seeds(task, model, folders):
  config = {"epochs": 120} if task in REGRESSIONS else {}
  exact, rounded = (
    _evaluate(each, folders, task, **config)
    for each in (model, dc.load_backbone("dinov2-s14", dtype="bfloat16"))
  )
  print(f"{task}: {rounded['mean']:.2f} against {exact['mean']:.2f} ± {exact['std']:.2f}")
  assert rounded["mean"] == pytest.approx(exact["mean"], abs=2 * exact["std"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", [*BINARY_CUES, *REGRESSIONS])
def test_an_accelerators_bfloat16_search_agrees_with_float32(task, folders, request):
  config = folders | {"tasks": task, "image_size": 224, "batch_size": 4}
  config |= {"epochs": 120} if task in REGRESSIONS else {}
  (exact,) = dc.evaluate("dinov2-s14", dtype="float32", **config)["results"]
  request.getfixturevalue("accelerator")
  (rounded,) = dc.evaluate("dinov2-s14", dtype="bfloat16", **config)["results"]
  print(f"{task}: {rounded['mean']:.2f} against {exact['mean']:.2f} ± {exact['std']:.2f}")
  assert rounded["layer"] == exact["layer"]
  assert rounded["mean"] == pytest.approx(exact["mean"], abs=exact["std"])


@pytest.mark.exhaustive
def test_fine_tuning_lowers_each_cues_validation_loss_and_diws_error(model, folders, tmp_path):
  """The head would lower the losses even alone. Only the adapter reaches the probes."""
  config = {"tune_on": [*BINARY_CUES, *REGRESSIONS], "image_size": 224, "report": False}
  report = dc.evaluate(model, tasks="diw", workdir=tmp_path, **folders, **config)
  points = read_lines(tmp_path / "adapters/dinov2-s14/losses.jsonl")
  before, after = ([x["validation"] for x in points if x["epoch"] == k] for k in (0, 40))
  print(before, after, found := report["comparisons"][0], sep="\n")
  assert np.less(after, before).sum() == 6
  assert max(found["tuned_high"], found["joined_high"]) < 0
