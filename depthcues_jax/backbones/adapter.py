"""A trained LoRA adapter: its two files, and the backbones that it makes of its base."""

import dataclasses
import hashlib
import json
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from depthcues_jax import storage
from depthcues_jax.backbones import files, lora
from depthcues_jax.backbones.architecture import Forward
from depthcues_jax.backbones.backbone import Backbone
from depthcues_jax.backbones.joined import JoinedSpec
from depthcues_jax.backbones.vit import ViTSpec
from depthcues_jax.hashing import digest
from tfds_builders.errors import InputError
from tfds_builders.paths import is_remote, reachable_path

VERSION = 1  # Of the files' format, which includes what `fingerprint` gives.
MODEL_TYPE = "depthcues_adapter"
CONFIG, TENSORS = "config.json", "adapter.safetensors"
_KINDS = {"base": str, "base_weights": str, "rank": int, "blocks": list, "targets": list}
_KINDS |= {"training": dict}


def plain_vit(model: Backbone) -> ViTSpec:
  """The architecture of a model that can take an adapter."""
  spec = model.apply.spec if isinstance(model.apply, Forward) else None
  if not (model.tuning_recipe and isinstance(spec, ViTSpec)):
    raise InputError(
      f"{model.name} cannot take an adapter. That needs a plain ViT that is built in and has none"
      " yet, such as dinov2-b14, clip-b16, or a hub id or a folder of their families."
    )
  return spec


def fingerprint(model: Backbone) -> str:
  """Identifies a model. Kernels are rounded, so that either dtype gives the same."""

  def rounded(path: Any, x: Any) -> np.ndarray:
    return np.asarray(x).astype(jnp.bfloat16 if path[-1].key == "kernel" else np.float32)

  return digest(plain_vit(model).under("standard"), jax.tree.map_with_path(rounded, model.params))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Adapter:
  """LoRA's factors, and the model that they belong to.

  Attributes:
    base: The name that loads that model.
    base_source: Its checkpoint.
    base_weights: Its `fingerprint`.
    training: All that decided the factors.
    location: Where the files are.
  """

  base: str
  base_source: str | None = None
  base_weights: str = ""
  rank: int
  blocks: list[int]
  targets: list[str]
  training: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  factors: lora.Factors = dataclasses.field(repr=False)
  location: str = ""

  @classmethod
  def read(cls, location: str) -> "Adapter":
    config = files.read_json(path := _fetch(location, CONFIG))
    if (version := config.get("version")) != VERSION:
      raise InputError(f"{path} has version {version!r}, not {VERSION}. Upgrade depthcues-jax.")
    for key, kind in _KINDS.items():
      if not isinstance(config.get(key), kind) or config[key] in ("", []):
        raise InputError(
          f"{path} has {key}={config.get(key)!r}: expected a non-empty {kind.__name__}."
        )
    tensors = _fetch(location, TENSORS)
    if hashlib.sha256(content := tensors.read_bytes()).hexdigest() != config.get("sha256"):
      raise InputError(f"{tensors} is damaged or another adapter's: its sha256 is not {CONFIG}'s.")
    stated: Any = {key: config.get(key) for key in (*_KINDS, "base_source")}
    return cls(**stated, factors=safetensors.numpy.load(content), location=location)

  def write(self, folder: pathlib.Path) -> None:
    """The config comes last, so a folder that has one is whole."""
    tensors = safetensors.numpy.save(dict(self.factors))
    config = {"model_type": MODEL_TYPE, "version": VERSION}
    config |= {"sha256": hashlib.sha256(tensors).hexdigest()}
    config |= {key: x for key, x in vars(self).items() if key not in ("factors", "location")}
    for name, content in ((TENSORS, tensors), (CONFIG, json.dumps(config, indent=2).encode())):
      with storage.writing(folder / name, durably=True) as file:
        file.write(content)

  def outline(self, base: Backbone, *, joined: bool) -> Backbone:
    """The tuned or the joined model, unmerged. `base` needs only the shapes of its weights."""
    spec = plain_vit(base)
    blocks = [x for x in range(spec.depth) if x in self.blocks]
    targets = [x for x in lora.TARGETS if x in self.targets]
    known = (len(blocks), len(targets)) == (len(self.blocks), len(self.targets))
    found = {name: x.shape for name, x in self.factors.items()}
    if not known or found != lora.shapes(spec, self.rank, blocks, targets):
      raise InputError(
        f"The adapter {self.location} does not fit {base.name}: its tensors are not those of rank"
        f" {self.rank} for {self.targets} in the blocks {self.blocks} of that model. It was trained"
        f" for {self.base}."
      )
    return self._model(base, lora.attach(base.params, self.factors), joined)

  def apply(self, base: Backbone, *, joined: bool) -> Backbone:
    """The tuned or the joined model. `base` stays as it is."""
    unmerged = self.outline(base, joined=joined)
    if fingerprint(base) != self.base_weights:
      raise InputError(
        f"The adapter {self.location} was trained on other weights, or another architecture, than"
        f" {base.name} has ({base.source}). It belongs to {self.base} ({self.base_source})."
      )
    if base.dtype != "float32":  # Rounding a merged kernel would lose a small update.
      return unmerged
    return self._model(base, lora.merge(base.params, self.factors), joined)

  def _model(self, base: Backbone, params: Any, joined: bool) -> Backbone:
    apply, form = base.apply, "joined" if joined else "tuned"
    if joined:
      spec = JoinedSpec(plain_vit(base), int(min(self.blocks)))
      apply, params = Forward(spec, str(base.dtype)), spec.join(base.params, params)
    return dataclasses.replace(
      base,
      name=name_of(base.name, form),
      apply=apply,
      params=params,
      # The paper probes a tuned model at its last block.
      published_layers=dict.fromkeys(base.published_layers, base.all_layers[-1]),
      tuning_recipe=None,
      source=f"{base.source}, {form} with {self.location}",
    )


def is_adapter(location: str) -> bool:
  """Of a folder, a bucket's folder or a hub id."""
  path = _fetch(location, CONFIG) if is_remote(location) else files.find_config(location)
  return bool(path and path.exists() and files.read_json(path).get("model_type") == MODEL_TYPE)


def _fetch(location: str, name: str) -> pathlib.Path:
  if is_remote(location):
    return reachable_path("The backbone", location) / name
  return files.fetch(location, name)


def name_of(base: str, form: str) -> str:
  """What results call one of a model's `FORMS`."""
  return base if form == "original" else f"{base}-{form}"
