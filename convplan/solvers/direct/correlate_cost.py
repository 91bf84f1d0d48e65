"""Estimates for the correlate solver."""

from __future__ import annotations

import math

from convplan.codegen.index import ceil_div, round_up
from convplan.codegen.program import CACHE_LINE
from convplan.solvers.common.walks import window
from convplan.solvers.cost.cpu import CALL_CYCLES, Estimate
from convplan.solvers.direct.correlate_operands import CorrelateFit, CorrelateKnobs


def estimate(fit: CorrelateFit, knobs: CorrelateKnobs) -> Estimate:
    problem, model, channels = fit.problem, fit.costs, fit.channels
    pixel_blocks, points = math.prod(map(ceil_div, fit.sizes, knobs.block)), math.prod(knobs.block)
    filter_blocks = fit.filter_blocks(knobs.columns, knobs.chunk)
    tile_channels, own_others = fit.width * channels.lanes, min(knobs.chunk * channels.block, channels.others)
    own_along, weights = knobs.columns * tile_channels, problem.filter.elements * problem.total.size
    footprint = problem.wide.bytes + problem.narrow.bytes + weights

    # Short runs give the hardware prefetcher no time to start. One whole image runs on into the next column's.
    runs_on = channels.across_groups and knobs.block == (1, *fit.sizes[1:])
    run = points * knobs.columns if runs_on else points / knobs.block[0]
    traffic = copying = reused = rows_bytes = 0.0
    operands = (fit.wide, knobs.pack_wide, window(fit.walks, knobs.block)), (fit.narrow, knobs.pack_narrow, points)
    for (view, gives_lanes, _, _, copy), packs, pixels in operands:
        own = own_along if gives_lanes else own_others * (own_along if channels.across_groups else 1)
        elements = own * pixels * filter_blocks * pixel_blocks
        fetch = model.fetch(elements * view.element.size, footprint)
        if channels.across_groups and pixels > 2 * points:  # strided: mostly traffic, hidden only if blocks fit L1
            fetch *= (1 if packs or pixels * CACHE_LINE <= model.target.l1 else 1.2) * (1 + 24 / run * points / pixels)
        else:
            fetch *= 1 + 56 / run
        if gives_lanes or channels.across_groups:
            fetch *= model.waste(own_along, view)
        if channels.across_groups and not packs and tile_channels * view.element.size < CACHE_LINE:
            # The first column waits for whole lines, and the next fetches them again unless L1 has kept them.
            copying += 0.12 * fetch * min(pixels * CACHE_LINE / model.target.l1, 2)
        if packs:
            copying += fetch + model.copy(elements, channels.lanes, copy)
        else:
            traffic += fetch
        if gives_lanes:  # each column is done with before the next, unless it was packed or taps come back to it
            reused += pixels * (own if packs or problem.taps > 1 else tile_channels) * fit.atom.b.size
        elif not channels.across_groups:
            rows_bytes = pixels * own * fit.atom.a.size
            reused += rows_bytes if packs else model.resident(view, own, pixels)
    traffic += model.overflow(reused) * model.fetch(rows_bytes * knobs.columns * filter_blocks * pixel_blocks, reused)

    sums_stay = reused + weights / filter_blocks <= model.l2_room
    traffic += model.fetch(2 * weights * (knobs.parts if sums_stay else pixel_blocks), weights * knobs.parts)
    if knobs.parts > 1:
        copying += model.adding(weights, knobs.parts, footprint, knobs.threads)
    if knobs.parts > 1 or not fit.stores_in_place:
        copying += model.copy(problem.filter.elements * knobs.parts, channels.lanes, fit.result_copy)
    return Estimate(_arithmetic(fit, knobs, pixel_blocks), copying, traffic, filter_blocks * knobs.parts, knobs.threads)


def _arithmetic(fit: CorrelateFit, knobs: CorrelateKnobs, pixel_blocks: int) -> float:
    problem, channels, atom = fit.problem, fit.channels, fit.atom
    chunks = ceil_div(channels.blocks, knobs.chunk)
    row_taps = math.prod(axis.taps for axis in problem.axes[fit.first_row_axis(knobs) :])
    rows = ceil_div(channels.others, chunks) * row_taps
    step, ends = fit.costs.sweep(atom, rows, knobs.tile_height, fit.width, not channels.across_groups)

    paired = fit.sizes[knobs.paired_axis]
    steps = math.prod(fit.sizes) / paired * round_up(paired, atom.depth) / atom.depth
    if not knobs.pack_wide and not knobs.by_piece:  # pieces skip padding too, but leave tiles part empty
        steps *= fit.inside
    penalty = fit.wide.penalty * (not knobs.pack_wide) + fit.narrow.penalty * (not knobs.pack_narrow)
    penalty += 0.05 * (not knobs.pack_wide and not channels.across_groups and problem.axes[-1].stride > 1)
    spills_l1 = (
        math.prod(knobs.block) * (channels.block * atom.a.size + fit.width * channels.lanes * atom.b.size)
        > fit.costs.target.l1
    )
    steps *= 1 + penalty + 1.3 / knobs.block[-1] + 0.05 * spills_l1

    # Without reuse in registers, a second tile reads the block again, from L1 if it fits.
    several_tiles, part_lines = rows > knobs.tile_height, fit.width * channels.lanes * atom.b.size < CACHE_LINE
    if channels.across_groups and (several_tiles or part_lines):
        pixels = math.prod(knobs.block) + window(fit.walks, knobs.block)
        steps *= 1 + 0.07 * min(pixels * CACHE_LINE / fit.costs.target.l1, 6)
        steps *= 1 + 0.25 * (several_tiles and part_lines)

    start = CALL_CYCLES + 2.4 * rows  # with its table of rows
    overhead = pixel_blocks * (1.4 * ends * fit.columns + start)
    if knobs.by_piece:
        runs = (walk.census(size, True).values() for walk, size in zip(fit.walks, knobs.block[1:], strict=True))
        visits = ceil_div(problem.batch, knobs.block[0]) * math.prod(sum(count for count, _ in axis) for axis in runs)
        overhead += visits * fit.columns * (ends + start) * 0.28
        steps *= 1 + 0.4 * several_tiles  # whose rows then come from a table, piece by piece
    return channels.groups * chunks * problem.taps / row_taps * (fit.columns * step * steps + overhead)
