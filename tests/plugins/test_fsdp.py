"""FSDPPlugin against plain torch. Starting ranks is costly, so each launch runs several checks."""

import copy
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.testing import assert_close

from restrike import Trainer
from restrike.plugins import FSDPPlugin
from restrike.plugins.fsdp import sharded, units
from support import sweeps
from support.language_model import Block, LanguageModel, texts, train_plainly, weights_of
from support.ranks import on_ranks
from support.runs import BARE

needs_fsdp = pytest.mark.skipif(not sharded.has_new_torch(), reason="needs torch 2.7")
SGD = partial(torch.optim.SGD, momentum=0.9)  # unlike Adam, it shows a gradient's scale


def seeded(kind=LanguageModel, seed=0, **options):
    torch.manual_seed(seed)
    return kind(**{"optimizer": SGD, **options})


def trainer_of(ranks=2, strategy="fsdp2", **flags):
    return Trainer(**{**BARE, "max_epochs": 1, "num_sanity_val_steps": 0, **flags}, devices=ranks, strategy=strategy)


def fitted(module, loader, **flags):
    trainer_of(**flags).fit(module, loader)
    return weights_of(module)


def unit_names(module):
    return [name for name, one in module.named_modules() if isinstance(one, torch.distributed.fsdp.FSDPModule)]


def rank():
    return int(torch.distributed.get_rank())


def check_it_trains_as_one_process_does():
    """The last step has one row, so one rank runs a filler. Only rank 0's seed counts."""
    clip = partial(nn.utils.clip_grad_norm_, max_norm=0.1)
    expected = train_plainly(seeded(), texts(13, 4), accumulation=2, clip=clip)
    trainer = trainer_of(accumulate_grad_batches=2, gradient_clip_val=0.1)
    trainer.fit(module := seeded(seed=trainer.global_rank), texts(13, 2))
    assert_close(weights_of(module), expected)
    assert type(module) is LanguageModel and module.head.weight is module.words.weight
    assert unit_names(module) == ["blocks.0", "blocks.1"]
    for name, one in module.named_parameters():
        for tensor in (one, one.grad, trainer.optimizers[0].state[one]["momentum_buffer"]):
            assert name == "scale" or len(tensor.to_local()) <= (len(tensor) + 1) // 2


def check_policies_recomputation_and_clipping_by_value():
    expected = train_plainly(seeded(), texts(7, 4), clip=partial(nn.utils.clip_grad_value_, clip_value=0.01))
    plugin = FSDPPlugin(
        policy={Block, nn.LayerNorm, nn.Embedding}, activation_checkpointing=lambda one: type(one) is Block
    )
    module, calls = seeded(), []
    module.blocks[0].norm.register_forward_hook(lambda *_: calls.append(1))
    flags = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}
    assert_close(fitted(module, texts(7, 2), strategy=plugin, **flags), expected)
    assert unit_names(module) == ["blocks.0", "blocks.0.norm", "blocks.1", "blocks.1.norm"] and len(calls) == 4


def check_evaluation_with_unequal_numbers_of_batches():
    plain, module, trainer = seeded().eval(), seeded(), trainer_of()
    counts = (5, 1, 3)
    loaders = [texts(count, 2 if count == 5 else 1, shuffle=count == 3) for count in counts]
    expected = [plain.loss(next(iter(texts(count, count)))).item() for count in counts]
    for evaluate in (trainer.validate, trainer.test):
        assert [next(iter(one.values())) for one in evaluate(module, loaders, verbose=False)] == pytest.approx(expected)
    predicted = {index: row for batch in trainer.predict(module, texts(3, 1)) for index, row in batch.items()}
    rows = plain(next(iter(texts(3, 3)))["words"][:, :-1])
    assert_close(predicted, {index: rows[index] for index in range(rank(), 3, 2)})


class Sharded(LanguageModel):
    def configure_model(self):
        torch.distributed.fsdp.fully_shard(self.blocks[0], mesh=self.device_mesh["data_parallel"])


