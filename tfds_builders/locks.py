"""Locks between processes, which a killed holder releases even on a file system without `flock`."""

import contextlib
import errno
import os
import pathlib
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator

import filelock
import tqdm

SILENT_WAIT_SECONDS = 5  # Longer waits are announced.
LEASE_SECONDS = 300  # Well above NFS's 60 seconds of attribute caching, and any usual clock skew.
_POLL_SECONDS = 0.05
# From Lustre mounted `noflock`, NFS without a lock manager, and some FUSE and 9p mounts.
_NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

# It warns of leases that nothing renews. `SoftFileLease` never expires for a single attempt.
warnings.filterwarnings("ignore", category=filelock.SoftFileLockLifetimeWarning, module=__name__)


@contextlib.contextmanager
def hold_lock(
  path: pathlib.Path, *, wait: bool = True, check_cancelled: Callable[[], None] = lambda: None
) -> Iterator[None]:
  """Holds an exclusive lock on a local path. It is not reentrant.

  Args:
    path: The lock file. Without `flock`, the lock is a lease in `<path>.lease`.
    wait: If False, raises `TimeoutError` if the lock has another holder.
    check_cancelled: Called before each attempt, and raises to end the wait. Ctrl-C interrupts only
      the main thread.
  """
  start_time, is_announced = time.monotonic(), False
  with contextlib.ExitStack() as stack:
    while True:
      check_cancelled()
      try:
        _acquire_lock(path, stack)
        break
      except filelock.Timeout as timeout:
        if not wait:
          raise
        if time.monotonic() - start_time > SILENT_WAIT_SECONDS and not is_announced:
          is_announced = True
          announce_wait(f"for the lock {timeout.lock_file}, which another run or task holds")
      time.sleep(_POLL_SECONDS)
    yield


@contextlib.contextmanager
def keep_renewing(renew: Callable[[], object], lease_seconds: float) -> Iterator[None]:
  """Calls `renew` from a thread five times in each `lease_seconds`, so a few calls may fail."""
  stopped = threading.Event()

  def renew_until_stopped() -> None:
    while not stopped.wait(lease_seconds / 5):
      with contextlib.suppress(Exception):  # No caller could handle it, and the next call may work.
        renew()

  threading.Thread(target=renew_until_stopped, daemon=True).start()
  try:
    yield
  finally:
    stopped.set()


def announce_wait(description: str) -> None:
  """Prints on any host, and above any progress bar."""
  tqdm.tqdm.write(f"Waiting {description}.", file=sys.stderr)


def _acquire_lock(path: pathlib.Path, stack: contextlib.ExitStack) -> None:
  """Makes one attempt. Closing `stack` releases the lock."""
  try:
    # filelock's own fallback never expires if its holder was killed on another node.
    stack.enter_context(filelock.FileLock(path, blocking=False, fallback_to_soft=False))
  except OSError as error:
    if error.errno not in _NO_FLOCK_ERRNOS:
      raise
    lease_path = f"{path}.lease"
    stack.enter_context(filelock.SoftFileLock(lease_path, blocking=False, lifetime=LEASE_SECONDS))
    stack.enter_context(keep_renewing(lambda: os.utime(lease_path), LEASE_SECONDS))
