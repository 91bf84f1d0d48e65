"""Reduces fwd and bwd on channels-first tensors to a GEMM whose rows are result channels and whose lanes are pixels:

    result[k, vector of pixels] = sum over channels c and taps t of filter[k, c, t] * source[c, the vector at t]

Nothing is transposed, and the filter is read where it lies. It takes layers of one spatial axis, which includes 1x1
layers, whose pixels are one long row. That row is cut into strips, each as wide as a register tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.ir.access import CACHE_LINE, ONCE, Guard, Range, Store, in_blocks, whole
from convplan.codegen.ir.index import Index, ceil_div, index, minimum, round_up, variable
from convplan.codegen.ir.program import IMAGES, Program, each_item
from convplan.codegen.ir.sizes import larger, smaller, typical
from convplan.codegen.ir.statements import MAX_ROWS, Contract, Loop, Map, Statement, Tile
from convplan.codegen.ir.views import packed
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.memo import cached_property
from convplan.solvers.base import CpuSolver
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.knobs import require_count, require_tile

_MOST_STRIDE = 4  # beyond it the lanes would be packed one by one


@dataclass(frozen=True, kw_only=True)
class PlaneGatherKnobs:
    tile_height: int  # result channels in a register tile
    tile_width: int  # vectors of pixels in a register tile, and so in a strip
    channels: int  # result channels in a work item, which takes one strip
    threads: int


class PlaneGather(CpuSolver[PlaneGatherKnobs]):
    name, knob_type = "plane_gather", PlaneGatherKnobs
    sum_knobs, needs_many_pixels = (), True

    @cached_property
    def atom(self) -> Atom:
        return self.problem.atoms(self.target, self.problem.source, self.problem.filter)[-1]

    @cached_property
    def pixels(self) -> int:
        return self.problem.destination.axes[2].size

    @cached_property
    def results(self) -> int:
        return self.problem.destination.axes[1].size

    @cached_property
    def steps(self) -> int:
        """The number of products in each sum."""
        return self.problem.source.axes[1].size * self.problem.taps

    def limitation(self) -> str | None:
        problem, axis = self.problem, self.problem.axes[0]
        activations = problem.source, problem.destination
        if len(problem.axes) > 1 or (problem.is_backward and not axis.is_pointwise) or axis.stride > _MOST_STRIDE:
            return "the pixels are not one row that is read forward in short steps"
        if typical(self.pixels) < self.lanes or any(
            view.axes[2].stride != 1 or view.axes[1].block > 1 for view in activations
        ):
            return "no whole vector of pixels lies side by side"
        if not problem.total.is_float or {problem.source.element, problem.filter.element} != {problem.total}:
            return "it takes float32 and float64 only"
        if problem.groups > 1 or problem.padding_mode != "zeros" or problem.epilogue.batch_stats:
            return "it has no groups, padding modes or batch statistics"
        if any(each.block > 1 for each in problem.filter.axes) or self._strip_bytes(1) > self.costs.l2_room:
            return "the filter is blocked, or a strip of the source would not stay in cache"
        return None

    def candidates(self) -> Iterator[PlaneGatherKnobs]:
        threads = self.costs.useful_threads(self.problem.products / self.lanes / 2)
        for width in range(1, min(ceil_div(self.pixels, self.lanes), 5) + 1):
            height = min(self.costs.tallest(self.atom, width), self.results)
            if height >= 1 and self._strip_bytes(width) <= self.costs.l2_room:
                for parts in (1, threads, 2 * threads):
                    channels = min(round_up(ceil_div(self.results, parts), height), self.results, MAX_ROWS)
                    yield PlaneGatherKnobs(tile_height=height, tile_width=width, channels=channels, threads=threads)

    def check(self, knobs: PlaneGatherKnobs) -> None:
        require_tile(knobs, ceil_div(self.pixels, self.lanes))
        require_count("channels", knobs.channels, min(self.results, MAX_ROWS))

    def estimate(self, knobs: PlaneGatherKnobs) -> Estimate:
        problem, costs, width = self.problem, self.costs, knobs.tile_width
        strips = problem.batch * self._strip_count(width)
        channel_blocks = ceil_div(self.results, knobs.channels)
        arithmetic = strips * channel_blocks * costs.factors.call
        for count, vectors in self._kinds_of_strip(width):
            per_step, ends = costs.sweep(self.atom, self.results, knobs.tile_height, vectors, shares_a=True)
            arithmetic += problem.batch * count * (per_step * self.steps * (1 + self._penalty(knobs, vectors)) + ends)
        footprint = problem.source.bytes + problem.destination.bytes + problem.filter.bytes
        packed_elements = problem.batch * self.pixels * self.steps * channel_blocks * problem.axes[0].stride
        run_bytes = width * self.target.vector_bytes  # too short to be fetched ahead
        short_runs = (1 + costs.factors.plane_run * CACHE_LINE / run_bytes) * costs.splitting(run_bytes)
        copying = costs.copy(packed_elements, self.lanes, "straight")
        copying += costs.fetch(problem.source.bytes * channel_blocks * short_runs, footprint)
        traffic = costs.fetch(costs.factors.written * problem.destination.bytes * short_runs, footprint)
        if self._filter_is_outside:
            filter_reads = 1 if problem.filter.bytes / channel_blocks <= costs.l2_room else strips
        else:
            filter_reads = knobs.threads if problem.filter.bytes <= costs.l2_room / 2 else strips
        traffic += costs.fetch(problem.filter.bytes * filter_reads, problem.filter.bytes)
        return costs.estimate(arithmetic, copying, traffic, strips * channel_blocks, knobs.threads)

    def lower(self, knobs: PlaneGatherKnobs) -> Program:
        image, strips = whole("image", IMAGES), whole("strip", self._strip_count(knobs.tile_width))
        channel_blocks, rows = in_blocks("result", self.results, knobs.channels)
        body, first = list[Statement](), 0
        for count, vectors in self._kinds_of_strip(knobs.tile_width):
            # This loop runs once if the item's strip is of this kind, and else not at all.
            number = strips.variable - first
            own = Range(variable("own strip", count), minimum(minimum(number + 1, count - number), 1), number)
            is_full = not body and count == self.pixels // (knobs.tile_width * self.lanes)
            statements = self._statements(knobs, image.variable, own.variable + first, vectors, rows, is_full)
            body.append(Loop([own], statements))
            first += count
        items = [channel_blocks, image, strips] if self._filter_is_outside else [image, strips, channel_blocks]
        return self.problem.epilogue.around(Program([each_item("planes", items, body)]))

    def reasons(self, knobs: PlaneGatherKnobs) -> list[str]:
        return [
            f"tile: {knobs.tile_height} channels by {knobs.tile_width} vectors of {self.lanes} neighbouring pixels, "
            "because the tensors are channels-first",
            f"work item: {knobs.channels} channels of one such strip of pixels, whose source is packed",
        ]

    @property
    def _filter_is_outside(self) -> bool:
        """Whether neighbouring items share their part of the filter, which they do if it is the larger operand."""
        return self.problem.filter.bytes > self.problem.source.bytes

    def _penalty(self, knobs: PlaneGatherKnobs, vectors: int) -> float:
        """The slowdown of the innermost loop."""
        penalty = self.costs.factors.one_vector if vectors == 1 else 0
        if self._strip_bytes(vectors) > self.costs.l1_room:
            penalty += self.costs.factors.plane_l1_misses * vectors / knobs.tile_height
        if self.problem.is_backward:  # the filter is read across its rows
            penalty += self.costs.stride_penalty(self.results * self.problem.total.size)
        return penalty

    def _statements(
        self, knobs: PlaneGatherKnobs, image: Index, strip: Index, vectors: int, rows: Range, is_full: bool
    ) -> list[Statement]:
        problem, axis = self.problem, self.problem.axes[0]
        summed, tap = whole("summed", problem.source.axes[1].size), whole("tap", axis.taps)
        tile = Tile(self.atom, knobs.tile_height, whole("vector", vectors), whole("lane", self.lanes))
        pixel = (strip * knobs.tile_width + tile.vector.variable) * self.lanes + tile.lane.variable
        position = pixel * axis.stride + tap.variable * axis.dilation - axis.pad
        source = problem.source.at(image, summed.variable, position)
        spans = [summed, tap, tile.vector, tile.lane]
        b = packed(f"strip_of_{vectors}", problem.total, "private", spans)
        if axis.is_padded or not is_full:
            source = source.guarded(Guard(position, problem.source.axes[2].size))
        copy = Map(spans, source, Store(b), problem.total)

        channels = (summed, rows) if problem.is_backward else (rows, summed)
        a = problem.filter.at(*(each.variable for each in channels), tap.variable)
        to = problem.destination.at(image, rows.variable, pixel)
        if not is_full:
            to = to.guarded(Guard(pixel, self.pixels))
        store = problem.epilogue.store(to, Guard(index(0), 1), rows.variable, image)
        return [copy, Contract(tile, [rows], ONCE, [summed, tap], a, b, store)]

    def _kinds_of_strip(self, width: int) -> list[tuple[int, int]]:
        """The (count, vectors) of each kind of strip. The last strip may be narrower, and only it needs masks."""
        full, rest = divmod(self.pixels, width * self.lanes)
        last = ceil_div(rest, self.lanes)
        # For each width, 1 if the last strip has it and else 0.
        narrower = [
            (larger(1 + smaller(last - vectors, vectors - last), 0), vectors) for vectors in range(1, width + 1)
        ]
        return [(count, vectors) for count, vectors in ((full, width), *narrower) if count]

    def _strip_count(self, width: int) -> int:
        return ceil_div(self.pixels, width * self.lanes)

    def _strip_bytes(self, width: int) -> int:
        return self.steps * width * self.target.vector_bytes
