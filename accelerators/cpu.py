from restrike._lightning import pl
from restrike.accelerators.accelerator import Accelerator


class CPUAccelerator(Accelerator, pl.accelerators.CPUAccelerator):
    """The host's processor. Its generators are the global ones, which every checkpoint holds."""
