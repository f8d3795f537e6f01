"""The format of `results.json`: building a document, and reading one with validation."""

import json
import math
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from depthcues_jax import results
from depthcues_jax.results import Cost, Result
from depthcues_jax.tasks import TASKS
from tfds_builders.errors import InputError

# The version of everything in a workdir: `results.json`, the CSV files and the probes.
SCHEMA = 1

# A format is a type, a dict of required keys, or a one-item list for a list of any length. A key
# that ends in "?" may be absent or null, "*" stands for every key, and other keys are not checked.
_SETTINGS_FORMAT = {"protocol": str, "synthetic": bool, "threshold?": float, "seeds?": [int]}
_SETTINGS_FORMAT |= {"layers?": [int], "preprocessing?": {"size": int}}
_RESULT_FORMAT = {
  **dict.fromkeys(("backbone", "task", "metric", "questions"), str),
  "mean": float,
  "per_seed": {"*": float},
  "interval": [float],
  "secondary": {"*": float},
  "test_examples": int,
  "departures": [str],
  "settings": _SETTINGS_FORMAT,
  "std?": float,
  "layer?": int,
  "validation?": {"metric": str, "per_layer": {"*": float}},
}
_DOCUMENT_FORMAT = {"results": [_RESULT_FORMAT], "costs?": [{"backbone": str, "task": str}]}
_NULLABLE_RESULT_KEYS = ("std", "layer", "validation", "source")


def document(
  config: Mapping[str, Any], entries: list[Result], costs: Iterable[Cost] = ()
) -> dict[str, Any]:
  """The content of a `results.json`. Costs are separate, so that equal runs have equal entries."""
  return {
    "schema": SCHEMA,
    "config": dict(config),
    "environment": results.environment(),
    "results": entries,
    "averages": results.averages(entries),
    "costs": list(costs),
  }


def read_document(path: pathlib.Path) -> dict[str, Any]:
  """An absent file has no results. Any other content than a valid document is an `InputError`."""
  if not path.exists():
    return {"results": []}
  try:
    content = json.loads(path.read_bytes())
    schema, *_ = (content[key] for key in ("schema", "results", "config", "environment"))
  except (ValueError, KeyError, TypeError, IsADirectoryError) as error:
    raise InputError(f"{path} is not a depthcues-jax result. Use another workdir.") from error
  if schema != SCHEMA:
    raise InputError(f"{path} has schema {schema}, not {SCHEMA}. Upgrade depthcues-jax.")
  for error_text in _find_document_errors(content):
    raise InputError(f"{path} is damaged: {error_text}. Restore it, or use another workdir.")
  return content


def find_format_errors(value: Any, expected: Any, location: str) -> Iterator[str]:
  """Compares parsed JSON with the format `expected`. `location` names `value` in the messages."""
  expected_type = expected if isinstance(expected, type) else type(expected)
  if expected_type is float:
    is_valid = isinstance(value, int | float) and math.isfinite(value)
  else:
    is_valid = isinstance(value, expected_type)
  if not is_valid:
    yield f"{location} is {json.dumps(value):.40}, expected {expected_type.__name__}"
  elif isinstance(expected, list):
    for index, item in enumerate(value):
      yield from find_format_errors(item, expected[0], f"{location}[{index}]")
  elif isinstance(expected, dict):
    for pattern, item_format in expected.items():
      for key in value if pattern == "*" else [pattern.removesuffix("?")]:
        item_location = f"{location}.{key}".lstrip(".")
        if pattern.endswith("?") and value.get(key) is None:
          continue
        if key in value:
          yield from find_format_errors(value[key], item_format, item_location)
        else:
          yield f"{item_location} is missing"


def _find_document_errors(content: Any) -> Iterator[str]:
  """Each check relies on those before it, so only the first error is valid."""
  yield from find_format_errors(content, _DOCUMENT_FORMAT, "")
  for index, result in enumerate(content["results"]):
    location = f"results[{index}]"
    yield from (f"{location}.{k} is missing" for k in _NULLABLE_RESULT_KEYS if k not in result)
    if result["task"] not in TASKS:
      yield f"{location}.task is {result['task']!r}, expected one of {', '.join(TASKS)}"
    if len(result["interval"]) != 2:
      yield f"{location}.interval is {result['interval']}, expected two numbers"
