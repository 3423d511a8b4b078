"""Schedule-free optimizers keep other weights in train mode than in eval mode, and hooks switch between them."""

import pytest
import torch

from support.new_process import assert_resumes_in_new_process
from support.runs import Recorder, run

schedulefree = pytest.importorskip("schedulefree")

OPTIMIZERS = {
    "adamw": lambda parameters: schedulefree.AdamWScheduleFree(parameters, lr=0.05, warmup_steps=3),
    "sgd": lambda parameters: schedulefree.SGDScheduleFree(parameters, lr=0.05),
    "radam": lambda parameters: schedulefree.RAdamScheduleFree(parameters, lr=0.05),
}


class ScheduleFree(Recorder):
    def __init__(self, name="adamw"):
        super().__init__()
        self.name = name

    def configure_optimizers(self):
        return OPTIMIZERS[self.name](self.parameters())

    def switch(self, mode):
        for optimizer in self.trainer.optimizers:
            getattr(optimizer, mode)()


class AtEachEpoch(ScheduleFree):
    def on_train_epoch_start(self):
        self.switch("train")

    def on_validation_start(self):
        self.switch("eval")


class AroundValidation(ScheduleFree):
    def on_train_start(self):
        self.switch("train")

    def on_validation_start(self):
        self.switch("eval")

    def on_validation_end(self):
        self.switch("train")


class AtEachBatch(ScheduleFree):
    def on_train_batch_start(self, batch, batch_idx):
        self.switch("train")

    def on_validation_start(self):
        self.switch("eval")


class AtTheEnd(AtEachEpoch):
    def on_train_start(self):
        self.switch("train")

    def on_train_end(self):
        self.switch("eval")


@pytest.mark.parametrize(
    ("habit", "name"),
    [
        (AtTheEnd, "adamw"),
        pytest.param(AtEachEpoch, "sgd", marks=pytest.mark.slow),
        pytest.param(AroundValidation, "radam", marks=pytest.mark.slow),
        pytest.param(AtEachBatch, "adamw", marks=pytest.mark.slow),
    ],
)
def test_resumes_exactly_in_either_mode(habit, name, tmp_path):
    batches = len(habit().train_dataloader())
    inside, after_validation, after_epoch = 1, batches, batches + 1
    assert_resumes_in_new_process(lambda: habit(name), tmp_path, saves=[inside, after_validation, after_epoch])


def test_a_run_that_a_limit_ended_in_eval_mode_goes_on_with_a_warning(tmp_path):
    unbroken = run(AtTheEnd, tmp_path, most=0)
    run(AtTheEnd, tmp_path, most=0, max_steps=2).trainer.save_checkpoint("short.ckpt")
    resumed = run(AtTheEnd, tmp_path, resume="short.ckpt", most=0)
    torch.testing.assert_close(resumed.module.state_dict(), unbroken.module.state_dict())
    assert any("rounded differently" in message for message in resumed.warnings)
