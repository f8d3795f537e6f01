import io
import sys

import numpy as np
import pytest
from PIL import Image

from depthcues_jax import pixels
from tfds_builders.errors import InputError
from tfds_builders.images import decode_image


def encode_noise(rng, mode, **options):
  noise = rng.integers(256, size=(*rng.integers(1, 70, 2), 4), dtype=np.uint8)
  image, file, exif = Image.fromarray(noise), io.BytesIO(), Image.Exif()
  exif[0x0112] = 6  # An orientation, which must be ignored.
  if mode == "I;16":
    image = Image.fromarray(noise.view(np.uint16)[..., 0])
  image.convert(mode).save(file, exif=exif, **options)
  return file.getvalue()


@pytest.mark.parametrize(
  ("mode", "options", "uses_opencv"),
  [
    ("RGB", {"format": "JPEG", "subsampling": "4:4:4"}, True),
    ("RGB", {"format": "JPEG", "subsampling": "4:2:2", "quality": 100}, True),
    ("RGB", {"format": "JPEG", "subsampling": "4:2:0", "quality": 20}, True),
    ("RGB", {"format": "JPEG", "progressive": True}, True),
    ("RGB", {"format": "JPEG", "keep_rgb": True}, True),
    ("L", {"format": "JPEG"}, True),
    ("CMYK", {"format": "JPEG"}, False),
    ("RGB", {"format": "PNG"}, True),
    ("RGB", {"format": "PNG", "transparency": (0, 0, 0)}, True),
    ("RGBA", {"format": "PNG"}, True),
    ("L", {"format": "PNG"}, True),
    ("RGB", {"format": "PNG", "icc_profile": b"profile"}, False),
    ("P", {"format": "PNG"}, False),
    ("I;16", {"format": "PNG"}, False),
    ("RGB", {"format": "BMP"}, False),
  ],
)
def test_pixels_match_pillow(mode, options, uses_opencv):
  rng = np.random.default_rng(0)
  for _ in range(20):
    content = encode_noise(rng, mode, **options)
    actual = pixels.decode_pixels(content, "photo", max_side=100)
    np.testing.assert_array_equal(actual, np.asarray(decode_image(content, "photo")), strict=True)
    assert actual.flags.writeable == uses_opencv  # Pillow's arrays are views of `bytes`.


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_a_truncated_file_is_named(file_format):
  content = encode_noise(np.random.default_rng(0), "RGB", format=file_format)
  with pytest.raises(InputError, match="Cannot decode photo"):
    pixels.decode_pixels(content[:-200], "photo", max_side=100)


def test_pillow_decodes_when_opencv_cannot_be_imported(monkeypatch):
  monkeypatch.setitem(sys.modules, "cv2", None)
  monkeypatch.setattr(pixels, "_load_opencv_decoder", pixels._load_opencv_decoder.__wrapped__)
  content = encode_noise(np.random.default_rng(0), "RGB", format="JPEG")
  actual = pixels.decode_pixels(content, "photo", max_side=100)
  np.testing.assert_array_equal(actual, decode_image(content, "photo"))
