import os
import shutil
from unittest import mock

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

import jax
import pytest
import toys

from depthcues_jax import lineup


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
  """Every task, tiny. Tests that change files use `own_data_dir` or `own_depth_dir`."""
  return toys.write_depth_data(toys.write_data(tmp_path_factory.mktemp("data")))


@pytest.fixture
def own_data_dir(tmp_path):
  return toys.write_data(tmp_path / "my données")


@pytest.fixture
def own_depth_dir(data_dir, tmp_path):
  for folder in ("nyu_geonet", "nyuv2", "diw"):
    shutil.copytree(data_dir / folder, tmp_path / "depth" / folder)
  yield tmp_path / "depth"
  shutil.rmtree(tmp_path / "depth")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
  return toys.write_checkpoint(tmp_path_factory.mktemp("checkpoint"), toys.vit_tensors())


@pytest.fixture
def config(data_dir, tmp_path):
  """A quick run, with a cache of its own."""
  return {
    "data_dir": data_dir,
    "cache_dir": tmp_path / "cache",
    "epochs": 2,
    "seeds": [23, 1],
    "report": False,
  }


@pytest.fixture
def accelerator(monkeypatch):
  """Takes an accelerator's code paths. Programs traced for one backend must not serve the other."""
  monkeypatch.setattr("depthcues_jax.hardware.on_accelerator", lambda: True)
  jax.clear_caches()
  yield
  jax.clear_caches()


@pytest.fixture(params=["cpu", "accelerator"])
def any_backend(request):
  if request.param == "accelerator":
    request.getfixturevalue("accelerator")


@pytest.fixture(scope="session", autouse=True)
def _exclude_batch_check_from_passes():
  check = lineup.check_batch_independence

  def check_without_counting(*arguments):
    pass_count = len(toys.PASSES)
    try:
      check(*arguments)
    finally:
      jax.effects_barrier()
      del toys.PASSES[pass_count:]

  with mock.patch.object(lineup, "check_batch_independence", check_without_counting):
    yield


@pytest.fixture(scope="session", autouse=True)
def _use_temporary_assets_cache(tmp_path_factory):
  with mock.patch("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path_factory.mktemp("assets")):
    yield


@pytest.fixture
def passes():
  """Grows by one for each image that goes through `toys.backbone`."""
  toys.PASSES.clear()
  return toys.PASSES
