"""Loaders inside another object, such as the wrapper that a plugin's reset hook returns."""

from torch.utils.data import DataLoader

from restrike.data.dali import DALIIterator
from restrike.data.iterator import PipelineIterator
from restrike.data.sources.parts import is_map_style, parts_of
from restrike.data.sources.workers import stop_workers


def rewind_inner_loaders(loader: object, epoch: int) -> None:
    """Make the next pass independent of what threads and workers did in earlier ones."""
    for part in parts_of(loader):
        if isinstance(part.owner, PipelineIterator | DALIIterator):
            part.owner.seek(epoch)
        elif is_map_style(part.owner) and part.owner.persistent_workers:
            stop_workers(part.owner)


def close_inner_loaders(loader: object) -> None:
    for part in parts_of(loader):
        if isinstance(part.owner, PipelineIterator | DALIIterator):
            part.owner.close()
        elif isinstance(part.owner, DataLoader):
            stop_workers(part.owner)
