"""Cross-validates a small regression. Kill it at any moment and start it again: the scores will be the same.

python examples/k_fold.py --folds 5
"""

import argparse
from pathlib import Path

import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from restrike import LightningModule, Trainer, seed_everything


class Regression(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default="runs/k-fold", help="where checkpoints and logs go")
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args(arguments)

    seed_everything(0)  # every start must draw the same folds
    x = torch.randn(240, 4)
    data = TensorDataset(x, x.sin().sum(1, keepdim=True))
    folds = torch.randperm(len(data)).tensor_split(options.folds)

    scores = []
    for number, held_out in enumerate(folds):
        seed_everything(number)  # or a fold would depend on whether those before it were trained in this process
        others = torch.cat(folds[:number] + folds[number + 1 :])
        train, val = DataLoader(Subset(data, others), 32, shuffle=True), DataLoader(Subset(data, held_out), 64)
        model, folder = Regression(), options.out / f"fold-{number}"
        saver = ModelCheckpoint(folder / "checkpoints", every_n_train_steps=5)
        trainer = Trainer(max_epochs=options.epochs, default_root_dir=folder, callbacks=[saver], log_every_n_steps=5)
        trainer.fit(model, train, val, ckpt_path="auto")
        scores.append(trainer.validate(model, val, verbose=False)[0]["val_loss"])
    print(f"Mean validation loss over {len(scores)} folds: {sum(scores) / len(scores):.4f}")
    return scores


if __name__ == "__main__":
    main()
