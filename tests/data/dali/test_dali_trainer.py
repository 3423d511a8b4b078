import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from restrike import LightningModule, ResumeWarning, Trainer
from restrike.data import PipelineDataModule
from restrike.data.dali import DALIPipeline
from restrike.data.sources import ResumeError
from restrike.plugins import IPUPlugin, SingleDevicePlugin
from support import sweeps
from support.dali import Model
from support.loaders import Wrapper
from support.ranks import ddp, on_ranks
from support.runs import BARE, NOTED, assert_goes_on_exactly, assert_resumes_from_everywhere, run
from support.runs import samples as trained_on

dali = pytest.importorskip("nvidia.dali")
SHUFFLED = {"shuffle_after_epoch": True}
SAVED = Path(__file__).with_name("dali_format_1.ckpt")


class MeanId(LightningModule):
    """Each step lowers its weight by the mean id of the step's samples."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return (self.weight * batch["id"]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def resumes_mid_epoch_and_at_the_last_batch(make_module, folder, **options):
    unbroken = run(make_module, folder / "unbroken", resume=NOTED, hooks=["on_train_batch_end"], **options)
    unbroken.trainer.strategy.barrier()
    length = unbroken.trainer.num_training_batches
    for save in (0, length - 1):
        assert_goes_on_exactly(make_module, folder, unbroken, save, hooks=[], **options)
    return unbroken


@pytest.mark.parametrize(
    ("kind", "last_batch", "flags"),
    [("file", "partial", {}), ("coco", "drop", {}), ("file", "fill", {"limit_train_batches": 2})],
)
def test_resumes_from_everywhere(samples, tmp_path, kind, last_batch, flags):
    make = getattr(samples(7), kind)
    train, val = partial(make, SHUFFLED, batch_size=3, last_batch=last_batch), partial(make, batch_size=4)
    unbroken = assert_resumes_from_everywhere(partial(Model, train, val), tmp_path, **flags)
    first, second = trained_on(unbroken.trace, 0), trained_on(unbroken.trace, 1)
    assert first != second
    assert len(set(first)) == len(set(second)) == len(second) == (7 if last_batch == "partial" else 6)


@pytest.mark.slow
def test_two_ranks_resume_and_see_each_sample_once(samples, tmp_path):
    data = samples(7)  # shards of 3 and 4, so one rank has no row in the last step

    def work():
        seen = []
        for make, order in ((data.file, {"random_shuffle": True}), (data.coco, SHUFFLED)):
            model = partial(Model, partial(make, order, batch_size=3), partial(make, batch_size=3))
            folder = tmp_path / make.__name__
            unbroken = resumes_mid_epoch_and_at_the_last_batch(model, folder, num_sanity_val_steps=0, **ddp(2))
            seen.append([set(trained_on(unbroken.trace, epoch)) for epoch in (0, 1)] + [unbroken.module.evaluated])
        Trainer(max_epochs=1, **BARE, **ddp(2)).fit(module := MeanId(), data.file(batch_size=3))
        assert module.weight.item() == pytest.approx(-np.mean(range(6)) - 6)
        shard = (torch.distributed.get_rank(), 2)
        model = partial(Model, partial(data.ready_built, reader=SHUFFLED, shard=shard, batch_size=2))
        unbroken = run(model, tmp_path / "ready", hooks=["on_train_batch_end"], **ddp(2))
        path, done = unbroken.saves[2]
        assert run(model, tmp_path, resume=path, hooks=[], **ddp(2)).trace == unbroken.trace[done:]
        with pytest.raises(ValueError, match=r"reads 1 shard\(s\) under 2 ranks"):
            run(partial(Model, data.ready_built), tmp_path, **ddp(2))
        return seen

    for zero, one in zip(*on_ranks(2, work), strict=True):
        assert all(sorted([*zero[epoch], *one[epoch]]) == list(range(7)) for epoch in (0, 1))
        assert (zero[2], one[2]) == ([0, 1, 2] * 2, [3, 4, 5, 6] * 2)
    model = partial(Model, partial(data.file, {"random_shuffle": True}, batch_size=3))
    with pytest.raises(ResumeError, match=r"2 rank\(s\).* among 1.*resume_data=False"):
        run(model, tmp_path, resume=tmp_path / "file" / "unbroken" / "0.ckpt")


@pytest.mark.parametrize("ranks", [1, sweeps.slow(2)])
def test_jax_arrays_resume(samples, tmp_path, ranks):
    pytest.importorskip("jax")
    data = samples(10)

    def work():
        for make in (data.file, data.coco):
            model = partial(Model, partial(make(SHUFFLED, batch_size=3).iterator, "jax"))
            unbroken = resumes_mid_epoch_and_at_the_last_batch(model, tmp_path / make.__name__, **ddp(ranks))
        return type(next(iter(unbroken.trainer.train_dataloader))["image"]).__module__

    assert all(name.startswith("jax") for name in (on_ranks(ranks, work) if ranks > 1 else [work()]))


def test_a_jax_module_trains_and_resumes(samples, tmp_path):
    optax = pytest.importorskip("optax")
    from restrike import JaxModule

    class Mean(JaxModule):
        def __init__(self):
            import jax

            super().__init__({"mean": np.zeros(3, np.float32)}, jax.random.key(0))

        def loss(self, params, batch, key):
            return ((batch["image"] / 255 - params["mean"]) ** 2).mean((1, 2, 3))

        def configure_optimizers(self):
            return optax.sgd(0.5)

    def fit(steps, resume=None):
        module, trainer = Mean(), Trainer(max_steps=steps, devices=1, **BARE)
        trainer.fit(module, pipeline, ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module.params["mean"].tolist()

    pipeline = samples(6).file(SHUFFLED, batch_size=2)
    assert fit(2) != fit(5) == fit(5, tmp_path / "2.ckpt")


@pytest.mark.parametrize("ready_built", [False, True])
@pytest.mark.parametrize(("limit", "expected"), [(1.0, list(range(7))), (2, list(range(6)))])
def test_validation_starts_at_its_first_sample_and_counts_no_padding(samples, ready_built, limit, expected):
    data = samples(7)
    filled = (
        partial(data.ready_built, policy="FILL") if ready_built else partial(data.file, batch_size=3, last_batch="fill")
    )
    model = Model(partial(data.file, batch_size=3), filled)
    Trainer(max_epochs=2, num_sanity_val_steps=1, limit_val_batches=limit, **BARE).fit(model)
    assert model.evaluated == [0, 1, 2, *expected, *expected]


def test_the_data_module_takes_dali_pipelines(samples):
    pipeline, model = samples(7).file(batch_size=3), Model(list)
    trainer = Trainer(max_epochs=1, num_sanity_val_steps=0, **BARE)
    trainer.fit(model, datamodule=PipelineDataModule(train=pipeline, val=[pipeline]))
    assert trained_on(model.trace) == model.evaluated == list(range(7))


def test_another_batch_size_is_refused_unless_the_data_starts_afresh(samples, tmp_path):
    data = samples(8)
    path = run(partial(Model, partial(data.file, batch_size=2)), tmp_path, most=1).saves[0][0]
    changed = partial(Model, partial(data.file, batch_size=4))
    with pytest.raises(ResumeError, match=r"batch_size was 2 and is now 4.*resume_data=False"):
        run(changed, tmp_path, resume=path)
    assert trained_on(run(changed, tmp_path, resume=path, most=0, resume_data=False).trace, 1) == list(range(8))


def test_a_source_that_cannot_be_restored_is_named_at_the_start():
    @dali.pipeline_def
    def graph():
        rows = [(np.zeros((2, 4), np.uint8), np.zeros((2, 1), np.int32))]
        return tuple(dali.fn.external_source(rows, num_outputs=2, cycle=True))

    model = Model(lambda: DALIPipeline(graph, ["image", "id"], batch_size=2, size=4))
    with pytest.warns(ResumeWarning, match="DALI cannot restore external_source"):
        Trainer(max_epochs=1, **BARE).fit(model)


@pytest.mark.parametrize(
    ("options", "flags", "rows"),
    [
        ({"policy": "DROP"}, {}, 6),
        ({"auto_reset": True}, {"limit_train_batches": 2}, 6),
        ({"policy": "FILL", "reader": {"pad_last_batch": False}}, {"max_epochs": 3}, 9),
        ({"policy": "FILL", "output": "jax"}, {}, 9),
    ],
)
def test_a_ready_built_iterator_has_whole_epochs_and_fast_forwards(samples, tmp_path, options, flags, rows):
    pytest.importorskip(options.get("output", "torch"))
    model = partial(Model, partial(samples(7).ready_built, **{"reader": SHUFFLED, **options}))
    unbroken = run(model, tmp_path, hooks=["on_train_batch_end"], **flags)
    assert {len(trained_on(unbroken.trace, epoch)) for epoch in range(unbroken.trainer.max_epochs)} == {rows}
    for path, done in unbroken.saves[:-1]:
        resumed = run(model, tmp_path, resume=path, hooks=[], **flags)
        assert (resumed.trace, resumed.ending) == (unbroken.trace[done:], unbroken.ending)
        (notice,) = resumed.warnings
        assert "fast-forward" in notice and "DALIPipeline" in notice


def test_a_ready_built_iterator_gives_no_empty_batch(samples):
    model = Model(partial(samples(26).ready_built, shard=(0, 4), batch_size=6))
    Trainer(max_epochs=3, **BARE).fit(model)
    assert [len(entry[5]) for entry in model.trace] == [6, 6, 6]


def test_a_ready_built_iterator_that_drifts_in_evaluation_is_named(samples):
    model = Model(list, partial(samples(7).ready_built, reader={"pad_last_batch": False}))
    with pytest.warns(UserWarning, match="pad_last_batch=True"):
        Trainer(**BARE).validate(model, verbose=False)


def test_what_a_reset_hook_returns_resumes(samples, tmp_path):
    class Wrapping(SingleDevicePlugin):
        def on_reset_train_dataloader(self, dataloader):
            return Wrapper(dataloader)

    model = partial(Model, partial(samples(5).file, SHUFFLED, batch_size=3))
    assert_resumes_from_everywhere(model, tmp_path, plugins=lambda: [Wrapping()], warns="fast-forward")


@pytest.mark.parametrize("ready_built", [False, True])
def test_the_ipu_plugin_regroups_batches(samples, tmp_path, ready_built):
    class Sums(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.host_batches = torch.nn.Linear(1, 1), []

        def on_train_batch_start(self, batch, batch_idx):
            self.host_batches.append((batch[0] if ready_built else batch)["id"].flatten().tolist())

        def training_step(self, batch, batch_idx):
            return self.layer((batch[0] if ready_built else batch)["id"].float()).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

    def fit(steps, resume=None):
        plugin, module = IPUPlugin(device_iterations=2, executor="host"), Sums()
        trainer = Trainer(ipus=1, plugins=[plugin], max_steps=steps, **{**BARE, "accelerator": "auto"})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trainer.fit(
                module, data.ready_built(batch_size=2) if ready_built else data.file(batch_size=2), ckpt_path=resume
            )
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module.host_batches

    data = samples(9)
    assert fit(8) == [[0, 1, 2, 3], [4, 5, 6, 7]] * 2
    assert fit(2) + fit(8, tmp_path / "2.ckpt") == [[0, 1, 2, 3], [4, 5, 6, 7]] * 2


def test_a_checkpoint_of_format_1_resumes(samples, tmp_path):
    """The file is the first save of `unbroken`, written with DALI 2.4."""
    model = partial(Model, partial(samples(7).file, SHUFFLED, batch_size=3))
    unbroken = run(model, tmp_path, most=1)
    resumed = run(model, tmp_path, resume=SAVED, most=0)
    batches = [[entry[:7] for entry in each.trace if entry[0] == "train"] for each in (unbroken, resumed)]
    assert batches[1] == batches[0][1:]


@pytest.mark.gpu
def test_mixed_decoding_resumes_under_the_trainer(samples, tmp_path):
    data = samples(7)
    pipeline = data.file(batch_size=3).replace(graph=partial(data.file_graph(), data.root, SHUFFLED, "mixed"))
    resumes_mid_epoch_and_at_the_last_batch(partial(Model, lambda: pipeline), tmp_path, accelerator="gpu", devices=1)
