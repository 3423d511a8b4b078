import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from restrike import Trainer
from restrike.accelerators import CPUAccelerator
from restrike.plugins import GPUPlugin, SingleDevicePlugin, TrainingTypePlugin

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.mark.parametrize(
    "flags",
    [
        {"accelerator": "cpu"},
        {"gpus": 0},
        {"accelerator": "cpu", "devices": 1, "strategy": "single_device"},
        {"plugins": SingleDevicePlugin("cpu")},
        {"strategy": SingleDevicePlugin(), "accelerator": CPUAccelerator()},
    ],
)
def test_flags_choose_the_cpu(flags):
    trainer = Trainer(**flags)
    assert type(trainer.training_type_plugin) is SingleDevicePlugin and trainer.strategy is trainer.training_type_plugin
    assert isinstance(trainer.strategy, TrainingTypePlugin) and isinstance(trainer.strategy, pl.strategies.Strategy)
    assert (type(trainer.accelerator), trainer.strategy.root_device.type) == (CPUAccelerator, "cpu")


def test_lightnings_own_plugins_go_beside_ours():
    plugin, precision, files = SingleDevicePlugin(), pl.plugins.DoublePrecision(), pl.plugins.TorchCheckpointIO()
    for plugins in ([precision, plugin, files], [precision, files]):
        trainer = Trainer(plugins=plugins, accelerator="cpu")
        assert (trainer.precision_plugin, trainer.strategy.checkpoint_io) == (precision, files)


def test_a_stock_strategy_is_kept():
    strategy = pl.strategies.SingleDeviceStrategy()
    assert Trainer(strategy=strategy, accelerator="cpu").training_type_plugin is strategy


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"gpus": 1, "accelerator": "cpu"}, "gpus=1 conflicts with accelerator='cpu'"),
        ({"gpus": 1, "devices": 2}, "gpus=1 conflicts with devices=2"),
        ({"gpus": 0, "accelerator": "gpu"}, "gpus=0 asks for no GPU"),
        ({"plugins": [GPUPlugin()], "accelerator": "cpu"}, "GPUPlugin runs on a GPU"),
        ({"plugins": [SingleDevicePlugin()], "strategy": "ddp"}, "SingleDevicePlugin and 'ddp'"),
        ({"plugins": [SingleDevicePlugin(), GPUPlugin()]}, "SingleDevicePlugin and GPUPlugin"),
        ({"strategy": SingleDevicePlugin(), "accelerator": "cpu", "devices": 2}, "runs on one device"),
        pytest.param({"gpus": 1}, "none was found", marks=without_gpu),
        pytest.param({"accelerator": "gpu"}, "none was found", marks=without_gpu),
        pytest.param({"strategy": GPUPlugin()}, "none was found", marks=without_gpu),
    ],
)
def test_errors_say_what_is_available(flags, reason):
    with pytest.raises(MisconfigurationException, match=f"{reason}.*Available here: cpu"):
        Trainer(**flags)
