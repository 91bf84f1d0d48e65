"""Emits the inner loops of one register tile."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import partial

from convplan.codegen.cpu.builder import LlvmValue
from convplan.codegen.cpu.products import Product, accumulate, zero_total
from convplan.codegen.cpu.vectors import Vectors
from convplan.codegen.ir.access import CACHE_LINE, Access, Range
from convplan.codegen.ir.index import Index, Term, assign, ceil_div, index, lookup, maximum
from convplan.codegen.ir.statements import Contract

_PARTIAL_UNROLL = 4  # steps in the body of a loop that is too long to unroll whole


class TileSums:
    """The sums of one tile. A step is one point of the sums, and adds one product to every accumulator."""

    def __init__(
        self, memory: Vectors, op: Contract, rows: Sequence[Mapping[Term, Index]], first: Index, tiles: int
    ) -> None:
        """`rows` gives each row's variables. The tile starts at row `first` of a column of about `tiles`."""
        self.memory = memory
        self.op = op
        self.first = first
        self.tiles = tiles
        factors = op.right_factors()
        self.width = len(factors)
        self.slides = 0  # if the unrolled steps share elements of `a`, as neighbouring taps do, how far each moves it
        self.products: list[Product] = []  # the products of one step
        for cell, (row, j) in enumerate(itertools.product(rows, range(self.width))):
            a, b = op.a.where({**row, **assign([(op.tile.vector.variable, j)])}), factors[j]
            self.products.append(Product(cell, a, b.where(row) if b else None))
        if op.tile.atom.indexed:  # every row's `a` stays in a register, so take one vector of `b` at a time
            self.products.sort(key=lambda product: product.cell % self.width)

    def emit(self, budget: int) -> list[LlvmValue]:
        """Emit the loops, and return the accumulators row by row. A loop body holds at most about `budget` products."""
        memory = self.memory
        loops = list(self.op.sums)
        unrolled: list[Range] = []
        steps = 1  # in the loop body so far
        room = max(budget // len(self.products), 1)  # the factor by which the body may still grow

        # Unroll whole loops, innermost first. A sliding one is unrolled only if it is innermost, and then alone.
        while loops and not self.slides and not loops[-1].only_where:
            span = loops[-1]
            if self._slides(span):
                if steps == 1:
                    # An element of `a` can serve several steps only if registers hold all their vectors of `b`.
                    self.slides = self.products[0].a.offset.stride(span.variable) or 0
                    spare_registers = memory.target.registers - len(self.products) - 1
                    room = min(room, spare_registers // self.width)
                else:
                    room = 1
            if span.count.terms or span.count.constant > room:
                break
            unrolled.insert(0, loops.pop())
            room //= max(span.count.constant, 1)
            steps *= span.count.constant

        factor = min(room, _PARTIAL_UNROLL)
        if factor == 3 and loops and loops[-1].count % 2 == 0 and loops[-1].count % 3 != 0:
            factor = 2  # 2 divides the count, so this needs no second loop for a remainder
        has_room = steps == 1 if self.slides else steps < _PARTIAL_UNROLL
        if loops and not loops[-1].only_where and has_room and 1 < factor <= loops[-1].count.high:
            body = partial(self._partly_unrolled, loops.pop(), factor, unrolled)
        else:
            body = partial(self._steps, unrolled)
        zeros = [zero_total(memory, self.op.tile)] * len(self.products)
        with memory.sharing_offsets():
            return memory.carry(loops, zeros, body)

    def _slides(self, span: Range) -> bool:
        """Whether a step along `span` makes one row read what another row read before, as neighbouring taps do."""
        stride = self.products[0].a.offset.stride(span.variable)
        if not stride:
            return False
        offsets = {product.a.offset for product in self.products}
        steps = range(1, min(span.count.high, _PARTIAL_UNROLL + 1))
        return any(offset + stride * step in offsets for offset, step in itertools.product(offsets, steps))

    def _partly_unrolled(
        self, span: Range, factor: int, inner: Sequence[Range], totals: list[LlvmValue]
    ) -> list[LlvmValue]:
        """A loop that takes `factor` values of `span` at a time, then one for the remainder."""
        memory, count = self.memory, maximum(span.count, 0)
        runs = memory.counter(count // factor)
        with memory.over(runs, totals) as loop:
            # One new variable for the start, so that this loop and the remainder share their pointers.
            start = memory.value(span.start + runs.variable * factor)
            name = memory.fresh(span.variable.low, span.variable.high - factor + 1, start)
            loop.values = self._steps([Range(span.variable, index(factor), name), *inner], loop.values)
        rest = Range(span.variable, count % factor, span.start + runs.count * factor)
        if rest.count == 0:
            return loop.values
        return memory.carry([rest], loop.values, partial(self._steps, inner))

    def _steps(self, spans: Sequence[Range], totals: list[LlvmValue]) -> list[LlvmValue]:
        """Add the products at every point of `spans`, unrolled."""
        accesses = {product.a for product in self.products} | {product.b for product in self.products if product.b}
        products = []
        for point in itertools.product(*(range(span.count.constant) for span in spans)):
            values: dict[Term, Index] = {}
            for span, i in zip(spans, point, strict=True):
                values |= assign([(span.variable, span.start.substitute(values) + i)])
            here = {access: access.where(values) for access in accesses}
            products += [Product(cell, here[a], here[b] if b else None) for cell, a, b in self.products]
        if self.op.prefetch and products:
            self._prefetch([product.b for product in products if product.b])
        if self.slides:  # bring together the products that share an element of `a`
            # Each sum must keep the order of its steps, or a row's bits would depend on the height of its tile.
            products.sort(key=lambda product: product.a.offset.constant, reverse=self.slides < 0)
        return accumulate(self.memory, self.op.tile, products, totals)

    def _prefetch(self, loads: Sequence[Access]) -> None:
        """Prefetch the next column's `b`. Each tile of this column takes a few lines, so the traffic is spread out."""
        tile = self.op.tile
        buffer, offset, _ = loads[0]
        lines = sorted({(load.offset - offset).constant * buffer.element.size // CACHE_LINE for load in loads})
        lines_per_tile = ceil_div(len(lines), self.tiles)
        tile_number = self.first // max(tile.height - 1, 1)  # roughly, since balanced tiles can be a row short
        for i in range(lines_per_tile):
            line = lookup(lines, (tile_number * lines_per_tile + i) % len(lines))
            self.memory.prefetch(Access(buffer, offset + self.op.prefetch), tile.lane.variable, line * CACHE_LINE)
