"""Brings all ranks' state to the rank that writes the file: one rank at a time, and what rank 0 has too only once."""

import hashlib
import io
import math
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from restrike.compat import ranks
from restrike.compat.host_groups import host_channel
from restrike.compat.lightning import pl
from restrike.state import spool
from restrike.state.schema import RankState

_BLOCK = 2**23  # bytes; smaller tensors travel together


class _Entry(NamedTuple):
    """All of a tensor but its bytes, which have this digest."""

    digest: bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * torch.empty(0, dtype=self.dtype).element_size()


_Contents = tuple[bytes, list[list[_Entry]]]  # a pickled state, and the blocks of its tensors


def gather_states(trainer: pl.Trainer, own: RankState, replicated: set[str]) -> list[RankState]:
    """Every rank must call this. One that writes no file gets only `own`.

    `own` is encoded. Only rank 0's has the rows `replicated` in the result, but they are never sent from the others.
    """
    if not ranks.is_connected(trainer):
        return [own]
    everywhere, rank = _may_write_on_any_rank(trainer.strategy), trainer.global_rank
    channel, receives = _Channel(trainer.strategy, everywhere), everywhere or rank == 0
    sources = range(0 if everywhere else 1, trainer.world_size)
    with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
        parcel = _Parcel(own if rank == 0 and everywhere else _without(own, replicated))
        of_first = channel.from_first(set(parcel.tensors))
        blocks = _blocks([entry for entry in parcel.tensors if rank == 0 or entry not in of_first])
        sizes = ranks.gather(trainer, [_size(block) for block in blocks] if rank in sources else [])
        large = [size for source in sources if source != rank for size in sizes[source] if size >= spool.SMALL]
        disk = spool.Spool(large) if receives and large else None
        states, known = [own] * (trainer.world_size if receives else 1), dict(parcel.tensors)
        for source in sources:
            if source == rank:
                channel.send_object((parcel.pickled, blocks))
                for block in blocks:
                    parts = [_bytes(parcel.tensors[entry]) for entry in block]
                    channel.send(torch.cat(parts) if len(parts) > 1 else parts[0])
            elif receives:
                states[source] = _shared(_receive(channel, source, known, disk), states[0])
            elif channel.broadcasts:
                channel.receive_object(source)
                for size in sizes[source]:
                    channel.receive(source, torch.empty(size, dtype=torch.uint8, device="cpu"))
    return states


def own_copy(value: Any) -> Any:
    """A loaded tensor may be a view of the file, or stand for equal ones of other components and ranks."""
    if type(value) in (dict, OrderedDict, defaultdict, Counter):
        members = value.copy()
        for key, member in value.items():
            members[key] = own_copy(member)
        return members
    if type(value) is deque:
        return deque(map(own_copy, value), value.maxlen)
    if type(value) in (list, tuple):
        return type(value)(map(own_copy, value))
    if type(value) is not torch.Tensor:
        return value
    copy = value.clone()
    if value.layout is torch.strided and value.numel() >= spool.SMALL:
        spool.release()
    return copy


def _may_write_on_any_rank(strategy: pl.strategies.Strategy) -> bool:
    """As DeepSpeed does, or a subclass that writes a copy on each node."""
    home = type(strategy).save_checkpoint.__module__
    stock = [f"{pl.__name__}.strategies.{name}" for name in ("strategy", "fsdp", "model_parallel")]
    return not (home.startswith("restrike.") or home in stock or getattr(strategy, "shards_parameters", False))


def _without(state: RankState, keys: set[str]) -> RankState:
    components, truncation = (
        part and {key: value for key, value in part.items() if key not in keys}
        for part in (state["components"], state["truncation"])
    )
    return RankState(components=components or {}, truncation=truncation)


