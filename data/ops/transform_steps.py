"""Finds the steps inside another library's transform, and watches what each one does during one call."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from restrike.data.held import comes_from, held_by


def steps_of(transform: object) -> Iterator[object]:
    """The transforms inside a `Compose`, a `Sequential` and the like, at any depth."""
    inner = transform if comes_from(transform, "torch.nn.modules.container") else getattr(transform, "transforms", None)
    if not isinstance(inner, Iterable):
        yield transform
        return
    for step in inner:
        yield from steps_of(step)


def held_steps(transform: object, package: str) -> list[object]:
    """Those of one package that the user's own steps and containers hold, in whatever way."""
    own = (step for step in steps_of(transform) if not type(step).__module__.startswith(package))
    return [value for step in own for _, value in held_by(step) if comes_from(value, package)]


@contextlib.contextmanager
def watching(owner: object, method: str, see: Callable[..., object]) -> Iterator[None]:
    """Meanwhile each call of the method also calls `see(result, *arguments)`."""
    original, own = getattr(owner, method), vars(owner).get(method)

    def watched(*arguments: object, **keywords: object) -> object:
        result = original(*arguments, **keywords)
        see(result, *arguments)
        return result

    vars(owner)[method] = watched
    try:
        yield
    finally:
        del vars(owner)[method]
        if own is not None:
            vars(owner)[method] = own
