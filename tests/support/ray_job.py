"""A script for Ray Train whose last worker is killed. Start it only through `support.isolation`.

Usage: ray_job.py FOLDER SETTINGS_AS_JSON. Rank 0 writes a line for each batch to FOLDER/unbroken and FOLDER/broken.
"""

import hashlib
import json
import os
import signal
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pyarrow.fs
import ray.train
import torch
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback, prepare_trainer
from ray.train.torch import TorchTrainer
from torch.utils.data import DataLoader

SAMPLES, GLOBAL_BATCH = 46, 6  # eight batches, of which the last is short


class Model(pl.LightningModule):
    def __init__(self, trace, kills=()):
        super().__init__()
        self.trace, self.kills = trace, kills
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Dropout(0.2), torch.nn.Linear(7, 4))

    def training_step(self, batch):
        x = batch[:, None] / SAMPLES + torch.rand(len(batch), 4)
        self.log("loss", loss := (self.net(x) - x).square().mean(), on_epoch=True, sync_dist=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        own = [getattr(one, "to_local", one.detach)().tolist() for one in self.parameters()]
        ranks = [None] * self.trainer.world_size
        torch.distributed.all_gather_object(ranks, (batch.tolist(), own))
        line = {
            "batch": (number := self.current_epoch * 8 + batch_idx),
            "samples": [sample for samples, _ in ranks for sample in samples],
            "weights": hashlib.sha256(repr(ranks).encode()).hexdigest(),
        }
        if self.global_rank == 0:
            with self.trace.open("a") as file:
                print(json.dumps(line), file=file)
        if number in self.kills and self.global_rank == self.trainer.world_size - 1:
            self.die_once(self.trace.with_name(f"killed-{number}"))

    def die_once(self, mark):
        if not mark.exists():
            mark.touch()
            ray.train.get_all_reported_checkpoints()  # waits until Ray has them, so that the test knows the latest
            os.kill(os.getpid(), signal.SIGKILL)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def fit(model, folder, *, plugin, reporter=None, own_folder=None, ckpt_path="auto", **flags):
    from restrike import ResumeWarning, Trainer
    from restrike import ray as ours

    warnings.simplefilter("error", ResumeWarning)
    if plugin == "RayDDPStrategy":
        flags.update(strategy=RayDDPStrategy(), plugins=[RayLightningEnvironment()], devices="auto")
    else:
        flags.update(strategy=getattr(ours, plugin)())
    callbacks = []
    if reporter == "RayTrainReportCallback":
        callbacks.append(RayTrainReportCallback())
    elif reporter is not None:
        interval = {"train_time_interval": timedelta(hours=1)}  # which must add no report
        callbacks.append(ours.RayCheckpoint(**reporter, **interval))
    if own_folder:
        callbacks.append(pl.callbacks.ModelCheckpoint(folder / "own", every_n_train_steps=own_folder))
    trainer = Trainer(
        max_epochs=2,
        accumulate_grad_batches=2,
        callbacks=callbacks,
        enable_checkpointing=bool(callbacks),
        logger=pl.loggers.CSVLogger(folder, f"{model.trace.name}-logs"),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
        **flags,
    )
    if plugin == "RayDDPStrategy":
        trainer = prepare_trainer(trainer)
    loader = DataLoader(torch.arange(SAMPLES), GLOBAL_BATCH // trainer.world_size, shuffle=True)
    trainer.fit(model, loader, ckpt_path=ckpt_path if callbacks else None)


def main(folder, *, workers, kills, is_remote=False, **settings):
    """Ray restarts the workers by itself until the last kill. For each further number of `workers` the script does."""

    def work():
        if ray.train.get_checkpoint() is None:
            pl.seed_everything(0)
            fit(Model(folder / "unbroken"), folder, plugin=settings["plugin"])
            pl.seed_everything(0)
        fit(Model(folder / "broken", kills), folder, **settings)
        if ray.train.get_context().get_world_size() == 1:
            try:
                fit(Model(folder / "afresh"), folder, **settings, ckpt_path=None)
            except Warning as warning:
                (folder / "warning").write_text(str(warning))

    ray.init(include_dashboard=False, object_store_memory=2**27)
    storage = {"storage_path": str(folder)}
    if is_remote:  # Ray downloads from any file system but the plain local one
        storage = {
            "storage_path": ".",
            "storage_filesystem": pyarrow.fs.SubTreeFileSystem(str(folder), pyarrow.fs.LocalFileSystem()),
        }
    failures = ray.train.FailureConfig(max_failures=len(kills) - len(workers) + 1)
    for count in workers:
        run = ray.train.RunConfig(name="run", failure_config=failures, **storage)
        try:
            result = TorchTrainer(work, scaling_config=ray.train.ScalingConfig(num_workers=count), run_config=run).fit()
        except ray.train.TrainingFailedError:
            if count == workers[-1]:
                raise
    (folder / "reports").write_text(json.dumps([metrics for _, metrics in result.best_checkpoints]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
