"""What a set-up consists of. Each part can be described from another moment of `fit` on."""

import os
import re
from contextlib import suppress

import torch
import torchmetrics

from restrike.compat.callbacks import FINDERS, all_callbacks
from restrike.compat.fsdp import class_before_sharding
from restrike.compat.lightning import CheckpointDict, is_overridden, pl
from restrike.plugins.tensors import is_sharded
from restrike.state.fit_state import FitState
from restrike.state.setup.values import Texts, arguments_of, texts_of

HYPERPARAMETER_KEYS = {"hparams": "hyper_parameters", "datamodule.hparams": "datamodule_hyper_parameters"}
_TRAINER_SETTINGS = (
    *("accumulate_grad_batches", "precision", "gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches"),
    *("max_epochs", "max_steps", "world_size"),
)
_WITHOUT_EFFECT = (pl.callbacks.Checkpoint, pl.callbacks.Timer, pl.callbacks.ProgressBar, *FINDERS)  # on the weights


def describe_model(trainer: pl.Trainer) -> Texts:
    """The module, the data module, the callbacks and the Trainer's flags."""
    module, data = trainer.lightning_module, getattr(trainer, "datamodule", None)
    texts = {**texts_of("hparams", module.hparams), **_describe_owner("module", module)}
    for name, layer in module.named_modules():
        if not isinstance(layer, torchmetrics.Metric | torchmetrics.MetricCollection) and (text := _layer_text(layer)):
            texts[f"layers.{name}"] = text
    texts["module.frozen_parameters"] = str(sum(not one.requires_grad for one in module.parameters()))
    if data is not None:
        texts |= texts_of("datamodule.hparams", getattr(data, "hparams", {})) | _describe_owner("datamodule", data)
    for callback in filter(_is_described, all_callbacks(trainer)):
        texts |= texts_of(callback_name(callback), arguments_of(callback), depth=1)
    texts |= texts_of("trainer", {name: getattr(trainer, name) for name in _TRAINER_SETTINGS})
    return texts | {"seed": os.environ.get("PL_GLOBAL_SEED", "None"), "torch": str(torch.__version__)}


def describe_optimizers(trainer: pl.Trainer) -> Texts:
    texts = {}
    for number, optimizer in enumerate(trainer.optimizers):
        texts[f"optimizer{number}"] = type(optimizer).__name__
        texts[f"optimizer{number}.parameters"] = str([len(group["params"]) for group in optimizer.param_groups])
        for place, group in enumerate(optimizer.param_groups):
            settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            if "initial_lr" in settings:  # a scheduler has already changed `lr`
                settings["lr"] = settings.pop("initial_lr")
            texts |= texts_of(group_name(number, place), settings, depth=1)
    for number, config in enumerate(trainer.lr_scheduler_configs):
        texts |= texts_of(f"scheduler{number}", config.scheduler)
        texts[f"scheduler{number}"] += f" of optimizer{optimizer_of(trainer, config.scheduler)}"
        texts |= texts_of(f"scheduler{number}", {"interval": config.interval, "frequency": config.frequency})
    return texts


def describe_data(fit: FitState) -> Texts:
    """The training loaders, with their data sets and samplers. What a plugin makes of them is no setting."""
    texts: Texts = {}
    pairs = zip(fit.loaders.originals, fit.loaders.fetcher.sources, strict=True) if fit.loaders else ()
    for number, (loader, source) in enumerate(pairs):
        texts |= texts_of(f"loader{number}", loader)
        texts |= texts_of(f"loader{number}.fingerprint", source.fingerprint() or {})
    return texts


def describe_file(checkpoint: CheckpointDict) -> Texts:
    """What Lightning's own keys tell, for a checkpoint that has no description."""
    texts: Texts = {}
    for name, key in HYPERPARAMETER_KEYS.items():
        if isinstance(values := checkpoint.get(key), dict):
            plain = {key: one for key, one in values.items() if isinstance(one, int | float | str)}
            texts |= texts_of(name, plain)
    for key, state in checkpoint.get("callbacks", {}).items():
        if isinstance(state, dict) and "patience" in state:
            texts |= texts_of(f"callbacks.{key}.patience", state["patience"])
    return texts


def single_numbers(module: pl.LightningModule) -> Texts:
    """Its buffers and parameters of one element, which a hyperparameter may have filled."""
    texts = {}
    for name, tensor in (*module.named_buffers(), *module.named_parameters()):
        with suppress(RuntimeError, ValueError, TypeError):  # a lazy or meta tensor has no value yet
            if tensor.numel() == 1 and not is_sharded(tensor):  # reading a DTensor needs every rank
                texts[name] = f"{float(tensor.detach()):.7g}"
    return texts


def callback_name(callback: pl.Callback) -> str:
    return f"callbacks.{callback.state_key}"


def group_name(optimizer: int, group: int) -> str:
    return f"optimizer{optimizer}.group{group}" if group else f"optimizer{optimizer}"


def optimizer_of(trainer: pl.Trainer, scheduler: object) -> int:
    own = getattr(scheduler, "optimizer", None)
    return next((number for number, optimizer in enumerate(trainer.optimizers) if optimizer is own), 0)


def _describe_owner(name: str, owner: object) -> Texts:
    """Its class, and the arguments that it keeps as attributes and not as hyperparameters."""
    hyperparameters = getattr(owner, "hparams", {})
    arguments = {key: value for key, value in arguments_of(owner).items() if key not in hyperparameters}
    return {name: class_before_sharding(owner).__name__, **texts_of(name, arguments, depth=3)}


def _layer_text(layer: torch.nn.Module) -> str | None:
    """None for one that only holds other layers."""
    details = ""
    with suppress(Exception):  # a lazy layer has no shapes yet, and the user's `extra_repr` may count on anything
        shapes = (f"{name}: {list(one.shape)}" for name, one in layer.named_parameters(recurse=False))
        details = re.sub(r" at 0x\w+", "", layer.extra_repr()) or ", ".join(shapes)
    if isinstance(layer, pl.LightningModule):
        return details
    name = class_before_sharding(layer).__name__
    return f"{name}({details})" if details or next(layer.children(), None) is None else None


def _is_described(callback: pl.Callback) -> bool:
    """A checkpoint cannot override the settings of one that has no state."""
    has_state = is_overridden("load_state_dict", callback) or is_overridden("on_load_checkpoint", callback)
    accumulates = isinstance(callback, pl.callbacks.GradientAccumulationScheduler)
    return accumulates or (has_state and not isinstance(callback, _WITHOUT_EFFECT))
