import re
from functools import partial

import pytest
from pytorch_lightning.callbacks import TQDMProgressBar
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader

from restrike import Trainer
from restrike.data import PipelineIterator
from restrike.plugins import SingleDevicePlugin
from support import loaders
from support.runs import BARE, Recorder, assert_resumes_from_everywhere


class Tripled(SingleDevicePlugin):
    def __init__(self):
        super().__init__()
        self.calls = []

    def on_reset_train_dataloader(self, dataloader):
        self.calls.append((self.lightning_module.trainer.state.stage.value, type(dataloader)))
        if isinstance(dataloader, PipelineIterator):
            return dataloader.pipeline.replace(batch_size=3 * dataloader.pipeline.batch_size)
        return DataLoader(dataloader.dataset, 3 * dataloader.batch_size, sampler=dataloader.sampler)

    on_reset_val_dataloader = on_reset_test_dataloader = on_reset_predict_dataloader = on_reset_train_dataloader


class AllStages(Recorder):
    def test_step(self, batch, batch_idx):
        self.trace.append(("test", len(batch["y"])))

    def predict_step(self, batch, batch_idx):
        return len(batch["y"])

    def test_dataloader(self):
        return self.make_val()

    predict_dataloader = test_dataloader

    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


SOURCES = {
    DataLoader: lambda size: DataLoader(loaders.Noisy(size), batch_size=2, shuffle=size > 30),
    PipelineIterator: lambda size: loaders.pipeline(size, batch_size=2),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_count_follows_a_tripled_batch(kind, capsys):
    plugin, model = Tripled(), AllStages(partial(SOURCES[kind], 96), partial(SOURCES[kind], 24))
    flags = {"limit_train_batches": 0.5, "val_check_interval": 0.5, "limit_val_batches": 0.75, "limit_test_batches": 2}
    flags |= {**BARE, "enable_progress_bar": True, "max_epochs": 2, "accumulate_grad_batches": 2}
    trainer = Trainer(plugins=[plugin], callbacks=[TQDMProgressBar()], num_sanity_val_steps=0, **flags)
    trainer.fit(model)
    trainer.test(model)
    assert trainer.predict(model) == [6] * 4
    assert [len(entry[5]) for entry in model.trace if entry[0] == "train"] == [6] * 16
    assert [entry[1:3] for entry in model.trace if entry[0] == "validate"] == [
        (step, batch) for step in (2, 4, 6, 8) for batch in range(3)
    ]
    assert model.estimate == trainer.global_step == 8
    assert plugin.calls == [(stage, kind) for stage in ("train", "validate", "test", "predict")]
    bars = set(re.findall(r"(Epoch|Validation|Testing|Predicting)[\w ]*: 100%.*?\| (\d+/\d+)", capsys.readouterr().out))
    assert bars == {("Epoch", "8/8"), ("Validation", "3/3"), ("Testing", "2/2"), ("Predicting", "4/4")}


def test_each_loader_is_reset_once_each_time_it_is_set_up():
    combined = CombinedLoader([SOURCES[DataLoader](12), SOURCES[PipelineIterator](12)])
    plugin, model = Tripled(), Recorder(lambda: combined, list)
    Trainer(strategy=plugin, max_epochs=2, reload_dataloaders_every_n_epochs=1, **BARE).fit(model)
    assert plugin.calls == [("train", DataLoader), ("train", PipelineIterator)] * 2
    assert [len(entry[5]) for entry in model.trace] == [12] * 4


def test_the_accelerator_forwards_to_the_plugin():
    trainer = Trainer(plugins=Tripled(), fast_dev_run=True, **BARE)
    trainer.fit(Recorder())
    trainer.training = True
    for stage in ("train", "val", "test", "predict"):
        assert getattr(trainer.accelerator, f"on_reset_{stage}_dataloader")(loaders.shuffled()).batch_size == 12


@pytest.mark.parametrize("kind", SOURCES)
def test_what_the_hook_returns_resumes_exactly(kind, tmp_path):
    assert_resumes_from_everywhere(
        partial(Recorder, partial(SOURCES[kind], 32)), tmp_path, plugins=lambda: [Tripled()], max_epochs=1
    )


def test_a_hook_that_forgets_to_return_is_named():
    class Forgetful(SingleDevicePlugin):
        def on_reset_train_dataloader(self, dataloader):
            pass

    with pytest.raises(TypeError, match="`on_reset_train_dataloader` returned None"):
        Trainer(plugins=[Forgetful()], max_epochs=1, **BARE).fit(Recorder())
