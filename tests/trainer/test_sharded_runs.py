"""What a sharded run does in its checkpoint folder, on real ranks."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import fsspec
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from restrike import LightningModule, ResumeWarning
from restrike.checkpoints.files import FileStore
from restrike.cli import main
from support.folders import every, trainer_with
from support.ranks import on_ranks
from support.runs import QUIET
from support.shards import needs_fsdp2, plain
from support.shards import server as server

ROWS = torch.arange(240.0).view(-1, 3).sin()
RELEASED = Path(__file__).parent / "formats" / "fsdp-run-1.ckpt"
pytestmark = needs_fsdp2


class Net(LightningModule):
    def __init__(self, width=6):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net, self.steps = torch.nn.Linear(3, width), []

    def training_step(self, batch):
        self.steps.append(self.global_step)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(ROWS, batch_size=4 // self.trainer.world_size)


def fit(steps, *callbacks, ckpt_path="auto", **flags):
    """The steps that it trained, the weights and the warnings."""
    flags = {"strategy": "fsdp2", "devices": 2, **flags}
    module, trainer = Net(), trainer_with(*callbacks, max_steps=steps, **flags)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, ckpt_path=ckpt_path)
    return (
        module.steps,
        plain(module.state_dict()),
        [str(one.message) for one in caught if one.category is ResumeWarning],
    )


def on_rank_0(action, *arguments):
    torch.distributed.barrier()
    result = [action(*arguments) if torch.distributed.get_rank() == 0 else None]
    torch.distributed.broadcast_object_list(result)
    return result[0]


def steps_in(folder):
    names = set(os.listdir(folder)) - {".restrike-self-check.json"}
    return {name: FileStore().load_checkpoint(f"{folder}/{name}")["global_step"] for name in names}


def harm(checkpoint, pattern="__1_*"):
    with open(next(Path(checkpoint).glob(pattern)), "r+b") as file:
        file.seek(66)  # in the pickle of its first chunk
        file.write(b"harm")


def before_step(step, action):
    return LambdaCallback(
        on_train_batch_start=lambda t, module, *_: action(t, module) if t.global_step == step else None
    )


def spoil_last_rank(trainer, module):
    if trainer.global_rank == trainer.world_size - 1:
        module.net.bias.data.to_local().fill_(float("nan"))


def write_released(path):
    """How `RELEASED` was made, on 2 ranks, with gradients half accumulated. Never replace it."""
    save = LambdaCallback(on_train_batch_end=lambda t, _, *args: t.save_checkpoint(path) if args[-1] == 4 else None)
    fit(3, save, ckpt_path=None, accumulate_grad_batches=2, enable_checkpointing=False)


@pytest.mark.parametrize(("ranks", "strategy"), [(2, "fsdp2"), (1, "auto")])
def test_a_released_folder_resumes(ranks, strategy):
    optimizer = (module := Net()).configure_optimizers()
    for batch in ROWS[:40].split(8):
        optimizer.zero_grad()
        module.net(batch).square().mean().backward()
        optimizer.step()

    def work():
        flags = {"strategy": strategy, "devices": ranks, "accumulate_grad_batches": 2, "enable_checkpointing": False}
        return fit(5, ckpt_path=RELEASED, **flags)

    steps, weights, said = on_ranks(ranks, work)[0] if ranks > 1 else work()
    assert steps == [2, 3, 3, 4, 4] and (ranks == 1 or not said)
    torch.testing.assert_close({name: torch.tensor(one[-1]) for name, one in weights.items()}, module.state_dict())


@pytest.mark.parametrize("background", [pytest.param(False, marks=pytest.mark.slow), True])
def test_rotation_damage_and_a_full_disk(tmp_path, background):
    def work():
        os.chdir(tmp_path)
        flags = {"async_checkpoints": background}

        def best(folder="run"):
            return every(1, folder, monitor="step", mode="max", save_top_k=3, save_last=True)

        _, unbroken, _ = fit(6, best("unbroken"), **flags)
        fit(4, best(), **flags)
        assert on_rank_0(steps_in, "run") == {"step=2.ckpt": 2, "step=3.ckpt": 3, "step=4.ckpt": 4, "last.ckpt": 4}
        on_rank_0(harm, "run/last.ckpt")
        on_rank_0(lambda: next(Path("run/step=4.ckpt").glob("__0_*")).unlink())
        steps, weights, said = fit(6, best(), **flags)
        assert (steps, weights) == ([3, 4, 5], unbroken)
        if torch.distributed.get_rank() == 0:
            assert len(said) == 2 and "step=4.ckpt is damaged" in said[0] and ".distcp is missing" in said[0]
            assert "last.ckpt is damaged" in said[1] and "a checksum of __1_" in said[1]
        assert on_rank_0(steps_in, "run") == on_rank_0(steps_in, "unbroken")

        def fill_disk(trainer, _):
            trainer.wait_for_checkpoints()
            if trainer.global_rank == 1:
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

        with pytest.raises(OSError, match=r"Could not write .*step=8\.ckpt") as failure:
            fit(15, best(), before_step(7, fill_disk), **flags)
        torch.distributed.barrier()  # no rank is still inside another collective
        return failure.value.errno

    assert on_ranks(2, work) == [errno.EFBIG] * 2
    assert steps_in("run") == {"step=5.ckpt": 5, "step=6.ckpt": 6, "step=7.ckpt": 7, "last.ckpt": 7}
    assert main(["diff", "run/step=5.ckpt", "unbroken/step=5.ckpt"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("save_last", [True, "link"])
def test_last_a_signal_and_a_nan_on_one_rank(tmp_path, save_last):
    def work():
        os.chdir(tmp_path)

        def run(steps, *callbacks, **flags):
            return fit(steps, every(2, save_last=save_last), *callbacks, async_checkpoints=True, **flags)

        _, unbroken, _ = fit(8, every(2, "unbroken"))
        with pytest.raises(SystemExit):
            run(8, before_step(2, lambda *_: os.kill(os.getpid(), signal.SIGTERM)))
        stopped = on_rank_0(steps_in, "run")
        assert stopped.keys() == {"step=2.ckpt", "last.ckpt", "last-interrupted.ckpt"}
        assert stopped["last.ckpt"] == stopped["last-interrupted.ckpt"] > 2
        run(6, ckpt_path="run/last.ckpt")
        assert on_rank_0(steps_in, "run") == {"step=6.ckpt": 6, "last.ckpt": 6}
        assert os.path.islink("run/last.ckpt") == (save_last == "link")

        # After the update, so that only this rank's part has a NaN.
        spoil = LambdaCallback(
            on_train_batch_end=lambda t, m, *_: spoil_last_rank(t, m) if t.global_step == 8 else None
        )
        *_, said = run(8, spoil)
        assert torch.distributed.get_rank() or "NaN or infinite weights, first in `net.bias`" in said[0]
        assert run(8)[:2] == ([6, 7], unbroken)
        assert on_rank_0(steps_in, "run") == {"step=8.ckpt": 8, "last.ckpt": 8}

        # A save of the user's own has no note on its weights, so the ranks read them.
        def save_spoiled(trainer, module):
            spoil_last_rank(trainer, module)
            trainer.save_checkpoint("run/own.ckpt")

        fit(10, every(100), before_step(9, save_spoiled), ckpt_path="run/step=8.ckpt")
        assert run(10)[0] == [8, 9]

    on_ranks(2, work)


@pytest.mark.slow
def test_export_and_other_plugins_take_a_folder(tmp_path):
    def first():
        os.chdir(tmp_path)
        saved = fit(3, every(3, save_last=True))[1]
        return saved, fit(6, every(3, "unbroken"))[1]

    def second():
        os.chdir(tmp_path)
        return fit(6, every(3, "again"), ckpt_path="one.ckpt")

    (saved, unbroken), _ = on_ranks(2, first)
    assert main(["export", "run/last.ckpt", "one.ckpt"]) == main(["diff", "run/last.ckpt", "one.ckpt", "--all"]) == 0
    assert plain(Net.load_from_checkpoint("one.ckpt").state_dict()) == saved
    stock = pl.Trainer(**QUIET, logger=False, enable_checkpointing=False, max_steps=5)
    stock.fit(module := Net(), ckpt_path="one.ckpt")
    assert module.steps == [3, 4]
    assert on_ranks(2, second)[0] == ([3, 4, 5], unbroken, [])
    assert fit(6, every(3, save_last=True), strategy="auto", devices=1)[0] == [3, 4, 5]
    assert steps_in("run") == {"step=6.ckpt": 6, "last.ckpt": 6} and os.path.isfile("run/last.ckpt")


@pytest.mark.slow
def test_the_best_folder_is_evaluated_and_inspected(tmp_path, capsys):
    class Tested(Net):
        def test_step(self, batch):
            self.log("loss", self.net(batch).square().mean(), sync_dist=True)

    def work():
        os.chdir(tmp_path)
        savers = every(1, monitor="step", mode="min"), every(2, "weights", save_weights_only=True)
        trainer = trainer_with(*savers, max_steps=4, strategy="fsdp2", devices=2, async_checkpoints=True)
        trainer.fit(module := Tested(), ckpt_path="auto")
        paths = ("best", "weights/step=4.ckpt", "auto")
        return [trainer.test(module, DataLoader(ROWS, 20), path, verbose=False)[0]["loss"] for path in paths]

    found, _ = on_ranks(2, work)
    for loss, path in zip(found, ["run/step=1.ckpt", "weights/step=4.ckpt", "run/step=1.ckpt"], strict=True):
        assert main(["export", path, "one.ckpt"]) == 0
        assert loss == pytest.approx(Net.load_from_checkpoint("one.ckpt").net(ROWS).square().mean().item())
    capsys.readouterr()
    assert main(["inspect", "run/step=1.ckpt", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["integrity"], summary["step"], summary["layout"]["ranks"]) == ("intact", 1, 2)


class Average(pl.Callback):
    """Its state is sharded."""

    value = None

    def on_train_batch_end(self, trainer, module, *_):
        weight = module.net.weight.detach()
        self.value = weight.clone() if self.value is None else self.value.lerp(weight, 0.3)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def fail(ranks):
    def action(trainer, _):
        if trainer.global_rank in ranks:
            raise ZeroDivisionError

    return before_step(3, action)


@pytest.mark.slow
def test_a_callback_with_shards_the_tuner_and_an_error_on_all_ranks(tmp_path):
    def work():
        os.chdir(tmp_path)
        fit(5, every(2, "unbroken"), unbroken := Average())
        with pytest.raises(ZeroDivisionError):
            fit(5, every(2, save_last=True, save_on_exception=True), Average(), fail([0, 1]), async_checkpoints=True)
        assert on_rank_0(steps_in, "run") == {"step=2.ckpt": 2, "last.ckpt": 2, "step=3.ckpt": 3}
        assert fit(5, every(2, save_last=True), resumed := Average(), ckpt_path="last")[0] == [2, 3, 4]
        assert plain(resumed.value) == plain(unbroken.value)

        (module := Net()).lr = 0.1
        before = plain(module.state_dict())
        trainer = trainer_with(max_steps=2, strategy="fsdp2", devices=2, default_root_dir="tuned")
        pl.tuner.Tuner(trainer).lr_find(module, num_training=3, update_attr=False)
        assert plain(module.state_dict()) == before and not on_rank_0(lambda: list(Path("tuned").rglob("*.ckpt*")))

    on_ranks(2, work)


@pytest.mark.slow
def test_an_error_on_one_rank_finishes_the_save_under_way_and_starts_none(tmp_path):
    def work():
        os.chdir(tmp_path)
        fit(5, every(3, save_on_exception=True), fail([0]), async_checkpoints=True)

    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        on_ranks(2, work)
    assert steps_in("run") == {"step=3.ckpt": 3}


@pytest.mark.slow
def test_restarts_in_an_object_store(server, tmp_path):
    settings, run = fsspec.config.conf["s3"], server.run

    def work():
        os.chdir(tmp_path)
        fsspec.config.conf["s3"] = settings
        _, unbroken, _ = fit(6, every(2, "unbroken"))
        with pytest.raises(SystemExit):
            fit(6, every(2, run, save_last=True), before_step(2, lambda *_: os.kill(os.getpid(), signal.SIGTERM)))
        assert fit(6, every(2, run, save_last=True), async_checkpoints=True) == ([3, 4, 5], unbroken, [])

    on_ranks(2, work)
    names = {path.split("/")[2] for path in fsspec.filesystem("s3").find(run)}
    assert names - {".restrike-self-check.json"} == {"last.ckpt", "step=6.ckpt"}
    assert main(["diff", f"{run}/step=6.ckpt", "unbroken/step=6.ckpt", "--only", "state_dict"]) == 0


class ShardsItself(Net):
    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


@pytest.mark.slow
def test_a_folder_of_stock_lightning(tmp_path, capsys):
    def stock():
        os.chdir(tmp_path)
        strategy, module = pl.strategies.ModelParallelStrategy(2, 1), ShardsItself()
        flags = {**QUIET, "logger": False, "strategy": strategy, "devices": 2, "max_steps": 4}
        pl.Trainer(callbacks=[every(2, save_top_k=-1)], **flags).fit(module)
        return plain(module.state_dict()), plain(strategy.optimizers[0].state[module.net.weight])

    def ours():
        os.chdir(tmp_path)
        return fit(5, every(100))

    (weights, moments), _ = on_ranks(2, stock)
    assert main(["inspect", "run/step=4.ckpt"]) == 0 and "stock Lightning" in capsys.readouterr().out
    assert main(["export", "run/step=4.ckpt", "one.ckpt"]) == main(["diff", "run/step=4.ckpt", "one.ckpt"]) == 0
    assert plain(Net.load_from_checkpoint("one.ckpt").state_dict()) == weights
    (optimizer := (module := Net()).configure_optimizers()).load_state_dict(
        torch.load("one.ckpt")["optimizer_states"][0]
    )
    assert plain(optimizer.state[module.net.weight]) == moments
    shutil.copytree("run/step=4.ckpt", "run/unfinished.ckpt", ignore=shutil.ignore_patterns("meta.pt"))
    harm("run/step=4.ckpt")
    steps, _, said = on_ranks(2, ours)[0]
    assert steps == [2, 3, 4] and "__1_0.distcp" in said[0] and "meta.pt is missing" in said[1]


@pytest.mark.slow
def test_sigkill_at_random_moments():
    benchmark = Path(__file__).parents[2] / "benchmarks" / "kill_anywhere.py"
    done = subprocess.run([sys.executable, benchmark, "--sharded", "--kills", "3"], capture_output=True, text=True)
    assert done.returncode == 0 and "3 kills" in done.stdout, done.stdout + done.stderr
    assert ", 0 of them during a save" not in done.stdout and ", 0 with a checkpoint" not in done.stdout


SCRIPT = """
import torch
from restrike import LightningModule, Trainer, seed_everything

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = torch.nn.Linear(1, 3), 0

    def training_step(self, batch):
        self.seen += {forgets}
        return (self.net(batch) - self.seen).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

seed_everything(0)
trainer = Trainer(accelerator="cpu", devices=2, strategy="fsdp2", max_epochs=2, accumulate_grad_batches=2)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(32, 1), batch_size=2, shuffle=True), ckpt_path="auto")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("forgets", "said"), [(0, "which found its checkpoint"), (1, "Model.seen was")])
def test_check_resume(capsys, forgets, said):
    Path("train.py").write_text(SCRIPT.format(forgets=forgets))
    status = main(["check-resume", "--epochs=1", "--steps=0", "train.py"])
    report = capsys.readouterr().out
    assert status == forgets and said in report, report
