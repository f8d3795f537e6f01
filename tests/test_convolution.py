"""Each form that a convolution takes on a CPU, against SciPy's."""

import numpy as np
import pytest
from scipy import signal
from toys import relative_error

from depthcues_jax.backbones.convolution import convolve


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
  ("size", "channels", "groups", "outputs", "padding"),
  [
    (1, 5, 1, 3, (0, 0)),
    (3, 2, 1, 3, (1, 1)),
    (3, 2, 1, 40, (0, 1)),
    (7, 6, 6, 6, (3, 3)),
    (3, 24, 12, 48, (1, 1)),
    (3, 40, 2, 4, (1, 1)),
  ],
)
def test_every_form_is_a_correlation(size, channels, groups, outputs, padding, stride):
  rng = np.random.default_rng(0)
  x = rng.standard_normal((2, 9, 8, channels), np.float32)
  kernel = rng.standard_normal((size, size, channels // groups, outputs), np.float32)
  parts = np.split(np.pad(x, [(0, 0), padding, padding, (0, 0)]), groups, axis=-1)
  planes = [
    signal.correlate(parts[i * groups // outputs], kernel[None, ..., i], "valid")
    for i in range(outputs)
  ]
  expected = np.concatenate(planes, axis=-1)[:, ::stride, ::stride]
  assert relative_error(convolve(x, kernel, stride, padding), expected) < 1e-6