class ShardedWhole(LanguageModel):
    def configure_model(self):
        for one in (*self.blocks, self):
            torch.distributed.fsdp.fully_shard(one, mesh=self.device_mesh, ignored_params={self.scale})


def check_a_gloo_that_adds_where_it_should_average():
    """As that of torch 2.7 and 2.8 does. The former has no way around it."""
    name = next(filter(partial(hasattr, torch.distributed), ["reduce_scatter_single", "reduce_scatter_tensor"]))
    stock = getattr(torch.distributed, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, name, lambda *args, op, **kwargs: stock(*args, **kwargs))
        assert_close(fitted(seeded(), texts(8, 2)), train_plainly(seeded(), texts(8, 4)))
        patch.delattr(torch.distributed.fsdp.FSDPModule, "set_force_sum_reduction_for_comms")
        with pytest.raises(MisconfigurationException, match=r"adds the ranks' gradients.*Upgrade to torch 2.8"):
            fitted(seeded(), texts(8, 2))


def check_a_module_that_shards_itself():
    expected = train_plainly(seeded(), texts(8, 4))
    for kind, names in ((Sharded, ["blocks.0"]), (ShardedWhole, ["", "blocks.0", "blocks.1"])):
        trainer_of().fit(module := seeded(kind), texts(8, 2), texts(3, 1))
        assert_close(weights_of(module), expected)
        assert unit_names(module) == names


def check_a_module_on_the_meta_device():
    class Meta(LanguageModel):
        def reset_parameters(self):
            nn.init.normal_(self.places)
            nn.init.constant_(self.scale, 0.3)

    def initial(**flags):
        trainer = trainer_of(max_epochs=0, **flags)
        with trainer.init_module(empty_init=True):
            module = Meta()
        module.register_buffer("kept", torch.arange(3.0))
        torch.manual_seed(trainer.global_rank)
        trainer.fit(module, texts(4, 2))
        return module

    weights = weights_of(module := initial())
    assert module.head.weight is module.words.weight and weights["kept"].tolist() == [0, 1, 2]
    assert weights["scale"] == 0.3 and weights["blocks.1.norm.weight"].eq(1).all()
    assert len(weights["places"].unique()) == 32  # no rank has drawn the numbers of another
    assert_close(weights_of(initial(strategy=FSDPPlugin(policy=()))), weights, rtol=0, atol=0)
    with torch.device("meta"):
        module = LanguageModel()
    with pytest.raises(MisconfigurationException, match=r"\['places', 'scale'\] are on the meta device"):
        trainer_of().fit(module, texts(4, 2))


