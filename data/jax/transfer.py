"""Hands host memory to JAX. On the CPU an aligned array is not copied: the JAX array keeps it alive."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from restrike.data.buffers import RowBlocks, aligned_empty
from restrike.data.types import Batch

HostArray = np.ndarray | RowBlocks
# Below this size, aligning an array costs more than the copy that it spares.
_MIN_ALIGNED_BYTES = 1 << 14


def on_device(batch: Batch, device: Any) -> Batch:
    return {
        field: jax.device_put(narrowed(field, value), device) if isinstance(value, np.ndarray) else value
        for field, value in batch.items()
    }


def sharded(field: str, host: HostArray, sharding: Sharding, held: np.ndarray | None = None) -> jax.Array:
    """A global array. `held` marks which of its rows `host` holds, if that is not all."""
    shape = host.shape if held is None else (len(held), *host.shape[1:])

    def shard(where: Any) -> np.ndarray:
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
