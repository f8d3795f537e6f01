"""From an image file to a backbone's input: resized on the host, normalised on the device."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from PIL import Image

from depthcues_jax import resampling
from tfds_builders.errors import InputError, unknown
from tfds_builders.images import decode_image

FILTERS = ("bicubic", "bilinear", "lanczos", "nearest", "opencv_cubic")
_MAX_STATISTIC = 10  # Those of pixels from 0 to 255 are 50 or more.
# Statistics other than ImageNet's, which are the default.
HALF: dict[str, Any] = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
CLIP: dict[str, Any] = {
  "mean": (0.48145466, 0.4578275, 0.40821073),
  "std": (0.26862954, 0.26130258, 0.27577711),
}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
  """How a backbone wants its images. The defaults are DINOv2's.

  Attributes:
    size: Images are squashed to a square of this side, without cropping.
    resize: One of Pillow's antialiased filters, "nearest" as PyTorch does it, or "opencv_cubic",
      which neither antialiases, rounds nor clips.
    mean: Subtracted from each channel, on a scale of 0 to 1.
    std: Divides each channel afterwards.
  """

  size: int = 518
  resize: str = "bicubic"
  mean: tuple[float, ...] = (0.485, 0.456, 0.406)
  std: tuple[float, ...] = (0.229, 0.224, 0.225)

  def __post_init__(self) -> None:
    if self.resize not in FILTERS:
      raise unknown("resize filter", self.resize, FILTERS)
    if not isinstance(self.size, numbers.Integral) or self.size < 1:
      raise InputError(f"An image size is one positive whole number, not {self.size!r}.")
    object.__setattr__(self, "size", int(self.size))
    for name in ("mean", "std"):  # Lists and arrays would make the record unhashable.
      object.__setattr__(self, name, tuple(np.broadcast_to(getattr(self, name), 3).tolist()))
    if min(self.std) <= 0 or not all(abs(x) <= _MAX_STATISTIC for x in (*self.mean, *self.std)):
      raise InputError(
        f"mean={self.mean} and std={self.std} must be for pixels from 0 to 1, with a positive std."
        " Divide statistics of pixels from 0 to 255 by 255."
      )

  def decode(self, content: bytes, name: str) -> np.ndarray:
    """Decodes and resizes an image file, giving [size, size, 3] on a scale of 0 to 255."""
    image = decode_image(content, name)
    if self.resize == "opencv_cubic":
      return _resize_rows(_resize_rows(np.asarray(image), self.size), self.size)
    if self.resize == "nearest":
      return resampling.resize_nearest(np.asarray(image), self.size)
    return np.asarray(image.resize((self.size, self.size), Image.Resampling[self.resize.upper()]))

  def normalise(self, pixels: jax.Array) -> jax.Array:
    """Turns pixels [B, H, W, 3] on a scale of 0 to 255 into the backbone's float32 input."""
    mean, std = (jnp.array(each, jnp.float32, ndmin=4) for each in (self.mean, self.std))
    return (pixels.astype(jnp.float32) / 255 - mean) / std


def _resize_rows(pixels: np.ndarray, size: int) -> np.ndarray:
  """Turns [H, W, 3] into float32 [W, size, 3], so that a second call resizes the other axis."""
  matrix = resampling.plain_bicubic_matrix(len(pixels), size).astype(np.float32)
  resized = scipy.sparse.csr_array(matrix) @ pixels.reshape(len(pixels), -1)
  return resized.reshape(size, -1, 3).swapaxes(0, 1)
