"""LightningCLI refuses to start where its `config.yaml` exists, which is so at every restart with "auto"."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from restrike.compat.callbacks import callbacks_of
from restrike.compat.lightning import NAMESPACE, TrainerFn, pl
from restrike.compat.overrides import overriding

if TYPE_CHECKING:
    from restrike.compat.lightning import SaveConfigCallback


def config_savers(trainer: pl.Trainer) -> list["SaveConfigCallback"]:
    cli = sys.modules.get(f"{NAMESPACE}.cli")  # which is slow to import
    return callbacks_of(trainer, cli.SaveConfigCallback) if cli else []


@contextmanager
def replacing_config(trainer: pl.Trainer, *, is_auto: bool, resumes: bool) -> Iterator[None]:
    """Every rank enters it. Rank 0 must know whether the fit `resumes`."""
    with ExitStack() as stack:
        if is_auto and trainer.state.fn == TrainerFn.FITTING:
            for saver in config_savers(trainer):
                stack.enter_context(_replacing(trainer, saver, resumes=resumes))
        yield


@contextmanager
def _replacing(trainer: pl.Trainer, saver: "SaveConfigCallback", *, resumes: bool) -> Iterator[None]:
    """A resume writes only once it trains, so that one which is refused leaves the earlier run's file."""
    postponed: list[Callable[[], None]] = []

    def set_up(stock: Callable[..., None], *args: object, **kwargs: object) -> None:
        if trainer.strategy.broadcast(resumes):
            postponed.append(lambda: stock(*args, **kwargs))
        else:
            stock(*args, **kwargs)

    def start(stock: Callable[..., None], *args: object, **kwargs: object) -> None:
        while postponed:
            postponed.pop()()
        stock(*args, **kwargs)

    given, saver.overwrite = saver.overwrite, True
    try:
        with overriding(saver, setup=set_up, on_train_start=start):
            yield
        saver.already_saved = True  # or a `test` after a finished run would be refused
    finally:
        saver.overwrite = given
