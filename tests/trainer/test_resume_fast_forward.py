"""When a loader's own state is used, when its epoch is read again instead, and what the user is told."""

import random
import threading
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from restrike import ResumeError, Trainer
from restrike.data.sources import Source, register_source
from support import loaders, ranks
from support.runs import Recorder, assert_resumes_from_everywhere, run

PLAIN = {"limit_val_batches": 0}


class Buffered(IterableDataset):
    """Its state leaves out its shuffle buffer."""

    def __init__(self):
        self.read = self.epoch = 0

    def __iter__(self):
        rng, buffer = random.Random(self.epoch), []
        while self.read < loaders.SIZE or buffer:
            while len(buffer) < 6 and self.read < loaders.SIZE:
                buffer.append(self.read)
                self.read += 1
            yield loaders.sample(buffer.pop(rng.randrange(len(buffer))))
        self.read, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"read": self.read, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.read, self.epoch = state["read"], state["epoch"]


class NeedsArguments(loaders.CountingStream):
    def state_dict(self, samples):
        return {}

    def load_state_dict(self, state):
        raise AssertionError


class Raises(NeedsArguments):
    def state_dict(self):
        raise NotImplementedError


class HoldsALock(NeedsArguments):
    def state_dict(self):
        return {"lock": threading.Lock()}


class HoldsAFunction(NeedsArguments):
    def state_dict(self):
        return {"function": lambda: None}


class Lengths(IterableDataset):
    def __init__(self, lengths):
        self.lengths, self.epoch = lengths, 0

    def __iter__(self):
        self.epoch += 1
        return map(loaders.sample, range(self.lengths[self.epoch - 1]))


class Batches:
    def __len__(self):
        return 4


@register_source(Batches)
class LosesItsPlace(Source):
    passes = position = 0

    def start(self, epoch, limit):
        self.passes, self.position = self.passes + 1, 0

    def __next__(self):
        self.position += 1
        return default_collate([loaders.sample(10 * self.passes + self.position)])

    def state_dict(self, consumed, *, finished=False):
        return {"passes": self.passes, "consumed": consumed}

    def load_state_dict(self, state, *, finished):
        self.passes = state["passes"]
        return state["consumed"]


def over(dataset, **options):
    return partial(Recorder, lambda: DataLoader(dataset(), 4, **options))


def unbroken_and_resumed(module, folder, save, **flags):
    """The trace that should follow the save, and the resumed run. `flags` are for the resumed run."""
    unbroken = run(module, folder / "unbroken", **PLAIN)
    path, done = unbroken.saves[save]
    return unbroken.trace[done:], run(module, folder / "resumed", resume=path, most=0, **PLAIN, **flags)


REPLAYED = {**loaders.QUIET, "registered": Batches, "lossy": lambda: DataLoader(Buffered(), 4)}
COMMON = ["pipeline", "shuffled", "restarting loader", "registered"]


@pytest.mark.parametrize(
    "name", [one if one in COMMON else pytest.param(one, marks=pytest.mark.slow) for one in REPLAYED]
)
def test_replay_is_exact_for_every_source(name, tmp_path):
    expected, resumed = unbroken_and_resumed(partial(Recorder, REPLAYED[name]), tmp_path, -4, resume_data="replay")
    assert resumed.trace == expected and not resumed.warnings


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pipeline", "batch sampler", "continuing loader", "cycled", "torchdata, stream"])
def test_replay_from_every_save_of_limited_epochs(name, tmp_path):
    flags = {"resume_data": "replay", "limit_train_batches": 3, "max_epochs": 3, **PLAIN}
    assert_resumes_from_everywhere(partial(Recorder, REPLAYED[name]), tmp_path, **flags)


def test_replay_loads_the_consumed_samples_under_a_progress_bar(tmp_path, capsys):
    loaded = []

    class Noting(loaders.Fixed):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    path, _ = run(over(Noting), tmp_path, max_epochs=1, **PLAIN).saves[2]
    for shown in (False, True):
        loaded.clear()
        run(
            over(Noting),
            tmp_path,
            resume=path,
            most=0,
            max_epochs=1,
            resume_data="replay",
            enable_progress_bar=shown,
            **PLAIN,
        )
        assert loaded == list(range(loaders.SIZE))
        assert ("Fast-forwarding the train loader" in capsys.readouterr().err) == shown


