import collections
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import toys
from PIL import Image
from pycocotools import mask as coco
from toys import read_pickle, write_pickle

import tfds_builders
from depthcues_jax.tasks import CUES
from tfds_builders import builder as base
from tfds_builders.errors import InputError, ManualDownloadError
from tfds_builders.masks import Mask
from tfds_builders.pickles import load_pickle


@pytest.fixture
def build(tmp_path):
  def build(kind, source, **options):
    builder = kind(source_dir=source, data_dir=tmp_path / "records", **options)
    builder.prepare()
    return builder

  return build


def zip_cue(data_dir, folder, archive, top):
  archive.parent.mkdir(exist_ok=True)
  with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
    file.writestr("__MACOSX/._train_data.pkl", "junk")
    for path in (data_dir / folder).rglob("*.*"):
      file.write(path, f"{top}{path.relative_to(data_dir / folder)}")
  return archive.parent


@pytest.mark.parametrize("cue", CUES, ids=lambda cue: cue.name)
def test_a_record_is_an_image_with_all_its_instances(cue, data_dir, build, monkeypatch):
  monkeypatch.setattr(base, "_SHARD_BYTES", 3000)
  builder = build(cue.builder, data_dir)
  records = list(builder.as_data_source("train"))
  assert builder.info.splits["train"].num_shards > 1
  assert len(records) == len({record["file"] for record in records}) == toys.IMAGES["train"]
  positions = np.concatenate([record["position"] for record in records])
  assert sorted(positions) == list(range(len(builder.instances["train"])))
  for record, expected in zip(records, builder.instances_by_image("train").values(), strict=True):
    assert record["image"] == (data_dir / builder.FOLDER / record["file"].decode()).read_bytes()
    assert record["position"].tolist() == expected
    np.testing.assert_array_equal(record["label"], builder.labels("train")[expected])


def test_size_keeps_annotation_order_and_tells_indoor_from_outdoor(data_dir, build):
  entries = [
    (f"images_{place}/{entry['fname']}", entry)
    for place in ("indoor", "outdoor")
    for entry in read_pickle(data_dir / f"size_v2/test_data_{place}.pkl")
  ]
  for record in build(tfds_builders.Size, data_dir).as_data_source("test"):
    instances = zip(
      record["position"], record["label"], tfds_builders.masks_of(record), strict=True
    )
    for position, label, (red, green) in instances:
      image, entry = entries[position]
      assert (record["file"].decode(), label) == (image, entry["label"])
      np.testing.assert_array_equal(red.decode(), coco.decode(entry["red_obj_mask"]))
      np.testing.assert_array_equal(green.decode(), coco.decode(entry["green_obj_mask"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_vanishing_point_follows_the_header_under_both_protocols(encoding, own_data_dir, build):
  photo = own_data_dir / "perspective_v1/images/ava/test0.jpg"
  Image.new("RGB", (50, 25)).save(photo)
  text = "100 50\r\n0 0 10 10\r\n25.5 0 25.5 9\r\n\r\n"  # They cross at (25.5, 25.5).
  photo.with_suffix(".txt").write_bytes(text.encode(encoding))
  builder = build(tfds_builders.Perspective, own_data_dir)
  np.testing.assert_allclose(builder.labels("test")[0], [-0.25, 0])
  np.testing.assert_allclose(builder.labels("test", released=True)[0], [-0.25, 0])


@pytest.mark.parametrize("top", ["", "size_v2/", "data/size_v2/"])
def test_a_zip_gives_the_same_records(top, data_dir, build, tmp_path):
  zips = zip_cue(data_dir, "size_v2", tmp_path / "zips/size_v2.zip", top)
  zipped, plain = (build(tfds_builders.Size, source) for source in (zips, data_dir))
  assert zipped.instances == plain.instances
  assert zipped.input_digest("val") == plain.input_digest("val")
  assert list(zips.iterdir()) == [zips / "size_v2.zip"]


def test_a_zip_unpacked_one_folder_too_deep_is_found(data_dir, build, tmp_path):
  shutil.copytree(data_dir / "size_v2", tmp_path / "deep/size_v2/size_v2")
  deep, plain = (build(tfds_builders.Size, source) for source in (tmp_path / "deep", data_dir))
  assert deep.input_digest("test") == plain.input_digest("test")


def test_perspective_says_what_to_fetch_and_works_once_it_is_there(own_data_dir, build, tmp_path):
  photos = (own_data_dir / "perspective_v1/images").rename(tmp_path / "photos")
  zips = zip_cue(own_data_dir, "perspective_v1", tmp_path / "zips/perspective.zip", "")
  with pytest.raises(ManualDownloadError, match=r"resolve/main/Data/tmm17\.tar\.xz") as error:
    build(tfds_builders.Perspective, zips)
  assert f"{zips}/perspective_v1/images/ava/" in str(error.value)
  shutil.copytree(photos, zips / "perspective_v1/images")
  assert len(build(tfds_builders.Perspective, zips).as_data_source("val")) == toys.IMAGES["val"]


@pytest.mark.parametrize("seed", range(20))
def test_masks_decode_to_what_pycocotools_encoded(seed):
  rng = np.random.default_rng(seed)
  density = (0, 1, 1e-5, 1e-3, 0.5, 0.99)[seed % 6]
  mask = rng.random(rng.integers(1, 700, 2)) < density
  np.testing.assert_array_equal(Mask.from_annotation(toys.rle(mask)).decode(), mask)


def uncompressed(code):
  flat = np.r_[0, coco.decode(code).ravel("F"), 2]
  return np.diff(np.r_[0, np.flatnonzero(np.diff(flat))])


@pytest.mark.parametrize(
  ("label", "counts"),
  [
    (bool, lambda code: code["counts"].decode()),
    (np.int64, lambda code: code["counts"]),
    (np.bool_, uncompressed),
    (lambda label: np.array([label], np.float32), lambda code: uncompressed(code).tolist()),
  ],
)
def test_python_types_in_the_pickles_do_not_matter(label, counts, own_data_dir, build):
  expected = build(tfds_builders.Occlusion, own_data_dir).instances
  path = own_data_dir / "occlusion_v4/val_data.pkl"
  entries = read_pickle(path)
  for entry in entries:
    code = entry["red_obj_mask"]
    entry["red_obj_mask"] = {"size": np.array(code["size"]), "counts": counts(code)}
    entry.update(label=label(entry["label"]), img_fname=np.str_(entry["img_fname"]), extra={1})
  write_pickle(path, tuple(entries))
  assert build(tfds_builders.Occlusion, own_data_dir).instances == expected


@pytest.mark.parametrize("protocol", range(6))
def test_numpy_data_unpickles_under_every_protocol(protocol):
  value = collections.OrderedDict(
    array=np.arange(6.0).reshape(2, 3).T, scalar=np.float32(2), text=b"\xff", empty=b"", few={1}
  )
  np.testing.assert_equal(load_pickle(io.BytesIO(pickle.dumps(value, protocol)), "file"), value)


def test_numpy_1_pickles_load():
  old = pickle.dumps([np.arange(3), np.int64(4)], 2).replace(b"numpy._core.", b"numpy.core.")
  np.testing.assert_equal(load_pickle(io.BytesIO(old), "file"), [np.arange(3), 4])


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
  class Maker:
    def __reduce__(self):
      return os.mkdir, (str(tmp_path / "made"),)

  with pytest.raises(InputError, match=r"Cannot read file: it refers to posix\.mkdir"):
    load_pickle(io.BytesIO(pickle.dumps([Maker()])), "file")
  assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"label": 2}, "2 bad annotation.*entry 0: the label is 2, not 0 or 1; entry 1"),
    ({"label": np.nan}, "the label is nan"),
    ({"fname": "../../elevation_v1/images/val0.png"}, "leaves the folder images/"),
    ({"fname": "gone.png"}, "lacks 1 of its images: images/gone.png"),
    ({"red_obj_mask": {"size": [9, 9], "counts": [3, 4]}}, r"val\d.png is damaged: its runs"),
    ({"red_obj_mask": {"counts": b"0"}}, "entry 0 has no 'size'"),
    ({"red_obj_mask": {"size": [10**5, 10**5], "counts": b"0"}}, "the limit is"),
  ],
)
def test_bad_annotations_are_counted_and_named(change, message, own_data_dir, build):
  path = own_data_dir / "texturegrad_v1/val_data.pkl"
  entries = read_pickle(path)
  write_pickle(path, [entries[0] | change, entries[1] | change, *entries[2:]])
  with pytest.raises(InputError, match=message):
    build(tfds_builders.TextureGrad, own_data_dir)


