"""Gloo groups of all ranks, for flags and objects: a collective on one never waits for a GPU."""

import contextlib
import os
import socket
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from restrike.compat.lightning import pl, rank_zero_warn

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_TRIAL = timedelta(minutes=2)  # to connect; a rank that cannot would otherwise hold up the others for the whole timeout


@dataclass
class _Groups:
    can_connect: bool
    made: dict[tuple[str, timedelta], "dist.ProcessGroup"] = field(default_factory=dict)


# By default group. That outlives a `fit`, so these do too, and the next `fit` uses them again.
_GROUPS: "weakref.WeakKeyDictionary[object, _Groups]" = weakref.WeakKeyDictionary()


def host_group(strategy: pl.strategies.Strategy, purpose: str = "") -> "dist.ProcessGroup | None":
    """A group with the strategy's `timeout`. None if there is no default group, or if gloo cannot connect.

    Collectives that may overlap with others, as on a thread, name a `purpose` and get a group of their own. The first
    call for each purpose is a collective: all ranks make it at the same point, on the main thread.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return None
    is_gloo = dist.get_backend() == "gloo"
    if is_gloo and not purpose:
        return dist.group.WORLD
    timeout = getattr(strategy, "_timeout", None) or dist.default_pg_timeout
    if dist.group.WORLD not in _GROUPS:
        _GROUPS[dist.group.WORLD] = _Groups(is_gloo or _can_connect(strategy.root_device, min(timeout, _TRIAL)))
    groups = _GROUPS[dist.group.WORLD]
    if groups.can_connect and (purpose, timeout) not in groups.made:
        with contextlib.nullcontext() if is_gloo else _on_interface_of_nccl():
            groups.made[purpose, timeout] = dist.new_group(backend="gloo", timeout=timeout)
    return groups.made.get((purpose, timeout))


def host_channel(strategy: pl.strategies.Strategy) -> tuple["dist.ProcessGroup | None", torch.device]:
    """The group and the device for a collective on flags. Without a host group, they are the default group's."""
    group = host_group(strategy)
    return group, strategy.root_device if group is None else torch.device("cpu")


def _can_connect(device: torch.device, timeout: timedelta) -> bool:
    """All ranks give the same answer."""

    def on_any_rank(flag: bool) -> bool:
        with torch.inference_mode(False):
            dist.all_reduce(count := torch.tensor([int(flag)], device=device))
        return bool(count.item())

    on_any_rank(False)  # so that the time limit starts together
    trial, reason = None, "on another rank"
    try:
        with _on_interface_of_nccl():
            trial = dist.new_group(backend="gloo", timeout=timeout)
        dist.monitored_barrier(trial, timeout)
        failed = False
    except (RuntimeError, ValueError) as error:
        failed, reason = True, str(error).partition("\n")[0]
    if failed := on_any_rank(failed):
        rank_zero_warn(
            f"The ranks could not connect by gloo ({reason}). Flags and checkpoint state go through "
            f"{dist.get_backend()} instead, which is slower. Set {_GLOO_INTERFACE} to the interface between the nodes."
        )
    if trial is not None:
        dist.destroy_process_group(trial)
    return not failed


@contextlib.contextmanager
def _on_interface_of_nccl() -> Iterator[None]:
    """Left alone, gloo takes the address of the host's name, which other nodes may be unable to reach."""
    setting = "" if _GLOO_INTERFACE in os.environ else os.environ.get("NCCL_SOCKET_IFNAME", "")
    names = matching_interfaces(setting, [name for _, name in socket.if_nameindex()]) if setting else []
    with contextlib.ExitStack() as stack:
        if name := next(filter(_has_address, names), None):
            os.environ[_GLOO_INTERFACE] = name
            stack.callback(os.environ.pop, _GLOO_INTERFACE)
        yield


def matching_interfaces(setting: str, names: list[str]) -> list[str]:
    """NCCL's syntax: prefixes with commas between them, after "^" to exclude them and "=" for whole names."""
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    patterns = tuple(filter(None, setting.removeprefix("=").split(",")))
    matches = [name for name in names if (name in patterns if setting.startswith("=") else name.startswith(patterns))]
    return sorted((name for name in names if (name in matches) != excludes), key=lambda name: name == "lo")


def _has_address(interface: str) -> bool:
    try:
        dist.ProcessGroupGloo.create_device(interface=interface)
    except RuntimeError:
        return False
    return True
