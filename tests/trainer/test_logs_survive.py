import copy
import io
import runpy
import shutil
import sys
import uuid
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.loggers.csv_logs import ExperimentWriter

from restrike import LightningModule, ResumeWarning, Trainer, seed_everything
from support import sweeps
from support.logs import history
from support.runs import QUIET, Recorder, TraceLogger

pytestmark = pytest.mark.filterwarnings("ignore:(Checkpoint directory|The dirpath has changed|Experiment logs)")


class Crashing(Recorder):
    def __init__(self, at):
        super().__init__()
        self.at = at

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.at:
            raise MemoryError


def fit(logger, crash_at=None, ckpt_path="auto"):
    seed_everything(0)
    callbacks = [ModelCheckpoint(filename="{step}", every_n_train_steps=3, save_top_k=-1), LearningRateMonitor()]
    trainer = Trainer(logger=logger, callbacks=callbacks, max_epochs=3, log_every_n_steps=1, **QUIET)
    try:
        trainer.fit(Crashing(crash_at), ckpt_path=ckpt_path)
    except MemoryError:
        assert crash_at is not None
    return Path(logger.log_dir)


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
@pytest.mark.parametrize("version", [None, "fixed"])
def test_two_crashes_leave_the_unbroken_log(kind, version, tmp_path):
    expected = history(fit(kind(tmp_path / "unbroken")))
    assert [int(step) for step, _ in expected["loss_step"]] == list(range(15))
    folders = [fit(kind(tmp_path / "broken", version=version), crash_at) for crash_at in (4, 11, None)]
    assert len(set(folders)) == 1 and history(folders[0]) == expected
    assert any((folders[0] / "superseded").iterdir())


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])
def test_a_new_version_gets_a_copy_of_the_history_and_the_old_one_stays(kind, tmp_path):
    first = fit(kind(tmp_path))
    expected = history(first)
    second = fit(kind(tmp_path), ckpt_path=first / "checkpoints" / "step=6.ckpt")
    assert second != first and history(second) == expected == history(first)


def test_a_moved_folder_and_a_torn_last_row(tmp_path):
    expected = history(fit(CSVLogger(tmp_path / "unbroken")))
    with open(fit(CSVLogger(tmp_path / "before"), crash_at=8) / "metrics.csv", "a") as file:
        file.write("0.12,,3")
    shutil.move(tmp_path / "before", tmp_path / "after")
    assert history(fit(CSVLogger(tmp_path / "after"))) == expected


