"""Direct forward and backward-data with neighbouring pixels along the lanes.

It is for plain layouts with too few channels in a group to fill a vector. The loop nest is the gather solver's for one
result channel at a time, with the last axis cut into vectors and the filter broadcast.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from convplan.codegen.atoms import Atom
from convplan.codegen.index import assign, ceil_div
from convplan.codegen.program import MAX_ROWS, Access, Contract, Guard, Map, Program, Range, Tile, whole
from convplan.layouts.memo import cached_property
from convplan.solvers.base import Solver, require_block, require_tile
from convplan.solvers.common.blocking import boxes, shares
from convplan.solvers.common.channels import Probe
from convplan.solvers.common.walks import Run
from convplan.solvers.common.windows import with_room
from convplan.solvers.cost.cpu import CALL_CYCLES, Estimate
from convplan.solvers.direct.gather_operands import GatherFit, GatherKnobs
from convplan.solvers.direct.gather_program import GatherLowering, Nest
from convplan.solvers.direct.pixels import objection, packing_cycles

_FEWEST_POINTS = 256  # that are worth a work item


@dataclass(frozen=True, kw_only=True)
class PixelGatherKnobs:
    tile_height: int  # image rows in a register tile or, if a block has only one, stretches of it
    tile_width: int  # vectors of pixels in a register tile
    block: tuple[int, ...]  # images, then points along each axis, in a work item
    threads: int


class _Fit(GatherFit):
    @cached_property
    def atom(self) -> Atom:
        return self.problem.atoms(self.costs.target, self.source, self.problem.filter)[-1]

    @cached_property
    def result_copy(self) -> None:
        return None

    @cached_property
    def _probe(self) -> Probe:
        return Probe(self.channels, 1)


class PixelGather(Solver[PixelGatherKnobs]):
    name, algorithm, knob_type = "pixel_gather", "direct", PixelGatherKnobs

    @cached_property
    def fit(self) -> GatherFit:
        return _Fit(self.problem, self.costs, "sum", 1)

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.problem.total.size

    @property
    def _most_points(self) -> int:
        """How many points fit in L2 with all their source channels."""
        return self.costs.l2_room // (self.fit.channels.others * self.fit.atom.a.size)

    def declines(self) -> str | None:
        if self.problem.result == "filter":
            return "it does not compute filter gradients"
        if self._most_points < _FEWEST_POINTS:
            return "a block of pixels would not stay in cache with all its source channels"
        return objection(self.problem.destination, self.fit.sizes[-1], self.fit.channels.along, self.lanes)

    def candidates(self) -> Iterator[PixelGatherKnobs]:
        sizes, threads = self.fit.sizes, self.costs.useful_threads(self.problem.products / self.lanes)
        wishes = shares(math.prod(sizes), threads, _FEWEST_POINTS, min(self._most_points, MAX_ROWS))
        for block in boxes(sizes, wishes, 4 * self.lanes):
            height, width = (8, 1) if _has_rows(block) else (2, 4)
            if math.prod(block) <= MAX_ROWS:
                yield PixelGatherKnobs(tile_height=height, tile_width=width, block=block, threads=threads)

    def check(self, knobs: PixelGatherKnobs) -> None:
        require_tile(knobs, 8)
        require_block(knobs.block, [MAX_ROWS, *self.fit.sizes[1:]], MAX_ROWS)

    def estimate(self, knobs: PixelGatherKnobs) -> Estimate:
        fit, problem, model, last = self.fit, self.problem, self.costs, self.fit.walks[-1]
        items = fit.channels.groups * math.prod(map(ceil_div, fit.sizes, knobs.block))
        stretches = ceil_div(knobs.block[-1], knobs.tile_width * self.lanes)
        vectors = math.prod(knobs.block[:-1]) * stretches * knobs.tile_width
        # Each product loads a vector, unless it was the row above's. A stride means shuffles, or stores lane by lane.
        product = 0.5 + 1 / min(max(math.prod(knobs.block[:-1]), 4), 8)
        product *= 1 if last.step == 1 else 3 if last.step <= 4 else 2 * self.lanes
        finish = 4 + 3 * (knobs.block[-1] % self.lanes > 0) + 2.5 * self.lanes * (last.out_step > 1)
        phases = math.prod(fit.pieces(0))
        per_channel = vectors * (product * problem.taps * fit.channels.others + finish * phases)
        arithmetic = items * fit.channels.along * (per_channel + phases * stretches * CALL_CYCLES)
        footprint = fit.source.bytes + problem.destination.bytes
        copying = items * fit.channels.others * packing_cycles(model, fit.source, fit.walks, knobs.block, footprint)
        traffic = model.fetch(1.5 * problem.destination.bytes, footprint)
        return Estimate(arithmetic, copying, traffic, items, knobs.threads)

    def lower(self, knobs: PixelGatherKnobs) -> Program:
        fit = self.fit
        as_gather = GatherKnobs(
            lanes=fit.lanes,
            tile_height=knobs.tile_height,
            tile_width=1,
            by_line=False,
            block=knobs.block,
            columns=fit.columns,
            chunk=fit.blocks,
            pack_source=True,
            skipped_axes=0,
            pack_filter="in place" if fit.filter_in_place and self.problem.filter.element == fit.atom.b else "per item",
            filter_outside=False,
            prefetch=False,
            bypass_cache=False,
            threads=knobs.threads,
        )
        tile = Tile(fit.atom, knobs.tile_height, whole("pixel vector", knobs.tile_width), whole("pixel", self.lanes))
        return _Lowering(fit, as_gather, tile).program()

    def reasons(self, knobs: PixelGatherKnobs) -> list[str]:
        return [
            f"tile: {knobs.tile_height} by {knobs.tile_width} vectors of {self.lanes} neighbouring pixels, because a "
            f"group's result has only {self.fit.channels.along} channels",
            f"work item: {'x'.join(map(str, knobs.block))} images and pixels of one group, packed with their padding",
        ]


def _has_rows(block: Sequence[int]) -> bool:
    return math.prod(block[:-1]) >= 4


class _Lowering(GatherLowering):
    def __init__(self, fit: GatherFit, knobs: GatherKnobs, pixels: Tile) -> None:
        super().__init__(fit, knobs)
        self.pixels, self.stretch = pixels, pixels.vector.count.constant * pixels.lane.count.constant

    @property
    def _by_column(self) -> bool:
        return True

    def _source(self, axes: Sequence[Run]) -> tuple[list[Map], Access]:
        (copy,), a = super()._source(axes)
        return with_room(copy, a, self.stretch * self.fit.walks[-1].step)  # the last vector may run past its row

    def _nest(self, axes: Sequence[Run], rows: Sequence[Range]) -> Nest:
        nest = super()._nest(axes, rows)
        return nest._replace(contract=self._along_pixels(nest.contract, axes))

    def _along_pixels(self, op: Contract, axes: Sequence[Run]) -> Contract:
        tile, (*lines, points) = self.pixels, op.rows
        stretches = whole("stretch", ceil_div(points.count, self.stretch))
        local = stretches.variable * self.stretch + tile.vector.variable * tile.lane.count + tile.lane.variable
        pixel, inside = assign([(points.variable, points.start + local)]), Guard(local, points.count)
        store = op.store.with_accesses(lambda to: to.guarded(inside) if to.offset.uses(points.variable) else to)
        op = replace(op, tile=tile, a=op.a.where(pixel), store=store.where(pixel))
        if not _has_rows(self.knobs.block):
            return replace(op, rows=[*lines, stretches])
        # With the taps across rows innermost, one load serves several rows of the tile.
        return replace(
            op, rows=lines, columns=stretches, sums=[self.blocks, *(axis.taps for axis in (axes[-1], *axes[:-1]))]
        )
