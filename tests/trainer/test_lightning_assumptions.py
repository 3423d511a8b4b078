"""What the leaf module and the facades take for granted about Lightning's private side, and the layout around them."""

import ast
import inspect
from pathlib import Path

import pytest
import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.loggers import CSVLogger

from restrike import Trainer
from restrike.compat import lightning
from restrike.compat.results import Results
from support.runs import BARE, QUIET

ROOT = Path(__file__).parents[2]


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
        trainer.checkpoint_callback: ["_last_global_step_saved", "_last_checkpoint_saved"],
        trainer.strategy: ["_root_device"],
        trainer.logger: ["_version", "_experiment"],
        trainer.logger.experiment: ["metrics_keys"],
        model: ["_current_fx_name"],
    }
    assert [name for owner, names in written.items() for name in names if name not in vars(owner)] == []


def test_methods_that_we_override_exist_in_lightning():
    overridden = {
        pl.Trainer: ["_run", "_results", "_run_sanity_check"],
        lightning.StockEpochLoop: ["_should_accumulate"],
        lightning.StockLoggerConnector: ["should_update_logs"],
        lightning.StockCheckpointConnector: ["dump_checkpoint", "restore", "resume_start"],
        lightning.StockSignalConnector: ["register_signal_handlers"],
        lightning.CSVWriter: ["_check_log_dir_exists"],
        pl.strategies.DDPStrategy: ["_setup_model", "setup_distributed"],
    }
    assert [name for owner, names in overridden.items() for name in names if not hasattr(owner, name)] == []


def test_our_results_take_what_self_log_passes():
    stock = type(pl.Trainer(**BARE).fit_loop.epoch_loop._results)
    assert list(inspect.signature(Results.log).parameters) == list(inspect.signature(stock.log).parameters)


def test_every_argument_of_lightnings_trainer_shows_in_ours():
    assert set(inspect.signature(pl.Trainer).parameters) < set(inspect.signature(Trainer).parameters)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [("plugins", ["plugins", "accelerators", "data"]), ("accelerators", ["accelerators"]), ("data", ["data"])],
)
def test_each_folder_imports_only_those_below_it(folder, allowed):
    prefixes = tuple(f"restrike.{name}" for name in [*allowed, "compat"])
    names = {name for path in (ROOT / folder).rglob("*.py") for name in imports_of(path)}
    assert [name for name in names if name.startswith("restrike") and not name.startswith(prefixes)] == []


def test_only_the_leaf_imports_lightning():
    sources = [
        path for folder in ("trainer", "plugins", "accelerators", "data") for path in (ROOT / folder).rglob("*.py")
    ]
    roots = ("pytorch_lightning", "lightning", "lightning_fabric")
    importers = {path for path in sources for name in imports_of(path) if name.split(".")[0] in roots}
    # The package's own __init__ does so only for type checkers.
    assert importers == {ROOT / "trainer/compat/lightning.py", ROOT / "trainer/__init__.py"}
