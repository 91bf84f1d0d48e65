"""Estimates for the correlate solver."""

from __future__ import annotations

import math

from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.index import ceil_div, round_up
from convplan.solvers.common.blocking import count_blocks
from convplan.solvers.common.walks import window
from convplan.solvers.cost.cpu import extra_streams, has_far_pixels
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct.correlate_operands import ActivationOperand, CorrelateKnobs, CorrelateOperands


class CorrelateCost:
    """The terms of one plan's estimate."""

    def __init__(self, operands: CorrelateOperands, knobs: CorrelateKnobs) -> None:
        self.operands = operands
        self.knobs = knobs
        self.model = operands.costs.on_vectors(operands.channels.lanes * operands.problem.total.size)
        self.factors = operands.costs.factors
        self.problem = problem = operands.problem
        self.channels = channels = operands.channels
        self.pixel_blocks = count_blocks(operands.sizes, knobs.block)
        self.filter_blocks = operands.filter_blocks(knobs.columns, knobs.chunk)
        self.points = math.prod(knobs.block)  # the pixels of the narrow tensor in one block
        self.window = window(operands.walks, knobs.block)  # the pixels of the wide tensor that they read
        self.tile_channels = operands.width * channels.lanes
        self.item_along = knobs.columns * self.tile_channels  # a work item's channels along the lanes
        self.sum_bytes = problem.filter_sum_bytes
        self.footprint = problem.wide.bytes + problem.narrow.bytes + self.sum_bytes

    def estimate(self) -> Estimate:
        operands, knobs, model, channels = self.operands, self.knobs, self.model, self.channels
        traffic = copying = 0.0
        reused = 0.0  # bytes of a block of pixels that are read more than once
        rows_bytes = 0.0  # the part of those bytes that every column reads
        sides = ((operands.wide, knobs.pack_wide, self.window), (operands.narrow, knobs.pack_narrow, self.points))
        for operand, packs, pixels in sides:
            own = self._item_channels(operand)
            elements = own * pixels * self.filter_blocks * self.pixel_blocks
            fetch = self._fetch(operand, packs, pixels, elements)
            if operands.is_fetched_ahead(operand, knobs):
                traffic += fetch
                copying += self._packing(operand, elements) if packs else 0
            elif packs:
                copying += fetch + self._packing(operand, elements)
            else:
                traffic += fetch
                if channels.across_groups and self.tile_channels * operand.view.element.size < CACHE_LINE:
                    # The first column waits for whole lines, and the next fetches them again unless L1 has kept them.
                    copying += self.factors.correlate_refetch * fetch * min(pixels * CACHE_LINE / model.target.l1, 2)
            if operand.gives_lanes:  # one column is kept at a time, unless all were packed or taps come back to them
                kept = own if packs or self.problem.taps > 1 else self.tile_channels
                reused += pixels * kept * operands.atom.b.size
            elif not channels.across_groups:
                rows_bytes = pixels * own * operands.atom.a.size
                reused += rows_bytes if packs else model.resident(operand.view, own, pixels)
        reread = rows_bytes * knobs.columns * self.filter_blocks * self.pixel_blocks
        traffic += model.overflow(reused) * model.fetch(reread, reused)
        traffic += self._sum_traffic(reused)

        if knobs.parts > 1:
            copying += model.adding(self.sum_bytes, knobs.parts, self.footprint, knobs.threads)
        if knobs.parts > 1 or not operands.stores_in_place:
            copying += model.copy(self.problem.filter.elements * knobs.parts, channels.lanes, operands.result_copy)
        return model.estimate(self._arithmetic(), copying, traffic, self.filter_blocks * knobs.parts, knobs.threads)

    def _packing(self, operand: ActivationOperand, elements: float) -> float:
        return self.model.copy(elements, self.channels.lanes, operand.copy)

    def _item_channels(self, operand: ActivationOperand) -> int:
        """How many channels of an operand a work item reads."""
        if operand.gives_lanes:
            return self.item_along
        others = self.channels.in_chunk(self.knobs.chunk)
        return others * self.item_along if self.channels.across_groups else others

    def _fetch(self, operand: ActivationOperand, packs: bool, pixels: int, elements: int) -> float:
        """Cycles to bring into L2 everything that the work items read of one operand."""
        block = self.knobs.block
        across_groups = self.channels.across_groups
        fetch = self.model.fetch(elements * operand.view.element.size, self.footprint)

        # Short runs give the hardware prefetcher no time to start. A whole image runs on into the next column's.
        runs_on = across_groups and block == (1, *self.operands.sizes[1:])
        run = self.points * self.knobs.columns if runs_on else self.points / block[0]
        if across_groups and has_far_pixels(operand.view):
            fetch *= self.model.across_groups(self.item_along, operand.view)
        elif across_groups and self.knobs.columns == 1:  # the next block goes on where this one ends
            run *= self.factors.correlate_one_column
        if across_groups and pixels > 2 * self.points:  # strided: mostly traffic, hidden only if blocks fit L1
            is_hidden = packs or pixels * CACHE_LINE <= self.model.target.l1
            exposure = 1 if is_hidden else self.factors.correlate_strided_wait
            fetch *= exposure * (1 + self.factors.correlate_strided_run / run * self.points / pixels)
        elif self.operands.is_fetched_ahead(operand, self.knobs):
            fetch *= self.factors.correlate_fetched_ahead
        else:
            fetch *= 1 + self.factors.correlate_run / run
        if operand.gives_lanes or across_groups:
            fetch *= self.model.waste(self.item_along, operand.view)
            fetch *= 1 if packs else self.model.splitting(self.tile_channels * operand.view.element.size)
        return fetch

    def _sum_traffic(self, reused: float) -> float:
        """Cycles to move the sums: once for each part if they stay in L2, and otherwise once per block of pixels."""
        parts = self.knobs.parts
        stay = reused + self.sum_bytes / self.filter_blocks <= self.model.l2_room
        sweeps = parts if stay else self.pixel_blocks
        splitting = self.model.splitting(self.tile_channels * self.problem.total.size)
        return self.model.fetch(2 * self.sum_bytes * sweeps * splitting, self.sum_bytes * parts)

    def _arithmetic(self) -> float:
        operands, knobs, channels = self.operands, self.knobs, self.channels
        chunks = ceil_div(channels.blocks, knobs.chunk)
        row_taps = math.prod(axis.taps for axis in self.problem.axes[operands.first_row_axis(knobs) :])
        rows = ceil_div(channels.others, chunks) * row_taps
        step, ends = self.model.sweep(
            operands.atom, rows, knobs.tile_height, operands.width, not channels.across_groups
        )
        per_row = self.factors.correlate_group_table if channels.across_groups else self.factors.tall_table
        step *= 1 + per_row * self.model.rows_without_registers(rows, knobs.tile_height)
        if channels.across_groups and row_taps < self.problem.taps:
            step *= self.factors.correlate_lone_tap
        summing = operands.columns * step * self._steps(several_tiles=rows > knobs.tile_height)

        start = self.factors.call + self.factors.row_table * rows
        slowdown = self.factors.correlate_group_ends if channels.across_groups else self.factors.correlate_ends
        overhead = self.pixel_blocks * (slowdown * ends * operands.columns + start)
        if knobs.by_piece:
            overhead += self._piece_visits() * operands.columns * (ends + start) * self.factors.correlate_piece
            pieces = math.prod(len(walk.pieces(True)) for walk in operands.walks)
            overhead += self.factors.correlate_empty_piece * pieces * self.pixel_blocks * operands.columns
        sweeps = channels.groups * chunks * self.problem.taps / row_taps
        return sweeps * (summing + overhead)

    def _steps(self, several_tiles: bool) -> float:
        """The steps of one sum over all pixels, scaled by what slows them down."""
        operands, knobs, channels = self.operands, self.knobs, self.channels
        atom = operands.atom
        l1 = self.model.target.l1
        paired = operands.sizes[knobs.paired_axis]
        steps = math.prod(operands.sizes) / paired * round_up(paired, atom.depth) / atom.depth
        if not knobs.pack_wide and not knobs.by_piece:  # pieces skip padding too, but leave tiles part empty
            steps *= operands.inside

        tile_bytes = self.tile_channels * atom.b.size
        short_lines = self.factors.correlate_line / knobs.block[-1] if knobs.block[-1] < self.points else 0
        fits_l1 = self.points * (channels.block * atom.a.size + tile_bytes) <= l1
        l1_misses = 0.0
        if not fits_l1:
            l1_misses = self.factors.correlate_l1_misses
            l1_misses += self.factors.correlate_wide_tile * operands.width / knobs.tile_height
        steps *= 1 + self._in_place_penalty() + short_lines + l1_misses

        if channels.across_groups:
            steps *= 1 + self.factors.correlate_group_streams * extra_streams(self.tile_channels, self.problem.narrow)

        # Without reuse in registers, a second tile reads the block again, from L1 if it fits.
        part_lines = tile_bytes < CACHE_LINE
        if channels.across_groups and (several_tiles or part_lines):
            steps *= 1 + self.factors.correlate_reread * min((self.points + self.window) * CACHE_LINE / l1, 6)
            if several_tiles and part_lines:
                steps *= self.factors.correlate_reread_parts
        if knobs.by_piece and several_tiles:  # their rows come from a table, piece by piece
            steps *= self.factors.correlate_piece_table
        return steps

    def _in_place_penalty(self) -> float:
        knobs = self.knobs
        penalty = 0.0 if knobs.pack_wide else self.operands.wide.penalty
        if not knobs.pack_narrow:
            penalty += self.operands.narrow.penalty
        if self.channels.across_groups and not knobs.pack_wide:
            penalty += self.model.group_conflicts(self.problem.wide)
        if not knobs.pack_wide and not self.channels.across_groups and self.problem.axes[-1].stride > 1:
            penalty += self.factors.correlate_strided
        if knobs.lanes == "wide" and self.problem.axes[-1].stride > 1:
            penalty += self.factors.correlate_strided_lanes
        return penalty

    def _piece_visits(self) -> int:
        """How many runs the blocks of pixels cut the pieces into."""
        images, *block = self.knobs.block
        visits = ceil_div(self.problem.batch, images)
        for walk, size in zip(self.operands.walks, block, strict=True):
            visits *= sum(count for count, _ in walk.census(size, True).values())
        return visits
