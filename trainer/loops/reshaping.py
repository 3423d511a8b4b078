"""From the user's loader to the one that is iterated: sharding, then the plugin's reset hook."""

from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from restrike.compat import cuda, lightning
from restrike.compat.lightning import RunningStage, TrainerFn, pl
from restrike.compat.loaders import rebuildable, shards_loaders
from restrike.compat.loop import LoopFacade
from restrike.data.sources import Shard, source_type
from restrike.data.sources.parts import parts_of
from restrike.data.sources.protocol import is_registered
from restrike.data.sources.recipe import unshuffled
from restrike.data.sources.sharding import sharding_of
from restrike.data.sources.torch_compat import is_stock, with_batches
from restrike.loops.steps import has_transfer_hooks
from restrike.plugins import TrainingTypePlugin


def shard_of(trainer: pl.Trainer) -> Shard:
    layout = trainer.distributed_sampler_kwargs
    if not layout:
        return Shard()
    return Shard(rank=layout["rank"], count=layout["num_replicas"], from_first_rank=trainer.strategy.broadcast)


def is_absent(loader: object) -> bool:
    """`[]` is how a `*_dataloader` hook says that there is no loader."""
    return type(loader) is list and not loader


def reshaped(facade: LoopFacade, loader: object) -> object:
    trainer, stage, trainer_fn = facade.trainer, facade.stage, facade.trainer_fn
    if is_absent(loader):
        return loader
    if trainer_fn == TrainerFn.FITTING and trainer.overfit_batches > 0:  # type: ignore[attr-defined]
        loader = unshuffled(loader)
    loader = _sharded(trainer, loader, stage)
    hook_name = f"on_reset_{stage.dataloader_prefix}_dataloader"
    if hook := getattr(trainer.accelerator, hook_name, None) or getattr(trainer.strategy, hook_name, None):
        given, loader = loader, hook(loader)
        if loader is not given:
            loader = _sharded(trainer, loader, stage)
        if not (is_registered(loader) or hasattr(type(loader), "__iter__") or hasattr(type(loader), "__getitem__")):
            raise TypeError(f"`{hook_name}` returned {loader!r}, which cannot be iterated. Return the loader to use.")
    # Last, because for prediction Lightning rebuilds a DataLoader into one that no longer shows its batch size.
    if not isinstance(loader, DataLoader) or sharding_of(loader) is None:
        loader = rebuildable(loader) if stage == RunningStage.PREDICTING else loader
        processed = lightning.process_loader(trainer, trainer_fn, stage, loader)
        if isinstance(loader, DataLoader) and isinstance(processed, DataLoader) and trainer.world_size > 1:
            _warn_if_split_again(loader, processed, stage)
        return processed
    if stage == RunningStage.PREDICTING and loader.batch_sampler is not None:
        loader = with_batches(loader, _recording(loader.batch_sampler))
    loader = trainer.strategy.process_dataloader(loader)
    lightning.advise_on_workers(trainer, loader, f"{stage.dataloader_prefix}_dataloader")
    lightning.add_worker_seeding(loader, trainer.global_rank)
    return loader


def _warn_if_split_again(given: DataLoader[object], processed: DataLoader[object], stage: RunningStage) -> None:
    """Lightning knows a DistributedSampler only as the loader's own `sampler`."""
    order = given.batch_sampler if given.batch_size is None and given.batch_sampler is not None else given.sampler
    if processed.sampler is given.sampler or not isinstance(processed.sampler, DistributedSampler):
        return
    if any(isinstance(part.owner, DistributedSampler) and not part.holds_samples for part in parts_of(order)):
        harm = "puts its own around it, so the data is split twice and an epoch misses most samples"
        if is_stock(order, BatchSampler) and order is given.batch_sampler:
            harm = "puts its own in place of both, which may lose the batch size"
        lightning.rank_zero_warn(
            f"The {stage.dataloader_prefix} loader has a DistributedSampler inside a {type(order).__name__}. Lightning "
            f"does not see it there and {harm}. Pass Trainer(use_distributed_sampler=False)."
        )


def _recording(batches: Any) -> object:
    """Lightning's recorder copies a batch sampler's own attributes, and our sharding only forwards these."""
    recorder, names = lightning.IndexRecorder(batches), ("sampler", "batch_size", "drop_last")
    vars(recorder).update({name: getattr(batches, name) for name in names if hasattr(batches, name)})
    return recorder


def _sharded(trainer: pl.Trainer, loader: object, stage: RunningStage) -> object:
    plugin = trainer.strategy
    is_lightnings = getattr(plugin, "continues_stock_run", not isinstance(plugin, TrainingTypePlugin))
    if is_lightnings and not is_registered(loader):
        return loader  # a stock strategy shards in Lightning's way
    shard = shard_of(trainer) if shards_loaders(trainer) else Shard()
    device = trainer.strategy.root_device
    direct = device if device.type in cuda.DEVICE_TYPES and not has_transfer_hooks(trainer) else None
    return source_type(loader).sharded(loader, shard, stage=str(stage.dataloader_prefix), device=direct)
