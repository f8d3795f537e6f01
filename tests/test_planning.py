"""The plans for DINOv2-B at the paper's sizes, which need no data and no weights."""

import types

import numpy as np
import pytest
import toys

import depthcues_jax as dc
from depthcues_jax import hardware, lineup, planning
from depthcues_jax.planning import Budget
from depthcues_jax.settings import Settings
from depthcues_jax.workload import SplitSize

SIZES = {
  "elevation": [(15_761, 15_761, 1), (828, 828, 1), (1_801, 1_801, 1)],
  "perspective": [(2_000, 2_000, 4), (125, 125, 1), (150, 150, 1)],
  "nyuv2": [(28_500, 28_500, 1), (1_500, 1_500, 1), (654, 654, 1)],
}


def get_workload(task, backbone="dinov2-b14", dtype="bfloat16"):
  settings = Settings.from_config({"backbone": backbone, "dtype": dtype})
  ((model, _),) = lineup.find_backbones(settings)
  (experiment,) = lineup.experiments_of([model], [task], settings)
  names = ("train", "val", "test")
  return experiment.get_workload(
    {k: SplitSize(*x) for k, x in zip(names, SIZES[task], strict=True)}
  )


def create_budget(device=0, host=0, disk=0):
  return Budget(device * 1e9, host * 1e9, disk * 1e9, disk * 1e9)


@pytest.fixture
def on_accelerator(monkeypatch):
  monkeypatch.setattr(hardware, "on_accelerator", lambda: True)


@pytest.mark.parametrize(
  ("task", "budget", "expected"),
  [
    ("elevation", (47, 50, 1000), ("device", "hidden state", False)),
    ("perspective", (47, 50, 1000), ("device", "hidden state", True)),
    ("elevation", (160, 50, 1000), ("device", None, False)),
    ("elevation", (18, 50, 1000), ("host", "hidden state", False)),
    ("elevation", (18, 24, 1000), ("cache", None, False)),
    ("elevation", (18, 24, 40), ("disk", "hidden state", False)),
  ],
)
def test_an_accelerator_keeps_tokens_as_near_as_they_fit(task, budget, expected, on_accelerator):
  workload = get_workload(task)
  plan = planning.plan_features(workload, create_budget(*budget), False)
  assert (plan.location, plan.resumes_from, plan.retains_best) == expected
  counts = {"elevation": (18_390, 18_390), "perspective": (2_275, 8_275)}
  assert (plan.count_decodes(workload), plan.count_passes(workload)) == counts[task]


def test_a_cpu_prefers_the_cache_which_later_runs_reuse():
  plan = planning.plan_features(get_workload("elevation"), create_budget(160, 160, 160), False)
  assert (plan.location, plan.is_uploaded) == ("cache", True)


@pytest.mark.parametrize("backbone", ["dinov2-b14", "resnet50", "convnext-b16"])
def test_no_plan_exceeds_its_budget_and_one_layer_is_always_enough(backbone, on_accelerator):
  workload = get_workload("elevation", backbone)
  largest = max(workload.layer_bytes)
  for sizes in np.random.default_rng(0).uniform(0, 2.5, (200, 3)) ** 2 * largest / 2e9:
    budget = create_budget(*sizes)
    plan = planning.plan_features(workload, budget, True)
    assert (plan.location == "none") == (max(budget) < largest)
    assert plan.disk_bytes <= budget.disk
    locations = {"device" if plan.is_uploaded else plan.location, plan.carry_location}
    assert plan.memory_bytes <= sum(getattr(budget, x) for x in locations & {"device", "host"})


def test_weeks_of_recomputation_are_refused_unless_chosen(monkeypatch):
  monkeypatch.setattr(hardware, "core_count", lambda: 4)
  workload, budget = get_workload("elevation", dtype="float32"), create_budget(9.6, 9.6, 40)
  message = (
    r"needs 77\.3 GB for one layer .* 9\.6 GB in memory and 40\.0 GB on disk\. Raise memory_limit"
    r" or cache_limit.*dtype=bfloat16.*recompute=true.* 1,328,921 forward passes instead of 18,390,"
    r" projected to take 3 weeks"
  )
  with pytest.raises(dc.InputError, match=message):
    planning.plan_features(workload, budget, False)
  assert planning.plan_features(workload, budget, True).location == "none"


def test_recomputation_that_adds_little_to_a_long_job_is_not_refused():
  assert planning.plan_features(get_workload("nyuv2"), create_budget(), False).location == "none"


def test_a_refusal_comes_before_any_record_or_pass(config, passes, monkeypatch):
  monkeypatch.setattr(planning, "_MAX_RECOMPUTE_SECONDS", 0)
  config |= {"tasks": "size,elevation", "memory_limit": 0, "cache_limit": 0}
  for command in (dc.check, dc.evaluate):
    with pytest.raises(dc.InputError, match=r"elevation needs .* recompute=true"):
      command("toys:backbone", **config)
  assert not passes
  assert not list(config["cache_dir"].rglob("*.array_record*"))
  assert dc.check("toys:backbone", recompute=True, **config)["needs"][1]["location"] == "none"


def test_one_layer_of_elevation_fits_an_80_gb_gpu_whatever_the_host_has(
  on_accelerator, monkeypatch
):
  gpu = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 64e9, "bytes_in_use": 0})
  monkeypatch.setattr("jax.local_devices", lambda: [gpu])
  monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=200e9))
  monkeypatch.setattr(hardware, "_cgroup_limits", lambda: [10e9])
  assert hardware.measure_memory_budget(None) == (48e9, 4e9)
  assert hardware.measure_memory_budget(5) == (5e9, 5e9)
  assert hardware.measure_memory_budget(100) == (48e9, 100e9)


def test_tokens_that_are_already_cached_are_not_refused(config, passes, monkeypatch):
  dc.evaluate(toys.backbone(), tasks="elevation", **config)
  monkeypatch.setattr(planning, "_MAX_RECOMPUTE_SECONDS", 0)
  passes.clear()
  dc.evaluate(toys.backbone(), tasks="elevation", memory_limit=0, cache_limit=0, **config)
  assert not passes


def test_a_baseline_that_reads_only_annotations_plans_no_pass(config):
  (need,) = dc.check("coordinates", tasks="size", **config)["needs"]
  assert (need["decodes"], need["passes"]) == (0, 0)
