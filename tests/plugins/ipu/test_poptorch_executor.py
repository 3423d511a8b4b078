"""What only the poptorch executor does, against the test double; and that the double is strict."""

import json
import os
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torchmetrics
from ipu_runs import FLAGS, Classifier, assert_close, ipu_trainer, rows, stock_trainer
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn

from restrike import Trainer
from restrike.plugins import IPUPlugin


def test_each_step_is_compiled_once_and_the_host_does_no_training(poptorch):
    class Watched(Classifier):
        def on_train_batch_start(self, *args):
            self.trace.append(("downloads", machine.downloads))

    machine, model = poptorch.machine.state, Watched()
    gradients = []
    model.net[0].weight.register_hook(gradients.append)
    ipu_trainer("poptorch", max_epochs=2, num_sanity_val_steps=1).fit(model, rows(24), rows(16))
    assert [one.training for one in machine.compiled] == [False, True] and model.python_calls == 1
    assert [entry[1] for entry in model.trace if entry[0] == "downloads"] == [0, 0, 0, 1, 1, 1] and not gradients
    assert machine.attached is None and not any(one.isCompiled() for one in machine.compiled)
    assert {type(one) for one in model.parameters()} == {nn.Parameter}


def test_an_error_releases_the_ipus_and_the_module_trains_again(poptorch):
    model, fail = Classifier(), LambdaCallback(on_train_batch_end=lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ipu_trainer("poptorch", callbacks=[fail]).fit(model, rows(16))
    assert poptorch.machine.state.attached is None
    ipu_trainer("poptorch").fit(model, rows(16))
    assert model.samples() == list(range(16))


def test_a_metric_collection_is_updated_on_the_host(poptorch):
    class Measured(Classifier):
        def __init__(self):
            super().__init__()
            kinds = (torchmetrics.Accuracy, torchmetrics.CohenKappa)
            self.scores = torchmetrics.MetricCollection([kind("multiclass", num_classes=2) for kind in kinds])

        def test_step(self, batch):
            self.scores.update(self.net(batch["x"]), target=batch["y"])
            self.log_dict(self.scores)

    ours, theirs = (one.test(Measured(), rows(35), verbose=False) for one in (ipu_trainer("poptorch"), stock_trainer()))
    assert ours == theirs and len(ours[0]) == 2


def test_what_tracing_would_freeze_is_named(poptorch):
    class Constant(Classifier):
        def test_step(self, batch):
            self.log("rate", 0.5)

        def predict_step(self, batch):
            return SimpleNamespace(x=batch["x"])

        def validation_step(self, batch):
            self.log("now", self.accuracy(self.net(batch["x"]), batch["y"]))

    with pytest.warns(UserWarning, match=r"self.log\('rate'.*fixes when it compiles"):
        assert ipu_trainer("poptorch").test(Constant(), rows(8), verbose=False) == [{"rate": 0.5}]
    with pytest.raises(ValueError, match="pass the metric itself"):
        ipu_trainer("poptorch").validate(Constant(), rows(8))
    with pytest.raises(TypeError, match="SimpleNamespace, which cannot come back"):
        ipu_trainer("poptorch").predict(Constant(), rows(8))
    with pytest.raises(TypeError, match=r"list of str.*constant"):
        ipu_trainer("poptorch").test(Constant(), rows(8, collate_fn=lambda samples: [torch.ones(8), ["a"] * 8]))


def test_a_traced_step_sees_32_bits_and_the_host_gets_int64_back(poptorch):
    class Typed(Classifier):
        def predict_step(self, batch):
            self.seen = batch["index"].dtype, self.net(batch["x"]).argmax(1).dtype
            return batch["index"]

    outputs = ipu_trainer("poptorch").predict(model := Typed(), rows(8))
    assert model.seen == (torch.int32, torch.int32) and outputs[0].dtype == torch.int64
    large = rows(8, collate_fn=lambda samples: {"x": torch.ones(8, 4), "index": torch.full((8,), 2**31)})
    with pytest.warns(UserWarning, match="`predict_step` holds integers beyond 32 bits"):
        ipu_trainer("poptorch").predict(Typed(), large)


def test_uneven_batches_do_not_run_on_the_host_unnoticed(poptorch):
    batches = [[index] * size for index, size in enumerate([2] * 4 + [1] * 8)]
    with pytest.warns(UserWarning, match="More than one batch for `test_step`"):
        ipu_trainer("poptorch").test(Classifier(), rows(12, 1, batch_sampler=batches), verbose=False)


def test_half_precision(poptorch):
    make = partial(Classifier, partial(torch.optim.SGD, lr=0.1))
    trainer, stock = ipu_trainer("poptorch", precision="16-true"), stock_trainer()
    trainer.fit(ours := make(), rows(16), rows(11))
    stock.fit(make(), rows(16, 4), rows(11))
    graph = poptorch.machine.state.compiled[0]
    assert graph._signature[1][0][1] == torch.float16 and {one.dtype for one in ours.parameters()} == {torch.float16}
    assert abs(trainer.callback_metrics["val_loss"] - stock.callback_metrics["val_loss"]) < 2e-3


def test_the_users_options_are_used_and_left_unchanged(executor, poptorch):
    training, inference = poptorch.Options().replicationFactor(2), poptorch.Options().replicationFactor(2)
    training.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    training._freeze()
    plugin = IPUPlugin(1, executor, training, inference.deviceIterations(3))
    trainer = Trainer(plugins=[plugin], **FLAGS)
    trainer.fit(ours := Classifier(partial(torch.optim.SGD, lr=0.1)), rows(16), rows(24))
    stock_trainer().fit(theirs := Classifier(partial(torch.optim.SGD, lr=0.2)), rows(16, 4))
    assert_close(ours.state_dict(), theirs.state_dict())
    assert trainer.num_val_batches == [2] and inference.defaultOutputMode() and not inference.frozen


def test_autoreport_is_set_only_for_the_run(poptorch, monkeypatch, tmp_path):
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"mine": "1"}')
    Trainer(plugins=[IPUPlugin(autoreport=True, autoreport_dir=tmp_path)], **FLAGS).fit(Classifier(), rows(2))
    expected = {"mine": "1", "autoReport.all": "true", "autoReport.directory": str(tmp_path)}
    assert json.loads(poptorch.machine.state.compiled[0].engine_options) == expected
    assert os.environ["POPLAR_ENGINE_OPTIONS"] == '{"mine": "1"}'


