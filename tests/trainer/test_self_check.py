"""A resumed run compares the steps that it repeats with the notes of the run that died."""

import contextlib
import json
import os
import re
import signal
import threading
import time
import uuid
import warnings
from dataclasses import dataclass
from functools import partial
from unittest import mock

import fsspec
import pytest
import torch
from lightning_utilities.core import rank_zero
from pytorch_lightning.callbacks import LambdaCallback, LearningRateFinder, ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader

from restrike import LightningModule, ResumeWarning, Trainer, seed_everything
from restrike.checkpoints.files import FileStore
from restrike.data.sources import digest
from restrike.loops import self_check
from support import loaders, standin
from support.new_process import in_new_process
from support.ranks import ddp, on_ranks
from support.runs import QUIET, Recorder, assert_resumes_from_everywhere

NOTES = ".restrike-self-check.json"
MATCHED = "Self-check: the first {} after the resume matched the saved run (the same batches and losses)."
CALLS = [0]


class Death(BaseException):
    pass


def next_in_global():
    CALLS[0] += 1
    return CALLS[0]


def counter_in_closure():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


class Model(LightningModule):
    def __init__(self, scale=1.0, *, on_loss=float):
        super().__init__()
        self.save_hyperparameters("scale", logger=False)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 2))
        self._extra = lambda: on_loss()

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch["x"]), batch["y"]) * self.hparams.scale + self._extra()

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


class Manual(Model):
    """It returns nothing."""

    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class TakesIterator(Model):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


def data(on_batch=dict, batch_size=2):
    def collate(samples):
        return {**torch.utils.data.default_collate(samples), **on_batch()}

    return DataLoader(loaders.Noisy(40), batch_size=batch_size, shuffle=True, collate_fn=collate)


def counting_data():
    count = counter_in_closure()
    return data(lambda: {"n": count()})


@dataclass
class Said:
    lines: list
    warnings: list
    weights: list


def fit(folder, model=Model, loader=data, *, dies=None, by=None, every=10, ckpt_path="auto", callbacks=list, **flags):
    """Trains for two epochs of 20 batches. It dies as batch `dies` begins: of an exception, or `by` a signal."""

    def die(trainer, *_):
        if trainer.fit_loop.total_batch_idx == dies and by is None:
            raise Death
        if trainer.fit_loop.total_batch_idx == dies:
            os.kill(os.getpid(), by)

    seed_everything(0)
    module, lines = model(), []
    saver = ModelCheckpoint(str(folder), every_n_train_steps=every)
    callbacks = [LambdaCallback(on_train_batch_start=die), saver, *callbacks()]
    trainer = Trainer(callbacks=callbacks, **{"max_epochs": 2, "logger": False, **QUIET, **flags})
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(rank_zero.log, "info", lambda line, **_: lines.append(line)),  # either namespace's logger
        contextlib.suppress(Death, *([SystemExit] if by else [])),
    ):
        warnings.simplefilter("always", ResumeWarning)
        trainer.fit(module, loader(), ckpt_path=ckpt_path)
    found = [
        [text for text in map(str, texts) if re.search("self-check", text, re.I)]
        for texts in (lines, (one.message for one in caught))
    ]
    return Said(*found, [parameter.tolist() for parameter in module.parameters()])


def resumed(folder, *arguments, dies=12, by=None, **options):
    fit(folder, *arguments, dies=dies, by=by, **options)
    return fit(folder, *arguments, **options)


def notes_in(folder):
    return list(json.loads((folder / NOTES).read_text())["saves"].values())


PLANTED = {
    "nothing": ({}, None),
    "a global in the data": ({"loader": lambda: data(lambda: {"n": next_in_global()})}, "gets other data: batch 10 of"),
    "a closure in the data": ({"loader": counting_data}, "gets other data: batch 10 of"),
    "a global in the module": ({"model": lambda: Model(on_loss=next_in_global)}, "has other model state: batch 10 of"),
    "a closure in the module": ({"model": lambda: Model(on_loss=counter_in_closure())}, "has other model state"),
}


