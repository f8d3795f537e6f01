"""What a run tells the user while it works. All of it goes to the first host's standard error."""

import sys

from tqdm import auto

from depthcues_jax import hosts


def progress_bar(description: str, total: int, unit: str) -> auto.tqdm:
  """A bar with the rate and the time left. In a log file it writes once every 30 seconds."""
  live = sys.stderr.isatty() or "ipykernel" in sys.modules
  return auto.tqdm(
    desc=description,
    total=total,
    unit=f" {unit}",
    mininterval=0.2 if live else 30,
    maxinterval=30,
    smoothing=0.1,
    dynamic_ncols=True,
    disable=not hosts.is_leader(),
  )


def say(message: str) -> None:
  if hosts.is_leader():
    auto.tqdm.write(message, file=sys.stderr)


def format_duration(seconds: float) -> str:
  """Rounds to a whole number of the largest unit that fits twice."""
  units = {"weeks": 604_800, "days": 86_400, "hours": 3_600, "minutes": 60}
  unit = next((name for name, length in units.items() if seconds >= 2 * length), "seconds")
  return f"{seconds / units.get(unit, 1):,.0f} {unit}"


def gigabytes(size: float) -> str:
  return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"
