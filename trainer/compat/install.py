"""Puts our hardware and file handling into a Trainer that Lightning has built."""

from typing import Any

from restrike.compat.lightning import pl


def install_hardware(
    trainer: pl.Trainer, accelerator: pl.accelerators.Accelerator, strategy: pl.strategies.Strategy
) -> list[Any]:
    """Swap in an accelerator and a strategy, and give the devices that the flags chose."""
    connector = trainer._accelerator_connector
    connector.accelerator = strategy.accelerator = accelerator
    if strategy is not connector.strategy:
        connector.strategy = strategy
        connector._lazy_init_strategy()
    return connector._parallel_devices


def install_checkpoint_io(trainer: pl.Trainer, files: pl.plugins.CheckpointIO) -> None:
    """Unless the user has given their own, or the strategy writes its files in its own way."""
    strategy = trainer.strategy
    if strategy._checkpoint_io is None and type(strategy).checkpoint_io is pl.strategies.Strategy.checkpoint_io:
        strategy.checkpoint_io = files


def ddp_arguments(stock: pl.strategies.DDPStrategy) -> dict[str, Any]:
    """What a name such as "ddp_spawn_find_unused_parameters_true" stands for."""
    return {"start_method": stock._start_method, **stock._ddp_kwargs}
