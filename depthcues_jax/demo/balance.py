"""Chooses examples so that the position and area of their masks do not give the answer away."""

from collections.abc import Sequence

import numpy as np

from depthcues_jax.demo.labels import Example


def matched(examples: Sequence[Example], count: int) -> list[int]:
  """The indices of `count` examples, taken as yes-and-no twins whose masks lie most alike."""
  layout = np.array([_layout(example.masks) for example in examples])
  labels = np.array([example.label for example in examples], bool)
  layout /= np.maximum(layout[labels].std(axis=0), 0.01)  # Equal discs barely vary in area.
  yes, no = np.flatnonzero(labels), np.flatnonzero(~labels)
  distance = sum((column[yes, None] - column[no]) ** 2 for column in layout.T)
  chosen: set[int] = set()
  for pair in np.argsort(distance, axis=None):
    twins = int(yes[pair // len(no)]), int(no[pair % len(no)])
    if chosen.isdisjoint(twins):
      chosen.update(twins)
      if len(chosen) >= min(count, 2 * len(yes), 2 * len(no)):
        break
  return sorted(chosen)


def _layout(masks: Sequence[np.ndarray]) -> np.ndarray:
  """Each mask's centroid and extent, or for a pair their sum, difference and separation."""
  each = []
  for mask in masks:
    rows, columns = np.divmod(np.flatnonzero(mask), len(mask))
    each.append(np.array([rows.mean(), columns.mean(), np.sqrt(len(rows))]) / len(mask))
  if len(each) == 1:
    return each[0]
  offset = each[0] - each[1]
  return np.array([*(each[0] + each[1]), *offset, np.hypot(*offset[:2])])
