"""What is compiled, and what never is again."""

import jax
import pytest
import toys

import depthcues_jax as dc


@pytest.fixture
def compiled():
  """Grows by one for each program that JAX prepares, even if it then finds it on disk."""
  events = []

  def listen(event, *_, **__):
    events.extend([event] * event.endswith("backend_compile_duration"))

  jax.monitoring.register_event_duration_secs_listener(listen)
  yield events
  jax.monitoring.unregister_event_duration_listener(listen)


def test_other_image_and_mask_sizes_compile_nothing(config, compiled, tmp_path):
  config |= {"tasks": "size,perspective", "epochs": 1, "seeds": 23}
  jax.clear_caches()
  dc.evaluate(toys.backbone(), **config)
  assert compiled
  compiled.clear()
  dc.evaluate(toys.backbone(), **config | {"data_dir": toys.write_data(tmp_path, seed=1)})
  assert not compiled

  # The programs were kept, and JAX's own settings are as they were.
  assert list(config["cache_dir"].glob("compiled/jit_train_chunk*"))
  assert jax.config.jax_compilation_cache_dir is None


def test_a_finished_job_compiles_nothing(checkpoint, config, compiled, tmp_path):
  config |= {"tasks": "size", "layers": 0, "seeds": 23, "workdir": tmp_path}
  first = dc.evaluate(checkpoint, **config)
  jax.clear_caches()
  compiled.clear()
  assert dc.evaluate(checkpoint, **config) == first
  assert not compiled
