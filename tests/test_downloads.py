"""Downloads from a stand-in hub, and perspective's photos in each plausible layout."""

import io
import json
import lzma
import os
import pathlib
import re
import signal
import socket
import subprocess
import sys
import tarfile
import uuid
import zipfile
from concurrent import futures

import fsspec
import pytest
import upath
from fake_hub import serve_hub
from huggingface_hub import constants

import depthcues_jax as dc
from depthcues_jax import cache, job_data, storage
from depthcues_jax.settings import Settings
from depthcues_jax.tasks import CUE_NAMES, CUES
from tfds_builders import Diw, NyuV2, Perspective, Size, archives, downloads, folders
from tfds_builders.errors import InputError, ManualDownloadError

DEPTHCUES, NEURVPS = "datasets/danier97/depthcues", "models/yichaozhou/neurvps"
PHOTO_ARCHIVE, SPLIT_LIST = "Data/tmm17.tar.xz", "perspective_v1/train_val_test_split.json"


def read_files(root, pattern="**/*"):
  paths = sorted(path for path in root.glob(pattern) if path.is_file())
  return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def write_files(root, files):
  for name, content in files.items():
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_bytes(content)
  return root


def create_zip(files):
  buffer = io.BytesIO()
  with zipfile.ZipFile(buffer, "w") as archive:
    for name, content in files.items():
      archive.writestr(name, content)
  return buffer.getvalue()


def create_tar_xz(files, links=()):
  buffer = io.BytesIO()
  with tarfile.open(fileobj=buffer, mode="w") as archive:
    for name, member_type, target in links:
      member = tarfile.TarInfo(name)
      member.type, member.linkname = member_type, target
      archive.addfile(member)
    for name, content in files.items():
      member = tarfile.TarInfo(name)
      member.size = len(content)
      archive.addfile(member, io.BytesIO(content))
  return lzma.compress(buffer.getvalue(), preset=0)


@pytest.fixture(scope="module")
def photos(data_dir):
  """The photos and label files, by names such as `ava/test0.jpg`."""
  return read_files(data_dir / "perspective_v1/images")


@pytest.fixture(scope="module")
def photo_archive(photos):
  """In the layout that NeurVPS's README and data loader imply."""
  files = {f"tmm17/{name}": content for name, content in photos.items()}
  return create_tar_xz(files | {"tmm17/train.txt": b"ava/train0.jpg", "tmm17/valid.txt": b""})


@pytest.fixture(autouse=True)
def _allow_only_loopback(monkeypatch):
  resolve = socket.getaddrinfo

  def resolve_loopback(host, *args, **kwargs):
    if host != "127.0.0.1":
      pytest.fail(f"The test tried to reach {host}.")
    return resolve(host, *args, **kwargs)

  monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)


@pytest.fixture
def hub(data_dir, photo_archive, tmp_path, monkeypatch):
  zips = {
    f"{cue.builder.FOLDER}.zip": create_zip(read_files(data_dir, f"{cue.builder.FOLDER}/**/*"))
    for cue in CUES
    if cue.builder is not Perspective
  }
  zips["perspective.zip"] = create_zip(read_files(data_dir, SPLIT_LIST))
  zips["diw.zip"] = create_zip(read_files(data_dir, "diw/*.pkl"))
  with serve_hub() as server:
    server.repositories[DEPTHCUES] = zips | {"README.md": b"text"}
    server.repositories[NEURVPS] = {PHOTO_ARCHIVE: photo_archive, "Data/su3.tar.xz": b"other"}
    # The client reads its environment on import, so this process needs the constants.
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    flags = {"OFFLINE": False, "DISABLE_IMPLICIT_TOKEN": True, "DISABLE_TELEMETRY": True}
    for name, value in flags.items():
      monkeypatch.setattr(constants, f"HF_HUB_{name}", value)
      monkeypatch.setenv(f"HF_HUB_{name}", str(int(value)))
    yield server


@pytest.fixture
def cache_dir(tmp_path):
  return tmp_path / "cache"


