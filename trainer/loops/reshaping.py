"""From the user's loader to the one that is iterated: sharding, then the plugin's reset hook."""

from typing import Any

from torch.utils.data import DataLoader

from restrike.compat import lightning
from restrike.compat.access import rebuildable, shards_loaders
from restrike.compat.lightning import RunningStage, TrainerFn, pl
from restrike.data import Pipeline, PipelineIterator
from restrike.data.dali import DALIIterator, DALIPipeline
from restrike.data.dali.ready_built import ReadyBuiltDALI, is_ready_built
from restrike.data.sources import Shard, sharding
from restrike.loops.steps import has_transfer_hooks
from restrike.plugins import TrainingTypePlugin

_Recipe = Pipeline | DALIPipeline
_Iterator = PipelineIterator | DALIIterator


def shard_of(trainer: pl.Trainer) -> Shard:
    layout = trainer.distributed_sampler_kwargs
    if not layout:
        return Shard()
    return Shard(rank=layout["rank"], count=layout["num_replicas"], from_first_rank=trainer.strategy.broadcast)


def is_absent(loader: Any) -> bool:
    """`[]` is how a `*_dataloader` hook says that there is no loader."""
    return type(loader) is list and not loader


def reshaped(trainer: pl.Trainer, loader: Any, stage: RunningStage, trainer_fn: TrainerFn) -> Any:
    if is_absent(loader):
        return loader
    overfits = trainer_fn == TrainerFn.FITTING and trainer.overfit_batches > 0  # type: ignore[attr-defined]
    if overfits and isinstance(loader, Pipeline | PipelineIterator):
        loader = _recipe(loader).replace(shuffle=False)
    elif overfits and isinstance(loader, DALIPipeline | DALIIterator):
        lightning.rank_zero_warn("overfit_batches cannot stop a DALI graph's shuffling. Turn it off in the reader.")
    loader = _sharded(trainer, loader, stage)
    hook_name = f"on_reset_{stage.dataloader_prefix}_dataloader"
    if hook := getattr(trainer.accelerator, hook_name, None) or getattr(trainer.strategy, hook_name, None):
        given, loader = loader, hook(loader)
        if loader is not given:
            loader = _sharded(trainer, loader, stage)
        if not hasattr(type(loader), "__iter__") and not hasattr(type(loader), "__getitem__"):
            raise TypeError(f"`{hook_name}` returned {loader!r}, which cannot be iterated. Return the loader to use.")
    # Last, because for prediction Lightning rebuilds a DataLoader into one that no longer shows its batch size.
    if not isinstance(loader, DataLoader) or sharding.sharding_of(loader) is None:
        loader = rebuildable(loader) if stage == RunningStage.PREDICTING else loader
        return lightning.process_loader(trainer, trainer_fn, stage, loader)
    if stage == RunningStage.PREDICTING and loader.batch_sampler is not None:
        loader = sharding.with_batches(loader, _recording(loader.batch_sampler))
    loader = trainer.strategy.process_dataloader(loader)
    lightning.advise_on_workers(trainer, loader, f"{stage.dataloader_prefix}_dataloader")
    lightning.add_worker_seeding(loader, trainer.global_rank)
    return loader


def _recording(batches: Any) -> Any:
    """Lightning's recorder copies a batch sampler's own attributes, and our sharding only forwards these."""
    recorder, names = lightning.IndexRecorder(batches), ("sampler", "batch_size", "drop_last")
    vars(recorder).update({name: getattr(batches, name) for name in names if hasattr(batches, name)})
    return recorder


def _sharded(trainer: pl.Trainer, loader: Any, stage: RunningStage) -> Any:
    shard = shard_of(trainer) if shards_loaders(trainer) else Shard()
    training = stage == RunningStage.TRAINING
    if isinstance(loader, _Recipe | _Iterator):
        return _own_iterator(trainer, loader, shard, training)
    if is_ready_built(loader):
        return ReadyBuiltDALI(loader, training=training, ranks=shard.count)
    if shard.count == 1 or not isinstance(trainer.strategy, TrainingTypePlugin):
        return loader  # a stock strategy shards in Lightning's way
    if stage == RunningStage.PREDICTING:
        loader = sharding.keeping_last_batch(loader)
    return sharding.sharded(loader, shard, training=training)


def _own_iterator(trainer: pl.Trainer, given: _Recipe | _Iterator, shard: Shard, training: bool) -> _Iterator:
    """Always a new one: the position of an iterator that the user holds is theirs."""
    options: dict[str, Any] = {"output": "torch", "device": None, "shard_id": shard.rank, "num_shards": shard.count}
    if isinstance(given, _Iterator):
        options.update(output=given.output, device=given.device)
        if given.num_shards > 1:
            options.update(shard_id=given.shard_id, num_shards=given.num_shards)
    device = trainer.strategy.root_device
    if device.type == "cuda" and options["output"] == "torch" and not has_transfer_hooks(trainer):
        options["device"] = options["device"] or device
    recipe = _recipe(given)
    if isinstance(recipe, DALIPipeline) and recipe.last_batch == "fill" and not training:
        recipe = recipe.replace(last_batch="partial")  # steps written for DALI know nothing of `index == -1`
    return recipe.iterator(**options, filler=training)


def _recipe(given: _Recipe | _Iterator) -> Any:
    return given.pipeline if isinstance(given, _Iterator) else given
