"""A resume calls the load hooks and the start hooks again, while it restores its own state."""

import pytest
import pytorch_lightning as pl
from pytorch_lightning.callbacks import LearningRateFinder

from restrike import Callback, ResumeWarning, Trainer
from support.runs import BARE, Recorder, run


class ValidatesFirst(Callback):
    def on_train_start(self, trainer, module):
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True


def test_a_validation_in_a_start_hook_leaves_the_saved_one_finished(tmp_path):
    options = {"callbacks": lambda: [ValidatesFirst()], "hooks": ["on_validation_end"]}
    unbroken = run(Recorder, tmp_path / "a", **options)
    resumed = run(Recorder, tmp_path / "b", resume=unbroken.saves[1][0], most=0, **options)
    assert resumed.ending == unbroken.ending and len(resumed.saves) == 2


def test_a_finder_in_a_start_hook_lets_the_resume_train_on(tmp_path):
    class Finds(LearningRateFinder):
        searched = False

        def on_fit_start(self, trainer, module):
            pass

        def on_train_start(self, trainer, module):
            if not self.searched:
                self.searched, module.lr = True, 0.05
                self.lr_find(trainer, module)

    path = run(Recorder, tmp_path / "a", most=1, max_epochs=1).saves[0][0]
    resumed = run(Recorder, tmp_path / "b", resume=path, hooks=[], callbacks=lambda: [Finds(num_training_steps=12)])
    assert resumed.trainer.current_epoch == 2


def test_a_rate_that_a_start_hook_sets_and_saves_is_kept_after_an_epoch_that_ended_early(tmp_path):
    class SetsRate(Recorder):
        def on_train_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.001
            self.trainer.save_checkpoint("changed.ckpt")

    run(Recorder, tmp_path, most=0, max_steps=2).trainer.save_checkpoint("short.ckpt")
    changed = run(SetsRate, tmp_path, resume="short.ckpt", most=0)
    resumed = run(Recorder, tmp_path, resume="changed.ckpt", most=0)
    assert resumed.trace[0][-1] == changed.trace[0][-1] == [0.001]


class Average(Callback):
    """The common EMA callback. The meta device stands for a GPU."""

    def __init__(self, device="cpu"):
        self.device, self.weights = device, None

    def on_train_start(self, trainer, module):
        self.weights = [
            one.to(self.device) for one in self.weights or [p.detach().clone() for p in module.parameters()]
        ]

    def on_train_batch_end(self, trainer, module, *args):
        pairs = zip(self.weights, module.parameters(), strict=True)
        self.weights = [0.9 * mean + 0.1 * parameter.detach().to(self.device) for mean, parameter in pairs]
        if self.device == "cpu":
            module.trace.append(("average", self.weights[0].tolist()))

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


class AverageInCheckpoint(Average):
    def state_dict(self):
        return {}

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["average"] = self.weights

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.weights = checkpoint["average"]


class AverageFromStash(Average):
    """Loading only puts the state aside, for the start hook to take."""

    stash = None

    def on_train_start(self, trainer, module):
        self.weights, self.stash = self.stash, None
        super().on_train_start(trainer, module)

    def load_state_dict(self, state):
        self.stash = state["weights"]


class AverageThatStartsAfresh(Average):
    def on_train_start(self, trainer, module):
        self.weights = None
        super().on_train_start(trainer, module)


@pytest.mark.parametrize("kind", [Average, AverageInCheckpoint, AverageFromStash, AverageThatStartsAfresh])
def test_state_that_a_start_hook_moves_to_a_device_stays_there(kind, tmp_path):
    unbroken = run(Recorder, tmp_path / "a", callbacks=lambda: [kind()], most=2)
    path, done = unbroken.saves[1]
    resumed = run(Recorder, tmp_path / "b", resume=path, callbacks=lambda: [kind()], most=0)
    assert resumed.trace == unbroken.trace[done:] and not resumed.warnings
    average = kind("meta")
    run(Recorder, tmp_path / "c", resume=path, callbacks=lambda: [average], most=0)
    assert {one.device.type for one in average.weights} == {"meta"}


def new_rate(checkpoint):
    checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.001


def new_momentum(checkpoint):
    checkpoint["optimizer_states"][0]["param_groups"][0]["betas"] = (0.5, 0.9)


def no_optimizer(checkpoint):
    checkpoint["optimizer_states"], checkpoint["lr_schedulers"] = [], []


def new_decay(checkpoint):
    checkpoint["lr_schedulers"][0]["gamma"] = 0.5


@pytest.mark.parametrize("edit", [new_rate, new_momentum, no_optimizer, new_decay])
@pytest.mark.parametrize("with_start_hook", [False, True])
def test_edits_in_on_load_checkpoint_take_effect_as_in_lightning_after_a_limit(edit, with_start_hook, tmp_path):
    class Edits(Recorder):
        def on_load_checkpoint(self, checkpoint):
            edit(checkpoint)

        def on_train_batch_start(self, batch, batch_idx):
            group = self.trainer.optimizers[0].param_groups[0]
            self.settings.append((group["lr"], group["betas"], self.lr_schedulers()[0].gamma))

    class Starts(Callback):
        def on_train_start(self, trainer, module):
            pass

        on_train_epoch_start = on_train_start

    def settings(kind):
        first = kind(max_steps=2, **BARE)
        first.fit(Recorder())
        first.save_checkpoint("short.ckpt")
        module = Edits()
        module.settings = []
        kind(max_steps=3, callbacks=[Starts()] * with_start_hook, **BARE).fit(module, ckpt_path="short.ckpt")
        return module.settings

    assert settings(Trainer) == settings(pl.Trainer)


def test_an_edit_that_scales_the_rate_is_applied_once_to_the_rate_at_the_limit(tmp_path):
    class Halves(Recorder):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] /= 2

        def on_train_start(self):
            pass

    run(Recorder, tmp_path, most=0, max_steps=2).trainer.save_checkpoint("short.ckpt")
    plain, halved = (run(kind, tmp_path, resume="short.ckpt", most=0) for kind in (Recorder, Halves))
    assert halved.trace[0][-1] == [plain.trace[0][-1][0] / 2]


@pytest.mark.parametrize("limit", [1.0, 2])
def test_a_stock_file_from_an_epochs_last_batch_goes_on_with_the_next_epoch(limit):
    class ReadsItsMean(Recorder):
        def on_train_epoch_end(self):
            self.trace.append(("epoch end", self.current_epoch, "loss_epoch" in self.trainer.callback_metrics))

    def events(kind, **arguments):
        module = ReadsItsMean()
        saver = pl.callbacks.ModelCheckpoint(kind.__module__, "{step}", every_n_train_steps=1, save_top_k=-1)
        flags = {**BARE, "enable_checkpointing": True, "limit_val_batches": 0, "limit_train_batches": limit}
        trainer = kind(max_epochs=3, callbacks=[saver], **flags)
        trainer.fit(module, **arguments)
        return [(*entry[:4], entry[-1]) for entry in module.trace], trainer.num_training_batches

    unbroken, batches = events(pl.Trainer)
    path = f"{pl.Trainer.__module__}/step={batches}.ckpt"
    with pytest.warns(ResumeWarning, match="no data position"):
        assert events(Trainer, ckpt_path=path)[0] == unbroken[batches + 1 :]
