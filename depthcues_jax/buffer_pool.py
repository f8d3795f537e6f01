"""Reuses large host buffers, because the kernel zeroes every page of a new one."""

import collections
import contextlib
import math
import weakref

import numpy as np


class BufferPool:
  """A thread-safe allocator that retains at most `capacity` unused buffers."""

  def __init__(self, capacity: int) -> None:
    self._unused: collections.deque[np.ndarray] = collections.deque(maxlen=capacity)

  def allocate(self, shape: tuple[int, ...]) -> np.ndarray:
    """An uninitialised uint8 array. Its memory is reused once no view or transfer refers to it."""
    byte_count, buffer = math.prod(shape), None
    with contextlib.suppress(IndexError):
      buffer = self._unused.pop()
    if buffer is None or buffer.size < byte_count:
      buffer = np.empty(byte_count, np.uint8)
    # The memoryview makes `owner`, and not `buffer`, the base of every view derived from it.
    owner = np.frombuffer(buffer.data, np.uint8, byte_count)
    weakref.finalize(owner, self._unused.append, buffer)
    return owner.reshape(shape)
