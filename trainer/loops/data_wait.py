"""How much of training's time goes to waiting for batches."""

from time import perf_counter

from restrike.compat.lightning import PossibleUserWarning, rank_zero_warn
from restrike.data.sources.fetcher import BatchFetcher

_HIGH_FRACTION = 0.3
_MIN_SECONDS = 1.0  # of waiting; less is not worth anybody's time, and may be no more than the workers' start


class DataWait:
    """Counts from the start of an epoch's batches, or from the resume, and leaves validation out."""

    def __init__(self, fetcher: BatchFetcher) -> None:
        self._fetcher = fetcher
        self._waited_before = fetcher.seconds_fetching
        self._seconds = 0.0
        self._since: float | None = perf_counter()

    def pause(self) -> None:
        self._seconds, self._since = self._elapsed(), None

    def resume(self) -> None:
        self._since = perf_counter()

    def fraction(self) -> float:
        return min(self._waited() / max(self._elapsed(), 1e-9), 1.0)

    def hint_if_high(self) -> None:
        if self.fraction() >= _HIGH_FRACTION and self._waited() >= _MIN_SECONDS:
            rank_zero_warn(
                f"Training spent {self.fraction():.0%} of this epoch waiting for data ({self._waited():.1f} s). To "
                "load faster, give a DataLoader more `num_workers` and `persistent_workers=True`, or a Pipeline more "
                "`num_workers` and `ops.Decode(cache_bytes=...)`.",
                category=PossibleUserWarning,
            )

    def _waited(self) -> float:
        return self._fetcher.seconds_fetching - self._waited_before

    def _elapsed(self) -> float:
        return self._seconds if self._since is None else self._seconds + perf_counter() - self._since
