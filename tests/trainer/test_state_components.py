"""A new piece of state is one class and one row, and needs no edit of the package."""

import json

import pytest
import torch

from restrike import Trainer
from restrike.cli import main
from restrike.state.component import Component, Restore, Row, Scope
from restrike.state.registry import register_component
from support.components import Annealed, Spawned, Temperature
from support.runs import QUIET, Recorder, assert_resumes_from_everywhere, run


def test_a_registered_component_makes_the_resume_exact(tmp_path):
    with pytest.raises(AssertionError, match="from save"):
        assert_resumes_from_everywhere(Annealed, tmp_path / "without")
    with register_component(Row("temperature", Temperature)):
        assert_resumes_from_everywhere(Annealed, tmp_path / "with")


def test_inspect_and_diff_read_its_row(tmp_path, capsys):
    with register_component(Row("temperature", Temperature)):
        runs = [run(Annealed, tmp_path / name, most=2) for name in "ab"]
        (first, second), (again, _) = ([str(path) for path, _ in one.saves[:2]] for one in runs)
        assert main(["inspect", "--json", first]) == 0
        assert json.loads(capsys.readouterr().out)["components"] == {"temperature": 0.9}
        assert main(["diff", first, again]) == 0
        assert main(["diff", "--lines", "999", first, second]) == 1
        assert "restrike.ranks.0.components.temperature.value: 0.9 vs 0.81" in capsys.readouterr().out


def test_files_resume_whether_or_not_they_have_the_component(tmp_path):
    without = run(Recorder, tmp_path / "without", most=1)
    with register_component(Row("temperature", Temperature)):
        assert run(Annealed, tmp_path / "a", resume=without.saves[0][0], most=0).ending[:2] == without.ending[:2]
        path = run(Annealed, tmp_path / "with", most=1).saves[0][0]
    unregistered = run(Annealed, tmp_path / "b", resume=path, most=0)
    assert unregistered.ending[:2] == without.ending[:2]
    assert ["['temperature'], which are not registered" in message for message in unregistered.warnings] == [True]


@pytest.mark.slow
def test_a_fit_keeps_its_rows_in_spawned_ranks_and_for_a_later_save(tmp_path):
    with register_component(Row("temperature", Temperature)):
        alone = run(Annealed, tmp_path, most=0, max_epochs=1)
        spawning = Trainer(**QUIET, logger=False, max_steps=1, devices=2, strategy="ddp_spawn")
        spawning.fit(Spawned())
    alone.trainer.save_checkpoint("after.ckpt")
    for path in ("after.ckpt", spawning.checkpoint_callback.best_model_path):
        assert "temperature" in torch.load(path, weights_only=True)["restrike"]["ranks"][-1]["components"]


@pytest.mark.parametrize("phase", [Restore.WITH_CALLBACKS, Restore.AFTER_HOOKS])
def test_a_component_may_keep_its_state_on_itself(phase, tmp_path):
    class Resumes(Component):
        count = 0

        def state_dict(self):
            return self.count

        def load_state_dict(self, state):
            self.count = state + 1

    with register_component(Row("resumes", Resumes, restore=phase)):
        first = run(Recorder, tmp_path / "a", most=1).saves[0][0]
        second = run(Annealed, tmp_path / "b", resume=first, most=1).saves[0][0]
    assert torch.load(second, weights_only=True)["restrike"]["ranks"][0]["components"]["resumes"] == 1


@pytest.mark.parametrize(
    ("phase", "expected"),
    [
        (Restore.WITH_CALLBACKS, ["load", "on_fit_start", "train_dataloader", "on_train_start"]),
        (Restore.BEFORE_DATA, ["on_fit_start", "load", "train_dataloader", "on_train_start"]),
        (Restore.BEFORE_HOOKS, ["on_fit_start", "train_dataloader", "load", "on_train_start"]),
        (Restore.AFTER_HOOKS, ["on_fit_start", "train_dataloader", "on_train_start", "load"]),
        (Restore.AROUND_HOOKS, ["on_fit_start", "train_dataloader", "load", "on_train_start", "load"]),
    ],
)
def test_a_component_is_restored_when_its_row_says(phase, expected, tmp_path):
    calls = []

    class Watched(Recorder):
        def on_fit_start(self):
            calls.append("on_fit_start")

        def train_dataloader(self):
            calls.append("train_dataloader")
            return super().train_dataloader()

        def on_train_start(self):
            calls.append("on_train_start")

    class Probe(Component):
        def state_dict(self):
            return torch.ones(2)

        def load_state_dict(self, state):
            calls.append("load")

    with register_component(Row("probe", Probe, restore=phase)):
        path = run(Watched, tmp_path, most=1, max_epochs=1).saves[0][0]
        calls.clear()
        run(Watched, tmp_path, resume=path, most=0, max_epochs=1)
    assert calls == expected


def test_a_bad_row_is_refused():
    with pytest.raises(ValueError, match="already is a state component with the key 'rng'"):
        register_component(Row("rng", Temperature))
    with pytest.raises(TypeError, match="Temperature is sharded but has no `reshard`"):
        Row("temperature", Temperature, Scope.SHARDED)
