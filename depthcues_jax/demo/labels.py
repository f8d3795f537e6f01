"""Exact labels, read from a scene's geometry and from what the ray caster saw."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from depthcues_jax.demo.raycast import SIDE, UNIT_VOLUMES, Scene, View

_MIN_AREA = 0.004 * SIDE**2  # About half a patch of a ViT at the demo's input size.

Rng = np.random.Generator


class Example(NamedTuple):
  """One instance of a task. Each function below yields all that a scene offers."""

  masks: tuple[np.ndarray, ...]  # Red, then green, as far as the cue has them; [SIDE, SIDE].
  label: int | list[float]
  points: tuple[int, ...] = ()  # The row and column of A, then of B.


def elevation(scene: Scene, view: View, rng: Rng) -> Iterator[Example]:
  """The horizon's height at the left edge, and its change across the image."""
  right, down, forward = scene.camera.axes[:, 2].tolist()  # The horizon's rays have z = 0.
  yield Example((), [0.5 + (right / 2 - scene.camera.focal * forward) / down, -right / down])


def perspective(scene: Scene, view: View, rng: Rng) -> Iterator[Example]:
  """The image point (x, y) where lines along the world's y axis meet."""
  right, down, forward = scene.camera.axes[:, 1].tolist()
  yield Example((), [0.5 + scene.camera.focal * part / forward for part in (right, down)])


def light_shadow(scene: Scene, view: View, rng: Rng) -> Iterator[Example]:
  """Is the green shadow cast by the red solid?"""
  solids = _visible(scene, view)
  for caster in solids:
    shadow = view.shadows == 1 << caster  # Without any part that it shares with another.
    if np.count_nonzero(shadow) >= _MIN_AREA:
      for i, mask in solids.items():
        # Two hovering solids of one shape could each pass for the caster.
        if i == caster or scene.solids.shape[i] != scene.solids.shape[caster]:
          yield Example((mask, shadow), int(i == caster))


def occlusion(scene: Scene, view: View, rng: Rng) -> Iterator[Example]:
  """Is the red solid partly hidden by another?"""
  for i, mask in _visible(scene, view).items():
    hidden = 1 - np.count_nonzero(mask) / np.count_nonzero(view.outlines & 1 << i)
    if hidden == 0 or hidden > 0.15:  # Too thin a sliver cannot be seen to be missing.
      yield Example((mask,), int(hidden > 0))


def size(scene: Scene, view: View, rng: Rng) -> Iterator[Example]:
  """Has the red solid the larger volume?"""
  solids = _visible(scene, view)
  volume = UNIT_VOLUMES[scene.solids.shape] * scene.solids.radii.prod(axis=1)
  for a, b in itertools.combinations(solids, 2):
    if max(volume[a] / volume[b], volume[b] / volume[a]) > 2:
      yield Example((solids[a], solids[b]), int(volume[a] > volume[b]))


def texture_grad(scene: Scene, view: View, rng: Rng) -> Iterator[Example]:
  """Is the red disc of ground nearer than the green?"""
  rows, columns = np.indices((SIDE, SIDE)) / SIDE
  discs = [(columns - x) ** 2 + (rows - y) ** 2 < 0.09**2 for x, y in rng.uniform(0.1, 0.9, (8, 2))]
  depth = [view.depth[disc].mean() for disc in discs]
  for a, b in itertools.combinations(range(len(discs)), 2):
    if max(depth[a] / depth[b], depth[b] / depth[a]) > 1.3:
      yield Example((discs[a], discs[b]), int(depth[a] < depth[b]))


def diw(scene: Scene, view: View, rng: Rng) -> Iterator[Example]:
  """Is point A farther than point B?"""
  for points in rng.integers(SIDE, size=(20, 4)).tolist():
    a, b = view.depth[points[0], points[1]], view.depth[points[2], points[3]]
    if 1.2 * min(a, b) < max(a, b) < np.inf:
      yield Example((), int(a > b), tuple(points))


def _visible(scene: Scene, view: View) -> dict[int, np.ndarray]:
  """The masks of the solids that are large enough to ask about and not cut by the frame."""
  cut = {*view.solid[[0, -1]].flat, *view.solid[:, [0, -1]].flat}
  masks = {i: view.solid == i for i in range(len(scene.solids.shape)) if i not in cut}
  return {i: mask for i, mask in masks.items() if np.count_nonzero(mask) >= _MIN_AREA}
