"""Brings the state in an older checkpoint to the present format. No other module knows of older formats.

It only moves values between keys, so it also works on a file whose tensors were not loaded.
"""

from typing import Any

from restrike.data.errors import ResumeError
from restrike.state.schema import FORMAT, ComponentStates, RankState, RunState

Format1 = dict[str, Any]
_STATEFUL = "loader with its own state"
_STATEFUL_KEYS = {
    "own": "loader",
    "stream": "stream_rng",
    "origin": "start_rng",
    "redo": "refetch",
    "cut": "ended_early",
    "ran_out": "exhausted",
}


def migrate(saved: Format1, path: str) -> RunState:
    """`saved` is what the file at `path` holds under our key. It is left unchanged."""
    if saved["format"] > FORMAT:
        raise ResumeError(
            f"{path} has format {saved['format']}, from a newer Restrike; this one reads up to format {FORMAT}. "
            "Upgrade Restrike."
        )
    ranks = saved["ranks"]
    if saved["format"] == 1:  # format 3 only adds components and optional fields to format 2
        ranks = [_rank_from_1(rank, is_first=number == 0) for number, rank in enumerate(ranks)]
    return RunState(format=FORMAT, run=saved["run"], progress=saved["progress"], logs=saved["logs"], ranks=ranks)


def _rank_from_1(rank: Format1, *, is_first: bool) -> RankState:
    components = {
        **_snapshot_from_1(rank["point"], is_first=is_first),
        **({"batch_sizes": rank["found_batch_sizes"]} if is_first else {}),
        **{key: rank[key] for key in ("gradients", "monitors", "model_checkpoints", "plugin")},
        "stop_reasons": _stop_reasons_from_1(rank),
    }
    truncation = None
    if cut := rank["cut"]:
        # 0.1.0 did not save the stop reasons with the truncation.
        own = {"schedule": cut["schedule"], "stop_reasons": _stop_reasons_from_1({**rank, **cut})}
        truncation = {**_snapshot_from_1(cut, is_first=is_first), **own}
    return RankState(components=components, truncation=truncation)


def _stop_reasons_from_1(saved: Format1) -> dict[str, object]:
    return {key: saved[key] for key in ("stopped_by", "stop_is_pending")}


def _snapshot_from_1(point: Format1, *, is_first: bool) -> ComponentStates:
    end = point.get("validation")
    return {
        "progress": {
            "stage": point["stage"],
            "pending_hooks": point["untold"],
            "counters": point["counters"],
            "validation_end": end and {"hook": end["hook"], "pending_hooks": end["untold"], "outputs": end["outputs"]},
            "inside_step": point["inside_step"],
            "batch_is_open": point.get("batch_is_open", False),
            "uses_averaged_weights": point.get("averages_swapped_in", False),
            "after_training": point.get("after_training", False),
        },
        "start_hook_rng": point["hook_random_states"],
        "validation_counters": point["val"] and point["validation_memory"],
        "validation_clock": point["seconds_since_validation"],
        "modes": point["switches"],
        "metrics": point["metrics"],
        "epoch_outputs": point["epoch_outputs"],
        "logged_values": point["logs"],
        "rng": point["random"],
        "train_data": point["train"] and _loaders_from_1(point["train"]),
        "val_data": point["val"] and _loaders_from_1(point["val"]),
        **({"early_stopping": point["early_stopping"]} if "early_stopping" in point else {}),
        **({"log_files": point["history"]} if is_first else {}),
    }


def _loaders_from_1(loaders: Format1) -> dict[str, object]:
    fetcher, draws_differ = loaders["feed"], None
    sources = fetcher["sources"]
    if "revision" not in fetcher:  # saved by 0.1.0
        if len(sources) > 1 and any(source["kind"] == _STATEFUL for source in sources):
            draws_differ = "always"  # opening such a loader a second time undid what the others had drawn
        elif any(source["state"].get("has_workers") is False for source in sources):
            draws_differ = "without a length"  # it loaded a batch ahead to find the end of the epoch
    entries = [_source_from_1(source, fetcher["epoch"]) for source in sources]
    fetcher = {**{key: fetcher[key] for key in ("epoch", "ranks", "fetched", "done")}, "sources": entries}
    return {"request": loaders["request"], "fetcher": fetcher, "draws_differ": draws_differ}


def _source_from_1(source: Format1, epoch: int) -> dict[str, object]:
    own = dict(source["state"])
    fingerprint = own.pop("fingerprint", None) or own.get("iterator", {}).get("fingerprint")
    if own.get("workers"):
        own["workers"] = {**own["workers"], "keeps_generators_equal": False}
    if source["kind"] == _STATEFUL:
        own = {"ran_out": False, "cut": bool(own["redo"]), "follows_whole_pass": True, **own}  # 0.1.0 may lack these
        own = {_STATEFUL_KEYS.get(key, key): value for key, value in own.items()}
    return {
        **{key: source[key] for key in ("kind", "taken", "cycled")},
        "supports_resharding": source["splits_anew"],
        "fingerprint": fingerprint,
        "epoch": own.get("epoch", epoch),
        "samples": own.get("samples", own.get("order", {}).get("samples")),
        "state": own,
    }
