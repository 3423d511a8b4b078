import itertools
import os
import random
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, Logger
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from restrike import Callback, LightningDataModule, LightningModule, Trainer, seed_everything, testing
from restrike.testing import CannotCheck, ResumeDiverged
from support.runs import BARE, QUIET

check_resume = partial(testing.check_resume, steps=0)  # test_longer_runs.py has the others


class Rows(Dataset):
    """So many that no test could wait for an epoch."""

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return torch.full((2,), index % 7 / 7)


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.2), nn.Linear(4, 1))

    def weight(self):
        return 1

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean() * self.weight()

    def train_dataloader(self):
        return DataLoader(Rows(), batch_size=4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Validating(Model):
    val_dataloader = Model.train_dataloader

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.net(batch).mean())


def train(module=Model, callbacks=list, data=lambda: None, seed=0, **flags):
    if seed is not None:
        seed_everything(seed)
    Trainer(**{**BARE, "max_epochs": 50, **flags}, callbacks=callbacks()).fit(module(), data())


def failure(*arguments, **flags):
    with pytest.raises(AssertionError) as caught:
        check_resume(partial(train, *arguments, **flags))
    assert caught.type is ResumeDiverged and str(caught.value) == str(caught.value.report)
    return caught.value.report


def test_it_stops_inside_an_accumulation_after_validation_and_between_epochs():
    report = check_resume(partial(train, Validating, accumulate_grad_batches=2, check_val_every_n_epoch=10))
    assert report.verdict == "exact" and not report.notes
    assert report.stops == [
        "after batch 2 of epoch 0, with gradients half accumulated",
        "after the validation at step 3",
        "at the end of epoch 0",
        "after batch 1 of epoch 1",
    ]


class Counter(Model):
    def __init__(self):
        super().__init__()
        self.seen = 0

    def weight(self):
        self.seen += 1
        return min(self.seen / 100, 1)


class SavedCounter(Counter):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]


class Average(Model):
    def __init__(self, is_buffer=False):
        super().__init__()
        if is_buffer:
            self.net[0].register_buffer("average", torch.ones(2), persistent=False)
        else:
            self.net[0].average = torch.ones(2)

    def weight(self):
        return self.net[0].average.mul_(0.9).mean()


class Noise(Callback):
    def __init__(self, seed=0):
        rng = np.random.default_rng(seed)
        self.draw = lambda: rng.normal()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.net[0].bias.grad += self.draw()


class SavedNoise(Noise):
    def __init__(self):
        self._rng = np.random.default_rng(0)

    def draw(self):
        return self._rng.normal()


class Push(Callback):
    steps = 0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps += 1
        module.net[0].bias.grad += self.steps


class Curriculum(LightningDataModule):
    def __init__(self):
        super().__init__()
        self.progress = {"batches": 0}

    def train_dataloader(self):
        return DataLoader(Rows(), batch_size=4)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.progress["batches"] += 1
        return batch / self.progress["batches"]


class SavedCurriculum(Curriculum):
    def state_dict(self):
        return dict(self.progress)

    def load_state_dict(self, state):
        self.progress = dict(state)


class Fading(Rows):
    def __init__(self):
        self.read = 0

    def __getitem__(self, index):
        self.read += 1
        return torch.ones(2) / self.read


class SavedFading(Fading):
    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


class Decay(torch.optim.SGD):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        return super().step(closure)


class Decaying(Model):
    def configure_optimizers(self):
        return Decay(self.parameters(), lr=0.1)


@pytest.mark.parametrize(
    ("planted", "cause", "symptom", "cure", "cured"),
    [
        ({"module": Counter}, "Counter.seen", "the loss", "on_save_checkpoint", {"module": SavedCounter}),
        (
            {"module": Average},
            "Average.net.0.average",
            "the loss",
            "Make it a buffer",
            {"module": lambda: Average(True)},
        ),
        (
            {"callbacks": lambda: [Noise()]},
            "Noise.draw.rng",
            "net.0.bias",
            "a closure's variable",
            {"callbacks": lambda: [SavedNoise()]},
        ),
        ({"callbacks": lambda: [Push()]}, "Push.steps", "net.0.bias", "callback's", None),
        ({"data": Curriculum}, "Curriculum.progress", "in batch,", "data module's", {"data": SavedCurriculum}),
        (
            {"data": lambda: DataLoader(Fading())},
            "train_dataloader.dataset.read",
            "in batch,",
            "data set",
            {"data": lambda: DataLoader(SavedFading())},
        ),
        ({"module": Decaying}, "Decay.steps", "the learning rate", "optimizer's", None),
    ],
    ids=["counter", "tensor", "generator", "callback", "data module", "data set", "optimizer"],
)
def test_unsaved_state_is_named_and_passes_once_it_is_saved(planted, cause, symptom, cure, cured):
    report = failure(**planted)
    assert (report.verdict, report.causes) == ("diverges", [cause])
    assert all(text in str(report) for text in (symptom, "at batch 2 of epoch 0", cure))
    if cured:
        assert check_resume(partial(train, **cured)).verdict == "exact"


