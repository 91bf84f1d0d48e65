"""Emits a `Contract`: register tiles of multiply-accumulates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from convplan.codegen.atoms import Atom, is_available
from convplan.codegen.casts import storage_kind
from convplan.codegen.cpu.builder import Value, bits_of
from convplan.codegen.cpu.epilogue import finish, is_light
from convplan.codegen.cpu.rows import Rows, tile_heights
from convplan.codegen.cpu.vectors import Vectors, across_lanes, lane_count
from convplan.codegen.index import Index, Term, assign, ceil_div, index, lookup, maximum, minimum
from convplan.codegen.program import CACHE_LINE, Access, Contract, Range, Store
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
        self.lanes = self.atom.depth if self.atom.folds else lane_count(self.lane)  # of an accumulator
        self.vector_bytes = self.lanes * self.atom.total.size
        short = math.prod(span.count.high for span in op.sums) <= _SHORT_SUM
        self.unrolls_epilogue = short and not op.unfinished and is_light(op.store, self.lane)

    def emit(self) -> None:
        op, memory = self.op, self.memory
        count = self.rows.fill()
        if count.high < 1:
            return
        with memory.over(op.columns):
            with self.fn.loop(memory.value(count), runs=count.low > 0, usual=count.high // op.tile.height) as tiles:
                first = memory.fresh(0, count.high - 1, tiles.index)
                # Equal tiles of nearly full height beat full ones and a short one that waits on its own sums.
                balanced = tuple(ceil_div(n, ceil_div(n, op.tile.height) or 1) for n in range(op.tile.height**2 + 1))
                left = memory.value(minimum(count - first, len(balanced) - 1))
                tiles.step = self.fn.table(balanced).at(left, "i64").load("i64")
                self._tile(first, tiles.step, count)

    def _tile(self, first: Index, rows: Value, count: Index) -> None:
        heights = tile_heights(self.op.tile.height, count)
        spill = self.fn.stack(heights[0][0] * self.width * self.vector_bytes)

        def run(height: int, exact: bool) -> list[Value]:
            """Compute a tile, and return how many of its rows wait on the stack."""
            last = first + (height - 1) if exact else count - 1
            places = [first + i if exact else minimum(first + i, last) for i in range(height)]
            totals = self._sums(places, count, _UNROLL_MAIN if height == heights[0][0] else _UNROLL_OTHER)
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
                totals = [row.at(j * self.vector_bytes).load(self.kind, self.lanes) for j in range(self.width)]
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
            total = across_lanes(total, Value.__add__) if self.atom.folds else total
            finish(
                self.memory, store.where(assign([(self.op.tile.vector.variable, j)])), self.lane, total, self.atom.total
            )

    def _sums(self, places: Sequence[Index], count: Index, budget: int) -> list[Value]:
        op, memory = self.op, self.memory
        rows = [self.rows.at(place) for place in places]
        cells = [{**row, **assign([(op.tile.vector.variable, j)])} for row in rows for j in range(self.width)]
        pairs = [(op.a.where(cell), op.b.where(cell)) for cell in cells]
        loops, unrolled = list(op.sums), list[Range]()
        room, slides = max(budget // len(pairs), 1), False
        while loops and not slides:
            span, done = loops[-1], math.prod(span.count.constant for span in unrolled)
            if slides := _slides(pairs, span):
                # Each element of `a` then serves several steps, whose vectors of `b` all need registers.
                room = min(room, (memory.target.registers - len(pairs) - 1) // self.width) if done == 1 else 1
            if span.count.terms or span.count.constant > room:
                break
            unrolled.insert(0, loops.pop())
            room //= max(span.count.constant, 1)

        def steps(spans: Sequence[Range], totals: list[Value]) -> list[Value]:
            products = []
            for point in itertools.product(*(range(span.count.constant) for span in spans)):
                values: dict[Term, Index] = {}
                for span, i in zip(spans, point, strict=True):
                    values |= assign([(span.variable, span.start.substitute(values) + i)])
                here = {access: access.where(values) for access in {access for pair in pairs for access in pair}}
                products += [(cell, here[a], here[b]) for cell, (a, b) in enumerate(pairs)]
            if op.prefetch:
                self._prefetch([b for _, _, b in products], places[0], count)
            return self._accumulate(
                sorted(products, key=lambda p: p[1].offset.constant) if slides else products, totals
            )

        body: Callable[[list[Value]], list[Value]] = partial(steps, unrolled)
        factor = min(room, 4)
        if loops and math.prod(span.count.constant for span in unrolled) < 4 and 1 < factor <= loops[-1].count.high:
            span = loops.pop()
            count = maximum(span.count, 0)
            runs = Range(memory.fresh(0, count.high // factor - 1), count // factor)
            rest = Range(span.variable, count % factor, span.start + runs.count * factor)

            def run(totals: list[Value]) -> list[Value]:
                # One new variable for the start, so that this loop and the remainder share their pointers.
                start = memory.value(span.start + runs.variable * factor)
                name = memory.fresh(span.variable.low, span.variable.high - factor + 1, start)
                return steps([Range(span.variable, index(factor), name), *unrolled], totals)

            def body(totals: list[Value]) -> list[Value]:
                totals = memory.fold([runs], totals, run)
                return totals if rest.count == 0 else memory.fold([rest], totals, partial(steps, unrolled))

        memory.pivot, pivot = len(self.fn.scopes) - 1, memory.pivot
        totals = memory.fold(loops, [self.fn.constant(self.kind, 0, self.lanes)] * len(pairs), body)
        memory.pivot = pivot
        return totals

    def _prefetch(self, loads: Sequence[Access], first: Index, rows: Index) -> None:
        """Each tile of a column fetches a different few of the next column's lines, so the traffic is spread out."""
        memory, (buffer, offset, _), height = self.memory, loads[0], self.op.tile.height
        line = CACHE_LINE // buffer.element.size
        lines = sorted({(load.offset - offset).constant // line * line for load in loads})
        ahead = memory.pointer(Access(buffer, offset.substitute(assign([(self.lane, 0)])) + self.op.prefetch))
        each = ceil_div(len(lines), ceil_div(rows.high, height))
        read_into_l2 = [self.fn.constant("i32", number) for number in (0, 2, 1)]
        for i in range(each):
            own = lookup(lines, (first // max(height - 1, 1) * each + i) % len(lines))
            self.fn.call(
                "llvm.prefetch.p0", "void", 0, ahead.at(memory.value(own * buffer.element.size)), *read_into_l2
            )

    def _accumulate(self, products: Sequence[tuple[int, Access, Access]], totals: list[Value]) -> list[Value]:
        operand, totals = cache(self._operand), list(totals)
        atom = self.atom
        for a, row in itertools.groupby(products, lambda product: product[1]):
            waiting = []  # where the addition is separate, a row's products come first: that packs the ports best
            for cell, _, b in row:
                result = _apply(self.memory, atom, totals[cell], operand(a, atom.a), operand(b, atom.b))
                if atom.accumulates:
                    totals[cell] = result
                else:
                    waiting.append((cell, result))
            for cell, result in waiting:
                totals[cell] = _in_order(self.memory, totals[cell] + result)
        return totals

    def _operand(self, access: Access, element: Element) -> Value:
        memory, depth, lanes, stored = self.memory, self.atom.depth, lane_count(self.lane), access.buffer.element
        if depth == 1:
            return memory.read(access, self.lane, element)
        assert not access.guards and access.offset.stride(self.lane) in (0, depth)
        pointer, kind = memory.pointer(access.where(assign([(self.lane, 0)]))), storage_kind(stored)
        if access.offset.uses(self.lane) or self.atom.folds:
            return memory.cast(pointer.load(kind, lanes * depth), stored, element)
        word = pointer.load(f"i{8 * depth * stored.size}")
        return memory.cast(word.splat(lanes).bitcast(kind, lanes * depth), stored, element)


def _slides(pairs: Sequence[tuple[Access, Access]], span: Range) -> bool:
    """Whether a step along `span` makes one row read what another row read before, as neighbouring taps do."""
    stride, offsets = pairs[0][0].offset.stride(span.variable), {a.offset for a, _ in pairs}
    steps = range(1, min(span.count.high, 5)) if stride else ()
    return any(offset + (stride or 0) * step in offsets for offset in offsets for step in steps)


def _apply(memory: Vectors, atom: Atom, total: Value, a: Value, b: Value) -> Value:
    """The new total or, for an atom that does not accumulate, what to add to it."""
    if atom.intrinsic:
        lanes = atom.vector_bytes // atom.total.size
        operands = [_resized(v.bitcast("bf16") if atom.a == BFLOAT16 else v, lanes * atom.depth) for v in (a, b)]
        addend = [_resized(total, lanes)] if atom.accumulates else []
        result = memory.fn.call("llvm." + atom.intrinsic, total.kind, lanes, *addend, *operands)
        return _in_order(memory, _resized(result, total.lanes))
    depth, result = 1 if atom.folds else atom.depth, total if atom.accumulates else total.constant(0)
    for i in range(depth):
        left, right = (v.shuffle(range(i, v.lanes, depth)) if depth > 1 else v for v in (a, b))
        result = memory.cast(left, atom.a, atom.total).fma(memory.cast(right, atom.b, atom.total), result)
    return _in_order(memory, result)


def _resized(value: Value, lanes: int) -> Value:
    return value if value.lanes == lanes else value.shuffle([min(i, value.lanes) for i in range(lanes)])


def _in_order(memory: Vectors, total: Value) -> Value:
    """Emits nothing, but keeps LLVM from regrouping or reordering the sums, which would spill the tile."""
    if not memory.target.has_register(total.lanes * bits_of(total.kind) // 8):
        return total  # LLVM would abort the process
    register = "v" if memory.target.is_x86 else "w"
    return memory.fn.emit(total.kind, total.lanes, f'call {total.type} asm sideeffect "", "={register},0"({total})')
