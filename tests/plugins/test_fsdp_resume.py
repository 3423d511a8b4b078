"""Resuming a sharded model: under FSDPPlugin, under ModelParallelStrategy, and across plugins and numbers of ranks."""

import os
import pickle
import signal
import warnings
from functools import partial
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch.testing import assert_close

from restrike import ResumeWarning, Trainer, seed_everything
from restrike.compat.signals import Preempted
from restrike.plugins import FSDPPlugin
from restrike.plugins.fsdp.sharded import has_new_torch
from restrike.plugins.tensors import whole
from support import sweeps
from support.language_model import LanguageModel, texts, train_plainly, weights_of
from support.ranks import on_ranks
from support.runs import BARE, BOUNDARIES, NOTED, Saver, noting, scramble

needs_fsdp = pytest.mark.skipif(not has_new_torch(), reason="needs torch 2.7")
assert_equal = partial(assert_close, rtol=0, atol=0)
SIZE, STEP = 43, 6  # the eighth and last step has one row
SGD = partial(torch.optim.SGD, momentum=0.9)  # Adam would magnify the rounding of a gradient that is zero in theory


def after_batch(number, action):
    return LambdaCallback(on_train_batch_end=lambda trainer, _, *args: args[-1] == number and action(trainer))


def terminate(trainer):
    os.kill(os.getpid(), signal.SIGTERM)


