"""`restrike.install`: code that builds Lightning's Trainer gets ours.

It imports no Lightning, so that the user's own imports still choose the namespace.
"""

import copy
import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import ModuleType

from restrike.imports import on_import

Flags = dict[str, object]

# The module that defines the Trainer, in each namespace.
_NAMESPACES = {f"{name}.trainer.trainer": name for name in ("pytorch_lightning", "lightning.pytorch")}
_installed: list["Installation"] = []  # the last one's defaults hold
_patches = ExitStack()


class Installation(AbstractContextManager["Installation"]):
    """What `install` returns. It ends with `uninstall()`, or at the end of a `with` block."""

    def __init__(self, defaults: Flags) -> None:
        self.defaults = defaults

    def uninstall(self) -> None:
        """Trainers that were built in the meantime stay Restrike's."""
        if self in _installed:
            _installed.remove(self)
            if not _installed:
                _patches.close()

    def __exit__(self, *_: object) -> None:
        self.uninstall()


def install(**defaults: object) -> Installation:
    """From now on, Lightning's `Trainer(...)` builds Restrike's, also in libraries that are imported already.

        with restrike.install(resume_from_checkpoint="auto"):
            forecaster.fit(table)

    Args:
        **defaults: Arguments of `restrike.Trainer`, for those that the caller leaves out or gives as None.
            `callbacks` are added to the caller's. Each Trainer gets its own copy of a checkpoint callback.
    """
    if not _installed:
        _patches.enter_context(on_import(_NAMESPACES, _patch))
    _installed.append(Installation(defaults))
    return _installed[-1]


def uninstall() -> None:
    """Undo every `install`. Trainers that were built in the meantime stay Restrike's.

    For example:

        restrike.install(resume_from_checkpoint="auto")
        forecaster.fit(table)
        restrike.uninstall()
    """
    for installation in list(_installed):
        installation.uninstall()


def _patch(module: ModuleType) -> None:
    """The class stays the same object, since libraries hold it, subclass it, and read its signature."""
    stock, original = module.Trainer, module.Trainer.__init__

    @functools.wraps(original)
    def __init__(self: object, **flags: object) -> None:
        ours = _our_trainer(_NAMESPACES[module.__name__])
        if isinstance(self, ours):
            return original(self, **flags)
        kind: type = type(self)
        self.__class__ = ours if kind is stock else _combined(kind, ours)
        ours.__init__(self, **_with_defaults(flags, _installed[-1].defaults))  # type: ignore[misc]

    stock.__init__ = __init__
    _patches.callback(setattr, stock, "__init__", original)


def _our_trainer(namespace: str) -> type:
    with ExitStack() as stack:
        if not os.environ.get("RESTRIKE_LIGHTNING"):  # it is read once, when Restrike's Trainer is first imported
            os.environ["RESTRIKE_LIGHTNING"] = namespace
            stack.callback(os.environ.pop, "RESTRIKE_LIGHTNING")
        from restrike.compat.lightning import NAMESPACE
        from restrike.trainer import Trainer
    if namespace != NAMESPACE:
        raise TypeError(
            f"A Trainer of `{namespace}` is being built, but Restrike was loaded with `{NAMESPACE}`. Set "
            f"RESTRIKE_LIGHTNING={namespace} in the environment, or build that Trainer outside `restrike.install`."
        )
    return Trainer


@functools.cache
def _combined(subclass: type, ours: type) -> type:
    """A library's own subclass keeps its methods, and `super()` in them reaches ours."""

    def __reduce__(self: object) -> tuple[Callable[..., object], tuple[type, type], object]:
        state = getattr(self, "__getstate__", lambda: vars(self))()  # `object` has none before Python 3.11
        return _new_combined, (subclass, ours), state  # pickle cannot find this class by its name

    return type(subclass.__name__, (subclass, ours), {"__reduce__": __reduce__, "__module__": subclass.__module__})


def _new_combined(subclass: type, ours: type) -> object:
    return object.__new__(_combined(subclass, ours))


def _with_defaults(flags: Flags, defaults: Flags) -> Flags:
    from restrike.compat.lightning import pl

    merged = {**flags, **{name: value for name, value in defaults.items() if flags.get(name) is None}}
    if added := _as_list(defaults.get("callbacks")):
        # A ModelCheckpoint would take one fit's folder and scores to the next.
        savers = [copy.deepcopy(one) for one in added if isinstance(one, pl.callbacks.Checkpoint)]
        others = [one for one in added if not isinstance(one, pl.callbacks.Checkpoint)]
        own = [one for one in _as_list(flags.get("callbacks")) if one not in added]
        merged["callbacks"] = [*own, *others, *savers]
        if savers:
            merged["enable_checkpointing"] = True  # some libraries turn it off, and Lightning would refuse the callback
    return merged


def _as_list(callbacks: object) -> list[object]:
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks] * (callbacks is not None)
