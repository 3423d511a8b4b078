import argparse
import enum
import json
import os
import zipfile
from collections import defaultdict, deque
from pathlib import Path

import fsspec
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, Timer
from pytorch_lightning.loggers import CSVLogger

from restrike.data import readers
from support import loaders
from support.runs import BARE, Recorder, run

TESTS = Path(__file__).parents[2]
FORMAT_1 = TESTS / "trainer/formats/format-1.ckpt"
NAN = float("nan")


class Colour(enum.Enum):
    RED, BLUE = 1, 2


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("code ran",)


@pytest.fixture
def diff(restrike):
    def compare(first, second, *flags):
        torch.save(first, "a.ckpt")
        torch.save(second, "b.ckpt")
        return restrike("diff", "a.ckpt", "b.ckpt", *flags)

    return compare


def test_inspect_gives_the_position_and_the_sizes(restrike):
    facts = json.loads(restrike("inspect", FORMAT_1, "--json").out)
    assert [facts[key] for key in ("integrity", "kind", "epoch", "step")] == ["intact", "restrike", 0, 1]
    assert facts["bytes"] == FORMAT_1.stat().st_size and facts["objects"] == []
    weights = torch.load(FORMAT_1, weights_only=True)["state_dict"].values()
    assert facts["parts"]["state_dict"] == {"tensors": len(weights), "bytes": sum(4 * one.numel() for one in weights)}
    text = restrike("inspect", FORMAT_1).out
    assert "stage      batch end\n" in text and "train[0]: pipeline, epoch 0, 3 batches taken, 12 of 18 samples" in text


def test_inspect_counts_the_draws_of_a_mix(restrike, tmp_path):
    pipeline = loaders.pipeline()
    mixed = pipeline.replace(reader=readers.mix([pipeline.reader], num_samples=99))
    path = run(lambda: Recorder(lambda: mixed), tmp_path, max_steps=1, most=1).saves[0][0]
    assert "4 of 99 samples" in restrike("inspect", path).out


def test_inspect_reads_a_dali_position_from_a_url(restrike):
    with fsspec.open("memory://inspected/dali.ckpt", "wb") as file:
        file.write((TESTS / "data/dali/dali_format_1.ckpt").read_bytes())
    source = json.loads(restrike("inspect", "memory://inspected/dali.ckpt", "--json").out)["sources"][0]
    fsspec.filesystem("memory").rm("/inspected", recursive=True)
    assert source["kind"] == "DALI pipeline" and source["batches"] > 0


def test_inspect_tells_the_kinds_of_file_apart(restrike):
    trainer = pl.Trainer(max_steps=2, limit_val_batches=0, **BARE)
    trainer.fit(Recorder())
    trainer.save_checkpoint("stock.ckpt")
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    torch.save(trainer.model.state_dict(), "bare.ckpt")
    torch.save({"restrike": {"format": 99, "ranks": "anything"}}, "newer.ckpt")
    kinds = {"stock": "stock Lightning", "weights": "weights only", "bare": "not by a Trainer", "newer": "upgrade"}
    for name, kind in kinds.items():
        outcome = restrike("inspect", f"{name}.ckpt")
        assert outcome.status == 0 and kind in outcome.out and "layout" not in outcome.out


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "text"])
def test_a_damaged_file_is_named(restrike, damage):
    content = bytearray(FORMAT_1.read_bytes())
    content[200] ^= 1
    Path("bad.ckpt").write_bytes({"flipped": content, "cut": content[:9000], "empty": b"", "text": b"a: 1"}[damage])
    inspected, compared = restrike("inspect", "bad.ckpt", "--json"), restrike("diff", FORMAT_1, "bad.ckpt")
    assert inspected.status == 1 and json.loads(inspected.out)["integrity"] == "damaged"
    assert compared.status == 2 and "bad.ckpt is damaged" in compared.err


@pytest.mark.parametrize(("path", "message"), [("absent.ckpt", "not found: absent.ckpt"), (".", "is a folder")])
def test_no_file_is_trouble(restrike, path, message):
    outcome = restrike("inspect", path)
    assert outcome.status == 2 and message in outcome.err


def test_no_code_runs_and_no_text_steers_the_terminal(restrike, diff):
    hostile = {"call": MakesAFolder(), "\x1b[2J\x9b\n": torch.zeros(2), "epoch": "\x1b]0;title\x07"}
    compared, inspected = diff(hostile, {"call": MakesAFolder()}), restrike("inspect", "a.ckpt")
    assert not Path("code ran").exists()
    assert r"\x1b[2J\x9b\n: only in the first file" in compared.out and "mkdir (may load only with" in inspected.out
    assert (compared.out + inspected.out).replace("\n", "").isprintable()


