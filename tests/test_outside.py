"""Exporting questions, and scoring predictions that were made elsewhere."""

import json
import shutil

import numpy as np
import pytest
import toys
from PIL import Image
from pycocotools import mask as coco
from toys import read_csv, read_pickle, write_pickle

import depthcues_jax as dc
from depthcues_jax.summary import print_summary
from depthcues_jax.tasks import CUES, TASKS

FRAMES = {"nyu_0001": 20, "nyu_0002": 21, "nyu_0005": 24}
# What release 0.2.0 recorded for exact maps of those frames, apart from the data's digest.
RELEASED_SETTINGS = {
  "protocol": "standard",
  "split": "test",
  "limit": None,
  "threshold": None,
  "image_size": 448,
  "scale": None,
  "inverse": False,
  "align": False,
  "covers": None,
  "predictions": "12f60acb17a5b930fd04c062",
  "synthetic": False,
}


@pytest.fixture(scope="module")
def folders(data_dir, tmp_path_factory):
  return {"data_dir": data_dir, "cache_dir": tmp_path_factory.mktemp("cache"), "report": False}


@pytest.fixture
def score(folders):
  def score(path, task, **options):
    return dc.score_predictions(path, task=task, name="mine", **folders | options)["results"][0]

  return score


@pytest.fixture
def nyu_maps(tmp_path):
  """Writes a folder of maps, each some function of the true depth of the whole frame."""

  def write(function, suffix=".npy"):
    shutil.rmtree(tmp_path / "maps", ignore_errors=True)
    (tmp_path / "maps").mkdir()
    for name, number in FRAMES.items():
      path, values = tmp_path / f"maps/{name}{suffix}", function(toys.nyu_frame(number)[1])
      Image.fromarray(values).save(path) if suffix == ".png" else np.save(path, values)
    return tmp_path / "maps"

  return write


def test_a_runs_own_files_reproduce_its_numbers_and_its_average(folders, tmp_path):
  run = dc.evaluate(toys.backbone(), epochs=2, seeds=[23, 1], workdir=tmp_path, **folders)
  for cue, expected in zip(CUES, run["results"], strict=True):
    path = tmp_path / "predictions/toy" / cue.name
    report = dc.score_predictions(path, task=cue.name, name="again", workdir=tmp_path, **folders)
    for key in ("mean", "std", "per_seed", "interval", "secondary", "test_examples"):
      assert report["results"][0][key] == pytest.approx(expected[key], rel=1e-6)
    one = dc.score_predictions(path / "seed_1.csv", task=cue.name, name="one", **folders)
    assert one["results"][0]["per_seed"] == {"1": expected["per_seed"]["1"]}
  averages = json.loads((tmp_path / "results.json").read_text())["averages"]
  assert averages == pytest.approx({"toy": run["averages"]["toy"], "again": run["averages"]["toy"]})
  with pytest.raises(dc.InputError, match="already has a texture_grad result for toy"):
    dc.score_predictions(path, task=cue.name, name="toy", workdir=tmp_path, **folders)
  with pytest.raises(dc.InputError, match="again has no size probe"):
    dc.load_probe(tmp_path, "again", "size")


@pytest.fixture(scope="module")
def horizons(data_dir):
  """Answers for elevation, as (id, offset, slope), of which the first two are 0.15 off."""
  labels = np.array(
    [entry["label"] for entry in read_pickle(data_dir / "elevation_v1/test_data.pkl")]
  )
  return [(i, offset - 0.5 + 0.15 * (i < 2), slope) for i, (offset, slope) in enumerate(labels)]


def table(rows):
  return "id,prediction_offset,prediction_slope\n" + "".join(f"{i},{a},{b}\n" for i, a, b in rows)


