"""Each public name has an entry in the API reference, whose docstring gives its arguments and an example that runs."""

import ast
import doctest
import enum
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import textwrap
import warnings
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from released.interface import PACKAGES, is_ours

import restrike
from restrike.data import Pipeline, readers
from restrike.state.component import Component

pytest.importorskip("jax", reason="needs the jax extra")
pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")

ROOT = Path(__file__).resolve().parents[1]
ENTRIES = re.findall(r"(?m)^::: (\S+)", "".join(page.read_text() for page in ROOT.glob("docs/api/*.md")))
# Their examples need a GPU or a script of the reader's, so they are only parsed.
NOT_RUN = {"restrike.plugins.GPUPlugin", "restrike.testing.check_resume"}


def public_names():
    """What the packages export, and whatever else the manual tells its reader to import."""
    names = {f"{package}.{name}" for package in PACKAGES for name in importlib.import_module(package).__all__}
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for module, imported in re.findall(r"(?m)^from (restrike\S*) import ([\w, ]+)", page.read_text("utf-8")):
            names.update(f"{module}.{name.strip()}" for name in imported.split(",") if name.strip())
    names.update(entry for entry in ENTRIES if entry not in PACKAGES)
    return sorted(name for name in names if is_ours(pkgutil.resolve_name(name)))


NAMES = public_names()


def has_entry(name):
    package, _, last = name.rpartition(".")
    return name in ENTRIES or (package in ENTRIES and last in importlib.import_module(package).__all__)


def undescribed_arguments(thing):
    """A class that inherits another library's constructor has no arguments of ours."""
    if inspect.isclass(thing) and (issubclass(thing, enum.Enum) or not is_ours(thing.__init__)):
        return []
    section = re.search(r"(?m)^Args:\n((?: .*\n?)+)", inspect.cleandoc(thing.__doc__ or ""))
    described = re.findall(r"(?m)^    \**(\w+):", section[1]) if section else []
    parameters = inspect.signature(thing).parameters
    if thing is restrike.Trainer:  # its signature also has Lightning's
        parameters = parameters.keys() - inspect.signature(restrike.Trainer.__base__).parameters.keys()
    return [name for name in parameters if name not in described]


def example(thing):
    """The `>>>` lines of a docstring, or else its indented blocks that are not a section such as `Args:`."""
    text = textwrap.dedent((thing.__doc__ or "").partition("\n")[2])
    if lines := doctest.DocTestParser().get_examples(text):
        return "".join(line.source for line in lines)
    return textwrap.dedent("".join(re.findall(r"(?m)(?:\A\n|^\n)((?:    .*\n|\n(?=    ))+)", text + "\n")))


def test_every_public_name_has_an_entry():
    assert "restrike.Trainer" in NAMES and "restrike.data.ops.Decode" in NAMES
    assert [name for name in NAMES if not has_entry(name)] == [], "Add `::: name` to a page in docs/api."


def test_every_argument_is_described():
    missing = {name: undescribed_arguments(pkgutil.resolve_name(name)) for name in NAMES}
    assert {name: arguments for name, arguments in missing.items() if arguments} == {}


def test_an_undocumented_name_is_noticed():
    def shuffle(rows, seed):
        """Shuffles.

        Args:
            rows: What to shuffle,
                in place.
        """

    assert not has_entry("restrike.shuffle") and not has_entry("restrike.data.shuffle")
    assert undescribed_arguments(shuffle) == ["seed"] and not example(shuffle)


class Model(restrike.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Temperature(Component):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.fixture
def given(monkeypatch):
    """The public names, and stand-ins for what an example takes to be the reader's own."""
    monkeypatch.setattr("restrike.data.sources.protocol._SOURCES", dict(restrike.data.sources.protocol._SOURCES))
    for number in range(4):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"photos/{number % 2}/{number}.jpg", np.full((24, 32, 3), 128, np.uint8))
    numbers = Pipeline(readers.arrays(x=np.ones(8, np.float32), y=np.ones(8, np.float32)), batch_size=4)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    names = {name.rpartition(".")[2]: pkgutil.resolve_name(name) for name in NAMES}
    names |= {"restrike": restrike, "readers": readers, "ops": restrike.data.ops, "np": np, "torch": torch}
    names |= {"warnings": warnings, "DataLoader": torch.utils.data.DataLoader, "jax": sys.modules["jax"]}
    names |= {"ModelCheckpoint": restrike.compat.lightning.pl.callbacks.ModelCheckpoint, "Block": torch.nn.Linear}
    names |= {"model": Model(), "data": restrike.data.PipelineDataModule(train=numbers), "pipeline": numbers}
    names |= {"trainer": restrike.Trainer(max_epochs=1, **quiet), "Temperature": Temperature}
    return names | {"forecaster": Mock(), "table": None, "optax": pytest.importorskip("optax")}


@pytest.mark.parametrize("name", NAMES)
def test_the_example_runs(name, given):
    thing = pkgutil.resolve_name(name)
    code = example(thing)
    assert ast.parse(code).body, "The docstring has no example."
    if "pipeline_def" in code:
        dali = pytest.importorskip("nvidia.dali", reason="needs the dali extra")
        given |= {"pipeline_def": dali.pipeline_def, "fn": dali.fn}
    if name not in NOT_RUN:
        exec(code, {**vars(inspect.getmodule(thing)), **given})


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("mkdocs"), reason="needs the dev extra")
def test_the_built_site_has_every_name_and_loads_nothing_from_elsewhere(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path], cwd=ROOT, check=True)
    pages = "".join(page.read_text(encoding="utf-8") for page in tmp_path.rglob("*.html"))
    assert [name for name in NAMES if f'id="{name}"' not in pages] == []
    assert re.findall(r'<(?:link|script|img)\b[^>]*"(?:https?:)?//[^>]*', pages) == []
