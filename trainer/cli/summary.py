"""What `inspect` shows about one checkpoint, as plain values."""

from typing import Any

from restrike.checkpoints.contents import StoredTensor, members
from restrike.checkpoints.store import Checkpoint, DamagedCheckpointError
from restrike.cli.reading import migrated, open_checkpoint
from restrike.compat.serialization import SAFE_MODULES
from restrike.state.registry import describe
from restrike.state.schema import FORMAT, KEY

# What `torch.load(weights_only=True)` accepts beside torch's own names.
_HARMLESS = ("builtins.bytearray", "builtins.complex")


def summarize(path: str) -> dict[str, Any]:
    try:
        with open_checkpoint(path) as contents:
            checkpoint = contents.checkpoint
    except DamagedCheckpointError as error:
        return {"path": path, "integrity": "damaged", "problem": str(error)}
    kind = _kind(checkpoint)
    ranks = _at(migrated(checkpoint, path), KEY, "ranks") if kind == "restrike" else None
    by_rank = [list(describe(_at(rank, "components") or {})) for rank in ranks or []]
    first = dict(by_rank[0] if by_rank else [])
    others = {name: value for name, value in first.items() if name not in ("stage", "plugin", "sources")}
    return {
        "path": path,
        "integrity": "intact" if contents.has_checksums else "unchecked",
        "kind": kind,
        "format": _at(checkpoint, KEY, "format"),
        "lightning_version": checkpoint.get("pytorch-lightning_version"),
        "run": _at(checkpoint, KEY, "run"),
        "epoch": checkpoint.get("epoch"),
        "step": checkpoint.get("global_step"),
        "stage": first.get("stage"),
        "layout": {"ranks": len(ranks), "plugin": first.get("plugin")} if ranks else None,
        "sources": [{"rank": rank, **source} for rank, pairs in enumerate(by_rank) for source in _sources(pairs)],
        "bytes": contents.size,
        "parts": {str(name): _size(part) for name, part in checkpoint.items()},
        "objects": [name for name in contents.classes if not _is_harmless(name)],
        **({"components": others} if others else {}),
    }


def _kind(checkpoint: Checkpoint) -> str:
    if isinstance(number := _at(checkpoint, KEY, "format"), int):
        return "restrike" if number <= FORMAT else "newer restrike"
    if "pytorch-lightning_version" not in checkpoint:
        return "other"
    return "lightning" if "optimizer_states" in checkpoint else "weights only"


def _sources(described: list[tuple[str, Any]]) -> list[dict[str, object]]:
    return [source for name, sources in described if name == "sources" for source in sources]


def _size(part: object) -> dict[str, int]:
    """Tensors that share memory are counted, but their bytes only once."""
    tensors, storages, seen, waiting = 0, {}, set(), [part]
    while waiting:
        value = waiting.pop()
        if isinstance(value, StoredTensor):
            tensors += 1
            storages[value.storage.path, value.storage.name] = value.storage.size
        elif id(value) not in seen and (inside := members(value)):
            seen.add(id(value))
            waiting.extend(inside.values())
    return {"tensors": tensors, "bytes": sum(storages.values())}


def _is_harmless(name: str) -> bool:
    return name.rpartition(".")[0] in SAFE_MODULES or name in _HARMLESS


def _at(value: object, *keys: str) -> Any:
    for key in keys:
        value = (members(value) or {}).get(key)
    return value