@pytest.fixture
def open_builder(cache_dir):
  def open_builder(builder_class=Perspective, source=None):
    directories = {"data_dir": cache_dir / "records", "download_dir": cache_dir / "downloads"}
    return builder_class(source_dir=source, **directories)

  return open_builder


@pytest.fixture
def source(data_dir, tmp_path):
  """A data directory with only perspective's split list."""
  return write_files(tmp_path / "data", read_files(data_dir, SPLIT_LIST))


@pytest.fixture
def assert_is_toy_perspective(data_dir, photos, tmp_path):
  expected = Perspective(source_dir=data_dir, data_dir=tmp_path / "expected").instances

  def assert_is_toy_perspective(builder):
    assert builder.instances == expected
    for image in (each.image for split in expected.values() for each in split):
      assert builder.read_image(image) == photos[image.removeprefix("images/")]

  return assert_is_toy_perspective


def open_cues(cache_dir):
  """Returns the reason for each skipped cue."""
  settings = Settings.from_config({"backbone": "toys:backbone", "cache_dir": cache_dir})
  return job_data.open_builders(CUE_NAMES, settings)[1]


@pytest.fixture
def model_id(hub, checkpoint):
  hub.repositories["models/someone/tiny-vit"] = read_files(checkpoint)
  return "someone/tiny-vit"


def run_job(command, backbone, tmp_path, **variables):
  arguments = ["--config=depthcues", f"--config.backbone={backbone}", f"--workdir={tmp_path}/run"]
  arguments += [f"--config.cache_dir={tmp_path}/cache", "--config.epochs=1", "--config.seeds=23"]
  process = subprocess.run(
    [sys.executable, "-m", "depthcues_jax.main", *command, *arguments],
    cwd=pathlib.Path(__file__).parent,
    env=os.environ | variables,
    capture_output=True,
  )
  assert process.returncode == 0, process.stderr.decode()


def assert_has_six_cues_and_an_average(tmp_path, backbone):
  report = json.loads((tmp_path / "run/results.json").read_text())
  assert tuple(result["task"] for result in report["results"]) == CUE_NAMES
  assert list(report["averages"]) == [backbone]


@pytest.mark.slow
def test_the_readmes_command_scores_six_cues_from_an_empty_cache(hub, tmp_path):
  run_job([], "toys:backbone", tmp_path)
  assert_has_six_cues_and_an_average(tmp_path, "toys:backbone")
  assert len(hub.downloads) == 7


@pytest.mark.slow
def test_a_job_runs_offline_after_the_download_command(hub, model_id, tmp_path):
  run_job(["download"], model_id, tmp_path)
  assert not (tmp_path / "run").exists()
  hub.requests.clear()
  run_job(["--config.report=false"], model_id, tmp_path, HF_HUB_OFFLINE="1")
  assert_has_six_cues_and_an_average(tmp_path, model_id)
  assert hub.requests == []


def test_download_includes_the_cues_that_are_only_tuned_on(hub, model_id, cache_dir):
  dc.download([model_id, "chance"], tasks="size", tune_on="occlusion", cache_dir=cache_dir)
  expected = {"size_v2.zip", "occlusion_v4.zip", "config.json", "model.safetensors"}
  assert set(hub.downloads) == expected


def test_download_fetches_the_rest_and_then_names_each_failure(hub, model_id, cache_dir):
  del hub.repositories[NEURVPS]
  message = r"(?s)the data of perspective.*neurvps.*the weights of someone/absent"
  with pytest.raises(InputError, match=message):
    dc.download(["someone/absent", model_id], tasks="perspective,size", cache_dir=cache_dir)
  assert {"size_v2.zip", "model.safetensors"} <= set(hub.downloads)


def test_only_the_requested_cue_is_downloaded(hub, open_builder, data_dir):
  assert open_builder(Size).instances == open_builder(Size, data_dir).instances
  assert hub.downloads == ["size_v2.zip"]


