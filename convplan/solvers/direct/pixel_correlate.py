"""Reduces a filter gradient to dot products of image rows, with neighbouring pixels along the lanes:

    filter[k, c, t] = sum over lanes of (sum over vectors v of pixels of narrow[k, v] * wide[c, v shifted by t])

It is for plain layouts with too few channels in a group to fill a vector. Rows of a tile are wide channels and taps.

for each work item (part, group):
    for each block of pixels in the part:
        pack the wide tensor, with its padding
        contract the whole vectors of each image row, then the pixels that are left over
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.ir.access import Access, Range, whole
from convplan.codegen.ir.index import Index, assign
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import MAX_ROWS, Contract, Statement
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.memo import cached_property
from convplan.solvers.base import CpuSolver
from convplan.solvers.common.blocking import boxes, count_blocks, describe_block, part_counts, shares
from convplan.solvers.common.channels import Channels
from convplan.solvers.common.filter_parts import FilterItem, PixelBlocks
from convplan.solvers.common.walks import Walk
from convplan.solvers.common.windows import BlockWindow, batch_window, pack_windows
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct.pixels import objection, packing_cycles
from convplan.solvers.knobs import require_block, require_count


@dataclass(frozen=True, kw_only=True)
class PixelCorrelateKnobs:
    tile_height: int  # channels and taps in a register tile
    block: tuple[int, ...]  # images, then pixels along each axis, summed at a time
    parts: int  # partial filter gradients
    threads: int


class _Planes(Channels):
    """The channels of a plain layout. Each is a plane of its own, so blocks hold one channel."""

    @cached_property
    def block(self) -> int:
        return 1


class PixelCorrelate(CpuSolver[PixelCorrelateKnobs]):
    name, knob_type = "pixel_correlate", PixelCorrelateKnobs
    for_filter_gradients = True

    @cached_property
    def channels(self) -> Channels:
        return _Planes(self.problem, self.target, along_narrow=True, across_groups=False, one_lane=True)

    @cached_property
    def atom(self) -> Atom:
        return self.problem.atoms(self.target, self.problem.wide, self.problem.narrow)[-1]

    @property
    def sizes(self) -> list[int]:
        return [typical(size) for size in (self.problem.batch, *(axis.narrow for axis in self.problem.axes))]

    def limitation(self) -> str | None:
        problem = self.problem
        if problem.axes[-1].stride > 1 or self.channels.others * problem.taps > MAX_ROWS:
            return "the last axis has a stride, or there are too many taps"
        return objection(problem.narrow, self.sizes[-1], max(self.channels.along, self.channels.others), self.lanes)

    def candidates(self) -> Iterator[PixelCorrelateKnobs]:
        threads = self.costs.useful_threads(self.problem.products / self.lanes)
        height = self.costs.tallest(self.atom, 1)
        wishes = shares(math.prod(self.sizes), threads, 256, MAX_ROWS)
        for box in boxes(self.sizes, wishes, self.lanes):
            for parts in part_counts(threads, self.channels.groups, count_blocks(self.sizes, box)):
                knobs = PixelCorrelateKnobs(tile_height=height, block=box, parts=parts, threads=threads)
                if self.is_local(knobs):
                    yield knobs

    def is_local(self, knobs: PixelCorrelateKnobs) -> bool:
        return not self.problem.must_skip_any_padding  # it always packs padding as zeros

    def check(self, knobs: PixelCorrelateKnobs) -> None:
        require_count("tile_height", knobs.tile_height, 32)
        require_block(knobs.block, [MAX_ROWS, *self.sizes[1:]], 4 * MAX_ROWS)
        require_count("parts", knobs.parts, count_blocks(self.sizes, knobs.block))

    def estimate(self, knobs: PixelCorrelateKnobs) -> Estimate:
        problem, channels = self.problem, self.channels
        blocks = channels.groups * count_blocks(self.sizes, knobs.block)

        rows = channels.others * problem.taps
        step = max(self.costs.factors.pixel_filter_product * rows, self.atom.latency)
        held = math.prod(knobs.block) * (channels.others + 1) * problem.total.size
        step *= 1 + self.costs.factors.pixel_l1_misses * self.costs.l1_misses(held)
        lines = math.prod(knobs.block[:-1])
        vectors, left_over = divmod(knobs.block[-1], self.lanes)
        column = lines * (vectors + left_over + 1) * step
        column += self.costs.factors.pixel_filter_finish * rows + self.costs.factors.call
        arithmetic = blocks * channels.along * column

        footprint = problem.wide.bytes + problem.narrow.bytes + problem.filter.bytes
        walks = [Walk(axis) for axis in problem.axes]
        copying = blocks * channels.others * packing_cycles(self.costs, problem.wide, walks, knobs.block, footprint)
        if knobs.parts > 1:
            copying += self.costs.barrier(knobs.threads)
        traffic = self.costs.fetch(problem.narrow.bytes, footprint)
        return self.costs.estimate(arithmetic, copying, traffic, channels.groups * knobs.parts, knobs.threads)

    def lower(self, knobs: PixelCorrelateKnobs) -> Program:
        problem, channels = self.problem, self.channels
        tile = channels.tile(self.atom, knobs.tile_height, 1)
        blocks = PixelBlocks(problem, knobs.block)
        item = FilterItem(channels, tile, channels.vectors, channels.blocks, knobs.parts, blocks.count)
        pixels = blocks.at(item.step.variable)

        windows = [batch_window(pixels[0])]
        for axis, points, tap in zip(problem.axes, pixels[1:], item.taps, strict=True):
            walk = Walk(axis)
            windows.append(BlockWindow(walk, points, tap.variable, walk.position(points.variable, tap.variable)))

        def read(*position: Index) -> Access:
            return channels.other_at(problem.wide, item.place, *position)

        copy, a = pack_windows("wide_block", self.atom.a, read, windows, ([item.blocks], []), problem.padding_mode)
        b = channels.along_at(problem.narrow, item.place, *(span.variable for span in pixels))

        *lines, last = pixels
        rows = [item.blocks, *item.taps]
        route = item.route(in_place=True, from_zero=True)
        step: list[Statement] = [copy]
        vectors = whole("pixel vector", last.count // self.lanes)
        if vectors.count != 0:
            vector_tile = tile._replace(atom=self.atom.across_lanes(self.target))
            first_pixel = assign([(last.variable, last.start + vectors.variable * self.lanes)])
            a_vector, b_vector = a.where(first_pixel), b.where(first_pixel)
            step.append(
                Contract(vector_tile, rows, item.columns, [*lines, vectors], a_vector, b_vector, route.finished)
            )
        left_over = Range(last.variable, last.count % self.lanes, last.start + vectors.count * self.lanes)
        if left_over.count != 0:
            step.append(Contract(tile, rows, item.columns, [*lines, left_over], a, b, route.finished))
        return item.program("correlate", step, route)

    def reasons(self, knobs: PixelCorrelateKnobs) -> list[str]:
        return [
            f"tile: {knobs.tile_height} channels and taps, each summed in a vector of {self.lanes} neighbouring pixels",
            f"work item: one group, summed over {describe_block(knobs.block)} images and pixels at a time, in "
            f"{knobs.parts} parts",
        ]
