"""How the hosts of a run agree. All call these in the same order, from their main threads.

They talk through JAX's coordinator and not through the devices, whose collectives time out when
one host has hours of work. On a single host, each function only calls `work`.
"""

import io
import itertools
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

# JAX has no public name for the coordinator's store. Orbax reads it from here too.
from jax._src.distributed import global_state

from tfds_builders.errors import InputError
from tfds_builders.pickles import load_pickle

_ROUNDS = itertools.count()
_TRANSFER_MILLISECONDS = 1_800_000  # Trained probes take hundreds of megabytes.
_MAX_POLL_SECONDS = 0.5


class SharedError(InputError):
  """Raised on every host at the same point, so that all can go on to something else."""


def count() -> int:
  return global_state.num_processes


def index() -> int:
  return global_state.process_id


def is_leader() -> bool:
  return index() == 0


def share[Value](items: Sequence[Value]) -> Sequence[Value]:
  """This host's part of some work."""
  return items[index() :: count()]


def gather[Value](work: Callable[[], Value]) -> list[Value]:
  """Each host's result, which must be plain containers and NumPy data. One failure fails all."""
  if count() == 1:
    return [work()]
  cause = None
  try:
    outcome = {"value": work()}
  except Exception as error:
    known = isinstance(error, InputError | OSError)
    cause, outcome = error, {"error": str(error) if known else repr(error)}  # type: ignore[dict-item]
  outcomes = _exchange(outcome)
  for host, each in enumerate(outcomes):
    if "error" in each:
      raise SharedError(f"On host {host}: {each['error']}") from cause
  return [each["value"] for each in outcomes]


def from_leader[Value](work: Callable[[], Value]) -> Value:
  """Only the first host works, and the others wait for its result."""
  results: list[Any] = gather(work if is_leader() else lambda: None)
  return results[0]


def everywhere[Value](work: Callable[[], Value]) -> Value:
  """Every host works, keeps its own result, and waits for the others."""
  results: list[Value] = []
  gather(lambda: results.append(work()))
  return results[0]


def check_alike(facts: Mapping[str, Any]) -> None:
  first, *others = gather(lambda: dict(facts))
  for host, theirs in enumerate(others, start=1):
    if differing := [name for name in first if theirs[name] != first[name]]:
      listed = "; ".join(f"{name} is {theirs[name]}, not {first[name]}" for name in differing)
      raise SharedError(f"All hosts must run the same job, but on host {host} {listed}.")


def _exchange(value: Any) -> list[Any]:
  client: Any = global_state.client
  number = next(_ROUNDS)
  client.key_value_set_bytes(f"depthcues/{number}/{index()}/value", pickle.dumps(value))
  client.key_value_set_bytes(f"depthcues/{number}/{index()}/ready", b"1")
  values = [_receive(client, f"depthcues/{number}/{host}") for host in range(count())]
  if number:  # Every host has come this far, so it has read the round before.
    client.key_value_delete(f"depthcues/{number - 1}/{index()}/")
  return values


def _receive(client: Any, key: str) -> Any:
  """If a host dies meanwhile, JAX ends this process."""
  start_time = time.monotonic()
  while True:
    try:  # A blocking get would delay signals, and each one that times out leaks memory.
      client.key_value_try_get_bytes(f"{key}/ready")
      break
    except jax.errors.JaxRuntimeError as error:
      if "NOT_FOUND" not in str(error):
        raise
    # The interval grows with the wait, so polling lengthens that by at most 5%.
    time.sleep(min((time.monotonic() - start_time) / 20, _MAX_POLL_SECONDS))
  content = client.blocking_key_value_get_bytes(f"{key}/value", _TRANSFER_MILLISECONDS)
  return load_pickle(io.BytesIO(content), key)
