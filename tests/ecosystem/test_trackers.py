"""W&B, offline, and MLflow's local stores: "auto" finds the run although each start would get a new id."""

import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger, WandbLogger

from restrike import ResumeWarning, Trainer, seed_everything
from support import logs, sweeps
from support.new_process import in_new_process
from support.ranks import ddp, on_ranks
from support.runs import QUIET, Recorder

wandb, mlflow = pytest.importorskip("wandb"), pytest.importorskip("mlflow")
pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:There is a wandb run already")


class Model(Recorder):
    def __init__(self, stop_at=None, kill=False, started="at noon"):
        super().__init__()
        self.save_hyperparameters({"started": started})
        self.began = None
        Model.stop_at, Model.kill = stop_at, kill  # on the instance they would count as a changed set-up

    def setup(self, stage):
        self.split = random.random()

    def on_train_start(self):
        self.began = self.global_step

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.stop_at:
            if self.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise MemoryError


class Wandb:
    make = staticmethod(lambda root, **names: WandbLogger(save_dir=root, **{"project": "first", **names}))
    history = staticmethod(logs.wandb_history)
    named, project, id = "name", "project", "id"


class MlflowFiles:
    uri = staticmethod(lambda root: f"file:{root}/mlruns")
    named, project, id = "run_name", "experiment_name", "run_id"

    @classmethod
    def make(cls, root, **names):
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        Path(root).mkdir(exist_ok=True)
        return MLFlowLogger(tracking_uri=cls.uri(root), **{"experiment_name": "first", **names})

    @classmethod
    def history(cls, root):
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        return logs.mlflow_history(cls.uri(root))


class MlflowDatabase(MlflowFiles):
    uri = staticmethod(lambda root: f"sqlite:///{root}/mlflow.db")


services = pytest.mark.parametrize("service", [Wandb, MlflowFiles, sweeps.slow(MlflowDatabase)])
both = pytest.mark.parametrize("service", [Wandb, MlflowFiles])


@pytest.fixture(autouse=True, scope="module")
def ending_wandbs_service():
    yield
    wandb.teardown()


def fit(root, loggers, stop_at=None, *, warns=None, dirpath=None, before=None, model=Model, ckpt_path="auto", **flags):
    """One start of a script. Returns the module, which has the step that it `began` at."""
    seed_everything(0)
    saver = ModelCheckpoint(dirpath, "{step}", every_n_train_steps=3)
    flags = {"max_epochs": 2, "log_every_n_steps": 1, "num_sanity_val_steps": 0, **QUIET, **flags}
    trainer = Trainer(logger=loggers, callbacks=[saver, LearningRateMonitor()], default_root_dir=root, **flags)
    module = model(stop_at)
    with pytest.warns(ResumeWarning, match=warns) if warns else warnings.catch_warnings():
        if not warns:
            warnings.simplefilter("error", ResumeWarning)
        try:
            if before:
                before(trainer, module)
            with nullcontext() if stop_at is None else pytest.raises(Exception, match=r"^$|MemoryError"):
                trainer.fit(module, ckpt_path=ckpt_path)
            module.ids = [logger.version for logger in trainer.loggers]
        finally:
            wandb.finish()
    return module


def curves(run):
    return {name: values for name, values in run.items() if name not in ("epoch", "trainer/global_step")}


def unbroken(service, root):
    module = fit(root, service.make(root))
    (run,) = service.history(root).values()
    assert [step for step, _ in run["loss_step"]] == list(range(10))
    return module, curves(run)


@services
def test_two_crashes_leave_one_run_with_each_step_once(service, tmp_path):
    expected, expected_curves = unbroken(service, tmp_path / "unbroken")
    root = tmp_path / "broken"
    starts = [fit(root, service.make(root), stop_at) for stop_at in (5, 8, None)]
    assert [start.began for start in starts] == [0, 3, 6]
    assert torch.equal(starts[-1].net[0].weight, expected.net[0].weight)
    assert {start.split for start in starts} == {expected.split}  # MLflow draws a new run's name from `random`
    (run,) = service.history(root).values()
    assert curves(run) == expected_curves
    assert {path.parents[1].name for path in root.rglob("*.ckpt")} == set(starts[0].ids)


def test_rows_that_wandb_had_only_buffered_at_a_kill_are_sent_again(tmp_path):
    _, expected = unbroken(Wandb, tmp_path / "unbroken")
    root = tmp_path / "broken"
    for stop_at, kept in ((5, 0.6), (8, 0)):
        fit(root, Wandb.make(root), stop_at)
        latest = max(root.glob("wandb/offline-run-*/*.wandb"))
        os.truncate(latest, int(kept * latest.stat().st_size))
    fit(root, Wandb.make(root))
    (run,) = Wandb.history(root).values()
    assert curves(run) == expected


