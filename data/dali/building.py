"""Builds the user's graph for one shard, and finds out what it reads."""

import hashlib
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from restrike.data.dali import compat
from restrike.data.dali.epochs import Epochs
from restrike.data.fingerprint import Fingerprint, listing_digest
from restrike.data.threads import default_threads
from restrike.data.types import Layout

if TYPE_CHECKING:
    from nvidia.dali import Pipeline
    from nvidia.dali.data_node import DataNode

_ORDER_ARGUMENTS = ("random_shuffle", "shuffle_after_epoch", "stick_to_shard", "initial_fill")


@dataclass(frozen=True, kw_only=True)
class GraphInfo:
    """What is known only once the graph is built."""

    epochs: Epochs
    ragged: dict[str, int | None]
    unrestorable: list[str]  # the external sources that DALI cannot restore
    layout: dict[str, object]  # the settings that a resume must keep
    fingerprint: Fingerprint


class Graph:
    """A DALI pipeline that is defined but not yet built."""

    def __init__(self, pipe: "Pipeline") -> None:
        self.pipe, self.outputs, self._operators = pipe, compat.outputs_of(pipe), compat.operators_of(pipe)
        self._readers = {op.name: op for op in self._operators if op.takes("pad_last_batch")}.values()

    def align_epochs(self, order_seed: int, reseed: Callable[[int], int]) -> None:
        """Makes each reader pad its epoch to whole batches. Otherwise a batch holds the end of one and the next.

        A reader's own seeds go through `reseed`, or a graph that is built anew would repeat its first epoch.
        """
        for op in self._readers:
            arguments = {**op.arguments, "pad_last_batch": True}
            for name in ("seed", "shuffle_after_epoch_seed"):
                if arguments.get(name, -1) >= 0:
                    arguments[name] = reseed(int(arguments[name]))
            if arguments.get("shuffle_after_epoch") and op.takes("shuffle_after_epoch_seed"):
                arguments.setdefault("shuffle_after_epoch_seed", order_seed)  # by default it ignores every seed
            op.set_arguments(arguments)

    def annotations(self) -> list[int]:
        """The outputs that come from a COCO reader's boxes, labels or masks, going by each operator's first input."""
        return [place for place, node in enumerate(self.outputs) if hasattr(node, "source") and _is_annotation(node)]

    def unrestorable_sources(self) -> list[str]:
        """DALI can restore an external source only if that is a function of the position that DALI passes it."""
        external = [(op.name, *op.external_source()) for op in self._operators if op.kind == "ExternalSource"]
        return [
            f"external_source {name!r} ({getattr(source, '__name__', type(source).__name__)})"
            for name, source, restorable in external
            if not restorable
        ]

    def outline(self) -> dict[str, str]:
        readers = [op.arguments for op in self._readers]
        order = [f"{name}={each[name]}" for each in readers for name in _ORDER_ARGUMENTS if each.get(name)]
        return {
            "the graph": ", ".join(op.kind.replace("__", ".") for op in self._operators),
            "the reader's order": ", ".join(order) or "sequential",
        }

    def listing(self) -> str:
        return listing_digest(map(_listing, self._readers))


