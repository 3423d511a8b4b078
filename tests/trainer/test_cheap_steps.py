"""A step waits for no device, and may be compiled."""

import sys

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from restrike import LightningModule, ResumeWarning, Trainer, seed_everything
from support import loaders
from support.runs import BARE, QUIET, scramble


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 2))

    def training_step(self, batch, batch_idx=0):
        loss = torch.nn.functional.cross_entropy(self.net(batch["x"]), batch["y"])
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.net(batch["x"]).square().mean(), prog_bar=True, on_step=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def data():
    return DataLoader(loaders.Fixed(24), batch_size=4)


class Reads(TorchFunctionMode):
    """Notes each call that, on a GPU, would wait for a value."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = function.__name__ in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__format__")
        self.count += reads and args[0].is_floating_point()
        return function(*args, **(kwargs or {}))


def test_only_the_loggers_interval_reads_a_value_in_training(tmp_path):
    reads, counts = Reads(), []
    note = LambdaCallback(
        on_train_batch_start=lambda trainer, *_: (trainer.callback_metrics, counts.append(reads.count))
    )
    flags = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 4, "gradient_clip_val": 1.0, "max_epochs": 1}
    with reads:
        Trainer(callbacks=[note, ModelCheckpoint(tmp_path)], **flags, **QUIET).fit(Model(), data())
    assert [count - counts[0] for count in counts] == [0, 0, 0, 0, 1, 1]


def test_validation_reads_no_value_that_nobody_shows():
    reads, counts = Reads(), []
    note = LambdaCallback(on_validation_batch_start=lambda *_: counts.append(reads.count))
    with reads:
        Trainer(callbacks=[note], **BARE).validate(Model(), data(), verbose=False)
    assert counts == [counts[0]] * 6 and reads.count > counts[0]


def calls_between_steps(kind):
    """Of Python functions outside torch, from the end of one `training_step` to the start of the next."""
    calls = []

    def note(frame, event, _):
        calls.extend([frame.f_code.co_name] * (event == "call" and "/torch/" not in frame.f_code.co_filename))

    class Counted(Model):
        def training_step(self, batch, batch_idx):
            sys.setprofile(None)
            loss = self.net(batch["x"]).sum()
            sys.setprofile(note if batch_idx == 2 else None)
            return loss

    kind(max_epochs=1, limit_val_batches=0, **BARE).fit(Counted(), DataLoader(list(data()), batch_size=None))
    return len(calls)


def test_a_step_makes_far_fewer_calls_than_lightnings():
    ours, stock = calls_between_steps(Trainer), calls_between_steps(pl.Trainer)
    assert 0 < ours < 0.15 * stock


@pytest.mark.parametrize("source", ["sequential", "stateful stream"])
def test_torchs_profiler_still_sees_each_batch_being_loaded(source):
    trainer = Trainer(max_epochs=1, limit_train_batches=3, limit_val_batches=0, **BARE)
    with torch.profiler.profile() as profile:
        trainer.fit(Model(), loaders.QUIET[source]())
    assert sum(event.name.startswith("enumerate(DataLoader)") for event in profile.events()) == 3


@pytest.mark.gpu
def test_no_step_waits_for_a_gpu():
    def forbid(trainer, module, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if 0 < batch_idx < 5 else "default")

    trainer = Trainer(
        callbacks=[LambdaCallback(on_train_batch_start=forbid)], max_epochs=1, **BARE | {"accelerator": "gpu"}
    )
    try:
        trainer.fit(Model(), data())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.global_step == 6


@pytest.mark.skipif(not hasattr(torch, "compiler"), reason="this torch cannot leave `self.log` out of a graph")
@pytest.mark.parametrize("whole", [True, False], ids=["the module", "a part"])
def test_compiled_modules_train_as_in_lightning_and_resume(whole, tmp_path):
    def fit(trainer_class, ckpt_path=None, compiled=True):
        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward

        torch.compiler.reset()
        scramble() if ckpt_path else seed_everything(0)
        graphs, model = [], Model()
        if compiled and not whole:
            model.net = torch.compile(model.net, backend=backend)
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
        saves = (
            {"callbacks": [saver], "enable_checkpointing": True} if trainer_class is Trainer and not ckpt_path else {}
        )
        trainer = trainer_class(max_epochs=2, **{**BARE, **saves})
        trainer.fit(
            torch.compile(model, backend=backend) if compiled and whole else model, data(), data(), ckpt_path=ckpt_path
        )
        weights = [parameter.tolist() for parameter in model.parameters()]
        return (weights, {name: value.item() for name, value in trainer.callback_metrics.items()}), len(graphs)

    (stock, _), (ours, graphs) = fit(pl.Trainer, compiled=False), fit(Trainer)
    assert ours == stock == fit(Trainer, tmp_path / "step=4.ckpt")[0]
    assert 0 < graphs <= 3  # for training, and for validation in two modes: none for each step


@pytest.mark.skipif(not hasattr(torch, "compiler"), reason="this torch cannot leave `self.log` out of a graph")
def test_a_save_warns_once_the_compiler_has_given_up(tmp_path):
    class WarmingUp(Model):
        def training_step(self, batch):
            return self.net(batch["x"]).sum() * self.global_step

    saver = ModelCheckpoint(tmp_path / "saves", every_n_train_steps=12)
    trainer = Trainer(max_epochs=2, callbacks=[saver], logger=False, limit_val_batches=0, **QUIET)
    try:
        with pytest.warns(ResumeWarning, match="limit of recompilations.*global_step"):
            trainer.fit(torch.compile(WarmingUp(), backend="eager", dynamic=False), data())
    finally:
        torch._dynamo.utils.counters.clear()  # they last as long as the process