def test_replay_refuses_another_batch_size(tmp_path):
    path, _ = run(partial(Recorder, loaders.pipeline), tmp_path, max_epochs=1, **PLAIN).saves[1]
    with pytest.raises(ResumeError, match="another batch size"):
        run(
            partial(Recorder, partial(loaders.pipeline, batch_size=2)),
            tmp_path,
            resume=path,
            resume_data="replay",
            **PLAIN,
        )


@pytest.mark.parametrize("value", ["fast", "False", None, 2])
def test_a_bad_choice_is_refused_at_once(value):
    with pytest.raises(ValueError, match=f"resume_data={value!r}.*replay"):
        Trainer(resume_data=value)


def test_a_state_that_gives_another_next_batch_is_replaced_by_a_fast_forward(tmp_path):
    assert_resumes_from_everywhere(over(Buffered), tmp_path, warns="its own state gives another next batch", **PLAIN)


def test_quick_uses_such_a_state_and_says_so(tmp_path):
    expected, resumed = unbroken_and_resumed(over(Buffered), tmp_path, 0, resume_data="quick")
    assert resumed.trace != expected
    [warning] = resumed.warnings
    assert "not exactly" in warning and "resume_data='quick'" in warning


def test_a_stream_that_does_not_repeat_itself_is_named(tmp_path):
    class Unseeded(IterableDataset):
        def __iter__(self):
            return (loaders.sample(index, random.SystemRandom().random()) for index in range(loaders.SIZE))

    _, resumed = unbroken_and_resumed(over(Unseeded), tmp_path, 1)
    assert "DataLoader over Unseeded) does not resume exactly" in resumed.warnings[-1]


@pytest.mark.parametrize("dataset", [NeedsArguments, Raises, HoldsALock, HoldsAFunction])
def test_a_state_that_cannot_be_saved_stops_no_run(dataset, tmp_path):
    unbroken = run(over(dataset), tmp_path / "unbroken", max_epochs=3, **PLAIN)
    assert dataset is NeedsArguments or any("will resume by fast-forward" in one for one in unbroken.warnings)
    for path, done in unbroken.saves[4:8:3]:
        assert "restrike" in torch.load(path, weights_only=True)
        assert run(over(dataset), tmp_path, resume=path, most=0, max_epochs=3, **PLAIN).trace == unbroken.trace[done:]


@pytest.mark.parametrize("context", [None, pytest.param(ranks.context, marks=pytest.mark.slow)], ids=["fork", "pickle"])
@pytest.mark.parametrize("wrapped", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_persistent_workers_remember_their_passes(context, wrapped, tmp_path):
    """This fails if torch changes how a worker takes its tasks."""

    def loader():
        inner = DataLoader(
            loaders.CountingStream(), 4, num_workers=1, persistent_workers=True, multiprocessing_context=context
        )
        return loaders.Wrapper(inner) if wrapped else inner

    assert_resumes_from_everywhere(partial(Recorder, loader), tmp_path, warns="fast-forward", max_epochs=3, **PLAIN)


@pytest.mark.parametrize(
    ("before", "after", "warns"),
    [
        ([9, 9], [8], True),
        ([9], [4], True),
        ([9], [7, 7], True),
        ([9], [9, 10], False),
        ([9], [7, 8, 6], False),
        ([9, 8], [3, 3], False),
    ],
)
def test_an_epoch_that_is_shorter_than_all_before_it_is_named(before, after, warns, tmp_path):
    module, flags = (
        over(partial(Lengths, [4 * length for length in before + after])),
        {**PLAIN, "hooks": ["on_train_epoch_end"]},
    )
    path, _ = run(module, tmp_path, max_epochs=len(before), **flags).saves[-1]
    resumed = run(module, tmp_path, resume=path, most=0, max_epochs=len(before + after), **flags)
    assert [f"ran out after {after[0]} batches" in warning for warning in resumed.warnings] == [True] * warns
