import pickle

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from restrike.data import Pipeline, PipelineDataModule, readers

STAGES = ["train", "val", "test", "predict"]


def numbers(size):
    return Pipeline(readers.arrays(x=np.arange(size, dtype=np.float32)), batch_size=2)


def values(iterator):
    return [value for batch in iterator for value in batch["x"].tolist()]


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_gives_iterators_in_the_structure_of_its_pipelines(stage):
    def loaders(pipelines):
        module = pickle.loads(pickle.dumps(PipelineDataModule(**{stage: pipelines})))
        return getattr(module, f"{stage}_dataloader")()

    assert values(loaders(numbers(3))) == [0, 1, 2]
    assert [values(iterator) for iterator in loaders([numbers(1), numbers(2)])] == [[0], [0, 1]]
    assert {name: values(iterator) for name, iterator in loaders({"a": numbers(2)}).items()} == {"a": [0, 1]}


def test_a_subclass_may_mix_overrides_with_pipelines_passed_in():
    class Module(PipelineDataModule):
        def __init__(self):
            super().__init__(val=numbers(1))

        def setup(self, stage):
            self.size = 3

        def train_pipeline(self):
            return numbers(self.size)

    module = Module()
    module.setup("fit")
    assert (values(module.train_dataloader()), values(module.val_dataloader())) == ([0, 1, 2], [0])


@pytest.mark.parametrize("stage", ["train", "test", "predict"])
def test_a_missing_pipeline_is_named(stage):
    with pytest.raises(ValueError, match=rf"no {stage} pipeline.*{stage}_pipeline\(\)"):
        getattr(PipelineDataModule(), f"{stage}_dataloader")()


def test_what_is_not_a_pipeline_is_refused_at_once():
    with pytest.raises(TypeError, match="The val pipeline is a DataLoader"):
        PipelineDataModule(val=torch.utils.data.DataLoader([1]))


@pytest.mark.filterwarnings("ignore")
def test_stock_lightning_trains_whole_epochs_and_skips_a_missing_validation():
    seen = []

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch, batch_idx):
            seen.extend(batch["x"].tolist())
            return (batch["x"] * self.weight).sum()

        def validation_step(self, batch, batch_idx):
            seen.append("validation")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    pl.Trainer(max_epochs=3, accelerator="cpu", barebones=True).fit(Model(), PipelineDataModule(train=numbers(3)))
    assert seen == [0, 1, 2] * 3
