"""The recipe for a stream of batches from a DALI graph, and the iterator that holds a position in it."""

import base64
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from restrike.data import checks
from restrike.data.dali.batches import Samples, as_batch
from restrike.data.dali.building import GraphBuilder, GraphInfo
from restrike.data.dali.compat import shut_down
from restrike.data.errors import refusal, refuse_changes
from restrike.data.fingerprint import describe_change
from restrike.data.outputs import check_output
from restrike.data.types import Batch

if TYPE_CHECKING:
    from nvidia.dali import Pipeline

_STATE_FORMAT = 1
_STATE_KEYS = ("format", "first_epoch", "epoch", "batches", "dali", "layout", "fingerprint")


@dataclasses.dataclass(frozen=True, eq=False)
class DALIPipeline:
    """An immutable recipe around a `@pipeline_def` function. It goes wherever a `Pipeline` does.

        @pipeline_def
        def photos(shard_id=0, num_shards=1):
            files, labels = fn.readers.file(file_root="photos", shard_id=shard_id, num_shards=num_shards)
            return fn.resize(fn.decoders.image(files), size=(64, 64)), labels

        trainer.fit(model, DALIPipeline(photos, output_map=["image", "label"], batch_size=32))

    Args:
        graph: The function, not yet called. Bind its own arguments, or a setting of DALI's, with `functools.partial`.
        output_map: A name for each of its outputs.
        reader_name: The reader whose samples make an epoch. It may be left out if the graph has only one.
        batch_size: Rows in the batch of one shard. It must be set by the time that an iterator is made.
        seed: Sets the order and the operators' randomness. Shard `r` gets `seed + r`, and an operator's own seed wins.
        num_threads: DALI's threads. By default, this rank's share of the cores.
        last_batch: What becomes of an incomplete last step: "partial", "drop" or "fill".
        ragged: Outputs whose first axis varies, each with the length to pad it to, or None for the batch's longest.
        size: The samples in an epoch, over all shards, for a graph that has no reader.
    """

    graph: Callable[..., Any]
    output_map: Sequence[str]
    _: dataclasses.KW_ONLY
    reader_name: str | None = None
    batch_size: int | None = None
    seed: int = 0
    num_threads: int | None = None
    last_batch: str = "partial"
    ragged: Mapping[str, int | None] = dataclasses.field(default_factory=dict)
    size: int | None = None

    def __post_init__(self) -> None:
        _check_graph(self.graph)
        checks.last_batch(self.last_batch)
        if self.reader_name is not None and self.size is not None:
            raise ValueError("reader_name= and size= both set the length of an epoch. Pass only one of them.")
        names = _checked_names(self.output_map)
        set_field = functools.partial(object.__setattr__, self)
        set_field("output_map", names)
        set_field("ragged", _checked_ragged(self.ragged, names))
        set_field("seed", checks.seed(self.seed))
        for name in ("batch_size", "num_threads", "size"):
            if (value := getattr(self, name)) is not None:
                set_field(name, checks.whole_number(name, value, least=1))

    def replace(self, **changes: Any) -> "DALIPipeline":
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
    ) -> "DALIIterator":
        """As `Pipeline.iterator`. The graph is built when a length or a batch is first asked for."""
        return DALIIterator(self, output, shard_id, num_shards, device, filler=filler)

    def __iter__(self) -> "DALIIterator":
        """The first epoch, as torch tensors."""
        return self.iterator()


@dataclasses.dataclass(frozen=True)
class DALIPosition:
    first_epoch: int  # the one that the graph was built for
    epoch: int
    batches: int = 0
    checkpoint: bytes | None = None  # DALI's own; None before the first batch

    @property
    def reader_epoch(self) -> int:
        """As DALI's readers count, from when the graph was built."""
        return self.epoch - self.first_epoch