def test_downloaded_cues_open_without_a_request_or_a_second_decompression(
  hub, cache_dir, open_builder, assert_is_toy_perspective, monkeypatch
):
  assert open_cues(cache_dir) == {}
  assert len(hub.downloads) == len(set(hub.downloads)) == 7
  hub.requests.clear()
  monkeypatch.delattr(lzma, "open")
  for is_offline in (False, True):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    assert open_cues(cache_dir) == {}
  assert_is_toy_perspective(open_builder())
  assert_is_toy_perspective(open_builder(source=cache_dir / "downloads"))
  assert hub.requests == []


def test_concurrent_runs_download_and_decompress_once(
  hub, open_builder, assert_is_toy_perspective, monkeypatch
):
  calls, open_xz = [], lzma.open
  monkeypatch.setattr(lzma, "open", lambda file: calls.append(file) or open_xz(file))
  with futures.ThreadPoolExecutor(4) as pool:
    for builder in pool.map(open_builder, [Perspective] * 4):
      assert_is_toy_perspective(builder)
  assert (hub.downloads, len(calls)) == (["perspective.zip", PHOTO_ARCHIVE], 1)


@pytest.mark.parametrize("failure", ["OfflineModeIsEnabled", "503", "ConnectError"])
def test_an_unreachable_hub_is_reported_as_such(failure, hub, open_builder, cache_dir, monkeypatch):
  write_files(cache_dir / "downloads", {"notes.txt": b"text"})
  monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "OfflineModeIsEnabled")
  hub.error_status = 503
  if failure == "ConnectError":
    hub.shutdown()
    hub.server_close()
  with pytest.raises(InputError, match=f"Cannot download from {hub.url}/{DEPTHCUES} .*{failure}"):
    open_builder(Size)


@pytest.mark.parametrize(
  ("content", "cause"),
  [(b"", "the file is empty"), (create_zip({}), "nor perspective_v1.zip with that file")],
  ids=["no bytes", "no entries"],
)
def test_an_empty_perspective_zip_affects_only_perspective_until_the_hub_has_another(
  content, cause, hub, cache_dir, monkeypatch
):
  files = hub.repositories[DEPTHCUES]
  original, files["perspective.zip"] = files["perspective.zip"], content
  ((task, reason),) = open_cues(cache_dir).items()
  assert (task, cause in reason) == ("perspective", True)
  assert str(cache_dir / "downloads" / SPLIT_LIST) in reason
  assert PHOTO_ARCHIVE not in hub.downloads
  with monkeypatch.context() as patch:
    patch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(open_cues(cache_dir)) == ["perspective"]
  files["perspective.zip"] = original
  assert open_cues(cache_dir) == {}


def test_a_split_list_beside_an_empty_zip_is_used(
  hub, cache_dir, data_dir, open_builder, assert_is_toy_perspective
):
  write_files(cache_dir / "downloads", read_files(data_dir, SPLIT_LIST) | {"perspective.zip": b""})
  assert_is_toy_perspective(open_builder())


def test_an_unavailable_photo_archive_affects_only_perspective(hub, cache_dir):
  del hub.repositories[NEURVPS]
  ((task, reason),) = open_cues(cache_dir).items()
  assert task == "perspective"
  assert f"Cannot download from {hub.url}/yichaozhou/neurvps" in reason


def test_a_download_never_replaces_the_users_file(hub, cache_dir, open_builder):
  write_files(cache_dir / "downloads", {"size_v2.zip": b"mine"})
  with pytest.raises(InputError, match=r"Cannot open .*size_v2\.zip.*Delete it"):
    open_builder(Size)
  assert (cache_dir / "downloads/size_v2.zip").read_bytes() == b"mine"


def test_photos_put_in_the_download_directory_are_used_and_kept(
  hub, cache_dir, photos, open_builder, assert_is_toy_perspective
):
  directory = write_files(cache_dir / "downloads/perspective_v1/images", photos)
  assert_is_toy_perspective(open_builder())
  assert hub.downloads == ["perspective.zip"]
  # The archive supplies only what is absent.
  (directory / "ava/test0.jpg").unlink()
  (directory / "ava/test2.jpg").write_bytes(b"mine")
  expected, builder = read_files(directory), open_builder()
  assert builder.read_image("images/ava/test0.jpg") == photos["ava/test0.jpg"]
  assert builder.read_image("images/ava/test2.jpg") == b"mine"
  cache.clear(cache_dir, ["all"])
  assert read_files(directory) == expected


