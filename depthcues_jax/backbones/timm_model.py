"""Any model that timm can build, run in PyTorch: the backbones named timm:NAME."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from depthcues_jax.backbones import pytorch
from depthcues_jax.backbones.architecture import quarters
from depthcues_jax.backbones.backbone import Backbone
from depthcues_jax.backbones.families.timm import preprocessing_of
from depthcues_jax.numerics import resolve_dtype
from tfds_builders.errors import InputError

_MOST_STAGES = 6  # A model with more layers than this is a stack of blocks.


@dataclasses.dataclass(frozen=True)
class TimmModel:
  name: str

  @classmethod
  def find(cls, name: str) -> "TimmModel":
    pytorch.share_gpu()
    pytorch.import_extra("timm", f"timm:{name}")
    return cls(name)

  def outline(self, name: str, image_size: int | None, dtype: str) -> Backbone:
    """The model with random weights."""
    module_for = self._modules(pretrained=False)
    model = module_for(None)
    count, preprocessing = len(model.feature_info), preprocessing_of(model.pretrained_cfg)
    outline = Backbone(
      name=name,
      apply=pytorch.TorchForward(module_for, _features, resolve_dtype(dtype)),
      params=None,
      layers=quarters(count) if count > _MOST_STAGES else tuple(range(count))[-4:],
      preprocessing=preprocessing,
      size_step=_patch_size(model),
      depth=count,
      dtype=resolve_dtype(dtype),
    )
    return outline.at_size(image_size)

  def fill(self, outline: Backbone) -> Backbone:
    module_for = self._modules(pretrained=True)
    module_for(outline.preprocessing.size)
    apply = pytorch.TorchForward(module_for, _features, str(outline.dtype))
    return dataclasses.replace(outline, apply=apply, source=f"timm:{self.name}")

  def download(self) -> None:
    """timm has no public call that only downloads, so the model is built in host memory."""
    self._create(pretrained=True)

  def _modules(self, pretrained: bool) -> Callable[[int | None], Any]:
    """Builds on demand. A model with a fixed input size is built once more for each other size."""
    create = functools.cache(functools.partial(self._create, pretrained=pretrained))

    def module_for(size: int | None) -> Any:
      stated = create().pretrained_cfg
      rebuild = stated.get("fixed_input_size") and size not in (None, stated["input_size"][-1])
      return create(img_size=size) if rebuild else create()

    return module_for

  def _create(self, **options: Any) -> Any:
    timm = pytorch.import_extra("timm", f"timm:{self.name}")
    try:
      model = timm.create_model(self.name, **options)
      if hasattr(model, "forward_intermediates") and hasattr(model, "feature_info"):
        return model
      return timm.create_model(self.name, features_only=True, **options)
    except Exception as error:  # Whatever timm, PyTorch or the hub's client may raise.
      given = ", ".join(f"{key}={value}" for key, value in options.items())
      reason = str(error).strip().partition("\n")[0]
      raise InputError(
        f"timm cannot give the features of {self.name!r} with {given}"
        f" ({type(error).__name__}: {reason})"
      ) from error


def _patch_size(model: Any) -> int:
  """Pixels beyond the last whole patch would be dropped, and masks would no longer line up."""
  if patches := getattr(getattr(model, "patch_embed", None), "proj", None):
    return getattr(patches, "stride", [1])[0]
  reductions = {model.feature_info[i]["reduction"] for i in range(len(model.feature_info))}
  return reductions.pop() if len(reductions) == 1 else 1


def _features(model: Any, images: Any, layers: tuple[int, ...]) -> Any:
  if not hasattr(model, "forward_intermediates"):
    return model(images)
  grids = model.forward_intermediates(
    images, indices=list(layers), stop_early=True, output_fmt="NCHW", intermediates_only=True
  )
  return dict(zip(layers, grids, strict=True))
