"""Identifies, by their content, the files that releases without a manifest wrote."""

import base64
import datetime
import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from depthcues_jax import saved_probes, storage

_PAGE_PATTERN = rb'<!doctype html>\n<html lang="en">\n.{,400}<title>DepthCues report</title>'
_FIGURE_PATTERN = r"(scores|layers|training|losses|fine-tuning|cues-against-[a-z-]+)(-\d+)?\.pdf"
_TABLE_PREFIXES = {
  "leaderboard.md": "| Rank | Model | Average | p |",
  "leaderboard.tex": "\\begin{table*}\n\\centering\n\\caption{Protocol: ",
  "leaderboard.csv": "\ufefftable,rank,model,baseline,task,metric,mean,std,layer,low,high,p,",
}
_COMPARISONS_PREFIX = "\ufeffbackbone,task,metric,original,original_layer,tuned,tuned_layer,"
_MAX_RENDER_SECONDS = 120  # Between a chart's SVG and its PDF.


def find_report_files(root: pathlib.Path) -> Iterator[str]:
  """The page, and each PDF that has the size and the creation time of one of the page's charts."""
  page = _read_file(root / "report.html")
  if not re.match(_PAGE_PATTERN, page, re.DOTALL):
    return
  yield "report.html"
  images = re.findall(rb"data:image/svg\+xml;base64,((?:[\w+/]{4}){1,400})", page)
  charts = [_parse_svg_header(base64.b64decode(image)) for image in images]
  for path in root.glob("figures/*.pdf"):
    if re.fullmatch(_FIGURE_PATTERN, path.name) and (pdf := _parse_pdf_header(_read_file(path))):
      times = [svg.creation_time for svg in charts if svg and svg.size == pdf.size]
      if any(0 <= (pdf.creation_time - x).total_seconds() <= _MAX_RENDER_SECONDS for x in times):
        yield f"figures/{path.name}"


def find_table_files(root: pathlib.Path) -> list[str]:
  return [name for name, prefix in _TABLE_PREFIXES.items() if _has_prefix(root / name, prefix)]


def find_comparison_files(root: pathlib.Path) -> list[str]:
  return ["comparisons.csv"] if _has_prefix(root / "comparisons.csv", _COMPARISONS_PREFIX) else []


def find_result_files(directories: Mapping[str, str], root: pathlib.Path) -> Iterator[str]:
  """The files of a result that is not in `results.json`, because its run was killed while saving.

  `directories` maps each kind of file to its directory, relative to `root`.
  """
  details = root / directories["details"]
  if not _has_prefix(details / "run.json", '{"config": {"backbone": ['):
    return
  patterns = {"details": r"run\.json|(curves|examples)\.jsonl|\d\.jpg"}
  patterns["predictions"] = r"seed_\d+\.csv"
  if _read_file(details / "curves.jsonl"):  # Otherwise any depth maps are the input of `score`.
    patterns["predictions"] += r"|seed_\d+/[^/]+\.npy"
    patterns["probes"] = saved_probes.FILE_PATTERN
    patterns["tensorboard"] = r"events\.out\.tfevents\..+"
  for kind, pattern in patterns.items():
    for name in storage.sizes(directory := root / directories[kind]):
      is_other_table = name.endswith(".csv") and not _has_prefix(directory / name, "id,image,")
      if re.fullmatch(pattern, name) and not is_other_table:
        yield f"{directories[kind]}/{name}"


class _ChartHeader(NamedTuple):
  size: list[float]  # In points.
  creation_time: datetime.datetime  # Local, to the second.


def _parse_svg_header(svg: bytes) -> _ChartHeader | None:
  match = re.search(rb'viewBox="0 0 ([\d.]+) ([\d.]+)".*?<dc:date>(.{19})', svg, re.DOTALL)
  return _parse_header(*match.groups()) if match else None


def _parse_pdf_header(pdf: bytes) -> _ChartHeader | None:
  size = re.search(rb"/MediaBox \[ 0 0 ([\d.]+) ([\d.]+) \]", pdf)
  time = re.search(rb"/CreationDate \(D:(\d{8})(\d{6})", pdf)
  return _parse_header(size[1], size[2], b"T".join(time.groups())) if size and time else None


def _parse_header(width: bytes, height: bytes, time: bytes) -> _ChartHeader | None:
  try:
    size = [round(float(side), 2) for side in (width, height)]
    return _ChartHeader(size, datetime.datetime.fromisoformat(time.decode()))
  except ValueError:
    return None


def _has_prefix(path: pathlib.Path, prefix: str) -> bool:
  return _read_file(path, len(prefix.encode())) == prefix.encode()


def _read_file(path: pathlib.Path, byte_count: int = -1) -> bytes:
  if not path.is_file():
    return b""
  with path.open("rb") as file:
    return file.read(byte_count)
