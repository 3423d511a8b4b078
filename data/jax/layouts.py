"""Puts batches on JAX devices: which rows of a global batch this process loads, and where they go.

On the CPU an aligned array is not copied: the JAX array keeps it alive.
"""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from restrike.data.buffers import RowBlocks, aligned_empty
from restrike.data.types import Batch, Layout

HostArray = np.ndarray | RowBlocks
# Below this size, aligning an array costs more than the copy that it spares.
_MIN_ALIGNED_BYTES = 1 << 14


class FieldLayout(Layout):
    """Places the fields of `output_map`, and `index`. This process loads shard `shard_id` of `num_shards`."""

    shard_id, num_shards = 0, 1

    def __init__(self, output_map: Sequence[str] | None) -> None:
        self._fields = None if output_map is None else list(dict.fromkeys([*output_map, "index"]))

    def place(self, batch: Batch) -> Batch:
        fields = list(batch) if self._fields is None else self._fields
        if missing := [field for field in fields if field not in batch]:
            raise ValueError(f"output_map names {missing}, which the batches lack. Pick among {list(batch)}.")
        return {
            field: self._array(field, batch[field]) if isinstance(batch[field], HostArray) else batch[field]
            for field in fields
        }

    @abstractmethod
    def _array(self, field: str, host: HostArray) -> jax.Array: ...


class GlobalLayout(FieldLayout):
    """Global arrays, under one sharding or one for each field."""

    def __init__(
        self, output_map: Sequence[str] | None, sharding: Sharding | Mapping[str, Sharding], batch_size: int
    ) -> None:
        super().__init__(output_map)
        self._by_field = dict(sharding) if isinstance(sharding, Mapping) else None
        shardings = list(sharding.values()) if isinstance(sharding, Mapping) else [sharding]
        self._first = shardings[0]
        runs = [_rows_by_device(each, batch_size) for each in shardings]
        self.shard_id, self.num_shards, held = _share_of_this_process(runs, batch_size)
        self._held = None if self.num_shards == 1 else held
        if all(device.platform == "cpu" for device in runs[0]):
            shortest = math.gcd(*(len(rows) for each in runs for rows in each.values()))
            self.blocks = batch_size // self.num_shards // shortest

    def _array(self, field: str, host: HostArray) -> jax.Array:
        sharding = self._first
        if self._by_field is not None and (field != "index" or field in self._by_field):
            if field not in self._by_field:
                raise ValueError(f"sharding has none for the field {field!r}. Add one, or leave it out of output_map.")
            sharding = self._by_field[field]
        try:
            return sharded(field, host, _for_rank(sharding, len(host.shape)), self._held)
        except ValueError as error:
            raise ValueError(
                f"sharding does not fit the field {field!r}, whose rows have shape {host.shape[1:]}: {error}. "
                "Give that field its own: sharding={field: sharding, ...}."
            ) from error


class PmapLayout(FieldLayout):
    """[devices, rows per device, ...]. As for `pmap`, each process holds arrays over its own devices."""

    def __init__(self, output_map: Sequence[str] | None, devices: Sequence[jax.Device], batch_size: int) -> None:
        super().__init__(output_map)
        local = [device for device in devices if device.process_index == jax.process_index()]
        if not local:
            raise ValueError(f"devices={devices!r} has none of this process. Pass jax.local_devices().")
        self.shard_id, self.num_shards, self._count = jax.process_index(), jax.process_count(), len(local)
        _check_divides(batch_size, self._count * self.num_shards)
        self._sharding = NamedSharding(Mesh(np.array(local), ("devices",)), PartitionSpec("devices"))
        self.blocks = self._count if local[0].platform == "cpu" else 1

    def _array(self, field: str, host: HostArray) -> jax.Array:
        rows = host.shape[0] // self._count

        def shard(where: tuple[slice, ...] | None) -> np.ndarray:
            assert where is not None
            first = (where[0].start or 0) * rows
            return narrowed(field, host[first : first + rows])[np.newaxis]

        return jax.make_array_from_callback((self._count, rows, *host.shape[1:]), self._sharding, shard)


