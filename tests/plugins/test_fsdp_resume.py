"""Resuming a sharded model: under FSDPPlugin, under ModelParallelStrategy, and across plugins and numbers of ranks."""

import os
import signal
import warnings
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch.testing import assert_close

from restrike import ResumeWarning, Trainer, seed_everything
from restrike.compat.signals import Preempted
from restrike.plugins import FSDPPlugin
from restrike.plugins.fsdp.sharded import has_new_torch
from support.language_model import LanguageModel, texts, train_plainly, weights_of
from support.ranks import on_ranks
from support.runs import BARE, scramble

needs_fsdp = pytest.mark.skipif(not has_new_torch(), reason="needs torch 2.7")
assert_equal = partial(assert_close, rtol=0, atol=0)
SIZE, STEP = 43, 6  # the eighth and last step has one row
SGD = partial(torch.optim.SGD, momentum=0.9)  # Adam would magnify the rounding of a gradient that is zero in theory


def after_batch(number, action):
    return LambdaCallback(on_train_batch_end=lambda trainer, _, *args: args[-1] == number and action(trainer))


def terminate(trainer):
    os.kill(os.getpid(), signal.SIGTERM)


def fit(module, folder, ranks, path="auto", shuffle=True, **flags):
    """No resume may warn."""
    flags = {**BARE, "strategy": "fsdp2", "max_epochs": 1, "accumulate_grad_batches": 3, **flags}
    trainer = Trainer(devices=ranks, default_root_dir=folder, **flags)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        trainer.fit(module, texts(SIZE, STEP // ranks, shuffle=shuffle), texts(3, 1), ckpt_path=path)
    return trainer


def seeded(make):
    seed_everything(0)
    return make()


def stop(make, folder, ranks, **flags):
    """By a signal after the fifth batch, which is the second of an update."""
    with pytest.raises(Preempted):
        fit(module := seeded(make), folder, ranks, callbacks=[after_batch(4, terminate)], **flags)
    return module.trace


def go_on(make, folder, ranks, **flags):
    scramble()
    fit(module := make(), folder, ranks, **flags)
    return module.trace, weights_of(module)


@needs_fsdp
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_transformer_goes_on_bit_for_bit_after_a_signal_inside_an_update(ranks, tmp_path):
    make, flags = partial(LanguageModel, dropout=0.2), {"max_epochs": 2, "gradient_clip_val": 0.5}

    def first():
        fit(module := seeded(make), tmp_path / "unbroken", ranks, **flags)
        return module.trace, weights_of(module), stop(make, tmp_path / "run", ranks, **flags)

    before, after = on_ranks(ranks, first), on_ranks(ranks, lambda: go_on(make, tmp_path / "run", ranks, **flags))
    assert [path.is_dir() for path in (tmp_path / "run").rglob("*.ckpt")] == [True]
    for (trace, weights, begun), (rest, resumed) in zip(before, after, strict=True):
        assert len(begun) == 5 and begun + rest == trace
        assert_equal(resumed, weights)


@needs_fsdp
def test_other_numbers_of_ranks_and_other_plugins_go_on_with_the_samples_that_are_left(tmp_path):
    make, flags = partial(LanguageModel, optimizer=SGD), {"shuffle": False}
    expected = train_plainly(seeded(make), texts(SIZE, STEP), accumulation=3)

    def resumed(name, ranks, strategy):
        (path,) = (tmp_path / name).rglob("*.ckpt")
        return go_on(make, tmp_path / "next", ranks, path=path, strategy=strategy, **flags)

    def on_two():
        begun = stop(make, tmp_path / "fsdp", 2, **flags)
        stop(make, tmp_path / "ddp", 2, strategy="ddp", **flags)
        stop(make, tmp_path / "file", 2, strategy=FSDPPlugin(save_distributed_checkpoint=False), **flags)
        pairs = [("fsdp", "ddp"), ("ddp", "fsdp2"), ("file", "fsdp2"), ("one", "fsdp2")]
        return begun, [resumed(name, 2, strategy) for name, strategy in pairs]

    stop(make, tmp_path / "one", 1, strategy="auto", **flags)
    begun, of_ranks = zip(*on_ranks(2, on_two), strict=True)
    assert [path.is_file() for path in (tmp_path / "file").rglob("*.ckpt")] == [True]
    runs = [*zip(*of_ranks, strict=True), [resumed("fsdp", 1, "auto")]]
    runs += [on_ranks(ranks, lambda ranks=ranks: resumed("fsdp", ranks, "fsdp2")) for ranks in (3, 1)]
    for run in runs:
        traces = [*begun, *(trace for trace, _ in run)]
        assert sorted(index for trace in traces for entry in trace for index in entry[2]) == list(range(SIZE))
        assert_close(run[0][1], expected)


class Habits(LanguageModel):
    """It has start hooks, buffers that differ by rank, and a sharded average that it saves itself."""

    def __init__(self):
        super().__init__(dropout=0.1)
        self.gain = nn.Parameter(torch.ones(1))  # only one rank has a part of it
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("recent", torch.zeros(()), persistent=False)

    def forward(self, words):
        if self.training:
            self.seen += words.float().mean() / 100
            self.recent.lerp_(words.float().mean() / 10, 0.5)
        return super().forward(words) * (self.gain + self.seen + self.recent)

    def on_train_start(self):
        self.average = {name: one.detach().clone() for name, one in self.named_parameters()}

    def on_train_epoch_start(self):
        with torch.no_grad():
            self.places.mul_(0.9)
        for state in self.trainer.optimizers[0].state.values():
            state["exp_avg"].mul_(0.5)

    def on_train_batch_end(self, *args):
        for name, one in self.named_parameters():
            self.average[name].lerp_(one.detach(), 0.1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = self.average

    def on_load_checkpoint(self, checkpoint):
        self.average = {name: one.clone() for name, one in checkpoint["average"].items()}

    def ending(self):
        average = {name: one.full_tensor() if one.ndim else one for name, one in self.average.items()}
        return weights_of(self), average, dict(self.trainer.callback_metrics)


def check_habits(folder=Path()):
    flags = {"max_epochs": 2, "val_check_interval": 4, "gradient_clip_val": 1, "async_checkpoints": True}
    flags["plugins"] = [
        pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0, growth_interval=2))
    ]
    fresh = partial(__import__("copy").deepcopy, dict(flags))
    fit(unbroken := seeded(Habits), folder / "unbroken", 2, **fresh())
    stop(Habits, folder / "run", 2, **fresh())
    scramble()
    fit(module := Habits(), folder / "run", 2, **fresh())
    assert module.trace == unbroken.trace[5:]
    assert_equal(module.ending(), unbroken.ending())
