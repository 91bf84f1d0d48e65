"""The gather solver on AMX tiles.

The source is always packed, with its padding, and with as many channels innermost as one row of a tile holds. Pixels
then lie evenly spaced, often from one image row or image right into the next.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from convplan.codegen.atoms import Atom
from convplan.codegen.index import ceil_div
from convplan.codegen.program import Access, Map, Program, row_stride, whole
from convplan.layouts.layout import default_block
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Axis
from convplan.solvers.base import require, require_choice
from convplan.solvers.common.channels import Probe
from convplan.solvers.common.walks import Run, Walk
from convplan.solvers.common.windows import with_room
from convplan.solvers.cost.cpu import Estimate
from convplan.solvers.direct import amx
from convplan.solvers.direct.gather import Gather
from convplan.solvers.direct.gather_operands import GatherFit, GatherKnobs
from convplan.solvers.direct.gather_program import GatherLowering


class _Fit(GatherFit):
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
    def _probe(self) -> Probe:
        depth = self.atom.depth
        steps = default_block(ceil_div(self.channels.others, depth), self.atom.rows)
        return Probe(self.channels, self.width, steps, depth)


class _Lowering(GatherLowering):
    def __init__(self, fit: GatherFit, knobs: GatherKnobs) -> None:
        super().__init__(fit, knobs)
        self.inner = whole("inner", fit.block // fit.atom.depth)  # zeros complete the last block

    def _source(self, axes: Sequence[Run]) -> tuple[list[Map], Access]:
        (copy,), a = super()._source(axes)
        stride = row_stride(a, [self.images, *(axis.points for axis in axes)])
        return with_room(copy, a, (self.fit.atom.rows - 1) * stride)


class AmxGather(Gather):
    name, fit_type = "amx_gather", _Fit

    def declines(self) -> str | None:
        if objection := super().declines():
            return objection
        fit = self._fit("channels", 1)
        return amx.objection(self.problem.atoms(self.target, fit.source, self.problem.filter, True), fit.channels)

    def candidates(self) -> Iterator[GatherKnobs]:
        fit = self._fit("channels", amx.widest(self._fit("channels", 1).channels))
        return self._schedules(fit, 2 * fit.atom.rows, by_line=False)

    def check(self, knobs: GatherKnobs) -> None:
        fit = self._fit("channels", 1)
        require_choice("lanes", knobs.lanes, ("channels",))
        amx.check_tile(knobs, fit.atom, fit.channels)
        require(not (knobs.by_line or knobs.skipped_axes or knobs.prefetch), "clear by_line, skipped_axes and prefetch")
        super().check(knobs)

    def estimate(self, knobs: GatherKnobs) -> Estimate:
        fit, estimate = self._fit("channels", knobs.tile_width), super().estimate(knobs)
        blocks = math.prod(map(ceil_div, fit.sizes, knobs.block))
        sums = math.prod(fit.pieces(0)) * ceil_div(fit.blocks, knobs.chunk)
        tiles, rows = _tiles(fit, knobs.block) + bool(fit.source.zero_point), math.prod(fit.sizes) / blocks
        column = amx.sweep(fit.atom, knobs, tiles, rows, self.problem.taps * fit.blocks, sums)
        cycles = fit.channels.groups * blocks * fit.columns * column + estimate.items * amx.CONFIGURE_CYCLES
        return estimate._replace(arithmetic=cycles)

    def lower(self, knobs: GatherKnobs) -> Program:
        return _Lowering(self._fit("channels", knobs.tile_width), knobs).program()

    def reasons(self, knobs: GatherKnobs) -> list[str]:
        fit = self._fit("channels", knobs.tile_width)
        return [amx.describe_tile(fit.atom, knobs, "pixels", fit.block), *super().reasons(knobs)[1:]]

    def _schedules(self, fit: GatherFit, height: int, by_line: bool) -> Iterator[GatherKnobs]:
        return (replace(knobs, prefetch=False) for knobs in super()._schedules(fit, height, by_line))

    def _source_modes(self, fit: GatherFit, block: tuple[int, ...]) -> list[tuple[bool, int]]:
        return [(True, 0)]  # to skip padding would break the even spacing


def _tiles(fit: GatherFit, block: Sequence[int]) -> int:
    """About how many tiles cover a block. Along each axis they start afresh, or run on through the gaps."""
    tiles, pitch, spacing, extent = 1, 1, 0, 0
    for walk, points in reversed(list(zip([Walk(Axis(1, 1, 1)), *fit.walks], block, strict=True))):
        step = pitch * (1 if walk.unfolds(points) else walk.step)
        if points > 1:
            spacing, extent = spacing or step, extent + (points - 1) * step
            tiles = min(tiles * points, extent // spacing // fit.atom.rows + 1)
        pitch *= walk.window(points)
    return tiles
