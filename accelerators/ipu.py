import os
from importlib.util import find_spec
from typing import Any

import torch

from restrike.accelerators.accelerator import Accelerator
from restrike.accelerators.cpu import CPUAccelerator

_SIMULATOR_SWITCHES = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")


class IPUAccelerator(Accelerator):
    """Graphcore IPUs, through poptorch. To torch the module stays on the CPU: poptorch keeps the copy on the IPUs."""

    @staticmethod
    def is_available(count: int = 1) -> bool:
        """Whether there are `count` IPUs, free or not, or the environment turns on Graphcore's simulator."""
        if find_spec("poptorch") is None:
            return False
        import poptorch

        simulated = any(os.environ.get(switch, "0") not in ("", "0") for switch in _SIMULATOR_SWITCHES)
        return simulated or bool(poptorch.ipuHardwareIsAvailable(count))

    @staticmethod
    def name() -> str:
        return "ipu"

    @staticmethod
    def auto_device_count() -> int:
        return 1  # more replicas would change the size of an update

    @staticmethod
    def parse_devices(devices: int) -> int:
        return devices

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("cpu")]  # one process feeds all replicas

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        """The host's: poptorch gives none for the IPUs."""
        return CPUAccelerator().get_device_stats(device)

    def setup_device(self, device: torch.device) -> None:
        """Each compiled model attaches to the IPUs when it is its turn."""

    def teardown(self) -> None:
        """The plugin releases the IPUs with its compiled models."""
