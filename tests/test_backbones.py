import io
import json

import jax
import ml_dtypes
import numpy as np
import pytest
import toys
from PIL import Image
from scipy import special
from toys import relative_error

import depthcues_jax as dc
from depthcues_jax.backbones import find_checkpoint


def numpy_vit(tensors, image):
  """DINOv2 in float64, straight from transformers' tensors, one token and head at a time."""
  tensors = {name: tensor.astype(float) for name, tensor in tensors.items()}

  def linear(name, x):
    weight = tensors[f"{name}.weight"]
    return x @ weight.reshape(len(weight), -1).T + tensors[f"{name}.bias"]

  def norm(name, x):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
    return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

  rows, columns = image.shape[0] // 4, image.shape[1] // 4
  patches = [image[4 * y :, 4 * x :][:4, :4] for y in range(rows) for x in range(columns)]
  x = np.reshape(np.transpose(patches, (0, 3, 1, 2)), (-1, 48))
  table = tensors["embeddings.position_embeddings"][0]
  planes = [Image.fromarray(plane.reshape(4, 4).astype("f")) for plane in table[1:].T]
  positions = [np.ravel(p.resize((columns, rows), Image.Resampling.BICUBIC)) for p in planes]
  x = linear("embeddings.patch_embeddings.projection", x) + np.transpose(positions)
  x = np.concatenate([tensors["embeddings.cls_token"][0] + table[:1], x])
  for block in (f"encoder.layer.{i}" for i in range(4)):
    normed = norm(f"{block}.norm1", x)
    parts = (linear(f"{block}.attention.attention.{p}", normed) for p in ("query", "key", "value"))
    heads = zip(*(np.split(part, 2, axis=1) for part in parts), strict=True)
    mixed = np.hstack([special.softmax(q @ k.T / np.sqrt(8), axis=1) @ v for q, k, v in heads])
    mixed = linear(f"{block}.attention.output.dense", mixed)
    x = x + tensors[f"{block}.layer_scale1.lambda1"] * mixed
    hidden = linear(f"{block}.mlp.fc1", norm(f"{block}.norm2", x))
    hidden = linear(f"{block}.mlp.fc2", hidden * special.ndtr(hidden))
    x = x + tensors[f"{block}.layer_scale2.lambda1"] * hidden
    yield x[1:].reshape(rows, columns, -1)


def timm_layout(tensors):
  renamed = {}
  for name, tensor in tensors.items():
    if ".query." in name:
      tensor = np.concatenate(
        [tensors[name.replace("query", p)] for p in ("query", "key", "value")]
      )
    for old, new in {
      "embeddings.patch_embeddings.projection": "patch_embed.proj",
      "embeddings.position_embeddings": "pos_embed",
      "embeddings.": "",
      "encoder.layer": "blocks",
      "attention.attention.query": "attn.qkv",
      "attention.output.dense": "attn.proj",
      "layer_scale": "ls",
      "lambda1": "gamma",
      "layernorm": "norm",
    }.items():
      name = name.replace(old, new)
    if ".attention." not in name:
      renamed[name] = tensor
  return renamed


@pytest.mark.parametrize("shape", [(16, 16), (12, 28)])
@pytest.mark.parametrize("layout", [dict, timm_layout])
def test_the_vit_matches_a_numpy_one_at_every_layer(layout, shape, tmp_path):
  tensors = toys.vit_tensors()
  model = dc.load_backbone(toys.write_checkpoint(tmp_path, layout(tensors)))
  images = np.random.default_rng(0).normal(size=(2, *shape, 3)).astype(np.float32)
  grids = model(images, layers=[0, 1, 2, 3])
  for index, image in enumerate(images):
    for layer, expected in enumerate(numpy_vit(tensors, image)):
      assert relative_error(grids[layer][index], expected) < 1e-5


def test_bfloat16_rounds_only_the_products(checkpoint):
  images = np.random.default_rng(0).normal(size=(1, 16, 16, 3)).astype(np.float32)
  grid = dc.load_backbone(checkpoint, dtype="bfloat16")(images, [3])[3]
  assert grid.dtype == np.float32
  assert 1e-4 < relative_error(grid[0], list(numpy_vit(toys.vit_tensors(), images[0]))[3]) < 2e-2


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_weights_load(dtype, tmp_path):
  tensors = {name: tensor.astype(dtype) for name, tensor in toys.vit_tensors().items()}
  images = np.ones((1, 16, 16, 3), np.float32)
  grid = dc.load_backbone(toys.write_checkpoint(tmp_path, tensors))(images, [0])[0]
  assert relative_error(grid[0], next(numpy_vit(tensors, images[0]))) < 1e-5


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"encoder.layer.3.norm2.bias": None}, "left unfilled: block3.norm2.bias"),
    ({"encoder.layer.0.attention.attention.key.bias": None}, "left unfilled: block0.qkv.bias"),
    ({"embeddings.register_tokens": np.ones(4, "f")}, "unaccounted for: embeddings.register_tok"),
    ({"encoder.layer.1.mlp.fc1.bias": np.ones(1, "f")}, r"fc1.bias is \(1,\), not \(64,\)"),
    ({"cls_token": np.ones((1, 1, 16), "f")}, "twice"),
  ],
)
def test_weights_that_do_not_fit_are_refused(change, message, tmp_path):
  tensors = {name: x for name, x in (toys.vit_tensors() | change).items() if x is not None}
  with pytest.raises(dc.InputError, match=message):
    dc.load_backbone(toys.write_checkpoint(tmp_path, tensors))


