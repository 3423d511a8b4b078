"""Sets up a stage's loaders: user's loader > sharding > reset hook > len() > limits."""

import math
from collections.abc import Sized
from contextlib import nullcontext
from functools import partial

from torch.utils.data import DataLoader

from restrike.compat import lightning, ranks
from restrike.compat.lightning import CombinedLoader, RunningStage, TrainerFn, pl
from restrike.compat.loaders import assembler_of, give_length, mode_of, without_lightnings_sampler
from restrike.compat.loop import LoopFacade
from restrike.data.sources import EvaluationSource, training_source
from restrike.data.sources.fetcher import BatchFetcher
from restrike.data.sources.protocol import is_registered
from restrike.data.sources.recipe import recipe_of
from restrike.data.sources.worker_signals import WorkerSignalGuard
from restrike.loops.hooks import is_profiled, profile
from restrike.loops.reshaping import is_absent, reshaped, shard_of
from restrike.state.data import LoadersState
from restrike.state.fit_state import Loaders
from restrike.state.plugin import PluginState
from restrike.state.randomness import capture_randomness, restore_randomness
from restrike.state.schema import LoaderRequest

# As Lightning's profilers name them.
_FETCH_ACTIONS = {
    "train": "[_TrainingEpochLoop].train_dataloader_next",
    "val": "[_EvaluationLoop].val_next",
    "test": "[_EvaluationLoop].test_next",
    "predict": "[_PredictionLoop].predict_next",
}


def set_up_loaders(facade: LoopFacade, saved: LoadersState | None = None) -> Loaders:
    """With `saved`, the loaders are asked for as in the saved run: a subset drawn at random comes out the same."""
    trainer = facade.trainer
    if saved is None:
        request = LoaderRequest(epoch=trainer.current_epoch, random=capture_randomness(trainer))
        earlier = facade.loop.state.loaders  # type: ignore[attr-defined]
        request["lightning_sampler"] = earlier is not None and earlier.request["lightning_sampler"]
        return _set_up(facade, request, [])
    request = {**saved["request"], "lightning_sampler": _keeps_lightnings_sampler(trainer, saved)}
    present = capture_randomness(trainer)
    restore_randomness(trainer, request["random"])
    with facade.as_in_epoch(request["epoch"]):
        loaders = _set_up(facade, request, [source["kind"] for source in saved["fetcher"]["sources"]])
    restore_randomness(trainer, present)
    return loaders


def _keeps_lightnings_sampler(trainer: pl.Trainer, saved: LoadersState) -> bool:
    """A run that 0.1.3 or earlier began under DDP on one rank has the order of Lightning's DistributedSampler."""
    if "lightning_sampler" in saved["request"]:
        return saved["request"]["lightning_sampler"]
    plugin = trainer.fit_loop.loop.components.saved(PluginState)  # type: ignore[attr-defined]
    return saved["fetcher"]["ranks"] == 1 and ("DDP" in plugin["kind"] or "broadcast_is_due" in plugin["state"])