@pytest.mark.parametrize(
  "save",
  [
    lambda rows: table(rows).encode(),
    lambda rows: table(rows[::-1]).encode(),
    lambda rows: table(rows).replace("\n", "\r\n").encode("utf-8-sig"),
    lambda rows: table(rows).replace(",", ";").replace(".", ",").encode(),
    lambda rows: table(rows).replace(",", "\t").replace("_", " ").upper().encode(),
    lambda rows: table(rows).replace("\n", "\n,,\n\n").replace(",", ", ").encode(),
    lambda rows: f"Modèle 3,,\n\n{table(rows)}".encode("cp1252"),
    lambda rows: table((f"{i}.0", f'"{a:.7E}"', b) for i, a, b in rows).encode(),
  ],
)
def test_a_csv_scores_the_same_however_it_was_saved(save, horizons, score, tmp_path):
  (tmp_path / "a.csv").write_bytes(save(horizons))
  result = score(tmp_path / "a.csv", "elevation")
  assert (result["mean"], result["per_seed"], result["std"]) == (60, {"0": 60}, None)
  assert result["secondary"]["mean_error"] == pytest.approx(0.06, abs=1e-6)


@pytest.mark.parametrize(
  ("save", "message"),
  [
    (lambda rows: table(rows[:1]), r"4 missing id\(s\): 1, 2, 3 and 1 more"),
    (lambda rows: table(rows + rows[3:]), r"2 repeated id\(s\): 3, 4"),
    (lambda rows: table([*rows, (5, 0, 0), ("x", 0, 0)]), r"2 unknown id\(s\): '5', 'x'"),
    (lambda rows: table([*rows[:3], (3, "NaN", 0), (4, 0, "")]), "2 answer.*id 3 has 'NaN'.*id 4"),
    (lambda rows: table([*rows[:4], (4, "inf", 0)]), "1 answer.*not a finite number: id 4"),
    (lambda rows: table(rows).replace(".", ","), "Line 2 .* more cells than the header"),
    (lambda rows: table(rows).replace("_slope", ""), "no header with the columns id and predict"),
    (lambda rows: table(rows).replace("id,", "id,ID,"), "more than one 'id' column"),
    (lambda rows: table(rows).encode("utf-16").decode("latin1"), "CSV in UTF-8"),
    (
      lambda rows: table((f"{i},val{i}.png", a, b) for i, a, b in rows).replace("id", "id,image"),
      "5 row.* for another image: id 0 is images/test0.png, not val0.png",
    ),
  ],
)
def test_a_bad_csv_is_refused_with_the_count_and_the_first_ids(
  save, message, horizons, score, tmp_path
):
  (tmp_path / "a.csv").write_bytes(save(horizons).encode("latin1"))
  with pytest.raises(dc.InputError, match=message):
    score(tmp_path / "a.csv", "elevation", workdir=tmp_path / "work")
  assert not (tmp_path / "work").exists()


def test_unanswered_questions_are_wrong_and_counted(horizons, folders, score, tmp_path, capsys):
  (tmp_path / "a.csv").write_text(table([*horizons[:4], (4, "", "")]))
  options = folders | {"workdir": tmp_path / "work"}
  report = dc.score_predictions(tmp_path / "a.csv", task="elevation", name="mine", **options)
  for result in (
    *report["results"],
    score(tmp_path / "work/predictions/mine/elevation", "elevation"),
  ):
    assert (result["mean"], result["unanswered"]) == (40, 1)
    assert result["secondary"]["mean_error"] == pytest.approx(0.3 / 4)
  assert dc.leaderboard(tmp_path / "work")[0]["task"] == "elevation"
  print_summary(report)
  assert "1 of 5 questions are unanswered" in capsys.readouterr().out


@pytest.mark.parametrize(("task", "all_wrong"), [("occlusion", 0), ("diw", 100)])
def test_an_unanswered_choice_is_wrong_for_either_label(task, all_wrong, folders, score, tmp_path):
  rows = read_csv(dc.export_questions(tmp_path / "out", task=task, split="train", **folders))
  assert {row["label"] for row in rows[1:]} == {"0", "1"}
  empty_rows = "".join(f"{row['id']},\n" for row in rows[1:])
  (tmp_path / "a.csv").write_text(f"id,prediction\n0,{1 - int(rows[0]['label'])}\n{empty_rows}")
  for path in (tmp_path / "a.csv", tmp_path / "work/predictions/mine" / task):
    result = score(path, task, split="train", workdir=tmp_path / "work")
    assert (result["mean"], result["unanswered"]) == (all_wrong, len(rows) - 1)


