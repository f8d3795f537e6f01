"""The demo's labels are true, balanced and not given away by where the masks lie."""

import functools
import io
import json
import pathlib
import pickle
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from depthcues_jax import demo
from depthcues_jax.demo import labels, layouts, raycast, scenes
from depthcues_jax.demo.raycast import SIDE, Scene, Solids, View
from depthcues_jax.tasks import TASKS
from tfds_builders import NyuV2

ANNOTATIONS = {
  "light_shadow": "{}_annotations.pkl",
  "occlusion": "{}_data.pkl",
  "size": "{}_data_outdoor.pkl",
  "texture_grad": "{}_data.pkl",
}
Y, X = (np.indices((SIDE, SIDE)) + 0.5) / SIDE

# pycocotools decodes through an interface that NumPy 2 deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
  """Gives a cue's folder, which is written when first asked for."""

  @functools.cache
  def folder(task: str) -> pathlib.Path:
    path = tmp_path_factory.mktemp(task)
    demo.write_task(task, path)
    return path / TASKS[task].builder.FOLDER

  return folder


def sample(task: str, count: int) -> Iterator[tuple[Scene, View, labels.Example]]:
  rng, seen = np.random.default_rng(0), set()
  for _ in range(count):
    scene = getattr(scenes, task)(rng)
    view = raycast.render(scene)
    for example in getattr(labels, task)(scene, view, rng):
      seen.add(str(example.label))
      yield scene, view, example
  assert len(seen) > 1, "the sample must hold more than one answer"


def only(scene: Scene, kept: np.ndarray) -> Scene:
  return scene._replace(solids=Solids(*(field[kept] for field in scene.solids)))


def which(scene: Scene, view: View, mask: np.ndarray) -> np.ndarray:
  """Marks the one solid that a mask covers."""
  (index,) = np.unique(view.solid[mask])
  assert index >= 0
  return np.arange(len(scene.solids.shape)) == index


