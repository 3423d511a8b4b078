"""The facts about one checkpoint, as plain values."""

from collections.abc import Iterator
from typing import Any

from restrike.checkpoints.contents import StoredTensor, members
from restrike.checkpoints.discovery import KEY
from restrike.checkpoints.store import DamagedCheckpointError
from restrike.cli.reading import open_checkpoint
from restrike.compat.serialization import SAFE_MODULES
from restrike.state.schema import FORMAT

# What `torch.load(weights_only=True)` accepts beside torch's own names.
_HARMLESS = ("builtins.bytearray", "builtins.complex")


def summarize(path: str) -> dict[str, Any]:
    try:
        with open_checkpoint(path) as contents:
            checkpoint = contents.checkpoint
    except DamagedCheckpointError as error:
        return {"path": path, "integrity": "damaged", "problem": str(error)}
    kind = _kind(checkpoint)
    ranks = _at(checkpoint, KEY, "ranks") if kind == "restrike" else None
    return {
        "path": path,
        "integrity": "intact" if contents.has_checksums else "unchecked",
        "kind": kind,
        "format": _at(checkpoint, KEY, "format"),
        "lightning_version": checkpoint.get("pytorch-lightning_version"),
        "run": _at(checkpoint, KEY, "run"),
        "epoch": checkpoint.get("epoch"),
        "step": checkpoint.get("global_step"),
        "stage": _at(ranks, 0, "point", "stage"),
        "layout": {"ranks": len(ranks), "plugin": _at(ranks, 0, "plugin", "kind")} if ranks else None,
        "sources": [source for rank, state in enumerate(ranks or []) for source in _sources(rank, state)],
        "bytes": contents.size,
        "parts": {str(name): _size(part) for name, part in checkpoint.items()},
        "objects": [name for name in contents.classes if not _is_harmless(name)],
    }


def _kind(checkpoint: dict[Any, Any]) -> str:
    if isinstance(number := _at(checkpoint, KEY, "format"), int):
        return "restrike" if number <= FORMAT else "newer restrike"
    if "pytorch-lightning_version" not in checkpoint:
        return "other"
    return "lightning" if "optimizer_states" in checkpoint else "weights only"


def _sources(rank: int, state: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for split in ("train", "val"):
        feed = _at(state, "point", split, "feed")
        for number, source in enumerate(_at(feed, "sources") or []):
            own = source["state"]
            if split == "val" and not feed["fetched"] and _at(own, "fingerprint") is None:
                continue  # how a data module says that it has no validation
            yield {
                "rank": rank,
                "split": split,
                "number": number,
                "kind": source["kind"],
                "epoch": _first(_at(own, "epoch"), feed["epoch"]),
                "batches": source["taken"],
                "samples": _first(_at(own, "samples"), _at(own, "order", "samples")),
                "size": _first(_at(own, "fingerprint", "samples"), _at(own, "iterator", "fingerprint", "samples")),
            }


def _size(part: Any) -> dict[str, int]:
    """Tensors that share memory are counted, but their bytes only once."""
    tensors, storages, seen, waiting = 0, {}, set(), [part]
    while waiting:
        value = waiting.pop()
        if isinstance(value, StoredTensor):
            tensors += 1
            storages[value.storage.name] = value.storage.size
        elif id(value) not in seen and (inside := members(value)):
            seen.add(id(value))
            waiting.extend(inside.values())
    return {"tensors": tensors, "bytes": sum(storages.values())}


def _is_harmless(name: str) -> bool:
    return name.rpartition(".")[0] in SAFE_MODULES or name in _HARMLESS


def _at(value: Any, *keys: str | int) -> Any:
    for key in keys:
        value = (members(value) or {}).get(key)
    return value


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