@pytest.mark.parametrize("task", ["elevation", "perspective"])
def test_answers_in_pixels_are_refused_until_they_are_declared(task, folders, score, tmp_path):
  questions = dc.export_questions(tmp_path / "out", task=task, split="train", **folders)
  entries = read_pickle(folders["data_dir"] / "elevation_v1/train_data.pkl")
  lines = [f"id,{','.join(TASKS[task].answer.answer_columns)}"]
  for row, entry in zip(read_csv(questions), entries, strict=True):
    photo = folders["data_dir"] / f"{task}_v1" / row["image"]
    if task == "elevation":
      first, second = np.multiply(entry["label"], Image.open(photo).height)
    else:
      first, second = photo.with_suffix(".txt").read_text().split()[-2:]
    lines.append(f"{row['id']},{first},{second}")
  (tmp_path / "a.csv").write_text("\n".join(lines))
  with pytest.raises(dc.InputError, match="Set coordinates=pixels"):
    score(tmp_path / "a.csv", task, split="train")
  result = score(tmp_path / "a.csv", task, split="train", coordinates="pixels")
  assert result["secondary"]["mean_error"] < 1e-6


def test_exported_questions_can_be_answered_and_scored(folders, score, tmp_path):
  path = dc.export_questions(tmp_path / "out", task="texture_grad", split="val", **folders)
  entries = read_pickle(folders["data_dir"] / "texturegrad_v1/val_data.pkl")
  for row, entry in zip(read_csv(path), entries, strict=True):
    original = folders["data_dir"] / "texturegrad_v1/images" / entry["fname"]
    assert (path.parent / row["image"]).read_bytes() == original.read_bytes()
    assert (row["label"], row["prediction"]) == (str(entry["label"]), "")
    for colour in ("red", "green"):
      mask = Image.open(path.parent / row[f"{colour}_mask"])
      np.testing.assert_array_equal(mask, 255 * coco.decode(entry[f"{colour}_obj_mask"]))

  blank = path.read_text()
  path.write_text(blank.replace(",1,\n", ",1,TRUE\n").replace(",0,\n", ",0,0\n"))
  result = score(path, "texture_grad", split="val")
  assert (result["mean"], result["departures"]) == (100, ["split sizes", "split"])
  path.write_text(blank.replace(",\n", ",0.7\n"))  # A probability, or a logit?
  with pytest.raises(dc.InputError, match=r"not 0 or 1: id 0 has '0\.7'"):
    score(path, "texture_grad", split="val")
  with pytest.raises(dc.InputError, match="is not empty"):
    dc.export_questions(path.parent, task="size", **folders)


def test_exported_test_questions_have_points_but_no_labels_or_exif_turn(
  own_depth_dir, folders, tmp_path
):
  photo, exif = own_depth_dir / "diw/DIW_test/test0.thumb", Image.Exif()
  exif[0x0112] = 6
  Image.open(photo).copy().save(photo, "JPEG", exif=exif)
  path = dc.export_questions(tmp_path / "out", task="diw", **folders | {"data_dir": own_depth_dir})
  entries = read_pickle(own_depth_dir / "diw/test_data.pkl")
  for number, (row, entry) in enumerate(zip(read_csv(path), entries, strict=True)):
    points = {key.lower(): str(entry[key] - 1) for key in ("y_A", "x_A", "y_B", "x_B")}
    image = f"DIW_test/{entry['img_path']}"
    assert row == {"id": str(number), "image": image, **points, "prediction": ""}
  exported = Image.open(path.parent / "DIW_test/test0.thumb")
  assert (exported.size, dict(exported.getexif())) == (Image.open(photo).size, {})


def test_exported_frames_are_the_central_squares(folders, tmp_path):
  path = dc.export_questions(tmp_path, task="nyuv2", **folders)
  for row, (name, number) in zip(read_csv(path), FRAMES.items(), strict=True):
    assert row["image"] == f"nyuv2/{name}_square.png"
    expected = toys.nyu_frame(number)[0][:, 80:560]
    np.testing.assert_array_equal(Image.open(tmp_path / row["image"]), expected)


