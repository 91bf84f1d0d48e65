"""Emits the inner loops of one register tile."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import partial

from convplan.codegen.cpu.builder import Value
from convplan.codegen.cpu.products import Product, accumulate, zero_total
from convplan.codegen.cpu.vectors import Vectors
from convplan.codegen.index import Index, Term, assign, ceil_div, index, lookup, maximum
from convplan.codegen.program import CACHE_LINE, Access, Contract, Range

_PARTIAL_UNROLL = 4


class TileSums:
    def __init__(
        self, memory: Vectors, op: Contract, rows: Sequence[Mapping[Term, Index]], first: Index, tiles: int
    ) -> None:
        """`rows` gives each row's variables. The tile starts at row `first` of a column of about `tiles`."""
        self.memory, self.op, self.first, self.tiles = memory, op, first, tiles
        self.width, self.slides = op.tile.vector.count.constant, False
        cells = [{**row, **assign([(op.tile.vector.variable, j)])} for row in rows for j in range(self.width)]
        self.products = [Product(i, op.a.where(cell), op.b.where(cell)) for i, cell in enumerate(cells)]
        if op.tile.atom.indexed:  # every row's `a` has a register, so each vector of `b` is done with in turn
            self.products.sort(key=lambda product: product.cell % self.width)

    def emit(self, budget: int) -> list[Value]:
        """The accumulators, row by row. A loop body holds at most about `budget` products."""
        memory, loops, unrolled = self.memory, list(self.op.sums), list[Range]()
        room, steps = max(budget // len(self.products), 1), 1
        while loops and not self.slides:
            span = loops[-1]
            if self._slides(span):
                # Each element of `a` can serve several steps if registers hold all their vectors of `b`.
                self.slides = steps == 1
                spare = memory.target.registers - len(self.products) - 1
                room = min(room, spare // self.width) if self.slides else 1
            if span.count.terms or span.count.constant > room:
                break
            unrolled.insert(0, loops.pop())
            room, steps = room // max(span.count.constant, 1), steps * span.count.constant
        body, factor = partial(self._steps, unrolled), min(room, _PARTIAL_UNROLL)
        if loops and steps < _PARTIAL_UNROLL and 1 < factor <= loops[-1].count.high:
            body = partial(self._partly_unrolled, loops.pop(), factor, unrolled)
        with memory.sharing_offsets():
            return memory.carry(loops, [zero_total(memory, self.op.tile)] * len(self.products), body)

    def _slides(self, span: Range) -> bool:
        """Whether a step along `span` makes one row read what another row read before, as neighbouring taps do."""
        stride, offsets = self.products[0].a.offset.stride(span.variable) or 0, {p.a.offset for p in self.products}
        steps = range(1, min(span.count.high, _PARTIAL_UNROLL + 1)) if stride else ()
        return any(offset + stride * step in offsets for offset in offsets for step in steps)

    def _partly_unrolled(self, span: Range, factor: int, inner: Sequence[Range], totals: list[Value]) -> list[Value]:
        memory, count = self.memory, maximum(span.count, 0)
        runs = Range(memory.fresh(0, count.high // factor - 1), count // factor)
        with memory.over(runs, totals) as loop:
            # One new variable for the start, so that this loop and the remainder share their pointers.
            start = memory.value(span.start + runs.variable * factor)
            name = memory.fresh(span.variable.low, span.variable.high - factor + 1, start)
            loop.values = self._steps([Range(span.variable, index(factor), name), *inner], loop.values)
        rest = Range(span.variable, count % factor, span.start + runs.count * factor)
        return loop.values if rest.count == 0 else memory.carry([rest], loop.values, partial(self._steps, inner))

    def _steps(self, spans: Sequence[Range], totals: list[Value]) -> list[Value]:
        accesses, products = {access for _, *pair in self.products for access in pair}, []
        for point in itertools.product(*(range(span.count.constant) for span in spans)):
            values: dict[Term, Index] = {}
            for span, i in zip(spans, point, strict=True):
                values |= assign([(span.variable, span.start.substitute(values) + i)])
            here = {access: access.where(values) for access in accesses}
            products += [Product(cell, here[a], here[b]) for cell, a, b in self.products]
        if self.op.prefetch and products:
            self._prefetch([product.b for product in products])
        if self.slides:
            products.sort(key=lambda product: product.a.offset.constant)
        return accumulate(self.memory, self.op.tile, products, totals)

    def _prefetch(self, loads: Sequence[Access]) -> None:
        """Each tile of a column fetches a different few of the next column's lines, so the traffic is spread out."""
        memory, tile, (buffer, offset, _) = self.memory, self.op.tile, loads[0]
        lines = sorted({(load.offset - offset).constant * buffer.element.size // CACHE_LINE for load in loads})
        each, number = ceil_div(len(lines), self.tiles), self.first // max(tile.height - 1, 1)
        for i in range(each):
            line = lookup(lines, (number * each + i) % len(lines))
            memory.prefetch(Access(buffer, offset + self.op.prefetch), tile.lane.variable, line * CACHE_LINE)
