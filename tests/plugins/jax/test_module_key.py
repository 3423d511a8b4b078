"""The stream of random keys belongs to the module, and not to the plugin of one Trainer."""

import copy

import numpy as np
import pytest

import restrike
from restrike.data import Pipeline, readers
from support.runs import BARE

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")


class Drawing(restrike.JaxModule):
    def loss(self, params, batch, key):
        return params, {"draw": jax.random.uniform(key)}

    def configure_optimizers(self):
        return optax.sgd(0.1)


def last_draw(module, steps):
    trainer = restrike.Trainer(**{**BARE, "devices": 1, "max_epochs": 1})
    trainer.fit(module, Pipeline(readers.arrays(x=np.zeros(steps)), batch_size=1))
    return trainer.callback_metrics["train_draw_step"].item()


def test_another_trainer_goes_on_with_the_keys_and_a_copy_keeps_its_own():
    module = Drawing(0.0)
    untrained = copy.copy(module)
    first, second = last_draw(module, steps=1), last_draw(module, steps=1)
    assert first != second == last_draw(untrained, steps=2)
