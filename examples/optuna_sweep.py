"""An Optuna sweep with pruning. Kill it at any moment and start it again: the trials will be the same.

pip install optuna
python examples/optuna_sweep.py --trials 20
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import optuna
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from restrike import Callback, LightningModule, Trainer, seed_everything


class Regression(LightningModule):
    def __init__(self, lr: float, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


class Pruning(Callback):
    """Reports each epoch's score. The checkpoint keeps the scores, so that a resumed trial has the earlier ones."""

    def __init__(self, trial: optuna.Trial) -> None:
        self.trial, self.scores = trial, []

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.report(trainer.callback_metrics["val_loss"].item())
        if self.trial.should_prune():
            raise optuna.TrialPruned

    def report(self, score: float) -> None:
        self.trial.report(score, step=len(self.scores))
        self.scores.append(score)

    def state_dict(self) -> dict[str, list[float]]:
        return {"scores": list(self.scores)}

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        for score in state["scores"][len(self.scores) :]:
            self.report(score)


def objective(trial: optuna.Trial, out: Path, epochs: int) -> float:
    seed_everything(0)
    x = torch.randn(240, 4)
    y = x.sin().sum(1, keepdim=True)
    train = DataLoader(TensorDataset(x[:192], y[:192]), 32, shuffle=True)
    val = DataLoader(TensorDataset(x[192:], y[192:]), 64)
    model = Regression(trial.suggest_float("lr", 1e-4, 0.3, log=True), trial.suggest_int("width", 4, 64))
    pruning, folder = Pruning(trial), out / f"trial-{trial.number}"
    trainer = Trainer(max_epochs=epochs, default_root_dir=folder, callbacks=[pruning], log_every_n_steps=5)
    trainer.fit(model, train, val, ckpt_path="auto")
    return pruning.scores[-1]


def optimize(study: optuna.Study, objective: Callable[[optuna.Trial], float], trials: int) -> None:
    """`study` gets only finished trials. So after a kill, the same trial is drawn again, and finds its folder."""
    while (number := len(study.trials)) < trials:
        sampler, pruner = optuna.samplers.TPESampler(seed=number), optuna.pruners.MedianPruner(n_startup_trials=2)
        attempt = optuna.create_study(direction=study.direction, sampler=sampler, pruner=pruner)
        attempt.add_trials(study.trials)
        attempt.optimize(objective, n_trials=1)
        study.add_trial(attempt.trials[-1])


def main(arguments: list[str] | None = None) -> optuna.Study:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default="runs/sweep", help="where the study, checkpoints and logs go")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args(arguments)

    options.out.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(study_name="sweep", storage=f"sqlite:///{options.out}/study.db", load_if_exists=True)
    optimize(study, partial(objective, out=options.out, epochs=options.epochs), options.trials)
    print(f"Best: trial {study.best_trial.number}, {study.best_params}, validation loss {study.best_value:.4f}")
    return study


if __name__ == "__main__":
    main()
