"""Anomalies in a large share of a split are refused. The others are printed and counted."""

import io
import pickle
import shutil

import numpy as np
import pytest
import scipy.io
import toys
from PIL import ExifTags, Image

import depthcues_jax as dc
import tfds_builders
from benchmarks import cue_data
from depthcues_jax import data, job_data
from depthcues_jax.settings import Settings
from depthcues_jax.tasks import CUE_NAMES, TASKS
from tfds_builders.pickles import load_pickle

TEXTURE_TEST = "texturegrad_v1/test_data.pkl"  # 9 instances in 5 images.


@pytest.fixture
def config(config, own_data_dir):
  return config | {"data_dir": own_data_dir}


def verify_job(config, tasks, **fields):
  settings = Settings.from_config(config | fields | {"backbone": "toy"})
  job_data.verify_splits(job_data.open_builders(tasks, settings)[0], settings)


def load_anomalies(config, tasks, **fields):
  """Those of the first task."""
  settings = Settings.from_config(config | fields | {"backbone": "toy"})
  splits, _ = job_data.load_splits(tasks, settings, tasks, lambda _: None)
  return data.get_anomalies(splits[tasks[0]].values())


def assert_refused(config, tasks, message, **fields):
  """By the dry run, while the records are built, and when they come from the cache."""
  for function in (verify_job, load_anomalies, load_anomalies):
    with pytest.raises(dc.InputError, match=message):
      function(config, tasks, **fields)


def update_entries(path, get_changes, count=None):
  """Changes the first `count` entries of a pickle, or all."""
  entries = toys.read_pickle(path)
  entries[:count] = [entry | get_changes(entry) for entry in entries[:count]]
  toys.write_pickle(path, entries)


def create_mask(entry, value, scale=(1, 1)):
  return toys.rle(np.full(np.multiply(entry["red_obj_mask"]["size"], scale), value))


def copy_images(data_dir, source_pattern, target_pattern, count):
  for index in range(count):
    shutil.copy(data_dir / source_pattern.format(index), data_dir / target_pattern.format(index))


MASK_ANOMALIES = {
  "empty masks": lambda entry: {"green_obj_mask": create_mask(entry, 0)},
  "masks with another aspect ratio than their image": (
    lambda entry: {"red_obj_mask": create_mask(entry, 1, (2, 3))}
  ),
  "identical red and green masks": lambda entry: {"green_obj_mask": entry["red_obj_mask"]},
}


def test_the_toy_data_has_no_anomalies(data_dir, config, capsys):
  verify_job(config, list(TASKS), data_dir=data_dir, tune_on=CUE_NAMES)
  assert "split of" not in capsys.readouterr().err


def test_the_timing_data_has_no_anomalies(config, tmp_path, monkeypatch, capsys):
  sources = [source._replace(size=(40, 30)) for source in cue_data._SOURCES]
  monkeypatch.setattr(cue_data, "_SOURCES", sources)
  monkeypatch.setattr(cue_data, "_POOL_SIZE", 3)
  verify_job(config, CUE_NAMES, data_dir=cue_data.write_cues(tmp_path / "timing", 0.003))
  assert "split of" not in capsys.readouterr().err


@pytest.mark.parametrize("description", MASK_ANOMALIES)
def test_anomalous_masks_are_counted_up_to_a_quarter_and_then_refused(description, config, capsys):
  path = config["data_dir"] / TEXTURE_TEST
  update_entries(path, MASK_ANOMALIES[description], 2)
  for _ in range(2):  # The second time from the cache.
    assert load_anomalies(config, ["texture_grad"]) == {"test": {description: 2}}
    first_image = toys.read_pickle(path)[0]["fname"]
    assert f"{description}, in 2 of 9 examples: images/{first_image}" in capsys.readouterr().err
  toys.write_data(config["data_dir"])
  update_entries(path, MASK_ANOMALIES[description], 3)
  assert_refused(config, ["texture_grad"], f"test split of .* has {description}, in 3 of 9")


def test_masks_at_another_resolution_and_exif_rotation_are_no_anomaly(config):
  update_entries(
    config["data_dir"] / TEXTURE_TEST, lambda x: {"red_obj_mask": create_mask(x, 1, (3, 3))}
  )
  exif = Image.Exif()
  exif[ExifTags.Base.Orientation] = 6
  for path in config["data_dir"].glob("texturegrad_v1/images/*"):
    Image.open(path).copy().save(path, "JPEG", exif=exif)
  assert load_anomalies(config, ["texture_grad"]) == {}


