"""The manifest itself, on a local disk and in a bucket."""

import contextlib
import itertools
import uuid

import fsspec
import pytest
import upath

import depthcues_jax as dc
from depthcues_jax import storage
from depthcues_jax.manifest import Manifest, stage_directory
from depthcues_jax.store import FeatureStore


@pytest.fixture(params=["local", "bucket"])
def root(request, tmp_path, monkeypatch):
  monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "host"))
  yield tmp_path / "output" if request.param == "local" else upath.UPath(f"memory://{uuid.uuid4()}")
  fsspec.filesystem("memory").store.clear()


def write_files(root, files):
  for name, content in files.items():
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_bytes(content)


def read_files(root):
  names = [name for name in storage.sizes(root) if not name.startswith(".depthcues/")]
  return {name: (root / name).read_bytes() for name in names}


def test_only_unmodified_files_of_the_group_are_deleted(root):
  manifest = Manifest(root, "report")
  manifest.write_files({"a/kept": b"1", "a/obsolete": b"1", "a/edited": b"1"})
  Manifest(root, "tables").write_files({"a/table": b"1"})
  write_files(root, {"a/edited": b"user", "a/own": b"user"})
  manifest.write_files({"a/kept": b"2"}, delete_others=True)
  assert read_files(root) == {
    "a/kept": b"2",
    "a/edited": b"user",
    "a/own": b"user",
    "a/table": b"1",
  }


@pytest.mark.parametrize("user_file", ["written", "new/file", "new", "new/file/inner"])
def test_a_conflict_is_refused_and_changes_nothing(user_file, root):
  manifest = Manifest(root, "report")
  manifest.write_files({"first": b"1", "written": b"1", "obsolete": b"1"})
  write_files(root, {user_file: b"user"})
  expected, files = read_files(root), dict.fromkeys(["first", "written", "new/file"], b"2")
  message = f"Refusing to replace {user_file.removesuffix('/inner')} in"
  with pytest.raises(dc.InputError, match=message):
    manifest.check_writable(files)
  with pytest.raises(dc.InputError, match=message):
    manifest.write_files(files, delete_others=True)
  assert read_files(root) == expected


def test_a_dangling_link_is_not_replaced(tmp_path):
  (tmp_path / "file").symlink_to(tmp_path / "unmounted")
  with pytest.raises(dc.InputError, match="Refusing to replace file"):
    Manifest(tmp_path, "report").write_files({"file": b"1"})


@contextlib.contextmanager
def intercept_write(index, action):
  """Calls `action` before the write with that index."""
  writing, counter = storage.writing, itertools.count()

  def intercepted(*arguments, **options):
    if next(counter) == index:
      action()
    return writing(*arguments, **options)

  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(storage, "writing", intercepted)
    yield


def interrupt():
  raise KeyboardInterrupt


@pytest.mark.parametrize(
  ("is_legacy", "index"), [*((False, i) for i in range(3)), *((True, i) for i in range(6))]
)
def test_an_interruption_before_any_write_leaves_every_file_owned(is_legacy, index, root):
  manifest = Manifest(root, "report", lambda _: ["a", "b"] * is_legacy)
  if is_legacy:
    write_files(root, {"a": b"1", "b": b"1"})
  else:
    manifest.write_files({"a": b"1", "b": b"1"})
  with intercept_write(index, interrupt), pytest.raises(KeyboardInterrupt):
    manifest.write_files({"a": b"2", "b": b"2"})
  manifest.write_files({"a": b"3"}, delete_others=True)
  assert read_files(root) == {"a": b"3"}
  assert read_files(root / ".depthcues/backup") == ({"a": b"1", "b": b"1"} if is_legacy else {})


@pytest.mark.parametrize("index", range(3))
def test_writers_without_a_lock_leave_every_file_owned(index, root):
  manifest = Manifest(root, "report")
  with intercept_write(index, lambda: manifest.write_files({"a": b"2", "b": b"2", "c": b"2"})):
    manifest.write_files({"a": b"1", "b": b"1"})
  manifest.write_files({"a": b"3"}, delete_others=True)
  assert read_files(root) == {"a": b"3"}


def test_only_temporary_files_of_recorded_names_are_deleted(tmp_path):
  manifest = Manifest(tmp_path, "report")
  manifest.write_files({"a/file": b"1"})
  user_files = {"a/own.0123456789ab.partial": b"user", "a/file.partial": b"user"}
  write_files(tmp_path, user_files | {"a/file.0123456789ab.partial": b"killed"})
  manifest.write_files({"a/file": b"2"})
  assert read_files(tmp_path) == user_files | {"a/file": b"2"}


def test_a_damaged_record_owns_nothing(root):
  manifest = Manifest(root, "report")
  manifest.write_files({"file": b"1"})
  (record,) = root.glob(".depthcues/manifest/report/*")
  record.write_bytes(b"[")
  with pytest.raises(dc.InputError, match="Refusing to replace file"):
    manifest.write_files({"file": b"2"})


def test_a_path_is_not_expanded_as_a_glob_pattern(root):
  write_files(root, {"run1/obsolete": b"user"})
  manifest = Manifest(root / "run[1]", "report")
  manifest.write_files({"obsolete": b"1"})
  manifest.write_files({"file": b"1"}, delete_others=True)
  assert (root / "run1/obsolete").exists()
  assert not (root / "run[1]/obsolete").exists()
  storage.remove(root / "run[1]")
  assert read_files(root) == {"run1/obsolete": b"user"}


def test_a_staged_directory_is_moved_into_place_or_deleted_alone(tmp_path):
  def export(directory, action):
    with stage_directory(directory) as staging:
      write_files(staging, {"images/0.png": b"1", "questions.csv": b"1"})
      write_files(directory, {"cache/download.zip": b"user"})
      action()

  with pytest.raises(KeyboardInterrupt):
    export(tmp_path / "a", interrupt)
  assert read_files(tmp_path / "a") == {"cache/download.zip": b"user"}
  with pytest.raises(dc.InputError, match="is not empty"):
    export(tmp_path / "a", interrupt)
  with pytest.raises(dc.InputError, match=r"Refusing to replace questions\.csv"):
    export(tmp_path / "b", lambda: write_files(tmp_path / "b", {"questions.csv": b"user"}))
  export(tmp_path / "c", lambda: None)
  assert set(read_files(tmp_path / "c")) == {"cache/download.zip", "images/0.png", "questions.csv"}


def test_eviction_keeps_a_users_own_token_files(tmp_path):
  names = ["wikitext/wiki.train.tokens", "gpt/layer_0.tokens/shard.npy", "bert/layer_0.tokens"]
  user_files = dict.fromkeys(names, b"user")
  write_files(tmp_path, user_files | {"key/layer_0.tokens/0-8": b"tokens"})
  store = FeatureStore(tmp_path, limit_gb=0)
  assert store.count_token_bytes() == len(b"tokens")
  store.reserve_temporary_space(1)
  assert {k: v for k, v in read_files(tmp_path).items() if k != "key/lock"} == user_files
