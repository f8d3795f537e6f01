"""Finds and reads config files."""

import pathlib
import runpy
from typing import Any

from tfds_builders.errors import InputError, unknown

_PACKAGE = pathlib.Path(__file__).parent
# A wheel carries the configs inside the package; a checkout keeps them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def read_config(name: str) -> dict[str, Any]:
  """Runs `get_config()` in the file `name`, or in the shipped config of that bare name."""
  shipped = {path.stem: path for path in sorted(_SHIPPED.glob("*.py"))}
  path = shipped.get(name) or pathlib.Path(name).expanduser()
  if not path.is_file():
    raise unknown("config", name, shipped, ", or the path of a file that exists")
  try:
    get_config = runpy.run_path(str(path)).get("get_config")
    config = get_config and dict(get_config())
  except Exception as error:  # The file is the user's own code.
    raise InputError(f"Cannot read the config {path}: {type(error).__name__}: {error}") from error
  if config is None:
    raise InputError(f"The config {path} must define get_config().")
  return config
