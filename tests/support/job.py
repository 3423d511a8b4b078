"""A training script as a user would write it, for the tests and the benchmark that kill real processes.

Usage: job.py FOLDER SETTINGS_AS_JSON. It writes FOLDER/result.json when training has finished.
"""

import ctypes
import hashlib
import json
import multiprocessing
import os
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader

from restrike import Callback, LightningModule, Trainer, seed_everything


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.full((8,), index / self.size) + torch.rand(8) + np.float32(np.random.rand())


class Model(LightningModule):
    def __init__(self, ballast, columns=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 8))
        self.register_buffer("ballast", torch.zeros(ballast // 4))  # makes a save take longer

    def training_step(self, batch):
        self.log("loss", loss := (self.net(batch) - batch).square().mean(), on_epoch=True, sync_dist=True)
        if self.hparams.columns:  # every so many steps, a new one makes the logger rewrite its file
            self.log(f"column{self.global_step // self.hparams.columns}", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", (self.net(batch) - batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Trouble(Callback):
    """Sends signals once in the life of the folder: in the given hook, at the given step, on the given rank.

    It `then` may "raise", or "hang" in C code that holds the interpreter's lock, where no Python handler can run.
    """

    def __init__(self, folder, signals=(), step=3, rank=0, hook="on_train_batch_start", to="self", then=None):
        self.then = then
        self.done, self.signals, self.where, self.to = folder / "troubled", signals, (hook, step, rank), to

    def on_train_batch_start(self, trainer, *args):
        self.strike("on_train_batch_start", trainer)

    def on_validation_batch_start(self, trainer, *args):
        if not trainer.sanity_checking:
            self.strike("on_validation_batch_start", trainer)

    def on_save_checkpoint(self, trainer, *args):
        self.strike("on_save_checkpoint", trainer)

    def strike(self, hook, trainer):
        if (hook, trainer.global_step, trainer.global_rank) == self.where and not self.done.exists():
            self.done.touch()
            target = {"self": os.getpid(), "parent": os.getppid(), "group": 0}[self.to]
            if self.then == "hang":
                # `system` is not interrupted by a signal, and PyDLL keeps the lock.
                kills = "".join(f"kill -{getattr(signal, name):d} {target}; " for name in self.signals)
                ctypes.PyDLL(None).system(f"trap '' TERM USR1; {kills} echo $$ > {self.done}; sleep 600".encode())
            for name in self.signals:
                os.kill(target, getattr(signal, name))
            if self.then == "raise":
                raise MemoryError(f"trouble on rank {trainer.global_rank}")


class Result(Callback):
    def __init__(self, folder):
        self.folder, self.first_step = folder, None

    def on_train_start(self, trainer, module):
        self.first_step = trainer.global_step

    def on_fit_end(self, trainer, module):
        whole = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in module.parameters()]
        if trainer.is_global_zero:
            weights = hashlib.sha256(b"".join(one.detach().numpy().tobytes() for one in whole)).hexdigest()
            result = {
                "weights": weights,
                "first_step": self.first_step,
                "val_loss": trainer.callback_metrics["val_loss"].item(),
            }
            (self.folder / "result.json").write_text(json.dumps(result))


def train(
    folder, trouble=None, save_every=None, workers=0, samples=40, ballast=0, columns=None, ckpt_path="auto", **flags
):
    warnings.filterwarnings("error", "Self-check")  # this job is exact, so any alarm is false
    seed_everything(0)
    callbacks = [Result(folder), ModelCheckpoint(every_n_train_steps=save_every, **flags.pop("saver", {}))]
    callbacks += [Trouble(folder, **trouble)] if trouble else []
    flags = {"max_epochs": 2, "accumulate_grad_batches": 2, "log_every_n_steps": 1, "accelerator": "cpu", **flags}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(callbacks=callbacks, logger=CSVLogger(folder), default_root_dir=folder, **quiet, **flags)
    data = DataLoader(Noisy(samples), batch_size=2, shuffle=True, num_workers=workers)
    trainer.fit(Model(ballast, columns), data, DataLoader(Noisy(12), batch_size=2), ckpt_path=ckpt_path)


def in_own_session(folder, settings, environment):
    """Train so that a signal to the process group reaches this job alone."""
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)  # as in a script; a forkserver would import torch again
    os.environ.update(environment)
    os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    train(folder, **settings)


if __name__ == "__main__":
    train(Path(sys.argv[1]), **json.loads(sys.argv[2]))
