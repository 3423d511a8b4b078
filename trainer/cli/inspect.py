"""`restrike inspect`: where a checkpoint's run was, what the file holds, and whether it is intact."""

import argparse
import json
import re
from collections.abc import Iterator
from typing import Any

from restrike.checkpoints.store import Checkpoint, DamagedCheckpointError, StoredTensor, members
from restrike.cli.reading import migrated, open_checkpoint
from restrike.cli.text import printable
from restrike.compat.serialization import SAFE_MODULES
from restrike.state.registry import describe
from restrike.state.schema import FORMAT, KEY

DAMAGED = 1  # the exit status
_MOST_ROWS = 12  # of one kind
_WIDTH = 160
_HARMLESS = ("builtins.bytearray", "builtins.complex")  # `weights_only=True` accepts these beside torch's own names
JsonObject = dict[str, Any]


def run(options: argparse.Namespace) -> int:
    summary = _summarize(options.checkpoint)
    if options.json:
        print(json.dumps(summary, indent=2, default=repr))
    else:
        for label, text in _rows(summary):
            print(f"{printable(label):<10} {printable(text, None if label in ('file', 'integrity') else _WIDTH)}")
    return DAMAGED if summary["integrity"] == "damaged" else 0


def _summarize(path: str) -> JsonObject:
    try:
        with open_checkpoint(path) as contents:
            checkpoint = contents.checkpoint
    except DamagedCheckpointError as error:
        return {"path": path, "integrity": "damaged", "problem": str(error)}
    kind = _kind(checkpoint)
    ranks = _at(migrated(checkpoint, path), KEY, "ranks") if kind == "restrike" else None
    by_rank = [list(describe(_at(rank, "components") or {})) for rank in ranks or []]
    first = dict(by_rank[0] if by_rank else [])
    others = {name: value for name, value in first.items() if name not in ("stage", "plugin", "sources", "setup")}
    foreign = [name for name in contents.classes if name.rpartition(".")[0] not in SAFE_MODULES]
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
        "setup": first.get("setup"),
        "bytes": contents.size,
        "parts": {str(name): _size(part) for name, part in checkpoint.items()},
        "objects": [name for name in foreign if name not in _HARMLESS],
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


def _at(value: object, *keys: str) -> Any:
    for key in keys:
        value = (members(value) or {}).get(key)
    return value


def _rows(summary: JsonObject) -> Iterator[tuple[str, str]]:
    yield "file", summary["path"]
    if summary["integrity"] == "damaged":
        yield "integrity", f"DAMAGED: {summary['problem']}"
        return
    yield "integrity", "intact" if summary["integrity"] == "intact" else "unknown: it was saved without checksums"
    yield "kind", _kind_text(summary)
    for label in ("epoch", "step", "stage", "run"):
        if summary[label] is not None:
            yield label, summary[label]
    if layout := summary["layout"]:
        yield "layout", f"{layout['ranks']} rank(s), {layout['plugin']}"
    yield from _some("data", [_position(source) for source in summary["sources"] if source["rank"] == 0])
    if setup := summary["setup"]:
        yield from _some("set-up", _main_settings(setup["settings"]))
        yield from _some("changed", setup["changes"])
    yield from summary.get("components", {}).items()
    yield "size", _byte_size(summary["bytes"])
    parts = sorted(summary["parts"].items(), key=lambda part: -part[1]["bytes"])
    rows = [
        f"{_byte_size(part['bytes']):>9}  {name}, {part['tensors']} tensor(s)"
        for name, part in parts
        if part["tensors"]
    ]
    yield from _some("", rows)
    yield from _some("objects", [f"{name} (may load only with weights_only=False)" for name in summary["objects"]])


def _kind_text(summary: JsonObject) -> str:
    lightning = f"Lightning {summary['lightning_version']}"
    return {
        "restrike": f"Restrike, format {summary['format']}, on {lightning}",
        "newer restrike": f"Restrike, format {summary['format']}: upgrade Restrike to read its position, or to resume",
        "lightning": f"stock {lightning}: it resumes, but holds no data position or random state",
        "weights only": f"weights only, from {lightning}: training cannot resume from it",
        "other": "saved by torch, but not by a Trainer",
    }[summary["kind"]]


def _main_settings(settings: dict[str, str]) -> list[str]:
    """The classes and the rates first, then the hyperparameters."""
    patterns = (r"module|datamodule|(optimizer|scheduler)\d+(\.lr)?", r"(datamodule\.)?hparams\..*")
    return [f"{name} = {text}" for one in patterns for name, text in settings.items() if re.fullmatch(one, name)]


def _position(source: JsonObject) -> str:
    name, size = f"{source['split']}[{source['number']}]", source["size"]
    if source["split"] == "val":
        return f"{name}: {'unknown length' if size is None else f'{size} samples'}, read from the start each time"
    details = [f"epoch {source['epoch']}", f"{source['batches']} batches taken"]
    if source["samples"] is not None:
        details.append(f"{source['samples']} of {size} samples")
    return f"{name}: {source['kind']}, {', '.join(details)}"


def _some(label: str, rows: list[str]) -> Iterator[tuple[str, str]]:
    more = [f"and {len(rows) - _MOST_ROWS} more; --json lists all"] if len(rows) > _MOST_ROWS else []
    for number, row in enumerate(rows[:_MOST_ROWS] + more):
        yield "" if number else label, row


def _byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
