"""The `poptorch.Options` of each compiled model: the user's, checked, or ours."""

from dataclasses import replace
from typing import Any

import torch

from restrike.compat.lightning import MisconfigurationException
from restrike.plugins.ipu.layout import Layout


def check_type(options: Any, name: str) -> None:
    if options is not None and not hasattr(options, "deviceIterations"):
        raise TypeError(f"{name}={options!r} is a {type(options).__name__}. Pass a poptorch.Options, or None.")


def reconciled(layout: Layout, options: Any, name: str) -> Layout:
    """`layout`, once the user's options are known to agree with it."""
    if options is None:
        return layout
    import poptorch

    layout.check(options, name)
    if not options.defaultOutputMode() and options.output_mode != poptorch.OutputMode.All:
        raise MisconfigurationException(
            f"{name} sets an outputMode that leaves out micro-batches, so logged means and predictions would be "
            "wrong. Leave it unset, or use poptorch.OutputMode.All."
        )
    reduction = options.Training.accumulation_and_replication_reduction_type
    return replace(layout, sums_gradients=reduction == poptorch.ReductionType.Sum)


def completed(given: Any, layout: Layout, seed: int) -> Any:
    import poptorch

    if given is None:
        options = poptorch.Options().deviceIterations(layout.device_iterations).replicationFactor(layout.replicas)
        options.Training.gradientAccumulation(layout.accumulation)
        options.broadcastBuffers(False)  # or a replicated model that updates a buffer does not compile
    else:
        options = given.clone()  # theirs may be frozen
    options.outputMode(poptorch.OutputMode.All)
    if not options.exists("random_seed"):
        with torch.random.fork_rng(devices=[]):  # `randomSeed` also seeds torch
            options.randomSeed(seed)
    return options
