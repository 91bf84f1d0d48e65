"""Emits a `Gemm`: the copies into shared memory and the epilogue, around the pipeline of gemm.cuh."""

from __future__ import annotations

from convplan.codegen.cuda.atoms import WARP
from convplan.codegen.cuda.epilogue import ThreadEpilogue
from convplan.codegen.cuda.grid import Grid, spread
from convplan.codegen.cuda.packs import Packs
from convplan.codegen.cuda.panels import copy_panel, declare_panel, orientation
from convplan.codegen.cuda.scalars import Scalar
from convplan.codegen.cuda.statements import PAIRED_REGISTERS, BlockTile, Gemm
from convplan.codegen.cuda.writer import boolean, kind_of
from convplan.codegen.ir.access import Access, Buffer
from convplan.codegen.ir.index import index, variable
from convplan.codegen.maths.casts import storage_kind

_UNROLLED_RESULTS = 4  # vectors, each with its own copy of the epilogue
_TRADED_REGISTERS = 40  # what a copier gives up to a thread that has many sums, if two blocks share the registers


def emit_gemm(code: Packs, gemm: Gemm) -> Grid:
    assert gemm.source and gemm.factor
    tile, atom = gemm.tile, gemm.tile.atom
    (steps,) = gemm.sums
    blocks, _ = spread(code, gemm.ranges, points_per_block=1)
    count = code.resolve(steps.count)
    code.enter(steps, variable("any step", count.high))  # the panels' layouts must suit every step
    a = declare_panel(code, "A", gemm.source, atom.a, gemm.row, gemm.depth)
    b = declare_panel(code, "B", gemm.factor, atom.b, gemm.column, gemm.depth)
    _declare_product(code, gemm)
    a_zero = _zero_point(code, gemm.source_zero)

    kind = kind_of(count + tile.stages)
    with code.scope(f"const auto fill = [&]({kind} step, char* in_A, char* in_B)", "};"):
        step = code.fresh(count.high, "step")
        code.enter(steps, step)
        copiers = tile.copiers or tile.threads
        copier = code.fresh(copiers, f"u32(thread_index()) % {copiers}")
        copy_panel(code, a, copier, step, absent=a_zero if gemm.source_zero else None)
        copy_panel(code, b, copier, step, absent=None)
    step_count = code.integer(count)
    if tile.copiers:
        _run_with_copiers(code, tile, f"{kind}({step_count})", stores=not (a.is_asynchronous and b.is_asynchronous))
    else:
        code.line(f"product.run<{tile.stages}>({kind}({step_count}), fill);")

    with code.scope("const auto b_zero = [&](int column)", "};"):
        code.bind(gemm.column, code.fresh(tile.columns, "column"))
        code.line(f"return u32({_zero_point(code, gemm.factor_zero)});")
    total = storage_kind(gemm.element)
    with code.scope(f"const auto rounded = []({total} first, {total} second)", "};"):
        if tile.published == gemm.element:
            code.line(f"return Pack<{total}, 2>{{first, second}};")
        else:
            code.line(f"return to_{tile.published.name}_pair(first, second);")
    _finish(code, gemm, publish_arguments=f"u32({step_count}) * {tile.depth}, {a_zero}, b_zero, rounded")
    return Grid(blocks, 1, tile.threads + tile.copiers, tile.shared_bytes, tile.least_resident)


def _run_with_copiers(code: Packs, tile: BlockTile, steps: str, stores: bool) -> None:
    """Send the copiers and the threads that multiply their separate ways. Only the latter go on from here."""
    trades = tile.least_resident == 2 and tile.sums_per_thread > PAIRED_REGISTERS // 2
    warps = tile.threads // WARP
    code.line(f"Slots<{tile.stages}, {tile.signals_at}, {tile.copiers}, {warps}, {boolean(stores)}> slots;")
    with code.when("product.is_copier()"):
        if trades:
            code.line(f"lower_registers<{PAIRED_REGISTERS - _TRADED_REGISTERS}>();")
        code.line(f"return product.copy_all(slots, {steps}, fill);")
    if trades:
        code.line(f"raise_registers<{PAIRED_REGISTERS + _TRADED_REGISTERS}>();")
    code.line(f"product.add_all(slots, {steps});")


def _declare_product(code: Packs, gemm: Gemm) -> None:
    tile, atom = gemm.tile, gemm.tile.atom
    operand, total = storage_kind(atom.a), storage_kind(atom.total)
    if atom.is_warp_group:
        multiplier = f"GroupMma<{atom.instruction}, {tile.columns // tile.warp_columns}, A, B>"
    elif atom.instruction:
        multiplier = f"Mma<{atom.instruction}, {operand}, {total}>"
    else:
        multiplier = f"Fma<{total}>"
    has_zero_points = f"{boolean(gemm.source_zero is not None)}, {boolean(gemm.factor_zero is not None)}"
    code.line(f"Product<{multiplier}, A, B, {tile.warp_rows}, {tile.warp_columns}, {has_zero_points}> product;")


def _zero_point(code: Packs, access: Access | None) -> Scalar:
    return code.get(code.load(access, index(0)), 0) if access else Scalar(code, "i32", "0")


def _finish(code: Packs, gemm: Gemm, publish_arguments: str) -> None:
    """Store the sums through shared memory, so that threads write whole vectors and the epilogue is compiled once."""
    tile, written = gemm.tile, gemm.store.to.buffer.element
    if any(step.name == "sum" for step in gemm.store.steps):  # a thread's statistics must stay in the same columns
        outer, inner, lanes = gemm.row, gemm.column, tile.lanes(written)
    else:  # a thread takes no more than it can write at once, so that its warp writes whole sectors
        outer, inner, width = orientation(code, gemm.store.to, gemm.row, gemm.column, tile.lanes(written))
        lanes = max(width, (inner.high + 1) // tile.threads)
    run = tile.sums_per_thread // lanes
    results = Buffer("results", tile.published, "private")
    place = Access(results, outer * (inner.high + 1 + tile.padding) + inner)
    strides = f"{place.offset.stride(gemm.row)}, {place.offset.stride(gemm.column)}"
    code.line(f"product.publish<{storage_kind(tile.published)}, {strides}>({publish_arguments});")
    code.pointers[results] = code.define("auto", f"reinterpret_cast<{storage_kind(tile.published)}*>(shared_memory())")

    # Each thread finishes one vector from each of `run` neighbouring lines.
    thread = code.fresh(tile.threads, "thread_index()")
    vectors_per_line = (inner.high + 1) // lanes
    down, across = (code.fresh(digit.high + 1, code.integer(digit)) for digit in divmod(thread, vectors_per_line))
    lane = variable("lane", lanes)
    code.bind(inner, across * lanes + lane)
    with ThreadEpilogue(code, gemm.store, lane) as epilogue, code.loop(run, unroll=min(run, _UNROLLED_RESULTS)) as i:
        code.bind(outer, down * run + i)
        epilogue.finish(code.load(place, lane))
