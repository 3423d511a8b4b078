"""The one rule for the size of a host batch, and the poptorch options that must agree with it."""

from dataclasses import dataclass
from typing import Any

from restrike.compat.lightning import MisconfigurationException


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The rows of a host batch are read as [device_iterations, accumulation, replicas, micro-batch]."""

    device_iterations: int
    accumulation: int = 1
    replicas: int = 1
    sums_gradients: bool = False

    @property
    def micro_batches(self) -> int:
        return self.device_iterations * self.accumulation * self.replicas

    def arithmetic(self, micro_batch: int | None) -> str:
        factors = (
            f"{self.device_iterations} device iterations x {self.accumulation} accumulated x {self.replicas} replicas"
        )
        if micro_batch is None:
            return f"{factors} = {self.micro_batches} batches"
        return f"batch size {micro_batch} x {factors} = {micro_batch * self.micro_batches} samples"

    def check(self, options: Any, name: str) -> None:
        """Refuse `poptorch.Options` that would batch otherwise."""
        settings = {
            "deviceIterations": (options.device_iterations, self.device_iterations, "device_iterations"),
            "replicationFactor": (options.replication_factor, self.replicas, "ipus"),
            "Training.gradientAccumulation": (
                options.Training.gradient_accumulation,
                self.accumulation,
                "accumulate_grad_batches (always 1 outside training)",
            ),
        }
        for setter, (theirs, ours, flag) in settings.items():
            if theirs != ours:
                raise MisconfigurationException(
                    f"{name} has {setter}({theirs}), but {flag} is {ours}. Give both the same number."
                )
        if options.input_group_size != 1 or options.Distributed.numProcesses != 1:
            raise MisconfigurationException(
                f"{name} groups replicas or spreads over processes, but here one process gives each replica its own "
                "rows. Leave inputReplicaGrouping and Distributed at their defaults."
            )
