"""Gives a `DDPStrategy` object, also of a subclass such as Ray's, the behaviour of `DDPPlugin`."""

from restrike.compat.lightning import pl
from restrike.data.errors import warn_resume
from restrike.plugins.ddp import DDPPlugin
from restrike.plugins.stock import combined
from restrike.plugins.training_type import TrainingTypePlugin

# They derive from DDPStrategy, but do not run torch's DDP.
_OTHERS = (pl.strategies.DeepSpeedStrategy, pl.strategies.XLAStrategy)
_RESERVED = ("state_dict", "load_state_dict", "optimize", "share", "host_group")


def adopt_ddp(strategy: pl.strategies.Strategy) -> None:
    """It stays the same object, and an instance of its class. Any other strategy is left alone."""
    if not isinstance(strategy, pl.strategies.DDPStrategy) or isinstance(strategy, (TrainingTypePlugin, *_OTHERS)):
        return
    if taken := [name for name in _RESERVED if name in dir(strategy)]:
        return warn_resume(
            f"{type(strategy).__name__} has its own {taken}, which a plugin uses otherwise, so it runs as in "
            "Lightning: a resume is not exact from three ranks up, and needs as many ranks. Rename them."
        )
    strategy.__class__ = combined(type(strategy), DDPPlugin)
