"""A checkpoint's config, which turns what it lacks or cannot have into messages."""

from collections.abc import Collection, Mapping
from typing import Any

from depthcues_jax.backbones import files
from tfds_builders.errors import InputError

OTHER_MODELS = (
  "Any other model can run as timm:NAME, as package.module:factory:ARG, or as a Backbone that"
  " wraps your JAX function or PyTorch module: see docs/backbones.md."
)


class Config(dict[str, Any]):
  def __init__(self, location: str, values: Mapping[str, Any]) -> None:
    super().__init__(values)
    self.location = location

  @classmethod
  def read(cls, location: str, name: str, *, optional: bool = False) -> "Config":
    path = files.find(location, name) if optional else files.fetch(location, name)
    return cls(location, files.read_json(path) if path else {})

  def __missing__(self, key: str) -> Any:
    raise InputError(f"The config of {self.location} has no {key!r}.")

  def section(self, key: str) -> "Config":
    return Config(self.location, self.get(key) or {})

  def with_defaults(self, **defaults: Any) -> "Config":
    """A null value counts as unset."""
    unset = {key: value for key, value in defaults.items() if self.get(key) is None}
    return Config(self.location, self | unset)

  def refusal(self, key: str, supported: Collection[Any] = ()) -> InputError:
    choices = f"; built in: {', '.join(map(repr, supported))}" if supported else ""
    return InputError(
      f"{self.location} has {key}={self[key]!r}, which is not supported{choices}. {OTHER_MODELS}"
    )

  def require(self, **values: Any) -> None:
    """Refuses these options if they are stated with other values."""
    for key, value in values.items():
      if self.get(key, value) != value:
        raise self.refusal(key, [value])

  def choose(self, key: str, choices: Mapping[Any, Any]) -> Any:
    """What the option's value stands for."""
    if self[key] not in list(choices):  # A list, as the value may not be hashable.
      raise self.refusal(key, choices)
    return choices[self[key]]

  def side(self, key: str) -> int:
    """A size that is given as a number or as a square."""
    value = self[key]
    sides = set(value) if isinstance(value, list | tuple) else {value}
    if len(sides) != 1 or not isinstance(side := sides.pop(), int) or side < 1:
      raise self.refusal(key)
    return side
