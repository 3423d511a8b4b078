"""What the plugins share that take the place of one of Lightning's strategies for several ranks."""

import functools

import torch
from torch.optim import Optimizer

from restrike.plugins.training_type import StateDict, TrainingTypePlugin

STOCK_RUN = "continues_stock_run"  # a key of the state, which is there only in such a run


class InPlaceOfStock(TrainingTypePlugin):
    #: The strategies whose runs it continues. Earlier versions left those as they were, and so they had no state.
    stock_kinds: tuple[str, ...] = ()

    #: True in a run that one of them began. It keeps Lightning's samplers and means.
    continues_stock_run = False

    @classmethod
    def has_saved(cls, kind: str, state: StateDict) -> bool:
        """Given the saved plugin's name and state: whether this class gave it, so that any subclass can load it."""
        return kind == cls.__name__

    def is_stock_run(self, kind: str, state: StateDict) -> bool:
        return STOCK_RUN in state or (kind in self.stock_kinds and not state)

    def before_resume(self, state: StateDict, *, continues_stock_run: bool) -> None:
        """Called with what `state_dict` gave, before the model is wrapped and the loaders are set up."""
        self.continues_stock_run = continues_stock_run

    def state_dict(self) -> StateDict:
        return {STOCK_RUN: True} if self.continues_stock_run else {}

    def backward(
        self, closure_loss: torch.Tensor, optimizer: Optimizer | None, *args: object, **kwargs: object
    ) -> torch.Tensor:
        """torch takes the plain mean over ranks; in a short step they hold different numbers of rows."""
        is_plain = self.share == 1 or self.continues_stock_run
        return super().backward(closure_loss if is_plain else closure_loss * self.share, optimizer, *args, **kwargs)


@functools.cache
def combined(stock: type, plugin: type[InPlaceOfStock]) -> type:
    """The plugin comes between the user's class and Lightning's, so that `super()` in their overrides reaches it."""

    def reduce(strategy: InPlaceOfStock) -> tuple[object, ...]:
        return _new, (stock, plugin), strategy.__getstate__()  # pickle cannot find the class by its name

    members = {"saved_as": plugin.__name__, "stock_kinds": (*plugin.stock_kinds, stock.__name__)}
    bases = (plugin,) if issubclass(plugin, stock) else (stock, plugin)
    return type(stock.__name__, bases, {**members, "__module__": stock.__module__, "__reduce__": reduce})


def _new(stock: type, plugin: type[InPlaceOfStock]) -> object:
    return object.__new__(combined(stock, plugin))
