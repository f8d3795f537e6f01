import io

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from PIL import Image

from depthcues_jax import device_resize, pillow_filters
from depthcues_jax.buffer_pool import BufferPool
from depthcues_jax.preprocessing import FILTERS, Preprocessing

PILLOW_FILTERS = ("bicubic", "bilinear", "lanczos")
resize_batch = jax.jit(device_resize.resize_batch)


def create_noise(rng, height, width):
  """Half of the samples are saturated, so that both passes clip."""
  return rng.integers(-128, 384, (height, width, 3)).clip(0, 255).astype(np.uint8)


def resize_with_pillow(preprocessing, pixels):
  resample = Image.Resampling[preprocessing.resize.upper()]
  return np.asarray(Image.fromarray(pixels).resize((preprocessing.size,) * 2, resample))


def assert_matches_pillow(preprocessing, shapes):
  rng = np.random.default_rng(0)
  images = [create_noise(rng, *shape) for shape in shapes]
  resized = np.asarray(resize_batch(device_resize.stack_images(preprocessing, images, len(images))))
  assert resized.dtype == np.uint8
  for actual, image in zip(resized, images, strict=True):
    expected = resize_with_pillow(preprocessing, image)
    np.testing.assert_array_equal(actual, expected, err_msg=f"shape {image.shape}")


def test_only_pillow_filters_are_supported():
  supported = [name for name in FILTERS if device_resize.supports(Preprocessing(resize=name))]
  assert tuple(supported) == PILLOW_FILTERS


@pytest.mark.parametrize("resize", PILLOW_FILTERS)
def test_random_and_degenerate_shapes_match_pillow(resize):
  unchanged_axes = [(56, 56), (56, 90), (90, 56), (20, 56)]
  tiny = [(1, 1), (1, 9), (9, 1), (2, 3)]
  narrow = [(512, 2), (400, 4), (401, 4), (2, 512)]
  near_order_threshold = [(height, 80) for height in range(102, 107)] + [(57, 30), (55, 30)]
  random = np.random.default_rng(1).integers(1, 200, (24, 2)).tolist()
  shapes = unchanged_axes + tiny + narrow + near_order_threshold + random
  assert_matches_pillow(Preprocessing(56, resize), shapes)


@pytest.mark.parametrize(("size", "resize"), [(518, "bicubic"), (224, "lanczos")])
def test_photo_sizes_match_pillow(size, resize):
  assert_matches_pillow(Preprocessing(size, resize), [(768, 1024), (640, 480), (375, 1242)])


@pytest.mark.parametrize("resize", PILLOW_FILTERS)
def test_coefficients_match_pillow_for_many_lengths(resize):
  rng = np.random.default_rng(2)
  for source, target in rng.integers(1, (1537, 600), (150, 2)).tolist():
    pixels = create_noise(rng, 4, source)
    starts, coefficients = pillow_filters.compute_coefficients(resize, source, target)
    samples = pixels.take(starts + np.arange(len(coefficients))[:, None], axis=1, mode="clip")
    actual = (np.einsum("hksc,ks->hsc", samples, coefficients) + 2**21 >> 22).clip(0, 255)
    expected = Image.fromarray(pixels).resize((target, 4), Image.Resampling[resize.upper()])
    np.testing.assert_array_equal(actual, expected, err_msg=f"{source} to {target}")


@pytest.mark.parametrize("image_count", [0, 1])
def test_padding_is_black_whatever_the_canvas_holds(image_count):
  images = [np.full((30, 40, 3), 7, np.uint8)] * image_count
  batch = device_resize.stack_images(Preprocessing(128), images, batch_size=3)
  assert {len(array) for array in batch} == {3}
  batch.canvas[image_count:] = batch.canvas[:, 30:] = batch.canvas[:, :, 40:] = 255
  resized = np.asarray(resize_batch(batch))
  np.testing.assert_array_equal(resized[:image_count], 7)
  np.testing.assert_array_equal(resized[image_count:], 0)


def test_similar_image_sizes_share_one_program():
  batches = (
    device_resize.stack_images(Preprocessing(), [np.zeros((*shape, 3), np.uint8)], batch_size=1)
    for shape in [(480, 640), (427, 600), (333, 768)]
  )
  assert len({tuple(array.shape for array in batch) for batch in batches}) == 1


def test_too_many_images_are_rejected():
  with pytest.raises(ValueError, match="2 images for a batch_size of 1"):
    device_resize.stack_images(Preprocessing(), [np.zeros((4, 4, 3), np.uint8)] * 2, batch_size=1)


def test_resize_runs_under_shard_map():
  preprocessing, image = Preprocessing(16), create_noise(np.random.default_rng(3), 50, 20)
  mesh, spec = jax.sharding.Mesh(jax.devices()[:1], ("batch",)), PartitionSpec("batch")
  sharded = jax.shard_map(device_resize.resize_batch, mesh=mesh, in_specs=spec, out_specs=spec)
  resized = jax.jit(sharded)(device_resize.stack_images(preprocessing, [image], batch_size=1))
  np.testing.assert_array_equal(resized[0], resize_with_pillow(preprocessing, image))


@pytest.mark.parametrize(("width", "expected_shape"), [(1536, (9, 1536, 3)), (1537, (128, 128, 3))])
def test_only_oversized_files_are_resized_on_the_host(width, expected_shape):
  preprocessing, file = Preprocessing(128), io.BytesIO()
  Image.fromarray(create_noise(np.random.default_rng(4), 9, width)).save(file, "JPEG")
  pixels = device_resize.decode_unresized(preprocessing, file.getvalue(), "photo")
  assert pixels.shape == expected_shape
  resized = resize_batch(device_resize.stack_images(preprocessing, [pixels], batch_size=1))
  np.testing.assert_array_equal(resized[0], preprocessing.decode(file.getvalue(), "photo"))


def test_a_buffer_is_reused_only_after_its_last_view_is_released():
  pool = BufferPool(capacity=2)
  view = pool.allocate((4, 100))[0]
  address = view.ctypes.data
  other = pool.allocate((4, 100))
  assert not np.shares_memory(view, other)
  del view
  assert pool.allocate((3, 100)).ctypes.data == address
  assert pool.allocate((5, 100)).shape == (5, 100)