@pytest.mark.parametrize("planted", PLANTED)
def test_after_a_real_kill_a_new_process_reports_planted_state(planted, tmp_path):
    options, expected = PLANTED[planted]
    with pytest.raises(EOFError):  # it is dead before it can answer
        in_new_process(lambda: fit(tmp_path, dies=12, by=signal.SIGKILL, **options))
    assert [[(step["epoch"], step["batch"]) for step in save] for save in notes_in(tmp_path)] == [[(0, 10), (0, 11)]]
    said = in_new_process(lambda: fit(tmp_path, **options))
    if expected is None:
        assert (said.lines, said.warnings) == ([MATCHED.format("2 steps")], [])
    else:
        (warning,) = said.warnings
        assert expected in warning and "restrike check-resume" in warning and not said.lines
        assert "deterministic" not in warning
    assert {path.suffix for path in tmp_path.iterdir()} == {".ckpt"}


@pytest.mark.filterwarnings("ignore:Found `dataloader_iter`")
@pytest.mark.parametrize("model", [Model, Manual, TakesIterator])
def test_each_way_to_optimize_is_checked(model, tmp_path):
    said = resumed(tmp_path / "exact", model, dies=18)
    assert (said.lines, said.warnings) == ([MATCHED.format("4 steps")], [])
    assert said.weights == fit(tmp_path / "unchecked", model, ckpt_path=None).weights
    (warning,) = resumed(tmp_path / "planted", lambda: model(on_loss=counter_in_closure())).warnings
    assert "other model state" in warning


@pytest.mark.filterwarnings("ignore:Found `dataloader_iter`")
def test_a_step_that_takes_no_batch_is_no_alarm(tmp_path):
    class Resting(Model):
        def training_step(self, dataloader_iter):
            return self.net(torch.ones(4)).sum() if self.global_step == 10 else self.loss(next(dataloader_iter)[0])

    said = resumed(tmp_path, Resting, dies=14)
    assert (said.lines, said.warnings) == ([MATCHED.format("4 steps")], [])


def test_a_loss_from_a_step_that_ended_the_epoch_is_no_alarm(tmp_path):
    class Impatient(Manual):
        def training_step(self, batch, batch_idx):
            super().training_step(batch)
            if batch_idx == 2:
                raise StopIteration

    said = resumed(tmp_path, Impatient, dies=5, every=None, max_epochs=4)
    assert "matched" in said.lines[0] and not said.warnings


def test_state_that_shows_only_after_an_update_is_found_under_accumulation(tmp_path):
    def scaling_gradients():
        count = counter_in_closure()
        return [
            LambdaCallback(
                on_before_optimizer_step=lambda trainer, module, _: module.net[2].bias.grad.sub_(count() - 2.5)
            )
        ]

    said = resumed(tmp_path, dies=19, every=2, accumulate_grad_batches=6, callbacks=scaling_gradients)
    assert "other model state: batch 18 of epoch 0" in said.warnings[0]


def test_the_steps_after_an_epochs_end_are_checked(tmp_path):
    assert resumed(tmp_path, dies=21, every=None).lines == [MATCHED.format("step")]


def test_a_stream_that_ends_early_is_other_data(tmp_path):
    class Stream:
        def __init__(self, count):
            self._batches = lambda: range(count)

        def __iter__(self):
            return ({"x": torch.ones(2, 4) * n, "y": torch.zeros(2).long()} for n in self._batches())

    fit(tmp_path, loader=lambda: Stream(20), dies=14)
    (warning,) = fit(tmp_path, loader=lambda: Stream(12)).warnings
    assert "where the saved run had batch 12 of epoch 0, this one has batch 0 of epoch 1" in warning


def test_text_beside_equal_numbers_counts_only_if_the_loss_differs(tmp_path):
    class Reading(Model):
        def training_step(self, batch):
            return self.loss(batch) + len(batch["text"])

    def texts():
        count = counter_in_closure()
        return data(lambda: {"text": "a" * count()})

    assert resumed(tmp_path / "ids", Model, lambda: data(lambda: {"id": str(uuid.uuid4())})).warnings == []
    assert "other data" in resumed(tmp_path / "texts", Reading, texts).warnings[0]


