"""Loaders whose own state is elastic: it is a position in the whole job's data, and holds under another layout."""

from typing import Any, TypedDict

from torch.utils.data import DataLoader

from restrike.data.errors import ResumeError
from restrike.data.sources.iterable import length_of
from restrike.data.sources.libraries import library_streams
from restrike.data.sources.own_state import class_names, has_callable_state
from restrike.data.sources.parts import is_map_style
from restrike.data.sources.torch_compat import DATASET_STATE, is_torchdata

_OWN_CURE = "If it does hold for any number of ranks, say so with the attribute supports_resharding = True"


class Tally(TypedDict):
    """A position in samples of all ranks, which the loader's own state does not show to us."""

    step: int | None  # samples in a step; None if the loader has no `batch_size`
    samples: int
    size: int | None  # at most, in the whole pass
    is_resplit: bool  # the layout has changed inside this pass


class Elastic:
    """A loader of the user's that says so, or its data set does. The subclasses know the libraries'."""

    def __init__(self, loader: Any, name: str, ranks: int) -> None:
        self.loader, self.name, self.ranks = loader, name, ranks
        self._declarer = loader if _declares(loader) else getattr(loader, "dataset", None)

    @property
    def step(self) -> int | None:
        size = getattr(self.loader, "batch_size", None)
        return size * self.ranks if isinstance(size, int) else None

    def obstacle(self) -> str | None:
        """Why the state is not elastic, and the cure. None if it is."""
        loader = self.loader
        if not _declares(self._declarer):
            return library_obstacle(loader) or f"its own state is taken to be one rank's position. {_OWN_CURE}"
        if self._declarer is not loader and has_callable_state(loader):
            if not is_torchdata(loader) or is_map_style(loader):
                return f"its data set's state is elastic, but the loader keeps a position of its own. {_OWN_CURE}"
            if self.loader.num_workers:
                return "its data set's state is elastic, but each worker has a state of its own. Use num_workers=0"
        if self.step is None and length_of(loader) is not None:
            return "it has a length and no batch_size, so the steps left in the epoch cannot be counted. Give it one"
        return None

    def size(self) -> int | None:
        rows = length_of(self.loader.dataset) if isinstance(self.loader, DataLoader) else None
        length = length_of(self.loader)
        if length is None or self.step is None:
            return None
        return length * self.step if rows is None else min(rows * self.ranks, length * self.step)

    def for_this_rank(self, states: list[Any], own: Any) -> object:
        """From the states of another number of ranks, one of which is `own`."""
        if not (reshard := getattr(self._declarer, "reshard_state_dict", None)):
            return own
        if self._declarer is self.loader or not is_torchdata(self.loader):
            return reshard(states)
        return {**own, DATASET_STATE: reshard([state[DATASET_STATE] for state in states])}

    def batches_before(self, saved: Tally, consumed: int) -> int:
        """The saved position in the present batches. It never leaves the loop fewer steps than the data has left."""
        step, samples, length = self.step, saved["samples"], length_of(self.loader)
        if step is None or saved["step"] is None:
            return consumed
        if length is None or samples % step == 0:
            return samples // step
        size = min(one for one in (saved["size"], self.size()) if one is not None)
        return max(samples // step, length - self._steps_for(size - samples))

    def resplit_state(self, own: object, tally: Tally) -> object:
        """What the loader is given inside a pass whose layout has changed, now or at an earlier resume."""
        return own

    def _steps_for(self, samples: int) -> int:
        assert self.step is not None
        whole, rest = divmod(max(samples, 0), self.step)
        return whole + (rest > 0 and not getattr(self.loader, "drop_last", False))

    def _refusal(self, reason: str) -> ResumeError:
        return ResumeError(f"{self.name} cannot be split anew inside this epoch: {reason}.")


class Mosaic(Elastic):
    """Its state counts the samples of all ranks in an order that is fixed by `num_canonical_nodes`."""

    def obstacle(self) -> str | None:
        method = self.loader.dataset.batching_method
        if method != "random":
            return f'with batching_method={method!r} its order is made of batches. Only "random" is split anew'
        return None

    def size(self) -> int:
        return self.loader.dataset.epoch_size * (self.loader.dataset.replication or 1)


class LitData(Elastic):
    """It computes the order of the layout in which the epoch began, and deals out the rest in whole steps."""

    def obstacle(self) -> str | None:
        dataset = self.loader.dataset
        if not hasattr(dataset, "num_canonical_nodes"):
            return "this version of litdata keeps a position for each rank. Upgrade it"
        if not dataset.drop_last:
            return "litdata gives ranks equal parts only with drop_last. Pass StreamingDataset(drop_last=True) always"
        if getattr(dataset.posix_fast, "window_shuffle", False):
            return "litdata's window shuffle deals out whole chunks, and its position is not exact inside one"
        return None

    def batches_before(self, saved: Tally, consumed: int) -> int:
        step, samples = self.step, saved["samples"]
        assert step is not None
        if samples % step:
            raise self._refusal(
                f"litdata would go back from sample {samples} to a multiple of the new global batch, {step}, and "
                f"repeat samples. Keep the global batch at {saved['step']}"
            )
        before = len(self.loader) - ((saved["size"] or len(self.loader) * step) - samples) // step
        if before < 0:
            raise self._refusal("with these ranks and workers, litdata's epoch is shorter than what is left of it")
        return before

    def resplit_state(self, own: Any, tally: Tally) -> object:
        # Its own count goes wrong when such a pass is resumed again, so each resume deals out the rest anew.
        position = {"resume_mode": "elastic", "sample_in_epoch": tally["samples"], "num_samples_yielded": 0}
        return {**own, "dataset": {**own["dataset"], **position}}


class GrainIterator(Elastic):
    def obstacle(self) -> str | None:
        grain = self.loader.grain
        if type(grain).__name__ == "ElasticIterator" and "global_next_index" in grain.get_state():
            return None
        return (
            "the state of a Grain iterator is a position in one rank's part. Use grain.experimental.ElasticIterator "
            "over a MapDataset, whose state is the whole job's"
        )


def elastic_for(loader: object, name: str, ranks: int) -> Elastic:
    names = {*class_names(loader), *class_names(getattr(loader, "dataset", None))}
    kind = Elastic
    if {"streaming.base.dataloader.StreamingDataLoader", "streaming.base.dataset.StreamingDataset"} <= names:
        kind = Mosaic
    elif {"litdata.streaming.dataloader.StreamingDataLoader", "litdata.streaming.dataset.StreamingDataset"} <= names:
        kind = LitData
    return kind(loader, name, ranks)


def library_obstacle(loader: object) -> str | None:
    """For a library's stream in a loader whose state is not elastic."""
    names = " ".join(name for stream in library_streams(loader).values() for name in class_names(stream))
    if "datasets.iterable_dataset." in names:
        return (
            "a Hugging Face stream's state is a position in the shards or examples that split_dataset_by_node gave to "
            "one rank. Resume from the end of an epoch, or give a map-style Dataset to a DataLoader"
        )
    if "litdata." in names or "streaming.base." in names:
        return (
            "it is resumed by fast-forward through each rank's own batches. Resume from the end of an epoch, or give "
            "a single StreamingDataset straight to its library's StreamingDataLoader"
        )
    return None


def _declares(thing: object) -> bool:
    return getattr(thing, "supports_resharding", False) is True
