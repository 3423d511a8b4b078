"""The JAX devices that the Trainer's flags stand for, and how a batch is spread over them."""

from collections.abc import Sequence

import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from restrike.compat.lightning import MisconfigurationException, pl
from restrike.data.jax.layouts import narrowed, sharded


def devices_for(accelerator: object, devices: int | str | Sequence[int]) -> list[jax.Device]:
    local = jax.local_devices(backend=_backend(accelerator))
    if devices in ("auto", -1, "-1"):
        return local
    if isinstance(devices, str):
        devices = [int(number) for number in devices.split(",") if number] if "," in devices else int(devices)
    numbers = range(devices) if isinstance(devices, int) else devices
    if max(numbers) >= len(local):
        raise MisconfigurationException(
            f"devices={devices!r} asks for more than the {len(local)} {local[0].platform} device(s) that JAX has. "
            "Pass fewer. On the CPU, JAX_NUM_CPU_DEVICES in the environment sets how many it has."
        )
    return [local[number] for number in numbers]


def _backend(accelerator: object) -> str | None:
    if accelerator == "auto":
        return None
    if accelerator == "cpu" or isinstance(accelerator, pl.accelerators.CPUAccelerator):
        return "cpu"
    if accelerator in ("gpu", "cuda") or isinstance(accelerator, pl.accelerators.CUDAAccelerator):
        return "gpu"
    raise MisconfigurationException(
        f"accelerator={accelerator!r} cannot run a JaxModule. Leave it out to use JAX's default devices."
    )


class DataParallel:
    """Splits rows among the devices. A short batch that does not divide is replicated, so it needs no padding."""

    replicated: Sharding
    _split: Sharding

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self.count = len(devices)
        if self.count == 1:
            self.replicated = self._split = SingleDeviceSharding(devices[0])
        else:
            mesh = Mesh(np.array(devices), ("batch",))
            self.replicated = NamedSharding(mesh, PartitionSpec())
            self._split = NamedSharding(mesh, PartitionSpec("batch"))

    def step_input(self, batch: object, name: str = "batch") -> object:
        """`batch` as a jitted function can take it. Text becomes None."""
        if type(batch) is dict:  # the usual batch, a dict of arrays, is spared the cost of `jax.tree.map`
            return {field: self.step_input(value, field) for field, value in batch.items()}
        if type(batch) is np.ndarray:
            return self._array(name, batch)
        return jax.tree.map(lambda leaf: self._leaf(name, leaf), batch)

    def _leaf(self, name: str, value: object) -> object:
        if isinstance(value, torch.Tensor):
            # NumPy has no bfloat16. DLPack does, but would silently truncate int64.
            value = value.detach().cpu()
            value = jax.dlpack.from_dlpack(value.contiguous()) if value.dtype == torch.bfloat16 else value.numpy()
        if isinstance(value, jax.Array):
            return jax.device_put(value, self._sharding(value.shape))
        if isinstance(value, np.ndarray):
            return self._array(name, np.asarray(value))
        return None if isinstance(value, str | bytes) else value

    def _array(self, name: str, array: np.ndarray) -> object:
        if array.dtype.kind in "OSU":
            return None
        # With one device, `jit` transfers a NumPy array itself, at a fraction of the cost.
        return narrowed(name, array) if self.count == 1 else sharded(name, array, self._sharding(array.shape))

    def _sharding(self, shape: tuple[int, ...]) -> Sharding:
        return self._split if shape and shape[0] % self.count == 0 else self.replicated
