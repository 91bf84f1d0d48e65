"""Emits a `Contract`: register tiles of multiply-accumulates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from convplan.codegen.atoms import Atom, is_available
from convplan.codegen.casts import storage_kind
from convplan.codegen.cpu.builder import Value
from convplan.codegen.cpu.epilogue import finish, is_light
from convplan.codegen.cpu.rows import Rows, tile_heights
from convplan.codegen.cpu.vectors import Vectors, across_lanes, lane_count
from convplan.codegen.index import Index, Term, assign, ceil_div, index, maximum, minimum
from convplan.codegen.program import Access, Contract, Range, Store
from convplan.layouts.elements import BFLOAT16, Element

# Multiply-accumulates in one loop body: enough to hide the loop in the tile that does most of the work, fewer in the
# others, which would only add compile time.
_UNROLL_MAIN, _UNROLL_OTHER = 256, 64
# A longer sum hides the cost of passing its tile through the stack to one compact epilogue.
_SHORT_SUM = 100


def emit_contract(memory: Vectors, op: Contract) -> None:
    assert is_available(op.tile.atom, memory.target)  # LLVM would abort the process
    _Contraction(memory, op).emit()


class _Contraction:
    def __init__(self, memory: Vectors, op: Contract) -> None:
        self.memory, self.fn = memory, memory.fn
        self.rows = Rows(memory, op.rows, [*op.accesses], [*op.store.live])
        tabulate = self.rows.tabulate
        self.op = op = replace(
            op,
            a=op.a.rewrite(tabulate),
            b=op.b.rewrite(tabulate),
            store=op.store.rewrite(tabulate),
            unfinished=op.unfinished and op.unfinished.rewrite(tabulate),
        )
        self.atom, self.lane = op.tile.atom, op.tile.lane.variable
        self.width, self.kind = op.tile.vector.count.constant, storage_kind(self.atom.total)
        self.vector_bytes = lane_count(self.lane) * self.atom.total.size
        short = math.prod(span.count.high for span in op.sums) <= _SHORT_SUM
        self.unrolls_epilogue = short and not op.unfinished and is_light(op.store, self.lane)

    def emit(self) -> None:
        op, memory = self.op, self.memory
        count = self.rows.fill()
        with memory.nest([] if op.rows_outside else [op.columns]):
            with self.fn.loop(memory.value(count), runs=count.low > 0) as tiles:
                first = memory.fresh(0, count.high - 1, tiles.index)
                # Equal tiles of nearly full height beat full ones and a short one that waits on its own sums.
                balanced = tuple(ceil_div(n, ceil_div(n, op.tile.height) or 1) for n in range(op.tile.height**2 + 1))
                left = memory.value(minimum(count - first, len(balanced) - 1))
                tiles.step = self.fn.table(balanced).at(left, "i64").load("i64")
                with memory.nest([op.columns] if op.rows_outside else []):
                    self._tile(first, tiles.step, count)

    def _tile(self, first: Index, rows: Value, count: Index) -> None:
        heights = tile_heights(self.op.tile.height, count)
        spill = self.fn.stack(heights[0][0] * self.width * self.vector_bytes)

        def run(height: int, exact: bool) -> list[Value]:
            """Compute a tile, and return how many of its rows wait on the stack."""
            last = first + (height - 1) if exact else count - 1
            places = [first + i if exact else minimum(first + i, last) for i in range(height)]
            totals = self._sums(places, _UNROLL_MAIN if height == heights[0][0] else _UNROLL_OTHER)
            if exact and self.unrolls_epilogue:
                for i, place in enumerate(places):
                    self._finish(self.op.store, self.rows.at(place), totals[i * self.width : (i + 1) * self.width])
                return [rows.constant(0)]
            for i, total in enumerate(totals):
                spill.at(i * self.vector_bytes).store(total)
            return [rows]

        def choose(options: Sequence[tuple[int, bool]]) -> list[Value]:
            if len(options) == 1:
                return run(*options[0])
            return self.fn.either(rows > options[1][0], partial(run, *options[0]), partial(choose, options[1:]))

        def drain(store: Store) -> None:
            with self.fn.loop(waiting) as loop:
                place = first + self.memory.fresh(0, heights[0][0] - 1, loop.index)
                row = spill.at(loop.index * (self.width * self.vector_bytes))
                totals = [row.at(j * self.vector_bytes).load(self.kind, lane_count(self.lane)) for j in range(self.width)]
                self._finish(store, self.rows.at(place), totals)

        (waiting,) = choose(heights)
        if unfinished := self.op.unfinished:
            more = self.memory.value(self.op.remaining) > 0
            self.fn.either(more, partial(drain, unfinished), partial(drain, self.op.store))
        elif not (self.unrolls_epilogue and all(exact for _, exact in heights)):
            drain(self.op.store)

    def _finish(self, store: Store, row: Mapping[Term, Index], totals: Sequence[Value]) -> None:
        store = store.where(row)
        for j, total in enumerate(totals):
            lane = self.lane
            if lane.terms and not store.to.offset.uses(lane) and not any(g.position.uses(lane) for g in store.to.guards):
                total, lane = across_lanes(total, Value.__add__), index(0)
            finish(self.memory, store.where(assign([(self.op.tile.vector.variable, j)])), lane, total, self.atom.total)

    def _sums(self, places: Sequence[Index], budget: int) -> list[Value]:
        op, memory = self.op, self.memory
        rows = [self.rows.at(place) for place in places]
        cells = [{**row, **assign([(op.tile.vector.variable, j)])} for row in rows for j in range(self.width)]
        pairs = [(op.a.where(cell), op.b.where(cell)) for cell in cells]
        loops, unrolled = list(op.sums), list[Range]()
        room = max(budget // len(pairs), 1)
        while loops and not loops[-1].count.terms and loops[-1].count.constant <= room:
            unrolled.insert(0, loops.pop())
            room //= max(unrolled[0].count.constant, 1)

        def steps(spans: Sequence[Range], totals: list[Value]) -> list[Value]:
            for point in itertools.product(*(range(span.count.constant) for span in spans)):
                values: dict[Term, Index] = {}
                for span, i in zip(spans, point, strict=True):
                    values |= assign([(span.variable, span.start.substitute(values) + i)])
                totals = self._step(pairs, values, totals)
            return totals

        body: Callable[[list[Value]], list[Value]] = partial(steps, unrolled)
        if loops and room >= 4 and math.prod(span.count.constant for span in unrolled) < 4 <= loops[-1].count.high:
            span = loops.pop()
            count = maximum(span.count, 0)
            fours = Range(memory.fresh(0, count.high // 4 - 1), count // 4)
            rest = Range(span.variable, count % 4, span.start + fours.count * 4)

            def four(totals: list[Value]) -> list[Value]:
                # One new variable for the start, so that this loop and the remainder share their pointers.
                start = memory.fresh(span.variable.low, span.variable.high - 3, memory.value(span.start + fours.variable * 4))
                return steps([Range(span.variable, index(4), start), *unrolled], totals)

            def body(totals: list[Value]) -> list[Value]:
                totals = memory.fold([fours], totals, four)
                return totals if rest.count == 0 else memory.fold([rest], totals, partial(steps, unrolled))

        memory.pivot, pivot = len(self.fn.scopes) - 1, memory.pivot
        totals = memory.fold(loops, [self.fn.constant(self.kind, 0, lane_count(self.lane))] * len(pairs), body)
        memory.pivot = pivot
        return totals

    def _step(self, pairs: Sequence[tuple[Access, Access]], point: Mapping[Term, Index], totals: list[Value]) -> list[Value]:
        loaded: dict[Access, Value] = {}

        def operand(access: Access, element: Element) -> Value:
            if access not in loaded:
                loaded[access] = self._operand(access.where(point), element)
            return loaded[access]

        return [
            _multiply_add(self.memory, self.atom, total, operand(a, self.atom.a), operand(b, self.atom.b))
            for total, (a, b) in zip(totals, pairs, strict=True)
        ]

    def _operand(self, access: Access, element: Element) -> Value:
        memory, depth, lanes, stored = self.memory, self.atom.depth, lane_count(self.lane), access.buffer.element
        if depth == 1:
            return memory.read(access, self.lane, element)
        assert not access.guards and access.offset.stride(self.lane) in (0, depth)
        pointer, kind = memory.pointer(access.where(assign([(self.lane, 0)]))), storage_kind(stored)
        if access.offset.uses(self.lane):
            return memory.cast(pointer.load(kind, lanes * depth), stored, element)
        word = pointer.load(f"i{8 * depth * stored.size}")
        return memory.cast(word.splat(lanes).bitcast(kind, lanes * depth), stored, element)


def _multiply_add(memory: Vectors, atom: Atom, total: Value, a: Value, b: Value) -> Value:
    if atom.depth == 1:
        return a.fma(b, total)
    if not atom.intrinsic:
        for i in range(atom.depth):
            picks = range(i, a.lanes, atom.depth)
            left, right = (memory.cast(v.shuffle(picks), e, atom.total) for v, e in ((a, atom.a), (b, atom.b)))
            total = left.fma(right, total)
        return total
    lanes = atom.vector_bytes // atom.total.size

    def full(value: Value, count: int) -> Value:
        return value if value.lanes == count else value.shuffle([min(i, value.lanes) for i in range(count)])

    operands = [full(v.bitcast("bf16") if atom.a == BFLOAT16 else v, lanes * atom.depth) for v in (a, b)]
    addend = [full(total, lanes)] if atom.accumulates else []
    result = full(memory.fn.call("llvm." + atom.intrinsic, total.kind, lanes, *addend, *operands), total.lanes)
    return result if atom.accumulates else total + result