class Widening(LightningModule):
    """Each second step logs a new column."""

    def __init__(self, notes="more than a write buffer holds " * 300):
        super().__init__()
        self.save_hyperparameters()
        self.weight, self.began = torch.nn.Parameter(torch.ones(1)), None

    def on_train_start(self):
        self.began = self.global_step

    def training_step(self, batch):
        self.log(f"column{self.global_step // 2}", self.weight.detach())
        return self.weight.square().sum()

    def validation_step(self, batch):
        self.log("score", self.weight.detach(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(5))

    def val_dataloader(self):
        return torch.utils.data.DataLoader(range(1))


def widening_trainer(logger, *callbacks, **flags):
    saver = ModelCheckpoint(filename="{step}", every_n_train_steps=2)
    return Trainer(logger=logger, callbacks=[saver, *callbacks], max_epochs=1, log_every_n_steps=1, **QUIET, **flags)


def widen(logger, *callbacks, **flags):
    """The step at which it began."""
    widening_trainer(logger, *callbacks, **flags).fit(module := Widening(), ckpt_path="auto")
    return module.began


@contextmanager
def states_of(folder):
    """Each content that the folder's log files have after any file operation, which is what a kill would leave."""
    states = {}

    def on_call(frame, event, function):
        if event == "c_return" and function.__name__ in ("open", "write", "flush", "close", "replace", "remove"):
            if isinstance(function.__self__, str | bytes | list | set | io.StringIO | io.BytesIO):
                return
            files = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
            logs = tuple(sorted((path, content) for path, content in files.items() if "checkpoints" not in path.parts))
            states.setdefault(logs, files)

    sys.setprofile(on_call)
    try:
        yield states
    finally:
        sys.setprofile(None)


class OwnWriter(CSVLogger):
    @property
    def experiment(self):
        if self._experiment is None:
            self._experiment = type("Writer", (ExperimentWriter,), {"_check_log_dir_exists": lambda _: None})(
                self.log_dir
            )
        return self._experiment


@pytest.mark.parametrize("kind", [CSVLogger, sweeps.slow(OwnWriter)])
def test_a_kill_at_any_moment_of_a_fit_or_a_resume_loses_nothing(kind, tmp_path):
    def files(root):
        folder = root / "lightning_logs" / "fixed"
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    widen(CSVLogger(tmp_path / "unbroken", version="fixed"))
    expected, root = files(tmp_path / "unbroken"), tmp_path / "run"
    crash = LambdaCallback(on_train_batch_start=lambda trainer, *_: 1 / (trainer.global_step - 3))
    with states_of(root) as states:
        with pytest.raises(ZeroDivisionError):
            widen(kind(root, version="fixed"), crash)
        widen(kind(root, version="fixed"))
    saved = [state for state in states.values() if any(path.suffix == ".ckpt" for path in state)]
    assert len(saved) > 8
    for state in states.values():
        assert state.get(Path("lightning_logs/fixed/hparams.yaml")) in (None, expected["hparams.yaml"])
    for state in saved:
        assert state[Path("lightning_logs/fixed/metrics.csv")].count(b"\n") >= 2
    for state in sweeps.sample(saved, 8):
        shutil.rmtree(root)
        for path, content in state.items():
            if "claim" not in path.name:  # this process, which made it, is alive
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).write_bytes(content)
        assert widen(kind(root, version="fixed")) > 0 and files(root) == expected


def test_tensorboards_hparams_file_is_whole_or_absent(tmp_path):
    with states_of(tmp_path) as states:
        widen(logger := TensorBoardLogger(tmp_path), max_steps=1)
    whole = Path(logger.log_dir, "hparams.yaml").read_bytes()
    contents = {content for state in states.values() for path, content in state.items() if path.name == "hparams.yaml"}
    assert contents == {whole} and b"write buffer" in whole


def test_a_log_that_has_lost_rows_is_named(tmp_path):
    widen(CSVLogger(tmp_path, version="fixed"), max_steps=4)
    (logger := CSVLogger(tmp_path, version="fixed")).log_hyperparams({})
    with pytest.warns(ResumeWarning, match=r"metrics\.csv has lost part .* before the Trainer"):
        assert widen(logger) == 4


@pytest.mark.parametrize("dirpath", [None, "saved"])
def test_a_logger_that_is_used_before_fit_keeps_the_history_only_for_a_resume(dirpath, tmp_path):
    def start(version, ckpt_path, steps):
        saver, logger = ModelCheckpoint(dirpath and f"{dirpath}/{version}"), CSVLogger(tmp_path, version=version)
        trainer = Trainer(logger=logger, callbacks=[saver], max_steps=steps, log_every_n_steps=1, **QUIET)
        logger.log_hyperparams({"early": True})
        trainer.validate(module := Widening(), verbose=False)
        trainer.fit(module, ckpt_path=ckpt_path)
        return Path(logger.log_dir, "metrics.csv").read_text()

    start("broken", "auto", 5)
    assert start("broken", "auto", 10) == start("unbroken", "auto", 10)
    assert start("broken", None, 1) == start("short", None, 1)


