"""Configs of Stable Diffusion 2, in diffusers' layout of one subfolder for each part."""

from typing import Any

from depthcues_jax.backbones import diffusion, prompt
from depthcues_jax.backbones.architecture import Architecture
from depthcues_jax.backbones.families import transformers
from depthcues_jax.backbones.families.config import Config
from depthcues_jax.preprocessing import HALF, Preprocessing

# Other values of these change the arithmetic. Options that change the tensors fail as they load.
_UNET = {
  "use_linear_projection": True,
  "act_fn": "silu",
  "center_input_sample": False,
  "class_embed_type": None,
  "addition_embed_type": None,
  "downsample_padding": 1,
  "flip_sin_to_cos": True,
  "freq_shift": 0,
  "in_channels": 4,
  "mid_block_scale_factor": 1,
  "mid_block_type": "UNetMidBlock2DCrossAttn",
  "norm_eps": 1e-5,
  "num_attention_heads": None,
  "only_cross_attention": False,
  "resnet_time_scale_shift": "default",
  "time_embedding_act_fn": None,
  "time_embedding_type": "positional",
  "timestep_post_act": None,
  "transformer_layers_per_block": 1,
}
# Those of diffusers and transformers. sample_size has none there, and gets Stable Diffusion's.
_DEFAULTS: dict[str, dict[str, Any]] = {
  "unet": {
    "block_out_channels": [320, 640, 1280, 1280],
    "attention_head_dim": 8,
    "layers_per_block": 2,
    "norm_num_groups": 32,
    "use_linear_projection": False,
    "sample_size": 64,
  },
  "vae": {
    "block_out_channels": [64],
    "layers_per_block": 1,
    "norm_num_groups": 32,
    "scaling_factor": 0.18215,
  },
  "text_encoder": {
    "vocab_size": 49408,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "layer_norm_eps": 1e-5,
    "hidden_act": "quick_gelu",
  },
  "scheduler": {"beta_schedule": "linear", "beta_start": 0.0001, "beta_end": 0.02},
}


def read(location: str) -> tuple[Architecture, Preprocessing]:
  unet, vae, text = (
    Config.read(location, f"{part}/config.json").with_defaults(**_DEFAULTS[part])
    for part in diffusion.DiffusionSpec.parts
  )
  widths, vae_widths = tuple(unet["block_out_channels"]), tuple(vae["block_out_channels"])
  unet.require(
    **_UNET,
    down_block_types=["CrossAttnDownBlock2D"] * (len(widths) - 1) + ["DownBlock2D"],
    up_block_types=["UpBlock2D"] + ["CrossAttnUpBlock2D"] * (len(widths) - 1),
  )
  vae.require(act_fn="silu", latent_channels=4, shift_factor=None, latents_mean=None)
  text.require(max_position_embeddings=prompt.LENGTH)
  scheduler = Config.read(location, "scheduler/scheduler_config.json", optional=True)
  (scheduler and scheduler.with_defaults(**_DEFAULTS["scheduler"])).require(
    beta_schedule="scaled_linear",
    beta_start=diffusion.BETAS[0],
    beta_end=diffusion.BETAS[1],
    num_train_timesteps=diffusion.TRAINING_STEPS,
    rescale_betas_zero_snr=False,
    trained_betas=None,
  )
  heads = unet["attention_head_dim"]  # Despite its name, it counts them.
  spec = diffusion.DiffusionSpec(
    text=transformers.transformer(text),
    vocabulary=text["vocab_size"],
    widths=widths,
    heads=tuple(heads) if isinstance(heads, list) else (heads,) * len(widths),
    depth=unet["layers_per_block"],
    groups=unet["norm_num_groups"],
    vae_widths=vae_widths,
    vae_depth=vae["layers_per_block"],
    vae_groups=vae["norm_num_groups"],
    latent_scale=vae["scaling_factor"],
  )
  size = unet.side("sample_size") * 2 ** (len(vae_widths) - 1)
  return spec, Preprocessing(size, "bilinear", **HALF)