def test_a_retry_in_the_open_wandb_run_logs_each_step_once(tmp_path):
    def fail_first(trainer, module):
        flags = {"max_epochs": 2, "log_every_n_steps": 1, "num_sanity_val_steps": 0, **QUIET}
        first = Trainer(
            logger=Wandb.make(tmp_path), callbacks=ModelCheckpoint(None, "{step}", every_n_train_steps=3), **flags
        )
        with pytest.raises(MemoryError):
            first.fit(Model(5))
        Model.stop_at = None

    assert fit(tmp_path, Wandb.make(tmp_path), before=fail_first).began == 3
    (run,) = Wandb.history(tmp_path).values()
    assert [step for step, _ in run["loss_step"]] == list(range(10))


@services
def test_another_projects_or_names_run_is_never_taken(service, tmp_path):
    kinds = [{}, {service.named: "a"}, {service.named: "b"}, {service.named: "a", service.project: "second"}]
    firsts = [fit(tmp_path, service.make(tmp_path, **names), 4) for names in kinds]
    assert [first.began for first in firsts] == [0] * 4
    for names, first in zip(kinds[:2], firsts, strict=False):
        again = fit(tmp_path, service.make(tmp_path, **names), 4)
        assert (again.began, again.ids) == (3, first.ids)


@pytest.mark.parametrize("dirpath", [None, sweeps.slow("saved")])
def test_several_loggers_all_go_on(dirpath, tmp_path):
    def start(root, stop_at=None):
        loggers = [MlflowFiles.make(root), CSVLogger(root), Wandb.make(root), MlflowFiles.make(root, run_name="copy")]
        return fit(root, loggers, stop_at, dirpath=dirpath and root / dirpath)

    def histories(root, ids):
        csv = logs.history(root / "lightning_logs" / "version_0")
        runs = {**MlflowFiles.history(root), **Wandb.history(root)}
        return len(runs), csv, [curves(runs[one]) for one in ids if one != 0]

    first, second = start(tmp_path / "broken", 5), start(tmp_path / "broken")
    assert (second.began, second.ids) == (3, first.ids)
    assert histories(tmp_path / "broken", first.ids) == histories(tmp_path / "whole", start(tmp_path / "whole").ids)


@pytest.mark.slow
@both
def test_with_a_dirpath_the_run_goes_on_unless_it_is_called_otherwise(service, tmp_path):
    start = partial(fit, tmp_path, dirpath=tmp_path / "saved")
    first, second = start(service.make(tmp_path), 4), start(service.make(tmp_path), 7)
    assert (second.began, second.ids) == (3, first.ids)
    third = start(service.make(tmp_path, **{service.project: "second"}), warns="not in the checkpoint's")
    assert third.began == 6 and third.ids != first.ids


@both
def test_a_users_id_is_kept_and_finds_only_its_own_checkpoints(service, tmp_path):
    fit(tmp_path, service.make(tmp_path, **{service.named: "other"}), 7)
    own = "fold-1" if service is Wandb else service.make(tmp_path).version
    starts = [fit(tmp_path, service.make(tmp_path, **{service.id: own}), stop_at) for stop_at in (2, 5, None)]
    assert [(start.began, start.ids) for start in starts] == [(0, [own]), (0, [own]), (3, [own])]
    assert [step for step, _ in service.history(tmp_path)[own]["loss_step"]] == list(range(10))


@pytest.mark.slow
@both
def test_an_id_or_a_name_that_the_script_makes_up_at_each_start_is_warned_of(service, tmp_path):
    fit(tmp_path, service.make(tmp_path), 4)
    new_id = "k3x9q2ab" if service is Wandb else service.make(tmp_path).version
    assert fit(tmp_path, service.make(tmp_path, **{service.id: new_id}), 1, warns="never resume").began == 0
    fit(tmp_path, service.make(tmp_path, **{service.named: "run 2026-01-05 10:00"}), 4)
    renamed = service.make(tmp_path, **{service.named: "run 2026-01-05 14:30"})
    assert fit(tmp_path, renamed, 1, warns="never resume").began == 0


@pytest.mark.slow
@both
def test_a_resume_by_path_starts_a_run_of_its_own(service, tmp_path):
    first = fit(tmp_path, service.make(tmp_path), 4)
    second = fit(tmp_path, service.make(tmp_path), 5, ckpt_path=next(tmp_path.rglob("*.ckpt")))
    assert second.began == 3 and second.ids != first.ids and second.split == first.split
    assert [step for step, _ in service.history(tmp_path)[second.ids[0]]["loss_step"]] == [2, 3, 4]


