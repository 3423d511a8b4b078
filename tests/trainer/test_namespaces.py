import os
import subprocess
import sys

import pytest

pytest.importorskip("lightning")

FIT = """
import torch, restrike
from {namespace}.demos.boring_classes import BoringModel
from {namespace}.callbacks import ModelCheckpoint
from {namespace} import LightningDataModule, LightningModule
from restrike.data import PipelineDataModule
flags = dict(accelerator="cpu", logger=False, enable_progress_bar=False)
restrike.Trainer(max_steps=3, callbacks=[ModelCheckpoint(".", "a")], **flags).fit(BoringModel())
trainer = restrike.Trainer(max_steps=5, **flags)
trainer.fit(BoringModel(), ckpt_path="a.ckpt")
same_module = restrike.LightningModule is LightningModule
print(trainer.global_step, same_module, issubclass(PipelineDataModule, LightningDataModule))
"""


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_the_unified_namespace_is_used_when_the_user_imported_it():
    done = python("import lightning.pytorch" + FIT.format(namespace="lightning.pytorch"))
    assert done.stdout.splitlines()[-1:] == ["5 True True"], done.stderr


@pytest.mark.slow
def test_the_variable_overrides():
    code = "import pytorch_lightning" + FIT.format(namespace="lightning.pytorch")
    done = python(code, RESTRIKE_LIGHTNING="lightning.pytorch")
    assert done.stdout.splitlines()[-1:] == ["5 True True"], done.stderr


def test_objects_of_the_other_namespace_say_what_to_set():
    from lightning.pytorch.callbacks import Timer
    from lightning.pytorch.demos.boring_classes import BoringModel

    from restrike import Trainer

    with pytest.raises(
        TypeError, match=r"BoringModel is built on `lightning\.pytorch`.*RESTRIKE_LIGHTNING=lightning\.pytorch"
    ):
        Trainer(accelerator="cpu").fit(BoringModel())
    with pytest.raises(TypeError, match="Timer is built on"):
        Trainer(callbacks=[Timer()])
