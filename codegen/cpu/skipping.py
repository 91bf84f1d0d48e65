"""Emits what skips zeros: a `Mark`, the count behind an `Either`, a `Contract` that has `nonzeros`, and `Dots`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from convplan.codegen.cpu.builder import LlvmValue
from convplan.codegen.cpu.epilogue import (
    MOST_TOGETHER,
    finish,
    finish_each,
    is_better_together,
    is_light,
    with_current_store,
)
from convplan.codegen.cpu.fetches import at_point, emit_fetch_share
from convplan.codegen.cpu.maps import VectorSplit, split_into_vectors
from convplan.codegen.cpu.products import Product, accumulate, zero_total
from convplan.codegen.cpu.shuffles import across_lanes
from convplan.codegen.cpu.vectors import Vectors, lane_count
from convplan.codegen.ir.access import Access, Range, Store
from convplan.codegen.ir.index import Index, Term, assign, ceil_div, index, minimum, ravel, unravel
from convplan.codegen.ir.statements import WORD_BITS, Contract, Dots, Either, Mark

_MOST_UNROLLED = 8  # vectors of one word


class _Row(NamedTuple):
    values: Mapping[Term, Index]
    exists: LlvmValue


def emit_mark(memory: Vectors, op: Mark) -> None:
    """Emit a `Mark`. Vectors run along the bits of one word or, if the source lies that way, across words."""
    across = op.ranges[-1]
    if op.source.offset.stride(across.variable) == op.depth != op.source.offset.stride(op.bits[-1].variable):
        with memory.nest(op.ranges[:-1]):
            _mark_across(memory, op, across)
    else:
        with memory.nest(op.ranges):
            memory.pointer(op.to).store(_word(memory, op))


def _word(memory: Vectors, op: Mark) -> LlvmValue:
    split = _in_vectors(memory, op, op.bits[-1])
    source, lane = split.applied_to(op.source), split.lane
    first_bit = _place(op.bits).given(split.span.variable, split.span.start + split.local.given(lane, 0))

    def gain(source: Access, first_bit: Index, word: list[LlvmValue]) -> list[LlvmValue]:
        flags = _is_nonzero(memory, source, lane, op.depth).bitcast(f"i{lane_count(lane)}", 0)
        return [word[0] | (flags.to("i64", signed=False) << memory.value(first_bit))]

    def over(spans: Sequence[Range], source: Access, first_bit: Index, word: list[LlvmValue]) -> list[LlvmValue]:
        if not spans:
            return gain(source, first_bit, word)
        span, *inner = spans
        if any(each.count.terms for each in spans) or math.prod(each.count.high for each in spans) > _MOST_UNROLLED:
            return memory.carry([span], word, partial(over, inner, source, first_bit))
        for i in range(span.count.constant):
            value = span.start + i
            word = over(inner, source.given(span.variable, value), first_bit.given(span.variable, value), word)
        return word

    return over([*op.bits[:-1], split.outer], source, first_bit, [memory.value(0)])[0]


def _mark_across(memory: Vectors, op: Mark, across: Range) -> None:
    split = _in_vectors(memory, op, across)
    source, lane = split.applied_to(op.source), split.lane
    zero = memory.fn.constant("i64", 0, lane_count(lane))

    def gain(words: list[LlvmValue]) -> list[LlvmValue]:
        bit = (memory.value(1) << memory.value(_place(op.bits))).splat(zero.lanes)
        return [_is_nonzero(memory, source, lane, op.depth).select(words[0] | bit, words[0])]

    with memory.over(split.outer):
        (words,) = memory.carry(op.bits, [zero], gain)
        memory.store(split.applied_to(op.to), lane, words)


def _in_vectors(memory: Vectors, op: Mark, span: Range) -> VectorSplit:
    size = max(op.source.buffer.element.size * op.depth, 4)
    return split_into_vectors(memory, span, max(memory.target.vector_bytes // size, 1))


def _place(spans: Sequence[Range]) -> Index:
    """The number of a point, counted as if every range had its greatest length."""
    return ravel([span.local for span in spans], [span.count.high for span in spans])


def _is_nonzero(memory: Vectors, source: Access, lane: Index, depth: int) -> LlvmValue:
    """Whether any of the `depth` neighbours in each lane is not zero. A NaN is not zero, and -0.0 is."""
    element = source.buffer.element
    members = [memory.load(source._replace(offset=source.offset + i), lane) for i in range(depth)]
    if members[0].is_float:
        return reduce(operator.or_, (member.ne(0) for member in members))
    bits: LlvmValue = reduce(operator.or_, members)
    return (bits << 1 if element.is_float else bits).ne(0)  # narrow floats come as integers; this drops the sign


def has_few_bits(memory: Vectors, op: Either) -> LlvmValue:
    def gain(total: list[LlvmValue]) -> list[LlvmValue]:
        return [total[0] + memory.pointer(op.word).load("i64").intrinsic("ctpop")]

    (total,) = memory.carry(op.ranges, [memory.value(0)], gain)
    return total <= memory.value(op.most)


def emit_skipping(memory: Vectors, op: Contract) -> None:
    """Emit a `Contract` with `nonzeros`. A tile's rows are neighbours along the innermost range that has several."""
    assert not (op.zero_point or op.tile.atom.flips)
    height = op.tile.height
    along = next((span for span in reversed(op.rows) if span.count.high > 1), op.rows[-1])
    tiles = memory.counter(ceil_div(along.count, height))
    loops = [tiles if span is along else span for span in op.rows]
    with memory.nest([op.columns, *loops]):
        for fetch in op.meanwhile:
            emit_fetch_share(memory, fetch, _place(loops), math.prod(span.count.high for span in loops))
        rows = []
        for i in range(height):
            position = tiles.variable * height + i
            # A row past the end stands in the last one's place, where it takes no steps and is not stored.
            values = assign([(along.variable, along.start + minimum(position, along.count - 1))])
            rows.append(_Row(values, memory.value(position) < memory.value(along.count)))
        for row, totals in zip(rows, _sums(memory, op, rows), strict=True):
            with memory.fn.when(row.exists):
                with_current_store(memory, op, partial(_store_row, memory, op, row, totals))