@pytest.mark.slow
@both
def test_a_value_that_differs_from_the_stopped_runs_is_logged_too(service, tmp_path):
    def timed(seconds):
        class Timed(Model):
            def on_train_batch_end(self, *args):
                self.log("seconds", seconds)

        return Timed

    fit(tmp_path, service.make(tmp_path), 4, model=timed(1.0))
    fit(tmp_path, service.make(tmp_path), 5, model=timed(2.0))
    (run,) = service.history(tmp_path).values()
    assert run["seconds"][2:] == [(2, 1), (3, 1), (3, 2), (4, 2)] and len(run["loss_step"]) == 5


USES = {
    "hyperparameters": lambda trainer, module: trainer.logger.log_hyperparams({"note": "early"}),
    "validate": lambda trainer, module: trainer.validate(module, verbose=False),
}


@pytest.mark.parametrize("use", ["hyperparameters", sweeps.slow("validate")])
def test_mlflow_goes_on_in_the_earlier_run_though_a_new_one_was_started(use, tmp_path):
    starts = [fit(tmp_path, MlflowFiles.make(tmp_path), at, before=USES[use]) for at in (4, 7, None)]
    assert [(start.began, start.ids) for start in starts] == [(step, starts[0].ids) for step in (0, 3, 6)]
    assert [step for step, _ in MlflowFiles.history(tmp_path)[starts[0].ids[0]]["loss_step"]] == list(range(10))
    assert {path.parents[1].name for path in tmp_path.rglob("*.ckpt")} == set(starts[0].ids)


@pytest.mark.parametrize("use", ["hyperparameters", sweeps.slow("validate")])
def test_training_resumes_in_a_wandb_run_that_was_started_and_says_so(use, tmp_path):
    start = partial(fit, tmp_path, before=USES[use])
    start(Wandb.make(tmp_path), 4)
    starts = [start(Wandb.make(tmp_path), at, warns="started before `fit`") for at in (7, None)]
    assert [start.began for start in starts] == [3, 6]


@pytest.mark.slow
def test_a_run_from_wandb_init_is_known_by_what_init_was_given(tmp_path):
    def start(warns=None, **names):
        wandb.init(dir=tmp_path, **{"project": "first", **names})
        return fit(tmp_path, WandbLogger(save_dir=tmp_path), 4, warns=warns).began

    assert [start(), start(project="second"), start(name="a"), start(id="mine")] == [0, 0, 0, 0]
    assert [start("started before `fit`", name="a"), start(id="mine")] == [3, 3]


@pytest.mark.parametrize("opened", [False, sweeps.slow(True)])
def test_a_disabled_wandb_logger_resumes_quietly(opened, tmp_path):
    def start(stop_at, **names):
        if opened:
            wandb.init(mode="disabled", **names)
        return fit(tmp_path, Wandb.make(tmp_path, mode="disabled", **({} if opened else names)), stop_at).began

    assert [start(4), start(4, name="other"), start(7), start(None)] == [0, 0, 3, 6]


@pytest.mark.slow
def test_the_trials_of_a_wandb_sweep_are_kept_apart(tmp_path, monkeypatch):
    def start(trial):
        monkeypatch.setenv("WANDB_RUN_ID", trial)  # as the agent does
        wandb.teardown()
        return fit(tmp_path, Wandb.make(tmp_path), 4).began

    assert [start("trial-1"), start("trial-2"), start("trial-1")] == [0, 0, 3]
    wandb.teardown()


def test_mlflow_takes_a_changed_hyperparameter_as_a_tag_and_shows_the_run_as_running(tmp_path):
    class Watching(Model):
        def on_train_start(self):
            self.status = self.logger.experiment.get_run(self.logger.run_id).info.status

    fit(tmp_path, MlflowFiles.make(tmp_path), 4, model=partial(Watching, started="2026-01-05 10:00"))
    logger = MlflowFiles.make(tmp_path)
    module = fit(tmp_path, logger, model=partial(Watching, started="2026-01-05 14:30"), warns="hparams.started")
    run = pickle.loads(pickle.dumps(logger)).experiment.get_run(logger.run_id)
    assert (module.status, run.info.status) == ("RUNNING", "FINISHED")
    assert (run.data.params["started"][-5:], run.data.tags["resumed_with.started"][-5:]) == ("10:00", "14:30")


