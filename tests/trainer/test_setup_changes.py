"""A resume compares its set-up with the saved run's: hyperparameters, module, optimizers, flags and data."""

import datetime
import json
import os
import time
import warnings
from collections import UserDict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint, OnExceptionCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler

from restrike import LightningModule, ResumeError, ResumeWarning, Trainer
from restrike.cli import main
from support.ranks import ddp, on_ranks
from support.runs import QUIET

ROWS = torch.arange(48.0).reshape(12, 4).sin()


class Model(LightningModule):
    def __init__(self, lr=0.1, *, optimizer=SGD, scheduler=None, width=2, dropout=0.0, scale=1.0, **more):
        super().__init__()
        self.save_hyperparameters({"lr": lr, **more})
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout(dropout))
        self.make, self.scale, self.rates = (optimizer, scheduler), scale, []

    def training_step(self, batch, batch_idx):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        self.log("score", 1.0 + self.current_epoch, on_step=False, on_epoch=True)
        return (self.net(batch.to(self.dtype)) - 1).square().mean() * self.scale

    def configure_optimizers(self):
        optimizer = self.make[0](self.parameters(), lr=self.hparams.lr)
        if self.make[1] is None:
            return optimizer
        return [optimizer], [{"scheduler": self.make[1](optimizer), "monitor": "score"}]


class Other(Model):
    pass


class Rows(Dataset):
    def __init__(self, rows):
        self.table = rows

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return self.table[index]


class Holding:
    """A data set with no base class, which keeps something under a name that is not its argument's."""

    def __init__(self, name, value):
        setattr(self, name, value)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return ROWS[index]


HELD = ["private array", "columns", "records", "pairs of tensors", "files", "inner data set", "set"]


def fit(model=None, data=None, *, epochs=2, callbacks=(), kind=Trainer, **flags):
    """Two steps an epoch, in one folder for the whole test. Returns the model, and the warnings about the resume."""
    model, callbacks = model or Model(), [*callbacks, ModelCheckpoint("run")]
    trainer = kind(**{**QUIET, "logger": False, "max_epochs": epochs, **flags}, callbacks=callbacks)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, data or DataLoader(Rows(ROWS), 6), ckpt_path="auto" if kind is Trainer else None)
    return model, [str(w.message) for w in caught if w.category is ResumeWarning or "trained nothing" in str(w.message)]


def newest():
    return max(Path("run").glob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns)


def saved():
    return torch.load(newest(), weights_only=True)


def fold(number):
    return [row for row in range(12) if row % 2 != number]


def test_the_same_set_up_goes_on_quietly_and_a_finished_run_says_so():
    make = partial(Model, optimizer=Adam, scheduler=partial(ReduceLROnPlateau, patience=0))
    assert fit(make())[1] == []
    model, said = fit(make(), epochs=3)
    assert (model.rates, said) == ([pytest.approx(0.01)] * 2, [])
    model, (said,) = fit(make(), epochs=3)
    assert model.rates == [] and "trained nothing" in said and "step 6" in said and "max_epochs" in said


def with_frozen_bias():
    model = Model()
    model.net[0].bias.requires_grad = False
    return model


