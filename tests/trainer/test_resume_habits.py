"""Ways in which people keep state in Lightning code, none of which was written with resuming in mind."""

import random
import warnings
from collections import defaultdict
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torchmetrics
from pytorch_lightning.callbacks import (
    BatchSizeFinder,
    LambdaCallback,
    LearningRateFinder,
    ModelCheckpoint,
    ModelPruning,
)
from torch.utils.data import DataLoader, RandomSampler

from restrike import Trainer
from support import loaders
from support.runs import QUIET, Recorder, assert_resumes_from_everywhere, run

SHORT = {"limit_train_batches": 2, "max_epochs": 3, "hooks": ["on_train_batch_end", "on_train_epoch_end"]}


class CollectsOutputs(Recorder):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def training_step(self, batch, batch_idx):
        self.outputs.append(loss := super().training_step(batch, batch_idx))
        return loss

    def on_train_epoch_end(self):
        self.log("median", torch.stack(self.outputs).median())
        self.trace.append(("collected", len(self.outputs)))
        self.outputs.clear()


class ResetsItsOptimizer(Recorder):
    def on_train_epoch_start(self):
        self.trainer.optimizers[0].state.clear()


class Resampled(loaders.Fixed):
    def __init__(self):
        super().__init__()
        self.rng, self.chosen = np.random.default_rng(1), None

    def resample(self):
        self.chosen = self.rng.permutation(100)

    def __getitem__(self, index):
        return loaders.sample(self.chosen[index])


class ResamplesInAHook(Recorder):
    def __init__(self):
        super().__init__(lambda: DataLoader(Resampled(), batch_size=4))

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.resample()


class ResamplesOnReload(Recorder):
    def __init__(self):
        super().__init__()
        self.data, self.rng = Resampled(), random.Random(2)

    def train_dataloader(self):
        self.data.resample()
        return DataLoader(self.data, batch_size=4)

    def on_train_batch_start(self, batch, batch_idx):
        batch["x"] += self.rng.random()


@pytest.mark.parametrize("module", [CollectsOutputs, ResetsItsOptimizer, ResamplesInAHook, ResamplesOnReload])
def test_modules(module, tmp_path):
    reload = int(module is ResamplesOnReload)
    assert_resumes_from_everywhere(module, tmp_path, reload_dataloaders_every_n_epochs=reload, **SHORT)


class Buckets:
    def __init__(self):
        self.buckets, self.table = defaultdict(list), np.arange(4).reshape(2, 2)
        for index in range(4, 12):
            self.buckets[index % 2].append(index)

    def __len__(self):
        return 2

    def __iter__(self):
        np.random.shuffle(self.table)
        for key, bucket in self.buckets.items():
            random.shuffle(bucket)
            yield [*bucket[:2], int(self.table[key, 0])]


class Clock:
    __slots__ = ("ticks",)


class SamplerWithState:
    """Its state is out of sight of anything but its own `state_dict`."""

    def __init__(self):
        self.clock = Clock()
        self.clock.ticks = 0

    def __len__(self):
        return 2

    def __iter__(self):
        self.clock.ticks += 1
        return iter([[self.clock.ticks, 0], [self.clock.ticks, 1]])

    def state_dict(self):
        return {"ticks": self.clock.ticks}

    def load_state_dict(self, state):
        self.clock.ticks = state["ticks"]


@pytest.mark.parametrize(
    "source",
    [
        lambda: DataLoader(loaders.Fixed(), batch_sampler=Buckets()),
        lambda: DataLoader(loaders.Fixed(), batch_sampler=SamplerWithState()),
        lambda: DataLoader(loaders.Counted(), batch_size=4, shuffle=True),
    ],
    ids=["buckets", "sampler with a state", "data set with a state"],
)
def test_loaders(source, tmp_path):
    assert_resumes_from_everywhere(partial(Recorder, source), tmp_path, **SHORT)


def test_a_stop_that_waits_for_min_epochs(tmp_path):
    def stop_early(trainer, *args):
        trainer.should_stop |= trainer.global_step == 1

    flags = {"callbacks": lambda: [LambdaCallback(on_train_batch_end=stop_early)], "min_epochs": 2, **SHORT}
    assert assert_resumes_from_everywhere(Recorder, tmp_path, **flags).trainer.global_step == 4


@pytest.mark.filterwarnings("ignore")
def test_finders_do_not_search_again(tmp_path):
    class Tuned(Recorder):
        lr, batch_size = 0.1, 1

        def train_dataloader(self):
            return DataLoader(loaders.Fixed(), batch_size=self.batch_size)

    def finders():
        return [BatchSizeFinder(max_trials=2), LearningRateFinder(num_training_steps=3)]

    options = {"callbacks": finders, "hooks": ["on_train_batch_end"], "max_epochs": 4, "logger": False}
    unbroken = run(Tuned, tmp_path, most=2, **options)
    resumed = run(Tuned, tmp_path, resume=unbroken.saves[1][0], most=0, **options)
    assert resumed.module.batch_size == unbroken.module.batch_size > 1
    assert resumed.trace == unbroken.trace[unbroken.saves[1][1] :] and resumed.ending == unbroken.ending


def test_what_cannot_be_restored_is_named(tmp_path):
    class Tracking(Recorder):
        def __init__(self):
            super().__init__()
            self.tracker = torchmetrics.MetricTracker(torchmetrics.SumMetric(), maximize=True)

        def on_train_batch_start(self, batch, batch_idx):
            self.tracker.increment()

    options = {"callbacks": lambda: [ModelPruning("l1_unstructured", amount=0.1)], "max_epochs": 1}
    path, _ = run(Tracking, tmp_path, **options).saves[1]
    pruning, metrics = run(Tracking, tmp_path, resume=path, hooks=(), **options).warnings
    assert "ModelPruning" in pruning and "module.tracker" in metrics


def test_looking_at_a_pipeline_takes_no_batch_from_training(tmp_path):
    def peek(trainer, *args):
        next(iter(trainer.train_dataloader)), next(iter(trainer.val_dataloaders))

    module = partial(Recorder, loaders.pipeline, loaders.pipeline)
    peeker = LambdaCallback(
        on_train_batch_end=peek, on_validation_batch_start=lambda trainer, *_: trainer.sanity_checking or peek(trainer)
    )
    assert run(module, tmp_path, hooks=(), callbacks=lambda: [peeker]).trace == run(module, tmp_path, hooks=()).trace


def test_only_a_fresh_start_is_warned_of_the_files_in_its_folder(tmp_path):
    def warns(epochs, ckpt_path):
        trainer = Trainer(max_epochs=epochs, callbacks=[ModelCheckpoint(tmp_path)], logger=False, **QUIET)
        trainer.fit(Recorder(), ckpt_path=ckpt_path)
        return any("exists and is not empty" in str(one.message) for one in caught)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [warns(1, "auto"), warns(2, "auto"), warns(1, None)] == [False, False, True]


def test_a_mock_in_a_sampler_is_not_asked_for_its_state(tmp_path):
    rows = loaders.Fixed(4)
    sampler = RandomSampler(rows)
    sampler.set_epoch = mock.Mock()
    run(lambda: Recorder(lambda: DataLoader(rows, batch_size=2, sampler=sampler)), tmp_path)
    assert sampler.set_epoch.mock_calls == [mock.call(0), mock.call(1)]
