"""Replaces methods of one of Lightning's objects for a while, where Lightning offers no hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


class _Override:
    def __init__(self, method: Callable[..., object], replaced: Callable[..., object]) -> None:
        self._method, self._replaced = method, replaced
        self.__wrapped__ = replaced  # for `inspect.signature`

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._method(self._replaced, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return partial, (self._replaced,)  # a copy of the object gets the method that was replaced


@contextmanager
def overriding(owner: object, **methods: Callable[..., object]) -> Iterator[None]:
    """Each is called with the method that it replaces, and then that method's arguments."""
    attributes = vars(owner)
    earlier = {name: attributes[name] for name in methods if name in attributes}
    attributes.update({name: _Override(method, getattr(owner, name)) for name, method in methods.items()})
    try:
        yield
    finally:
        for name in methods:
            attributes.pop(name, None)
        attributes.update(earlier)