CHANGES = {
    "hparams.lr was 0.1 and is now 0.01": lambda: {"model": Model(0.01)},
    "hparams.kind was not set and is now 'wide'": lambda: {"model": Model(kind="wide")},
    "hparams.drop_path was not set and is now 0.1": lambda: {"model": Model(drop_path=0.1)},
    "module.frozen_parameters was 0 and is now 1": lambda: {"model": with_frozen_bias()},
    "module was Model and is now Other": lambda: {"model": Other()},
    "module.scale was 1.0 and is now 2.0": lambda: {"model": Model(scale=2.0)},
    r"layers.net.1 was Dropout\(p=0.0.* Dropout\(p=0.5": lambda: {"model": Model(dropout=0.5)},
    "optimizer0 was SGD and is now Adam": lambda: {"model": Model(optimizer=Adam)},
    "optimizer0.momentum was 0 and is now 0.9": lambda: {"model": Model(optimizer=partial(SGD, momentum=0.9))},
    "scheduler0 was not set and is now StepLR": lambda: {"model": Model(scheduler=partial(StepLR, step_size=1))},
    "accumulate_grad_batches was 1 and is now 2": lambda: {"accumulate_grad_batches": 2},
    "precision was '32-true' and is now '64-true'": lambda: {"precision": "64-true"},
    "loader0.dataset.table was": lambda: {"data": DataLoader(Rows(ROWS * 2), 6)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_an_error_with_nothing_left_to_train_and_else_one_warning(change):
    fit()
    before = newest().read_bytes()
    with pytest.raises(ResumeError, match=f"(?s)train nothing.*{change}.*folder of its own.*raise `max_epochs`"):
        fit(**CHANGES[change]())
    assert newest().read_bytes() == before
    with pytest.warns(ResumeWarning, match=f"(?s)from step 4 .*{change}.*In force"):
        model, (said,) = fit(**CHANGES[change](), epochs=3)
        warnings.warn(said, ResumeWarning, stacklevel=1)
    assert len(model.rates) == 2 and "from the checkpoint" not in said
    assert fit(**CHANGES[change](), epochs=4)[1] == []


@pytest.mark.parametrize(
    "make",
    [
        lambda number: DataLoader(Rows(ROWS), 3, sampler=SubsetRandomSampler(fold(number))),
        lambda number: DataLoader(Rows(ROWS), 3, sampler=np.array(fold(number))),
        lambda number: DataLoader(Subset(Rows(ROWS), fold(number)), 3),
        lambda number: DataLoader(ROWS[fold(number)], 3),
        lambda number: DataLoader(Rows(ROWS), 4 + number),
        lambda number: DataLoader(Holding("_x", ROWS[fold(number)]), 3),
        lambda number: DataLoader(Holding("columns", {"x": ROWS[fold(number)]}), 3),
        lambda number: DataLoader(Holding("records", [{"id": row + number} for row in range(40)]), 3),
        lambda number: DataLoader(Holding("pairs", [(ROWS[number], 0)] * 40), 3),
        lambda number: DataLoader(Holding("paths", [f"images/{row + number}.png" for row in range(40)]), 3),
        lambda number: DataLoader(Holding("inner", Subset(Rows(ROWS), fold(number))), 3),
        lambda number: DataLoader(Holding("ids", set(fold(number))), 3),
    ],
    ids=["sampler", "array as sampler", "subset", "tensor", "batch size", *HELD],
)
def test_the_next_fold_does_not_take_the_result_of_the_first(make):
    fit(data=make(0))
    with pytest.raises(ResumeError, match=r"(?s)train nothing.*loader0"):
        fit(data=make(1))


def test_moved_files_and_a_filled_cache_are_the_same_data():
    for epochs in (1, 2):
        data = Holding("paths", [f"/scratch/{epochs}/{row}.png" for row in range(40)])
        data.shards = [f"/scratch/{epochs}/{'long' * 9}/{row}.tar" for row in range(9)]
        data._cache = {row: ROWS[row] for row in range(epochs)}
        data._slots = [ROWS[0]] * epochs + [None] * (40 - epochs)
        assert fit(data=DataLoader(data, 3), epochs=epochs)[1] == []


@pytest.mark.parametrize("limit", [{"max_steps": 3}, {"callbacks": [EarlyStopping("score", patience=1)]}], ids=list)
def test_however_the_run_has_ended_a_change_is_refused(limit):
    fit(epochs=9, **limit)
    with pytest.raises(ResumeError, match=r"(?s)train nothing.*hparams\.lr"):
        fit(Model(0.01), epochs=9, **limit)


class Crashing(Model):
    """`fails_in` is an attribute, and `more` are hyperparameters."""

    def __init__(self, fails_in="", **more):
        super().__init__(**more)
        self.fails_in, self.scores = fails_in, []

    def reach(self, hook):
        if hook == self.fails_in and self.global_step == 4:
            raise MemoryError

    def validation_step(self, batch):
        self.reach("step")
        self.scores.append(self.net(batch).sum().item())
        self.log("flat", 1.0)

    def on_validation_epoch_end(self):
        self.reach("end")

    def val_dataloader(self):
        return DataLoader(Rows(ROWS), 6)


class CrashingAtEpochEnd(Model):
    def __init__(self, fails_in=""):
        super().__init__()
        self.fails_in, self.scores = fails_in, []

    def on_train_epoch_end(self):
        Crashing.reach(self, "end")
        self.scores += self.net(ROWS).sum(0).tolist()


def fit_with(saver, model, ckpt_path="auto", *, patience=9, **flags):
    callbacks = [saver("checkpoints"), *[EarlyStopping("flat", patience=patience)] * isinstance(model, Crashing)]
    trainer = Trainer(**{**QUIET, "logger": False, "max_epochs": 2, **flags}, callbacks=callbacks)
    trainer.fit(model, DataLoader(Rows(ROWS), 6), ckpt_path=ckpt_path)
    return model


EACH_STEP = partial(ModelCheckpoint, every_n_train_steps=1)


@pytest.mark.filterwarnings("ignore:This fit trained nothing", "ignore:.*ckpt_path=")
@pytest.mark.parametrize(
    ("kind", "hook", "saver", "limits"),
    [
        (Crashing, "step", EACH_STEP, {}),
        (Crashing, "step", OnExceptionCheckpoint, {"max_epochs": 9, "max_steps": 4}),
        (Crashing, "end", EACH_STEP, {"max_epochs": 9, "patience": 1}),
        (CrashingAtEpochEnd, "end", EACH_STEP, {}),
    ],
)
def test_a_crash_after_the_last_batch_may_be_cured_by_another_attribute(kind, hook, saver, limits):
    unbroken = fit_with(lambda _: saver("unbroken"), kind(), None, default_root_dir="unbroken", **limits)
    with pytest.raises(MemoryError):
        fit_with(saver, kind(hook), **limits)
    with pytest.warns(ResumeWarning, match=f"(?s)from step 4 .*set-up has changed.*module.fails_in was '{hook}'"):
        resumed = fit_with(saver, kind(), **limits)
    assert resumed.rates == [] and resumed.scores[-2:] == unbroken.scores[-2:]


@pytest.mark.filterwarnings("ignore:This fit trained nothing")
def test_a_last_validation_that_may_have_run_does_not_admit_the_next_trial():
    fit_with(EACH_STEP, Crashing(beams=8))
    (last,) = Path("checkpoints").glob("*.ckpt")
    with pytest.raises(ResumeError, match=r"(?s)train nothing.*hparams\.beams.*pass this file as `ckpt_path`"):
        fit_with(EACH_STEP, Crashing(beams=1))
    with pytest.raises(ResumeError, match=r"(?s)train nothing.*optimizer0\.lr"):
        fit_with(EACH_STEP, Crashing(lr=0.01, beams=8), last)
    with pytest.warns(ResumeWarning, match=r"(?s)hparams\.beams was 8.*no batch left"):
        assert len(fit_with(EACH_STEP, Crashing(beams=1), last).scores) == 2


@pytest.mark.parametrize(
    ("saver", "flags"),
    [(partial(ModelCheckpoint, save_on_train_epoch_end=False), {}), (EACH_STEP, {"max_steps": 3})],
    ids=["validated", "not due"],
)
def test_with_no_validation_to_come_another_attribute_is_refused(saver, flags):
    fit_with(saver, Crashing(), **flags)
    with pytest.raises(ResumeError, match=r"(?s)train nothing.*module\.fails_in"):
        fit_with(saver, Crashing("never"), **flags)


def test_a_refused_trial_leaves_the_logs_of_the_first():
    fit(logger=CSVLogger("logs"))
    before = {path: path.read_bytes() for path in Path("logs").rglob("*.*")}
    with pytest.raises(ResumeError):
        fit(Model(0.01), logger=CSVLogger("logs"))
    assert before and {path: path.read_bytes() for path in Path("logs").rglob("*.*")} == before


def test_the_step_at_which_a_job_stops_itself_is_a_limit_like_max_steps():
    class Stopping(Model):
        def __init__(self, stop_at):
            super().__init__()
            self.stop_at = stop_at

    fit(Stopping(4))
    assert fit(Stopping(-1), epochs=3)[1] == []


def test_a_requeued_job_is_never_refused_over_times_and_paths():
    def labels(number):
        now = datetime.datetime(2025, 3, 4, 5, 6, 7) + datetime.timedelta(hours=number)
        times = {"a": time.time() + number, "b": now.isoformat(), "c": f"try-{now:%Y%m%d-%H%M%S}", "d": now.ctime()}
        times["slurm_restart_count"] = number
        return {**times, "e": f"/scratch/{number}/data", "f": {"g": [f"out/{number}"]}, "job_id": number}

    fit(Model(**labels(0)))
    model, (said,) = fit(Model(**labels(1)), epochs=3)
    assert len(model.rates) == 2 and "hparams.e was '/scratch/0/data' and is now '/scratch/1/data'" in said
    model, trainer = Model(**labels(2)), Trainer(**QUIET, logger=False, max_epochs=3, callbacks=ModelCheckpoint("run"))
    with pytest.warns(ResumeWarning, match=r"(?s)trained nothing.*hparams\.job_id was 1 and is now 2"):
        trainer.fit(model, DataLoader(Rows(ROWS), 6), ckpt_path="auto")
    assert model.rates == []


@pytest.mark.parametrize("limit", [{"epochs": 2}, {"max_steps": 5, "epochs": 9}], ids=["epoch's end", "inside"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"lr": 0.1}, {"lr": 0.02}),
        (
            {"lr": 0.1, "scheduler": partial(StepLR, step_size=1)},
            {"lr": 0.2, "scheduler": partial(StepLR, step_size=1)},
        ),
        ({"scheduler": partial(CosineAnnealingLR, T_max=2)}, {"scheduler": partial(CosineAnnealingLR, T_max=4)}),
        tuple({"scheduler": partial(OneCycleLR, max_lr=1, total_steps=steps)} for steps in (3, 8)),
        tuple({"scheduler": partial(LambdaLR, lr_lambda=partial(pow, base))} for base in (0.5, 0.9)),
        ({"scheduler": partial(StepLR, step_size=1)}, {}),
    ],
    ids=["rate", "rate and schedule", "longer cosine", "longer cycle", "lambda", "no scheduler"],
)
def test_the_rates_are_those_of_a_run_that_had_the_new_schedule_all_along(before, after, limit):
    done = len(fit(Model(**before), **limit)[0].rates)
    model, (said,) = fit(Model(**after), epochs=4, weights_only=False)  # torch 2.0's OneCycleLR saves a method
    expected = fit(Model(**after), epochs=4, kind=pl.Trainer)[0].rates[done:]
    assert model.rates == pytest.approx(expected) and f"The learning rate is {expected[0]:g} at" in said


