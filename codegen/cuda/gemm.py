"""Emits a `Gemm`: the copies into shared memory and the epilogue, around the pipeline of gemm.cuh."""

from __future__ import annotations

from typing import NamedTuple

from convplan.codegen.casts import storage_kind
from convplan.codegen.cuda.epilogue import epilogue
from convplan.codegen.cuda.grid import Grid, spread
from convplan.codegen.cuda.packs import Packs
from convplan.codegen.cuda.scalars import Scalar
from convplan.codegen.cuda.statements import Gemm, lanes_for
from convplan.codegen.cuda.writer import kind_of
from convplan.codegen.index import Index, assign, ceil_div, index, variable
from convplan.codegen.program import Access, Buffer, Guard, Range
from convplan.codegen.views import in_order_of
from convplan.layouts.elements import Element

_UNROLLED_COPIES = 8  # each keeps its address in registers


class _Panel(NamedTuple):
    """An operand as it will lie in shared memory: in the order of its global memory, so that copies are wide."""

    name: str
    access: Access
    element: Element
    outer: Index
    inner: Index
    width: int


def emit_gemm(code: Packs, gemm: Gemm) -> Grid:
    assert gemm.source and gemm.factor
    tile, atom, (steps,) = gemm.tile, gemm.tile.atom, gemm.sums
    blocks, _ = spread(code, gemm.ranges, 1)
    thread, count = code.fresh(tile.threads, "thread_index()"), code.resolve(steps.count)
    code.enter(steps, variable("any step", count.high))
    a = _declare_panel(code, "A", gemm.source, atom.a, gemm.row, gemm.depth)
    b = _declare_panel(code, "B", gemm.factor, atom.b, gemm.column, gemm.depth)
    operand, total = storage_kind(atom.a), storage_kind(atom.total)
    multiplier = f"Mma<{atom.instruction}, {operand}, {total}>" if atom.instruction else f"Fma<{total}>"
    zeros = ", ".join(str(zero is not None).lower() for zero in (gemm.source_zero, gemm.factor_zero))
    code.line(f"Product<{multiplier}, A, B, {tile.warp_rows}, {tile.warp_columns}, {zeros}> product;")
    a_zero = _zero_point(code, gemm.source_zero)
    kind, last = kind_of(count + tile.stages), code.integer(count)
    with code.scope(f"product.run<{tile.stages}>({kind}({last}), [&]({kind} step, char* in_A, char* in_B)", "});"):
        code.enter(steps, code.fresh(count.high, "step"))
        _copy(code, a, thread, a_zero if gemm.source_zero else None)
        _copy(code, b, thread, None)
    with code.scope("const auto b_zero = [&](int column)", "};"):
        code.bind(gemm.column, code.fresh(tile.columns, "column"))
        code.line(f"return u32({_zero_point(code, gemm.factor_zero)});")
    _finish(code, gemm, thread, f"u32({last}) * {tile.depth}, {a_zero}, b_zero")
    return Grid(blocks, 1, tile.threads, tile.shared_bytes)


def _declare_panel(code: Packs, name: str, access: Access, element: Element, side: Index, depth: Index) -> _Panel:
    outer, inner, width = _orientation(code, access, side, depth, lanes_for(element))
    depth_inner = str(inner is depth).lower()
    code.line(f"using {name} = Panel<{storage_kind(element)}, {side.high + 1}, {depth.high + 1}, {depth_inner}>;")
    return _Panel(name, access, element, outer, inner, width)


def _orientation(code: Packs, access: Access, first: Index, second: Index, most: int) -> tuple[Index, Index, int]:
    """(outer, inner, width): inner has the wider accesses or, failing that, the nearer ones."""
    for each in (first, second):
        code.bind(each, each)
    spans = in_order_of(code.resolve_access(access), [Range(each, index(each.high + 1)) for each in (first, second)])
    outer, inner = (span.variable for span in spans)
    across, along = (code.width(access, each, min(most, each.high + 1)) for each in (outer, inner))
    return (inner, outer, across) if across > along else (outer, inner, along)


def _zero_point(code: Packs, access: Access | None) -> Scalar:
    return code.get(code.load(access, index(0)), 0) if access else Scalar(code, "i32", "0")


def _copy(code: Packs, panel: _Panel, thread: Index, absent: Scalar | None) -> None:
    """Where a guard fails the panel gets zero, or the zero point `absent`."""
    threads, width, pitch = thread.high + 1, panel.width, panel.inner.high + 1
    chunks, lane = (panel.outer.high + 1) * pitch // width, variable("lane", width)
    rounds = ceil_div(chunks, threads)
    with code.loop(rounds, min(rounds, _UNROLLED_COPIES)) as i, code.when(code.holds([Guard(thread, chunks)])):
        own = thread % chunks * width
        outer, inner = divmod(i * threads * width + own, pitch)
        code.bind(panel.outer, outer)
        code.bind(panel.inner, inner + lane)
        places = (f"{panel.name}::place({code.integer(part)})" for part in (own, i * threads * width))
        to = code.define("auto", f"in_{panel.name} + {panel.name}::joined({', '.join(places)})")
        first, size = code.resolve_access(panel.access).where(assign([(lane, 0)])), width * panel.element.size
        valid = code.holds(first.guards)
        if absent:
            with code.when(f"!{valid}"):
                code.line(f"store({to}, filled<{width}>({absent.to(storage_kind(panel.element))}));")
        with code.when(valid if absent else "true"):
            if first.buffer.element == panel.element and size >= 4:
                offset = code.integer(first.offset)
                code.line(
                    f"copy_async<{size}>({to}, {code.pointers[first.buffer]} + ({valid} ? {offset} : 0), {valid});"
                )
            else:
                code.line(f"store({to}, {code.read(panel.access, lane, panel.element).name});")


def _finish(code: Packs, gemm: Gemm, thread: Index, zero_points: str) -> None:
    """Through shared memory, so that each thread writes whole vectors and a long epilogue is compiled once."""
    tile, written = gemm.tile, gemm.store.to.buffer.element
    lanes, run = tile.lanes(written), tile.run(written)
    outer, inner, _ = _orientation(code, gemm.store.to, gemm.row, gemm.column, lanes)
    if any(step.name == "sum" for step in gemm.store.steps):
        outer, inner = gemm.row, gemm.column
    results = Buffer("results", gemm.element, "private")
    place = Access(results, outer * (inner.high + 1 + tile.padding) + inner)
    strides = ", ".join(str(place.offset.stride(each)) for each in (gemm.row, gemm.column))
    code.line(f"product.publish<{strides}>({zero_points});")
    kind, lane = storage_kind(gemm.element), variable("lane", lanes)
    code.pointers[results] = code.define("auto", f"reinterpret_cast<{kind}*>(shared_memory())")
    down, across = (code.fresh(n.high + 1, code.integer(n)) for n in divmod(thread, (inner.high + 1) // lanes))
    code.bind(inner, across * lanes + lane)
    with epilogue(code, gemm.store, lane) as results_of_thread, code.loop(run, unroll=2) as i:
        code.bind(outer, down * run + i)
        results_of_thread.finish(code.load(place, lane))
