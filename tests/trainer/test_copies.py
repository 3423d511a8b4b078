"""Spawned loader workers pickle whatever their loader refers to, which often leads to the Trainer."""

import cloudpickle
import pytest
from torch.utils.data import DataLoader, default_collate

from restrike import Callback, LightningDataModule, Trainer
from support import loaders
from support.ranks import ddp, on_ranks
from support.runs import QUIET, Recorder


class Data(LightningDataModule):
    def collate(self, samples):
        return default_collate(samples)

    def train_dataloader(self):
        return DataLoader(loaders.Fixed(8), batch_size=2, shuffle=True, collate_fn=self.collate)

    val_dataloader = predict_dataloader = train_dataloader


class Model(Recorder):
    def __init__(self):
        super().__init__(None, None)

    def predict_step(self, batch):
        return batch["index"]


class Copying(Callback):
    def __init__(self):
        self.steps = []

    def copy(self, trainer, *args):
        collate = cloudpickle.loads(cloudpickle.dumps(trainer.datamodule.collate))
        self.steps.append(collate.__self__.trainer.global_step)

    on_train_batch_end = on_validation_batch_end = on_predict_batch_end = copy


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_trainer_can_be_pickled_while_it_runs(ranks, tmp_path):
    def work():
        flags = {"async_checkpoints": True, "logger": False, "default_root_dir": tmp_path, "num_sanity_val_steps": 0}
        limits = {"max_epochs": 1, "limit_train_batches": 2, "limit_val_batches": 1, "limit_predict_batches": 1}
        trainer = Trainer(callbacks=[copying := Copying()], **flags, **limits, **QUIET, **ddp(ranks))
        trainer.fit(model := Model(), Data())
        trainer.predict(model, Data())
        return copying.steps

    assert (work() if ranks == 1 else on_ranks(ranks, work)[0]) == [1, 2, 2, 2]
