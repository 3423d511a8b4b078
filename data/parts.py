"""The readers and ops that a pipeline is made of."""

from collections.abc import Iterable, Iterator

from restrike.data.deferred import can_defer


def parts_of(values: Iterable[object]) -> Iterator[object]:
    """Readers and ops, and those that the built-in ones wrap."""
    for value in values:
        yield value
        if is_built_in(value) or can_defer(value):
            yield from parts_of([*getattr(value, "readers", ()), *getattr(value, "ops", ())])


def is_built_in(part: object) -> bool:
    """A subclass of the user's is not."""
    return type(part).__module__.startswith("restrike.data.")
