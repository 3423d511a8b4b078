"""A position in samples holds under any number of ranks and any batch size. The ranks run one after the other."""

import copy
import math
import random
import warnings
from collections import Counter
from functools import partial
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from restrike import ResumeError, ResumeWarning
from restrike.compat.lightning import set_sampler_epoch
from restrike.data.sources import Shard, random_state, source_type, training_source
from restrike.data.sources.fetcher import BatchFetcher, with_all_ranks
from restrike.data.sources.iterable import length_of
from restrike.data.sources.worker_signals import WorkerSignalGuard
from support import samplers, sweeps
from support.loaders import Fixed
from support.samplers import SIZE

pytestmark = pytest.mark.filterwarnings("error::restrike.ResumeWarning")
EPOCHS = 2
# The ranks, the batch size, and the steps until the next stop.
stretches = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 9)), min_size=2, max_size=3)


def seeded(count):
    return settings(max_examples=sweeps.examples(count), derandomize=True, deadline=None, database=None)


def one_rank(make, shard, saved, steps, mode, model_draws, limit):
    """What the Trainer does with its loaders. Gives each step's epoch and samples, and the state at the end."""
    random_state.seed_all(shard.rank)
    loaders = [
        source_type(one).sharded(one, shard, stage="train", device=None) for one in make(shard.rank, shard.count)
    ]
    sources = [training_source(one, f"loader {number}", shard) for number, one in enumerate(loaders)]
    limits = [min(math.inf if length_of(one) is None else len(one), limit) for one in loaders]
    guard = WorkerSignalGuard([], lambda: [])
    fetcher = BatchFetcher(
        sources, limits, mode, list, training=True, profiled=None, signal_guard=guard, ranks=shard.count
    )
    fetcher.looks_ahead, fetcher.done, epoch, trace = True, True, -1, []
    if saved:
        states, rng = saved
        state = copy.deepcopy(with_all_ranks(states[shard.rank % len(states)], states))
        fetcher.load_state_dict(state, finished=state["done"])
        random_state.restore(rng) if shard.rank == 0 else random_state.seed_all(100 + shard.rank)
        epoch = state["epoch"]
    while len(trace) < steps and not (fetcher.done and epoch + 1 == EPOCHS):
        if fetcher.done:
            epoch += 1
            for loader in loaders:
                set_sampler_epoch(loader, epoch)
            fetcher.start(epoch)
        batches = next(fetcher)[0]  # an epoch that ended before the loop's count of batches would raise here
        rows = [[] if one is None or not fetcher.loss_weight() else one["index"].tolist() for one in batches]
        trace.append((epoch, rows, fetcher.loss_weight()))
        if model_draws:
            torch.rand(len(rows[0])), random.random()
    state = fetcher.state_dict()
    fetcher.close()
    return trace, state, random_state.capture()


def train(make, plan, *, mode="max_size_cycle", model_draws=True, limit=math.inf):
    """The samples of each epoch, as a list of steps for each loader. The last stretch goes on to the end."""
    epochs, saved = [[] for _ in range(EPOCHS)], None
    for number, (ranks, rows, steps) in enumerate(plan):
        sent, outcomes = [], []
        for rank in range(ranks):
            replies = iter(copy.deepcopy(sent))
            broadcast = (lambda _, of=replies: next(of)) if rank else (lambda one, to=sent: to.append(one) or one)
            shard = Shard(rank=rank, count=ranks, from_first_rank=broadcast)
            steps = math.inf if number + 1 == len(plan) else steps
            outcomes.append(one_rank(partial(make, rows), shard, saved, steps, mode, model_draws, limit))
        saved = [state for _, state, _ in outcomes], outcomes[0][2]
        for step in zip(*(trace for trace, _, _ in outcomes), strict=True):
            assert sum(weight for *_, weight in step) == pytest.approx(ranks)
            parts = zip(*(rows for _, rows, _ in step), strict=True)
            epochs[step[0][0]].append([[index for rows in part for index in rows] for part in parts])
    return epochs


def flat(steps, number=0):
    return [index for step in steps for index in step[number]]


def named(*names, **options):
    return lambda rows, rank, ranks: [samplers.loader(name, rows, rank, ranks, **options) for name in names]


