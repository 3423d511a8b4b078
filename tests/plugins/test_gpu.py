from functools import partial

import pytest
import pytorch_lightning as pl
import torch

from restrike import Trainer, seed_everything
from restrike.accelerators import GPUAccelerator
from restrike.plugins import GPUPlugin
from support import loaders
from support.runs import BARE, Recorder, assert_resumes_from_everywhere

pytestmark = pytest.mark.gpu
ON_GPU = {**BARE, "accelerator": "auto"}


@pytest.mark.parametrize(
    "flags",
    [
        {"gpus": 1},
        {"gpus": [0]},
        {"accelerator": "gpu", "devices": 1},
        {"plugins": [GPUPlugin()]},
        {"strategy": GPUPlugin(0)},
    ],
)
def test_flags_choose_the_gpu_plugin(flags):
    trainer = Trainer(**{**ON_GPU, **flags})
    assert (type(trainer.training_type_plugin), type(trainer.accelerator)) == (GPUPlugin, GPUAccelerator)
    assert trainer.strategy.root_device == torch.device("cuda", 0)


def test_batches_cross_from_pinned_memory():
    class Watching(Recorder):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            pinned = batch["x"].is_pinned()
            batch = super().transfer_batch_to_device(batch, device, dataloader_idx)
            seen.add((pinned, batch["x"].device.type))
            return batch

    seen = set()
    Trainer(gpus=1, max_epochs=1, **ON_GPU).fit(Watching())
    assert seen == {(True, "cuda")}


def test_weights_equal_lightnings():
    weights = []
    for trainer_class in (Trainer, pl.Trainer):
        seed_everything(1)
        trainer_class(**{**BARE, "accelerator": "gpu"}, devices=1, max_epochs=2).fit(model := Recorder())
        weights.append([value.tolist() for value in model.parameters()])
    assert weights[0] == weights[1]


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("source", [loaders.pipeline, loaders.shuffled])
def test_dropout_on_the_device_resumes_exactly(source, precision, tmp_path):
    flags = {"accelerator": "gpu", "devices": 1, "precision": precision, "accumulate_grad_batches": 2}
    assert_resumes_from_everywhere(partial(Recorder, source), tmp_path, **flags)