@pytest.mark.slow
def test_a_deleted_mlflow_run_is_not_continued(tmp_path):
    for dirpath, began, warns in ((None, 0, None), ("saved", 3, "has been deleted")):
        fit(tmp_path, logger := MlflowFiles.make(tmp_path, run_name=str(dirpath)), 4, dirpath=dirpath)
        logger.experiment.delete_run(logger.run_id)
        assert (
            fit(tmp_path, MlflowFiles.make(tmp_path, run_name=str(dirpath)), 4, dirpath=dirpath, warns=warns).began
            == began
        )


@pytest.mark.slow
def test_two_databases_that_share_a_folder_keep_their_runs_apart(tmp_path):
    began = [fit(tmp_path, MlflowDatabase.make(tmp_path / store), 4).began for store in ("one", "two", "one")]
    assert began == [0, 0, 3]


@pytest.mark.slow
@both
def test_files_that_do_not_name_their_run_are_warned_of_and_resume_by_id(service, tmp_path):
    (run_id,) = fit(tmp_path, service.make(tmp_path), 4).ids
    checkpoint = torch.load(path := next(tmp_path.rglob("*.ckpt")), weights_only=True)
    checkpoint["restrike"]["logs"] = []  # as up to 0.1.2
    torch.save(checkpoint, path)
    assert fit(tmp_path, service.make(tmp_path), 1, warns=run_id).began == 0
    assert fit(tmp_path, service.make(tmp_path, **{service.id: run_id}), 4).began == 3


@pytest.mark.slow
@both
def test_evaluation_finds_the_checkpoint_in_a_moved_folder(service, tmp_path):
    trained = fit(tmp_path / "before", service.make(tmp_path / "before"), max_steps=3)
    root = shutil.move(tmp_path / "before", tmp_path / "after")
    Trainer(logger=service.make(root), **QUIET).validate(module := Model(), ckpt_path="auto", verbose=False)
    wandb.finish()
    assert torch.equal(module.net[0].weight, trained.net[0].weight)


@pytest.mark.slow
def test_long_wandb_rows_are_read_across_blocks(tmp_path):
    class Wide(Model):
        def on_train_batch_end(self, *args):
            self.log_dict({f"{'long' * 40}{number}": float(number) for number in range(300)})

    for stop_at in (5, 6):
        fit(tmp_path, Wandb.make(tmp_path, prefix="net"), stop_at, model=Wide)
    (run,) = Wandb.history(tmp_path).values()
    assert [step for step, _ in run[f"net-{'long' * 40}7"]] == list(range(6))


@pytest.mark.slow
@services
def test_a_killed_job_goes_on_in_a_new_process(service, tmp_path):
    def start(stop_at):
        module = fit(root, service.make(root), stop_at, model=partial(Model, kill=True))
        wandb.teardown()
        return module.began, module.net[0].weight.tolist()

    expected, expected_curves = unbroken(service, tmp_path / "unbroken")
    root = tmp_path / "broken"
    with pytest.raises(EOFError):  # it sends no result
        in_new_process(lambda: start(5))
    assert in_new_process(lambda: start(None)) == (3, expected.net[0].weight.tolist())
    (run,) = service.history(root).values()
    assert curves(run) == expected_curves


@pytest.mark.slow
@both
def test_two_ranks(service, tmp_path):
    def start(**flags):
        module = fit(tmp_path, service.make(tmp_path), **ddp(2), **flags)
        wandb.teardown()
        return module.began

    assert on_ranks(2, lambda: start(max_steps=4)) == [0, 0]
    assert on_ranks(2, lambda: start()) == [3, 3]
    (run,) = service.history(tmp_path).values()
    assert [step for step, _ in run["loss_step"]] == list(range(6))


SPAWNING = """
import sys, wandb
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import WandbLogger
from restrike import Trainer
from support.job import Model, Noisy
from support.runs import QUIET
from torch.utils.data import DataLoader

if __name__ == "__main__":
    saver, flags = ModelCheckpoint(every_n_train_steps=3), {"devices": 2, "strategy": "ddp_spawn", **QUIET}
    trainer = Trainer(logger=WandbLogger(), callbacks=[saver], max_steps=int(sys.argv[1]), log_every_n_steps=1, **flags)
    trainer.fit(Model(0), DataLoader(Noisy(40), 2), ckpt_path="auto")
    wandb.finish()
"""


@pytest.mark.slow
def test_spawned_ranks_continue_the_wandb_run_that_their_parent_opens(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNING)
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[1])])
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    for steps in ("4", "6"):
        done = subprocess.run([sys.executable, "train.py", steps], env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "ResumeWarning" not in done.stderr, done.stderr
    (run,) = Wandb.history(tmp_path).values()
    assert "Restoring states" in done.stderr and [step for step, _ in run["loss_step"]] == list(range(6))
