"""Each run of a script is a process of its own, so these are few, and as short as they can be."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from restrike.cli import main
from restrike.testing import ResumeDiverged, check_resume

MODEL = """
import torch
from {namespace} import LightningModule

STEPS = 0

class Model(LightningModule):
    def __init__(self, counting: int = -1):
        super().__init__()
        self.net, self.counting = torch.nn.Linear(1, 1), counting

    def training_step(self, batch):
        global STEPS
        STEPS += self.global_rank == self.counting
        self.log("steps", float(STEPS))
        return self.net(batch).square().mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(64, 1), batch_size=2, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
"""
SCRIPT = """
import argparse
from model import Model
from restrike import Trainer, seed_everything

BARE = dict(logger=False, enable_checkpointing=False, enable_model_summary=False)
parser = argparse.ArgumentParser()
parser.add_argument("--devices", type=int)
seed_everything(0)
try:
    Trainer(accelerator="cpu", devices=parser.parse_args().devices, **BARE).fit(Model(counting=1))
finally:
    open("the-rest-ran", "w").close()
"""


def write(**files):
    for name, text in files.items():
        Path(name.replace("_", ".")).write_text(text)


@pytest.mark.slow
def test_a_global_is_named_on_the_rank_that_loses_it(capsys):
    namespace = "lightning.pytorch" if find_spec("lightning") else "pytorch_lightning"  # the script's own choice
    write(model_py=MODEL.format(namespace=namespace), train_py=SCRIPT)
    assert main(["check-resume", "--epochs=1", "train.py", "--devices", "2"]) == 1
    report = capsys.readouterr().out
    assert "train.py diverges on rank 1" in report and "model.py:STEPS was 2, and after the resume it is 0" in report
    assert {path.name for path in Path().iterdir()} <= {"model.py", "train.py", "__pycache__"}


@pytest.mark.slow
def test_ranks_go_through_the_longer_runs_and_a_restart(capsys):
    script = """
from model import Model
from restrike import Trainer, seed_everything

seed_everything(0)
Trainer(accelerator="cpu", devices=2, max_epochs=3, enable_model_summary=False).fit(Model(), ckpt_path="auto")
"""
    write(model_py=MODEL.format(namespace="restrike"), train_py=script)
    assert main(["check-resume", "--epochs=1", "--steps=6", "train.py"]) == 0
    report = capsys.readouterr().out
    assert all(text in report for text in ("on 2 ranks", "whole epochs: 6 batches", "which found its checkpoint"))
    assert {path.name for path in Path().iterdir()} <= {"model.py", "train.py", "__pycache__"}


@pytest.mark.slow
def test_a_config_passes_once_a_flag_has_cured_it(capsys):
    config, more = (
        "model: {class_path: model.Model, init_args: {counting: 0}}",
        "trainer: {accelerator: cpu, logger: false}",
    )
    write(model_py=MODEL.format(namespace="restrike"), run_yaml=config, more_yaml=more)
    assert (
        main(["check-resume", "--epochs=1", "--steps=0", "-c", "run.yaml", "-c", "more.yaml", "--model.counting", "-1"])
        == 0
    )
    assert capsys.readouterr().out.startswith("OK: run.yaml resumes bit for bit.")


@pytest.mark.slow
def test_a_lightning_cli_script_passes_and_keeps_its_config():
    script = """
from pytorch_lightning.cli import LightningCLI
from model import Model
from restrike import Trainer

LightningCLI(Model, trainer_class=Trainer, args=["fit", "--trainer.accelerator=cpu", "--trainer.logger=false"])
"""
    write(model_py=MODEL.format(namespace="restrike"), train_py=script, config_yaml="mine")
    assert main(["check-resume", "--epochs=1", "--steps=0", "train.py"]) == 0
    assert Path("config.yaml").read_text() == "mine"


def test_a_module_is_run_as_python_runs_it(capsys):
    Path("project").mkdir()
    script = "import sys\nfrom . import NAME\nsys.exit(f'{NAME} {__name__} {sys.argv[1:]}')"
    write(**{"project/train_py": script})
    Path("project/__init__.py").write_text("NAME = 'mine'")
    assert main(["check-resume", "--epochs=1", "-m", "project.train", "--epochs", "3", "--", "-c"]) == 2
    assert "mine __main__ ['--epochs', '3', '--', '-c']" in capsys.readouterr().err


def test_the_order_of_a_set_differs_between_processes_and_is_named():
    if os.environ.get("PYTHONHASHSEED", "random") != "random":
        pytest.skip("PYTHONHASHSEED fixes the order")
    script = """
from model import Model
from restrike import Trainer, seed_everything

seed_everything(0)
model = Model()
model.classes = list(set("abcdefghijklmnop"))
model.on_before_batch_transfer = lambda batch, _: batch + sum(i**3 * ord(c) for i, c in enumerate(model.classes))
Trainer(accelerator="cpu", barebones=True).fit(model)
"""
    write(model_py=MODEL.format(namespace="restrike"), train_py=script)
    with pytest.raises(ResumeDiverged, match="the order of a set") as caught:
        check_resume(Path("train.py"), epochs=1)
    assert (caught.value.report.verdict, caught.value.report.causes) == ("unrepeatable", ["Model.classes"])


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("import shutil; shutil.rmtree('runs')", r"about to overwrite or delete \S+last.ckpt"),
        ("open('runs/last.ckpt', 'wb')", r"about to overwrite or delete \S+last.ckpt"),
        ("import torch; torch.save({}, 'runs/last.ckpt')", r"about to overwrite or delete \S+last.ckpt"),
        ("open('a.log', 'a'); open('b.log', 'w')", r"about to overwrite or delete \S+b.log"),
        ("import argparse; argparse.ArgumentParser().parse_args()", "(?s)exit.*unrecognized arguments: --fast"),
        ("import os; print('out of \\x1b memory', flush=True); os._exit(9)", r"(?s)status 9.*out of \\x1b memory"),
    ],
)
def test_a_script_that_cannot_be_checked_says_why_and_loses_nothing(script, message, capsys):
    Path("runs").mkdir()
    write(**{"train_py": script, "runs/last_ckpt": "real"}, a_log="real", b_log="real")
    assert main(["check-resume", "train.py", "--fast"]) == 2
    assert re.search(message, capsys.readouterr().err) and Path("runs/last.ckpt").read_text() == "real"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Nothing to check"),
        (["gone.py"], "no file 'gone.py'"),
        (["--config", "a.txt"], ".yaml or .yml"),
        (["-x", "a"], "-x is no option"),
        (["-m"], "-m takes the name of a module"),
        (["-m", "a/b.py"], "-m takes the name of a module"),
        (["-m", "gone.train"], "No module named 'gone'"),
        (["-c", "a.yaml", "-m", "a"], "Pass one of them"),
    ],
)
def test_bad_command_lines_are_explained(words, message, capsys):
    assert main(["check-resume", *words]) == 2
    assert message in capsys.readouterr().err


def test_the_docs_example_gives_the_report_that_is_shown():
    page = (Path(__file__).parents[2] / "docs" / "checking.md").read_text(encoding="utf-8")
    code, shown = (re.search(f"```{kind}\n(.*?)\n```", page, re.DOTALL)[1] for kind in ("python", "text"))
    exec(code, names := {"__name__": "docs"})
    with pytest.raises(ResumeDiverged, match=re.escape(shown).replace(re.escape("..."), r"\S+")):
        names["test_it_resumes"]()
