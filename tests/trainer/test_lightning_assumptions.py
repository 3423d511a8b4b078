"""What trainer/compat takes for granted about the private parts of Lightning, torchmetrics and torch."""

import copy
import inspect
import sys
import time

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from lightning_fabric.utilities.data import _replace_dunder_methods
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.wrappers import Running

from restrike import Trainer
from restrike.compat import lightning, metrics
from restrike.compat.compiler import uncompiled
from restrike.compat.loaders import rebuildable
from restrike.compat.results import Results
from support.runs import BARE, QUIET


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("no_grad_context", ["loop_run"]),
        ("without_gradient_sync", ["strategy", "block"]),
        ("verify_dataloader_idx", ["hooks", "is_expected", "stage", "pl_module"]),
        ("request_loaders", ["data_source"]),
        ("check_iterable", ["dataloader", "source", "trainer_fn"]),
        ("turn_off_shuffling", ["combined_loader", "mode"]),
        ("process_loader", ["trainer", "trainer_fn", "stage", "dataloader"]),
        ("limited_batches", ["stage", "length", "limit_batches"]),
        ("set_sampler_epoch", ["dataloader", "epoch"]),
        ("advise_on_workers", ["trainer", "dataloader", "name"]),
        ("add_worker_seeding", ["dataloader", "rank"]),
        ("prepare_for_backward", ["model", "output"]),
        ("flags_from_environment", ["cls", "template"]),
        ("IndexRecorder", ["batch_sampler"]),
        ("CSVWriter", ["log_dir"]),
        ("StockFitLoop", ["trainer", "min_epochs", "max_epochs"]),
        ("StockEpochLoop", ["trainer", "min_steps", "max_steps"]),
        ("StockEvaluationLoop", ["trainer", "trainer_fn", "stage", "verbose", "inference_mode"]),
        ("StockPredictionLoop", ["trainer", "inference_mode"]),
        ("StockLoggerConnector", ["trainer"]),
        ("StockCheckpointConnector", ["trainer"]),
        ("StockSignalConnector", ["trainer"]),
    ],
)
def test_signatures(name, parameters):
    assert list(inspect.signature(getattr(lightning, name)).parameters) == parameters


def test_attributes_that_the_facades_write_exist_in_lightning(tmp_path):
    """A write to a name that Lightning has dropped would fail silently."""
    trainer = pl.Trainer(max_steps=1, logger=CSVLogger(tmp_path), **QUIET)
    trainer.fit(model := BoringModel())
    epochs = trainer.fit_loop.epoch_loop
    written = {
        trainer: ["_logger_connector", "_signal_connector", "_checkpoint_connector"],
        trainer.fit_loop: ["_combined_loader", "_last_train_dl_reload_epoch", "_restarting", "max_batches"],
        epochs: ["_batches_that_stepped", "_results"],
        epochs.val_loop: ["_max_batches", "_has_run", "_last_val_dl_reload_epoch", "_results"],
        trainer.predict_loop: ["_predictions", "current_batch_indices", "epoch_batch_indices"],
        trainer._logger_connector: ["_first_loop_iter", "_current_fx", "_callback_metrics", "_logged_metrics"],
        trainer._checkpoint_connector: ["_loaded_checkpoint"],
        trainer.checkpoint_callback: ["_last_global_step_saved", "_last_checkpoint_saved", "_fs", "current_score"],
        trainer.strategy: ["_root_device"],
        trainer.logger: ["_version", "_experiment"],
        trainer.logger.experiment: ["metrics_keys"],
        model: ["_current_fx_name"],
    }
    assert [name for owner, names in written.items() for name in names if name not in vars(owner)] == []


def test_methods_that_we_override_exist_in_lightning():
    overridden = {
        pl.Trainer: ["_run", "_results", "_run_sanity_check", "_run_stage"],
        lightning.StockEpochLoop: ["_should_accumulate"],
        lightning.StockLoggerConnector: ["should_update_logs"],
        lightning.StockCheckpointConnector: ["dump_checkpoint", "restore", "resume_start"],
        lightning.StockSignalConnector: ["register_signal_handlers", "teardown"],
        lightning.CSVWriter: ["_check_log_dir_exists"],
        pl.strategies.DDPStrategy: ["_setup_model", "setup_distributed"],
    }
    assert [name for owner, names in overridden.items() for name in names if not hasattr(owner, name)] == []


