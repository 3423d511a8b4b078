"""With "auto", a fit finds the files of a ModelCheckpoint that the module's `configure_callbacks` returns."""

import os
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from restrike import LightningModule, Trainer
from support.runs import QUIET


class Model(LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.net, self.folder, self.calls, self.steps = torch.nn.Linear(1, 1), folder, 0, 0

    def configure_callbacks(self):
        self.calls += 1
        return ModelCheckpoint(self.folder(self))

    def training_step(self, batch):
        self.steps += 1
        self.log("at", float(self.global_step))
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(
    "folder",
    [lambda _: "saved", lambda _: None, lambda module: os.path.join(module.logger.experiment.log_dir, "checkpoints")],
    ids=["its own", "the default", "the logger's"],
)
def test_each_start_goes_on_from_the_last(folder):
    for epochs in (1, 2, 3):
        trainer = Trainer(**QUIET, logger=CSVLogger(Path.cwd() / "logs"), max_epochs=epochs, log_every_n_steps=1)
        trainer.fit(model := Model(folder), torch.utils.data.DataLoader(torch.ones(2, 1)), ckpt_path="auto")
        assert (model.calls, model.steps, trainer.global_step) == (1, 2, 2 * epochs)
    (log,) = Path("logs").rglob("metrics.csv")
    assert len(log.read_text().splitlines()) == 1 + 6
