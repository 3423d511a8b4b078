"""Checkpoint files: whole or absent, checked on load, and found by ckpt_path="auto"."""

import errno
import os
import pickle
import resource
import signal
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

from restrike import ResumeError, ResumeWarning, Trainer, seed_everything
from support.runs import BARE, QUIET, Recorder

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


def fit(saver=None, ckpt_path="auto", model=Recorder, **flags):
    """The trainer, and the step at which it began."""
    seed_everything(0)
    began = []
    callbacks = [LambdaCallback(on_train_start=lambda trainer, _: began.append(trainer.global_step))]
    trainer = Trainer(
        callbacks=[*callbacks, *filter(None, [saver])], **{**QUIET, "logger": False, "max_epochs": 2, **flags}
    )
    trainer.fit(model(), ckpt_path=ckpt_path)
    return trainer, began[0]


def every_step(folder):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)


def damage(path, place=None, length=16):
    content = bytearray(path.read_bytes())
    place = (
        content.index(torch.load(path, weights_only=True)["state_dict"]["net.0.weight"].numpy().tobytes())
        if place is None
        else place
    )
    content[place : place + length] = bytes(byte ^ 0x5A for byte in content[place : place + length])
    path.write_bytes(content)


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    path = tmp_path_factory.mktemp("intact") / "intact.ckpt"
    fit(ckpt_path=None, max_steps=2, enable_checkpointing=False)[0].save_checkpoint(path)
    return path


