from typing import Any

import torch

from restrike.compat.lightning import pl
from restrike.compat.plugins import set_root_device
from restrike.plugins.training_type import TrainingTypePlugin


class SingleDevicePlugin(TrainingTypePlugin, pl.strategies.SingleDeviceStrategy):
    """Runs everything on one device.

    For example:

        Trainer(plugins=[SingleDevicePlugin("cpu")])

    Args:
        device: The device, or the index of a GPU. By default, the one that the Trainer's flags choose.
        *args: As for Lightning's `SingleDeviceStrategy`.
        **kwargs: As for Lightning's `SingleDeviceStrategy`.
    """

    def __init__(self, device: torch.device | str | int | None = None, *args: Any, **kwargs: Any) -> None:
        if isinstance(device, int):
            device = torch.device("cuda", device)
        super().__init__("cpu" if device is None else device, *args, **kwargs)
        self.requested_device = None if device is None else self.root_device

    def place_on(self, device: torch.device) -> None:
        set_root_device(self, device)
