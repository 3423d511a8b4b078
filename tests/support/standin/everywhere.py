"""A pytest plugin that runs other tests on the stand-in device, by giving it to each Trainer that asks for the CPU.

pytest -p support.standin.everywhere tests/trainer/test_resume_training.py
"""

from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.trainer.connectors.accelerator_connector import _AcceleratorConnector

from support import ranks, standin

_rank = ranks._rank


def _replace_the_cpu():
    standin.install()
    for name in ("setup_device", "get_parallel_devices"):
        setattr(CPUAccelerator, name, vars(standin.StandInAccelerator)[name])
    choose = _AcceleratorConnector._choose_strategy

    def choose_strategy(connector):
        chosen = choose(connector)
        return SingleDeviceStrategy(connector._parallel_devices[0]) if type(chosen) is SingleDeviceStrategy else chosen

    _AcceleratorConnector._choose_strategy = choose_strategy


def _rank_on_the_device(*args):
    _replace_the_cpu()
    _rank(*args)


def pytest_sessionstart():
    _replace_the_cpu()
    ranks._rank = _rank_on_the_device
