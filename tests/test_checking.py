"""The check before a run, and the command that shows and clears the cache."""

import subprocess
import sys

import pytest
import toys
import watched

import depthcues_jax as dc
from depthcues_jax import cache, storage


@pytest.mark.parametrize(
  ("tasks", "limits"),
  [
    ("size,perspective,nyuv2,diw", {}),
    ("perspective", {"cache_limit": 0, "memory_limit": 3.5e-5}),
    ("perspective,nyuv2", {"cache_limit": 0, "memory_limit": 0}),
  ],
)
def test_the_forecast_bounds_what_a_run_takes(tasks, limits, config, passes, tmp_path):
  config |= {"tasks": tasks, "image_size": 16, "workdir": tmp_path / "work"} | limits
  forecast = dc.check(toys.backbone(), **config)
  assert not passes
  assert not list(config["cache_dir"].rglob("*.array_record*"))
  dc.evaluate(toys.backbone(), **config)
  assert list(config["cache_dir"].rglob("*.array_record*"))
  expected = sum(need["passes"] for need in forecast["needs"])
  assert 0.7 * expected <= len(passes) <= expected if limits else len(passes) == expected
  stored = toys.stored_features(config["cache_dir"]).values()
  assert sum(x.nbytes for x in stored) == sum(need["disk"] for need in forecast["needs"])
  assert dc.check(toys.backbone(), **config) == {
    "needs": [],
    "record_bytes": 0,
    "result_bytes": 0,
    "skipped": {},
  }


def test_too_little_disk_is_found_before_anything_is_built(config, monkeypatch, passes):
  monkeypatch.setattr(storage, "free_bytes", lambda _: 20_000)
  with pytest.raises(dc.InputError, match=r"needs 0.\d MB on the disk of .*records, .* features"):
    dc.evaluate(toys.backbone(), **config)
  assert not passes
  assert not cache.usage(config["cache_dir"])["records"]


def test_a_dry_run_reads_every_image(own_data_dir, config, tmp_path):
  config |= {"data_dir": own_data_dir, "tasks": "elevation", "seeds": 23}
  code, output = watched.finish(watched.start(tmp_path, config, "check"))
  assert (code, output.splitlines()[-1]) == (0, "The data are sound, and the disk has room.")
  assert "Passes" in output
  for number in (1, 4):
    path = own_data_dir / f"elevation_v1/images/test{number}.png"
    path.write_bytes(path.read_bytes()[:200])
  with pytest.raises(dc.InputError, match=r"2 damaged file.*test1\.png.*test4\.png"):
    dc.check(toys.backbone(), **config)


def test_clearing_removes_only_what_runs_wrote_and_never_under_a_run(config):
  dc.extract_features(toys.backbone(), task="size", **config)
  root = config["cache_dir"]
  names = ["features/notes.txt", "downloads/perspective_v1/images/ava/1.jpg", "downloads/ava.zip"]
  names += [f"{kind}/{'0' * 24}/scan.json" for kind in ("features", "records", "checkpoints")]
  names += ["demo-v1/slides.pdf"]
  mine = [root / name for name in (*names, "demo-v1-talk/slides.pdf", "compiled/my-cache")]
  for path in mine:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")

  def command(*flags):
    arguments = ["-m", "depthcues_jax.main", "cache", f"--config.cache_dir={root}", *flags]
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)

  with storage.claim(root):
    assert "A run is using" in command("--clear=all").stderr
  before = cache.usage(root)
  assert min(before["features"], before["records"]) > 0
  assert "records" in command("--clear=features").stdout
  assert cache.usage(root) == before | {"features": 0}
  with pytest.raises(dc.InputError, match="Did you mean 'records'"):
    cache.clear(root, ["all", "record"])
  cache.clear(root, ["all"])
  assert set(cache.usage(root).values()) == {0}
  assert all(path.exists() for path in mine)
