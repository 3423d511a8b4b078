"""One call of the Trainer, set up by LightningCLI from a config and flags."""

import itertools
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import fsspec
import jsonargparse
import torch

from restrike.cli import parsing
from restrike.cli.errors import InputError
from restrike.compat.callbacks import callbacks_of
from restrike.compat.lightning import LightningCLI, pl, rank_zero_info, rank_zero_warn
from restrike.data import PipelineDataModule, checks  # noqa: F401 (a config may name an imported class by itself)
from restrike.durable import write_durably
from restrike.trainer import Trainer

_Plugin = (
    pl.strategies.Strategy
    | pl.plugins.Precision
    | pl.plugins.ClusterEnvironment
    | pl.plugins.CheckpointIO
    | pl.plugins.LayerSync
)
# Any command takes these from a file, since one file serves them all.
_ONLY_FOR = {"--output": ("predict",), "--verbose": ("validate", "test")}


class ConfiguredTrainer(Trainer):
    """The Trainer's settings.

    Args:
        strategy: A training-type plugin such as DDPPlugin, or a name such as "ddp".
        plugins: A training-type plugin such as DDPPlugin, any of Lightning's plugins, or a list of them.
    """

    # The parser reads annotations. With Lightning's, "DDPPlugin" would stay a string and `plugins` would refuse it.
    def __init__(
        self,
        *,
        strategy: pl.strategies.Strategy | str = "auto",
        plugins: _Plugin | list[_Plugin] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(strategy=strategy, plugins=plugins, **kwargs)


class ConfigRecord(pl.Callback):
    """Saves the settings beside the logs, unless they are there already. It never replaces a file."""

    def __init__(self, parser: jsonargparse.ArgumentParser, config: jsonargparse.Namespace) -> None:
        self._yaml = parser.dump(config, skip_unset=False).encode()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        folder = trainer.log_dir  # every rank must ask, as the answer is broadcast
        if not trainer.is_global_zero or folder is None:
            return
        for name in itertools.chain(["config.yaml"], (f"config-{number}.yaml" for number in itertools.count(2))):
            filesystem, path = fsspec.core.url_to_fs(url := os.path.join(folder, name))
            if not filesystem.exists(path):
                return write_durably(url, lambda file: file.write(self._yaml))
            if filesystem.cat_file(path) == self._yaml:
                return


class RequireWeights(pl.Callback):
    """For a "last" that it does not find, Lightning only warns, and then scores the untrained model."""

    def __init__(self, ckpt_path: str) -> None:
        self._ckpt_path = ckpt_path

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.ckpt_path is None:
            raise InputError(
                f"--ckpt_path {self._ckpt_path} found no checkpoint. Pass --ckpt_path auto, or the path of a file."
            )

    on_test_start = on_predict_start = on_validation_start


class ConfiguredRun(LightningCLI):
    """With `run=False`, LightningCLI never opens the checkpoint, whose hyperparameters would override the flags."""

    def __init__(self, stage: str, flags: Sequence[str]) -> None:
        for name in (flag.partition("=")[0] for flag in flags):
            if name in _ONLY_FOR and stage not in _ONLY_FOR[name]:
                raise InputError(f"{name} is only for {' and '.join(_ONLY_FOR[name])}. Leave it out.")
        self._stage = stage
        record: Any = ConfigRecord if stage == "fit" else None
        with parsing.reading_config():
            super().__init__(
                trainer_class=ConfiguredTrainer,
                save_config_callback=record,
                seed_everything_default=0,  # a restart must build the same data as the first start
                parser_kwargs={
                    "prog": f"restrike {stage}",
                    "description": None,
                    "exit_on_error": False,
                    "allow_abbrev": False,
                },
                args=list(flags),
                run=False,
            )

    def add_arguments_to_parser(self, parser: jsonargparse.ArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help='A checkpoint, or "auto" for this run\'s latest.')
        parser.add_argument("--weights_only", type=bool | None, help="Only with false may the checkpoint run code.")
        parser.add_argument("--output", type=str | None, help="For predict: a new file for the predictions.")
        parser.add_argument("--verbose", type=bool, default=True, help="For validate and test: print the results.")

    def parse_arguments(self, parser: jsonargparse.ArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)  # Lightning would warn that `sys.argv` has arguments too
        if not isinstance(seed := self.config.seed_everything, bool):
            checks.whole_number("seed_everything", seed, least=0, most=2**32 - 1)

    def before_instantiate_classes(self) -> None:
        # Lightning 2.3 makes the whole entry the module's `hparams`, so `self.hparams.lr` would not be found.
        entries = getattr(self, "config_dump", {})
        for key in ("model", "data"):
            if entry := entries.get(key):
                entries[key] = {**entry.get("init_args", {}), **entry.get("dict_kwargs", {})}

    def run(self) -> None:
        config = self.config
        path = self._last() if config.ckpt_path == "last" and self._stage != "fit" else config.ckpt_path
        arguments = {"datamodule": self.datamodule, "ckpt_path": path, "weights_only": config.weights_only}
        start = partial(getattr(self.trainer, self._stage), self.model, **arguments)
        if self._stage == "fit":
            return start()
        if config.ckpt_path is None:
            rank_zero_warn("No --ckpt_path was given, so the model runs with the weights that it was built with.")
        else:
            self.trainer.callbacks.insert(0, RequireWeights(config.ckpt_path))  # type: ignore[attr-defined]
        if self._stage == "predict":
            return self._predict(config.output, start)
        start(verbose=config.verbose)

    def _last(self) -> str:
        """Lightning finds only a `last.ckpt`, and without a `dirpath` it looks in the logger's new, empty version."""
        savers = callbacks_of(self.trainer, pl.callbacks.ModelCheckpoint)
        return "last" if any(one.save_last and one.dirpath for one in savers) else "auto"

    def _predict(self, output: str | None, predict: Callable[..., object]) -> None:
        trainer = self.trainer
        if output is None and not callbacks_of(trainer, pl.callbacks.BasePredictionWriter):
            rank_zero_warn("The predictions will not be kept. Pass --output FILE, or add a BasePredictionWriter.")
        paths = [] if output is None else _paths_by_rank(output, trainer.world_size)
        for path in paths:
            filesystem, name = fsspec.core.url_to_fs(path)
            if filesystem.exists(name):
                raise InputError(f"{path} exists already. Remove it, or choose another --output.")
        predictions = predict(return_predictions=bool(paths))
        if paths:
            write_durably(paths[trainer.global_rank], lambda file: torch.save(predictions, file))
            rank_zero_info(f"Wrote the predictions to {', '.join(paths)}.")


def _paths_by_rank(path: str, ranks: int) -> list[str]:
    stem, ending = os.path.splitext(path)
    return [path] if ranks == 1 else [f"{stem}-rank{rank}{ending}" for rank in range(ranks)]
