"""The rows of a `Contract` as one flat list, so that a tile can span image rows, images or taps."""

from __future__ import annotations

import math

from convplan.codegen.cpu.addresses import Addresses
from convplan.codegen.cpu.builder import Value
from convplan.codegen.index import Index, Term, assign, ceil_div, maximum, product, unravel
from convplan.codegen.program import MAX_ROWS, Contract


def tile_heights(most: int, count: Index) -> list[tuple[int, bool]]:
    """The tiles to compile for `count` rows, tallest first, each with whether all its rows are always in use."""
    if not count.terms:
        tiles = ceil_div(max(count.constant, 1), most)
        return [(height, True) for height in sorted({ceil_div(count.constant, tiles), count.constant // tiles})[::-1]]
    most = max(min(most, count.high), 1)
    heights = sorted({most, max(most - 1, 1), ceil_div(2 * most, 3)}, reverse=True)
    return [(height, height - 1 == below) for height, below in zip(heights, [*heights[1:], 0], strict=True)]


class Rows:
    """Evenly spaced rows, or a known few, are addressed by arithmetic. Others get a table of their indices' parts."""

    def __init__(self, memory: Addresses, op: Contract) -> None:
        spans = op.rows
        self._memory = memory
        self._spans = [span for span in spans if span.count != 1]
        for span in spans:
            if span.count == 1:
                memory.bind(span.variable, memory.value(span.start))
        self._names = frozenset(name for span in self._spans for name in span.variable.terms)
        guards = [*op.store.live, *(guard for access in op.accesses for guard in access.guards)]
        indices = [access.offset for access in op.accesses] + [guard.position for guard in guards]
        even = len(self._spans) <= 1 and all(e.stride(s.variable) is not None for s in self._spans for e in indices)
        self._count = product(maximum(span.count, 0) for span in self._spans)
        self._computed = even or (not self._count.terms and self._count.constant <= op.tile.height)
        self._columns: dict[Index, Index] = {}  # a part of an index -> the variable that stands for it

    def tabulate(self, expression: Index) -> Index:
        """`expression` in terms of the table's columns."""
        if self._computed:
            return expression
        own = Index({term: weight for term, weight in expression.terms.items() if term.variables <= self._names})
        rest = expression - own
        mixed = [span.variable for span in self._spans if rest.uses(span.variable)]
        return rest.substitute(assign((name, self._column(name)) for name in mixed)) + self._column(own)

    def fill(self) -> Index:
        """Fill the table, and return the number of rows."""
        memory = self._memory
        if self._computed:
            return self._count
        self._most = math.prod(max(span.count.high, 1) for span in self._spans)
        assert self._most <= MAX_ROWS
        self._table = memory.fn.stack(8 * self._most * max(len(self._columns), 1))

        def append(count: list[Value]) -> list[Value]:
            entry = self._table.at(count[0] * len(self._columns), "i64")
            for i, part in enumerate(self._columns):
                entry.at(i, "i64").store(memory.value(part))
            return [count[0] + 1]

        (count,) = memory.carry(self._spans, [memory.value(0)], append)
        return memory.fresh(0, self._most, count) if self._count.terms else self._count

    def at(self, place: Index) -> dict[Term, Index]:
        """The substitution that gives the row at `place` in the list."""
        memory = self._memory
        if self._computed:
            digits = unravel(place, [span.count for span in self._spans]) if len(self._spans) > 1 else [place]
            return assign((span.variable, span.start + digit) for span, digit in zip(self._spans, digits, strict=False))
        entry = self._table.at(memory.value(place * len(self._columns)), "i64")
        return assign(
            (name, memory.fresh(name.low, name.high, entry.at(i, "i64").load("i64")))
            for i, name in enumerate(self._columns.values())
        )

    def _column(self, part: Index) -> Index:
        if part.terms and part not in self._columns:
            self._columns[part] = self._memory.fresh(part.low, part.high)
        return self._columns.get(part, part)
