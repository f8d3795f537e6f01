"""Remote folders, with fsspec's in-memory file system standing in for a bucket."""

import shutil
import threading
import uuid
import zipfile

import fsspec
import numpy as np
import pytest
import toys
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

import depthcues_jax as dc
from depthcues_jax import cache, cluster, storage
from depthcues_jax.journal import Journal
from tfds_builders.buckets import create_bucket_path

JOB = {"tasks": "size,perspective,nyuv2,diw", "epochs": 1, "seeds": 23, "image_size": 16}


@pytest.fixture
def bucket(tmp_path, monkeypatch):
  monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "host"))
  yield create_bucket_path(f"memory://{uuid.uuid4().hex}")
  fsspec.filesystem("memory").store.clear()


def test_a_job_wholly_in_a_bucket_gives_the_local_results(bucket, data_dir, tmp_path, passes):
  expected = dc.evaluate(toys.backbone(), data_dir=data_dir, cache_dir=tmp_path / "cache", **JOB)
  storage.copy_folder(data_dir, bucket / "data")
  shutil.make_archive(tmp_path / "size_v2", "zip", data_dir, "size_v2")
  storage.remove(bucket / "data/size_v2")
  (bucket / "data/size_v2.zip").write_bytes((tmp_path / "size_v2.zip").read_bytes())
  remote = {name: str(bucket / name[:-4].strip("_")) for name in ("data_dir", "cache_dir")}
  report = dc.evaluate(toys.backbone(), workdir=str(bucket / "work"), **remote, **JOB)
  assert report["results"] == expected["results"]
  assert (bucket / "work/predictions/toy/nyuv2/seed_23/nyu_0001_square.npy").exists()

  # A new machine finds the records and the features there.
  shutil.rmtree(tmp_path / "host")
  passes.clear()
  probe = dc.load_probe(str(bucket / "work"), "toy", "size")
  with pytest.MonkeyPatch.context() as patch:
    patch.delattr("tfds_builders.TaskBuilder._write_split")
    logits = probe(dc.extract_features(toys.backbone(), **probe.feature_config, **remote))
  assert not passes
  rows = toys.read_csv(bucket / "work/predictions/toy/size/seed_23.csv")
  np.testing.assert_allclose(logits, [float(row["logit"]) for row in rows], atol=1e-6)

  assert cache.usage(bucket / "cache")["features"] > 0
  cache.clear(bucket / "cache", ["all"])
  assert set(cache.usage(bucket / "cache").values()) == {0}


@pytest.mark.slow
def test_an_adapter_is_trained_and_loaded_in_a_bucket(bucket, checkpoint, data_dir, tmp_path):
  job = {"tune_on": "size", "tune_epochs": 2, "image_size": 16, "data_dir": data_dir}
  folders = [
    dc.train_adapter(checkpoint, workdir=str(root / "work"), cache_dir=str(root / "cache"), **job)
    for root in (bucket, tmp_path)
  ]
  assert folders[0].startswith("memory://")
  remote, local = (dc.load_backbone(f"joined:{folder}") for folder in folders)
  assert remote.weights_digest == local.weights_digest


def test_an_interrupted_upload_leaves_the_old_file(bucket):
  def interrupt():
    with storage.writing(bucket / "file") as file:
      file.write(b"new")
      raise KeyboardInterrupt

  (bucket / "file").write_bytes(b"old")
  with pytest.raises(KeyboardInterrupt):
    interrupt()
  assert (bucket / "file").read_bytes() == b"old"


def test_large_rows_are_read_from_a_bucket_and_a_changed_image_is_noticed(
  bucket, data_dir, config, monkeypatch
):
  monkeypatch.setattr("depthcues_jax.chunks._SMALL_ROW_BYTES", 0)
  local = dc.extract_features(toys.backbone(), task="elevation", **config)[0]
  storage.copy_folder(data_dir / "elevation_v1", bucket / "data/elevation_v1")
  config |= {"task": "elevation", "data_dir": bucket / "data", "cache_dir": bucket / "cache"}
  np.testing.assert_array_equal(dc.extract_features(toys.backbone(), **config)[0], local)
  images = bucket / "data/elevation_v1/images"
  (images / "test0.png").write_bytes((images / "test1.png").read_bytes())
  changed = dc.extract_features(toys.backbone(), **config)[0]
  np.testing.assert_array_equal(changed, local[[1, 1, 2, 3, 4]])


