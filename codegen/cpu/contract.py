"""Emits a `Contract`: register tiles of multiply-accumulates."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from convplan.codegen.cpu.builder import Value
from convplan.codegen.cpu.epilogue import finish, is_light
from convplan.codegen.cpu.products import sums_of_zero, zero_total
from convplan.codegen.cpu.rows import Rows, tile_heights
from convplan.codegen.cpu.sums import TileSums
from convplan.codegen.cpu.vectors import Vectors, across_lanes
from convplan.codegen.index import Index, Term, assign, ceil_div, minimum
from convplan.codegen.program import Contract, Store

# Multiply-accumulates in one loop body: enough to hide the loop in the tile that does most of the work, fewer in the
# others, which would only add compile time.
_UNROLL_MAIN, _UNROLL_OTHER = 256, 64
# A longer sum hides the cost of passing its tile through the stack to one compact epilogue.
_SHORT_SUM = 100


class ContractEmitter:
    def __init__(self, memory: Vectors, op: Contract) -> None:
        self.memory, self.fn = memory, memory.fn
        self.rows = Rows(memory, op)
        tabulate = self.rows.tabulate
        self.op = op = replace(
            op,
            a=op.a.rewrite(tabulate),
            b=op.b.rewrite(tabulate),
            store=op.store.rewrite(tabulate),
            unfinished=op.unfinished and op.unfinished.rewrite(tabulate),
        )
        self.width, self.zero = op.tile.vector.count.constant, zero_total(memory, op.tile)
        self.vector_bytes = self.zero.lanes * op.tile.atom.total.size
        short = math.prod(span.count.high for span in op.sums) <= _SHORT_SUM
        self.unrolls_epilogue = short and not op.unfinished and is_light(op.store, op.tile.lane.variable)
        self.excess: Value | None = None  # where a row's worth of sums waits to be taken from every row

    def emit(self) -> None:
        count = self.rows.fill()
        if count.high < 1:
            return
        with self.memory.over(self.op.columns):
            if self.op.zero_point or self.op.tile.atom.flips:
                self.excess = self._sums_of_zero()
            self._column(count)

    def _sums_of_zero(self) -> Value:
        return self._spill(sums_of_zero(self.memory, self.op), self.fn.stack(self.width * self.vector_bytes))

    def _column(self, count: Index) -> None:
        memory, height = self.memory, self.op.tile.height
        with self.fn.loop(memory.value(count), runs=count.low > 0, usual=count.high // height) as tiles:
            first = memory.fresh(0, count.high - 1 if count.high > height else 0, tiles.index)
            # Equal tiles of nearly full height beat full ones and a short one that waits on its own sums.
            balanced = tuple(ceil_div(n, ceil_div(n, height) or 1) for n in range(height**2 + 1))
            left = memory.value(minimum(count - first, len(balanced) - 1))
            tiles.step = self.fn.table(balanced).at(left, "i64").load("i64")
            self._tile(first, tiles.step, count)

    def _tile(self, first: Index, rows: Value, count: Index) -> None:
        heights = tile_heights(self.op.tile.height, count)
        tallest = heights[0][0]
        spill = self.fn.stack(tallest * self.width * self.vector_bytes)

        def run(height: int, exact: bool) -> list[Value]:
            """Compute a tile, and return how many of its rows wait on the stack."""
            places = [first + i if exact else minimum(first + i, count - 1) for i in range(height)]
            sums = TileSums(self.memory, self.op, [*map(self.rows.at, places)], first, ceil_div(count.high, tallest))
            totals = sums.emit(_UNROLL_MAIN if height == tallest else _UNROLL_OTHER)
            if exact and self.unrolls_epilogue:
                for i, place in enumerate(places):
                    self._finish(self.op.store, self.rows.at(place), totals[i * self.width : (i + 1) * self.width])
                return [rows.constant(0)]
            self._spill(totals, spill)
            return [rows]

        def choose(options: Sequence[tuple[int, bool]]) -> list[Value]:
            if len(options) == 1:
                return run(*options[0])
            return self.fn.either(rows > options[1][0], partial(run, *options[0]), partial(choose, options[1:]))

        (waiting,) = choose(heights)
        if not (self.unrolls_epilogue and all(exact for _, exact in heights)):
            self._drain(first, waiting, tallest, spill, lambda i: i)

    def _spill(self, totals: Sequence[Value], spill: Value) -> Value:
        for i, total in enumerate(totals):
            spill.at(i * self.vector_bytes).store(total)
        return spill

    def _spilled(self, row: Value) -> list[Value]:
        return [row.at(j * self.vector_bytes).load(self.zero.kind, self.zero.lanes) for j in range(self.width)]

    def _drain(self, first: Index, rows: Value, most: int, spill: Value, slot: Callable[[Value], Value]) -> None:
        """Finish `rows` rows from `first` on. The i-th waits in row `slot(i)` of `spill`."""

        def drain(store: Store) -> None:
            with self.fn.loop(rows) as loop:
                place = first + self.memory.fresh(0, most - 1, loop.index)
                totals = self._spilled(spill.at(slot(loop.index) * (self.width * self.vector_bytes)))
                self._finish(store, self.rows.at(place), totals)

        if unfinished := self.op.unfinished:
            more = self.memory.value(self.op.remaining) > 0
            self.fn.either(more, partial(drain, unfinished), partial(drain, self.op.store))
        else:
            drain(self.op.store)

    def _finish(self, store: Store, row: Mapping[Term, Index], totals: Sequence[Value]) -> None:
        store, tile = store.where(row), self.op.tile
        if self.excess:
            totals = [total - excess for total, excess in zip(totals, self._spilled(self.excess), strict=True)]
        for j, total in enumerate(totals):
            total = across_lanes(total, Value.__add__) if tile.atom.sums_across_lanes else total
            own = store.where(assign([(tile.vector.variable, j)]))
            finish(self.memory, own, tile.lane.variable, total, tile.atom.total)
