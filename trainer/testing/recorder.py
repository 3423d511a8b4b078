"""The two callbacks that write down what a run does, and save it at the stops."""

from collections.abc import Callable, Mapping
from typing import Any

from restrike.compat.lightning import pl
from restrike.loops.steps import StepSignature
from restrike.testing.attributes import snapshot
from restrike.testing.records import Job, Moment, Record, Stop
from restrike.testing.scratch import copy_outputs
from restrike.testing.values import describe, describe_fields


class Enough(BaseException):
    """Leaves `fit` without the hooks that end a run, in which people export and upload their model."""


class Recorder:
    def __init__(self, job: Job, record: Record) -> None:
        self.job, self.record = job, record
        self._stopped_for: set[str] = set()

    def note(self, trainer: pl.Trainer, where: str, values: dict[str, str], *, results: bool = False) -> None:
        logged = {name: describe(value) for name, value in trainer.callback_metrics.items()} if results else {}
        if results:
            values = {**values, "global_step": str(trainer.global_step), "should_stop": str(trainer.should_stop)}
        self.record.moments.append(Moment(where=where, values=values, logged=logged))

    def look_at_attributes(self, trainer: pl.Trainer) -> None:
        """Before the first work that follows the start or a stop."""
        record = self.record
        waiting = [stop.where for stop in record.stops if stop.where not in record.after_stop]
        if waiting or not record.first:
            present = snapshot(trainer)
            record.first = record.first or present
            record.after_stop.update(dict.fromkeys(waiting, present))

    def stop(self, trainer: Any, reason: str, where: str) -> None:
        """Saves once for each reason."""
        if not self.job.saves or reason in self._stopped_for:
            return
        self._stopped_for.add(reason)
        record = self.record
        outputs = self.job.folder / f"stop-{len(record.stops)}"
        checkpoint = outputs.with_suffix(".ckpt")
        trainer.save_checkpoint(checkpoint)
        trainer.wait_for_checkpoints()
        if trainer.is_global_zero:
            copy_outputs(self.job.outputs, outputs)
        record.stops.append(
            Stop(where=where, checkpoint=checkpoint, outputs=outputs, moments_before=len(record.moments))
        )

    def finish(self, trainer: Any) -> None:
        self.record.last = snapshot(trainer)
        trainer.callbacks = []  # or they would take this for a crash, and report it
        raise Enough


class Opening(pl.Callback):
    """Comes first in each event. It has no start hook, since one would make a resume load the checkpoint twice."""

    def __init__(self, recorder: Recorder, on_setup: Callable[[pl.Trainer], None]) -> None:
        self._recorder, self._on_setup = recorder, on_setup

    def setup(self, trainer: Any, module: pl.LightningModule, stage: str) -> None:
        # Only now have those of the module's `configure_callbacks` joined.
        self._on_setup(trainer)
        trainer.callbacks = sorted(trainer.callbacks, key=lambda callback: isinstance(callback, Closing))

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, index: int) -> None:
        self._recorder.look_at_attributes(trainer)
        if not StepSignature(module, "training_step").takes_iterator:  # such a step has yet to fetch its batch
            self._recorder.note(trainer, _training_batch(trainer, index), describe_fields("batch", batch))

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self._recorder.look_at_attributes(trainer)

    def on_validation_batch_start(
        self, trainer: pl.Trainer, module: pl.LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking:
            loader = f" of loader {dataloader_idx}" if dataloader_idx else ""
            where = f"batch {batch_idx}{loader} of {_validation(trainer)}"
            self._recorder.note(trainer, where, describe_fields("batch", batch))

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._recorder.look_at_attributes(trainer)

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._recorder.finish(trainer)


class Closing(pl.callbacks.Checkpoint):
    """Comes last in each event."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def on_train_batch_end(
        self, trainer: Any, module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        where, accumulating = _training_batch(trainer, batch_idx), trainer.fit_loop.accumulating
        self._recorder.record.training_batches += 1
        values = {"the loss": describe(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)}
        self._recorder.note(trainer, where, values if accumulating else values | _weights(trainer), results=True)
        # The first epoch stops one batch after an update, and the second one right at an update.
        wanted = max(1, trainer.accumulate_grad_batches - trainer.current_epoch)
        if trainer.current_epoch < 2 and batch_idx >= min(wanted, trainer.num_training_batches - 2):
            half = ", with gradients half accumulated" if accumulating else ""
            self._recorder.stop(trainer, f"inside epoch {trainer.current_epoch}", f"after {where}{half}")

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self._recorder.note(trainer, f"the end of {_validation(trainer)}", {}, results=True)
            self._recorder.stop(trainer, "validation", f"after {_validation(trainer)}")

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        where = f"the end of epoch {trainer.current_epoch}"
        self._recorder.note(trainer, where, _weights(trainer), results=True)
        if trainer.current_epoch + 1 >= self._recorder.job.epochs:
            self._recorder.finish(trainer)
        self._recorder.stop(trainer, where, f"at {where}")


def _training_batch(trainer: pl.Trainer, index: int) -> str:
    return f"batch {index} of epoch {trainer.current_epoch}"


def _validation(trainer: pl.Trainer) -> str:
    return f"the validation at step {trainer.global_step}"


def _weights(trainer: pl.Trainer) -> dict[str, str]:
    rates = [group.get("lr") for optimizer in trainer.optimizers for group in optimizer.param_groups]
    state = trainer.lightning_module.state_dict()
    weights = {f"state_dict[{name!r}]": describe(value, whole=True) for name, value in state.items()}
    return {"the learning rate": describe(rates[0] if len(rates) == 1 else rates), **weights}
