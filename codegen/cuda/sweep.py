"""Emits a `Sweep`: each thread sums its own few results straight from global memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from convplan.codegen.cuda.epilogue import ThreadEpilogue
from convplan.codegen.cuda.grid import Grid, most_points, spread
from convplan.codegen.cuda.packs import Pack, Packs
from convplan.codegen.cuda.scalars import Scalar
from convplan.codegen.cuda.statements import Sweep
from convplan.codegen.ir.access import ONCE, Guard, Range, present, whole
from convplan.codegen.ir.index import ceil_div, maximum, power_of_two_at_most, product, unravel
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import Map
from convplan.codegen.maths.casts import storage_kind
from convplan.codegen.maths.postops import POST_OPS
from convplan.codegen.targets.gpu import GpuTarget, lanes_for

THREADS = 256
_LEAST_POINTS = 4  # neighbours in a block, which keep its loads to whole sectors
_LEAST_TERMS = 8  # the fewest terms of the sum in a slice


def emit_sweep(code: Packs, sweep: Sweep, target: GpuTarget) -> Grid:
    slices = _slices(code, sweep, target)
    return _emit_whole_sums(code, sweep) if slices == 1 else _emit_sliced_sums(code, sweep, slices)


def as_sweep(statement: Map, outer: Sequence[Range] = ()) -> Sweep:
    """The sweep for a plain map inside the loops `outer`. Its last range gives the lanes, if it divides evenly."""
    *ranges, last = [*outer, *statement.ranges] or [ONCE]
    source, store, sums = statement.source, statement.store, statement.sums
    if last.count.terms or last.bounds_any(sums):
        lanes = 1
    else:
        widest = lanes_for(*(access.buffer.element for access in present(store.to, source)))
        lanes = math.gcd(last.count.constant, widest)
    lane = whole("map lane", lanes)
    if lanes > 1:
        pack = whole("map pack", ceil_div(last.count.constant, lanes))
        position = last.start + pack.variable * lanes + lane.variable
        source = source.given(last.variable, position) if source else None
        store = store.given(last.variable, position)
        last = pack
    return Sweep([*ranges, last], source, store, statement.element, sums, statement.combine, lane=lane)


def _slices(code: Packs, sweep: Sweep, target: GpuTarget) -> int:
    """How many threads share each sum: more than one where there are too few results to fill the card."""
    results = typical(math.prod(most_points(code, sweep.ranges)))
    terms = typical(math.prod(most_points(code, sweep.sums)))
    if sweep.serial is not ONCE:
        return 1
    return power_of_two_at_most(min(target.busy_threads // results, terms // _LEAST_TERMS, THREADS // _LEAST_POINTS))


def _emit_whole_sums(code: Packs, sweep: Sweep) -> Grid:
    points, guards = spread(code, sweep.ranges, THREADS)
    with code.when(code.holds(guards)), ThreadEpilogue(code, sweep.store, sweep.lane.variable) as epilogue:
        with code.nest([sweep.serial]):
            sums = _zero_sums(code, sweep)
            with code.nest(sweep.sums):
                _add_terms(code, sweep, sums)
            for total in _each_held(code, sweep, sums):
                epilogue.finish(total)
    return Grid(points, THREADS, THREADS, 0)


def _emit_sliced_sums(code: Packs, sweep: Sweep, slices: int) -> Grid:
    """Emit sums shared by `slices` threads, each taking every `slices`-th term. Slice 0 combines and stores them."""
    lane = sweep.lane.variable
    points_per_block = THREADS // slices
    points, guards = spread(code, sweep.ranges, points_per_block)
    own_slice = code.fresh(slices, f"u32(thread_index()) / {points_per_block}")
    sums = _zero_sums(code, sweep)
    with code.when(code.holds(guards)):
        lengths = [maximum(code.resolve(span.count), 0) for span in sweep.sums]
        with code.loop(product(lengths), first=own_slice, step=slices) as term:
            for span, digit in zip(sweep.sums, unravel(term, lengths), strict=True):
                code.enter(span, digit)
            _add_terms(code, sweep, sums)

    kind = storage_kind(sweep.element)
    with code.scope(f"const auto combine = []({kind} a, {kind} b)", "};"):
        combined = POST_OPS[sweep.combine].apply(Scalar(code, kind, "a"), Scalar(code, kind, "b"))
        code.line(f"return {combined};")
    for total in sums:
        code.line(f"across_slices<{slices}, {points_per_block}>({total.name}, combine);")

    is_first_slice = Guard(own_slice, 1)
    with code.when(code.holds([*guards, is_first_slice])), ThreadEpilogue(code, sweep.store, lane) as epilogue:
        for total in _each_held(code, sweep, sums):
            epilogue.finish(total)
    shared_bytes = THREADS * (lane.high + 1) * sweep.element.size
    return Grid(points, points_per_block, THREADS, shared_bytes)


def _points(code: Packs, spans: Sequence[Range]) -> Iterator[None]:
    """Unroll ranges with constant counts: bind their variables to each point in turn."""
    for point in itertools.product(*(range(span.count.constant) for span in spans)):
        for span, position in zip(spans, point, strict=True):
            code.enter(span, position)
        yield


def _zero_sums(code: Packs, sweep: Sweep) -> list[Pack]:
    return [code.pack(sweep.element, sweep.lane.variable) for _ in _points(code, sweep.held)]


def _each_held(code: Packs, sweep: Sweep, sums: Sequence[Pack]) -> Iterator[Pack]:
    """Each of `sums` in turn, with the variables of `sweep.held` bound to its point."""
    for total, _ in zip(sums, _points(code, sweep.held), strict=True):
        yield total


def _add_terms(code: Packs, sweep: Sweep, sums: Sequence[Pack]) -> None:
    if not sweep.source:
        return
    lane = sweep.lane.variable
    for _ in _points(code, sweep.unrolled):
        for total in _each_held(code, sweep, sums):
            value = code.read(sweep.source, lane, sweep.element, sweep.source_zero)
            factor = code.read(sweep.factor, lane, sweep.element, sweep.factor_zero) if sweep.factor else None
            with code.each(lane) as i:
                term, so_far = code.get(value, i), code.get(total, i)
                if factor:
                    term = term.fma(code.get(factor, i), so_far)
                elif sweep.sums:
                    term = POST_OPS[sweep.combine].apply(so_far, term)
                code.set(total, i, term)
