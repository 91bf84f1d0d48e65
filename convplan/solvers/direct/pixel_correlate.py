"""Direct filter gradient with neighbouring pixels along the lanes, which are added together last.

It is for plain layouts with too few channels in a group to fill a vector. Rows of a tile are wide channels and taps.

for each work item (part, group):
    for each block of pixels in the part:
        pack the wide tensor, with its padding
        contract the whole vectors of each image row, then the pixels that are left over
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.atoms import Atom
from convplan.codegen.index import assign, ceil_div, index, product, unravel
from convplan.codegen.program import IMAGES, MAX_ROWS, Contract, Program, Range, block, whole
from convplan.layouts.memo import cached_property
from convplan.solvers.base import Solver, require_block, require_count
from convplan.solvers.common.blocking import boxes, part_counts, shares
from convplan.solvers.common.channels import Channels
from convplan.solvers.common.filter_parts import FilterItem
from convplan.solvers.common.walks import Walk
from convplan.solvers.common.windows import Window, batch_window, pack_windows
from convplan.solvers.cost.cpu import CALL_CYCLES, STAGE_CYCLES, Estimate
from convplan.solvers.direct.pixels import objection, packing_cycles


@dataclass(frozen=True, kw_only=True)
class PixelCorrelateKnobs:
    tile_height: int  # channels and taps in a register tile
    block: tuple[int, ...]  # images, then pixels along each axis, summed at a time
    parts: int  # partial filter gradients
    threads: int


class _Planes(Channels):
    @cached_property
    def block(self) -> int:
        return 1


class PixelCorrelate(Solver[PixelCorrelateKnobs]):
    name, algorithm, knob_type = "pixel_correlate", "direct", PixelCorrelateKnobs

    @cached_property
    def channels(self) -> Channels:
        return _Planes(self.problem, self.target, along_narrow=True, across_groups=False, one_lane=True)

    @cached_property
    def atom(self) -> Atom:
        return self.problem.atoms(self.target, self.problem.wide, self.problem.narrow)[-1]

    @property
    def sizes(self) -> list[int]:
        return [self.problem.batch, *(axis.narrow for axis in self.problem.axes)]

    @property
    def lanes(self) -> int:
        return self.atom.across_lanes(self.target).depth

    def declines(self) -> str | None:
        problem = self.problem
        if problem.result != "filter":
            return "it computes only filter gradients"
        if problem.axes[-1].stride > 1 or self.channels.others * problem.taps > MAX_ROWS:
            return "the last axis has a stride, or there are too many taps"
        return objection(problem.narrow, self.sizes[-1], max(self.channels.along, self.channels.others), self.lanes)

    def candidates(self) -> Iterator[PixelCorrelateKnobs]:
        threads = self.costs.useful_threads(self.problem.products / self.lanes)
        height = min(self.atom.tallest(self.target.registers, 1), self.target.pointer_registers)
        for box in boxes(self.sizes, shares(math.prod(self.sizes), threads, 256, MAX_ROWS), self.lanes):
            for parts in part_counts(threads, self.channels.groups, self._steps(box)):
                knobs = PixelCorrelateKnobs(tile_height=height, block=box, parts=parts, threads=threads)
                if self.is_local(knobs):
                    yield knobs

    def is_local(self, knobs: PixelCorrelateKnobs) -> bool:
        return not any(map(self.problem.must_skip_padding, self.problem.axes))  # it always packs padding as zeros

    def check(self, knobs: PixelCorrelateKnobs) -> None:
        require_count("tile_height", knobs.tile_height, 32)
        require_block(knobs.block, [MAX_ROWS, *self.sizes[1:]], 4 * MAX_ROWS)
        require_count("parts", knobs.parts, self._steps(knobs.block))

    def estimate(self, knobs: PixelCorrelateKnobs) -> Estimate:
        problem, channels, (*lines, length) = self.problem, self.channels, knobs.block
        steps, rows = channels.groups * self._steps(knobs.block), channels.others * problem.taps
        step = max(0.9 * rows, self.atom.latency)  # each product loads a vector
        column = math.prod(lines) * (sum(divmod(length, self.lanes)) + 1) * step + 20 * rows + CALL_CYCLES
        footprint = problem.wide.bytes + problem.narrow.bytes + problem.filter.bytes
        packing = packing_cycles(self.costs, problem.wide, [*map(Walk, problem.axes)], knobs.block, footprint)
        copying = steps * channels.others * packing + STAGE_CYCLES * knobs.threads * (knobs.parts > 1)
        traffic = self.costs.fetch(problem.narrow.bytes, footprint)
        return Estimate(steps * channels.along * column, copying, traffic, channels.groups * knobs.parts, knobs.threads)

    def lower(self, knobs: PixelCorrelateKnobs) -> Program:
        problem, channels, sizes = self.problem, self.channels, [IMAGES, *map(index, self.sizes[1:])]
        tile = channels.tile(self.atom, knobs.tile_height, 1)
        counts = [ceil_div(size, each) for size, each in zip(sizes, knobs.block, strict=True)]
        item = FilterItem(channels, tile, channels.vectors, channels.blocks, knobs.parts, product(counts))
        places = zip(sizes, knobs.block, unravel(item.step.variable, counts), strict=True)
        pixels = [block(f"pixel {i}", *place) for i, place in enumerate(places)]

        windows = [batch_window(pixels[0])]
        for walk, points, tap in zip(map(Walk, problem.axes), pixels[1:], item.taps, strict=True):
            windows.append(Window(walk, points, tap.variable, walk.position(points.variable, tap.variable)))
        read = functools.partial(channels.other_at, problem.wide, item.place)
        copy, a = pack_windows("wide_block", self.atom.a, read, windows, ([item.blocks], []), problem.padding_mode)
        b = channels.along_at(problem.narrow, item.place, *(span.variable for span in pixels))

        (*lines, last), rows, route = pixels, [item.blocks, *item.taps], item.route(True, from_zero=True)
        vectors = whole("pixel vector", last.count // self.lanes)
        first = assign([(last.variable, last.start + vectors.variable * self.lanes)])
        rest = Range(last.variable, last.count % self.lanes, last.start + vectors.count * self.lanes)
        across_lanes = tile._replace(atom=self.atom.across_lanes(self.target))
        body = [
            Contract(
                across_lanes, rows, item.columns, [*lines, vectors], a.where(first), b.where(first), route.finished
            ),
            Contract(tile, rows, item.columns, [*lines, rest], a, b, route.finished),
        ]
        return item.program("correlate", [copy, *(op for op in body if op.sums[-1].count != 0)], route)

    def reasons(self, knobs: PixelCorrelateKnobs) -> list[str]:
        return [
            f"tile: {knobs.tile_height} channels and taps, each summed in a vector of {self.lanes} neighbouring pixels",
            f"work item: one group, summed over {'x'.join(map(str, knobs.block))} images and pixels at a time, in "
            f"{knobs.parts} parts",
        ]

    def _steps(self, box: tuple[int, ...]) -> int:
        return math.prod(map(ceil_div, self.sizes, box))
