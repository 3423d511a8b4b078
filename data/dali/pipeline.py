"""The recipe for a stream of batches from a DALI graph."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from restrike.data import checks
from restrike.data.dali.iterator import DALIIterator


@dataclasses.dataclass(frozen=True, eq=False)
class DALIPipeline:
    """An immutable recipe around a `@pipeline_def` function. It goes wherever a `Pipeline` does.

        @pipeline_def
        def photos(shard_id=0, num_shards=1):
            files, labels = fn.readers.file(file_root="photos", shard_id=shard_id, num_shards=num_shards)
            return fn.resize(fn.decoders.image(files), size=(64, 64)), labels

        trainer.fit(model, DALIPipeline(photos, output_map=["image", "label"], batch_size=32))

    Args:
        graph: The function, not yet called. Bind any arguments of its own with `functools.partial`.
        output_map: A name for each of its outputs.
        reader_name: The reader whose samples make an epoch. It may be left out if the graph has only one.
        batch_size: Rows in the batch of one shard. It must be set by the time that an iterator is made.
        seed: Sets the order and the operators' randomness.
        num_threads: DALI's threads. None chooses.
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
        settle = functools.partial(object.__setattr__, self)
        settle("output_map", names)
        settle("ragged", _checked_ragged(self.ragged, names))
        settle("seed", checks.seed(self.seed))
        for name in ("batch_size", "num_threads", "size"):
            if (value := getattr(self, name)) is not None:
                settle(name, checks.whole_number(name, value, least=1))

    def replace(self, **changes: Any) -> "DALIPipeline":
        """A copy with some settings changed, such as `pipeline.replace(batch_size=128)`."""
        return dataclasses.replace(self, **changes)

    def iterator(
        self, output: str = "torch", shard_id: int = 0, num_shards: int = 1, device: Any = None, *, filler: bool = False
    ) -> DALIIterator:
        """As `Pipeline.iterator`. The graph is built when a length or a batch is first asked for."""
        return DALIIterator(self, output, shard_id, num_shards, device, filler=filler)

    def __iter__(self) -> DALIIterator:
        """The first epoch, as torch tensors."""
        return self.iterator()


def _check_graph(graph: Any) -> None:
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


def _checked_names(names: Any) -> tuple[str, ...]:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"output_map={names!r} is not a list of names. Pass one such as ['image', 'label'].")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"output_map={names!r} is empty or repeats a name. Name each of the graph's outputs once.")
    if "index" in names:
        raise ValueError("output_map has 'index', which every batch has already. Give that output another name.")
    return tuple(names)


def _checked_ragged(ragged: Any, names: tuple[str, ...]) -> dict[str, int | None]:
    if not isinstance(ragged, Mapping):
        raise TypeError(f"ragged={ragged!r} is not a dict. Pass one such as {{'boxes': 100, 'labels': None}}.")
    if unknown := [name for name in ragged if name not in names]:
        raise ValueError(f"ragged names {unknown}, which output_map lacks. Pick among {list(names)}.")
    return {
        name: None if length is None else checks.whole_number(f"ragged[{name!r}]", length, least=1)
        for name, length in ragged.items()
    }
