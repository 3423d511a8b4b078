"""Describes where a fit is, so that `Resumption` can return there."""

import copy
from typing import TYPE_CHECKING, Any

from restrike.checkpoints import module_state
from restrike.checkpoints.epoch_outputs import capture_epoch_outputs
from restrike.checkpoints.metrics import capture_metrics
from restrike.compat.callbacks import callbacks_of, has_fired
from restrike.compat.lightning import pl
from restrike.loops.loaders import Loaders
from restrike.loops.stages import Stage
from restrike.state.randomness import capture_randomness

if TYPE_CHECKING:
    from restrike.loops.fit import FitLoop

Point = dict[str, Any]
# From one batch's step to the next one's, within one value of `current_epoch`.
_STAGE_ORDER = (
    Stage.BETWEEN_EPOCHS,
    Stage.EPOCH_START,
    Stage.BATCH_END,
    Stage.VALIDATION,
    Stage.BATCH,
    Stage.EPOCH_END,
)


class Bookmark:
    """Most checkpoints describe the present. Three kinds need a point noted earlier:

    - inside validation, the start of that validation, because a partial pass is run again;
    - after a step or time limit cut an epoch short, the cut, because a longer run goes on from there;
    - after `fit`, its end, because what the process has drawn since is no part of the run.
    """

    def __init__(self, loop: "FitLoop") -> None:
        self._loop = loop
        module = loop.trainer.lightning_module
        self._first_switches = {} if module is None else module_state.capture_switches(module)
        self.hook_random_states: dict[str, Any] = {}
        self.cut: Point | None = None
        self.stop_was_put_off = False  # by `min_epochs` or `min_steps`
        self.pinned: Point | None = None
        self._before_validation: Point | None = None

    def note_random_state(self, hook: str) -> None:
        """A start hook that is called again on resume draws again what it drew."""
        self.hook_random_states = {**self.hook_random_states, hook: capture_randomness(self._loop.trainer)}
        self.cut = None

    def note_validation(self) -> None:
        self._before_validation = self._present(read_clock=False)

    def note_cut(self) -> None:
        loop = self._loop
        if self.cut is None:
            stoppers = callbacks_of(loop.trainer, pl.callbacks.EarlyStopping)
            self.cut = {
                **self._present(),
                **self._verdicts(),
                "schedule": module_state.capture_schedule(loop.trainer),
                "early_stopping": {stopper.state_key: copy.deepcopy(stopper.state_dict()) for stopper in stoppers},
            }
            if loop.stage is Stage.BATCH_END:  # which is over, but for closing the batch
                self.cut.update(stage=Stage.BATCH.value, batch_is_open=True)

    def pin(self) -> None:
        self.pinned = {**self._present(), "after_training": True}

    def state_dict(self) -> dict[str, Any]:
        loop, point = self._loop, self.pinned
        if point is None and loop.stage is Stage.VALIDATION:
            assert self._before_validation is not None
            closing = loop.validation.closing_state()
            if closing is None:
                point = {**self._before_validation, "averages_swapped_in": loop.validation.averages_swapped_in}
            else:
                point = {**self._present(), "switches": self._before_validation["switches"], "validation": closing}
        return {
            "point": point or self._present(),
            "cut": self.cut,
            "gradients": module_state.capture_gradients(loop.facade),
            **self._verdicts(),
        }

    def progress(self) -> list[int]:
        """Orders the checkpoints of one run that have the same `global_step`."""
        loop = self._loop
        closing = loop.validation.event is not None
        return [loop.facade.total_batch_idx, loop.trainer.current_epoch, _STAGE_ORDER.index(loop.stage), int(closing)]

    def _verdicts(self) -> dict[str, Any]:
        trainer, facade = self._loop.trainer, self._loop.facade
        stoppers = callbacks_of(trainer, pl.callbacks.EarlyStopping) if trainer.should_stop else []
        return {
            "stopped_by": [stopper.state_key for stopper in stoppers if has_fired(stopper)],
            "stop_is_pending": trainer.should_stop and (self.stop_was_put_off or not facade.can_stop_early),
        }

    def _present(self, *, read_clock: bool = True) -> Point:
        loop, facade, trainer = self._loop, self._loop.facade, self._loop.trainer
        inside_step = loop.step_before_batch is not None
        # A batch that has not yet changed the weights is trained on again.
        redo = loop.step_before_batch == trainer.global_step
        read_clock &= facade.seconds_between_validations is not None
        switches = module_state.capture_switches(trainer.lightning_module)
        return {
            "stage": (Stage.BATCH_END if inside_step and not redo else loop.stage).value,
            "untold": loop.event.untold() if loop.event else [],
            "inside_step": inside_step,
            "counters": facade.counters(without_open_batch=redo),
            "random": capture_randomness(trainer),
            "hook_random_states": self.hook_random_states,
            "train": _loaders_state(loop.loaders, held_back=int(redo)),
            "val": _loaders_state(loop.validation.loaders),
            "validation_memory": facade.validation.memory(),
            "seconds_since_validation": facade.seconds_since_validation if read_clock else 0.0,
            "logs": facade.logs.state_dict(),
            "metrics": loop.metrics_before_filler or capture_metrics(trainer),
            "epoch_outputs": capture_epoch_outputs(trainer.lightning_module),
            "history": loop.history.position(),
            "switches": {name: on for name, on in switches.items() if self._first_switches.get(name, on) != on},
        }


def _loaders_state(loaders: Loaders | None, held_back: int = 0) -> dict[str, Any] | None:
    return None if loaders is None else {"request": loaders.request, "feed": loaders.fetcher.state_dict(held_back)}