@pytest.mark.parametrize(
  ("function", "options", "delta1", "rmse"),
  [
    (lambda d: d, {}, 100, 0),
    (lambda d: d[None, :, :, None].astype(float), {}, 100, 0),
    (lambda d: 0 * d, {}, 0, None),
    (lambda d: d / 2, {}, 0, None),
    (lambda d: d / 10, {"scale": 0.1}, 100, 0),
    (lambda d: d / 10 - 3, {"align": True}, 100, 0),
    (lambda d: 1 / d.clip(0.1), {"inverse": True}, 100, 0),
    (lambda d: 7 / d.clip(0.1) + 2, {"inverse": True, "align": True}, 100, 0),
    (lambda d: 0 * d, {"inverse": True}, 0, None),
    (lambda d: np.where(d > 0, d, np.inf), {}, 100, 0),
    (lambda d: np.where(d > 0, d / 10 - 3, np.nan), {"align": True}, 100, 0),
    (lambda d: np.pad(d[:, 80:560], [(0, 0), (80, 80)], constant_values=np.nan), {}, 100, 0),
  ],
)
def test_known_depth_maps_get_their_scores(function, options, delta1, rmse, nyu_maps, score):
  result = score(nyu_maps(function), "nyuv2", **options)
  assert result["mean"] == delta1
  assert rmse is None or result["secondary"]["rmse"] == pytest.approx(rmse, abs=1e-5)
  assert result["settings"].items() >= ({"inverse": False, "align": False} | options).items()
  assert ("alignment" in result["departures"]) == ("align" in options)


@pytest.mark.parametrize(
  ("covers", "columns"), [("square", slice(80, 560)), ("frame", slice(None))]
)
def test_a_maps_name_and_shape_must_agree_on_what_it_covers(covers, columns, nyu_maps, score):
  right, wrong = ("_square.npy", ".npy")[:: 1 if covers == "square" else -1]
  assert score(nyu_maps(lambda depth: depth[:, columns], right), "nyuv2")["mean"] == 100
  maps = nyu_maps(lambda depth: depth[:, columns], wrong)
  with pytest.raises(dc.InputError, match=r"3 bad map.* × 480, but named for a .*set covers"):
    score(maps, "nyuv2")
  assert score(maps, "nyuv2", covers=covers)["mean"] == 100


@pytest.mark.parametrize(
  ("covers", "crop"), [("eigen", np.s_[45:471, 41:601]), ("12:468,16:624", np.s_[12:468, 16:624])]
)
def test_cropped_maps_need_covers_and_are_scored_within_the_crop(covers, crop, nyu_maps, score):
  maps = nyu_maps(lambda depth: depth[crop])
  with pytest.raises(dc.InputError, match=f"3 bad map.*set covers={covers} "):
    score(maps, "nyuv2")
  result = score(maps, "nyuv2", covers=covers)
  assert (result["mean"], result["secondary"]["rmse"]) == (100, 0)
  assert result["settings"]["crop"] == [crop[0].start, crop[0].stop, 80, 560]
  assert "crop" in result["departures"]


@pytest.mark.parametrize(
  ("convert", "fix", "options"),
  [
    (lambda d: 1000 * d, "Set scale=1000 ", {"scale": 1000}),
    (lambda d: -d, "Set scale=-1 ", {"scale": -1}),
    (lambda d: 1 / d.clip(0.1), "Set inverse", {"inverse": True}),
  ],
)
def test_implausible_maps_are_refused_unless_fixed_or_allowed(
  convert, fix, options, nyu_maps, score, tmp_path
):
  maps = nyu_maps(convert)
  with pytest.raises(dc.InputError, match=f"{fix}.*set allow_implausible"):
    score(maps, "nyuv2", workdir=tmp_path / "work")
  assert not (tmp_path / "work").exists()
  fixed, allowed = score(maps, "nyuv2", **options), score(maps, "nyuv2", allow_implausible=True)
  assert (fixed["mean"], fixed["warnings"], allowed["mean"]) == (100, [], 0)
  assert fix in allowed["warnings"][0]


