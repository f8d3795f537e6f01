"""A config, checked and frozen. The command line and the Python API both come through here."""

import contextlib
import dataclasses
import math
import os
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import platformdirs

from depthcues_jax import model_names, storage
from depthcues_jax.backbones import Backbone
from depthcues_jax.backbones.backbone import LAYER_CHOICES
from depthcues_jax.backbones.loading import format_backbone_name
from depthcues_jax.backbones.lora import TARGETS
from depthcues_jax.numerics import DTYPES, resolve_dtype
from depthcues_jax.tasks import CUE_NAMES, CUES, TASKS
from depthcues_jax.tuning.recipes import RECIPES
from tfds_builders.errors import InputError, unknown
from tfds_builders.paths import file_system, is_remote, reachable_path

DEMO_DATA = "@demo"
PROTOCOL_SEEDS = (23, 1, 2, 3, 4)

# A parser takes a field's name and its value, which may be text from the command line.
Parser = Callable[[str, Any], Any]


def _one_of(choices: Iterable[str], kind: str = "") -> Parser:
  def parse(field: str, value: Any) -> str:
    if value not in list(choices):
      raise unknown(kind or field, value, choices)
    return value

  return parse


def _whole_number(least: int, alternatives: str = "") -> Parser:
  def parse(field: str, value: Any) -> int:
    if not (str(value).isdecimal() and least <= int(value) < 2**31):
      raise InputError(
        f"{field} got {value!r}, but takes whole numbers from {least} to 2³¹ − 1{alternatives}."
      )
    return int(value)

  return parse


def _amount(field: str, value: Any) -> float:
  try:
    if 0 <= float(value) < math.inf:
      return float(value)
  except (TypeError, ValueError):
    pass
  raise InputError(f"{field} got {value!r}, but takes a number that is not negative.")


def positive_number(field: str, value: Any) -> float:
  with contextlib.suppress(InputError):
    if number := _amount(field, value):
      return number
  raise InputError(f"{field} got {value!r}, but takes a number above 0.")


def _yes_or_no(field: str, value: Any) -> bool:
  return _one_of(("true", "false"))(field, str(value).lower()) == "true"


