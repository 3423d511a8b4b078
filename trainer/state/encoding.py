"""Rewrites state with only the types that `torch.load(weights_only=True)` accepts, and back."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

_TAG = "restrike.type"
_SCALARS = (bool, int, float, str, type(None))
_FACTORIES: dict[str | None, type | None] = {
    None: None,
    **{kind.__name__: kind for kind in (list, set, dict, int, float)},
}
_LONG = 256  # from here on a list of integers is smaller, and much faster to load, as a tensor


def encode(value: Any) -> Any:
    """A copy that shares no tensor with `value`. What cannot be rewritten is kept as it is."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return _plain(value.detach().to("cpu", copy=True))
    if kind in (dict, OrderedDict):
        if all(type(key) in _SCALARS and key != _TAG for key in value):
            return kind((key, encode(member)) for key, member in value.items())
        return {_TAG: "dict", "items": encode(list(value.items()))}
    if kind is Counter:
        return {_TAG: "Counter", "items": encode(dict(value))}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        factory = getattr(value.default_factory, "__name__", None)
        return {_TAG: "defaultdict", "items": encode(dict(value)), "factory": factory}
    if kind in (list, tuple):
        if len(value) >= _LONG and set(map(type, value)) == {int} and max(map(abs, value)) < 2**63:
            return {_TAG: f"integer {kind.__name__}", "items": torch.from_numpy(np.array(value, dtype=np.int64))}
        return kind(encode(member) for member in value)
    if kind in (set, frozenset, deque):
        items = encode(list(value))
        return {_TAG: kind.__name__, "items": items, "maxlen": getattr(value, "maxlen", None)}
    if kind is bytes:
        return {_TAG: "bytes", "bytes": _byte_tensor(value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        tag = "array" if isinstance(value, np.ndarray) else "numpy scalar"
        return {_TAG: tag, "dtype": value.dtype.str, "shape": value.shape, "bytes": _byte_tensor(value.tobytes())}
    return value


def decode(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple):
        return kind(map(decode, value))
    if kind not in (dict, OrderedDict):
        return value
    match value.get(_TAG):
        case None:
            return kind((key, decode(member)) for key, member in value.items())
        case "integer list":
            return value["items"].tolist()
        case "integer tuple":
            return tuple(value["items"].tolist())
        case "Counter":
            return Counter(decode(value["items"]))
        case "defaultdict":
            return defaultdict(_FACTORIES[value["factory"]], decode(value["items"]))
        case "deque":
            return deque(decode(value["items"]), value["maxlen"])
        case "dict" | "set" | "frozenset" as tag:
            return {"dict": dict, "set": set, "frozenset": frozenset}[tag](decode(value["items"]))
        case "bytes":
            return value["bytes"].cpu().numpy().tobytes()
        case tag:
            array = np.frombuffer(value["bytes"].cpu().numpy().tobytes(), value["dtype"]).reshape(value["shape"])
            return array.copy() if tag == "array" else array[()]


def is_encodable(value: object) -> bool:
    """Whether `value` is only numbers, strings, tensors and arrays, in the containers that `encode` knows."""
    is_known = type(value) in (list, tuple, dict, OrderedDict, defaultdict, Counter, deque, set, torch.Size)
    if is_known and isinstance(value, Iterable) and getattr(value, "default_factory", None) in _FACTORIES.values():
        return all(map(is_encodable, value.items() if isinstance(value, dict) else value))
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV"
    return is_array or type(value) in _SCALARS or isinstance(value, torch.Tensor)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """A subclass, such as MONAI's MetaTensor, would be saved with its class and attributes."""
    if type(tensor) is torch.Tensor or hasattr(tensor, "device_mesh"):  # a DTensor is one rank's part of a whole
        return tensor
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return tensor.as_subclass(torch.Tensor)
    plain = torch.empty(tensor.shape, dtype=tensor.dtype)  # it wraps other tensors, and has no memory of its own
    plain.copy_(tensor)
    return plain


def _byte_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())
