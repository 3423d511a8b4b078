"""What the user sees of a fast-forward."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

from restrike.data.errors import warn_resume
from restrike.data.sources.protocol import Source

Item = TypeVar("Item")


def with_progress(batches: Iterable[Item], count: int, source: Source[object]) -> Iterable[Item]:
    if not (source.shows_progress and count):
        return batches
    return tqdm(batches, desc=f"Fast-forwarding {source.name}", total=count, unit="batch", leave=False)


def warn_of_other_batches(name: str) -> None:
    warn_resume(
        f"{name} does not resume exactly: read again from the start of the epoch, it gave other batches than in the "
        "saved run, so this epoch may miss or repeat samples. If its data has not changed, give a seed to each of its "
        "shuffles and random transforms."
    )