def _list_of(parse_item: Parser) -> Parser:
  def parse(field: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
      value = [item.strip() for item in value.split(",") if item.strip()]
    items = [
      parse_item(field, item) for item in (value if isinstance(value, Iterable) else [value])
    ]
    names = [getattr(item, "name", item) for item in items]
    if not names:
      raise InputError(f"{field} is empty. List one or more, with commas between them.")
    if repeated := [name for name in names if names.count(name) > 1]:
      raise InputError(f"{field} lists {repeated[0]!r} more than once.")
    return tuple(items)

  return parse


def _backbone(field: str, value: Any) -> str | Backbone:
  if not isinstance(value, str | os.PathLike | Backbone):
    raise InputError(f"{field} got a {type(value).__name__}, but takes names or Backbones.")
  backbone = value if isinstance(value, Backbone) else format_backbone_name(value)
  model_names.check_name(backbone.name if isinstance(backbone, Backbone) else backbone)
  return backbone


def _numbers_or(*words: str) -> Parser:
  def parse(field: str, value: Any) -> str | tuple[int, ...]:
    if isinstance(value, str) and value in words:
      return value
    others = " or ".join(f"`{word}`" for word in words)
    return _list_of(_whole_number(0, f", or {others}"))(field, value)

  return parse


def local_path(field: str, value: Any) -> pathlib.Path:
  if is_remote(value):
    raise InputError(f"{field} got {value!r:.80}, but takes a path in a local or mounted folder.")
  return _any_path(field, value)


def _any_path(field: str, value: Any) -> pathlib.Path:
  if not isinstance(value, str | os.PathLike) and not is_remote(value):
    raise InputError(f"{field} got {value!r:.80}, but takes a path.")
  return reachable_path(field, value)


def _data_dir(field: str, value: Any) -> str | pathlib.Path:
  if value == DEMO_DATA:
    return DEMO_DATA
  path = _any_path(field, value)
  system, name = file_system(path)
  if not system.isdir(name):  # `Path.is_dir` raises without permission.
    raise InputError(
      f"data_dir {path} is not a folder. It should hold the tasks' folders or their zips, such"
      f" as {', '.join(task.builder.FOLDER for task in CUES)}. Leave it unset to download those."
    )
  return path


def output_folder(field: str, value: Any) -> pathlib.Path:
  """Checks that a local folder can be written to or made, without making it."""
  path = _any_path(field, value)
  if not is_remote(path):
    nearest = storage.nearest_existing(path)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
      raise InputError(f"{field} {path} cannot be used: {nearest} is not a writable folder.")
  return path


def is_unset(value: Any) -> bool:
  return value is None or (isinstance(value, str) and not value)


def _field(default: Any, parse: Parser, meaning: str) -> Any:
  return dataclasses.field(default=default, metadata={"parse": parse, "help": meaning})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
  """Every config field, with its default, its parser and its help text."""

  backbone: tuple[str | Backbone, ...] = _field(
    None, _list_of(_backbone), "Names from `list`, hub ids, folders and more, run in turn."
  )
  tasks: tuple[str, ...] = _field(
    CUE_NAMES, _list_of(_one_of(TASKS, "task")), f"Of {', '.join(TASKS)}."
  )
  data_dir: pathlib.Path | str | None = _field(
    None,
    _data_dir,
    f"Holds the tasks' folders or zips; {DEMO_DATA} renders scenes. By default, downloads.",
  )
  cache_dir: pathlib.Path = _field(
    platformdirs.user_cache_path("depthcues-jax"),
    output_folder,
    "For downloads, records, features and compiled programs.",
  )
  cache_limit: float | None = _field(
    None, _amount, "GB of token features kept on disk. By default, half of the free space."
  )
  memory_limit: float | None = _field(
    None, _amount, "GB of tokens in each host's devices or memory. By default, a share of the free."
  )
  recompute: bool = _field(
    False, _yes_or_no, "Whether tokens that fit nowhere are recomputed even if that takes hours."
  )
  batch_size: int | None = _field(
    None, _whole_number(1), "Images per device in extraction. By default, chosen from their size."
  )
  layers: str | tuple[int, ...] = _field(
    "search",
    _numbers_or(*LAYER_CHOICES),
    "Layers to choose among, `search`, `published` or `last`.",
  )
  seeds: tuple[int, ...] = _field(
    PROTOCOL_SEEDS, _list_of(_whole_number(0)), "One probe is tested for each."
  )
  protocol: str = _field(
    "standard",
    _one_of(("standard", "released")),
    "`standard` follows the paper's method; `released` follows the authors' code.",
  )
  image_size: int | None = _field(None, _whole_number(1), "Overrides every task's input size.")
  epochs: int | None = _field(None, _whole_number(1), "Overrides every task's epochs.")
  dtype: str = _field(
    "auto", _one_of(DTYPES), "float32, bfloat16, or auto for bfloat16 on GPUs and TPUs only."
  )
  limit: int | None = _field(None, _whole_number(1), "Uses each split's first N examples.")
  elevation_threshold: float = _field(0.1, _amount, "A horizon is right below this error.")
  perspective_threshold: float = _field(0.2, _amount, "A vanishing point is right below this.")
  report: bool = _field(True, _yes_or_no, "Whether to write report.html, and run its baselines.")
  tensorboard: bool = _field(False, _yes_or_no, "Whether to write curves for TensorBoard too.")
  tune_on: tuple[str, ...] | None = _field(
    None,
    _list_of(_one_of(CUE_NAMES, "cue")),
    "Cues to train an adapter on. Tasks then probe the original, tuned and joined models.",
  )
  tune_recipe: str | None = _field(
    None, _one_of(RECIPES), f"{' or '.join(RECIPES)}, for the defaults of the other tune_ fields."
  )
  tune_rank: int | None = _field(None, _whole_number(1), "The adapter's rank.")
  tune_blocks: str | tuple[int, ...] | None = _field(
    None, _numbers_or("last", "all"), "The blocks to adapt: numbers, `last` or `all`."
  )
  tune_targets: tuple[str, ...] | None = _field(
    None, _list_of(_one_of(TARGETS, "target")), f"Their layers to adapt, of {', '.join(TARGETS)}."
  )
  tune_epochs: int | None = _field(None, _whole_number(1), "The epochs of fine-tuning.")
  tune_rate: float | None = _field(None, positive_number, "Its peak learning rate.")
  tune_weight_decay: float | None = _field(None, _amount, "Its weight decay.")
  tune_seed: int | None = _field(None, _whole_number(0), "Its starting weights and its order.")

  @classmethod
  def from_config(cls, config: Mapping[str, Any]) -> "Settings":
    """Checks a config. A field that is absent, None or empty takes its default."""
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for name in config:
      if name not in fields:
        raise unknown("config field", name, fields)
    values: dict[str, Any] = {}
    for name, field in fields.items():
      value = config.get(name)
      if is_unset(value):
        tuning = name == "layers" and not is_unset(config.get("tune_on"))
        value = "last" if tuning else field.default
      values[name] = None if value is None else field.metadata["parse"](name, value)
    if values["backbone"] is None:
      raise InputError("No backbone was given. Try --config.backbone=dinov2-b14, or --config=demo.")
    given = [name for name in fields if name.startswith("tune_") and values[name] is not None]
    if given and not values["tune_on"]:
      raise InputError(f"{given[0]} needs tune_on, the cues to train on. Try --config=finetune.")
    return cls(**values)

  def dtype_for(self, backbone: Backbone) -> str:
    """The dtype of a backbone's products and of its stored tokens."""
    if backbone.dtype and self.dtype not in ("auto", backbone.dtype):
      raise InputError(
        f"dtype is {self.dtype}, but {backbone.name} was loaded as {backbone.dtype}."
      )
    return backbone.dtype or resolve_dtype(self.dtype)

  def to_json(self) -> dict[str, Any]:
    """The config in plain values."""

    def plain(value: Any) -> Any:
      if isinstance(value, tuple):
        return [item.name if isinstance(item, Backbone) else item for item in value]
      return str(value) if isinstance(value, pathlib.Path) or is_remote(value) else value

    return {name: plain(value) for name, value in vars(self).items()}