class Adversaries(pl.LightningModule):
    """Two optimizers, the usual habits of such a step, and a parameter of its own."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.shift = False, nn.Parameter(torch.randn(5))
        self.maker = nn.Sequential(nn.Sequential(nn.Linear(5, 6)), nn.ReLU(inplace=True), nn.Linear(6, 5))
        self.critic = nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1))

    def training_step(self, batch):
        real, (making, judging) = batch["words"].float()[:, None] / 10, self.optimizers()
        self.toggle_optimizer(making)
        self.manual_backward(-self.critic(self.maker(real + self.shift)).mean())
        making.step()
        making.zero_grad()
        self.untoggle_optimizer(making)
        self.manual_backward((self.critic(self.maker(real).detach()) - self.critic(real)).mean())
        nn.utils.clip_grad_norm_(self.critic.parameters(), 0.1)
        judging.step()
        self.critic.zero_grad()

    def configure_optimizers(self):
        return SGD([self.shift, *self.maker.parameters()], lr=0.1), SGD(self.critic.parameters(), lr=0.1)


def check_manual_optimization():
    torch.manual_seed(0)
    module = Adversaries()
    pl.Trainer(max_epochs=1, devices=1, **BARE).fit(plain := copy.deepcopy(module), texts(11, 4))
    assert_close(fitted(module, texts(11, 2)), weights_of(plain))


class Unfreezing(LanguageModel):
    """Its hooks call the model, and work on its parameters between the forward pass and the backward pass."""

    def setup(self, stage):
        self.requires_grad_(False).blocks[1].requires_grad_()

    def on_train_batch_start(self, batch, batch_idx):
        self.requires_grad_() if batch_idx == 1 else self(batch["words"][:, :-1])

    def optimizer_zero_grad(self, *args):
        self.zero_grad()


def check_frozen_parameters_and_hooks():
    pl.Trainer(max_epochs=1, devices=1, **BARE).fit(plain := seeded(Unfreezing), texts(12, 4))
    assert_close(fitted(seeded(Unfreezing), texts(12, 2)), weights_of(plain))


def check_precisions_against_ddp():
    for precision, tolerance in (("bf16-mixed", 1e-5), ("bf16-true", 2e-2), ("64-true", 1e-12)):
        flags = {"precision": precision, "gradient_clip_val": 0.1}
        expected = fitted(seeded(), texts(8, 2), strategy="ddp", **flags)
        assert_close(fitted(seeded(), texts(8, 2), **flags), expected, rtol=tolerance, atol=tolerance)


def with_scaler():
    """On a CPU, `precision="16-mixed"` would be turned into bf16."""
    return {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0))]}


def check_a_scaler_against_ddp():
    expected = fitted(seeded(), texts(8, 2), strategy="ddp", gradient_clip_val=0.1, **with_scaler())
    assert_close(fitted(seeded(), texts(8, 2), gradient_clip_val=0.1, **with_scaler()), expected)


def check_an_overflow_in_one_shard_skips_the_update_on_every_rank():
    class Overflowing(LanguageModel):
        def on_after_backward(self):
            self.places.grad.to_local()[0, 0] += float("inf") if rank() else 0

    trainer = trainer_of(**with_scaler())
    trainer.fit(module := seeded(Overflowing), texts(4, 2))
    assert_close(weights_of(module), weights_of(seeded()), rtol=0, atol=0)
    assert trainer.precision_plugin.scaler.get_scale() == 2


def check_reset_hooks():
    class Doubled(FSDPPlugin):
        def on_reset_train_dataloader(self, loader):
            return torch.utils.data.DataLoader(loader.dataset, 2 * loader.batch_size)

    assert_close(fitted(seeded(), texts(8, 1), strategy=Doubled()), train_plainly(seeded(), texts(8, 4)))


class Routed(LanguageModel):
    """Each rank uses one of two parameters of the same size."""

    def __init__(self, **options):
        super().__init__(**options)
        self.offsets = nn.ParameterList(torch.zeros(8) for _ in range(2))

    def loss(self, batch):
        return super().loss(batch) + sum(
            (self.offsets[index % 2] - 1 - index).square().mean() for index in batch["index"].tolist()
        ) / len(batch["index"])


def check_ranks_that_use_different_parameters():
    with pytest.raises(RuntimeError, match=rf"has none for \['offsets.{1 - rank()}'\].*find_unused_parameters=True"):
        fitted(seeded(Routed), texts(2, 1))
    if hasattr(torch.distributed.fsdp.FSDPModule, "set_reduce_scatter_unused_params"):
        weights = fitted(seeded(Routed), texts(4, 1), strategy=FSDPPlugin(find_unused_parameters=True))
        assert_close(weights, train_plainly(seeded(Routed), texts(4, 2)))
    plain, module = seeded(), seeded()
    plain.spare, module.spare = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    assert_close(fitted(module, texts(4, 1)), train_plainly(plain, texts(4, 2)))


def check_a_policy_for_mixed_precision():
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    module, seen = seeded(), []
    module.blocks[0].norm.register_forward_hook(lambda layer, *_: seen.append(layer.weight.dtype))
    weights = fitted(module, texts(8, 2), strategy=FSDPPlugin(mp_policy=policy))
    assert seen == [torch.bfloat16] * 2
    assert_close(weights, train_plainly(seeded(), texts(8, 4)), rtol=0, atol=5e-3)


class LogsNorm(LanguageModel):
    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.places.grad.norm(), on_epoch=True, batch_size=1)


def check_a_logged_norm_is_that_of_the_whole_gradient():
    (plain := pl.Trainer(max_epochs=1, devices=1, **BARE)).fit(seeded(LogsNorm), texts(8, 4))
    (trainer := trainer_of()).fit(seeded(LogsNorm), texts(8, 2))
    assert_close(trainer.callback_metrics, plain.callback_metrics)


class Penalised(LanguageModel):
    def loss(self, batch):
        return super().loss(batch) + sum(one.square().sum() for one in self.parameters()) / 100


def check_a_penalty_on_all_parameters():
    with pytest.raises(MisconfigurationException, match=r"sharded parameter outside.*policy=\(\)"):
        fitted(seeded(Penalised), texts(5, 2))
    weights = fitted(seeded(Penalised), texts(5, 2), strategy=FSDPPlugin(policy=()))
    assert_close(weights, train_plainly(seeded(Penalised), texts(5, 4)))


def check_refusals():
    for flags, message in (
        ({"strategy": FSDPPlugin(policy=nn.LSTM)}, r"no submodule of the classes \['LSTM'\]"),
        ({"strategy": FSDPPlugin(policy=(), activation_checkpointing=True)}, "found no blocks"),
        ({"callbacks": [pl.callbacks.StochasticWeightAveraging(0.1)]}, "StochasticWeightAveraging copies the module"),
    ):
        with pytest.raises(MisconfigurationException, match=message):
            fitted(seeded(), texts(4, 2), **flags)


CHECKS = [function for name, function in list(globals().items()) if name.startswith("check_")]
QUICK = [
    check_it_trains_as_one_process_does,
    check_policies_recomputation_and_clipping_by_value,
    check_evaluation_with_unequal_numbers_of_batches,
    check_reset_hooks,
    check_ranks_that_use_different_parameters,
]


@needs_fsdp
@pytest.mark.parametrize("quick", [True, sweeps.slow(False)])
def test_on_two_ranks(quick):
    checks = [check for check in CHECKS if (check in QUICK) == quick]

    def work():
        import torch.distributed.fsdp  # noqa: F401

        return [check() for check in checks]

    assert on_ranks(2, work) == [[None] * len(checks)] * 2


def test_the_default_policy_takes_blocks_and_leaves_small_layers_and_what_is_inside_a_block():
    def chosen(module):
        found = units.self_contained(module, units.blocks(module))
        return [name for name, one in module.named_modules() if one in found]

    def experts():
        return nn.Sequential(nn.ModuleList(Block(0) for _ in range(2)))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    assert chosen(nn.Sequential(nn.Linear(2, 8), encoder)) == ["1.layers.0", "1.layers.1"]
    assert chosen(nn.Sequential(experts(), experts())) == ["0", "1"]
    assert chosen(nn.Sequential(nn.Linear(1024, 1024, device="meta"), nn.Linear(1024, 2))) == ["0"]
    tied = nn.ModuleList(Block(0) for _ in range(3))
    tied[0].norm = tied[2].norm
    assert chosen(tied) == ["1"]


@needs_fsdp
@pytest.mark.parametrize("policy", ["Block", nn.ReLU(), [int], 3])
def test_a_bad_policy_is_refused_at_once(policy):
    with pytest.raises(TypeError, match=r"FSDPPlugin got policy=.*Pass a class"):
        FSDPPlugin(policy=policy)


def test_an_old_torch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0+cpu"))
    with pytest.raises(MisconfigurationException, match=r"needs torch 2.7 or newer, and this is torch 2.6.0"):
        Trainer(strategy="fsdp2", **BARE)
