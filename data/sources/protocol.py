"""The one protocol through which every kind of data reaches the loops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True, kw_only=True)
class Shard:
    """This process's place among those that share a loader."""

    rank: int = 0
    count: int = 1
    from_first_rank: Callable[[Any], Any] = _unchanged  # a broadcast: every rank gets what rank 0 passed


class Source(Protocol):
    """Batches in passes, and a position that can be saved."""

    name: str
    kind: str  # saved with the state, which only a source of the same kind can load
    splits_anew: bool  # its position is one in the order that all ranks share, so it holds for any number of them

    def start(self, epoch: int, limit: int | None) -> None:
        """Begin a new pass. At most `limit` batches are taken; with None the consumer may read one ahead."""

    def __next__(self) -> Any:
        """The next batch of this pass; StopIteration at its end."""

    def has_next(self) -> bool | None:
        """Whether the pass has another batch. With None, the consumer finds out by reading ahead."""
        return None

    def share(self, number: int) -> float:
        """This rank's rows in a fetched batch, over the mean of all ranks' rows: 1 but in a short step; 0, a filler."""

    def state_dict(self, consumed: int, *, finished: bool = False) -> dict[str, Any]:
        """The position after the first `consumed` batches of this pass, whatever was fetched beyond them.

        With `finished`, no more batches of the pass will be taken.
        """

    def load_state_dict(self, state: dict[str, Any], *, finished: bool) -> int:
        """Return to a saved position, and say how many batches of the pass lie before it.

        `next` then continues that pass. With `finished`, `start` is called instead.
        """

    def close(self) -> None:
        """Stop threads and workers. `state_dict` and `start` still work afterwards."""
