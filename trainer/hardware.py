"""Turns the hardware flags into an accelerator and a training-type plugin."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Protocol, runtime_checkable

import torch

from restrike.accelerators import Accelerator, CPUAccelerator, GPUAccelerator, IPUAccelerator
from restrike.compat.lightning import MisconfigurationException, pl
from restrike.compat.plugins import ddp_arguments, install_checkpoint_io, install_hardware
from restrike.data import checks
from restrike.interceptor import Flags
from restrike.plugins import DDPPlugin, FSDPPlugin, GPUPlugin, IPUPlugin, SingleDevicePlugin
from restrike.plugins.fsdp import model_parallel
from restrike.plugins.ipu.plugin import configure_batching
from restrike.plugins.stock_ddp import adopt_ddp

_GPU_NAMES = ("gpu", "cuda")
_HOST_HINT = 'To run the same batching without IPUs, pass plugins=[IPUPlugin(executor="host")].'


@runtime_checkable
class ChoosesPlugin(Protocol):
    """A module that only its own plugin can run, such as a `JaxModule`."""

    def restrike_plugin(self, plugin: pl.strategies.Strategy, flags: Flags) -> pl.strategies.Strategy: ...


def resolve_flags(flags: Flags, gpus: int | str | list[int] | None, ipus: int | None) -> Flags:
    """Translate `gpus=`, `ipus=` and a training-type plugin in `plugins=` into arguments that Lightning takes."""
    flags = {"accelerator": "auto", "devices": "auto", "strategy": "auto", **flags}
    _move_plugin_to_strategy(flags)
    if isinstance(flags["strategy"], str) and flags["strategy"].lower() == "fsdp2":
        flags["strategy"] = FSDPPlugin()
    if isinstance(flags["accelerator"], str) and flags["accelerator"].startswith("ddp"):
        _move_distribution_to_strategy(flags)
    _translate_ipus(flags, gpus, ipus)
    if gpus is not None:
        _translate_gpus(flags, gpus)
    if isinstance(flags["strategy"], SingleDevicePlugin):
        _take_device_from_plugin(flags, flags["strategy"])
    if isinstance(flags["accelerator"], str) and flags["accelerator"] in _GPU_NAMES:
        _require_gpu(flags["accelerator"])
    return flags


def adopt_hardware(trainer: pl.Trainer, flags: Flags) -> None:
    """Put our accelerator and plugin in place of those that Lightning chose. The user's own objects stay."""
    strategy, accelerator = trainer.strategy, trainer.accelerator
    ours = {pl.accelerators.CPUAccelerator: CPUAccelerator, pl.accelerators.CUDAAccelerator: GPUAccelerator}
    if accelerator is not flags["accelerator"] and type(accelerator) in ours:
        accelerator = ours[type(accelerator)]()
    is_users = strategy is flags["strategy"] or _has_users_arguments(flags["strategy"])
    if not is_users and type(strategy) is pl.strategies.SingleDeviceStrategy:
        plugin = GPUPlugin if isinstance(accelerator, GPUAccelerator) else SingleDevicePlugin
        strategy = plugin()
    elif not is_users and type(strategy) is pl.strategies.DDPStrategy:
        strategy = DDPPlugin(**ddp_arguments(strategy))
    adopt_ddp(strategy)
    model_parallel.adopt(strategy)
    devices = install_hardware(trainer, accelerator, strategy)
    if isinstance(accelerator, Accelerator):
        accelerator.training_type_plugin = strategy
    if isinstance(strategy, SingleDevicePlugin):
        _assign_device(strategy, devices, flags.get("num_nodes", 1))


def use_module_plugin(trainer: pl.Trainer, module: object, flags: Flags, files: pl.plugins.CheckpointIO) -> None:
    """If `module` chooses its own plugin, put that in. Such a plugin has the devices, so torch stays on the CPU."""
    if isinstance(module, pl.LightningModule) and isinstance(module, ChoosesPlugin):
        accelerator = CPUAccelerator()
        plugin = accelerator.training_type_plugin = module.restrike_plugin(trainer.strategy, flags)
        install_hardware(trainer, accelerator, plugin)
        install_checkpoint_io(trainer, files)


def _has_users_arguments(name: object) -> bool:
    """Whether it is a name that the user has registered with arguments, which a new plugin would lose."""
    registry = pl.strategies.StrategyRegistry
    if not isinstance(name, str) or name.lower() not in registry:
        return False
    return bool(registry[name.lower()]["init_params"].keys() - {"start_method", "find_unused_parameters"})


def _move_plugin_to_strategy(flags: Flags) -> None:
    plugins = flags.get("plugins")
    plugins = list(plugins) if isinstance(plugins, Iterable) and not isinstance(plugins, str) else [plugins]
    strategies = [plugin for plugin in plugins if isinstance(plugin, pl.strategies.Strategy)]
    if not strategies:
        return
    if flags["strategy"] != "auto" and flags["strategy"] not in strategies:
        strategies.append(flags["strategy"])
    if len(strategies) > 1:
        names = " and ".join(repr(one) if isinstance(one, str) else type(one).__name__ for one in strategies)
        raise _error(f"`plugins=` and `strategy=` together name {names}, but one training-type plugin runs. Keep one.")
    flags["strategy"] = strategies[0]
    flags["plugins"] = [plugin for plugin in plugins if plugin is not strategies[0]]


def _move_distribution_to_strategy(flags: Flags) -> None:
    """Accept `accelerator="ddp"`, which is how Lightning 1.4 spelled `strategy="ddp"`."""
    mode, strategy = flags["accelerator"], flags["strategy"]
    if strategy not in ("auto", mode) and not isinstance(strategy, pl.strategies.DDPStrategy):
        raise _error(f"accelerator={mode!r} conflicts with strategy={strategy!r}. Drop one of them.")
    flags["accelerator"] = "cpu" if mode == "ddp_cpu" else "auto"
    if strategy == "auto":
        flags["strategy"] = "ddp_spawn" if mode == "ddp_cpu" else mode