@pytest.mark.parametrize("name", [*samplers.SAMPLERS, "buckets", "whole batches", "torchdata"])
@seeded(16)
@given(plan=stretches, model_draws=st.booleans())
def test_any_sampler_goes_on_with_exactly_the_unconsumed_samples(name, plan, model_draws):
    unbroken = train(named(name), plan[:1], model_draws=model_draws)
    resumed = train(named(name), plan, model_draws=model_draws)
    assert flat(resumed[0]) == flat(unbroken[0])
    # On one rank, as in Lightning, an order from the global generators depends on what the model has drawn.
    # If it draws as it goes, it does so on them for one step only, so it also depends on the size of a step.
    is_own = name in (*samplers.OWN_ORDER, "whole batches")
    has_other_steps = name in ("yielding", "torchdata") and len({ranks * rows for ranks, rows, _ in plan}) > 1
    if is_own or (name != "shuffled in set_epoch" and (plan[0][0] > 1 or not (model_draws or has_other_steps))):
        assert flat(resumed[1]) == flat(unbroken[1])
    if name in samplers.OWN_ORDER:
        sampler = samplers.SAMPLERS[name]()
        for epoch, steps in enumerate(resumed):
            getattr(sampler, "set_epoch", int)(epoch)
            assert flat(steps) == list(sampler)
    elif name not in ("weighted", "subset", "with replacement"):
        assert [sorted(flat(steps)) for steps in resumed] == [list(range(SIZE))] * EPOCHS


