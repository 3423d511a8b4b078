"""Resuming when something has changed: the batch size, the data, or who wrote the file."""

import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

from restrike import ResumeError, ResumeWarning, Trainer
from restrike.data import Pipeline, ops, readers
from support import loaders, sweeps
from support.runs import BARE, QUIET, Recorder, run, samples
from support.samplers import Grouped


@settings(max_examples=sweeps.examples(15), derandomize=True, deadline=None, database=None)
@given(
    make=st.sampled_from([loaders.pipeline, loaders.shuffled, partial(loaders.shuffled, shuffle=False)]),
    sizes=st.lists(st.integers(1, 20), min_size=3, max_size=3),
    data=st.data(),
)
def test_another_batch_size_goes_on_with_the_unconsumed_samples(tmp_path_factory, make, sizes, data):
    seen, path = [], None
    for size in sizes:
        module = partial(Recorder, partial(make, batch_size=size))
        part = run(module, tmp_path_factory.mktemp("run"), resume=path, hooks=["on_train_batch_end"], max_epochs=1)
        steps = [entry for entry in part.module.trace if entry[0] == "train"]
        assert not part.warnings
        assert not steps or (steps[-1][2] + 1, steps[-1][4]) == (-(-loaders.SIZE // size), True)
        assert sorted(seen + samples(part.module.trace)) == list(range(loaders.SIZE))
        if not part.saves:
            break
        path, done = data.draw(st.sampled_from(part.saves))
        seen += samples(part.module.trace[:done])


def test_another_number_of_workers_gives_the_same_run(tmp_path):
    unbroken = run(partial(Recorder, partial(loaders.shuffled, num_workers=2)), tmp_path, max_epochs=1)
    path, done = unbroken.saves[0]
    resumed = run(
        partial(Recorder, partial(loaders.shuffled, num_workers=1)), tmp_path, resume=path, hooks=(), max_epochs=1
    )
    assert resumed.module.trace == unbroken.module.trace[done:]


class Counted(loaders.Fixed):
    def __init__(self, loads):
        super().__init__()
        self.loads = loads

    def __getitem__(self, index):
        self.loads[index] += 1
        return {key: value for key, value in super().__getitem__(index).items() if key != "index"}


@pytest.mark.parametrize(
    "make",
    [
        lambda data: Pipeline(data, batch_size=4, shuffle=True, num_threads=0),
        lambda data: DataLoader(data, batch_size=4, shuffle=True),
        lambda data: DataLoader(data, batch_sampler=loaders.RememberingBatchSampler()),
        lambda data: loaders.torchdata(data, shuffle=True),
    ],
    ids=["pipeline", "shuffled", "batch sampler", "torchdata"],
)
def test_no_consumed_sample_is_loaded_again(make, tmp_path):
    class Reading(Recorder):
        def training_step(self, batch, batch_idx):
            self.trace.append(set(+loads))
            return self.loss(batch, self.accuracy)

    loads = Counter()
    module = partial(Reading, lambda: make(Counted(loads)), list)
    first = run(module, tmp_path, max_epochs=1, logger=False, hooks=["on_train_batch_end"])
    for path, done in first.saves:
        loads.clear()
        run(module, tmp_path, resume=path, hooks=(), max_epochs=1, logger=False)
        assert sorted(loads.elements()) == sorted(set(range(loaders.SIZE)) - first.module.trace[done - 1])


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (loaders.pipeline, partial(loaders.pipeline, 17), "18 samples and now has 17"),
        (loaders.pipeline, partial(loaders.pipeline, seed=6), "seed was 5 and is now 6"),
        (loaders.pipeline, loaders.shuffled, "was a pipeline and is now a map-style DataLoader"),
        (loaders.shuffled, partial(loaders.shuffled, lambda: loaders.Noisy(20)), "18 samples and now has 20"),
        (loaders.shuffled, partial(loaders.shuffled, shuffle=False), "had shuffle=True"),
        (
            partial(loaders.shuffled, lambda: Subset(loaders.Fixed(), range(9))),
            partial(loaders.shuffled, lambda: Subset(loaders.Fixed(), range(9, 18))),
            "different indices",
        ),
        (
            lambda: DataLoader(loaders.Noisy(29), batch_size=4, sampler=Grouped(4)),
            lambda: DataLoader(loaders.Noisy(29), batch_size=5, sampler=Grouped(5)),
            r"train loader \(DataLoader over Noisy\).*depends on the batch size",
        ),
        (loaders.FAST_FORWARDED["stream"], lambda: DataLoader(loaders.Stream(), batch_size=5), "cannot be split anew"),
        (loaders.pipeline, lambda: [loaders.pipeline(), loaders.pipeline()], "had 1 loader"),
    ],
)
def test_changed_data_is_refused_by_name_unless_it_is_to_start_afresh(before, after, reason, tmp_path):
    path, _ = run(partial(Recorder, before), tmp_path, max_epochs=1).saves[1]
    with pytest.raises(ResumeError, match=f"{path.name}.*{reason}.*resume_data=False"):
        run(partial(Recorder, after), tmp_path, resume=path, hooks=())
    afresh = run(partial(Recorder, after), tmp_path, resume=path, hooks=(), resume_data=False, max_epochs=1)
    _, epoch, batch_idx, step, *_, rates = afresh.module.trace[0]
    assert (epoch, batch_idx, step, rates) == (0, 0, 2, [pytest.approx(0.05 * 0.9**2)])
    assert afresh.trainer.current_epoch == 1


