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
from collections.abc import Sequence
from typing import Any

from convplan.codegen.index import Index, ceil_div, index, lookup, minimum, unravel, variable
from convplan.codegen.program import (
    MAX_ROWS,
    WORD,
    Access,
    Contract,
    Either,
    Loop,
    Map,
    Range,
    Statement,
    Step,
    Store,
    whole,
)
from convplan.codegen.views import packed
from convplan.solvers.common.blocking import even_size
from convplan.solvers.common.walks import Piece, Walk
from convplan.solvers.winograd import windows
from convplan.solvers.winograd.base import Winograd
from convplan.solvers.winograd.gather_program import WinogradGatherKnobs, WinogradGatherLowering
from convplan.solvers.winograd.screens import Routing, TileScreen, Verdict, screen_filter, set_word, widest_spread
from convplan.solvers.winograd.tilings import Bounds


class ScreenedGatherLowering(WinogradGatherLowering):
    def __init__(self, solver: Winograd[Any], knobs: WinogradGatherKnobs) -> None:
        super().__init__(solver, knobs)
        self.routing = Routing.of(self.tiles)
        self.unsafe_tile = packed("unsafe_tiles", WORD, self.input_home, [*self.input_items, self.tiles])
        panels = [*self.filter_items, self.columns, self.blocks]
        self.unsafe_panel = packed("unsafe_panels", WORD, self.filter_home.memory, panels)

    def item(self, before: list[Statement], weights: list[Statement], products: Loop, sums: Access) -> list[Statement]:
        tiling, tile, total, routing = self.tiling, self.tile, self.problem.total, self.routing
        each_tile = [self.unsafe_tile] if tiling.mixes_windows else []
        filter_verdict = Verdict(self.unsafe_panel, [self.columns, self.blocks])
        decide = routing.decide(each_tile, [filter_verdict], self.solver.most_direct(tiling, self.tiles))

        in_first_chunk = whole("in first chunk", 1 - minimum(self.chunks.variable, 1))
        clear_points = Map([tiling.point, self.columns, self.tiles, tile.vector, tile.lane], None, Store(sums), total)
        multiply_points = Loop([self.slices], [*weights, products])
        winograd = routing.unless_all([multiply_points], [Loop([in_first_chunk], [clear_points])])

        spans = [self.columns, self.tiles, *tiling.elements("outputs"), tile.vector, tile.lane]
        direct_sums = packed("direct_sums", total, "private", spans)
        in_use = packed("has_direct_sums", WORD, "private", [])
        clear_sums = Map(spans, None, Store(direct_sums), total)
        clear_once = Either([], in_use, index(0), [clear_sums, set_word(in_use, 1)], [])
        direct = routing.if_any([clear_once, self._multiply_directly(direct_sums)])

        chunks = Loop([self.chunks], [*before, decide, winograd, direct])
        return [set_word(in_use, 0), chunks, self.transform_outputs(sums, direct_sums, in_use)]

    def transform_inputs(self, to: Access, energy: Access | None = None) -> list[Statement]:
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
            windows=[windows.of_outputs(tiling, self.tiles.variable, phases, reading)],
            spread=widest_spread(tiling.amplification, self.blocks.count.high * solver.block),
        )
        clear = Map([tiling.point, self.blocks, solver.channel], None, Store(to), solver.atom.a)
        return [*super().transform_inputs(to, energy), *screen.statements(self.tiles, self.unsafe_tile, clear)]

    def screen_filter(self, source: Access) -> list[Statement]:
        taps = self.tiling.clipped("taps", index(0), self.source_phase, self.result_phase)
        vectors, lane = [self.inner, self.tile.vector], self.filter_lanes.variable
        return [screen_filter(source, self.solver.atom.b, lane, taps, vectors, self.unsafe_panel)]

    def _multiply_directly(self, sums: Access) -> Loop:
        """From copies of a few blocks of the filter and of a few tiles, which stay in L2 together."""
        solver, tiling, tile = self.solver, self.tiling, self.tile
        room = solver.target.l2 // 4 // (solver.block * self.problem.total.size)
        panel = tiling.plain("taps") * self.knobs.tile_width * self.channels.lanes
        block_runs, blocks = _in_runs("block run", self.blocks, room // panel)
        most_tiles = min(room // (blocks.count.high * tiling.plain("inputs")), MAX_ROWS // tiling.plain("outputs"))
        tile_runs, tiles = _in_runs("tile run", self.routing.direct_tiles, max(most_tiles, 1))

        copy_filter, b = self.copy_filter("direct_filter", kept=[blocks])
        a = packed(
            "direct_inputs", solver.atom.a, "private", [blocks, tiles, *tiling.elements("inputs"), solver.channel]
        )
        copy_inputs = Loop([tiles, blocks], [solver.copy_inputs(tiling, self.reading, a)])

        pieces, output_bounds, tap_bounds = self._pieces()
        outputs = tiling.clipped("outputs", tiles.variable, result_phase=self.result_phase, bounds=output_bounds)
        taps = tiling.clipped("taps", index(0), self.source_phase, self.result_phase, tap_bounds)
        a = a.where(tiling.input_at([span.variable for span in outputs], [span.variable for span in taps]))
        a = a.given(solver.channel.variable, self.inner.variable)
        b = b.given(self.filter_lanes.variable, tile.lane.variable)
        store = Store(sums, (Step("add", sums),))
        contract = Contract(tile, [tiles, *outputs], whole("one column", 1), [blocks, *taps, self.inner], a, b, store)
        products = Loop([tile_runs], [copy_inputs, Loop(pieces, [contract])])
        return Loop([self.columns, block_runs], [Loop([blocks], [copy_filter]), products])

    def _pieces(self) -> tuple[list[Range], list[Bounds], list[Bounds]]:
        """Loops over the runs of outputs that use the same taps, so that padding is skipped; and the bounds of both."""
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
    return loop, [lookup(column, loop.variable) for column in zip(*pieces, strict=True)]


def _in_runs(name: str, span: Range, most: int) -> tuple[Range, Range]:
    """A loop over equal runs of at most about `most` values of `span`, and the values of one run."""
    length = even_size(span.count.high, most)
    runs = whole(name, ceil_div(span.count, length))
    first = runs.variable * length
    return runs, span._replace(count=minimum(length, span.count - first), start=span.start + first)