def _receive(
    channel: "_Channel", source: int, known: dict[_Entry, torch.Tensor], disk: spool.Spool | None
) -> RankState:
    pickled, blocks = channel.receive_object(source)
    for block in blocks:
        size = _size(block)
        data = disk.new_block(size) if disk and size >= spool.SMALL else torch.empty(size, dtype=torch.uint8)
        channel.receive(source, data)
        spool.release()
        for entry, part in zip(block, data.split([entry.size for entry in block]), strict=True):
            known.setdefault(entry, part.view(entry.dtype).as_strided(entry.shape, entry.stride))
    return _Unpacker(pickled, known).load()


def _blocks(entries: list[_Entry]) -> list[list[_Entry]]:
    """Each has one type, since torch saves no storage with views of several."""
    blocks: list[list[_Entry]] = []
    size = 0
    for entry in sorted(entries, key=lambda entry: str(entry.dtype)):
        if not blocks or blocks[-1][0].dtype != entry.dtype or size + entry.size > _BLOCK:
            blocks.append([])
            size = 0
        blocks[-1].append(entry)
        size += entry.size
    return blocks


def _size(block: list[_Entry]) -> int:
    return sum(entry.size for entry in block)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _shared(value: Any, first: Any) -> Any:
    """`value`, with each part that `first` has in the same place replaced by that one. A file holds an object once."""
    kind = type(value)
    if kind is not type(first):
        return value
    if kind in (dict, OrderedDict):
        value = kind((key, _shared(member, first.get(key))) for key, member in value.items())
        is_same = list(value) == list(first) and all(value[key] is first[key] for key in value)
    elif kind in (list, tuple):
        value = kind([*map(_shared, value, first), *value[len(first) :]])
        is_same = len(value) == len(first) and all(one is other for one, other in zip(value, first, strict=True))
    else:
        is_same = value.hex() == first.hex() if kind is float else kind in (int, str) and value == first
    return first if is_same else value


class _Parcel(pickle.Pickler):
    """A state as a pickle, and the dense tensors that it refers to."""

    def __init__(self, state: RankState) -> None:
        super().__init__(file := io.BytesIO())
        self.tensors: dict[_Entry, torch.Tensor] = {}
        self.dump(state)
        self.pickled = file.getvalue()

    def persistent_id(self, value: object) -> _Entry | None:
        if type(value) is not torch.Tensor or value.layout is not torch.strided or value.device.type != "cpu":
            return None
        if value.requires_grad or value.is_quantized or value.is_nested or value.is_conj() or value.is_neg():
            return None
        if not 0 < value.untyped_storage().nbytes() == value.numel() * value.element_size():
            return None
        entry = _Entry(
            hashlib.sha256(_bytes(value).numpy().data).digest(), value.dtype, (*value.shape,), value.stride()
        )
        self.tensors.setdefault(entry, value)
        return entry


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: dict[_Entry, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, entry: _Entry) -> torch.Tensor:
        return self._tensors[entry]


class _Channel:
    """From one rank to rank 0. It broadcasts if all ranks listen, or if there is no host group."""

    def __init__(self, strategy: pl.strategies.Strategy, to_all: bool) -> None:
        self._group, self._device = host_channel(strategy)
        self._rank, self.broadcasts = dist.get_rank(), to_all or self._group is None

    def from_first(self, value: set[_Entry]) -> set[_Entry]:
        dist.broadcast_object_list(holder := [value], 0, self._group)
        return holder[0]

    def send(self, data: torch.Tensor) -> None:
        if self.broadcasts:
            dist.broadcast(data.to(self._device), self._rank, self._group)
        else:
            dist.send(data, 0, self._group)

    def receive(self, source: int, data: torch.Tensor) -> None:
        if self.broadcasts:
            dist.broadcast(arrived := data.to(self._device), source, self._group)
            data.copy_(arrived)
        else:
            dist.recv(data, source, self._group)

    def send_object(self, value: _Contents) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        self.send(torch.tensor([len(data)], device="cpu"))
        self.send(data)

    def receive_object(self, source: int) -> _Contents:
        self.receive(source, size := torch.tensor([0], device="cpu"))
        self.receive(source, data := torch.empty(int(size), dtype=torch.uint8, device="cpu"))
        return pickle.loads(data.numpy().tobytes())
