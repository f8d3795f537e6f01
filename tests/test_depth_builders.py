"""NYUv2 and DIW, in each form that people have them."""

import csv
import io
import shutil

import h5py
import numpy as np
import pytest
import scipy.io
import toys
from PIL import Image
from toys import read_pickle, write_pickle

from tfds_builders import Diw, NyuV2, nyuv2_labelled
from tfds_builders import builder as base
from tfds_builders.errors import InputError, ManualDownloadError


@pytest.fixture
def records(tmp_path):
  def records(kind, source, split):
    builder = kind(source_dir=source, data_dir=tmp_path / "records", splits=[split])
    builder.prepare()
    return list(builder.as_data_source(split))

  return records


def assert_is_frame(record, number):
  pixels, depth = (each[:, 80:560] for each in toys.nyu_frame(number))
  np.testing.assert_array_equal(Image.open(io.BytesIO(record["image"])), pixels)
  assert {0, -1, 10.5} <= set(depth.flat)
  np.testing.assert_array_equal(record["depth"], np.where(np.isin(depth, [-1, 10.5]), 0, depth))


def test_geonet_frames_get_their_colours_back_and_lose_invalid_depth(data_dir, records):
  (val,), train = records(NyuV2, data_dir, "val"), records(NyuV2, data_dir, "train")
  for number, record in enumerate([val, *train]):
    assert_is_frame(record, number)


def test_a_full_geonet_folder_drops_two_bad_files_then_holds_out_every_twentieth(tmp_path):
  (tmp_path / "nyu_geonet").mkdir()
  for name in [*(f"{number:05}.mat" for number in range(21_202)), "._00000.mat", "list.txt"]:
    (tmp_path / "nyu_geonet" / name).touch()
  builder = NyuV2(source_dir=tmp_path, data_dir=tmp_path, splits=["train", "val"])
  train, val = ([int(each.image[11:16]) for each in split] for split in builder.instances.values())
  assert set(range(21_202)) - {*train, *val} == {6_919, 21_181}
  assert val == [*range(0, 6_901, 20), *range(6_921, 21_162, 20), 21_182]


def test_nyus_own_files_give_the_records_of_the_pickle(own_depth_dir, records):
  folder = own_depth_dir / "nyuv2"
  pickled, content = records(NyuV2, own_depth_dir, "test"), read_pickle(folder / "nyuv2_test.pkl")
  (folder / "nyuv2_test.pkl").unlink()
  with h5py.File(folder / "nyu_depth_v2_labeled.mat", "w", userblock_size=512) as file:
    file["images"] = content["images"].transpose(0, 1, 3, 2)
    file["rawDepths"] = content["depths"].transpose(0, 2, 1)
    file["depths"] = np.ones((5, 640, 480), "f")
  with pytest.raises(ManualDownloadError, match=r"horatio\.cs\.nyu\.edu/.*_sup/splits\.mat"):
    records(NyuV2, own_depth_dir, "test")
  scipy.io.savemat(folder / "splits.mat", {"testNdxs": np.uint16([[1], [2], [5]])})
  for each in (pickled, records(NyuV2, own_depth_dir, "test")):
    assert [record["file"] for record in each] == [
      b"nyuv2/nyu_000%d_square.png" % i for i in (1, 2, 5)
    ]
    for record, number in zip(each, (20, 21, 24), strict=True):
      assert_is_frame(record, number)


def test_the_pickle_is_opened_once_and_again_only_if_it_changes(
  own_depth_dir, records, monkeypatch
):
  opened, read = [], nyuv2_labelled._read_pickle
  monkeypatch.setattr(nyuv2_labelled, "_read_pickle", lambda path: opened.append(1) or read(path))
  path = (own_depth_dir / "nyuv2/nyuv2_test.pkl").rename(
    own_depth_dir / "nyuv2/nyuv2_snorm_all.pkl"
  )
  assert [len(records(NyuV2, own_depth_dir, "test")) for _ in range(2)] == [3, 3]
  assert len(opened) == 1
  write_pickle(path, read_pickle(path) | {"test_indices": [3]})
  assert_is_frame(*records(NyuV2, own_depth_dir, "test"), 23)


@pytest.mark.parametrize(
  ("file", "split", "write", "message"),
  [
    ("nyu_geonet/room_00.mat", "val", lambda path: path.write_text("?"), "from .*room_00.mat"),
    (
      "nyu_geonet/room_00.mat",
      "val",
      lambda path: scipy.io.savemat(path, {"img": -np.ones((9, 9, 3)), "depth": np.ones((9, 9))}),
      "not a colour frame of 640 × 480",
    ),
    (
      "nyu_geonet/room_00.mat",
      "val",
      lambda path: scipy.io.savemat(
        path, {"img": np.ones((480, 640, 3)), "depth": np.ones((1, 1))}
      ),
      "room_00.mat has no negative value",
    ),
    ("nyuv2/nyuv2_test.pkl", "test", lambda path: write_pickle(path, {}), "KeyError.'images'"),
    ("nyu_geonet", "train", shutil.rmtree, "data1.zip and data2.zip"),
  ],
)
def test_bad_nyuv2_files_are_named(file, split, write, message, own_depth_dir, records):
  write(own_depth_dir / file)
  with pytest.raises(InputError, match=message):
    records(NyuV2, own_depth_dir, split)


