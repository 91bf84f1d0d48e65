"""The filter gradient on AMX tiles.

A tile sums over a run of 32 or 64 pixels, more than a small image has in a row. So all pixels of the batch are taken as
one list, and both activations are packed from it: one transposed, for the rows, and one interleaved, for the lanes.

for each work item (part, group, columns, chunk of channels):
    for each block of runs in the part:
        pack the narrow tensor
        for each tap: pack the wide tensor; contract
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.atoms import Atom
from convplan.codegen.cpu.target import Target
from convplan.codegen.index import Index, assign, ceil_div, unravel
from convplan.codegen.program import IMAGES, MAX_ROWS, Access, Contract, Guard, Loop, Map, Program, Store, block, whole
from convplan.codegen.views import View, packed
from convplan.problem.contraction import Contraction
from convplan.solvers.base import Solver, require_choice, require_count
from convplan.solvers.common.blocking import even_sizes, part_counts
from convplan.solvers.common.filter_parts import FilterItem
from convplan.solvers.common.windows import padded_position
from convplan.solvers.cost.cpu import STAGE_CYCLES, Estimate
from convplan.solvers.direct import amx
from convplan.solvers.direct.correlate_operands import CorrelateFit

_LANES = ("narrow", "wide")
_MAX_RUNS = 64
_RUNS, _ITEM_SIZES = (8, 16, 32), (32, 16, 8, 4, 2)  # the second in blocks of channels, and in columns


@dataclass(frozen=True, kw_only=True)
class AmxCorrelateKnobs:
    lanes: str  # run along the "narrow" or "wide" tensor's channels
    tile_height: int  # channels in the tile registers
    tile_width: int  # tile registers side by side
    runs: int  # of pixels, summed at a time
    columns: int  # columns of tiles in a work item
    chunk: int  # blocks of the other tensor's channels in a work item
    parts: int  # partial filter gradients
    threads: int


class AmxCorrelate(Solver[AmxCorrelateKnobs]):
    name, algorithm, knob_type = "amx_correlate", "direct", AmxCorrelateKnobs

    def __init__(self, problem: Contraction, target: Target, threads: int) -> None:
        super().__init__(problem, target, threads)
        self._fit = functools.cache(functools.partial(CorrelateFit, problem, self.costs))
        self._atoms = problem.atoms(target, problem.wide, problem.narrow, matrix=True)  # both have one type
        self._per_image = math.prod(axis.narrow for axis in problem.axes)

    @property
    def atom(self) -> Atom:
        return self._atoms[0]

    @property
    def run(self) -> int:
        """Pixels that one instruction sums."""
        return self.atom.rows * self.atom.depth

    def declines(self) -> str | None:
        if self.problem.result != "filter":
            return "it computes only filter gradients"
        return self._objection("narrow") and self._objection("wide")

    def candidates(self) -> Iterator[AmxCorrelateKnobs]:
        for lanes in itertools.filterfalse(self._objection, _LANES):
            fit = self._fit(lanes, amx.widest(self._fit(lanes, 1).channels))
            threads = self.costs.useful_threads(self.problem.products / self.run / self.atom.rows)
            sizes = (self._steps(1), _RUNS), (fit.columns, _ITEM_SIZES), (fit.channels.blocks, _ITEM_SIZES)
            for runs, columns, chunk in itertools.product(*itertools.starmap(even_sizes, sizes)):
                for parts in part_counts(threads, fit.filter_blocks(columns, chunk), self._steps(runs)):
                    yield AmxCorrelateKnobs(
                        lanes=lanes,
                        tile_height=2 * self.atom.rows,
                        tile_width=fit.width,
                        runs=runs,
                        columns=columns,
                        chunk=chunk,
                        parts=parts,
                        threads=threads,
                    )

    def check(self, knobs: AmxCorrelateKnobs) -> None:
        require_choice("lanes", knobs.lanes, [lanes for lanes in _LANES if not self._objection(lanes)])
        channels = self._fit(knobs.lanes, 1).channels
        amx.check_tile(knobs, self.atom, channels)
        require_count("runs", knobs.runs, _MAX_RUNS)
        require_count("columns", knobs.columns, self._fit(knobs.lanes, knobs.tile_width).columns)
        require_count("chunk", knobs.chunk, min(channels.blocks, MAX_ROWS // channels.block))
        require_count("parts", knobs.parts, self._steps(knobs.runs))

    def estimate(self, knobs: AmxCorrelateKnobs) -> Estimate:
        problem, model, fit = self.problem, self.costs, self._fit(knobs.lanes, knobs.tile_width)
        channels, steps, blocks = fit.channels, self._steps(knobs.runs), fit.filter_blocks(knobs.columns, knobs.chunk)
        pixels, weights = self._steps(1) * self.run, problem.filter.elements * problem.total.size
        footprint = problem.wide.bytes + problem.narrow.bytes + weights

        rows = min(knobs.chunk * channels.block, channels.others)
        column = amx.sweep(self.atom, knobs, knobs.chunk, rows, self._steps(1), steps)
        arithmetic = blocks * (knobs.columns * problem.taps * column + knobs.parts * amx.CONFIGURE_CYCLES)

        copying = held = 0.0
        for operand, copies in ((fit.wide, problem.taps), (fit.narrow, problem.taps if fit.must_skip_padding else 1)):
            own = (knobs.columns * fit.width if operand.gives_lanes else knobs.chunk) * channels.lanes
            # The list of pixels has no even stride, so only a tensor with its channels together moves as vectors.
            how = "scattered" if operand.copy != "straight" else "straight" if operand.gives_lanes else "transposed"
            copying += blocks * pixels * copies * (model.copy(own, channels.lanes, how) + 2 * len(problem.axes))
            copying += model.fetch(operand.view.bytes * blocks * own / operand.view.axes[1].size, footprint)
            held += 2 * own * knobs.runs * self.run * operand.view.element.size
        copying += model.copy(problem.filter.elements * knobs.parts, channels.lanes, fit.result_copy)
        if knobs.parts > 1:
            copying += model.fetch(weights * (knobs.parts + 1.5), weights * knobs.parts) + STAGE_CYCLES * knobs.threads
        sweeps = knobs.parts + steps * model.overflow(held + weights / blocks)
        traffic = model.fetch(2 * weights * sweeps, weights * knobs.parts)
        return Estimate(arithmetic * (1 + model.overflow(held)), copying, traffic, blocks * knobs.parts, knobs.threads)

    def lower(self, knobs: AmxCorrelateKnobs) -> Program:
        return _Lowering(self, self._fit(knobs.lanes, knobs.tile_width), knobs, IMAGES * self._per_image).program()

    def reasons(self, knobs: AmxCorrelateKnobs) -> list[str]:
        channels = self._fit(knobs.lanes, 1).channels
        return [
            amx.describe_tile(self.atom, knobs, "channels", self.run),
            f"work item: {min(knobs.chunk * channels.block, channels.others)} channels by {knobs.columns} columns of "
            f"tiles, summed over {knobs.runs * self.run} pixels at a time, in {knobs.parts} parts",
            f"operands: both packed per block, the {knobs.lanes} one along the lanes and the other transposed",
        ]

    def _objection(self, lanes: str) -> str | None:
        return amx.objection(self._atoms, self._fit(lanes, 1).channels)

    def _steps(self, runs: int) -> int:
        return ceil_div(self.problem.batch * self._per_image, runs * self.run)


class _Lowering:
    def __init__(self, solver: AmxCorrelate, fit: CorrelateFit, knobs: AmxCorrelateKnobs, pixels: Index) -> None:
        self.fit, self.problem, self.channels, self.pixels = fit, fit.problem, fit.channels, pixels
        self.atom, self.run = solver.atom, solver.run
        self.tile = fit.channels.tile(self.atom, knobs.tile_height, knobs.tile_width)
        runs = ceil_div(pixels, self.run)
        steps = ceil_div(runs, knobs.runs)
        self.item = FilterItem(fit.channels, self.tile, knobs.columns, knobs.chunk, knobs.parts, steps)
        self.runs, self.words = block("run", runs, knobs.runs, self.item.step.variable), whole("word", self.atom.rows)

    def program(self) -> Program:
        item, problem, route = self.item, self.problem, self.item.route(self.fit.stores_in_place)
        if self.fit.lanes == "wide":
            (narrow, a), (wide, b) = self._rows(problem.narrow), self._lanes(problem.wide)
        else:
            (wide, a), (narrow, b) = self._rows(problem.wide), self._lanes(problem.narrow)
        rows, sums = [item.blocks, item.inner], [self.runs, self.words]
        contract = Contract(self.tile, rows, item.columns, sums, a, b, route.finished, route.unfinished, item.remaining)
        if self.fit.must_skip_padding:
            return item.program("correlate", [Loop(item.taps, [narrow, wide, contract])], route)
        return item.program("correlate", [narrow, Loop(item.taps, [wide, contract])], route)

    def _rows(self, view: View) -> tuple[Map, Access]:
        """The copy that packs `view` with a run of pixels innermost, and how to read it."""
        item, channel, pixel = self.item, whole("channel", self.atom.rows), whole("pixel", self.run)
        place = item.place._replace(other=item.blocks.variable * self.channels.block + channel.variable)
        position, guards = self._position(view, pixel.variable)
        exists = Guard(place.other, self.channels.room_for_others(view))
        source = self.channels.other_at(view, place, *position).guarded(*guards, exists)
        to = packed("row_block", self.atom.a, "private", [item.blocks, self.runs, channel, pixel])
        asked = (channel.variable, item.inner.variable), (pixel.variable, self.words.variable * self.atom.depth)
        return Map([self.runs, pixel, item.blocks, channel], source, Store(to), self.atom.a), to.where(assign(asked))

    def _lanes(self, view: View) -> tuple[Map, Access]:
        """The copy that packs `view` with each lane's neighbouring pixels side by side, and how to read it."""
        item, member = self.item, whole("member", self.atom.depth)
        position, guards = self._position(view, self.words.variable * self.atom.depth + member.variable)
        source = self.channels.along_at(view, item.place, *position).guarded(*guards)
        vector, lane = self.tile.vector, self.tile.lane
        to = packed("lane_block", self.atom.b, "private", [item.columns, self.runs, vector, self.words, lane, member])
        copy = Map([self.runs, self.words, item.columns, vector, lane, member], source, Store(to), self.atom.b)
        return copy, to.where(assign([(member.variable, 0)]))

    def _position(self, view: View, within_run: Index) -> tuple[list[Index], list[Guard]]:
        """Where a pixel of the list lies in `view`, and the guards that make it zero in padding and past the end."""
        problem, pixel = self.problem, self.runs.variable * self.run + within_run
        image, *points = unravel(pixel, [IMAGES, *(axis.narrow for axis in problem.axes)])
        guards = [Guard(pixel, self.pixels)]
        for i, (walk, tap) in enumerate(zip(self.fit.walks, self.item.taps, strict=True)):
            in_wide = padded_position(walk.position(points[i], tap.variable), walk.source_size, problem.padding_mode)
            if view is problem.wide:
                points[i] = in_wide
            if view is problem.wide or problem.must_skip_padding(walk.axis):
                guards.append(Guard(in_wide, walk.source_size))
        return [image, *points], guards
