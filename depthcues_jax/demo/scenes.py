"""Random scenes, staged so that each shows one cue well."""

import colorsys

import numpy as np

from depthcues_jax.demo.raycast import Camera, Scene, Solids

Rng = np.random.Generator
Range = tuple[float, float]


def elevation(rng: Rng) -> Scene:
  """Open ground with a few solids, from a camera that pitches and rolls."""
  camera = _camera(rng, pitch=(-22, 22), roll=15)
  return _scene(rng, camera, _scatter(rng, camera, 4, apparent=(0.04, 0.1)))


def perspective(rng: Rng) -> Scene:
  """Stripes that run along the world's y axis, seen from up to 23° off their direction."""
  camera = _camera(rng, pitch=(-17, 23), roll=8, yaw=23)
  scene = _scene(rng, camera, _scatter(rng, camera, 2, apparent=(0.03, 0.06)))
  return scene._replace(tile=np.array([rng.uniform(0.7, 1.4), 1e6]), joints=0.8)


def light_shadow(rng: Rng) -> Scene:
  """Solids over pale ground. They hover, or the nearest shadow would always be their own."""
  camera = _camera(rng, pitch=(50, 65), roll=10)
  solids = _scatter(rng, camera, 8, apparent=(0.055, 0.075), gap=1.5)
  solids.centre[:, 2] += camera.height * rng.uniform(0, 0.16, len(solids.shape))
  scene = _scene(rng, camera, solids)
  return scene._replace(ground=0.6 + 0.3 * scene.ground, joints=0.1)


def occlusion(rng: Rng) -> Scene:
  """A crowd of solids, seen from low enough for some to hide others."""
  camera = _camera(rng, pitch=(15, 30), roll=15)
  return _scene(rng, camera, _scatter(rng, camera, 11, apparent=(0.05, 0.13)))


def size(rng: Rng) -> Scene:
  """Solids that look about equally large, all painted with checks of one true size."""
  # Under a level camera, the solid higher in the image would be the farther and so the larger.
  camera = _camera(rng, pitch=(15, 28), roll=90)
  scene = _scene(rng, camera, _scatter(rng, camera, 8, apparent=(0.06, 0.11), gap=1.5))
  return scene._replace(checks=0.7)


def texture_grad(rng: Rng) -> Scene:
  """Bare ground that fills the image and recedes in any direction."""
  camera = _camera(rng, pitch=(40, 50), roll=180)
  scene = _scene(rng, camera, _scatter(rng, camera, 0, apparent=(0, 0)))
  return scene._replace(tile=np.full(2, rng.uniform(0.2, 0.4)))


def nyuv2(rng: Rng) -> Scene:
  """Solids on tiles of one true size, which give away the scale. Some ground lies past 10 m."""
  camera = _camera(rng, pitch=(25, 65), roll=40)._replace(height=rng.uniform(1, 3), focal=0.8)
  scene = _scene(rng, camera, _scatter(rng, camera, 6, apparent=(0.04, 0.1)))
  return scene._replace(tile=np.full(2, 0.4), joints=0.6, checks=0.5)


def diw(rng: Rng) -> Scene:
  """Solids on ground that recedes in any direction, so that height in the image says nothing."""
  camera = _camera(rng, pitch=(35, 45), roll=180)
  return _scene(rng, camera, _scatter(rng, camera, 4, apparent=(0.05, 0.1)))


def _camera(rng: Rng, *, pitch: Range, roll: float, yaw: float = 180) -> Camera:
  """Angles are in degrees: pitch looks down, and roll and yaw are limits either way."""
  down, spin, turn = np.radians(rng.uniform((pitch[0], -roll, -yaw), (pitch[1], roll, yaw)))
  forward = np.array([np.sin(turn) * np.cos(down), np.cos(turn) * np.cos(down), -np.sin(down)])
  level = np.array([np.cos(turn), -np.sin(turn), 0])
  right = np.cos(spin) * level + np.sin(spin) * np.cross(forward, level)
  axes = np.array([right, np.cross(forward, right), forward])
  return Camera(height=rng.uniform(1.6, 2.6), focal=rng.uniform(0.9, 1.1), axes=axes)


def _scatter(rng: Rng, camera: Camera, count: int, *, apparent: Range, gap: float = 1.0) -> Solids:
  """Stands up to `count` solids on the visible ground, `gap` times as far apart as touching.

  `apparent` bounds their radii in image widths, so that area says little about distance.
  """
  tries = 6 * count
  rays = np.transpose(camera.ray(*rng.uniform(0.1, 0.9, (2, tries))))
  shape = rng.integers(3, size=tries)
  proportions = np.ones((tries, 3))
  proportions[shape == 0] = 0.85
  proportions[shape == 1] = 0.65, 0.65, 1.5
  # Radii a metre from the camera. A centre is one vertical radius above the ground.
  radii = proportions * rng.uniform(*apparent, (tries, 1)) / camera.focal
  depth = camera.height / (radii[:, 2] - rays[:, 2])
  radii, centre = radii * depth[:, None], rays * depth[:, None] + (0, 0, camera.height)
  reach = gap * radii[:, 0] * np.where(shape == 0, np.sqrt(2), 1)
  apart = np.linalg.norm(centre[:, None, :2] - centre[:, :2], axis=-1) > reach[:, None] + reach
  kept: list[int] = []
  for i in np.flatnonzero((depth > 0) & (depth < 20)).tolist():
    if len(kept) < count and apart[i, kept].all():
      kept.append(i)
  colour = np.reshape([_colour(rng, (0.5, 0.9), (0.8, 1)) for _ in kept], (-1, 3))
  return Solids(shape[kept], centre[kept], radii[kept], rng.uniform(0, np.pi, len(kept)), colour)


def _scene(rng: Rng, camera: Camera, solids: Solids) -> Scene:
  bearing, rise = rng.uniform(0, 2 * np.pi), np.radians(rng.uniform(28, 40))
  earth = _colour(rng, (0.1, 0.45), (0.7, 0.9), hue=(0.05, 0.35))
  return Scene(
    camera=camera,
    solids=solids,
    sun=np.array([np.cos(bearing) * np.cos(rise), np.sin(bearing) * np.cos(rise), np.sin(rise)]),
    sky=_colour(rng, (0.3, 0.7), (0.8, 1), hue=(0.55, 0.62)),
    ground=np.array([earth, 0.6 * earth]),
    tile=rng.uniform(0.4, 0.9, 2),
    joints=rng.uniform(0.3, 0.6),
    checks=0.0,
  )


def _colour(rng: Rng, saturation: Range, value: Range, hue: Range = (0, 1)) -> np.ndarray:
  return np.array(colorsys.hsv_to_rgb(*rng.uniform(*np.transpose([hue, saturation, value]))))