def _sums(memory: Vectors, op: Contract, rows: Sequence[_Row]) -> list[list[LlvmValue]]:
    """The accumulators of `rows`. Each subset of rows loops over the steps that only it takes, sharing loads of `b`."""
    assert op.nonzeros
    words = []
    for row in rows:
        word = memory.pointer(op.nonzeros.where(row.values)).load("i64")
        words.append(row.exists.select(word, word.constant(0)))
    width = op.tile.vector.count.constant
    totals = [zero_total(memory, op.tile)] * (len(rows) * width)
    counts = [span.count.high for span in op.sums]
    assert math.prod(counts) <= WORD_BITS
    step = memory.fresh(0, math.prod(counts) - 1)
    point = unravel(step, counts)
    any_a = at_point(op.a._replace(guards=()), op.sums, point)  # where a guard fails, `a` is zero and has no bit
    b = at_point(op.b, op.sums, point)
    of_step, looked_up = _step_table(memory, any_a.offset, step)
    for takes in itertools.product((True, False), repeat=len(rows)):
        if not any(takes):
            continue
        steps = reduce(operator.and_, (word if it else word ^ -1 for word, it in zip(words, takes, strict=True)))
        with memory.fn.loop_over_bits(steps, totals) as loop:
            memory.bind(step, loop.index)
            a = any_a._replace(offset=any_a.offset - of_step + looked_up(loop.index))
            products = [
                Product(i * width + j, a.where(row.values), b.given(op.tile.vector.variable, j))
                for j in range(width)
                for i, row in enumerate(rows)
                if takes[i]
            ]
            loop.values = accumulate(memory, op.tile, products, loop.values)
        totals = loop.values
    return [totals[i * width : (i + 1) * width] for i in range(len(rows))]


def _step_table(memory: Vectors, offset: Index, step: Index) -> tuple[Index, Callable[[LlvmValue], Index]]:
    """The part of `offset` that is slow to compute from `step`, and a function that looks it up in a stack table."""
    if offset.stride(step) is not None:
        return index(0), lambda _: index(0)
    part = Index({term: weight for term, weight in offset.terms.items() if term.variables == step.variables})
    table = memory.fn.stack(8 * (step.high + 1))
    with memory.fn.hoisted(0), memory.over(Range(step, index(step.high + 1))) as loop:
        table.at(loop.index, "i64").store(memory.value(part))
    return part, lambda number: memory.fresh(part.low, part.high, table.at(number, "i64").load("i64"))


def emit_dots(memory: Vectors, op: Dots) -> None:
    counts = [span.count.high for span in op.bits]
    element = op.atom.total

    def vectors(access: Access) -> Iterator[LlvmValue]:
        for j in range(op.held.count.constant):
            yield memory.read(access.given(op.held.variable, j), op.lane, element)

    with memory.nest(op.rows):
        held = list(vectors(op.a))
        with memory.fn.loop_over_bits(memory.pointer(op.word).load("i64"), []) as loop:
            point = unravel(memory.fresh(0, math.prod(counts) - 1, loop.index), counts)
            chains: list[LlvmValue] = []  # two, so that each product need not wait for the last
            for a, b in zip(held, vectors(at_point(op.b, op.bits, point)), strict=True):
                chains.append(a.fma(b, chains.pop(0)) if len(chains) == 2 else a * b)
            total = across_lanes(reduce(LlvmValue.__add__, chains), LlvmValue.__add__)
            to = memory.pointer(at_point(op.to, op.bits, point))
            to.store(to.load(total.kind, 1) + total)


def _store_row(memory: Vectors, op: Contract, row: _Row, totals: Sequence[LlvmValue], store: Store) -> None:
    store = store.where(row.values)
    vector, lane, element = op.tile.vector, op.tile.lane.variable, op.tile.atom.total
    if is_light(store, lane):
        for j, total in enumerate(totals):
            finish(memory, store.given(vector.variable, j), lane, total, element)
        return
    # Through the stack, so that a long epilogue is emitted once.
    kind, lanes = totals[0].kind, totals[0].lanes
    spill = memory.fn.stack(len(totals) * lanes * element.size)
    for j, total in enumerate(totals):
        spill.at(j * lanes, kind).store(total)
    at_once = max(count for count in range(1, MOST_TOGETHER + 1) if len(totals) % count == 0)
    at_once = at_once if is_better_together(store) else 1
    groups = memory.counter(len(totals) // at_once)
    with memory.over(groups):
        values = []
        for j in range(at_once):
            number = groups.variable * at_once + j
            total = spill.at(memory.value(number * lanes), kind).load(kind, lanes)
            values.append((assign([(vector.variable, number)]), total))
        finish_each(memory, store, lane, values, element)
