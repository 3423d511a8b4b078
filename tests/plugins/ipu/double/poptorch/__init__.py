"""A strict stand-in for poptorch 3.4, written from its documentation and source. It runs on the CPU.

Where poptorch would fail or quietly do nothing, so does this. It has only the names that poptorch has, but for
`machine`, through which tests set up and watch the pretended hardware.
"""

import copy

import torch

from poptorch import machine, optim
from poptorch.executor import PoplarExecutor
from poptorch.graph import identity_loss
from poptorch.machine import Error
from poptorch.options import Options, OutputMode, ReductionType

__all__ = ["Error", "Options", "OutputMode", "ReductionType", "identity_loss", "machine", "optim"]


def ipuHardwareIsAvailable(num_ipus=1):
    return num_ipus <= machine.state.ipus


def trainingModel(model, options=None, optimizer=None):
    if vars(model).get("_wrapped"):
        raise RuntimeError("Model has already been wrapped in 'poptorch.trainingModel'.")
    return PoplarExecutor(copy.copy(model), options, optimizer, user_model=model)


def inferenceModel(model, options=None):
    return PoplarExecutor(copy.copy(model), options, None, user_model=None)


class DataLoader(torch.utils.data.DataLoader):
    def __init__(self, options, dataset, batch_size=1, shuffle=None, drop_last=True, batch_sampler=None, **kwargs):
        options._freeze()
        self.options = options
        count = options.device_iterations * options.replication_factor * options.Training.gradient_accumulation
        self.combinedBatchSize = getattr(batch_sampler, "batch_size", batch_size) * count
        if batch_sampler is None:
            super().__init__(dataset, self.combinedBatchSize, shuffle, drop_last=drop_last, **kwargs)
        else:
            super().__init__(dataset, batch_sampler=batch_sampler, **kwargs)

    def __iter__(self):
        if self.batch_size is None:
            raise NotImplementedError("The double does not combine the batches of a batch_sampler.")
        return super().__iter__()