def test_diws_csv_gives_the_points_of_the_pickles_and_says_which_is_farther(own_depth_dir, records):
  entries, both = (
    read_pickle(own_depth_dir / "diw/test_data.pkl"),
    records(Diw, own_depth_dir, "test"),
  )
  (own_depth_dir / "diw/test_data.pkl").unlink()
  for record in both + records(Diw, own_depth_dir, "test"):
    size = Image.open(own_depth_dir / "diw" / record["file"].decode()).size
    for slot, entry in enumerate(entries[position] for position in record["position"]):
      expected = [[entry[f"y_{point}"] - 1, entry[f"x_{point}"] - 1] for point in "AB"]
      assert record["points"][slot].tolist() == expected
      assert record["frame"][slot].tolist() == [*size[::-1]]
      assert record["label"][slot] == (entry["y_A"] < entry["y_B"]) != entry["label"]


def test_every_split_of_the_pickles_is_turned_alike_or_not_at_all(own_depth_dir, tmp_path):
  def turned():
    builder = Diw(source_dir=own_depth_dir, data_dir=tmp_path)
    return builder.farther_label, {
      bool(label != entry["label"])
      for split in builder.instances
      for label, entry in zip(
        builder.labels(split), read_pickle(folder / f"{split}_data.pkl"), strict=True
      )
    }

  folder = own_depth_dir / "diw"
  (folder / "DIW_train_val.csv").unlink()
  assert turned() == (0, {True})
  own = (folder / "DIW_test.csv").read_text()
  (folder / "DIW_test.csv").write_text(own.translate(str.maketrans("<>", "><")))
  assert turned() == (1, {False})
  (folder / "DIW_test.csv").write_text(own.replace("<", ">"))
  assert turned() == (None, {False})
  (folder / "DIW_test.csv").unlink()
  assert turned() == (None, {False})


def open_diw(source, tmp_path):
  return Diw(source_dir=source, data_dir=tmp_path / "records")


@pytest.mark.parametrize("has_pickles", [True, False])
@pytest.mark.parametrize(
  "directory", ["diw/DIW_Annotations", "diw/DIW_Annotations/DIW_Annotations", "DIW_Annotations"]
)
def test_diws_csv_files_are_found_where_their_archive_unpacks(
  directory, has_pickles, own_depth_dir, tmp_path
):
  for path in [] if has_pickles else list(own_depth_dir.glob("diw/*.pkl")):
    path.unlink()
  expected = open_diw(own_depth_dir, tmp_path)
  (own_depth_dir / directory).mkdir(parents=True)
  for path in list(own_depth_dir.glob("diw/*.csv")):
    path.rename(own_depth_dir / directory / path.name)
  actual = open_diw(own_depth_dir, tmp_path)
  assert actual.instances == expected.instances
  assert actual.farther_label == (0 if has_pickles else 1)


def test_diws_csv_files_do_not_replace_an_unreadable_zip_of_pickles(own_depth_dir, tmp_path):
  for path in own_depth_dir.glob("diw/*.pkl"):
    path.unlink()
  (own_depth_dir / "diw.zip").write_bytes(b"PK")
  with pytest.raises(ManualDownloadError, match=r"Cannot open .*diw\.zip"):
    open_diw(own_depth_dir, tmp_path)


def invert_relations(text, count):
  lines = text.splitlines(keepends=True)
  inverted = "".join(lines[: 2 * count]).translate(str.maketrans("<>", "><"))
  return inverted + "".join(lines[2 * count :])


@pytest.mark.parametrize(
  ("edit", "is_known"),
  [
    pytest.param(lambda text: invert_relations(text, 1), True, id="1 of 15 disagrees"),
    pytest.param(lambda text: text.replace(".thumb", ".jpg"), True, id="other suffix"),
    pytest.param(lambda text: invert_relations(text, 5), False, id="5 of 15 disagree"),
    pytest.param(lambda text: text.replace("/test", "/other"), False, id="no common pair"),
    pytest.param(lambda text: "", False, id="empty"),
    pytest.param(None, False, id="absent"),
  ],
)
def test_the_label_convention_is_established_or_is_a_departure(
  edit, is_known, own_depth_dir, tmp_path
):
  path = own_depth_dir / "diw/DIW_test.csv"
  path.write_text(edit(path.read_text())) if edit else path.unlink()
  builder = open_diw(own_depth_dir, tmp_path)
  for split in builder.instances:
    entries = read_pickle(own_depth_dir / f"diw/{split}_data.pkl")
    # In the toy data the higher point is farther. An unknown convention changes no label.
    expected = [x["y_A"] < x["y_B"] if is_known else x["label"] for x in entries]
    np.testing.assert_array_equal(builder.labels(split), expected)
    assert builder.departures(split) == ([] if is_known else ["label convention"])


