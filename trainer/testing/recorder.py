"""The two callbacks that record what a run does, and save it at the stops."""

from collections.abc import Callable, Mapping
from typing import Any

from restrike.compat.lightning import pl
from restrike.loops.steps import StepSignature
from restrike.testing.attributes import snapshot
from restrike.testing.run import Event, Job, Record, RunIsOver, Stop, copy_outputs
from restrike.testing.values import describe, describe_fields


class Recorder(pl.callbacks.Checkpoint):
    """Records results and saves. As a checkpoint callback, it is called last in each event."""

    def __init__(self, job: Job, record: Record) -> None:
        self._job, self._record = job, record
        self._stopped_for: set[str] = set()

    def on_train_batch_end(
        self, trainer: Any, module: pl.LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        where, accumulating = _training_batch(trainer, batch_idx), trainer.fit_loop.accumulating
        self._record.training_batches += 1
        values = {"the loss": describe(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)}
        self._record_results(trainer, where, values if accumulating else values | _weights(trainer))
        # The first epoch stops one batch after an update, and the second one right at an update.
        wanted = max(1, trainer.accumulate_grad_batches - trainer.current_epoch)
        if trainer.current_epoch < 2 and batch_idx >= min(wanted, trainer.num_training_batches - 2):
            half = ", with gradients half accumulated" if accumulating else ""
            self._save_once(trainer, f"inside epoch {trainer.current_epoch}", f"after {where}{half}")

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self._record_results(trainer, f"the end of {_validation(trainer)}", {})
            self._save_once(trainer, "validation", f"after {_validation(trainer)}")

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        where = f"the end of epoch {trainer.current_epoch}"
        self._record_results(trainer, where, _weights(trainer))
        if trainer.current_epoch + 1 >= self._job.epochs:
            _finish(trainer, self._record)
        self._save_once(trainer, where, f"at {where}")

    def _record_results(self, trainer: pl.Trainer, where: str, values: dict[str, str]) -> None:
        logged = {name: describe(value) for name, value in trainer.callback_metrics.items()}
        values = {**values, "global_step": str(trainer.global_step), "should_stop": str(trainer.should_stop)}
        self._record.events.append(Event(where=where, values=values, logged=logged))

    def _save_once(self, trainer: Any, reason: str, where: str) -> None:
        """Saves only the first time that it is given this reason."""
        if not self._job.saves or reason in self._stopped_for:
            return
        self._stopped_for.add(reason)
        stops = self._record.stops
        outputs = self._job.folder / f"stop-{len(stops)}"
        checkpoint = outputs.with_suffix(".ckpt")
        trainer.save_checkpoint(checkpoint)
        trainer.wait_for_checkpoints()
        if trainer.is_global_zero:
            copy_outputs(self._job.outputs, outputs)
        stops.append(Stop(where=where, checkpoint=checkpoint, outputs=outputs, events_before=len(self._record.events)))


class InputRecorder(pl.Callback):
    """Records batches and attributes before any other callback sees them.

    It has no `on_train_start` or like hook, since one would make a resume load the checkpoint twice.
    """

    def __init__(self, record: Record, on_setup: Callable[[pl.Trainer], None]) -> None:
        self._record, self._on_setup = record, on_setup

    def setup(self, trainer: Any, module: pl.LightningModule, stage: str) -> None:
        # The callbacks from the module's `configure_callbacks` have joined only now.
        self._on_setup(trainer)
        trainer.callbacks = sorted(trainer.callbacks, key=lambda callback: isinstance(callback, Recorder))

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, batch: object, index: int) -> None:
        self._record_attributes(trainer)
        if not StepSignature(module, "training_step").takes_iterator:  # such a step has yet to fetch its batch
            self._record_batch(_training_batch(trainer, index), batch)

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self._record_attributes(trainer)

    def on_validation_batch_start(
        self, trainer: pl.Trainer, module: pl.LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            loader = f" of loader {dataloader_idx}" if dataloader_idx else ""
            self._record_batch(f"batch {batch_idx}{loader} of {_validation(trainer)}", batch)

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._record_attributes(trainer)

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        _finish(trainer, self._record)

    def _record_batch(self, where: str, batch: object) -> None:
        self._record.events.append(Event(where=where, values=describe_fields("batch", batch)))

    def _record_attributes(self, trainer: pl.Trainer) -> None:
        """Does so only before the first work that follows the start or a stop."""
        record = self._record
        waiting = [stop.where for stop in record.stops if stop.where not in record.after_stop]
        if waiting or not record.first:
            present = snapshot(trainer)
            record.first = record.first or present
            record.after_stop.update(dict.fromkeys(waiting, present))


def _finish(trainer: Any, record: Record) -> None:
    """Leaves `fit` without the hooks that end a run, in which people export and upload their model."""
    record.last = snapshot(trainer)
    trainer.callbacks = []  # or they would take the exception for a crash, and report it
    raise RunIsOver


def _training_batch(trainer: pl.Trainer, index: int) -> str:
    return f"batch {index} of epoch {trainer.current_epoch}"


def _validation(trainer: pl.Trainer) -> str:
    return f"the validation at step {trainer.global_step}"


def _weights(trainer: pl.Trainer) -> dict[str, str]:
    rates = [group.get("lr") for optimizer in trainer.optimizers for group in optimizer.param_groups]
    state = trainer.lightning_module.state_dict()
    weights = {f"state_dict[{name!r}]": describe(value, whole=True) for name, value in state.items()}
    return {"the learning rate": describe(rates[0] if len(rates) == 1 else rates), **weights}