def test_state_that_changes_only_between_epochs_and_shows_only_in_a_log():
    class Best(Validating):
        validations = 0

        def on_validation_epoch_end(self):
            self.validations += not self.trainer.sanity_checking
            self.log("rounds\x1b[2J", float(self.validations))

    report = failure(Best)
    assert report.causes == ["Best.validations"] and report.stops[-1] == "after the validation at step 4"
    assert r"the logged value 'rounds\x1b[2J'" in str(report) and "\x1b" not in str(report)


def test_a_counter_that_would_matter_only_later_fails_unless_it_is_ignored():
    class Late(Counter):
        def weight(self):
            return 1 if super().weight() < 1 else 0.5

    report = failure(Late)
    assert report.causes == ["Late.seen"] and "Late.seen was 2, and after the resume it is 0" in str(report)
    assert check_resume(partial(train, Late), ignore=["Late.seen"]).verdict == "exact"


def test_state_that_looks_like_a_cache_or_is_overwritten_fails_though_it_is_not_felt():
    class Keeper(Model):
        def __init__(self):
            super().__init__()
            self.shadow, self.replay, self.ticks, self.best_score, self.curves = {}, [], itertools.count(), 0, {"a": []}

        def weight(self):
            self.shadow["bias"] = 0.9 * self.shadow.get("bias", 0) + self.net[0].bias.detach()
            self.replay.append(next(self.ticks))
            self.best_score = max(self.best_score, self.global_step)
            self.curves["a"].append(self.global_step)
            return 1

    report = failure(Keeper, max_epochs=1)
    assert report.causes == ["Keeper.shadow", "Keeper.replay", "Keeper.ticks", "Keeper.best_score"]
    assert report.notes == ["Not restored either: Keeper.curves."]


def test_clocks_caches_histories_and_handles_are_no_failure(tmp_path):
    class Busy(Model):
        def __init__(self):
            super().__init__()
            self.started, self.seconds, self.history, self.squares, self.mask = time.time(), 0.0, [], {}, None
            self.scratch = tmp_path / os.urandom(4).hex()
            self.file = self.scratch.open("w")

        def training_step(self, batch, batch_idx):
            before = time.perf_counter()
            self.mask = torch.ones(2) if self.mask is None else self.mask
            loss = super().training_step(batch * self.mask, self.squares.setdefault(batch_idx, batch_idx**2))
            self.history.append(loss.item())
            self.seconds += time.perf_counter() - before
            self.log("seconds", self.seconds)
            return loss

    report = check_resume(partial(train, Busy))
    assert report.notes == [
        "Not restored, which changed nothing in this run: Busy.history, Busy.squares, Busy.mask.",
        "Not compared, as they differ even between unbroken runs: 'seconds'.",
    ]


def test_a_value_that_every_step_overwrites_is_no_failure_in_a_run_of_one_epoch():
    class Normed(Validating):
        def __init__(self):
            super().__init__()
            nn.utils.spectral_norm(self.net[0])

        def training_step(self, dataloader_iter):
            return self.net(next(dataloader_iter)[0]).mean()

    report = check_resume(partial(train, Normed, max_epochs=1))
    assert report.notes == ["Not restored, which changed nothing in this run: Normed.net.0.weight."]


def test_no_seed_is_fine_while_the_checkpoint_holds_all_that_was_drawn():
    assert check_resume(partial(train, seed=None), epochs=1).verdict == "exact"


def test_data_drawn_without_a_seed_is_not_taken_for_lost_state():
    report = failure(
        data=lambda: DataLoader(TensorDataset(torch.randn(8, 2)), collate_fn=lambda rows: rows[0][0]), seed=None
    )
    assert report.verdict == "unrepeatable" and "seed_everything" in str(report)
    assert report.causes[0] == "train_dataloader.dataset.tensors"