def test_a_loss_that_is_not_a_number_matches_itself(tmp_path):
    class Overflowing(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (float("nan") if batch_idx == 11 else 0)

    assert resumed(tmp_path, Overflowing).lines == [MATCHED.format("2 steps")]


def test_steps_with_no_loss_say_so(tmp_path):
    class Silent(Manual):
        def manual_backward(self, loss):
            loss.backward()

    assert "the same batches; it noted no loss" in resumed(tmp_path, Silent).lines[0]


@pytest.mark.parametrize(
    ("flags", "size", "expected"),
    [
        ({}, 1e-6, "drifts by a rounding error.*deterministic=True"),
        ({}, 1e-3, "has other model state"),
        ({"precision": "bf16-mixed"}, 1e-3, "drifts by a rounding error"),
        ({"deterministic": True}, 1e-6, "has other model state"),
    ],
)
def test_drift_is_told_from_lost_state(flags, size, expected, tmp_path):
    try:
        fit(tmp_path, dies=14, **flags)
        (warning,) = fit(tmp_path, lambda: Model(on_loss=lambda: size), **flags).warnings
    finally:
        torch.use_deterministic_algorithms(False)
    assert re.search(expected, warning)


def test_sums_in_another_order_are_drift(tmp_path):
    class Unordered(Model):
        """Adds up a wide layer's products in the order that it is given, as a GPU's threads do in theirs."""

        def __init__(self, order):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 512), torch.nn.Tanh())
            self.head, self._order = torch.nn.Linear(512, 2), lambda: list(order)

        def loss(self, batch):
            products = self.net(batch["x"])[:, None] * self.head.weight
            return torch.nn.functional.cross_entropy(sum(products[..., self._order()].unbind(-1)), batch["y"])

    fit(tmp_path, lambda: Unordered(range(512)), dies=9, every=5)
    (warning,) = fit(tmp_path, lambda: Unordered(range(511, -1, -1)), dies=9, every=5).warnings
    assert "drifts by a rounding error" in warning and "deterministic=True" in warning


@pytest.mark.slow
def test_a_device_may_round_more_and_is_always_told_of_deterministic_kernels(tmp_path):
    def work():
        fit(tmp_path, dies=14, **standin.flags())
        models = [partial(Model, on_loss=partial(float, size)) for size in (5e-4, 0.5)]
        return [fit(tmp_path, model, dies=15, **standin.flags()).warnings for model in models]

    (small,), (large,) = standin.on_device(work)
    assert "drifts by a rounding error" in small and "has other model state" in large
    assert "deterministic=True" in small and "deterministic=True" in large


def test_a_difference_that_starts_small_and_grows_is_no_drift(tmp_path):
    fit(tmp_path, dies=14)
    sizes = iter([1e-6, 1e-2])
    assert "other model state" in fit(tmp_path, lambda: Model(on_loss=lambda: next(sizes, 0))).warnings[0]


def test_drift_names_another_number_of_threads(tmp_path):
    fit(tmp_path, dies=14)
    with mock.patch.object(torch, "get_num_threads", lambda: 99):
        (warning,) = fit(tmp_path, lambda: Model(on_loss=lambda: 1e-6)).warnings
    assert re.search(r"the number of threads was \d+ and is now 99", warning)


class NewRate(Model):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.5


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"resume_data": False}, "resume_data is False"),
        ({"loader": lambda: data(batch_size=4)}, "batch_size was 2 and is now 4"),
        ({"model": lambda: Model(scale=2.0)}, "scale was 1.0 and is now 2.0"),
        ({"accumulate_grad_batches": 2}, "accumulate_grad_batches was 1 and is now 2"),
        ({"val_check_interval": 1}, "val_check_interval was 1.0 and is now 1"),
        ({"model": type("Model", (NewRate,), {})}, "the learning rate was [0.05] and is now [0.5]"),
    ],
)
def test_a_change_made_on_purpose_is_no_alarm(change, named, tmp_path):
    fit(tmp_path, dies=14)
    said = fit(tmp_path, **change)
    (line,) = said.lines
    assert line.startswith("Self-check: skipped") and named in line and not said.warnings


def test_a_raised_limit_is_checked_and_may_explain_another_loss(tmp_path):
    class Annealed(Model):
        def training_step(self, batch):
            return self.loss(batch) / self.trainer.max_epochs

    fit(tmp_path / "plain", dies=12)
    assert fit(tmp_path / "plain", max_epochs=3).lines == [MATCHED.format("2 steps")]
    fit(tmp_path / "annealed", Annealed, dies=12)
    said = fit(tmp_path / "annealed", Annealed, max_epochs=3)
    assert "max_epochs was 2 and is now 3" in said.lines[0] and not said.warnings


