"""Lightning's own progress bars, redrawn by the clock. Called for every batch, they cost more than a small model."""

import math
from collections.abc import Callable
from time import monotonic

from restrike.compat.callbacks import STOCK_BARS, training_meter
from restrike.compat.lightning import RICH_BAR_GOES_BY_TIME, pl
from restrike.loops.hooks import Event, Listener

SECONDS_BETWEEN_REDRAWS = 0.1
_TQDM, _RICH = pl.callbacks.TQDMProgressBar, pl.callbacks.RichProgressBar


class ThrottledBar:
    """Takes the bar's place among the listeners of a batch-end event. A bar with a hook of its own keeps its place."""

    def __init__(self, batch_end: Event) -> None:
        self._draw: Callable[..., object] | None = None
        self._due = 0.0
        self._undrawn: tuple[int, ...] | None = None
        for number, listener in enumerate(batch_end.listeners):
            if _can_skip_batches(listener.owner, batch_end.name):
                self._draw, batch_end.listeners[number] = listener.call, Listener(listener.owner, self._batch_ended)

    def catch_up(self) -> None:
        """Show the last batch, whatever the time."""
        indices, self._undrawn = self._undrawn, None
        if indices is not None and self._draw is not None:
            self._draw(None, None, *indices)
            self._due = monotonic() + SECONDS_BETWEEN_REDRAWS

    def _batch_ended(self, outputs: object, batch: object, *indices: int) -> None:
        self._undrawn = indices
        if monotonic() >= self._due:
            self.catch_up()


def position_bar(trainer: pl.Trainer, batches_done: int) -> None:
    """Start the bar at `batches_done`, with a rate that counts only the batches run from here on."""
    bar = trainer.progress_bar_callback
    if not isinstance(bar, STOCK_BARS) or not bar.is_enabled:
        return
    left = bar.total_train_batches
    if trainer.max_epochs == -1 and trainer.max_steps > 0:  # then Lightning's total is the steps that are left
        takes_over = getattr(trainer.strategy, "takes_over_optimization", False)
        rate = trainer.strategy.updates_per_batch if takes_over else 1 / trainer.accumulate_grad_batches  # type: ignore[attr-defined]
        left = math.ceil(round((trainer.max_steps - trainer.global_step) / rate, 6))
        left -= batches_done % trainer.accumulate_grad_batches * (not takes_over)  # those already in the next step
    total = max(min(trainer.num_training_batches, batches_done + left), batches_done)  # a limit may have been lowered
    if isinstance(bar, pl.callbacks.TQDMProgressBar):
        meter = bar.train_progress_bar
        meter.total = None if total == float("inf") else total
        meter.n = meter.initial = meter.last_print_n = batches_done
        meter.refresh()
    elif bar.progress is not None and bar.train_progress_bar_id is not None:
        bar.progress.reset(bar.train_progress_bar_id, total=total, completed=batches_done)


def ends_at_max_steps(trainer: pl.Trainer) -> bool:
    """Whether `max_steps` decides the bar's total. A subclass that counts in its own way keeps its total."""
    kind = type(trainer.progress_bar_callback)
    names = ("on_train_epoch_start", "on_train_batch_end", "total_train_batches")
    is_stock = any(all(getattr(kind, name, None) is getattr(stock, name) for name in names) for stock in STOCK_BARS)
    return is_stock and trainer.max_epochs == -1 and trainer.max_steps > 0


def forget_bar_position(trainer: pl.Trainer) -> None:
    """Before an epoch. tqdm is drawn at 0 while it still counts from `position_bar`'s start: a negative rate."""
    bar = trainer.progress_bar_callback
    if isinstance(bar, _TQDM) and (meter := training_meter(bar)) is not None and getattr(meter, "initial", None):
        meter.n = meter.initial = 0


def _can_skip_batches(owner: object, hook: str) -> bool:
    if isinstance(owner, _RICH) and RICH_BAR_GOES_BY_TIME:
        stock: type = _RICH
    elif isinstance(owner, _TQDM) and owner.refresh_rate == 1:  # else it draws at multiples, which we might pass over
        stock = _TQDM
    else:
        return False
    return getattr(getattr(owner, hook), "__func__", None) is getattr(stock, hook)
