"""The two callbacks that record what a run does, and save it at the stops."""

from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn

from restrike.checkpoints.background import wait_for_files
from restrike.compat.callbacks import all_callbacks, set_callbacks
from restrike.compat.fit_loop import FitFacade
from restrike.compat.lightning import pl
from restrike.loops.steps import StepSignature
from restrike.testing.attributes import snapshot
from restrike.testing.run import End, Event, Job, Place, Record, RunIsOver, Snapshot, Stop, copy_outputs
from restrike.testing.values import describe, describe_fields


class Recorder(pl.callbacks.Checkpoint):
    """Records results, and saves at the brief run's stops. As a checkpoint callback, it is last in each event."""

    def __init__(self, job: Job, record: Record) -> None:
        self._job, self._record = job, record
        self._stopped_for: set[str] = set()

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        place = Place(trainer.current_epoch, batch_idx)
        self._record.training_batches += 1
        values = {"the loss": describe(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)}
        self._record_results(
            trainer, str(place), values | _weights(trainer) if self._reads_weights(trainer) else values
        )
        self._reach(trainer, place)

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self._record_results(trainer, f"the end of {_validation(trainer)}", {})
            if self._job.saves and self._job.span == "brief" and self._is_first("validation"):
                self._save(trainer, f"after {_validation(trainer)}")

    def on_train_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        place = Place(trainer.current_epoch)
        self._record_results(trainer, str(place), _weights(trainer))
        self._reach(trainer, place)

    def finish_job(self, trainer: pl.Trainer) -> NoReturn:
        """The job's own limits have ended it."""
        self._record.finished = True
        self._finish(trainer)

    def _reads_weights(self, trainer: pl.Trainer) -> bool:
        return not _is_accumulating(trainer)

    def _reach(self, trainer: pl.Trainer, place: Place) -> None:
        self._record.reached = place
        if self._job.until and place >= self._job.until:
            self._finish(trainer)
        if self._job.saves:
            self._consider_stop(trainer, place)

    def _consider_stop(self, trainer: pl.Trainer, place: Place) -> None:
        # The first epoch stops one batch after an update, and the second one right at an update.
        wanted = min(max(1, trainer.accumulate_grad_batches - place.epoch), trainer.num_training_batches - 2)
        is_due = place.epoch < 2 and place.batch >= wanted
        if place == Place(place.epoch) or (is_due and self._is_first(f"inside epoch {place.epoch}")):
            self._save(trainer, self._stop_at(trainer, place))

    def _is_first(self, reason: str) -> bool:
        is_first = reason not in self._stopped_for
        self._stopped_for.add(reason)
        return is_first

    def _stop_at(self, trainer: pl.Trainer, place: Place) -> str:
        if place == Place(place.epoch):
            return f"at {place}"
        return f"after {place}" + (", with gradients half accumulated" if _is_accumulating(trainer) else "")

    def _record_results(self, trainer: pl.Trainer, where: str, values: dict[str, str]) -> None:
        logged = {name: describe(value) for name, value in trainer.callback_metrics.items()}
        values = {**values, "global_step": str(trainer.global_step), "should_stop": str(trainer.should_stop)}
        self._record.events.append(Event(where=where, values=values, logged=logged))

    def _save(self, trainer: pl.Trainer, where: str) -> None:
        stops = self._record.stops
        outputs = self._job.folder / f"{self._job.span} {self._job.steps}" / f"stop-{len(stops)}"
        checkpoint = outputs.with_suffix(".ckpt")
        trainer.save_checkpoint(checkpoint)
        wait_for_files(trainer)
        if trainer.is_global_zero:
            copy_outputs(self._job.outputs, outputs)
        stops.append(Stop(where=where, checkpoint=checkpoint, outputs=outputs, events_before=len(self._record.events)))

    def _end_stops(self, stops: Iterable[str], attributes: Snapshot) -> None:
        """The runs from these stops are followed up to here."""
        record = self._record
        end = End(place=record.reached or Place(0), events=len(record.events), attributes=attributes)
        record.ends = dict.fromkeys(stops, end) | record.ends

    def _finish(self, trainer: pl.Trainer) -> NoReturn:
        """Leaves `fit` without the hooks that end a run, in which people export and upload their model."""
        self._record.last = snapshot(trainer)
        self._end_stops((stop.where for stop in self._record.stops), self._record.last)
        set_callbacks(trainer, [])  # or they would take the exception for a crash, and report it
        raise RunIsOver


class InputRecorder(pl.Callback):
    """Records batches and attributes before any other callback sees them.

    It has no `on_train_start` or like hook, since one would make a resume load the checkpoint twice.
    """

    def __init__(self, record: Record, results: Recorder, on_setup: Callable[[pl.Trainer], None]) -> None:
        self._record, self._results, self._on_setup = record, results, on_setup

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        # The callbacks from the module's `configure_callbacks` have joined only now.
        self._on_setup(trainer)
        set_callbacks(trainer, sorted(all_callbacks(trainer), key=lambda callback: isinstance(callback, Recorder)))

    def on_train_batch_start(self, trainer: pl.Trainer, module: pl.LightningModule, batch: object, index: int) -> None:
        self._record_attributes(trainer)
        if not StepSignature(module, "training_step").takes_iterator:  # such a step has yet to fetch its batch
            self._record_batch(str(Place(trainer.current_epoch, index)), batch)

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
        self._results.finish_job(trainer)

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


def _is_accumulating(trainer: pl.Trainer) -> bool:
    return isinstance(trainer.fit_loop, FitFacade) and trainer.fit_loop.accumulating


def _validation(trainer: pl.Trainer) -> str:
    return f"the validation at step {trainer.global_step}"


def _weights(trainer: pl.Trainer) -> dict[str, str]:
    rates = [group.get("lr") for optimizer in trainer.optimizers for group in optimizer.param_groups]
    state = trainer.lightning_module.state_dict()
    weights = {f"state_dict[{name!r}]": describe(value, whole=True) for name, value in state.items()}
    return {"the learning rate": describe(rates[0] if len(rates) == 1 else rates), **weights}
