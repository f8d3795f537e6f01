"""Finds a checkpoint's files in a folder, on the Hugging Face hub, or at a URL."""

import hashlib
import http.client
import json
import pathlib
import tempfile
import urllib.parse
import urllib.request
from typing import Any

import huggingface_hub

from depthcues_jax.backbones import hub
from depthcues_jax.progress import progress_bar
from tfds_builders.errors import InputError

_UNET_CONFIG = "unet/config.json"
_WEIGHTS = (
  "model.safetensors",
  "model.safetensors.index.json",
  "diffusion_pytorch_model.safetensors",
  "diffusion_pytorch_model.safetensors.index.json",
  "pytorch_model.bin",
)


def is_folder(location: str) -> bool:
  return pathlib.Path(location).expanduser().is_dir()


def is_url(location: str) -> bool:
  return location.startswith(("https://", "http://"))


def find(location: str, *names: str) -> pathlib.Path | None:
  """The local path of the first of `names` that a checkpoint has, downloaded if need be."""
  if not is_folder(location):
    return hub.download_first(location, names)
  paths = (pathlib.Path(location).expanduser() / name for name in names)
  return next((path for path in paths if path.is_file()), None)


def find_config(location: str) -> pathlib.Path | None:
  """The checkpoint's config.json, or its UNet's in diffusers' layout, which has no other."""
  return find(location, "config.json", _UNET_CONFIG)


def is_diffusers_layout(location: str) -> bool:
  path = find_config(location)
  # The second lookup rules out a checkpoint whose own directory is named unet.
  return bool(path and path.match(_UNET_CONFIG) and path == find(location, _UNET_CONFIG))


def fetch(location: str, name: str) -> pathlib.Path:
  if path := find(location, name):
    return path
  raise InputError(f"{location} has no {name}.")


def read_json(path: pathlib.Path) -> dict[str, Any]:
  try:
    return dict(json.loads(path.read_bytes()))
  except (ValueError, TypeError) as error:
    raise InputError(f"{path} is not a JSON object: {error}.") from error


def weight_files(location: str, part: str = "") -> list[pathlib.Path]:
  """The file that holds the weights in one subfolder of a checkpoint, or all its shards."""
  if is_url(location):
    return [_download(location)]
  prefix = f"{part}/" if part else ""
  if path := find(location, *(prefix + name for name in _WEIGHTS)):
    if path.suffix != ".json":
      return [path]
    shards = set(read_json(path).get("weight_map", {}).values())
    return [fetch(location, prefix + shard) for shard in sorted(shards)]
  pickles = list(pathlib.Path(location).expanduser().glob(f"{prefix}*.pth"))
  if len(pickles) == 1:
    return pickles
  raise InputError(
    f"{location} has no {prefix}model.safetensors, nor shards of one, nor a pytorch_model.bin or a"
    " single .pth file."
  )


def _download(url: str) -> pathlib.Path:
  """Keeps the file beside the hub's. It gets its name only once it is whole."""
  source = hashlib.sha256(url.encode()).hexdigest()[:12]
  folder = huggingface_hub.cached_assets_path("depthcues-jax", "weights", source)
  path = folder / pathlib.PurePath(urllib.parse.urlsplit(url).path).name
  if path.exists():
    return path
  try:
    with (
      urllib.request.urlopen(url, timeout=60) as response,
      tempfile.TemporaryDirectory(dir=folder) as scratch,
      progress_bar(path.name, (response.length or 0) >> 20, "MiB") as bar,
    ):
      partial = pathlib.Path(scratch, path.name)
      with partial.open("wb") as file:
        while chunk := response.read(2**20):
          file.write(chunk)
          bar.update(len(chunk) >> 20)
      if response.length:
        raise http.client.HTTPException(f"{response.length:,} bytes are missing")
      partial.replace(path)
  except (OSError, http.client.HTTPException) as error:
    raise InputError(
      f"The download of {url} failed or was cut off ({error}). Run the command again, or save the"
      f" file as {path}."
    ) from error
  return path
