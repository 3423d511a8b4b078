"""The recipe for a stream of batches, and the iterator that holds a position in it."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

from restrike.data import checks
from restrike.data.corrections import corrections, warn_of_corrections
from restrike.data.errors import refuse_changes
from restrike.data.feed import Feed
from restrike.data.fingerprint import Fingerprint, describe_change, fingerprint
from restrike.data.loading import Loader
from restrike.data.outputs import check_output, convert, stage_for
from restrike.data.sampling import order_of
from restrike.data.schedule import Position, Schedule
from restrike.data.types import Batch, Layout, NotIterable, Op, Reader

_STATE_FORMAT = 1
_STATE_KEYS = ("format", "epoch", "consumed", "seed", "shuffle", "fingerprint")
# Far above what any machine gains from, and low enough that a slip is refused before it takes the machine down.
_MOST = {"num_threads": 4096, "num_workers": 1024, "prefetch": 4096}


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline(NotIterable):
    """An immutable recipe: where samples come from, what is done to each, and how they are batched.

    >>> from restrike.data import readers
    >>> pipeline = Pipeline(readers.arrays(x=range(5)), batch_size=2)
    >>> [batch["x"].tolist() for batch in pipeline.iterator(output="numpy")]
    [[0, 1], [2, 3], [4]]

    Args:
        reader: Anything with `__len__`, and a `__getitem__` that returns a dict.
        ops: Callables `op(sample, rng) -> sample`, applied in turn. They draw only from `rng`, or see `ops.Transform`.
        batch_size: Rows in the batch of one shard. It must be set by the time that an iterator is made.
        shuffle: Whether each epoch has its own random order.
        seed: Sets the order and the ops' randomness.
        num_threads: Threads that load samples. 0 loads in the caller's thread, and None chooses. Given alone, it
            keeps loading in this process. With `num_workers`, it is the threads of each worker.
        num_workers: Worker processes that load batches, each with a copy of the reader and ops. 0 starts none. None
            starts them during a long job if the reader and ops are built in, or one has `prefers_processes = True`.
        last_batch: What becomes of an incomplete last step: "partial", "drop" or "fill".
        prefetch: The most batches that are loaded ahead of the caller, or with workers, by each of them.
        collate: Makes the batch in place of `stack`: `collate(samples, rng) -> dict`, or a MixUp or CutMix of
            torchvision or timm. `rng` and the global generators are seeded for each batch.
    """

    reader: Reader
    ops: Sequence[Op] = ()
    _: dataclasses.KW_ONLY
    batch_size: int | None = None
    shuffle: bool = False
    seed: int = 0
    num_threads: int | None = None
    num_workers: int | None = None
    last_batch: str = "partial"
    prefetch: int = 2
    collate: Callable[..., object] | None = None

    def __post_init__(self) -> None:
        checks.reader("reader", self.reader)
        checks.last_batch(self.last_batch)
        checks.flags(shuffle=self.shuffle)
        if isinstance(self.collate, type) or not (self.collate is None or callable(self.collate)):
            raise TypeError(f"collate={self.collate!r} is not callable. Pass a function collate(samples, rng) -> dict.")
        set_field = partial(object.__setattr__, self)
        set_field("ops", checks.ops(self.ops))
        set_field("seed", checks.seed(self.seed))
        set_field("prefetch", checks.whole_number("prefetch", self.prefetch, least=0, most=_MOST["prefetch"]))
        for name, least in (("batch_size", 1), ("num_threads", 0), ("num_workers", 0)):
            if (value := getattr(self, name)) is not None:
                set_field(name, checks.whole_number(name, value, least=least, most=_MOST.get(name)))

    def replace(self, **changes: Any) -> "Pipeline":
        """A copy with some settings changed, such as `pipeline.replace(batch_size=128)`."""
        return dataclasses.replace(self, **changes)

    def iterator(
        self,
        output: str = "torch",
        shard_id: int = 0,
        num_shards: int = 1,
        device: object = None,
        *,
        filler: bool = False,
    ) -> "PipelineIterator":
        """A new iterator at the start of epoch 0. It loads nothing until a batch is asked for.

        Args:
            output: The kind of array in a batch: "torch", "numpy" or "jax".
            shard_id: Which slice of each global step this iterator yields.
            num_shards: How many iterators share the data.
            device: Where torch or JAX batches are put. A last `ops.Normalize` then runs on a torch device.
            filler: If a short last step leaves this shard no rows, yield one row with `index == -1`, not nothing.
        """
        return PipelineIterator(self, output, shard_id, num_shards, device, filler=filler)


class PipelineIterator(AbstractContextManager["PipelineIterator"]):
    """Yields one shard's batches. Each `for` runs one epoch, or what is left of it. Made by `Pipeline.iterator`.

    The position is `(epoch, consumed)`. After an epoch's last batch it stays at the end of that epoch. It moves to
    the start of the next one when `next` raises `StopIteration` or a new `for` begins, so a loop that stops at
    `len()` is not followed by an empty one.

    >>> from restrike.data import readers
    >>> with Pipeline(readers.arrays(x=range(5)), batch_size=2).iterator(output="numpy") as iterator:
    ...     iterator.seek(epoch=0, consumed=2)
    ...     [batch["x"].tolist() for batch in iterator]
    [[2, 3], [4]]

    Args:
        pipeline: The recipe.
        output: The kind of array in a batch: "torch", "numpy" or "jax".
        shard_id: Which slice of each global step this iterator yields.
        num_shards: How many iterators share the data.
        device: Where torch or JAX batches are put. A last `ops.Normalize` then runs on a torch device.
        filler: If a short last step leaves this shard no rows, yield one row with `index == -1`, not nothing.

    Attributes:
        prefetch_next_epoch: Whether loading runs on past the end of an epoch. Turn it off if every pass starts
            with `seek(0)`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        output: str = "torch",
        shard_id: int = 0,
        num_shards: int = 1,
        device: object = None,
        *,
        filler: bool = False,
    ) -> None:
        if pipeline.batch_size is None:
            raise ValueError(
                "This pipeline has no batch_size. Pass one to Pipeline(...), or use pipeline.replace(batch_size=...)."
            )
        check_output(output, device)
        self.pipeline = pipeline
        self.output = output
        self.shard_id, self.num_shards = checks.shard(shard_id, num_shards)
        self.device = device
        self.filler = filler
        self.prefetch_next_epoch = True
        self._schedule = Schedule(
            order=order_of(pipeline.reader),
            batch_size=pipeline.batch_size,
            shuffle=pipeline.shuffle,
            seed=pipeline.seed,
            last_batch=pipeline.last_batch,
            shard_id=self.shard_id,
            num_shards=self.num_shards,
            filler=bool(filler),
        )
        self._position = Position(0, 0)
        self._feed: Feed | None = None
        self._warned: dict[str, object] = {}  # Kept here, since `close` drops the feed.

    @property
    def schedule(self) -> Schedule:
        return self._schedule

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def consumed(self) -> int:
        """Samples of this epoch that were handed out, over all shards. Prefetched ones and padding do not count."""
        return self._position.consumed

    @property
    def remaining(self) -> int:
        """Batches that this shard still yields in this epoch."""
        return self._schedule.batches_left(self.consumed)

    @property
    def worker_pids(self) -> list[int]:
        """The ids of the worker processes that load the batches now. It is empty while this process loads them."""
        return [] if self._feed is None else self._feed.worker_pids

    def __len__(self) -> int:
        """Batches that this shard yields in a whole epoch."""
        return self._schedule.batches_left(0)

    def __iter__(self) -> "PipelineIterator":
        self._position = self._schedule.rolled_over(self._position)
        return self

    def __next__(self) -> Batch:
        if not self.remaining:
            self._position = Position(self.epoch + 1, 0)
            raise StopIteration
        try:
            batch = self._load()
        except BaseException:
            self.close()
            raise
        self._position = self._schedule.after_step(self._position)
        return batch

    def seek(self, epoch: int, consumed: int = 0) -> None:
        """Moves to any position at no cost. Prefetched batches are kept if they are still the next ones."""
        self._position = Position(
            checks.whole_number("epoch", epoch, least=0),
            checks.whole_number("consumed", consumed, least=0, most=self._schedule.size),
        )
        if self._feed is not None:
            self._feed.keep_only_from(self._schedule.rolled_over(self._position))

    def state_dict(self) -> dict[str, Any]:
        """The position and the settings that it depends on, as plain values that JSON can hold."""
        return {
            "format": _STATE_FORMAT,
            "epoch": self.epoch,
            "consumed": self.consumed,
            "seed": self.pipeline.seed,
            "shuffle": self.pipeline.shuffle,
            "fingerprint": dict(self.data_fingerprint),
            **self._corrections,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves to a saved position. Threads, shards and batch size may differ; data, seed and shuffle may not."""
        _check_format(state)
        settings = {"seed": self.pipeline.seed, "shuffle": self.pipeline.shuffle}
        data_change = describe_change(state["fingerprint"], self.data_fingerprint)
        refuse_changes("The saved position belongs to another pipeline:", state, settings, data_change)
        warn_of_corrections(state, self._corrections)
        self.seek(state["epoch"], state["consumed"])

    def close(self) -> None:
        """Stops threads and workers and waits for them. The position is kept, and the next batch starts them again."""
        feed, self._feed = self._feed, None
        if feed is not None:
            feed.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_feed": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_feed" not in state:  # Pickled by 0.1, whose schedule had other fields.
            settings = (state[name] for name in ("pipeline", "output", "shard_id", "num_shards"))
            fresh = PipelineIterator(*settings, filler=state["filler"])
            state = {**vars(fresh), **state, "_schedule": fresh.schedule}
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, object]) -> "PipelineIterator":
        # All but the position is immutable, and the reader may hold gigabytes.
        return copy.copy(self)

    @cached_property
    def data_fingerprint(self) -> Fingerprint:
        return fingerprint(self.pipeline.reader)

    @cached_property
    def _corrections(self) -> dict[str, bool]:
        return corrections(self.pipeline.reader, self.pipeline.ops)

    def _load(self) -> Batch:
        if self._feed is None or self._feed.forked:
            pipeline = self.pipeline
            self._feed = Feed(
                partial(Loader, pipeline.reader, pipeline.ops, self._schedule, collate=pipeline.collate),
                [pipeline.reader, *pipeline.ops, *([] if pipeline.collate is None else [pipeline.collate])],
                self._schedule,
                stage_for(self.output, self.device),
                blocks=self.device.blocks if isinstance(self.device, Layout) else 1,
                num_threads=pipeline.num_threads,
                num_workers=pipeline.num_workers,
                prefetch=pipeline.prefetch,
                warned=self._warned,
            )
        batch = self._feed.take(self._position, cross_epochs=self.prefetch_next_epoch)
        return batch if self._feed.has_stage else convert(batch, self.output, self.device)


def _check_format(state: object) -> None:
    cure = "Pass what the state_dict() of a pipeline's iterator returned."
    if not isinstance(state, Mapping):
        raise TypeError(f"state is a {type(state).__name__}, not a dict. {cure}")
    if "format" in state and checks.whole_number("state['format']", state["format"], least=1) > _STATE_FORMAT:
        raise ValueError(
            f"This state has format {state['format']}, from a newer Restrike; this one reads format {_STATE_FORMAT}. "
            "Upgrade Restrike."
        )
    if missing := [key for key in _STATE_KEYS if key not in state]:
        raise ValueError(f"state lacks the keys {missing}. {cure}")