def test_a_csv_that_names_jpg_files_refers_to_the_thumb_files(own_depth_dir, tmp_path):
  for path in own_depth_dir.glob("diw/*.pkl"):
    path.unlink()
  expected = open_diw(own_depth_dir, tmp_path).instances
  for path in own_depth_dir.glob("diw/*.csv"):
    path.write_text(path.read_text().replace(".thumb", ".jpg"))
  assert open_diw(own_depth_dir, tmp_path).instances == expected
  for path in list(own_depth_dir.glob("diw/*/*.thumb")):
    path.rename(path.with_suffix(".jpg"))
  assert open_diw(own_depth_dir, tmp_path).instances["test"][0].image.endswith(".jpg")


def test_a_csv_that_the_parser_rejects_is_named(own_depth_dir, tmp_path, request):
  previous_limit = csv.field_size_limit(131_072)  # The default, which any library may change.
  request.addfinalizer(lambda: csv.field_size_limit(previous_limit))
  (own_depth_dir / "diw/DIW_test.csv").write_text("x" * 200_000)
  with pytest.raises(InputError, match=r"Cannot read line 1 of .*DIW_test\.csv"):
    open_diw(own_depth_dir, tmp_path)


def test_without_pickles_every_twentieth_image_is_held_out(own_depth_dir, tmp_path):
  for path in own_depth_dir.glob("diw/*.pkl"):
    path.unlink()
  names = [f"{number:02}.thumb" for number in range(45)]
  for name in names:
    (own_depth_dir / "diw/DIW_train_val" / name).touch()
  # As Windows saves it, with folders rewritten, and with each image twice, out of order.
  lines = (f"C:\\diw\\{name},,\r\n1,2,3.0,4,>,5,6.0\r\n\r\n" for name in names[::-1] + names)
  (own_depth_dir / "diw/DIW_train_val.csv").write_bytes("".join(lines).encode("utf-8-sig"))
  builder = Diw(source_dir=own_depth_dir, data_dir=tmp_path)
  assert [len(builder.instances[split]) for split in ("train", "val")] == [84, 6]
  assert set(builder.instances_by_image("val")) == {f"DIW_train_val/{x}" for x in names[::20]}
  assert builder.instances["val"][0][1:] == (1, (), ((0, 1), (2, 3)), (6, 5))
  assert (builder.departures("val"), builder.departures("test")) == (["validation split"], [])


@pytest.mark.parametrize(
  "pair", ["1,2,3,4,=,5,6", "1,2,3,>,5,6", "1,2,3,x,>,5,6", "1,2,3,4.5,>,5,6", "1,2,3,4,>,0,6", ""]
)
def test_a_bad_line_of_diws_csv_is_refused(pair, own_depth_dir, records):
  (own_depth_dir / "diw/DIW_test.csv").write_text(f"./DIW_test/test0.thumb\n{pair}\n")
  with pytest.raises(InputError, match=r"Cannot compare .*DIW_test\.csv"):
    records(Diw, own_depth_dir, "test")
  (own_depth_dir / "diw/test_data.pkl").unlink()
  with pytest.raises(InputError, match=r"1 bad annotation.*test0\.thumb is followed by"):
    records(Diw, own_depth_dir, "test")
  (own_depth_dir / "diw/DIW_train_val.csv").unlink()
  with pytest.raises(ManualDownloadError, match="has no DIW_train_val"):
    records(Diw, own_depth_dir, "val")


def test_diws_pickles_are_found_in_a_zip_and_its_images_are_asked_for(own_depth_dir, records):
  images = (own_depth_dir / "diw/DIW_test").rename(own_depth_dir / "aside")
  shutil.make_archive(own_depth_dir / "DIW_annotations", "zip", own_depth_dir / "diw")
  shutil.rmtree(own_depth_dir / "diw")
  with pytest.raises(ManualDownloadError, match=r"lacks 5 of its images.*depth-in-the-wild"):
    records(Diw, own_depth_dir, "test")
  shutil.copytree(images, own_depth_dir / "diw/DIW_test")
  assert len(records(Diw, own_depth_dir, "test")) == 5


def test_a_huge_split_gets_larger_shards_and_not_more_than_can_be_open(
  data_dir, tmp_path, monkeypatch
):
  monkeypatch.setattr(base, "_SHARD_BYTES", 1)
  monkeypatch.setattr(base, "_MOST_SHARDS", 3)
  builder = Diw(source_dir=data_dir, data_dir=tmp_path, splits=["train"])
  builder.prepare()
  assert builder.info.splits["train"].num_shards == 3
