"""Several hosts: how they wait for each other, and whole runs of two processes on loopback."""

import json
import os
import pathlib
import pickle
import signal
import subprocess
import sys
from unittest import mock

import fake_clock
import jax
import numpy as np
import pytest
import toys
import watched
from watched import free_address, two_hosts

import depthcues_jax as dc
from depthcues_jax import cluster, hosts, storage

# Their splits have 11, 3 and 5 images, or 10, 1 and 3, for four devices.
JOB = {"tasks": "size,perspective,nyuv2,diw", "epochs": 2, "seeds": "23,1,2", "image_size": 16}
JOB |= {"report": False}


@pytest.fixture(scope="module")
def alone(data_dir, tmp_path_factory):
  root, job = tmp_path_factory.mktemp("alone"), JOB | {"data_dir": data_dir}
  with watched.watching(lambda _: None):
    dc.evaluate("toys:backbone", cache_dir=root / "cache", workdir=root / "work", **job)
  return root, job


def assert_same_predictions(root, expected_root, count):
  files = sorted(root.glob("work/predictions/*/*/*.csv"))
  assert len(files) == count
  for file in files:
    actual, expected = (
      np.array([list(row.values())[2:] for row in toys.read_csv(path)], float)
      for path in (file, expected_root / file.relative_to(root))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.slow
def test_two_hosts_match_one_device_on_every_kind_of_task(alone, tmp_path):
  root, job = alone
  codes, outputs = two_hosts(tmp_path, job)
  assert codes == (0, 0), outputs
  assert "Results, predictions, probes" in outputs[0]
  assert "features" not in outputs[1]
  assert_same_predictions(tmp_path, root, 12)
  assert json.loads((tmp_path / "work/results.json").read_text())["environment"]["hosts"] == 2
  assert dc.load_probe(tmp_path / "work", "toys:backbone", "perspective").layer in (0, 1)

  ours, theirs = (toys.stored_features(each / "cache") for each in (tmp_path, root))
  assert list(ours) == list(theirs)
  for name in ours:
    np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=1e-6)
  first, second = (watched.work_done(tmp_path / f"host{host}") for host in (0, 1))
  assert first["pass"] + second["pass"] == 3 * toys.IMAGE_COUNT + 3 * toys.IMAGES["train"] + 4
  assert second["pass"] > first["pass"] / 3
  assert second["chunk"] > first["chunk"] / 2


@pytest.mark.slow
@pytest.mark.parametrize(
  ("limits", "announcement"),
  [
    ({"cache_limit": 0}, "all layers on the devices"),
    ({"memory_limit": 0}, "all layers in the cache, streamed"),
    ({"cache_limit": 0, "memory_limit": 0}, "recomputed for every batch"),
  ],
)
def test_every_plan_works_on_two_hosts(limits, announcement, alone, tmp_path):
  root, job = alone
  codes, outputs = two_hosts(tmp_path, job | limits | {"tasks": "perspective,nyuv2"})
  assert codes == (0, 0), outputs
  assert announcement in outputs[0]
  assert_same_predictions(tmp_path, root, 6)


@pytest.mark.slow
@pytest.mark.parametrize("location", ["device", "disk"])
def test_two_hosts_search_on_one_buffer_and_resume_after_a_kill(
  location, checkpoint, data_dir, tmp_path
):
  """One layer takes 56.6 kB. `memory_limit` is for each host, and `cache_limit` for all."""
  job = JOB | {"backbone": checkpoint, "data_dir": data_dir, "tasks": "perspective"}
  dc.evaluate(cache_dir=tmp_path / "one/cache", workdir=tmp_path / "one/work", **job)
  job |= {"memory_limit": 3e-5 * (location == "device"), "cache_limit": 6e-5 * (location == "disk")}
  codes, outputs = two_hosts(tmp_path, job, SIGNAL_AT=f"chunk:6:{signal.SIGKILL:d}")
  assert codes[1] == -signal.SIGKILL, outputs
  codes, outputs = two_hosts(tmp_path, job)
  assert codes == (0, 0), outputs
  assert "each from the hidden state" in outputs[0]
  assert_same_predictions(tmp_path, tmp_path / "one", 3)
  (cost,) = json.loads((tmp_path / "work/results.json").read_text())["costs"]
  assert (cost["location"], cost["decodes"], cost["forward_passes"]) == (location, 19, 52)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["pass:6", "chunk:4"])
def test_when_a_host_dies_the_other_stops_and_one_device_can_continue(place, alone, tmp_path):
  root, job = alone
  job = job | {"tasks": "perspective"}
  codes, outputs = two_hosts(tmp_path, job, SIGNAL_AT=f"{place}:{signal.SIGKILL:d}")
  assert codes[0] != 0, outputs
  assert codes[1] == -signal.SIGKILL
  work = []
  with watched.watching(work.append):
    dc.evaluate("toys:backbone", cache_dir=tmp_path / "cache", workdir=tmp_path / "work", **job)
  assert_same_predictions(tmp_path, root, 3)
  if place == "pass:6":  # The first host finished its share, and the second one chunk of five.
    assert work.count("pass") == 4 * watched.CHUNK_PASSES + toys.IMAGES["val"] + toys.IMAGES["test"]
  else:  # The second layer's last epoch, any that was still queued, and two of the other seeds.
    assert work in (["chunk"] * 3, ["chunk"] * 4)


