"""Evaluation data: every pass starts from the first sample, so there is no position to save."""

from collections.abc import Iterator

from restrike.data.fingerprint import fingerprint
from restrike.data.sources.attributes import Attributes
from restrike.data.sources.iterable import IterableSource, LoaderState
from restrike.data.sources.parts import is_map_style
from restrike.data.sources.protocol import Shard, is_registered, source_type
from restrike.data.sources.torch_compat import iterates_as_torch_does, stop_iterator
from restrike.data.sources.worker_signals import start_workers
from restrike.data.sources.workers import Workers


class EvaluationSource(IterableSource):
    """With `resumable`, as for validation during `fit`, its state is what decides the randomness of later passes."""

    kind = "evaluation"
    supports_resharding = True

    def __init__(self, loader: object, name: str, shard: Shard, *, resumable: bool) -> None:
        super().__init__(loader, name, shard, training=False)
        self._attributes = Attributes(loader if resumable else None)
        self._registered = source_type(loader)(loader, name, shard, training=False) if is_registered(loader) else None
        self._iterator: Iterator[object] = iter(())
        if resumable and self._registered is not None:
            self._fingerprint = self._registered.fingerprint()
        elif resumable:
            self._fingerprint = fingerprint(loader.dataset) if is_map_style(loader) else None
            # Workers that are started for each pass take their seeds from the global generator, which is saved anyway.
            if iterates_as_torch_does(loader) and loader.persistent_workers:
                self._workers = Workers(loader, shard.rank)

    def start(self, epoch: int, limit: int | None) -> None:
        if self._registered is not None:
            self._registered.start(0, limit)
        elif self._workers:
            self._workers.begin_pass(epoch)
            self._iterator = self._workers.open()
        else:
            self._rewind_parts(0)
            self._iterator = start_workers(self.loader)

    def __next__(self) -> object:
        return next(self._iterator if self._registered is None else self._registered)

    def loss_weight(self, number: int) -> float:
        return super().loss_weight(number) if self._registered is None else self._registered.loss_weight(number)

    def sample_indices(self, batch: object) -> list[int] | None:
        return None if self._registered is None else self._registered.sample_indices(batch)

    def state_dict(self, consumed: int, *, finished: bool = False) -> LoaderState:
        return self._loader_state()

    def load_state_dict(self, state: LoaderState, *, finished: bool) -> int:
        self._load_loader_state(state)
        return 0

    def close(self) -> None:
        if self._registered is not None:
            return self._registered.close()
        stop_iterator(self._iterator)
        self._iterator = iter(())
        super().close()
