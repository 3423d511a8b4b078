"""DDP against one process on the same data."""

import os
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, WeightedRandomSampler

from restrike import Callback, LightningModule, Trainer, seed_everything
from restrike.data.sources import Shard
from restrike.data.sources.sharding import sharded
from restrike.plugins import DDPPlugin
from support import loaders
from support.ranks import ddp, on_ranks
from support.runs import BARE, Recorder, samples


@pytest.mark.parametrize(
    ("flags", "start_method"),
    [
        ({"strategy": "ddp"}, "popen"),
        ({"strategy": "ddp_spawn"}, "spawn"),
        ({}, "popen"),
        ({"plugins": [DDPPlugin(start_method="fork")]}, "fork"),
        ({"accelerator": "ddp", "gpus": 0}, "popen"),
        ({"accelerator": "ddp_cpu"}, "spawn"),
    ],
)
def test_flags_choose_the_plugin(flags, start_method):
    trainer = Trainer(**{"accelerator": "cpu", "devices": 2, **flags})
    assert (type(trainer.strategy), trainer.world_size) == (DDPPlugin, 2)
    assert trainer.strategy._start_method == start_method


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    size=st.integers(1, 40),
    rows=st.integers(1, 6),
    ranks=st.integers(2, 5),
    drop=st.booleans(),
    training=st.booleans(),
    stock=st.booleans(),
)
def test_shards_cover_the_order_once(size, rows, ranks, drop, training, stock):
    batches = BatchSampler(range(size), rows, drop)
    loader = DataLoader(range(size), batch_sampler=batches if stock else list(batches), collate_fn=list)
    shards = [sharded(loader, Shard(rank=rank, count=ranks), training=training) for rank in range(ranks)]
    steps = [[(batch, shard.batch_sampler.loss_weight(n)) for n, batch in enumerate(shard)] for shard in shards]
    assert [len(shard) for shard in shards] == [len(own) for own in steps]
    assert all(batch for own in steps for batch, _ in own)
    assert not training or len({len(own) for own in steps}) == 1
    real = [[own[n] for own in steps if n < len(own) and own[n][1]] for n in range(len(steps[0]))]
    kept = size - size % (rows * ranks if training and stock else rows) if drop else size
    assert [row for step in real for batch, _ in step for row in batch] == list(range(kept))
    assert all(sum(share for _, share in step) == pytest.approx(ranks) for step in real)


