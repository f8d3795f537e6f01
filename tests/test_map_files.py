"""Finding, reading and sampling depth map files."""

import contextlib
import io
import pathlib
import random
import struct
import tracemalloc
import zipfile
import zlib

import cv2
import numpy as np
import pytest
from PIL import EpsImagePlugin, Image

from depthcues_jax.outside.map_files import BadMapError, read_map
from depthcues_jax.outside.map_names import find_maps
from depthcues_jax.outside.map_sampling import interpolate
from depthcues_jax.outside.seed_paths import find_seed_paths
from depthcues_jax.tasks import TASKS
from tfds_builders.errors import InputError

DEPTH = np.arange(1, 13, dtype="f").reshape(3, 4) / 3
FRAMES = [f"nyuv2/nyu_{number:04}_square.png" for number in (1, 2, 9)]


def write_exr(path, **channels):
  exr = pytest.importorskip("OpenEXR")
  exr.File({"type": exr.scanlineimage}, channels).write(str(path))


WRITERS = [
  ("a.npy", lambda path: np.save(path, np.asfortranarray(DEPTH[None], ">f8"))),
  ("a.npz", lambda path: np.savez(path, DEPTH)),
  ("a.npz", lambda path: np.savez_compressed(path, focal=[500], depth=DEPTH)),
  ("a.tif", lambda path: cv2.imwrite(str(path), DEPTH)),
  ("a.TIFF", lambda path: Image.fromarray(DEPTH).save(path)),
  ("a.pfm", lambda path: cv2.imwrite(str(path), DEPTH)),
  ("a.pfm", lambda path: path.write_bytes(b"Pf\n4 3\n1\n" + DEPTH[::-1].astype(">f").tobytes())),
  ("a.exr", lambda path: write_exr(path, Y=DEPTH)),
]


def create_files(directory, names):
  """A name that ends with a slash is a directory."""
  for name in names:
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (directory / name).mkdir() if name.endswith("/") else (directory / name).touch()


def encode_npy_header(shape, dtype="<f4"):
  header = {"descr": dtype, "fortran_order": False, "shape": shape}
  np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
  return file.getvalue()


def encode_npz(content, method=zipfile.ZIP_DEFLATED):
  with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
    archive.writestr("depth.npy", content)
  return file.getvalue()


def encode_png_header(side):
  chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 16, 0, 0, 0, 0), b"IDAT"]
  body = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
  return b"\x89PNG\r\n\x1a\n" + b"".join(body)


@pytest.mark.parametrize(("name", "write"), WRITERS)
def test_every_format_gives_the_stored_values(name, write, tmp_path):
  write(tmp_path / name)
  np.testing.assert_array_equal(read_map(tmp_path / name), DEPTH)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "write"), WRITERS)
def test_corrupted_files_give_a_map_or_a_bad_map_error(name, write, tmp_path):
  write(path := tmp_path / name)
  rng, original = random.Random(0), path.read_bytes()
  for _ in range(60):
    start = rng.randrange(len(original))
    tail = rng.choice([b"", rng.randbytes(1) + original[start + 1 :]])
    path.write_bytes(original[:start] + tail)
    with contextlib.suppress(BadMapError):
      assert read_map(path).ndim == 2


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
  ("name", "encode", "message"),
  [
    ("a.npy", lambda: encode_npy_header((10**5, 10**5)), "exceeds the limit"),
    ("a.npy", lambda: encode_npy_header((3, 4), "<U99999999"), "U99999999 of shape"),
    ("a.npy", lambda: encode_npy_header((-3, -4)), r"of shape \(-3, -4\)"),
    ("a.npz", lambda: encode_npz(encode_npy_header((10**5, 10**5))), "exceeds the limit"),
    ("a.npz", lambda: encode_npz(b"\x93NUMPY\2\0\xff\xff\xff\x7f" + bytes(10**7)), "cannot be"),
    ("a.npz", lambda: encode_npz(b"", zipfile.ZIP_BZIP2), "other than deflate"),
    ("a.png", lambda: encode_png_header(10_000), "exceeds the limit"),
    ("a.pfm", lambda: b"Pf\n10000 10000\n-1\n", "exceeds the limit"),
  ],
)
def test_oversized_maps_are_refused_before_they_are_allocated(name, encode, message, tmp_path):
  (tmp_path / name).write_bytes(encode())
  Image.init()  # Imports the decoders, which would count towards the peak.
  tracemalloc.start()
  try:
    with pytest.raises(BadMapError, match=message):
      read_map(tmp_path / name)
    _, peak_bytes = tracemalloc.get_traced_memory()
  finally:
    tracemalloc.stop()
  assert peak_bytes < 2**21


@pytest.mark.parametrize(
  ("name", "write", "message"),
  [
    ("a.npz", lambda path: np.savez(path, a=DEPTH, b=DEPTH), "2 arrays, of which none is named"),
    ("a.tif", lambda path: cv2.imwritemulti(str(path), [DEPTH, DEPTH]), "more than one image"),
    ("a.png", lambda path: Image.new("L", (4, 3)).save(path), "8-bit"),
    ("a.exr", lambda path: write_exr(path, R=DEPTH, G=DEPTH), "single channel"),
  ],
)
def test_files_that_are_not_one_map_are_refused(name, write, message, tmp_path):
  write(tmp_path / name)
  with pytest.raises(BadMapError, match=message):
    read_map(tmp_path / name)


