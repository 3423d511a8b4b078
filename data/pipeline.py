"""The recipe for a stream of batches."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from restrike.data import checks
from restrike.data.iterator import PipelineIterator
from restrike.data.types import Op, Reader


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """An immutable recipe: where samples come from, what is done to each, and how they are batched.

    >>> from restrike.data import readers
    >>> pipeline = Pipeline(readers.arrays(x=np.arange(5)), batch_size=2)
    >>> [batch["x"].tolist() for batch in pipeline.iterator(output="numpy")]
    [[0, 1], [2, 3], [4]]

    Args:
        reader: Anything with `__len__`, and a `__getitem__` that returns a dict.
        ops: Callables `op(sample, rng) -> sample`, applied in turn. They must take all their randomness from `rng`.
        batch_size: Rows in the batch of one shard. It must be set by the time that an iterator is made.
        shuffle: Whether each epoch has its own random order.
        seed: Sets the order and the ops' randomness.
        num_threads: Threads that load samples. 0 loads in the caller's thread, and None chooses.
        last_batch: What becomes of an incomplete last step: "partial", "drop" or "fill".
        prefetch: The most batches that are loaded ahead of the caller.
    """

    reader: Reader
    ops: Sequence[Op] = ()
    _: dataclasses.KW_ONLY
    batch_size: int | None = None
    shuffle: bool = False
    seed: int = 0
    num_threads: int | None = None
    last_batch: str = "partial"
    prefetch: int = 2

    def __post_init__(self) -> None:
        _check_reader(self.reader)
        checks.last_batch(self.last_batch)
        checks.flags(shuffle=self.shuffle)
        checked = {
            "ops": _checked_ops(self.ops),
            "seed": checks.seed(self.seed),
            "prefetch": checks.whole_number("prefetch", self.prefetch, least=0),
        }
        if self.batch_size is not None:
            checked["batch_size"] = checks.whole_number("batch_size", self.batch_size, least=1)
        if self.num_threads is not None:
            checked["num_threads"] = checks.whole_number("num_threads", self.num_threads, least=0)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def replace(self, **changes: Any) -> "Pipeline":
        """A copy with some settings changed, such as `pipeline.replace(batch_size=128)`."""
        return dataclasses.replace(self, **changes)

    def iterator(
        self,
        output: str = "torch",
        shard_id: int = 0,
        num_shards: int = 1,
        device: Any = None,
        *,
        filler: bool = False,
    ) -> PipelineIterator:
        """A new iterator at the start of epoch 0. It loads nothing until a batch is asked for.

        Args:
            output: The kind of array in a batch: "torch", "numpy" or "jax".
            shard_id: Which slice of each global step this iterator yields.
            num_shards: How many iterators share the data.
            device: Where torch or JAX batches are put. A last `ops.Normalize` then runs on a torch device.
            filler: If a short last step leaves this shard no rows, yield one row with `index == -1`, not nothing.
        """
        return PipelineIterator(self, output, shard_id, num_shards, device, filler=filler)


def _check_reader(reader: Any) -> None:
    if isinstance(reader, str | os.PathLike):
        raise TypeError(f"reader={reader!r} is a path. Pass readers.file({reader!r}).")
    if isinstance(reader, np.ndarray) or (isinstance(reader, dict) and 0 not in reader):
        raise TypeError(f"reader is a bare {type(reader).__name__}. Pass readers.arrays(x=..., y=...).")
    checks.random_access("reader", reader)
    if len(reader) == 0:
        raise ValueError(f"reader, a {type(reader).__name__}, has no samples. A pipeline needs at least one.")


def _checked_ops(ops: Any) -> tuple[Op, ...]:
    if not isinstance(ops, Sequence):
        raise TypeError(f"ops={ops!r} is not a list. Pass a list of callables, even for one op.")
    for position, op in enumerate(ops):
        if isinstance(op, type):
            raise TypeError(f"ops[{position}] is the class {op.__name__}. Pass an instance: {op.__name__}(...).")
        if not callable(op):
            raise TypeError(f"ops[{position}]={op!r} is not callable. An op is op(sample, rng) -> sample.")
    return tuple(ops)
