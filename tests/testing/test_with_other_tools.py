"""The check beside a job that is training, under `restrike.install`, and with real libraries."""

import threading
import uuid
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import MLFlowLogger, WandbLogger
from torch.utils.data import DataLoader

import restrike
from restrike import LightningModule, Trainer, seed_everything
from restrike.testing import ResumeDiverged, check_resume
from support.runs import BARE, QUIET

FOUND = 'A restart with ckpt_path="auto", which found its checkpoint'


class Model(LightningModule):
    def __init__(self, on_step=lambda module: None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.on_step = torch.nn.Linear(1, 1), on_step

    def training_step(self, batch):
        self.on_step(self)
        return self.net(batch["x"].float().sin()[:, None]).square().mean()

    def train_dataloader(self):
        return DataLoader([{"x": number} for number in range(4)])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def files():
    """A claim is renewed all the time, so only its name counts."""
    found = (path for path in Path().rglob("*") if path.is_file())
    return {path: "claim" in path.name or path.read_bytes() for path in found}


def test_a_job_is_checked_while_it_trains():
    waits, goes_on = threading.Event(), threading.Event()

    def wait(module):
        if module.global_step == 3:
            waits.set()
            goes_on.wait()

    class Saving(Model):
        def configure_callbacks(self):
            return ModelCheckpoint("saved", every_n_train_steps=2)

    def job(*on_step):
        Trainer(**QUIET, logger=False, max_epochs=1).fit(Saving(*on_step), ckpt_path="auto")

    (real := threading.Thread(target=job, args=[wait])).start()
    try:
        assert waits.wait(100)
        before = files()
        report = check_resume(job, steps=0)
        assert FOUND in str(report) and not report.notes
        assert files() == before and any(path.name.startswith(".restrike-") for path in before)
    finally:
        goes_on.set()
        real.join()
    assert Path("saved/epoch=0-step=4.ckpt").exists()


def test_a_library_that_builds_lightnings_trainer_is_checked_under_install():
    class Library(pytorch_lightning.Trainer):
        def fit(self):
            super().fit(Model())

    def job():
        with restrike.install(resume_from_checkpoint="auto", callbacks=[ModelCheckpoint("saved")]):
            Library(**BARE, max_epochs=1).fit()

    assert FOUND in str(check_resume(job, steps=0)) and not files()


@pytest.mark.slow
def test_wandb_gets_no_run_and_a_restart_finds_its_checkpoint_unless_the_id_is_new():
    wandb = pytest.importorskip("wandb")

    def job(options, starts_its_own=False):
        if starts_its_own:
            wandb.init(project="mine", mode="offline", **options())
        logger = WandbLogger(project="mine", offline=True, **({} if starts_its_own else options()))
        logger.experiment.config.update({"size": 1})
        logger.watch(model := Model(lambda module: wandb.log({"own": 1})))
        Trainer(**QUIET, logger=logger, max_epochs=1).fit(model, ckpt_path="auto")

    for options in (dict, lambda: {"id": "fixed"}):
        report = check_resume(partial(job, options), steps=0)
        assert FOUND in str(report) and not report.notes
    for starts_its_own in (False, True):
        with pytest.raises(ResumeDiverged, match='"auto" finds nothing'):
            check_resume(partial(job, lambda: {"id": uuid.uuid4().hex}, starts_its_own), steps=0)
    assert not list(Path().iterdir()) and wandb.run is None


@pytest.mark.slow
def test_mlflow_gets_no_run():
    pytest.importorskip("mlflow")

    def job():
        logger = MLFlowLogger("mine", save_dir="store")
        logger.log_hyperparams({"size": 1})
        model = Model(lambda module: module.logger.experiment.log_text(module.logger.run_id, "a", "a.txt"))
        Trainer(**QUIET, logger=logger, max_epochs=1).fit(model, ckpt_path="auto")

    assert FOUND in str(check_resume(job, steps=0)) and not list(Path().iterdir())


@pytest.mark.slow
def test_a_hugging_face_stream_fails_only_where_its_shuffle_buffer_is_lost():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"x": list(range(400))})

    def job(resume_data):
        seed_everything(0)
        loader = DataLoader(rows.to_iterable_dataset(2).shuffle(seed=1, buffer_size=40), batch_size=8)
        Trainer(**BARE, max_epochs=1, resume_data=resume_data).fit(Model(), loader)

    with pytest.raises(ResumeDiverged, match=r"first difference is in batch\['x'\]"):
        check_resume(partial(job, "quick"))
    assert "Raise `--steps`" not in str(check_resume(partial(job, True)))
