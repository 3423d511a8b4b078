"""The k-fold loop and the Optuna sweep give the same results however often they are killed."""

import runpy
from pathlib import Path

import pytest

from support.kills import kill, with_kills

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("steps", [12, 7])
def test_the_folds_survive_kills(steps):
    def scores(out):
        return runpy.run_path(str(EXAMPLES / "k_fold.py"))["main"](["--folds=3", "--epochs=2", f"--out={out}"])

    unbroken = scores("unbroken")  # of 10 steps each, with a save after every 5
    assert len(set(unbroken)) == 3
    assert with_kills(lambda: scores("killed"), after_steps=steps) == (unbroken, {12: 2, 7: 5}[steps])


@pytest.mark.slow
@pytest.mark.parametrize("when", ["in training", "before a trial is stored"])
def test_the_sweep_survives_a_kill_at_each_trial(when):
    pytest.importorskip("optuna")

    def trials(out):
        study = runpy.run_path(str(EXAMPLES / "optuna_sweep.py"))["main"](["--trials=5", "--epochs=2", f"--out={out}"])
        return [(one.state.name, one.params, one.value, one.intermediate_values) for one in study.trials]

    def killed_before_storing():
        import optuna

        def add_trial(study, trial, add=optuna.Study.add_trial):
            if study.study_name == "sweep" and not (marker := Path(f"killed-{trial.number}")).exists():
                marker.touch()
                kill()
            add(study, trial)

        optuna.Study.add_trial = add_trial
        return trials("killed")

    unbroken = trials("unbroken")
    assert {state for state, *_ in unbroken} == {"COMPLETE", "PRUNED"}
    if when == "in training":
        killed, kills = with_kills(lambda: trials("killed"), after_steps=8)  # an epoch has 6
    else:
        killed, kills = with_kills(killed_before_storing)
    assert killed == unbroken and kills >= 5
