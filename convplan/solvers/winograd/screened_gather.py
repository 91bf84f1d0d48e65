"""The loop nest of the winograd_gather solver, made safe for any data.

for each chunk of source channels:
    transform the inputs and screen each tile; an unsafe one becomes zeros
    screen the filter
    unless all tiles are unsafe: multiply the points
    multiply the unsafe tiles directly, into sums of their own
transform the outputs, and add those sums
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any

from convplan.codegen.ir.access import ONCE, Access, Guard, Range, Step, Store, variables, whole
from convplan.codegen.ir.index import Index, assign, index, lookup, minimum, unravel, variable
from convplan.codegen.ir.statements import MAX_ROWS, WORD, Addend, Contract, Loop, Map, Statement
from convplan.codegen.ir.views import packed, period
from convplan.solvers.common.blocking import in_even_runs
from convplan.solvers.common.walks import Piece, Walk, fields_of
from convplan.solvers.winograd import windows
from convplan.solvers.winograd.base import Winograd
from convplan.solvers.winograd.gather_program import WinogradGatherKnobs, WinogradGatherLowering, extents
from convplan.solvers.winograd.routing import Findings, Routing, if_set, set_word, word
from convplan.solvers.winograd.screens import TileScreen, screen_filter, widest_spread
from convplan.solvers.winograd.tilings import Bounds


class ScreenedGatherLowering(WinogradGatherLowering):
    def __init__(self, solver: Winograd[Any], knobs: WinogradGatherKnobs) -> None:
        super().__init__(solver, knobs)
        self.routing = Routing.of(self.tiles)
        self.found = Findings.of("input", self.tiles, self.input_home, self.input_items)
        home = self.filter_home.memory if self.filter_items or not self.screened_items else "shared"
        self.unsafe_panel = packed("unsafe_panels", WORD, home, [*self.screened_items, self.columns, self.blocks])
        # Any of these flags sends a chunk to the direct kernel. To be reproducible, all columns count.
        self.veto, self.vetoes = self.unsafe_panel, [self.columns, self.blocks]
        if self.problem.reproducible:
            others = whole("other columns", self.channel_blocks.count)
            moved = assign([(self.channel_blocks.variable, others.variable)])
            self.veto, self.vetoes = self.veto.where(moved), [others, self.columns.where(moved), self.blocks]

    def item(self, before: list[Statement], weights: list[Statement], products: Loop, sums: Access) -> list[Statement]:
        tiling, tile, total, routing = self.tiling, self.tile, self.problem.total, self.routing

        # Each kind of sums is cleared when a chunk first needs it. The first chunk's products need no zeros.
        has_points = word("has_points")
        after_first_chunk = whole("after first chunk", minimum(self.chunks.variable, 1))
        clear = Map([tiling.point, self.columns, self.tiles, tile.vector, tile.lane], None, Store(sums), total)
        start = if_set(has_points, [], [Loop([after_first_chunk], [clear]), set_word(has_points, 1)])
        winograd = if_set(routing.has_winograd, [start, Loop([self.slices], [*weights, products])])

        direct, addend = self.direct_products(has_points)
        return [
            set_word(has_points, 0),
            set_word(addend.has_values, 0),
            Loop([self.chunks], [*before, self.decide(), winograd, direct]),
            self.transform_outputs(sums, addend),
        ]

    def decide(self) -> Statement:
        """The statement that routes the tiles of one chunk."""
        findings = [self.found] if self.tiling.mixes_windows else []
        return self.routing.decide(findings, self.veto, self.vetoes)

    def direct_products(self, has_points: Access) -> tuple[Statement, Addend]:
        """The direct kernel for one chunk's unsafe tiles, and how its sums join the others."""
        total, has_sums = self.problem.total, word("has_direct_sums")
        spans = [self.columns, self.tiles, *self.tiling.elements("outputs"), self.tile.vector, self.tile.lane]
        sums = packed("direct_sums", total, "private", spans)
        start = if_set(has_sums, [], [Map(spans, None, Store(sums), total), set_word(has_sums, 1)])
        products = if_set(self.routing.has_direct, [start, self._multiply_directly(sums)])
        return products, Addend(sums, has_sums, has_points)

    @property
    def most_unsafe(self) -> Fraction:
        return self.solver.most_unsafe(self.tiling)

    def transform_inputs(self, to: Access) -> list[Statement]:
        solver, tiling = self.solver, self.tiling
        if not tiling.mixes_windows:
            return super().transform_inputs(to)
        energies = [self.blocks, solver.source_vector]
        energy = packed("energies", solver.atom.a, "private", [self.tiles, *energies, solver.source_lane])

        # The chunk's channels in all their phases, though it may hold only some of those.
        first, last = self.blocks.start, self.blocks.start + self.blocks.count - 1
        first, last = first // tiling.source_phases, last // tiling.source_phases
        blocks = Range(variable("screened block", self.channels.blocks), last + 1 - first, first)
        phases = whole("screened phase", tiling.source_phases)
        reading = solver.read_inputs(
            tiling, self.tiles.variable, self.groups.variable, blocks.variable, phases.variable
        )
        screen = TileScreen(
            reading=reading,
            element=solver.atom.a,
            lane=solver.source_lane,
            vectors=[blocks, solver.source_vector],
            pixels=[phases, *tiling.elements("inputs")],
            energy=energy,
            energies=energies,
            windows=windows.of_outputs(tiling, self.tiles.variable, phases, reading),
            spread=widest_spread(tiling.amplification, self.blocks.count.high * solver.block),
        )
        clear = Map([tiling.point, self.blocks, solver.channel], None, Store(to), solver.atom.a)
        transform = partial(self.transform_tiles, to, energy)
        return screen.around(transform, self.tiles, self.found, clear, self.most_unsafe)

    def screen_filter(self, source: Access) -> list[Statement]:
        taps = self.tiling.clipped("taps", index(0), self.source_phase, self.result_phase)
        vectors, lane = [self.inner, self.tile.vector], self.filter_lanes.variable
        return [screen_filter(source, self.solver.atom.b, lane, taps, vectors, self.unsafe_panel)]

    def _multiply_directly(self, sums: Access) -> Loop:
        """The direct kernel. It reads copies of a few blocks of the filter and a few tiles, which fit L2 together."""
        solver, tiling, lane = self.solver, self.tiling, self.tile.lane
        wide_columns, neighbours = self._wide_columns()
        width = neighbours * self.knobs.tile_width
        tile = self.channels.tile(solver.atom, solver.direct_height(width), width)
        tile = tile._replace(vector=whole("direct vector", width))

        room = solver.target.l2 // 4 // (solver.block * self.problem.total.size)
        widest = max(solver.target.registers // 8, self.knobs.tile_width)  # `width` depends on the items' columns
        panel = tiling.plain("taps") * (widest if self.problem.reproducible else width) * self.channels.lanes
        block_runs, blocks = in_even_runs("block run", self.blocks, room // panel)
        most_tiles = min(room // (blocks.count.high * tiling.plain("inputs")), MAX_ROWS // tiling.plain("outputs"))
        tile_runs, tiles = in_even_runs("tile run", self.routing.direct_tiles, most_tiles)

        # `columns` stands at the first of the neighbours, and the direct tile's vectors run through them all.
        neighbour, vector = divmod(tile.vector.variable, self.knobs.tile_width)
        column = self.columns.variable + neighbour * tiling.result_phases
        widened = assign([(self.columns.variable, column), (self.tile.vector.variable, vector)])

        spans = [*tiling.elements("taps"), self.panel[0], tile.vector, lane]
        b = packed("direct_filter", solver.atom.b, "private", [blocks, *spans])
        weights = self.taps_at(self.place).guarded(Guard(self.place.other, self.channels.others)).where(widened)
        copy_filter = Map(spans, weights, Store(b), solver.atom.b, prefetch=period(weights, blocks))
        spans = [blocks, tiles, *tiling.elements("inputs"), solver.channel]
        a = packed("direct_inputs", solver.atom.a, "private", spans)
        copy_inputs = Loop([blocks, tiles], [solver.copy_inputs(tiling, self.reading, a)])

        pieces, output_bounds, tap_bounds = self._pieces()
        outputs = tiling.clipped("outputs", tiles.variable, result_phase=self.result_phase, bounds=output_bounds)
        taps = tiling.clipped("taps", index(0), self.source_phase, self.result_phase, tap_bounds)
        a = a.where(tiling.input_at(variables(outputs), variables(taps)))
        a = a.given(solver.channel.variable, self.inner.variable)
        store = Store(sums, (Step("add", sums),)).where(widened)
        rows, summed = [tiles, *outputs], [blocks, *taps, self.inner]
        contract = Contract(tile, rows, ONCE, summed, a, b, store, is_rare=True)
        products = Loop([tile_runs], [copy_inputs, Loop(pieces, [contract])])
        return Loop([*wide_columns, block_runs], [Loop([blocks], [copy_filter]), products])

    def _wide_columns(self) -> tuple[list[Range], int]:
        """Join neighbouring columns of one result phase into a wider tile, which makes the direct kernel faster.

        Returns the loops that set `columns` to the first of each run of neighbours, and the length of a run.
        """
        phases, columns, width = self.tiling.result_phases, self.columns, self.knobs.tile_width
        all_columns, _ = extents(self.channels, self.tiling, width)
        common = math.gcd(all_columns, self.knobs.columns)
        most = max(self.solver.target.registers // 8 // width, 1)
        joined = max((count for count in range(2, most + 1) if common % (count * phases) == 0), default=1)
        if joined == 1:
            return [columns], 1
        runs, phase = whole("wide column", columns.count // (joined * phases)), whole("result phase", phases)
        first = columns.start + runs.variable * joined * phases + phase.variable
        return [runs, phase, Range(columns.variable, index(1), first)], joined

    def _pieces(self) -> tuple[list[Range], list[Bounds], list[Bounds]]:
        """Loops over runs of outputs that use the same taps, to skip padding; then the bounds of outputs and taps."""
        problem = self.problem
        result_phases = unravel(self.result_phase, [axis.result_phases for axis in self.tiling.axes])
        loops: list[Range] = []
        outputs: list[Bounds] = []
        taps: list[Bounds] = []
        for number, (axis, result_phase) in enumerate(zip(problem.axes, result_phases, strict=True)):
            walk = Walk(axis, problem.is_backward)
            pieces = [piece for piece in walk.pieces(problem.padding_mode == "zeros" and walk.can_be_cut) if piece.taps]
            loop, (phase, first, stop, tap, count, _) = _in_phase(
                f"piece {number}", pieces, walk.out_step, result_phase
            )
            loops.append(loop)
            outputs.append((first * walk.out_step + phase, (stop - 1) * walk.out_step + phase + 1))
            taps.append((tap, tap + (count - 1) * walk.tap_step + 1))
        return loops, outputs, taps


def _in_phase(name: str, pieces: Sequence[Piece], phases: int, phase: Index) -> tuple[Range, list[Index]]:
    """A loop over the pieces of one result phase, and the fields of the current one."""
    pieces = sorted(pieces, key=lambda piece: piece.tap % phases)
    starts = [sum(piece.tap % phases < each for piece in pieces) for each in range(phases + 1)]
    counts = [stop - start for start, stop in itertools.pairwise(starts)]
    loop = Range(variable(name, len(pieces)), lookup(counts, phase), lookup(starts[:-1], phase))
    return loop, fields_of(pieces, loop.variable)
