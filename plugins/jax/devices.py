"""The JAX devices that the Trainer's `accelerator=` and `devices=` stand for."""

from collections.abc import Sequence

import jax

from restrike.compat.lightning import MisconfigurationException, pl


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
