"""Stand-ins for a GPU and for NCCL, so that code which mixes up devices fails without either.

torch cannot unregister a backend, so they exist only in the processes that `on_devices` starts.
"""

import pytest
import torch
from pytorch_lightning.accelerators import CPUAccelerator

from support.ranks import on_ranks

NAME = "standin"

#: Where the host has waited for the device, as "path:function" of the nearest caller outside torch.
syncs = []


class StandInAccelerator(CPUAccelerator):
    """One of Lightning's, as a vendor's package would bring it."""

    def setup_device(self, device):
        assert device.type == NAME

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, 0)] * devices


def flags(count=1):
    """The Trainer's arguments for `count` of these devices."""
    return {"accelerator": StandInAccelerator(), "devices": count, "strategy": "ddp" if count > 1 else "auto"}


def install():
    from support.standin import collectives, cuda, device

    device.install()
    cuda.install()
    collectives.install()


def skip_if_impossible():
    if not hasattr(torch._C, "_acc"):
        pytest.skip("this torch cannot register a backend from Python")


def on_devices(count, work):
    """What `work()` returns on each of `count` new processes, in which `torch.device(NAME)` exists."""
    skip_if_impossible()

    def installed():
        install()
        return work()

    installed.__module__ = work.__module__  # so that the test's own classes travel by value
    return on_ranks(count, installed)


def on_device(work):
    return on_devices(1, work)[0]