def test_readers_run_no_code(tmp_path, monkeypatch):
  marker = tmp_path / "marker"

  class CreatesMarker:
    def __reduce__(self):
      return pathlib.Path.touch, (marker,)

  monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_, **__: marker.touch())
  np.save(tmp_path / "a.npy", np.full((3, 4), CreatesMarker()))
  np.savez(tmp_path / "a.npz", np.full((3, 4), CreatesMarker()))
  Image.new("L", (4, 3)).save(tmp_path / "a.png", "EPS")
  for name in ("a.npy", "a.npz", "a.png"):
    with pytest.raises(BadMapError, match="cannot be read"):
      read_map(tmp_path / name)
  assert not marker.exists()


@pytest.mark.parametrize(
  ("pattern", "offset"),
  [
    ("rgb_{:05}.npy", -1),
    ("living_room_rgb_{:05}.png", -1),
    ("{:05}_colors.pfm", -1),
    ("rgb_{:05}-dpt_large_384.pfm", -1),
    ("kitchen/rgb_{:05}.npz", -1),
    ("test/kitchen_0004/pred_{:04}.npy", 0),
    ("{}.npy", 0),
    ("nyu_{:04}_square_pred.npy", 0),
  ],
)
def test_nyuv2_maps_may_have_the_names_of_other_extractions(pattern, offset, tmp_path):
  names = [pattern.format(number + offset) for number in (1, 2, 9)]
  create_files(tmp_path, names)
  assert find_maps(tmp_path, FRAMES) == [tmp_path / name for name in names]


@pytest.mark.parametrize(
  ("names", "message"),
  [
    (["0.npy", "1.npy", "2.npy"], "1 missing map.*nyu_0009"),  # Not frame numbers.
    (["rgb_00000.npy", "rgb_00008.npy"], "1 missing map.*nyu_0002"),
    (["a/rgb_00000.npy", "b/rgb_00000.npy"], "1 repeated map.*nyu_0001"),
    (["nyu_0001.pt"], r"3 missing map.*\.npz.*holds nyu_0001\.pt"),
  ],
)
def test_names_that_do_not_give_each_frame_once_are_refused(names, message, tmp_path):
  create_files(tmp_path, names)
  with pytest.raises(InputError, match=message):
    find_maps(tmp_path, FRAMES)


def test_non_finite_values_do_not_spread_to_their_neighbours():
  values = np.array([[np.inf, np.inf, 2, np.nan, 4, 6, np.nan]])
  samples = interpolate(values, np.zeros(1), np.array([0.5, 1, 1.5, 2.5, 3, 3.5, 4.5, 5.5]))
  np.testing.assert_array_equal(samples, [[np.inf, np.inf, 2, 2, np.nan, 4, 5, 6]])


@pytest.mark.parametrize(
  ("task", "expected", "others"),
  [
    ("size", {seed: f"seed_{seed:02}.csv" for seed in range(1, 11)}, ["notes.txt"]),
    ("size", {1: "seed1.csv", 2: "Seed-2.CSV"}, [".seed_3.csv"]),
    ("nyuv2", {1: "seed_01/", 10: "seed_10/"}, ["seed_1.csv", "seed_10.csv"]),
    ("diw", {1: "seed_1/"}, ["seed_1.csv"]),
  ],
)
def test_every_seed_is_found(task, expected, others, tmp_path, capsys):
  create_files(tmp_path, [*expected.values(), *others])
  actual = find_seed_paths(tmp_path, TASKS[task])
  assert actual == {seed: tmp_path / name for seed, name in expected.items()}
  assert not capsys.readouterr().err


@pytest.mark.parametrize(
  ("task", "names", "message"),
  [
    ("size", ["seed_1.csv", "seed_01.csv"], "repeated seed: seed_01.csv, seed_1.csv"),
    ("size", ["seed_1.csv", "seed_2.tsv", "seed_3 (1).csv"], r"2 seed name.*seed_2\.tsv, seed_3"),
    ("diw", ["seed_1/", "seed_2.csv"], r"1 seed name.*seed_2\.csv"),
  ],
)
def test_a_seed_that_would_be_skipped_is_refused(task, names, message, tmp_path):
  create_files(tmp_path, names)
  with pytest.raises(InputError, match=message):
    find_seed_paths(tmp_path, TASKS[task])


def test_depth_maps_are_preferred_to_the_seed_file_of_their_scores(tmp_path, capsys):
  create_files(tmp_path, ["seed_0.csv", "a.png", "b.png"])
  assert find_seed_paths(tmp_path, TASKS["diw"]) == {0: tmp_path}
  assert "and not seed_0.csv" in capsys.readouterr().err


def test_other_prediction_files_beside_the_seeds_are_reported(tmp_path, capsys):
  create_files(tmp_path, ["seed_1.csv", "run_2.csv"])
  assert list(find_seed_paths(tmp_path, TASKS["size"])) == [1]
  assert "and not run_2.csv" in capsys.readouterr().err