def test_a_lower_limit_reports_on_the_steps_that_were_repeated(tmp_path):
    fit(tmp_path, dies=14)
    assert fit(tmp_path, max_steps=11).lines == [MATCHED.format("step")]


def test_an_epoch_that_was_cut_is_no_alarm(tmp_path):
    def pause(trainer, *_):
        trainer.should_stop = trainer.global_step == 5

    def go_on(trainer, _):
        trainer.should_stop = False

    pausing = [LambdaCallback(on_train_batch_end=pause, on_train_epoch_end=go_on)]
    fit(tmp_path, dies=7, every=None, callbacks=lambda: pausing)
    said = fit(tmp_path, every=None)
    assert (said.lines, said.warnings) == ([], [])


def test_notes_belong_to_the_very_checkpoint_that_they_follow(tmp_path):
    fit(tmp_path / "a", dies=12)
    fit(tmp_path / "b", lambda: Model(on_loss=lambda: 1.0), dies=12)
    os.replace(tmp_path / "b" / NOTES, tmp_path / "a" / NOTES)
    said = fit(tmp_path / "a")
    assert (said.lines, said.warnings) == ([], [])


def test_a_run_that_dies_again_before_it_saves_is_checked_again(tmp_path):
    fit(tmp_path, dies=13)
    fit(tmp_path, dies=11)
    assert fit(tmp_path, dies=22).lines == [MATCHED.format("3 steps")]
    assert fit(tmp_path).lines == [MATCHED.format("2 steps")]


def test_a_resume_by_path_is_checked_too(tmp_path):
    fit(tmp_path / "first", dies=12)
    (path,) = (tmp_path / "first").glob("*.ckpt")
    assert fit(tmp_path / "second", ckpt_path=path, dies=22).lines == [MATCHED.format("2 steps")]
    assert not (tmp_path / "second" / NOTES).exists()
    assert fit(tmp_path / "first", ckpt_path=path).lines == [MATCHED.format("2 steps")]
    assert not (tmp_path / "first" / NOTES).exists()


def test_a_background_save_that_never_arrived_leaves_the_earlier_one_checked(tmp_path):
    save, steps_went_on = FileStore.save_checkpoint, threading.Event()

    def lose_the_second(store, checkpoint, *args, **kwargs):
        if checkpoint["global_step"] == 20:
            steps_went_on.wait(60)
            raise Death
        save(store, checkpoint, *args, **kwargs)

    def release(trainer, *_):
        if trainer.global_step == 23:
            steps_went_on.set()

    with mock.patch.object(FileStore, "save_checkpoint", lose_the_second):
        fit(tmp_path, dies=24, async_checkpoints=True, callbacks=lambda: [LambdaCallback(on_train_batch_end=release)])
    assert [save[0]["batch"] for save in notes_in(tmp_path)] == [10, 0]
    assert fit(tmp_path, async_checkpoints=True).lines == [MATCHED.format("4 steps")]


def test_a_folder_that_is_not_on_a_disk(tmp_path):
    folder, store = f"memory://{tmp_path.name}/lr=[0.1]", fsspec.filesystem("memory")
    fit(folder, dies=12)
    assert store.exists(f"{folder}/{NOTES}")
    assert fit(folder).lines == [MATCHED.format("2 steps")]
    assert not store.exists(f"{folder}/{NOTES}")


def test_a_write_that_fails_is_mentioned_once_and_stops_nothing(tmp_path):
    (tmp_path / "blocked" / NOTES).mkdir(parents=True)
    said = fit(tmp_path / "blocked")
    assert len(said.lines) == 1 and "Could not write" in said.lines[0] and not said.warnings
    assert said.weights == fit(tmp_path / "free").weights


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1, "saves": {"ID": [{"epoch": 0}]}}', '{"format": 2}'])
def test_a_damaged_or_newer_file_stops_nothing(content, tmp_path):
    fit(tmp_path, dies=12)
    (save,) = json.loads((tmp_path / NOTES).read_text())["saves"]
    (tmp_path / NOTES).write_text(content.replace("ID", save))
    said = fit(tmp_path, max_steps=12)
    assert not said.warnings and all("cannot be read" in line for line in said.lines)


