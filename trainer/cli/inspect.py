"""`restrike inspect`: where a checkpoint's run was, what the file holds, and whether it is intact."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from restrike.cli.text import byte_size, printable

DAMAGED = 1  # the exit status
_MOST_ROWS = 12  # of one kind
_WIDTH = 160
JsonObject = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a file or an fsspec URL; no code from it is run")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every rank's position")
    parser.epilog = "Exit status: 0 if the file is intact, 1 if it is damaged, 2 if it cannot be read."


def run(options: argparse.Namespace) -> int:
    from restrike.cli.summary import summarize

    summary = summarize(options.checkpoint)
    if options.json:
        print(json.dumps(summary, indent=2, default=repr))
    else:
        for label, text in _rows(summary):
            print(f"{printable(label):<10} {printable(text, None if label in ('file', 'integrity') else _WIDTH)}")
    return DAMAGED if summary["integrity"] == "damaged" else 0


def _rows(summary: JsonObject) -> Iterator[tuple[str, str]]:
    yield "file", summary["path"]
    if summary["integrity"] == "damaged":
        yield "integrity", f"DAMAGED: {summary['problem']}"
        return
    yield "integrity", "intact" if summary["integrity"] == "intact" else "unknown: it was saved without checksums"
    yield "kind", _kind(summary)
    for label in ("epoch", "step", "stage", "run"):
        if summary[label] is not None:
            yield label, summary[label]
    if layout := summary["layout"]:
        yield "layout", f"{layout['ranks']} rank(s), {layout['plugin']}"
    yield from _some("data", [_position(source) for source in summary["sources"] if source["rank"] == 0])
    yield from summary.get("components", {}).items()
    yield "size", byte_size(summary["bytes"])
    parts = sorted(summary["parts"].items(), key=lambda part: -part[1]["bytes"])
    rows = [
        f"{byte_size(part['bytes']):>9}  {name}, {part['tensors']} tensor(s)" for name, part in parts if part["tensors"]
    ]
    yield from _some("", rows)
    yield from _some("objects", [f"{name} (may load only with weights_only=False)" for name in summary["objects"]])


def _kind(summary: JsonObject) -> str:
    lightning = f"Lightning {summary['lightning_version']}"
    return {
        "restrike": f"Restrike, format {summary['format']}, on {lightning}",
        "newer restrike": f"Restrike, format {summary['format']}: upgrade Restrike to read its position, or to resume",
        "lightning": f"stock {lightning}: it resumes, but holds no data position or random state",
        "weights only": f"weights only, from {lightning}: training cannot resume from it",
        "other": "saved by torch, but not by a Trainer",
    }[summary["kind"]]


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
