"""Sets up a stage's loaders: user's loader > sharding > reset hook > len() > limits."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from restrike import _lightning
from restrike._facade import LoopFacade, assembler_of, mode_of
from restrike._lightning import CombinedLoader, RunningStage, TrainerFn, pl
from restrike.data import Pipeline, PipelineIterator
from restrike.data.sources import EvaluationSource, Shard, Source, random_state, training_source
from restrike.loops.feed import Feed
from restrike.loops.hooks import profile

# As Lightning's profilers name them.
_FETCH_ACTIONS = {
    "train": "[_TrainingEpochLoop].train_dataloader_next",
    "val": "[_EvaluationLoop].val_next",
    "test": "[_EvaluationLoop].test_next",
    "predict": "[_PredictionLoop].predict_next",
}


@dataclass(frozen=True, kw_only=True)
class Loaders:
    feed: Feed
    limits: list[int | float]
    request: dict[str, Any]  # the epoch and random state in which the user's `*_dataloader()` ran


def set_up_loaders(
    facade: LoopFacade, stage: RunningStage, trainer_fn: TrainerFn, saved: dict[str, Any] | None = None
) -> Loaders:
    """With `saved`, the loaders are asked for as in the saved run: a subset drawn at random comes out the same."""
    if saved is None:
        request = {"epoch": facade.trainer.current_epoch, "random": random_state.capture()}
        return _set_up(facade, stage, trainer_fn, request, [])
    request, kinds = saved["request"], [source["kind"] for source in saved["feed"]["sources"]]
    with random_state.Stream(request["random"]), facade.as_in_epoch(request["epoch"]):
        return _set_up(facade, stage, trainer_fn, request, kinds)


def _set_up(
    facade: LoopFacade, stage: RunningStage, trainer_fn: TrainerFn, request: dict[str, Any], saved_kinds: list[str]
) -> Loaders:
    trainer, prefix, training = facade.trainer, stage.dataloader_prefix, stage == RunningStage.TRAINING
    combined = _lightning.request_loaders(facade.loader_origin)
    trainer.strategy.barrier(f"{prefix}_dataloader()")
    if not isinstance(combined, CombinedLoader):
        combined = CombinedLoader(combined, "max_size_cycle" if training else "sequential")
    if trainer_fn == TrainerFn.FITTING and trainer.overfit_batches > 0:
        _lightning.turn_off_shuffling(combined, stage)
    for loader in combined.flattened:
        # Lightning's check calls `iter()`, which would move a loader that has a position.
        if not isinstance(loader, Pipeline) and not hasattr(type(loader), "__iter__"):
            _lightning.check_iterable(loader, facade.loader_origin, trainer_fn)
    # A copy, so that setting up the user's CombinedLoader again does not reshape its loaders twice.
    combined = facade.loaders = CombinedLoader(combined.iterables, mode_of(combined))
    combined.flattened = [_prepared(trainer, loader, stage, trainer_fn) for loader in combined.flattened]
    limit = getattr(trainer, f"limit_{prefix}_batches")
    limits = [_lightning.limited_batches(stage, _length(trainer, loader), limit) for loader in combined.flattened]
    combined.limits = limits
    facade.load_stock_loader_states()

    shard = _shard_of(trainer)
    sources: list[Source] = []
    for number, loader in enumerate(combined.flattened):
        name = _name(loader, f"{prefix} loader" + (f" {number}" if len(limits) > 1 else ""))
        if training:
            sources.append(training_source(loader, name, shard, dict(enumerate(saved_kinds)).get(number)))
        else:
            sources.append(EvaluationSource(loader, name, shard, resumable=trainer_fn == TrainerFn.FITTING))
    timed = partial(profile, trainer, _FETCH_ACTIONS[prefix])
    feed = Feed(sources, limits, mode_of(combined), assembler_of(combined), training=training, timed=timed)
    return Loaders(feed=feed, limits=limits, request=request)


def _prepared(trainer: pl.Trainer, loader: Any, stage: RunningStage, trainer_fn: TrainerFn) -> Any:
    if _is_absent(loader):
        return loader
    overfits = trainer_fn == TrainerFn.FITTING and trainer.overfit_batches > 0
    if isinstance(loader, Pipeline | PipelineIterator):
        # Always an iterator of our own: the position of one that the user holds is theirs.
        pipeline = loader.pipeline if isinstance(loader, PipelineIterator) else loader
        loader = _pipeline_iterator(trainer, loader, pipeline.replace(shuffle=False) if overfits else pipeline, stage)
    hook_name = f"on_reset_{stage.dataloader_prefix}_dataloader"
    if hook := getattr(trainer.accelerator, hook_name, None) or getattr(trainer.strategy, hook_name, None):
        given, loader = loader, hook(loader)
        if loader is not given and isinstance(loader, Pipeline | PipelineIterator):
            loader = _pipeline_iterator(trainer, loader, getattr(loader, "pipeline", loader), stage)
        if not hasattr(type(loader), "__iter__") and not hasattr(type(loader), "__getitem__"):
            raise TypeError(f"`{hook_name}` returned {loader!r}, which cannot be iterated. Return the loader to use.")
    # Last, because for prediction Lightning rebuilds a DataLoader into one that no longer shows its batch size.
    return _lightning.process_loader(trainer, trainer_fn, stage, loader)


def _pipeline_iterator(
    trainer: pl.Trainer, given: Pipeline | PipelineIterator, pipeline: Pipeline, stage: RunningStage
) -> PipelineIterator:
    shard = _shard_of(trainer)
    options: dict[str, Any] = {"shard_id": shard.rank, "num_shards": shard.count}
    if isinstance(given, PipelineIterator):
        options.update(output=given.output, device=given.device)
        if given.num_shards > 1:
            options.update(shard_id=given.shard_id, num_shards=given.num_shards)
    return pipeline.iterator(**options, filler=stage == RunningStage.TRAINING)


def _shard_of(trainer: pl.Trainer) -> Shard:
    layout = trainer.distributed_sampler_kwargs
    return Shard(rank=layout["rank"], count=layout["num_replicas"]) if layout else Shard()


def _is_absent(loader: Any) -> bool:
    """`[]` is how a `*_dataloader` hook says that there is no loader."""
    return type(loader) is list and not loader


def _length(trainer: pl.Trainer, loader: Any) -> int | float:
    if _is_absent(loader):
        return 0
    owners = (trainer.lightning_module, getattr(trainer, "datamodule", None))
    may_be_empty = any(
        owner.allow_zero_length_dataloader_with_multiple_devices for owner in owners if owner is not None
    )
    return len(loader) if _lightning.has_len_all_ranks(loader, trainer.strategy, may_be_empty) else math.inf


def _name(loader: Any, role: str) -> str:
    over = f" over {type(loader.dataset).__name__}" if isinstance(loader, DataLoader) else ""
    return f"the {role} ({'Pipeline' if isinstance(loader, PipelineIterator) else type(loader).__name__}{over})"
