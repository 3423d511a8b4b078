"""Opens a torch DataLoader so that what its workers draw is decided by state that we can save."""

from collections.abc import Iterator
from typing import TypedDict

import torch

from restrike.data.errors import warn_resume
from restrike.data.sources import random_state, torch_compat
from restrike.data.sources.dataset_generators import BatchSeeding, generator_groups, has_far_generators
from restrike.data.sources.parts import is_map_style
from restrike.data.sources.torch_compat import LIVE_ITERATOR, TorchLoader, index_slot, is_torchdata
from restrike.data.sources.worker_signals import start_workers

# Each item is what the loader's sampler would give, and the number from which its batch is seeded.
NumberedIndices = Iterator[tuple[int, object]]
_STOCK_SAMPLERS = (
    torch.utils.data.DistributedSampler,
    torch.utils.data.RandomSampler,
    torch.utils.data.SequentialSampler,
    torch.utils.data.SubsetRandomSampler,
    torch.utils.data.WeightedRandomSampler,
)


class WorkersState(TypedDict):
    base_seed_from: torch.Tensor | None
    passes: int
    keeps_generators_equal: bool  # false in files from before 0.1.2
    seeds_only_near: bool  # the run began before generators were searched for everywhere; missing in its first files


class Workers:
    """Iterates a shallow copy of the loader, whose sampler and generator are ours."""

    def __init__(self, loader: TorchLoader, rank: int) -> None:
        self._loader = loader
        self._rank = rank
        self._base_seed_from: torch.Tensor | None = None  # the generator state from which torch draws its base seed
        self._passes = 0
        self._indices = _Indices()
        self._only_near = False
        self._seeding: BatchSeeding | None = None
        self._copy: TorchLoader | None = None
        self._iterator: Iterator[object] | None = None

    @property
    def iterator(self) -> Iterator[object] | None:
        return self._iterator

    def draw_base_seed(self) -> None:
        """Take from the generator what `iter(loader)` would take, so that the model's own draws match Lightning's."""
        generator = self._loader.generator or torch.default_generator
        self._base_seed_from = generator.get_state()
        random_state.draw_seed(generator)

    def begin_pass(self, epoch: int) -> None:
        drawn_for_this_pass = self._passes == 0 and epoch == 0
        if self._base_seed_from is None or not (drawn_for_this_pass or self._loader.persistent_workers):
            self.draw_base_seed()
        self._passes += 1

    def open(self, indices: NumberedIndices | None = None) -> Iterator[object]:
        """Iterate the pass over `indices`, or else over the loader's own sampler."""
        loader = self._loader
        if not loader.persistent_workers or self._copy is None:
            self.close()
            self._copy = torch_compat.with_batches(loader, self._indices, generator=self._base_generator())
            if loader.num_workers and is_map_style(loader):
                batched = loader.batch_sampler is not None
                self._seeding = BatchSeeding(loader.collate_fn, batched=batched, only_near=self._only_near)
                self._copy.collate_fn = self._seeding
            if is_torchdata(loader):  # we restore the position, so the loader must not
                torch_compat.drop_loaded_state(self._copy)
        if indices is None:
            indices = enumerate(getattr(loader, index_slot(loader)))
        self._indices.items = self._seeded(indices) if loader.num_workers else (index for _, index in indices)
        self._iterator = start_workers(self._copy)
        if is_torchdata(loader):  # its `state_dict()` would otherwise start a pass of its own
            setattr(loader, LIVE_ITERATOR, self._iterator)
        return self._iterator

    def state_dict(self) -> WorkersState:
        return {
            "base_seed_from": self._base_seed_from,
            "passes": self._passes,
            "keeps_generators_equal": True,
            "seeds_only_near": self._only_near,
        }

    def load_state_dict(self, state: WorkersState) -> None:
        self._base_seed_from, self._passes = state["base_seed_from"], state["passes"]
        if not (self._loader.num_workers and is_map_style(self._loader)):
            return
        dataset, self._only_near = self._loader.dataset, state.get("seeds_only_near", True)
        if self._only_near and has_far_generators(dataset, self._loader.collate_fn):
            warn_resume(
                f"{type(dataset).__name__} or its collate function keeps generators that the Restrike which began this "
                "run did not seed in workers. The run goes on in that way, so a resume inside an epoch, or with "
                "persistent workers, is not bit for bit. A new run is."
            )
        groups = {} if state["keeps_generators_equal"] else generator_groups(dataset, only_near=True)
        if any(len(group) > 1 for group in groups.values()):
            warn_resume(
                f"{type(dataset).__name__} keeps generators in equal states, and the Restrike that saved "
                "this checkpoint wrongly seeded them apart in workers. From here on they stay equal, so the run goes "
                "on, but not bit for bit. If they pair images with masks, the saved run trained on mismatched pairs."
            )

    def close(self) -> None:
        torch_compat.stop_iterator(self._iterator)
        if getattr(self._loader, LIVE_ITERATOR) is self._iterator:
            setattr(self._loader, LIVE_ITERATOR, None)
        self._copy = self._iterator = None
        self._indices.items = iter(())

    def _base_generator(self) -> torch.Generator:
        assert self._base_seed_from is not None
        return torch.Generator().set_state(self._base_seed_from)

    def _seeded(self, indices: NumberedIndices) -> Iterator[object]:
        pass_seed = random_state.mix(random_state.draw_seed(self._base_generator()), self._passes, self._rank)
        # Once a stream has ended in one worker, timing decides which worker gets which task. So there, only each
        # worker's first task is seeded; and a new worker is seeded by torch already.
        first_tasks = self._loader.num_workers if self._loader.persistent_workers and self._passes > 1 else 0
        for number, index in indices:
            if self._seeding is not None:
                yield self._seeding.task(index, random_state.mix(pass_seed, number))
            else:
                yield _SeededIndex(index, random_state.mix(pass_seed, number)) if number < first_tasks else index


def draws_only_at_first(sampler: object) -> bool:
    """Whether it is one of torch's own samplers, which leave the global generators alone after their first index."""
    inner = sampler.sampler if type(sampler) is torch.utils.data.BatchSampler else sampler
    # `generator=torch.manual_seed(0)` is the global one, and a RandomSampler draws from its generator as it goes.
    return type(inner) in _STOCK_SAMPLERS and getattr(inner, "generator", None) is not torch.default_generator


class _Indices:
    def __init__(self) -> None:
        self.items: Iterator[object] = iter(())

    def __iter__(self) -> Iterator[object]:
        return self.items


class _SeededIndex:
    """Unpickles as the bare index, and seeds the global generators of the worker that unpickles it.

    A stream's own generators are left alone, as they may decide how the workers split it.
    """

    def __init__(self, index: object, seed: int) -> None:
        self._arguments = (index, seed)

    def __reduce__(self) -> tuple[object, ...]:
        return _seed_worker, self._arguments


def _seed_worker(index: object, seed: int) -> object:
    random_state.seed_all(seed)
    return index
