"""Both executors against stock Lightning. poptorch is the test double here."""

from functools import partial
from itertools import product

import pytest
import torch
from ipu_runs import Classifier, Seen, assert_close, ipu_trainer, rows, stock_trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.optim import SGD, AdamW, RMSprop

from support import loaders
from support.runs import TraceLogger


def assert_like_plain(executor, iterations, accumulation, replicas, make=Classifier, **flags):
    size = 2 * iterations * accumulation * replicas * 2
    ours, theirs = make(), make()
    trainer = ipu_trainer(executor, iterations, accumulation, replicas, max_epochs=2, **flags)
    trainer.fit(ours, rows(size), rows(19))
    stock = stock_trainer(accumulate_grad_batches=accumulation, max_epochs=2, **flags)
    stock.fit(theirs, rows(size, 2 * replicas), rows(19, 2 * replicas))
    assert_close(ours.state_dict(), theirs.state_dict())
    assert trainer.global_step == trainer.estimated_stepping_batches == stock.global_step == 4 * iterations
    names = ("val_loss", "accuracy", "index_sum", "largest", "loss_epoch")
    assert_close(*({name: one.callback_metrics[name] for name in names} for one in (trainer, stock)))


@pytest.mark.parametrize("layout", product([1, 3], [1, 2], [1, 2, 3]), ids=str)
def test_the_host_equals_plain_training(layout):
    assert_like_plain("host", *layout)


@pytest.mark.parametrize("layout", [(1, 1, 1), (3, 1, 1), (2, 3, 2)], ids=str)
def test_poptorch_equals_plain_training(layout, poptorch):
    assert_like_plain("poptorch", *layout)


def in_groups(parameters):
    first, *rest = parameters
    return SGD([{"params": [first], "lr": 0.3, "momentum": 0.8}, {"params": rest}], lr=0.1)


@pytest.mark.parametrize("optimizer", [in_groups, partial(AdamW, weight_decay=0), partial(RMSprop, centered=True)])
def test_a_twin_has_its_optimizers_settings(optimizer, poptorch):
    assert_like_plain("poptorch", 2, 1, 1, partial(Classifier, optimizer))
    assert isinstance(poptorch.machine.state.compiled[0]._optimizer, poptorch.optim.Optimizer)


def test_gradients_are_clipped(executor):
    assert_like_plain(executor, 2, 2, 1, partial(Classifier, partial(SGD, lr=1.0)), gradient_clip_val=0.05)


def test_the_rate_is_held_for_a_host_batch_and_buffers_are_the_first_replicas(executor):
    def scheduled(parameters):
        optimizer = SGD(parameters, lr=0.2)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}]

    ours, net = (Classifier(scheduled, partial(nn.BatchNorm1d, 6)) for _ in range(2))
    ipu_trainer(executor, 2, 1, 2).fit(ours, rows(48, 4))
    net, x, y = net.net, torch.from_numpy(loaders.X[:48]).view(6, 2, 4, 4), torch.from_numpy(loaders.Y[:48])
    for update in range(6):
        optimizer = SGD(net.parameters(), lr=0.2 * 0.8 ** (update - update % 2))
        optimizer.zero_grad()
        for replica, labels in enumerate(y.view(6, 2, 4)[update]):
            own = {name: buffer.clone() for name, buffer in net.named_buffers() if replica}
            logits = torch.func.functional_call(net, own, x[update, replica])
            (nn.functional.cross_entropy(logits, labels) / 2).backward()
        optimizer.step()
    assert_close(ours.net.state_dict(), net.state_dict())


def test_steps_that_are_stepped_over_still_trigger(executor, tmp_path):
    saver, logged = ModelCheckpoint(tmp_path / "files", "{step}", every_n_train_steps=5, save_top_k=-1), []
    flags = {"enable_checkpointing": True, "logger": TraceLogger(logged), "log_every_n_steps": 4, "max_steps": 10}
    trainer = ipu_trainer(executor, 3, 2, 1, callbacks=[saver], **flags)
    trainer.fit(Classifier(), rows(120))
    assert trainer.global_step == 12
    assert {path.stem for path in (tmp_path / "files").iterdir()} == {"step=6", "step=12"}
    assert [step for _, step, values in logged if "loss_step" in values] == [5, 8, 11]


def test_hooks_get_the_host_batch_and_the_joined_outputs(executor):
    ipu_trainer(executor, 2, 3, 2, callbacks=[seen := Seen()]).fit(Classifier(), rows(48))
    for number, (batch, outputs) in enumerate(zip(seen.batches, seen.outputs, strict=True)):
        assert batch["index"].tolist() == outputs["index"].tolist() == list(range(24 * number, 24 * number + 24))
        assert [int(one) for one in outputs["batch_idx"]] == [number] * 12
        assert outputs["loss"].shape == () and outputs["index"].dtype == torch.int64
    assert number == 1


def test_evaluation_of_several_loaders_loses_no_sample(executor):
    def data(**options):
        # The tail of the second, and all of the third, could be cut into as many parts as a host batch.
        return [rows(19, **options), rows(16, 3, **options), rows(4, **options), loaders.pipeline(21, batch_size=2)]

    ours = ipu_trainer(executor).test(Classifier(), data(drop_last=True), verbose=False)
    theirs = stock_trainer().test(Classifier(), [*data()[:3], data()[3].iterator()], verbose=False)
    assert [one[f"index_sum/dataloader_idx_{number}"] for number, one in enumerate(ours)] == [171, 120, 6, 210]
    assert_close(ours, theirs)


def test_prediction_gives_every_row_in_order(executor):
    model = Classifier()
    predictions = ipu_trainer(executor).predict(model, rows(19))
    assert [len(one["index"]) for one in predictions] == [8, 8, 3]
    assert torch.cat([one["index"] for one in predictions]).tolist() == list(range(19))
    assert_close(torch.cat([one["logits"] for one in predictions]), model.net(torch.from_numpy(loaders.X[:19])))


@pytest.mark.gpu
def test_the_host_executor_on_a_gpu():
    trainer, stock = ipu_trainer(accelerator="gpu"), stock_trainer()
    trainer.fit(ours := Classifier(), rows(32), rows(19))
    stock.fit(theirs := Classifier(), rows(32, 4), rows(19, 4))
    assert trainer.strategy.root_device.type == "cuda"
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)


def test_on_real_ipus():
    if not pytest.importorskip("poptorch", reason="needs Graphcore's SDK").ipuHardwareIsAvailable(2):
        pytest.skip("needs two IPUs")
    assert_like_plain("poptorch", 2, 2, 2, partial(Classifier, partial(SGD, lr=0.1, momentum=0.9)))
