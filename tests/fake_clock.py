"""A replacement for the `time` module in which sleeping takes no time."""


class FakeClock:
  def __init__(self, on_sleep):
    self.seconds, self._on_sleep = 0.0, on_sleep

  def monotonic(self):
    return self.seconds

  def sleep(self, seconds):
    self.seconds += seconds
    self._on_sleep(self.seconds)


def install_clock(monkeypatch, module, on_sleep=lambda seconds: None):
  """Replaces `module.time`. `on_sleep` gets the clock's reading after each sleep."""
  monkeypatch.setattr(module, "time", clock := FakeClock(on_sleep))
  return clock