def test_cached_records_are_checked_without_reading_an_image(config, monkeypatch):
  update_entries(config["data_dir"] / TEXTURE_TEST, MASK_ANOMALIES["empty masks"], 1)
  expected = load_anomalies(config, ["texture_grad"])
  monkeypatch.delattr(tfds_builders.TaskBuilder, "read_image")
  verify_job(config, ["texture_grad"])
  assert load_anomalies(config, ["texture_grad"]) == expected == {"test": {"empty masks": 1}}


def test_the_counts_reach_other_hosts(config):
  update_entries(config["data_dir"] / TEXTURE_TEST, MASK_ANOMALIES["empty masks"], 1)
  task, settings = TASKS["texture_grad"], Settings.from_config(config | {"backbone": "toy"})
  split = data.load_split(task, data.open_builder(task, "test", settings), settings)
  received = load_pickle(io.BytesIO(pickle.dumps(split.to_plain())), "message")
  assert data.Split.from_plain(received, settings).anomalies == {"empty masks": 1}


@pytest.mark.parametrize(
  ("task", "file", "label", "limit"),
  [("texture_grad", TEXTURE_TEST, 1, 8), ("elevation", "elevation_v1/train_data.pkl", [0, 0], 10)],
)
def test_a_constant_label_is_refused_unless_limit_truncates_the_split(
  task, file, label, limit, config
):
  update_entries(config["data_dir"] / file, lambda _: {"label": label})
  assert load_anomalies(config, [task], limit=limit) == {}
  assert_refused(config, [task], "has a constant label", limit=limit + 1)


def test_a_truncated_split_is_refused_only_for_ten_images_or_more(config):
  path = config["data_dir"] / "elevation_v1/train_data.pkl"
  update_entries(path, lambda entry: {"label": np.multiply(entry["label"], 500)})
  description = "targets more than 10 image sides from the image, as if in pixels"
  assert load_anomalies(config, ["elevation"], limit=9) == {"train": {description: 9}}
  assert_refused(config, ["elevation"], f"{description}, in 10 of 10", limit=10)


def test_the_dry_run_and_the_run_refuse_before_any_forward_pass(config, passes):
  update_entries(config["data_dir"] / TEXTURE_TEST, MASK_ANOMALIES["empty masks"])
  for function in (dc.check, dc.evaluate):
    with pytest.raises(dc.InputError, match=r"empty masks, in 9 of 9 .* download them again"):
      function(toys.backbone(), tasks="size,texture_grad", **config)
  assert not passes


def test_the_dry_run_refuses_overlapping_splits(config):
  patterns = "elevation_v1/images/train{}.png", "elevation_v1/images/test{}.png"
  copy_images(config["data_dir"], *patterns, 5)
  with pytest.raises(dc.InputError, match="copies of training images, in 5 of 5"):
    dc.check(toys.backbone(), tasks="elevation", **config)


def test_a_result_records_the_counts_outside_its_identity(config):
  update_entries(config["data_dir"] / TEXTURE_TEST, MASK_ANOMALIES["empty masks"], 1)
  (result,) = dc.evaluate("chance", tasks="texture_grad", **config)["results"]
  assert result["anomalies"] == {"test": {"empty masks": 1}}
  assert "empty masks" not in str(result["settings"])


def test_test_images_that_are_training_images_are_counted_and_then_refused(config):
  patterns = "elevation_v1/images/train{}.png", "elevation_v1/images/test{}.png"
  copy_images(config["data_dir"], *patterns, 1)
  assert load_anomalies(config, ["elevation"]) == {"test": {"copies of training images": 1}}
  copy_images(config["data_dir"], *patterns, 2)
  assert_refused(config, ["elevation"], "test split .* copies of training images, in 2 of 5")


@pytest.mark.parametrize(
  ("source", "target", "expected"),
  [
    ("train", "val", {"val": {"copies of training images": 3}}),
    ("val", "test", {"test": {"copies of validation images": 3}}),
  ],
)
def test_overlap_with_the_validation_split_is_only_counted(source, target, expected, config):
  patterns = (f"elevation_v1/images/{split}{{}}.png" for split in (source, target))
  copy_images(config["data_dir"], *patterns, 3)
  assert load_anomalies(config, ["elevation"]) == expected


def test_test_images_that_are_fine_tuned_on_are_counted_and_then_refused(config):
  patterns = "texturegrad_v1/images/train{}.png", "elevation_v1/images/test{}.png"
  copy_images(config["data_dir"], *patterns, 1)
  actual = load_anomalies(config, ["elevation"], tune_on="size,texture_grad,elevation")
  assert actual == {"test": {"copies of fine-tuning images": 1}}
  copy_images(config["data_dir"], *patterns, 5)
  message = "copies of fine-tuning images, in 5 of 5 .* tune_on: texture_grad"
  assert_refused(config, ["elevation"], message, tune_on="size,texture_grad")
  assert load_anomalies(config, ["elevation", "texture_grad"], tune_on="size") == {}


