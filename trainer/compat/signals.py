"""Replaces Lightning's signal connector. A handler only records its signal; the loops act on it between batches."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from types import FrameType

import torch.multiprocessing

from restrike.compat import failures, lightning, ranks, watchdog
from restrike.compat.agreement import Agreement
from restrike.compat.deadline import Deadline
from restrike.compat.lightning import TrainerFn, pl


class Preempted(lightning.SIGTERMException):
    """Ends the process with the status that the signal would have given it."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class SignalConnector(lightning.StockSignalConnector):
    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__(trainer)
        self.agreed: int | None = None  # the signal that all ranks know of
        self.deadline = Deadline()
        self.stop_is_held = False  # this rank has set `should_stop`, and the others have yet to learn of it
        self.saves = True  # False in a fit that had nothing left to do, and so has not restored all of its state
        self.has_stopped = False  # whether the last run has ended on a signal that all ranks knew of
        self.is_alone = False  # whether it has ended with an error that other ranks may not have had
        self.must_wait: Callable[[], bool] = bool  # whether a stop would now lose work; the same on all ranks
        self._received: set[int] = set()
        self._agreement = Agreement(trainer)
        self._stop_is_known = self._is_only_rank = False
        self._until_end: contextlib.ExitStack | None = None

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_until_end": None}

    @property
    def requeue_signal(self) -> int | None:
        cluster = self.trainer._accelerator_connector.cluster_environment
        return (
            cluster.requeue_signal if isinstance(cluster, lightning.SLURMEnvironment) and cluster.auto_requeue else None
        )

    @property
    def handled(self) -> list[int]:
        """In order of precedence. SLURM follows its warning with SIGTERM."""
        numbers = [self.requeue_signal, signal.SIGTERM, signal.SIGINT]
        return [int(number) for number in dict.fromkeys(numbers) if number is not None]

    def register_signal_handlers(self) -> None:
        self.received_sigterm, self.agreed, self._received = False, None, set()
        self._original_handlers, self._agreement = {}, Agreement(self.trainer)
        self.stop_is_held, self._stop_is_known, self.saves = False, False, True
        self._is_only_rank = self.trainer.world_size == 1
        for number in self.handled:
            present = signal.getsignal(number)
            if isinstance(present, _Relay):  # inherited by a forked rank
                present = present.earlier[number]
            # Ctrl-C waits only where there is something to save, and a user's own handler for it stays in charge.
            if number == signal.SIGINT:
                taken = self.trainer.state.fn == TrainerFn.FITTING and present is signal.default_int_handler
            else:
                taken = number == signal.SIGTERM or not self._has_already_handler(number)
            if taken:
                self._original_handlers[number] = present
                self._register_signal(number, self._record)
        self._watch([number for number in self._original_handlers if number != signal.SIGINT])

    def teardown(self) -> None:
        self.deadline.release()
        super().teardown()

    def after_batch(self, *, is_training: bool) -> None:
        """Every rank must call this. What only some ranks know takes effect at the next call, so that none waits."""
        if self._is_only_rank and not (self._received or self.received_sigterm):
            return self.deadline.progress(is_stopping=False)
        trainer = self.trainer
        self.note_progress()
        # Once known, a stop that `min_epochs` puts off need not make each step wait.
        asks = is_training and trainer.should_stop and (not self._stop_is_known or trainer.fit_loop._can_stop_early)
        received = self._received | ({signal.SIGTERM} if self.received_sigterm else set())
        stops, *flags = self._agreement.exchange([asks, *(number in received for number in self.handled)])
        if is_training:
            self.stop_is_held = asks and not stops
            trainer.should_stop = self._stop_is_known = stops or (trainer.should_stop and not asks)
        self._note_agreed(flags)
        if stops:  # or a request that was made twice would outlast the stop
            self._note_agreed(self._agreement.finish()[1:])

    def agree(self) -> None:
        """Wait until a signal to any rank, and any rank's `should_stop`, is known to all. Every rank must call this."""
        self.after_batch(is_training=True)
        stops, *flags = self._agreement.finish() or [False]
        self.trainer.should_stop = self._stop_is_known = self.trainer.should_stop or stops
        self.stop_is_held = False
        self._note_agreed(flags)

    def agree_and_stop(self) -> None:
        self.agree()
        self.stop_if_agreed()

    def note_progress(self) -> None:
        self.deadline.progress(is_stopping=bool(self._received) or self.agreed is not None)

    def stop_if_agreed(self) -> None:
        """If all ranks know of a signal, save a checkpoint and exit."""
        if self.agreed is None or self.must_wait():
            return
        trainer, launcher = self.trainer, self.trainer.strategy.launcher
        self._note_agreed(self._agreement.finish()[1:])
        is_training = trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking
        if is_training and self.saves and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            with self.deadline.saving():
                trainer._checkpoint_connector.save_on_signal()  # type: ignore[attr-defined]
        if self.agreed == self.requeue_signal and trainer.is_global_zero:
            self.deadline.has_requeued()
            if problem := watchdog.requeue(_requeue_command()):
                lightning.rank_zero_warn(
                    f"The checkpoint is saved, but the job was not requeued: {problem} Submit it again."
                )
        if isinstance(launcher, lightning.ScriptLauncher):
            launcher.procs.clear()  # or its watcher would take their exit for a crash, and kill this process
        trainer.strategy.barrier("preempted")
        # The first rank to exit makes the launcher send SIGTERM to those that are still closing their files.
        if trainer.world_size > 1:
            self._original_handlers[signal.SIGTERM] = signal.SIG_IGN
        self.has_stopped = True
        raise Preempted(self.agreed)

    @contextlib.contextmanager
    def during_call(self) -> Iterator[None]:
        """Of `fit`, `validate`, `test` or `predict`. It includes `on_exception` and the teardown after an error."""
        outer, self.has_stopped, self.is_alone = self._until_end, False, False
        try:
            with _relaying_signals(self.trainer), contextlib.ExitStack() as self._until_end:
                self._until_end.callback(self.teardown)  # Lightning leaves it out if `on_exception` raises
                yield
        finally:
            self._until_end = outer

    @contextlib.contextmanager
    def during_run(self) -> Iterator[None]:
        """In each rank. An error leaves this before Lightning calls `on_exception`."""
        for number in set(self.handled) - {signal.SIGINT}:
            if isinstance(relay := signal.getsignal(number), _Relay):  # which a rank that hangs would never call
                self._register_signal(number, relay.earlier[number])
        try:
            yield
        except BaseException as error:
            if not self.has_stopped and not isinstance(error, lightning.TunerExit):
                self._on_error(error)
            raise

    def _on_error(self, error: BaseException) -> None:
        trainer, stack = self.trainer, self._until_end
        if not ranks.is_connected(trainer):
            return
        if isinstance(trainer.strategy.launcher, lightning.SpawnLauncher):  # which calls `on_exception` in the parent
            # The parent shows the error of the rank that ends first, and then sends SIGTERM to the others.
            end = time.monotonic() + failures.PATIENCE_SECONDS
            while failures.comes_from_collective(error) and not self._received and time.monotonic() < end:
                time.sleep(0.02)
        elif stack is not None:
            stack.enter_context(failures.showing_if_slow(trainer, error))
            self.is_alone = not failures.all_ranks_failed(trainer, error)
            self.deadline.start("an error")
            stack.enter_context(failures.keeping_last_files(trainer))
            if self.is_alone:
                stack.enter_context(failures.without_other_ranks(trainer))
                failures.end_started_ranks_at_exit(trainer)

    def _watch(self, numbers: list[int]) -> None:
        number, rank = self.requeue_signal, self.trainer.global_rank
        requeues = number is not None and rank == 0 and "SLURM_JOB_ID" in os.environ
        self.deadline.watch(numbers, {int(number or 0): _requeue_command()} if requeues else {}, rank)
        for early in list(self._received):
            self.deadline.on_signal(early)

    def _note_agreed(self, flags: list[bool]) -> None:
        for number, flag in zip(self.handled, flags or [False] * len(self.handled), strict=True):
            if flag or number == self.agreed:
                self.agreed = number
                return

    def _record(self, number: int, frame: FrameType) -> None:
        self._received.add(number)
        self.deadline.on_signal(number)
        if number == signal.SIGINT:
            # A rank that waits for the others runs no Python, so only the system can stop it at once.
            signal.signal(number, signal.default_int_handler if self.trainer.world_size == 1 else signal.SIG_DFL)
            if self.trainer.is_global_zero:
                os.write(2, b"\nStopping after this batch, with a checkpoint. Press Ctrl-C again to stop at once.\n")
        elif number == signal.SIGTERM:
            self.received_sigterm = True
            if callable(earlier := self._original_handlers.get(number)):
                earlier(number, frame)


