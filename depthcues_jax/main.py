"""Scores frozen vision models on the DepthCues benchmark.

python -m depthcues_jax.main --config=demo
python -m depthcues_jax.main --config=depthcues --workdir=runs/a --config.tasks=size,occlusion
python -m depthcues_jax.main --config=finetune --config.tune_on=size,occlusion
python -m depthcues_jax.main tune --config=finetune
python -m depthcues_jax.main download --config=depthcues
python -m depthcues_jax.main check --config=depthcues
python -m depthcues_jax.main cache --clear=features
python -m depthcues_jax.main leaderboard runs/a runs/b --output=board
python -m depthcues_jax.main list
python -m depthcues_jax.main export --task=size --output=questions
python -m depthcues_jax.main score --task=size --predictions=answers.csv --name=my-model
"""

import dataclasses
import os
import pathlib
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from absl import app, flags, logging

from depthcues_jax import api, cache, cluster, hosts, outside
from depthcues_jax.config_files import read_config
from depthcues_jax.listing import print_listing, print_rankings, print_table, print_usage
from depthcues_jax.progress import say
from depthcues_jax.reporting.tables import of_comparisons
from depthcues_jax.runner import SweepError
from depthcues_jax.settings import DEMO_DATA, Settings, output_folder
from depthcues_jax.summary import SYNTHETIC_NOTICE, print_summary
from tfds_builders.errors import InputError, unknown

_CONFIG = flags.DEFINE_string("config", "depthcues", "A config file, or a shipped config's name.")
_OPTIONS = [
  flags.DEFINE_string("workdir", None, "Where results go. By default, runs/<config>."),
  flags.DEFINE_string("coordinator", None, "The first host's HOST:PORT, or `auto` on a TPU pod."),
  flags.DEFINE_integer("hosts", None, "How many there are, if no launcher says so."),
  flags.DEFINE_integer("host_id", None, "This one's number, from 0, if no launcher says so."),
  flags.DEFINE_list("clear", None, f"cache: all, or any of {', '.join(cache.KINDS)}."),
  flags.DEFINE_string("task", None, "export, score: one task."),
  flags.DEFINE_string("split", "test", "export, score: train, val or test."),
  flags.DEFINE_string("output", None, "export, leaderboard: the folder to write to."),
  flags.DEFINE_string("predictions", None, "score: a CSV of answers, or a folder of depth maps."),
  flags.DEFINE_string("name", None, "score: what results call the model."),
  flags.DEFINE_string("scale", None, "score: divides the maps' values; 1000 for millimetres."),
  flags.DEFINE_bool("inverse", False, "score: the maps hold inverse depth."),
  flags.DEFINE_bool("align", False, "score: fit a scale and a shift to each target."),
  flags.DEFINE_string(
    "covers", None, "score: what NYUv2 maps show: frame, square, eigen or TOP:BOTTOM,LEFT:RIGHT."
  ),
  flags.DEFINE_bool("transpose", False, "score: the maps are stored as [width, height]."),
  flags.DEFINE_string(
    "coordinates", None, "score: answers are `pixels` or `normalized`, from the top left corner."
  ),
  flags.DEFINE_bool(
    "allow_implausible", False, "score: accept predictions that appear to follow other conventions."
  ),
]
_OVERRIDES = {
  field.name: flags.DEFINE_string(f"config.{field.name}", None, field.metadata["help"])
  for field in dataclasses.fields(Settings)
}


def _join(settings: Settings, layout: Mapping[str, Any]) -> None:
  """It takes checked settings, because a mistake should not wait for the other hosts."""
  cluster.join_hosts(layout["coordinator"], layout["hosts"], layout["host_id"])
  if settings.data_dir == DEMO_DATA:
    say(SYNTHETIC_NOTICE)


def _evaluate(config: Mapping[str, Any], *, workdir: str, **layout: Any) -> None:
  def conclude(report: Mapping[str, Any]) -> None:
    if hosts.is_leader():
      print_summary(report)
      if report.get("comparisons"):
        print_table(of_comparisons(report["comparisons"]))
      _print_adapters(report.get("adapters", {}))
      print(f"Results, predictions, probes and any report.html are in {workdir}")

  _join(Settings.from_config(config), layout)
  try:
    conclude(api.evaluate(workdir=workdir, **config))
  except SweepError as error:
    conclude(error.report)
    raise


def _tune(config: Mapping[str, Any], *, workdir: str, **layout: Any) -> None:
  _join(settings := api.tuning_settings(config), layout)
  adapters = api.train_adapters(settings, workdir)
  if hosts.is_leader():
    _print_adapters(adapters)


def _print_adapters(folders: Mapping[str, str]) -> None:
  for name, folder in folders.items():
    print(f"The adapter for {name} is {folder}")


def _check(config: Mapping[str, Any], *, workdir: str, **layout: Any) -> None:
  _join(Settings.from_config(config), layout)
  api.check(workdir=workdir, **config)
  say("The data are sound, and the disk has room.")


def _download(config: Mapping[str, Any], **_: Any) -> None:
  """It accepts a job's options, so that the job's command line works unchanged."""
  api.download(**config)
  say("This job now runs with HF_HUB_OFFLINE=1, given the same cache_dir and HF_HOME.")


