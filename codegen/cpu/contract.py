"""Emits a `Contract`: register tiles of multiply-accumulates.

for each column:
    for each tile of rows:                 rows.py
        for each point of the sums:        sums.py
            multiply and accumulate        products.py
        store each row                     epilogue.py
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from convplan.codegen.cpu.builder import LlvmValue
from convplan.codegen.cpu.epilogue import MOST_TOGETHER, finish_each, is_better_together, is_light, with_current_store
from convplan.codegen.cpu.fetches import emit_fetch_share
from convplan.codegen.cpu.products import sums_of_zero, zero_total
from convplan.codegen.cpu.rows import RowList, TileHeight, balanced_heights, tile_heights
from convplan.codegen.cpu.shuffles import across_lanes
from convplan.codegen.cpu.sums import TileSums
from convplan.codegen.cpu.vectors import Vectors
from convplan.codegen.ir.access import Access, Store
from convplan.codegen.ir.index import Index, Term, assign, ceil_div, minimum
from convplan.codegen.ir.statements import Contract
from convplan.codegen.maths.casts import storage_kind
from convplan.layouts.elements import FLOAT32

# Multiply-accumulates in one loop body: enough to hide the loop in the tile that does most of the work, fewer in the
# others, which would only add compile time.
_UNROLL_MAIN, _UNROLL_OTHER = 256, 64
# A longer sum hides the cost of passing its tile through the stack to one compact epilogue.
_SHORT_SUM = 300


class ContractEmitter:
    def __init__(self, memory: Vectors, op: Contract) -> None:
        self.memory = memory
        self.fn = memory.fn
        self.rows = RowList(memory, op)
        tabulate = self.rows.tabulate
        self.op = op = replace(
            op,
            a=op.a.rewrite(tabulate),
            b=op.b.rewrite(tabulate),
            store=op.store.rewrite(tabulate),
            unfinished=op.unfinished.rewrite(tabulate) if op.unfinished else None,
            scaling=op.scaling and op.scaling._replace(a=op.scaling.a.rewrite(tabulate)),
        )
        self.width = len(op.right_factors())  # accumulators in a row
        self.zero = zero_total(memory, op.tile)
        self.total = FLOAT32 if op.scaling else op.tile.atom.total  # the type of a finished sum
        self.vector_bytes = self.zero.lanes * op.tile.atom.total.size
        is_short = math.prod(span.count.high for span in op.sums) <= _SHORT_SUM
        self.unrolls_epilogue = (
            is_short and not (op.unfinished or self._adds_on_stack) and is_light(op.store, op.tile.lane.variable)
        )
        self.excess: LlvmValue | None = None  # points to what a zero point or a flipped sign adds to every row

    @property
    def _adds_on_stack(self) -> bool:
        """Whether several scaled sums make up one result."""
        return bool(self.op.scaling and any(span.count != 1 for span in self.op.scaling.loops))

    def emit(self) -> None:
        count = self.rows.fill()
        if count.high < 1:
            return
        single = self.op.scaling.loops if self.op.scaling and not self._adds_on_stack else ()
        with self.memory.nest([*single, self.op.columns]):
            if self.op.zero_point or self.op.tile.atom.flips:
                self.excess = self._sums_of_zero()
            self._column(count)

    def _sums_of_zero(self) -> LlvmValue:
        """A pointer to the sums of a row whose every `a` stands for zero. They are subtracted from each real row."""
        totals = sums_of_zero(self.memory, self.op)
        spill = self.fn.stack(self.width * self.vector_bytes)
        self._spill(totals, spill)
        return spill

    def _column(self, count: Index) -> None:
        """The loop over the tiles of `count` rows. Each step looks up its height from the rows that are left."""
        memory, height = self.memory, self.op.tile.height
        heights = balanced_heights(height)
        counter = [memory.value(0)] if self.op.meanwhile else []
        with self.fn.loop(memory.value(count), counter, runs=count.low > 0, usual=count.high // height) as tiles:
            if counter:
                self._fetch(tiles.values[0], ceil_div(count.high, height))
                tiles.values = [tiles.values[0] + 1]
            last_start = count.high - 1 if count.high > height else 0
            first = memory.fresh(0, last_start, tiles.index)
            left = memory.value(minimum(count - first, len(heights) - 1))
            tiles.step = self.fn.table(heights).at(left, "i64").load("i64")
            self._tile(first, tiles.step, count)

    def _fetch(self, tile_number: LlvmValue, tiles: int) -> None:
        columns = self.op.columns
        slot = columns.local * tiles + self.memory.fresh(0, tiles - 1, tile_number)
        for fetch in self.op.meanwhile:
            emit_fetch_share(self.memory, fetch, slot, columns.count.high * tiles)

    def _tile(self, first: Index, rows: LlvmValue, count: Index) -> None:
        """Compute and store `rows` rows from `first` on, in the shortest of the compiled tiles that holds them."""
        heights = tile_heights(self.op.tile.height, self.rows.formula or count)
        tallest = heights[0].rows
        if self.op.is_rare and len(heights) > 1:
            heights = [TileHeight(tallest, is_exact=False)]
        spill = self.fn.stack(tallest * self.width * self.vector_bytes)

        def run(height: TileHeight) -> list[LlvmValue]:
            """Compute a tile, and return how many of its rows wait on the stack."""
            places = [first + i for i in range(height.rows)]
            if not height.is_exact:  # spare rows repeat the last one, and are not stored
                places = [minimum(place, count - 1) for place in places]
            row_values = [self.rows.at(place) for place in places]
            sums = TileSums(self.memory, self.op, row_values, first, ceil_div(count.high, tallest))
            emit = partial(sums.emit, _UNROLL_MAIN if height.rows == tallest and not self.op.is_rare else _UNROLL_OTHER)
            if self._adds_on_stack:
                self._add_scaled_sums(emit, row_values, spill)
                return [rows]
            totals = self._scaled(emit(), row_values) if self.op.scaling else emit()
            if height.is_exact and self.unrolls_epilogue:
                for i, place in enumerate(places):
                    self._finish(self.op.store, [(self.rows.at(place), totals[i * self.width : (i + 1) * self.width])])
                return [rows.constant(0)]
            self._spill(totals, spill)
            return [rows]

        def choose(options: Sequence[TileHeight]) -> list[LlvmValue]:
            tall, *shorter = options
            if not shorter:
                return run(tall)
            return self.fn.either(rows > shorter[0].rows, partial(run, tall), partial(choose, shorter))

        (waiting,) = choose(heights)
        if not (self.unrolls_epilogue and all(height.is_exact for height in heights)):
            self._drain(first, waiting, tallest, spill, slot=lambda i: i)

    def _scaled(
        self, totals: Sequence[LlvmValue], rows: Sequence[Mapping[Term, Index]], so_far: LlvmValue | None = None
    ) -> list[LlvmValue]:
        """Integer sums as floats. `so_far` points to a tile that is added to them."""
        scaling, (_, _, vector, lane) = self.op.scaling, self.op.tile
        assert scaling
        of_lanes = [self.memory.load(scaling.b.given(vector.variable, j), lane.variable) for j in range(self.width)]
        found = []
        for i, row in enumerate(rows):
            of_row = self.memory.load(scaling.a.where(row), lane.variable)
            earlier = self._spilled(so_far.at(i * self.width * self.vector_bytes)) if so_far else []
            for j, of_lane in enumerate(of_lanes):
                value = totals[i * self.width + j].to("f32")
                value = (value if scaling.before == 1 else value * scaling.before) * of_lane
                value, factor = (value, of_row) if scaling.after == 1 else (value * of_row, scaling.after)
                found.append(value.fma(factor, earlier[j]) if earlier else value * factor)
        return found

    def _add_scaled_sums(
        self, emit: Callable[[], list[LlvmValue]], rows: Sequence[Mapping[Term, Index]], spill: LlvmValue
    ) -> None:
        assert self.op.scaling
        self._spill([self.fn.constant("f32", 0, self.zero.lanes)] * len(rows) * self.width, spill)
        with self.memory.nest(self.op.scaling.loops):
            self._spill(self._scaled(emit(), rows, spill), spill)

    def _spill(self, totals: Sequence[LlvmValue], spill: LlvmValue) -> None:
        for i, total in enumerate(totals):
            spill.at(i * self.vector_bytes).store(total)

    def _spilled(self, row: LlvmValue) -> list[LlvmValue]:
        """The vectors of one row on the stack."""
        kind = storage_kind(self.total)
        return [row.at(j * self.vector_bytes).load(kind, self.zero.lanes) for j in range(self.width)]

    def _drain(
        self, first: Index, rows: LlvmValue, most: int, spill: LlvmValue, slot: Callable[[LlvmValue], LlvmValue]
    ) -> None:
        """Finish `rows` rows, at most `most`, from `first` on. The i-th waits in row `slot(i)` of `spill`."""

        def drain(store: Store) -> None:
            at_once = min(max(MOST_TOGETHER // self.width, 1), most) if is_better_together(store) else 1
            with self.fn.loop(rows) as loop:
                loop.step = at_once
                # A row past the end repeats the last one. They are finished together, so both write the same.
                numbers = [loop.index, *((loop.index + i).intrinsic("smin", rows - 1) for i in range(1, at_once))]
                places = [self.rows.at(first + self.memory.fresh(0, most - 1, i)) for i in numbers]
                totals = [self._spilled(spill.at(slot(i) * (self.width * self.vector_bytes))) for i in numbers]
                self._finish(store, zip(places, totals, strict=True))

        with_current_store(self.memory, self.op, drain)

    def _less_b_zero_point(self, zero_point: Access, totals: Sequence[LlvmValue]) -> list[LlvmValue]:
        tile = self.op.tile
        *products, sum_of_a = totals
        return [
            total - sum_of_a * self.memory.load(zero_point.given(tile.vector.variable, j), tile.lane.variable)
            for j, total in enumerate(products)
        ]

    def _finish(self, store: Store, rows: Iterable[tuple[Mapping[Term, Index], Sequence[LlvmValue]]]) -> None:
        """Store the sums of some rows."""
        tile, values = self.op.tile, []
        for row, totals in rows:
            if self.excess:
                totals = [total - excess for total, excess in zip(totals, self._spilled(self.excess), strict=True)]
            if self.op.b_zero_point:
                totals = self._less_b_zero_point(self.op.b_zero_point, totals)
            for j, total in enumerate(totals):
                if tile.atom.sums_across_lanes:
                    total = across_lanes(total, LlvmValue.__add__)
                values.append(({**row, **assign([(tile.vector.variable, j)])}, total))
        finish_each(self.memory, store, tile.lane.variable, values, self.total)
