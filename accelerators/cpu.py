from restrike.accelerators.accelerator import Accelerator
from restrike.compat.lightning import pl


class CPUAccelerator(Accelerator, pl.accelerators.CPUAccelerator):
    """The host's processor. Its generators are the global ones, which every checkpoint holds.

    The flags choose it:

        assert isinstance(Trainer(accelerator="cpu").accelerator, CPUAccelerator)
    """