def fit(module, folder, ranks, path="auto", shuffle=True, **flags):
    """No resume may warn."""
    flags = {**BARE, "strategy": "fsdp2", "max_epochs": 1, "accumulate_grad_batches": 3, **flags}
    trainer = Trainer(devices=ranks, default_root_dir=folder, **flags)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResumeWarning)
        trainer.fit(module, texts(SIZE, STEP // ranks, shuffle=shuffle), texts(3, 1), ckpt_path=path)
    return trainer


def seeded(make):
    seed_everything(0)
    return make()


def stop(make, folder, ranks, **flags):
    """By a signal after the fifth batch, which is the second of an update."""
    with pytest.raises(Preempted):
        fit(module := seeded(make), folder, ranks, callbacks=[after_batch(4, terminate)], **flags)
    return module.trace


def go_on(make, folder, ranks, **flags):
    scramble()
    fit(module := make(), folder, ranks, **flags)
    return module.trace, weights_of(module)


@needs_fsdp
@pytest.mark.parametrize("ranks", [2, sweeps.slow(3)])
def test_a_transformer_goes_on_bit_for_bit_after_a_signal_inside_an_update(ranks, tmp_path):
    make, flags = partial(LanguageModel, dropout=0.2), {"max_epochs": 2, "gradient_clip_val": 0.5}

    def first():
        fit(module := seeded(make), tmp_path / "unbroken", ranks, **flags)
        return module.trace, weights_of(module), stop(make, tmp_path / "run", ranks, **flags)

    before, after = on_ranks(ranks, first), on_ranks(ranks, lambda: go_on(make, tmp_path / "run", ranks, **flags))
    assert [path.is_dir() for path in (tmp_path / "run").rglob("*.ckpt")] == [True]
    for (trace, weights, begun), (rest, resumed) in zip(before, after, strict=True):
        assert len(begun) == 5 and begun + rest == trace
        assert_equal(resumed, weights)


@pytest.mark.slow
@needs_fsdp
def test_other_numbers_of_ranks_and_other_plugins_go_on_with_the_samples_that_are_left(tmp_path):
    make, flags = partial(LanguageModel, optimizer=SGD), {"shuffle": False}
    expected = train_plainly(seeded(make), texts(SIZE, STEP), accumulation=3)

    def resumed(name, ranks, strategy):
        (path,) = (tmp_path / name).rglob("*.ckpt")
        return go_on(make, tmp_path / "next", ranks, path=path, strategy=strategy, **flags)

    def on_two():
        begun = stop(make, tmp_path / "fsdp", 2, **flags)
        stop(make, tmp_path / "ddp", 2, strategy="ddp", **flags)
        stop(make, tmp_path / "file", 2, strategy=FSDPPlugin(save_distributed_checkpoint=False), **flags)
        pairs = [("fsdp", "ddp"), ("ddp", "fsdp2"), ("file", "fsdp2"), ("one", "fsdp2")]
        return begun, [resumed(name, 2, strategy) for name, strategy in pairs]

    stop(make, tmp_path / "one", 1, strategy="auto", **flags)
    begun, of_ranks = zip(*on_ranks(2, on_two), strict=True)
    assert [path.is_file() for path in (tmp_path / "file").rglob("*.ckpt")] == [True]
    runs = [*zip(*of_ranks, strict=True), [resumed("fsdp", 1, "auto")]]
    runs += [on_ranks(ranks, lambda ranks=ranks: resumed("fsdp", ranks, "fsdp2")) for ranks in (3, 1)]
    for run in runs:
        traces = [*begun, *(trace for trace, _ in run)]
        assert sorted(index for trace in traces for entry in trace for index in entry[2]) == list(range(SIZE))
        assert_close(run[0][1], expected)


class Habits(LanguageModel):
    """It has start hooks, buffers that differ by rank, and a sharded average that it saves itself."""

    def __init__(self):
        super().__init__(dropout=0.1)
        self.gain = nn.Parameter(torch.ones(1))  # only one rank has a part of it
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("recent", torch.zeros(()), persistent=False)

    def forward(self, words):
        if self.training:
            self.seen += words.float().mean() / 100
            self.recent.lerp_(words.float().mean() / 10, 0.5)
        return super().forward(words) * (self.gain + self.seen + self.recent)

    def on_train_start(self):
        self.average = {name: one.detach().clone() for name, one in self.named_parameters()}

    def on_train_epoch_start(self):
        with torch.no_grad():
            self.places.mul_(0.9)
        for state in self.trainer.optimizers[0].state.values():
            state["exp_avg"].mul_(0.5)

    def on_train_batch_end(self, *args):
        for name, one in self.named_parameters():
            self.average[name].lerp_(one.detach(), 0.1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = self.average

    def on_load_checkpoint(self, checkpoint):
        self.average = {name: one.clone() for name, one in checkpoint["average"].items()}

    def ending(self):
        average = {name: whole(one) for name, one in self.average.items()}
        return weights_of(self), average, dict(self.trainer.callback_metrics)


def with_scaler():
    return [pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0, growth_interval=2))]


def model_parallel(data=2, tensor=1, **options):
    return pl.strategies.ModelParallelStrategy(data, tensor, **options)


class ShardsItself:
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        self.scale.requires_grad_(False)  # a single number cannot be sharded
        for one in self.blocks:
            fully_shard(one, mesh=self.device_mesh["data_parallel"])
        for one in (self.places, self.words.weight, *([self.gain] if hasattr(self, "gain") else [])):
            one.requires_grad_(False)


class ParallelModel(ShardsItself, LanguageModel):
    pass


class ParallelHabits(ShardsItself, Habits):
    pass


@needs_fsdp
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "strategy"), [(Habits, FSDPPlugin), (ParallelHabits, model_parallel)])
def test_the_usual_habits_survive_each_kind_of_save(kind, strategy, tmp_path):
    def flags(**more):
        options = {"max_epochs": 2, "val_check_interval": 4, "gradient_clip_val": 1, "num_sanity_val_steps": 0}
        return {**options, "limit_train_batches": 5, "plugins": with_scaler(), "strategy": strategy(), **more}

    def work():
        saver = Saver(tmp_path, BOUNDARIES)
        options = flags(callbacks=[saver], enable_checkpointing=True, async_checkpoints=True)
        with noting(tmp_path, NOTED):
            fit(unbroken := seeded(kind), tmp_path / "unbroken", 2, **options)
        unbroken.trainer.strategy.barrier()
        # Inside an update; the end of a validation inside one; the end of an epoch.
        for path, done in (saver.saves[1], saver.saves[4], saver.saves[6]):
            scramble()
            with noting(tmp_path, path) as (_, lines):
                fit(module := kind(), tmp_path / path.stem, 2, path=path, **flags())
            assert module.trace == unbroken.trace[done:]
            assert_equal(module.ending(), unbroken.ending())
            assert ["matched" in line for line in lines] == [True] or module.global_rank

    on_ranks(2, work)


@needs_fsdp
def test_a_stock_model_parallel_strategy_finds_its_folder_and_its_gradients(tmp_path):
    make = partial(ParallelModel, optimizer=SGD)

    def work():
        stop(make, tmp_path, 2, strategy=model_parallel(), shuffle=False)
        return go_on(make, tmp_path, 2, strategy=model_parallel(), shuffle=False)

    (trace, weights), _ = on_ranks(2, work)
    assert [entry[1] for entry in trace] == [5, 6, 7]
    assert_close(weights, frozen_plainly())