def test_a_full_disk_names_the_path_and_leaves_the_earlier_file(tmp_path):
    trainer, _ = fit(ckpt_path=None, max_steps=1, enable_checkpointing=False)
    trainer.save_checkpoint(path := tmp_path / "run.ckpt")
    earlier, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) // 2, limits[1]))  # the system then refuses to write more
    try:
        with pytest.raises(OSError, match=r"Could not write .*run\.ckpt.*unchanged") as raised:
            trainer.save_checkpoint(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert raised.value.errno == errno.EFBIG
    assert path.read_bytes() == earlier and list(tmp_path.iterdir()) == [path]


def test_a_read_only_folder_raises_with_the_path(tmp_path):
    trainer, _ = fit(ckpt_path=None, max_steps=1, enable_checkpointing=False)
    tmp_path.chmod(0o555)
    is_root = os.geteuid() == 0
    os.seteuid(65534 if is_root else os.geteuid())  # root may write anywhere
    try:
        with pytest.raises(PermissionError, match=r"Could not write .*run\.ckpt"):
            trainer.save_checkpoint(tmp_path / "run.ckpt")
    finally:
        os.seteuid(0 if is_root else os.geteuid())
        tmp_path.chmod(0o755)


def test_an_older_file_goes_only_after_the_new_one_is_durable(tmp_path, monkeypatch):
    def noted(name, real, *args):
        calls.extend([name] * ("restrike-claim" not in str(args)))
        return real(*args)

    calls = []
    for name in ("fsync", "replace", "remove"):
        monkeypatch.setattr(os, name, partial(noted, name, getattr(os, name)))
    fit(ModelCheckpoint(tmp_path, every_n_train_steps=1), None, max_steps=2)
    assert calls == ["fsync", "replace", "fsync"] * 2 + ["remove"]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(where=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_a_damaged_file_is_refused_by_name_or_is_harmless(intact, where, cut):
    path, content = intact.with_name("damaged.ckpt"), intact.read_bytes()
    path.write_bytes(content[: int(where * len(content))] if cut else content)
    if not cut:
        damage(path, int(where * len(content)))
    load = Trainer(**BARE).strategy.load_checkpoint
    try:
        loaded = load(path)
    except ResumeError as error:
        assert str(error).startswith(f"{path} is damaged")
    else:  # the bytes were padding
        assert not cut and repr(loaded) == repr(load(intact))


@pytest.mark.slow
def test_no_single_damaged_byte_goes_unnoticed(tmp_path):
    path, files = tmp_path / "small.ckpt", Trainer(**BARE).strategy.checkpoint_io
    files.save_checkpoint({"weights": torch.arange(5)}, path)
    content = path.read_bytes()
    for at, byte in enumerate(content):
        path.write_bytes(content[:at] + bytes([byte ^ 0xFF]) + content[at + 1 :])
        try:
            loaded = files.load_checkpoint(path)
        except ResumeError as error:
            assert str(error).startswith(f"{path} is damaged")
        else:
            assert loaded["weights"].tolist() == [0, 1, 2, 3, 4], at


def test_damaged_weights_are_refused_by_every_entry_point(intact, tmp_path):
    (path := tmp_path / "bad.ckpt").write_bytes(intact.read_bytes())
    damage(path)
    for entry in ("fit", "validate"):
        with pytest.raises(ResumeError, match=r"bad\.ckpt is damaged.*checksum"):
            getattr(Trainer(max_epochs=1, **BARE), entry)(Recorder(), ckpt_path=path)


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_no_code_runs_unless_the_file_is_trusted():
    class Configured(Recorder):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["config"] = {"hook": Touch()}

    with pytest.warns(ResumeWarning, match=r"weights_only=False.*config\.hook \(a .*Touch\)"):
        fit(ModelCheckpoint(".", "odd"), model=Configured, max_epochs=1)
    with pytest.raises(pickle.UnpicklingError, match=r"odd\.ckpt holds objects.*weights_only=False"):
        fit(ModelCheckpoint(".", "odd"))
    assert not Path("ran").exists()
    Trainer(max_epochs=2, **BARE).fit(Configured(), ckpt_path="odd.ckpt", weights_only=False)
    assert Path("ran").exists()


def test_auto_starts_afresh_then_takes_the_most_advanced_intact_file(tmp_path):
    folder = tmp_path / "run [1]"
    assert fit(every_step(folder), max_steps=4)[1] == 0
    os.utime(folder / "step=1.ckpt")  # neither the newest file nor the last name is the answer
    (folder / "step=3.ckpt").rename(folder / "a.ckpt")
    damage(folder / "step=4.ckpt")
    (folder / "empty.ckpt").touch()
    (litter := folder / ".step=5.ckpt.0.restrike-unfinished").touch()
    with pytest.warns(ResumeWarning) as said:
        trainer, began = fit(every_step(folder))
    assert began == 3 and trainer.ckpt_path == str(folder / "a.ckpt") and not litter.exists()
    assert [Path(str(w.message).split(" is damaged")[0]).name for w in said if w.category is ResumeWarning] == [
        "empty.ckpt",
        "step=4.ckpt",
    ]


def test_auto_does_not_start_afresh_over_damaged_files(tmp_path):
    (tmp_path / "last.ckpt").write_bytes(b"PK nothing")
    with pytest.raises(ResumeError, match=r"(?s)none is intact.*last\.ckpt"):
        fit(every_step(tmp_path))


def test_auto_looks_nowhere_else(tmp_path):
    fit(every_step(None), logger=CSVLogger(tmp_path), max_steps=2)
    assert fit(every_step(tmp_path), max_steps=1)[1] == 0
    assert fit(every_step(tmp_path / "explicit"), logger=CSVLogger(tmp_path), max_steps=3)[1] == 0
    assert fit(every_step(None), logger=CSVLogger(tmp_path, "other name"), max_steps=3)[1] == 0
    assert fit(every_step(None), logger=CSVLogger(tmp_path, version="named"), max_steps=3)[1] == 0
    assert fit(every_step(None), logger=CSVLogger(tmp_path), max_steps=3)[1] == 2


def test_auto_goes_on_in_the_version_of_the_most_advanced_run(tmp_path):
    fit(every_step(None), None, logger=CSVLogger(tmp_path), max_steps=6)
    fit(every_step(None), None, logger=CSVLogger(tmp_path), max_steps=2)
    logger = CSVLogger(tmp_path)
    with pytest.warns(ResumeWarning, match="version_1.*another run's"):
        assert fit(every_step(None), logger=logger)[1] == 6 and logger.version == 0


def test_auto_after_the_end_trains_no_more(tmp_path):
    first, _ = fit(ModelCheckpoint(tmp_path))
    again, _ = fit(ModelCheckpoint(tmp_path))
    assert (again.global_step, again.current_epoch, again.lightning_module.trace) == (first.global_step, 2, [])


def test_fsspec_urls(tmp_path):
    url = f"memory://{tmp_path.name}/checkpoints"
    unbroken, _ = fit(ckpt_path=None, enable_checkpointing=False)
    fit(ModelCheckpoint(url, every_n_train_steps=1), max_steps=3)
    assert [Path(name).name for name in fsspec.filesystem("memory").ls(url, detail=False)] == ["epoch=0-step=3.ckpt"]
    resumed, began = fit(ModelCheckpoint(url, every_n_train_steps=1))
    assert began == 3 and torch.equal(resumed.model.net[0].weight, unbroken.model.net[0].weight)


def test_a_folder_or_a_text_in_place_of_a_checkpoint_is_named(tmp_path):
    with pytest.raises(IsADirectoryError, match=r"is a folder\. Name a checkpoint file"):
        fit(ckpt_path=tmp_path)
    (notes := tmp_path / "notes.ckpt").write_text("learning rate: 0.1\n")
    with pytest.raises(ResumeError, match=r"notes\.ckpt is damaged, or is no checkpoint") as raised:
        fit(ckpt_path=notes)
    assert "weights_only" not in str(raised.value)
