"""Direct filter gradient: each element sums over images and pixels.

Lanes are the channels of one activation tensor; rows of a tile are the other's channels, and taps. A work item is a
block of the filter and a part of the pixels. Parts are added in a fixed order, so results do not depend on timing.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from convplan.codegen.cpu.target import Target
from convplan.codegen.index import ceil_div, round_up
from convplan.codegen.program import MAX_ROWS, Program
from convplan.problem.contraction import Contraction
from convplan.solvers.base import Solver, require, require_block, require_choice, require_count, require_tile
from convplan.solvers.common.blocking import boxes, even_sizes, part_counts, shares
from convplan.solvers.cost.cpu import Estimate
from convplan.solvers.direct import correlate_cost
from convplan.solvers.direct.correlate_operands import CorrelateFit, CorrelateKnobs, Operand
from convplan.solvers.direct.correlate_program import CorrelateLowering

_SHORTEST_SUM, _LONGEST_SUM = 48, 800  # pixels added in one chain; rounding errors grow with its length
_ITEM_SIZES = (32, 16, 8, 4, 1)  # in blocks of channels, and in columns


class Correlate(Solver[CorrelateKnobs]):
    name, algorithm, knob_type = "correlate", "direct", CorrelateKnobs

    def __init__(self, problem: Contraction, target: Target, threads: int) -> None:
        super().__init__(problem, target, threads)
        self._fit = functools.cache(functools.partial(CorrelateFit, problem, self.costs))

    def declines(self) -> str | None:
        return None if self.problem.result == "filter" else "it computes only filter gradients"

    def candidates(self) -> Iterator[CorrelateKnobs]:
        usual, options = self._fit("narrow", 1), ["narrow"]
        narrow = usual.channels
        if not usual.stores_in_place or narrow.along < 2 * narrow.lanes:
            options.append("wide")
        if self.problem.groups > 1 and narrow.along < self._fit("groups", 1).channels.lanes:
            options = ["groups"] + options * (narrow.along * narrow.others > 1)
        for lanes in options:
            fit = self._fit(lanes, 1)
            rows = fit.channels.others * (1 if lanes == "wide" else self.problem.taps)
            for height, width in self.costs.tiles(fit.atom, fit.channels.vectors, lanes != "groups", rows):
                yield from self._schedules(self._fit(lanes, width), height)

    def check(self, knobs: CorrelateKnobs) -> None:
        require_choice("lanes", knobs.lanes, ("narrow", "wide", "groups"))
        require_tile(knobs, self._fit(knobs.lanes, 1).channels.vectors)
        fit = self._fit(knobs.lanes, knobs.tile_width)
        depth = fit.atom.depth
        require_block(knobs.block, [MAX_ROWS, *(round_up(size, depth) for size in fit.sizes[1:])], 4 * MAX_ROWS)
        require_count("columns", knobs.columns, fit.columns)
        require_count("chunk", knobs.chunk, min(fit.channels.blocks, MAX_ROWS // fit.channels.block))
        require_count("parts", knobs.parts, math.prod(map(ceil_div, fit.sizes, knobs.block)))
        require_choice("pack_wide", knobs.pack_wide, [True] + [False] * fit.wide.in_place)
        require_choice("pack_narrow", knobs.pack_narrow, [True] + [False] * fit.narrow.in_place)
        require_choice("by_piece", knobs.by_piece, [False] + [True] * fit.can_cut_pixels(knobs))
        require_count("paired_axis", knobs.paired_axis, len(fit.walks), 0)
        require(knobs.block[knobs.paired_axis] % depth == 0, f"block must be a multiple of {depth} along paired_axis")

    def is_local(self, knobs: CorrelateKnobs) -> bool:
        fit = self._fit(knobs.lanes, knobs.tile_width)
        return fit.atom.depth == 1 or fit.can_pair(knobs.paired_axis)

    def estimate(self, knobs: CorrelateKnobs) -> Estimate:
        return correlate_cost.estimate(self._fit(knobs.lanes, knobs.tile_width), knobs)

    def lower(self, knobs: CorrelateKnobs) -> Program:
        return CorrelateLowering(self._fit(knobs.lanes, knobs.tile_width), knobs).program()

    def reasons(self, knobs: CorrelateKnobs) -> list[str]:
        fit = self._fit(knobs.lanes, knobs.tile_width)
        channels, size = fit.channels, self.problem.filter.elements * self.problem.total.size
        with_taps = fit.first_row_axis(knobs) < len(fit.walks) and self.problem.taps > 1
        packed = [name for name, packs in (("wide", knobs.pack_wide), ("narrow", knobs.pack_narrow)) if packs]
        return [
            channels.describe_tile(fit.atom, knobs.tile_height, knobs.tile_width, "channels" + " and taps" * with_taps),
            f"work item: {min(knobs.chunk * channels.block, channels.others)} channels by {knobs.columns} columns of "
            f"tiles, summed over {'x'.join(map(str, knobs.block))} images and pixels at a time, which stay in L2",
            f"partial filter gradients: {knobs.parts} of {size >> 10} KiB; more would balance the threads better but "
            "take longer to add",
            "operands: "
            + (" and ".join(packed) + " packed per block" if packed else "read in place, skipping padding"),
        ]

    def _schedules(self, fit: CorrelateFit, height: int) -> Iterator[CorrelateKnobs]:
        channels, depth, padded = fit.channels, fit.atom.depth, any(axis.is_padded for axis in self.problem.axes)
        threads = self.costs.useful_threads(self.problem.products / channels.lanes / depth / 2)
        chunks, column_counts = even_sizes(channels.blocks, _ITEM_SIZES), even_sizes(fit.columns, _ITEM_SIZES)
        for box in boxes(fit.sizes, shares(math.prod(fit.sizes), threads, _SHORTEST_SUM, _LONGEST_SUM)):
            pairable = filter(fit.can_pair, range(len(box)))
            paired = min(pairable, key=functools.partial(_pairing_waste, fit, box)) if depth > 1 else 0
            block = tuple(round_up(size, depth) if i == paired else size for i, size in enumerate(box))
            steps = math.prod(map(ceil_div, fit.sizes, block))
            packings = [self._packings(fit.wide, block, padded), self._packings(fit.narrow, block, False)]
            for chunk, columns, pack_wide, pack_narrow in itertools.product(chunks, column_counts, *packings):
                for parts in part_counts(threads, fit.filter_blocks(columns, chunk), steps):
                    knobs = CorrelateKnobs(
                        lanes=fit.lanes,
                        tile_height=height,
                        tile_width=fit.width,
                        block=block,
                        columns=columns,
                        chunk=chunk,
                        parts=parts,
                        pack_wide=bool(pack_wide),
                        pack_narrow=bool(pack_narrow),
                        by_piece=False,
                        paired_axis=paired,
                        threads=threads,
                    )
                    yield knobs
                    if padded and channels.others < 2 * height and fit.can_cut_pixels(knobs):
                        yield replace(knobs, by_piece=True)

    def _packings(self, operand: Operand, block: tuple[int, ...], padded: bool) -> list[bool]:
        view, pixels = operand.view, math.prod(block)
        channels = view.axes[1].size
        conflicts = self.costs.resident(view, channels, pixels) > 1.5 * channels * pixels * view.element.size
        awkward = not operand.in_place or padded or operand.penalty > 0 or conflicts
        return [False] * operand.in_place + [True] * awkward


def _pairing_waste(fit: CorrelateFit, box: tuple[int, ...], axis: int) -> float:
    """The cost of taking an atom's neighbours along an axis: zeros to complete them, and a copy for each tap."""
    depth, taps = fit.atom.depth, fit.problem.axes[axis - 1].taps if axis else 1
    return (
        round_up(fit.sizes[axis], depth) / fit.sizes[axis] + 0.03 * taps + 0.02 * round_up(box[axis], depth) / box[axis]
    )
