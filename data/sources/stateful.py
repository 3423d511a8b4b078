"""Resume through a loader's, or its data set's, own `state_dict` and `load_state_dict`."""

import copy
import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NoReturn, TypedDict

from torch.utils.data import DataLoader

from restrike.data.dali.ready_built import ReadyBuiltDALI
from restrike.data.errors import ResumeError, warn_resume
from restrike.data.sources import libraries, random_state
from restrike.data.sources.attributes import Attributes, AttributeState, load_own_state
from restrike.data.sources.elastic import Elastic, Tally, elastic_for
from restrike.data.sources.iterable import IterableSource, length_of
from restrike.data.sources.memory import Memory, MemoryState
from restrike.data.sources.own_state import copy_of_state, has_callable_state, has_restorable_state
from restrike.data.sources.parts import is_map_style
from restrike.data.sources.protocol import Layout, Shard, UnusableState, check_layout
from restrike.data.sources.torch_compat import is_dataset_exhausted, is_torchdata, stop_iterator
from restrike.data.sources.worker_draws import WorkerDraws, comparable
from restrike.data.sources.worker_signals import start_workers

_END = object()
# A function that gives the loader's own state (or raises as `state_dict` did), and the state of its random stream.
_Position = tuple[Callable[[], object], random_state.RandomState | None]


class PassStart(TypedDict):
    epoch: int
    limit: int | None
    start_rng: random_state.RandomState | None  # of the global generators
    order: AttributeState
    follows_whole_pass: bool


class StatefulState(PassStart):
    loader: object  # what the loader's `state_dict` returned
    stream_rng: random_state.RandomState | None
    refetch: int  # 1 if `loader` is from before the last batch, which is then fetched again
    ended_early: bool  # the pass ended while the loader had batches left
    exhausted: bool
    consumed: int
    layout: Layout
    # Files from before 0.1.3 lack these.
    missing: str | None  # why `loader` holds nothing
    loss: str | None  # what `loader` leaves out
    num_workers: int | None
    attributes: AttributeState
    memory: MemoryState | None  # only between passes, where it and `attributes` stand in for a missing state
    # Only for an elastic state, and not in files of 0.1.3 and earlier.
    tally: Tally | None
    loader_at_end: object  # with `refetch`, the state after that batch


class StatefulOrigin(TypedDict):
    loader: object
    attributes: AttributeState
    memory: MemoryState


