"""Non-persistent buffers that training changes, such as a memory bank. The module's `state_dict` leaves them out."""

import zlib
from typing import NamedTuple, TypedDict

import torch

from restrike.compat.buffers import non_persistent_buffers
from restrike.data.errors import warn_resume
from restrike.data.sources import methods
from restrike.data.sources.devices import devices_of, on_devices
from restrike.data.sources.kinds import SCALARS
from restrike.plugins.tensors import is_sharded
from restrike.state.component import Component
from restrike.state.fit_state import FitState

Summary = tuple[str, int]  # shape, type and kind of device; and a checksum


class ChangedBuffer(TypedDict):
    value: torch.Tensor | None
    devices: list[str]
    attributes: dict[str, object]  # the numbers and flags that are set along with it, such as a cache's length


class BuffersState(TypedDict):
    changed: dict[str, ChangedBuffer]
    unchanged: dict[str, Summary]


class _Buffer(NamedTuple):
    layer: torch.nn.Module
    name: str
    value: torch.Tensor | None


class Buffers(Component[BuffersState]):
    """One that never changes is left to the constructor, so that a resume may build it otherwise on purpose."""

    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        self._unchanged = {path: _summary(one.value) for path, one in self._buffers().items()}

    def state_dict(self) -> BuffersState:
        buffers, home = self._buffers(), self.trainer.strategy.root_device
        self._unchanged = {
            path: first
            for path, first in self._unchanged.items()
            if path in buffers and _summary(buffers[path].value) == first
        }
        changed = {
            path: ChangedBuffer(
                value=None if value is None else value.detach().to("cpu", copy=True),
                devices=devices_of(value, home),
                attributes=_set_along_with(layer, name),
            )
            for path, (layer, name, value) in buffers.items()
            if path not in self._unchanged
        }
        return BuffersState(changed=changed, unchanged=dict(self._unchanged))

    def load_state_dict(self, state: BuffersState) -> None:
        layers = dict(self.trainer.lightning_module.named_modules())
        for path, saved in state["changed"].items():
            place, _, name = path.rpartition(".")
            if (layer := layers.get(place)) is None:
                continue
            own = non_persistent_buffers(layer)
            if name not in own and hasattr(layer, name):  # it has become persistent, or is no buffer any more
                continue
            self._unchanged.pop(path, None)
            value, present = (
                on_devices(saved["value"], saved["devices"], self.trainer.strategy.root_device),
                own.get(name),
            )
            if value is not None and present is not None and _can_overwrite(present, value):
                present.detach().copy_(value)  # other layers may hold it too
            else:
                layer.register_buffer(name, value, persistent=False)
            vars(layer).update(saved["attributes"])

    def warn_if_inexact(self, state: BuffersState) -> None:
        buffers = self._buffers()
        now = {path: _summary(buffers[path].value) for path in state["unchanged"] if path in buffers}
        saved = state["unchanged"]
        if other := [path for path, one in now.items() if one[0] == saved[path][0] and one[1] != saved[path][1]]:
            warn_resume(
                f"The non-persistent buffers {other[:5]} have other values than in the saved run, which never changed "
                "them and so did not save them. If they are drawn at random, seed that or make them persistent."
            )

    def _buffers(self) -> dict[str, _Buffer]:
        return {
            f"{place}.{name}".removeprefix("."): _Buffer(layer, name, value)
            for place, layer in self.trainer.lightning_module.named_modules()
            for name, value in non_persistent_buffers(layer).items()
            if value is None or not (value.is_meta or torch.nn.parameter.is_lazy(value) or is_sharded(value))
        }


def _summary(buffer: torch.Tensor | None) -> Summary:
    if buffer is None:
        return "", 0
    host = buffer.detach().cpu()
    if host.layout is not torch.strided:
        host = host.to_sparse().coalesce().values()
    host = host.dequantize() if host.is_quantized else host.resolve_conj()
    data = host.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return f"{tuple(buffer.shape)} {buffer.dtype} {buffer.device.type}", zlib.crc32(data.numpy().data)


def _can_overwrite(present: torch.Tensor, value: torch.Tensor) -> bool:
    is_plain = present.layout is value.layout is torch.strided and not present.is_inference()
    return is_plain and present.shape == value.shape and 0 not in present.stride()


def _set_along_with(layer: torch.nn.Module, buffer: str) -> dict[str, object]:
    names = {
        name
        for function, assigned in methods.assignments(type(layer)).items()
        if buffer in assigned or buffer in function.__code__.co_consts
        for name in assigned
    }
    return {name: value for name, value in vars(layer).items() if name in names and type(value) in SCALARS}
