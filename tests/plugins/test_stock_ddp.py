"""A stock `DDPStrategy` object, or one of a subclass, keeps the whole contract."""

import pickle
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from restrike import ResumeWarning, Trainer
from restrike.data import Pipeline, readers
from restrike.plugins.fsdp.sharded import has_new_torch
from support.ranks import on_ranks
from support.runs import BARE

OLD_FILE = Path(__file__).with_name("stock_ddp_format_3.ckpt")  # from `fit` below, on two ranks under commit 677df98
ROWS = torch.linspace(-2, 2, 25 * 4).sin().reshape(25, 4)  # the last step has one row


class Own(DDPStrategy):
    """It makes the wrapper itself, and counts backward passes."""

    passes = 0

    def configure_ddp(self):
        self.model = DistributedDataParallel(self.model)

    def backward(self, *args, **kwargs):
        self.passes += 1
        return super().backward(*args, **kwargs)


class Module(pl.LightningModule):
    def __init__(self, save):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.save, self.seen = nn.Sequential(*[nn.Linear(4, 4) for _ in range(4)]), save, []
        self.register_buffer("centre", torch.zeros(4))

    def training_step(self, batch, batch_idx):
        self.seen.append(batch["x"].tolist())
        self.centre.lerp_(batch["x"].mean(0), 0.5)
        return (self.net(batch["x"]) - batch["x"]).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.save and len(self.seen) == 3:
            self.trainer.save_checkpoint(self.save)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def shuffled(rows):
    return DataLoader([{"x": row} for row in ROWS], batch_size=rows, shuffle=True)


def pipeline(rows):
    return Pipeline(readers.arrays(x=ROWS.numpy()), [], batch_size=rows, shuffle=True)


def fit(strategy, count, data=shuffled, *, save=None, resume=None, trainer=Trainer, accumulation=2):
    pl.seed_everything(3)
    module, flags = Module(save), {"devices": count, "max_epochs": 2, "accumulate_grad_batches": accumulation, **BARE}
    trainer(strategy=strategy, **flags).fit(module, data(6 // count), ckpt_path=resume)
    return {name: value.detach() for name, value in module.named_parameters()}, module.centre, module.seen


def test_three_ranks_resume_exactly_weigh_no_filler_and_go_on_with_another_number(tmp_path):
    def work():
        results = []
        for kind, data in ((DDPStrategy, pipeline), (Own, shuffled)):
            path, strategy = tmp_path / f"{data.__name__}.ckpt", kind()
            unbroken, resumed = fit(strategy, 3, data, save=path), fit(kind(), 3, data, resume=path)
            torch.testing.assert_close(resumed[:2], unbroken[:2], rtol=0, atol=0)
            results.append(unbroken[0])
        assert strategy.passes == 10
        return results

    by_pipeline, by_loader = on_ranks(3, work)[0]
    torch.testing.assert_close(by_pipeline, fit("auto", 1, pipeline)[0])
    torch.testing.assert_close(by_loader, fit("auto", 1, resume=tmp_path / "shuffled.ckpt")[0])


def test_a_file_from_when_it_was_left_stock_goes_on_in_the_order_of_lightning(tmp_path):
    def work():
        stock = fit(DDPStrategy(), 2, trainer=pl.Trainer)
        resumed = fit(DDPStrategy(), 2, resume=OLD_FILE, save=tmp_path / "later.ckpt")
        again = fit(DDPStrategy(), 2, resume=tmp_path / "later.ckpt")
        assert (resumed[2], again[2]) == (stock[2][3:], stock[2][6:])
        torch.testing.assert_close(resumed[0], stock[0])
        torch.testing.assert_close(again[:2], resumed[:2], rtol=0, atol=0)

    on_ranks(2, work)


@pytest.mark.slow
@pytest.mark.skipif(not has_new_torch(), reason="needs torch 2.7")
def test_such_a_run_keeps_that_order_through_a_checkpoint_of_fsdp(tmp_path):
    def work():
        stock = fit(DDPStrategy(), 2, trainer=pl.Trainer)[2]
        assert fit("fsdp2", 2, resume=OLD_FILE, save=tmp_path / "later.ckpt")[2] == stock[3:]
        for strategy in ("fsdp2", DDPStrategy()):
            assert fit(strategy, 2, resume=tmp_path / "later.ckpt")[2] == stock[6:]

    on_ranks(2, work)


@pytest.mark.slow
def test_a_static_graph_is_named_from_three_ranks_up(tmp_path):
    def work():
        unbroken = fit(DDPStrategy(static_graph=True), 3, save=tmp_path / "static.ckpt", accumulation=1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            resumed = fit(DDPStrategy(static_graph=True), 3, resume=tmp_path / "static.ckpt", accumulation=1)
        torch.testing.assert_close(resumed[:2], unbroken[:2])
        return sum(one.category is ResumeWarning and "static_graph" in str(one.message) for one in caught)

    assert on_ranks(3, work)[0] == 1


@pytest.mark.parametrize("kind", [DDPStrategy, Own])
def test_it_stays_the_users_object_and_can_be_sent_to_a_spawned_rank(kind):
    strategy = kind(find_unused_parameters=True)
    assert Trainer(strategy=strategy, devices=2, **BARE).strategy is strategy
    copy = pickle.loads(pickle.dumps(strategy))
    assert isinstance(copy, kind) and type(copy) is type(strategy) and type(copy).__name__ == kind.__name__
    assert copy.world_size == 2


def test_a_subclass_that_uses_the_names_of_a_plugin_is_named():
    class Clashing(DDPStrategy):
        def state_dict(self, prefix):
            raise AssertionError

    with pytest.warns(ResumeWarning, match=r"Clashing has its own \['state_dict'\]"):
        assert type(Trainer(strategy=Clashing(), devices=2, **BARE).strategy) is Clashing
