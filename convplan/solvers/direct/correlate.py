"""Reduces a filter gradient to GEMMs that sum over images and pixels:

    filter[k, c, t] = sum over images n and pixels q of narrow[n, k, q] * wide[n, c, q * stride + t * dilation - pad]

Lanes are the channels of one activation tensor; rows of a tile are the other's channels, and taps. A work item is a
block of the filter and a part of the pixels. Parts are added in a fixed order, so results do not depend on timing.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from convplan.codegen.ir.index import round_up
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.statements import MAX_ROWS
from convplan.codegen.targets.cpu import CpuTarget
from convplan.problem.contraction import Contraction
from convplan.solvers.base import CpuSolver
from convplan.solvers.common.blocking import (
    MAX_FILTER_BYTES,
    boxes,
    count_blocks,
    describe_block,
    even_sizes,
    part_counts,
    shares,
)
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct.correlate_cost import CorrelateCost
from convplan.solvers.direct.correlate_operands import ActivationOperand, CorrelateKnobs, CorrelateOperands
from convplan.solvers.direct.correlate_program import CorrelateLowering
from convplan.solvers.knobs import require, require_block, require_choice, require_count, require_tile

_SHORTEST_SUM, _LONGEST_SUM = 48, 800  # pixels added in one chain; rounding errors grow with its length
_ITEM_SIZES = (32, 16, 8, 4, 1)  # in blocks of channels, and in columns


class Correlate(CpuSolver[CorrelateKnobs]):
    name = "correlate"
    knob_type: type[CorrelateKnobs] = CorrelateKnobs
    for_filter_gradients = True
    free_knobs: tuple[str, ...] = ("tile_height", "tile_width", "block", "columns", "chunk", "pack_wide", "by_piece")
    # What the variants of this solver change.
    operands_type: type[CorrelateOperands] = CorrelateOperands
    lowering_type: type[CorrelateLowering] = CorrelateLowering
    cost_type: type[CorrelateCost] = CorrelateCost

    def __init__(self, problem: Contraction, target: CpuTarget, threads: int) -> None:
        super().__init__(problem, target, threads)
        self._operands = functools.cache(lambda lanes, width: self.operands_type(problem, self.costs, lanes, width))

    def candidates(self) -> Iterator[CorrelateKnobs]:
        for lanes in self._lane_options():
            operands = self._operands(lanes, 1)
            channels = operands.channels
            rows = channels.others if lanes == "wide" else channels.others * self.problem.taps
            for height, width in self.costs.tiles(operands.atom, channels.vectors, lanes != "groups", rows):
                yield from self._schedules(self._operands(lanes, width), height)

    def check(self, knobs: CorrelateKnobs) -> None:
        require_choice("lanes", knobs.lanes, ("narrow", "wide", "groups"))
        require_tile(knobs, self._operands(knobs.lanes, 1).channels.vectors)
        operands = self._operands(knobs.lanes, knobs.tile_width)
        depth = operands.atom.depth
        require_block(knobs.block, [MAX_ROWS, *(round_up(size, depth) for size in operands.sizes[1:])], 4 * MAX_ROWS)
        require_count("columns", knobs.columns, operands.columns)
        require_count("chunk", knobs.chunk, min(operands.channels.blocks, MAX_ROWS // operands.channels.block))
        require_count("parts", knobs.parts, count_blocks(operands.sizes, knobs.block))
        require_choice("pack_wide", knobs.pack_wide, (True, False) if operands.wide.in_place else (True,))
        require_choice("pack_narrow", knobs.pack_narrow, (True, False) if operands.narrow.in_place else (True,))
        require_count("paired_axis", knobs.paired_axis, len(operands.walks), least=0)
        require(knobs.block[knobs.paired_axis] % depth == 0, f"block must be a multiple of {depth} along paired_axis")
        require_choice("by_piece", knobs.by_piece, (False, True) if operands.can_cut_pixels(knobs) else (False,))

    def is_local(self, knobs: CorrelateKnobs) -> bool:
        operands = self._operands(knobs.lanes, knobs.tile_width)
        return operands.atom.depth == 1 or operands.can_pair(knobs.paired_axis)

    def is_sensible(self, knobs: CorrelateKnobs) -> bool:
        operands = self._operands(knobs.lanes, knobs.tile_width)
        tallest = self.costs.tallest(operands.atom, knobs.tile_width)
        fits = knobs.tile_height <= tallest and knobs.block[0] <= operands.sizes[0]
        return fits and math.prod(knobs.block) <= _LONGEST_SUM

    def estimate(self, knobs: CorrelateKnobs) -> Estimate:
        return self.cost_type(self._operands(knobs.lanes, knobs.tile_width), knobs).estimate()

    def lower(self, knobs: CorrelateKnobs) -> Program:
        return self.lowering_type(self._operands(knobs.lanes, knobs.tile_width), knobs).program()

    def reasons(self, knobs: CorrelateKnobs) -> list[str]:
        operands = self._operands(knobs.lanes, knobs.tile_width)
        channels = operands.channels
        with_taps = operands.first_row_axis(knobs) < len(operands.walks) and self.problem.taps > 1
        rows = "channels and taps" if with_taps else "channels"
        packed = [name for name, packs in (("wide", knobs.pack_wide), ("narrow", knobs.pack_narrow)) if packs]
        reading = f"{' and '.join(packed)} packed per block" if packed else "read in place, skipping padding"
        return [
            channels.describe_tile(operands.atom, knobs.tile_height, knobs.tile_width, rows),
            f"work item: {channels.in_chunk(knobs.chunk)} channels by {knobs.columns} columns of "
            f"tiles, summed over {describe_block(knobs.block)} images and pixels at a time, which stay in L2",
            f"partial filter gradients: {knobs.parts} of {self.problem.filter_sum_bytes >> 10} KiB; more would balance "
            "the threads better but take longer to add",
            f"operands: {reading}",
        ]

    def _lane_options(self) -> list[str]:
        usual = self._operands("narrow", 1)
        channels = usual.channels
        options = ["narrow"]
        if not usual.stores_in_place or channels.along < 2 * channels.lanes:
            options.append("wide")
        if self.problem.groups > 1 and channels.along < self._operands("groups", 1).channels.lanes:
            return ["groups"] if channels.is_depthwise else ["groups", *options]
        return options

    def _schedules(self, operands: CorrelateOperands, height: int) -> Iterator[CorrelateKnobs]:
        channels = operands.channels
        depth = operands.atom.depth
        padded = any(axis.is_padded for axis in self.problem.axes)
        threads = self.costs.useful_threads(self.problem.products / channels.lanes / depth / 2)
        chunks = even_sizes(channels.blocks, _ITEM_SIZES)
        column_counts = even_sizes(operands.columns, _ITEM_SIZES)
        wishes = shares(math.prod(operands.sizes), threads, _SHORTEST_SUM, _LONGEST_SUM)
        parts_that_fit = max(MAX_FILTER_BYTES // self.problem.filter_sum_bytes, 1)
        for box in boxes(operands.sizes, wishes):
            paired = _paired_axis(operands, box)
            block = (*box[:paired], round_up(box[paired], depth), *box[paired + 1 :])
            steps = count_blocks(operands.sizes, block)
            wide_packings = self._packings(operands.wide, block, padded)
            narrow_packings = self._packings(operands.narrow, block, padded=False)
            choices = itertools.product(chunks, column_counts, wide_packings, narrow_packings)
            for chunk, columns, pack_wide, pack_narrow in choices:
                for parts in part_counts(threads, operands.filter_blocks(columns, chunk), min(steps, parts_that_fit)):
                    knobs = CorrelateKnobs(
                        lanes=operands.lanes,
                        tile_height=height,
                        tile_width=operands.width,
                        block=block,
                        columns=columns,
                        chunk=chunk,
                        parts=parts,
                        pack_wide=pack_wide,
                        pack_narrow=pack_narrow,
                        paired_axis=paired,
                        threads=threads,
                    )
                    yield knobs
                    if padded and channels.others < 2 * height and operands.can_cut_pixels(knobs):
                        yield replace(knobs, by_piece=True)

    def _packings(self, operand: ActivationOperand, block: tuple[int, ...], padded: bool) -> list[bool]:
        """The packing choices to try for an operand: both, where reading it in place is possible but may be slow."""
        if not operand.in_place:
            return [True]
        view = operand.view
        pixels = math.prod(block)
        channels = view.axes[1].size
        wastes_l2 = self.costs.resident(view, channels, pixels) > 1.5 * channels * pixels * view.element.size
        return [False, True] if padded or operand.penalty > 0 or wastes_l2 else [False]


def _paired_axis(operands: CorrelateOperands, box: tuple[int, ...]) -> int:
    """The best axis of a block along which an atom can take several neighbouring pixels at once."""
    depth = operands.atom.depth
    if depth == 1:
        return 0

    def waste(axis: int) -> float:
        """The cost of pairing along an axis: zeros fill up the axis and each block, and each tap needs its own copy."""
        size = operands.sizes[axis]
        taps = operands.problem.axes[axis - 1].taps if axis else 1
        return round_up(size, depth) / size + 0.03 * taps + 0.02 * round_up(box[axis], depth) / box[axis]

    return min((axis for axis in range(len(box)) if operands.can_pair(axis)), key=waste)
