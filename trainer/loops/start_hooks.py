"""A resume calls the start hooks again, to set up what no checkpoint holds. This undoes what they do to the rest."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from restrike.compat.callbacks import ModelCheckpoint
from restrike.compat.lightning import pl, rank_zero_info
from restrike.data.errors import warn_resume
from restrike.loops.hooks import Event, is_override, only_displays
from restrike.plugins import FSDPPlugin
from restrike.state.fit_state import LoadedCheckpoint
from restrike.state.optimizers import OptimizerSnapshot

# Their start hooks change nothing that a checkpoint holds.
_STATELESS_AT_START = (ModelCheckpoint, pl.callbacks.Timer, pl.callbacks.LearningRateMonitor, FSDPPlugin)


class StartHookGuard:
    """An optimizer's mode and the weights that go with it are always undone together, or kept together.

    They are kept if the file was saved `after_end_hooks` that the longer run would not have called. Those may have
    switched the mode, and it is the start hooks' job to switch it back.
    """

    def __init__(self, trainer: pl.Trainer, checkpoint: LoadedCheckpoint, *, after_end_hooks: bool) -> None:
        self._trainer, self._checkpoint, self._after_end_hooks = trainer, checkpoint, after_end_hooks
        self._reloads = trainer.precision == "64-true"  # Lightning loads the weights before it widens the parameters
        self._keeps_parameters = False

    @contextmanager
    def around(self, event: Event) -> Iterator[None]:
        if not _may_change_state(event):
            yield
            return
        before, self._reloads = OptimizerSnapshot(self._trainer), True
        yield
        if event.name != "on_train_start":
            before.restore_schedule()
        elif self._checkpoint.components and (changes := before.changes()):
            # This is how people change a learning rate on resume, so it is not undone.
            warn_resume(
                f"`on_train_start` changed the restored {', and the '.join(changes)}. "
                "If that is meant only for a fresh start, do it `if not trainer.is_resuming`."
            )
        if before.mode_changed() and (self._after_end_hooks or not self._checkpoint.components):
            self._keeps_parameters = True
        elif before.mode_changed() or event.name != "on_train_start":
            before.restore_states()

    def finish(self) -> None:
        if not self._reloads or not self._checkpoint.components:
            return
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        parameters = [one for group in groups for one in group["params"]] if self._keeps_parameters else []
        kept = [parameter.detach().to("cpu", copy=True) for parameter in parameters]
        loaded = self._checkpoint.reload()
        with torch.no_grad():
            for parameter, value in zip(parameters, kept, strict=True):
                parameter.copy_(value)
        if self._keeps_parameters:
            warn_resume(
                f"{self._checkpoint.path} was saved after hooks had ended training, and the start hooks have switched "
                "the optimizer's mode back. So the run goes on, but its weights may be rounded differently. Resume "
                "from a file saved during training."
            )
        elif loaded:
            rank_zero_info(
                f"Loaded {', '.join(loaded)} again after the start hooks, so the saved values stand. To change them on "
                "a resume, edit the checkpoint in `on_load_checkpoint`."
            )


def _may_change_state(event: Event) -> bool:
    owners = [listener.owner for listener in event.listeners]
    users = [owner for owner in owners if type(owner) not in _STATELESS_AT_START and not only_displays(owner)]
    return any(is_override(getattr(one, event.name, None)) for one in users)
