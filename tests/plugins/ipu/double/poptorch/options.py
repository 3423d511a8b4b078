import copy
from enum import IntEnum
from types import SimpleNamespace

import torch

OutputMode = IntEnum("OutputMode", ["Final", "EveryN", "All", "Sum", "Default"], start=0)
ReductionType = IntEnum("ReductionType", ["Sum", "Mean", "NoReduction"], start=0)


class _Values:
    frozen = False

    def _set(self, **values):
        if self.frozen:
            raise AttributeError("Can't modify the options once they have been passed to a DataLoader or a model.")
        if not all(isinstance(value, int) for value in values.values()):
            raise TypeError(values)
        vars(self).update(values)
        return self


class _Training(_Values):
    gradient_accumulation = 1
    accumulation_and_replication_reduction_type = ReductionType.Mean

    def gradientAccumulation(self, count):
        return self._set(gradient_accumulation=count)

    def accumulationAndReplicationReductionType(self, kind):
        return self._set(accumulation_and_replication_reduction_type=kind)


class Options(_Values):
    device_iterations = replication_factor = input_group_size = 1
    output_mode = int(OutputMode.Default)
    broadcast_buffers = True

    def __init__(self):
        self.Training = _Training()
        self.Distributed = SimpleNamespace(numProcesses=1, processId=0)

    def deviceIterations(self, count):
        return self._set(device_iterations=count)

    def replicationFactor(self, count):
        return self._set(replication_factor=count)

    def inputReplicaGrouping(self, input_group_size, input_group_type):
        return self._set(input_group_size=input_group_size)

    def broadcastBuffers(self, broadcast_buffers=True):
        return self._set(broadcast_buffers=broadcast_buffers)

    def outputMode(self, output_mode):
        return self._set(output_mode=int(output_mode))

    def defaultOutputMode(self):
        return self.output_mode == OutputMode.Default

    def randomSeed(self, seed):
        torch.manual_seed(seed)
        return self._set(random_seed=seed)

    def exists(self, name):
        return hasattr(self, name)

    def clone(self):
        clone = copy.deepcopy(self)
        clone.frozen = clone.Training.frozen = False
        return clone

    def _freeze(self):
        self.frozen = self.Training.frozen = True