@dataclass(frozen=True, kw_only=True)
class GraphBuilder:
    """Takes the settings of a `DALIPipeline` and of its iterator."""

    graph: Callable[..., "Pipeline"]
    output_map: Sequence[str]
    reader_name: str | None
    batch_size: int
    seed: int
    num_threads: int | None
    last_batch: str
    ragged: Mapping[str, int | None]
    size: int | None
    shard_id: int
    num_shards: int
    device: object
    filler: bool

    def build(self, first_epoch: int, checkpoint: bytes | None) -> "Pipeline":
        """A DALI pipeline whose randomness is a function of the seed, the shard, and the epoch that it starts with."""
        return _built(self._define(first_epoch, checkpoint).pipe)

    def build_and_inspect(self, first_epoch: int) -> tuple["Pipeline", GraphInfo]:
        graph = self._define(first_epoch, None)
        if len(graph.outputs) != len(self.output_map):
            raise ValueError(
                f"output_map={list(self.output_map)} has {len(self.output_map)} name(s), and the graph has "
                f"{len(graph.outputs)} output(s). Name each output once."
            )
        epochs = self._epochs(_built(graph.pipe))
        ragged = {**{self.output_map[place]: None for place in graph.annotations()}, **self.ragged}
        if isinstance(self.device, Layout) and self.num_shards > 1 and None in ragged.values():
            raise ValueError(
                f"Each process would pad {list(ragged)} to another length, and a global array has one shape. "
                "Give each its length in ragged={name: length}."
            )
        layout = {name: getattr(self, name) for name in ("num_shards", "shard_id", "batch_size", "last_batch", "seed")}
        return graph.pipe, GraphInfo(
            epochs=epochs,
            ragged=ragged,
            unrestorable=graph.unrestorable_sources(),
            layout=layout | graph.outline(),
            fingerprint={"samples": epochs.size, "files": graph.listing()},
        )

    def _define(self, first_epoch: int, checkpoint: bytes | None) -> Graph:
        # The order must be the same on every shard, or shards would overlap. Augmentation should not be.
        order_seed = self.seed % 2**31 if first_epoch == 0 else _mixed(self.seed, first_epoch)
        settings = {
            "batch_size": self.batch_size,
            "num_threads": self.num_threads or default_threads(self.num_shards),
            "device_id": _device_id(self.device),
            "seed": order_seed + self.shard_id,
        }
        pipe = self.graph(**settings, **self._sharding(), enable_checkpointing=True, checkpoint=checkpoint)
        if not compat.outputs_of(pipe):
            raise TypeError(f"graph returned a {type(pipe).__name__} with no outputs. Pass a @pipeline_def function.")
        graph = Graph(pipe)
        compat.apply_settings(pipe, settings)
        graph.align_epochs(order_seed, lambda seed: _mixed(seed, first_epoch) if first_epoch else seed)
        return graph

    def _sharding(self) -> dict[str, int]:
        graph = self.graph
        if isinstance(graph, partial):  # its keywords may be DALI's own settings, which the signature lacks
            graph = partial(graph.func, *graph.args)
        declared = inspect.signature(graph).parameters
        given = {name: getattr(self, name) for name in ("shard_id", "num_shards") if name in declared}
        if self.num_shards > 1 and len(given) < 2:
            raise ValueError(
                f"graph cannot be split into {self.num_shards} shards, so every rank would read the same samples. "
                "Give the function the parameters shard_id and num_shards, and pass them to its reader."
            )
        return given

    def _epochs(self, pipe: "Pipeline") -> Epochs:
        readers, size, rotates = pipe.reader_meta(), self.size, False
        for name, reader in readers.items():
            if (reader["shard_id"], reader["number_of_shards"]) != (self.shard_id, self.num_shards):
                raise ValueError(
                    f"The reader {name!r} reads shard {reader['shard_id']} of {reader['number_of_shards']}, and this "
                    f"is shard {self.shard_id} of {self.num_shards}. Give the function the parameters shard_id and "
                    "num_shards, and pass them to the reader."
                )
        if readers and size is not None:
            raise ValueError(f"size={size} is for a graph with no reader, and this has {list(readers)}. Leave it out.")
        if size is None:
            name = next(iter(readers)) if self.reader_name is None and len(readers) == 1 else self.reader_name
            if name not in readers:
                no_reader = "It has none: pass size=, the samples in an epoch."
                cure = f"Pass one of {list(readers)}." if readers else no_reader
                raise ValueError(f"reader_name={self.reader_name!r} names no reader of the graph. {cure}")
            size, rotates = readers[name]["epoch_size"], not readers[name]["stick_to_shard"]
        return Epochs(
            size=size,
            batch_size=self.batch_size,
            last_batch=self.last_batch,
            shard_id=self.shard_id,
            num_shards=self.num_shards,
            rotates=rotates,
            filler=self.filler,
        )


def _built(pipe: "Pipeline") -> "Pipeline":
    with warnings.catch_warnings():
        # We name such a source ourselves, and DALI's advice, to adjust it by hand, does not apply.
        warnings.filterwarnings("ignore", "Checkpointing enabled in a pipeline with external source")
        pipe.build()
    return pipe


def _mixed(seed: int, epoch: int) -> int:
    return int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0]) % 2**31


def _device_id(device: Any) -> int | None:
    """With None DALI takes the current GPU if the graph needs one, and otherwise none."""
    if getattr(device, "platform", None) == "gpu":
        return int(device.local_hardware_id)
    kind, _, number = str(device).partition(":")
    return int(number) if kind == "cuda" and number else None


def _is_annotation(node: "DataNode") -> bool:
    while node.source.spec.NumRegularInput():
        node = node.source.inputs[0]
    op = compat.Operator(node.source)
    return "COCO" in op.kind and 0 < node.index < len(node.source.outputs) - bool(op.arguments.get("image_ids"))


def _listing(reader: compat.Operator) -> list[object]:
    """What a reader will read, without where it lies, so that a moved folder is recognised."""
    arguments = reader.arguments
    if listing := arguments.get("annotations_file") or arguments.get("file_list"):
        return [_file_digest(listing)] if os.path.isfile(listing) else []
    if files := arguments.get("files"):
        return [*map(os.path.basename, files), *arguments.get("labels", ())]
    root = Path(arguments.get("file_root", os.devnull))
    if not root.is_dir():
        return []
    folders = sorted(entry.name for entry in os.scandir(root) if entry.is_dir())
    return [f"{folder}/{name}" for folder in folders for name in sorted(os.listdir(root / folder)) if name[0] != "."]


def _file_digest(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