def _translate_gpus(flags: Flags, gpus: int | str | list[int]) -> None:
    accelerator, devices = flags["accelerator"], flags["devices"]
    on_gpu = accelerator in _GPU_NAMES or isinstance(accelerator, pl.accelerators.CUDAAccelerator)
    if gpus in (0, "0", "", []):
        if on_gpu:
            raise _error(f"gpus={gpus!r} asks for no GPU, but accelerator={accelerator!r} asks for one. Drop one.")
        flags["accelerator"] = "cpu" if accelerator == "auto" else accelerator
        return
    if accelerator != "auto" and not on_gpu:
        raise _error(f"gpus={gpus!r} conflicts with accelerator={accelerator!r}. Drop one of them.")
    if devices not in ("auto", gpus):
        raise _error(f"gpus={gpus!r} conflicts with devices={devices!r}. Drop one of them.")
    flags.update(accelerator=accelerator if on_gpu else "gpu", devices=gpus)


def _translate_ipus(flags: Flags, gpus: int | str | list[int] | None, ipus: int | None) -> None:
    """Only the plugin is given the number of replicas. Lightning sees one process on one device."""
    accelerator, plugin = flags["accelerator"], flags["strategy"]
    named = accelerator == "ipu" or isinstance(accelerator, IPUAccelerator)
    chosen = named or isinstance(plugin, IPUPlugin)
    if ipus is not None and checks.whole_number("ipus", ipus, least=0) == 0 and chosen:
        raise _error("ipus=0 asks for no IPU, but the accelerator or the plugin asks for one. Drop one of them.")
    if not (ipus or chosen):
        return
    if plugin == "auto":
        plugin = flags["strategy"] = IPUPlugin()
    if not isinstance(plugin, IPUPlugin):
        name = repr(plugin) if isinstance(plugin, str) else type(plugin).__name__
        raise _error(f"IPUs are run by IPUPlugin, from one process, and not by {name}. Drop that strategy.")
    if (named or accelerator == "auto") and gpus in (None, 0) and flags["devices"] != "auto":
        devices, flags["devices"] = checks.whole_number("devices", flags["devices"], least=1), "auto"
        if ipus not in (None, devices):
            raise _error(f"ipus={ipus} conflicts with devices={devices}. Drop one of them.")
        ipus = devices
    accumulation = checks.whole_number("accumulate_grad_batches", flags.get("accumulate_grad_batches", 1), least=1)
    replicas = configure_batching(plugin, ipus and int(ipus), accumulation)
    if replicas is None:  # the host executor
        flags["accelerator"] = "auto" if named else accelerator
        return
    if gpus not in (None, 0) or not (named or accelerator == "auto"):
        other = f"gpus={gpus!r}" if gpus else f"accelerator={accelerator!r}"
        raise _error(f"{other} conflicts with running on IPUs. Drop it. {_HOST_HINT}")
    _require_ipus(replicas)
    flags["accelerator"] = accelerator if isinstance(accelerator, IPUAccelerator) else IPUAccelerator()


def _require_ipus(count: int) -> None:
    if find_spec("poptorch") is None:
        raise _error(f"IPUs were asked for, but poptorch, from Graphcore's SDK, is not installed. {_HOST_HINT}")
    if not IPUAccelerator.is_available(count):
        raise _error(
            f"{count} IPU(s) were asked for, but poptorch does not find as many. For Graphcore's simulator, set "
            f"POPTORCH_IPU_MODEL=1. {_HOST_HINT}"
        )


def _take_device_from_plugin(flags: Flags, plugin: SingleDevicePlugin) -> None:
    device = plugin.requested_device
    wanted = "cuda" if isinstance(plugin, GPUPlugin) else device and device.type
    if wanted == "cuda":
        if flags["accelerator"] == "cpu":
            raise _error(f"{type(plugin).__name__} runs on a GPU, but the flags choose the CPU. Drop one of them.")
        _require_gpu("cuda")
    if wanted and flags["accelerator"] == "auto" and plugin.accelerator is None:
        flags["accelerator"] = wanted
    if flags["devices"] == "auto":
        flags["devices"] = [device.index] if device and device.type == "cuda" and device.index is not None else 1


def _assign_device(plugin: SingleDevicePlugin, devices: Sequence[object], nodes: int) -> None:
    name, requested = type(plugin).__name__, plugin.requested_device
    if len(devices) * nodes > 1:
        raise _error(f"{name} runs on one device, but the flags choose {len(devices) * nodes}. Pass devices=1.")
    if not isinstance(device := devices[0], torch.device):  # a custom accelerator may name devices its own way
        return
    if requested and (requested.type != device.type or requested.index not in (None, device.index or 0)):
        raise _error(f"{name} was made for {requested}, but the flags choose {device}. Drop one of them.")
    plugin.place_on(device)


def _require_gpu(name: str) -> None:
    if not GPUAccelerator.is_available() and not (name == "gpu" and pl.accelerators.MPSAccelerator.is_available()):
        build = "" if torch.version.cuda else f" (torch {torch.__version__} is built without CUDA)"
        raise _error(f"A GPU was asked for, but none was found{build}. Pass accelerator='cpu' to run without one.")


def _error(message: str) -> Exception:
    gpus = GPUAccelerator.auto_device_count()
    available = "cpu" + (f", {gpus} CUDA GPU(s)" if gpus else "")
    available += ", mps" if pl.accelerators.MPSAccelerator.is_available() else ""
    return MisconfigurationException(f"{message} Available here: {available}.")
