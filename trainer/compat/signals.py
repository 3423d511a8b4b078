"""Replaces Lightning's signal connector. A handler only records its signal; the loops act on it between batches."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator
from types import FrameType

import torch.multiprocessing

from restrike.compat import lightning, ranks
from restrike.compat.lightning import TrainerFn, pl


class Preempted(lightning.SIGTERMException):
    """Ends the process with the status that the signal would have given it."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class SignalConnector(lightning.StockSignalConnector):
    def __init__(self, trainer: pl.Trainer) -> None:
        super().__init__(trainer)
        self.agreed: int | None = None  # the signal that all ranks know of
        self._received: set[int] = set()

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
        self._original_handlers = {}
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

    def agree(self) -> None:
        """Make a signal to any rank, and any rank's `should_stop`, known to all. Every rank must call this."""
        trainer = self.trainer
        if trainer.world_size == 1 and not (self._received or self.received_sigterm):
            return
        received = self._received | ({signal.SIGTERM} if self.received_sigterm else set())
        trainer.should_stop, *flags = ranks.any_rank(
            trainer, trainer.should_stop, *(n in received for n in self.handled)
        )
        self.agreed = next((number for number, flag in zip(self.handled, flags, strict=True) if flag), None)

    def agree_and_stop(self) -> None:
        self.agree()
        self.stop_if_agreed()

    def stop_if_agreed(self) -> None:
        """If all ranks know of a signal, save a checkpoint and exit."""
        if self.agreed is None:
            return
        trainer, launcher = self.trainer, self.trainer.strategy.launcher
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer._checkpoint_connector.save_on_signal()  # type: ignore[attr-defined]
        if self.agreed == self.requeue_signal and trainer.is_global_zero:
            _requeue()
        if isinstance(launcher, lightning.ScriptLauncher):
            launcher.procs.clear()  # or its watcher would take their exit for a crash, and kill this process
        trainer.strategy.barrier("preempted")
        # The first rank to exit makes the launcher send SIGTERM to those that are still closing their files.
        if trainer.world_size > 1:
            self._original_handlers[signal.SIGTERM] = signal.SIG_IGN
        raise Preempted(self.agreed)

    def _record(self, number: int, frame: FrameType) -> None:
        self._received.add(number)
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
def relaying_signals(trainer: pl.Trainer) -> Iterator[None]:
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
        raise
    finally:
        for number, handler in earlier.items():
            signals._register_signal(number, handler)


def _requeue() -> None:
    job = os.environ["SLURM_JOB_ID"]
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        lightning.rank_zero_warn(f"The checkpoint is saved, but job {job} was not requeued: {error} Submit it again.")
