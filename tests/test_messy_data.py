"""Data as people really unpack it give the features of clean data, or one clear message."""

import io
import shutil
import struct
import zipfile
import zlib

import numpy as np
import pytest
import toys
from PIL import ExifTags, Image

import depthcues_jax as dc
from depthcues_jax.pixels import decode_pixels
from tfds_builders.images import decode_image
from tfds_builders.validation import validate_image


def rotation_tag():
  exif = Image.Exif()
  exif[ExifTags.Base.Orientation] = 6
  return exif


SAVERS = [
  lambda grey, path: grey.save(path, "PNG"),
  lambda grey, path: grey.convert("P").save(path, "PNG"),
  lambda grey, path: grey.convert("RGBA").save(path, "PNG"),
  lambda grey, path: grey.convert("CMYK").save(path, "TIFF"),
  lambda grey, path: grey.convert("RGB").save(path, "PNG", exif=rotation_tag()),
  lambda grey, path: Image.fromarray(np.asarray(grey).astype("u2") * 257).save(path, "PNG"),
]


def test_a_messy_folder_gives_the_results_of_a_clean_one_and_is_left_alone(config, tmp_path):
  """Perspective's photos are named .jpg, whatever they hold."""
  clean = toys.write_data(tmp_path / "clean")
  messy = tmp_path / "mes données (2)"
  shutil.copytree(clean / "perspective_v1", messy / "perspective_v1/perspective_v1")
  for number, path in enumerate(sorted(clean.glob("perspective_v1/images/*/*.jpg"))):
    grey, twin = Image.open(path).convert("L"), messy / "perspective_v1" / path.relative_to(clean)
    grey.convert("RGB").save(path, "BMP")
    SAVERS[number % len(SAVERS)](grey, twin)
    text = path.with_suffix(".txt").read_bytes()
    twin.with_suffix(".txt").write_bytes(text.replace(b"\n", b"\r\n") + b"\r\n")
    for junk in (twin.with_name(f"._{twin.name}"), twin.with_name(".DS_Store")):
      junk.write_bytes(b"junk")
  (messy / "__MACOSX/perspective_v1").mkdir(parents=True)
  (messy / "._perspective_v1.zip").write_bytes(b"junk")
  for path in (messy, *messy.rglob("*")):
    path.chmod(0o555)
  # Root may write anyway, so the dates are compared too.
  dates = {path: path.stat().st_mtime_ns for path in (messy, *messy.rglob("*"))}

  first, second = (
    dc.evaluate(toys.backbone(), tasks="perspective", **config | {"data_dir": folder})["results"][0]
    for folder in (clean, messy)
  )
  assert first | {"settings": None} == second | {"settings": None}
  assert dates == {path: path.stat().st_mtime_ns for path in (messy, *messy.rglob("*"))}


GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)
GREY_16 = GREY.astype("u2") * 257


def encode_array(array, file_format, **options):
  Image.fromarray(array).save(file := io.BytesIO(), file_format, **options)
  return file.getvalue()


def encode_tiff(pixel_bytes, bit_count, *, photometric=1, sample_format=1):
  """An uncompressed greyscale file of `GREY`'s size, in variants that Pillow does not write."""
  tags = {256: 32, 257: 8, 258: bit_count, 262: photometric, 273: 8, 279: len(pixel_bytes)}
  tags[339] = sample_format
  entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
  header = b"II*\0" + struct.pack("<I", 8 + len(pixel_bytes))
  return header + pixel_bytes + struct.pack("<H", len(tags)) + entries + bytes(4)


WIDE_FILES = {
  "pgm_16": b"P5 32 8 65535 " + GREY_16.astype(">u2").tobytes(),
  "pgm_10": b"P5 32 8 1020 " + (GREY.astype("u2") * 4).astype(">u2").tobytes(),
  "pgm_text": b"P2 32 8 65535 " + " ".join(map(str, GREY_16.flat)).encode(),
  "ppm_16": b"P6 32 8 65535 " + GREY_16.repeat(3).astype(">u2").tobytes(),
  "pfm": encode_array(GREY / np.float32(255), "PPM"),
  "png_16": encode_array(GREY_16, "PNG"),
  "jpeg_2000_16": encode_array(GREY_16, "JPEG2000"),
  "tiff_12": encode_tiff(bytes.fromhex("".join(f"{x:02x}0" for x in GREY.flat)), 12),
  "tiff_16_big_endian": encode_array(GREY_16.astype(">u2"), "TIFF"),
  "tiff_16_white_is_zero": encode_tiff((~GREY_16).tobytes(), 16, photometric=0),
  "tiff_16_signed": encode_tiff(GREY.astype("<i2").tobytes(), 16, sample_format=2),
  "tiff_32": encode_array(GREY_16.astype("i4"), "TIFF"),
  "tiff_float_to_1": encode_array(GREY / np.float32(255), "TIFF"),
  "tiff_float_to_255": encode_array(GREY.astype("f4"), "TIFF"),
}


@pytest.mark.parametrize("name", WIDE_FILES)
def test_more_than_8_bits_are_scaled_in_every_decoding_path(name):
  content, expected = WIDE_FILES[name], np.dstack([GREY] * 3)
  assert validate_image(content, name) == GREY.shape
  np.testing.assert_array_equal(decode_image(content, name), expected)
  np.testing.assert_array_equal(decode_pixels(content, name, max_side=32), expected)
  resized = dc.Preprocessing(size=32, resize="nearest").decode(content, name)
  np.testing.assert_array_equal(resized[::4], expected)


@pytest.mark.parametrize("function", [decode_image, validate_image])
@pytest.mark.parametrize(
  "value", [np.float32(1.5), np.float32("nan"), np.int32(-1), np.int32(2**16)]
)
def test_values_without_a_white_level_are_refused(function, value):
  with pytest.raises(dc.InputError, match=r"Cannot decode photo: its values, .* to 8 bits"):
    function(encode_array(np.full((2, 2), value), "TIFF"), "photo")


@pytest.mark.parametrize("function", [decode_image, validate_image])
@pytest.mark.parametrize(
  "content", [WIDE_FILES["pgm_10"][:-9], b"P5 32 x 255 "], ids=["data", "header"]
)
def test_a_damaged_pgm_is_named(function, content):
  with pytest.raises(dc.InputError, match="photo"):
    function(content, "photo")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_500, 60_000])
def test_an_image_past_the_pixel_limit_is_refused_by_its_header(side):
  file = io.BytesIO()
  Image.new("L", (1, 1)).save(file, "PNG")
  content = bytearray(file.getvalue())
  content[16:24] = struct.pack(">II", side, side)
  content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
  with pytest.raises(dc.InputError, match="huge has more pixels than the limit of 89,478,485"):
    decode_image(bytes(content), "huge")


@pytest.mark.parametrize("entry", ["../outside.txt", "/outside.txt", "size_v2/../../outside.txt"])
def test_a_zip_entry_that_leaves_its_folder_is_refused(entry, config, tmp_path):
  with zipfile.ZipFile(tmp_path / "size_v2.zip", "w") as archive:
    archive.writestr(entry, "text")
  with pytest.raises(dc.InputError, match=r"1 entries that leave it: .*outside\.txt"):
    dc.evaluate(toys.backbone(), tasks="size", **config | {"data_dir": tmp_path})
