"""What validation, testing and prediction have in common: one pass over the loaders, with no gradients."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from restrike.compat.evaluation_loop import InferenceFacade
from restrike.compat.lightning import pl, verify_dataloader_idx
from restrike.compat.loaders import mode_of
from restrike.compat.lone_steps import refusing_collectives
from restrike.data.sources.fetcher import Fetched
from restrike.loops.bars import ThrottledBar
from restrike.loops.hooks import Event, HookWatcher
from restrike.loops.steps import StepSignature, batch_transfer
from restrike.plugins.fsdp.sharded import ShardedPlugin
from restrike.state.fit_state import EvaluationState, Loaders

_UNCHANGED = nullcontext()


class InferenceLoop(ABC):
    def __init__(self, facade: InferenceFacade, prefix: str) -> None:
        self.facade, self.trainer, facade.loop = facade, facade.trainer, self
        self.state = EvaluationState()
        self._prefix = prefix  # of its hooks' names
        self._loaders_done = 0

    @property
    def loaders(self) -> Loaders:
        assert self.state.loaders is not None
        return self.state.loaders

    def run(self) -> object:
        return self.facade.without_gradients(self._run)

    def close(self) -> None:
        if self.state.loaders is not None:
            self.loaders.fetcher.close()

    @abstractmethod
    def set_up_data(self) -> None: ...

    @abstractmethod
    def start_pass(self) -> None: ...

    @abstractmethod
    def _run(self) -> object: ...

    @abstractmethod
    def _before_transfer(self, item: Fetched) -> None: ...

    def _before_loader(self, dataloader_idx: int) -> None:  # noqa: B027
        """With several ranks, between two loaders."""

    def _before_hooks(self, item: Fetched) -> None:  # noqa: B027
        """With the batch as the step will see it."""

    @abstractmethod
    def _after_hooks(self, item: Fetched, output: object) -> None: ...

    def _passes_dataloader_idx(self) -> bool:
        loaders = self.facade.loaders
        return loaders is not None and mode_of(loaders) == "sequential" and len(loaders.flattened) > 1

    def _prepare_pass(self) -> bool:
        """False if there is no batch to run."""
        self.set_up_data()
        if self.facade.loaders is None or sum(self.facade.max_batches) == 0:
            return False
        self.start_pass()
        module, stage, numbered = self.trainer.lightning_module, self.facade.stage, self._passes_dataloader_idx()
        signature = StepSignature(module, f"{self._prefix}_step")
        signature.warn_if_experimental()
        verify_dataloader_idx((f"{self._prefix}_step",), numbered and not signature.takes_iterator, stage, module)
        batch_hooks = (f"on_{self._prefix}_batch_start", f"on_{self._prefix}_batch_end")
        verify_dataloader_idx(batch_hooks, numbered, stage, module)
        return True

    def _run_batches(self) -> None:
        trainer, facade, fetcher = self.trainer, self.facade, self.loaders.fetcher
        signature = StepSignature(trainer.lightning_module, f"{self._prefix}_step")
        hooks, watcher = _BatchHooks(trainer, self._prefix), HookWatcher(trainer)
        step = Event(trainer, f"{self._prefix}_step", "strategy")
        width = 3 if self._passes_dataloader_idx() else 2  # how much of an item the hooks get
        sharded = trainer.strategy if isinstance(trainer.strategy, ShardedPlugin) else None
        self._loaders_done = 0
        if sharded or trainer.world_size > 1:
            fetcher.after_source = partial(self._leave_loader, signature.takes_iterator)
        # Steps often ask for it, and it is a broadcast.
        log_dir = trainer.log_dir if min(self.loaders.lone_from) < max(self.loaders.limits) else None
        while not fetcher.done and (item := fetcher.latest if signature.takes_iterator else next(fetcher, None)):
            if watcher.changed():
                hooks.bar.catch_up()
                hooks = _BatchHooks(trainer, self._prefix)
            if item[1] == 0:  # the bar must show the end of the loader before
                hooks.bar.catch_up()
            self._before_transfer(item)
            if not signature.takes_iterator:
                item = (hooks.transfer(item[0], item[2]), *item[1:])
            facade.batch_ready()
            self._before_hooks(item)
            try:
                with self._lone_step(log_dir) if self.loaders.some_rank_lacks(*item[1:]) else _UNCHANGED:
                    hooks.start(*item[:width])
                    facade.batch_started()
                    alone = sharded and (signature.takes_iterator or not self.loaders.all_ranks_have(*item[1:]))
                    with sharded.evaluation_step(all_ranks_have_it=not alone) if sharded else _UNCHANGED:
                        output = step(*signature.arguments(fetcher, item[:width]))
                    facade.batch_processed()
                    if signature.takes_iterator:
                        item = fetcher.latest
                    hooks.end(output, *item[:width])
            except StopIteration:  # from `next(dataloader_iter)`, or a step's or a hook's way to end the pass
                break
            facade.batch_completed()
            self._after_hooks(item, output)
            if self.loaders.all_ranks_have(*item[1:]):
                facade.signals.after_batch(is_training=False)
                facade.signals.stop_if_agreed()
            else:
                facade.signals.note_progress()
        hooks.bar.catch_up()
        while fetcher.after_source and self._loaders_done < len(self.loaders.min_lengths):
            fetcher.after_source()

    @contextmanager
    def _lone_step(self, log_dir: str | None) -> Iterator[None]:
        trainer: Any = self.trainer
        trainer.strategy.steps_alone, trainer.known_log_dir = True, log_dir
        try:
            # Under FSDP the other ranks do join the model's own collectives.
            with _UNCHANGED if isinstance(trainer.strategy, ShardedPlugin) else refusing_collectives():
                yield
        finally:
            trainer.strategy.steps_alone, trainer.known_log_dir = False, None

    def _leave_loader(self, takes_iterator: bool) -> None:
        """Every rank does this once for each loader, even if it had no batch of it, before it starts the next."""
        self._loaders_done += 1
        if isinstance(plugin := self.trainer.strategy, ShardedPlugin):
            plugin.end_evaluation_loader()
        if not takes_iterator and self._loaders_done < len(self.loaders.min_lengths):  # else a step is under way
            self._before_loader(self._loaders_done)


class _BatchHooks:
    def __init__(self, trainer: pl.Trainer, prefix: str) -> None:
        self.transfer = batch_transfer(trainer)
        self.start = Event(trainer, f"on_{prefix}_batch_start")
        self.end = Event(trainer, f"on_{prefix}_batch_end")
        self.bar = ThrottledBar(self.end)
