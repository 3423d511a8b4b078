"""Saves the description of the set-up, and acts on what a resume finds changed."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from restrike.compat.callbacks import FINDERS, all_callbacks, callbacks_of
from restrike.compat.lightning import CheckpointDict, MisconfigurationException, TrainerFn, is_overridden, pl
from restrike.data.errors import ResumeError, ResumeWarning, warn_resume
from restrike.state.component import Component
from restrike.state.data import has_data_left
from restrike.state.fit_state import FitState, Stage
from restrike.state.setup import description, in_force
from restrike.state.setup.differences import (
    ABSENT,
    HYPERPARAMETER,
    ROW,
    Difference,
    SetupState,
    Weight,
    compare,
    listed,
    state_of,
)
from restrike.state.setup.early_stopping import PatienceChanges
from restrike.state.setup.optimizers import OptimizerChanges, schedule_in
from restrike.state.setup.values import Texts

_OWN_FOLDER = (
    "If this is another run, such as the next fold or trial, give it a folder of its own: "
    "ModelCheckpoint(dirpath=...), or Trainer(default_root_dir=...)."
)
_OPTIMIZATION = ("optimizer", "scheduler")  # how the names of their settings begin
_TUNED = re.compile(r"optimizer\d+\.|scheduler\d+\.|.*\.(?:lr|learning_rate)$")
_MAY_SERVE_EVALUATION = re.compile(r"module\.(?!frozen_parameters$)|datamodule\.|hparams\.|callbacks\.")
_ZERO = 1e-12  # a schedule that ends at zero may miss it by a rounding error


class Setup(Component[SetupState]):
    """Each part is described just before a checkpoint would be loaded into it, in a fresh run too.

    Rank 0 describes and compares, and tells the others, so that all ranks decide alike.
    """

    incidental = r"\.(?:incidental|at_save)"

    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        self._given: Texts = {}
        self._overridden: Texts = {}
        self._changes: list[str] = []
        # The rest is for a resume.
        self._path: str | None = None
        self._saved = state_of({})
        self._is_described = False  # else `_saved` is the little that Lightning's own keys tell
        self._is_accepted = self._is_at_batch_end = self._was_tuned = self._goes_on = False
        self._will_evaluate = False  # whether a validation or the module's epoch end comes before any further batch
        self._found: list[Difference] = []
        self._schedule_in_file: Texts = {}
        self._numbers: Texts = {}  # the module's, before loading
        self._patience = PatienceChanges(self.trainer, ())
        self._optimizers: OptimizerChanges | None = None
        self._batches_before: int | None = None  # stays None if the loop returns at once

    @property
    def differences(self) -> list[Difference]:
        """How this run differs from the one that it resumes, but for paths, times and the like."""
        return [one for one in self._found if one.makes_another_run]

    def state_dict(self) -> SetupState:
        if self._path and not self._is_accepted and self._is_described:
            return self._saved  # a file that is saved on a refusal is still the old run's
        state, given, now = state_of(self._given), self._given, self._describe()
        state["at_save"] = {name: now.get(name, ABSENT) for name in given | now if given.get(name) != now.get(name)}
        state["overridden"], state["changes"] = dict(self._overridden), list(self._changes)
        return state

    def load_state_dict(self, state: SetupState) -> None:
        self._overridden, self._changes = dict(state["overridden"]), list(state["changes"])

    @classmethod
    def describe(cls, state: SetupState) -> dict[str, object]:
        settings = {**state["settings"], **state["overridden"]}
        return {"setup": {"settings": settings, "incidental": state["incidental"], "changes": state["changes"]}}

    def correct_hyperparameters(self, checkpoint: CheckpointDict) -> None:
        in_force.correct_hyperparameters(checkpoint, self._overridden)

    # In the order in which `fit` calls them.

    @contextmanager
    def around_run(self) -> Iterator[None]:
        if self.trainer.state.fn != TrainerFn.FITTING:
            yield
            return
        with self._describing_optimizers():
            yield
        if self._path and self._batches_before in (None, self._batches_trained()):
            if self.trainer.num_training_batches:  # `before_training` cannot foresee what a pending validation decides
                self._refuse_if_changed(self.trainer.global_step)
            self._say_that_nothing_was_trained()

    def before_loading(self, loaded: CheckpointDict, *, was_tuned: bool) -> None:
        trainer, checkpoint = self.trainer, self.fit.checkpoint
        if trainer.state.fn != TrainerFn.FITTING:
            return
        self._given |= description.describe_model(trainer) if trainer.is_global_zero else {}
        if checkpoint is None:
            return
        self._path, self._is_described, self._was_tuned = checkpoint.path, ROW in checkpoint.components, was_tuned
        if self._is_described:
            self._saved, self._schedule_in_file = checkpoint.components[ROW], schedule_in(loaded)
        elif not callbacks_of(trainer, FINDERS):  # which change hyperparameters
            self._saved = state_of(description.describe_file(loaded))
        self._compare(but=_OPTIMIZATION)
        self._patience = PatienceChanges(trainer, [one.name for one in self._found])
        self._numbers = description.single_numbers(trainer.lightning_module) if self.differences else {}
        if checkpoint.components:
            progress = checkpoint.components["progress"]
            stage, step, end = Stage(progress["stage"]), loaded["global_step"], progress["validation_end"]
            self._is_at_batch_end = stage is Stage.BATCH_END
            if self._is_at_batch_end:
                self._will_evaluate = self._evaluates(trainer.enable_validation)
            elif stage is Stage.VALIDATION:
                self._will_evaluate = end is None or end["hook"] != "on_validation_end"
            # If the file's counters settle it, refuse before a logger writes these hyperparameters over the old ones.
            owners = [trainer.lightning_module, *all_callbacks(trainer)]
            may_be_edited = any(is_overridden("on_load_checkpoint", one) for one in owners)
            if not may_be_edited and self._has_ended(stage, -1 if checkpoint.truncation else loaded["epoch"], step):
                self._refuse_if_changed(step)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Names the differences if the checkpoint does not fit. The user's load hooks may have made it fit."""
        try:
            yield
        except (RuntimeError, ValueError, MisconfigurationException) as error:
            if not self.differences or self._is_accepted or isinstance(error, ResumeError):
                raise
            raise ResumeError(
                f"Cannot resume from {self._path}, which a run with another set-up saved:{listed(self.differences)}\n"
                f"{_OWN_FOLDER} Otherwise undo the change, or adapt the checkpoint in `on_load_checkpoint`. "
                f"Loading failed with: {error}"
            ) from error

    def before_loading_optimizers(self, loaded: CheckpointDict) -> None:
        if self.fit.checkpoint is None:
            return
        self._patience.revoke_stops(self.fit.checkpoint)
        self._compare()
        changed = [one for one in self.differences if one.name.startswith(_OPTIMIZATION)]
        if changed and schedule_in(loaded) == self._schedule_in_file:  # else a load hook has seen to it
            self._optimizers = OptimizerChanges(self.trainer, changed)
            self._optimizers.drop_foreign_states(loaded)

    def before_training(self, validation_is_due: Callable[[], bool]) -> None:
        """Call it once the loop's position is restored and the training loaders are set up."""
        fit, trainer = self.fit, self.trainer
        self._given |= description.describe_data(fit) if trainer.is_global_zero else {}
        if fit.checkpoint is None or self._is_accepted:
            return
        self._compare()
        if self.differences and self._is_at_batch_end:
            self._will_evaluate = self._evaluates(bool(trainer.num_training_batches) and validation_is_due())
        stops = trainer.should_stop and fit.facade.can_stop_early
        self._goes_on = not (stops or self._has_ended(fit.stage, trainer.current_epoch, trainer.global_step))
        if self.differences and not trainer.strategy.broadcast(self._goes_on):
            self._refuse_if_changed(trainer.global_step)
        if self._optimizers:
            self._optimizers.apply()
        self._is_accepted = True

    def after_restoring(self) -> None:
        """Gives the one warning."""
        trainer, self._batches_before = self.trainer, self._batches_trained()
        self._patience.apply()
        if not (trainer.is_global_zero and (self._goes_on or (self._will_evaluate and self._changed_at_end()))):
            return
        is_changed = any(one.weight in (Weight.SETTING, Weight.LABEL) for one in self._found)
        is_extended = any(one.name in ("trainer.max_epochs", "trainer.max_steps") for one in self._found)
        groups = [group for one in trainer.optimizers for group in one.param_groups]
        rates = [float(group["lr"]) for group in groups if group.get("lr") is not None]
        notes = list(self._optimizers.notes) if self._optimizers else []
        if not self._goes_on:
            notes = ["It has no batch left, so the weights stay those that the earlier set-up trained."]
        elif rates and max(rates) < _ZERO and (is_changed or is_extended):
            notes.append("The learning rate is 0 at this step. If its schedule has ended, lengthen or replace that.")
        elif rates and is_changed:
            notes.append(f"The learning rate is {', '.join(dict.fromkeys(f'{one:g}' for one in rates))} at this step.")
        opening = f"Training goes on from step {trainer.global_step} of {self._path}"
        if is_changed:
            lines = listed(self._settle([one for one in self._found if one.weight is not Weight.INCIDENTAL]))
            warn_resume(f"{opening}, but the set-up has changed:{lines}\n{' '.join([*notes, _OWN_FOLDER])}")
        elif notes:
            warn_resume(f"{opening}. {' '.join(notes)}")

    def _settle(self, changed: list[Difference]) -> list[str]:
        """A line for each change. The next checkpoints keep them, with the values that are in force."""
        restored = self._describe() | description.single_numbers(self.trainer.lightning_module)
        kept, lines = in_force.overridden(changed, self._given | self._numbers, restored), []
        for one in changed:
            value = f"{kept[one.name]}, from the checkpoint" if one.name in kept else one.now
            lines.append(f"{one}. In force: {value}.")
            self._changes += [f"At step {self.trainer.global_step}, {lines[-1]}"] * one.makes_another_run
            self._overridden.pop(one.name, None)
        self._overridden |= {name: text for name, text in kept.items() if HYPERPARAMETER.match(name)}
        return lines

    @contextmanager
    def _describing_optimizers(self) -> Iterator[None]:
        """No hook lies between their making and `on_fit_start`, in which only a fresh run may change them."""
        strategy, set_up = self.trainer.strategy, self.trainer.strategy.setup
        patched = {name: value for name, value in vars(strategy).items() if name == "setup"}

        def undo() -> None:
            vars(strategy).pop("setup", None)
            vars(strategy).update(patched)

        def set_up_and_describe(trainer: pl.Trainer) -> None:
            undo()
            set_up(trainer)
            self._given |= description.describe_optimizers(trainer) if trainer.is_global_zero else {}

        vars(strategy)["setup"] = set_up_and_describe
        try:
            yield
        finally:
            undo()

    def _describe(self) -> Texts:
        if not (trainer := self.trainer).is_global_zero:
            return {}
        model, optimizers = description.describe_model(trainer), description.describe_optimizers(trainer)
        return model | optimizers | description.describe_data(self.fit)

    def _compare(self, *, but: tuple[str, ...] = ()) -> None:
        trainer, checkpoint, found = self.trainer, self.fit.checkpoint, []
        assert checkpoint is not None
        for one in compare(self._saved, self._given) if trainer.is_global_zero else []:
            if one.name.startswith("loader") and trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
                one = replace(one, weight=Weight.INCIDENTAL)  # it may be the next epoch's
            elif one.name.startswith("loader") and not checkpoint.resume_data and one.weight is Weight.SETTING:
                one = replace(one, weight=Weight.HANDLED)
            elif self._was_tuned and _TUNED.match(one.name) and one.makes_another_run:
                one = replace(one, weight=Weight.LABEL)  # the search ran again, and the saved run's result stands
            if not one.name.startswith(but) and (self._is_described or ABSENT not in (one.before, one.now)):
                found.append(one)
        self._found = trainer.strategy.broadcast(found)

    def _batches_trained(self) -> int:
        return self.fit.facade.batch_progress.total.processed

    def _has_ended(self, stage: Stage, epoch: int, step: int) -> bool:
        """The last epoch may still be open, with only its validation and its end hooks to come."""
        checkpoint, trainer = self.fit.checkpoint, self.trainer
        assert checkpoint is not None and trainer.max_epochs is not None
        if checkpoint.components and stage is not Stage.BETWEEN_EPOCHS and epoch >= 0:
            epoch += not has_data_left(stage, checkpoint.components["train_data"])
        return -1 < trainer.max_epochs <= epoch or -1 < trainer.max_steps <= step

    def _evaluates(self, validates: bool) -> bool:
        return validates or is_overridden("on_train_epoch_end", self.trainer.lightning_module)

    def _changed_at_end(self) -> list[str]:
        """From a batch's end, another batch size is a way to go on, also if that batch was the last."""
        return [one.name for one in self.differences if not (self._is_at_batch_end and one.name.endswith("batch_size"))]

    def _refuse_if_changed(self, step: int) -> None:
        names = self._changed_at_end()
        # The change may be the cure for a crash after the last batch.
        may_be_cure = self._will_evaluate and all(map(_MAY_SERVE_EVALUATION.match, names))
        # A run that did finish may also have saved nothing after that batch, and "auto" finds it for the next trial.
        may_be_trial = self._is_at_batch_end and self.fit.is_auto and any(map(HYPERPARAMETER.match, names))
        if names and (may_be_trial or not may_be_cure):
            crashed = " To finish a run that crashed after its last batch, pass this file as `ckpt_path`."
            raise ResumeError(
                f"This fit would train nothing: the run in {self._path} has ended, at step {step}. That run had "
                f"another set-up, so its result is not this one's:{listed(self.differences)}\n{_OWN_FOLDER} "
                f"To train on from it with the new set-up, raise `max_epochs` or `max_steps`.{crashed * may_be_cure}"
            )

    def _say_that_nothing_was_trained(self) -> None:
        """It is a ResumeWarning only if the result may be another run's."""
        if self.trainer.is_global_zero:
            despite = f" It was taken for this run in spite of this:{listed(self._found)}\n" if self._found else " "
            warnings.warn(
                f"This fit trained nothing: the run in {self._path} had no batch left to train on, at step "
                f"{self.trainer.global_step}.{despite}To train on, raise `max_epochs` or `max_steps`. {_OWN_FOLDER}",
                ResumeWarning if any(one.weight is Weight.LABEL for one in self._found) else UserWarning,
                stacklevel=1,
            )
