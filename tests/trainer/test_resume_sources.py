"""From every boundary of a short run, on every kind of source, the rest of the run is the unbroken run's."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from support import loaders, ranks, sweeps
from support.runs import Recorder, assert_resumes_from_everywhere, run

BUSY = {"accumulate_grad_batches": 2, "val_check_interval": 3}
LIMITED = {"limit_train_batches": 3, "limit_val_batches": 1, "accumulate_grad_batches": 2, "max_epochs": 3}


@pytest.mark.parametrize("source", loaders.QUIET)
def test_resumes_quietly(source, tmp_path):
    assert_resumes_from_everywhere(partial(Recorder, loaders.QUIET[source]), tmp_path, **BUSY)


def test_workers_that_get_their_data_set_by_pickle(tmp_path):
    def source():
        return DataLoader(loaders.Noisy(), 4, shuffle=True, num_workers=1, multiprocessing_context=ranks.context)

    assert_resumes_from_everywhere(partial(Recorder, source), tmp_path, max_epochs=1, **BUSY)


@pytest.mark.parametrize("source", loaders.FAST_FORWARDED)
def test_fast_forwards_and_says_so(source, tmp_path):
    module = partial(Recorder, loaders.FAST_FORWARDED[source])
    assert_resumes_from_everywhere(module, tmp_path, warns="resumes by fast-forward", **BUSY)


@pytest.mark.parametrize(
    "source",
    [
        "pipeline",
        "shuffled by a generator",
        "persistent workers",
        "batch sampler",
        "torchdata, stream",
        "continuing loader",
        "restarting loader",
        "cycled",
    ],
)
def test_resumes_when_a_limit_ends_each_epoch(source, tmp_path):
    assert_resumes_from_everywhere(partial(Recorder, loaders.QUIET[source]), tmp_path, **LIMITED)


@pytest.mark.parametrize("source", [loaders.endless, *map(loaders.FAST_FORWARDED.get, ["stream", "wrapped pipeline"])])
def test_fast_forwards_when_a_limit_ends_each_epoch(source, tmp_path):
    assert_resumes_from_everywhere(partial(Recorder, source), tmp_path, warns="fast-forward", **LIMITED)


@pytest.mark.parametrize(
    "val",
    [
        lambda: DataLoader(loaders.Noisy(6), batch_size=3, num_workers=1, persistent_workers=True),
        lambda: DataLoader(loaders.Stream(), batch_size=9),
        lambda: loaders.pipeline(6),
        list,
    ],
    ids=["persistent workers", "stream", "pipeline", "none"],
)
def test_validation_reports_the_same(val, tmp_path):
    assert_resumes_from_everywhere(partial(Recorder, val=val), tmp_path, val_check_interval=2)


@pytest.mark.parametrize("every", [1, 2])
def test_reloaded_loaders_are_asked_for_as_they_were(every, tmp_path):
    class Curriculum(Recorder):
        def train_dataloader(self):
            return loaders.QUIET["random subset"]() if self.current_epoch % 2 else loaders.pipeline(9)

    assert_resumes_from_everywhere(Curriculum, tmp_path, reload_dataloaders_every_n_epochs=every, max_epochs=3)


@settings(max_examples=sweeps.examples(25), derandomize=True, deadline=None, database=None)
@given(
    data=st.data(),
    source=st.sampled_from(["pipeline", "shuffled", "lazy sampler", "stateful stream", "cycled"]),
    flags=st.fixed_dictionaries(
        {
            "accumulate_grad_batches": st.integers(1, 4),
            "val_check_interval": st.integers(1, 2),
            "check_val_every_n_epoch": st.sampled_from([None, 1, 2]),
            "limit_train_batches": st.sampled_from([None, 2, 4]),
            "max_steps": st.sampled_from([-1, 2, 5]),
            "log_every_n_steps": st.integers(1, 3),
        }
    ),
)
def test_any_mix_of_flags(tmp_path_factory, data, source, flags):
    folder, module = tmp_path_factory.mktemp("run"), partial(Recorder, loaders.QUIET[source])
    unbroken = run(module, folder / "unbroken", **flags)
    path, done = data.draw(st.sampled_from(unbroken.saves))
    resumed = run(module, folder / "resumed", resume=path, **flags)
    assert resumed.module.trace == unbroken.module.trace[done:]
    assert resumed.ending == unbroken.ending