@pytest.mark.slow
def test_two_hosts_continue_what_they_began(alone, tmp_path):
  """The kill comes after the layer search, and an epoch into the other seeds."""
  root, job = alone
  job = job | {"tasks": "perspective"}
  two_hosts(tmp_path, job, SIGNAL_AT=f"chunk:6:{signal.SIGKILL:d}")
  codes, outputs = two_hosts(tmp_path, job)
  assert codes == (0, 0), outputs
  assert_same_predictions(tmp_path, root, 3)
  assert watched.work_done(tmp_path / "host1")["chunk"] == 6 + 1


@pytest.mark.slow
def test_hosts_exchange_values_that_take_seconds_to_send():
  script = """
import sys, numpy, depthcues_jax
from depthcues_jax import hosts
depthcues_jax.join_hosts(sys.argv[1], 2, int(sys.argv[2]))
print(len(hosts.from_leader(lambda: numpy.random.default_rng(0).random(15_000_000))))
"""
  variables = os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": (address := free_address())}
  processes = [
    subprocess.Popen(
      [sys.executable, "-c", script, address, i], env=variables, stdout=subprocess.PIPE, text=True
    )
    for i in "01"
  ]
  assert [watched.finish(each, 90) for each in processes] == [(0, "15000000\n")] * 2


@pytest.mark.parametrize(
  ("job", "second", "message"),
  [
    ({}, {"epochs": 3}, "on host 1 epochs is 3, not 2"),
    (
      {"backbone": "toys:broken,toys:backbone"},
      {},
      "1 backbone(s) failed, and the others are done",
    ),
  ],
)
def test_all_hosts_end_with_the_same_message(job, second, message, config, tmp_path):
  job = config | {"tasks": "size", "seeds": 23, "report": True} | job
  codes, outputs = two_hosts(tmp_path, job, second)
  assert (tmp_path / "work/report.html").exists() == (not second)
  assert codes == (1, 1), outputs
  assert all(message in output.splitlines()[-1] for output in outputs), outputs


def test_a_cache_that_is_not_shared_is_found_at_the_start(config, tmp_path, monkeypatch):
  """The path is the same on both hosts, but each process has a directory of its own there."""
  (tmp_path / "sitecustomize.py").write_text(
    "from depthcues_jax import storage\nstorage._VISIBILITY_TIMEOUT_SECONDS = 0\n"
  )
  monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
  job = config | {"tasks": "size", "seeds": 23, "cache_dir": "/proc/self/cwd/cache"}
  codes, outputs = two_hosts(tmp_path, job)
  assert codes == (1, 1), outputs
  assert "is not the directory that the first host sees" in outputs[0].splitlines()[-1]
  assert not list(tmp_path.glob("*/cache/*"))


@pytest.mark.parametrize("mount_option", ["cto", "nocto"])
def test_a_new_workdir_is_found_despite_a_cached_failed_lookup(
  mount_option, tmp_path, monkeypatch, capsys
):
  """NFS keeps the failure for 60 s or, with `cto`, until the parent directory is opened."""
  clock = fake_clock.install_clock(monkeypatch, storage)
  monkeypatch.setattr(hosts, "count", lambda: 2)
  monkeypatch.setattr(hosts, "gather", lambda work: [work()])
  monkeypatch.setattr(os, "scandir", scandir := mock.Mock(wraps=os.scandir))
  is_present = pathlib.Path.exists

  def look_up(path):
    is_revalidated = mount_option == "cto" and mock.call(tmp_path) in scandir.call_args_list
    return (is_revalidated or clock.seconds > 60) and is_present(path)

  monkeypatch.setattr(pathlib.Path, "exists", look_up)
  cluster.check_shared("workdir", tmp_path / "new")
  assert int(clock.seconds) == (0 if mount_option == "cto" else 60)
  assert capsys.readouterr().err.count(f"for {tmp_path}/new/") == (mount_option == "nocto")


def test_a_wait_for_a_path_that_never_appears_ends(tmp_path, monkeypatch):
  clock = fake_clock.install_clock(monkeypatch, storage)
  assert not storage.wait_until_visible(tmp_path / "absent/file")
  assert int(clock.seconds) == 90


@pytest.mark.parametrize("wait_seconds", [0.1, 3600])
def test_a_wait_for_the_leader_leaves_no_request_pending(wait_seconds, monkeypatch):
  """The client and the coordinator keep the memory of each blocking request that times out."""
  clock = fake_clock.install_clock(monkeypatch, hosts)

  def try_get(key):
    clock.sleep(0.001)  # The round trip.
    if clock.seconds < wait_seconds:
      raise jax.errors.JaxRuntimeError(f"NOT_FOUND: Config key {key} not found.")
    return b"1"

  def blocking_get(key, timeout):
    assert clock.seconds >= wait_seconds
    return pickle.dumps("result")

  client = mock.Mock(key_value_try_get_bytes=try_get, blocking_key_value_get_bytes=blocking_get)
  assert hosts._receive(client, "key") == "result"
  assert clock.seconds < min(1.05 * wait_seconds, wait_seconds + 0.5) + 0.002


def test_a_lost_coordinator_ends_the_wait():
  client = mock.Mock()
  client.key_value_try_get_bytes.side_effect = jax.errors.JaxRuntimeError("UNAVAILABLE: closed")
  with pytest.raises(jax.errors.JaxRuntimeError, match="UNAVAILABLE"):
    hosts._receive(client, "key")
