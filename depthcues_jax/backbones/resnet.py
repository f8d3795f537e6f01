"""The residual network that serves ResNet, ResNeXt and SENet."""

import dataclasses
import functools
import re

import flax.linen as nn
import jax

from depthcues_jax.backbones.architecture import (
  Architecture,
  HiddenState,
  NetworkInput,
  Renames,
  ResumableNetwork,
)
from depthcues_jax.backbones.convolution import Conv
from depthcues_jax.backbones.layers import Dense, parameter
from depthcues_jax.numerics import round_to

_RENAMES: Renames = {
  r"^(fc|classifier)\.|num_batches_tracked$": None,
  # transformers' names, which count from 0.
  r"^(resnet\.)?embedder\.embedder\.": "stem1.",
  r"^(?:resnet\.)?encoder\.stages\.(\d)\.layers\.": lambda match: f"layer{int(match[1]) + 1}.",
  r"\.layer\.(\d)\.": lambda match: f".unit{int(match[1]) + 1}.",
  r"\.convolution\.": ".conv.",
  r"\.normalization\.": ".",
  # timm's. A deep stem is a sequence of convolution, norm and ReLU whose last norm is bn1.
  r"^conv1\.([036])\.": lambda match: f"stem{int(match[1]) // 3 + 1}.conv.",
  r"^conv1\.([14])\.": lambda match: f"stem{int(match[1]) // 3 + 1}.",
  r"^conv1\.": "stem1.conv.",
  r"\.conv(\d)\.": r".unit\1.conv.",
  r"\.bn(\d)\.": r".unit\1.",
  r"\.downsample\.0\.": ".shortcut.conv.",
  r"\.downsample\.1\.": ".shortcut.",
  r"\.se\.fc": ".excite",
  r"^layer(\d)\.": r"stage\1_",
  r"(conv|excite\d)\.weight$": r"\1.kernel",
  r"\.weight$": ".scale",
  r"\.running_mean$": ".mean",
  r"\.running_var$": ".variance",
}


@dataclasses.dataclass(frozen=True, repr=False)
class ResNetSpec(Architecture):
  """Layer 0 is the stem, before its pooling, and layer k the output of stage k.

  Attributes:
    depths: The blocks in each stage.
    widths: The channels that each stage gives.
    bottleneck: The widths of a block's first two convolutions over its last one's. Without them,
      a block is two 3 × 3 convolutions.
    stem: The width of one 7 × 7 convolution, or those of several 3 × 3 ones.
    groups: Those of a bottleneck's 3 × 3 convolution.
    shortcut_size: That of the convolution in a shortcut with a stride.
    squeeze_excite: Whether each block ends by gating its channels.
  """

  depths: tuple[int, ...]
  widths: tuple[int, ...] = (256, 512, 1024, 2048)
  bottleneck: tuple[float, ...] = (0.25, 0.25)
  _: dataclasses.KW_ONLY
  stem: tuple[int, ...] = (64,)
  groups: int = 1
  shortcut_size: int = 1
  squeeze_excite: bool = False

  renames = _RENAMES

  @property
  def size_step(self) -> int:
    return 1

  @property
  def layer_count(self) -> int:
    return 1 + len(self.depths)

  @property
  def candidates(self) -> tuple[int, ...]:
    return tuple(range(1, self.layer_count))

  def network(self, dtype: str) -> nn.Module:
    return _ResNet(self, dtype)

  def rename(self, name: str) -> str | None:
    return super().rename(re.sub(r"^bn1\.", f"stem{len(self.stem)}.", name))


class _Unit(nn.Module):
  """A convolution, and a batch norm with its running statistics."""

  width: int
  size: int
  dtype: str
  stride: int = 1
  groups: int = 1

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    x = Conv(self.width, self.size, self.dtype, self.stride, self.groups, False, name="conv")(x)
    scale, bias, mean, variance = (
      parameter(self, name, self.width) for name in ("scale", "bias", "mean", "variance")
    )
    return (x - mean) * (scale * jax.lax.rsqrt(variance + 1e-5)) + bias


class _Block(nn.Module):
  spec: ResNetSpec
  width: int
  stride: int
  dtype: str

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    spec, width, stride = self.spec, self.width, self.stride
    unit = functools.partial(_Unit, dtype=self.dtype)
    if spec.bottleneck:
      first, second = (int(ratio * width) for ratio in spec.bottleneck)
      y = jax.nn.relu(unit(first, 1, name="unit1")(x))
      y = jax.nn.relu(unit(second, 3, stride=stride, groups=spec.groups, name="unit2")(y))
      y = unit(width, 1, name="unit3")(y)
    else:
      y = jax.nn.relu(unit(width, 3, stride=stride, name="unit1")(x))
      y = unit(width, 3, name="unit2")(y)
    if spec.squeeze_excite:
      squeezed = Dense(width // 16, self.dtype, name="excite1")(y.mean((1, 2), keepdims=True))
      y *= jax.nn.sigmoid(Dense(width, self.dtype, name="excite2")(jax.nn.relu(squeezed)))
    if stride > 1 or x.shape[-1] != width:
      x = unit(width, spec.shortcut_size if stride > 1 else 1, stride=stride, name="shortcut")(x)
    return jax.nn.relu(x + y)


class _ResNet(ResumableNetwork):
  spec: ResNetSpec
  dtype: str

  @nn.compact
  def compute_states(self, inputs: NetworkInput, last_layer: int) -> dict[int, HiddenState]:
    spec = self.spec
    first = (
      inputs if isinstance(inputs, HiddenState) else HiddenState(0, self._run_stem(inputs), {})
    )
    states = {first.layer: first}
    for stage in range(first.layer, last_layer):
      x = states[stage].grid.astype("float32")
      if stage == 0:
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
      for index in range(spec.depths[stage]):
        stride = 2 if stage and not index else 1
        name = f"stage{stage + 1}_{index}"
        x = _Block(spec, spec.widths[stage], stride, self.dtype, name=name)(x)
      states[stage + 1] = HiddenState(stage + 1, round_to(x, self.dtype), {})
    return states

  def _run_stem(self, x: jax.Array) -> jax.Array:
    size = 7 if len(self.spec.stem) == 1 else 3
    for number, width in enumerate(self.spec.stem, 1):
      stride = 2 if number == 1 else 1
      x = jax.nn.relu(_Unit(width, size, self.dtype, stride, name=f"stem{number}")(x))
    return round_to(x, self.dtype)
