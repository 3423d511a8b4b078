"""Finds the pixels that another library added to a mask, whichever way it pads."""

from collections.abc import Collection, Mapping

import numpy as np

from restrike.data.values import as_numpy

#: Two masks of one value each go along with the sample's. They become equal only where a library fills them. One would
#: not do, since a fill may have any value, and a step of the user's may renumber the classes.
PROBES = ("mask zeros", "mask ones")


def probes(size: tuple[int, ...], dtype: np.dtype) -> dict[str, np.ndarray]:
    return {name: np.full(size, value, dtype) for value, name in enumerate(PROBES)}


class Padding:
    """What became of the `probes`.

    Args:
        moved: Holds them by their names.
        chosen: The fills that the user has set for masks.
        unset_up_to: Any other fill from 0 to this is a default, or is meant for the image.

    Attributes:
        added: bool [height, width], true where the library has filled.
        unset: Those of them that should have a mask's ignore value.
        doubtful: The fills that were neither chosen nor unset.
    """

    def __init__(self, moved: Mapping[str, object], chosen: Collection[float], unset_up_to: float = 0) -> None:
        zeros, ones = (np.asarray(as_numpy(moved[name]), np.float32) for name in PROBES)
        zeros = zeros.reshape(zeros.shape[-2:])
        self.added = np.abs(ones.reshape(zeros.shape) - zeros) < 0.5
        fills = zeros[self.added]
        unchosen = ~np.isin(fills, list(chosen))
        unset = unchosen & (fills >= 0) & (fills <= unset_up_to)
        self.unset = np.zeros_like(self.added)
        self.unset[self.added] = unset
        self.doubtful = set(np.unique(fills[unchosen & ~unset]).tolist())
