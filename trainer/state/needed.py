"""Which attributes the user's code will read before it sets them, going by its lines in the order of the hooks.

Branches are not followed. Attributes are known by name alone, whichever object has them.
"""

import dis
import functools
from collections.abc import Iterable, Iterator
from itertools import groupby
from types import CodeType, FunctionType
from typing import NamedTuple

from restrike.data.sources import methods

EPOCH, BATCH, VALIDATION = "on_train_epoch_start", "on_train_batch_start", "on_validation_start"
_ROUND = (
    *("train_dataloader", EPOCH, "on_before_batch_transfer", "on_after_batch_transfer", BATCH),
    *("training_step", "forward", "__call__", "on_before_zero_grad", "on_before_backward", "backward"),
    *("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step", "step"),
    *("lr_scheduler_step", "on_train_batch_end", VALIDATION, "on_validation_epoch_start"),
    *("on_validation_batch_start", "validation_step", "on_validation_batch_end", "on_validation_epoch_end"),
    *("on_validation_end", "on_train_epoch_end"),
)
_AT_THE_END = ("on_train_end", "on_fit_end")
_CLOCKS = {"time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "process_time", "now", "elapsed_time"}
_GROWS = ("append", "appendleft", "extend", "add")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Needed(NamedTuple):
    read: set[str]  # before being set. `self.x += 1`, `self.x.append(y)` and `len(self.x)` alone make no use of `x`
    set_after_reading: set[str]  # by one function, as in `if self.x is None: self.x = ...`
    in_validation_steps: set[str]


@functools.lru_cache(maxsize=64)
def needed_by(classes: tuple[type, ...], first_hook: str) -> Needed:
    start = _ROUND.index(first_hook)
    trace, validation = _Trace(classes), _Trace(classes)
    trace.follow((*_ROUND[start:], *_ROUND[:start], *_AT_THE_END))
    validation.follow(("validation_step", "on_validation_batch_end"))
    read = {name for name, is_read in trace.is_read_first.items() if is_read}
    return Needed(read - trace.times, trace.set_after_reading, validation.named)


class _Trace:
    def __init__(self, classes: tuple[type, ...]) -> None:
        self._methods = [methods.methods_of(cls) for cls in classes]
        self._followed: set[str] = set(methods.CONSTRUCTORS)
        self.is_read_first: dict[str, bool] = {}
        self.set_after_reading: set[str] = set()
        self.times: set[str] = set()  # computed from a clock, and so never the same twice
        self.named: set[str] = set()

    def follow(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._followed:
                self._followed.add(name)
                for function in dict.fromkeys(one for own in self._methods for one in own.get(name, ())):
                    self._run(function)

    def _run(self, function: FunctionType) -> None:
        read_so_far: set[str] = set()
        times = set(_CLOCKS)
        for line in _lines(function.__code__):
            loaded = [one.argval for one in line if one.opname in _LOADS]
            stored = {one.argval for one in line if one.opname == "STORE_ATTR"}
            # What a line only adds to is named before `append`, or last before `[key] =`.
            places = {place - 1 for place, name in enumerate(loaded) if place and name in _GROWS}
            places |= {len(loaded) - 1} if any(one.opname == "STORE_SUBSCR" for one in line) else set()
            grown = {name for place, name in enumerate(loaded) if place in places}
            cleared = set(loaded[-2:-1] if loaded[-1:] == ["clear"] else ())
            places |= _counted(line)
            read = {name for place, name in enumerate(loaded) if place not in places} - stored - cleared
            self.follow(loaded)
            self.is_read_first = {
                **dict.fromkeys((stored - set(loaded)) | cleared, False),
                **dict.fromkeys(read, True),
                **self.is_read_first,
            }
            # `hasattr(self, "x")` reads it too.
            read_so_far |= read | {one.argval for one in line if one.opname == "LOAD_CONST" and type(one.argval) is str}
            self.set_after_reading |= stored & read_so_far
            self.named.update(loaded, stored)
            if not _variables(line, "LOAD").isdisjoint(times | self.times):
                times |= _variables(line, "STORE")
                self.times |= stored | grown


def _counted(line: list[dis.Instruction]) -> set[int]:
    """Which of the line's loaded attributes are given to `len`. A list whose members are never read is a record."""
    loads = [at for at, one in enumerate(line) if one.opname in _LOADS]
    return {
        place
        for place, at in enumerate(loads)
        if 2 <= at < len(line) - 1 and line[at - 2].argval == "len" and "CALL" in line[at + 1].opname
    }


def _variables(line: list[dis.Instruction], action: str) -> set[str]:
    """From Python 3.13 on, one instruction may name two."""
    values = [one.argval for one in line if action in one.opname and "CONST" not in one.opname]
    return {name for value in values for name in (value if isinstance(value, tuple) else [value]) if name}


def _lines(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """A condition counts as a line of its own. Those of an inner function come before the line that makes it."""
    numbers = {offset: number for start, end, number in code.co_lines() for offset in range(start, end)}
    for _, group in groupby(dis.get_instructions(code), lambda one: numbers.get(one.offset)):
        line: list[dis.Instruction] = []
        for one in group:
            line.append(one)
            if isinstance(one.argval, CodeType):
                yield from _lines(one.argval)
            elif one.opname.startswith("POP_JUMP"):
                yield line
                line = []
        yield line
