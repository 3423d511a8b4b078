"""Chooses how a batch is built."""

from restrike.data.assembly import BatchBuilder
from restrike.data.loading import Loader
from restrike.data.schedule import BatchRows


def builder_for(loader: Loader, rows: BatchRows) -> BatchBuilder:
    return BatchBuilder(loader, rows)
