"""Lowers an implicit GEMM: says which element of which tensor each row, column and term of a tile is."""

from __future__ import annotations

import math
from typing import Any

from convplan.codegen.cuda.statements import BlockTile, Gemm, lanes_for
from convplan.codegen.index import (
    Index,
    Int,
    assign,
    ceil_div,
    index,
    maximum,
    minimum,
    product,
    ravel,
    unravel,
    variable,
)
from convplan.codegen.program import IMAGES, Guard, Program, Range, Stage, share, whole
from convplan.solvers.gpu.base import GpuSolver, points_in


def lower_gemm(solver: GpuSolver[Any], tile: BlockTile, split: int) -> Program:
    problem, operands = solver.problem, solver.operands
    # Batch statistics are kept by image, so for them no tile may span two.
    alone = whole("image", IMAGES if problem.epilogue.batch_stats else 1)
    images: Int = 1 if problem.epilogue.batch_stats else IMAGES
    if split > 1 and not operands.updates:  # there is room for the parts of this batch only
        images = minimum(images, problem.batch)
    pitch = operands.padded_source_channels
    pixels, window = images * index(math.prod(operands.points)), product(operands.taps) * pitch
    sizes = (operands.own_channels, window, pixels) if operands.updates else (pixels, operands.own_channels, window)
    row_block, column_block = (
        whole("row block", _blocks(sizes[0], tile.rows)),
        whole("column block", _blocks(sizes[1], tile.columns)),
    )
    group, part = whole("group", problem.groups), whole("part", split)
    steps = share("step", _blocks(sizes[2], tile.depth), part)
    row, column, depth = variable("row", tile.rows), variable("column", tile.columns), variable("depth", tile.depth)
    m, n = row_block.variable * tile.rows + row, column_block.variable * tile.columns + column
    k = steps.variable * tile.depth + depth
    own, place, pixel = (m, n, k) if operands.updates else (n, k, m)

    image, *points = unravel(pixel, [images, *operands.points])
    *taps, channel = unravel(place, [*(maximum(count, 1) for count in operands.taps), pitch])
    image, in_pixels, in_window = image + alone.variable, Guard(pixel, pixels), Guard(place, window)
    source = operands.source_at(image, points, group.variable, channel, taps).guarded(in_pixels, in_window)
    dense = operands.dense_at(image, points, group.variable, own).guarded(in_pixels)
    weights = operands.filter_at(group.variable, own, channel, taps).guarded(in_window)

    exists, result_channel = Guard(own, operands.own_channels), group.variable * operands.own_channels + own
    written, runs = problem.destination.element, [*operands.phases]
    runs.append(whole("run", ceil_div(math.prod(operands.points), tile.rows) * tile.rows // tile.run(written)))
    run = ravel([*(phase.variable for phase in operands.phases), m // tile.run(written)], [r.count for r in runs])
    if operands.updates:
        a, b, store = dense, source, problem.epilogue.store(weights, exists)
        store = store._replace(live=(*store.live, Guard(channel, operands.source_channels)))
    else:
        parts = Range(run, index(points_in(runs)))
        a, b, store = source, weights, problem.epilogue.store(dense, exists, result_channel, image, parts)

    blocks = [alone] * bool(problem.epilogue.batch_stats) + [row_block, *operands.phases, group, column_block]
    # Parts are kept tile by tile, and added a vector of columns at a time.
    lane = whole("lane", min(lanes_for(written), 4))
    pack = whole("pack", tile.columns // lane.count.constant)
    in_packs = store.where(assign([(column, pack.variable * lane.count + lane.variable)]))
    partial, adding = solver.in_parts(part, [*blocks, Range(row, index(tile.rows)), pack], lane, in_packs)
    if adding:
        store = partial.where(assign(zip((pack.variable, lane.variable), divmod(column, lane.count), strict=True)))
    factor_zero = problem.filter.zero_point_at(result_channel)
    gemm = Gemm(
        [part, *blocks] if operands.updates else [*blocks, part],  # neighbouring blocks share their operands through L2
        a,
        store,
        problem.total,
        [steps],
        factor=b,
        source_zero=operands.source.zero_point_at(),
        factor_zero=factor_zero and factor_zero.guarded(exists),
        tile=tile,
        row=row,
        column=column,
        depth=depth,
    )
    return problem.epilogue.around(Program([Stage("gemm", 1, [gemm]), *adding]), points_in(runs))


def _blocks(size: Int, side: int) -> Index:
    return (index(size) + side - 1) // side
