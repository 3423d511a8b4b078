"""The size of a host batch, and the poptorch options that must agree with it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from restrike.compat.lightning import MisconfigurationException

if TYPE_CHECKING:
    import poptorch


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The rows of a host batch are read as [device_iterations, accumulation, replicas, micro-batch]."""

    device_iterations: int
    accumulation: int = 1
    replicas: int = 1
    sums_gradients: bool = False
    options: "poptorch.Options | None" = None  # the user's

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

    def check(self, options: "poptorch.Options", name: str) -> None:
        """Refuse `poptorch.Options` that would batch differently."""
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

    def with_options(self, options: "poptorch.Options | None", name: str) -> "Layout":
        """This layout with the user's options, which must agree with it."""
        if options is None:
            return self
        import poptorch

        self.check(options, name)
        if not options.defaultOutputMode() and options.output_mode != poptorch.OutputMode.All:
            raise MisconfigurationException(
                f"{name} sets an outputMode that leaves out micro-batches, so logged means and predictions would be "
                "wrong. Leave it unset, or use poptorch.OutputMode.All."
            )
        reduction = options.Training.accumulation_and_replication_reduction_type
        return replace(self, options=options, sums_gradients=reduction == poptorch.ReductionType.Sum)

    def model_options(self, seed: int) -> object:
        """The `poptorch.Options` to compile a model with."""
        import poptorch

        if self.options is None:
            options = poptorch.Options().deviceIterations(self.device_iterations).replicationFactor(self.replicas)
            options.Training.gradientAccumulation(self.accumulation)
            options.broadcastBuffers(False)  # or a replicated model that updates a buffer does not compile
        else:
            options = self.options.clone()  # the user's may be frozen
        options.outputMode(poptorch.OutputMode.All)
        if not options.exists("random_seed"):
            with torch.random.fork_rng(devices=[]):  # `randomSeed` also seeds torch
                options.randomSeed(seed)
        return options