class StatefulSource(IterableSource):
    """Also records how each pass began, as for a stream with no state, in case the state proves not to be enough."""

    kind = "loader with its own state"
    is_checked = True
    _always_goes_on = False  # whether a pass is known to begin where the last one stopped

    def __init__(self, loader: object, name: str, shard: Shard, *, searched: bool = True) -> None:
        super().__init__(loader, name, shard)
        self.fast_forwards = isinstance(loader, ReadyBuiltDALI)
        self._root = loader if searched and not self.fast_forwards else None
        with random_state.fork_rng():  # here and below: a `state_dict` may draw
            self._attributes = Attributes(self._root)
        self._memory = Memory(self._root, name, self._attributes, lambda: start_workers(self.loader))
        # A library's state serves only inside a pass, and has to be unloaded before the next.
        self._has_library_state = bool(libraries.library_streams(self._root))
        self._is_library_loaded = self._has_warned = False
        self._order = Attributes(self._sharding, order_only=True)  # our sharding hides the sampler from the loader
        self._pass = PassStart(epoch=0, limit=None, start_rng=None, order={}, follows_whole_pass=False)
        self._holder = self.loader if has_callable_state(loader) else self.loader.dataset
        self._is_torchdata_stream = is_torchdata(loader) and not is_map_style(loader)
        is_watched = self._num_workers() and not is_map_style(loader) and not self.loader.persistent_workers
        self._draws = WorkerDraws(self.loader, any_generator=self._has_library_state) if is_watched else None
        self._watches_draws = not self._num_workers() and libraries.reads_again(self._root)
        self._first_drew = False  # the first batch of a pass draws from the global generators
        self._expects_no_draws = False  # in a pass that was resumed from its own state
        self._iterator: Iterator[object] | None = None
        # Filling a short last batch runs a data set to its end, and its state may then be the next epoch's.
        self._exhausted = False
        self._saw_end = False  # whether the pass was asked for a batch that it did not have
        self._stream: random_state.Stream | None = None  # keeps a batch read ahead off the global generators
        self._position = self._refetch = 0
        self._snapshots: dict[int, _Position] = {}
        self._restored = False
        self._elastic = self._elastic_of(loader)
        obstacle = self._elastic.obstacle()
        self.supports_resharding, self.resharding_obstacle = obstacle is None, obstacle or ""
        self._resplit: tuple[int, Tally] | None = None  # a batch's number in this pass, and the tally before it

    def start(self, epoch: int, limit: int | None) -> None:
        self._end_resumed_pass()
        with random_state.fork_rng():
            self._memory.begin_pass()
        was_whole = self._position > 0 and not self._is_inside_pass()
        rng, order = random_state.capture(), self._order.capture()
        self._pass = PassStart(epoch=epoch, limit=limit, start_rng=rng, order=order, follows_whole_pass=was_whole)
        self._position, self._stream, self._snapshots, self._resplit = 0, None, {}, None
        self._exhausted = self._saw_end = self._expects_no_draws = self._first_drew = False
        self._iterator = self._open()

    def __next__(self) -> object:
        try:
            batch = self._fetch()
        except StopIteration:
            self._saw_end = True
            self._exhausted |= self._position not in self._snapshots  # from a snapshot, a resume finds the end again
            raise
        finally:
            if self._draws:
                self._check_draws(self._draws)
        self._position += 1
        self._exhausted = self._holder is not self.loader and is_dataset_exhausted(self._iterator)
        return batch

    def state_dict(self, consumed: int, *, finished: bool = False) -> StatefulState:
        # After a pass that ended early, some loaders go on and others start again. Repeating its last fetch on resume
        # leaves either kind as the unbroken run left it.
        ended_early = finished and self._is_inside_pass()
        refetch = int(ended_early and self._position - 1 in self._snapshots and not self._always_goes_on)
        consumed = self._position if ended_early else consumed
        is_between_passes = finished or self._pass["start_rng"] is None
        missing: str | None = "it has no position before its first batch"
        own, stream = None, None
        if not self._has_library_state or (consumed and not finished):
            own, stream, missing = self._own_state(consumed - refetch)
        with random_state.fork_rng():
            attributes = self._attributes.capture() if missing or self._has_library_state else {}
        return {
            **self._pass,
            "loader": own,
            "stream_rng": stream,
            "refetch": refetch,
            "ended_early": ended_early,
            "exhausted": self._exhausted and consumed == self._position,
            "consumed": consumed,
            "layout": self._layout(),
            "missing": missing,
            "loss": None if finished else self._loss(),
            "num_workers": self._num_workers(),
            "attributes": attributes,
            "memory": self._memory.capture() if missing and is_between_passes else None,
            "tally": self._tally(consumed) if self.supports_resharding else None,
            "loader_at_end": self._own_state(consumed)[0] if self.supports_resharding and refetch and own else None,
        }

    def can_reshard_saved(self, was_supported: bool) -> bool:
        return True  # the state is the loader's own, whatever the saved run knew of it

    def reshard(self, states: list[StatefulState], *, finished: bool) -> StatefulState:
        state = super().reshard(states, finished=finished)
        for key in ("loader", "loader_at_end"):
            if all(owns := [one.get(key) for one in states]):
                state = {**state, key: self._elastic.for_this_rank(owns, state[key])}
        if self.shard.rank >= len(states) and state["stream_rng"]:  # it must not repeat another rank's draws
            state = {**state, "stream_rng": random_state.Stream.branched(state["stream_rng"], self.shard.rank).state}
        return state

    def state_loss(self, state: StatefulState) -> str | None:
        saved, present = state["layout"], self._layout()
        if self._has_library_state and "num_workers" in state:  # a stream's order depends on it
            saved = {**saved, "num_workers": state["num_workers"]}
            present = {**present, "num_workers": self._num_workers()}
        if not self._is_split_anew(state):
            check_layout(self.name, saved, present, self._refusal())
        if "loss" not in state and self._has_library_state:
            return libraries.state_loss(self.loader)
        return None if state.get("missing") else state.get("loss")

    def origin(self, consumed: int) -> object:
        self._end_resumed_pass()
        # Asking a loader for its state before its first pass may start its workers. A new one has that state anyway.
        asks = self._pass["start_rng"] and has_restorable_state(self._root) and not is_torchdata(self._root)
        own = copy_of_state(self.loader) if asks else None
        return StatefulOrigin(loader=own, attributes=self._attributes.capture(), memory=self._memory.capture())

    def load_origin(self, origin: Any) -> None:
        self._restored = self._is_library_loaded = False
        if self._iterator is not None:  # its own state has been tried, and its workers are past the origin
            self.close()
        if origin["loader"] is not None:
            load_own_state(self.loader, origin["loader"])
        self._memory.restore(origin["memory"], origin["attributes"])

    def after_fast_forward(self, state: StatefulState) -> None:
        self._pass["follows_whole_pass"] = state["follows_whole_pass"]
        if state["attributes"]:
            super().after_fast_forward(state)

    def load_state_dict(self, state: StatefulState, *, finished: bool) -> int:
        is_split_anew = self._is_split_anew(state)
        if not (is_split_anew or (finished and state.get("memory"))):  # the latter does not use the loader's state
            check_layout(self.name, state["layout"], self._layout(), self._refusal())
        if not finished and (missing := state.get("missing")):
            raise UnusableState(missing)
        self._resplit = None
        if is_split_anew and finished:
            state = self._between_passes_split_anew(state)
        elif not finished and self.supports_resharding and (is_split_anew or self._saved_tally(state)["is_resplit"]):
            state = self._inside_pass_split_anew(state, is_split_anew)
        self._pass = PassStart(**{key: state[key] for key in PassStart.__annotations__})  # type: ignore[typeddict-item,literal-required]
        self._position, self._refetch, self._snapshots = state["consumed"], state["refetch"], {}
        self._exhausted, ended_early = state["exhausted"], state["ended_early"]
        self._saw_end = finished and not ended_early
        if state.get("memory"):
            self.load_origin(state)
            return self._position
        was_watched = self._draws is not None and "loss" in state
        self._expects_no_draws = was_watched and not finished and not state["loss"]
        if self._num_workers() and not was_watched and (not finished or self.loader.persistent_workers):
            warn_resume(
                f"{self.name} resumes from its own state, which leaves out its workers' global generators. If its data "
                "set draws from those, keep a generator in the data set's state instead."
            )
        if self._has_library_state:
            self._is_library_loaded = True
            if "attributes" in state:  # such as an epoch that a hook has set
                self._attributes.restore(state["attributes"])
        self._order.restore(state["order"])
        self._holder.load_state_dict(copy.deepcopy(state["loader"]))
        self._stream = random_state.Stream(state["stream_rng"]) if state["stream_rng"] else None
        self._restored = True
        # The state before a first fetch may still be that of the pass before, which a loader would then go on with.
        can_refetch = self._refetch and (self._position > 1 or state["follows_whole_pass"])
        if ended_early and not (can_refetch or self._exhausted or self._has_library_state or self._always_goes_on):
            warn_resume(
                f"{self.name} had batches left when the saved epoch ended. The resume is exact if its passes always go "
                "on from where the last one stopped; if each starts anew, the next epoch may differ from the saved "
                "run's."
            )
        self._snapshots = {self._position - self._refetch: (_frozen(state["loader"]), state["stream_rng"])}
        return self._position

    def close(self) -> None:
        if self._iterator is not None and self._position not in self._snapshots:
            self._snapshots[self._position] = self._isolated_snapshot()
        stop_iterator(self._iterator)
        self._iterator = None
        if self._draws:
            self._draws.unwatch()
        super().close()

    def _elastic_of(self, loader: object) -> Elastic:
        return elastic_for(loader, self.name, self.shard.count)

    def _refusal(self) -> str:
        reason = self.resharding_obstacle or "its workers may change only with the ranks or the batch size"
        return f"Its own state cannot be split anew: {reason}."

    def _is_split_anew(self, state: StatefulState) -> bool:
        if not self.supports_resharding:
            return False
        step = (state.get("tally") or {"step": self._elastic.step})["step"]
        return (state["layout"], step) != (self._layout(), self._elastic.step)

    def _tally(self, consumed: int) -> Tally:
        step = self._elastic.step
        if self._resplit is None:
            return Tally(step=step, samples=consumed * (step or 0), size=self._elastic.size(), is_resplit=False)
        first, tally = self._resplit
        return {**tally, "samples": tally["samples"] + (consumed - first) * (step or 0)}

    def _saved_tally(self, state: StatefulState) -> Tally:
        if tally := state.get("tally"):
            return tally
        layout = state["layout"]
        rows, ranks = layout.get("batch_size"), layout["ranks"]
        step = rows * ranks if rows and ranks else None
        return Tally(step=step, samples=state["consumed"] * (step or 0), size=None, is_resplit=False)

    def _inside_pass_split_anew(self, state: StatefulState, just_now: bool) -> StatefulState:
        tally, consumed = self._saved_tally(state), state["consumed"]
        if just_now:
            consumed = self._elastic.batches_before(tally, consumed)
        self._resplit = consumed, {**tally, "step": self._elastic.step, "is_resplit": True}
        return {**state, "consumed": consumed, "loader": self._elastic.resplit_state(state["loader"], tally)}

    def _between_passes_split_anew(self, state: StatefulState) -> StatefulState:
        step = self._elastic.step
        if state.get("memory") or not state["refetch"] or (step and step == self._saved_tally(state)["step"]):
            return state
        # Fetching the last batch again would now take another number of samples.
        if state.get("loader_at_end") is None:
            raise ResumeError(f"{self.name} was saved with its state before a last batch. Keep the global batch.")
        return {**state, "loader": state["loader_at_end"], "refetch": 0}

    def _open(self) -> Iterator[object]:
        if self._draws:
            self._draws.watch()
        return start_workers(self.loader)

    def _check_draws(self, draws: WorkerDraws) -> None:
        draws.unwatch()  # only now, since a loader may start its workers at its first batch
        if self._expects_no_draws and draws.drew:
            self._expects_no_draws = False
            warn_resume(
                f"{self.name} resumed from its own state, and its workers now draw random numbers, as they had not "
                'before the save. Those may differ from the saved run\'s. Trainer(resume_data="replay") is exact.'
            )

    def _loss(self) -> str | None:
        loss = libraries.state_loss(self.loader) if self._has_library_state else None
        if not loss and self._watches_draws and self._has_drawn():
            return "what its transforms have drawn at random"
        return loss or ("what its workers have drawn at random" if self._draws and self._draws.drew else None)

    def _has_drawn(self) -> bool:
        if self._stream is None or self._pass["start_rng"] is None:
            return False
        unused = random_state.Stream.branched(self._pass["start_rng"], self._pass["epoch"])
        return self._first_drew or comparable(self._stream.state) != comparable(unused.state)

    def _fetch(self) -> object:
        if self._exhausted:
            raise StopIteration
        if self._restored:
            self._reopen()
        assert self._iterator is not None and self._pass["start_rng"] is not None
        if self._stream is None:
            with random_state.fork_rng():
                self._snapshot_if_needed()
            before = random_state.capture() if self._watches_draws else None
            batch = next(self._iterator)
            self._first_drew = before is not None and comparable(before) != comparable(random_state.capture())
            self._stream = random_state.Stream.branched(self._pass["start_rng"], self._pass["epoch"])
            return batch
        if self._is_torchdata_stream and self.loader.num_workers:  # none of the user's code runs here
            self._snapshot_if_needed()
            return next(self._iterator)
        with random_state.fork_rng():
            self._snapshot_if_needed()
            return self._stream.advance(self._iterator)

    def _reopen(self) -> None:
        with random_state.Stream(self._pass["start_rng"] or random_state.capture()):
            self._iterator = self._open()
            if self._refetch:
                with self._stream or random_state.fork_rng():
                    if next(self._iterator, _END) is _END and self._position == 1:  # that was the pass before
                        self._iterator = self._open()
                        next(self._iterator, None)
        self._restored = False

    def _end_resumed_pass(self) -> None:
        if self._restored:
            self._repeat_end_of_pass()
        if self._draws:
            self._draws.unwatch()
        if self._is_library_loaded:
            self._memory.forget_loaded_state()
            self._is_library_loaded = False

    def _repeat_end_of_pass(self) -> None:
        passes = self._sharding.shard_passes if self._sharding is not None else 0
        self._reopen()
        # torchdata skips lazily, so nothing has run the sampler yet, and the next epoch would repeat this order.
        if self._sharding is not None and self._sharding.shard_passes == passes:
            deque(islice(self._sharding, self._position), maxlen=0)

    def _snapshot_if_needed(self) -> None:
        """Keep the state from before this fetch if the batch may be read ahead, or is the last before a limit."""
        position, limit = self._position, self._pass["limit"]
        needed = limit is None or (limit == position + 1 and self._has_batches_after(limit))
        if needed and position not in self._snapshots:
            self._snapshots[position] = self._snapshot()
            self._snapshots.pop(position - 2, None)

    def _snapshot(self) -> _Position:
        try:
            own = _frozen(self._holder.state_dict())
        except Exception as error:  # stock Lightning might never have called it
            own = partial(_raise, error)
        return own, self._stream.state if self._stream else None

    def _own_state(self, position: int) -> tuple[object, random_state.RandomState | None, str | None]:
        """The loader's state, that of its random stream, and the reason if the first cannot be had."""
        own, stream = self._snapshots.get(position) or self._isolated_snapshot()
        try:
            return own(), stream, None
        except Exception as error:
            missing = f"the state of {type(self._holder).__name__} cannot be saved ({type(error).__name__}: {error})"
        if position and not self._has_warned:
            self._has_warned = True
            warn_resume(f"{self.name} will resume by fast-forward, because {missing}.")
        return None, stream, missing

    def _isolated_snapshot(self) -> _Position:
        with random_state.fork_rng():  # torchdata draws a seed if it has no iterator yet
            return self._snapshot()

    def _is_inside_pass(self) -> bool:
        return self._position > 0 and not self._saw_end and self._has_batches_after(self._position)

    def _has_batches_after(self, position: int) -> bool:
        length = length_of(self.loader)
        return length is None or position < length

    def _num_workers(self) -> int | None:
        return self.loader.num_workers if isinstance(self.loader, DataLoader) else None

    def _layout(self) -> Layout:
        sizes = {"batch_size": self.loader.batch_size} if isinstance(self.loader, DataLoader) else {}
        return {**sizes, "ranks": self.shard.count}


def _frozen(state: object) -> Callable[[], object]:
    """A copy that is cheap to take, since one may be taken for each batch and few are ever read. Call it to read it."""
    pickled = io.BytesIO()
    try:
        _BuiltinsPickler(pickled).dump(state)  # up to 20 times faster than `deepcopy`
    except pickle.PicklingError:
        return partial(_picklable, copy.deepcopy(state))
    return lambda: pickle.loads(pickled.getvalue())


def _picklable(state: object) -> object:
    pickle.dumps(state)  # or it would be the writing of the checkpoint that fails
    return state


def _raise(error: Exception) -> NoReturn:
    raise error


class _BuiltinsPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> NoReturn:
        raise pickle.PicklingError
