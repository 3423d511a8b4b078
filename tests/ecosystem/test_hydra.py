"""A Hydra app that is killed resumes, though each start has another output folder and time in its config."""

import sys
import warnings
from pathlib import Path

import pytest

from restrike import ResumeWarning, Trainer, seed_everything
from support.kills import with_kills
from support.runs import QUIET, Recorder

hydra = pytest.importorskip("hydra")
CONFIG = """
model: {sizes: [4, "${width}"], note: "???"}
width: 8
out: ${hydra:runtime.output_dir}
tag: ${now:%Y-%m-%d_%H-%M-%S.%f}
"""


class Configured(Recorder):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config, logger=False)


def app(folder):
    def train(config):
        seed_everything(0)
        Trainer(**QUIET, logger=False, max_epochs=2, default_root_dir=folder).fit(
            model := Configured(config), ckpt_path="auto"
        )
        weights.extend(one.tolist() for one in model.parameters())

    weights, sys.argv = [], ["app.py", "width=9"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hydra.main(str(Path.cwd()), "config", version_base="1.3")(train)()
    return weights, [str(one.message) for one in caught if one.category is ResumeWarning]


def test_an_app_resumes_without_trusting_the_file():
    Path("config.yaml").write_text(CONFIG)
    (unbroken, said), _ = with_kills(lambda: app("unbroken"), most=1)
    assert unbroken and not said
    (resumed, (said,)), kills = with_kills(lambda: app("killed"), after_steps=8, most=2)
    assert (resumed, kills) == (unbroken, 1) and "hparams.tag was" in said
