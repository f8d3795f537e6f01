"""The kinds of answer that a probe can give, each with its loss, its metrics and its columns."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from depthcues_jax import depth_loss, metrics, resampling

Measures = dict[str, Any]  # By name, a value for each example.


class Graded(NamedTuple):
  """One seed's answers to a split. Depth maps that came from files are not held.

  The prediction for an unanswered question is NaN.
  """

  predictions: np.ndarray | None
  measures: Measures


class Answer(abc.ABC):
  """How predictions are made from a probe's outputs, trained, and judged."""

  metric: ClassVar[str] = "accuracy"  # The headline.
  validation_metric: ClassVar[str] = "accuracy"
  lower_is_better: ClassVar[bool] = False
  score_column: ClassVar[str] = "correct"  # Of a predictions file. It gives the headline.
  dense: ClassVar[bool] = False  # Whether labels and predictions are whole depth maps.

  @property
  def answer_columns(self) -> tuple[str, ...]:
    """Those that hold the answer itself in a CSV file."""
    return ("prediction",)

  def predict(self, outputs: jax.Array) -> jax.Array:
    return outputs

  def threshold(self, settings: object) -> float | None:
    return None

  @abc.abstractmethod
  def loss(self, predictions: jax.Array, labels: Any, valid: Any, protocol: str) -> jax.Array:
    """Of a batch, in which `valid` is false on padding."""

  @abc.abstractmethod
  def measure(self, predictions: Any, labels: Any) -> Measures:
    """Judges each example. Validation chooses the lowest mean of the measure called "error"."""

  @abc.abstractmethod
  def scores(self, measures: Measures, threshold: Any) -> Measures:
    """For each example, the values whose means are the metrics."""

  def headline(self, cells: np.ndarray) -> np.ndarray:
    """Each example's score, from the text in `score_column`."""
    return 100.0 * ((cells == "1") != self.lower_is_better)

  def validation_score(self, mean_error: float) -> float:
    return self.scores({"error": mean_error}, 0)[self.validation_metric]

  @abc.abstractmethod
  def columns(self, graded: Graded, labels: Any, threshold: Any) -> Measures:
    """What a predictions file says of each example."""


@dataclasses.dataclass(frozen=True)
class YesOrNo(Answer):
  """A logit, which says yes if it is positive."""

  choices: ClassVar[tuple[float, ...]] = (0, 1)

  def loss(self, predictions: jax.Array, labels: Any, valid: Any, protocol: str) -> jax.Array:
    return metrics.masked_mean(optax.sigmoid_binary_cross_entropy(predictions, labels), valid)

  def measure(self, predictions: Any, labels: Any) -> Measures:
    return {"error": metrics.misclassified(predictions, labels).astype(jnp.float32)}

  def scores(self, measures: Measures, threshold: Any) -> Measures:
    return {"accuracy": 100 * (1 - measures["error"])}

  def columns(self, graded: Graded, labels: Any, threshold: Any) -> Measures:
    logits = graded.predictions
    return {
      "label": labels.astype(int),
      "prediction": _blank_unanswered(self._choose(logits), logits),
      "logit": _blank_unanswered(logits, logits),
      "correct": (graded.measures["error"] == 0).astype(int),
    }

  def from_columns(self, values: np.ndarray) -> np.ndarray:
    """Turns the answer columns [N, 1] into logits."""
    return 2 * values[:, 0] - 1

  def _choose(self, logits: Any) -> Any:
    return (logits > 0).astype(int)


@dataclasses.dataclass(frozen=True)
class Order(YesOrNo):
  """A logit for which of two points is farther. Zero is a tie, written as 0.5, and is wrong."""

  metric: ClassVar[str] = "whdr"
  validation_metric: ClassVar[str] = "whdr"
  lower_is_better: ClassVar[bool] = True
  choices: ClassVar[tuple[float, ...]] = (0, 1, 0.5)

  def measure(self, predictions: Any, labels: Any) -> Measures:
    return {"error": metrics.misordered(predictions, labels).astype(jnp.float32)}

  def scores(self, measures: Measures, threshold: Any) -> Measures:
    return {"whdr": 100 * measures["error"]}  # All of DIW's weights are 1.

  def _choose(self, logits: Any) -> Any:
    return [f"{choice:g}" for choice in (np.sign(logits) + 1) / 2]


