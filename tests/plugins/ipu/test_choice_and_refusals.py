import sys
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from ipu_runs import FLAGS, Classifier, ipu_trainer, rows
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from restrike import Trainer
from restrike.accelerators import IPUAccelerator
from restrike.plugins import IPUPlugin, SingleDevicePlugin


@pytest.mark.parametrize(
    ("flags", "replicas"),
    [
        (lambda: {"ipus": 2}, 2),
        (lambda: {"accelerator": "ipu"}, 1),
        (lambda: {"accelerator": IPUAccelerator(), "devices": 4}, 4),
        (lambda: {"strategy": IPUPlugin(), "devices": 2, "gpus": 0}, 2),
        (lambda: {"plugins": IPUPlugin(executor="host"), "accelerator": "ipu", "devices": 4}, 4),
    ],
)
def test_flags_choose_ipus_and_replicas_are_not_ranks(flags, replicas, poptorch):
    trainer = Trainer(**{**FLAGS, **flags()})
    trainer.fit(Classifier(), rows(8))
    assert type(trainer.training_type_plugin) is IPUPlugin
    assert isinstance(trainer.accelerator, IPUAccelerator) is not trainer.strategy._on_the_host
    assert (trainer.world_size, trainer.num_training_batches) == (1, 4 // replicas)


@pytest.mark.parametrize("flags", [{"ipus": 1}, {"accelerator": "ipu"}, {"plugins": [IPUPlugin()]}])
def test_without_poptorch_the_host_is_offered_and_not_taken(flags, monkeypatch):
    monkeypatch.setitem(sys.modules, "poptorch", None)
    with pytest.raises(MisconfigurationException, match=r'poptorch.*is not installed.*executor="host"'):
        Trainer(**flags)


def test_the_simulator_runs_only_when_asked_for(poptorch, monkeypatch):
    poptorch.machine.state.ipus = 0
    with pytest.raises(MisconfigurationException, match="POPTORCH_IPU_MODEL=1"):
        Trainer(ipus=1)
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    assert type(Trainer(ipus=1).accelerator) is IPUAccelerator


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"ipus": 8}, r"8 IPU\(s\) were asked for"),
        ({"ipus": -1}, "ipus=-1 is out of range"),
        ({"ipus": "2"}, "ipus='2' is a str"),
        ({"ipus": 0, "accelerator": "ipu"}, "ipus=0 asks for no IPU"),
        ({"ipus": 2, "devices": 4}, "ipus=2 conflicts with devices=4"),
        ({"ipus": 2, "gpus": 1}, "gpus=1 conflicts with running on IPUs"),
        ({"ipus": 2, "accelerator": "cpu"}, "accelerator='cpu' conflicts.*host"),
        ({"ipus": 2, "strategy": "ddp"}, "not by 'ddp'"),
        ({"ipus": 2, "plugins": [SingleDevicePlugin()]}, "not by SingleDevicePlugin"),
        ({"ipus": 2, "num_nodes": 2}, "runs on one device"),
        ({"ipus": 2, "accumulate_grad_batches": 0}, "accumulate_grad_batches=0"),
    ],
)
def test_bad_flags(flags, reason, poptorch):
    with pytest.raises((MisconfigurationException, TypeError, ValueError), match=reason):
        Trainer(**flags)


@pytest.mark.parametrize(
    "arguments",
    [{"device_iterations": 0}, {"executor": "cpu"}, {"training_opts": {}}, {"autoreport": 1}, {"autoreport_dir": "x"}],
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(arguments))}=.*Pass"):
        IPUPlugin(**arguments)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("training_opts", lambda one: one.deviceIterations(4), r"deviceIterations\(4\), but device_iterations is 1"),
        ("training_opts", lambda one: one.Training.gradientAccumulation(2), "but accumulate_grad_batches.* is 1"),
        ("inference_opts", lambda one: one.replicationFactor(2), r"replicationFactor\(2\), but ipus is 1"),
        ("inference_opts", lambda one: one.outputMode(0), "outputMode that leaves out"),
        ("training_opts", lambda one: one.inputReplicaGrouping(2, None), "groups replicas"),
    ],
)
def test_options_that_contradict_the_flags(name, change, reason, poptorch):
    change(options := poptorch.Options())
    with pytest.raises(MisconfigurationException, match=f"{name} .*{reason}"):
        Trainer(ipus=1, plugins=[IPUPlugin(**{name: options})])


def having(**members):
    return type("Changed", (Classifier,), members)


@pytest.mark.parametrize(
    ("make", "flags", "reason"),
    [
        (having(automatic_optimization=False), {}, "automatic_optimization=False"),
        (having(training_step=lambda self, dataloader_iter: None), {}, "takes `dataloader_iter`"),
        (having(training_step=lambda self, batch: None), {}, "cannot skip a micro-batch"),
        (having(optimizer_step=lambda *args: None), {}, "`optimizer_step` would never be called"),
        (having(on_train_start=lambda self: setattr(self.trainer, "accumulate_grad_batches", 2)), {}, "from 1 to 2"),
        (Classifier, {"callbacks": pl.callbacks.GradientAccumulationScheduler({0: 2})}, "Scheduler changes"),
        (Classifier, {"callbacks": pl.callbacks.LearningRateFinder()}, "one update for each batch"),
    ],
)
def test_refused_by_both_executors(make, flags, reason, executor):
    with pytest.raises(MisconfigurationException, match=reason):
        ipu_trainer(executor, **flags).fit(make(), rows(8))


@pytest.mark.parametrize(
    ("make", "flags", "reason"),
    [
        (Classifier, {"precision": "64-true"}, "precision='64-true'"),
        (Classifier, {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}, "only by norm"),
        (partial(Classifier, torch.optim.RMSprop), {"gradient_clip_val": 1}, "not with torch.*RMSprop"),
        (partial(Classifier, torch.optim.Adagrad), {}, "returned a Adagrad"),
        (partial(Classifier, partial(torch.optim.Adam, amsgrad=True)), {}, r"Adam\(amsgrad=True\)"),
        (having(backward=lambda self, loss: loss.backward()), {}, "`backward` would never be called"),
    ],
)
def test_refused_before_compiling_and_run_on_the_host(make, flags, reason, poptorch):
    with pytest.raises(MisconfigurationException, match=reason):
        ipu_trainer("poptorch", num_sanity_val_steps=1, **flags).fit(make(), rows(8), rows(8))
    assert not poptorch.machine.state.compiled
    trainer = ipu_trainer("host", **flags)
    trainer.fit(make(), rows(8))
    assert trainer.global_step == 2


def test_a_hook_that_an_ipu_never_calls_is_named(poptorch):
    make = having(on_after_backward=lambda self: self.trace.append(("backward",)))
    with pytest.warns(UserWarning, match="Changed.on_after_backward is never called"):
        ipu_trainer("poptorch").fit(make(), rows(8))
    ipu_trainer("host").fit(model := make(), rows(8))
    assert model.trace.count(("backward",)) == 4
