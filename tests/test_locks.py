"""Locks and claims, on file systems with and without `flock`."""

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
from unittest import mock

import fake_clock
import pytest

import depthcues_jax as dc
from depthcues_jax import cache, storage
from tfds_builders import locks


@pytest.fixture(params=["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def without_flock(request, monkeypatch):
  error = OSError(getattr(errno, request.param), request.param)
  monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=error))


def abandon_lock(path):
  """Leaves the files that a holder leaves if it is killed on another node."""
  with locks.hold_lock(path):
    contents = {each: each.read_bytes() for each in path.parent.iterdir()}
  hostname = socket.gethostname().encode()
  for each, content in contents.items():
    each.write_bytes(content.replace(b"\n" + hostname + b"\n", b"\nother-node\n"))
  assert any(b"other-node" in each.read_bytes() for each in contents)


def age_files(directory, seconds):
  for path in directory.iterdir():
    os.utime(path, (time.time() - seconds,) * 2)


def is_locked(path):
  with contextlib.suppress(TimeoutError), locks.hold_lock(path, wait=False):
    return False
  return True


@pytest.mark.filterwarnings("ignore::filelock.SoftFileLockLifetimeWarning")
@pytest.mark.usefixtures("without_flock")
class TestWithoutFlock:
  def test_a_lock_is_exclusive_until_it_is_released(self, tmp_path):
    with locks.hold_lock(path := tmp_path / "new/lock"):
      assert is_locked(path)
    assert not is_locked(path)

  def test_the_lock_of_a_killed_run_expires(self, tmp_path):
    abandon_lock(tmp_path / "lock")
    age_files(tmp_path, 240)
    assert is_locked(tmp_path / "lock")
    age_files(tmp_path, 301)
    assert not is_locked(tmp_path / "lock")

  def test_the_claim_of_a_killed_run_expires(self, tmp_path):
    abandon_lock(tmp_path / ".other.claim")
    with pytest.raises(dc.InputError, match="A run is using"):
      cache.clear(tmp_path, ["all"])
    age_files(tmp_path, 301)
    cache.clear(tmp_path, ["all"])

  def test_the_claim_of_a_live_run_is_renewed(self, tmp_path, monkeypatch):
    keep_renewing, aged, renewed = locks.keep_renewing, threading.Event(), threading.Event()

    def renew_once_aged(renew, lease_seconds):
      def renew_and_notify():
        if aged.is_set():
          renew()
          renewed.set()

      return keep_renewing(renew_and_notify, 0.005)

    monkeypatch.setattr(locks, "keep_renewing", renew_once_aged)
    with storage.claim(tmp_path):
      age_files(tmp_path, 1000)
      aged.set()
      assert renewed.wait(timeout=30)
      monkeypatch.setattr(storage, "_THIS_PROCESS", "another-process")
      assert len(list(storage.claims(tmp_path))) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("held_seconds", "message_count"), [(1, 0), (20, 1)])
def test_a_long_wait_names_its_lock_once(
  held_seconds, message_count, tmp_path, monkeypatch, capsys
):
  with contextlib.ExitStack() as holder:
    holder.enter_context(storage.lock(path := tmp_path / "lock"))
    clock = fake_clock.install_clock(
      monkeypatch, locks, lambda seconds: seconds > held_seconds and holder.close()
    )
    with storage.lock(path):
      assert int(clock.seconds) == held_seconds
      assert is_locked(path)
  assert capsys.readouterr().err.count(f"Waiting for the lock {path},") == message_count


def test_a_wait_can_be_cancelled(tmp_path, monkeypatch):
  fake_clock.install_clock(monkeypatch, locks)
  check_cancelled = mock.Mock(side_effect=[None, None, InterruptedError])
  waiter = storage.lock(tmp_path / "lock", check_cancelled=check_cancelled)
  with storage.lock(tmp_path / "lock"), pytest.raises(InterruptedError):
    waiter.__enter__()


def test_another_failure_of_flock_is_raised(tmp_path, monkeypatch):
  monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.EIO, "I/O error")))
  with pytest.raises(OSError, match="I/O error"):
    is_locked(tmp_path / "lock")