class Plain(Recorder):
    def __init__(self, train):
        super().__init__(train, list, dropout=0.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


@pytest.mark.parametrize("size", [25, 28])
def test_three_ranks_train_as_stock_lightning_does_on_the_whole_batch(size):
    """The last step has one row and two fillers, or four rows split unevenly."""

    def train(trainer, rows):
        seed_everything(1)
        trainer.fit(model := Plain(lambda: DataLoader(loaders.Fixed(size), batch_size=rows, shuffle=True)))
        return dict(model.state_dict()), trainer.callback_metrics["accuracy_epoch"]

    expected = train(pl.Trainer(max_epochs=1, **BARE), 6)
    for result in on_ranks(3, lambda: train(Trainer(max_epochs=1, **BARE, **ddp(3)), 2)):
        torch.testing.assert_close(result, expected)


class Counting(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.BatchNorm1d(4), []
        self.totals = nn.ModuleList([torchmetrics.SumMetric(), torchmetrics.SumMetric()])

    def training_step(self, batch):
        return self.layer(batch["x"]).square().sum()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        index, sync = batch["index"].float(), {"sync_dist": True, "batch_size": len(batch["index"])}
        self.seen.append((dataloader_idx, batch["index"].tolist()))
        self.log("mean", index.mean(), on_step=True, **sync)
        self.log("rows", float(len(index)), reduce_fx="sum", **sync)
        self.log("least", index.min(), reduce_fx="min", **sync)
        self.totals[dataloader_idx].update(index)
        self.log("total", self.totals[dataloader_idx])

    test_step = validation_step

    def predict_step(self, batch):
        if isinstance(loader := self.trainer.predict_dataloaders, DataLoader):
            assert (loader.batch_sampler.batch_size, loader.batch_sampler.drop_last) == (2, False)
        return batch["index"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("kind", ["DataLoader", "pipeline"])
def test_evaluation_counts_each_sample_once(kind):
    """Of 2 samples one rank gets none, and of 13 one rank gets a batch more than the others."""

    def make(size, **options):
        if kind == "pipeline":
            return loaders.pipeline(size, batch_size=2, shuffle=False)
        return DataLoader(loaders.Fixed(size), batch_size=2, **options)

    def work():
        model, trainer = Counting(), Trainer(max_epochs=1, **{**BARE, **ddp(3), "enable_checkpointing": True})
        trainer.fit(model, make(12), [make(2), make(13)])
        metrics, model.seen = dict(trainer.callback_metrics), []
        tested = trainer.test(model, [make(2), make(13)], verbose=False)
        return metrics, tested, model.seen, trainer.predict(model, make(13, drop_last=True))

    ranks = on_ranks(3, work)
    for loader, size in enumerate((2, 13)):
        assert sorted(row for *_, seen, _ in ranks for at, rows in seen if at == loader for row in rows) == list(
            range(size)
        )
        expected = {"mean_epoch": (size - 1) / 2, "rows": size, "least": 0, "total": sum(range(size))}
        for fitted, tested, *_ in ranks:
            for metrics in (fitted, tested[loader]):
                assert {name: float(metrics[f"{name}/dataloader_idx_{loader}"]) for name in expected} == expected
    assert sorted(row for *_, predicted in ranks for rows in predicted for row in rows) == list(range(13))


class Uneven(IterableDataset):
    def __iter__(self):
        return map(loaders.sample, range(10 + 8 * torch.distributed.get_rank()))


@pytest.mark.parametrize("limit", [None, 4])
def test_ranks_agree_on_where_a_stream_ends(limit):
    def work():
        model = Recorder(lambda: DataLoader(Uneven(), batch_size=4), lambda: DataLoader(Uneven(), batch_size=4))
        Trainer(max_epochs=2, limit_train_batches=limit, accumulate_grad_batches=2, **BARE, **ddp(2)).fit(model)
        return [entry[1:5] for entry in model.trace if entry[0] == "train"], model.net[0].weight.tolist()

    first, second = on_ranks(2, work)
    assert first == second and [step[:2] for step in first[0]] == [(epoch, n) for epoch in (0, 1) for n in range(3)]


def test_ranks_with_other_random_states_share_one_order():
    def work():
        orders = []
        for options in ({"shuffle": True}, {"sampler": WeightedRandomSampler([1.0] * 18, 18, replacement=False)}):
            torch.manual_seed(int(os.environ["LOCAL_RANK"]))
            model = Plain(partial(DataLoader, loaders.Fixed(), batch_size=3, **options))
            Trainer(max_epochs=2, **BARE, **ddp(2)).fit(model)
            orders += [samples(model.trace, epoch) for epoch in (0, 1)]
        return orders

    orders = [first + second for first, second in zip(*on_ranks(2, work), strict=True)]
    assert (
        all(sorted(order) == list(range(18)) for order in orders) and orders[0] != orders[1] and orders[2] != orders[3]
    )


def test_gradients_are_not_synced_while_accumulating():
    def work():
        class Counter(Callback):
            def on_train_start(self, trainer, module):
                trainer.model.register_comm_hook(None, self.count)

            def count(self, group, bucket):
                synced_at.append(trainer.fit_loop.batch_idx)
                return allreduce_hook(group, bucket)

        synced_at, trainer = (
            [],
            Trainer(max_epochs=1, accumulate_grad_batches=3, callbacks=[Counter()], **BARE, **ddp(2)),
        )
        trainer.fit(Plain(lambda: DataLoader(loaders.Fixed(16))))
        return synced_at

    assert on_ranks(2, work) == [[2, 5, 7]] * 2


def test_a_loader_that_a_hook_rebuilt_is_sharded_again():
    class Tripled(DDPPlugin):
        def on_reset_train_dataloader(self, dataloader):
            self.length_given = len(dataloader)
            return DataLoader(dataloader.dataset, 3 * dataloader.batch_size, sampler=dataloader.sampler)

    def work():
        trainer = Trainer(max_epochs=1, devices=2, strategy=Tripled(), **BARE)
        trainer.fit(model := Plain(lambda: DataLoader(loaders.Fixed(24), batch_size=2)))
        return trainer.strategy.length_given, trainer.num_training_batches, samples(model.trace)

    assert on_ranks(2, work) == [(6, 2, [*range(6), *range(12, 18)]), (6, 2, [*range(6, 12), *range(18, 24)])]


def test_sparse_gradients_on_three_ranks():
    class Embedding(LightningModule):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(torch.zeros(6, 1), freeze=False, sparse=True)

        def training_step(self, batch):
            return self.table(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=3.0)

    def work():
        Trainer(max_epochs=1, **BARE, **ddp(3)).fit(model := Embedding(), DataLoader(range(6)))
        return model.table.weight.flatten().tolist()

    assert on_ranks(3, work) == [pytest.approx([-1.0] * 6)] * 3


def test_lightning_habits_survive_uneven_shards():
    class Gathering(Plain):
        def __init__(self):
            super().__init__(lambda: DataLoader(loaders.Fixed(11), batch_size=4))
            self.auroc = torchmetrics.AUROC("multiclass", num_classes=2)

        def on_validation_start(self):
            self.rows = [torch.empty(0, device=self.device)]

        def training_step(self, batch, batch_idx):
            assert self.trainer.train_dataloader.batch_sampler.batch_size == 4
            self.gathered = self.all_gather(batch["index"]).tolist()
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.auroc.update(batch["x"][:, :2], batch["y"])
            self.log("auroc", self.auroc)
            self.log("only on rank 0", 1.0, rank_zero_only=True)
            self.rows.append(batch["index"] + 1.0)

        def on_validation_epoch_end(self):
            self.rows = self.all_gather(torch.cat(self.rows)).tolist()

    def work():
        trainer = Trainer(max_epochs=1, num_sanity_val_steps=0, **BARE, **ddp(2))
        trainer.fit(model := Gathering(), val_dataloaders=DataLoader(loaders.Fixed(1)))
        metrics = trainer.callback_metrics
        return model.gathered, model.rows, "auroc" in metrics, "only on rank 0" in metrics

    same = ([[8, 9], [10, 10]], [[1.0], [0.0]], True)
    assert on_ranks(2, work) == [(*same, True), (*same, False)]
