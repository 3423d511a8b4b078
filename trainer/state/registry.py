"""The one table of saved state. Saving, restoring, `inspect` and `diff` all read it."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack

from restrike.state import callbacks, data, module, optimizers, progress
from restrike.state.buffers import Buffers
from restrike.state.component import Capture, Restore, Row, Scope
from restrike.state.epoch_outputs import EpochOutputs
from restrike.state.log_files import LogFiles
from restrike.state.lost_attributes import LostAttributes
from restrike.state.metrics import LoggedValues, TorchMetrics
from restrike.state.plugin import PluginState
from restrike.state.randomness import RNG, StartHookRNG
from restrike.state.save_mark import SaveMark
from restrike.state.schema import ComponentStates
from restrike.state.setup import Setup
from restrike.state.sharded_gradients import ShardedGradients

PER_RANK, REPLICATED, SHARDED = Scope

COMPONENTS = [
    Row("batch_sizes", callbacks.FoundBatchSizes, REPLICATED, Restore.WITH_CALLBACKS, Capture.SAVE),
    Row("setup", Setup, REPLICATED, Restore.WITH_CALLBACKS, Capture.SAVE),
    Row("stop_reasons", progress.StopReasons, PER_RANK, Restore.BEFORE_DATA, Capture.SAVE | Capture.TRUNCATION),
    # The end-of-epoch hooks of a truncated epoch move these two, and in a longer run they would not have.
    Row("schedule", optimizers.Schedule, PER_RANK, Restore.INTO_CHECKPOINT, Capture.TRUNCATION),
    Row("progress", progress.Progress, PER_RANK, Restore.BEFORE_DATA),
    Row("start_hook_rng", StartHookRNG, PER_RANK, Restore.BEFORE_DATA),
    Row("validation_counters", progress.ValidationCounters, PER_RANK, Restore.BEFORE_HOOKS),
    Row("validation_clock", progress.ValidationClock, PER_RANK, Restore.AROUND_HOOKS),
    Row("optimizer_modes", optimizers.OptimizerModes, PER_RANK, Restore.BEFORE_HOOKS, Capture.SAVE),
    Row("modes", module.Modes, PER_RANK, Restore.AROUND_HOOKS, Capture.SNAPSHOT | Capture.BEFORE_VALIDATION),
    Row("buffers", Buffers, PER_RANK, Restore.AROUND_HOOKS),
    Row("metrics", TorchMetrics, SHARDED, Restore.AROUND_HOOKS, per_epoch=True),
    Row("epoch_outputs", EpochOutputs, SHARDED, Restore.AROUND_HOOKS, per_epoch=True),
    Row("logged_values", LoggedValues, SHARDED, Restore.AROUND_HOOKS, per_epoch=True),
    Row("gradients", module.Gradients, SHARDED, Restore.AROUND_HOOKS, Capture.SAVE, per_epoch=True),
    Row("sharded_gradients", ShardedGradients, REPLICATED, Restore.AROUND_HOOKS, Capture.SAVE, per_epoch=True),
    Row("rng", RNG, PER_RANK, Restore.AFTER_HOOKS),  # before the data, since a loader's own state overrides it
    Row("train_data", data.TrainData, PER_RANK, Restore.AFTER_HOOKS),
    Row("val_data", data.ValidationData, PER_RANK, Restore.AFTER_HOOKS),
    Row("monitors", callbacks.Monitors, PER_RANK, Restore.AFTER_HOOKS, Capture.SAVE),
    Row("early_stopping", callbacks.EarlyStoppingStates, PER_RANK, Restore.AFTER_HOOKS, Capture.TRUNCATION),
    Row("model_checkpoints", callbacks.ModelCheckpoints, PER_RANK, Restore.AFTER_HOOKS, Capture.SAVE),
    Row("plugin", PluginState, PER_RANK, Restore.AFTER_HOOKS, Capture.SAVE),
    # This phase keeps the instance, which has noted the attributes before the sanity check.
    Row("lost_attributes", LostAttributes, PER_RANK, Restore.WITH_CALLBACKS, Capture.SAVE),
    Row("self_check", SaveMark, REPLICATED, Restore.AFTER_HOOKS, Capture.SAVE),
    Row("log_files", LogFiles, REPLICATED, Restore.AFTER_HOOKS),
]


def register_component(row: Row) -> AbstractContextManager[object]:
    """Add a row at the end of the table, for each `fit` that starts later. In a `with`, only until that ends.

    A checkpoint that was saved without the component resumes, and `load_state_dict` is then not called.

    For example:

        with register_component(Row("temperature", Temperature)):
            trainer.fit(model, data, ckpt_path="auto")

    Args:
        row: The component, and how it is handled. Its key must be new.
    """
    if any(other.key == row.key for other in COMPONENTS):
        raise ValueError(f"There already is a state component with the key {row.key!r}. Choose another key.")
    COMPONENTS.append(row)
    registration = ExitStack()
    registration.callback(COMPONENTS.remove, row)
    return registration


def describe(components: ComponentStates) -> Iterator[tuple[str, object]]:
    """The named facts that `inspect` shows about one rank's state. Several components may give the same name."""
    for row in COMPONENTS:
        if row.key in components:
            yield from row.component.describe(components[row.key]).items()


def incidental_places() -> re.Pattern[str]:
    """Matches the dotted places in a checkpoint, under our key, that differ between two executions of one run."""
    rows = [row for row in COMPONENTS if row.component.incidental is not None]
    inside = "|".join(f"{re.escape(row.key)}(?:{row.component.incidental})" for row in rows)
    return re.compile(rf"restrike\.(?:run|logs|file|ranks\.\d+\.(?:components|truncation)\.(?:{inside}))")
