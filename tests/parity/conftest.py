import importlib.util
import re


def pytest_ignore_collect(config):
  """These files import PyTorch, so other runs do not even open them."""
  markers = "parity|exhaustive" if importlib.util.find_spec("diffusers") else "parity"
  return None if re.search(rf"(?<!not )({markers})", config.option.markexpr) else True
