import torch

from restrike.compat.lightning import pl


class Accelerator(pl.accelerators.Accelerator):
    """Lightning's accelerator, plus the device's random state and the four reset hooks.

    To change how a device's generator is saved, subclass one of the built-in ones:

        class LoggingAccelerator(CPUAccelerator):
            def get_random_state(self, device):
                print("saving the generator of", device)
                return super().get_random_state(device)

        Trainer(accelerator=LoggingAccelerator())
    """

    training_type_plugin: pl.strategies.Strategy | None = None  # set by the Trainer

    def get_random_state(self, device: torch.device) -> torch.Tensor | None:
        """The state of the device's own generator, if it has one."""
        backend = getattr(torch, device.type, None)  # torch.cuda, torch.mps, torch.xpu, or what a vendor registered
        if backend is None or not hasattr(backend, "get_rng_state"):
            return None
        # Reading the state would start CUDA, after which this process could not fork its ranks.
        if hasattr(backend, "is_initialized") and not backend.is_initialized():
            return None
        return backend.get_rng_state(*_selecting(device))

    def set_random_state(self, state: torch.Tensor, device: torch.device) -> None:
        """Restore what `get_random_state` gave, unless that was on another kind of device."""
        backend = getattr(torch, device.type, None)
        if backend is None or not hasattr(backend, "set_rng_state"):
            return
        if backend.get_rng_state(*_selecting(device)).shape == state.shape:
            backend.set_rng_state(state, *_selecting(device))

    def on_reset_train_dataloader(self, dataloader: object) -> object:
        return self._forward("on_reset_train_dataloader", dataloader)

    def on_reset_val_dataloader(self, dataloader: object) -> object:
        return self._forward("on_reset_val_dataloader", dataloader)

    def on_reset_test_dataloader(self, dataloader: object) -> object:
        return self._forward("on_reset_test_dataloader", dataloader)

    def on_reset_predict_dataloader(self, dataloader: object) -> object:
        return self._forward("on_reset_predict_dataloader", dataloader)

    def _forward(self, hook: str, dataloader: object) -> object:
        reset = getattr(self.training_type_plugin, hook, None)  # a stock Strategy has none
        return dataloader if reset is None else reset(dataloader)


def _selecting(device: torch.device) -> tuple[torch.device, ...]:
    return () if device.type == "mps" else (device,)  # there is one, and older versions of torch take no argument
