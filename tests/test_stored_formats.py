"""What users have stored must open in every later release."""

import pathlib

import numpy as np

import depthcues_jax as dc

GOLDEN = pathlib.Path(__file__).parent / "golden"
WORKDIR, ADAPTER = GOLDEN / "workdir-1", GOLDEN / "adapter-1"


def test_a_workdir_of_schema_1_opens_whole(tmp_path):
  logits = dc.load_probe(WORKDIR, "toy", "size")(np.arange(16, dtype="f").reshape(2, 8))
  np.testing.assert_allclose(logits, [0.8785258, 1.8818996], rtol=1e-5)
  (row,) = dc.leaderboard(WORKDIR, output=tmp_path)
  assert (row["model"], row["task"], row["layer"]) == ("toy", "size", 0)
  assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 3
  assert (tmp_path / "figures/training.pdf").exists()


def test_an_adapter_of_version_1_gives_the_same_features(checkpoint):
  images = np.linspace(-1, 1, 768, dtype="f").reshape(1, 16, 16, 3)
  features = dc.load_backbone(f"joined:{ADAPTER}", base=checkpoint)(images, [3])[3]
  expected = [-2.0483744, -2.2686722, 1.8966498, -0.3813613, -2.7278426, -5.466341]
  np.testing.assert_allclose(features[0, 1, 2, ::6], expected, rtol=1e-4)
