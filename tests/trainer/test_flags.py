import re
from datetime import timedelta

import pytest
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, StrategyRegistry
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from restrike import Trainer
from restrike.plugins import DDPPlugin
from support.runs import BARE, Recorder


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("accumulate_grad_batches", value) for value in (0, -2, 1.5, None, {0: 2})),
        ("val_check_interval", 0),
        ("val_check_interval", {"minute": 1}),
        ("check_val_every_n_epoch", 0),
        ("gradient_clip_val", float("nan")),
        ("max_time", 60),
        ("max_time", {"hour": 1}),
        ("max_steps", "1e3"),
        ("limit_train_batches", [1]),
    ],
)
def test_a_bad_value_is_named_before_any_step(name, value):
    module = Recorder()
    with pytest.raises((TypeError, MisconfigurationException), match=re.escape(f"{name}={value!r} is ") + ".*Pass "):
        Trainer(**BARE, max_epochs=1, **{name: value}).fit(module)
    assert module.trace == []


@pytest.mark.parametrize(
    "flags", [{"val_check_interval": 0}, {"check_val_every_n_epoch": 0}, {"accumulate_grad_batches": 2.0}]
)
def test_odd_values_that_lightning_trains_with_are_taken(flags):
    trainer = Trainer(**BARE, max_steps=2, limit_val_batches=0, **flags)
    trainer.fit(Recorder())
    assert trainer.global_step == 2


@pytest.mark.parametrize(("kind", "devices"), [(DDPStrategy, 2), (SingleDeviceStrategy, 1)])
def test_a_registered_strategy_keeps_its_arguments(kind, devices):
    files, more = TorchCheckpointIO(), {"timeout": timedelta(seconds=7)} if kind is DDPStrategy else {}
    StrategyRegistry.register("mine", kind, checkpoint_io=files, **more)
    try:
        strategy = Trainer(**BARE, strategy="mine", devices=devices).strategy
    finally:
        StrategyRegistry.remove("mine")
    assert strategy.checkpoint_io is files
    if kind is DDPStrategy:
        assert isinstance(strategy, DDPPlugin) and strategy._timeout == more["timeout"]
