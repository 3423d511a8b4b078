import os
from importlib.util import find_spec

import torch

from restrike.accelerators.accelerator import Accelerator
from restrike.accelerators.cpu import CPUAccelerator

_SIMULATOR_VARIABLES = ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL")


class IPUAccelerator(Accelerator):
    """Graphcore IPUs, through poptorch. To torch the module stays on the CPU: poptorch keeps the copy on the IPUs.

    The flags choose it:

        trainer = Trainer(ipus=4) if IPUAccelerator.is_available(4) else Trainer()
    """

    @staticmethod
    def is_available(count: int = 1) -> bool:
        """Whether there are `count` IPUs, free or not, or the environment turns on Graphcore's simulator."""
        if find_spec("poptorch") is None:
            return False
        import poptorch

        simulated = any(os.environ.get(name, "0") not in ("", "0") for name in _SIMULATOR_VARIABLES)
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

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, object]:
        """The host's statistics, since poptorch gives none for the IPUs."""
        return CPUAccelerator().get_device_stats(device)

    def setup_device(self, device: torch.device) -> None:
        """Nothing to do: the plugin attaches each compiled model to the IPUs before it runs."""

    def teardown(self) -> None:
        """Nothing to do: the plugin releases the IPUs when it destroys its compiled models."""