class _Relay:
    def __init__(self, launcher: lightning.SpawnLauncher, numbers: list[int]) -> None:
        self._launcher, self._parent = launcher, os.getpid()
        self.earlier = {number: signal.getsignal(number) for number in numbers}
        self.received: list[int] = []

    def __call__(self, number: int, frame: FrameType) -> None:
        if os.getpid() != self._parent:  # a forked rank that has no handler of its own for this
            os._exit(128 + number)
        if number == signal.SIGINT and number in self.received:
            for process in self._launcher.procs:
                process.kill()
            raise KeyboardInterrupt
        self.received.append(number)
        # On Windows, which has no SIGKILL, any signal kills a rank at once. Its console sends Ctrl-C to them all.
        if hasattr(signal, "SIGKILL"):
            # A terminal sends Ctrl-C to the ranks as well, and a second one would stop them before they save.
            self._launcher.kill(signal.SIGTERM if number == signal.SIGINT else number)


@contextlib.contextmanager
def _relaying_signals(trainer: pl.Trainer) -> Iterator[None]:
    """For the parent of spawned ranks, which trains nothing: pass signals on, and exit as the ranks do."""
    launcher, signals = trainer.strategy.launcher, trainer._signal_connector
    if not isinstance(launcher, lightning.SpawnLauncher):
        yield
        return
    assert isinstance(signals, SignalConnector)
    relay = _Relay(launcher, signals.handled)
    earlier, received = relay.earlier, relay.received
    try:
        for number in earlier:
            signals._register_signal(number, relay)
        yield
    except torch.multiprocessing.ProcessExitedException as error:
        if error.exit_code - 128 in signals.handled or (received and -error.exit_code in signals.handled):
            raise Preempted(received[0] if received else error.exit_code - 128) from None
        if received and error.signal_name == "SIGKILL":  # as at the deadline
            raise Preempted(-error.exit_code) from None
        raise
    finally:
        for number, handler in earlier.items():
            signals._register_signal(number, handler)


def _requeue_command() -> list[str]:
    job = os.environ["SLURM_JOB_ID"]
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return ["scontrol", "requeue", job]
