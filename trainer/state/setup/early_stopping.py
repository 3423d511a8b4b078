"""Puts a changed patience into effect. EarlyStopping saves it with its state, so loading undoes the change."""

from collections.abc import Collection

from restrike.compat.callbacks import callbacks_of
from restrike.compat.lightning import pl
from restrike.state.fit_state import LoadedCheckpoint
from restrike.state.setup.description import callback_name

_NOT_STOPPED = {"stopped_epoch": 0, "stopping_reason": 0, "stopping_reason_message": None}


class PatienceChanges:
    """Make it before the callbacks are loaded."""

    def __init__(self, trainer: pl.Trainer, changed: Collection[str]) -> None:
        stoppers = callbacks_of(trainer, pl.callbacks.EarlyStopping)
        self._given = [(one, one.patience) for one in stoppers if f"{callback_name(one)}.patience" in changed]

    def revoke_stops(self, checkpoint: LoadedCheckpoint) -> None:
        """A run that had run out of patience, and now has more, goes on. Call it once the callbacks are loaded."""
        reasons = [part.get("stop_reasons") for part in (checkpoint.components, checkpoint.truncation or {})]
        for stopper, patience in self._given:
            for reason in filter(None, reasons):
                if stopper.patience <= stopper.wait_count < patience and stopper.state_key in reason["stopped_by"]:
                    reason["stopped_by"].remove(stopper.state_key)
                    reason["stop_is_pending"] &= bool(reason["stopped_by"])

    def apply(self) -> None:
        """Call it once nothing will load the callbacks again."""
        for stopper, patience in self._given:
            goes_on = stopper.patience <= stopper.wait_count < patience
            stopper.load_state_dict({**stopper.state_dict(), **(_NOT_STOPPED if goes_on else {}), "patience": patience})