def test_a_generator_without_a_seed_is_not_taken_for_lost_state():
    report = failure(callbacks=lambda: [Noise(seed=None)])
    assert (report.verdict, report.causes) == ("unrepeatable", ["Noise.draw.rng"])


def test_an_operation_that_never_repeats_is_not_taken_for_lost_state():
    class Racy(Model):
        def weight(self):
            return random.SystemRandom().random()

    report = failure(Racy)
    assert report.verdict == "unrepeatable" and "the loss, at batch 0 of epoch 0" in str(report)
    assert "deterministic=True" in str(report)


def test_state_out_of_reach_is_still_a_failure():
    class Hidden(Model):
        def on_fit_start(self):
            self.weight = itertools.count(1).__next__

    report = failure(Hidden)
    assert (report.verdict, report.causes) == ("diverges", []) and "No attribute within reach" in str(report)


def test_a_resume_that_raises_is_a_failure():
    class Lazy(Model):
        def weight(self):
            if self.global_step == 0:
                self.scale = 2
            return self.scale

    assert "has no attribute 'scale'" in str(failure(Lazy))


def test_real_checkpoints_logs_and_trackers_are_left_alone(tmp_path):
    happened = []

    class Remote(Logger):
        name = version = experiment = property(lambda self: happened.append("a remote run"))
        log_metrics = log_hyperparams = lambda self, *arguments, **more: happened.append("a remote log")

    class Saving(Model):
        def configure_callbacks(self):
            return [ModelCheckpoint("real/checkpoints", "{step}", every_n_train_steps=2, save_last="link")]

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint("real/own.ckpt")

        def on_train_end(self):
            happened.append("the export")

    def script(*trackers):
        seed_everything(0)
        loggers = [CSVLogger("real", version=0), *trackers]
        trainer = Trainer(**QUIET, max_steps=7, logger=loggers, default_root_dir="real", async_checkpoints=True)
        trainer.fit(Saving(), ckpt_path="auto")
        happened.append("the rest")

    def files():
        return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in tmp_path.rglob("*")}

    script()
    before, environment, random_state = files(), dict(os.environ), torch.get_rng_state()
    happened.clear()
    assert check_resume(partial(script, Remote())).stops[0] == "after batch 1 of epoch 0"
    assert Path(tmp_path, "real/checkpoints/step=6.ckpt") in before and files() == before and not happened
    assert dict(os.environ) == environment and torch.equal(torch.get_rng_state(), random_state)


def test_a_hook_may_save_a_new_file_but_is_stopped_before_it_overwrites_one():
    class Exporting(Model):
        def on_train_batch_end(self, *_):
            for name in ("new.bin", Path("best.bin")):
                torch.save(self.state_dict(), name)

    Path("best.bin").write_text("real")
    with pytest.raises(CannotCheck, match=r"about to overwrite or delete \S+best.bin"):
        check_resume(partial(train, Exporting))
    assert Path("best.bin").read_text() == "real" and Path("new.bin").exists()


def test_the_tuners_fit_is_not_the_one_that_is_checked():
    def tuned():
        seed_everything(0)
        trainer, model = Trainer(**BARE, max_epochs=9), Counter()
        model.lr = 0.1
        Tuner(trainer).lr_find(model, num_training=2, update_attr=False)
        trainer.fit(model)

    with pytest.raises(ResumeDiverged, match=r"Counter\.seen was 4, and after the resume it is 2"):
        check_resume(tuned)


def test_what_cannot_be_checked_is_refused_with_the_cure():
    model, trainer = Counter(), Trainer(**BARE)
    refusals = {
        "without calling `fit`": Model,
        "ZeroDivisionError": partial(train, lambda: 1 / 0),
        "Lightning's own Trainer": lambda: pytorch_lightning.Trainer(**BARE).fit(Model()),
        "Build the Trainer inside": lambda: trainer.fit(Model()),
        "Build the module inside": partial(train, lambda: model),
        "2 ranks.*path of a script": partial(train, devices=2, strategy="ddp_spawn"),
        "too little to be stopped": partial(train, limit_train_batches=0),
    }
    for message, function in refusals.items():
        with pytest.raises(CannotCheck, match=message):
            check_resume(lambda function=function: function())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([Model()], {}, "train is a Model. Pass a function"),
        ([train, ["--fast"]], {}, "functools.partial"),
        ([train], {"epochs": 0}, "epochs=0"),
        ([train], {"ignore": "Model.seen"}, r"ignore=\['Model.seen'\]"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_resume(*arguments, **options)
