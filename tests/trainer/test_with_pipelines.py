import os
import signal
import threading
from contextlib import nullcontext
from multiprocessing import active_children

import pytest
from pytorch_lightning.callbacks import BasePredictionWriter

from restrike import LightningModule, Trainer
from restrike.data import Pipeline, PipelineDataModule, readers
from support import loaders
from support.runs import BARE, Recorder


class NoLoaders(Recorder):
    train_dataloader, val_dataloader = LightningModule.train_dataloader, LightningModule.val_dataloader

    def validation_step(self, batch, batch_idx):
        self.trace.append(("validate", batch["x"].tolist()))

    test_step = validation_step

    def predict_step(self, batch):
        return batch["index"].tolist()


@pytest.mark.parametrize("through_data_module", [False, True])
def test_fit_sees_the_pipelines_own_epochs(through_data_module):
    train, val, model = loaders.pipeline(), loaders.pipeline(10), NoLoaders()
    data = (
        {"datamodule": PipelineDataModule(train, val)}
        if through_data_module
        else {"train_dataloaders": train, "val_dataloaders": val}
    )
    Trainer(max_epochs=3, **BARE).fit(model, **data)
    with train.iterator() as alone, val.iterator() as alone_val:
        expected = [batch["x"].tolist() for _ in range(3) for batch in alone]
        expected_val = [batch["x"].tolist() for batch in alone_val]
    assert [entry[6] for entry in model.trace if entry[0] == "train"] == expected
    # Every validation starts from its first sample, also after the sanity check's two batches.
    assert [entry[1] for entry in model.trace if entry[0] == "validate"] == expected_val[:2] + expected_val * 3


def test_prediction_writers_get_the_indices():
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            written.extend(batch_indices[0])

    written = []
    predictions = Trainer(callbacks=[Writer("epoch")], **BARE).predict(NoLoaders(), loaders.pipeline())
    assert written == predictions and sorted(index for batch in written for index in batch) == list(range(loaders.SIZE))


def press_ctrl_c_twice():
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture
def ctrl_c_is_heard():
    """A shell starts its background jobs with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("ctrl_c_is_heard")
@pytest.mark.parametrize("hook", ["training_step", "validation_step"])
@pytest.mark.parametrize(
    ("trouble", "error"), [(lambda: None, None), (lambda: 1 / 0, ZeroDivisionError), (press_ctrl_c_twice, SystemExit)]
)
def test_no_thread_or_worker_outlives_fit(hook, trouble, error):
    def step(self, batch, batch_idx):
        trouble()
        return getattr(NoLoaders, hook)(self, batch, batch_idx)

    threads, handler = set(threading.enumerate()), signal.getsignal(signal.SIGINT)
    train = [loaders.pipeline(num_threads=2), loaders.shuffled(num_workers=1, persistent_workers=True)]
    trainer, model = (
        Trainer(max_epochs=1, num_sanity_val_steps=0, **BARE),
        type("Troubled", (NoLoaders,), {hook: step})(),
    )
    with pytest.raises(error) if error else nullcontext():
        trainer.fit(model, train, loaders.pipeline(num_threads=2))
    assert trainer.interrupted == bool(error)
    assert signal.getsignal(signal.SIGINT) is handler
    assert [t.name for t in set(threading.enumerate()) - threads if t.name != "QueueFeederThread"] == []
    assert not active_children()


@pytest.mark.parametrize("has_validation_data", [False, True])
def test_a_missing_validation_step_is_warned_of_only_with_validation_data(has_validation_data, recwarn):
    class OnlyTrains(Recorder):
        validation_step = val_dataloader = None

    pipeline = Pipeline(readers.dataset(loaders.Fixed()), batch_size=4)
    data = PipelineDataModule(pipeline, pipeline if has_validation_data else None)
    Trainer(max_steps=1, **BARE).fit(OnlyTrains(), data)
    assert any("no `validation_step`" in str(warning.message) for warning in recwarn) == has_validation_data
