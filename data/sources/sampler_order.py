"""The order of any sampler or batch sampler. To resume, it is run again up to the saved place; nothing is loaded."""

import zlib
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, count, islice
from typing import Any, TypedDict

from torch.utils.data import BatchSampler

from restrike.data.errors import ResumeError, warn_resume
from restrike.data.sources import random_state
from restrike.data.sources.attributes import Attributes
from restrike.data.sources.changes import same
from restrike.data.sources.iterable import length_of
from restrike.data.sources.protocol import Layout, Shard, check_layout
from restrike.data.sources.replay import Pass, Replay, ReplayState, may_draw, rest_of
from restrike.data.sources.sharding import part_of_step, sharding_of, unsharded
from restrike.data.sources.torch_compat import TorchLoader, index_slot, is_stock
from restrike.data.sources.workers import NumberedIndices, draws_only_at_first


class Draws(TypedDict):
    """Where a sampler's random numbers come from, if it takes them from the global generators."""

    # A run that began on several ranks has a seed for all passes. One that began on one rank has none: as in
    # Lightning, each of its passes begins with the global generators, whose state is then in `first`.
    # A file leaves that out where the replay's origin has the same.
    seed: int | None
    passes: int
    first: random_state.RandomState | None
    follows_first_rank: bool  # false in a run that 0.1.3 or earlier began


class Place(TypedDict):
    """Counted in items: samples under torch's `BatchSampler`, else whole batches."""

    consumed: int
    batches: int  # this rank's, as the loop counts them
    ranks: int  # that share the order
    drawn: int
    chunk: int  # items drawn at a time: a step's, under the layout in which the pass began
    counts_samples: bool


class _OlderState(TypedDict):
    layout: Layout
    checksum: int  # of all that was drawn; without `place`, only of this rank's part
    replay: ReplayState


class SamplerOrderState(_OlderState, total=False):
    """Files of 0.1.3 and earlier lack these keys."""

    draws: Draws
    place: Place


