"""The finished probes and the checkpoints of an experiment, kept until it has its result."""

import contextlib
import dataclasses
import io
import pathlib
import pickle
import time
from collections.abc import Callable
from typing import Any

import jax

from depthcues_jax import hosts, storage
from tfds_builders.pickles import load_pickle

CHECKPOINT_SECONDS = 60.0
_MOST_TIME_SAVING = 0.05  # On a slow disk, checkpoints become rarer.


@dataclasses.dataclass(frozen=True)
class Journal:
  """Plain containers and NumPy data, by name. A damaged entry counts as absent."""

  folder: pathlib.Path

  def read(self, name: str) -> Any:
    content = storage.read_sealed(self.folder / name)
    return content and load_pickle(io.BytesIO(content), name)

  def write(self, name: str, value: Any) -> None:
    # A twin of this run may finish, and discard the folder, at any time.
    with contextlib.suppress(FileNotFoundError), storage.sealing(self.folder / name) as append:
      append(pickle.dumps(value))

  def discard(self, name: str = "") -> None:
    with contextlib.suppress(OSError):  # The twin may be writing.
      storage.remove(self.folder / name if name else self.folder)


class Checkpoint:
  """The state of one training. It holds whole arrays, so any layout of devices can continue it."""

  def __init__(self, journal: Journal, name: str, *, on_all_hosts: bool) -> None:
    self._journal, self._name, self._on_all_hosts = journal, name, on_all_hosts
    self._due = time.monotonic() + CHECKPOINT_SECONDS

  def restore(self, fresh: Any) -> tuple[int, Any]:
    """The steps that were taken, and a tree like `fresh`."""
    steps, leaves = self._journal.read(self._name) or (0, [])
    seen = hosts.gather(lambda: steps) if self._on_all_hosts else [steps]
    alike = [x.shape for x in leaves] == [x.shape for x in jax.tree.leaves(fresh)]
    if not alike or len(set(seen)) > 1:
      return 0, fresh
    return steps, jax.tree.unflatten(jax.tree.structure(fresh), leaves)

  def offer(self, steps: int, get_state: Callable[[], Any]) -> None:
    """Saves the state, if the last checkpoint is old enough."""
    start = time.monotonic()
    if start >= self._due and (hosts.is_leader() or not self._on_all_hosts):
      self._journal.write(self._name, (steps, jax.device_get(jax.tree.leaves(get_state()))))
      took = time.monotonic() - start
      self._due = start + (CHECKPOINT_SECONDS and max(CHECKPOINT_SECONDS, took / _MOST_TIME_SAVING))

  def discard(self) -> None:
    self._journal.discard(self._name)