def frozen_plainly():
    plain = seeded(partial(LanguageModel, optimizer=SGD)).requires_grad_(False)
    plain.blocks.requires_grad_()
    return train_plainly(plain, texts(SIZE, STEP), accumulation=3)


@needs_fsdp
@pytest.mark.slow
def test_a_stock_model_parallel_strategy_goes_on_with_another_number_of_ranks(tmp_path):
    make = partial(ParallelModel, optimizer=SGD)
    on_ranks(2, lambda: stop(make, tmp_path, 2, strategy=model_parallel(), shuffle=False))
    of_ranks = on_ranks(3, lambda: go_on(make, tmp_path, 3, strategy=model_parallel(3), shuffle=False))
    assert sorted(index for trace, _ in of_ranks for entry in trace for index in entry[2]) == list(range(30, SIZE))
    assert_close(of_ranks[0][1], frozen_plainly())


@needs_fsdp
@pytest.mark.slow
def test_a_folder_that_the_stock_strategy_wrote_goes_on_in_lightnings_order(tmp_path):
    """Before it was adopted, Lightning's sampler sharded its loaders."""
    make = partial(ParallelModel, optimizer=SGD)

    def work():
        save = after_batch(2, lambda trainer: trainer.save_checkpoint(tmp_path / "old.ckpt"))
        with mock.patch("restrike.plugins.fsdp.model_parallel.adopt"):
            fit(unbroken := seeded(make), tmp_path, 2, path=None, strategy=model_parallel(), callbacks=[save])
        first = {"strategy": model_parallel(), "callbacks": [after_batch(4, terminate)]}
        with pytest.raises(Preempted):
            fit(module := seeded(make), tmp_path / "new", 2, path=tmp_path / "old.ckpt", **first)
        trace, weights = go_on(make, tmp_path / "new", 2, strategy=model_parallel())
        assert module.trace + trace == unbroken.trace[3:]
        assert_equal(weights, weights_of(unbroken))

    on_ranks(2, work)


class OwnParallel(pl.strategies.ModelParallelStrategy):
    pass


@needs_fsdp
def test_a_subclass_of_the_stock_strategy_can_be_pickled():
    strategy = Trainer(strategy=OwnParallel(), devices=2, **BARE).strategy
    copy = pickle.loads(pickle.dumps(strategy))
    assert isinstance(copy, OwnParallel) and type(copy) is type(strategy) and copy.shards_parameters


class TensorParallel(LanguageModel):
    def __init__(self):
        super().__init__(optimizer=SGD)
        layers = nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 8)
        self.blocks = nn.ModuleList([nn.Sequential(*layers)])

    def configure_model(self):
        from torch.distributed.tensor import Replicate, Shard, parallel

        plan = {
            "0": parallel.ColwiseParallel(),
            "2": parallel.RowwiseParallel(output_layouts=Shard(1)),
            "3": parallel.SequenceParallel(),
            "4": parallel.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }
        parallel.parallelize_module(self.blocks[0], self.device_mesh["tensor_parallel"], plan)


@needs_fsdp
@pytest.mark.slow
def test_tensor_parallelism_goes_on_and_clips_as_one_process_does(tmp_path):
    def work():
        flags = {"shuffle": False, "gradient_clip_val": 0.1}
        stop(TensorParallel, tmp_path, 2, strategy=model_parallel(1, 2), **flags)
        return go_on(TensorParallel, tmp_path, 2, strategy=model_parallel(1, 2), **flags)[1]

    clip = partial(nn.utils.clip_grad_norm_, max_norm=0.1)
    order = torch.utils.data.DistributedSampler(range(SIZE), 1, 0)  # Lightning's, since the data is not divided
    expected = train_plainly(seeded(TensorParallel), texts(SIZE, 3, sampler=order), accumulation=3, clip=clip)
    assert_close(on_ranks(2, work), [expected] * 2)


class SyncsOnlyForUpdates(LanguageModel):
    def on_train_batch_start(self, batch, batch_idx):
        for block in self.blocks:
            block.set_requires_gradient_sync(batch_idx % 3 == 2 or self.trainer.is_last_batch)


class OldFSDP(pl.strategies.FSDPStrategy):
    """Lightning lets only a subclass run on CPUs, where its way to gather the state would crash."""

    def lightning_module_state_dict(self):
        return self.model.state_dict()

    def optimizer_state(self, optimizer):
        return optimizer.state_dict()

    def _setup_model(self, model):
        return torch.distributed.fsdp.FullyShardedDataParallel(model, device_id=self.root_device, use_orig_params=True)