def test_a_transposed_frame_needs_transpose(nyu_maps, score):
  maps = nyu_maps(np.transpose)
  with pytest.raises(dc.InputError, match="set transpose"):
    score(maps, "nyuv2")
  assert score(maps, "nyuv2", transpose=True)["mean"] == 100


def test_infinite_depth_on_scored_pixels_is_wrong_and_far(own_depth_dir, score, tmp_path):
  depth = np.linspace(2, 4, 480, dtype="f")[:, None].repeat(640, 1)
  depth[:120] = 5
  frame = {"images": np.zeros((1, 3, 480, 640), np.uint8), "depths": depth[None]}
  write_pickle(own_depth_dir / "nyuv2/nyuv2_test.pkl", frame | {"test_indices": [0]})
  np.save(tmp_path / "nyu_0001.npy", np.where(depth == 5, np.inf, depth))
  for align, far in ((False, 1000), (True, 10)):
    result = score(tmp_path, "nyuv2", data_dir=own_depth_dir, align=align)
    assert result["mean"] == 75
    assert result["secondary"]["abs_rel"] == pytest.approx((far - 5) / 5 / 4, rel=1e-5)


def test_a_result_without_abs_rel_is_reused_and_reported(nyu_maps, score, tmp_path):
  maps, file = nyu_maps(lambda depth: depth), tmp_path / "work/results.json"
  result = score(maps, "nyuv2", workdir=file.parent)
  assert result["settings"] == RELEASED_SETTINGS | {"data": result["settings"]["data"]}
  content = json.loads(file.read_text())
  (stored,) = content["results"]
  del stored["secondary"]["abs_rel"], stored["unanswered"], stored["warnings"]
  file.write_text(json.dumps(content))
  score(maps, "nyuv2", workdir=file.parent)
  assert json.loads(file.read_text()) == content
  assert dc.leaderboard(file.parent)[0]["task"] == "nyuv2"
  print_summary(content | {"skipped": {}})


def test_alignment_does_not_hide_inverse_depth(nyu_maps, score):
  with pytest.raises(dc.InputError, match=r"near and far swapped\. Set inverse"):
    score(nyu_maps(lambda depth: 1 / depth.clip(0.1)), "nyuv2", align=True)
  with pytest.raises(dc.InputError, match="Leave inverse out"):
    score(nyu_maps(lambda depth: depth), "nyuv2", align=True, inverse=True)


def test_a_png_needs_its_scale(nyu_maps, score):
  maps = nyu_maps(lambda d: np.round(1000 * d.clip(0)).astype(np.uint16), ".png")
  assert score(maps, "nyuv2", scale=1000)["secondary"]["rmse"] < 5e-4
  with pytest.raises(dc.InputError, match=r"3 bad map\(s\): nyu_0001.png holds whole numbers"):
    score(maps, "nyuv2")


@pytest.mark.parametrize(
  ("columns", "size"), [((0, 640), (320, 240)), ((0, 640), (686, 518)), ((80, 560), (100, 100))]
)
def test_maps_of_other_sizes_are_resized_to_the_central_square(
  columns, size, own_depth_dir, score, tmp_path
):
  slope = np.add.outer(np.arange(480) / 200, np.arange(640) / 100).astype("f") + 1
  frame = {"images": np.zeros((1, 3, 480, 640), np.uint8), "depths": slope[None]}
  write_pickle(own_depth_dir / "nyuv2/nyuv2_test.pkl", frame | {"test_indices": [0]})
  resized = Image.fromarray(slope[:, slice(*columns)]).resize(size, Image.Resampling.BILINEAR)
  np.save(tmp_path / ("nyu_0001_square.png.npy" if columns[0] else "nyu_0001.npy"), resized)
  # Nearest sampling leaves the target half a pixel behind on each axis, or 7 mm of this slope.
  assert score(tmp_path, "nyuv2", data_dir=own_depth_dir)["secondary"]["rmse"] < 0.01
  eigen = Image.fromarray(slope[45:471, 41:601]).resize(size, Image.Resampling.BILINEAR)
  np.save(next(tmp_path.glob("*.npy")), eigen)
  result = score(tmp_path, "nyuv2", data_dir=own_depth_dir, covers="eigen")
  assert result["secondary"]["rmse"] < 0.01


