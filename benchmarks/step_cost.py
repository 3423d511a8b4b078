"""The Trainer's cost per step above a plain torch loop, beside stock Lightning's, on a tiny MLP and one thread."""

import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings

import pytorch_lightning as pl
import torch

import restrike

STEPS, ROUNDS = 1000, 5
OFF = {"logger": False, "enable_progress_bar": False}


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


def under(trainer_class, logs):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        flags = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False, "enable_model_summary": False}
        trainer_class(default_root_dir=folder, **flags, **({} if logs else OFF)).fit(model := Model(logs), Batches())
    return model.seconds


def main():
    torch.set_num_threads(1)
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for title, logs in (("everything off", False), ("default bar and logger, two self.log calls", True)):
        rounds = [(plain_loop(), under(pl.Trainer, logs), under(restrike.Trainer, logs)) for _ in range(ROUNDS)]
        plain, stock, ours = (1e6 * statistics.median(times) / STEPS for times in zip(*rounds, strict=True))
        print(f"{title}: plain loop {plain:.0f} us, Lightning {stock:.0f} us, Restrike {ours:.0f} us a step")
        print(f"  overhead: {(ours - plain) / (stock - plain):.2f} x Lightning's")


if __name__ == "__main__":
    main()