def _set_up(facade: LoopFacade, request: LoaderRequest, saved_kinds: list[str]) -> Loaders:
    trainer, stage = facade.trainer, facade.stage
    prefix, training = str(stage.dataloader_prefix), stage == RunningStage.TRAINING
    given = lightning.request_loaders(facade.data_source)
    combined = facade.loaders = _combined(facade, given)
    originals = list(combined.flattened)
    # One rank has nothing to shard, and Lightning's sampler would put its own order in place of the loader's.
    is_alone = trainer.world_size == 1 and not request["lightning_sampler"]
    with without_lightnings_sampler(trainer) if is_alone else nullcontext():
        loaders = combined.flattened = [reshaped(facade, loader) for loader in originals]
    names = [_name(loader, prefix, number if len(loaders) > 1 else None) for number, loader in enumerate(loaders)]
    lengths = [_lengths(trainer, loader, name, training) for loader, name in zip(loaders, names, strict=True)]
    # Training ends where the shortest rank's data does. Evaluation goes on until the longest has been seen.
    limit = getattr(trainer, f"limit_{prefix}_batches")
    limits = [lightning.limited_batches(stage, (min if training else max)(each), limit) for each in lengths]
    combined.limits = limits
    facade.load_stock_loader_states()

    shard = shard_of(trainer)
    sources = [
        training_source(loader, name, shard, dict(enumerate(saved_kinds)).get(number))
        if training
        else EvaluationSource(loader, name, shard, resumable=facade.trainer_fn == TrainerFn.FITTING)
        for number, (loader, name) in enumerate(zip(loaders, names, strict=True))
    ]
    bar = trainer.progress_bar_callback
    for source in sources:
        source.shows_progress = trainer.is_global_zero and bar is not None and getattr(bar, "is_enabled", True)
    fetcher = BatchFetcher(
        sources,
        limits,
        mode_of(combined),
        assembler_of(combined),
        training=training,
        profiled=partial(profile, trainer, _FETCH_ACTIONS[prefix]) if is_profiled(trainer) else None,
        signal_guard=WorkerSignalGuard(loaders, facade.signals.handled),
        ranks=shard.count,
    )
    if isinstance(given, CombinedLoader):
        give_length(given, fetcher.length)
    if training and trainer.world_size > 1 and any(math.isinf(max(each)) for each in lengths):
        fetcher.any_rank = partial(ranks.any_rank, trainer)
    min_lengths = [0 if math.isinf(max(each)) else min(each) for each in lengths]
    lone_from = [math.inf if math.isinf(max(each)) else min(each) for each in lengths]
    if trainer.world_size == 1:
        min_lengths = lone_from = [math.inf] * len(loaders)
    elif mode_of(combined) != "sequential":
        min_lengths = [min(min_lengths)]
        lone_from = [(min if mode_of(combined) == "min_size" else max)(lone_from)]
    sizes = {"limits": limits, "min_lengths": min_lengths, "lone_from": lone_from}
    return Loaders(fetcher=fetcher, originals=originals, request=request, **sizes)


def _combined(facade: LoopFacade, given: object) -> CombinedLoader:
    trainer, stage, trainer_fn = facade.trainer, facade.stage, facade.trainer_fn
    trainer.strategy.barrier(f"{stage.dataloader_prefix}_dataloader()")
    if isinstance(given, CombinedLoader):
        # A copy, so that setting up the user's CombinedLoader again does not reshape its loaders twice.
        combined = CombinedLoader(given.iterables, mode_of(given))  # type: ignore[arg-type]
    else:
        combined = CombinedLoader(given, "max_size_cycle" if stage == RunningStage.TRAINING else "sequential")
    if trainer_fn == TrainerFn.FITTING and trainer.overfit_batches > 0:  # type: ignore[attr-defined]
        lightning.turn_off_shuffling(combined, stage)
    for loader in combined.flattened:
        # Lightning's check calls `iter()`, which would move a loader that has a position.
        if not is_registered(loader) and not hasattr(type(loader), "__iter__"):
            lightning.check_iterable(loader, facade.data_source, trainer_fn)
    return combined


def _lengths(trainer: pl.Trainer, loader: Sized, name: str, training: bool) -> list[int | float]:
    """The loader's length on each rank; infinite where it has none."""
    if is_absent(loader):
        return [0]
    if training or trainer.world_size == 1:
        owners = [trainer.lightning_module, getattr(trainer, "datamodule", None)]
        may_be_empty = any(getattr(o, "allow_zero_length_dataloader_with_multiple_devices", False) for o in owners)
        lightning.has_len_all_ranks(loader, trainer.strategy, may_be_empty)  # for its warnings and its error
    length = lightning.length_or_none(loader)
    lengths = ranks.gather(trainer, math.inf if length is None else length)
    if training and min(lengths) != max(lengths):
        lightning.rank_zero_warn(
            f"The ranks have {lengths} batches in {name}. Each epoch ends for all of them after {min(lengths)}."
        )
    return lengths


def _name(loader: object, prefix: str, number: int | None) -> str:
    kind = type(recipe_of(loader)).__name__
    over = f" over {type(loader.dataset).__name__}" if isinstance(loader, DataLoader) else ""
    return f"the {prefix} loader{'' if number is None else f' {number}'} ({kind}{over})"
