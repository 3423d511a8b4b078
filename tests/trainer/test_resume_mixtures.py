"""Loaders that are combined, read ahead or left in the middle of a pass, under steps of unusual habits."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader

from support import loaders, sweeps
from support.runs import Recorder, assert_resumes_from_everywhere, merged, run

pytestmark = pytest.mark.filterwarnings("ignore:Found `dataloader_iter`")
LEFT_INSIDE = "had batches left when the saved epoch ended"


class SamplerWithNoLength:
    def __iter__(self):
        return iter(loaders.LazySampler())


PARTS = {
    "no length": lambda: loaders.with_sampler(SamplerWithNoLength()),
    "shuffled": loaders.shuffled,
    "long": lambda: DataLoader(loaders.Noisy(27), 4, shuffle=True),
    "stateful": loaders.QUIET["stateful stream"],
    "short stateful": lambda: DataLoader(loaders.StatefulStream(), 7),
    "torchdata": loaders.QUIET["torchdata, stream"],
    "stream": lambda: DataLoader(loaders.Stream(), 7),
    "restarting": loaders.RestartingLoader,
    "continuing": loaders.ContinuingLoader,
    "pipeline": lambda: loaders.pipeline(10),
}


class TakesTheIterator(Recorder):
    def training_step(self, dataloader_iter):
        batch, batch_idx, _ = next(dataloader_iter)
        loss = self.loss(merged(batch), self.accuracy)
        self.trace.append((batch_idx, loss.item()))
        return loss


class EndsAnEpochEarly(Recorder):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (0, 2) else None


def feeding(module, names, mode="min_size"):
    if len(names) == 1:
        return partial(module, PARTS[names[0]])
    return partial(module, lambda: CombinedLoader([PARTS[name]() for name in names], mode))


@pytest.mark.parametrize(
    ("names", "mode"),
    [
        (["no length"], None),
        (["shuffled", "stateful"], "min_size"),
        (["short stateful", "shuffled"], "max_size_cycle"),
        (["stateful", "short stateful"], "min_size"),  # drops a batch that it has read ahead
        (["restarting", "restarting"], "min_size"),
        (["restarting", "long"], "max_size_cycle"),
        (["restarting", "shuffled"], "max_size_cycle"),  # left after the first batch of its second pass
        (["continuing", "long"], "max_size"),
    ],
    ids=str,
)
def test_combined_and_unsized_loaders(names, mode, tmp_path):
    assert_resumes_from_everywhere(feeding(Recorder, names, mode), tmp_path)


@pytest.mark.parametrize("name", ["shuffled", "stateful", "torchdata"])
def test_a_step_that_takes_the_iterator_keeps_its_gradients(name, tmp_path):
    assert_resumes_from_everywhere(feeding(TakesTheIterator, [name]), tmp_path, accumulate_grad_batches=2)


@pytest.mark.parametrize(("name", "warns"), [("stateful", None), ("torchdata", None), ("continuing", LEFT_INSIDE)])
def test_a_hook_that_ends_an_epoch_early(name, warns, tmp_path):
    assert_resumes_from_everywhere(feeding(EndsAnEpochEarly, [name]), tmp_path, warns=warns)


@settings(max_examples=sweeps.examples(60), derandomize=True, deadline=None, database=None)
@given(
    data=st.data(),
    module=st.sampled_from([Recorder, TakesTheIterator, EndsAnEpochEarly]),
    names=st.lists(st.sampled_from(list(PARTS)), min_size=1, max_size=2),
    mode=st.sampled_from(["min_size", "max_size", "max_size_cycle"]),
    flags=st.fixed_dictionaries(
        {"accumulate_grad_batches": st.integers(1, 3), "limit_train_batches": st.sampled_from([None, 1, 3, 5, 7])}
    ),
)
def test_any_mixture_is_exact_or_says_why_not(tmp_path_factory, data, module, names, mode, flags):
    folder, module = tmp_path_factory.mktemp("run"), feeding(module, names, mode)
    unbroken = run(module, folder / "unbroken", **flags)
    path, done = data.draw(st.sampled_from(unbroken.saves))
    resumed = run(module, folder / "resumed", resume=path, most=0, **flags)
    if resumed.trace != unbroken.trace[done:] or resumed.ending != unbroken.ending:
        assert "restarting" in names and any(LEFT_INSIDE in warning for warning in resumed.warnings)
