"""The command line's own overheads, and how a run grows with its data."""

import os
import pathlib
import subprocess
import sys
import time

from benchmarks import photos, timing
from benchmarks.timing import Session, Timing

_MAIN = ("-m", "depthcues_jax.main")


def commands(session: Session) -> None:
  print("\n| Command | Time | Peak GB |\n|---|---|---|")

  def show(name: str, *arguments: str) -> None:
    seconds, peak_bytes = _python(session.folder, *arguments)
    print(f"| {name} | {timing.duration(seconds)} | {peak_bytes / 1e9:.1f} |", flush=True)

  show("The imports alone", "-c", "import depthcues_jax")
  show("`--help`", *_MAIN, "--help")
  flags = ["--config.backbone=random:dinov2-s14", "--config.image_size=154", "--config.epochs=5"]
  flags += ["--config.cache_dir=cache", "--config.report=false"]
  for name, scale in (("compiling", 1), ("small", 1), ("large", 10)):
    counts = [scale * count for count in (40 + (name == "small"), 10, 10)]
    data = [f"--config.data_dir={photos.write_photos(session.folder / name, counts)}", *flags]
    run = (*_MAIN, *data, f"--workdir={name}/work", "--config.tasks=elevation,texture_grad")
    show(f"Two cues, {sum(counts)} images{', with nothing cached' * (name == 'compiling')}", *run)
  show("The same again", *run)
  show("The same with its baselines and report", *run, "--config.report=true")
  show("`leaderboard` with its files", *_MAIN, "leaderboard", "large/work", "--output=board")
  build = "import tfds_builders as t; t.TextureGrad(source_dir='large', data_dir='new').prepare()"
  show("Building the records of 600 images", "-c", build)
  task = ("--task=texture_grad", *data)
  show("`export` of 600 questions", *_MAIN, "export", *task, "--output=questions")
  predictions = next(session.folder.glob("large/work/predictions/*/texture_grad"))
  show("`score` of five seeds", *_MAIN, "score", *task, "--name=x", f"--predictions={predictions}")


def _python(folder: pathlib.Path, *arguments: str) -> Timing:
  """Runs a process of its own, so that the peak memory is the runner's alone."""
  with (folder / "log").open("w+") as log:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log)
    peak = 0
    while process.poll() is None:
      peak = max(peak, _resident_bytes(process.pid))
      time.sleep(0.01)
    if process.returncode and "--help" not in arguments:  # absl exits with 1 after its help.
      raise RuntimeError((folder / "log").read_text())
    return Timing(time.perf_counter() - start, peak)


def _resident_bytes(pid: int) -> int:
  """Without mapped files, which the system takes back when it needs the room."""
  _, resident, mapped, *_ = map(int, pathlib.Path(f"/proc/{pid}/statm").read_text().split())
  return (resident - mapped) * os.sysconf("SC_PAGE_SIZE")
