"""The resume contract for everything but the data: optimization, metrics, hooks and callbacks."""

from functools import partial

import pytest
import torch
import torchmetrics
from pytorch_lightning import callbacks as stock
from pytorch_lightning.plugins import MixedPrecision
from torch import nn

from restrike import Callback
from support import loaders, sweeps
from support.runs import EarlySaver, Recorder, assert_resumes_from_everywhere, merged, run

needs_weight_averaging = pytest.mark.skipif(
    not hasattr(stock, "EMAWeightAveraging"), reason="this Lightning has no EMAWeightAveraging"
)


class Manual(Recorder):
    """Two optimizers; the second accumulates over three batches, across the end of an epoch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.register_buffer("batches", torch.tensor(0))

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.batches += 1
        for optimizer in (first, second) if self.batches % 3 == 0 else (first,):
            optimizer.step()
            optimizer.zero_grad()

    def on_validation_model_zero_grad(self):
        pass

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.SGD(self.net[0].parameters(), lr=0.1, momentum=0.9)
        return [first, torch.optim.Adam(self.net[3].parameters())], [torch.optim.lr_scheduler.StepLR(first, 1)]


class Plateau(Recorder):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5)
        plateau = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, optimizer, patience=0, factor=0.7, threshold=0.5)
        return [optimizer], [
            {"scheduler": plateau(), "monitor": "val_loss"},
            {"scheduler": plateau(), "monitor": "loss_step", "interval": "step", "frequency": 2},
        ]


def test_manual_optimization_with_two_optimizers(tmp_path):
    assert_resumes_from_everywhere(Manual, tmp_path)


def test_plateau_schedulers(tmp_path):
    unbroken = assert_resumes_from_everywhere(Plateau, tmp_path, max_epochs=3, limit_train_batches=2)
    assert unbroken.trainer.optimizers[0].param_groups[0]["lr"] < 0.3


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_precision_and_clipping(precision, tmp_path):
    flags = {"precision": precision, "gradient_clip_val": 0.1, "accumulate_grad_batches": 3, "max_epochs": 1}
    assert_resumes_from_everywhere(Recorder, tmp_path, **flags)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this torch has no gradient scaler for the CPU")
def test_gradient_scaler(tmp_path):
    def plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2))]

    flags = {"plugins": plugins, "accumulate_grad_batches": 2}
    assert assert_resumes_from_everywhere(Recorder, tmp_path, **flags).trainer.scaler.get_scale() > 4


def test_torchmetrics_of_every_shape(tmp_path):
    class Measured(Recorder):
        def __init__(self):
            super().__init__()
            task = {"task": "multiclass", "num_classes": 2, "average": "macro"}
            self.group = torchmetrics.MetricCollection([torchmetrics.Precision(**task), torchmetrics.Recall(**task)])
            self.auroc = torchmetrics.AUROC("binary")
            self.never_reset = torchmetrics.SumMetric()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.group.update(batch["x"][:, :2], batch["y"])
            self.log_dict(self.group, on_step=False, on_epoch=True)
            self.auroc.update(batch["x"][:, 0], batch["y"])
            self.never_reset.update(outputs["loss"])

        def on_train_epoch_end(self):
            self.log_dict({"auroc": self.auroc.compute(), "total": self.never_reset.compute()})
            self.auroc.reset()

    assert_resumes_from_everywhere(Measured, tmp_path)


class Averaging(Recorder):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(8, 4))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average.lerp_(self.net[0].weight.detach(), 0.1)


def test_moving_average_in_the_modules_hook_resumes_from_a_model_checkpoint_file(tmp_path):
    def callbacks():
        return [stock.ModelCheckpoint(tmp_path / "files", "{step}", every_n_train_steps=1, save_top_k=-1)]

    unbroken = run(Averaging, tmp_path, callbacks=callbacks, hooks=())
    assert unbroken.module.average.abs().sum() > 0
    for step in sweeps.sample(range(1, 11)):
        resumed = run(
            Averaging, tmp_path, resume=tmp_path / "files" / f"step={step}.ckpt", callbacks=callbacks, hooks=()
        )
        assert resumed.ending == unbroken.ending


class Counting(Callback):
    """Resets, at the start of each epoch, a count that it saves."""

    def on_train_start(self, trainer, module):
        self.total = 0

    def on_train_epoch_start(self, trainer, module):
        self.batches, self.unsaved = 0, "set up"

    def on_train_batch_end(self, *args):
        self.batches, self.total = self.batches + 1, self.total + 1

    def on_train_epoch_end(self, trainer, module):
        module.trace.append(("counted", self.batches, self.total, self.unsaved))

    def state_dict(self):
        return {"batches": self.batches, "total": self.total}

    def load_state_dict(self, state):
        vars(self).update(state)


class Resetting(Recorder):
    def __init__(self):
        super().__init__()
        self.register_buffer("epochs_begun", torch.tensor(0))

    def on_train_epoch_start(self):
        self.epochs_begun += 1
        self.accuracy.reset()
        self.seen = torch.zeros(())
        self.offset = torch.rand(())  # in no checkpoint, so it has to be drawn the same again
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
        self.log("begun", self.epochs_begun.float())

    def training_step(self, batch, batch_idx):
        self.seen += len(batch["y"])
        self.trace.append(("seen", self.seen.item()))
        return super().training_step({**batch, "x": batch["x"] + self.offset}, batch_idx)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint.pop("seen")


def test_start_hooks_run_again_without_wiping_what_was_restored(tmp_path):
    assert_resumes_from_everywhere(Resetting, tmp_path, callbacks=lambda: [Counting()])


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        (
            "on_train_batch_end",
            ["on_train_start 0 resuming", "on_train_epoch_start 0 resuming", "on_train_batch_start 0"],
        ),
        ("on_train_epoch_end", ["on_train_start 1 resuming", "on_train_epoch_start 1", "on_train_batch_start 1"]),
    ],
)
def test_order_of_hooks_on_resume(hook, expected, tmp_path):
    heard = []

    def note(name, trainer, *args):
        heard.append(f"{name} {trainer.current_epoch}" + " resuming" * trainer.is_resuming)

    names = ("on_sanity_check_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start")
    path, _ = run(Recorder, tmp_path, hooks=[hook]).saves[0]
    run(
        Recorder,
        tmp_path,
        resume=path,
        hooks=(),
        callbacks=lambda: [stock.LambdaCallback(**{n: partial(note, n) for n in names})],
    )
    assert heard[:3] == expected


def test_a_learning_rate_set_in_on_train_start_stands(tmp_path):
    class Lowered(Recorder):
        def on_train_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 1e-4

    path, _ = run(Recorder, tmp_path).saves[1]
    resumed = run(Lowered, tmp_path, resume=path, hooks=(), logger=False)
    assert resumed.trace[0][-1] == [1e-4] and "changed the restored learning rates" in resumed.warnings[0]


def test_frozen_layers_and_eval_modes_set_during_the_run(tmp_path):
    class Freezing(Recorder):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 2:
                self.net[0].requires_grad_(False)
                self.net[1].eval()

    assert_resumes_from_everywhere(Freezing, tmp_path)


@pytest.mark.parametrize(
    "hook",
    [
        "on_train_batch_end",
        "on_validation_epoch_end",
        "on_validation_end",
        "on_train_epoch_start",
        "on_train_epoch_end",
    ],
)
def test_saving_from_an_ordinary_callback(hook, tmp_path):
    """The listeners that come after the saving one are told on resume."""

    class Late(Recorder):
        def on_validation_epoch_end(self):
            self.log(
                "twice", 2 * self.trainer.callback_metrics["val_loss"]
            ) if not self.trainer.sanity_checking else None

        def on_validation_end(self):
            self.trace.append(("validated", self.training))

        def on_train_epoch_start(self):
            torch.rand(3)

        def on_train_epoch_end(self):
            self.trace.append(("epoch over", torch.rand(()).item()))

    class RepeatsNoSave(EarlySaver):
        def save(self, trainer, module, *args):
            if not trainer.is_resuming:
                super().save(trainer, module)

    def callbacks():
        return [stock.EarlyStopping("val_loss", patience=2, min_delta=10, check_on_train_epoch_end=True)]

    options = {"hooks": [hook], "saver": RepeatsNoSave, "callbacks": callbacks, "enable_progress_bar": True}
    unbroken = assert_resumes_from_everywhere(Late, tmp_path, max_epochs=5, limit_train_batches=2, **options)
    assert unbroken.trainer.current_epoch == 3


@pytest.mark.parametrize("averaged", [False, pytest.param(True, marks=needs_weight_averaging)])
def test_saving_inside_validation_runs_that_validation_again(averaged, tmp_path):
    options = {"val_check_interval": 3, "callbacks": lambda: [stock.EMAWeightAveraging(decay=0.5)] if averaged else []}
    unbroken = run(Recorder, tmp_path, hooks=["on_validation_batch_end"], **options)
    for number, (path, done) in enumerate(unbroken.saves):
        resumed = run(Recorder, tmp_path, resume=path, hooks=(), **options)
        assert resumed.module.trace == unbroken.module.trace[done - 1 - number % 2 :]
        assert resumed.ending == unbroken.ending


@needs_weight_averaging
def test_exponential_weight_averaging(tmp_path):
    assert_resumes_from_everywhere(Recorder, tmp_path, callbacks=lambda: [stock.EMAWeightAveraging(decay=0.8)])


@pytest.mark.skipif(
    "state_dict" not in vars(torch.optim.swa_utils.SWALR), reason="this torch's SWALR saves a function in its state"
)
def test_stochastic_weight_averaging_with_batch_norm(tmp_path):
    class Normed(Recorder):
        def __init__(self):
            super().__init__()
            self.net.insert(1, nn.BatchNorm1d(8))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def callbacks():
        return [stock.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=3)]

    assert_resumes_from_everywhere(Normed, tmp_path, callbacks=callbacks, max_epochs=3, limit_train_batches=2)


def test_learning_rate_monitor_and_accumulation_scheduler(tmp_path):
    def callbacks():
        return [stock.LearningRateMonitor(), stock.GradientAccumulationScheduler({0: 3, 1: 2})]

    assert_resumes_from_everywhere(Recorder, tmp_path, callbacks=callbacks)


def test_early_stopping_inside_an_epoch(tmp_path):
    def callbacks():
        return [stock.EarlyStopping("val_loss", patience=2, min_delta=10)]

    unbroken = assert_resumes_from_everywhere(
        Recorder, tmp_path, callbacks=callbacks, val_check_interval=2, max_epochs=9
    )
    assert unbroken.trainer.global_step == 7


def test_model_checkpoints_decide_as_in_the_unbroken_run(tmp_path):
    """Resumed from the first callback's files, neither saves twice, and the second misses nothing."""

    class Noting(stock.ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            trainer.lightning_module.trace.append(("saved", self.monitor, trainer.global_step))
            super()._save_checkpoint(trainer, filepath)

    def callbacks():
        return [
            Noting(tmp_path / "all", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False),
            Noting(tmp_path / "best", monitor="loss_step", every_n_train_steps=2, enable_version_counter=False),
        ]

    options = {"callbacks": callbacks, "hooks": (), "accumulate_grad_batches": 2}
    unbroken = run(Recorder, tmp_path, **options)
    (tmp_path / "all").rename(tmp_path / "kept")
    for step in sweeps.sample(range(1, 7)):
        resumed = run(Recorder, tmp_path, resume=tmp_path / "kept" / f"step={step}.ckpt", **options)
        trace = unbroken.module.trace
        assert resumed.module.trace == trace[trace.index(("saved", None, step)) + 1 :]
        assert (
            resumed.trainer.checkpoint_callbacks[1].best_k_models
            == unbroken.trainer.checkpoint_callbacks[1].best_k_models
        )


class StopsAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop = trainer.global_step == self.step


@pytest.mark.parametrize(
    "limit", [{"max_steps": 4}, {"callbacks": lambda: [StopsAt(4)]}], ids=["max_steps", "should_stop"]
)
@pytest.mark.parametrize("saved", ["at the end of the cut epoch", "after fit"])
def test_a_run_cut_inside_an_epoch_goes_on_from_the_cut(limit, saved, tmp_path):
    module, flags = partial(Recorder, loaders.pipeline), {"accumulate_grad_batches": 2, "max_epochs": 3}
    unbroken = run(module, tmp_path / "unbroken", hooks=(), **flags)
    cut = run(module, tmp_path / "cut", hooks=["on_train_epoch_end"], **flags, **limit)
    path = cut.saves[-1][0]
    if saved == "after fit":
        torch.rand(5)
        cut.trainer.save_checkpoint(path)
    resumed = run(module, tmp_path / "resumed", resume=path, hooks=(), **flags)
    assert resumed.module.trace[0][:4] == ("train", 1, 2, 4)
    assert resumed.module.trace == unbroken.module.trace[-len(resumed.module.trace) :]
    assert resumed.ending == unbroken.ending


def test_a_finished_run_can_be_extended(tmp_path):
    short = run(Recorder, tmp_path, hooks=(), max_epochs=1)
    short.trainer.save_checkpoint(tmp_path / "end.ckpt")
    longer = run(Recorder, tmp_path, resume=tmp_path / "end.ckpt", hooks=())
    assert longer.ending == run(Recorder, tmp_path, hooks=()).ending


def test_a_checkpoint_from_an_exception_trains_on_the_interrupted_batch(tmp_path):
    class Failing(Recorder):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2:
                raise MemoryError
            return super().training_step(merged(batch), batch_idx)

    with pytest.raises(MemoryError):
        run(partial(Failing, loaders.pipeline), tmp_path, hooks=["on_exception"])
    module = partial(Recorder, loaders.pipeline)
    resumed, unbroken = run(module, tmp_path, resume=tmp_path / "0.ckpt", hooks=()), run(module, tmp_path, hooks=())
    assert "in the middle of a training step" in resumed.warnings[0]
    assert resumed.ending == unbroken.ending


def test_a_stop_that_is_called_off_leaves_no_cut(tmp_path):
    class Wavering(StopsAt):
        def on_validation_end(self, trainer, module):
            trainer.should_stop = False

    assert_resumes_from_everywhere(Recorder, tmp_path, callbacks=lambda: [Wavering(2)], hooks=["on_train_epoch_end"])


@pytest.mark.parametrize("least", [{}, {"min_steps": 8}])
def test_early_stoppings_verdict_on_a_cut_epoch_does_not_stand(least, tmp_path):
    def callbacks():
        return [stock.EarlyStopping("loss_epoch", patience=1, min_delta=10, check_on_train_epoch_end=True)]

    flags = {"callbacks": callbacks, "max_epochs": 9, **least}
    cut = run(Recorder, tmp_path, hooks=["on_train_epoch_end"], max_steps=7, **flags)
    assert cut.trainer.should_stop
    resumed = run(Recorder, tmp_path, resume=cut.saves[-1][0], hooks=(), **flags)
    assert resumed.ending == run(Recorder, tmp_path, hooks=(), **flags).ending and resumed.trainer.global_step == 10


@pytest.mark.skipif(not hasattr(stock, "EMAWeightAveraging"), reason="this Lightning has no EMA")
def test_a_file_saved_after_the_averages_were_swapped_in_says_so(tmp_path):
    flags = {"callbacks": lambda: [stock.EMAWeightAveraging(decay=0.5)], "hooks": ()}
    run(Recorder, tmp_path, max_epochs=1, **flags).trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert "averaged weights" in run(Recorder, tmp_path, resume=tmp_path / "end.ckpt", **flags).warnings[0]


@pytest.mark.filterwarnings("ignore:train_dataloader yielded None")
def test_a_batch_that_is_none_leaves_no_old_gradients(tmp_path):
    def collate(rows):
        return None if rows[0]["index"] == 8 else torch.utils.data.default_collate(rows)

    module = partial(Recorder, lambda: torch.utils.data.DataLoader(loaders.Fixed(), 4, collate_fn=collate))
    assert_resumes_from_everywhere(module, tmp_path, accumulate_grad_batches=2)
