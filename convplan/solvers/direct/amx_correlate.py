"""Reduces a filter gradient to one GEMM for each tap t, on AMX tiles:

    filter[k, c, t] = sum over all pixels i of the batch of narrow[k, i] * wide[c, position(i, t)]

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

from convplan.codegen.ir.access import Access, Guard, Store, block, whole
from convplan.codegen.ir.index import Index, assign, ceil_div, unravel
from convplan.codegen.ir.program import IMAGES, Program
from convplan.codegen.ir.statements import MAX_ROWS, Contract, Loop, Map
from convplan.codegen.ir.views import View, packed
from convplan.codegen.targets.atoms import Atom
from convplan.codegen.targets.cpu import CpuTarget
from convplan.problem.contraction import Contraction
from convplan.solvers.base import CpuSolver
from convplan.solvers.common.blocking import even_sizes, part_counts
from convplan.solvers.common.filter_parts import FilterItem
from convplan.solvers.common.windows import padded_position
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct import amx
from convplan.solvers.direct.correlate_operands import CorrelateOperands
from convplan.solvers.knobs import require_choice, require_count

_LANES = ("narrow", "wide")
_MAX_RUNS = 64
_RUNS = (8, 16, 32)
_ITEM_SIZES = (32, 16, 8, 4, 2)  # in blocks of channels, and in columns


@dataclass(frozen=True, kw_only=True)
class AmxCorrelateKnobs:
    lanes: str  # run along the "narrow" or "wide" tensor's channels
    tile_height: int  # channels in the tile registers
    tile_width: int  # tile registers side by side
    runs: int  # runs of pixels that are summed at a time
    columns: int  # columns of tiles in a work item
    chunk: int  # blocks of the other tensor's channels in a work item
    parts: int  # partial filter gradients
    threads: int


class AmxCorrelate(CpuSolver[AmxCorrelateKnobs]):
    name, knob_type = "amx_correlate", AmxCorrelateKnobs
    needs_isa = "amx"
    for_filter_gradients = True

    def __init__(self, problem: Contraction, target: CpuTarget, threads: int) -> None:
        super().__init__(problem, target, threads)
        self._operands = functools.cache(lambda lanes, width: CorrelateOperands(problem, self.costs, lanes, width))
        self._atoms = problem.atoms(target, problem.wide, problem.narrow, matrix=True)  # both have one type
        self._per_image = math.prod(axis.narrow for axis in problem.axes)

    @property
    def atom(self) -> Atom:
        return self._atoms[0]

    @property
    def run(self) -> int:
        """The number of pixels that one instruction sums."""
        return self.atom.rows * self.atom.depth

    def limitation(self) -> str | None:
        return None if self._lane_options() else self._objection("wide")

    def candidates(self) -> Iterator[AmxCorrelateKnobs]:
        for lanes in self._lane_options():
            width = amx.widest(self._operands(lanes, 1).channels)
            operands = self._operands(lanes, width)
            threads = self.costs.useful_threads(self.problem.products / self.run / self.atom.rows)
            run_counts = even_sizes(self._steps(1), _RUNS)
            column_counts = even_sizes(operands.columns, _ITEM_SIZES)
            chunks = even_sizes(operands.channels.blocks, _ITEM_SIZES)
            for runs, columns, chunk in itertools.product(run_counts, column_counts, chunks):
                for parts in part_counts(threads, operands.filter_blocks(columns, chunk), self._steps(runs)):
                    yield AmxCorrelateKnobs(
                        lanes=lanes,
                        tile_height=2 * self.atom.rows,
                        tile_width=operands.width,
                        runs=runs,
                        columns=columns,
                        chunk=chunk,
                        parts=parts,
                        threads=threads,
                    )

    def check(self, knobs: AmxCorrelateKnobs) -> None:
        require_choice("lanes", knobs.lanes, self._lane_options())
        channels = self._operands(knobs.lanes, 1).channels
        amx.check_tile(knobs, self.atom, channels)
        require_count("runs", knobs.runs, _MAX_RUNS)
        require_count("columns", knobs.columns, self._operands(knobs.lanes, knobs.tile_width).columns)
        require_count("chunk", knobs.chunk, min(channels.blocks, MAX_ROWS // channels.block))
        require_count("parts", knobs.parts, self._steps(knobs.runs))

    def estimate(self, knobs: AmxCorrelateKnobs) -> Estimate:
        problem, model = self.problem, self.costs
        operands = self._operands(knobs.lanes, knobs.tile_width)
        channels = operands.channels
        steps = self._steps(knobs.runs)
        blocks = operands.filter_blocks(knobs.columns, knobs.chunk)
        sum_bytes = problem.filter_sum_bytes
        copying, held = self._packing(operands, knobs, blocks)

        rows = channels.in_chunk(knobs.chunk)
        column = amx.sweep(model.factors, self.atom, knobs, knobs.chunk, rows, self._steps(1), steps)
        arithmetic = blocks * (knobs.columns * problem.taps * column + knobs.parts * model.factors.amx_configure)
        arithmetic *= 1 + model.overflow(held)

        # The sums are copied to the result. If they do not stay in L2, every step also moves them out and in.
        copying += model.copy(problem.filter.elements * knobs.parts, channels.lanes, operands.result_copy)
        if knobs.parts > 1:
            adding = model.fetch(sum_bytes * (knobs.parts + model.factors.added_total), sum_bytes * knobs.parts)
            copying += adding + model.barrier(knobs.threads)
        sweeps = knobs.parts + steps * model.overflow(held + sum_bytes / blocks)
        traffic = model.fetch(2 * sum_bytes * sweeps, sum_bytes * knobs.parts)
        return model.estimate(arithmetic, copying, traffic, blocks * knobs.parts, knobs.threads)

    def _packing(self, operands: CorrelateOperands, knobs: AmxCorrelateKnobs, blocks: int) -> tuple[float, float]:
        """Returns (cycles to fetch and pack both activations, bytes that one step holds of them and their copies)."""
        problem, model = self.problem, self.costs
        lanes = operands.channels.lanes
        pixels = self._steps(1) * self.run
        footprint = problem.wide.bytes + problem.narrow.bytes + problem.filter_sum_bytes
        narrow_copies = problem.taps if operands.must_skip_padding else 1
        cycles = held = 0.0
        for operand, copies in ((operands.wide, problem.taps), (operands.narrow, narrow_copies)):
            if operand.gives_lanes:
                item_channels = knobs.columns * operands.width * lanes
                how = "straight"
            else:
                item_channels = knobs.chunk * lanes
                how = "transposed"
            # The list of pixels has no even stride, so only a tensor with its channels together moves as vectors.
            if operand.copy != "straight":
                how = "scattered"
            view = operand.view
            per_pixel = model.copy(item_channels, lanes, how) + model.factors.amx_pixel * len(problem.axes)
            cycles += blocks * pixels * copies * per_pixel
            cycles += model.fetch(view.bytes * blocks * item_channels / view.axes[1].size, footprint)
            held += 2 * item_channels * knobs.runs * self.run * view.element.size
        return cycles, held

    def lower(self, knobs: AmxCorrelateKnobs) -> Program:
        operands = self._operands(knobs.lanes, knobs.tile_width)
        return _AmxCorrelateLowering(self, operands, knobs, IMAGES * self._per_image).program()

    def reasons(self, knobs: AmxCorrelateKnobs) -> list[str]:
        channels = self._operands(knobs.lanes, 1).channels
        return [
            amx.describe_tile(self.atom, knobs, "channels", self.run),
            f"work item: {channels.in_chunk(knobs.chunk)} channels by {knobs.columns} columns of "
            f"tiles, summed over {knobs.runs * self.run} pixels at a time, in {knobs.parts} parts",
            f"operands: both packed per block, the {knobs.lanes} one along the lanes and the other transposed",
        ]

    def _lane_options(self) -> list[str]:
        return [lanes for lanes in _LANES if not self._objection(lanes)]

    def _objection(self, lanes: str) -> str | None:
        return amx.objection(self._atoms, self._operands(lanes, 1).channels)

    def _steps(self, runs: int) -> int:
        """How many steps of this many runs cover the batch."""
        return ceil_div(self.problem.batch * self._per_image, runs * self.run)


class _AmxCorrelateLowering:
    def __init__(
        self, solver: AmxCorrelate, operands: CorrelateOperands, knobs: AmxCorrelateKnobs, pixels: Index
    ) -> None:
        self.operands = operands
        self.problem = operands.problem
        self.channels = operands.channels
        self.pixels = pixels
        self.atom = solver.atom
        self.run = solver.run
        self.tile = operands.channels.tile(self.atom, knobs.tile_height, knobs.tile_width)
        runs = ceil_div(pixels, self.run)
        steps = ceil_div(runs, knobs.runs)
        self.item = FilterItem(operands.channels, self.tile, knobs.columns, knobs.chunk, knobs.parts, steps)
        self.runs = block("run", runs, knobs.runs, self.item.step.variable)
        self.words = whole("word", self.atom.rows)  # of a run. Each holds the neighbouring pixels of one product

    def program(self) -> Program:
        item = self.item
        route = item.route(self.operands.stores_in_place)
        if self.operands.lanes == "wide":
            pack_narrow, a = self._rows(self.problem.narrow)
            pack_wide, b = self._lanes(self.problem.wide)
        else:
            pack_wide, a = self._rows(self.problem.wide)
            pack_narrow, b = self._lanes(self.problem.narrow)
        rows = [item.blocks, item.inner]
        sums = [self.runs, self.words]
        contract = Contract(self.tile, rows, item.columns, sums, a, b, route.finished, route.unfinished, item.remaining)
        if self.operands.must_skip_padding:  # each tap zeroes its own pixels of the narrow tensor
            return item.program("correlate", [Loop(item.taps, [pack_narrow, pack_wide, contract])], route)
        return item.program("correlate", [pack_narrow, Loop(item.taps, [pack_wide, contract])], route)

    def _rows(self, view: View) -> tuple[Map, Access]:
        """The copy that packs `view` with a run of pixels innermost, and how to read it."""
        item = self.item
        channel = whole("channel", self.atom.rows)
        pixel = whole("pixel", self.run)
        place = item.place._replace(other=item.blocks.variable * self.channels.block + channel.variable)
        position, guards = self._position(view, pixel.variable)
        exists = self.channels.other_is_stored(view, place)
        source = self.channels.other_at(view, place, *position).guarded(*guards, exists)
        to = packed("row_block", self.atom.a, "private", [item.blocks, self.runs, channel, pixel])
        asked = (channel.variable, item.inner.variable), (pixel.variable, self.words.variable * self.atom.depth)
        return Map([self.runs, pixel, item.blocks, channel], source, Store(to), self.atom.a), to.where(assign(asked))

    def _lanes(self, view: View) -> tuple[Map, Access]:
        """The copy that packs `view` with each lane's neighbouring pixels side by side, and how to read it."""
        item = self.item
        member = whole("member", self.atom.depth)
        position, guards = self._position(view, self.words.variable * self.atom.depth + member.variable)
        source = self.channels.along_at(view, item.place, *position).guarded(*guards)
        vector, lane = self.tile.vector, self.tile.lane
        to = packed("lane_block", self.atom.b, "private", [item.columns, self.runs, vector, self.words, lane, member])
        copy = Map([self.runs, self.words, item.columns, vector, lane, member], source, Store(to), self.atom.b)
        return copy, to.where(assign([(member.variable, 0)]))

    def _position(self, view: View, within_run: Index) -> tuple[list[Index], list[Guard]]:
        """Where a pixel of the list lies in `view`, and the guards that make it zero in padding and past the end."""
        problem = self.problem
        pixel = self.runs.variable * self.run + within_run
        image, *points = unravel(pixel, [IMAGES, *(axis.narrow for axis in problem.axes)])
        guards = [Guard(pixel, self.pixels)]
        for i, (walk, tap) in enumerate(zip(self.operands.walks, self.item.taps, strict=True)):
            in_wide = padded_position(walk.position(points[i], tap.variable), walk.source_size, problem.padding_mode)
            if view is problem.wide:
                points[i] = in_wide
            if view is problem.wide or problem.must_skip_padding(walk.axis):
                guards.append(Guard(in_wide, walk.source_size))
        return [image, *points], guards
