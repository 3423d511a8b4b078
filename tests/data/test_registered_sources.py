"""A user's own kind of loader resumes through a source that they register."""

import pytest
from torch.utils.data import default_collate

from restrike import ResumeError, Trainer
from restrike.data.sources import Source, register_source, source_type
from restrike.plugins import IPUPlugin
from support import loaders
from support.runs import BARE, Recorder, assert_resumes_from_everywhere, run


class Table:
    """It cannot even be iterated. Its batches draw from the global generators."""

    def __init__(self, version=1, rows=4):
        self.version, self.rows, self.loaded = version, rows, set()

    def __len__(self):
        return 20 // self.rows

    def batch(self, epoch, number):
        self.loaded.add((epoch, number))
        first = 20 * epoch + self.rows * number
        return default_collate([loaders.sample(first + row, loaders.noise()) for row in range(self.rows)])


@register_source(Table)
class TableSource(Source):
    epoch = position = 0

    def start(self, epoch, limit):
        self.epoch, self.position = epoch, 0

    def __next__(self):
        if self.position == len(self.loader):
            raise StopIteration
        self.position += 1
        return self.loader.batch(self.epoch, self.position - 1)

    def state_dict(self, consumed, *, finished=False):
        return {"epoch": self.epoch, "position": consumed}

    def load_state_dict(self, state, *, finished):
        self.epoch, self.position = state["epoch"], state["position"]
        return self.position

    def fingerprint(self):
        return {"samples": 20, "version": self.loader.version}


def test_it_resumes_bit_for_bit_in_training_and_validation(tmp_path):
    assert_resumes_from_everywhere(lambda: Recorder(Table, Table), tmp_path, val_check_interval=2)


def test_a_resume_inside_an_epoch_loads_no_batch_again(tmp_path):
    options = {"hooks": ["on_train_batch_end"], "val_check_interval": 2}
    unbroken = run(lambda: Recorder(Table, Table), tmp_path / "unbroken", **options)
    (path, done), train, val = unbroken.saves[7], Table(), Table()
    resumed = run(lambda: Recorder(lambda: train, lambda: val), tmp_path / "resumed", resume=path, **options)
    assert (resumed.trace, resumed.ending, resumed.warnings) == (unbroken.trace[done:], unbroken.ending, [])
    assert train.loaded == {(1, 3), (1, 4)}
    assert val.loaded == {(0, number) for number in range(5)}


def test_changed_data_is_named(tmp_path):
    path, _ = run(lambda: Recorder(Table, Table), tmp_path, max_epochs=1).saves[1]
    with pytest.raises(ResumeError, match=r"train loader \(Table\) has changed: its version was 1.*resume_data=False"):
        run(lambda: Recorder(lambda: Table(2), Table), tmp_path / "train", resume=path)
    (warning,) = run(lambda: Recorder(Table, lambda: Table(2)), tmp_path / "val", resume=path, max_epochs=1).warnings
    assert "val loader (Table) has changed" in warning


def test_a_plugin_rebatches_it_through_its_source():
    class Resizable(Table):
        pass

    @register_source(f"{Resizable.__module__}.{Resizable.__qualname__}")
    class ResizableSource(TableSource):
        @classmethod
        def batch_size(cls, loader):
            return loader.rows

        @classmethod
        def num_samples(cls, loader):
            return 20

        @classmethod
        def rebatched(cls, loader, batch_size, *, drop_last):
            return Resizable(rows=batch_size)

    trainer = Trainer(**BARE, plugins=[IPUPlugin(device_iterations=5, executor="host")])
    assert trainer.strategy.on_reset_train_dataloader(Resizable(rows=2)).rows == 10
    assert source_type(Table()) is TableSource


def test_a_wrong_registration_is_refused():
    with pytest.raises(TypeError, match="Pass the loader's class"):
        register_source(Table())
    with pytest.raises(TypeError, match="subclass of Source"):
        register_source(Table)(Table)
