"""What the builders share: one ArrayRecord record an image, with all its instances."""

import abc
import collections
import contextlib
import functools
import hashlib
import itertools
import os
import pathlib
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent import futures
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow_datasets as tfds
import tqdm
import xxhash
from array_record.python.array_record_module import ArrayRecordWriter
from tensorflow_datasets.core.dataset_builder import FileReaderBuilder

from tfds_builders import folders, seals
from tfds_builders.errors import InputError, MissingDataError, first_few
from tfds_builders.locks import hold_lock
from tfds_builders.masks import Mask
from tfds_builders.paths import as_path
from tfds_builders.serialization import RecordCodec
from tfds_builders.summaries import Anomalies, ImageSummary, read_summaries, write_summaries
from tfds_builders.validation import validate_image

SPLITS = ("train", "val", "test")
# Two shards are in memory during writing, and TFDS keeps every shard open while it reads.
_SHARD_BYTES, _MOST_SHARDS = 64 * 2**20, 256
# The images are compressed already, and ArrayRecord would hold the GIL while it compresses them.
_WRITER_OPTIONS = "group_size:1,uncompressed"

_Shard = dict[str, list[int]]  # The positions of each image's instances.


class Instance(NamedTuple):
  """One labelled question about an image."""

  image: str  # The path within the task's folder.
  label: float | tuple[float, float] | None  # None where it is a whole depth map.
  masks: tuple[Mask, ...] = ()
  points: tuple[tuple[int, int], ...] = ()  # Each a row and a column, from 0.
  frame: tuple[int, int] | None = None  # The height and width that the points refer to, if stated.


def per_instance(dtype: Any, *shape: int) -> tfds.features.Tensor:
  return tfds.features.Tensor(shape=(None, *shape), dtype=dtype)


class _LocalInfo(tfds.core.DatasetInfo):
  def initialize_from_bucket(self) -> None:
    """Does nothing: TFDS's public bucket knows nothing of these records."""

  def read_from_directory(self, dataset_info_dir: Any) -> None:
    """Skips damaged records, which only `prepare` may delete, because it holds the lock."""
    if seals.is_whole(pathlib.Path(dataset_info_dir), thoroughly=False):
      super().read_from_directory(dataset_info_dir)


