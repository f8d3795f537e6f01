"""The loop around the steps: data order, the choice of epoch, and seeds."""

import dataclasses

import jax
import numpy as np
import pytest

from depthcues_jax import batches, data, hardware, training
from depthcues_jax.tasks import TASKS

OCCLUSION = training.Recipe(TASKS["occlusion"], "standard")
ELEVATION = training.Recipe(dataclasses.replace(TASKS["elevation"], batch_size=8), "standard")


def source(table, labels, views=data.UPRIGHT, resident=True):
  split = data.Split("train", [], [], [], labels.astype("f"), "", views)
  table = {name: array.astype("f") for name, array in table.items()}
  return batches.BatchSource(table, split, hardware.device_mesh(), upload=resident)


def vectors(seed, count=45, flip=False):
  x = np.random.default_rng(seed).normal(size=(count, 1, 16))
  x[..., 0] *= 10
  return source({"means": x}, (x[:, 0, 0] > 0) != flip)


def tokens(seed, count=21, **options):
  x = np.random.default_rng(seed).normal(size=(count, 5, 16))
  return source({"tokens": x}, x.mean(axis=1)[:, :2] / 3, **options)


def fit(recipe, train, val, seeds=(23,), epochs=4):
  return training.fit(recipe, train, [val], seeds=seeds, order_seeds=[0], epochs=epochs)[0]


def predict(recipe, fits, source):
  return np.array([graded.predictions for graded in training.predict(recipe, fits, source)])


def test_an_epoch_shows_each_example_once_in_a_random_view_with_its_mirrored_target():
  labels = np.random.default_rng(0).normal(size=(101, 2)).astype("f")
  train = source({"tokens": np.zeros((404, 1, 8))}, labels, data.FLIPS)
  first, again, second = (next(train.shuffled(8, [5], epoch))[0] for epoch in (0, 0, 1))
  assert first.steps.valid.sum(axis=1).tolist() == [8] * 12 + [5]
  examples, views = np.divmod(first.steps.rows[first.steps.valid], 4)
  assert sorted(examples) == list(range(101))
  assert np.bincount(views).min() > 15
  signs = np.stack([np.where(views & 1, -1, 1), np.where(views & 2, -1, 1)], axis=1)
  np.testing.assert_array_equal(first.steps.labels[first.steps.valid], labels[examples] * signs)
  np.testing.assert_array_equal(first.steps.rows, again.steps.rows)
  assert np.mean(first.steps.rows // 4 == second.steps.rows // 4) < 0.2


def test_a_probe_learns_and_the_first_of_equally_good_epochs_is_kept():
  val = vectors(1)
  (best,) = fit(OCCLUSION, vectors(0), val, epochs=60)
  wrong = (predict(OCCLUSION, [best], val)[0] > 0) != val.split.labels
  assert wrong.mean() == pytest.approx(best.validation_error)
  assert best.validation_error < 0.1

  blank = source({"means": np.zeros((45, 1, 16))}, np.arange(45) % 2)
  frozen = training.Recipe(dataclasses.replace(OCCLUSION.task, learning_rate=0), "standard")
  assert fit(frozen, vectors(0), blank)[0].epoch == 1


def test_the_best_epoch_is_kept_and_not_the_last():
  contrary = vectors(1, flip=True)  # The more the probe learns, the worse it does here.
  (best,) = fit(OCCLUSION, vectors(0), contrary, epochs=60)
  wrong = (predict(OCCLUSION, [best], contrary)[0] > 0) != contrary.split.labels
  assert best.epoch < 5
  assert wrong.mean() == pytest.approx(best.validation_error)
  assert wrong.mean() < 0.9


def test_a_seed_does_not_depend_on_the_seeds_beside_it():
  train, val = tokens(0), tokens(1)
  alone = predict(ELEVATION, fit(ELEVATION, train, val, seeds=[1]), val)
  together = predict(ELEVATION, fit(ELEVATION, train, val, seeds=[23, 1, 2]), val)
  np.testing.assert_allclose(together[1], alone[0], atol=1e-5)
  assert np.abs(together[0] - together[1]).max() > 0.01


def test_streaming_in_small_chunks_changes_nothing(monkeypatch):
  monkeypatch.setattr(batches, "_CHUNK_BYTES", 2 * 8 * (5 * 16 + 2) * 4)
  streamed, val = tokens(0, resident=False), tokens(1, resident=False)
  assert [len(chunk.steps.rows) for chunk in streamed.in_order(8)] == [2, 1]
  (actual,), (expected,) = fit(ELEVATION, streamed, val), fit(ELEVATION, tokens(0), tokens(1))
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), actual, expected)


def test_dropout_depends_on_the_seed_the_epoch_and_the_example_but_not_its_place():
  frozen = training.Recipe(dataclasses.replace(OCCLUSION.task, learning_rate=0), "standard")
  (chunk,) = vectors(0, count=8).in_order(8)
  variables = training.draw_variables(frozen.task.probe, 0, np.zeros((1, 16), "f"))

  def loss(seed, epoch, chunk=chunk):
    state, _ = training.start(frozen, [variables])
    return training.train_chunk(frozen, state, chunk, np.uint32([seed]), epoch, 9)[1].item()

  assert len({loss(0, 0), loss(0, 1), loss(1, 0)}) == 3
  backwards = chunk._replace(steps=jax.tree.map(lambda x: x[:, ::-1], chunk.steps))
  assert loss(0, 0, backwards) == pytest.approx(loss(0, 0), rel=1e-6)


def test_resident_bfloat16_tokens_are_not_copied_whole():
  table = {"tokens": np.ones((4000, 50, 16), jax.numpy.bfloat16)}
  split = data.Split("val", [], [], [], np.zeros((4000, 2), "f"), "")
  (chunk,) = batches.BatchSource(table, split, hardware.device_mesh(), upload=True).in_order(8)
  total = jax.jit(
    lambda c: jax.lax.map(lambda step: c.select(step)["tokens"].take().max(), c.steps)
  )
  assert total.lower(chunk).compile().memory_analysis().temp_size_in_bytes < 1e6
  np.testing.assert_array_equal(total(chunk), 1)


def test_a_loss_that_is_not_finite_is_an_error():
  broken = source({"means": np.full((45, 1, 16), np.inf)}, np.zeros(45))
  with pytest.raises(ValueError, match="loss is not finite in epoch 1"):
    fit(OCCLUSION, broken, vectors(1))
