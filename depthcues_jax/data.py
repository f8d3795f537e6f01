"""A task's splits: their records for the backbone, and their labels for the probes."""

import dataclasses
import pathlib
import shutil
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from depthcues_jax import data_checks, demo, resampling, storage
from depthcues_jax.progress import progress_bar
from depthcues_jax.records import Records
from depthcues_jax.settings import DEMO_DATA, Settings
from depthcues_jax.tasks import Task
from tfds_builders import TaskBuilder, nyuv2

# A view of an image is the step along its x and y axes. Mirroring negates that coordinate.
View = tuple[int, int]
UPRIGHT: tuple[View, ...] = ((1, 1),)
FLIPS: tuple[View, ...] = ((1, 1), (-1, 1), (1, -1), (-1, -1))
SYNTHETIC = "synthetic scenes"


@dataclasses.dataclass(frozen=True)
class DepthTargets:
  """Stands in for an array [examples, size, size] of depth maps, which would not fit in memory."""

  records: Any = dataclasses.field(repr=False)
  size: int = nyuv2.SIDE

  def __len__(self) -> int:
    return len(self.records)

  def __getitem__(self, rows: Any) -> np.ndarray:
    maps = [self.of_record(self.records[row]) for row in np.ravel(rows).tolist()]
    return np.reshape(maps, (*np.shape(rows), self.size, self.size))

  def of_record(self, record: Mapping[str, Any]) -> np.ndarray:
    return self.sample(record["depth"])

  def sample(self, depth: np.ndarray) -> np.ndarray:
    """Resizes by nearest neighbour, which never blends a hole with its surroundings."""
    return resampling.resize_nearest(depth, self.size)


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
  """A split's examples. Features and targets have a row for each view of each example, in turn."""

  name: str
  records: Any  # One an image.
  positions: list[list[int]]  # For each record, its examples' places in annotation order.
  images: list[str]  # For each example.
  labels: Any  # For each example: an array, or `DepthTargets`.
  digest: str  # Of the records, without their labels unless those are depth maps.
  views: tuple[View, ...] = UPRIGHT
  departures: tuple[str, ...] = ()  # How it differs from the published split.
  load_seconds: float = 0  # The wall time of `load_split`.
  anomalies: data_checks.AnomalyCounts = dataclasses.field(default_factory=dict)

  def __len__(self) -> int:
    return len(self.labels)

  @property
  def row_count(self) -> int:
    return len(self) * len(self.views)

  def targets(self) -> Any:
    """The label of each row."""
    if self.views == UPRIGHT:
      return self.labels
    return (self.labels[:, None] * np.array(self.views, np.float32)).reshape(-1, 2)

  def record_of_example(self) -> np.ndarray:
    records = np.empty(len(self), int)
    for record, positions in enumerate(self.positions):
      records[positions] = record
    return records

  def to_plain(self) -> dict[str, Any]:
    """Plain values, from which another host can make the same split."""
    labels = None if isinstance(self.labels, DepthTargets) else self.labels
    return vars(self) | {"records": self.records.folder, "labels": labels}

  @classmethod
  def from_plain(cls, fields: dict[str, Any], settings: Settings) -> "Split":
    place = (settings.cache_dir, fields["records"], fields["name"])
    records = Records(*place, count=len(fields["positions"]))
    labels = DepthTargets(records) if fields["labels"] is None else fields["labels"]
    return dataclasses.replace(cls(**fields), records=records, labels=labels)

  def at_size(self, size: int) -> "Split":
    """Depth maps are resized along with the images. Other labels do not depend on the size."""
    if not isinstance(self.labels, DepthTargets):
      return self
    return dataclasses.replace(self, labels=DepthTargets(self.records, size))


def open_builder(task: Task, split: str, settings: Settings) -> TaskBuilder:
  """Finds a split's files, or downloads or renders them, and checks the annotations.

  Each split has a builder of its own, so that it needs and invalidates no other.
  """
  source, local = settings.data_dir, storage.local_twin(settings.cache_dir)
  if source == DEMO_DATA:
    source = _render_demo(task, local / f"demo-v{demo.VERSION}")
  return task.builder(
    source_dir=source,
    data_dir=local / "records",
    download_dir=local / "downloads",
    splits=(split,),
    limit=settings.limit,
  )


def views_of(task: Task, split: str) -> tuple[View, ...]:
  return FLIPS if task.flips and split == "train" else UPRIGHT


def verify(task: Task, builder: TaskBuilder) -> None:
  """Reads and checks a split's files as `load_split` would, and writes no records."""
  (name,) = builder.instances
  builder.verify(lambda total: progress_bar(f"{task.name}: {name} files", total, "images"))
  data_checks.check_split(builder)


def load_split(
  task: Task,
  builder: TaskBuilder,
  settings: Settings,
  *,
  images: bool = True,
  thoroughly: bool = True,
) -> Split:
  """Builds the records unless they exist, and refuses data that is largely anomalous.

  Without `images`, the records are built and checked only if the labels are in them.
  """
  start_time = time.perf_counter()
  (name,) = builder.instances
  records: Any = ()
  if images or task.answer.dense:
    description = f"{task.name}: {name} records"
    records = Records.build(builder, settings.cache_dir, description, thoroughly=thoroughly)
  anomalies = data_checks.check_split(builder, images=bool(records))
  digest = builder.input_digest(name) if records else ""
  released = settings.protocol == "released"
  labels = DepthTargets(records) if task.answer.dense else builder.labels(name, released=released)
  departures = [SYNTHETIC] if builder.folder.stamp(demo.MARKER) else []
  if not task.is_whole(name, len(labels)):
    departures.append("split sizes")
  return Split(
    name=name,
    records=records,
    positions=list(builder.instances_by_image(name).values()),
    images=[instance.image for instance in builder.instances[name]],
    labels=labels,
    digest=digest,
    views=views_of(task, name),
    departures=(*departures, *builder.departures(name)),
    load_seconds=time.perf_counter() - start_time,
    anomalies=anomalies,
  )


def get_anomalies(splits: Iterable[Split]) -> dict[str, data_checks.AnomalyCounts]:
  """The counts of the splits that have any, by name, as a result records them."""
  return {split.name: split.anomalies for split in splits if split.anomalies}


def _render_demo(task: Task, root: pathlib.Path) -> pathlib.Path:
  data_dir = root / task.name
  with storage.lock(root / ".lock"):
    if not data_dir.exists():
      unfinished = data_dir.with_suffix(".partial")
      shutil.rmtree(unfinished, ignore_errors=True)
      with progress_bar(f"{task.name}: scenes", demo.scene_count(task.name), "images") as bar:
        demo.write_task(task.name, unfinished, bar.update)
      unfinished.rename(data_dir)
  return data_dir
