"""Reduces fwd and bwd to the gather solver's GEMMs, in the form that AMX tiles need:

    result[pixel, k] = sum over taps t and channels c of packed_source[pixel + offset(t), c] * filter[t, c, k]

A tile loads rows that are evenly spaced. So the source is always packed, with its padding, and with as many channels
innermost as one row of a tile holds. The even spacing often runs on from one image row or image into the next.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from convplan.codegen.ir.access import Access, whole
from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.statements import Map, row_stride
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.layout import default_block
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Axis
from convplan.solvers.common.blocking import count_blocks
from convplan.solvers.common.channels import LayoutProbe
from convplan.solvers.common.walks import Run, Walk
from convplan.solvers.common.windows import with_room
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct import amx
from convplan.solvers.direct.gather import Gather
from convplan.solvers.direct.gather_operands import GatherKnobs, GatherOperands
from convplan.solvers.direct.gather_program import GatherLowering
from convplan.solvers.knobs import require


class _AmxGatherOperands(GatherOperands):
    @cached_property
    def atom(self) -> Atom:
        return self.problem.atoms(self.costs.target, self.source, self.problem.filter, matrix=True)[0]

    @cached_property
    def source_in_place(self) -> bool:
        return False

    @cached_property
    def filter_in_place(self) -> bool:
        evenly_spaced = self._b.offset.stride(self._probe.inner) is not None
        return evenly_spaced and self._filter_has_whole(self.block)

    @cached_property
    def _probe(self) -> LayoutProbe:
        depth = self.atom.depth
        steps = default_block(ceil_div(self.channels.others, depth), self.atom.rows)
        return LayoutProbe(self.channels, self.width, steps, depth)


class _AmxGatherLowering(GatherLowering):
    def __init__(self, operands: GatherOperands, knobs: GatherKnobs) -> None:
        super().__init__(operands, knobs)
        self.inner = whole("inner", operands.block // operands.atom.depth)  # zeros complete the last block

    def _source(self, axes: Sequence[Run]) -> tuple[list[Map], Access]:
        (copy,), a = super()._source(axes)
        stride = row_stride(a, [self.images, *(axis.points for axis in axes)])
        return with_room(copy, a, (self.operands.atom.rows - 1) * stride)


class AmxGather(Gather):
    name = "amx_gather"
    free_knobs = ()
    needs_isa = "amx"
    lane_choices = ("channels",)
    operands_type, lowering_type = _AmxGatherOperands, _AmxGatherLowering

    def limitation(self) -> str | None:
        atoms = self.problem.atoms(self.target, self.problem.source, self.problem.filter, matrix=True)
        return amx.objection(atoms, self._operands("channels", 1).channels)

    def candidates(self) -> Iterator[GatherKnobs]:
        width = amx.widest(self._operands("channels", 1).channels)
        operands = self._operands("channels", width)
        return self._schedules(operands, 2 * operands.atom.rows, by_line=False)

    def check(self, knobs: GatherKnobs) -> None:
        operands = self._operands("channels", 1)
        amx.check_tile(knobs, operands.atom, operands.channels)
        require(not (knobs.by_line or knobs.skipped_axes or knobs.prefetch), "clear by_line, skipped_axes and prefetch")
        super().check(knobs)

    def estimate(self, knobs: GatherKnobs) -> Estimate:
        """The gather solver's estimate, with the arithmetic of AMX tiles in place of its own."""
        operands = self._operands("channels", knobs.tile_width)
        estimate = super().estimate(knobs)
        blocks = count_blocks(operands.sizes, knobs.block)
        sums = math.prod(operands.pieces(0)) * ceil_div(operands.blocks, knobs.chunk)
        rows = math.prod(operands.sizes) / blocks
        tiles = _tiles(operands, knobs.block)
        if operands.source.zero_point:
            tiles += 1  # to compute the correction for it
        factors = self.costs.factors
        column = amx.sweep(factors, operands.atom, knobs, tiles, rows, self.problem.taps * operands.blocks, sums)
        cycles = operands.channels.groups * blocks * operands.columns * column + estimate.items * factors.amx_configure
        return estimate._replace(arithmetic=cycles)

    def reasons(self, knobs: GatherKnobs) -> list[str]:
        operands = self._operands("channels", knobs.tile_width)
        return [amx.describe_tile(operands.atom, knobs, "pixels", operands.block), *super().reasons(knobs)[1:]]

    def _schedules(self, operands: GatherOperands, height: int, by_line: bool) -> Iterator[GatherKnobs]:
        return (replace(knobs, prefetch=False) for knobs in super()._schedules(operands, height, by_line))

    def _source_modes(self, operands: GatherOperands, block: tuple[int, ...]) -> list[tuple[bool, int]]:
        return [(True, 0)]  # to skip padding would break the even spacing


def _tiles(operands: GatherOperands, block: Sequence[int]) -> int:
    """About how many tiles cover a block.

    Along each axis, tiles either start afresh at every point or run on through the gaps, whichever takes fewer.
    """
    walks = [Walk(Axis.pointwise(1)), *operands.walks]
    tiles = 1
    pitch = 1  # packed pixels between neighbouring positions of this axis
    spacing = 0  # between the rows of a tile: the step of the innermost axis that has several points
    extent = 0  # from the first point to the last, over the axes so far
    for walk, points in zip(reversed(walks), reversed(block), strict=True):
        step = pitch if walk.copies_each_tap(points) else pitch * walk.step
        if points > 1:
            if not spacing:
                spacing = step
            extent += (points - 1) * step
            running_on = extent // spacing // operands.atom.rows + 1
            tiles = min(tiles * points, running_on)
        pitch *= walk.window(points)
    return tiles
