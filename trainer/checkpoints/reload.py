"""Loads again what the repeated start hooks have changed of the module, the data module and the callbacks."""

import copy
import warnings
from collections.abc import Callable, Mapping

from restrike.compat.callbacks import ModelCheckpoint, all_callbacks
from restrike.compat.lightning import CheckpointDict, is_overridden, pl
from restrike.state.schema import KEY
from restrike.state.tensors import on_devices_of, same_values

_LARGE = (KEY, "state_dict", "optimizer_states")
_UNKNOWN = object()  # the state of an object that cannot give it yet, which counts as changed
# Their states hold paths and clocks, so they always differ from the saved ones.
_NOT_RELOADED = (ModelCheckpoint, pl.callbacks.Timer)


class Reload:
    """Make it before the first load, whose hooks may edit the checkpoint or keep its tensors and change them later.

    What still has its saved values is left alone, since a start hook may have moved it to a device or built on it.
    What is loaded again arrives on the devices where the hooks left it.
    """

    def __init__(self, trainer: pl.Trainer, checkpoint: CheckpointDict) -> None:
        self._trainer, self._edited, self._original = trainer, checkpoint, _copy(checkpoint)

    def __call__(self) -> list[str]:
        """Returns the names of what was loaded."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # all were given the first time
            return [*self._module_and_data(), *self._callbacks()]

    def _module_and_data(self) -> list[str]:
        trainer, saved, module = self._trainer, self._original, self._trainer.lightning_module
        data = getattr(trainer, "datamodule", None)
        data_key = type(data).__qualname__
        owners: list[pl.Callback | pl.LightningModule] = [*all_callbacks(trainer), module]
        loading = [one for one in owners if is_overridden("on_load_checkpoint", one)]
        present = _or_unknown(lambda: self._present(loading))
        present = dict(present) if isinstance(present, Mapping) else {}
        if data is not None and data_key in saved:
            present[data_key] = _or_unknown(data.state_dict)
        keys = [key for key in saved if key not in (KEY, "optimizer_states")]
        changed = [key for key in keys if not same_values(saved[key], present.get(key, _UNKNOWN))]
        # With no save hook to ask, there is no telling whether what a load hook set is still so.
        unknown = not all(is_overridden("on_save_checkpoint", one) for one in loading)
        if not trainer.strategy.reduce_boolean_decision(bool(changed) or unknown, all=False):
            return []
        saved = {
            key: value if key in _LARGE else on_devices_of(value, present.get(key)) for key, value in saved.items()
        }
        module.on_load_checkpoint(saved)
        trainer.strategy.load_model_state_dict(saved, strict=module.strict_loading)
        if data is not None and data_key in changed:
            data.load_state_dict(saved[data_key])
        for callback in all_callbacks(trainer):
            callback.on_load_checkpoint(trainer, module, saved)
        return [key for key in changed if key in present]

    def _present(self, loading: list[pl.Callback | pl.LightningModule]) -> CheckpointDict:
        """The checkpoint, with what the module and the save hooks that have a load hook would now write."""
        trainer, saved = self._trainer, self._original
        savers = [one for one in loading if is_overridden("on_save_checkpoint", one)]
        present = _copy(saved) if savers else dict(saved)
        if "state_dict" in saved:  # a sharded strategy has taken it out
            present["state_dict"] = trainer.strategy.lightning_module_state_dict()
        for saver in savers:
            if isinstance(saver, pl.LightningModule):
                saver.on_save_checkpoint(present)
            else:
                saver.on_save_checkpoint(trainer, trainer.lightning_module, present)
        if "state_dict" in saved:  # a save hook may leave out weights, such as frozen ones
            present["state_dict"] = {name: present["state_dict"].get(name) for name in saved["state_dict"]}
        return present

    def _callbacks(self) -> list[str]:
        states, loaded = self._edited.get("callbacks") or {}, []  # Lightning gave each callback a copy
        for callback in all_callbacks(self._trainer):
            saved = None if type(callback) in _NOT_RELOADED else states.get(callback.state_key)
            if saved and not same_values(saved, present := _or_unknown(callback.state_dict)):
                callback.load_state_dict(on_devices_of(copy.deepcopy(saved), present))
                loaded.append(type(callback).__name__)
        return loaded


def _or_unknown(get_state: Callable[[], object]) -> object:
    try:
        return get_state()
    except Exception:  # it may need what only a training step sets up
        return _UNKNOWN


def _copy(checkpoint: CheckpointDict) -> CheckpointDict:
    """Weights and optimizer states are shared, to save memory."""
    small = {key: value for key, value in checkpoint.items() if key not in _LARGE}
    weights = {"state_dict": copy.copy(checkpoint["state_dict"])} if "state_dict" in checkpoint else {}
    return {**checkpoint, **copy.deepcopy(small), **weights}
