from functools import partial

import pytest
import torch
from ipu_runs import Classifier, assert_close, rows
from torch import nn
from torch.utils.data import BatchSampler, RandomSampler, default_collate

from restrike.plugins import IPUPlugin
from support import loaders
from support.runs import NOTED, assert_goes_on_exactly, assert_resumes_from_everywhere, run


class OwnBatchSampler(BatchSampler):
    pass


class Stateful:
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while self.position < 24:
            self.position += 2
            yield default_collate([loaders.sample(self.position - back) for back in (2, 1)])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


DATA = {
    "stateful iterable": Stateful,
    "DataLoader": lambda size=24: rows(size, shuffle=True),
    "pipeline": lambda size=24: loaders.pipeline(size, batch_size=2),
    "batch sampler": lambda: rows(24, 1, batch_sampler=OwnBatchSampler(RandomSampler(range(24)), 2, False)),
}


def scheduled(parameters, kind=torch.optim.Adam):
    optimizer = kind(parameters, lr=0.05)
    return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class Restless(Classifier):
    """Has dropout, buffers, moments, a falling rate, and a validation that draws at random and has a tail."""

    def __init__(self, data, optimizer=scheduled):
        super().__init__(optimizer, lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.3)))
        self.train_dataloader, self.val_dataloader = data, partial(rows, 11)

    def validation_step(self, batch, batch_idx):
        super().validation_step({**batch, "x": batch["x"] + torch.rand_like(batch["x"])}, batch_idx)


def layout(executor, iterations=2, replicas=2):
    accelerator = "cpu" if executor == "host" else "ipu"
    return {"plugins": lambda: [IPUPlugin(iterations, executor)], "ipus": replicas, "accelerator": accelerator}


def test_resumes_bit_for_bit_from_everywhere(executor, tmp_path):
    flags = {**layout(executor), "val_check_interval": 2, "num_sanity_val_steps": 0}
    assert_resumes_from_everywhere(partial(Restless, partial(DATA["DataLoader"], 16)), tmp_path, **flags)


def assert_resumes_mid_epoch(make, folder, **flags):
    assert_goes_on_exactly(make, folder, run(make, folder / "unbroken", resume=NOTED, **flags), 1, **flags)


@pytest.mark.parametrize("kind", DATA)
def test_each_kind_of_data_resumes_mid_epoch(kind, tmp_path):
    flags = {**layout("host", replicas=1), "accumulate_grad_batches": 2}
    assert_resumes_mid_epoch(partial(Restless, DATA[kind]), tmp_path, **flags)


def test_gradients_half_accumulated_by_the_cpu_plugin_are_used_or_named(poptorch, tmp_path):
    def make():
        model = Classifier(partial(torch.optim.SGD, lr=0.1))
        model.train_dataloader = partial(rows, 4)
        return model

    flags = {"max_epochs": 1, "most": 1}
    path = run(make, tmp_path, accumulate_grad_batches=2, **flags).saves[0][0]
    net = make().net
    for batch, weight in zip(rows(4), (0.5, 1), strict=True):
        (weight * nn.functional.cross_entropy(net(batch["x"]), batch["y"])).backward()
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    host = run(make, tmp_path / "host", resume=path, **layout("host", 1, 1), **flags)
    assert_close(host.module.net.state_dict(), net.state_dict())
    device = run(make, tmp_path / "device", resume=path, **layout("poptorch", 1, 1), **flags)
    changed, lost = device.warnings
    assert "accumulate_grad_batches was 2 and is now 1" in changed and "half-accumulated gradients" in lost


def test_a_poptorch_optimizer_resumes(executor, poptorch, tmp_path):
    make = partial(Restless, DATA["pipeline"], partial(scheduled, kind=poptorch.optim.AdamW))
    assert_resumes_mid_epoch(make, tmp_path, **layout(executor))


def test_a_file_saved_after_the_fit_holds_the_ipus_state(poptorch, tmp_path):
    make, flags = partial(Restless, DATA["pipeline"]), {**layout("poptorch"), "hooks": ()}
    run(make, tmp_path, max_epochs=1, **flags).trainer.save_checkpoint(tmp_path / "after.ckpt")
    assert run(make, tmp_path, resume=tmp_path / "after.ckpt", **flags).ending == run(make, tmp_path, **flags).ending


@pytest.mark.parametrize("kind", ["DataLoader", "pipeline"])
@pytest.mark.parametrize(
    ("before", "after"), [(layout("host"), layout("host", 1)), (layout("host"), {}), ({}, layout("host", 1, 1))]
)
def test_another_layout_or_plugin_loses_and_repeats_no_sample(kind, before, after, tmp_path):
    make = partial(Restless, DATA[kind])
    first = run(make, tmp_path / "first", max_epochs=1, most=2, **before)
    path, done = first.saves[1]
    second = run(make, tmp_path / "second", resume=path, max_epochs=1, most=0, **after)
    consumed = [index for entry in first.trace[:done] if entry[0] == "train" for index in entry[2]]
    assert consumed + second.module.samples() == first.module.samples() and len(first.module.samples()) == 24
    assert not second.warnings


@pytest.mark.parametrize(
    ("before", "after", "warning"),
    [
        (layout("poptorch"), layout("host"), "moments and the IPUs' random state"),
        (layout("poptorch"), {"accumulate_grad_batches": 2}, "state of a IPUPlugin"),
        (layout("host"), layout("poptorch", 1), "cannot take torch's optimizer moments"),
    ],
)
def test_weights_and_position_move_between_executors(before, after, warning, poptorch, tmp_path):
    def make():
        # So slight a momentum leaves a state to warn of, and changes nothing that the test could see.
        model = Classifier(partial(torch.optim.SGD, lr=0.1, momentum=1e-9))
        model.train_dataloader = partial(rows, 24)
        return model

    first = run(make, tmp_path / "first", max_epochs=1, most=1, **before)
    second = run(make, tmp_path / "second", resume=first.saves[0][0], max_epochs=1, most=0, **after)
    assert second.module.samples() == list(range(8, 24)) and second.trainer.global_step == 6
    assert_close(second.module.state_dict(), first.module.state_dict())
    expected = [warning] + ["accumulate_grad_batches was 1 and is now 2"] * ("accumulate_grad_batches" in after)
    assert all(words in message for words, message in zip(expected, second.warnings, strict=True))