def test_a_checkpoints_own_normalisation_is_used(tmp_path):
  def preprocessing(file, **config):
    (tmp_path / file).write_text(json.dumps(config))
    return find_checkpoint(str(tmp_path)).preprocessing

  toys.write_checkpoint(tmp_path, toys.vit_tensors())
  assert preprocessing("preprocessor_config.json") == dc.Preprocessing(size=16)
  stated = preprocessing(
    "preprocessor_config.json", image_mean=0.1, image_std=[1, 2, 3], resample=2
  )
  assert stated == dc.Preprocessing(16, "bilinear", mean=0.1, std=(1, 2, 3))
  timm = {"mean": [0.5] * 3, "std": [0.25] * 3, "input_size": [3, 96, 96]}
  stated = preprocessing("config.json", architecture="resnet18", pretrained_cfg=timm)
  assert stated == dc.Preprocessing(96, mean=0.5, std=0.25)


def test_opencvs_cubic_filter_neither_rounds_nor_clips():
  file, preprocessing = io.BytesIO(), dc.Preprocessing(size=4, resize="opencv_cubic")
  Image.fromarray(np.array([[0, 255]] * 3, np.uint8)).save(file, "PNG")
  pixels = preprocessing.decode(file.getvalue(), "edge.png")
  assert pixels.dtype == np.float32
  # Keys' kernel with a = −¾, summed by hand over the taps that fall on the bright side.
  np.testing.assert_allclose(pixels[1, :, 0] / 255, np.array([-27, 58, 198, 283]) / 256, rtol=1e-6)


@pytest.mark.parametrize("as_array", [np.asarray, jax.numpy.asarray])
@pytest.mark.parametrize(
  "nest",
  [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: jax.vmap(jax.jit(lambda x: f(x[None])[0])),
    lambda f: lambda x: jax.lax.fori_loop(0, 2, lambda _, y: f(y), x),
    lambda f: lambda x: jax.lax.cond(x.sum() > 0, jax.jit(f), jax.numpy.sin, x),
  ],
)
def test_weights_that_a_function_closes_over_identify_it(nest, as_array):
  def digest(middle):
    weights = np.arange(4800, dtype="f").reshape(1, 40, 40, 3)
    weights[0, 20, 20, 1] = middle
    weights = as_array(weights)
    scale = nest(lambda x: x * weights)
    return (
      toys.backbone(apply=lambda _, x, layers: {0: scale(x)}, layers=[0]).at_size(40).program_digest
    )

  assert digest(1) == digest(1) != digest(2)


def test_a_cut_off_file_is_refused(tmp_path):
  file = toys.write_checkpoint(tmp_path, toys.vit_tensors()) / "model.safetensors"
  file.write_bytes(file.read_bytes()[:-100])
  with pytest.raises(dc.InputError, match="fetch it again"):
    dc.load_backbone(tmp_path)


def test_layers_are_numbers_in_any_container():
  model, images = toys.backbone(layers=np.array([1, 0])), np.ones((1, 16, 16, 3), "f")
  assert (list(model(images)), list(model(images, 1))) == ([0, 1], [1])
  for layers in ("1", [], [0.5]):
    with pytest.raises(dc.InputError, match="one or more layer numbers"):
      model(images, layers)


def test_images_that_are_not_normalised_floats_are_refused(checkpoint):
  model = dc.load_backbone(checkpoint)
  for images in (np.zeros((1, 16, 16, 3), np.uint8), np.zeros((1, 3, 16, 16))):
    with pytest.raises(dc.InputError, match=r"normalised floats \[B, H, W, 3\]"):
      model(images)


@pytest.mark.parametrize(
  ("mode", "kind"), [("L", "PNG"), ("P", "PNG"), ("RGBA", "PNG"), ("CMYK", "TIFF")]
)
def test_any_image_mode_decodes_to_the_stored_pixels_whatever_exif_says(mode, kind):
  pixels = np.repeat(np.array([[0, 51], [102, 255]], np.uint8)[..., None], 3, axis=2)
  file, exif = io.BytesIO(), Image.Exif()
  exif[0x0112] = 6 if kind == "PNG" else 1  # A quarter turn.
  Image.fromarray(pixels).convert(mode).save(file, kind, exif=exif)
  for resize in ("bicubic", "nearest"):
    decoded = dc.Preprocessing(size=2, resize=resize).decode(file.getvalue(), "photo.jpg")
    np.testing.assert_array_equal(decoded, pixels)
