"""Evaluation data: every pass starts from the first sample, so there is no position to save."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

from restrike.data.dali import DALIIterator
from restrike.data.errors import ResumeWarning
from restrike.data.fingerprint import describe_change, fingerprint
from restrike.data.iterator import PipelineIterator
from restrike.data.sources.attributes import Attributes
from restrike.data.sources.dali import dali_share
from restrike.data.sources.parts import is_map_style
from restrike.data.sources.pipeline import pipeline_share, step_rows
from restrike.data.sources.protocol import Shard, Source
from restrike.data.sources.sharding import sharding_of
from restrike.data.sources.shield import start_workers
from restrike.data.sources.workers import Workers, iterates_as_torch_does, stop_iterator
from restrike.data.sources.wrapped import close_inner_loaders, rewind_inner_loaders


class EvaluationSource(Source):
    """With `resumable`, as for validation during `fit`, its state is what decides the randomness of later passes."""

    kind = "evaluation"
    splits_anew = True

    def __init__(self, loader: Any, name: str, shard: Shard, *, resumable: bool) -> None:
        self.name = name
        self._loader = loader
        self._sharding = sharding_of(loader)
        self._attributes = Attributes(loader if resumable else None)
        self._fingerprint = self._listing() if resumable else None
        # Workers that are started for each pass take their seeds from the global generator, which is saved anyway.
        persistent = resumable and iterates_as_torch_does(loader) and loader.persistent_workers
        self._workers = Workers(loader, shard.rank) if persistent else None
        self._iterator: Iterator[Any] = iter(())
        if isinstance(loader, PipelineIterator):
            self._loader = copy.copy(loader)  # as in training
            self._loader.prefetch_next_epoch = False
        elif isinstance(loader, DALIIterator):
            self._loader = loader._successor()

    def start(self, epoch: int, limit: int | None) -> None:
        if self._workers:
            self._workers.begin_pass(epoch)
            self._iterator = self._workers.open()
        else:
            rewind_inner_loaders(self._loader, 0)
            self._iterator = start_workers(self._loader)

    def __next__(self) -> Any:
        return next(self._iterator)

    def share(self, number: int) -> float:
        if isinstance(self._loader, PipelineIterator):
            return pipeline_share(self._loader, number * step_rows(self._loader))
        if isinstance(self._loader, DALIIterator):
            return dali_share(self._loader, number)
        return self._sharding.share(number) if self._sharding is not None else 1.0

    def state_dict(self, consumed: int, *, finished: bool = False) -> dict[str, Any]:
        return {
            "fingerprint": self._fingerprint,
            "attributes": self._attributes.capture(),
            "workers": self._workers and self._workers.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], *, finished: bool) -> int:
        saved = state["fingerprint"]
        if saved and self._fingerprint and (change := describe_change(saved, self._fingerprint)):
            message = f"The data of {self.name} has changed: {change}. Its results will differ from the saved run's."
            warnings.warn(message, ResumeWarning, stacklevel=2)
            return 0
        self._attributes.restore(state["attributes"])
        if self._workers and state["workers"]:
            self._workers.load_state_dict(state["workers"])
        return 0

    def close(self) -> None:
        stop_iterator(self._iterator)
        self._iterator = iter(())
        if self._workers:
            self._workers.close()
        close_inner_loaders(self._loader)

    def _listing(self) -> dict[str, int | str] | None:
        if isinstance(self._loader, PipelineIterator):
            return fingerprint(self._loader.pipeline.reader)
        if isinstance(self._loader, DALIIterator):
            return self._loader._facts.data
        return fingerprint(self._loader.dataset) if is_map_style(self._loader) else None
