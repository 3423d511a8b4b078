import json
import os
import runpy
import sys
import warnings
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml

from support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
MODELS = """
import os
import numpy as np
import torch
import pytorch_lightning as pl
from torch.utils.data import DataLoader, random_split


class Net(pl.LightningModule):
    def __init__(self, width: int = 3, note=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Dropout(0.2), torch.nn.Linear(width, 1))

    def training_step(self, batch):
        if os.environ.get("FAIL_AT") == str(self.global_step):
            raise KeyError("planted")
        return self.net(batch["x"]).square().mean()

    def test_step(self, batch):
        self.log("note", float(self.hparams.note), batch_size=1)

    def predict_step(self, batch, batch_idx, dataloader_idx):
        return batch["x"][:, 1].tolist()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


class Scored(Net):
    def train_dataloader(self):
        return DataLoader(Rows(5))

    def val_dataloader(self):
        return DataLoader(READY)

    def validation_step(self, batch):
        self.log("weights", self.net[0].weight.sum(), batch_size=1)


class Drawn(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.rows = random_split([{"x": x} for x in torch.randn(12, 2)], [10, 2])[0]

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=2, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.rows, batch_size=10)


class Rows:
    def __init__(self, count):
        self.x = np.arange(2 * count, dtype=np.float32).reshape(count, 2)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index]}


READY = Rows(2)


def negate(sample, rng):
    return {"x": -sample["x"]}
"""
CONFIG = """
model: models.Net
data: models.Drawn
verbose: true
output: for-predict-only.pt
trainer:
  max_epochs: 2
  accelerator: cpu
  enable_progress_bar: false
  enable_model_summary: false
  logger: {class_path: CSVLogger, init_args: {save_dir: logs}}
  callbacks:
    - {class_path: ModelCheckpoint, init_args: {dirpath: saved, every_n_train_steps: 2, save_last: true}}
"""
ROWS = {"class_path": "models.Rows", "init_args": {"count": 6}}


@pytest.fixture(autouse=True)
def project(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "config.yaml").write_text(CONFIG)


def pipelines(**stages):
    Path("data.yaml").write_text(yaml.safe_dump({"data": {"class_path": "PipelineDataModule", "init_args": stages}}))
    return "--config=data.yaml"


def test_the_same_command_starts_and_restarts(restrike, monkeypatch):
    command = ["fit", "-c", "config.yaml", "--ckpt_path", "auto", "--trainer.async_checkpoints", "true"]
    with monkeypatch.context() as patch, pytest.raises(KeyError, match="planted"):
        patch.setenv("FAIL_AT", "7")
        restrike(*command)
    assert json.loads(restrike("inspect", "saved/last.ckpt", "--json").out)["step"] == 6
    del os.environ["PL_GLOBAL_SEED"]  # as in a new process
    assert restrike(*command).status == 0
    assert [str(path) for path in Path("logs").rglob("config*")] == ["logs/lightning_logs/version_0/config.yaml"]
    # The saved settings are a config too.
    unbroken = ["logs/lightning_logs/version_0/config.yaml", "--trainer.callbacks.dirpath=unbroken"]
    assert restrike("fit", *unbroken).status == 0
    assert restrike("diff", "saved/last.ckpt", "unbroken/last.ckpt").out.startswith("The same")