def test_another_scheduler_starts_from_its_beginning():
    fit(Model(scheduler=partial(CosineAnnealingLR, T_max=2)))
    model, (said,) = fit(Model(scheduler=partial(StepLR, step_size=1, gamma=0.5)), epochs=4)
    assert model.rates == [0.1, 0.1, 0.05, 0.05] and "scheduler0 starts from its beginning" in said


def test_a_schedule_that_has_ended_at_zero_is_named():
    make = partial(Model, scheduler=partial(CosineAnnealingLR, T_max=2))
    fit(make())
    assert ["The learning rate is 0" in text for text in fit(make(), epochs=3)[1]] == [True]


def test_another_optimizer_takes_none_of_the_old_ones_settings():
    fit(Model(optimizer=Adam), max_steps=3)
    model, (said,) = fit(Model(optimizer=AdamW), epochs=3)
    (optimizer,), fresh = model.trainer.optimizers, AdamW(model.parameters(), 0.1)
    assert optimizer.state_dict()["param_groups"] == fresh.state_dict()["param_groups"] and "empty state" in said
    assert {int(state["step"]) for state in optimizer.state.values()} == {3}


@pytest.mark.parametrize("epochs", [2, 9], ids=["waiting", "stopped"])
def test_a_changed_patience_takes_effect(epochs):
    fit(epochs=epochs, callbacks=[EarlyStopping("score", patience=2)])
    model, (said,) = fit(epochs=9, callbacks=[EarlyStopping("score", patience=5)])
    assert model.trainer.current_epoch == 6 and "patience was 2 and is now 5. In force: 5." in said


