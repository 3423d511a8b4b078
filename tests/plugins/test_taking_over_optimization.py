from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from restrike import Trainer, seed_everything
from restrike.plugins import SingleDevicePlugin, StepResult
from support import loaders
from support.runs import BARE, QUIET, Recorder, assert_resumes_from_everywhere, run


class ThreeUpdates(SingleDevicePlugin):
    updates_per_batch = 3

    def __init__(self):
        super().__init__()
        self.batches = 0

    def on_reset_train_dataloader(self, dataloader):
        return DataLoader(dataloader.dataset, 3 * dataloader.batch_size, sampler=dataloader.sampler)

    def optimize(self, batch, batch_idx):
        self.batches += 1
        self.lightning_module.trace.append(("host batch", self.batches))
        optimizer = self.optimizers[0]
        for parts in zip(*(value.chunk(3) for value in batch.values()), strict=True):
            optimizer.zero_grad()
            loss = self.training_step(dict(zip(batch, parts, strict=True)), batch_idx)
            loss.backward()
            optimizer.step()
        return StepResult(outputs={"loss": loss.detach()}, updates=3)

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def rows(size):
    return lambda: DataLoader(loaders.Fixed(size), batch_size=2)


def test_equals_plain_training_on_the_small_batches():
    class Constant(Recorder):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.05)

        def optimizer_step(self, *args):
            self.trace.append("the loop stepped")
            super().optimizer_step(*args)

    endings = []
    for trainer in (Trainer(plugins=[ThreeUpdates()], max_epochs=2, **BARE), pl.Trainer(max_epochs=2, **BARE)):
        seed_everything(1)
        trainer.fit(model := Constant(rows(24), list))
        assert ("the loop stepped" in model.trace) is not isinstance(trainer, Trainer)
        weights = [value.tolist() for value in model.parameters()]
        endings.append((trainer.global_step, trainer.estimated_stepping_batches, weights))
    assert endings[0] == endings[1]
    assert endings[0][:2] == (24, 24)


def test_steps_that_are_jumped_over_still_trigger(tmp_path):
    def callbacks():
        return [pl.callbacks.ModelCheckpoint(tmp_path / "files", "{step}", every_n_train_steps=5, save_top_k=-1)]

    flags = {"plugins": lambda: [ThreeUpdates()], "max_steps": 16, "log_every_n_steps": 4, "callbacks": callbacks}
    done = run(partial(Recorder, rows(60), list), tmp_path, hooks=(), **flags)
    assert done.trainer.global_step == done.trainer.estimated_stepping_batches == 18
    assert {path.stem for path in (tmp_path / "files").iterdir()} == {"step=6", "step=12", "step=15"}
    assert [entry[1] for entry in done.module.trace if entry[0] == "logged" and "loss_step" in entry[2]] == [
        5,
        8,
        11,
        17,
    ]
    assert done.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.05 * 0.9**18)


def test_resumes_exactly_with_its_own_state(tmp_path):
    assert_resumes_from_everywhere(partial(Recorder, rows(18)), tmp_path, plugins=lambda: [ThreeUpdates()])


def test_a_wrong_result_is_named():
    class Careless(SingleDevicePlugin):
        def optimize(self, batch, batch_idx):
            return 0.5

    with pytest.raises(TypeError, match=r"Careless\.optimize returned 0\.5.*StepResult"):
        Trainer(plugins=[Careless()], max_epochs=1, logger=False, **QUIET).fit(Recorder())


def test_the_estimate_counts_the_batch_that_steps_over_max_steps():
    trainer = Trainer(plugins=[ThreeUpdates()], max_steps=7, **BARE)
    trainer.fit(Recorder(rows(60), list))
    assert trainer.estimated_stepping_batches == trainer.global_step == 9