@pytest.mark.parametrize("saver", ["{dirpath: saved, save_last: true}", "{save_last: true}", "{}"])
def test_validate_finds_the_last_checkpoint_or_refuses(restrike, saver):
    config = CONFIG.replace("{dirpath: saved, every_n_train_steps: 2, save_last: true}", saver)
    Path("config.yaml").write_text(config.replace("models.Net\ndata: models.Drawn", "models.Scored"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*there is no last checkpoint")
        refused = restrike("validate", "config.yaml", "--ckpt_path", "last")
    assert refused.status == 2 and "found no checkpoint" in refused.err
    assert restrike("fit", "config.yaml").status == 0
    weights = torch.load(next(Path().rglob("*step=10.ckpt")), weights_only=True)["state_dict"]["net.0.weight"]
    assert str(weights.sum().item()) in restrike("validate", "config.yaml", "--ckpt_path", "last").out


def test_the_users_config_is_never_replaced(restrike):
    assert restrike("fit", "config.yaml", "--trainer.logger=false", "--trainer.max_steps=1").status == 0
    assert Path("config.yaml").read_text() == CONFIG
    assert yaml.safe_load(Path("config-2.yaml").read_text())["trainer"]["max_steps"] == 1


def test_a_checkpoint_gives_weights_but_neither_settings_nor_code(restrike):
    assert restrike("fit", "config.yaml", "--model.note=1", "--trainer.max_steps=2").status == 0
    checkpoint = torch.load("saved/last.ckpt", weights_only=True)
    assert sys.modules["models"].Net.load_from_checkpoint("saved/last.ckpt").hparams.note == 1
    torch.save({**checkpoint, "extra": Fraction(1, 3)}, "unsafe.ckpt")
    command = ["test", "config.yaml", "--model.note=2.5", "--ckpt_path=unsafe.ckpt"]
    refused = restrike(*command)
    assert refused.status == 2 and "unsafe.ckpt holds objects whose loading could run code" in refused.err
    assert "2.5" in restrike(*command, "--weights_only=false").out


@pytest.mark.filterwarnings("ignore:No --ckpt_path")
def test_predictions_from_own_readers_and_ops_go_to_a_new_file(restrike):
    wrapped = {"class_path": "restrike.data.readers.dataset", "init_args": {"dataset": ROWS}}
    several = [{"reader": ROWS, "ops": ["models.negate"], "batch_size": 4}, {"reader": wrapped, "batch_size": 6}]
    several.append({"reader": "models.READY", "batch_size": 2})
    command = ["predict", "--model=models.Net", pipelines(predict=several), "--output=out.pt"]
    assert restrike(*command).status == 0
    assert torch.load("out.pt") == [[[-1, -3, -5, -7], [-9, -11]], [[1, 3, 5, 7, 9, 11]], [[1, 3]]]
    again = restrike(*command)
    assert again.status == 2 and "out.pt exists already" in again.err


def op(name, arguments):
    return f"--data.train.ops=[{{class_path: restrike.data.ops.{name}, init_args: {{{arguments}}}}}]"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config=absent.yaml", "absent.yaml"),
        ("--config=models.py", "models.py is not valid YAML"),
        ("--model=models.py", "models.py is a file. Name a class"),
        ("--output=out.pt", "--output is only for predict"),
        ("--trainer.max_epoch=3", "--trainer.max_epoch=3. Check the spelling"),
        ("--trainer.resume_data=maybe", "trainer.resume_data: the value is of the wrong type. Pass true or false or"),
        ("--model=absent.Net", "model: No module named 'absent'. Install it"),
        ("--data.train.rows=2", "data.train: Option 'rows' is not accepted"),
        ("--data.train.batch_size=0", "error: Pipeline: batch_size=0 is out of range"),
        (op("Resize", "size: 16x16"), "data.train.ops.size: the value is of the wrong type. Pass a list, written as ["),
        (
            op("RandomCrop", "size: [1, 2, 3]"),
            "ops.size: the value is of the wrong type. Pass an integer or a list of 2",
        ),
        (op("RandomCrop", "size: 0"), "error: RandomCrop: size=0 is out of range"),
        (op("Absent", ""), "error: data.train.ops: restrike.data.ops has no op 'Absent'"),
        ("--trainer.accumulate_grad_batches=0", "accumulate_grad_batches=0 is out of range"),
        ("--seed_everything=-1", "seed_everything=-1 is out of range"),
        pytest.param(
            "--trainer.callbacks=[{class_path: Timer, init_args: {duration: {days: 9999999999}}}]",  # an OverflowError
            "error: Timer: ",
            marks=pytest.mark.skipif(pl.__version__ < "2.4", reason="its LightningCLI cannot write a Timer as YAML"),
        ),
        ("--trainer={max_epochs: 1, max_epochs: 2}", "`max_epochs` is set twice in the settings that start with"),
        ("--trainer.ipus=1", "poptorch"),
        ("--ckpt_path=absent.ckpt", "not found: absent.ckpt"),
    ],
)
def test_bad_input_gets_a_short_message(restrike, flag, message):
    outcome = restrike("fit", "--model=models.Net", pipelines(train={"reader": ROWS, "batch_size": 2}), flag)
    error = outcome.err[outcome.err.index("restrike fit: error: ") :]
    assert outcome.status == 2 and message in error and len(error) < 400 and error.count("\n") == 1