def test_rmse_is_a_mean_of_roots_and_an_image_without_depth_counts_as_zero(
  own_depth_dir, score, tmp_path, monkeypatch
):
  monkeypatch.setattr("depthcues_jax.data_checks._MAX_SHARE", 1)  # Constant maps are refused.
  shutil.rmtree(own_depth_dir / "nyu_geonet")  # Scoring needs only the test set.
  depths = np.array([2, 2, 0], "f")[:, None, None] * np.ones((480, 640), "f")
  frames = {"images": np.zeros((3, 3, 480, 640), np.uint8), "depths": depths}
  write_pickle(own_depth_dir / "nyuv2/nyuv2_test.pkl", frames | {"test_indices": [0, 1, 2]})
  for number, metres in enumerate([2.25, 5, 1], start=1):
    np.save(tmp_path / f"nyu_000{number}.npy", np.full((3, 4), metres, "f"))
  result = score(tmp_path, "nyuv2", data_dir=own_depth_dir)
  assert (result["mean"], result["secondary"]["rmse"]) == pytest.approx((100 / 3, 3.25 / 3))
  aligned = score(tmp_path, "nyuv2", data_dir=own_depth_dir, align=True)
  assert (aligned["mean"], aligned["secondary"]["rmse"]) == pytest.approx((200 / 3, 0))


@pytest.mark.parametrize(
  ("file", "write", "message"),
  [
    ("nyu_0002.npy", lambda path: path.unlink(), r"1 missing map\(s\): nyu_0002"),
    ("nyu_0002.png", lambda path: path.touch(), r"1 repeated map\(s\): nyu_0002"),
    ("nyu_0003.npy", lambda path: path.touch(), r"1 unknown map\(s\): 'nyu_0003'"),
    (
      "nyu_0002.npy",
      lambda path: np.save(path, np.full((3, 4), np.nan)),
      "1 bad.*0002.npy has NaN",
    ),
    ("nyu_0002.npy", lambda path: np.save(path, np.ones((4, 4, 3))), r"shape \(4, 4, 3\)"),
    (
      "nyu_0002.npy",
      lambda path: np.save(path, np.ones((640, 480))),
      "480 × 640, but named for a frame",
    ),
    ("nyu_0002.npy", lambda path: np.save(path, np.array([{}])), "0002.npy cannot be read"),
    ("nyu_0002.npy", lambda path: path.write_bytes(b"PK\3\4"), "0002.npy cannot be read"),
    ("nyu_0002.npy", lambda path: path.write_bytes(b""), "0002.npy cannot be read"),
    ("nyu_0002.npy", lambda path: np.save(path, np.full((3, 4), 1e30)), "errors overflow"),
  ],
)
def test_bad_maps_are_counted_and_named(file, write, message, nyu_maps, score):
  maps = nyu_maps(lambda depth: depth)
  write(maps / file)
  with pytest.raises(dc.InputError, match=message):
    score(maps, "nyuv2")


@pytest.mark.parametrize(
  ("function", "options", "whdr"),
  [
    (lambda h, w: np.linspace(9, 1, h)[:, None].repeat(w, 1), {}, 0),
    (lambda h, w: np.linspace(9, 1, 100)[:, None].repeat(7, 1), {}, 0),
    (lambda h, w: np.arange(h, dtype=np.uint16)[:, None].repeat(w, 1), {"inverse": True}, 0),
    (lambda h, w: np.linspace(-9, -1, h)[:, None].repeat(w, 1), {"scale": -1}, 0),
    (lambda h, w: np.r_[np.inf, np.linspace(1e30, 1, h - 1)][:, None].repeat(w, 1), {}, 0),
    (lambda h, w: np.full((11, 13), np.inf), {}, 100),
    (lambda h, w: np.full((11, 13), 0.1), {}, 100),
    (lambda h, w: np.full((11, 13), 0.1), {"inverse": True}, 100),
  ],
)
def test_diw_maps_are_judged_by_the_csv_and_ties_are_wrong(
  function, options, whdr, folders, score, tmp_path
):
  for photo in folders["data_dir"].glob("diw/DIW_test/*"):
    np.save(tmp_path / photo.name, function(*Image.open(photo).size[::-1]))
  assert score(tmp_path, "diw", workdir=tmp_path / "work", **options)["mean"] == whdr
  assert score(tmp_path / "work/predictions/mine/diw", "diw")["mean"] == whdr


