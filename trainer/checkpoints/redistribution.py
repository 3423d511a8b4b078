"""One rank's state, out of a checkpoint that another number of ranks saved."""

import functools
from typing import Any

import torch

from restrike.checkpoints.metrics import merge_metrics
from restrike.compat.lightning import pl
from restrike.data.sources import random_state


def redistributed(saved: list[dict[str, Any]], trainer: pl.Trainer) -> dict[str, Any]:
    """Partial sums are dealt out so that each is held by exactly one rank. Gradients keep their mean over ranks."""
    rank, ranks = trainer.global_rank, trainer.world_size
    state, inherited = saved[rank % len(saved)], saved[rank::ranks]
    points = {
        key: state[key] and _point(state[key], [one[key] for one in inherited], trainer) for key in ("point", "cut")
    }
    names = dict.fromkeys(name for one in saved for name in one["gradients"])
    sums = {
        name: functools.reduce(torch.add, [g[name] for one in saved if name in (g := one["gradients"])])
        for name in names
    }
    gradients = {name: total / len(saved) for name, total in sums.items()}
    return {**state, **points, "gradients": gradients, "monitors": {}}


def _point(point: dict[str, Any], inherited: list[dict[str, Any]], trainer: pl.Trainer) -> dict[str, Any]:
    results = {
        stage: {
            key: _entry(entry, [one["logs"]["results"][stage].get(key) for one in inherited])
            for key, entry in entries.items()
        }
        for stage, entries in point["logs"]["results"].items()
    }
    random = point["random"]
    if not inherited:  # a new rank must not repeat the draws of the one that it is modelled on
        host = random_state.Stream.branched(random["host"], trainer.global_rank).state
        random = {**random, "host": host, "device": None}
    outputs = {
        name: {**own, "items": [item for one in inherited for item in one["epoch_outputs"].get(name, own)["items"]]}
        for name, own in point["epoch_outputs"].items()
    }
    metrics = merge_metrics(trainer, [one["metrics"] for one in inherited])
    return {
        **point,
        "random": random,
        "metrics": metrics,
        "epoch_outputs": outputs,
        "logs": {**point["logs"], "results": results},
    }


def _entry(entry: dict[str, Any], inherited: list[dict[str, Any] | None]) -> dict[str, Any]:
    parts = [part for part in inherited if part is not None and part["total"] is not None]
    combine = {"max": torch.maximum, "min": torch.minimum}.get(entry["meta"]["reduction"], torch.add)
    total = functools.reduce(combine, [part["total"] for part in parts]) if parts else None
    return {**entry, "total": total, "weight": sum(part["weight"] for part in parts)}
