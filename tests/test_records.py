import hashlib
import pathlib
from concurrent import futures

import numpy as np
import pytest
import tensorflow_datasets as tfds

from depthcues_jax import data
from depthcues_jax.settings import Settings
from depthcues_jax.tasks import TASKS
from tfds_builders import builder as base


def load_train_split(task_name, config):
  task, settings = TASKS[task_name], Settings.from_config(config | {"backbone": "toy"})
  builder = data.open_builder(task, "train", settings)
  return builder, data.load_split(task, builder, settings)


@pytest.mark.parametrize("task_name", TASKS)
def test_records_equal_those_that_tfds_deserializes(task_name, config):
  builder, split = load_train_split(task_name, config)
  source = builder.as_data_source("train")
  assert len(source) == len(split.records) > 0
  for index, expected in enumerate(source):
    record = split.records[index]
    assert record.keys() == expected.keys()
    for name, value in expected.items():
      assert type(record[name]) is type(value)
      np.testing.assert_array_equal(record[name], value, strict=True)


def test_concurrent_reads_return_the_requested_records(config, monkeypatch):
  monkeypatch.setattr(base, "_SHARD_BYTES", 3000)
  builder, split = load_train_split("occlusion", config)
  images = [builder.read_image(image) for image in builder.instances_by_image("train")]
  indices = np.random.default_rng(0).integers(len(images), size=2000).tolist()
  with futures.ThreadPoolExecutor(16) as pool:
    records = list(pool.map(split.records.__getitem__, indices))
  assert [record["image"] for record in records] == [images[index] for index in indices]


def test_the_digest_covers_the_records_in_order_across_shards(config, monkeypatch):
  monkeypatch.setattr(base, "_SHARD_BYTES", 3000)
  builder, split = load_train_split("size", config)
  expected = hashlib.sha256()
  for image, positions in builder.instances_by_image("train").items():
    masks = [builder.instances["train"][position].masks for position in positions]
    sizes = [[mask[:2] for mask in pair] for pair in masks]
    counts = [[mask.counts for mask in pair] for pair in masks]
    expected.update(builder.read_image(image) + f"{sizes}{counts}{positions}".encode())
  assert split.digest == expected.hexdigest()


def test_only_prepare_deletes_damaged_records(config):
  builder, split = load_train_split("size", config)
  directory = pathlib.Path(builder.data_dir)
  (directory / "dataset_info.json").write_text("{")
  files = sorted(directory.iterdir())
  settings = Settings.from_config(config | {"backbone": "toy"})
  reopened = data.open_builder(TASKS["size"], "train", settings)
  assert sorted(directory.iterdir()) == files
  assert reopened.bytes_to_write() > 0
  assert reopened.prepare()
  assert reopened.input_digest("train") == split.digest


def test_a_transient_error_in_the_constructor_deletes_no_records(config, monkeypatch):
  def raise_error(*_):
    raise OSError("Too many open files")

  builder, _ = load_train_split("size", config)
  with monkeypatch.context() as patch:
    patch.setattr(tfds.core.DatasetInfo, "read_from_directory", raise_error)
    with pytest.raises(OSError, match="Too many open files"):
      load_train_split("size", config)
  assert not builder.prepare(thoroughly=True)


def test_load_seconds_reaches_other_hosts(config):
  _, split = load_train_split("elevation", config)
  settings = Settings.from_config(config | {"backbone": "toy"})
  assert data.Split.from_plain(split.to_plain(), settings).load_seconds == split.load_seconds > 0
