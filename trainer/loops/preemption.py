"""What the loops do about a signal once all ranks have agreed on it."""

from restrike.compat.access import save_on_signal, signals_of
from restrike.compat.lightning import TrainerFn, pl


def stop_if_signalled(trainer: pl.Trainer) -> None:
    signals = signals_of(trainer)
    if signals.agreed is None:
        return
    worth_saving = trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking
    if worth_saving and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        save_on_signal(trainer)
    signals.exit()


def agree_and_stop_if_signalled(trainer: pl.Trainer) -> None:
    signals_of(trainer).agree()
    stop_if_signalled(trainer)
