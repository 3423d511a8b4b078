"""The only module that imports Lightning. It picks the namespace, and gives public names to private parts."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

NAMESPACES = ("pytorch_lightning", "lightning.pytorch")


def _choose_namespace() -> str:
    chosen = os.environ.get("RESTRIKE_LIGHTNING")
    if not chosen:
        unified = "lightning.pytorch" in sys.modules and "pytorch_lightning" not in sys.modules
        return "lightning.pytorch" if unified else "pytorch_lightning"
    if chosen not in NAMESPACES:
        raise ValueError(f"RESTRIKE_LIGHTNING={chosen!r} is not a Lightning namespace. Set it to one of {NAMESPACES}.")
    return chosen


NAMESPACE = _choose_namespace()
OTHER_NAMESPACE = next(namespace for namespace in NAMESPACES if namespace != NAMESPACE)

if TYPE_CHECKING:
    import pytorch_lightning as pl
    import pytorch_lightning.overrides.distributed
    import pytorch_lightning.trainer.connectors  # noqa: F401
    from pytorch_lightning.cli import LightningCLI as LightningCLI
    from pytorch_lightning.cli import SaveConfigCallback as SaveConfigCallback
    from pytorch_lightning.plugins import environments as environments
else:
    pl = importlib.import_module(NAMESPACE)
    environments = importlib.import_module(f"{NAMESPACE}.plugins.environments")

    def __getattr__(name: str) -> type:
        if name != "LightningCLI":  # which is slow to import, and only the command line needs it
            raise AttributeError(name)
        return importlib.import_module(f"{NAMESPACE}.cli").LightningCLI


CheckpointDict = dict[str, Any]
CheckpointPath = str | os.PathLike[str] | None

HOOK_NAME_ATTRIBUTE = "_current_fx_name"  # on the module; `self.log` reads it

_loops, _data = pl.loops, pl.trainer.connectors.data_connector

# Loops, whose counters and attributes stock callbacks, the Tuner and the checkpoint connector read and write.
StockFitLoop = pl.loops.fit_loop._FitLoop
StockEpochLoop = pl.loops.training_epoch_loop._TrainingEpochLoop
StockEvaluationLoop = pl.loops.evaluation_loop._EvaluationLoop
StockPredictionLoop = pl.loops.prediction_loop._PredictionLoop
ModuleModes = pl.utilities.model_helpers._ModuleMode
no_grad_context = _loops.utilities._no_grad_context
without_gradient_sync = _loops.utilities._block_parallel_sync_behavior
verify_dataloader_idx = _loops.utilities._verify_dataloader_idx_requirement


class Progress(pl.loops.progress._Progress):
    """For annotations: the kind of counters that epochs and batches have."""

    total: pl.loops.progress._ProcessedTracker
    current: pl.loops.progress._ProcessedTracker


class BatchProgress(Progress, pl.loops.progress._BatchProgress):
    """For annotations too."""


# Setting up loaders.
DataSource = pl.trainer.connectors.data_connector._DataLoaderSource
request_loaders = _data._request_dataloader
check_iterable = _data._check_dataloader_iterable
turn_off_shuffling = _data._resolve_overfit_batches
process_loader = _data._process_dataloader
limited_batches = _data._parse_num_batches
set_sampler_epoch = _data._set_sampler_epoch
unflatten = pl.utilities.combined_loader.tree_unflatten
advise_on_workers = _data._worker_check
add_worker_seeding = _data._auto_add_worker_init_fn
length_or_none = pl.utilities.data.sized_len
IndexRecorder = pl.overrides.distributed._IndexBatchSamplerWrapper

# Connectors and launchers.
StockLoggerConnector = pl.trainer.connectors.logger_connector.logger_connector._LoggerConnector
StockCheckpointConnector = pl.trainer.connectors.checkpoint_connector._CheckpointConnector
StockSignalConnector = pl.trainer.connectors.signal_connector._SignalConnector
ScriptLauncher = pl.strategies.launchers.subprocess_script._SubprocessScriptLauncher
SpawnLauncher = pl.strategies.launchers.multiprocessing._MultiProcessingLauncher
CSVWriter = pl.loggers.csv_logs.ExperimentWriter
flags_from_environment = pl.utilities.argparse._parse_env_variables
prepare_for_backward = pl.overrides.distributed.prepare_for_backward

# Earlier ones count batches towards their `refresh_rate`, and may advance by one for each call.
RICH_BAR_GOES_BY_TIME = not hasattr(pl.callbacks.RichProgressBar, "_should_update")

# Public, but gathered here because their home depends on the namespace.
MisconfigurationException = pl.utilities.exceptions.MisconfigurationException
SIGTERMException = pl.utilities.exceptions.SIGTERMException
TunerExit = pl.utilities.exceptions._TunerExitException
PossibleUserWarning = pl.utilities.warnings.PossibleUserWarning
SLURMEnvironment = pl.trainer.connectors.signal_connector.SLURMEnvironment
CombinedLoader = pl.utilities.CombinedLoader
RunningStage = pl.trainer.states.RunningStage
TrainerFn = pl.trainer.states.TrainerFn
WarningCache = pl.utilities.rank_zero.WarningCache
extract_batch_size = pl.utilities.data.extract_batch_size
has_len_all_ranks = pl.utilities.data.has_len_all_ranks
is_overridden = pl.utilities.model_helpers.is_overridden
is_param_in_hook_signature = pl.utilities.signature_utils.is_param_in_hook_signature
move_data_to_device = pl.utilities.move_data_to_device
rank_zero_info = pl.utilities.rank_zero.rank_zero_info
rank_zero_warn = pl.utilities.rank_zero.rank_zero_warn
# Empty before Lightning 2.5.5.
WEIGHT_AVERAGING: tuple[type[pl.Callback], ...] = tuple(filter(None, [getattr(pl.callbacks, "WeightAveraging", None)]))


def check_namespace(thing: object) -> None:
    """Refuse an object built on the other namespace's classes, which Lightning would not recognise."""
    if any(base.__module__.startswith(f"{OTHER_NAMESPACE}.") for base in type(thing).__mro__):
        raise TypeError(
            f"{type(thing).__name__} is built on `{OTHER_NAMESPACE}`, but Restrike was loaded with `{NAMESPACE}`. "
            f"Set RESTRIKE_LIGHTNING={OTHER_NAMESPACE} in the environment, or import everything from `{NAMESPACE}`."
        )


def takes_dataloader_iter(step: Callable[..., object]) -> bool:
    return is_param_in_hook_signature(step, "dataloader_iter", explicit=True)


def results_of(trainer: pl.Trainer) -> Any:
    """What `self.log` writes to in the present stage; None in prediction."""
    return trainer._results