def test_diws_pickles_are_downloaded_although_its_csv_files_are_present(
  hub, data_dir, cache_dir, open_builder
):
  directory = write_files(cache_dir / "downloads/diw", read_files(data_dir / "diw", "*/*"))
  write_files(directory / "DIW_Annotations", read_files(data_dir / "diw", "*.csv"))
  hub.error_status = 503
  with pytest.raises(ManualDownloadError, match="Cannot download"):
    open_builder(Diw)
  hub.error_status = None
  assert open_builder(Diw).instances == open_builder(Diw, data_dir).instances
  assert hub.downloads == ["diw.zip"]


def test_the_cache_counts_and_clears_its_downloads_and_nothing_else(
  hub, cache_dir, data_dir, open_builder
):
  open_cues(cache_dir)
  open_builder(NyuV2, data_dir)  # It stores the indices of the test frames.
  directory = cache_dir / "downloads"
  names = ("diw.zip", "tmm17.tar.xz", "Data/notes.txt", "perspective_v1.zip", "size_v2.zip")
  user_files = dict.fromkeys(names, b"mine" * 10_000)
  write_files(directory, user_files | {".cache/huggingface/download/a.incomplete": bytes(5000)})
  for path in sorted(directory.rglob("*"), reverse=True):  # As against a scratch purge.
    os.utime(path)
  files = hub.repositories[DEPTHCUES] | hub.repositories[NEURVPS]
  expected = 5000 + sum(len(files[name]) for name in hub.downloads if name != "size_v2.zip")
  assert 0 <= cache.usage(cache_dir)["downloads"] - expected < 1000  # The client's metadata.
  assert cache.usage(cache_dir)["records"] == sum(
    map(len, read_files(cache_dir / "records").values())
  )
  cache.clear(cache_dir, ["all"])
  assert set(cache.usage(cache_dir).values()) == {0}
  assert read_files(cache_dir / "records") == {}
  assert {k: v for k, v in read_files(directory).items() if ".cache" not in k} == user_files
  assert not list(directory.rglob("*.incomplete"))


def test_a_small_download_is_recognised_by_its_git_blob_id(tmp_path):
  # From `git hash-object` of "hello\n".
  metadata = b"commit\nce013625030ba8dba906f756967f9e9ca394464a\n1.0\n"
  write_files(tmp_path, {"a": b"hello\n", ".cache/huggingface/download/a.metadata": metadata})
  assert tmp_path / "a" in downloads.list_downloads(tmp_path, [re.compile("a")])
  (tmp_path / "a").write_bytes(b"hallo\n")
  assert downloads.list_downloads(tmp_path, [re.compile("a")]) == []


def rename_as_in_the_label_zip(name):
  return name.replace("ava/", "AVA_landscape/").replace("flickr/", "Flickr/")


