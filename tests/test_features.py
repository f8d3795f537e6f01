"""Extraction and the store: what is computed, how often, and where it is kept."""

import contextlib
import dataclasses
import os
import shutil

import filelock
import jax
import numpy as np
import pytest
import toys
from PIL import Image
from toys import IMAGE_COUNT, IMAGES, read_pickle, relative_error, write_pickle

import depthcues_jax as dc
from depthcues_jax import data
from depthcues_jax.mask_weights import compute_patch_weights
from depthcues_jax.settings import Settings
from depthcues_jax.tasks import TASKS
from tfds_builders.masks import Mask

LAYER_BYTES = {0: 4 * 4 * 8 * 4, 1: 2 * 2 * 16 * 4}  # The toy backbone's tokens for one image.


def grids_of(path, flip=None):
  image = Image.open(path).resize((16, 16), Image.Resampling.BICUBIC)
  pixels = np.asarray(image if flip is None else image.transpose(flip))
  return {layer: grid[0] for layer, grid in toys.backbone()(pixels[None] / 255).items()}


def stored_bytes(config):
  return sum(chunk.nbytes for chunk in toys.stored_features(config["cache_dir"]).values())


def texture(config, backbone=None, **changes):
  return dc.extract_features(backbone or toys.backbone(), task="texture_grad", **config | changes)


def test_region_features_come_in_annotation_order_on_grids_of_any_size(config, data_dir):
  features = texture(config)
  entries = read_pickle(data_dir / "texturegrad_v1/test_data.pkl")
  assert len(features[0]) == len(features[1]) == len(entries)
  for position, entry in enumerate(entries):
    for layer, grid in grids_of(data_dir / "texturegrad_v1/images" / entry["fname"]).items():
      masks = [Mask.from_annotation(entry[f"{colour}_obj_mask"]) for colour in ("red", "green")]
      weights = compute_patch_weights(masks, 16, grid.shape[:2])
      red, green = (np.tensordot(each, grid, 2) / each.sum() for each in weights)
      np.testing.assert_allclose(features[layer][position], red - green, atol=1e-6)


def test_perspective_stores_four_views_of_each_training_image(config, data_dir):
  task, settings = TASKS["perspective"], Settings.from_config(config | {"backbone": "toy"})
  splits = {"train": data.load_split(task, data.open_builder(task, "train", settings), settings)}
  tokens = toys.create_features(toys.backbone(), task, splits, settings).table(0, "train")["tokens"]
  tokens = tokens[np.arange(12)]
  turn, (x, y) = Image.Transpose, splits["train"].labels[2]
  views = {None: (x, y), turn.FLIP_LEFT_RIGHT: (-x, y)}
  views |= {turn.FLIP_TOP_BOTTOM: (x, -y), turn.ROTATE_180: (-x, -y)}
  for row, (flip, target) in enumerate(views.items(), start=2 * 4):
    expected = grids_of(data_dir / "perspective_v1/images/ava/train2.jpg", flip)[0]
    assert relative_error(tokens[row], expected.reshape(16, 8)) < 1e-6
    np.testing.assert_array_equal(splits["train"].targets()[row], target)


def test_one_pass_an_image_and_none_for_other_seeds_or_the_other_protocol(config, passes):
  dc.evaluate(toys.backbone(), **config)
  assert len(passes) == 6 * IMAGE_COUNT + 3 * IMAGES["train"]  # Perspective's three more flips.
  passes.clear()
  dc.evaluate(toys.backbone(), **config | {"seeds": [7]})
  dc.evaluate(toys.backbone(), **config | {"protocol": "released"})
  dc.extract_features(toys.backbone(), task="elevation", layers=[1], **config)
  assert not passes


def test_two_data_folders_never_mix_even_if_their_files_look_alike(own_data_dir, config, tmp_path):
  """The folders differ only in the pixels of one image, with the same size and date."""
  other = shutil.copytree(own_data_dir, tmp_path / "other")
  for folder, shade in ((own_data_dir, 50), (other, 200)):
    path = folder / "elevation_v1/images/test0.png"
    Image.new("RGB", (20, 20), (shade,) * 3).save(path, "BMP")
    os.utime(path, (0, 0))
  for folder in (own_data_dir, other, own_data_dir):
    tokens = dc.extract_features(toys.backbone(), task="elevation", **config | {"data_dir": folder})
    expected = grids_of(folder / "elevation_v1/images/test0.png")[0].reshape(16, 8)
    assert relative_error(tokens[0][0], expected) < 1e-6


def scaled(factor):
  factors = np.full((1, 16, 16, 3), factor, np.float32)
  factors[0, 0, 0] = 1  # Not all alike, so that the compiler must keep the whole array.
  return toys.backbone(apply=lambda p, images, layers: toys.toy_apply(p, images * factors, layers))


