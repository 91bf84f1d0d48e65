"""Emits a `Gemm`: the copies into shared memory and the epilogue, around the pipeline of gemm.cuh."""

from __future__ import annotations

from typing import NamedTuple

from convplan.codegen.cuda.epilogue import ThreadEpilogue
from convplan.codegen.cuda.grid import Grid, spread
from convplan.codegen.cuda.packs import Packs
from convplan.codegen.cuda.scalars import Scalar
from convplan.codegen.cuda.statements import Gemm
from convplan.codegen.cuda.writer import kind_of
from convplan.codegen.ir.access import Access, Buffer, Guard, Range
from convplan.codegen.ir.index import Index, ceil_div, index, variable
from convplan.codegen.ir.views import in_order_of
from convplan.codegen.maths.casts import storage_kind
from convplan.codegen.targets.gpu import lanes_for
from convplan.layouts.elements import Element

_UNROLLED_COPIES = 8  # each keeps its address in registers
_UNROLLED_RESULTS = 4  # vectors, each with its own copy of the epilogue
_LEAST_ASYNC_BYTES = 4  # cp.async copies no fewer


class _Panel(NamedTuple):
    """An operand as it will lie in shared memory: in the order of its global memory, so that copies are wide."""

    name: str
    access: Access
    element: Element
    outer: Index
    inner: Index
    width: int  # neighbours along `inner` that one access copies


def emit_gemm(code: Packs, gemm: Gemm) -> Grid:
    assert gemm.source and gemm.factor
    tile, atom = gemm.tile, gemm.tile.atom
    (steps,) = gemm.sums
    blocks, _ = spread(code, gemm.ranges, points_per_block=1)
    thread = code.fresh(tile.threads, "thread_index()")
    count = code.resolve(steps.count)
    code.enter(steps, variable("any step", count.high))  # the panels' layouts must suit every step
    a = _declare_panel(code, "A", gemm.source, atom.a, gemm.row, gemm.depth)
    b = _declare_panel(code, "B", gemm.factor, atom.b, gemm.column, gemm.depth)
    _declare_product(code, gemm)
    a_zero = _zero_point(code, gemm.source_zero)

    kind = kind_of(count + tile.stages)
    step_count = code.integer(count)
    run = f"product.run<{tile.stages}>({kind}({step_count}), [&]({kind} step, char* in_A, char* in_B)"
    with code.scope(run, "});"):
        code.enter(steps, code.fresh(count.high, "step"))
        _copy(code, a, thread, absent=a_zero if gemm.source_zero else None)
        _copy(code, b, thread, absent=None)

    with code.scope("const auto b_zero = [&](int column)", "};"):
        code.bind(gemm.column, code.fresh(tile.columns, "column"))
        code.line(f"return u32({_zero_point(code, gemm.factor_zero)});")
    total = storage_kind(gemm.element)
    with code.scope(f"const auto rounded = []({total} first, {total} second)", "};"):
        if tile.published == gemm.element:
            code.line(f"return Pack<{total}, 2>{{first, second}};")
        else:
            code.line(f"return to_{tile.published.name}_pair(first, second);")
    _finish(code, gemm, thread, publish_arguments=f"u32({step_count}) * {tile.depth}, {a_zero}, b_zero, rounded")
    return Grid(blocks, 1, tile.threads, tile.shared_bytes)


def _declare_panel(code: Packs, name: str, access: Access, element: Element, side: Index, depth: Index) -> _Panel:
    outer, inner, width = _orientation(code, access, side, depth, lanes_for(element))
    depth_inner = _boolean(inner is depth)
    code.line(f"using {name} = Panel<{storage_kind(element)}, {side.high + 1}, {depth.high + 1}, {depth_inner}>;")
    return _Panel(name, access, element, outer, inner, width)


def _declare_product(code: Packs, gemm: Gemm) -> None:
    tile, atom = gemm.tile, gemm.tile.atom
    operand, total = storage_kind(atom.a), storage_kind(atom.total)
    if atom.is_warp_group:
        multiplier = f"GroupMma<{atom.instruction}, {tile.columns // tile.warp_columns}, A, B>"
    elif atom.instruction:
        multiplier = f"Mma<{atom.instruction}, {operand}, {total}>"
    else:
        multiplier = f"Fma<{total}>"
    has_zero_points = f"{_boolean(gemm.source_zero is not None)}, {_boolean(gemm.factor_zero is not None)}"
    code.line(f"Product<{multiplier}, A, B, {tile.warp_rows}, {tile.warp_columns}, {has_zero_points}> product;")


