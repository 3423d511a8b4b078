"""The runs whose checkpoints are kept from a release. Add rows, but change none: the saved files depend on them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from pytorch_lightning import callbacks as stock
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.plugins import MixedPrecision
from torch.utils.data import DataLoader

from released import modules
from released.modules import Best, Distributed, OnIPU, PlainSaver, Preempt, Stateful, Stop
from restrike.plugins import DDPPlugin, IPUPlugin
from support import loaders
from support.runs import Recorder


@dataclass(frozen=True)
class Setup:
    module: Callable
    options: dict = field(default_factory=dict)  # for `support.runs.run`
    when_saved: dict = field(default_factory=dict)  # options that only the saved run had
    save_after_fit: bool = False
    ranks: tuple = (1,)  # saved by the first count, and resumed by each
    logger: type | None = None  # its folder is kept, and the checkpoint is found in it by ckpt_path="auto"
    needs: str | None = None  # an optional library
    exact: bool = True  # whether the release promised the unbroken run from these saves
    portable: bool = True  # whether its files suit the repository, and other machines
    noise: tuple = ()  # names of values that are only rounding errors, and so compare only on the same processor


BUSY = {"accumulate_grad_batches": 2, "val_check_interval": 3}
LIMITED = {"limit_train_batches": 3, "limit_val_batches": 1, "accumulate_grad_batches": 2, "max_epochs": 3}
SOURCES = {
    **loaders.QUIET,
    **loaders.FAST_FORWARDED,
    "data set with a state": partial(loaders.shuffled, loaders.Counted),
}
VALIDATION = {
    "persistent workers": lambda: DataLoader(loaders.Noisy(6), batch_size=3, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(loaders.Stream(), batch_size=9),
    "pipeline": lambda: loaders.pipeline(6),
}
SHARDED = {
    "pipeline": lambda: loaders.pipeline(13, batch_size=2),
    "shuffled": lambda: DataLoader(loaders.Noisy(13), batch_size=2, shuffle=True),
    "sampler": lambda: loaders.with_sampler(loaders.LazySampler()),
    "torchdata": lambda: loaders.torchdata(loaders.Counted(), shuffle=True),
}
HOOKS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
]
INSIDE_A_STEP = ["on_train_batch_start", "on_after_backward", "on_before_zero_grad"]


def stopper(monitor="val_loss", patience=2, **options):
    return lambda: [stock.EarlyStopping(monitor, patience=patience, min_delta=10, **options)]


def scaler():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2))]


def on_ddp(**options):
    return {"plugins": lambda: [DDPPlugin(bucket_cap_mb=0.0001)], **BUSY, **options}


def on_ipu(executor, **options):
    accelerator = "cpu" if executor == "host" else "ipu"
    plugins = {"plugins": lambda: [IPUPlugin(2, executor)], "ipus": 2, "accelerator": accelerator}
    return {**plugins, "val_check_interval": 2, "num_sanity_val_steps": 0, **options}


def _sources():
    for name, source in SOURCES.items():
        yield name, Setup(partial(Recorder, source), BUSY)
    for name in ("pipeline", "persistent workers", "batch sampler", "torchdata, stream", "continuing loader", "cycled"):
        yield f"limited, {name}", Setup(partial(Recorder, SOURCES[name]), LIMITED)
    yield "limited, endless", Setup(partial(Recorder, loaders.endless), LIMITED)
    for name, source in VALIDATION.items():
        yield f"validation, {name}", Setup(partial(Recorder, val=source), BUSY)
    yield "reloaded", Setup(modules.Reloading, {"reload_dataloaders_every_n_epochs": 1, "max_epochs": 3})
    for kind, options in [("file", {}), ("coco", {"last_batch": "drop"}), ("ready_built", {})]:
        yield f"DALI, {kind}", Setup(partial(modules.on_dali, kind, **options), BUSY, needs="nvidia.dali")


def _stages():
    for hook in HOOKS:
        exact = hook != "on_train_start"
        options = {**BUSY, "hooks": [hook], "callbacks": stopper(patience=3), "max_epochs": 3}
        yield f"last in {hook}", Setup(Stateful, options, exact=exact)
        yield f"first in {hook}", Setup(Stateful, {**options, "saver": PlainSaver}, exact=exact)
    for hook in INSIDE_A_STEP:
        yield f"inside {hook}", Setup(Recorder, {**BUSY, "hooks": [hook], "max_epochs": 1}, exact=False)
    for hook in ("on_train_batch_start", "on_validation_batch_start"):
        signalled = {"callbacks": partial(lambda hook: [Preempt(hook, 1)], hook), "logger": False, "hooks": ()}
        yield f"signal in {hook}", Setup(Stateful, BUSY, signalled)
    three = {"accumulate_grad_batches": 2, "max_epochs": 3}
    for name, limit in [("max_steps", {"max_steps": 4}), ("should_stop", {"callbacks": lambda: [Stop(4)]})]:
        yield f"ended by {name}", Setup(Stateful, three, limit, save_after_fit=True, exact=False)
        yield f"pipeline ended by {name}", Setup(partial(Recorder, loaders.pipeline), three, limit, save_after_fit=True)
    yield "extended", Setup(Recorder, {}, {"max_epochs": 1}, save_after_fit=True)
    yield "finished", Setup(Recorder, {"max_steps": 3}, save_after_fit=True, exact=False)
    yield "stop waits for min_epochs", Setup(Recorder, {**LIMITED, "callbacks": lambda: [Stop(1)], "min_epochs": 2})
    fixed = partial(Stateful, partial(loaders.shuffled, loaders.Fixed), lambda: loaders.pipeline(6))
    yield "data afresh", Setup(fixed, {**BUSY, "resume_data": False, "hooks": ["on_validation_end"]}, exact=False)


def _training():
    yield "early stopping", Setup(Recorder, {"callbacks": stopper(), "val_check_interval": 2, "max_epochs": 9})
    by_epoch = {"callbacks": stopper("loss_epoch", 1, check_on_train_epoch_end=True), "max_epochs": 9}
    yield "early stopping and max_steps", Setup(Recorder, by_epoch, {"max_steps": 7})
    yield "ModelCheckpoint", Setup(Recorder, {"saver": partial(Best, every=1), "callbacks": lambda: [Best()], **BUSY})
    yield "ModelCheckpoint first", Setup(Recorder, {"saver": Best, "callbacks": lambda: [Best(every=1)]})
    yield "manual optimization", Setup(modules.TwoOptimizers)
    yield "plateau", Setup(modules.OnPlateau, LIMITED)
    yield "gradient scaler", Setup(Recorder, {**BUSY, "plugins": scaler}, portable=False)
    yield "double precision", Setup(Recorder, {**BUSY, "precision": "64-true", "max_epochs": 1})
    averaged = {"callbacks": lambda: [stock.EMAWeightAveraging(decay=0.5)], **BUSY}
    yield "weight averaging", Setup(Recorder, {**averaged, "hooks": ["on_validation_batch_end", "on_train_epoch_end"]})
    found = {"callbacks": lambda: [stock.BatchSizeFinder(max_trials=1)], "logger": False}
    yield "batch size finder", Setup(modules.Tunable, {**found, "hooks": ["on_train_epoch_end"], "max_epochs": 3})
    yield "background saves", Setup(Recorder, {**BUSY, "async_checkpoints": True, "max_epochs": 1})
    yield "CSV logger", Setup(Recorder, BUSY, logger=CSVLogger)
    yield "TensorBoard logger", Setup(Recorder, BUSY, logger=TensorBoardLogger, portable=False)  # names the host


def _plugins():
    for name, source in SHARDED.items():
        ranks = (2, 1, 3) if name in ("pipeline", "shuffled") else (2, 1)
        yield f"DDP, {name}", Setup(partial(Distributed, source), on_ddp(), ranks=ranks)
    module, hooks = partial(Distributed, SHARDED["pipeline"]), ["on_validation_batch_end", "on_train_epoch_end"]
    ended = on_ddp(hooks=hooks, callbacks=stopper(patience=9))
    yield "DDP, ended by max_steps", Setup(module, ended, {"max_steps": 3}, True, (2, 1, 3), exact=False)
    yield "DDP, from one rank", Setup(module, on_ddp(max_epochs=1), ranks=(1, 2))
    yield "DDP, DALI", Setup(partial(modules.on_dali, "file"), {}, ranks=(2,), needs="nvidia.dali")
    data = {
        "pipeline": partial(loaders.pipeline, 24, batch_size=2),
        "shuffled": partial(loaders.shuffled, partial(loaders.Fixed, 24), batch_size=2),
    }
    # The gradient of a bias before BatchNorm is a rounding error, which Adam scales up to whole steps.
    noise = "net.0.bias", "net.1.running_mean", "val_mean"
    for executor, needs in [("host", None), ("poptorch", "poptorch")]:
        setup = partial(Setup, options=on_ipu(executor), needs=needs)
        for name, source in data.items():
            yield f"IPU, {executor}, {name}", setup(partial(OnIPU, source), noise=noise)
        yield f"IPU, {executor}, no bias", setup(partial(OnIPU, data["shuffled"], bias=False))
    yield "JAX", Setup(modules.in_jax, {**BUSY, "devices": 1}, needs="optax")
    yield "JAX, 4 devices", Setup(modules.in_jax, {"devices": 4, "max_epochs": 1}, needs="optax", portable=False)


SETUPS = dict([*_sources(), *_stages(), *_training(), *_plugins()])