@pytest.mark.parametrize(("shape", "width"), [(0, 2 / 4), (1, 2 / 24**0.5), (2, 2 / 24**0.5)])
def test_a_solid_five_metres_ahead_has_the_depth_and_width_worked_out_by_hand(shape, width):
  camera = raycast.Camera(1.0, 1.0, np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]))
  ones = np.ones((1, 3))
  solid = Solids(np.array([shape]), np.array([[0.0, 5, 1]]), ones, np.zeros(1), ones)
  scene = scenes.elevation(np.random.default_rng(0))._replace(camera=camera, solids=solid)
  view = raycast.render(scene)
  assert view.depth[SIDE // 2, SIDE // 2] == pytest.approx(4, abs=1e-3)
  assert np.sum(view.solid[SIDE // 2] == 0) == pytest.approx(width * SIDE, abs=1)
  assert view.depth[-1, 0] == pytest.approx(1 / (Y[-1, 0] - 0.5))


def test_the_ground_ends_at_the_horizon():
  for _, view, example in sample("elevation", 20):
    offset, slope = example.label
    below = Y - (offset + slope * X)
    decided = (view.solid < 0) & (abs(below) > 1e-5)
    np.testing.assert_array_equal(np.isfinite(view.depth)[decided], below[decided] > 0)


def test_the_edges_in_the_written_image_point_at_the_written_vanishing_point(written):
  folder = written("perspective")
  for name in json.loads((folder / "train_val_test_split.json").read_text())["test"]:
    path = folder / "images" / name
    ends = np.array(path.with_suffix(".txt").read_text().split()[2:], float).reshape(2, 2, 2)
    ends = np.pad(ends, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    meeting = np.cross(*np.cross(ends[:, 0], ends[:, 1]))
    label = (meeting[:2] / meeting[2] - 0.5) / SIDE

    # An edge's gradient is square to the direction of any point that the edge runs towards.
    along_y, along_x = np.gradient(np.asarray(Image.open(path).convert("L"), float))
    edge = np.hypot(along_x, along_y) > 8
    candidates = complex(*label) + 0.05 * np.array([0, 1, -1, 1j, -1j])
    angles = np.angle((along_x + 1j * along_y)[edge] / ((X + 1j * Y)[edge] - candidates[:, None]))
    assert np.median(abs(np.cos(angles)), axis=1).argmin() == 0, name


def test_a_shadow_belongs_to_a_solid_if_it_lifts_when_the_solid_is_removed():
  for scene, view, ((red, green), label, _) in sample("light_shadow", 3):
    without = raycast.render(only(scene, ~which(scene, view, red)))
    brighter = without.image[green, 1] > 1.5 * view.image[green, 1]
    assert brighter.mean() == label


def test_a_solid_is_occluded_if_more_of_it_shows_when_it_stands_alone():
  for scene, view, ((red,), label, _) in sample("occlusion", 8):
    alone = raycast.render(only(scene, which(scene, view, red)))
    assert (np.sum(alone.solid == 0) > red.sum()) == label


def test_the_larger_solid_holds_more_grid_points():
  grid = np.stack(np.meshgrid(*3 * [np.linspace(-0.975, 0.975, 40)]), -1)
  filled = np.mean(grid**2 @ raycast.SHAPES.T <= 1, axis=(0, 1, 2))
  np.testing.assert_allclose(8 * filled, raycast.UNIT_VOLUMES, rtol=0.01)
  for scene, view, (masks, label, _) in sample("size", 8):
    volumes = filled[scene.solids.shape] * scene.solids.radii.prod(axis=1)
    red, green = (volumes[which(scene, view, mask)].item() for mask in masks)
    assert (red > green) == label


def test_the_nearer_region_is_seen_along_the_steeper_ray():
  for scene, _, (masks, label, _) in sample("texture_grad", 8):
    red, green = (scene.camera.ray(X[mask].mean(), Y[mask].mean())[2] for mask in masks)
    assert (red < green) == label


def read_layouts(folder: pathlib.Path, task: str, split: str) -> tuple[np.ndarray, np.ndarray]:
  """Each record's mask centroids and root areas, with their differences, and its label."""
  records = pickle.loads((folder / ANNOTATIONS[task].format(split)).read_bytes())
  layouts, answers = [], []
  for record in records.values() if task == "light_shadow" else records:
    masks = [coco_mask.decode(record[key]) > 0 for key in record if key.endswith("_obj_mask")]
    each = np.array([[X[mask].mean(), Y[mask].mean(), mask.mean() ** 0.5] for mask in masks])
    layouts.append(np.concatenate([each, np.diff(each, axis=0)], axis=None))
    answers.append(record["class" if task == "light_shadow" else "label"])
  return np.array(layouts), np.array(answers)


def classify(inputs: np.ndarray, answers: np.ndarray, unseen: np.ndarray, hidden: int) -> jax.Array:
  """Fits a linear term plus `hidden` GELU units, and returns its answers for `unseen`."""
  mean, spread = inputs.mean(axis=0), inputs.std(axis=0) + 1e-3
  rng, width = np.random.default_rng(0), inputs.shape[1] + 1
  start = np.zeros(width), rng.normal(size=(width, hidden)) / width**0.5, np.zeros(hidden)
  adam = optax.adam(0.01)

  def logits(params, x):
    x = jnp.asarray(np.c_[(x - mean) / spread, np.ones(len(x))])
    return x @ params[0] + jax.nn.gelu(x @ params[1]) @ params[2]

  def loss(params):
    return optax.sigmoid_binary_cross_entropy(logits(params, inputs), answers).mean()

  def step(_, carry):
    updates, state = adam.update(jax.grad(loss)(carry[0]), carry[1])
    return optax.apply_updates(carry[0], updates), state

  return logits(jax.lax.fori_loop(0, 500, step, (start, adam.init(start)))[0], unseen) > 0


@pytest.mark.parametrize("task", ANNOTATIONS)
def test_labels_are_balanced_and_position_and_area_alone_do_poorly(written, task):
  inputs, answers = read_layouts(written(task), task, "train")
  unseen, truth = read_layouts(written(task), task, "test")
  assert answers.mean() == truth.mean() == 0.5
  assert len(truth) >= 250
  scores = [float(np.mean(classify(inputs, answers, unseen, n) == truth)) for n in (0, 32)]
  print(f"{task}: logistic regression {scores[0]:.1%}, MLP {scores[1]:.1%}")
  assert max(scores) < 0.6


def test_a_point_on_the_ground_is_farther_if_its_ray_is_flatter():
  for scene, view, (_, label, points) in sample("diw", 3):
    a, b = points[:2], points[2:]
    if view.solid[a] == view.solid[b] == -1:
      fall_a, fall_b = (-scene.camera.ray(X[point], Y[point])[2] for point in (a, b))
      assert label == (fall_a < fall_b)


def test_nyuv2_frames_reach_the_records_as_rendered(tmp_path):
  view = raycast.render(scenes.nyuv2(np.random.default_rng(0)), 640)
  for split in ("train", "test"):
    layouts.write_frames([view], tmp_path, split)
  builder = NyuV2(source_dir=tmp_path, data_dir=tmp_path, splits=["val", "test"])
  builder.prepare()
  pixels, depth = view.image[80:560, 80:560], view.depth[80:560, 80:560]
  for (record,) in map(builder.as_data_source, builder.instances):
    np.testing.assert_array_equal(Image.open(io.BytesIO(record["image"])), pixels)
    np.testing.assert_array_equal(record["depth"], np.where(depth <= 10, depth, 0))


def test_writing_again_gives_the_same_files_and_no_scene_repeats(written, tmp_path):
  def contents(folder: pathlib.Path) -> dict[pathlib.Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}

  steps: list[int] = []
  demo.write_task("texture_grad", tmp_path, steps.append)
  tmp_path /= "texturegrad_v1"
  assert contents(tmp_path) == contents(written("texture_grad"))
  distinct = set(contents(tmp_path / "images").values())
  assert len(distinct) == sum(steps) == demo.scene_count("texture_grad")


def test_a_task_without_scenes_is_refused_with_the_choices(tmp_path):
  with pytest.raises(ValueError, match=r"'normals'.*elevation"):
    demo.write_task("normals", tmp_path)