def test_a_torn_row_is_set_aside_though_nothing_is_left_to_train(tmp_path):
    widen(CSVLogger(tmp_path), max_steps=2)
    with open(tmp_path / "lightning_logs/version_0/metrics.csv", "a") as file:
        file.write("0.12,,3")
    logger = CSVLogger(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert widen(logger, max_steps=1) is None
    logger.log_metrics({"new": 1}, step=99)
    logger.save()
    assert history(Path(logger.log_dir))["new"] == [("99", "1")]


@pytest.mark.filterwarnings("ignore:Be aware")
def test_an_evaluation_beside_a_live_job_adds_to_its_log(tmp_path):
    def evaluate(trainer, module, *_):
        if trainer.global_step == 3:
            other = Trainer(logger=CSVLogger(tmp_path, version="live", prefix="a"), **QUIET)
            other.validate(Widening(), ckpt_path="auto", verbose=False)

    widen(CSVLogger(tmp_path, version="alone"))
    widen(CSVLogger(tmp_path, version="live"), LambdaCallback(on_train_batch_start=evaluate))
    alone, live = (history(tmp_path / "lightning_logs" / version) for version in ("alone", "live"))
    assert len(live["a-score"]) == 1 and all(live[name] == alone[name] for name in alone if name != "step")


def test_a_copy_of_a_used_logger_writes_its_own_rows(tmp_path):
    widen(logger := CSVLogger(tmp_path), max_steps=1)
    (other := copy.deepcopy(logger)).log_metrics({"new": 1}, step=7)
    other.save()
    assert history(Path(logger.log_dir))["new"] == [("7", "1")]


def test_a_validation_before_fit_does_not_hide_the_earlier_version(tmp_path):
    for steps, began in ((2, 0), (4, 2), (5, 4)):
        trainer = widening_trainer(logger := CSVLogger(tmp_path), max_steps=steps)
        trainer.validate(module := Widening(), verbose=False)
        trainer.fit(module, ckpt_path="auto")
        assert module.began == began
    assert [step for step, _ in history(Path(logger.log_dir))["column0"]] == list("01234")


def test_the_kill_benchmark_says_which_of_weights_and_logs_differs(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    differences = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/kill_anywhere.py"))["differences"]
    whole, short = {"metrics.csv": ["step", "0", "1"]}, {"metrics.csv": ["step", "1"]}
    assert differences(("a", whole), ("a", whole)) == ""
    assert differences(("b", whole), ("a", whole)) == "The weights differ. The logs are equal."
    assert differences(("a", short), ("a", whole)) == (
        "The weights are equal. The logs differ: metrics.csv has 2 lines for 3, and line 2 is '1' for '0'."
    )


def unknown(name, version):
    return type("Unknown", (TraceLogger,), {"name": name, "version": version})([])


def late(name, version):
    """As LitLogger, it has no version until its experiment is opened."""
    logger = unknown(name, None)
    type(logger).experiment = property(lambda self: setattr(self, "version", version))
    return logger


@pytest.mark.parametrize(
    "make",
    [
        lambda start: unknown("service", uuid.uuid4().hex),
        lambda start: unknown("service", ["calm-owl", "brave-fox"][start]),
        lambda start: unknown("service", 4100 + 77 * start),
        lambda start: unknown(f"run-{uuid.uuid4()}", 0),
        lambda start: late(["calm-owl", "brave-fox"][start], f"2026-01-05T10-0{start}-00.123+00-00"),
        lambda start: type("Own", (CSVLogger,), {"version": ["calm-owl", "brave-fox"][start]})("."),
        lambda start: CSVLogger(".", version=f"2026-01-05_10-0{start}-00"),
        lambda start: CSVLogger(".", name=f"resnet_176760000{start}"),
    ],
    ids=["random id", "words", "process id", "random name", "both, late", "subclass", "time as id", "time in name"],
)
def test_any_logger_with_a_new_id_at_each_start_is_warned_of(make):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        widen(make(0), max_steps=2)
    with pytest.warns(ResumeWarning, match="the job will never resume"):
        assert widen(make(1), max_steps=1) == 0


@pytest.mark.filterwarnings("error::restrike.ResumeWarning")
def test_fixed_ids_are_found_and_not_warned_of():
    makers = [lambda: unknown("none", None), lambda: unknown("fixed", "a"), lambda: late("late", "b")]
    makers += [lambda name=name: CSVLogger(".", version=name) for name in ("fold_1", "fold_2", "resnet18", "resnet50")]
    assert [widen(make(), max_steps=steps) for steps in (2, 3) for make in makers] == [0] * 7 + [2] * 7