class SamplerOrder:
    """Every rank draws the whole order and takes its part of each step, so a place in it holds under any layout."""

    kind = "ordered by its own sampler"

    def __init__(self, loader: TorchLoader, name: str, attributes: Attributes, ranks: int) -> None:
        self._name, self._attributes = name, attributes
        self._given = getattr(loader, index_slot(loader))
        sharding = sharding_of(loader)
        self._sharding = sharding if sharding is self._given else None
        self.is_wrapped = sharding is not self._sharding  # a reset hook has put a sampler around our sharding
        self._batches = unsharded(self._given) if self._sharding is not None else self._given
        self._counts_samples = is_stock(self._batches, BatchSampler)
        self._is_one_order = ranks == 1 or self._sharding is not None
        seed = None if self._sharding is None else random_state.mix(self._sharding.shard_seed, name)
        self._draws = Draws(seed=seed, passes=0, first=None, follows_first_rank=True)
        self.start(0)

    def start(self, epoch: int) -> None:
        self._epoch, self._replay = epoch, Replay(self._open, self._attributes, epoch)
        self._shard = Shard() if self._sharding is None else self._sharding.shard
        self._rows = self._batches.batch_size if self._counts_samples else 1
        self._chunk = self._step_items
        self._first_item = self._first_batch = self._drawn = self._checksum = 0
        self._has_begun = self._awaits_rerun = False
        self._short_step: tuple[int, float] | None = None

    def indices(self) -> NumberedIndices:
        if is_new := not self._has_begun:
            self._begin()
        if self._awaits_rerun and not self._repeats_itself():
            self._warn_of_other_order()
        skipped = self._first_item - self._replay.position * self._chunk
        chunks: Iterator[Any] = self._replay
        items = islice(chain.from_iterable(chunks), skipped, None)
        for number in count(self._first_batch):
            step = list(islice(items, self._step_items))
            if is_new and number == self._first_batch:
                self._compare_with_first_rank()
            if (part := self._part_of(step)) is None:
                return
            if len(step) < self._step_items:
                self._short_step = (number, part[1])
            yield number, part[0]

    def loss_weight(self, number: int) -> float:
        return self._short_step[1] if self._short_step and self._short_step[0] == number else 1.0

    def samples(self, consumed: int) -> int | None:
        return self._items_before(consumed) if self._counts_samples and self._is_one_order else None

    def state_dict(self, consumed: int) -> SamplerOrderState:
        items = self._items_before(consumed)
        place = Place(
            consumed=items,
            batches=consumed,
            ranks=self._shard.count,
            drawn=self._drawn,
            chunk=self._chunk,
            counts_samples=self._counts_samples,
        )
        replay = self._replay.state_dict(min(items // self._chunk, self._replay.position))
        is_saved_twice = replay["origin"] and same(self._draws["first"], replay["origin"]["random"])
        return {
            "layout": self._layout(),
            "checksum": self._checksum,
            "replay": replay,
            "draws": {**self._draws, "first": None} if is_saved_twice else self._draws,
            "place": place,
        }

    def load_state_dict(self, state: SamplerOrderState, *, finished: bool) -> int:
        if "place" not in state:
            return self._load_without_place(state, finished=finished)
        draws, origin = state["draws"], state["replay"]["origin"]
        if origin and draws["seed"] is None and draws["first"] is None:
            draws = {**draws, "first": origin["random"]}
        self._draws = draws if self._is_one_order else {**draws, "seed": None}
        if finished:
            return 0
        place = state["place"]
        self._enter(state, place)
        if (state["layout"], place["ranks"], place["counts_samples"]) != self._present():
            self._check_new_layout(state, place)
            self._draws = {**self._draws, "follows_first_rank": True}
            self._first_batch = self._batches_before(self._first_item)
        return self._first_batch

    def close(self) -> None:
        self._replay.close()

    @property
    def _step_items(self) -> int:
        return self._rows * self._shard.count

    @property
    def _drops_short_step(self) -> bool:
        return self._counts_samples and self._batches.drop_last

    def _items(self) -> Iterable[object]:
        return self._batches.sampler if self._counts_samples else self._batches

    def _layout(self) -> Layout:
        size = getattr(self._batches, "batch_size", None)
        return {"batch_size": size if isinstance(size, int) else None}

    def _present(self) -> tuple[Layout, int, bool]:
        return self._layout(), self._shard.count, self._counts_samples

    def _items_before(self, number: int) -> int:
        end = max(self._drawn, self._first_item)
        return min(self._first_item + (number - self._first_batch) * self._step_items, end)

    def _batches_before(self, items: int) -> int:
        """So that the loop, which counts up to the loader's length, ends with the order's last step."""
        attributes = self._attributes.capture()
        with random_state.fork_rng():  # a batch sampler may have to draw its batches to count them
            length, size = length_of(self._given), length_of(self._items())
        self._attributes.restore(attributes)
        if length is None or size is None:
            return -(-items // self._step_items)
        whole, rest = divmod(max(size - items, 0), self._step_items)
        return length - whole - (rest > 0 and not self._drops_short_step)

    def _part_of(self, step: list[object]) -> tuple[object, float] | None:
        if not step or (len(step) < self._step_items and self._drops_short_step):
            return None
        return part_of_step(step, self._rows if self._counts_samples else None, self._shard)

    def _begin(self) -> None:
        """Before the first draw of a pass."""
        shard, draws, self._has_begun = self._shard, self._draws, True
        if shard.count > 1 and draws["follows_first_rank"]:
            # `set_epoch` or a hook may have shuffled a list with this rank's own random numbers.
            order = Attributes([self._batches], order_only=True)
            attributes = shard.from_first_rank(order.capture() if shard.rank == 0 else None)
            if shard.rank:
                with random_state.fork_rng():  # a sampler's `generator` may be the global one
                    order.restore(attributes)
        first = shard.from_first_rank(random_state.capture()) if draws["seed"] is None else None
        self._draws = {**draws, "passes": draws["passes"] + 1, "first": first}

    def _compare_with_first_rank(self) -> None:
        if self._shard.from_first_rank(self._checksum) != self._checksum:
            warn_resume(
                f"The sampler of {self._name} gives rank {self._shard.rank} another order than rank 0. Each rank takes "
                "its share of its own order, so an epoch misses some samples and repeats others. Seed the sampler "
                "alike on all ranks or, if it splits the data itself, pass Trainer(use_distributed_sampler=False)."
            )

    def _open(self) -> Pass:
        self._drawn = self._checksum = 0
        return self._chunks(), False

    def _chunks(self) -> Iterator[list[object]]:
        seed, first = self._draws["seed"], self._draws["first"]
        if first is None:
            assert seed is not None
            stream = random_state.Stream.seeded(random_state.mix(seed, self._draws["passes"]))
        else:
            stream = random_state.Stream(first)
        with stream:
            iterator = iter(self._items())
            items = rest_of(iterator)
            chunk = list(islice(items, self._chunk))
        draws_later = may_draw(iterator) and not draws_only_at_first(self._batches)
        if first is not None:
            if same(first, random_state.capture()):  # they move on, as they would under Lightning
                random_state.restore(stream.state)
            if draws_later:  # on the global generators, its later draws would interleave with the model's
                stream = random_state.Stream.branched(first, self._epoch)
        while chunk:
            self._drawn += len(chunk)
            self._checksum = _checksum([chunk] if self._counts_samples else chunk, self._checksum)
            yield chunk
            if len(chunk) < self._chunk:
                return
            with stream if draws_later else nullcontext():
                chunk = list(islice(items, self._chunk))

    def _enter(self, state: SamplerOrderState, place: Place) -> None:
        self.start(state["replay"]["epoch"])
        self._replay.load_state_dict(state["replay"])
        self._first_item, self._first_batch = place["consumed"], place["batches"]
        self._has_begun = self._awaits_rerun = self._replay.awaits_rerun
        if self._has_begun:
            self._chunk, self._drawn, self._checksum = place["chunk"], place["drawn"], state["checksum"]

    def _repeats_itself(self) -> bool:
        saved, self._awaits_rerun = self._checksum, False
        self._replay.rerun()
        return self._checksum == saved

    def _check_new_layout(self, state: SamplerOrderState, place: Place) -> None:
        if self.is_wrapped:
            reason = "a reset hook has put a sampler of its own around the sharded one"
        elif place["counts_samples"] != self._counts_samples:
            reason = "it went from torch's BatchSampler to a batch sampler of its own, or back"
        elif self._awaits_rerun and not self._repeats_itself():
            reason = (
                "its sampler now gives another order than the saved run had, so samples would be lost or repeated. The "
                "order depends on the batch size, the rank or the number of ranks, or on a generator with no seed"
            )
        else:
            return
        before, now = (
            f"{ranks} rank(s) with batch_size={layout['batch_size']}"
            for layout, ranks in [(state["layout"], place["ranks"]), self._present()[:2]]
        )
        raise ResumeError(
            f"{self._name} was read by {before}, and cannot be split anew inside an epoch for {now}: {reason}. Undo "
            "the change, or resume from the end of an epoch."
        )

    def _load_without_place(self, state: SamplerOrderState, *, finished: bool) -> int:
        replay, sharding = state["replay"], self._sharding
        seed, passes = (None, 0) if sharding is None else (sharding.shard_seed, sharding.shard_passes)
        first = replay["origin"]["random"] if replay["origin"] and sharding is None else None
        self._draws = Draws(seed=seed, passes=passes, first=first, follows_first_rank=False)
        if finished:
            return 0
        reason = (
            "It cannot be split anew, as the Restrike that saved the checkpoint kept no count of its samples. Resume "
            "once with the saved batch size: the checkpoints from then on allow the change."
        )
        check_layout(self._name, state["layout"], self._layout(), reason)
        self.start(replay["epoch"])
        self._replay.load_state_dict(replay)
        self._first_item, self._first_batch = replay["consumed"] * self._chunk, replay["consumed"]
        self._has_begun, checksums = self._replay.awaits_rerun, deque([0], maxlen=1)

        def own_parts_summed(chunks: Iterator[Any]) -> Iterator[object]:
            for chunk in chunks:
                if part := self._part_of(chunk):
                    checksums.append(_checksum([part[0]], checksums[0]))
                yield chunk

        self._replay.rerun(own_parts_summed)
        if checksums[0] != state["checksum"]:
            self._warn_of_other_order()
        return self._first_batch

    def _warn_of_other_order(self) -> None:
        warn_resume(
            f"{self._name} does not resume exactly: its sampler now gives another order than the saved run had, "
            "so this epoch may repeat or miss samples. Make the order depend only on the sampler's attributes "
            "and on seeded generators."
        )


def _checksum(indices: list[Any], checksum: int) -> int:
    for index in indices:
        try:
            text: array[int] | bytes = array("q", index)
        except (TypeError, OverflowError):  # a single index, or keys that are no integers
            text = repr(index).encode()
        checksum = zlib.crc32(text, checksum)
    return checksum
