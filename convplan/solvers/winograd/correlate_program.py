"""The loop nest of the winograd_correlate solver.

for each work item (part, group, columns, chunk of channels):
    for each block of tiles in the part:
        transform the wide tensor's tiles
        for each column:
            transform the narrow tensor's tiles
            for each panel of channels: contract each point, transform to taps and add them
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from convplan.codegen.ir.access import ONCE, Access, Range, Store, block, whole
from convplan.codegen.ir.index import assign, ceil_div, index
from convplan.codegen.ir.program import IMAGES, Program
from convplan.codegen.ir.statements import Addend, Contract, Loop, Statement, Transform
from convplan.codegen.ir.views import packed, period
from convplan.solvers.common.filter_parts import FilterItem
from convplan.solvers.winograd.base import Winograd


@dataclass(frozen=True, kw_only=True)
class WinogradCorrelateKnobs:
    tile_outputs: tuple[int, ...]  # the outputs of one Winograd tile along each axis
    tile_height: int  # channels in a register tile
    tile_width: int  # vectors in a register tile
    tiles: int  # Winograd tiles summed at a time
    columns: int  # columns of register tiles in a work item
    chunk: int  # blocks of the wide tensor's channels in a work item
    panel: int  # how many of those blocks are multiplied and transformed back at a time
    parts: int  # partial filter gradients
    threads: int


class WinogradCorrelateLowering:
    def __init__(self, solver: Winograd[Any], knobs: WinogradCorrelateKnobs) -> None:
        self.solver = solver
        self.problem = problem = solver.problem
        self.tiling = tiling = solver.tiling(knobs.tile_outputs)
        self.tile = tile = solver.channels.tile(solver.atom, knobs.tile_height, knobs.tile_width)
        steps = ceil_div(IMAGES * tiling.per_image, knobs.tiles)
        self.item = item = FilterItem(solver.channels, tile, knobs.columns, knobs.chunk, knobs.parts, steps)
        self.tiles = tiles = block("tile", IMAGES * tiling.per_image, knobs.tiles, item.step.variable)
        self.phases = whole("phase", tiling.phases)
        self.panels, self.panel = item.blocks.in_runs("panel", knobs.panel)
        # A transform has one destination, so a statistic would see unfinished sums if they were stored in place.
        self.route = item.route(in_place=not solver.scattered["taps"] and not problem.epilogue.max_stats)

        self.wide = solver.read_inputs(
            tiling, tiles.variable, item.place.group, self.panel.variable, self.phases.variable
        )
        positions, guards = tiling.positions("outputs", tiles.variable)
        self.narrow = solver.channels.along_at(problem.narrow, item.place, *positions).guarded(*guards)

        # The points of the three sides. The inputs lie panel by panel, in the order in which they are read.
        point, panel, total = tiling.point, self.panel, problem.total
        spans = [self.panels, self.phases, point, panel, tiles, solver.channel]
        self.inputs = packed("transformed_inputs", total, "private", spans, point, panel)
        self.outputs = packed("transformed_outputs", total, "private", [point, tiles, tile.vector, tile.lane], point)
        self.sum_spans = [panel, whole("inner", solver.block), tile.vector, tile.lane]
        self.sums = packed("transformed_filter", total, "private", [point, *self.sum_spans], point)

    def program(self) -> Program:
        column = [*self.transform_outputs(), Loop([self.panels, self.phases], self.one_panel())]
        step = [*self.transform_inputs(), Loop([self.item.columns], column)]
        return self.item.program("winograd", step, self.route)

    def transform_inputs(self) -> list[Statement]:
        return [self.transform_wide(None, self.tiles)]

    def transform_outputs(self) -> list[Statement]:
        """The statements that transform the narrow tensor's tiles for one column."""
        return [self.transform_narrow(None, self.tiles)]

    def transform_wide(self, energy: Access | None, tiles: Range) -> Loop:
        one = self.solver.transform_inputs(self.tiling, tiles.variable, self.wide, self.inputs, energy)
        return Loop([self.panels, self.phases, self.panel, tiles], [one])

    def transform_narrow(self, energy: Access | None, tiles: Range) -> Loop:
        solver, tiling, tile = self.solver, self.tiling, self.tile
        ahead = solver.ahead_in_tensor(tiling, "outputs"), solver.ahead_in_scratch(self.outputs, tiles.variable)
        store, total = Store(tiling.by_axis(self.outputs)), self.problem.total
        transform = Transform(tiling.mixings("outputs"), tile.lane.variable, self.narrow, store, total, None, *ahead)
        return Loop([tiles, tile.vector], [replace(transform, energy=energy)])

    def one_panel(self) -> list[Statement]:
        return [self.multiply_points(), self.transform_to_taps()]

    def multiply_points(self) -> Loop:
        a = self.inputs.given(self.solver.channel.variable, self.item.inner.variable)
        contract = Contract(
            self.tile, [self.panel, self.item.inner], ONCE, [self.tiles], a, self.outputs, Store(self.sums)
        )
        return Loop([self.tiling.point], [contract])

    def transform_to_taps(self, addend: Addend | None = None) -> Loop:
        tiling, item, tile = self.tiling, self.item, self.tile
        positions, guards = tiling.positions("taps", index(0), self.phases.variable)
        store = self.route.finished.where(assign(zip((tap.variable for tap in item.taps), positions, strict=True)))
        store = store._replace(to=store.to.guarded(*guards))
        ahead = period(store.to, self.panel) if self.solver.costs.is_worth_fetching(self.problem.filter) else 0
        mixings = tiling.mixings("taps", inverse=True)
        transform = Transform(mixings, tile.lane.variable, tiling.by_axis(self.sums), store, self.problem.total)
        transform = replace(transform, prefetch_store=ahead, addend=addend)
        return Loop([self.panel, item.inner, tile.vector], [transform])
