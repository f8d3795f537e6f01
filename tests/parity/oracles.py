"""Independent implementations of the backbones: timm's, transformers' and diffusers'.

Nothing here reads the registry, so that a mistake there cannot appear on both sides.
"""

import dataclasses
import json
import math

import diffusers
import numpy as np
import safetensors.torch
import timm
import torch
import transformers
from torch.nn import functional
from transformers.core_model_loading import revert_weight_conversion

from depthcues_jax.backbones.diffusion import image_noise

GRID = 4  # The side of a small transformer's position table.
TABLES = ("pos_embed", "position_embeddings", "position_embedding.weight")


def randomise(model, seed=0):
  """Makes every tensor random, and keeps the activations near 1."""
  generator = torch.Generator().manual_seed(seed)
  for name, tensor in model.state_dict().items():
    if tensor.is_floating_point():
      noise = torch.randn(tensor.shape, generator=generator)
      if name.endswith("running_var") or (name.endswith("weight") and tensor.ndim == 1):
        tensor.copy_((0.3 * noise).exp())
      elif name.endswith("weight") and not name.endswith(TABLES):
        tensor.copy_(noise / math.sqrt(tensor[0].numel()))
      else:
        tensor.copy_(0.5 * noise)
  return model.eval()


def outputs_of(modules, run):
  """What each of the modules gives during `run()`."""
  outputs = []
  hooks = [
    module.register_forward_hook(lambda _, __, y: outputs.append(y[0] if type(y) is tuple else y))
    for module in modules
  ]
  with torch.no_grad():
    run()
  for hook in hooks:
    hook.remove()
  return outputs


def channels_first(images):
  return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2)


def channels_last(grids):
  return [grid.permute(0, 2, 3, 1).numpy() for grid in grids]


def resize_table(table, side, kind):
  """A position table for another grid, with any class row kept."""
  rows = table.reshape(-1, table.shape[-1])
  stored = math.isqrt(len(rows))
  if stored == side:
    return table
  planes = rows[-(stored**2) :].T.reshape(1, -1, stored, stored)
  options = {
    "antialiased": {"size": side, "antialias": True},
    "plain": {"size": side},
    "offset": {"scale_factor": (side + 0.1) / stored},
  }[kind]
  planes = functional.interpolate(planes, mode="bicubic", **options)
  return torch.cat([rows[: -(stored**2)], planes.flatten(2)[0].T])


class Transformer:
  """What the two libraries' transformers share. `table` says how positions are resized."""

  def features(self, model, images):
    """Every block's output. `model` is rebuilt for the images' size, with its table resized."""
    size = images.shape[1]
    side, state = size // self.patch, model.state_dict()
    resized = self.rebuild(model, size).eval()
    for name, parameter in resized.named_parameters():
      if not name.endswith(TABLES) or name.startswith(("text_model", "decoder")):
        parameter.data = state[name]
      elif self.table != "sincos":
        parameter.data = resize_table(state[name], side, self.table).reshape(parameter.shape)
    outputs = outputs_of(self.blocks(resized), lambda: self.run(resized, channels_first(images)))
    tokens = [x.reshape(len(x), -1, x.shape[-1])[:, -(side**2) :] for x in outputs]
    return [x.reshape(len(x), side, side, -1).numpy() for x in tokens]


class Timm:
  def tensors(self, model):
    return model.state_dict()

  def save(self, model, folder):
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": self.name, "model_args": self.arguments()}
    (folder / "config.json").write_text(
      json.dumps(config | {"pretrained_cfg": model.pretrained_cfg})
    )

  def full(self):
    return timm.create_model(self.name)

  def small(self):
    return randomise(timm.create_model(self.name, **self.arguments()))


@dataclasses.dataclass
class TimmViT(Timm, Transformer):
  name: str
  table: str = "antialiased"

  @property
  def patch(self):
    return int(self.name.partition("patch")[2][:2])

  def arguments(self):
    small = {"embed_dim": 48, "depth": 4, "num_heads": 2, "img_size": GRID * self.patch}
    return small | {"num_classes": 3}

  def rebuild(self, model, size):
    shape = {"embed_dim": model.embed_dim, "depth": len(model.blocks), "img_size": size}
    return timm.create_model(
      self.name, num_heads=model.blocks[0].attn.num_heads, num_classes=model.num_classes, **shape
    )

  def blocks(self, model):
    return model.blocks

  def run(self, model, images):
    return model.forward_features(images)


class TimmSam(TimmViT):
  def arguments(self):
    return super().arguments() | {"window_size": 3, "global_attn_indexes": [1, 3]}

  def rebuild(self, model, size):
    return timm.create_model(self.name, **self.arguments() | {"img_size": size})


