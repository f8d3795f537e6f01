"""NYUv2's augmentation, against the plain steps on single pixels and against Pillow."""

import colorsys
import itertools

import jax
import numpy as np
import pytest
from toys import resize

from depthcues_jax.augmentation import Augmentation

apply = jax.jit(Augmentation.apply_to_pixels)


def plain_jitter(image, order, amounts):
  def turn_hue(pixel):
    hue, saturation, value = colorsys.rgb_to_hsv(*pixel)
    return colorsys.hsv_to_rgb((hue + amounts[3]) % 1, saturation, value)

  for step in order:
    grey = (image @ [0.2989, 0.587, 0.114])[..., None]
    if step == 3:
      image = np.apply_along_axis(turn_hue, -1, image)
    else:
      other = (0, grey.mean(), grey)[step]
      image = np.clip(other + amounts[step] * (image - other), 0, 1)
  return image


def test_the_jitter_matches_the_plain_steps_in_every_order():
  rng = np.random.default_rng(0)
  pixels = rng.integers(256, size=(12, 12, 3), dtype=np.uint8)
  pixels[0, :5] = [(0, 0, 0), (255, 255, 255), (90, 90, 90), (255, 255, 0), (0, 200, 200)]
  for number, order in enumerate(itertools.permutations(range(4))):
    drawn = Augmentation.draw([number], 12)
    drawn = drawn._replace(jittered=True, order=np.array(order), crop=np.array([0, 0, 12]))
    expected = 255 * plain_jitter(pixels / 255, order, drawn.amounts.astype(float))
    np.testing.assert_allclose(apply(drawn, pixels), expected, atol=1e-3)


@pytest.mark.parametrize("crop", [(0, 0, 12), (3, 1, 9), (0, 2, 10)])
def test_the_image_and_the_depth_get_the_same_crop(crop):
  pixels = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
  drawn = Augmentation.draw([0], 12)._replace(jittered=False, crop=np.array(crop))
  top, left, side = crop
  cut = pixels[top : top + side, left : left + side]
  np.testing.assert_allclose(apply(drawn, pixels), resize(cut, 12), atol=1e-3)
  nearest = np.arange(12) * side // 12
  np.testing.assert_array_equal(drawn.apply_to_depth(pixels[..., 0]), cut[nearest][:, nearest, 0])


def test_the_draws_follow_the_protocol():
  draws = [Augmentation.draw([23, number], 448) for number in range(3000)]
  jittered, orders, amounts, crops = map(np.array, zip(*draws, strict=True))
  assert jittered.mean() == pytest.approx(0.8, abs=0.02)
  assert len(np.unique(orders, axis=0)) == 24
  np.testing.assert_allclose(amounts.min(axis=0), [0.8, 0.8, 0.8, -0.2], atol=2e-3)
  np.testing.assert_allclose(amounts.max(axis=0), [1.2, 1.2, 1.2, 0.2], atol=2e-3)
  cropped = crops[crops[:, 2] < 448]
  assert len(cropped) == pytest.approx(1500, abs=75)
  areas, places = (cropped[:, 2] / 448) ** 2, cropped[:, :2] / (448 - cropped[:, 2:])
  np.testing.assert_allclose(np.quantile(areas, [0, 0.5, 1]), [0.5, 0.75, 1], atol=0.02)
  np.testing.assert_allclose(np.quantile(places, [0, 0.5, 1]), [0, 0.5, 1], atol=0.03)