@pytest.mark.parametrize(
  ("file", "content", "message"),
  [
    ("images/ava/val0.txt", "9 9\n0 0 .1 .3\n0 1 .2 1.6", "ava/val0.txt are parallel"),
    ("images/ava/val0.txt", "9 9\n0 0 1 1", "ava/val0.txt must hold"),
    ("images/ava/val0.txt", "9 9\n0 0 1 1\n0 1 1 O", "ava/val0.txt must hold"),
    ("train_val_test_split.json", json.dumps({"train": []}), "train split .* is empty"),
    ("train_val_test_split.json", "{", "does not list the photos of 'train'"),
  ],
)
def test_bad_perspective_files_are_named(file, content, message, own_data_dir, build):
  (own_data_dir / "perspective_v1" / file).write_text(content)
  with pytest.raises(InputError, match=message):
    build(tfds_builders.Perspective, own_data_dir)


def test_damaged_images_are_counted_across_shards(own_data_dir, build, monkeypatch):
  monkeypatch.setattr(base, "_SHARD_BYTES", 3000)
  for number in (2, 3, 6, 10):
    (own_data_dir / f"elevation_v1/images/train{number}.png").write_text("<html>")
  with pytest.raises(InputError, match=r"4 damaged file.*train2\.png.*train6\.png .* and 1 more"):
    build(tfds_builders.Elevation, own_data_dir)


@pytest.mark.slow
def test_a_split_of_more_than_a_gigabyte_builds_without_tensorflow(own_data_dir, tmp_path):
  folder = own_data_dir / "elevation_v1"
  noise = np.random.default_rng(0).integers(256, size=(1100, 1100, 3), dtype=np.uint8)
  Image.fromarray(noise).save(folder / "noise.bmp")
  names = [f"large{i}.bmp" for i in range(330)]
  for name in names:
    (folder / "images" / name).hardlink_to(folder / "noise.bmp")
  write_pickle(folder / "train_data.pkl", [{"fname": name, "label": [0, 0]} for name in names])
  script = """
import sys
import tfds_builders
builder = tfds_builders.Elevation(source_dir=sys.argv[1], data_dir=sys.argv[2])
builder.prepare()
assert "tensorflow" not in sys.modules  # Where it is not installed, importing it has failed.
print(int(builder.info.splits["train"].num_bytes), builder.as_data_source("train")[329]["file"])
"""
  command = [sys.executable, "-c", script, own_data_dir, tmp_path / "records"]
  size, last = subprocess.check_output(command, text=True).split()
  shutil.rmtree(tmp_path / "records")
  assert int(size) > 2**30
  assert "large329.bmp" in last
