"""`restrike.install` makes code that builds Lightning's Trainer build ours."""

import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
from pytorch_lightning import Trainer as HeldByALibrary

import restrike
from support.runs import BARE, QUIET, Recorder, scramble


class LibraryTrainer(pl.Trainer):
    def __init__(self, note, **flags):
        super().__init__(**flags)
        self.note = note

    def fit(self, model):
        super().fit(model)
        self.note += ", fitted"


def library_fit(**flags):
    model = Recorder()
    HeldByALibrary(**BARE, **flags, callbacks=None).fit(model, ckpt_path=None)
    return model


def test_a_library_that_knows_nothing_of_it_resumes_exactly():
    restrike.seed_everything(1)
    with restrike.install():
        unbroken = library_fit(max_epochs=2)
    saver = pl.callbacks.ModelCheckpoint("run", every_n_train_steps=3)
    with restrike.install(resume_from_checkpoint="auto", callbacks=[saver]):
        restrike.seed_everything(1)
        library_fit(max_steps=4)
        scramble()
        resumed = library_fit(max_epochs=2)
    assert resumed.trace[0][3] == 3 and resumed.trace == unbroken.trace[-len(resumed.trace) :]
    assert saver.best_model_path == "" and resumed.trainer.checkpoint_callback.best_model_path.endswith("step=9.ckpt")


def test_it_is_undone_and_the_callers_arguments_win():
    before, finders = vars(pl.Trainer)["__init__"], list(sys.meta_path)
    outer = restrike.install(max_epochs=3, max_steps=7)
    try:
        assert inspect.signature(pl.Trainer.__init__) == inspect.signature(before)
        with restrike.install(max_epochs=4):
            assert pl.Trainer(**BARE).max_epochs == 4
        trainer = pl.Trainer(**BARE, max_steps=5, max_epochs=None)
        assert (type(trainer), trainer.max_epochs, trainer.max_steps) == (restrike.Trainer, 3, 5)
        assert restrike.Trainer(**BARE).max_epochs is None
    finally:
        restrike.uninstall()
    outer.uninstall()
    assert (type(pl.Trainer(**BARE)), vars(pl.Trainer)["__init__"], sys.meta_path) == (pl.Trainer, before, finders)
    trainer.fit(Recorder())
    assert trainer.global_step == 5


def test_a_librarys_subclass_keeps_its_methods():
    with restrike.install(resume_from_checkpoint="auto"):
        for steps in (5, 7):
            trainer = pickle.loads(pickle.dumps(LibraryTrainer("made", **QUIET, logger=False, max_steps=steps)))
            trainer.fit(model := Recorder())
    assert isinstance(trainer, LibraryTrainer) and trainer.note == "made, fitted"
    assert [entry[3] for entry in model.trace if entry[0] == "train"] == [5, 6]


def test_an_unknown_default_is_named():
    with restrike.install(resume="auto"), pytest.raises(TypeError, match="resume"):
        pl.Trainer(**BARE)


@pytest.mark.slow
@pytest.mark.parametrize("namespace", ["pytorch_lightning", "lightning.pytorch"])
def test_lightning_may_be_imported_afterwards(namespace):
    pytest.importorskip(namespace)
    Path("script.py").write_text(
        "import sys, restrike\n"
        "restrike.install(max_epochs=3)\n"
        "assert 'torch' not in sys.modules\n"
        f"from {namespace} import Trainer\n"
        "trainer = Trainer(logger=False)\n"
        "assert type(trainer) is restrike.Trainer and isinstance(trainer, Trainer) and trainer.max_epochs == 3\n"
    )
    os.environ.pop("RESTRIKE_LIGHTNING", None)
    subprocess.run([sys.executable, "script.py"], check=True)