class WithoutScalar(LanguageModel):
    def __init__(self, **options):
        super().__init__(**options)
        self.scale = nn.Parameter(self.scale.detach()[None])


@needs_fsdp
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "strategy"), [(SyncsOnlyForUpdates, FSDPPlugin), (WithoutScalar, OldFSDP)])
def test_where_gradients_cannot_be_saved_a_signal_waits_for_the_update_and_a_save_warns(kind, strategy, tmp_path):
    def work():
        make, flags = partial(kind, optimizer=SGD), {"limit_val_batches": 0}
        begun = stop(make, tmp_path / "run", 2, strategy=strategy(), **flags)
        assert len(begun) == 6
        if strategy is FSDPPlugin:
            fit(unbroken := seeded(make), tmp_path / "unbroken", 2, **flags)
            trace, weights = go_on(make, tmp_path / "run", 2, **flags)
            assert begun + trace == unbroken.trace
            assert_equal(weights, weights_of(unbroken))
        save = after_batch(0, lambda trainer: trainer.save_checkpoint(tmp_path / "early.ckpt"))
        with pytest.raises(ResumeWarning, match="lacks the gradients"):
            fit(seeded(make), tmp_path / "early", 2, strategy=strategy(), callbacks=[save], **flags)

    on_ranks(2, work)


@needs_fsdp
@pytest.mark.slow
def test_a_changed_set_up_takes_effect_and_a_folder_is_evaluated(tmp_path):
    class Tuned(LanguageModel):
        rate = 0.05

        def configure_optimizers(self):
            return SGD(self.parameters(), lr=self.rate)

    def work():
        stop(Tuned, tmp_path, 2)
        (path,) = tmp_path.rglob("*.ckpt")
        evaluated = Trainer(devices=2, strategy="fsdp2", **BARE).validate(module := Tuned(), texts(3, 1), path, False)
        (plain := LanguageModel()).load_state_dict(weights_of(module))
        assert evaluated[0]["loss"] == pytest.approx(plain.loss(next(iter(texts(3, 3)))).item())
        Tuned.rate = 0.0
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ResumeWarning)
            trainer = Trainer(devices=2, strategy="fsdp2", max_epochs=1, accumulate_grad_batches=3, **BARE)
            trainer.fit(module := Tuned(), texts(SIZE, STEP // 2, shuffle=True), texts(3, 1), ckpt_path=path)
        assert trainer.global_step == 3
        assert_equal(weights_of(module), weights_of(plain))
        return [str(one.message) for one in caught if one.category is ResumeWarning]

    (said,) = on_ranks(2, work)[0]
    assert "optimizer0.lr was 0.05 and is now 0.0" in said


@needs_fsdp
@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_on_gpus_it_goes_on_bit_for_bit(precision, tmp_path):
    ranks, make = min(2, torch.cuda.device_count()), partial(LanguageModel, dropout=0.2)
    flags = {"accelerator": "gpu", "deterministic": True, "precision": precision, "gradient_clip_val": 0.5}

    def work():
        fit(unbroken := seeded(make), tmp_path / "unbroken", ranks, **flags)
        begun = stop(make, tmp_path / "run", ranks, **flags)
        trace, weights = go_on(make, tmp_path / "run", ranks, **flags)
        assert begun + trace == unbroken.trace
        assert_equal(weights, weights_of(unbroken))

    on_ranks(ranks, work)


@needs_fsdp
@pytest.mark.slow
def test_forked_ranks_hand_back_whole_weights_and_a_sharded_module_trains_on(tmp_path):
    make = partial(LanguageModel, optimizer=SGD)

    def forked():
        del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
        fit(module := seeded(make), tmp_path / "fork", 2, shuffle=False, strategy=FSDPPlugin(start_method="fork"))
        return module.state_dict()

    def twice():
        trainer = fit(module := seeded(make), tmp_path, 2, path=None, shuffle=False)
        trainer.test(module, texts(3, 1), verbose=False)
        trainer.save_checkpoint(tmp_path / "end.ckpt")
        fit(module, tmp_path, 2, path=tmp_path / "end.ckpt", shuffle=False, max_epochs=2)
        fit(unbroken := seeded(make), tmp_path, 2, path=None, shuffle=False, max_epochs=2)
        assert_equal(weights_of(module), weights_of(unbroken))

    assert_close(on_ranks(1, forked)[0], train_plainly(seeded(make), texts(SIZE, STEP), accumulation=3))
    on_ranks(2, twice)
