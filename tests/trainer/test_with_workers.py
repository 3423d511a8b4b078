"""The Trainer on a pipeline that has worker processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from restrike import Trainer, seed_everything
from restrike.cli import main
from restrike.data import Pipeline, readers
from support import loaders
from support.ranks import ddp, on_ranks
from support.runs import BARE, Recorder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")

# It has a lambda and no main guard. Its arguments are the workers, and what goes wrong.
SCRIPT = """
import os, signal, sys, threading, numpy as np, torch
from pytorch_lightning.callbacks import OnExceptionCheckpoint
from restrike import LightningModule, Trainer, seed_everything
from restrike.data import Pipeline, readers

workers, trouble = int(sys.argv[1]), sys.argv[2]

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        if self.global_step == 5 and trouble == "signal":
            os.killpg(0, signal.SIGTERM)
        if self.global_step == 13 and trouble == "dead worker":
            (keeper,) = (thread for thread in threading.enumerate() if thread.name == "restrike-workers")
            os.kill(keeper.workers[0].process.pid, signal.SIGKILL)
        return (self.net(batch["x"].float()) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

seed_everything(0)
steps = [lambda sample, rng: {"x": sample["x"] + rng.random()}]
data = Pipeline(readers.arrays(x=np.arange(16.0)[:, None]), steps, batch_size=2, shuffle=True, num_workers=workers)
model = Model()
saves = [OnExceptionCheckpoint(".", "error")] if trouble == "dead worker" else []
trainer = Trainer(max_epochs=3, callbacks=saves, logger=False, enable_progress_bar=False, enable_model_summary=False)
trainer.fit(model, data, ckpt_path="error.ckpt" if os.path.exists("error.ckpt") else "auto")
print(model.net.weight.item(), trainer.global_step)
"""
CONFIGURED = """
from restrike import LightningModule

PIDS = set()

class Model(LightningModule):
    def validation_step(self, batch):
        PIDS.update(batch["pid"].tolist())
"""
CONFIG = """
model: configured.Model
data:
  class_path: PipelineDataModule
  init_args:
    val:
      reader: {class_path: restrike.data.readers.arrays, dict_kwargs: {x: [1, 2, 3]}}
      ops: [noting.pid]
      batch_size: 2
      num_workers: 1
trainer: {logger: false}
"""


def script(folder, *arguments):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "train.py").write_text(SCRIPT)
    command = [sys.executable, "train.py", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200, start_new_session=True)


def trace(ranks, num_workers):
    seed_everything(0)
    model, arrays = Recorder(), readers.arrays(x=loaders.X, y=loaders.Y)

    def note_pid(sample, rng):
        Path(f"loaded-by-{os.getpid()}").touch()
        return {**sample, "x": sample["x"] + rng.random(dtype="float32")}

    pipeline = Pipeline(arrays, [note_pid], batch_size=4, shuffle=True, num_workers=num_workers)
    Trainer(max_epochs=2, limit_val_batches=0, **BARE, **ddp(ranks)).fit(model, pipeline)
    pids = {int(path.name.rpartition("-")[2]) for path in Path().glob("loaded-by-*")}
    return model.trace, os.getpid() in pids, pids


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_fit_is_the_same_with_workers_and_none_outlives_it(ranks):
    def on_each(num_workers):
        return [trace(1, num_workers)] if ranks == 1 else on_ranks(ranks, lambda: trace(ranks, num_workers))

    with_workers = on_each(1)
    pids = set().union(*(pids for _, _, pids in with_workers))
    assert len(pids) == ranks and not any(Path(f"/proc/{pid}").exists() for pid in pids)
    assert not any(loaded_itself for _, loaded_itself, _ in with_workers)
    assert [one[0] for one in with_workers] == [one[0] for one in on_each(0)]


@pytest.mark.slow
def test_a_signal_to_the_job_or_a_dead_worker_saves_and_the_run_goes_on_as_if_unbroken():
    expected = script("unbroken", 0, "none").stdout
    assert expected.endswith(" 24\n")
    assert script("broken", 2, "signal").returncode == 128 + signal.SIGTERM
    second = script("broken", 1, "dead worker").stderr
    assert "was killed by SIGKILL" in second and "Self-check" in second and "ResumeWarning" not in second, second
    last = script("broken", 1, "none")
    assert last.stdout == expected and "error.ckpt" in last.stderr, last.stderr


def test_a_config_sets_num_workers(monkeypatch):
    monkeypatch.delitem(sys.modules, "configured", raising=False)
    Path("configured.py").write_text(CONFIGURED)
    Path("noting.py").write_text("import os\ndef pid(sample, rng):\n    return {**sample, 'pid': os.getpid()}\n")
    Path("run.yaml").write_text(CONFIG)
    assert main(["validate", "-c", "run.yaml"]) == 0
    assert len(sys.modules["configured"].PIDS - {os.getpid()}) == 1


@pytest.mark.slow
def test_check_resume_passes_a_script_with_workers(capsys):
    Path("train.py").write_text(SCRIPT)
    assert main(["check-resume", "train.py", "1", "none"]) == 0, capsys.readouterr()