def _cache(config: Mapping[str, Any], *, clear: list[str] | None) -> None:
  cache_dir = output_folder("cache_dir", config.get("cache_dir") or Settings.cache_dir)
  if clear:
    cache.clear(cache_dir, clear)
  print_usage(cache_dir, cache.usage(cache_dir))


def _leaderboard(config: Mapping[str, Any], *, workdirs: list[str], output: str | None) -> None:
  print_rankings(api.publish(workdirs, output))
  print(
    f"The report, tables and figures are in {output}" if output else "--output=FOLDER saves it."
  )


def _score(config: Mapping[str, Any], **options: Any) -> None:
  print_summary(api.score_predictions(**options, **config))
  print(f"Results are in {options['workdir']}")


def _export(config: Mapping[str, Any], **options: Any) -> None:
  print(f"The questions are in {api.export_questions(**options, **config)}")


class _Command(NamedTuple):
  run: Callable[..., None]
  required: tuple[str, ...] = ()
  optional: tuple[str, ...] = ()
  takes_workdirs: bool = False


_JOB_OPTIONS = ("workdir", "coordinator", "hosts", "host_id")
_FORMAT_OPTIONS = tuple(field.name for field in dataclasses.fields(outside.PredictionFormat))
_COMMANDS = {
  "evaluate": _Command(_evaluate, optional=_JOB_OPTIONS),
  "download": _Command(_download, optional=_JOB_OPTIONS),
  "check": _Command(_check, optional=_JOB_OPTIONS),
  "cache": _Command(_cache, optional=("clear",)),
  "list": _Command(lambda _: print_listing()),
  "tune": _Command(_tune, optional=_JOB_OPTIONS),
  "leaderboard": _Command(_leaderboard, optional=("output",), takes_workdirs=True),
  "export": _Command(_export, ("task", "output"), ("split",)),
  "score": _Command(
    _score,
    ("task", "predictions", "name"),
    ("workdir", "split", "allow_implausible", *_FORMAT_OPTIONS),
  ),
}


def _parse_flags(argv: list[str]) -> list[str]:
  try:
    return flags.FLAGS(argv)
  except flags.UnrecognizedFlagError as error:
    choices = [f"--{flag.name}" for flag in (_CONFIG, *_OPTIONS, *_OVERRIDES.values())]
    raise unknown("flag", f"--{error.flagname}", choices) from error
  except flags.Error as error:
    raise InputError(f"{error}. See --help.") from error


def _choose_command(arguments: list[str]) -> tuple[_Command, dict[str, Any]]:
  """Gives the command that was typed, and the values of its options."""
  name, *rest = arguments or ["evaluate"]
  if name not in _COMMANDS or (rest and not _COMMANDS[name].takes_workdirs):
    raise InputError(
      f"Unexpected argument {rest[0] if name in _COMMANDS else name!r}. The commands are"
      f" {', '.join(_COMMANDS)}. Type lists with commas and no spaces."
    )
  command = _COMMANDS[name]
  options: dict[str, Any] = {"workdirs": rest} if command.takes_workdirs else {}
  for flag in _OPTIONS:
    if flag.name in command.required and not flag.value:
      raise InputError(f"{name} needs {', '.join(f'--{each}' for each in command.required)}.")
    if flag.name in (*command.required, *command.optional):
      options[flag.name] = flag.value
    elif flag.present:
      owners = [
        key for key, each in _COMMANDS.items() if flag.name in each.required + each.optional
      ]
      raise InputError(
        f"--{flag.name} belongs to {' and '.join(owners)}, not to {name}. See --help."
      )
  if "workdir" in options:
    options["workdir"] = options["workdir"] or f"runs/{pathlib.Path(_CONFIG.value).stem}"
  return command, options


def main(argv: list[str]) -> None:
  if not flags.FLAGS["verbosity"].present:
    logging.set_verbosity(logging.WARNING)
  command, options = _choose_command(argv[1:])
  overrides = {name: flag.value for name, flag in _OVERRIDES.items() if flag.present}
  command.run(read_config(_CONFIG.value) | overrides, **options)


class _Terminated(KeyboardInterrupt):
  """A scheduler's SIGTERM, which unwinds as Ctrl-C does."""


def _terminate(*_: object) -> None:
  raise _Terminated


def _stop(message: str, code: int, *, together: bool = False) -> NoReturn:
  print(message, file=sys.stderr, flush=True)
  if hosts.count() > 1 and not together:
    os._exit(code)  # At an ordinary exit JAX waits for the other hosts, which wait for this one.
  sys.exit(code)


def run() -> None:
  signal.signal(signal.SIGTERM, _terminate)
  try:
    app.run(main, flags_parser=_parse_flags)
  except (InputError, OSError) as error:
    _stop(f"Error: {error}", 1, together=isinstance(error, hosts.SharedError | SweepError))
  except KeyboardInterrupt as stop:
    number = signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT
    _stop("Stopped. The same command continues from here.", 128 + number)
  except Exception:
    _stop(traceback.format_exc(), 1)


if __name__ == "__main__":
  run()
