from importlib.util import find_spec

if find_spec("jax"):
    import jax

    # At collection, before any test starts JAX. Child processes do not inherit it, and device 0 stays the default.
    jax.config.update("jax_num_cpu_devices", 4)
