"""The rows of a `Contract` as one flat list, so that a tile can span image rows, images or taps."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convplan.codegen.cpu.addresses import Addresses
from convplan.codegen.cpu.builder import Value
from convplan.codegen.index import Index, Term, assign, ceil_div, index, maximum
from convplan.codegen.program import MAX_ROWS, Access, Guard, Range


def tile_heights(most: int, count: Index) -> list[tuple[int, bool]]:
    """The tiles to compile for `count` rows, tallest first, each with whether all its rows are always in use."""
    if not count.terms:
        tiles = ceil_div(max(count.constant, 1), most)
        return [(height, True) for height in sorted({ceil_div(count.constant, tiles), count.constant // tiles})[::-1]]
    most = max(min(most, count.high), 1)
    heights = sorted({most, max(most - 1, 1), ceil_div(2 * most, 3)}, reverse=True)
    return [(height, height - 1 == below) for height, below in zip(heights, [*heights[1:], 0], strict=True)]


class Rows:
    """Evenly spaced rows are addressed by arithmetic. Any others get a table of what each adds to the indices."""

    def __init__(
        self, memory: Addresses, spans: Sequence[Range], accesses: Sequence[Access], guards: Sequence[Guard]
    ) -> None:
        self._memory = memory
        self._spans = [span for span in spans if span.count != 1]
        for span in spans:
            if span.count == 1:
                memory.bind(span.variable, memory.value(span.start))
        self._names = frozenset(name for span in self._spans for name in span.variable.terms)
        indices = [access.offset for access in accesses] + [g.position for a in accesses for g in a.guards]
        indices += [guard.position for guard in guards]
        self._even = len(self._spans) <= 1 and all(
            expression.stride(span.variable) is not None for span in self._spans for expression in indices
        )
        self._columns: dict[Index, Index] = {}  # a part of an index -> the variable that stands for it

    def tabulate(self, expression: Index) -> Index:
        """`expression` in terms of the table's columns."""
        if self._even:
            return expression
        own = Index({term: weight for term, weight in expression.terms.items() if term.variables <= self._names})
        rest = expression - own
        mixed = [span.variable for span in self._spans if rest.uses(span.variable)]
        return rest.substitute(assign((name, self._column(name)) for name in mixed)) + self._column(own)

    def fill(self) -> Index:
        """Fill the table, and return the number of rows."""
        memory = self._memory
        if self._even:
            return maximum(self._spans[0].count, 0) if self._spans else index(1)
        self._most = math.prod(max(span.count.high, 1) for span in self._spans)
        assert self._most <= MAX_ROWS
        self._table = memory.fn.stack(8 * self._most * max(len(self._columns), 1))

        def append(count: list[Value]) -> list[Value]:
            entry = self._table.at(count[0] * len(self._columns), "i64")
            for i, part in enumerate(self._columns):
                entry.at(i, "i64").store(memory.value(part))
            return [count[0] + 1]

        (count,) = memory.fold(self._spans, [memory.value(0)], append)
        known = not any(span.count.terms for span in self._spans)
        return index(math.prod(s.count.constant for s in self._spans)) if known else memory.fresh(0, self._most, count)

    def at(self, place: Index) -> dict[Term, Index]:
        """The substitution that gives the row at `place` in the list."""
        memory = self._memory
        if self._even:
            return assign((span.variable, span.start + place) for span in self._spans)
        entry = self._table.at(memory.value(place * len(self._columns)), "i64")
        return assign(
            (name, memory.fresh(name.low, name.high, entry.at(i, "i64").load("i64")))
            for i, name in enumerate(self._columns.values())
        )

    def _column(self, part: Index) -> Index:
        if part.terms and part not in self._columns:
            self._columns[part] = self._memory.fresh(part.low, part.high)
        return self._columns.get(part, part)