class TaskBuilder(FileReaderBuilder):
  """Turns one task's published files into records.

  Making a builder reads and checks the annotations; `prepare` reads the images. It writes the
  shards itself: TFDS's writers are serial, and `GeneratorBasedBuilder` imports TensorFlow.
  """

  VERSION = tfds.core.Version("1.3.0")
  FOLDER: ClassVar[str]
  LANDMARKS: ClassVar[tuple[str, ...]] = ("train_data.pkl",)  # Files that identify the folder.
  LABEL_SHAPE: ClassVar[tuple[int, ...]] = ()

  def __init__(
    self,
    *,
    source_dir: str | os.PathLike[str] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    download_dir: str | os.PathLike[str] | None = None,
    splits: Sequence[str] = SPLITS,
    limit: int | None = None,
  ) -> None:
    """Reads the annotations.

    Args:
      source_dir: Holds the task's published folder or its zip. By default the zip is downloaded.
      data_dir: Where the records go, as everywhere in TFDS.
      download_dir: Where the zip goes. By default, `downloads/` in `data_dir`.
      splits: The splits to build. The files of the others need not exist.
      limit: Keeps the first instances of each split.
    """
    self._root = root = pathlib.Path(data_dir or tfds.core.constants.DATA_DIR).expanduser()
    source = as_path(source_dir or download_dir or root / "downloads")
    self.folder = self._find_folder(source, download=not source_dir)
    self._cut_short: set[str] = set()
    self.instances = {split: self._read_split(split, limit) for split in splits}
    self._stamps = self._stamp_images()
    self._summaries: dict[str, dict[str, ImageSummary]] = {}
    self._advance: Callable[[int], object] = int
    # TFDS reuses records by name and version alone, so each state of each source gets a root.
    state = repr((str(self.folder.path.resolve()), self.instances, self._stamps))
    key = hashlib.sha256(state.encode()).hexdigest()[:24]
    super().__init__(data_dir=root / key, file_format="array_record")
    self._original_state = {
      "source_dir": source,
      "data_dir": data_dir,
      "splits": splits,
      "limit": limit,
    }

  @abc.abstractmethod
  def _annotations(self, split: str) -> Sequence[Any]:
    """The split's entries as published, in annotation order."""

  @abc.abstractmethod
  def _instance(self, entry: Any, split: str) -> Instance:
    """Parses one entry."""

  def labels(self, split: str, *, released: bool = False) -> np.ndarray:
    """The targets in annotation order; with `released`, as the authors' code computes them."""
    return np.array([instance.label for instance in self.instances[split]], np.float32)

  def departures(self, split: str) -> list[str]:
    """How this split is known to differ from the published one."""
    return ["split sizes"] if self.is_truncated(split) else []

  def is_truncated(self, split: str) -> bool:
    """Whether `limit` dropped any of the split's instances."""
    return split in self._cut_short

  def find_anomalies(
    self, split: str, image_sizes: Mapping[str, tuple[int, int]]
  ) -> dict[str, list[int]]:
    """A task's additions to `anomalies.py`. `image_sizes` has each image's height and width."""
    return {}

  def get_summaries(self, split: str) -> dict[str, ImageSummary]:
    """By image name. Requires `prepare` or `verify`."""
    if split not in self._summaries:
      self._set_summaries(split, read_summaries(pathlib.Path(self.data_dir), split))
    return self._summaries[split]

  def read_image(self, image: str) -> bytes:
    return self.folder.read(image)

  def instances_by_image(self, split: str) -> dict[str, list[int]]:
    """The positions in annotation order of each image's instances, in the order of the records."""
    positions = collections.defaultdict(list)
    for position, instance in enumerate(self.instances[split]):
      positions[instance.image].append(position)
    return positions

  def prepare(
    self, progress_bar: Callable[..., tqdm.tqdm] = tqdm.tqdm, *, thoroughly: bool = False
  ) -> bool:
    """Writes the records unless they exist, and tells whether it did.

    Several processes may call this at once. Records that were cut short are written again, and
    with `thoroughly` so are those that fail their checksums.
    """
    with hold_lock(pathlib.Path(self.data_dir_root) / "lock"):
      if self._open_whole_records(thoroughly):  # Perhaps written by another process a moment ago.
        return False
      for damaged in self.data_path.parent.glob("*"):  # Or left by a process that was killed.
        damaged.rmtree()
      with self._counting(progress_bar):
        self.download_and_prepare()
      seals.seal(pathlib.Path(self.data_dir))
    return True

  def verify(self, progress_bar: Callable[..., tqdm.tqdm] = tqdm.tqdm) -> None:
    """Raises what `prepare` would for damaged files, and writes nothing."""
    if self._open_whole_records(thoroughly=False):
      return
    with self._counting(progress_bar), futures.ThreadPoolExecutor() as pool:
      for split in self.instances:
        self._set_summaries(split, self._inspect_images(split, 0, pool))

  def bytes_to_write(self) -> int:
    """Roughly what `prepare` will add to the disk."""
    is_whole = seals.is_whole(pathlib.Path(self.data_dir), thoroughly=False)
    return 0 if is_whole else sum(stamp[0] for stamp in self._stamps.values())

  def input_digest(self, split: str) -> str:
    """A hash of the prepared split's images, masks, points and depth maps."""
    return self.info.metadata[split]

  def _set_summaries(self, split: str, summaries: Sequence[ImageSummary]) -> None:
    self._summaries[split] = dict(zip(self.instances_by_image(split), summaries, strict=True))

  def _counting(self, progress_bar: Callable[..., tqdm.tqdm]) -> tqdm.tqdm:
    bar = progress_bar(total=sum(len(self.instances_by_image(split)) for split in self.instances))
    self._advance = bar.update
    return bar

  def _open_whole_records(self, thoroughly: bool) -> bool:
    if whole := seals.is_whole(pathlib.Path(self.data_dir), thoroughly=thoroughly):
      self.info.read_from_directory(self.data_dir)
    return whole

  def _find_folder(self, source: pathlib.Path, *, download: bool) -> folders.TaskFolder:
    try:
      return folders.find_folder(source, self.FOLDER, self.LANDMARKS)
    except MissingDataError:
      if not download:
        raise
    folders.download(self.FOLDER, source)
    return folders.find_folder(source, self.FOLDER, self.LANDMARKS)

  def _read_split(self, split: str, limit: int | None) -> list[Instance]:
    entries, instances, faults = self._annotations(split), [], []
    if limit and limit < len(entries):
      self._cut_short.add(split)
    for position, entry in enumerate(entries[:limit]):
      try:
        instances.append(self._instance(entry, split))
      except KeyError as error:
        faults.append(f"entry {position} has no {error}")
      except (ValueError, TypeError, IndexError, OverflowError) as error:
        faults.append(f"entry {position}: {str(error).rstrip('.')}")
    where = f"The {split} split of {self.folder.path}"
    if faults:
      raise InputError(f"{where} has {len(faults):,} bad annotation(s): {first_few(faults, '; ')}.")
    if not instances:
      raise InputError(f"{where} is empty.")
    return instances

  def _stamp_images(self) -> dict[str, Any]:
    images = dict.fromkeys(each.image for split in self.instances.values() for each in split)
    stamps = {image: self._stamp(image) for image in images}
    if missing := [image for image, stamp in stamps.items() if stamp is None]:
      raise MissingDataError(
        f"{self.folder.path} lacks {len(missing):,} of its images: {first_few(missing)}."
      )
    return stamps

  def _stamp(self, image: str) -> tuple[Any, ...] | None:
    """Numbers that change when the image does, the first being its record's rough size."""
    return self.folder.stamp(image)

  def _features(self) -> dict[str, Any]:
    """What `_record` gives beside the image."""
    return {"label": per_instance(np.float32, *self.LABEL_SHAPE)}

  def _record(self, image: str, instances: Sequence[Instance]) -> dict[str, Any]:
    return {"image": self.read_image(image), "label": [instance.label for instance in instances]}

  def _validate_image(self, image: str, content: bytes) -> tuple[int, int]:
    """Finds a damaged file now, and not hours into a run. Returns the height and width."""
    return validate_image(content, self.folder.join(image))

  def _inspect_record(self, record: Mapping[str, Any], instances: Sequence[Instance]) -> Anomalies:
    """Finds the anomalies that need a record's content. The result is stored with the records."""
    return {}

  def _info(self) -> tfds.core.DatasetInfo:
    features = {
      "file": tfds.features.Text(),
      # The file's own bytes: `features.Image` decodes palette and CMYK files wrongly.
      "image": tfds.features.Scalar(np.bytes_),
      "position": per_instance(np.int64),
    }
    return _LocalInfo(
      builder=self,
      description=self.__doc__,
      features=tfds.features.FeaturesDict(features | self._features()),
      homepage=f"https://huggingface.co/datasets/{folders.HUB_DATASET}",
      metadata=tfds.core.MetadataDict(),
      disable_shuffling=True,
    )

  def _download_and_prepare(self, dl_manager: object, download_config: object = None) -> None:
    self.info.set_splits(tfds.core.SplitDict(list(map(self._write_split, self.instances))))

  def _write_split(self, split: str) -> tfds.core.SplitInfo:
    shards, template = self._plan_shards(split), self._get_filename_template(split_name=split)
    paths = template.sharded_filepaths(len(shards))
    codec, digest, summaries = RecordCodec(self.info.features), hashlib.sha256(), []
    with contextlib.closing(self._generate_records(split, shards)) as records:
      for path, shard in zip(paths, shards, strict=True):
        with contextlib.closing(ArrayRecordWriter(os.fspath(path), _WRITER_OPTIONS)) as writer:
          for image, record, summary in itertools.islice(records, len(shard)):
            # Stored results refer to this digest, so its input must never change.
            for value in (value for name, value in record.items() if name != "label"):
              digest.update(repr(value).encode() if isinstance(value, list) else value)
            writer.write(codec.serialize(record | {"file": image.encode()}))
            summaries.append(summary)
            self._advance(1)
    write_summaries(pathlib.Path(self.data_dir), split, summaries)
    self._set_summaries(split, summaries)
    self.info.metadata[split] = digest.hexdigest()
    return tfds.core.SplitInfo(
      name=split,
      shard_lengths=[len(shard) for shard in shards],
      num_bytes=sum(path.stat().length for path in paths),
      filename_template=template,
    )

  def _plan_shards(self, split: str) -> list[_Shard]:
    images = self.instances_by_image(split)
    ends = np.cumsum([self._stamps[image][0] for image in images])
    numbers = ends // max(_SHARD_BYTES, ends[-1] // _MOST_SHARDS + 1)
    shards: dict[int, _Shard] = collections.defaultdict(dict)
    for number, (image, positions) in zip(numbers.tolist(), images.items(), strict=True):
      shards[number][image] = positions
    return list(shards.values())

  def _generate_records(
    self, split: str, shards: Sequence[_Shard]
  ) -> Generator[tuple[str, dict[str, Any], ImageSummary]]:
    """Yields each image's name, record and summary. Threads read up to one shard ahead."""
    pool, read = futures.ThreadPoolExecutor(), functools.partial(self._record_at, split)
    try:
      submitted = (pool.map(read, shard.values()) for shard in (*shards, {}))
      for shard, (records, _) in zip(shards, itertools.pairwise(submitted), strict=True):
        for image, positions in shard.items():
          try:
            record, summary = next(records)
          except InputError:
            self._inspect_images(split, positions[0], pool)  # Raises an error that lists them all.
            raise
          yield image, record, summary
    finally:
      pool.shutdown(cancel_futures=True)

  def _record_at(self, split: str, positions: list[int]) -> tuple[dict[str, Any], ImageSummary]:
    instances = [self.instances[split][position] for position in positions]
    record = self._record(instances[0].image, instances)
    record["position"] = positions
    size = self._validate_image(instances[0].image, record["image"])
    anomalies = self._inspect_record(record, instances)
    return record, ImageSummary(xxhash.xxh3_64_intdigest(record["image"]), *size, anomalies)

  def _inspect_images(self, split: str, start: int, pool: futures.Executor) -> list[ImageSummary]:
    """Reads on past a damaged file, so that they need not be found by one run each."""

    def inspect_image(positions: list[int]) -> ImageSummary | str:
      try:
        return self._record_at(split, positions)[1]
      except InputError as error:
        return str(error).rstrip(".")
      finally:
        self._advance(1)

    rest = [each for each in self.instances_by_image(split).values() if each[0] >= start]
    outcomes = list(pool.map(inspect_image, rest))
    if faults := [each for each in outcomes if isinstance(each, str)]:
      raise InputError(
        f"The {split} split has {len(faults):,} damaged file(s): {first_few(faults, '; ')}."
      ) from None
    return [each for each in outcomes if isinstance(each, ImageSummary)]

  def _log_download_bytes(self) -> None:
    """Silences TFDS, which would announce a download that is not one."""

  _log_download_done = _log_download_bytes
