"""torch labels each batch for its profiler even when none runs. Leaving that out saves about what resuming costs."""

from collections.abc import Iterator
from typing import Any

from torch.autograd import _profiler_enabled
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter


def unlabelled(iterator: Iterator[Any]) -> Iterator[Any]:
    """The same batches. With workers, the label is too small a share to matter."""
    known = type(iterator) is _SingleProcessDataLoaderIter or is_torchdata_without_workers(iterator)
    return _Unlabelled(iterator) if known else iterator


def is_torchdata_without_workers(iterator: object) -> bool:
    return type(iterator).__name__ == "_StatefulSingleProcessDataLoaderIter" and hasattr(iterator, "_finished")


class _Unlabelled:
    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __iter__(self) -> "_Unlabelled":
        return self

    def __next__(self) -> Any:
        iterator = self._iterator
        if _profiler_enabled():
            return next(iterator)
        # torchdata's state holds both of these notes, which `__next__` would have taken.
        try:
            batch = iterator._next_data()
        except StopIteration:
            iterator._finished = True
            raise
        iterator._num_yielded += 1
        return batch