class HttpError(Exception):
  """Like gcsfs's, it is no `OSError`."""


def fail_requests(monkeypatch, target, method, error=None):
  def raise_error(*args, **kwargs):
    raise error or HttpError("Backend Error, 503")

  monkeypatch.setattr(target, method, raise_error)


@pytest.mark.parametrize("error", [HttpError("503"), ValueError("Bad Request")])
@pytest.mark.parametrize(
  ("target", "method", "operation"),
  [
    (MemoryFileSystem, "_open", storage.read_sealed),
    (MemoryFileSystem, "_open", lambda path: path.write_bytes(b"")),
    (MemoryFileSystem, "info", lambda path: path.resolve().with_suffix(".txt").stat()),
    (MemoryFileSystem, "glob", lambda path: list(path.parent.glob("*"))),
    (MemoryFileSystem, "find", lambda path: storage.sizes(path.parent)),
    (MemoryFileSystem, "rm", storage.remove),
    (MemoryFileSystem, "put_file", lambda path: Journal(path.parent).write("entry", 1)),
    (MemoryFile, "read", lambda path: storage.is_sealed(next(path.parent.glob("*")), 1)),
    (MemoryFile, "read", lambda path: next(path.parent.iterdir()).read_bytes()),
    (MemoryFile, "__exit__", lambda path: path.write_bytes(b"")),
  ],
)
def test_a_failed_request_is_an_os_error(error, target, method, operation, bucket, monkeypatch):
  (path := bucket / "directory" / "file").write_bytes(b"content")
  fail_requests(monkeypatch, target, method, error)
  with pytest.raises(OSError, match=f"{bucket}.* {type(error).__name__}: {error}") as raised:
    operation(path)
  assert raised.value.__cause__ is error


def test_files_in_a_bucket_keep_their_interface_and_their_own_errors(bucket):
  with (bucket / "archive.zip").open("wb") as file, zipfile.ZipFile(file, "w") as archive:
    archive.writestr("name", "content")
  assert zipfile.ZipFile((bucket / "archive.zip").open("rb")).read("name") == b"content"
  (bucket / "text").write_bytes(b"a\nb")
  assert list((bucket / "text").open()) == ["a\n", "b"]
  with pytest.raises(FileNotFoundError):
    (bucket / "absent").read_bytes()
  (bucket / "binary").write_bytes(b"\xff")
  with pytest.raises(UnicodeDecodeError):
    (bucket / "binary").read_text(encoding="utf-8")


def test_an_unwritable_bucket_is_refused_at_the_start(bucket, monkeypatch):
  fail_requests(monkeypatch, MemoryFileSystem, "put_file")
  with pytest.raises(dc.InputError, match=r"Cannot write to workdir .* 503"):
    cluster.check_shared("workdir", bucket)


def test_a_failed_cleanup_does_not_fail_the_run(bucket, monkeypatch):
  fail_requests(monkeypatch, MemoryFileSystem, "rm")
  with storage.claim(bucket):
    Journal(bucket).discard("entry")
  assert len(list(bucket.glob(".*.claim"))) == 1


def test_a_claim_is_renewed_after_a_failed_request(bucket, monkeypatch):
  monkeypatch.setattr(storage, "_REMOTE_CLAIM_SECONDS", 0.005)
  open_file, failures, renewed = MemoryFileSystem._open, [], threading.Event()

  def fail_first_renewal(*args, **kwargs):
    if threading.current_thread() is not threading.main_thread():
      if not failures:
        failures.append(HttpError("503"))
        raise failures[0]
      renewed.set()
    return open_file(*args, **kwargs)

  monkeypatch.setattr(MemoryFileSystem, "_open", fail_first_renewal)
  with storage.claim(bucket):
    assert renewed.wait(timeout=30)


@pytest.mark.parametrize("field", ["data_dir", "cache_dir"])
def test_a_failed_request_in_a_run_is_an_os_error(field, bucket, config, monkeypatch):
  (bucket / "file").write_bytes(b"")
  for method in ("glob", "find", "ls"):
    fail_requests(monkeypatch, MemoryFileSystem, method)
  with pytest.raises(OSError, match="HttpError: Backend Error"):
    dc.evaluate(toys.backbone(), tasks="size", **config | {field: str(bucket)})
