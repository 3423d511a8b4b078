"""Lightning's own progress bars, redrawn by the clock. Told of every batch, they cost more than a small model."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from restrike.compat.lightning import RICH_BAR_GOES_BY_TIME, pl
from restrike.loops.hooks import Event, Listener

SECONDS_BETWEEN_REDRAWS = 0.1
_TQDM, _RICH = pl.callbacks.TQDMProgressBar, pl.callbacks.RichProgressBar


class PacedBar:
    """Takes the bar's place among the listeners of a batch-end event. A bar with a hook of its own keeps its place."""

    def __init__(self, batch_end: Event) -> None:
        self._draw: Callable[..., Any] | None = None
        self._due = 0.0
        self._skipped: tuple[int, ...] | None = None
        for number, listener in enumerate(batch_end.listeners):
            if _can_skip_batches(listener.owner, batch_end.name):
                self._draw, batch_end.listeners[number] = listener.call, Listener(listener.owner, self._batch_ended)

    def catch_up(self) -> None:
        """Show the last batch, whatever the time."""
        place, self._skipped = self._skipped, None
        if place is not None and self._draw is not None:
            self._draw(None, None, *place)
            self._due = monotonic() + SECONDS_BETWEEN_REDRAWS

    def _batch_ended(self, outputs: Any, batch: Any, *place: int) -> None:
        self._skipped = place
        if monotonic() >= self._due:
            self.catch_up()


def _can_skip_batches(owner: Any, hook: str) -> bool:
    if isinstance(owner, _RICH) and RICH_BAR_GOES_BY_TIME:
        stock: type = _RICH
    elif isinstance(owner, _TQDM) and owner.refresh_rate == 1:  # else it draws at multiples, which we might pass over
        stock = _TQDM
    else:
        return False
    return getattr(getattr(owner, hook), "__func__", None) is getattr(stock, hook)
