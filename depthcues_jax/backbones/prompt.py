"""What CLIP's text model makes of the empty prompt, on which Stable Diffusion is conditioned."""

import contextlib
import pathlib

import flax.linen as nn
import huggingface_hub
import jax
import numpy as np

from depthcues_jax import storage
from depthcues_jax.backbones import vit, weights
from depthcues_jax.backbones.architecture import Arrays, shapes_of
from depthcues_jax.backbones.layers import layer_norm, parameter
from depthcues_jax.hashing import digest, hash_sources
from depthcues_jax.numerics import precision_for

LENGTH = 77


class _TextModel(nn.Module):
  spec: vit.ViTSpec
  vocabulary: int

  @nn.compact
  def __call__(self) -> jax.Array:
    spec = self.spec
    # The start and end tokens are the vocabulary's last two. Stable Diffusion 2 pads with zeros.
    ids = np.pad([self.vocabulary - 2, self.vocabulary - 1], (0, LENGTH - 2))
    x = parameter(self, "words", self.vocabulary, spec.width)[ids][None]
    x += parameter(self, "positions", LENGTH, spec.width)[None]
    for index in range(spec.depth):
      x = vit.Block(spec, "float32", causal=True, name=f"block{index}")(x, (1, LENGTH))
    return layer_norm("final_layer_norm", x, spec.epsilon)


def rename(spec: vit.ViTSpec, name: str) -> str | None:
  name = name.removeprefix("text_model.")
  return "words" if name == "embeddings.token_embedding.weight" else spec.rename(name)


def parameter_shapes(spec: vit.ViTSpec, vocabulary: int) -> weights.Shapes:
  return shapes_of(_TextModel(spec, vocabulary))


def encode_empty(spec: vit.ViTSpec, vocabulary: int, tensors: Arrays, location: str) -> np.ndarray:
  """Gives [1, 77, D] from the text model's renamed tensors.

  The result is part of the weights' digest, and its last bits depend on the device and on JAX's
  version. So it is stored beside the hub's cache, and a job that moves keeps its features.
  """
  params = weights.fit(tensors, parameter_shapes(spec, vocabulary), f"{location}'s text encoder")
  sources = hash_sources(*sorted(pathlib.Path(__file__).parent.glob("*.py")))
  directory = pathlib.Path(huggingface_hub.constants.HF_ASSETS_CACHE, "depthcues-jax/prompts")
  path = directory / digest(sources, spec, params)
  if content := storage.read_sealed(path):
    return np.frombuffer(content, np.float32).reshape(1, LENGTH, spec.width)
  with precision_for("float32"):
    embedding = np.asarray(jax.jit(_TextModel(spec, vocabulary).apply)({"params": params}))
  with contextlib.suppress(OSError), storage.sealing(path) as append:  # It may be read-only.
    append(embedding.tobytes())
  return embedding
