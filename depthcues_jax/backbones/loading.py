"""Turns any name that a user may give a backbone into the means of loading it."""

import dataclasses
import os
import re
from typing import Protocol

from depthcues_jax.backbones import families, files
from depthcues_jax.backbones.adapter import CONFIG, Adapter, is_adapter
from depthcues_jax.backbones.backbone import Backbone
from depthcues_jax.backbones.checkpoint import Checkpoint
from depthcues_jax.backbones.factory import Factory
from depthcues_jax.backbones.registry import REGISTRY
from depthcues_jax.backbones.timm_model import TimmModel
from tfds_builders.errors import InputError, unknown
from tfds_builders.paths import as_path

OTHER_NAMES = (
  "a Hugging Face id, a folder that exists, joined:ADAPTER, random:NAME, timm:NAME or"
  " package.module:factory:ARG"
)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


class Loadable(Protocol):
  def outline(self, name: str, image_size: int | None, dtype: str) -> Backbone:
    """The backbone without its weights, which is enough to check a config against."""

  def fill(self, outline: Backbone) -> Backbone:
    """Loads the weights."""

  def download(self) -> None:
    """Caches every remote file that `fill` reads."""


@dataclasses.dataclass(frozen=True)
class _Adapted:
  adapter: Adapter
  base: Checkpoint
  joined: bool

  def outline(self, name: str, image_size: int | None, dtype: str) -> Backbone:
    base = self.base.outline(self.adapter.base, image_size, dtype)
    return dataclasses.replace(self.adapter.outline(base, joined=self.joined), name=name)

  def fill(self, outline: Backbone) -> Backbone:
    base = self.base.outline(self.adapter.base, outline.preprocessing.size, str(outline.dtype))
    model = self.adapter.apply(self.base.fill(base), joined=self.joined)
    return dataclasses.replace(model, name=outline.name)

  def download(self) -> None:
    self.base.download()


def format_backbone_name(value: str | os.PathLike[str]) -> str:
  """A path never means a built-in model, although pathlib drops the `./` of `./resnet18`."""
  name = os.fspath(value)
  return f"./{name}" if name in REGISTRY and not isinstance(value, str) else name


def find_checkpoint(name: str) -> Loadable:
  """Resolves a name, and loads no model. A registry name wins over a folder of that name."""
  if found := _find_adapter(name):
    adapter, joined = found
    try:
      # Never a factory, or an adapter from elsewhere could run code.
      return _Adapted(adapter, _find_built_in(adapter.base), joined)
    except InputError as error:
      raise InputError(
        f"The adapter {adapter.location} needs the model {adapter.base}. If that has moved, change"
        f' "base" in its {CONFIG}, or give load_backbone a base. {error}'
      ) from error
  if not files.is_folder(name) and not name.startswith("random:"):
    if name.startswith("timm:"):
      return TimmModel.find(name.removeprefix("timm:"))
    if match := re.fullmatch(r"([\w.]+):(\w+)(?::(.*))?", name):
      return Factory.find(*match.groups())
  return _find_built_in(name)


def _find_adapter(name: str) -> tuple[Adapter, bool] | None:
  """The adapter that a name stands for, if any, and whether it is joined with its base."""
  joined = name.startswith("joined:") and not files.is_folder(name)
  location = name.removeprefix("joined:") if joined else name
  in_bucket = re.match(r"\w+://", location) and not files.is_url(location)
  on_hub = _HUB_ID.fullmatch(location) and not os.path.lexists(location)
  is_place = location not in REGISTRY and (in_bucket or on_hub or files.is_folder(location))
  if is_place and is_adapter(location):
    return Adapter.read(location), joined
  if joined:
    raise InputError(f"joined: takes the folder of an adapter, and {location!r} is not one.")
  return None


def _find_built_in(name: str) -> Checkpoint:
  if name.startswith("random:") and not files.is_folder(name):
    return dataclasses.replace(_built_in(name.removeprefix("random:")), location=None)
  checkpoint = _built_in(name)
  if files.is_folder(name) and name not in REGISTRY:
    checkpoint.download()  # Of a folder, this only checks that the files exist.
  return checkpoint


def _built_in(name: str) -> Checkpoint:
  if name in REGISTRY:
    return REGISTRY[name]
  if not files.is_folder(name):
    if os.path.lexists(name):
      raise InputError(f"The backbone {name} is a file. Give the folder that has its config.json.")
    if not _HUB_ID.fullmatch(name):
      raise unknown("backbone", name, sorted(REGISTRY), f", {OTHER_NAMES}")
  return Checkpoint(name, *families.identify(name))


def lasting_name(name: str) -> str:
  """The name that finds the same built-in model from any working folder."""
  kind = "random:" if name.startswith("random:") else ""
  rest = name.removeprefix(kind)
  return f"{kind}{as_path(rest)}" if rest not in REGISTRY and files.is_folder(rest) else name


def download_weights(backbone: str | os.PathLike[str] | Backbone) -> None:
  """Caches the remote files of anything that the config field `backbone` takes, for offline use."""
  from depthcues_jax.baselines import BASELINES  # That package imports this one.

  if not isinstance(backbone, Backbone) and backbone not in BASELINES:
    find_checkpoint(format_backbone_name(backbone)).download()


def load_backbone(
  name: str | os.PathLike[str],
  *,
  image_size: int | None = None,
  dtype: str = "auto",
  base: str | os.PathLike[str] | Backbone | None = None,
) -> Backbone:
  """Loads a model.

  Args:
    name: A name from `list_backbones`, a Hugging Face id or a folder; "random:" and one of those,
      for seeded random weights; "timm:NAME"; "package.module:factory:ARG"; or an adapter's
      folder, after "joined:" to keep the original's features too.
    image_size: The side that images are squashed to. By default, the model's own.
    dtype: "float32", "bfloat16", or "auto" for bfloat16 products on GPUs and TPUs only.
    base: For an adapter, the model that it was trained on, if its own name no longer finds it.
  """
  name = format_backbone_name(name)
  if base is None:
    checkpoint = find_checkpoint(name)
    return checkpoint.fill(checkpoint.outline(name, image_size, dtype))
  if not (found := _find_adapter(name)):
    raise InputError(f"base is for adapters, and {name} is not one.")
  if not isinstance(base, Backbone):
    base = load_backbone(base, dtype=dtype)
  if dtype not in ("auto", base.dtype):
    raise InputError(f"dtype is {dtype}, but {base.name} was loaded as {base.dtype}.")
  return dataclasses.replace(found[0].apply(base.at_size(image_size), joined=found[1]), name=name)
