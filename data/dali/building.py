"""Builds the user's graph for one shard."""

import inspect
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from restrike.data.dali.epochs import Epochs
from restrike.data.dali.graph import Graph
from restrike.data.fingerprint import Fingerprint
from restrike.data.outputs import Layout
from restrike.data.threads import default_threads

if TYPE_CHECKING:
    from restrike.data.dali.iterator import DALIIterator


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What only a built graph can tell."""

    epochs: Epochs
    ragged: dict[str, int | None]
    unrestorable: list[str]
    layout: dict[str, Any]
    data: Fingerprint


def build(iterator: "DALIIterator", first_epoch: int, checkpoint: bytes | None = None) -> Any:
    """A DALI pipeline whose randomness is a function of the seed, the shard, and the epoch that it starts with."""
    pipe, _ = _defined(iterator, first_epoch, checkpoint)
    return _built(pipe)


def build_and_survey(iterator: "DALIIterator", first_epoch: int) -> tuple[Any, Facts]:
    recipe = iterator.pipeline
    pipe, graph = _defined(iterator, first_epoch, None)
    if len(graph.outputs) != len(recipe.output_map):
        raise ValueError(
            f"output_map={list(recipe.output_map)} has {len(recipe.output_map)} name(s), and the graph has "
            f"{len(graph.outputs)} output(s). Name each output once."
        )
    epochs = _epochs(iterator, _built(pipe))
    ragged = {**{recipe.output_map[place]: None for place in graph.annotations()}, **recipe.ragged}
    if isinstance(iterator.device, Layout) and iterator.num_shards > 1 and None in ragged.values():
        raise ValueError(
            f"Each process would pad {list(ragged)} to another length, and a global array has one shape. "
            "Give each its length in ragged={name: length}."
        )
    layout = {
        "num_shards": iterator.num_shards,
        "shard_id": iterator.shard_id,
        "batch_size": recipe.batch_size,
        "last_batch": recipe.last_batch,
        "seed": recipe.seed,
        **graph.outline(),
    }
    data: Fingerprint = {"samples": epochs.size, "files": graph.listing()}
    return pipe, Facts(
        epochs=epochs, ragged=ragged, unrestorable=graph.unrestorable_sources(), layout=layout, data=data
    )


def _defined(iterator: "DALIIterator", first_epoch: int, checkpoint: bytes | None) -> tuple[Any, Graph]:
    recipe = iterator.pipeline
    # The order must be the same on every shard, or shards would overlap. Augmentation should not be.
    order_seed = recipe.seed % 2**31 if first_epoch == 0 else _mixed(recipe.seed, first_epoch)
    settings = {
        "batch_size": recipe.batch_size,
        "num_threads": recipe.num_threads or default_threads(iterator.num_shards),
        "device_id": _device_id(iterator.device),
        "seed": order_seed + iterator.shard_id,
    }
    pipe = recipe.graph(**settings, **_sharding(iterator), enable_checkpointing=True, checkpoint=checkpoint)
    if not getattr(pipe, "_graph_out", None):
        raise TypeError(f"graph returned a {type(pipe).__name__} with no outputs. Pass a @pipeline_def function.")
    graph = Graph(pipe)
    graph.insist_on(settings)
    graph.align_epochs(order_seed, lambda seed: _mixed(seed, first_epoch) if first_epoch else seed)
    return pipe, graph


def _built(pipe: Any) -> Any:
    with warnings.catch_warnings():
        # We name such a source ourselves, and DALI's advice, to adjust it by hand, does not apply.
        warnings.filterwarnings("ignore", "Checkpointing enabled in a pipeline with external source")
        pipe.build()
    return pipe


def _mixed(seed: int, epoch: int) -> int:
    return int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0]) % 2**31


def _sharding(iterator: "DALIIterator") -> dict[str, int]:
    declared = inspect.signature(iterator.pipeline.graph).parameters
    given = {name: getattr(iterator, name) for name in ("shard_id", "num_shards") if name in declared}
    if iterator.num_shards > 1 and len(given) < 2:
        raise ValueError(
            f"graph cannot be split into {iterator.num_shards} shards, so every rank would read the same samples. "
            "Give the function the parameters shard_id and num_shards, and pass them to its reader."
        )
    return given


def _device_id(device: Any) -> int | None:
    """With None DALI takes the current GPU if the graph needs one, and otherwise none."""
    if getattr(device, "platform", None) == "gpu":
        return int(device.local_hardware_id)
    kind, _, number = str(device).partition(":")
    return int(number) if kind == "cuda" and number else None


def _epochs(iterator: "DALIIterator", pipe: Any) -> Epochs:
    recipe, readers = iterator.pipeline, pipe.reader_meta()
    size, rotates = recipe.size, False
    for name, reader in readers.items():
        if (reader["shard_id"], reader["number_of_shards"]) != (iterator.shard_id, iterator.num_shards):
            raise ValueError(
                f"The reader {name!r} reads shard {reader['shard_id']} of {reader['number_of_shards']}, and this is "
                f"shard {iterator.shard_id} of {iterator.num_shards}. Give the function the parameters shard_id and "
                "num_shards, and pass them to the reader."
            )
    if readers and size is not None:
        raise ValueError(f"size={size} is for a graph with no reader, and this has {list(readers)}. Leave it out.")
    if size is None:
        name = next(iter(readers)) if recipe.reader_name is None and len(readers) == 1 else recipe.reader_name
        if name not in readers:
            cure = f"Pass one of {list(readers)}." if readers else "It has none: pass size=, the samples in an epoch."
            raise ValueError(f"reader_name={recipe.reader_name!r} names no reader of the graph. {cure}")
        size, rotates = readers[name]["epoch_size"], not readers[name]["stick_to_shard"]
    assert recipe.batch_size is not None
    return Epochs(
        size=size,
        batch_size=recipe.batch_size,
        last_batch=recipe.last_batch,
        shard_id=iterator.shard_id,
        num_shards=iterator.num_shards,
        rotates=rotates,
        filler=iterator.filler,
    )