def test_a_scheduler_has_no_cause_to_warn(poptorch):
    def scheduled(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)  # it also moves the momentum
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*optimizer.step")
        ipu_trainer("poptorch", 1, 1, 1).fit(ours := Classifier(scheduled), rows(16))
    stock_trainer().fit(theirs := Classifier(scheduled), rows(16))
    assert_close(ours.state_dict(), theirs.state_dict())


class Scaled(nn.Linear):
    def forward(self, x, scale):
        return nn.functional.mse_loss(super().forward(x) * scale, x)


def test_the_double_enforces_the_contract(poptorch):
    options, net, x = poptorch.Options().deviceIterations(2), Scaled(1, 1), torch.ones(4, 1)
    training = poptorch.trainingModel(net, options, torch.optim.SGD(net.parameters(), lr=0.1))
    inference = poptorch.inferenceModel(net, options)
    with pytest.raises(AttributeError, match="Can't modify"):
        options.deviceIterations(3)
    with pytest.raises(RuntimeError, match="already been wrapped"):
        poptorch.trainingModel(net)
    with pytest.raises(poptorch.Error, match="not been compiled"):
        training.detachFromDevice()
    with pytest.raises(AssertionError, match="Invalid batch dimension"):
        training(x[:3], 1)
    assert training(x, 1).shape == ()
    for changed in ((x, 2), (x[:2], 1), (x.half(), 1)):
        with pytest.raises(poptorch.Error, match="don't match"):
            training(*changed)
    with pytest.raises(poptorch.Error, match="already attached"):
        training.attachToDevice()
    with pytest.raises(poptorch.Error, match="Failed to acquire"):
        inference(x, 1)
    training.detachFromDevice()
    with pytest.raises(poptorch.Error, match="not attached"):
        training.detachFromDevice()
    assert inference(x, 1).shape == (2,)


@pytest.mark.parametrize(
    ("extra", "reason"),
    [(lambda x: x.sum().item(), "(?i)meta"), (lambda x: nn.functional.mse_loss(x, x), "Multiple independent losses")],
)
def test_the_double_cannot_trace_what_an_ipu_cannot(extra, reason, poptorch):
    class Untraceable(Classifier):
        def training_step(self, batch, batch_idx):
            self.log("extra", extra(batch["x"]))
            return super().training_step(batch, batch_idx)

    with pytest.raises((RuntimeError, poptorch.Error), match=reason):
        ipu_trainer("poptorch").fit(Untraceable(), rows(8))
