"""A training script whose pipeline has default settings, and moves from threads to workers at a known step."""

import itertools
import multiprocessing
import os
import time
import warnings
from pathlib import Path

import numpy as np
from joblib.externals import loky
from pytorch_lightning.callbacks import ModelCheckpoint

from restrike import Callback, Trainer, seed_everything
from restrike.data import Pipeline, readers
from support.job import Model, Result
from support.moving_op import Noise, in_session, send

# Each run has its own count of steps, since a resumed one begins in threads again.
COSTLY_FROM, WORKERS_READY_AT = 2, 7
MOMENTS = {"before": 1, "while they start": 6, "at their first batch": None, "after": 10}


class OnFields(Model):
    def training_step(self, batch):
        return super().training_step(batch["x"][:, :4])

    def validation_step(self, batch):
        super().validation_step(batch["x"])


class Move(Callback):
    def __init__(self, notes, moment, signal_name):
        self.notes, self.moment, self.signal_name = notes, moment, signal_name
        self.steps = 0

    def on_train_start(self, trainer, module):
        loky.cpu_count = lambda: 2 * trainer.world_size
        clock = itertools.count(step=10)
        time.thread_time = lambda: next(clock) if self.steps >= COSTLY_FROM else 0

    def on_train_batch_start(self, trainer, *args):
        self.steps += 1
        rank = os.getpid()
        if self.steps == WORKERS_READY_AT:
            (self.notes / f"{rank}.gate").touch()
            while len(list(self.notes.glob(f"{rank}.ready.*"))) < 2:
                time.sleep(0.01)
        if self.steps >= WORKERS_READY_AT and not (self.notes / f"{rank}.served").exists():
            time.sleep(1 if self.steps > WORKERS_READY_AT else 0.3)  # They have yet to say that they are ready.
        if self.steps == MOMENTS.get(self.moment) and trainer.is_global_zero:
            assert own_workers() == (0 if self.moment == "before" else 2)
            assert (self.notes / f"{rank}.served").exists() == (self.moment == "after")
            send(self.signal_name, rank)


def own_workers():
    lines = (Path(f"/proc/{pid}/cmdline").read_text() for pid in in_session(os.getsid(0)))
    return sum(f"main(*({os.getpid()}," in line for line in lines)


def train(folder, moment=None, signal_name=None, num_workers=None, **flags):
    warnings.filterwarnings("error", "Self-check|This pipeline")
    seed_everything(0)
    (notes := folder / f"notes {signal_name} {moment}").mkdir(exist_ok=True)
    op = Noise(notes, signal_name if moment == "at their first batch" else None)
    callbacks = [Result(folder), ModelCheckpoint(every_n_train_steps=2)]
    callbacks += [Move(notes, moment, signal_name)] if num_workers is None else []
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = Trainer(max_epochs=5, accelerator="cpu", callbacks=callbacks, default_root_dir=folder, **quiet, **flags)
    reader = readers.arrays(x=np.linspace(0, 1, 45))  # The last step of an epoch leaves one rank no rows.
    data = Pipeline(reader, [op], batch_size=2, shuffle=True, num_workers=num_workers)
    validation = Pipeline(readers.arrays(x=np.eye(8, dtype=np.float32)), batch_size=2)
    trainer.fit(OnFields(0), data, validation, ckpt_path="auto")


def in_own_session(folder, settings):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    train(folder, **settings)
