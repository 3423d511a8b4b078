"""What stock callbacks need beyond the states that Lightning saves for them."""

import copy
from typing import TypedDict

from restrike.compat import callbacks
from restrike.compat.callbacks import ModelCheckpoint, all_callbacks, callbacks_of
from restrike.compat.lightning import pl
from restrike.state.component import Component

CallbackStates = dict[str, dict[str, object]]  # by `state_key`
#: The places in a callback's state that differ between two executions of one run.
INCIDENTAL_IN_CALLBACKS = r"\..+\.(?:dirpath|best_model_path|kth_best_model_path|last_model_path|time_elapsed)"


class EarlyStoppingStates(Component[CallbackStates]):
    def state_dict(self) -> CallbackStates:
        stoppers = callbacks_of(self.trainer, pl.callbacks.EarlyStopping)
        return {stopper.state_key: copy.deepcopy(stopper.state_dict()) for stopper in stoppers}

    def load_state_dict(self, state: CallbackStates) -> None:
        _load(self.trainer, state)


class Monitors(Component[CallbackStates]):
    """Lightning saves rank 0's. The other ranks' differ from it when a monitored value is not synced."""

    incidental = INCIDENTAL_IN_CALLBACKS

    def state_dict(self) -> CallbackStates:
        monitors = callbacks_of(self.trainer, (ModelCheckpoint, pl.callbacks.EarlyStopping))
        return {} if self.trainer.is_global_zero else {one.state_key: one.state_dict() for one in monitors}

    def load_state_dict(self, state: CallbackStates) -> None:
        _load(self.trainer, state)

    def reshard(self, states: list[CallbackStates]) -> CallbackStates:
        return {}  # every rank goes on from rank 0's


class UnsavedAttributes(TypedDict):
    dirpath: str
    values: dict[str, object]


class ModelCheckpoints(Component[dict[str, UnsavedAttributes]]):
    """The attributes that ModelCheckpoint leaves out of its `state_dict`, such as the step that it last saved at."""

    incidental = rf"\..+\.(?:dirpath|values\.{callbacks.LAST_SAVED_PATH})"

    def state_dict(self) -> dict[str, UnsavedAttributes]:
        event = self.fit.validation.event or self.fit.event
        states = {}
        for callback in callbacks_of(self.trainer, ModelCheckpoint):
            saving_from = event.name if event and event.current_owner is callback else None
            values = callbacks.unsaved_attributes(self.trainer, callback, saving_from)
            states[callback.state_key] = UnsavedAttributes(dirpath=str(callback.dirpath), values=values)
        return states

    def load_state_dict(self, state: dict[str, UnsavedAttributes]) -> None:
        for callback in callbacks_of(self.trainer, ModelCheckpoint):
            if saved := state.get(callback.state_key):
                vars(callback).update(saved["values"])
                if saved["dirpath"] != str(callback.dirpath):  # or it would link `last.ckpt` into the old folder
                    vars(callback)[callbacks.LAST_SAVED_PATH] = ""


class FoundBatchSizes(Component[dict[str, object]]):
    """By the name of the attribute that each BatchSizeFinder sets. A found learning rate is in the optimizer."""

    def state_dict(self) -> dict[str, object]:
        module = self.trainer.lightning_module
        names = callbacks.batch_size_attributes(self.trainer)
        return {name: pl.utilities.parsing.lightning_getattr(module, name) for name in names}

    def load_state_dict(self, state: dict[str, object]) -> None:
        for name, size in state.items():
            pl.utilities.parsing.lightning_setattr(self.trainer.lightning_module, name, size)


def _load(trainer: pl.Trainer, states: CallbackStates) -> None:
    for callback in all_callbacks(trainer):
        if state := states.get(callback.state_key):
            callback.load_state_dict(copy.deepcopy(state))
