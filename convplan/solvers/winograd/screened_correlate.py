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

import math
from functools import partial
from typing import Any

from convplan.codegen.ir.access import ONCE, Access, Store, add_earlier, variables
from convplan.codegen.ir.index import index
from convplan.codegen.ir.statements import Addend, Contract, Loop, Map, Statement
from convplan.codegen.ir.views import packed
from convplan.solvers.common.blocking import in_even_runs
from convplan.solvers.winograd import windows
from convplan.solvers.winograd.base import Winograd
from convplan.solvers.winograd.channel_screen import ChannelScreen
from convplan.solvers.winograd.correlate_program import WinogradCorrelateKnobs, WinogradCorrelateLowering
from convplan.solvers.winograd.routing import Findings, Routing, if_set, set_word, word
from convplan.solvers.winograd.screens import TileScreen, widest_spread


class ScreenedCorrelateLowering(WinogradCorrelateLowering):
    def __init__(self, solver: Winograd[Any], knobs: WinogradCorrelateKnobs) -> None:
        super().__init__(solver, knobs)
        total, tiles, tile = self.problem.total, self.tiles, self.tile
        self.routing = Routing.of(tiles)
        self.spread = widest_spread(self.tiling.amplification, tiles.count.high)
        self.found_in_wide, self.found_in_narrow = (Findings.of(name, tiles) for name in ("wide", "narrow"))
        self.most_unsafe = solver.most_unsafe(self.tiling)
        # Plain copies of both tensors' tiles, which are made when the direct kernel first needs them.
        spans = [self.item.blocks, self.phases, tiles, *self.tiling.elements("inputs"), solver.channel]
        self.direct_wide, self.has_direct_wide = packed("direct_wide", total, "private", spans), word("has_direct_wide")
        self.narrow_spans = [*self.tiling.elements("outputs"), tile.vector, tile.lane]
        self.direct_narrow = packed("direct_narrow", total, "private", [tiles, *self.narrow_spans])

    def transform_inputs(self) -> list[Statement]:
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
            windows=windows.of_outputs(tiling, tile, self.phases, self.wide),  # all that one gradient multiplies
            spread=self.spread,
        )
        taps, members = tiling.clipped("taps", index(0), self.phases.variable), tiling.inputs_for_taps(tile)
        by_channel = ChannelScreen(screen, self.tiles, self.found_in_wide, taps, members, tiling.elements("inputs"))
        points = Map([tiling.point, self.panel, solver.channel], None, Store(self.inputs), total)
        clear = Loop([self.panels, self.phases], [points])
        transform = partial(self.transform_wide, energy)
        screened = screen.around(
            transform, self.tiles, self.found_in_wide, clear, self.most_unsafe, by_channel.statement()
        )
        return [*screened, set_word(self.has_direct_wide, 0)]

    def transform_outputs(self) -> list[Statement]:
        tiling, tile, total, routing = self.tiling, self.tile, self.problem.total, self.routing
        energy = packed("narrow_energies", total, "private", [self.tiles, tile.vector, tile.lane])
        screen = TileScreen(
            reading=Store(self.narrow),
            element=total,
            lane=tile.lane,
            vectors=[tile.vector],
            pixels=tiling.elements("outputs"),
            energy=energy,
            energies=[tile.vector],
            windows=None,
            spread=self.spread,
        )
        by_channel = None
        # Only in a transposed layer is this the input, and only where it crops do the taps read different pixels.
        if self.problem.must_skip_any_padding:
            phase = self.phases.variable
            taps = [self.phases, *tiling.clipped("taps", index(0), phase)]
            members = tiling.outputs_for_taps(self.tiles.variable, phase)
            by_channel = ChannelScreen(
                screen, self.tiles, self.found_in_narrow, taps, members, screen.pixels
            ).statement()
        clear = Map([tiling.point, tile.vector, tile.lane], None, Store(self.outputs), total)
        transform = partial(self.transform_narrow, energy)
        screened = screen.around(transform, self.tiles, self.found_in_narrow, clear, self.most_unsafe, by_channel)
        return [
            if_set(self.found_in_wide.goes_on, screened),
            routing.decide([self.found_in_wide, self.found_in_narrow]),
            if_set(routing.has_direct, self._copies()),
        ]

    def one_panel(self) -> list[Statement]:
        routing = self.routing
        sums = packed("direct_sums", self.problem.total, "private", [*self.tiling.elements("taps"), *self.sum_spans])
        return [
            if_set(routing.has_winograd, [self.multiply_points()]),
            if_set(routing.has_direct, [self._multiply_directly(sums)]),
            self.transform_to_taps(Addend(sums, routing.has_direct, routing.has_winograd)),
        ]

    def _copies(self) -> list[Statement]:
        """The plain copies for the direct kernel. All wide tiles are copied, as each column may find others unsafe."""
        one_tile = self.solver.copy_inputs(self.tiling, self.wide, self.direct_wide)
        all_tiles = Loop([self.item.blocks, self.phases, self.tiles], [one_tile])
        narrow = Map(self.narrow_spans, self.narrow, Store(self.direct_narrow), self.problem.total)
        wide = if_set(self.has_direct_wide, [], [all_tiles, set_word(self.has_direct_wide, 1)])
        return [wide, Loop([self.routing.direct_tiles], [narrow])]

    def _multiply_directly(self, sums: Access) -> Loop:
        """The direct kernel. Each tap sums over the pixels of the unsafe tiles for which it is not in padding."""
        solver, tiling, phase = self.solver, self.tiling, self.phases.variable
        wide = tiling.plain("inputs") * self.panel.count.high * solver.block
        narrow = math.prod(span.count.high for span in self.narrow_spans)
        in_l1 = solver.costs.l1_room // self.problem.total.size // (wide + narrow)
        runs, tiles = in_even_runs("tile run", self.routing.direct_tiles, in_l1)

        taps, outputs = tiling.clipped("taps", index(0), phase), tiling.outputs_for_taps(tiles.variable, phase)
        a = self.direct_wide.where(tiling.input_at(variables(outputs), variables(taps)))
        a = a.given(solver.channel.variable, self.item.inner.variable)
        store, rows = Store(sums).after(add_earlier(sums, runs)), [self.panel, self.item.inner]
        contract = Contract(self.tile, rows, ONCE, [tiles, *outputs], a, self.direct_narrow, store, is_rare=True)
        return Loop([runs, *taps], [contract])
