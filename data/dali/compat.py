"""Every private name of DALI's that Restrike uses."""

import functools
from collections.abc import Mapping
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


class BuiltIterator:
    """One of DALI's own iterators, and its settings."""

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator
        self.last_batch_policy: str = iterator._last_batch_policy.name
        self.resets_itself: bool = iterator._auto_reset == "yes"
        self.num_pipelines: int = iterator._num_gpus
        self.has_reader = named = bool(iterator._reader_name)  # the rest is known only with a `reader_name`
        self.samples: int = iterator._size_no_pad if named else 0
        self.num_shards: int = iterator._shards_num if named else 1
        self.shard_sizes: list[int] = iterator._shard_sizes_per_gpu_initial.tolist() if named else []
        self.pads_last_batch: bool = named and iterator._last_batch_padded
        self.sticks_to_shard: bool = named and iterator._is_stick_to_shard

    @property
    def shard_size(self) -> int:
        """Of the shard that its first pipeline reads in this epoch."""
        return self.shard_sizes[self.iterator._shards_id[0]]
