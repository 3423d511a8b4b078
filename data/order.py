"""The order of an epoch, each sample's randomness, and the split of a step among shards.

Checkpoints store only a position in this order, so a change to any value computed here breaks every saved run.
"""

import hashlib
from functools import lru_cache

import numpy as np

# Positions are shuffled a block at a time, which spreads NumPy's cost per call over many batches.
_BLOCK = 16384
_MOST_SORTED = 4096
_ROUNDS = 8


def sample_indices(positions: range, size: int, *, seed: int, epoch: int, shuffle: bool) -> np.ndarray:
    """The reader's indices at a non-empty run of consecutive `positions` in one epoch over `size` samples.

    >>> sample_indices(range(2, 5), 10, seed=0, epoch=0, shuffle=False).tolist()
    [2, 3, 4]
    """
    if not shuffle:
        return np.arange(positions.start, positions.stop, dtype=np.int64)
    offset = positions.start % _BLOCK
    if offset + len(positions) <= _BLOCK:
        return _shuffled_block(positions.start - offset, size, seed, epoch)[offset : offset + len(positions)].copy()
    pieces = [
        _shuffled_block(start, size, seed, epoch)[max(positions.start - start, 0) : positions.stop - start]
        for start in range(positions.start - offset, positions.stop, _BLOCK)
    ]
    return np.concatenate(pieces)


def sample_generator(seed: int, epoch: int, index: int) -> np.random.Generator:
    """The generator that the ops of one sample share in one epoch."""
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(epoch, index))))


def shard_rows(step_size: int, batch_size: int, shard_id: int, num_shards: int) -> range:
    """The rows of one global step that go to one shard, when `step_size` samples are there to take.

    A full step gives each shard `batch_size` rows. A short one is split evenly, the first shards taking the extra.

    >>> [shard_rows(5, 4, shard_id, 3) for shard_id in range(3)]
    [range(0, 2), range(2, 4), range(4, 5)]
    """
    rows, extra = divmod(min(step_size, batch_size * num_shards), num_shards)
    start = shard_id * rows + min(shard_id, extra)
    return range(start, start + rows + (shard_id < extra))


def loss_weight(own_rows: int, step_rows: int, num_shards: int) -> float:
    """A shard's rows over the mean of all shards'. With it, their mean gradient is the mean over the step's rows."""
    return own_rows * num_shards / step_rows


def shuffled(positions: np.ndarray, size: int, seed: int, epoch: int) -> np.ndarray:
    """What is at each of `positions` in a random permutation of `range(size)`."""
    if size <= _MOST_SORTED:
        # A Feistel network over a few bits favours some orders. Sorting by a hash does not.
        return np.argsort(hashed(np.arange(size), seed, epoch), kind="stable").astype(np.int64)[positions]
    bits, keys = (size - 1).bit_length(), _keys(seed, epoch)
    indices = _feistel(positions.astype(np.uint64), bits, keys)
    # The network permutes a power of two. Following each stray value until it is back in range permutes `size`.
    while (strays := np.flatnonzero(indices >= np.uint64(size))).size:
        indices[strays] = _feistel(indices[strays], bits, keys)
    return indices.astype(np.int64)


def hashed(values: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """64 random bits for each of some whole numbers."""
    keys = _keys(seed, epoch)
    return _mix(_mix(values.astype(np.uint64) ^ keys[0]) ^ keys[1])


def derived_seed(seed: int, purpose: str) -> int:
    """A seed whose draws are unrelated to those of `seed` itself."""
    return int.from_bytes(hashlib.shake_128(f"{seed}/{purpose}".encode()).digest(8), "little")


@lru_cache(maxsize=16)
def _shuffled_block(start: int, size: int, seed: int, epoch: int) -> np.ndarray:
    return shuffled(np.arange(start, min(start + _BLOCK, size)), size, seed, epoch)


def _keys(seed: int, epoch: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(f"{seed} {epoch}".encode()).digest(8 * _ROUNDS), dtype="<u8")


def _feistel(values: np.ndarray, bits: int, keys: np.ndarray) -> np.ndarray:
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> np.uint64(right_bits), values & np.uint64((1 << right_bits) - 1)
    for key in keys:
        left, right = right, left ^ (_mix(right ^ key) >> np.uint64(64 - left_bits))
        left_bits, right_bits = right_bits, left_bits
    return (left << np.uint64(right_bits)) | right


def _mix(values: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64: every bit of the input moves every bit of the output."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