@seeded(40)
@given(
    names=st.lists(st.sampled_from(["weighted", "yielding", "by epoch", "shuffled"]), min_size=1, max_size=2),
    ranks=st.lists(st.sampled_from([1, 2, 3]), min_size=2, max_size=3),
    stop=st.integers(1, 6),
    drop_last=st.booleans(),
)
def test_with_the_global_batch_kept_every_step_has_the_same_samples(names, ranks, stop, drop_last):
    make, plan = named(*names, drop_last=drop_last), [(count, 6 // count, stop) for count in ranks]
    assert train(make, plan, model_draws=False) == train(make, plan[:1], model_draws=False)


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
@seeded(16)
@given(plan=stretches)
def test_combined_loaders_each_go_on_under_another_global_batch(mode, plan):
    def make(rows, rank, ranks):
        return [samplers.loader("by epoch", rows), DataLoader(Fixed(), rows, sampler=range(12))]

    plan = [*plan[:-1], (1, plan[-1][1], 0)]  # one rank has no filler, which the other loader's weight would hide
    plan = [(ranks, rows, 1) for ranks, rows, _ in plan if ranks * rows <= 4] + plan[-1:]
    steps = train(make, plan, mode=mode)[0]
    long, short = flat(steps), flat(steps, 1)
    assert long == list(samplers.ByEpoch())[: len(long) if mode == "min_size" else SIZE]
    assert short == (list(range(12)) * 3)[: len(short) if mode == "max_size_cycle" else 12]


@pytest.mark.parametrize("name", ["distributed", "distributed or shuffled", "torchdata, distributed"])
@seeded(24)
@given(plan=stretches)
def test_a_distributed_sampler_is_split_anew_with_no_padding(name, plan):
    plan = [(ranks, rows, 1) for ranks, rows, _ in plan]  # all stops are inside the first epoch
    first, second = train(named(name), plan)
    if any(layout[:2] != plan[0][:2] for layout in plan):
        assert sorted(flat(first)) == list(range(SIZE))
    ranks, rows, _ = plan[-1]
    if name != "distributed or shuffled" or ranks > 1:  # the next epoch is the sampler's own again
        own = [samplers.loader(name, rows, rank, ranks) for rank in range(ranks)]
        for loader in own:
            loader.sampler.set_epoch(1)
        assert flat(second) == [index for step in zip(*own, strict=True) for one in step for index in one["index"]]


def test_workers_draw_ahead_and_change_nothing():
    plan = [(2, 2, 3), (1, 5, 1), (1, 3, 0)]
    with_workers, without = train(named("own generator", num_workers=1), plan), train(named("own generator"), plan)
    assert with_workers == without


class ByRank(samplers.Sized):
    def __init__(self, rank):
        self.seed = rank

    def __iter__(self):
        return iter(random.Random(self.seed).sample(range(SIZE), SIZE))


class OwnDealing(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    ("sampler", "plan", "reason"),
    [
        (lambda rows, *_: samplers.Grouped(rows), [(2, 2, 2), (1, 4, 0)], "now gives another order"),
        (lambda rows, *_: samplers.Grouped(rows), [(1, 2, 2), (1, 3, 0)], "now gives another order"),
        (lambda _, rank, ranks: ByRank(ranks), [(2, 2, 2), (3, 2, 0)], "now gives another order"),
        (lambda _, rank, ranks: ByRank(rank), [(1, 2, 2), (2, 2, 0)], "now gives another order"),
        (lambda _, rank, ranks: OwnDealing(Fixed(SIZE), ranks, rank), [(2, 2, 2), (1, 4, 0)], "saved run, each rank"),
        (lambda _, rank, ranks: OwnDealing(Fixed(SIZE), ranks, rank), [(1, 2, 2), (2, 4, 0)], "its own __iter__"),
        (lambda _, rank, ranks: DistributedSampler(Fixed(SIZE), 2, rank), [(2, 2, 2), (1, 2, 0)], "num_replicas=2"),
        (
            lambda _, rank, ranks: DistributedSampler(Fixed(SIZE), ranks, rank, seed=rank),
            [(2, 2, 2), (1, 2, 0)],
            "each of the saved run's ranks another order",
        ),
    ],
)
def test_an_order_that_depends_on_the_layout_is_refused_with_the_reason(sampler, plan, reason):
    with pytest.raises(ResumeError, match=f"loader 0 .*cannot be split anew.*{reason}"):
        train(lambda rows, *place: [DataLoader(Fixed(SIZE), rows, sampler=sampler(rows, *place))], plan)


def test_ranks_with_different_orders_are_named_and_not_split_anew():
    with (
        pytest.warns(ResumeWarning, match="gives rank 1 another order than rank 0"),
        pytest.raises(ResumeError, match="each of the saved run's ranks another order"),
    ):
        train(lambda rows, rank, _: [DataLoader(Fixed(SIZE), rows, sampler=ByRank(rank))], [(2, 2, 2), (1, 4, 0)])


def test_two_loaders_on_several_ranks_do_not_draw_the_same_order():
    steps = train(named("weighted", "weighted"), [(2, 3, 0)])[0]
    assert flat(steps, 0) != flat(steps, 1)


class Striped(IterableDataset):
    """Its state counts the samples of all ranks. Each pass goes on where the last one stopped."""

    supports_resharding = True

    def __init__(self, rank, ranks):
        self.rank, self.ranks, self.position = rank, ranks, 0

    def __iter__(self):
        while True:
            self.position += self.ranks
            yield {"index": self.position - self.ranks + self.rank}

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Merged(Striped):
    """Its state counts one rank's samples."""

    def state_dict(self):
        return {"own": self.position / self.ranks}

    def reshard_state_dict(self, states):
        return {"own": sum(state["own"] for state in states) / self.ranks}

    def load_state_dict(self, state):
        self.position = round(state["own"] * self.ranks)


@pytest.mark.parametrize("kind", ["torch", "torchdata"])
@seeded(32)
@given(plan=stretches, stream=st.sampled_from([Striped, Merged]))
def test_a_stream_that_says_it_is_elastic_uses_its_own_state(kind, plan, stream):
    loader = DataLoader if kind == "torch" else pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    warnings.filterwarnings("ignore", ".*had batches left when the saved epoch ended")
    epochs = train(lambda rows, *place: [loader(stream(*place), rows)], plan, limit=4)
    samples = flat(epochs[0]) + flat(epochs[1])
    assert sorted(samples) == list(range(len(samples)))


class Finite(Striped):
    """24 samples in each epoch."""

    def __len__(self):
        return 24 // self.ranks

    def __iter__(self):
        self.position %= 24
        return islice(super().__iter__(), (24 - self.position) // self.ranks)


@pytest.mark.parametrize("plan", [[(2, 3, 1), (1, 5, 0)], [(2, 3, 1), (3, 4, 0)], [(1, 6, 1), (2, 2, 1), (1, 9, 0)]])
def test_an_elastic_epoch_with_a_length_ends_with_its_last_sample(plan):
    for steps in train(lambda rows, *place: [DataLoader(Finite(*place), rows)], plan):
        assert Counter(flat(steps)) == Counter(range(24))


@pytest.mark.parametrize("stop", [2, 4], ids=["inside an epoch", "between epochs"])
def test_a_stream_that_does_not_say_so_is_refused_with_the_cure(stop):
    silent = type("Silent", (Striped,), {"supports_resharding": False})
    with pytest.raises(ResumeError, match=r"cannot be split anew.*one rank's position.*supports_resharding = True"):
        train(lambda rows, *place: [DataLoader(silent(*place), rows)], [(2, 2, stop), (1, 4, 0)], limit=4)