def test_model_checkpoint_has_the_names_through_which_we_keep_its_files(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, enable_version_counter=False)
    assert (saver._enable_version_counter, saver._last_global_step_saved) == (False, 0)
    assert "_enable_version_counter" in inspect.getsource(saver._save_last_checkpoint)
    assert list(inspect.signature(saver._link_checkpoint).parameters) == ["trainer", "filepath", "linkpath"]
    assert list(inspect.signature(saver._should_remove_checkpoint).parameters) == ["trainer", "previous", "current"]


def test_our_results_take_what_self_log_passes():
    stock = type(pl.Trainer(**BARE).fit_loop.epoch_loop._results)
    assert list(inspect.signature(Results.log).parameters) == list(inspect.signature(stock.log).parameters)


def test_every_argument_of_lightnings_trainer_shows_in_ours():
    assert set(inspect.signature(pl.Trainer).parameters) < set(inspect.signature(Trainer).parameters)


# The names below are read with a default, so without these tests their loss would pass unnoticed.


@pytest.mark.skipif(pl.__version__ < "2.6", reason="needs Lightning 2.6")
def test_names_that_lightning_2_6_added():
    trainer = pl.Trainer(val_check_interval="00:00:01:00", max_steps=1, **QUIET, logger=False)
    trainer.fit(BoringModel())
    assert trainer._val_check_time_interval == 60 and 0 <= time.monotonic() - trainer._last_val_time < 60
    assert trainer.fit_loop._resuming_from_checkpoint is False
    assert trainer.checkpoint_callback._defer_save_until_validation is False
    assert pl.callbacks.EarlyStopping("loss").stopping_reason_message is None
    assert lightning.WEIGHT_AVERAGING


def test_loggers_keep_their_settings_where_we_look(tmp_path):
    assert pl.loggers.TensorBoardLogger(tmp_path)._default_hp_metric is True
    for logger in (pl.loggers.WandbLogger, pl.loggers.MLFlowLogger):
        assert "self._log_model = log_model" in inspect.getsource(logger.__init__)


def test_lightning_records_a_loaders_arguments_where_we_look():
    with _replace_dunder_methods(DataLoader, "dataset"):
        loader = DataLoader(range(4), 2)
    assert vars(loader)["__pl_saved_args"] == (range(4), 2) and "__pl_saved_args" not in vars(rebuildable(loader))


@pytest.mark.skipif(sys.version_info >= (3, 11) and torch.__version__ < "2.1", reason="no torch.compile here")
def test_the_module_inside_a_compile_wrapper_is_found():
    model = BoringModel()
    assert uncompiled(torch.compile(model, backend="eager")) is model


@pytest.mark.parametrize(
    "make",
    [torchmetrics.MeanMetric, torchmetrics.CatMetric, lambda: Running(torchmetrics.SumMetric(), window=2)],
)
def test_the_attributes_that_we_save_are_all_that_an_update_changes_in_a_metric(make):
    metric, other = make(), make()
    for value in (1.0, 2.0, 4.0):
        metric.update(torch.tensor(value))
    other.update(torch.tensor(100.0))
    other.compute()
    for name in metrics.state_names(metric):
        setattr(other, name, copy.deepcopy(getattr(metric, name)))
    metrics.clear_cached_result(other)
    assert torch.equal(other.compute(), metric.compute()) and other.update_count == metric.update_count
    for one in (metric, other):
        one.update(torch.tensor(8.0))
    assert torch.equal(other.compute(), metric.compute())


def test_a_metric_keeps_its_reductions_and_its_step_value_where_we_look():
    metric = torchmetrics.CatMetric()
    assert metrics.reductions(metric) == {"value": dim_zero_cat}
    assert metric(torch.ones(2)) is metric._forward_cache