@pytest.mark.parametrize("command", [["fit"], ["preview", "-c"]])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {max_epochs: 1}\ntrainer: {min_epochs: 1}", "`trainer` is set twice in bad.yaml, in lines 1 and 2"),
        (
            "trainer:\n  max_epochs: 1\n  'max_epochs': 2",
            "`trainer.max_epochs` is set twice in bad.yaml, in lines 2 and 3",
        ),
        ("trainer.max_epochs: 1\ntrainer: {max_epochs: 2}", "`trainer.max_epochs` is set twice"),
        ("trainer: {callbacks: [Timer, {init_args: {a: 1, a: 2}}]}", "`trainer.callbacks[1].init_args.a` is set twice"),
    ],
)
def test_a_key_that_is_given_twice_is_refused(restrike, command, text, message):
    Path("bad.yaml").write_text(text)
    outcome = restrike(*command, "bad.yaml")
    assert outcome.status == 2 and message in outcome.err


def test_a_file_that_a_config_names_may_override_merged_keys_but_not_repeat_its_own(restrike, capsys):
    Path("config.yaml").write_text("model: models.Net\ndata: models.Drawn\ntrainer: trainer.yaml")
    Path("trainer.yaml").write_text("<<: {max_steps: 5, logger: false}\naccelerator: cpu\nmax_steps: 1\n")
    assert restrike("fit", "config.yaml").status == 0 and Path("checkpoints/epoch=0-step=1.ckpt").exists()
    Path("trainer.yaml").write_text("max_steps: 5\nlogger: false\nmax_steps: 1\n")
    outcome = restrike("fit", "config.yaml")
    assert outcome.status == 2 and "`max_steps` is set twice" in outcome.err and "lines 1 and 3" in outcome.err


def test_an_error_in_the_users_class_keeps_its_traceback(restrike):
    with pytest.raises(RuntimeError) as caught:
        restrike("fit", "--model=models.Net", pipelines(train={"reader": {**ROWS, "init_args": {"count": "six"}}}))
    assert "models.py" in str(caught.getrepr(style="native"))


def test_the_full_help_lists_our_flags(restrike, capsys):
    with pytest.raises(SystemExit, match="0"):
        restrike("fit", "--help-all")
    text = capsys.readouterr().out
    assert all(f"--trainer.{name}" in text for name in ("gpus", "resume_from_checkpoint", "plugins", "max_epochs"))


@pytest.mark.slow
def test_the_installed_command_starts_its_ranks_and_follows_the_models_namespace(restrike):
    # Rank 0 is forked with Lightning imported, which saves seconds. So only rank 1 is free to take the other namespace.
    if find_spec("lightning"):
        other = "if os.environ.get('LOCAL_RANK') == '1': import lightning.pytorch as pl\nelse: import pytorch_lightning"
        Path("models.py").write_text(MODELS.replace("import pytorch_lightning", other))

    def run_the_script():
        del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        sys.argv[1:] = ["fit", "config.yaml", "--trainer.devices=2", "--trainer.strategy=DDPPlugin"]
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(Path(sys.executable).with_name("restrike")), run_name="__main__")
        return ended.value.code

    assert on_ranks(1, run_the_script) == [0]
    facts = json.loads(restrike("inspect", "saved/last.ckpt", "--json").out)
    assert facts["layout"] == {"ranks": 2, "plugin": "DDPPlugin"}
    assert [(one["rank"], one["batches"], one["samples"]) for one in facts["sources"]] == [(0, 3, 10), (1, 3, 10)]
