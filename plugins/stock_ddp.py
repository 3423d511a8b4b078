"""Gives a `DDPStrategy` object, also of a subclass such as Ray's, the behaviour of `DDPPlugin`."""

import functools

from restrike.compat.lightning import pl
from restrike.data.errors import warn_resume
from restrike.plugins.ddp import DDPPlugin
from restrike.plugins.training_type import TrainingTypePlugin

# They derive from DDPStrategy, but do not run torch's DDP.
_OTHERS = (pl.strategies.DeepSpeedStrategy, pl.strategies.XLAStrategy)
_RESERVED = ("state_dict", "load_state_dict", "optimize", "share", "host_group")


class Adopted(DDPPlugin):
    """Comes between the user's class and `DDPStrategy`, so that `super()` in their overrides reaches the plugin."""

    stock_class: type[pl.strategies.DDPStrategy]

    def __reduce__(self) -> tuple[object, ...]:
        return _new, (self.stock_class,), self.__getstate__()  # pickle cannot find the combined class by its name


def adopt_ddp(strategy: pl.strategies.Strategy) -> None:
    """It stays the same object, and an instance of its class. Any other strategy is left alone."""
    if not isinstance(strategy, pl.strategies.DDPStrategy) or isinstance(strategy, (TrainingTypePlugin, *_OTHERS)):
        return
    if taken := [name for name in _RESERVED if name in dir(strategy)]:
        return warn_resume(
            f"{type(strategy).__name__} has its own {taken}, which a plugin uses otherwise, so it runs as in "
            "Lightning: a resume is not exact from three ranks up, and needs as many ranks. Rename them."
        )
    strategy.__class__ = _combined(type(strategy))


@functools.cache
def _combined(stock: type) -> type:
    bases = (Adopted,) if stock is pl.strategies.DDPStrategy else (stock, Adopted)
    return type(stock.__name__, bases, {"stock_class": stock, "__module__": stock.__module__})


def _new(stock: type) -> object:
    return object.__new__(_combined(stock))
