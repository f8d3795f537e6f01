import numpy as np
import pytest
from toys import rle

from depthcues_jax import resampling
from depthcues_jax.mask_weights import compute_moments, compute_patch_weights
from depthcues_jax.readouts import Regions
from tfds_builders.masks import Mask, decode_runs

SIZE = 56


def create_bitmaps(seed):
  """Empty, full, noisy and rectangular masks, both smaller and larger than `SIZE`."""
  rng = np.random.default_rng(seed)
  bitmaps = [rng.random(rng.integers(1, 150, 2)) < p for p in (0, 1, 0.002, 0.5, 0.99, 0, 0, 0)]
  for bitmap in bitmaps[-3:]:
    bitmap[*(slice(*sorted(rng.integers(side + 1, size=2))) for side in bitmap.shape)] = True
  return [*bitmaps, ~bitmaps[-1]]


def encode_masks(bitmaps):
  return [Mask.from_annotation(rle(bitmap)) for bitmap in bitmaps]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("grid", "enlargement"), [((4, 7), 0), ((1, 60), 0), ((4, 5), 7)])
def test_patch_weights_equal_dense_products_and_keep_their_zeros(seed, grid, enlargement):
  bitmaps = create_bitmaps(seed)
  weights = compute_patch_weights(encode_masks(bitmaps), SIZE, grid, enlargement)
  lengths = [enlargement * side if enlargement else SIZE for side in grid]
  rows, columns = (resampling.nearest_indices(SIZE, length) for length in lengths)
  down, across = map(resampling.bilinear_matrix, grid, lengths)
  expected = [
    down.T @ resampling.resize_nearest(x, SIZE)[rows][:, columns] @ across for x in bitmaps
  ]
  assert weights.dtype == np.float32
  np.testing.assert_allclose(weights, expected, rtol=2**-23, atol=0)


@pytest.mark.parametrize("seed", range(4))
def test_moments_equal_those_of_the_resized_bitmap(seed):
  bitmaps = create_bitmaps(seed)
  for moments, bitmap in zip(compute_moments(encode_masks(bitmaps), SIZE), bitmaps, strict=True):
    points = np.argwhere(resampling.resize_nearest(bitmap, SIZE))
    assert moments.tolist() == [*points.sum(axis=0) / max(len(points), 1), len(points)]


def test_masks_without_foreground_have_no_weight():
  masks = encode_masks([np.zeros((5, 9), bool)])
  np.testing.assert_array_equal(compute_patch_weights(masks, SIZE, (2, 3)), np.zeros((1, 2, 3)))
  np.testing.assert_array_equal(compute_moments(masks, SIZE), [[0, 0, 0]])


def test_batch_queries_put_each_mask_in_its_record_and_slot():
  masks = encode_masks(create_bitmaps(0)[1:7])
  sizes = np.reshape([mask[:2] for mask in masks], (3, 2, 2))
  counts = np.array([mask.counts for mask in masks], object).reshape(3, 2)
  first, last = ({"mask_size": sizes[x], "mask_counts": counts[x]} for x in (slice(2), slice(2, 3)))
  queries = Regions(2).queries([first, {}, last], [(4, 7)], SIZE, slots=3)
  expected = np.zeros((3, 3, 2, 4, 7))
  expected[[0, 0, 2], [0, 1, 0]] = compute_patch_weights(masks, SIZE, (4, 7)).reshape(3, 2, 4, 7)
  np.testing.assert_array_equal(queries["(4, 7)"], expected)


@pytest.mark.parametrize("counts", [b"", b"34", b"3P", b"3O?"], ids=str)
def test_a_damaged_mask_among_intact_ones_is_identified(counts):
  intact = Mask(2, 3, b"24")
  with pytest.raises(ValueError, match="size of 17 × 1"):
    decode_runs([intact, Mask(1, 17, counts), intact])
