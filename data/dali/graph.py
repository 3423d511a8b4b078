"""Looks into a DALI pipeline that is defined but not yet built, which takes DALI's private names."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from restrike.data.fingerprint import listing_digest

_SETTINGS = {"batch_size": "_max_batch_size", "num_threads": "_num_threads", "device_id": "_device_id", "seed": "_seed"}
_ORDER_ARGUMENTS = ("random_shuffle", "shuffle_after_epoch", "stick_to_shard", "initial_fill")


class Graph:
    def __init__(self, pipe: Any) -> None:
        from nvidia.dali.pipeline import _collect_ops

        self._pipe = pipe
        self.outputs = list(pipe._graph_out)
        self._operators = _collect_ops([node for node in self.outputs if hasattr(node, "source")] + pipe._sinks)
        self.readers = {op.name: op for op in self._operators if _takes(op, "pad_last_batch")}

    def insist_on(self, settings: dict[str, Any]) -> None:
        """DALI gives a setting to the function, and not to the pipeline, if the function has such a parameter."""
        for name, value in settings.items():
            setattr(self._pipe, _SETTINGS[name], value)

    def align_epochs(self, order_seed: int, reseed: Callable[[int], int]) -> None:
        """Makes each reader pad its epoch to whole batches. Otherwise a batch holds the end of one and the next.

        A reader's own seeds go through `reseed`, or a graph that is built anew would repeat its first epoch.
        """
        for op in self.readers.values():
            arguments = {**_arguments(op), "pad_last_batch": True}
            for name in ("seed", "shuffle_after_epoch_seed"):
                if arguments.get(name, -1) >= 0:
                    arguments[name] = reseed(int(arguments[name]))
            if arguments.get("shuffle_after_epoch") and _takes(op, "shuffle_after_epoch_seed"):
                arguments.setdefault("shuffle_after_epoch_seed", order_seed)  # by default it ignores every seed
            spec = _spec_with(op, arguments)
            spec.AddArg("preserve_name", True)
            for node in op.outputs:
                spec.AddOutput(node.name, node.device)
            op._spec = spec

    def annotations(self) -> list[int]:
        """The outputs that come from a COCO reader's boxes, labels or masks, going by each operator's first input."""
        return [place for place, node in enumerate(self.outputs) if hasattr(node, "source") and _is_annotation(node)]

    def unrestorable_sources(self) -> list[str]:
        """DALI can restore an external source only if that is a function of the position that DALI passes it."""
        sources = []
        for op in self._operators:
            if _kind(op) != "ExternalSource":
                continue
            about = getattr(getattr(op, "_group", None), "source_desc", None)
            if about is None or about.kind.name != "CALLABLE" or not about.has_inputs:
                source = getattr(about, "source", None)
                sources.append(f"external_source {op.name!r} ({getattr(source, '__name__', type(source).__name__)})")
        return sources

    def outline(self) -> dict[str, str]:
        readers = [_arguments(op) for op in self.readers.values()]
        order = [f"{name}={each[name]}" for each in readers for name in _ORDER_ARGUMENTS if each.get(name)]
        return {
            "the graph": ", ".join(_kind(op).replace("__", ".") for op in self._operators),
            "the reader's order": ", ".join(order) or "sequential",
        }

    def listing(self) -> str:
        return listing_digest(_listing(_arguments(op)) for op in self.readers.values())


def _kind(op: Any) -> str:
    return getattr(op._op, "schema_name", None) or type(op._op).__name__


def _takes(op: Any, argument: str) -> bool:
    return argument in op._op.schema.GetArgumentNames()


def _arguments(op: Any) -> dict[str, Any]:
    return {name: value for name, value in op._op._init_args.items() if value is not None}


def _spec_with(op: Any, arguments: dict[str, Any]) -> Any:
    """A spec refuses a second value for an argument, so it is made anew."""
    reader_class: Callable[..., Any] = type(op._op)
    make = functools.partial(reader_class, device=op._op.device, **arguments)
    features = getattr(op._op, "_features", None)  # a TFRecord reader keeps these apart from its other arguments
    if features is None:
        return make().spec.copy()
    spec = make(features=features).spec.copy()
    spec.AddArg("feature_names", list(features))
    spec.AddArg("features", list(features.values()))
    return spec


def _is_annotation(node: Any) -> bool:
    while node.source.spec.NumRegularInput():
        node = node.source.inputs[0]
    op = node.source
    if "COCO" not in _kind(op):
        return False
    return 0 < node.index < len(op.outputs) - bool(_arguments(op).get("image_ids"))


def _listing(arguments: dict[str, Any]) -> list[Any]:
    """What a reader will read, without where it lies, so that a moved folder is recognised."""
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
