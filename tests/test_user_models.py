"""A user's model gets its own features, or is refused."""

import dataclasses
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys

import depthcues_jax as dc
from depthcues_jax.backbones.independence import check_batch_independence
from depthcues_jax.settings import Settings

IMAGES = np.random.default_rng(0).random((2, 16, 16, 3), np.float32)
GLOBALS = {}


class Model:
  def load(self, seed):
    self.weights = toys.backbone(seed).params

  def apply(self, params, images, layers):
    return toys.toy_apply(self.weights, images, layers)


def apply_global_weights(params, images, layers):
  return toys.toy_apply(GLOBALS["weights"], images, layers)


def load_global_weights(seed):
  GLOBALS["weights"] = toys.backbone(seed).params
  return toys.backbone(apply=apply_global_weights, params=None)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_reloaded_object_gets_the_features_of_its_current_weights(in_place, config):
  def extract(model):
    return dc.extract_features(model, task="size", layers=1, **config)[1]

  owner, reference = Model(), toys.backbone(1)
  owner.load(0)
  model = toys.backbone(apply=owner.apply, params=None)
  model(IMAGES)
  extract(model)
  if in_place:
    for old, new in zip(owner.weights, reference.params, strict=True):
      old[...] = new
  else:
    owner.load(1)
  np.testing.assert_allclose(extract(model), extract(reference), atol=1e-6)
  reloaded = toys.backbone(apply=owner.apply, params=None)
  np.testing.assert_allclose(reloaded(IMAGES)[1], reference(IMAGES)[1], atol=1e-6)


def test_each_checkpoint_of_a_factory_that_sets_a_global_gets_its_own_score(config):
  names = [f"test_user_models:load_global_weights:{seed}" for seed in (0, 1)]
  config |= {"tasks": "elevation", "layers": 0, "seeds": 23, "epochs": 1}
  results = dc.evaluate([*names, toys.backbone(1)], **config)["results"]
  first, second, expected = (result["secondary"]["mean_error"] for result in results)
  assert second == pytest.approx(expected, rel=1e-4)
  assert first != pytest.approx(expected, rel=1e-4)


def test_two_backbones_that_share_one_objects_weights_are_refused(config):
  owner, models = Model(), []
  for seed, name in enumerate("ab"):
    owner.load(seed)
    models.append(toys.backbone(name=name, apply=lambda *x: owner.apply(*x), params=None))
  with pytest.raises(dc.InputError, match="a and b call the same object"):
    dc.evaluate(models, **config)


@pytest.mark.parametrize("shape", [(2, 1, 256, 3), (2, 256, 1, 3)])
def test_a_token_sequence_is_not_a_grid(shape):
  model = toys.backbone(
    apply=lambda _, images, layers: dict.fromkeys(layers, images.reshape(shape))
  )
  with pytest.raises(dc.InputError, match="It is a sequence"):
    model(IMAGES)


@pytest.mark.parametrize(("mean", "std"), [(123.7, 58.4), (0, 255), (0.5, 0), (np.nan, 1)])
def test_statistics_on_another_scale_are_refused(mean, std):
  with pytest.raises(dc.InputError, match="must be for pixels from 0 to 1"):
    dc.Preprocessing(mean=mean, std=std)


def test_a_path_never_means_a_built_in_model(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  path = toys.write_checkpoint(pathlib.Path("resnet18"), toys.vit_tensors())
  assert dc.load_backbone(path).apply.spec.width == toys.VIT_CONFIG["hidden_size"]
  assert Settings.from_config({"backbone": [path, "resnet18"]}).backbone == (
    "./resnet18",
    "resnet18",
  )


def test_a_vit_without_its_image_processor_is_refused(tmp_path):
  toys.write_checkpoint(tmp_path, {}, model_type="vit")
  with pytest.raises(dc.InputError, match=r"has no preprocessor_config\.json"):
    dc.load_backbone(tmp_path)


def test_a_backbone_can_be_pickled_after_a_call():
  model = toys.backbone()
  model(IMAGES)
  assert pickle.loads(pickle.dumps(model)).code_digest == model.code_digest


@pytest.mark.parametrize(
  ("axes", "message"),
  [((0, 3, 1, 2), r"\[1, 8, 4, 4\].*channels-first"), ((1, 2, 0, 3), r"shape \[4, 4, 1, 8\]")],
)
def test_grids_with_another_axis_order_are_refused(axes, message, config):
  def apply(params, images, layers):
    return {k: x.transpose(axes) for k, x in toys.toy_apply(params, images, layers).items()}

  with pytest.raises(dc.InputError, match=message):
    dc.check(toys.backbone(apply=apply), tasks="size", **config)


def create_model(transform):
  def apply(params, images, layers):
    return {0: transform(toys.toy_apply(params, images, (0,))[0])}

  return toys.backbone(apply=apply, layers=(0,))


def normalise_batch(grid):
  return jax.nn.standardize(grid, axis=(0, 1, 2))


def drop_with_fixed_key(grid):
  return grid * jax.random.bernoulli(jax.random.key(0), 0.9, grid.shape) / 0.9


def randomise_on_host(transform):
  rng = np.random.default_rng(0)
  return lambda grid: jax.pure_callback(lambda x: transform(np.asarray(x), rng), grid, grid)


@pytest.mark.parametrize(
  ("transform", "message"),
  [
    (normalise_batch, r"toy depends on the rest of its batch.* layer 0 changed by \d+%"),
    (drop_with_fixed_key, "toy depends on the rest of its batch"),
    (randomise_on_host(lambda x, rng: x * (rng.random(x.shape) < 0.9)), "toy is random"),
  ],
)
def test_batch_dependent_and_random_models_are_refused(transform, message, config, passes):
  with pytest.raises(dc.InputError, match=message):
    dc.evaluate(create_model(transform), tasks="size", **config)
  assert not passes


def test_rounding_noise_and_per_image_statistics_pass_the_batch_check():
  def add_rounding_noise(x, rng):
    noisy = x * (1 + 2**-7 * rng.standard_normal(x.shape))
    return noisy.astype(jnp.bfloat16).astype(np.float32)

  for transform in (
    randomise_on_host(add_rounding_noise),
    lambda grid: jax.nn.standardize(grid, axis=(1, 2)),
    jnp.zeros_like,
  ):
    check_batch_independence(create_model(transform), (0,), 2)


def test_a_model_for_single_images_runs_with_a_batch_size_of_one(config):
  model = create_model(lambda grid: grid.reshape(1, 4, 4, 8))
  assert dc.extract_features(model, task="size", batch_size=1, **config)[0].shape == (8, 8)


def test_built_in_models_skip_the_batch_check(checkpoint, config, monkeypatch):
  monkeypatch.setattr("depthcues_jax.lineup.check_batch_independence", pytest.fail)
  for name in (checkpoint, dc.load_backbone(checkpoint), "coordinates"):
    dc.extract_features(name, task="size", layers=0, **config)


def test_dtype_auto_is_resolved_and_an_unknown_dtype_is_refused(checkpoint):
  assert toys.backbone(dtype="auto").dtype == dc.load_backbone(checkpoint, dtype="auto").dtype
  assert dataclasses.replace(toys.backbone(), dtype=jnp.bfloat16).dtype == "bfloat16"
  with pytest.raises(dc.InputError, match="Unknown dtype 'bf16'"):
    toys.backbone(dtype="bf16")