def test_the_new_file_records_the_hyperparameters_that_are_in_force(capsys):
    class Buffered(Model):
        def __init__(self, lr, **more):
            super().__init__(lr, **more)
            self.register_buffer("temperature", torch.tensor(self.hparams.loss["temperature"]))

    fit(Buffered(0.1, loss={"temperature": 0.3}))
    first = newest().rename("first.ckpt")
    Path("run/copy.ckpt").write_bytes(first.read_bytes())
    model, (said,) = fit(Buffered(0.01, loss={"temperature": 0.7}), epochs=3)
    assert "hparams.lr was 0.1 and is now 0.01. In force: 0.01." in said
    assert "temperature was 0.3 and is now 0.7. In force: 0.3, from the checkpoint." in said
    assert model.hparams.loss == {"temperature": 0.7} and model.rates == [0.01] * 2
    assert fit(Buffered(0.01, loss={"temperature": 0.7}), epochs=4)[1] == []
    assert saved()["hyper_parameters"] == {"lr": 0.01, "loss": {"temperature": 0.3}}

    main(["inspect", str(newest())])
    assert "At step 4, hparams.lr was 0.1 and is now 0.01" in capsys.readouterr().out
    main(["inspect", str(newest()), "--json"])
    settings = json.loads(capsys.readouterr().out)["setup"]["settings"]
    assert (settings["optimizer0.lr"], settings["hparams.loss.temperature"]) == ("0.01", "0.3")
    main(["diff", str(first), str(newest())])
    assert "optimizer0.lr: '0.1' vs '0.01'" in capsys.readouterr().out


