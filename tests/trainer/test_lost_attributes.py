"""A resume names the attributes that it has not brought back, also those that the next losses do not show."""

import copy
import time
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from restrike import Callback
from support.hidden import EACH_BATCH, Traces, assert_resumes
from support.runs import run


class Plain(Traces):
    def __init__(self):
        super().__init__(lambda: DataLoader(torch.arange(6), 2))


class Plateau(Plain):
    best = 10.0

    def on_train_epoch_end(self):
        if self.weight.item() < self.best - 0.4:
            self.best = self.weight.item()
        else:
            self.trainer.optimizers[0].param_groups[0]["lr"] /= 2


class SavedPlateau(Plateau):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["best"] = self.best

    def on_load_checkpoint(self, checkpoint):
        self.best = checkpoint["best"]


class SetBySanityCheck(Plain):
    lowest = 10

    def val_dataloader(self):
        return self.make_train()

    def validation_step(self, batch, batch_idx):
        if batch.min() < self.lowest: self.lowest = int(batch.min())  # fmt: skip  # noqa: E701


class Mining(Plain):
    def __init__(self):
        super().__init__()
        self.mined = SimpleNamespace(losses=torch.zeros(6))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.mined.losses[batch] += outputs["loss"]

    def on_train_epoch_end(self):
        self.log("hardest", self.mined.losses.max())


class Average(Callback):
    def on_train_start(self, trainer, module):
        self.net = copy.deepcopy(module.net).requires_grad_(False)

    def on_train_batch_end(self, trainer, module, *_):
        self.net.weight.lerp_(module.weight.detach(), 0.1)


class Averaged(Plain):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def configure_callbacks(self):
        return Average()


class Warmup(torch.nn.Module):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        return batch * (self.calls > 1000)


class Warmed(Plain):
    def __init__(self):
        super().__init__()
        self.layer = Warmup()

    def seen(self, batch):
        return self.layer(batch)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (Plateau, "module.best"),
        (SetBySanityCheck, "module.lowest"),
        (Mining, "module.mined.losses"),
        (Averaged, "Average.net"),
        (Warmed, "module.layer.calls"),
    ],
)
def test_state_that_first_matters_later_is_named(make, name, tmp_path):
    options = {"max_epochs": 2, "num_sanity_val_steps": 1, **EACH_BATCH}
    unbroken = run(make, tmp_path, **options)
    resumed = run(make, tmp_path, resume=unbroken.saves[4][0], most=0, **options)
    assert unbroken.warnings == []
    assert [warning.split(". ")[0] for warning in resumed.warnings] == [f"Not restored: {name}"]


class Harmless(SavedPlateau):
    def __init__(self):
        super().__init__()
        self.count, self.latest, self.table, self.cache, self.greeted = 0, None, None, {}, False
        self.history, self.durations, self.outputs, self.first_step = [], [], [], None

    def on_train_start(self):
        self.first_step = self.global_step

    def on_train_epoch_start(self):
        self.began, self.scale = time.time(), self.current_epoch + 1

    def seen(self, batch):
        self.count += 1
        self.latest = batch * self.scale
        self.history.append(self.latest)
        self.outputs.append(self.latest)
        if self.table is None:
            self.table = torch.arange(6)
        if not self.greeted:
            self.greeted = True
        if (key := self.global_step) not in self.cache:
            self.cache[key] = key * 2
        return self.table[batch] + self.cache[key]

    def on_train_batch_end(self, *_):
        self.log("latest", self.latest.sum().float())
        self.log("records", float(len(self.history) > 0 and self.first_step >= 0))
        passed = time.time() - self.began
        self.durations.append(passed)

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.log_dict({"seconds": max(self.durations, default=0.0), "outputs": float(len(self.outputs))})
        self.outputs.clear()


def test_saved_values_caches_clocks_and_records_are_not_named(tmp_path):
    assert_resumes(Harmless, tmp_path, [2, 3, 5], max_epochs=3)
