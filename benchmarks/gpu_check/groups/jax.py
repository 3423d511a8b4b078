"""JAX's iterators and `JaxModule` on the GPUs."""

import os

import jax
import numpy as np
import optax
from gpu_check import models
from gpu_check.runs import resume_checks
from gpu_check.setting import Unavailable
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from restrike import JaxModule
from restrike.data.jax import data_iterator


class Classifier(JaxModule):
    def loss(self, params, batch, key):
        hidden = jax.nn.relu(batch["image"].reshape(len(batch["image"]), -1) @ params["hidden"])
        if key is not None:
            hidden = hidden * jax.random.bernoulli(key, 0.9, hidden.shape)
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ params["head"], batch["label"])

    def configure_optimizers(self):
        return optax.adam(1e-3)


def make():
    rng, shapes = np.random.default_rng(0), {"hidden": (3 * 8 * 8, 64), "head": (64, models.CLASSES)}
    module = Classifier({name: rng.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()})
    return module, [models.pipeline(128, 16, side=8), models.pipeline(32, 16, side=8)], {}


def sharded_batches_equal_hosts():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec("batch"))
    pipeline = models.pipeline(32 * jax.device_count(), 4 * jax.device_count())
    sharded = data_iterator(output_map=["image", "label"], sharding=sharding)(lambda: pipeline)
    with sharded() as iterator, pipeline.iterator("numpy") as on_host:
        for batch, expected in zip(list(iterator), on_host, strict=True):
            assert batch["image"].sharding == sharding
            assert all(np.array_equal(batch[name], expected[name]) for name in batch), "A batch differs."
    return f"bit for bit on {jax.device_count()} x {jax.default_backend()}"


def checks(setting):
    # XLA reads these when it starts, which is at the first use.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_deterministic_ops=true"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if setting.on_gpu and jax.default_backend() != "gpu":
        raise Unavailable("JAX's CUDA plugin is not installed")
    return {**resume_checks(setting, {"a JaxModule": make}), "sharded batches": sharded_batches_equal_hosts}
