"""Which attributes some functions clear or replace. A list that only grows, such as a history, is not among them."""

from collections.abc import Iterable
from dis import Instruction
from types import FunctionType

from restrike.data.sources import methods

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GROWS = ("append", "extend")


class Emptied:
    """Holds each `x` in `self.x.clear()`, `del self.x[:]`, `self.x[key] = ...` and `self.x = ...`.

    Where a list is cleared under another name, as in `outputs.clear()` or `getattr(self, f"{stage}_outputs").clear()`,
    it also holds the attributes that are read as a whole, and those whose names the functions' strings may spell.
    """

    def __init__(self, functions: Iterable[FunctionType]) -> None:
        self._names: set[str] = set()
        read, texts, is_indirect = set(), set(), False
        for code in (methods.instructions(function.__code__) for function in functions):
            for place, one in enumerate(code[:-1]):
                if one.opname == "STORE_ATTR":
                    self._names.add(one.argval)
                elif one.opname in _LOADS and code[place + 1].argval not in _GROWS:
                    read.add(one.argval)
                elif one.opname == "LOAD_CONST" and isinstance(one.argval, str) and one.argval.strip("_"):
                    texts.add(one.argval)
                if (cleared := _cleared_by(code, place)) is not None and cleared.opname in _LOADS:
                    self._names.add(cleared.argval)
                elif cleared is not None or one.argval == "setattr":
                    is_indirect = True
        self._names |= read if is_indirect else set()
        self._texts = tuple(texts) if is_indirect else ()

    def __contains__(self, name: str) -> bool:
        parts = tuple(text for text in self._texts if "_" in (text[0], text[-1]))
        return name in self._names or name in self._texts or name.startswith(parts) or name.endswith(parts)


def _cleared_by(code: list[Instruction], place: int) -> Instruction | None:
    """The instruction that loaded the collection which the one at `place` clears, or sets a member of."""
    one = code[place]
    if one.opname in _LOADS and one.argval == "clear":
        return code[place - 1]
    if one.opname not in ("DELETE_SUBSCR", "STORE_SUBSCR", "STORE_SLICE"):
        return None
    start = place - 1
    while code[start].opname == "BUILD_SLICE" or (code[start].opname == "LOAD_CONST" and _is_whole(code[start].argval)):
        start -= 1
    if start < place - 1:  # `[:]`
        return code[start]
    target = code[place - 2]  # as in `self.outputs[stage] = []`; a local dict is no concern of ours
    return target if target.opname in _LOADS else None


def _is_whole(bound: object) -> bool:
    return bound is None or (isinstance(bound, slice) and bound == slice(None))
