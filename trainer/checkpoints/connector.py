"""Adds the "restrike" key to Lightning's checkpoint, and hands it to the fit loop on resume."""

import copy
import warnings
from functools import partial
from typing import Any

import torch

from restrike._callbacks import model_checkpoint_memory
from restrike._lightning import StockCheckpointConnector, TrainerFn, pl
from restrike.checkpoints import plain
from restrike.checkpoints.resumption import Resumption
from restrike.data.sources import ResumeError, ResumeWarning
from restrike.loops.fit import FitLoop
from restrike.plugins import TrainingTypePlugin

KEY = "restrike"
FORMAT = 1


class CheckpointConnector(StockCheckpointConnector):
    def __init__(self, trainer: pl.Trainer, loop: FitLoop, *, resume_data: bool) -> None:
        super().__init__(trainer)
        self._loop = loop
        self._resume_data = resume_data
        self._tuning = False

    def dump_checkpoint(self, weights_only: bool | None = False) -> dict[str, Any]:
        checkpoint = super().dump_checkpoint(bool(weights_only))
        if not weights_only:
            checkpoint[KEY] = {"format": FORMAT, "ranks": self._from_every_rank() if self._loop.loaders else []}
        return checkpoint

    def restore(self, *args: Any, **kwargs: Any) -> None:
        """The Tuner's way back to the weights and counters from before its trials. That is no resume."""
        self._tuning = True
        try:
            super().restore(*args, **kwargs)
        finally:
            self._tuning, self._loop.resumption = False, None

    def resume_start(self, *args: Any, **kwargs: Any) -> None:
        super().resume_start(*args, **kwargs)
        checkpoint, path = self._loaded_checkpoint, str(self._ckpt_path)
        self._loop.resumption = None
        if not checkpoint or self._tuning or self.trainer.state.fn != TrainerFn.FITTING:
            return
        saved = self._for_this_rank(checkpoint[KEY], path) if KEY in checkpoint else None
        restore_again = partial(self._restore_again, _untouched_copy(checkpoint) if saved else {})
        self._loop.resumption = Resumption(saved, path=path, resume_data=self._resume_data, restore_again=restore_again)

    def _restore_again(self, checkpoint: dict[str, Any]) -> None:
        self._loaded_checkpoint = checkpoint
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # all were given the first time
            self.restore_model()
            self.restore_datamodule()
            self.restore_callbacks()
        self._loaded_checkpoint = {}

    def _from_every_rank(self) -> list[dict[str, Any]]:
        loop, strategy = self._loop, self.trainer.strategy
        event = loop.validation.event or loop.event
        saver = event.current.owner if event and event.current else None
        plugin_state = strategy.state_dict() if isinstance(strategy, TrainingTypePlugin) else {}
        state = {
            **loop.bookmark.state_dict(),
            "model_checkpoints": model_checkpoint_memory(self.trainer, saver, event.name if event else None),
            "plugin": {"kind": type(strategy).__name__, "state": plugin_state},
        }
        unsupported: list[str] = []
        state = plain.encode(state, unsupported)
        if unsupported:
            warnings.warn(
                f"This checkpoint will load only with weights_only=False, because it holds {', '.join(unsupported)}. "
                "Keep only tensors, arrays and plain Python values in that state.",
                ResumeWarning,
                stacklevel=2,
            )
        if self.trainer.world_size == 1 or not torch.distributed.is_initialized():
            return [state]
        states: list[Any] = [None] * self.trainer.world_size
        torch.distributed.all_gather_object(states, state)
        return states

    def _for_this_rank(self, ours: dict[str, Any], path: str) -> dict[str, Any] | None:
        if ours["format"] > FORMAT:
            raise ResumeError(
                f"{path} has format {ours['format']}, from a newer Restrike; this one reads up to format {FORMAT}. "
                "Upgrade Restrike."
            )
        ranks, world_size = ours["ranks"], self.trainer.world_size
        if ranks and len(ranks) != world_size and self._resume_data:
            raise ResumeError(
                f"{path} was saved by {len(ranks)} process(es), and this run has {world_size}. Use as many, or pass "
                "Trainer(resume_data=False) to keep the model, the optimizer and the step, and start the data afresh."
            )
        return plain.decode(ranks[self.trainer.global_rank % len(ranks)]) if ranks else None


def _untouched_copy(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Load hooks may edit the checkpoint, or keep its tensors and change them later. Weights are only read."""
    pristine = {key: value for key, value in checkpoint.items() if key not in (KEY, "state_dict", "optimizer_states")}
    return {**checkpoint, **copy.deepcopy(pristine), "state_dict": copy.copy(checkpoint.get("state_dict"))}
