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
from functools import cached_property

from convplan.codegen.atoms import Atom
from convplan.codegen.index import ceil_div, round_up
from convplan.codegen.program import CACHE_LINE, MAX_ROWS, Access, Program
from convplan.codegen.target import Target
from convplan.codegen.views import View
from convplan.contraction import Contraction
from convplan.layouts.layout import MAX_EXTENT
from convplan.solvers import costs
from convplan.solvers.base import Solver, require, require_block, require_choice, require_count
from convplan.solvers.channels import Channels, Probe
from convplan.solvers.correlate_program import CorrelateKnobs, Fit, correlate_program
from convplan.solvers.costs import Estimate
from convplan.solvers.walks import Walk

_LANES = ("narrow", "wide", "groups")
_LONGEST_SUM = 800  # pixels added in one chain; rounding errors grow with its length


class Correlate(Solver[CorrelateKnobs]):
    name, algorithm, knob_type = "correlate", "direct", CorrelateKnobs

    def __init__(self, problem: Contraction, target: Target, threads: int) -> None:
        super().__init__(problem, target, threads)
        self.fit = functools.cache(self._fit)

    @cached_property
    def walks(self) -> list[Walk]:
        return [Walk(axis) for axis in self.problem.axes]

    @cached_property
    def sizes(self) -> list[int]:
        return [self.problem.batch, *(axis.narrow for axis in self.problem.axes)]

    @cached_property
    def padded(self) -> bool:
        return any(axis.is_padded for axis in self.problem.axes)

    @cached_property
    def inside(self) -> float:
        """The share of products that do not fall in padding."""
        return math.prod(
            sum((p.stop - p.first) * p.taps for p in w.pieces(True)) / (w.points * w.axis.taps) for w in self.walks
        )

    def declines(self) -> str | None:
        return None if self.problem.result == "filter" else "it computes only filter gradients"

    def candidates(self) -> Iterator[CorrelateKnobs]:
        problem, narrow = self.problem, self._channels("narrow")
        options = ["narrow"]
        if not self.fit("narrow", 1).stores_in_place or narrow.along < 2 * narrow.lanes:
            options.append("wide")
        if problem.groups > 1 and narrow.per_group < self._channels("groups").lanes:
            options = ["groups"] + options * (narrow.per_group * narrow.others > 1)
        for lanes in options:
            channels, atom = self._channels(lanes), self._atom(lanes)
            rows = min(channels.others * (1 if lanes == "wide" else problem.taps), 1000)
            for height, width in self.costs.tiles(atom, channels.vectors, lanes != "groups", rows):
                yield from self._schedules(lanes, height, width)

    def _schedules(self, lanes: str, height: int, width: int) -> Iterator[CorrelateKnobs]:
        problem, fit = self.problem, self.fit(lanes, width)
        channels, depth = fit.channels, fit.atom.depth
        threads = self.costs.useful_threads(problem.products / channels.lanes / fit.atom.per_cycle)
        columns, must_pack = ceil_div(channels.vectors, width), depth > 1
        wide_penalty, narrow_penalty = (
            (fit.b_penalty, fit.a_penalty) if lanes == "wide" else (fit.a_penalty, fit.b_penalty)
        )
        wides = [False] * (not must_pack and problem.padding_mode == "zeros")
        wides += [True] * (not wides or self.padded or wide_penalty > 0)
        narrows = [False] * (not must_pack) + [True] * (must_pack or narrow_penalty > 0)
        for block in costs.boxes(self.sizes, costs.shares(math.prod(self.sizes), threads, 48, _LONGEST_SUM)):
            paired = self._paired_axis(block, depth)
            block = tuple(round_up(size, depth) if i == paired else size for i, size in enumerate(block))
            pixel_blocks = math.prod(map(ceil_div, self.sizes, block))
            rows = min(MAX_ROWS // fit.channels.block, fit.channels.blocks)
            for chunk, per_item in itertools.product(
                costs.even_sizes(fit.channels.blocks, [min(rows, n) for n in (32, 16, 8, 4, 1)]),
                costs.even_sizes(columns, [32, 16, 8, 4, 1]),
            ):
                filter_blocks = channels.groups * ceil_div(fit.channels.blocks, chunk) * ceil_div(columns, per_item)
                for parts, pack_wide, pack_narrow in itertools.product(
                    costs.part_counts(threads, filter_blocks, pixel_blocks), wides, narrows
                ):
                    knobs = CorrelateKnobs(
                        lanes,
                        height,
                        width,
                        block,
                        per_item,
                        chunk,
                        parts,
                        pack_wide,
                        pack_narrow,
                        False,
                        paired,
                        threads,
                    )
                    yield knobs
                    if self.padded and channels.others < 2 * height and self._can_cut_pixels(knobs):
                        yield replace(knobs, by_piece=True)

    def _can_cut_pixels(self, knobs: CorrelateKnobs) -> bool:
        rows = knobs.chunk * self.fit(knobs.lanes, knobs.tile_width).channels.block * self.problem.taps
        return not knobs.pack_wide and knobs.lanes != "wide" and rows <= MAX_ROWS

    def _paired_axis(self, block: tuple[int, ...], depth: int) -> int:
        """The axis along which an atom's neighbours are taken: with least waste, and without a copy for each tap."""

        def waste(i: int) -> float:
            size = round_up(block[i], depth)
            taps = self.problem.axes[i - 1].taps if i else 1
            return round_up(self.sizes[i], depth) / self.sizes[i] + 0.03 * taps + 0.02 * size / block[i]

        return min(range(len(block)), key=waste) if depth > 1 else 0

    def check(self, knobs: CorrelateKnobs) -> None:
        require_choice("lanes", knobs.lanes, _LANES)
        require_count("tile_height", knobs.tile_height, 32)
        require_count("tile_width", knobs.tile_width, min(self._channels(knobs.lanes).vectors, 8))
        fit = self.fit(knobs.lanes, knobs.tile_width)
        depth = fit.atom.depth
        require_block(knobs.block, [MAX_ROWS, *(round_up(size, depth) for size in self.sizes[1:])])
        require(math.prod(knobs.block) <= 4 * MAX_ROWS, f"block has more than {4 * MAX_ROWS} points")
        require_count("columns", knobs.columns, ceil_div(fit.channels.vectors, knobs.tile_width))
        require_count("chunk", knobs.chunk, min(fit.channels.blocks, MAX_ROWS // fit.channels.block))
        require_count("parts", knobs.parts, math.prod(map(ceil_div, self.sizes, knobs.block)))
        require_choice(
            "pack_wide", knobs.pack_wide, [True] + [False] * (depth == 1 and self.problem.padding_mode == "zeros")
        )
        require_choice("pack_narrow", knobs.pack_narrow, [True] + [False] * (depth == 1))
        require_choice("by_piece", knobs.by_piece, [False] + [True] * self._can_cut_pixels(knobs))
        require_count("paired_axis", knobs.paired_axis, len(self.walks), 0)
        require(knobs.block[knobs.paired_axis] % depth == 0, f"block must be a multiple of {depth} along paired_axis")
        require_count("threads", knobs.threads, MAX_EXTENT)

    def estimate(self, knobs: CorrelateKnobs) -> Estimate:
        problem, model, fit = self.problem, self.costs, self.fit(knobs.lanes, knobs.tile_width)
        channels, atom, width, across = fit.channels, fit.atom, knobs.tile_width, knobs.lanes == "groups"
        pack_a, pack_b = (
            (knobs.pack_narrow, knobs.pack_wide) if knobs.lanes == "wide" else (knobs.pack_wide, knobs.pack_narrow)
        )
        columns, pixel_blocks = ceil_div(channels.vectors, width), math.prod(map(ceil_div, self.sizes, knobs.block))
        column_blocks, chunks = ceil_div(columns, knobs.columns), ceil_div(fit.channels.blocks, knobs.chunk)
        row_taps = math.prod(axis.taps for axis in problem.axes[self._first_row_axis(knobs) :])
        rows = ceil_div(channels.others, chunks) * row_taps
        step, ends = model.sweep(atom, rows, knobs.tile_height, width, not across)
        pixels = math.prod(round_up(n, atom.depth) if i == knobs.paired_axis else n for i, n in enumerate(self.sizes))
        steps = pixels / atom.depth * (1 if knobs.pack_wide else self.inside)
        steps *= 1 + fit.a_penalty * (not pack_a) + fit.b_penalty * (not pack_b) + 0.4 / knobs.block[-1]
        points = math.prod(knobs.block)
        if points * (CACHE_LINE + width * channels.lanes * atom.b.size) > self.target.l1:
            steps *= 1.04
        sweeps = channels.groups * chunks * problem.taps / row_taps
        arithmetic = sweeps * (
            columns * (step * steps + 1.5 * ends * pixel_blocks) + pixel_blocks * (costs.CALL_CYCLES + 2 * rows)
        )

        if knobs.by_piece:  # more and shorter sums, and borders leave tiles part empty
            visits = math.prod(
                sum(count for count, _ in w.census(size, True).values())
                for w, size in zip(self.walks, knobs.block[1:], strict=True)
            )
            arithmetic += (
                sweeps
                * columns
                * visits
                * ceil_div(problem.batch, knobs.block[0])
                * (2 * ends + costs.CALL_CYCLES + 2 * rows)
            )
            arithmetic += sweeps * columns * step * pixels * (1 - self.inside)

        window = knobs.block[0] * math.prod(w.window(size) for w, size in zip(self.walks, knobs.block[1:], strict=True))
        a_points, b_points = (points, window) if knobs.lanes == "wide" else (window, points)
        a_view, b_view = self._operands(knobs.lanes)
        own_along = knobs.columns * width * channels.lanes
        own_a = a_points * min(knobs.chunk * fit.channels.block, channels.others) * (own_along if across else 1)
        own_b = b_points * own_along
        filter_blocks = channels.groups * chunks * column_blocks
        weights = problem.filter.bytes / problem.filter.element.size * problem.total.size
        footprint = a_view.bytes + b_view.bytes + weights
        traffic = copying = 0.0
        for own, view, packs, how in ((own_a, a_view, pack_a, fit.a_copy), (own_b, b_view, pack_b, fit.b_copy)):
            elements = own * filter_blocks * pixel_blocks
            fetch = model.fetch(elements * view.element.size, footprint) * (1 + 16 / points)
            if across or view is b_view:
                fetch *= model.waste(own_along if packs else width * channels.lanes, view)
            traffic += fetch * (not packs)
            copying += (fetch + model.copy(elements, channels.lanes, how)) * packs
        reused = own_a * atom.a.size + own_b * atom.b.size
        if reused > model.l2_room:
            traffic += model.fetch(own_a * atom.a.size * knobs.columns * filter_blocks * pixel_blocks, reused)
        stays = reused + weights / filter_blocks <= model.l2_room
        traffic += model.fetch(2 * weights * (knobs.parts if stays else pixel_blocks), weights * knobs.parts)
        if knobs.parts > 1:
            copying += model.fetch(weights * (knobs.parts + 1.5), weights * knobs.parts) + 2000 * knobs.threads
        if knobs.parts > 1 or not fit.stores_in_place:
            copying += model.copy(weights / problem.total.size * knobs.parts, channels.lanes, fit.result_copy)
        return Estimate(arithmetic, copying, traffic, filter_blocks * knobs.parts, knobs.threads)

    def lower(self, knobs: CorrelateKnobs) -> Program:
        return correlate_program(
            self.problem, self.fit(knobs.lanes, knobs.tile_width), knobs, self._first_row_axis(knobs)
        )

    def reasons(self, knobs: CorrelateKnobs) -> list[str]:
        fit = self.fit(knobs.lanes, knobs.tile_width)
        channels, taps = fit.channels, self._first_row_axis(knobs) < len(self.walks) and self.problem.taps > 1
        size = self.problem.filter.bytes / self.problem.filter.element.size * self.problem.total.size
        copied = [name for name, packs in (("wide", knobs.pack_wide), ("narrow", knobs.pack_narrow)) if packs]
        return [
            f"tile: {knobs.tile_height} channels{' and taps' * taps} by {knobs.tile_width} vectors of {channels.lanes} "
            f"channels, so {knobs.tile_height * knobs.tile_width} {fit.atom.name} sums stay in "
            f"{self.target.registers} registers",
            f"work item: {min(knobs.chunk * fit.channels.block, channels.others)} channels by {knobs.columns} columns of tiles, "
            f"summed over {'x'.join(map(str, knobs.block))} images and pixels at a time, which are reused from L2",
            f"partial filter gradients: {knobs.parts} of {size / 1024:.0f} KiB; more would balance the threads "
            "better but take longer to add",
            f"operands: {' and '.join(copied) + ' copied for each block' if copied else 'read in place, skipping padding'}",
        ]

    def _first_row_axis(self, knobs: CorrelateKnobs) -> int:
        """From this axis on, taps are rows of a tile. They can be if they all see the same pixels and fit the table."""
        axes, fit = self.problem.axes, self.fit(knobs.lanes, knobs.tile_width)
        first, rows = len(axes), knobs.chunk * fit.channels.block
        while first and knobs.lanes != "wide" and (knobs.pack_wide or knobs.by_piece or not axes[first - 1].is_padded):
            if (rows := rows * axes[first - 1].taps) > MAX_ROWS:
                break
            first -= 1
        return first

    def _channels(self, lanes: str) -> Channels:
        return Channels(self.problem, self.target, lanes != "wide", lanes == "groups")

    def _operands(self, lanes: str) -> tuple[View, View]:
        return (self.problem.narrow, self.problem.wide) if lanes == "wide" else (self.problem.wide, self.problem.narrow)

    def _atom(self, lanes: str) -> Atom:
        return next(
            a for a in self.problem.atoms(self.target, *self._operands(lanes)) if a.depth == 1 or lanes != "groups"
        )

    def _fit(self, lanes: str, width: int) -> Fit:
        problem, channels, atom, across = self.problem, self._channels(lanes), self._atom(lanes), lanes == "groups"
        a_view, b_view = self._operands(lanes)
        probe = Probe(channels, width, channels.block)
        a = channels.other_at(a_view, probe.place, 0, *probe.origin)
        b = channels.along_at(b_view, probe.place, 0, *probe.origin)
        result = channels.filter_at(problem.filter, probe.place, *probe.origin)

        def pixel_penalty(view: View) -> float:
            step = problem.axes[-1].stride if view is problem.wide else 1
            return self.costs.stride_penalty(view.axes[-1].factors[0][1] * view.element.size * step)

        def vector_penalty(access: Access) -> float:
            return 0.5 * bool(access.guards) + 5 * (not probe.is_contiguous(access))

        return Fit(
            channels,
            atom,
            a_penalty=pixel_penalty(a_view)
            + (vector_penalty(a) if across else 0)
            + (a_view.element != atom.a) * (0.2 if across else 1),
            b_penalty=pixel_penalty(b_view) + vector_penalty(b) + 0.15 * (b_view.element != atom.b),
            a_copy=probe.copy_kind(a, a_view, probe.lane if across else probe.inner),
            b_copy=probe.copy_kind(b, b_view),
            result_copy=probe.copy_kind(result, problem.filter),
            stores_in_place=probe.is_contiguous(result),
        )