def test_changed_validation_data_is_named(tmp_path):
    path, _ = run(Recorder, tmp_path).saves[1]
    resumed = run(
        partial(Recorder, val=lambda: DataLoader(loaders.Noisy(9), batch_size=3)), tmp_path, resume=path, hooks=()
    )
    assert ["val loader" in text and "6 samples and now has 9" in text for text in resumed.warnings] == [True]


def test_a_sampler_that_cannot_repeat_itself_is_named(tmp_path):
    class Unseeded(loaders.LazySampler):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(loaders.SIZE).tolist())

    module = partial(Recorder, lambda: loaders.with_sampler(Unseeded()))
    resumed = run(module, tmp_path, resume=run(module, tmp_path).saves[2][0], hooks=())
    assert ["its sampler now gives another order" in text for text in resumed.warnings] == [True]


def test_a_moved_image_folder_resumes_and_a_changed_one_does_not(tmp_path):
    for number in range(10):
        (folder := tmp_path / "images" / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / f"{number}.png"), np.full((2, 2), 20 * number, np.uint8))

    def as_features(sample, rng):
        return {"x": sample["image"][..., 0].reshape(4).astype(np.float32) / 255, "y": sample["label"]}

    def module(root):
        steps = [ops.Decode(), as_features]
        return partial(Recorder, lambda: Pipeline(readers.file(tmp_path / root), steps, batch_size=3, shuffle=True))

    unbroken = run(module("images"), tmp_path)
    path, _ = unbroken.saves[1]
    shutil.move(tmp_path / "images", tmp_path / "moved")
    assert run(module("moved"), tmp_path, resume=path, hooks=()).ending == unbroken.ending
    (tmp_path / "moved/class0/0.png").rename(tmp_path / "moved/class1/0.png")
    with pytest.raises(ResumeError, match="file names or labels"):
        run(module("moved"), tmp_path, resume=path, hooks=())


@pytest.mark.parametrize("trigger", [{"every_n_train_steps": 3}, {"every_n_train_steps": 5}, {"every_n_epochs": 1}])
def test_a_stock_checkpoint_resumes_with_one_warning(trigger, tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "stock", **trigger)
    pl.Trainer(max_epochs=1, callbacks=[saver], logger=False, **QUIET).fit(Recorder())
    step = torch.load(tmp_path / "stock.ckpt", weights_only=True)["global_step"]
    resumed = run(Recorder, tmp_path, resume=tmp_path / "stock.ckpt", hooks=())
    assert ["holds no data position" in text for text in resumed.warnings] == [True]
    steps = [entry[1:4] for entry in resumed.module.trace if entry[0] == "train"]
    assert steps == [(number // 5, number % 5, number) for number in range(step, 10)]


def test_stock_lightning_loads_our_checkpoint(tmp_path):
    ours = run(Recorder, tmp_path, max_epochs=1)
    path, _ = ours.saves[-1]
    loaded = Recorder.load_from_checkpoint(path)
    assert all(torch.equal(value, ours.module.state_dict()[name]) for name, value in loaded.state_dict().items())
    stock = pl.Trainer(max_epochs=2, **BARE)
    stock.fit(loaded, ckpt_path=path)
    assert stock.global_step == 10
    stock.save_checkpoint(tmp_path / "stock.ckpt")
    keys = [set(torch.load(file, weights_only=True)) for file in (path, tmp_path / "stock.ckpt")]
    assert keys[0] == keys[1] | {"restrike"}


def test_resume_from_checkpoint_argument(tmp_path):
    unbroken = run(Recorder, tmp_path)
    resumed = run(Recorder, tmp_path, hooks=(), resume_from_checkpoint=unbroken.saves[2][0])
    assert resumed.module.trace == unbroken.module.trace[unbroken.saves[2][1] :]


def test_a_newer_format_says_so(tmp_path):
    path, _ = run(Recorder, tmp_path, max_epochs=1).saves[0]
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["restrike"] = {"format": 99}
    torch.save(checkpoint, path)
    with pytest.raises(ResumeError, match="format 99, from a newer Restrike"):
        Trainer(**BARE, max_epochs=1).fit(Recorder(), ckpt_path=path)


def test_an_object_that_needs_pickle_is_named_when_saving(tmp_path):
    class Odd(loaders.ContinuingLoader):
        def state_dict(self):
            return {**super().state_dict(), "where": Path("shard-3")}

    trainer = Trainer(**BARE, max_epochs=1)
    trainer.fit(Recorder(Odd))
    with pytest.warns(ResumeWarning, match=r"weights_only=False.*where \(a pathlib.*PosixPath\)"):
        trainer.save_checkpoint(tmp_path / "odd.ckpt")
