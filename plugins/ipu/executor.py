"""What the plugin asks of whatever runs its host batches."""

from typing import Any, Protocol

from torch.optim import Optimizer

from restrike.compat.lightning import pl
from restrike.plugins.ipu.steps import Step


class Executor(Protocol):
    """The three ways to run take a host batch, whole and cut, and return one output for each micro-batch."""

    def set_up(self, trainer: pl.Trainer) -> None:
        """Begin a run, or refuse it. The optimizer exists by now, and a checkpoint is not yet loaded into it."""

    def train(self, step: Step, batch: Any, micro_batches: list[Any], batch_idx: int) -> list[Any]:
        """Make one update for each device iteration."""

    def evaluate(self, step: Step, batch: Any, micro_batches: list[Any], batch_idx: int) -> list[Any]: ...

    def evaluate_tail(self, step: Step, micro_batches: list[Any], batch_idx: int) -> list[Any]:
        """For what does not fill a host batch."""

    def fetch_weights(self) -> None:
        """Bring the module's weights up to date."""

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]: ...

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def tear_down(self) -> None:
        """End the run. The states above can still be read afterwards."""
