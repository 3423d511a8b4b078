"""Notices what the script changes in a reader or op of which workers have a copy."""

import contextlib
from collections.abc import Iterator

from restrike.data.workers.pool import CannotStartError
from restrike.data.workers.recipe import state_digest

# It covers the usual transforms, and takes a millisecond or two to pickle.
_MAX_SMALL_BYTES = 1 << 17
# Passing on a change costs several batches, so workers gain nothing if changes come more often than this.
_MIN_BATCHES_BETWEEN = 16


class Changes:
    """Each method tells whether something has changed since the last look.

    Attributes:
        by_value: Whether the globals of the user's modules are sent, and so count.
    """

    def __init__(self, parts: list[object]) -> None:
        self.by_value = True
        self._parts = parts
        self._digests: dict[int, tuple[bytes, int]] = {}
        self._quiet_looks = _MIN_BATCHES_BETWEEN

    def in_any_part(self) -> bool:
        return self._look(list(range(len(self._parts))))

    def in_small_parts(self) -> bool:
        """Quick enough for every batch."""
        changed = self._look([number for number, (_, size) in self._digests.items() if size <= _MAX_SMALL_BYTES])
        if changed and self._quiet_looks < _MIN_BATCHES_BETWEEN:
            raise CannotStartError("its reader or ops change every few batches")
        self._quiet_looks = 0 if changed else self._quiet_looks + 1
        return changed

    def _look(self, numbers: list[int]) -> bool:
        before = dict(self._digests)
        for number in numbers:
            with sending(type(self._parts[number]).__name__):
                self._digests[number] = state_digest(self._parts[number], by_value=self.by_value)
        return self._digests != before


@contextlib.contextmanager
def sending(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CannotStartError(f"its {what} cannot be sent ({type(error).__name__}: {error})") from error
