"""The test frames of NYU Depth v2's labelled set, from a pickle or from NYU's own files."""

import contextlib
import hashlib
import json
import pathlib
import threading

import numpy as np
import scipy.io

from tfds_builders.errors import InputError, ManualDownloadError
from tfds_builders.pickles import load_pickle

_PICKLES = ("nyuv2_test.pkl", "nyuv2_snorm_all.pkl")
_MAT, _SPLITS = "nyu_depth_v2_labeled.mat", "splits.mat"
_SPLITS_URL = f"https://horatio.cs.nyu.edu/mit/silberman/indoor_seg_sup/{_SPLITS}"

Frame = tuple[np.ndarray, np.ndarray]  # Pixels [H, W, 3], and raw depth [H, W] in metres.


class LabelledSet:
  """Frames are numbered from 0, in the order of the whole set of 1,449."""

  def __init__(self, folder: pathlib.Path, cache_dir: pathlib.Path) -> None:
    sources = [folder / name for name in _PICKLES if (folder / name).is_file()]
    if not sources and not all((folder / name).is_file() for name in (_MAT, _SPLITS)):
      raise ManualDownloadError(
        f"NYUv2's test set is not in the DepthCues download. Put {_MAT} from"
        f" https://cs.nyu.edu/~fergus/datasets/nyu_depth_v2.html and {_SPLITS_URL} in {folder}/,"
        f" or else {' or '.join(_PICKLES)}."
      )
    self.path = sources[0] if sources else folder / _MAT
    self._cache_dir = cache_dir
    self._unpickled: dict[int, Frame] = {}
    self._lock = threading.Lock()

  def test_indices(self) -> list[int]:
    if self.path.name == _MAT:
      return _read_splits(self.path.with_name(_SPLITS))
    # The pickle takes gigabytes to open, which a run whose records exist should be spared.
    status = self.path.stat()
    state = repr((str(self.path.resolve()), status.st_size, status.st_mtime))
    remembered = self._cache_dir / f"{hashlib.sha256(state.encode()).hexdigest()[:24]}.json"
    with contextlib.suppress(OSError, ValueError):
      return json.loads(remembered.read_bytes())
    indices = list(self._pickled_frames())
    remembered.parent.mkdir(parents=True, exist_ok=True)
    remembered.write_text(json.dumps(indices))
    return indices

  def frame(self, index: int) -> Frame:
    if self.path.name != _MAT:
      return self._pickled_frames()[index]
    import h5py  # Slow to import, and few runs need it.

    try:
      with self.path.open("rb") as content, h5py.File(content, "r") as file:
        # MATLAB's axes come reversed. `depths` is in-painted, and the protocol does not use it.
        return file["images"][index].T, file["rawDepths"][index].T
    except (OSError, LookupError) as error:
      raise InputError(f"Cannot read frame {index + 1} of {self.path}: {error}.") from error

  def forget_frames(self) -> None:
    self._unpickled = {}

  def _pickled_frames(self) -> dict[int, Frame]:
    with self._lock:
      self._unpickled = self._unpickled or _read_pickle(self.path)
      return self._unpickled


def _read_splits(path: pathlib.Path) -> list[int]:
  try:
    with path.open("rb") as file:
      return [int(number) - 1 for number in scipy.io.loadmat(file)["testNdxs"].ravel()]
  except Exception as error:  # A damaged file can raise nearly anything.
    raise InputError(f"Cannot read `testNdxs` from {path}: {error!r}.") from error


def _read_pickle(path: pathlib.Path) -> dict[int, Frame]:
  with path.open("rb") as file:
    content = load_pickle(file, str(path))
  try:
    images, depths = content["images"], content["depths"]
    indices = map(int, content["test_indices"])
    # Copies, so that the rest of the file can be freed.
    return {i: (np.moveaxis(images[i], 0, -1).copy(), np.array(depths[i])) for i in indices}
  except (LookupError, TypeError, ValueError) as error:
    raise InputError(
      f"{path} does not hold `images` and `depths` for its `test_indices`: {error!r}."
    ) from error
