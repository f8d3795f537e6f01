"""Checkpoints from folders, from a stand-in for the hub, from URLs and from users' factories."""

import dataclasses
import functools
import hashlib
import http.server
import json
import pathlib
import re
import shutil
import sys
import threading

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import toys

import depthcues_jax as dc
from depthcues_jax import extraction
from depthcues_jax.backbones import download_weights, files, find_checkpoint
from depthcues_jax.backbones.registry import REGISTRY

COMMIT = "c0ffee" + "0" * 34
FILE_URL_PREFIX = r"^/org/\w+/(resolve/\w+/)?"
DIFFUSION = pathlib.Path(__file__).parent / "golden/backbones/stablediffusion"


@pytest.fixture
def server(tmp_path, monkeypatch):
  """Serves a folder as the hub would, for repositories named org/<behaviour>."""
  served = toys.write_checkpoint(tmp_path / "served", toys.vit_tensors())

  class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
      behaviour, file = self.path.split("/")[2], served / re.sub(FILE_URL_PREFIX, "", self.path)
      faults = {"gated": (403, "GatedRepo"), "missing": (404, "RepoNotFound")}
      status, code = faults.get(behaviour, (200, "") if file.exists() else (404, "EntryNotFound"))
      code = "" if behaviour == "mirror" else code
      content = file.read_bytes() if status == 200 else b""
      self.send_response(status)
      etag = hashlib.sha256(content).hexdigest()
      headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": f'"{etag}"'}
      for name, value in (headers | {"Content-Length": len(content)}).items():
        self.send_header(name, value)
      self.end_headers()
      return content[:100] if behaviour == "cut" and file.suffix != ".json" else content

    def do_GET(self):
      if not self.path.startswith("/api/"):
        self.wfile.write(self.do_HEAD())
        return
      listing = [
        {"type": "file", "path": str(x.relative_to(served)), "size": x.stat().st_size, "oid": "0"}
        for x in served.rglob("*.*")
      ]
      self.send_response(200)
      self.end_headers()
      reply = listing if "/tree/" in self.path else {"id": "org/whole", "sha": COMMIT}
      self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
      pass

  with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
    threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
    url = f"http://127.0.0.1:{httpd.server_port}"
    download = functools.partial(huggingface_hub.hf_hub_download, endpoint=url, token=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    # The parent has the name of the cache's own subdirectory, which must not be taken for it.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "snapshots/hub"))
    assets = functools.partial(huggingface_hub.cached_assets_path, assets_dir=tmp_path / "assets")
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", assets)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield url
    httpd.shutdown()


def test_a_hub_id_loads_and_then_loads_offline(server, checkpoint, monkeypatch):
  model = dc.load_backbone("org/whole")
  assert model.source == f"org/whole@{COMMIT}"
  assert model.weights_digest == dc.load_backbone(checkpoint).weights_digest
  offline = functools.partial(huggingface_hub.hf_hub_download, local_files_only=True)
  monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
  assert dc.load_backbone("org/whole").source == model.source


def test_an_adapter_loads_from_the_hub(server, checkpoint, tmp_path):
  toys.adapter_for(dc.load_backbone(checkpoint)).write(tmp_path / "served")
  ours, local = (dc.load_backbone(f"joined:{name}") for name in ("org/whole", tmp_path / "served"))
  assert ours.weights_digest == local.weights_digest


def test_a_mirror_that_does_not_say_why_a_file_is_absent_serves_too(server, tmp_path, monkeypatch):
  assert dc.load_backbone("org/mirror").preprocessing.resize == "bicubic"
  (tmp_path / "served/preprocessor_config.json").write_text('{"resample": 2}')
  assert dc.load_backbone("org/mirror").preprocessing.resize == "bilinear"
  offline = functools.partial(huggingface_hub.hf_hub_download, local_files_only=True)
  monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
  assert dc.load_backbone("org/mirror").preprocessing.resize == "bilinear"


@pytest.mark.parametrize(
  ("name", "message"),
  [
    ("org/gated", "org/gated is gated. Accept its terms"),
    ("org/missing", "'org/missing' is neither a folder nor a model on the Hugging Face hub"),
    ("org/cut", "download of model.safetensors from 'org/cut' .* failed or was cut off"),
  ],
)
def test_a_failed_download_has_one_message(name, message, server, monkeypatch):
  monkeypatch.setattr("time.sleep", lambda _: None)  # The hub's client waits between attempts.
  with pytest.raises(dc.InputError, match=message):
    dc.load_backbone(name)


def test_a_url_is_kept_only_once_it_is_whole(server, tmp_path):
  with pytest.raises(dc.InputError, match=r"cut off .*bytes are missing.*save the file as"):
    files.weight_files(f"{server}/org/cut/model.safetensors")
  assert not list(tmp_path.glob("assets/**/model.safetensors"))
  (path,) = files.weight_files(f"{server}/org/whole/model.safetensors")
  assert path.is_relative_to(tmp_path)
  assert path.read_bytes() == (tmp_path / "served/model.safetensors").read_bytes()
  (tmp_path / "served/model.safetensors").unlink()
  assert files.weight_files(f"{server}/org/whole/model.safetensors") == [path]


def write_shards(directory):
  tensors = toys.vit_tensors()
  (toys.write_checkpoint(directory, tensors) / "model.safetensors").unlink()
  homes = {name: f"part{index % 2}.safetensors" for index, name in enumerate(tensors)}
  for shard in set(homes.values()):
    part = {name: x for name, x in tensors.items() if homes[name] == shard}
    safetensors.numpy.save_file(part, directory / shard)
  (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def write_diffusion(directory):
  shutil.rmtree(directory)
  shutil.copytree(DIFFUSION, directory)


def write_adapter(directory):
  base = dc.load_backbone(toys.write_checkpoint(directory.with_name("base"), toys.vit_tensors()))
  toys.adapter_for(base).write(directory)


def go_offline(monkeypatch):
  monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("write", [write_shards, write_diffusion, write_adapter])
@pytest.mark.parametrize("method", ["hf download", "download_weights", "mirror", "load_backbone"])
def test_a_downloaded_repository_loads_offline(method, write, server, tmp_path, monkeypatch):
  write(tmp_path / "served")
  name = "org/mirror" if method == "mirror" else "org/whole"
  if method == "hf download":
    huggingface_hub.snapshot_download(name, endpoint=server, token=False)
  else:
    (dc.load_backbone if method == "load_backbone" else download_weights)(name)
  go_offline(monkeypatch)
  assert (
    dc.load_backbone(name).weights_digest == dc.load_backbone(tmp_path / "served").weights_digest
  )


def test_shards_load_offline_from_a_cache_without_a_file_listing(server, tmp_path, monkeypatch):
  write_shards(tmp_path / "served")
  (tmp_path / "served/preprocessor_config.json").write_text('{"resample": 2}')
  for path in (tmp_path / "served").iterdir():
    huggingface_hub.hf_hub_download("org/whole", path.name)
  go_offline(monkeypatch)
  assert dc.load_backbone("org/whole").preprocessing.resize == "bilinear"


def test_an_uncached_preprocessor_config_is_not_taken_for_absent(server, tmp_path, monkeypatch):
  (tmp_path / "served/preprocessor_config.json").write_text('{"resample": 2}')
  huggingface_hub.snapshot_download(
    "org/whole", endpoint=server, ignore_patterns="pre*", token=False
  )
  go_offline(monkeypatch)
  with pytest.raises(dc.InputError, match=r"preprocessor_config.json of .* the `download` command"):
    dc.load_backbone("org/whole")


def test_download_weights_caches_only_what_loading_reads(server, checkpoint, tmp_path, monkeypatch):
  def list_cached_files():
    return {path.name for path in tmp_path.glob(f"snapshots/hub/*/snapshots/{COMMIT}/*")}

  (tmp_path / "served/pytorch_model.bin").touch()
  adapter = dataclasses.replace(toys.adapter_for(dc.load_backbone(checkpoint)), base="org/whole")
  adapter.write(tmp_path / "adapter")
  monkeypatch.setattr("jax.device_put", pytest.fail)
  for backbone in ("chance", "random:resnet18", checkpoint, "toys:backbone:1", toys.backbone()):
    download_weights(backbone)
  assert not list_cached_files()
  download_weights("random:org/whole")
  assert list_cached_files() == {"config.json"}
  download_weights(f"joined:{tmp_path / 'adapter'}")
  assert list_cached_files() == {"config.json", "model.safetensors"}


def test_shards_load_as_one_file_does(checkpoint, tmp_path):
  write_shards(tmp_path)
  assert dc.load_backbone(tmp_path).weights_digest == dc.load_backbone(checkpoint).weights_digest
  (tmp_path / "part1.safetensors").unlink()
  with pytest.raises(dc.InputError, match=r"has no part1\.safetensors"):
    dc.load_backbone(tmp_path)


@pytest.mark.parametrize(
  ("config", "named"),
  [
    ({"model_type": "swin"}, "model_type='swin'"),
    ({"model_type": "siglip2"}, "model_type='siglip2'"),
    ({"model_type": "vit", "hidden_act": "relu"}, "hidden_act='relu'"),
    ({"model_type": "vit", "image_size": [16, 32]}, r"image_size=\[16, 32\]"),
    ({"model_type": "dpt", "is_hybrid": True}, "is_hybrid=True"),
    ({"model_type": "resnet", "downsample_in_bottleneck": True}, "downsample_in_bottleneck=True"),
    ({"architecture": "resnet50d"}, "architecture='resnet50d'"),
    ({"architecture": "vit_base_patch16_224", "model_args": {"qk_norm": True}}, "qk_norm=True"),
    ({"enc_embed_dim": 8, "pos_embed": "learned"}, "pos_embed='learned'"),
  ],
)
def test_what_is_not_built_in_is_refused_by_name(config, named, tmp_path):
  toys.write_checkpoint(tmp_path, {})
  (tmp_path / "config.json").write_text(json.dumps(config))
  with pytest.raises(dc.InputError, match=f"{named}.*timm:NAME.*package.module:factory:ARG"):
    find_checkpoint(str(tmp_path))


def test_older_and_newer_forms_of_config_files_are_read(tmp_path):
  def read(**documents):
    folder = tmp_path / str(len(list(tmp_path.iterdir())))
    folder.mkdir()
    for name, content in documents.items():
      (folder / f"{name}.json").write_text(json.dumps(content))
    return find_checkpoint(f"random:{folder}")

  stated = {"input_size": [3, 288, 288], "interpolation": "bilinear", "mean": 0.1, "std": 0.2}
  expected = dc.Preprocessing(288, "bilinear", 0.1, 0.2)
  assert read(config={"architecture": "resnet18", **stated}).preprocessing == expected
  clip = read(
    config={
      "model_type": "clip",
      "vision_config": {"num_attention_heads": 2},
      "vision_config_dict": {"num_attention_heads": 4, "image_size": 288},
    },
    preprocessor_config={"resample": 3},
    processor_config={"image_processor": {"resample": 2, "image_mean": 0.1, "image_std": 0.2}},
  )
  assert (clip.spec.heads, clip.preprocessing) == (4, expected)


def test_a_config_that_omits_its_librarys_defaults_is_read(tmp_path):
  def read_spec(**config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return find_checkpoint(f"random:{tmp_path}").spec

  assert read_spec(model_type="resnet") == REGISTRY["resnet50"].spec
  assert read_spec(model_type="convnext", depths=None).depths == (3, 3, 9, 3)
  assert read_spec(model_type="depth_anything").width == 384
  assert read_spec(enc_embed_dim=768) == REGISTRY["croco-b16"].spec
  dust3r = read_spec(head_type="linear", output_mode="pts3d", pos_embed="RoPE100")
  assert (dust3r.width, dust3r.depth, dust3r.heads) == (512, 8, 16)


def test_quantised_weights_are_refused(tmp_path):
  tensors = {name: x.astype(np.int8) for name, x in toys.vit_tensors().items()}
  with pytest.raises(dc.InputError, match="as I8"):
    dc.load_backbone(toys.write_checkpoint(tmp_path, tensors))


def test_what_needs_pytorch_names_the_extra(tmp_path, monkeypatch):
  for package in ("torch", "timm"):
    monkeypatch.setitem(sys.modules, package, None)
  (tmp_path / "weights.pth").touch()
  croco = dataclasses.replace(REGISTRY["croco-b16"], location=str(tmp_path))
  for attempt in (lambda: croco.fill(None), lambda: find_checkpoint("timm:resnet18")):
    with pytest.raises(dc.InputError, match=r'pip install -e ".\[torch\]"'):
      attempt()


def from_seed(seed="0"):
  return toys.backbone(int(seed.rpartition(":")[2]))


def test_a_series_from_a_factory_compiles_once_and_shares_no_features(config):
  def features(name):
    return dc.extract_features(name, task="size", layers=1, **config)[1]

  first = features("test_loading:from_seed")
  programs = extraction._compute_grids.jitted._cache_size()
  second = features("test_loading:from_seed:c:/a/path:1")
  assert extraction._compute_grids.jitted._cache_size() == programs
  assert not np.allclose(first, second)
  np.testing.assert_array_equal(second, features(toys.backbone(1)))


@pytest.mark.parametrize(
  ("name", "message"),
  [
    ("no_such_package.models:make:a.npz", "Cannot import no_such_package.models"),
    ("toys:make", "toys has no function 'make'"),
    ("toys:vit_tensors", "returned a dict, not a Backbone"),
    ("random:resnet19", "Unknown backbone 'resnet19'. Did you mean 'resnet18'"),
  ],
)
def test_a_wrong_name_is_explained(name, message):
  with pytest.raises(dc.InputError, match=message):
    dc.load_backbone(name)
