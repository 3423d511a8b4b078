"""Finds the pixels that another library added to a mask, whichever way it pads."""

from collections.abc import Collection, Mapping

import numpy as np

from restrike.data.values import as_numpy

#: Masks of one value each, which go along with the sample's. These two become equal only where a library fills them.
#: That holds for any fill, and also if a step of the user's renumbers the classes.
PROBES = {"mask zeros": 0, "mask ones": 1}
#: One costs less, and will do for a step that only copies pixels and has another fill.
LONE_PROBE = {"mask ones": 1}


class Padding:
    """What became of the probes.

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
        ones = np.asarray(as_numpy(moved["mask ones"]))
        ones = ones.reshape(ones.shape[-2:])
        if "mask zeros" in moved:
            zeros = np.asarray(as_numpy(moved["mask zeros"])).reshape(ones.shape)
            self.added = np.abs(ones - zeros) < 0.5 if ones.dtype.kind == "f" else ones == zeros
        else:
            zeros, self.added = ones, ones != 1
        fills = zeros[self.added]
        fills = fills[:1] if (fills == fills[:1]).all() else fills  # Most often there is one, and this is quicker.
        unchosen = ~np.isin(fills, list(chosen))
        unset = unchosen & (fills >= 0) & (fills <= unset_up_to)
        self.unset = np.zeros_like(self.added)
        self.unset[self.added] = unset
        self.doubtful = set(np.unique(fills[unchosen & ~unset]).tolist())
