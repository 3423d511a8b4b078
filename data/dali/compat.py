"""Every private name of DALI's that Restrike uses."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nvidia.dali import Pipeline
    from nvidia.dali.data_node import DataNode

ITERATOR_BASE_CLASS = "nvidia.dali.plugin.base_iterator._DaliBaseIterator"
_SETTINGS = {"batch_size": "_max_batch_size", "num_threads": "_num_threads", "device_id": "_device_id", "seed": "_seed"}


class Operator:
    """One call of an operator in a graph that is defined but not yet built."""

    def __init__(self, instance: Any) -> None:
        self._instance = instance
        self.name: str = instance.name
        self.kind: str = getattr(instance._op, "schema_name", None) or type(instance._op).__name__

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that the user gave."""
        return {name: value for name, value in self._instance._op._init_args.items() if value is not None}

    def takes(self, argument: str) -> bool:
        return argument in self._instance._op.schema.GetArgumentNames()

    def set_arguments(self, arguments: Mapping[str, object]) -> None:
        """For a reader. Its spec refuses a second value for an argument, so the spec is made anew."""
        reader = self._instance._op
        make = functools.partial(reader.__class__, device=reader.device, **arguments)
        features = getattr(reader, "_features", None)  # a TFRecord reader keeps these apart from its other arguments
        spec = (make() if features is None else make(features=features)).spec.copy()
        if features is not None:
            spec.AddArg("feature_names", list(features))
            spec.AddArg("features", list(features.values()))
        spec.AddArg("preserve_name", True)
        for node in self._instance.outputs:
            spec.AddOutput(node.name, node.device)
        self._instance._spec = spec

    def external_source(self) -> tuple[object, bool]:
        """The user's `source`, and whether it is a function of the position that DALI passes it."""
        about = getattr(getattr(self._instance, "_group", None), "source_desc", None)
        return (None, False) if about is None else (about.source, about.kind.name == "CALLABLE" and about.has_inputs)


def outputs_of(pipe: object) -> list["DataNode"]:
    return list(getattr(pipe, "_graph_out", None) or ())


def operators_of(pipe: "Pipeline") -> list[Operator]:
    from nvidia.dali.pipeline import _collect_ops

    nodes = [node for node in outputs_of(pipe) if hasattr(node, "source")]
    return [Operator(instance) for instance in _collect_ops(nodes + pipe._sinks)]


def apply_settings(pipe: "Pipeline", settings: Mapping[str, int | None]) -> None:
    """DALI gives a setting to the graph's function, and not to the pipeline, if the function has such a parameter."""
    for name, value in settings.items():
        setattr(pipe, _SETTINGS[name], value)


def shut_down(pipe: "Pipeline") -> None:
    pipe._shutdown()  # its graph refers to itself, so it would otherwise wait for the garbage collector


@dataclass(frozen=True, kw_only=True)
class ReaderInfo:
    """What one of DALI's own iterators knows of the reader that its `reader_name` names."""

    samples: int
    num_shards: int
    shard_sizes: list[int]
    pads_last_batch: bool
    sticks_to_shard: bool


class BuiltIterator:
    """One of DALI's own iterators, and its settings."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator
        self.last_batch_policy: str = iterator._last_batch_policy.name
        self.resets_itself: bool = iterator._auto_reset == "yes"
        self.num_pipelines: int = iterator._num_gpus
        self.reader: ReaderInfo | None = None
        if iterator._reader_name:
            self.reader = ReaderInfo(
                samples=iterator._size_no_pad,
                num_shards=iterator._shards_num,
                shard_sizes=iterator._shard_sizes_per_gpu_initial.tolist(),
                pads_last_batch=iterator._last_batch_padded,
                sticks_to_shard=iterator._is_stick_to_shard,
            )

    @property
    def shard_size(self) -> int:
        """Of the shard that its first pipeline reads in this epoch."""
        return int(self.iterator._shard_sizes_per_gpu_initial[self.iterator._shards_id[0]])
