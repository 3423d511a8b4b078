"""A module that does little but record its batches, for tests that plant state in users' objects."""

import torch

from restrike import LightningModule
from support.runs import NOTED, assert_self_check_matched, run

EACH_BATCH = {"hooks": ["on_train_batch_end", "on_train_epoch_end"], "logger": False}


def draw(generator):
    return torch.rand((), generator=generator).item() if isinstance(generator, torch.Generator) else generator.random()


class Lazy:
    def __init__(self):
        self.generator, self.is_ready = None, False

    def draw(self):
        if not self.is_ready:
            self.generator, self.is_ready = torch.Generator().manual_seed(20), True
        return draw(self.generator)


class DrawsFrom(torch.utils.data.Dataset):
    """A worker that is not forked can import this, and no class of a test file."""

    def __init__(self, places, size):
        self.places, self.size = places, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {name: place.draw() for name, place in self.places.items()}


def as_lists(value):
    if hasattr(value, "items"):
        return {key: as_lists(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [as_lists(member) for member in value]
    return value.tolist() if hasattr(value, "tolist") else value


class Traces(LightningModule):
    def __init__(self, train):
        super().__init__()
        self.weight, self.make_train, self.trace = torch.nn.Parameter(torch.ones(())), train, []

    def train_dataloader(self):
        return self.make_train()

    def seen(self, batch):
        return batch

    def training_step(self, batch, batch_idx):
        self.trace.append(as_lists(self.seen(batch)))
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def assert_resumes(make_module, folder, saves, **options):
    """From the saves with these numbers, and from the next save of the first resumed run. Returns the unbroken run."""
    options = {**EACH_BATCH, **options}
    unbroken = run(make_module, folder / "unbroken", resume=NOTED, **options)
    assert unbroken.warnings == []
    waiting = [unbroken.saves[number] for number in saves]
    for number, (path, done) in enumerate(waiting):
        assert "restrike" in torch.load(path, weights_only=True)
        resumed = run(make_module, folder / str(number), resume=path, most=int(number == 0), **options)
        assert resumed.trace and resumed.trace == unbroken.trace[done:], f"from {path}"
        assert resumed.warnings == []
        assert_self_check_matched(path, resumed.self_check)
        if number == 0:
            waiting.append((resumed.saves[0][0], done + resumed.saves[0][1]))
    return unbroken


class Fits(Traces):
    """Trains `net` on `loss(net, batch)`, and records each loss."""

    def __init__(self, train, net, loss):
        super().__init__(train)
        self.net, self.loss = net(), loss

    def training_step(self, batch, batch_idx):
        loss = self.loss(self.net, batch)
        self.log("loss", loss, on_epoch=True, batch_size=1)
        self.trace.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([one for one in self.net.parameters() if one.requires_grad], 0.01)