def test_whatever_changes_the_features_changes_the_key(config):
  plain = toys.backbone().preprocessing
  variants = [
    texture(config),
    texture(config, toys.backbone(seed=1)),
    texture(config, scaled(2)),
    texture(config, scaled(3)),
    texture(config, toys.backbone(preprocessing=dataclasses.replace(plain, mean=0.1))),
    texture(config, toys.backbone(preprocessing=dataclasses.replace(plain, resize="nearest"))),
    texture(config, image_size=32),
  ]
  assert len({features[0].tobytes() for features in variants}) == len(variants)


def test_edits_invalidate_only_what_depends_on_them(own_data_dir, config, passes):
  config["data_dir"], path = own_data_dir, own_data_dir / "texturegrad_v1/test_data.pkl"
  before, entries = texture(config)[0], read_pickle(path)
  texture(config, split="val")
  passes.clear()

  entries[0]["label"] ^= 1
  write_pickle(path, entries)
  np.testing.assert_array_equal(texture(config)[0], before)
  assert not passes

  entries[0].update(red_obj_mask=entries[0]["green_obj_mask"])
  write_pickle(path, entries)
  np.testing.assert_array_equal(texture(config)[0], [0 * before[0], *before[1:]])
  Image.new("RGB", (9, 9), "red").save(path.parent / "images" / entries[1]["fname"])
  np.testing.assert_allclose(texture(config)[0][1], 0, atol=1e-6)  # Both regions look the same.
  texture(config, split="val")
  assert len(passes) == 2 * IMAGES["test"]


@pytest.mark.parametrize(
  "damage", [toys.flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:9]), os.remove]
)
def test_a_damaged_cache_is_noticed_and_only_that_part_is_rebuilt(
  damage, config, passes, monkeypatch
):
  monkeypatch.setattr("depthcues_jax.chunks.CHUNK_PASSES", 2)
  expected = texture(config)[1]
  for name in ("*-test.array_record*", "dataset_info.json", "features.json", "metadata.json"):
    passes.clear()
    damage(next(config["cache_dir"].glob(f"records/*/*/*/{name}")))
    damage(next(config["cache_dir"].glob("features/*/layer_1.means/0-*")))
    np.testing.assert_array_equal(texture(config)[1], expected)
    assert len(passes) == 2


def test_large_features_are_read_row_by_row_and_returned_from_a_file(config, monkeypatch):
  expected = dc.extract_features(toys.backbone(), task="elevation", **config)[0]
  monkeypatch.setattr("depthcues_jax.chunks._SMALL_ROW_BYTES", 0)
  monkeypatch.setattr("depthcues_jax.chunks.CHUNK_PASSES", 2)
  monkeypatch.setattr("depthcues_jax.api._LARGEST_IN_MEMORY", 1000)
  mapped = dc.extract_features(toys.backbone(), task="elevation", **config)[0]
  assert not mapped.flags.writeable
  np.testing.assert_array_equal(mapped, expected)


def test_the_least_recently_used_tokens_are_evicted(config, passes):
  entry_bytes = IMAGES["test"] * LAYER_BYTES[0]

  def extracts(seed):
    passes.clear()
    limit = 2.5 * entry_bytes / 1e9
    dc.extract_features(
      toys.backbone(seed), task="elevation", layers=0, cache_limit=limit, **config
    )
    return bool(passes)

  assert [extracts(seed) for seed in (0, 1, 0, 2, 0, 1)] == [True, True, False, True, False, True]
  assert stored_bytes(config) == 2 * entry_bytes

  # Those that another process has claimed stay, whatever the limit.
  with contextlib.ExitStack() as claims:
    for folder in config["cache_dir"].glob("features/*"):
      claims.enter_context(filelock.FileLock(folder / ".another.claim"))
    assert [extracts(seed) for seed in (3, 0, 1)] == [True, False, False]


@pytest.mark.parametrize(
  "file", ["texturegrad_v1/images/test3.png", "perspective_v1/images/ava/test0.jpg"]
)
@pytest.mark.parametrize("kept", [0, 0.9])
def test_a_damaged_image_is_named_before_any_pass(file, kept, own_data_dir, config, passes):
  content = (own_data_dir / file).read_bytes()
  (own_data_dir / file).write_bytes(content[: int(kept * len(content))])
  with pytest.raises(dc.InputError, match=file):
    dc.evaluate(toys.backbone(), protocol="released", **config | {"data_dir": own_data_dir})
  assert not passes


def test_models_that_call_back_into_python_never_share_features(config):
  def outside_jax(factor):
    def apply(params, images, layers):
      return toys.toy_apply(params, jax.pure_callback(lambda x: factor * x, images, images), layers)

    return texture(config, toys.backbone(apply=apply))[0]

  assert not np.allclose(outside_jax(2), outside_jax(3))


def test_features_that_are_not_finite_are_an_error(config):
  with pytest.raises(dc.InputError, match="not finite for images/test"):
    texture(config, scaled(np.nan))
  assert not stored_bytes(config)
