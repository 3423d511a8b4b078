"""The training-type plugin that runs a `JaxModule`. Importing it needs JAX and optax."""

from restrike.plugins.jax.plugin import JaxPlugin

__all__ = ["JaxPlugin"]
