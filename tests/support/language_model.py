"""A small transformer with tied weights and parameters on the LightningModule itself, and text for it."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from restrike import LightningModule

WORDS, LENGTH, WIDTH = 11, 4, 8  # 2 and 3 ranks get unequal parts of the embedding


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, 2, dropout, batch_first=True)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.attention(normed, normed, normed)[0]


def texts(count, batch_size, **options):
    words = torch.randint(WORDS, (count, LENGTH + 1), generator=torch.Generator().manual_seed(count))
    return DataLoader([{"words": row, "index": index} for index, row in enumerate(words)], batch_size, **options)


class LanguageModel(LightningModule):
    def __init__(self, dropout=0.0, optimizer=torch.optim.AdamW):
        super().__init__()
        self.make_optimizer, self.trace = optimizer, []
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight
        self.places, self.scale = nn.Parameter(torch.randn(LENGTH, WIDTH)), nn.Parameter(torch.tensor(0.3))
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))

    def forward(self, words):
        x = self.words(words) + self.places
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.scale

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch["words"][:, :-1]).transpose(1, 2), batch["words"][:, 1:])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if getattr(self.trainer.strategy, "share", 1):  # else it is a filler
            self.trace.append((self.current_epoch, batch_idx, batch["index"].tolist(), loss.item()))
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.loss(batch), batch_size=len(batch["index"]), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return dict(zip(batch["index"].tolist(), self(batch["words"][:, :-1]), strict=True))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=0.05)


def weights_of(module):
    """Whole. Every rank must call this."""
    state = module.state_dict()
    return {name: one.full_tensor() if hasattr(one, "full_tensor") else one.clone() for name, one in state.items()}


def train_plainly(module, loader, *, accumulation=1, clip=lambda parameters: None):
    """One epoch in plain torch, on the whole of each step's batch."""
    optimizer = module.configure_optimizers()
    for number, batch in enumerate(loader, 1):
        (module.loss(batch) / accumulation).backward()
        if number % accumulation == 0 or number == len(loader):
            clip(module.parameters())
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(module)
