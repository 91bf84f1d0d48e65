"""Emits a `Sweep`: each thread sums its own few results straight from global memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from convplan.codegen.casts import storage_kind
from convplan.codegen.cuda.epilogue import epilogue
from convplan.codegen.cuda.grid import Grid, most_points, spread
from convplan.codegen.cuda.packs import Pack, Packs
from convplan.codegen.cuda.scalars import Scalar
from convplan.codegen.cuda.statements import ONCE, Sweep, lanes_for
from convplan.codegen.cuda.target import GpuTarget
from convplan.codegen.index import assign, ceil_div, maximum, product, unravel
from convplan.codegen.postops import POST_OPS
from convplan.codegen.program import Guard, Map, Range, whole

THREADS = 256
_LEAST_POINTS = 4  # neighbours in a block, which keep its loads to whole sectors
_LEAST_TERMS = 8  # for each slice


def emit_sweep(code: Packs, sweep: Sweep, target: GpuTarget) -> Grid:
    """Where there are too few results to fill the card, a block cuts their sums into slices."""
    counts, lane = most_points(code, [*sweep.ranges, *sweep.sums]), sweep.lane.variable
    results, terms = math.prod(counts[: len(sweep.ranges)]), math.prod(counts[len(sweep.ranges) :])
    room = min(target.busy_threads // results, terms // _LEAST_TERMS, THREADS // _LEAST_POINTS)
    slices = 1 << max(room, 1).bit_length() - 1 if sweep.serial is ONCE else 1
    points, guards = spread(code, sweep.ranges, THREADS // slices)
    if slices == 1:
        with code.when(code.holds(guards)), epilogue(code, sweep.store, lane) as results_of_thread:
            with code.nest([sweep.serial]):
                sums = [code.pack(sweep.element, lane) for _ in _points(code, sweep.held)]
                with code.nest(sweep.sums):
                    _add_terms(code, sweep, sums)
                for each, _ in zip(sums, _points(code, sweep.held), strict=True):
                    results_of_thread.finish(each)
        return Grid(points, THREADS, THREADS, 0)
    own = code.fresh(slices, f"u32(thread_index()) / {THREADS // slices}")
    sums = [code.pack(sweep.element, lane) for _ in _points(code, sweep.held)]
    with code.when(code.holds(guards)):
        lengths = [maximum(code.resolve(span.count), 0) for span in sweep.sums]
        with code.loop(product(lengths), first=own, step=slices) as term:
            for span, digit in zip(sweep.sums, unravel(term, lengths), strict=True):
                code.enter(span, digit)
            _add_terms(code, sweep, sums)
    kind = storage_kind(sweep.element)
    with code.scope(f"const auto combine = []({kind} a, {kind} b)", "};"):
        code.line(f"return {POST_OPS[sweep.combine].apply(Scalar(code, kind, 'a'), Scalar(code, kind, 'b'))};")
    for each in sums:
        code.line(f"across_slices<{slices}, {THREADS // slices}>({each.name}, combine);")
    with code.when(code.holds([*guards, Guard(own, 1)])), epilogue(code, sweep.store, lane) as results_of_thread:
        for each, _ in zip(sums, _points(code, sweep.held), strict=True):
            results_of_thread.finish(each)
    return Grid(points, THREADS // slices, THREADS, THREADS * (lane.high + 1) * sweep.element.size)


def as_sweep(statement: Map, outer: Sequence[Range] = ()) -> Sweep:
    """A plain map, inside the loops `outer`. Its last range gives the lanes, if it divides evenly."""
    *ranges, last = [*outer, *statement.ranges] or [ONCE]
    source, store, sums = statement.source, statement.store, statement.sums
    widest = lanes_for(store.to.buffer.element, *([source.buffer.element] if source else []))
    depends = last.count.terms or any(span.count.uses(last.variable) or span.start.uses(last.variable) for span in sums)
    lane = whole("map lane", 1 if depends else math.gcd(last.count.constant, widest))
    if lane.variable.terms:
        pack = whole("map pack", ceil_div(last.count.constant, lane.count.constant))
        values = assign([(last.variable, last.start + pack.variable * lane.count + lane.variable)])
        source, store, last = source and source.where(values), store.where(values), pack
    return Sweep([*ranges, last], source, store, statement.element, sums, statement.combine, lane=lane)


def _points(code: Packs, spans: Sequence[Range]) -> Iterator[None]:
    """Bind each point of ranges with constant counts in turn."""
    for point in itertools.product(*(range(span.count.constant) for span in spans)):
        for span, position in zip(spans, point, strict=True):
            code.enter(span, position)
        yield


def _add_terms(code: Packs, sweep: Sweep, sums: Sequence[Pack]) -> None:
    lane = sweep.lane.variable
    for _ in _points(code, sweep.unrolled) if sweep.source else ():
        for total, _ in zip(sums, _points(code, sweep.held), strict=True):
            assert sweep.source
            value = code.read(sweep.source, lane, sweep.element, sweep.source_zero)
            factor = sweep.factor and code.read(sweep.factor, lane, sweep.element, sweep.factor_zero)
            with code.each(lane) as i:
                term, so_far = code.get(value, i), code.get(total, i)
                if factor:
                    term = term.fma(code.get(factor, i), so_far)
                elif sweep.sums:
                    term = POST_OPS[sweep.combine].apply(so_far, term)
                code.set(total, i, term)