def test_a_setting_that_cannot_change_keeps_the_value_of_the_checkpoint():
    fit(Model(optimizer=Adam))
    model, (said,) = fit(Model(optimizer=partial(Adam, amsgrad=True)), epochs=3)
    assert len(model.rates) == 2 and "amsgrad was False and is now True. In force: False, from the checkpoint" in said


def test_weights_that_do_not_fit_are_refused_with_the_differences():
    fit()
    with pytest.raises(ResumeError, match=r"(?s)out_features=2.*out_features=3.*folder of its own.*size mismatch"):
        fit(Model(width=3), epochs=3)


def test_a_file_without_a_description_is_compared_by_its_hyperparameters():
    fit(callbacks=[EarlyStopping("score", patience=2)])
    checkpoint = saved()
    del checkpoint["restrike"]["ranks"][0]["components"]["setup"]
    torch.save(checkpoint, newest())
    with pytest.raises(ResumeError, match=r"(?s)train nothing.*hparams\.lr"):
        fit(Model(0.01))
    model, (said,) = fit(Model(0.01), epochs=3, callbacks=[EarlyStopping("score", patience=3)])
    assert "lr was 0.1 and is now 0.01. In force: 0.1, from the checkpoint" in said and "In force: 3." in said
    assert model.rates == [0.1] * 2 and saved()["hyper_parameters"] == {"lr": 0.1}


@pytest.mark.parametrize("by", ["callback", "Tuner"])
def test_a_rate_that_was_searched_for_stays(by):
    def search_and_fit(epochs, highest):
        model, data, search = Model(), DataLoader(Rows(ROWS.repeat(2, 1)[:16])), {"min_lr": 1e-3, "max_lr": highest}
        callbacks = [LearningRateFinder(**search, num_training_steps=15)] * (by == "callback")
        trainer = Trainer(**QUIET, logger=False, max_epochs=epochs, callbacks=callbacks, resume_from_checkpoint="auto")
        if by == "Tuner":
            Tuner(trainer).lr_find(model, data, **search, num_training=15)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trainer.fit(model, data)
        assert trainer.global_step == 16 * epochs and (epochs == 1 or trainer.ckpt_path.endswith("step=16.ckpt"))
        return model

    first, resumed = search_and_fit(1, 0.5), search_and_fit(2, 0.05)
    assert first.hparams.lr != 0.1 and resumed.rates[-16:] == first.rates[-16:]


def test_an_object_that_refuses_to_be_looked_at_does_not_stop_the_run():
    class Closed(UserDict):
        def __len__(self):
            raise RuntimeError

    ring = []
    ring.append(ring)
    for epochs in (1, 2):
        model, said = fit(
            Model(scale=1.0), DataLoader(Rows(ROWS), 6, collate_fn=partial(stack, Closed(), ring)), epochs=epochs
        )
        assert (len(model.rates), said) == (2, [])


def test_secrets_stay_out_of_the_file_and_may_change():
    class Remote(Rows):
        def __init__(self, api_key, source, storage_options):
            super().__init__(ROWS)
            self._api_key, self.source, self.storage_options = api_key, source, storage_options

    for epochs, word in enumerate(["hunter2", "swordfish"], start=1):
        data = Remote(word, f"db://me:{word}@localhost/rows?signature={word}", {"key": word})
        assert fit(data=DataLoader(data, 6), epochs=epochs)[1] == []
        assert word.encode() not in newest().read_bytes() and b"db://localhost/rows" in newest().read_bytes()


def stack(*arguments):
    return torch.stack(arguments[-1])


@pytest.mark.slow
def test_all_ranks_decide_alike(tmp_path):
    def work():
        os.chdir(tmp_path)
        fit(data=DataLoader(Rows(ROWS), 3), **ddp(2))
        with pytest.raises(ResumeError, match="train nothing"):
            fit(Model(optimizer=Adam), DataLoader(Rows(ROWS), 3), **ddp(2))
        model, said = fit(Model(0.01), DataLoader(Rows(ROWS), 3), epochs=3, **ddp(2))
        return model.rates, len(said)

    assert on_ranks(2, work) == [([0.01] * 2, 1), ([0.01] * 2, 0)]
