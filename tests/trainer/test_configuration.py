"""Plain configuration in the hyperparameters resumes, and loading it runs no code from the file."""

import argparse
import dataclasses
import datetime
import enum
import pickle
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytorch_lightning.utilities import AttributeDict
from torch.torch_version import TorchVersion

from restrike import Trainer
from support.runs import BARE, Recorder, run

loads_configuration = TorchVersion(torch.__version__) >= (2, 6)
needs_torch = pytest.mark.skipif(not loads_configuration, reason="needs torch 2.6")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Options:
    sizes: list[int] = dataclasses.field(default_factory=lambda: [1, 2])
    weights: dict[str, float] = dataclasses.field(default_factory=lambda: {"a": 0.5})
    limit: int | None = None
    colour: Colour = Colour.RED
    root: Path = Path("data")


@dataclasses.dataclass
class Acting:
    name: str

    def __setstate__(self, state):
        Path(state["name"]).touch()


class Configured(Recorder):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters("config", logger=False)

    def on_load_checkpoint(self, checkpoint):
        self.loaded = checkpoint["hyper_parameters"]


class WhollyConfigured(Configured):
    def __init__(self, config):
        Recorder.__init__(self)
        self.save_hyperparameters(config, logger=False)


def omegaconf():
    return pytest.importorskip("omegaconf").OmegaConf


def hydra_style():
    model = {"_target_": "torch.nn.Linear", "sizes": [4, {"out": "${width}"}], "missing": "???", "none": None}
    config = omegaconf().create({"model": model, "width": 8, "home": "${oc.env:NO_SUCH_NAME,here}"})
    omegaconf().set_struct(config, True)
    return config


def assert_resumes(module, folder):
    unbroken = run(module, folder, max_epochs=1, most=2)
    path, done = unbroken.saves[1]
    allowed = set(torch.serialization.get_safe_globals())
    resumed = run(module, folder, resume=path, hooks=(), max_epochs=1)
    assert (resumed.trace, resumed.ending) == (unbroken.trace[done:], unbroken.ending)
    assert unbroken.warnings == resumed.warnings == []
    assert set(torch.serialization.get_safe_globals()) == allowed
    return resumed.module.loaded


@needs_torch
@pytest.mark.parametrize(
    "make",
    [
        lambda: argparse.Namespace(out=Path("runs"), inner=SimpleNamespace(day=datetime.date(2020, 1, 2)), on={1}),
        lambda: AttributeDict(rate=np.float64(0.1), count=np.int64(3), options=Options()),
        hydra_style,
        lambda: omegaconf().structured(Options),
    ],
    ids=["Namespace", "dataclass", "OmegaConf", "structured"],
)
def test_configuration_resumes_and_arrives_as_it_was(make, tmp_path):
    loaded = assert_resumes(partial(Configured, make()), tmp_path)["config"]
    assert type(loaded) is type(make()) and loaded == make()


@needs_torch
def test_a_config_may_be_all_of_the_hyperparameters(tmp_path):
    loaded = assert_resumes(partial(WhollyConfigured, hydra_style()), tmp_path)
    assert (loaded.model.sizes[1].out, loaded.home) == (8, "here")
    assert omegaconf().merge(loaded, {"width": 9}).model.sizes[1].out == 9


def saved_with(**changes):
    trainer = Trainer(**BARE, max_steps=1)
    trainer.fit(Recorder())
    trainer.save_checkpoint("a.ckpt")
    torch.save({**torch.load("a.ckpt", weights_only=True), **changes}, "a.ckpt")
    return "a.ckpt"


def test_an_object_that_acts_is_refused_until_the_trainer_trusts_the_file():
    path = saved_with(hyper_parameters={"args": argparse.Namespace(inner=Acting("ran"))})
    for call in (Trainer(**BARE).validate, partial(Trainer(**BARE, weights_only=False).fit, weights_only=True)):
        with pytest.raises(pickle.UnpicklingError, match="weights_only=False" if loads_configuration else "torch 2.6"):
            call(Recorder(), ckpt_path=path)
    assert not Path("ran").exists()
    for call in ("fit", "validate"):
        getattr(Trainer(**BARE, max_steps=2, weights_only=False), call)(Recorder(), ckpt_path=path)
        Path("ran").unlink()


@pytest.mark.filterwarnings("error::restrike.ResumeWarning")
def test_a_trainer_that_trusts_its_files_saves_any_object_quietly():
    trainer = Trainer(**BARE, max_steps=1, weights_only=False)
    trainer.fit(Configured(Acting("ran")))
    trainer.save_checkpoint("a.ckpt")
    assert Path("a.ckpt").exists()


@needs_torch
def test_no_interpolation_in_the_file_is_resolved():
    class Listed:
        def __reduce__(self):
            return list, (config,)

    config, calls = omegaconf().create(["${note:1}"]), []
    omegaconf().register_new_resolver("note", calls.append)
    try:
        Trainer(**BARE, max_steps=2).fit(Recorder(), ckpt_path=saved_with(hyper_parameters={"config": config}))
        for changes in ({"lr_schedulers": config}, {"hyper_parameters": {"config": Listed()}}):
            with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
                Trainer(**BARE, max_steps=2).fit(Recorder(), ckpt_path=saved_with(**changes))
    finally:
        omegaconf().clear_resolver("note")
    assert calls == []