@dataclasses.dataclass(frozen=True)
class Coordinates(Answer):
  """Two numbers, which count as right when their error is below a threshold."""

  names: tuple[str, str]
  bound: Callable[[jax.Array], jax.Array]  # Applied to the probe's raw outputs.
  errors: Callable[[Any, Any], jax.Array]
  threshold_field: str
  center: tuple[float, float]  # The targets' origin, in image sides from the top left corner.
  # From values [N, 2] in pixels and the images' (height, width), to image sides from that corner.
  normalize_pixels: Callable[[np.ndarray, np.ndarray], np.ndarray]
  validation_metric: ClassVar[str] = "mean_error"
  choices: ClassVar[tuple[float, ...]] = ()

  @property
  def answer_columns(self) -> tuple[str, ...]:
    return tuple(f"prediction_{name}" for name in self.names)

  def predict(self, outputs: jax.Array) -> jax.Array:
    return self.bound(outputs)

  def threshold(self, settings: object) -> float:
    return getattr(settings, self.threshold_field)

  def loss(self, predictions: jax.Array, labels: Any, valid: Any, protocol: str) -> jax.Array:
    return metrics.masked_mean(optax.squared_error(predictions, labels).mean(axis=-1), valid)

  def measure(self, predictions: Any, labels: Any) -> Measures:
    return {"error": self.errors(predictions, labels)}

  def scores(self, measures: Measures, threshold: Any) -> Measures:
    return {"accuracy": 100 * (measures["error"] < threshold), "mean_error": measures["error"]}

  def columns(self, graded: Graded, labels: Any, threshold: Any) -> Measures:
    values = dict(zip(self.answer_columns, np.asarray(graded.predictions).T, strict=True))
    values["error"] = graded.measures["error"]
    return {
      **{f"label_{name}": labels[:, axis] for axis, name in enumerate(self.names)},
      **{name: _blank_unanswered(column, column) for name, column in values.items()},
      "correct": (graded.measures["error"] < threshold).astype(int),
    }

  def from_columns(self, values: np.ndarray) -> np.ndarray:
    return values


@dataclasses.dataclass(frozen=True)
class DepthMap(Answer):
  """Metres [B, h, w], which are resized bilinearly to the target before they are judged."""

  metric: ClassVar[str] = "delta1"
  validation_metric: ClassVar[str] = "delta1"
  score_column: ClassVar[str] = "delta1"
  dense: ClassVar[bool] = True

  def loss(self, predictions: jax.Array, labels: Any, valid: Any, protocol: str) -> jax.Array:
    targets = jnp.where(valid[:, None, None], labels, 0)
    return depth_loss.depth_loss(_resize(predictions, labels), targets, protocol)

  def measure(self, predictions: Any, labels: Any) -> Measures:
    maps = _resize(predictions, labels)
    return {
      "error": 1 - metrics.depth_delta(maps, labels) / 100,
      **{f"delta{power}": metrics.depth_delta(maps, labels, power) for power in (1, 2, 3)},
      "rmse": metrics.depth_rmse(maps, labels),
      "abs_rel": metrics.depth_abs_rel(maps, labels),
    }

  def scores(self, measures: Measures, threshold: Any) -> Measures:
    return {name: values for name, values in measures.items() if name != "error"}

  def headline(self, cells: np.ndarray) -> np.ndarray:
    return np.char.replace(cells, ",", ".").astype(float)  # A spreadsheet may have saved it.

  def validation_score(self, mean_error: float) -> float:
    return 100 * (1 - mean_error)

  def columns(self, graded: Graded, labels: Any, threshold: Any) -> Measures:
    return self.scores(graded.measures, threshold)


def _blank_unanswered(cells: Any, predictions: Any) -> list[Any]:
  is_unanswered = np.isnan(predictions)
  return ["" if is_blank else cell for cell, is_blank in zip(cells, is_unanswered, strict=True)]


def _resize(maps: jax.Array, targets: Any) -> jax.Array:
  if maps.shape == targets.shape:
    return maps
  down, across = map(resampling.bilinear_matrix, maps.shape[1:], targets.shape[1:])
  return jnp.einsum("Hh,bhw,Ww->bHW", down, maps, across, precision="highest")


def _bounded_horizon(outputs: jax.Array) -> jax.Array:
  return jnp.tanh(outputs) * jnp.array([1, 0.625], ndmin=outputs.ndim)


def _bounded_point(outputs: jax.Array) -> jax.Array:
  return 3 * jax.nn.sigmoid(outputs) - 1.5


def _normalize_horizon(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
  return values / sizes[:, :1]


def _normalize_point(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
  return (values - 0.5) / sizes[:, ::-1]  # As the labels are computed.


HORIZON = Coordinates(
  names=("offset", "slope"),
  bound=_bounded_horizon,
  errors=metrics.horizon_error,
  threshold_field="elevation_threshold",
  center=(0.5, 0),
  normalize_pixels=_normalize_horizon,
)
VANISHING_POINT = Coordinates(
  names=("x", "y"),
  bound=_bounded_point,
  errors=metrics.vanishing_point_error,
  threshold_field="perspective_threshold",
  center=(0.5, 0.5),
  normalize_pixels=_normalize_point,
)
