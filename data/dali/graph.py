"""Inspects and adjusts a DALI pipeline that is defined but not yet built."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from restrike.data.dali.compat import Operator, operators_of, outputs_of
from restrike.data.fingerprint import listing_digest

if TYPE_CHECKING:
    from nvidia.dali import Pipeline
    from nvidia.dali.data_node import DataNode

_ORDER_ARGUMENTS = ("random_shuffle", "shuffle_after_epoch", "stick_to_shard", "initial_fill")


class Graph:
    def __init__(self, pipe: "Pipeline") -> None:
        self.pipe, self.outputs, self._operators = pipe, outputs_of(pipe), operators_of(pipe)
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


def _is_annotation(node: "DataNode") -> bool:
    while node.source.spec.NumRegularInput():
        node = node.source.inputs[0]
    op = Operator(node.source)
    return "COCO" in op.kind and 0 < node.index < len(node.source.outputs) - bool(op.arguments.get("image_ids"))


def _listing(reader: Operator) -> list[object]:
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
