"""Which file "auto" takes when a folder holds more than one run's."""

import os
import signal
from pathlib import Path

import pytest
import torch
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger

from restrike import ResumeError, Trainer
from support.folders import Tiny, at_step, every, fit, steps_in, trainer_with


@pytest.mark.parametrize("folder", ["run", None], ids=["one folder", "numbered versions"])
def test_a_short_trial_does_not_displace_a_longer_run(folder):
    def start(steps, ckpt_path="auto"):
        return fit(steps, every(2, folder), ckpt_path=ckpt_path, logger=CSVLogger("logs"))

    start(6)
    start(2, None)
    again = start(8)
    (warning,) = again.warnings
    assert again.steps == [6, 7] and "step=6.ckpt, at step 6, and not" in warning and "another run's" in warning
    assert start(10).warnings == []


@pytest.mark.parametrize("root", ["logs", "."])
def test_a_restart_expects_files_in_a_loggers_relative_folder(root, recwarn):
    for steps in (2, 4):
        trainer_with(every(2, None), logger=CSVLogger(root), max_steps=steps).fit(Tiny(), ckpt_path="auto")
    assert not [one for one in recwarn if "is not empty" in str(one.message)]


def test_a_later_run_with_this_set_up_goes_on_and_names_the_longer_one():
    fit(6, every(2))
    fit(2, every(2), ckpt_path=None, module=Tiny(lr=0.01))
    again = fit(4, every(2), module=Tiny(lr=0.01))
    (warning,) = again.warnings
    assert again.steps == [2, 3] and "step=6.ckpt, at step 6, which is another run's" in warning
    assert fit(8, every(2)).steps == [6, 7]


def test_a_trial_does_not_overwrite_the_only_file_of_a_longer_run():
    fit(6, every(2, save_top_k=0, save_last=True))
    trial = fit(2, every(2, save_top_k=0, save_last=True), ckpt_path=None)
    assert "last.ckpt was another run's, at step 6" in trial.warnings[0] and steps_in()["last.ckpt"] == 2
    assert fit(8, every(2, save_top_k=0, save_last=True)).steps == [6, 7]
    assert steps_in()["last.ckpt"] == 8 and sorted(steps_in().values()) == [2, 8]


def test_going_back_to_an_earlier_file_starts_another_run():
    def start(steps, lr, ckpt_path="auto"):
        savers = every(1, save_top_k=0, save_last=True), every(4, save_top_k=-1)
        return fit(steps, *savers, module=Tiny(lr), ckpt_path=ckpt_path)

    start(7, 0.1)
    assert "last.ckpt was another run's, at step 7" in start(5, 0.01, "run/step=4.ckpt").warnings[-1]
    again = start(6, 0.01)
    assert again.steps == [5] and "at step 7, which is another run's" in again.warnings[0]
    assert start(8, 0.1).steps == [7]


def test_an_interrupted_trial_does_not_overwrite_an_interrupted_run():
    for step, ckpt_path in ((5, "auto"), (1, None)):
        with pytest.raises(SystemExit):
            fit(9, every(100), at_step(step, lambda: os.kill(os.getpid(), signal.SIGTERM)), ckpt_path=ckpt_path)
    assert fit(8, every(100)).steps == [6, 7]


@pytest.mark.parametrize("same_trainer", [False, True])
def test_a_file_saved_after_validate_is_passed_over(same_trainer):
    trainer = fit(6, every(2, save_top_k=-1)).trainer
    trainer = trainer if same_trainer else trainer_with()
    trainer.validate(Tiny(), ckpt_path="run/step=2.ckpt", verbose=False)
    trainer.save_checkpoint("run/evaluated.ckpt")
    again = fit(8, every(2, save_top_k=-1))
    assert again.steps == [6, 7] and "evaluated.ckpt" in again.warnings[0] and "`validate`" in again.warnings[0]
    unbroken = fit(8, every(8, "unbroken"))
    assert torch.equal(again.trainer.model.layer.weight, unbroken.trainer.model.layer.weight)


def test_a_file_saved_after_validating_the_trained_weights_counts():
    trainer = fit(5, every(2)).trainer
    trainer.validate(trainer.model, verbose=False)
    trainer.save_checkpoint("run/final.ckpt")
    again = fit(6, every(2))
    assert (again.steps, again.warnings) == ([5], [])


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("has_logger", [False, True])
def test_the_default_folder_is_searched_beside_another_callbacks_dirpath(weights_only, has_logger):
    def start(steps, best="best"):
        savers = every(4, best, save_weights_only=weights_only), every(1, None)
        return fit(steps, *savers, logger=has_logger and CSVLogger("logs"))

    start(2)
    assert start(6).steps == [2, 3, 4, 5]
    again = start(7)
    assert (again.steps, again.warnings) == ([6], [])
    assert steps_in("logs/lightning_logs/version_0/checkpoints" if has_logger else "checkpoints") == {"step=7.ckpt": 7}
    assert start(1, "another experiment").steps == [0]


def test_fast_dev_run_tries_a_batch_whatever_the_folder_holds():
    fit(6, every(2))
    assert fit(6, every(2), fast_dev_run=True).steps == [0] and steps_in() == {"step=6.ckpt": 6}


def test_a_lightning_cli_script_restarts_and_its_config_is_that_of_the_run(monkeypatch):
    class Script(LightningCLI):
        def after_fit(self):
            self.trainer.validate(self.model, verbose=False)

    def start(epochs, lr):
        args = ["fit", "--ckpt_path=auto", f"--trainer.max_epochs={epochs}", f"--model.lr={lr}"]
        flags = {"logger": False, "enable_progress_bar": False}
        return Script(Tiny, trainer_class=Trainer, trainer_defaults=flags, args=args).model.steps

    monkeypatch.setattr("sys.argv", ["script"])
    assert start(1, 0.1) == [0, 1] and start(2, 0.1) == [2, 3]
    with pytest.warns(UserWarning, match="trained nothing"):
        assert start(2, 0.1) == []
    with pytest.raises(ResumeError, match="train nothing"):
        start(2, 0.5)
    assert {"max_epochs: 2", "lr: 0.1"} <= set(map(str.strip, Path("config.yaml").read_text().splitlines()))


def test_a_later_and_longer_run_of_another_module_does_not_displace_this_one():
    class Probe(Tiny):
        pass

    fit(2, every(2))
    fit(6, every(2), ckpt_path=None, module=Probe())
    assert fit(4, every(2)).steps == [2, 3]
