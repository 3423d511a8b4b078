"""Non-persistent buffers, lists of an epoch's outputs, and tensor subclasses."""

from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from restrike import Callback
from restrike.compat.buffers import non_persistent_buffers
from support.hidden import EACH_BATCH, Traces, as_lists, assert_resumes
from support.runs import run


def numbers():
    return DataLoader(torch.arange(6.0), 2)


class Bank(torch.nn.Module):
    def __init__(self, constant):
        super().__init__()
        self.register_buffer("constant", torch.full((100_000,), constant), persistent=False)
        self.register_buffer("average", torch.zeros((), dtype=torch.bfloat16), persistent=False)
        self.register_buffer("grown", torch.empty(0), persistent=False)
        self.register_buffer("filled", None, persistent=False)
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.length = 1

    def cached(self, length):
        if length != self.length:
            self.length, self.cache = length, torch.arange(float(length))
        return self.cache

    def forward(self, batch):
        self.average.data.mul_(0.5).add_(batch.sum())  # which torch's version counter does not see
        self.grown = torch.cat([self.grown, batch])
        if self.filled is None:
            self.filled = torch.rand(2)
            self.register_buffer("added", torch.rand(2), persistent=False)
        return self.average, self.grown, self.filled, self.added, self.cached(1 if batch[0] else 3), self.constant[0]


class Banked(Traces):
    def __init__(self, constant=1.0):
        super().__init__(numbers)
        self.net = torch.nn.Sequential(Bank(constant))

    def seen(self, batch):
        return self.net(batch)


def test_buffers_that_change_resume_and_the_others_are_not_saved(tmp_path):
    assert assert_resumes(Banked, tmp_path, [0, 3]).saves[-1][0].stat().st_size < 200_000


def test_a_constant_buffer_that_is_built_otherwise_stands_and_is_named(tmp_path):
    path, _ = run(Banked, tmp_path, max_epochs=1, **EACH_BATCH).saves[0]
    resumed = run(partial(Banked, 2.0), tmp_path, resume=path, most=0, max_epochs=1, **EACH_BATCH)
    assert resumed.trace[0][-1] == 2.0 and "['net.0.constant'] have other values" in resumed.warnings[0]


def test_the_buffers_found_are_those_that_state_dict_leaves_out():
    layer = Bank(1.0)
    layer.register_buffer("persistent", torch.ones(1))
    assert list(layer.state_dict()) == ["persistent"]
    assert list(non_persistent_buffers(layer)) == ["constant", "average", "grown", "filled", "cache"]


class Collector:
    def __init__(self):
        self.items = []

    def take(self):
        items, self.items = self.items, []
        return items


class ClearsInHelpers(Traces):
    def __init__(self):
        super().__init__(numbers)
        self.cleared, self.deleted, self.sliced, self.window = [], [], [], deque(maxlen=2)
        self.by_stage, self.by_name, self.collector = {"train": []}, defaultdict(list), Collector()

    def lists(self):
        return [self.cleared, self.deleted, self.sliced, self.window, self.by_stage["train"], self.collector.items]

    def seen(self, batch):
        for outputs in [*self.lists(), self.by_name["sum"]]:
            outputs.append({"sum": batch.sum()})
        return batch

    def on_train_epoch_end(self):
        self._finish("train")

    def _finish(self, stage):
        self.trace.append(as_lists([*map(list, self.lists()), self.by_name, self.collector.take()]))
        self._reset(stage)

    def _reset(self, stage):
        self.cleared.clear()
        self.window.clear()
        self.by_name.clear()
        del self.deleted[:]
        self.sliced[:] = []
        self.by_stage[stage] = []


def drained(outputs):
    values = as_lists(outputs)
    outputs.clear()
    return values


class ClearsUnderOtherNames(Traces):
    def __init__(self):
        super().__init__(numbers)
        self.passed, self.train_outputs, self.by_stage = [], [], {"train": []}

    def seen(self, batch):
        for outputs in (self.passed, self.train_outputs, self.by_stage["train"]):
            outputs.append(batch)
        return batch

    def on_train_epoch_end(self, stage="train"):
        values = drained(self.passed), drained(getattr(self, f"{stage}_outputs")), drained(self.by_stage[stage])
        self.trace.append(values)


class Collects(Callback):
    def __init__(self):
        self.outputs = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.outputs.append(batch)

    def on_train_epoch_end(self, trainer, module):
        values = drained(self.outputs)
        module.trace.append(values)


@pytest.mark.parametrize("module", [ClearsInHelpers, ClearsUnderOtherNames])
def test_output_lists(module, tmp_path):
    assert_resumes(module, tmp_path, [0], callbacks=lambda: [Collects()])


class CollectsObjects(ClearsUnderOtherNames):
    def seen(self, batch):
        self.passed.append(SimpleNamespace(batch=batch))


def test_outputs_that_cannot_be_saved_are_named_at_the_save(tmp_path):
    [warning] = run(CollectsObjects, tmp_path, **EACH_BATCH).warnings
    assert "CollectsObjects.passed collects an epoch's outputs and is not saved" in warning


class Tagged(torch.Tensor):
    pass


class LogsASubclass(ClearsUnderOtherNames):
    def seen(self, batch):
        self.log("sum", batch.sum().as_subclass(Tagged), on_epoch=True, batch_size=2)
        return super().seen(batch.as_subclass(Tagged))


def test_a_tensor_subclass_is_saved_as_a_tensor(tmp_path):
    assert assert_resumes(LogsASubclass, tmp_path, [0]).trainer.callback_metrics["sum_epoch"] == 5
