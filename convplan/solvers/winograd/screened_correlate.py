"""The loop nest of the winograd_correlate solver, made safe for any data.

for each block of tiles:
    transform the wide tensor's tiles and screen them; an unsafe one becomes zeros
    for each column:
        do the same for the narrow tensor
        for each panel of channels:
            unless all tiles are unsafe: multiply the points
            multiply the unsafe tiles directly, into sums of their own
            transform to taps, and add those sums
"""

from __future__ import annotations

from typing import Any

from convplan.codegen.index import index
from convplan.codegen.program import WORD, Access, Contract, Either, Loop, Map, Statement, Store, whole
from convplan.codegen.views import packed
from convplan.solvers.winograd import windows
from convplan.solvers.winograd.base import Winograd
from convplan.solvers.winograd.correlate_program import WinogradCorrelateKnobs, WinogradCorrelateLowering
from convplan.solvers.winograd.screens import Routing, TileScreen, set_word, widest_spread


class ScreenedCorrelateLowering(WinogradCorrelateLowering):
    def __init__(self, solver: Winograd[Any], knobs: WinogradCorrelateKnobs) -> None:
        super().__init__(solver, knobs)
        total, tiles, tile = self.problem.total, self.tiles, self.tile
        self.routing = Routing.of(tiles)
        self.spread = widest_spread(self.tiling.amplification, tiles.count.high)
        self.unsafe_wide = packed("unsafe_wide_tiles", WORD, "private", [tiles])
        self.unsafe_narrow = packed("unsafe_narrow_tiles", WORD, "private", [tiles])
        self.has_direct_sums = packed("has_direct_sums", WORD, "private", [])
        self.narrow_spans = [*self.tiling.elements("outputs"), tile.vector, tile.lane]
        self.direct_narrow = packed("direct_narrow", total, "private", [tiles, *self.narrow_spans])

    def transform_inputs(self, energy: Access | None = None) -> list[Statement]:
        solver, tiling, tile, total = self.solver, self.tiling, self.tiles.variable, self.problem.total
        energies = [self.phases, self.item.blocks, solver.source_vector]
        energy = packed("wide_energies", total, "private", [self.tiles, *energies, solver.source_lane])
        screen = TileScreen(
            reading=self.wide,
            element=total,
            lane=solver.source_lane,
            vectors=[self.item.blocks, solver.source_vector],
            pixels=[self.phases, *tiling.elements("inputs")],
            energy=energy,
            energies=energies,
            # An output's window is all that its gradient multiplies, and a tap's is all that its result reads.
            windows=[find(tiling, tile, self.phases, self.wide) for find in (windows.of_outputs, windows.of_taps)],
            spread=self.spread,
        )
        points = Map([tiling.point, self.panel, solver.channel], None, Store(self.inputs), total)
        clear = Loop([self.panels, self.phases], [points])
        return [*super().transform_inputs(energy), *screen.statements(self.tiles, self.unsafe_wide, clear)]

    def transform_outputs(self, energy: Access | None = None) -> list[Statement]:
        tiling, tile, total, routing = self.tiling, self.tile, self.problem.total, self.routing
        energy = packed("narrow_energies", total, "private", [self.tiles, tile.vector, tile.lane])
        reading = Store(self.narrow)
        # Only in a transposed layer is this the input, and only where it crops do the taps read different pixels.
        is_cropped = self.problem.must_skip_any_padding
        screen = TileScreen(
            reading=reading,
            element=total,
            lane=tile.lane,
            vectors=[tile.vector],
            pixels=tiling.elements("outputs"),
            energy=energy,
            energies=[tile.vector],
            windows=[windows.of_taps_in_outputs(tiling, self.tiles.variable, reading)] if is_cropped else [],
            spread=self.spread,
        )
        clear = Map([tiling.point, tile.vector, tile.lane], None, Store(self.outputs), total)
        copy = Loop([routing.direct_tiles], [Map(self.narrow_spans, self.narrow, Store(self.direct_narrow), total)])
        return [
            *super().transform_outputs(energy),
            *screen.statements(self.tiles, self.unsafe_narrow, clear),
            routing.decide([self.unsafe_wide, self.unsafe_narrow], [], self.solver.most_direct(tiling, self.tiles)),
            set_word(self.has_direct_sums, 0),
            routing.if_any([set_word(self.has_direct_sums, 1), copy]),
        ]

    def one_panel(self) -> list[Statement]:
        tiling, total = self.tiling, self.problem.total
        clear = Map([tiling.point, *self.sum_spans], None, Store(self.sums), total)
        direct_sums = packed("direct_sums", total, "private", [*tiling.elements("taps"), *self.sum_spans])
        direct = Either([], self.has_direct_sums, index(0), [], self._multiply_directly(direct_sums))
        winograd = self.routing.unless_all([self.multiply_points()], [clear])
        return [winograd, direct, self.transform_to_taps(direct_sums, self.has_direct_sums)]

    def _multiply_directly(self, sums: Access) -> list[Statement]:
        """Each tap sums over the pixels of the unsafe tiles for which it does not fall in padding."""
        solver, tiling, tiles, phase = self.solver, self.tiling, self.routing.direct_tiles, self.phases.variable
        spans = [self.panel, tiles, *tiling.elements("inputs"), solver.channel]
        a = packed("direct_wide", self.problem.total, "private", spans)
        copy = Loop([tiles, self.panel], [solver.copy_inputs(tiling, self.wide, a)])

        taps, outputs = tiling.clipped("taps", index(0), phase), tiling.outputs_for_taps(tiles.variable, phase)
        a = a.where(tiling.input_at([span.variable for span in outputs], [span.variable for span in taps]))
        a = a.given(solver.channel.variable, self.item.inner.variable)
        rows, column = [self.panel, self.item.inner], whole("one column", 1)
        contract = Contract(self.tile, rows, column, [tiles, *outputs], a, self.direct_narrow, Store(sums))
        return [copy, Loop(taps, [contract])]
