import re
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ipu_runs import Classifier, Seen, ipu_trainer, rows
from pytorch_lightning.callbacks import LambdaCallback, TQDMProgressBar
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from support import loaders, sweeps


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return map(loaders.sample, range(self.size))


class OwnBatchSampler(BatchSampler):
    pass


class OwnLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Batches:
    def __init__(self, size, batch_size):
        self.loader = rows(size, batch_size)

    def __iter__(self):
        return iter(self.loader)


KINDS = {
    "sequential": rows,
    "sampler": lambda size, batch: rows(size, batch, sampler=range(size - 1, -1, -1)),
    "batch sampler": lambda size, batch: rows(size, 1, batch_sampler=OwnBatchSampler(range(size), batch, False)),
    "own __iter__": lambda size, batch: OwnLoader(loaders.Fixed(size), batch),
    "stream": lambda size, batch: DataLoader(Stream(size), batch),
    "iterable": Batches,
    "pipeline": lambda size, batch: loaders.pipeline(size, batch_size=batch, num_threads=0),
}


@pytest.mark.filterwarnings("ignore:Training drops")
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=sweeps.examples(6), deadline=None, derandomize=True, database=None)
@given(st.tuples(*[st.integers(1, 3)] * 2, *[st.integers(1, 2)] * 2), st.integers(0, 25))
def test_host_batches_follow_the_loaders_own_order(kind, numbers, extra):
    batch_size, iterations, accumulation, replicas = numbers
    host = batch_size * iterations * accumulation * replicas
    size, model = host + extra, Classifier()
    plain = KINDS[kind](size, batch_size)
    order = [int(one) for batch in (plain.iterator() if kind == "pipeline" else plain) for one in batch["index"]]
    trainer = ipu_trainer("host", iterations, accumulation, replicas)
    trainer.fit(model, KINDS[kind](size, batch_size))
    assert [entry[2] for entry in model.trace] == [order[at : at + host] for at in range(0, size - host + 1, host)]
    assert trainer.num_training_batches in (size // host, float("inf"))
    model.predict_dataloader = lambda: KINDS[kind](size, batch_size)  # Lightning notes the arguments of one made here
    predictions = trainer.predict(model)
    assert {len(batch["index"]) for batch in predictions[:-1]} <= {host // accumulation}
    assert [int(one) for batch in predictions for one in batch["index"]] == order
    assert trainer.num_predict_batches[0] in (len(predictions), float("inf"))


def test_shuffling_and_collation_are_kept():
    def collate(samples):
        return {**default_collate(samples), "name": [f"#{one['index']}" for one in samples], "scale": 2}

    class Named(Classifier):
        def training_step(self, batch, batch_idx):
            assert batch["name"] == [f"#{one}" for one in batch["index"].tolist()] and batch["scale"] == 2
            return super().training_step(batch, batch_idx)

    loader = rows(16, shuffle=True, collate_fn=collate, generator=torch.Generator().manual_seed(0))
    ipu_trainer(max_epochs=2).fit(model := Named(), loader)
    first, second = model.samples()[:16], model.samples()[16:]
    assert sorted(first) == sorted(second) == list(range(16)) and len({*map(tuple, (first, second, range(16)))}) == 3
    assert model.python_calls == 16 and loader.batch_size == 2 and len(loader) == 8


def test_combined_loaders_may_have_different_batch_sizes(executor):
    class Paired(Classifier):
        def training_step(self, batch, batch_idx):
            assert [len(part["x"]) for part in batch] == [2, 3]
            return super().training_step(batch[1], batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trace += outputs["index"].tolist()

    ipu_trainer(executor).fit(model := Paired(), [rows(16), rows(24, 3)])
    assert model.trace == list(range(24))


@pytest.mark.parametrize("kind", ["sequential", "batch sampler", "own __iter__", "pipeline"])
def test_the_remainder_is_reported_and_too_little_data_refused(kind):
    arithmetic = "batch size 2 x 3 device iterations x 2 accumulated x 2 replicas = 24 samples"
    with pytest.warns(UserWarning, match=f"drops 7 of 31 samples.*{arithmetic}"):
        ipu_trainer("host", 3, 2, 2).fit(Classifier(), KINDS[kind](31, 2))
    with pytest.raises(MisconfigurationException, match=f"has 23 samples, fewer than one host batch: {arithmetic}"):
        ipu_trainer("host", 3, 2, 2).fit(Classifier(), KINDS[kind](23, 2))


def test_a_streams_remainder_is_reported_at_its_end():
    with pytest.warns(UserWarning, match="drops the last 7 samples"):
        ipu_trainer().fit(Classifier(), Batches(15, 2))


@pytest.mark.parametrize(
    ("options", "error", "reason"),
    [
        ({"batch_sampler": [[0], [1, 2], [3], [4]]}, MisconfigurationException, r"\[1, 2, 1, 1\] rows.*equal batches"),
        ({"collate_fn": lambda _: (torch.ones(4), torch.ones(()))}, TypeError, "tensor with no dimensions"),
        ({"collate_fn": lambda _: (torch.ones(4), torch.ones(3))}, MisconfigurationException, r"\[4, 3\] rows"),
    ],
)
def test_batches_that_cannot_be_cut_are_refused(options, error, reason):
    with pytest.raises(error, match=reason):
        ipu_trainer().fit(Classifier(), rows(8, 1, **options))


def totals(output, title):
    """The bar's total in its last frame, and how far it got."""
    done, total = re.findall(rf"{title}[^\r\n]*?\| (\d+)/(\d+) \[", output)[-1]
    return int(done), int(total)


def test_the_bar_counts_host_batches_in_all_four_stages(executor, capsys):
    ran = {stage: [] for stage in ("train", "validation", "test", "predict")}
    hooks = {f"on_{stage}_batch_start": lambda *_, calls=calls: calls.append(1) for stage, calls in ran.items()}
    counter = LambdaCallback()
    vars(counter).update(hooks)
    trainer = ipu_trainer(executor, 2, 3, 2, callbacks=[TQDMProgressBar(), counter], enable_progress_bar=True)
    trainer.fit(model := Classifier(), rows(72), rows(33))
    trainer.test(model, rows(9), verbose=False)
    trainer.predict(model, rows(25))
    output = capsys.readouterr().out
    shown = [totals(output, title) for title in ("Epoch 0", "Validation DataLoader", "Testing", "Predicting")]
    assert shown == [(len(calls), len(calls)) for calls in ran.values()] == [(3, 3), (5, 5), (2, 2), (4, 4)]


def test_the_bar_counts_host_batches_up_to_max_steps(capsys):
    trainer = ipu_trainer(
        "host", 3, callbacks=[TQDMProgressBar()], enable_progress_bar=True, max_epochs=None, max_steps=8
    )
    trainer.fit(model := Classifier(), rows(240))
    assert totals(capsys.readouterr().out, "Epoch 0") == (len(model.trace), 3) == (3, 3)


def test_limits_and_the_validation_interval_count_host_batches():
    steps = []
    watch = LambdaCallback(on_validation_batch_end=lambda trainer, *_: steps.append(trainer.global_step))
    flags = {"limit_train_batches": 0.5, "val_check_interval": 2, "limit_val_batches": 1}
    ipu_trainer("host", 3, 2, 1, callbacks=[watch], **flags).fit(Classifier(), rows(96), rows(30))
    assert steps == [6, 12]


def test_a_poptorch_loader_is_left_alone(poptorch):
    options = poptorch.Options().deviceIterations(2).replicationFactor(2)
    train = poptorch.DataLoader(options, loaders.Fixed(16), 2)
    whole = poptorch.DataLoader(options, loaders.Fixed(19), 2, drop_last=False)
    trainer = ipu_trainer("poptorch", callbacks=[seen := Seen()])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(drops|host)")
        trainer.fit(model := Classifier(), train, whole)
    assert trainer.train_dataloader is train and trainer.val_dataloaders is whole
    assert [len(batch["x"]) for batch in seen.batches] == [8, 8] and trainer.callback_metrics["index_sum"] == 171
    assert [len(one["index"]) for one in trainer.predict(model, whole)] == [8, 8, 3]
    with pytest.warns(UserWarning, match="drops its last 3 samples. Pass drop_last=False"):
        trainer.test(model, poptorch.DataLoader(options, loaders.Fixed(19), 2), verbose=False)


@pytest.mark.parametrize(
    ("iterations", "options", "reason"),
    [
        (3, {}, r"has deviceIterations\(3\), but device_iterations is 2"),
        (2, {"drop_last": False}, "short host batch. Pass drop_last=True"),
        (2, {"batch_sampler": BatchSampler(range(16), 2, True)}, r"len\(\) is 4 times"),
    ],
)
def test_a_poptorch_loader_that_would_miscount_is_refused(iterations, options, reason, poptorch):
    chosen = poptorch.Options().deviceIterations(iterations).replicationFactor(2)
    with pytest.raises(MisconfigurationException, match=reason):
        ipu_trainer("poptorch").fit(Classifier(), poptorch.DataLoader(chosen, loaders.Fixed(17), **options))