def _boolean(value: bool) -> str:
    return "true" if value else "false"


def _orientation(code: Packs, access: Access, first: Index, second: Index, most: int) -> tuple[Index, Index, int]:
    """Two variables as (outer, inner, width). Inner allows the wider accesses or, on a tie, has the shorter stride."""
    for each in (first, second):
        code.bind(each, each)  # undo any earlier binding
    spans = [Range(each, index(each.high + 1)) for each in (first, second)]
    outer, inner = (span.variable for span in in_order_of(code.resolve_access(access), spans))
    outer_width = code.width(access, outer, min(most, outer.high + 1))
    inner_width = code.width(access, inner, min(most, inner.high + 1))
    if outer_width > inner_width:
        return inner, outer, outer_width
    return outer, inner, inner_width


def _zero_point(code: Packs, access: Access | None) -> Scalar:
    return code.get(code.load(access, index(0)), 0) if access else Scalar(code, "i32", "0")


def _copy(code: Packs, panel: _Panel, thread: Index, absent: Scalar | None) -> None:
    """Emit the copy in which a block's threads fill a panel. Where a guard fails it writes `absent`, or else zero."""
    threads = thread.high + 1
    width = panel.width
    pitch = panel.inner.high + 1
    chunks = (panel.outer.high + 1) * pitch // width
    rounds = ceil_div(chunks, threads)
    lane = variable("lane", width)
    with code.loop(rounds, min(rounds, _UNROLLED_COPIES)) as i, code.when(code.holds([Guard(thread, chunks)])):
        round_start = i * threads * width
        own = thread % chunks * width
        outer, inner = divmod(round_start + own, pitch)
        code.bind(panel.outer, outer)
        code.bind(panel.inner, inner + lane)
        places = ", ".join(f"{panel.name}::place({code.integer(part)})" for part in (own, round_start))
        to = code.define("auto", f"in_{panel.name} + {panel.name}::joined({places})")

        first = code.resolve_access(panel.access).given(lane, 0)
        valid = code.holds(first.guards)
        if absent:
            with code.when(f"!{valid}"):
                code.line(f"store({to}, filled<{width}>({absent.to(storage_kind(panel.element))}));")
        with code.when(valid if absent else "true"):
            size = width * panel.element.size
            if first.buffer.element == panel.element and size >= _LEAST_ASYNC_BYTES:
                source = f"{code.pointers[first.buffer]} + ({valid} ? {code.integer(first.offset)} : 0)"
                code.line(f"copy_async<{size}>({to}, {source}, {valid});")
            else:
                code.line(f"store({to}, {code.read(panel.access, lane, panel.element).name});")


def _finish(code: Packs, gemm: Gemm, thread: Index, publish_arguments: str) -> None:
    """Store the sums through shared memory, so that threads write whole vectors and the epilogue is compiled once."""
    tile, written = gemm.tile, gemm.store.to.buffer.element
    if any(step.name == "sum" for step in gemm.store.steps):  # a thread's statistics must stay in the same columns
        outer, inner, lanes = gemm.row, gemm.column, tile.lanes(written)
    else:  # a thread takes no more than it can write at once, so that its warp writes whole sectors
        outer, inner, width = _orientation(code, gemm.store.to, gemm.row, gemm.column, tile.lanes(written))
        lanes = max(width, (inner.high + 1) // tile.threads)
    run = tile.sums_per_thread // lanes
    results = Buffer("results", tile.published, "private")
    place = Access(results, outer * (inner.high + 1 + tile.padding) + inner)
    strides = f"{place.offset.stride(gemm.row)}, {place.offset.stride(gemm.column)}"
    code.line(f"product.publish<{storage_kind(tile.published)}, {strides}>({publish_arguments});")
    code.pointers[results] = code.define("auto", f"reinterpret_cast<{storage_kind(tile.published)}*>(shared_memory())")

    # Each thread finishes one vector from each of `run` neighbouring lines.
    vectors_per_line = (inner.high + 1) // lanes
    down, across = (code.fresh(digit.high + 1, code.integer(digit)) for digit in divmod(thread, vectors_per_line))
    lane = variable("lane", lanes)
    code.bind(inner, across * lanes + lane)
    with ThreadEpilogue(code, gemm.store, lane) as epilogue, code.loop(run, unroll=min(run, _UNROLLED_RESULTS)) as i:
        code.bind(outer, down * run + i)
        epilogue.finish(code.load(place, lane))