def on_device(batch: Batch, device: jax.Device | None) -> Batch:
    return {
        field: jax.device_put(narrowed(field, value), device) if isinstance(value, np.ndarray) else value
        for field, value in batch.items()
    }


def sharded(field: str, host: HostArray, sharding: Sharding, held: np.ndarray | None = None) -> jax.Array:
    """A global array. `held` marks which of its rows `host` holds, if that is not all."""
    shape = host.shape if held is None else (len(held), *host.shape[1:])

    def shard(where: tuple[slice, ...] | None) -> np.ndarray:
        assert where is not None
        if not shape:
            return narrowed(field, np.asarray(host))
        start, stop, _ = where[0].indices(shape[0])
        first = start if held is None else int(held[:start].sum())
        return narrowed(field, host[first : first + stop - start][(slice(None), *where[1:])])

    # Unlike `device_put`, this takes shards that lie apart in memory, and it costs less than half as much.
    return jax.make_array_from_callback(shape, sharding, shard)


def narrowed(field: str, array: np.ndarray) -> np.ndarray:
    """`array` in the type that JAX would give it, which is one of 32 bits unless `jax_enable_x64` is set."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype) if array.itemsize > 4 else array.dtype
    if dtype == array.dtype:
        return array
    if array.nbytes < _MIN_ALIGNED_BYTES:
        narrow = array.astype(dtype)
    else:
        narrow = aligned_empty(array.shape, dtype)
        narrow[...] = array
    # Bytes compare several times faster than arrays of two types do, and this runs for every batch's `index`.
    if dtype.kind in "iu" and narrow.astype(array.dtype).tobytes() != array.tobytes():
        raise OverflowError(
            f"The field {field!r} holds {array.dtype} values, such as {array[narrow != array][0]}, that JAX would "
            f"silently cut to {dtype}. Make them smaller in an op, or call jax.config.update('jax_enable_x64', True)."
        )
    return narrow


@lru_cache(maxsize=256)
def _for_rank(sharding: Sharding, rank: int) -> Sharding:
    """`sharding` without the axes beyond `rank`, so that a sharding for images also fits their labels."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > rank:
        return NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:rank]), memory_kind=sharding.memory_kind)
    return sharding


def _rows_by_device(sharding: Sharding, batch_size: int) -> dict[jax.Device, range]:
    by_rows = _for_rank(sharding, 1)
    count = by_rows.num_devices
    _check_divides(batch_size, count // by_rows.shard_shape((count,))[0])
    return {device: range(batch_size)[where[0]] for device, where in by_rows.devices_indices_map((batch_size,)).items()}


def _share_of_this_process(runs: list[dict[jax.Device, range]], batch_size: int) -> tuple[int, int, np.ndarray]:
    """This process's shard, the number of shards, and a mask of its rows. Processes with equal rows share a shard."""
    masks = [defaultdict[int, np.ndarray](lambda: np.zeros(batch_size, bool)) for _ in runs]
    for by_process, by_device in zip(masks, runs, strict=True):
        for device, rows in by_device.items():
            by_process[device.process_index][rows.start : rows.stop] = True
    own = [by_process[jax.process_index()] for by_process in masks]
    shards = sorted({mask.tobytes() for by_process in masks for mask in by_process.values()}, reverse=True)
    table = np.array([np.frombuffer(shard, bool) for shard in shards])
    if (table.sum(0) != 1).any() or np.ptp(table.sum(1)) or any((mask != own[0]).any() for mask in own):
        raise ValueError(
            "sharding does not give every process an equal share of the rows that is the same in all fields, so a "
            "process cannot load only its own. Split the first axis of every field over the same mesh axis."
        )
    return shards.index(own[0].tobytes()), len(shards), own[0]


def _check_divides(batch_size: int, parts: int) -> None:
    if batch_size % parts:
        raise ValueError(
            f"batch_size={batch_size} is the global batch, and does not divide among {parts} devices. "
            f"Pass a multiple of {parts}, such as {math.ceil(batch_size / parts) * parts}."
        )
