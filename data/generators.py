"""The generators of a whole batch. They draw what `order.sample_generator` would, at a tenth of its cost.

Most of that cost is NumPy's `SeedSequence`, whose hash is fixed for good. Here its last round, the only one that
depends on the sample, runs on all rows at once.
"""

from functools import lru_cache

import numpy as np
from numpy.random.bit_generator import ISeedSequence

from restrike.data.order import sample_generator

_WORD = 2**32
_MIX_LEFT, _MIX_RIGHT, _SHIFT = np.uint32(0xCA01F9DD), np.uint32(0x4973F715), np.uint32(16)
# The hash has used 20 multipliers by the time that it reaches the third key: 16 for the seed and 4 for the epoch.
_ENTROPY_MULTIPLIERS = np.array([0x43B0D7E5 * 0x931E8875**step % _WORD for step in range(20, 25)], np.uint32)
_STATE_MULTIPLIERS = np.array([0x8B51F9DD * 0x58F38DED**step % _WORD for step in range(9)], np.uint32)


def batch_generators(seed: int, epoch: int, draws: np.ndarray) -> list[np.random.Generator]:
    """They cannot `spawn`, so they are only for the built-in ops."""
    if max(epoch, int(draws.max())) >= _WORD:  # A longer key takes more rounds.
        return [sample_generator(seed, epoch, draw) for draw in draws.tolist()]
    pool = _MIX_LEFT * _pool(seed, epoch) - _MIX_RIGHT * _hash(draws.astype(np.uint32)[:, None], _ENTROPY_MULTIPLIERS)
    pool ^= pool >> _SHIFT
    states = _hash(np.hstack((pool, pool)), _STATE_MULTIPLIERS).astype("<u4").view("<u8").astype(np.uint64)
    return [np.random.Generator(np.random.PCG64(_Hashed(state))) for state in states]  # type: ignore[arg-type]


@lru_cache(maxsize=16)
def _pool(seed: int, epoch: int) -> np.ndarray:
    return np.random.SeedSequence(seed, spawn_key=(epoch,)).pool


def _hash(words: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    words = (words ^ multipliers[:-1]) * multipliers[1:]
    return words ^ (words >> _SHIFT)


class _Hashed(ISeedSequence):
    def __init__(self, state: np.ndarray) -> None:
        self._state = state

    def generate_state(self, n_words: int, dtype: object = np.uint32) -> np.ndarray:
        return self._state
