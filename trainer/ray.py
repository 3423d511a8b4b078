"""Plugins and a checkpoint callback for the workers of Ray Train. They need the `ray` extra."""

import os
import tempfile
import time
from datetime import timedelta
from typing import Any

import torch

from restrike.checkpoints import ray_train
from restrike.compat.lightning import MisconfigurationException, environments, pl
from restrike.data import checks
from restrike.data.errors import warn_resume
from restrike.plugins import DDPPlugin, FSDPPlugin

__all__ = ["RayCheckpoint", "RayDDPPlugin", "RayFSDPPlugin"]


class _Environment(environments.TorchElasticEnvironment):
    """Ray sets the variables that torchrun does, but for the node's number."""

    def node_rank(self) -> int:
        return int(os.environ.get("NODE_RANK", 0))

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """`ScalingConfig` decides, and not the Trainer's flags."""


class RayDDPPlugin(DDPPlugin):
    """`DDPPlugin` on the ranks and devices that Ray has chosen.

    Make it inside the function that Ray runs:

        def train():
            Trainer(strategy=RayDDPPlugin(), callbacks=[RayCheckpoint()]).fit(model, data, ckpt_path="auto")

    Args:
        **kwargs: The arguments of `DDPPlugin`.
    """

    saved_as = DDPPlugin.__name__

    def __init__(self, **kwargs: Any) -> None:
        _require_worker(self)
        from ray.train.torch import get_device

        self._device: torch.device = get_device()
        super().__init__(**{"cluster_environment": _Environment(), **kwargs})

    @property
    def root_device(self) -> torch.device:
        return self._device

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}


class RayFSDPPlugin(RayDDPPlugin, FSDPPlugin):
    """`FSDPPlugin` on the ranks and devices that Ray has chosen.

    Each worker reports its own shards, and Ray merges them into one folder.

    Make it inside the function that Ray runs:

        def train():
            Trainer(strategy=RayFSDPPlugin(), callbacks=[RayCheckpoint()]).fit(model, data, ckpt_path="auto")

    Args:
        **kwargs: The arguments of `FSDPPlugin`.
    """

    saved_as = FSDPPlugin.__name__


class RayCheckpoint(pl.callbacks.Checkpoint):
    """Reports a checkpoint and the logged metrics to Ray at the end of each epoch, and inside it if asked.

    `fit(ckpt_path="auto")` goes on from the latest one. Ray's `CheckpointConfig` says which ones are kept. The
    metrics come with `epoch` and `step`.

        callbacks = [RayCheckpoint(every_n_train_steps=100, upload_in_background=True)]

    Args:
        every_n_train_steps: Also report after so many optimizer steps.
        train_time_interval: Also report at the first optimizer step after so much time.
        upload_in_background: Training goes on as soon as the checkpoint is on the worker's own disk.
    """

    def __init__(
        self,
        *,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        upload_in_background: bool = False,
    ) -> None:
        if every_n_train_steps is not None:
            checks.whole_number("every_n_train_steps", every_n_train_steps, least=1)
        if not isinstance(train_time_interval, timedelta | None):
            raise TypeError(f"train_time_interval={train_time_interval!r} must be a datetime.timedelta.")
        self.every_n_train_steps, self.train_time_interval = every_n_train_steps, train_time_interval
        self.upload_in_background = upload_in_background
        self.tmpdir_prefix = ""  # the folder of the checkpoint that is being saved
        self._step_before_batch, self._reported_at = 0, 0.0

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        _require_worker(self)
        import ray.train

        if (workers := ray.train.get_context().get_world_size()) != trainer.world_size:
            raise MisconfigurationException(
                f"Ray has started {workers} workers, but {type(trainer.strategy).__name__} trains on "
                f"{trainer.world_size} rank(s). Pass strategy=RayDDPPlugin() or RayFSDPPlugin(), from restrike.ray."
            )

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        import ray.train

        if not trainer.ckpt_path and not trainer.global_step and (latest := ray.train.get_checkpoint()):
            warn_resume(f'Training starts afresh, although Ray has {latest.path}. To go on, pass ckpt_path="auto".')
        self._step_before_batch, self._reported_at = trainer.global_step, time.monotonic()

    def on_train_batch_end(self, trainer: pl.Trainer, *args: object, **kwargs: object) -> None:
        before, self._step_before_batch = self._step_before_batch, trainer.global_step
        every, interval = self.every_n_train_steps, self.train_time_interval
        is_due = every is not None and trainer.global_step // every > before // every
        if interval is not None and trainer.global_step > before and not is_due:
            is_due = trainer.strategy.broadcast(time.monotonic() - self._reported_at >= interval.total_seconds())
        if is_due:
            self._report(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._report(trainer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Wait for all workers' uploads, since the script may go on to load the last checkpoint."""
        import ray.train

        ray.train.get_all_reported_checkpoints(ray.train.CheckpointConsistencyMode.COMMITTED)

    def _report(self, trainer: pl.Trainer) -> None:
        import ray.train

        self.tmpdir_prefix = folder = tempfile.mkdtemp(prefix="restrike-ray-")
        trainer.save_checkpoint(os.path.join(folder, ray_train.FILE_NAME))
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items() if value.numel() == 1}
        modes = ray.train.CheckpointUploadMode
        ray.train.report(
            {**metrics, "epoch": trainer.current_epoch, "step": trainer.global_step},
            ray.train.Checkpoint.from_directory(folder),
            checkpoint_upload_mode=modes.ASYNC if self.upload_in_background else modes.SYNC,
            delete_local_checkpoint_after_upload=True,
        )
        self._reported_at = time.monotonic()


def _require_worker(user: object) -> None:
    if not ray_train.is_worker():
        raise MisconfigurationException(
            f"{type(user).__name__} works only in a worker of Ray Train. Install the `ray` extra, and make the "
            "Trainer inside the function that you give to ray.train.torch.TorchTrainer."
        )
