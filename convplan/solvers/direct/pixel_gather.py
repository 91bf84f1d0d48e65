"""Reduces fwd and bwd to sums of shifted image rows, each times one broadcast element of the filter:

    for each result channel k:
        result[k, vector of pixels] = sum over channels c and taps t of source[c, the vector at t] * filter[k, c, t]

It is for plain layouts with too few channels in a group to fill a vector. The loop nest is the gather solver's, with
the last axis cut into vectors.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from convplan.codegen.ir.access import Access, Guard, Range, whole
from convplan.codegen.ir.index import assign, ceil_div
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.statements import MAX_ROWS, Contract, Map, Tile
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.memo import cached_property
from convplan.solvers.base import CpuSolver
from convplan.solvers.common.blocking import boxes, count_blocks, describe_block, has_row_table, shares
from convplan.solvers.common.channels import LayoutProbe
from convplan.solvers.common.walks import Run, window
from convplan.solvers.common.windows import with_room
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct.gather_operands import GatherKnobs, GatherOperands
from convplan.solvers.direct.gather_program import GatherLowering, Nest
from convplan.solvers.direct.pixels import objection, packing_cycles
from convplan.solvers.knobs import require_block, require_tile

_FEWEST_POINTS = 256  # the fewest points that are worth a work item


@dataclass(frozen=True, kw_only=True)
class PixelGatherKnobs:
    tile_height: int  # image rows in a register tile or, if a block has only one, stretches of it
    tile_width: int  # vectors of pixels in a register tile
    block: tuple[int, ...]  # images, then points along each axis, in a work item
    threads: int


class _PixelGatherOperands(GatherOperands):
    @cached_property
    def atom(self) -> Atom:
        return self.problem.atoms(self.costs.target, self.source, self.problem.filter)[-1]

    @cached_property
    def result_copy(self) -> None:
        return None

    @cached_property
    def _probe(self) -> LayoutProbe:
        return LayoutProbe(self.channels, 1)


class PixelGather(CpuSolver[PixelGatherKnobs]):
    name, knob_type = "pixel_gather", PixelGatherKnobs
    sum_knobs, needs_many_pixels = (), True

    @cached_property
    def operands(self) -> GatherOperands:
        return _PixelGatherOperands(self.problem, self.costs, "sum", 1)

    @property
    def _most_points(self) -> int:
        """How many points fit in L2 with all their source channels."""
        return self.costs.l2_room // (self.operands.channels.others * self.operands.atom.a.size)

    def limitation(self) -> str | None:
        if self._most_points < _FEWEST_POINTS:
            return "a block of pixels would not stay in cache with all its source channels"
        return objection(self.problem.destination, self.operands.sizes[-1], self.operands.channels.along, self.lanes)

    def candidates(self) -> Iterator[PixelGatherKnobs]:
        sizes = self.operands.sizes
        threads = self.costs.useful_threads(self.problem.products / self.lanes)
        wishes = shares(math.prod(sizes), threads, _FEWEST_POINTS, min(self._most_points, MAX_ROWS))
        for block in boxes(sizes, wishes, 4 * self.lanes):
            height, width = (8, 1) if _has_rows(block) else (2, 4)
            if math.prod(block) <= MAX_ROWS:
                yield PixelGatherKnobs(tile_height=height, tile_width=width, block=block, threads=threads)

    def check(self, knobs: PixelGatherKnobs) -> None:
        require_tile(knobs, 8)
        require_block(knobs.block, [MAX_ROWS, *self.operands.sizes[1:]], MAX_ROWS)

    def estimate(self, knobs: PixelGatherKnobs) -> Estimate:
        operands = self.operands
        items = operands.channels.groups * count_blocks(operands.sizes, knobs.block)
        arithmetic = items * operands.channels.along * self._cycles_per_channel(knobs)
        footprint = operands.source.bytes + self.problem.destination.bytes
        packing = packing_cycles(self.costs, operands.source, operands.walks, knobs.block, footprint)
        copying = items * operands.channels.others * packing
        traffic = self.costs.fetch(self.costs.factors.pixel_written * self.problem.destination.bytes, footprint)
        return self.costs.estimate(arithmetic, copying, traffic, items, knobs.threads)

    def _cycles_per_channel(self, knobs: PixelGatherKnobs) -> float:
        """The arithmetic for one result channel of one work item."""
        operands, factors = self.operands, self.costs.factors
        last = operands.walks[-1]
        lines = math.prod(knobs.block[:-1])
        stretches = ceil_div(knobs.block[-1], knobs.tile_width * self.lanes)
        vectors = lines * stretches * knobs.tile_width

        # Each product loads a vector, unless the row above already has.
        sharing = 1 if has_row_table(knobs.block[:-1]) else min(max(lines, 4), 8)
        product = factors.pixel_product + 1 / sharing
        if last.step > 4:  # the lanes are loaded one by one
            product *= 2 * self.lanes
        elif last.step > 1:  # they are shuffled together
            product *= factors.pixel_shuffled
        finish = factors.pixel_finish
        if knobs.block[-1] % self.lanes:  # the last vector is masked
            finish += factors.pixel_masked_finish
        if last.out_step > 1:  # the lanes are stored one by one
            finish += factors.pixel_scattered_finish * self.lanes

        phases = math.prod(operands.pieces(0))
        per_vector = product * self.problem.taps * operands.channels.others + finish * phases
        held = window(operands.walks, knobs.block) * operands.channels.others + math.prod(knobs.block)
        per_vector *= 1 + factors.pixel_l1_misses * self.costs.l1_misses(held * self.problem.total.size)
        return vectors * per_vector + phases * stretches * factors.call

    def lower(self, knobs: PixelGatherKnobs) -> Program:
        operands = self.operands
        filter_in_place = operands.filter_in_place and self.problem.filter.element == operands.atom.b
        as_gather = GatherKnobs(
            lanes=operands.lanes,
            tile_height=knobs.tile_height,
            tile_width=1,
            block=knobs.block,
            columns=operands.columns,
            chunk=operands.blocks,
            pack_source=True,
            pack_filter="in place" if filter_in_place else "per item",
            threads=knobs.threads,
        )
        vector = whole("pixel vector", knobs.tile_width)
        tile = Tile(operands.atom, knobs.tile_height, vector, whole("pixel", self.lanes))
        return _PixelGatherLowering(operands, as_gather, tile).program()

    def reasons(self, knobs: PixelGatherKnobs) -> list[str]:
        return [
            f"tile: {knobs.tile_height} by {knobs.tile_width} vectors of {self.lanes} neighbouring pixels, because a "
            f"group's result has only {self.operands.channels.along} channels",
            f"work item: {describe_block(knobs.block)} images and pixels of one group, packed with their padding",
        ]


def _has_rows(block: Sequence[int]) -> bool:
    """Whether a block has enough image rows for them to be the rows of a tile."""
    return math.prod(block[:-1]) >= 4


class _PixelGatherLowering(GatherLowering):
    def __init__(self, operands: GatherOperands, knobs: GatherKnobs, pixels: Tile) -> None:
        self.pixels = pixels
        self.stretch = pixels.vector.count.constant * pixels.lane.count.constant
        super().__init__(operands, knobs, self.stretch)

    @property
    def _by_column(self) -> bool:
        return True

    def _source(self, axes: Sequence[Run]) -> tuple[list[Map], Access]:
        (copy,), a = super()._source(axes)
        return with_room(copy, a, self.stretch * self.operands.walks[-1].step)  # the last vector may run past its row

    def nest(self, axes: Sequence[Run], rows: Sequence[Range]) -> Nest:
        nest = super().nest(axes, rows)
        return nest._replace(contract=self._along_pixels(nest.contract, axes))

    def _along_pixels(self, op: Contract, axes: Sequence[Run]) -> Contract:
        """Turn a contraction with a row for each pixel into one with the last axis along the lanes."""
        tile = self.pixels
        *lines, points = op.rows
        stretches = whole("stretch", ceil_div(points.count, self.stretch))
        local = stretches.variable * self.stretch + tile.vector.variable * tile.lane.count + tile.lane.variable
        pixel = assign([(points.variable, points.start + local)])
        inside = Guard(local, points.count)
        store = op.store.with_accesses(lambda to: to.guarded(inside) if to.offset.uses(points.variable) else to)
        op = replace(op, tile=tile, a=op.a.where(pixel), store=store.where(pixel))
        # With the taps across rows innermost, one load serves several rows of the tile.
        op = replace(op, sums=[self.blocks, axes[-1].taps, *(axis.taps for axis in axes[:-1])])
        if not _has_rows(self.knobs.block):
            return replace(op, rows=[*lines, stretches])
        return replace(op, rows=lines, columns=stretches)