@pytest.mark.parametrize(("ckpt_path", "steps"), [("auto", [10, 11, 12, 13, 20, 21, 22, 23]), (None, [])])
def test_no_other_step_reads_its_batch_or_loss(ckpt_path, steps, tmp_path):
    seen, trainers = [], []
    remember = LambdaCallback(on_train_start=lambda trainer, _: trainers.append(trainer))

    def digests(batch):
        seen.append(trainers[0].global_step)
        return digest.batch_digests(batch)

    with (
        mock.patch.object(self_check, "batch_digests", digests),
        mock.patch.object(self_check, "_as_number", wraps=float) as read,
    ):
        fit(tmp_path, dies=29, ckpt_path=ckpt_path, callbacks=lambda: [remember])
    assert seen == steps and read.call_count == len(steps)


def test_the_file_keeps_the_latest_sixteen_saves(tmp_path):
    fit(tmp_path, dies=19, every=1)
    assert [save[0]["batch"] for save in notes_in(tmp_path)] == list(range(3, 19))


def test_the_tuners_trials_neither_take_notes_nor_remove_them(tmp_path):
    class Tuned(Model):
        lr = 0.05

    class EachEpoch(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)
                kept.append([save[0]["batch"] for save in notes_in(tmp_path)])

    kept = []
    fit(tmp_path, Tuned, callbacks=lambda: [EachEpoch(num_training_steps=3, update_attr=False)])
    assert kept == [[10]]


def test_a_signal_notes_the_next_batch(tmp_path):
    said = resumed(tmp_path / "exact", dies=14, by=signal.SIGTERM)
    assert said.lines == [
        "Self-check: the first step after the resume matched the saved run (the same batches; it noted no loss)."
    ]
    said = resumed(tmp_path / "planted", loader=counting_data, dies=14, by=signal.SIGTERM)
    assert "gets other data: batch 15 of epoch 0 is not the one that the saved run had. " in said.warnings[0]


def test_a_save_after_the_signals_does_not_count_the_noted_batch(tmp_path):
    fit(tmp_path / "run", dies=14, by=signal.SIGTERM, callbacks=lambda: [OnExceptionCheckpoint(tmp_path / "run")])
    said = fit(tmp_path / "run", ckpt_path=tmp_path / "run" / "on_exception.ckpt")
    assert "matched" in said.lines[0] and said.weights == fit(tmp_path / "unbroken").weights


def test_a_signal_does_not_wait_for_a_slow_batch(tmp_path, monkeypatch):
    def hangs():
        if count() == 16:
            with contextlib.suppress(Exception):
                time.sleep(1000)
        return {}

    monkeypatch.setattr(self_check, "SECONDS_FOR_NEXT_BATCH", 0.05)
    count, handler = counter_in_closure(), signal.getsignal(signal.SIGALRM)
    fit(tmp_path, loader=lambda: data(hangs), dies=14, by=signal.SIGTERM)
    assert count() == 17 and signal.getsignal(signal.SIGALRM) is handler
    assert [save[0]["batch"] for save in notes_in(tmp_path)] == [10] and (tmp_path / "last-interrupted.ckpt").exists()


def test_several_ranks(tmp_path):
    def work():
        count, rank = counter_in_closure(), int(os.environ["LOCAL_RANK"])
        exact = resumed(tmp_path / "exact", dies=7, every=5, **ddp(2))
        planted = resumed(
            tmp_path / "planted", loader=lambda: data(lambda: {"n": rank * count()}), dies=7, every=5, **ddp(2)
        )
        fit(tmp_path / "fewer", dies=7, every=5, **ddp(2))
        signalled = resumed(tmp_path / "signal", dies=7, every=5, by=signal.SIGTERM, **ddp(2))
        return exact.lines + exact.warnings, planted.warnings, signalled.lines

    (exact, (warning,), (signalled,)), other_rank = on_ranks(2, work)
    assert exact == [MATCHED.format("2 steps")] and other_rank == ([], [], [])
    assert "batch 5 of epoch 0 on rank 1 is not the one that the saved run had, though its loss is the same" in warning
    assert "matched" in signalled
    said = fit(tmp_path / "fewer")
    assert said.lines == ["Self-check: skipped, as the number of ranks was 2 and is now 1."] and not said.warnings


def test_the_suites_sweep_goes_through_the_self_check(tmp_path):
    with pytest.raises(AssertionError, match=r"\.ckpt.*\[\]"):
        assert_resumes_from_everywhere(lambda: Recorder(counting_data), tmp_path)  # its trace leaves out the count
