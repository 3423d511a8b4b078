"""Several real ranks: stops, signals and errors that only some of them have, and what a step waits for."""

import os
import signal
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import LambdaCallback, OnExceptionCheckpoint
from torch.utils.data import DataLoader, IterableDataset

from restrike.compat import failures
from support.folders import Tiny, every, fit, steps_in, trainer_with
from support.ranks import ddp, on_ranks


class Long(Tiny):
    """Six batches for each of two ranks, in training and in validation."""

    def training_step(self, batch):
        return super().training_step(torch.nn.functional.dropout(batch.float()))

    def train_dataloader(self):
        return DataLoader(range(12))

    val_dataloader = train_dataloader


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(6))


def on(ranks, step, action, hook="on_train_batch_end"):
    def act(trainer, *_):
        if trainer.global_rank in ranks and trainer.global_step == step:
            action(trainer)

    return LambdaCallback(**{hook: act})


def stop(trainer):
    trainer.should_stop = True


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


def fail(trainer):
    raise MemoryError(f"on rank {trainer.global_rank}")


def last_step(*callbacks, **flags):
    trainer = trainer_with(*callbacks, max_epochs=3, enable_checkpointing=False, **ddp(2), **flags)
    try:
        trainer.fit(Long())
    except SystemExit as end:
        return trainer.global_step, end.code
    return trainer.global_step


def last_step_when_accumulating(gradient_bytes):
    """The signal comes after the first of an update's three batches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("restrike.state.module.MAX_GRADIENT_BYTES_ON_SIGNAL", gradient_bytes)
        return last_step(on([0, 1], 0, terminate), accumulate_grad_batches=3)


def collectives_by_batch(loader):
    """How many the main thread waits for that it has started since the last batch began. DDP's own are in C++."""
    waits, place, stock = Counter(), ["start"], {}

    class Work:
        def __init__(self, work):
            self.work, self.place = work, place[0]

        def wait(self):
            waits[place[0]] += self.place == place[0]
            return self.work.wait()

    def counting(name):
        stock[name] = getattr(dist.ProcessGroup, name)
        return lambda *args, **kwargs: Work(stock[name](*args, **kwargs))

    def mark(stage):
        return lambda *arguments: place.__setitem__(0, (stage, arguments[-1]))

    marks = LambdaCallback(on_train_batch_start=mark("train"), on_validation_batch_start=mark("val"))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("allreduce", "allgather", "broadcast", "barrier", "gather"):
            patch.setattr(dist.ProcessGroup, name, counting(name))
        trainer_with(marks, max_epochs=1, enable_checkpointing=False, **ddp(2)).fit(Long(), loader)
    return {stage: [waits[stage, batch] for batch in range(5)] for stage in ("train", "val")}


def test_ranks_stop_at_one_batch_and_no_step_waits_for_that(tmp_path):
    def work():
        os.chdir(tmp_path)
        fit(3, every(3), on([1], 2, stop), module=Long(), min_epochs=1, **ddp(2))
        return {
            "all ask": last_step(on([0, 1], 2, stop)),
            "one asks": last_step(on([1], 2, stop)),
            "one asks in the last batch": last_step(on([1], 6, stop)),
            "one asks before validation": last_step(on([0], 3, stop), val_check_interval=3),
            "one asks in validation": last_step(on([1], 6, stop, "on_validation_batch_start")),
            "one asks as an epoch starts": last_step(on([1], 6, stop, "on_train_epoch_start")),
            "one asks too early": last_step(on([1], 2, stop), min_steps=8),
            "one had asked too early": fit(18, every(3), module=Long(), min_epochs=1, **ddp(2)).trainer.global_step,
            "all are signalled": last_step(on([0, 1], 2, terminate)),
            "one is signalled": last_step(on([1], 2, terminate)),
            "one is signalled in the last batch": last_step(on([1], 18, terminate)),
            "one is signalled after it": last_step(on([1], 18, terminate, "on_train_end")),
            "small gradients": last_step_when_accumulating(2**20),
            "large gradients": last_step_when_accumulating(1),
            "waits": collectives_by_batch(DataLoader(range(12))),
            "waits with a stream": collectives_by_batch(DataLoader(Stream())),
        }

    first, second = on_ranks(2, work)
    assert first == second
    assert first == {
        "all ask": 2,
        "one asks": 3,
        "one asks in the last batch": 6,
        "one asks before validation": 3,
        "one asks in validation": 6,
        "one asks as an epoch starts": 6,
        "one asks too early": 8,
        "one had asked too early": 6,
        "all are signalled": (2, 143),
        "one is signalled": (3, 143),
        "one is signalled in the last batch": (18, 143),
        "one is signalled after it": (18, 143),
        "small gradients": (0, 143),
        "large gradients": (1, 143),
        "waits": {"train": [0] * 5, "val": [0] * 5},
        "waits with a stream": {"train": [1] * 5, "val": [0] * 5},  # for whether any rank's stream has ended
    }


def savers():
    """Each would overwrite the only exact file, or be taken in its place."""
    on_exception = {"save_on_exception": True} if "save_on_exception" in vars(every(2)) else {}
    return every(2, filename="model", save_last=True, **on_exception), OnExceptionCheckpoint("run")


@pytest.mark.parametrize("failing", [[0], [1], [0, 1]], ids=["rank 0", "rank 1", "both"])
def test_an_error_ends_each_rank_and_auto_then_resumes_exactly(failing, tmp_path):
    def crash():
        os.chdir(tmp_path)
        failures.PATIENCE_SECONDS = 60 if len(failing) == 2 else 0.2
        total = torch.ones(1)
        gathers = LambdaCallback(on_exception=lambda *_: dist.all_reduce(total))
        try:
            trainer = trainer_with(on(failing, 3, fail, "on_train_batch_start"), *savers(), max_steps=6, **ddp(2))
            trainer.callbacks.append(gathers)
            trainer.fit(Long(), ckpt_path="auto")
        except Exception as error:
            return type(error).__name__, repr(error.__context__), total.item()

    def resume():
        os.chdir(tmp_path)
        runs = fit(6, *savers(), module=Long(), **ddp(2)), fit(6, every(2, "other"), module=Long(), **ddp(2))
        weights = [[one.tolist() for one in run.trainer.lightning_module.parameters()] for run in runs]
        return runs[0].steps, runs[0].warnings, weights

    outcomes = on_ranks(2, crash)
    for rank in failing:
        alone = ("RanksGoneError", f"MemoryError('on rank {rank}')", 1)
        assert outcomes[rank] == (("MemoryError", "None", 2) if len(failing) == 2 else alone)
    saved = steps_in(tmp_path / "run")
    assert (saved["model.ckpt"], saved["last.ckpt"], saved["on_exception.ckpt"]) == (2, 2, 3)
    (steps, warned, (resumed, unbroken)), _ = on_ranks(2, resume)
    assert steps == [2, 3, 4, 5] and resumed == unbroken
    assert len(warned) == 1 and "was saved after an error" in warned[0]
