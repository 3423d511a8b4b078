"""The order in which a map-style DataLoader asks for samples, in a form that can be entered in the middle."""

import warnings
import zlib
from array import array
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from restrike.data.sources import random_state
from restrike.data.sources.attributes import Attributes
from restrike.data.sources.protocol import ResumeError, ResumeWarning
from restrike.data.sources.replay import Replay
from restrike.data.sources.workers import NumberedIndices, is_torchdata


def _is_stock(sampler: Any, stock: type) -> bool:
    return type(sampler) is stock or (is_torchdata(sampler) and type(sampler).__name__ == stock.__name__)


class PlainOrder:
    """Sequential or plainly shuffled. Its position is a count of samples, so it holds under any batch size."""

    kind = "sequential or plainly shuffled"

    @staticmethod
    def fits(loader: DataLoader[Any]) -> bool:
        if not _is_stock(loader.batch_sampler, BatchSampler):
            return False
        sampler: Any = loader.batch_sampler.sampler  # type: ignore[union-attr]
        if _is_stock(sampler, RandomSampler):
            return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
        return _is_stock(sampler, SequentialSampler)

    def __init__(self, loader: DataLoader[Any], name: str) -> None:
        self._name = name
        self._batch_sampler: Any = loader.batch_sampler
        self._shuffled = not _is_stock(self._batch_sampler.sampler, SequentialSampler)
        self._first_seed: int | None = None
        self._seed: int | None = None
        self._passes = self._first_sample = self._first_batch = 0

    def start(self, epoch: int) -> None:
        self._passes += self._seed is not None
        self._seed = None
        self._first_sample = self._first_batch = 0

    def indices(self) -> NumberedIndices:
        size = len(self._batch_sampler.sampler)
        order: Any = range(size)
        if self._shuffled:
            if self._seed is None:
                self._seed = self._next_seed()
            # As torch's RandomSampler does, but the order stays an array: a list of it takes longer to make.
            order = torch.randperm(size, generator=torch.Generator().manual_seed(self._seed)).numpy()
        rows = self._batch_sampler.batch_size
        for number in range(self._batches_left(self._first_sample)):
            begin = self._first_sample + number * rows
            batch = order[begin : begin + rows]
            yield begin, batch.tolist() if self._shuffled else list(batch)

    def state_dict(self, consumed: int) -> dict[str, Any]:
        samples = self._first_sample + (consumed - self._first_batch) * self._batch_sampler.batch_size
        samples = min(samples, len(self._batch_sampler.sampler))
        seeds = {"first_seed": self._first_seed, "passes": self._passes, "seed": self._seed}
        return {"shuffled": self._shuffled, **seeds, "samples": samples}

    def load_state_dict(self, state: dict[str, Any], *, finished: bool) -> int:
        self._first_seed, self._passes, self._seed = state["first_seed"], state["passes"], state["seed"]
        if finished:
            return 0
        if state["shuffled"] != self._shuffled:
            raise ResumeError(f"{self._name} had shuffle={state['shuffled']} and now has shuffle={self._shuffled}.")
        self._first_sample = state["samples"]
        self._first_batch = self._batches_left(0) - self._batches_left(self._first_sample)
        return self._first_batch

    def close(self) -> None:
        pass

    def _next_seed(self) -> int:
        if (generator := self._batch_sampler.sampler.generator) is not None:
            return random_state.draw_seed(generator)
        # Only the first comes from the global generator. How far the model has moved that by a later epoch depends
        # on the batch size and the number of ranks, and the order must not.
        if self._first_seed is None:
            self._first_seed = random_state.draw_seed(None)
        return random_state.mix(self._first_seed, self._passes) if self._passes else self._first_seed

    def _batches_left(self, consumed_samples: int) -> int:
        whole, rest = divmod(len(self._batch_sampler.sampler) - consumed_samples, self._batch_sampler.batch_size)
        return whole + (rest > 0 and not self._batch_sampler.drop_last)


class SamplerOrder:
    """Any other sampler. To resume, it is run again up to the saved batch; no sample is loaded for that."""

    kind = "ordered by its own sampler"

    def __init__(self, loader: DataLoader[Any], name: str, attributes: Attributes) -> None:
        self._name = name
        self._sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._attributes = attributes
        self.start(0)

    def start(self, epoch: int) -> None:
        self._replay = Replay(self._checksummed, self._attributes, epoch)
        self._checksum = 0
        self._awaits_rerun = False

    def indices(self) -> NumberedIndices:
        if self._awaits_rerun:
            self._rerun()
        yield from enumerate(self._replay, self._replay.position)

    def state_dict(self, consumed: int) -> dict[str, Any]:
        return {"layout": self._layout(), "checksum": self._checksum, "replay": self._replay.state_dict(consumed)}

    def load_state_dict(self, state: dict[str, Any], *, finished: bool) -> int:
        if finished:
            return 0
        if state["layout"] != self._layout():
            raise ResumeError(
                f"{self._name} had {state['layout']} and now has {self._layout()}. Only sequential and plainly "
                "shuffled DataLoaders can be split anew inside an epoch."
            )
        self._replay.load_state_dict(state["replay"])
        self._checksum, self._awaits_rerun = state["checksum"], True
        return self._replay.position

    def close(self) -> None:
        self._replay.close()

    def _layout(self) -> dict[str, Any]:
        size = getattr(self._sampler, "batch_size", None)
        return {"batch_size": size if isinstance(size, int) else None}

    def _rerun(self) -> None:
        saved, self._checksum, self._awaits_rerun = self._checksum, 0, False
        self._replay.rerun()
        if self._checksum != saved:
            warnings.warn(
                f"{self._name} does not resume exactly: its sampler now gives another order than the saved run had, "
                "so this epoch may repeat or miss samples. Make the order depend only on the sampler's attributes "
                "and on seeded generators.",
                ResumeWarning,
                stacklevel=2,
            )

    def _checksummed(self) -> Iterator[Any]:
        for index in self._sampler:
            try:
                text = array("q", index).tobytes()
            except (TypeError, OverflowError):  # a single index, or keys that are no integers
                text = repr(index).encode()
            self._checksum = zlib.crc32(text, self._checksum)
            yield index
