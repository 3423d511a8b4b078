"""The Trainer's cost per step above a plain torch loop, beside stock Lightning's, on a tiny MLP and one thread."""

import argparse
import statistics
import tempfile
import time

import pytorch_lightning as pl
import torch
from common import BARE, quietly, report
from pytorch_lightning.callbacks import TQDMProgressBar

import restrike

STEPS = 1000
LOGGING = {"logger": True, "enable_progress_bar": True}
# Lightning's default bar is Rich's where that is installed, and else tqdm's.
SETUPS = {
    "everything off": dict,
    "default bar, logger, two self.log calls": lambda: LOGGING,
    "tqdm bar, logger, two self.log calls": lambda: {**LOGGING, "callbacks": [TQDMProgressBar()]},
}


class Batches:
    def __init__(self):
        self.batches = [(torch.randn(32, 32), torch.randn(32, 1))] * STEPS

    def __len__(self):
        return STEPS

    def __iter__(self):
        return iter(self.batches)


class Model(pl.LightningModule):
    def __init__(self, logs):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
        self.logs = logs

    def training_step(self, batch, batch_idx):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        if self.logs:
            self.log("loss", loss, prog_bar=True)
            self.log("mean_loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_epoch_start(self):
        self.began = time.perf_counter()

    def on_train_epoch_end(self):
        self.seconds = time.perf_counter() - self.began


def plain_loop():
    model = Model(logs=False)
    optimizer, began = model.configure_optimizers(), time.perf_counter()
    for batch_idx, batch in enumerate(Batches()):
        optimizer.zero_grad()
        model.training_step(batch, batch_idx).backward()
        optimizer.step()
    return time.perf_counter() - began


def under(trainer_class, flags):
    model = Model(logs=bool(flags))
    with tempfile.TemporaryDirectory() as folder, quietly():
        trainer_class(default_root_dir=folder, max_epochs=1, **{**BARE, **flags}).fit(model, Batches())
    return model.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for title, flags in SETUPS.items():
        rounds = [
            (under(restrike.Trainer, flags()), plain_loop(), under(pl.Trainer, flags())) for _ in range(options.rounds)
        ]
        ours, plain, stock = (1e6 * statistics.median(times) / STEPS for times in zip(*rounds, strict=True))
        ratio = statistics.median((mine - base) / (theirs - base) for mine, base, theirs in rounds)
        name = f"Overhead above a plain step of {plain:.0f} us, {title}"
        report(name, ours - plain, "Lightning", stock - plain, "us", ratio=ratio, at_most=0.2)


if __name__ == "__main__":
    main()