def test_a_resumed_run_ends_as_the_same_file(restrike, tmp_path):
    def train(name, resume=None):
        def callbacks():
            return [Timer(), ModelCheckpoint(tmp_path / name, monitor="val_loss", save_top_k=-1, save_last=True)]

        flags = {"callbacks": callbacks, "logger": CSVLogger(tmp_path / name), "max_epochs": 1, "most": 2}
        return run(lambda: Recorder(loaders.pipeline), tmp_path / name, resume=resume, **flags)

    middle = train("unbroken").saves[1][0]
    train("resumed", middle)
    assert restrike("diff", "unbroken/last.ckpt", "resumed/last.ckpt").status == 0
    everything = restrike("diff", "unbroken/last.ckpt", "resumed/last.ckpt", "--all")
    assert everything.status == 1 and all(name in everything.out for name in ("dirpath", "time_elapsed", "log_files"))
    earlier = restrike("diff", middle, "resumed/last.ckpt", "--lines=999")
    assert earlier.status == 1 and "global_step: 2 vs 5\n" in earlier.out and "state.samples: 8 vs 18\n" in earlier.out


def circle(value):
    node = argparse.Namespace(value=value)
    node.next = [node]
    return node


@pytest.mark.parametrize(
    ("first", "second", "line"),
    [
        (torch.tensor([1, NAN, 3]), torch.tensor([1, NAN, 3.5]), "x: 1 of 3 elements differ, max abs difference 0.5"),
        (torch.tensor([1, NAN]), torch.tensor([1, 2.0]), "x: 1 of 2 elements differ, 1 of them NaN in a file"),
        (torch.zeros(2), -torch.zeros(2), "x: 2 of 2 elements differ, max abs difference 0"),
        (torch.tensor(3), torch.tensor(4), "x: 3 vs 4"),
        (torch.ones(2, 0), torch.ones(2).bfloat16(), "x: float32[2, 0] vs bfloat16[2]"),
        (torch.ones(2).bfloat16(), torch.zeros(2).bfloat16(), "x: 2 of 2 elements differ, max abs difference 1"),
        (torch.eye(2).bool(), torch.ones(2, 2).bool(), "x: 2 of 4 elements differ, max abs difference 1"),
        (torch.tensor([1j, 0]), torch.tensor([3j, 0]), "x: 1 of 2 elements differ, max abs difference 2"),
        (torch.eye(2).to_sparse(), 2 * torch.eye(2).to_sparse(), "2 of 2 elements differ, max abs difference 1"),
        ([NAN, 1], [NAN, True], "x.1: 1 vs True"),
        ({1: 0, "1": 0}, {1: 0, "1": 5}, "x.1: 0 vs 5"),
        ({Colour.RED: 1}, {Colour.RED: 2}, "Colour(1): 1 vs 2"),
        (np.arange(3), np.arange(1, 4), "x.state.4: b'"),
        (defaultdict(list, a=deque([1])), defaultdict(list, a=deque([2])), "x.a.items.0: 1 vs 2"),
        (torch.nn.ReLU, torch.nn.GELU, "ReLU vs torch.nn.modules.activation.GELU"),
        (circle(1), circle(2), "x.value: 1 vs 2"),
    ],
)
def test_diff_names_the_one_difference(diff, first, second, line):
    assert diff({"x": first}, {"x": first}).status == 0
    outcome = diff({"x": first}, {"x": second})
    found, tally = outcome.out.splitlines()
    assert outcome.status == 1 and line in found and tally == "1 difference(s): 1 in x."


def test_how_values_are_stored_is_no_difference(restrike, diff):
    view = torch.arange(24.0).reshape(4, 6)[1:, ::2].T
    first = {"view": view, "column": view[:1, 1], "weight": torch.nn.Parameter(view), "set": {0, 8}}
    second = {"set": {8, 0}, **{name: first[name].detach().contiguous() for name in ("view", "column", "weight")}}
    assert diff(first, second).status == 0
    with zipfile.ZipFile("a.ckpt") as plain, zipfile.ZipFile("packed.ckpt", "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert restrike("diff", "packed.ckpt", "b.ckpt").status == 0


def test_diff_counts_everything_and_prints_little(diff):
    first, second = ({"same": 0, "list": [n] * 500, **{key: str(n) * 9999 for key in range(500)}} for n in (1, 2))
    text = diff(first, second).out
    assert "1000 difference(s): 500 in list, 1 in 0" in text and len(text) < 10_000
    assert diff(first, second, "--only=same").status == 0
    assert "Neither file has 'sane'" in diff(first, second, "--only=sane").err