def test_a_placeholder_in_place_of_many_photos_is_refused(config):
  copy_images(
    config["data_dir"], "size_v2/images_indoor/val0.png", "elevation_v1/images/test{}.png", 4
  )
  assert_refused(config, ["elevation"], "repeated on a copy of the image, in 3 of 5")


def test_one_copy_of_a_photo_for_each_instance_is_no_anomaly(config):
  path = config["data_dir"] / TEXTURE_TEST
  entries = toys.read_pickle(path)
  for index, entry in enumerate(entries):
    shutil.copy(path.parent / "images" / entry["fname"], path.parent / f"images/{index}.png")
  toys.write_pickle(path, [x | {"fname": f"{index}.png"} for index, x in enumerate(entries)])
  assert load_anomalies(config, ["texture_grad"]) == {}


def test_a_builder_adds_its_own_anomalies_from_the_image_sizes(config, monkeypatch):
  def find_anomalies(builder, split, image_sizes):
    images = builder.instances_by_image(split)
    assert image_sizes == {x: Image.open(builder.folder.path / x).size[::-1] for x in images}
    return {"tilted horizons": [2] if split == "train" else []}

  monkeypatch.setattr(tfds_builders.Elevation, "find_anomalies", find_anomalies)
  for _ in range(2):
    assert load_anomalies(config, ["elevation"]) == {"train": {"tilted horizons": 1}}


@pytest.mark.parametrize(
  ("get_changes", "description"),
  [
    (lambda entry: {"x_B": entry["x_B"] + 70}, "points outside their image"),
    (lambda _: {"y_A": -5}, "points outside their image"),
    (lambda x: {"y_B": x["y_A"], "x_B": x["x_A"]}, "identical points A and B"),
  ],
)
def test_anomalous_points_are_counted_and_then_refused(
  get_changes, description, config, own_depth_dir
):
  path = own_depth_dir / "diw/train_data.pkl"
  update_entries(path, get_changes, 2)
  assert load_anomalies(config, ["diw"], data_dir=own_depth_dir) == {"train": {description: 2}}
  update_entries(path, get_changes)
  assert_refused(config, ["diw"], f"{description}, in 33 of 33", data_dir=own_depth_dir)


def test_points_refer_to_their_stated_frame(config, own_depth_dir):
  def write_pairs(width_scale, height_scale):
    lines = []
    for index, path in enumerate(sorted(own_depth_dir.glob("diw/DIW_test/*"))):
      width, height = np.multiply(Image.open(path).size, (width_scale, height_scale))
      lines.append(
        f"{path.name}\n0,0,{height + 1},{width + 1},{'<>'[index % 2]},{width},{height}\n"
      )
    (own_depth_dir / "diw/DIW_test.csv").write_text("".join(lines))

  for path in own_depth_dir.glob("diw/*.pkl"):
    path.unlink()
  write_pairs(4, 4)  # Both points are one pixel outside.
  assert load_anomalies(config, ["diw"], data_dir=own_depth_dir) == {}
  write_pairs(4, 3)
  assert_refused(config, ["diw"], "stated width and height have another", data_dir=own_depth_dir)


@pytest.mark.parametrize(
  ("transform", "description"),
  [
    (lambda depth: 0 * depth, "empty"),
    (lambda depth: np.nan * depth, "empty"),
    (lambda depth: 1000 * depth, "millimetres"),
    (lambda depth: 3.0 * (depth > 0), "constant depth"),
    (lambda depth: depth / depth.max(), "normalised"),
    (lambda depth: 1 / np.maximum(depth, 0.5), "inverse"),
  ],
)
def test_implausible_depth_is_refused(transform, description, config, own_depth_dir):
  path = own_depth_dir / "nyuv2/nyuv2_test.pkl"
  content = toys.read_pickle(path)
  toys.write_pickle(path, content | {"depths": transform(content["depths"])})
  task = TASKS["nyuv2"]
  settings = Settings.from_config(config | {"backbone": "toy", "data_dir": own_depth_dir})
  with pytest.raises(dc.InputError, match=f"{description}.* in 3 of 3 examples"):
    data.load_split(task, data.open_builder(task, "test", settings), settings, images=False)


def test_one_empty_depth_map_is_counted(config, own_depth_dir):
  path = own_depth_dir / "nyu_geonet/room_03.mat"
  scipy.io.savemat(path, {"img": scipy.io.loadmat(path)["img"], "depth": np.zeros((480, 640))})
  actual = load_anomalies(config, ["nyuv2"], data_dir=own_depth_dir)
  assert actual == {"train": {"depth maps that are empty, or beyond 10 m as if in millimetres": 1}}