def test_diw_maps_cover_the_exported_split_and_need_the_csv(
  own_depth_dir, folders, score, tmp_path
):
  options = {"task": "diw", "split": "val", "data_dir": own_depth_dir}
  dc.export_questions(tmp_path / "out", **folders | options)
  for photo in tmp_path.glob("out/DIW_train_val/*"):
    np.save(tmp_path / photo.stem, np.linspace(9, 1, 60)[:, None].repeat(3, 1))
  assert score(tmp_path, **options)["mean"] == 0
  (own_depth_dir / "diw/DIW_test.csv").unlink()
  for path in (tmp_path, tmp_path / "out/questions.csv"):
    with pytest.raises(dc.InputError, match=r"Only DIW's own DIW_test\.csv says"):
      score(path, allow_implausible=True, **options)


def test_a_label_convention_departure_stops_diw_scoring(score, tmp_path, monkeypatch):
  monkeypatch.setattr(TASKS["diw"].builder, "departures", lambda *_: ["unknown label convention"])
  (tmp_path / "a.csv").touch()
  for path in (tmp_path, tmp_path / "a.csv"):
    with pytest.raises(dc.InputError, match="label convention of diw is unknown"):
      score(path, "diw")


@pytest.mark.parametrize(
  ("convert", "fix", "options"),
  [
    (lambda depth: 1 / depth, "Set inverse", {"inverse": True}),
    (lambda depth: depth.T, "Set transpose", {"transpose": True}),
  ],
)
def test_implausible_diw_maps_are_refused_with_their_fix(
  convert, fix, options, folders, score, tmp_path
):
  for photo in folders["data_dir"].glob("diw/DIW_test/*"):
    width, height = Image.open(photo).size
    np.save(tmp_path / photo.name, convert(np.linspace(9, 1, height)[:, None].repeat(width, 1)))
  with pytest.raises(dc.InputError, match=fix):
    score(tmp_path, "diw")
  assert score(tmp_path, "diw", **options)["mean"] == 0


def test_a_failed_export_can_be_run_again(own_depth_dir, folders, tmp_path):
  (own_depth_dir / "diw/DIW_test/test3.thumb").write_text("?")
  with pytest.raises(dc.InputError, match=r"test3\.thumb is not an image"):
    dc.export_questions(tmp_path / "out", task="diw", **folders | {"data_dir": own_depth_dir})
  assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
  ("path", "task", "options", "message"),
  [
    ("gone.csv", "size", {}, "do not exist"),
    (".", "size", {}, "size is scored from a CSV file"),
    ("a.csv", "nyuv2", {}, "from a folder of depth maps"),
    ("a.csv", "diw", {"inverse": True}, "apply to depth maps"),
    (".", "diw", {"align": True}, "takes no align"),
    (".", "nyuv2", {"inverse": "false"}, "takes True or False"),
    (".", "nyuv2", {"covers": "crop"}, "Valid choices: frame, square"),
    (".", "nyuv2", {"covers": "0:481,0:640"}, "must lie within 0:480,0:640"),
    (".", "nyuv2", {"covers": "0:480,0:80"}, "overlap columns 80:560"),
    (".", "nyuv2", {"allow_implausible": "no"}, "takes True or False"),
    ("a.csv", "size", {"coordinates": "pixels"}, "takes no coordinates"),
    ("a.csv", "perspective", {"coordinates": "pixel"}, "Did you mean 'pixels'"),
    (".", "nyuv2", {"scale": 0}, "scale got 0, but takes a number above 0"),
    (".", "nyuv2", {"split": "tset"}, "Did you mean 'test'"),
  ],
)
def test_predictions_that_do_not_suit_the_task_are_refused(
  path, task, options, message, score, tmp_path
):
  (tmp_path / "a.csv").touch()
  with pytest.raises(dc.InputError, match=message):
    score(tmp_path / path, task, **options)
