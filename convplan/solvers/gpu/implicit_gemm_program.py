"""Lowers an implicit GEMM: says which element of which tensor each row, column and term of a tile is."""

from __future__ import annotations

import math
from typing import Any

from convplan.codegen.cuda.statements import BlockTile, Gemm
from convplan.codegen.ir.access import Guard, Range, share, whole
from convplan.codegen.ir.index import Int, assign, ceil_div, index, maximum, minimum, product, ravel, unravel, variable
from convplan.codegen.ir.program import IMAGES, Program, Stage
from convplan.codegen.targets.gpu import lanes_for
from convplan.solvers.gpu.base import GpuSolver, points_in


def lower_gemm(solver: GpuSolver[Any], tile: BlockTile, split: int) -> Program:
    problem, operands = solver.problem, solver.operands
    # Batch statistics are kept by image, so for them no tile may span two.
    by_image = problem.epilogue.batch_stats is not None
    image_block = whole("image", IMAGES if by_image else 1)
    images: Int = 1 if by_image else IMAGES  # in one matrix
    if split > 1 and not operands.updates:  # there is room for the parts of this batch only
        images = minimum(images, problem.batch)
    pitch = operands.pitch(tile.columns)
    pixels = images * index(math.prod(operands.points))
    window = product(operands.taps) * pitch

    # The matrices, cut into tiles: m counts their rows, n their columns and k the terms of the sum.
    own_channels = index(operands.own_channels)
    rows, columns, terms = (own_channels, window, pixels) if operands.updates else (pixels, own_channels, window)
    row_block = whole("row block", ceil_div(rows, tile.rows))
    column_block = whole("column block", ceil_div(columns, tile.columns))
    group = whole("group", problem.groups)
    part = whole("part", split)
    steps = share("step", ceil_div(terms, tile.depth), part)
    row = variable("row", tile.rows)
    column = variable("column", tile.columns)
    depth = variable("depth", tile.depth)
    m = row_block.variable * tile.rows + row
    n = column_block.variable * tile.columns + column
    k = steps.variable * tile.depth + depth

    # The element of each tensor that they stand for.
    own, place, pixel = (m, n, k) if operands.updates else (n, k, m)
    image, *points = unravel(pixel, [images, *operands.points])
    image += image_block.variable
    tap_counts = [maximum(count, 1) for count in operands.taps]
    *taps, channel = unravel(place, [*tap_counts, pitch])
    in_pixels = Guard(pixel, pixels)
    in_window = Guard(place, window)
    source = operands.source_at(image, points, group.variable, channel, taps).guarded(in_pixels, in_window)
    dense = operands.dense_at(image, points, group.variable, own).guarded(in_pixels)
    if problem.must_skip_any_padding:
        *taps_of_tile, _ = unravel(column_block.variable * tile.columns, [*tap_counts, pitch])
        dense = dense.guarded(*operands.in_source(points, taps_of_tile))
    weights = operands.filter_at(group.variable, own, channel, taps).guarded(in_window)

    # Each run of rows, in each phase, has its own slot of batch statistics.
    written = problem.destination.element
    padded_points = ceil_div(math.prod(operands.points), tile.rows) * tile.rows
    runs = [*operands.phases, whole("run", padded_points // tile.run(written))]
    phases = [phase.variable for phase in operands.phases]
    slot = ravel([*phases, m // tile.run(written)], [span.count for span in runs])

    exists = Guard(own, operands.own_channels)
    result_channel = group.variable * operands.own_channels + own
    if operands.updates:
        a, b = dense, source
        store = problem.epilogue.store(weights, exists)
        store = store._replace(live=(*store.live, Guard(channel, operands.source_channels)))
    else:
        a, b = source, weights
        store = problem.epilogue.store(dense, exists, result_channel, image, Range(slot, index(points_in(runs))))
    if tile.published != problem.total:  # the sums are rounded on their way into shared memory
        store = store._replace(steps=())

    blocks = [row_block, *operands.phases, group, column_block]
    if by_image:
        blocks.insert(0, image_block)
    # Parts are kept tile by tile, and added a vector of columns at a time.
    lane = whole("lane", min(lanes_for(written), 4))
    pack = whole("pack", tile.columns // lane.count.constant)
    in_packs = store.where(assign([(column, pack.variable * lane.count + lane.variable)]))
    partial, adding = solver.in_parts(part, [*blocks, Range(row, index(tile.rows)), pack], lane, in_packs)
    if adding:
        which_pack, which_lane = divmod(column, lane.count)
        store = partial.where(assign([(pack.variable, which_pack), (lane.variable, which_lane)]))
    factor_zero = problem.filter.zero_point_at(result_channel)
    gemm = Gemm(
        [part, *blocks] if operands.updates else [*blocks, part],  # neighbouring blocks share their operands through L2
        a,
        store,
        problem.total,
        [steps],
        factor=b,
        source_zero=operands.source.zero_point_at(),
        factor_zero=factor_zero.guarded(exists) if factor_zero else None,
        tile=tile,
        row=row,
        column=column,
        depth=depth,
    )
    return problem.epilogue.around(Program([Stage("gemm", 1, [gemm]), *adding]), points_in(runs))
