"""Which attributes a user's class carries from pass to pass, going by the lines of its methods.

An attribute that begins as None, as a flag or not at all usually marks lazy set-up, such as an open file, which a new
process must do again. It is state only if a later value comes from an earlier one.
"""

import dis
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from restrike.data.sources import methods
from restrike.data.sources.kinds import per_class

_REORDERS = {"shuffle", "sample", "permutation", "randperm"}
_TAKES = ("pop", "popleft")


class Carried(NamedTuple):
    numbers: set[str]  # `self.x = (self.x or 0) + 1`, `self.x = not self.x`
    collections: set[str]  # filled if blank, and then shuffled, cut or popped from
    reordered: set[str]  # `self.x = self.x.shuffle()`, `self.x = self.x[order]`


@per_class
def carried_by(cls: type) -> Carried:
    carried, tested = Carried(set(), set(), set()), set()
    for line in _lines(cls):
        stored = {one.argval for one in line if one.opname == "STORE_ATTR"}
        read = {one.argval for one in line if one.opname != "STORE_ATTR" and isinstance(one.argval, str)}
        operations = [one for one in line if one.opname.startswith(("BINARY", "INPLACE", "UNARY_NOT"))]
        is_cut = any(one.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or one.argrepr == "[]" for one in operations)
        if is_cut or read & _REORDERS:
            carried.reordered.update(stored & read)
        if operations:
            carried.numbers.update(stored & read)
        if "shuffle" in read and not stored:
            carried.collections.update(read)
        carried.collections.update(str(one.argval) for one, following in pairwise(line) if following.argval in _TAKES)
        if any("JUMP_" in one.opname and "IF" in one.opname for one in line):
            tested |= read
    return carried._replace(collections=(carried.collections | carried.reordered) & tested)


def _lines(cls: type) -> Iterator[list[dis.Instruction]]:
    for name, functions in methods.methods_of(cls).items():
        for function in () if name in methods.CONSTRUCTORS else functions:
            if methods.is_installed(function):
                continue
            code, lines = function.__code__, defaultdict(list)
            numbers = {offset: number for start, end, number in code.co_lines() for offset in range(start, end)}
            for one in dis.get_instructions(code):
                lines[numbers[one.offset]].append(one)
            yield from lines.values()
