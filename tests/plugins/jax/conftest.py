from importlib.util import find_spec

import pytest

if find_spec("jax"):
    import jax

    # At collection, before any test starts JAX. Child processes do not inherit it, and device 0 stays the default.
    jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="module", autouse=True)
def compiled_once(tmp_path_factory):
    """Each fit jits anew, and compiling the same few steps again would take most of these tests' time."""
    from jax.experimental.compilation_cache import compilation_cache

    settings = {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    before = {name: getattr(jax.config, name) for name in settings}
    for values in (settings, before):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        if values is settings:
            yield
