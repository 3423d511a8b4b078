"""Makes an error on one rank an error on all, so that none is left waiting for another."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

from restrike.compat.ranks import Group, of_all_ranks


@contextmanager
def together(group: Group) -> Iterator[None]:
    """Every rank must enter it. What runs inside must not wait for another rank's main thread."""
    try:
        yield
    except Exception as error:
        of_all_ranks(_sendable(error), group)
        raise
    for other in of_all_ranks(None, group):
        if other is not None:
            raise other


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"Another rank failed with {error!r}.")