class DALIIterator(AbstractContextManager["DALIIterator"]):
    """Yields one shard's batches, with the epochs of a `PipelineIterator`. Made by `DALIPipeline.iterator`.

    For example:

        @pipeline_def
        def coins():
            return fn.random.coin_flip()

        with DALIPipeline(coins, ["side"], batch_size=4, size=8).iterator("numpy") as iterator:
            first = next(iterator)
            state = iterator.state_dict()

    Args:
        pipeline: The recipe.
        output: The kind of arrays: "torch", "numpy" or "jax".
        shard_id: This shard's number, from 0.
        num_shards: How many shards share the data.
        device: Where the batches go, or None.
        filler: Whether a shard with no rows in the last step yields one padded row, so that all take the same steps.
    """

    def __init__(
        self, pipeline: DALIPipeline, output: str, shard_id: int, num_shards: int, device: object, filler: bool
    ) -> None:
        if pipeline.batch_size is None:
            raise ValueError("This DALIPipeline has no batch_size. Pass one, or use pipeline.replace(batch_size=...).")
        check_output(output, device)
        self.pipeline, self.output, self.device, self.filler = pipeline, output, device, filler
        self.shard_id, self.num_shards = checks.shard(shard_id, num_shards)
        self.position = DALIPosition(0, 0)
        self._pipe: Pipeline | None = None

    @functools.cached_property
    def graph_info(self) -> GraphInfo:
        """The first use builds the graph."""
        self._pipe, info = self._builder().build_and_inspect(self.position.first_epoch)
        return info

    @property
    def epoch(self) -> int:
        return self.position.epoch

    @property
    def num_samples(self) -> int:
        """Samples in the data, over all shards."""
        return self.graph_info.epochs.size

    @property
    def remaining(self) -> int:
        """Batches that this shard still yields in this epoch."""
        return max(len(self) - self.position.batches, 0)

    def __len__(self) -> int:
        """Batches that this shard yields in the whole of this epoch."""
        return self.graph_info.epochs.length(self.position.reader_epoch)

    def __iter__(self) -> "DALIIterator":
        if self.position.batches and not self.remaining:
            self._roll_over()
        return self

    def __next__(self) -> Batch:
        if not self.remaining:
            self._roll_over()
            raise StopIteration
        position = self.position
        try:
            batch = self._batch(self._run(), self.graph_info.epochs.rows(position.reader_epoch, position.batches))
            checkpoint = self._opened().checkpoint()
        except BaseException:
            self.close()  # DALI has moved on and the position has not
            raise
        self.position = dataclasses.replace(position, batches=position.batches + 1, checkpoint=checkpoint)
        return batch

    def seek(self, epoch: int) -> None:
        """Builds the graph anew, as for a run that begins with `epoch`. DALI has no other way to move."""
        epoch = checks.whole_number("epoch", epoch, least=0)
        start = DALIPosition(first_epoch=epoch, epoch=epoch)
        if start != self.position:
            self.close()
            self.position = start

    def state_dict(self) -> dict[str, Any]:
        """This shard's position and the settings that it depends on, as plain values that JSON can hold."""
        return self.state_at(self.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves to a saved position. Only the number of threads may differ from the saved iterator's."""
        _check_format(state)
        info = self.graph_info
        data_change = describe_change(state["fingerprint"], info.fingerprint)
        opening = "DALI resumes only into the layout that it saved, but"
        refuse_changes(opening, state["layout"], info.layout, data_change)
        if info.unrestorable and state["dali"]:
            raise refusal(
                f"DALI cannot restore {', '.join(info.unrestorable)}. Make the source a function of the SampleInfo "
                "or BatchInfo that DALI passes it"
            )
        checkpoint = base64.b64decode(state["dali"]) if state["dali"] else None
        try:
            self._pipe = self._builder().build(state["first_epoch"], checkpoint)
        except RuntimeError as error:
            raise refusal(f"DALI refused its checkpoint: {error}\nUse the DALI that saved it") from error
        self.position = DALIPosition(state["first_epoch"], state["epoch"], state["batches"], checkpoint)

    def close(self) -> None:
        """Stops DALI's threads. The position is kept, and the next batch starts them again."""
        pipe, self._pipe = self._pipe, None
        if pipe is not None:
            shut_down(pipe)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_pipe": None}

    def take_over(self) -> "DALIIterator":
        """A copy that takes the built graph away from this iterator, since building another can cost seconds."""
        other = copy.copy(self)
        other._pipe, self._pipe = self._pipe, None
        return other

    def state_at(self, position: DALIPosition) -> dict[str, object]:
        """What `state_dict` gave at an earlier `position`."""
        return {
            "format": _STATE_FORMAT,
            "first_epoch": position.first_epoch,
            "epoch": position.epoch,
            "batches": position.batches,
            "dali": position.checkpoint and base64.b64encode(position.checkpoint).decode(),
            "layout": dict(self.graph_info.layout),
            "fingerprint": dict(self.graph_info.fingerprint),
        }

    def _builder(self) -> GraphBuilder:
        settings = {field.name: getattr(self.pipeline, field.name) for field in dataclasses.fields(DALIPipeline)}
        place = {name: getattr(self, name) for name in ("shard_id", "num_shards", "device", "filler")}
        return GraphBuilder(**settings, **place)

    def _opened(self) -> "Pipeline":
        if self._pipe is None:
            self._pipe = self._builder().build(self.position.first_epoch, self.position.checkpoint)
        return self._pipe

    def _run(self) -> Sequence[Samples]:
        pipe = self._opened()
        for _ in range(1 if self.position.batches else 2):
            try:
                return pipe.run()
            except StopIteration:
                pipe.reset()  # an external source signals an epoch's end only when asked for more
        raise ValueError(
            f"The graph's external source ended after {self.position.batches} of this shard's {len(self)} batches. "
            f"Check size={self.pipeline.size}, and pass last_batch='drop' if the source drops its last batch."
        )

    def _roll_over(self) -> None:
        position, checkpoint = self.position, self.position.checkpoint
        for _ in range(self.graph_info.epochs.produced - position.batches):  # dropped, or all padding
            try:
                self._opened().run()
            except StopIteration:
                break
            checkpoint = self._opened().checkpoint()
        self.position = DALIPosition(position.first_epoch, position.epoch + 1, 0, checkpoint)

    def _batch(self, outputs: Sequence[Samples], real: range) -> Batch:
        real = real[: len(outputs[0])]
        index = np.full(len(outputs[0]) if self.pipeline.last_batch == "fill" else max(len(real), 1), -1, np.int64)
        index[: len(real)] = real
        named = dict(zip(self.pipeline.output_map, outputs, strict=True))
        reused = not self._opened().exec_dynamic
        return as_batch(named, index, self.graph_info.ragged, output=self.output, device=self.device, reused=reused)


def _check_format(state: object) -> None:
    if not isinstance(state, Mapping) or any(key not in state for key in _STATE_KEYS):
        raise ValueError(f"state={state!r:.80} is no position in a DALIPipeline. Pass its iterator's state_dict().")
    if state["format"] > _STATE_FORMAT:
        raise ValueError(f"This state has format {state['format']}, from a newer Restrike. Upgrade Restrike.")


def _check_graph(graph: object) -> None:
    function = graph
    while isinstance(function, functools.partial):
        function = function.func
    if not callable(function):
        raise TypeError(
            f"graph is a {type(graph).__name__}. Pass the @pipeline_def function itself, without calling it; "
            "bind its arguments with functools.partial."
        )
    # @pipeline_def gives the function **kwargs, through which DALI's settings go.
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise TypeError(f"graph={graph!r} must be a @pipeline_def function. Decorate it with nvidia.dali.pipeline_def.")


def _checked_names(names: object) -> tuple[str, ...]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"output_map={names!r} is not a list of names. Pass one such as ['image', 'label'].")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"output_map={names!r} is empty or repeats a name. Name each of the graph's outputs once.")
    if "index" in names:
        raise ValueError("output_map has 'index', which every batch has already. Give that output another name.")
    return tuple(names)


def _checked_ragged(ragged: object, names: tuple[str, ...]) -> dict[str, int | None]:
    if not isinstance(ragged, Mapping):
        raise TypeError(f"ragged={ragged!r} is not a dict. Pass one such as {{'boxes': 100, 'labels': None}}.")
    if unknown := [name for name in ragged if name not in names]:
        raise ValueError(f"ragged names {unknown}, which output_map lacks. Pick among {list(names)}.")
    return {
        name: None if length is None else checks.whole_number(f"ragged[{name!r}]", length, least=1)
        for name, length in ragged.items()
    }
