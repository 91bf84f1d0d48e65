"""The rows of a `Contract` as one flat list, so that a tile can span image rows, images or taps."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from convplan.codegen.cpu.addresses import Addresses
from convplan.codegen.cpu.builder import LlvmValue
from convplan.codegen.ir.access import Range
from convplan.codegen.ir.index import Index, Term, assign, ceil_div, maximum, possible_values, product, unravel
from convplan.codegen.ir.statements import MAX_ROWS, Contract

_MOST_CASES = 64  # if the row count depends on the block: the most cases that are tried to find the tile heights


class TileHeight(NamedTuple):
    rows: int
    is_exact: bool  # all its rows are always in use


def balanced_heights(most: int) -> tuple[int, ...]:
    """A table from the number of rows left to the height of the next tile. Beyond the table's end it is `most`.

    Equal tiles of nearly full height beat full ones and a short one, which would stall on its own accumulators.
    """
    heights = [0]
    for left in range(1, most**2 + 1):
        tiles = ceil_div(left, most)
        heights.append(ceil_div(left, tiles))
    return tuple(heights)


def shortest_tile(most: int) -> int:
    """The height of the shortest tile that is compiled when the number of rows is known only at run time."""
    return ceil_div(2 * most, 3)


def tile_heights(most: int, count: Index) -> list[TileHeight]:
    """The tiles to compile for `count` rows, tallest first."""
    counts = possible_values(count, _MOST_CASES) or ()
    used = {height for each in counts for height in _heights_for(each, most)}
    if 0 < len(used) <= 3:
        return [TileHeight(height, is_exact=True) for height in sorted(used, reverse=True)]
    # Each of three tiles serves every height down to the next one's.
    most = max(min(most, count.high), 1)
    heights = sorted({most, max(most - 1, 1), shortest_tile(most)}, reverse=True)
    return [TileHeight(height, is_exact=height == below + 1) for height, below in itertools.pairwise([*heights, 0])]


def _heights_for(count: int, most: int) -> set[int]:
    """The tile heights into which `balanced_heights` cuts this many rows."""
    full_tiles = max(ceil_div(count - most**2, most), 0)
    left = count - full_tiles * most
    tiles = ceil_div(left, most)
    balanced = {ceil_div(left, tiles), left // tiles} if left > 0 else set()
    return balanced | {most} if full_tiles else balanced


class RowList:
    """Finds the row at each place in the list.

    Evenly spaced rows, or a known few, are addressed by arithmetic. Others get a table on the stack, with a line for
    each row and a column for each part of an index that depends on the row.
    """

    def __init__(self, memory: Addresses, op: Contract) -> None:
        self._memory = memory
        self._spans: list[Range] = []
        for span in op.rows:
            if span.count == 1 and not span.only_where:
                memory.bind(span.variable, memory.value(span.start))
            else:
                self._spans.append(span)
        self._names = frozenset(name for span in self._spans for name in span.variable.terms)
        self._count = product(maximum(span.count, 0) for span in self._spans)
        fits_one_tile = not self._count.terms and self._count.constant <= op.tile.height
        self._has_gaps = any(span.only_where for span in self._spans)
        self._needs_table = self._has_gaps or not (fits_one_tile or _are_evenly_spaced(self._spans, op))
        self._columns: dict[Index, Index] = {}  # a part of an index -> the variable that stands for it

    @property
    def formula(self) -> Index | None:
        """The number of rows. None if a range has gaps or depends on another, so that only `fill` can count them."""
        return self._count if self._names.isdisjoint(self._count.variables) and not self._has_gaps else None

    def tabulate(self, expression: Index) -> Index:
        """`expression` in terms of the table's columns, which are added as needed. Call it before `fill`."""
        if not self._needs_table:
            return expression
        # The terms that depend on nothing but the row share a column. In the others, each variable of the row gets one.
        terms = [term for term in expression.terms if term.variables and term.variables <= self._names]
        own = Index({term: expression.terms[term] for term in terms})
        rest = expression - own
        mixed = [span.variable for span in self._spans if rest.uses(span.variable)]
        columns = assign((name, self._column(name)) for name in mixed)
        return rest.substitute(columns) + self._column(own)

    def fill(self) -> Index:
        """Fill the table, and return the number of rows."""
        memory = self._memory
        if not self._needs_table:
            return self._count
        most = math.prod(max(span.count.high, 1) for span in self._spans)
        assert most <= MAX_ROWS
        self._table = memory.fn.stack(8 * most * max(len(self._columns), 1))

        def append(count: list[LlvmValue]) -> list[LlvmValue]:
            entry = self._table.at(count[0] * len(self._columns), "i64")
            for i, part in enumerate(self._columns):
                entry.at(i, "i64").store(memory.value(part))
            return [count[0] + 1]

        (count,) = memory.carry(self._spans, [memory.value(0)], append)
        return memory.fresh(0, most, count) if self._count.terms or self._has_gaps else self._count

    def at(self, place: Index) -> dict[Term, Index]:
        """The substitution that gives the row at `place` in the list."""
        memory = self._memory
        if not self._needs_table:
            digits = unravel(place, [span.count for span in self._spans]) if len(self._spans) > 1 else [place]
            return assign((span.variable, span.start + digit) for span, digit in zip(self._spans, digits, strict=False))
        entry = self._table.at(memory.value(place * len(self._columns)), "i64")
        values = []
        for i, name in enumerate(self._columns.values()):
            loaded = entry.at(i, "i64").load("i64")
            values.append((name, memory.fresh(name.low, name.high, loaded)))
        return assign(values)

    def _column(self, part: Index) -> Index:
        """The variable that stands for `part`. A constant stands for itself."""
        if part.terms and part not in self._columns:
            self._columns[part] = self._memory.fresh(part.low, part.high)
        return self._columns.get(part, part)


def _are_evenly_spaced(spans: list[Range], op: Contract) -> bool:
    """Whether every offset and guard of `op` moves by a constant from one row to the next."""
    if not spans:
        return True
    if len(spans) > 1:
        return False
    indices = [guard.position for guard in op.store.live]
    for access in op.accesses:
        indices.append(access.offset)
        indices.extend(guard.position for guard in access.guards)
    return all(expression.stride(spans[0].variable) is not None for expression in indices)
