"""A JaxModule under the Trainer beside a hand-written jitted loop: one MLP, the same shuffled batches, one device."""

import argparse
import itertools
import tempfile
import time

import jax
import numpy as np
import optax
from common import quietly, report_rounds

from restrike import JaxModule, Trainer
from restrike.data import Pipeline, readers

BATCH, INPUTS, CLASSES, STEPS, ROUNDS = 128, 64, 10, 469, 3  # an epoch as long as MNIST's
OPTIMIZER = optax.adam(1e-3)
SETTINGS = {"no bar or logger": {"logger": False, "enable_progress_bar": False}, "default bar and logger": {}}


def loss(params, batch, key):
    x = batch["x"]
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer)
    logits = x @ params[-1]
    value = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()
    return value, {"accuracy": (logits.argmax(-1) == batch["y"]).mean()}


@jax.jit(donate_argnums=0)
def step(state, batch):
    params, optimizer_state, key = state
    key, step_key = jax.random.split(key)
    (value, metrics), gradients = jax.value_and_grad(loss, has_aux=True)(params, batch, step_key)
    updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state, params)
    return (optax.apply_updates(params, updates), optimizer_state, key), value, metrics


class Alternating(JaxModule):
    """Times each epoch, and one of the hand-written loop right before it, so that both see the same machine."""

    def __init__(self, params, x, y):
        super().__init__(params)
        self.x, self.y, self.pairs = x, y, []
        self.own_state = jax.device_put(params), OPTIMIZER.init(params), jax.random.key(0)

    def loss(self, params, batch, key):
        return loss(params, batch, key)

    def configure_optimizers(self):
        return OPTIMIZER

    def on_train_epoch_start(self):
        began, state = time.perf_counter(), self.own_state
        for rows in np.random.default_rng(self.current_epoch).permutation(len(self.x)).reshape(-1, BATCH):
            state, *_ = step(state, {"x": self.x[rows], "y": self.y[rows]})
        self.own_state = jax.block_until_ready(state)
        self.began = time.perf_counter()
        self.by_hand = self.began - began

    def on_train_epoch_end(self):
        jax.block_until_ready(self.params)
        self.pairs.append((self.by_hand, time.perf_counter() - self.began))


def timed_fit(module, pipeline, flags):
    with tempfile.TemporaryDirectory() as folder, quietly():
        flags = {"enable_checkpointing": False, "enable_model_summary": False, "default_root_dir": folder, **flags}
        Trainer(devices=1, max_epochs=ROUNDS + 1, **flags).fit(module, pipeline)
    return module.pairs[1:]  # the first round compiles


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=480, help="of the two hidden layers; it sets the step's length")
    parser.add_argument("--fits", type=int, default=12, help="each has its own memory, which shifts its speed")
    options = parser.parse_args()
    rng, sizes = np.random.default_rng(0), [INPUTS, options.width, options.width, CLASSES]
    x, y = rng.standard_normal((STEPS * BATCH, INPUTS), np.float32), rng.integers(0, CLASSES, STEPS * BATCH, np.int32)
    params = [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in itertools.pairwise(sizes)]
    pipeline = Pipeline(readers.arrays(x=x, y=y), batch_size=BATCH, shuffle=True)
    for title, flags in SETTINGS.items():
        pairs = [pair for _ in range(options.fits) for pair in timed_fit(Alternating(params, x, y), pipeline, flags)]
        pairs = [(1e3 * ours / STEPS, 1e3 * by_hand / STEPS) for by_hand, ours in pairs]
        report_rounds(f"JAX step, {title}", "by hand", pairs, "ms", at_most=1.1)


if __name__ == "__main__":
    main()