LAYOUTS = {
  "neurvps": lambda name: f"tmm17/{name}",
  "no top directory": lambda name: f"./{name}",
  "flat": lambda name: name.partition("/")[2],
  "deep": lambda name: f"data/vnet/tmm17-data/{name}",
  "labels apart": lambda name: rename_as_in_the_label_zip(name) if ".txt" in name else name,
  "upper case": str.upper,
  "other suffix": lambda name: name.replace(".jpg", ".jpeg"),
}
CONTAINERS = {
  "tar.xz": lambda files: {"tmm17.tar.xz": create_tar_xz(files)},
  "zip": lambda files: {"tmm17.zip": create_zip(files)},
  "directory": lambda files: {f"tmm17/{name}": content for name, content in files.items()},
  "task directory": lambda files: {f"perspective_v1/x/{k}": v for k, v in files.items()},
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_photos_are_found_by_base_name_and_the_data_directory_is_only_read(
  layout, container, source, photos, open_builder, assert_is_toy_perspective
):
  files = {LAYOUTS[layout](name): content for name, content in photos.items()}
  write_files(source, CONTAINERS[container](files | {"__MACOSX/ava/._test0.jpg": b"junk"}))
  expected = read_files(source)
  assert_is_toy_perspective(open_builder(source=source))
  assert read_files(source) == expected


def test_records_from_the_archive_equal_those_from_the_published_layout(
  source, photo_archive, data_dir, open_builder
):
  write_files(source, {"tmm17.tar.xz": photo_archive})
  actual, expected = (open_builder(source=path) for path in (source, data_dir))
  for builder in (actual, expected):
    builder.prepare()
  assert actual.input_digest("test") == expected.input_digest("test")


def test_linked_and_top_level_directories_are_searched(
  source, photos, tmp_path, open_builder, assert_is_toy_perspective
):
  write_files(source, {rename_as_in_the_label_zip(k): v for k, v in photos.items() if ".txt" in k})
  directory = write_files(tmp_path / "elsewhere", {k: v for k, v in photos.items() if ".jpg" in k})
  (source / "perspective_v1/photos").symlink_to(directory)
  (directory / "cycle").symlink_to(directory)
  assert_is_toy_perspective(open_builder(source=source))


def test_a_replaced_archive_is_decompressed_again(source, photos, open_builder):
  for content in (b"first", b"second" * 50):
    write_files(source, {"tmm17.tar.xz": create_tar_xz(photos | {"ava/test0.jpg": content})})
    assert open_builder(source=source).read_image("images/ava/test0.jpg") == content


@pytest.mark.parametrize(
  ("listed", "files", "expected"),
  [
    (["ava/1", "flickr/1"], {"AVA_landscape/1.jpg": b"a", "Flickr/1.jpg": b"f"}, [b"a", b"f"]),
    (["ava/1"], {"a/1.jpg": b"same", "b/1.jpg": b"same"}, [b"same"]),
    (["ava/1"], {"ava/1.jpg": b"photo", "ava/1.png": b"plot", "1.jpg": b"other"}, [b"photo"]),
    (["ava/1"], {"a/1.jpg": b"x", "b/1.jpg": b"y"}, "ambiguous.*a/1.jpg, b/1.jpg.*differ"),
    (["ava/1"], {"ava/1.JPG": b"x", "ava/1.jpeg": b"y"}, "ambiguous"),
    (["ava/1", "flickr/1"], {"1.jpg": b"x"}, "ambiguous.*the same base name"),
    (["ava/1"], {"flickr/1.jpg": b"x"}, "lacks 1 photos and label files: images/ava/1.jpg"),
  ],
)
def test_a_shared_base_name_is_resolved_or_refused(listed, files, expected, tmp_path):
  split_lists = {"test": [f"{listed[0]}.jpg"], "val": [f"{listed[-1]}.jpg"]}
  labels = {f"perspective_v1/images/{name}.txt": b"9 9 0 0 1 1 0 1 1 0" for name in listed}
  archive = {"tmm17.tar.xz": create_tar_xz(files), SPLIT_LIST: json.dumps(split_lists).encode()}
  source = write_files(tmp_path / "data", labels | archive)

  def read_photo(split):
    builder = Perspective(source_dir=source, data_dir=tmp_path / "records", splits=[split])
    return builder.read_image(builder.instances[split][0].image)

  if isinstance(expected, str):
    with pytest.raises(ManualDownloadError, match=expected):
      read_photo("test")
  else:
    assert [read_photo("test"), read_photo("val")] == [expected[0], expected[-1]]


@pytest.mark.parametrize("name", ["../../../escaped.txt", "{}/escaped.txt", "a/../../escaped.txt"])
def test_a_member_that_leaves_the_archive_is_refused(name, source, photos, open_builder, tmp_path):
  write_files(source, {"tmm17.tar.xz": create_tar_xz(photos | {name.format(tmp_path): b"x"})})
  with pytest.raises(InputError, match=r"entries that leave it: .*escaped\.txt"):
    open_builder(source=source)
  assert {path.name for path in tmp_path.rglob("*.*")} == {"tmm17.tar.xz", SPLIT_LIST.split("/")[1]}


@pytest.mark.parametrize("link_type", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_links_in_an_archive_are_not_followed(link_type, source, photos, open_builder, tmp_path):
  outside = write_files(tmp_path / "outside", {"photo.jpg": b"private"})
  links = [("ava", link_type, str(outside)), ("test0.jpg", link_type, str(outside / "photo.jpg"))]
  files = {name: content for name, content in photos.items() if name != "ava/test0.jpg"}
  write_files(source, {"tmm17.tar.xz": create_tar_xz(files, links)})
  with pytest.raises(ManualDownloadError, match=r"lacks 1 .*: images/ava/test0\.jpg"):
    open_builder(source=source)
  assert read_files(outside) == {"photo.jpg": b"private"}


@pytest.mark.parametrize("end", [0, 100, 5000, -4])
def test_a_truncated_archive_is_named_and_leaves_no_file(
  end, source, photo_archive, open_builder, cache_dir
):
  write_files(source, {"tmm17.tar.xz": photo_archive[:end]})
  with pytest.raises(ManualDownloadError, match=r"Cannot unpack .*tmm17\.tar\.xz.*Delete it"):
    open_builder(source=source)
  assert not any(read_files(cache_dir).values())


KILLED_WHILE_UNPACKING = """
import os, pathlib, signal, sys, types
sys.modules["tfds_builders"] = package = types.ModuleType("tfds_builders")  # Skips importing TFDS.
package.__path__ = [sys.argv[1]]
from tfds_builders import archives
archives.shutil.copyfileobj = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
archives.open_tar_xz(*map(pathlib.Path, sys.argv[2:]))
"""


def test_a_killed_or_damaged_decompression_is_repeated(
  source, photo_archive, cache_dir, open_builder, assert_is_toy_perspective
):
  write_files(source, {"tmm17.tar.xz": photo_archive})
  paths = [pathlib.Path(archives.__file__).parent, source / "tmm17.tar.xz", cache_dir / "records"]
  assert subprocess.call([sys.executable, "-c", KILLED_WHILE_UNPACKING, *paths]) == -signal.SIGKILL
  assert [path.suffix for path in cache_dir.rglob("*.*")] == [".partial"]
  assert_is_toy_perspective(open_builder(source=source))
  (unpacked,) = cache_dir.rglob("*.*")
  os.truncate(unpacked, 1000)
  assert_is_toy_perspective(open_builder(source=source))


@pytest.fixture
def bucket():
  path = upath.UPath(f"memory://{uuid.uuid4().hex}")
  yield path
  storage.remove(path)


@pytest.mark.parametrize("container", CONTAINERS)
def test_photos_are_found_in_a_bucket(
  container, bucket, source, photos, open_builder, assert_is_toy_perspective
):
  write_files(bucket, read_files(source) | CONTAINERS[container](photos))
  assert_is_toy_perspective(open_builder(source=str(bucket)))


def test_finding_a_zip_lists_only_the_top_of_a_bucket_and_only_once(bucket, data_dir, monkeypatch):
  size_zip = create_zip(read_files(data_dir, "size_v2/**/*"))
  write_files(bucket, read_files(data_dir, "diw/**/*") | {"Size.zip": size_zip})
  system, calls = type(fsspec.filesystem("memory")), []

  def record_calls(name):
    method = getattr(system, name)

    def call(self, path, *args, **kwargs):
      calls.append((name, path))
      return method(self, path, *args, **kwargs)

    monkeypatch.setattr(system, name, call)

  for name in ("ls", "find", "glob"):  # In Cloud Storage, the last two list every object.
    record_calls(name)
  assert folders.find_folder(bucket, "size_v2", Size.LANDMARKS).landmark == Size.LANDMARKS[0]
  assert calls == [("ls", bucket.path)]