@dataclasses.dataclass
class TimmConvolutional(Timm):
  name: str

  def arguments(self):
    if "convnext" in self.name:
      return {"depths": [1, 2, 1, 1], "dims": [8, 16, 24, 32], "num_classes": 3}
    return {"layers": [1, 2, 1, 1], "channels": [32, 32, 64, 64], "num_classes": 3}

  def features(self, model, images):
    convnext = "convnext" in self.name
    stages = (
      model.stages if convnext else [model.get_submodule(x["module"]) for x in model.feature_info]
    )
    grids = outputs_of(stages, lambda: model(channels_first(images)))
    return channels_last(_sixteenth(grids, images, "bilinear") if convnext else grids)


def _sixteenth(grids, images, mode):
  return [functional.interpolate(grid, images.shape[1] // 16, mode=mode) for grid in grids]


class Transformers:
  def tensors(self, model):
    """Under the names that they have in files."""
    return revert_weight_conversion(model, model.state_dict())

  def save(self, model, folder, **options):
    model.save_pretrained(folder, **options)
    if model.config.model_type in ("vit", "dpt"):  # These have no default statistics.
      (folder / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.5}')


@dataclasses.dataclass
class TransformersViT(Transformers, Transformer):
  """`options` are those of the vision model, where the published one departs from the defaults."""

  kind: type
  options: dict
  table: str = "antialiased"

  @property
  def patch(self):
    return self.options.get("patch_size", 16)

  def full(self, **changes):
    options = self.options | changes
    if self.kind is transformers.DepthAnythingForDepthEstimation:
      stages = {"out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}
      options = {
        "backbone_config": transformers.Dinov2Config(**options, **stages),
        "reassemble_hidden_size": options.get("hidden_size", 768),
      }
    elif "vision_config" in self.kind.config_class.sub_configs:
      text = {"hidden_size": options.get("hidden_size", 768), "num_hidden_layers": 1}
      options = {"vision_config": options}
      if "text_config" in self.kind.config_class.sub_configs:
        options["text_config"] = text | {"num_attention_heads": 2, "vocab_size": 8}
    return self.kind(self.kind.config_class(**options))

  def small(self, **changes):
    small = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 2}
    small |= {"intermediate_size": 192, "image_size": GRID * self.patch}
    if "Sam" in self.kind.__name__:
      small |= {"window_size": 3, "global_attn_indexes": [1, 3]}
    if "DPT" in self.kind.__name__:
      small |= {"backbone_out_indices": [0, 1, 2, 3], "neck_hidden_sizes": [8] * 4}
    model = randomise(self.full(**small | changes))
    if self.table == "sincos":  # This table is fixed, and the loader refuses any other.
      fixed = self.rebuild(model, model.config.image_size).vit.embeddings.position_embeddings
      model.vit.embeddings.position_embeddings.data = fixed.data
    return model

  def rebuild(self, model, size):
    config = type(model.config).from_dict(model.config.to_dict())
    inner = getattr(config, "vision_config", None) or getattr(config, "backbone_config", None)
    (inner or config).image_size = size
    if self.table != "sincos":
      return type(model)(config)
    config.mask_ratio = 0.0
    rebuilt = type(model)(config)
    # A new model's table is zeros. Embeddings made by themselves can be told to fill it in.
    rebuilt.vit.embeddings = type(rebuilt.vit.embeddings)(config)
    rebuilt.vit.embeddings.initialize_weights()
    return rebuilt

  def encoder(self, model):
    names = ("vision_model", "vision_encoder", "dpt", "backbone", "vit")
    return next((getattr(model, name) for name in names if hasattr(model, name)), model)

  def blocks(self, model):
    return next(x for x in self.encoder(model).modules() if isinstance(x, torch.nn.ModuleList))

  def run(self, model, images):
    if self.table != "sincos":
      return self.encoder(model)(images)
    # MAE shuffles its tokens by this noise, so one that rises leaves them in order.
    order = torch.arange((images.shape[-1] // self.patch) ** 2).expand(len(images), -1)
    return self.encoder(model)(images, noise=order.float())


@dataclasses.dataclass
class TransformersConvolutional(Transformers):
  kind: type
  options: dict

  def small(self):
    small = {"depths": [1, 2, 1, 1], "hidden_sizes": [8, 16, 24, 32], "embedding_size": 8}
    return randomise(self.kind(self.kind.config_class(**small | self.options)))

  def features(self, model, images):
    base = model.base_model
    convnext = base.config.model_type == "convnext"
    stages = [*([] if convnext else [base.embedder.embedder]), *base.encoder.stages]
    grids = outputs_of(stages, lambda: model(channels_first(images)))
    return channels_last(_sixteenth(grids, images, "bilinear") if convnext else grids)


class StableDiffusion:
  def full(self, widths=(320, 640, 1280, 1280), heads=(5, 10, 20, 20), **changes):
    sizes = {"vae": (128, 256, 512, 512), "depth": 2, "groups": 32, "text": (1024, 23, 16, 49408)}
    vae, depth, groups, (text_width, text_depth, text_heads, vocabulary) = (
      sizes | changes
    ).values()
    shared = {"layers_per_block": depth, "norm_num_groups": groups}
    text = transformers.CLIPTextConfig(
      vocab_size=vocabulary,
      hidden_size=text_width,
      intermediate_size=4 * text_width,
      num_hidden_layers=text_depth,
      num_attention_heads=text_heads,
      hidden_act="gelu",
    )
    unet = diffusers.UNet2DConditionModel(
      sample_size=64 // 2 ** (len(vae) - 1),
      block_out_channels=widths,
      down_block_types=["CrossAttnDownBlock2D"] * (len(widths) - 1) + ["DownBlock2D"],
      up_block_types=["UpBlock2D"] + ["CrossAttnUpBlock2D"] * (len(widths) - 1),
      attention_head_dim=heads,
      cross_attention_dim=text_width,
      use_linear_projection=True,
      **shared,
    )
    autoencoder = diffusers.AutoencoderKL(
      block_out_channels=vae,
      down_block_types=["DownEncoderBlock2D"] * len(vae),
      up_block_types=["UpDecoderBlock2D"] * len(vae),
      **shared,
    )
    return torch.nn.ModuleDict(
      {"unet": unet, "vae": autoencoder, "text_encoder": transformers.CLIPTextModel(text)}
    )

  def small(self):
    sizes = {"vae": (8, 16, 16, 16), "groups": 2, "text": (24, 2, 3, 10)}
    return randomise(self.full((16, 24, 32, 32), (1, 2, 4, 4), **sizes))

  def tensors(self, model):
    return model.state_dict()

  def save(self, model, folder):
    for name, part in model.items():
      part.save_pretrained(folder / name)

  def features(self, model, images):
    scheduler = diffusers.DDIMScheduler(1000, 0.00085, 0.012, "scaled_linear")
    vocabulary, step = model.text_encoder.config.vocab_size, torch.tensor([1])

    def run():
      latents = 0.18215 * model.vae.encode(channels_first(images)).latent_dist.mode()
      noise = channels_first(image_noise(images, (*latents.shape[2:], 4)))
      ids = torch.tensor([[vocabulary - 2, vocabulary - 1] + [0] * 75] * len(images))
      model.unet(scheduler.add_noise(latents, noise, step), step, model.text_encoder(ids)[0])

    return channels_last(_sixteenth(outputs_of(model.unet.up_blocks, run), images, "nearest"))


def _size(width, depth, heads, **options):
  names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
  return dict(zip(names, (width, depth, heads, 4 * width), strict=True)) | options


_PATCH_14 = {"patch_size": 14, "image_size": 518}
_DINOV2 = {
  "s": _size(384, 12, 6, **_PATCH_14),
  "b": _size(768, 12, 12, **_PATCH_14),
  "l": _size(1024, 24, 16, **_PATCH_14),
  "g": _size(1536, 40, 24, **_PATCH_14, use_swiglu_ffn=True),
}
# By registry name, each in the layout of the checkpoint that the name stands for.
ORACLES = {
  "clip-b16": TimmViT("vit_base_patch16_clip_224"),
  "convnext-b16": TimmConvolutional("convnext_base"),
  "deit-b16": TimmViT("deit3_base_patch16_384"),
  "depthanythingv2-b14": TransformersViT(
    transformers.DepthAnythingForDepthEstimation, _DINOV2["b"], "offset"
  ),
  "dino-b16": TimmViT("vit_base_patch16_224", "offset"),
  "dinov2-b14": TimmViT("vit_base_patch14_dinov2"),
  "ibot-b16": TimmViT("vit_base_patch16_224", "offset"),
  "mae-b16": TransformersViT(
    transformers.ViTMAEForPreTraining, {"decoder_num_hidden_layers": 1}, "sincos"
  ),
  "midas-l16": TransformersViT(
    transformers.DPTForDepthEstimation, _size(1024, 24, 16, image_size=384, layer_norm_eps=1e-6)
  ),
  "resnet18": TimmConvolutional("resnet18"),
  "resnet50": TimmConvolutional("resnet50"),
  "resnext50": TimmConvolutional("resnext50_32x4d"),
  "sam-b16": TransformersViT(transformers.SamModel, {}, "plain"),
  "senet154": TimmConvolutional("senet154"),
  "siglip-b16": TimmViT("vit_base_patch16_siglip_384"),
  "stablediffusion": StableDiffusion(),
  "vit-b16": TimmViT("vit_base_patch16_224"),
  **{f"dinov2-{k}14": TransformersViT(transformers.Dinov2Model, _DINOV2[k]) for k in "slg"},
  **{
    f"dinov2-{k}14-reg": TransformersViT(transformers.Dinov2WithRegistersModel, _DINOV2[k])
    for k in "sblg"
  },
  **{f"dinov3-{k[0]}16": TimmViT(f"vit_{k}_patch16_dinov3") for k in ("small", "base", "large")},
  "siglip2-b16": TransformersViT(transformers.SiglipModel, {"image_size": 512}),
  "siglip2-l16": TransformersViT(transformers.SiglipModel, _size(1024, 24, 16, image_size=512)),
}
