"""A ray caster for solids on a tiled plane, lit by the sun.

The world is in metres, with z up and the ground at z = 0. An image point (x, y) runs from
(0, 0) at the top left corner to (1, 1) at the bottom right. N counts solids.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

SIDE = 168  # Of an image in pixels, unless another is asked for.
MAX_SOLIDS = 12  # Scenes are padded to this, so that one compilation serves them all.

# A solid is the cube [-1, 1]³ cut down to a·x² + b·y² + c·z² ≤ 1, then stretched and turned.
# The rows are (a, b, c) for a box, a cylinder and a ball.
SHAPES = np.array([[0.1, 0.1, 0.1], [1.0, 1.0, 0.0], [1.0, 1.0, 1.0]])
UNIT_VOLUMES = np.array([8, 2 * np.pi, 4 / 3 * np.pi])

_AMBIENT = 0.4  # The share of full light that reaches into a shadow.
_VISIBILITY = 120.0  # Metres of haze that leave 1/e of a surface's colour.
_FACE = 0.86  # The share of a tile's width that is not joint.
_CHECK = 0.25  # The side of the checks painted on solids, in metres.

Array = np.ndarray | jax.Array


class Camera(NamedTuple):
  """A pinhole above the origin."""

  height: float
  focal: float  # In image widths.
  axes: np.ndarray  # [3, 3]: the rows point right, down and forward.

  def ray(self, x: Array | float, y: Array | float) -> list[Array]:
    """The world direction through an image point, scaled to advance one metre of depth."""
    right, down, forward = self.axes
    return [
      ((x - 0.5) * right[i] + (y - 0.5) * down[i]) / self.focal + forward[i] for i in range(3)
    ]


class Solids(NamedTuple):
  shape: np.ndarray  # [N], rows of SHAPES.
  centre: np.ndarray  # [N, 3]
  radii: np.ndarray  # [N, 3], half the extent along the solid's own axes.
  turn: np.ndarray  # [N], radians about the vertical.
  colour: np.ndarray  # [N, 3]


class Scene(NamedTuple):
  camera: Camera
  solids: Solids
  sun: np.ndarray  # [3], a unit vector towards it.
  sky: np.ndarray  # [3]
  ground: np.ndarray  # [2, 3]: each tile is a blend of these two colours.
  tile: np.ndarray  # [2], a tile's extent along x and y.
  joints: float  # How dark the joints between tiles are, from 0 to 1.
  checks: float  # How strongly the solids are chequered, from 0 to 1.


class View(NamedTuple):
  """What the camera sees. Every field is [SIDE, SIDE], and the image has three channels."""

  image: np.ndarray  # uint8
  depth: np.ndarray  # Metres along the optical axis; infinite in the sky.
  solid: np.ndarray  # The visible solid's index, or -1.
  outlines: np.ndarray  # Bit i is set where solid i would be seen if it stood alone.
  shadows: np.ndarray  # Bit i is set where solid i shades visible ground.


def render(scene: Scene, side: int = SIDE) -> View:
  """Renders a scene with at most MAX_SOLIDS solids."""
  count = len(scene.solids.shape)
  padded = (np.resize(field, (MAX_SOLIDS, *field.shape[1:])) for field in scene.solids)
  return View(*jax.device_get(_render(scene._replace(solids=Solids(*padded)), count, side)))


# Vectors below are lists of three [SIDE, SIDE] planes, so that all arithmetic is elementwise.


def _dot(a: list, b: list) -> jax.Array:
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _to_own_axes(solids: Solids, i: Array, vector: list) -> list:
  """Expresses a world vector in the frame where solid i fills the cube [-1, 1]³."""
  cos, sin = jnp.cos(solids.turn)[i], jnp.sin(solids.turn)[i]
  x, y, z = vector
  turned = (cos * x + sin * y, cos * y - sin * x, z)
  return [value * (1 / solids.radii)[i, axis] for axis, value in enumerate(turned)]


def _distance(solids: Solids, i: Array, start: list, ray: list) -> jax.Array:
  """How far a ray runs before it enters solid i, or infinity if it never does."""
  start = _to_own_axes(solids, i, [s - solids.centre[i, axis] for axis, s in enumerate(start)])
  ray = _to_own_axes(solids, i, ray)
  weights = list(jnp.asarray(SHAPES)[solids.shape[i]])
  weighted = [w * r for w, r in zip(weights, ray, strict=True)]
  a, b = _dot(weighted, ray), _dot(weighted, start)
  discriminant = b * b - a * (_dot(weights, [s * s for s in start]) - 1)
  root = jnp.sqrt(jnp.maximum(discriminant, 0))
  enter, leave = (-b - root) / a, (-b + root) / a
  for s, r in zip(start, ray, strict=True):
    low, high = (-1 - s) / r, (1 - s) / r
    enter = jnp.maximum(enter, jnp.minimum(low, high))
    leave = jnp.minimum(leave, jnp.maximum(low, high))
  return jnp.where((discriminant > 0) & (enter > 0) & (enter < leave), enter, jnp.inf)


def _solid_shade(scene: Scene, i: jax.Array, point: list) -> tuple[jax.Array, jax.Array]:
  """At a point on solid i: the cosine of the sun's incidence, and the paint's brightness."""
  solids = scene.solids
  own = _to_own_axes(solids, i, [p - solids.centre[i, axis] for axis, p in enumerate(point)])
  weights = jnp.asarray(SHAPES)[solids.shape]
  curved = [weights[i, axis] * p for axis, p in enumerate(own)]
  reach = jnp.maximum(jnp.maximum(abs(own[0]), abs(own[1])), abs(own[2]))
  on_face = reach**2 > _dot(curved, own)
  normal = [
    jnp.where(on_face, p * (abs(p) >= reach - 1e-4), c) for p, c in zip(own, curved, strict=True)
  ]
  radii = [solids.radii[i, axis] for axis in range(3)]
  metric = [n / r for n, r in zip(normal, radii, strict=True)]
  facing = _dot(normal, _to_own_axes(solids, i, list(scene.sun))) / jnp.sqrt(_dot(metric, metric))
  # A wave along a face's normal is constant on it, and could blank the face's checks.
  waves = [
    jnp.where(on_face & (n != 0), 1, 1 - 2 * abs((p * r / _CHECK) % 2 - 1))
    for p, r, n in zip(own, radii, normal, strict=True)
  ]
  dark = jnp.clip(0.5 + 4 * waves[0] * waves[1] * waves[2], 0, 1)
  return jnp.maximum(facing, 0), 1 - scene.checks * dark


def _ground_colour(scene: Scene, point: list, ray: list) -> list:
  """Tiles of random shades, which fade to their mean colour before they can alias."""
  right, down, _ = scene.camera.axes
  pixel = scene.camera.height / (abs(ray[2]) * scene.camera.focal * len(ray[2]))
  cells, face, contrast = [], jnp.ones(()), jnp.ones(())
  for axis in range(2):
    slant = ray[axis] / ray[2]
    spread = jnp.hypot(right[axis] - slant * right[2], down[axis] - slant * down[2])
    blur = pixel * spread / scene.tile[axis]  # Tiles crossed by one pixel.
    position = point[axis] / scene.tile[axis] + 0.5
    cells.append(jnp.floor(position))
    sharp = jnp.clip((_FACE / 2 - abs(position - cells[-1] - 0.5)) / blur + 0.5, 0, 1)
    face *= _FACE + (sharp - _FACE) * jnp.clip(1.5 - 3 * blur, 0, 1)
    contrast *= jnp.clip(1.3 - blur, 0, 1)
  # The constants are arbitrary: they scramble a tile's place into a number from 0 to 1.
  hashed = (cells[0] * 0.618 + cells[1] * 0.755 + scene.tile[0] * 100) % 1
  blend = 0.5 + ((hashed * (hashed + 3) * 37) % 1 - 0.5) * contrast
  return [(a + (b - a) * blend) * (1 - scene.joints * (1 - face)) for a, b in scene.ground.T]


@functools.partial(jax.jit, static_argnums=2)
def _render(scene: Scene, count: int, side: int) -> tuple[jax.Array, ...]:
  centres = (jnp.arange(side) + 0.5) / side
  eye, ray = [0.0, 0.0, scene.camera.height], scene.camera.ray(*jnp.meshgrid(centres, centres))
  no_bits = jnp.zeros((side, side), jnp.int32)

  def look_at(i: jax.Array, seen: tuple) -> tuple:
    depth, solid, outlines = seen
    hit = _distance(scene.solids, i, eye, ray)
    outlines |= jnp.where(hit < jnp.inf, 1 << i, 0)
    return jnp.minimum(hit, depth), jnp.where(hit < depth, i, solid), outlines

  to_ground = jnp.where(ray[2] < 0, -scene.camera.height / ray[2], jnp.inf)
  depth, solid, outlines = jax.lax.fori_loop(0, count, look_at, (to_ground, no_bits - 1, no_bits))
  point = [e + jnp.minimum(depth, 1e4) * r for e, r in zip(eye, ray, strict=True)]

  def shade_by(i: jax.Array, shadows: jax.Array) -> jax.Array:
    blocked = (_distance(scene.solids, i, point, list(scene.sun)) < jnp.inf) & (solid != i)
    return shadows | jnp.where(blocked, 1 << i, 0)

  shadows = jax.lax.fori_loop(0, count, shade_by, no_bits)
  facing, paint = _solid_shade(scene, solid, point)
  on_solid = solid >= 0
  light = _AMBIENT + (1 - _AMBIENT) * jnp.where(on_solid, facing, 1) * (shadows == 0)
  clear = jnp.exp(-depth / _VISIBILITY)
  upward = jnp.clip(2.5 * ray[2], 0, 1)
  channels = []
  for channel, ground in enumerate(_ground_colour(scene, point, ray)):
    surface = jnp.where(on_solid, scene.solids.colour[solid, channel] * paint, ground) * light
    sky = 0.88 + (scene.sky[channel] - 0.88) * upward
    # Haze stops short of the sky's colour, so that the horizon stays a visible edge.
    channels.append(jnp.where(depth < jnp.inf, surface + (0.7 - surface) * (1 - clear) * 0.7, sky))
  image = jnp.round(255 * jnp.stack(channels, -1)).astype(jnp.uint8)
  return image, depth, solid, outlines, jnp.where(on_solid, 0, shadows)
