"""Trains a Flax CNN, with batch norm and dropout, on scikit-learn's handwritten digits.

Stop it at any time and run it again: it goes on from its last checkpoint, and ends with the same weights.

    pip install ".[jax]" flax scikit-learn
    python examples/flax_digits.py
"""

import argparse
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from pytorch_lightning.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits

from restrike import JaxModule, Trainer
from restrike.data import Pipeline, PipelineDataModule, readers

TRAINING_IMAGES = 1536  # of 1,797


class Network(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array, training: bool) -> jax.Array:
        features = nn.relu(nn.BatchNorm(not training, momentum=0.9)(nn.Conv(16, (3, 3), use_bias=False)(images)))
        return nn.Dense(10)(nn.Dropout(0.2, deterministic=not training)(features.reshape(len(images), -1)))


class Classifier(JaxModule):
    def __init__(self) -> None:
        for_weights, for_steps = jax.random.split(jax.random.key(0))
        super().__init__(Network().init(for_weights, np.zeros((1, 8, 8, 1), np.float32), False), for_steps)

    def loss(self, params: Any, batch: dict[str, jax.Array], key: jax.Array | None) -> Any:
        training = key is not None
        logits, statistics = Network().apply(params, batch["image"], training, rngs=key, mutable=["batch_stats"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        return losses, {"accuracy": logits.argmax(-1) == batch["label"]}, statistics

    def configure_optimizers(self) -> Any:
        return optax.adam(optax.exponential_decay(3e-3, transition_steps=200, decay_rate=0.5))


def add_noise(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    sample["image"] += rng.normal(0, 0.1, sample["image"].shape)
    return sample


def main(arguments: list[str] | None = None) -> Trainer:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default="runs/flax-digits", help="where checkpoints and logs go")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--max-steps", type=int, default=-1)
    options = parser.parse_args(arguments)

    digits = load_digits()
    images, labels = (digits.images[..., np.newaxis] / 16).astype(np.float32), digits.target
    seen = readers.arrays(image=images[:TRAINING_IMAGES], label=labels[:TRAINING_IMAGES])
    unseen = readers.arrays(image=images[TRAINING_IMAGES:], label=labels[TRAINING_IMAGES:])
    data = PipelineDataModule(
        train=Pipeline(seen, [add_noise], batch_size=64, shuffle=True),
        val=Pipeline(unseen, batch_size=64, last_batch="fill"),  # one shape, so one compilation
    )
    saver = ModelCheckpoint(options.out / "checkpoints", every_n_train_steps=10)
    limits = {"max_epochs": options.epochs, "max_steps": options.max_steps}
    trainer = Trainer(**limits, callbacks=[saver], default_root_dir=options.out, log_every_n_steps=10)
    trainer.fit(Classifier(), datamodule=data, ckpt_path="auto")
    return trainer


if __name__ == "__main__":
    main()
