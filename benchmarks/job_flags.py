"""The flags that the `whole_job` section shares with its PyTorch subprocess."""

import pathlib

from absl import flags

DATA_DIR = flags.DEFINE_string("data_dir", None, "The six cues. By default, synthetic data.")
flags.register_validator(
  DATA_DIR, lambda path: path is None or pathlib.Path(path).is_dir(), "Expected a directory."
)
BACKBONE = flags.DEFINE_enum(
  "backbone", "dinov2-b14", ["dinov2-s14", "dinov2-b14"], "The whole job's backbone."
)
IMAGE_SIZE = flags.DEFINE_integer("image_size", 518, "Its input size.", lower_bound=14)
flags.register_validator(
  IMAGE_SIZE, lambda size: size % 14 == 0, "Expected a multiple of the patch size, 14."
)
EPOCHS = flags.DEFINE_integer("epochs", None, "Overrides every cue's epochs.", lower_bound=1)
TORCH_FEATURE_GB = flags.DEFINE_float(
  "torch_feature_gb",
  None,
  "GB of device memory for PyTorch's features. A cue that exceeds it is extracted once for each"
  " layer. By default, most of the free memory.",
  lower_bound=0,
)
TORCH_COMPILE_PROBES = flags.DEFINE_boolean(
  "torch_compile_probes", None, "Whether PyTorch compiles the probes. By default, only on a GPU."
)


def serialize_torch_options() -> list[str]:
  """Returns the command-line arguments for the flags that are set, except `data_dir`."""
  options = (BACKBONE, IMAGE_SIZE, EPOCHS, TORCH_FEATURE_GB, TORCH_COMPILE_PROBES)
  return [option.serialize() for option in options if option.value is not None]
