"""The winograd_correlate solver on 16-bit integers. The transforms stay in float32.

At each point, each channel of both operands is scaled over a block of tiles.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from convplan.codegen.ir.access import ONCE, Access, Range, Store
from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.routine import Routine
from convplan.codegen.ir.statements import INT16_PAIR, Contract, Loop, Statement
from convplan.codegen.ir.views import packed
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.elements import FLOAT32
from convplan.layouts.memo import cached_property
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.knobs import require, require_count
from convplan.solvers.winograd.base import Winograd
from convplan.solvers.winograd.correlate import WinogradCorrelate
from convplan.solvers.winograd.correlate_program import WinogradCorrelateKnobs, WinogradCorrelateLowering
from convplan.solvers.winograd.screened_correlate import ScreenedCorrelateLowering
from convplan.solvers.winograd.tilings import Tiling
from convplan.solvers.words import cost
from convplan.solvers.words.scaling import (
    BLOCK,
    LARGE_NORM,
    SMALL_NORM,
    Columns,
    atom_of,
    in_pairs,
    most_terms,
    objection,
    scale_columns,
    scaling_of_columns,
)


class _Lowering(WinogradCorrelateLowering):
    def __init__(self, solver: Winograd[Any], knobs: WinogradCorrelateKnobs) -> None:
        super().__init__(solver, knobs)
        self._pairs, _, _ = in_pairs(self.inputs, self.tiles)
        point, tile = self.tiling.point, self.tile
        self._wide = self._scaled("input", self.inputs, [self.panels, self.phases, point, self.panel], solver.channel)
        self._narrow = self._scaled("output", self.outputs, [point], tile.vector, tile.lane)

    def transform_inputs(self) -> list[Statement]:
        return [*super().transform_inputs(), self._wide[0]]

    def transform_outputs(self) -> list[Statement]:
        return [*super().transform_outputs(), self._narrow[0]]

    def multiply_points(self) -> Loop:
        a, of_rows = (each.given(self.solver.channel.variable, self.item.inner.variable) for each in self._wide[1:])
        _, b, of_lanes = self._narrow
        tile, rows = self.tile._replace(atom=self.solver.product_atom), [self.panel, self.item.inner]
        scaling = scaling_of_columns(of_rows, of_lanes)
        contract = Contract(tile, rows, ONCE, [self._pairs], a, b, Store(self.sums), scaling=scaling)
        return Loop([self.tiling.point], [contract])

    def _scaled(
        self, name: str, floats: Access, outer: Sequence[Range], *inner: Range
    ) -> tuple[Routine, Access, Access]:
        """The routine that scales one operand's points, its integers and its norms. The lanes are last of `inner`."""
        words = packed(f"{name}_words", INT16_PAIR, "private", [*outer, self._pairs, *inner], self.tiling.point)
        norms = packed(f"{name}_norms", FLOAT32, "private", [*outer, *inner])
        _, member, source = in_pairs(floats, self.tiles)
        norm = LARGE_NORM if floats is self.inputs else SMALL_NORM
        columns = Columns([*outer, *inner[:-1]], [self._pairs], member, inner[-1].variable, norm)
        return scale_columns(columns, source, words, norms), words, norms


class _ScreenedLowering(_Lowering, ScreenedCorrelateLowering):
    pass


class WordWinogradCorrelate(WinogradCorrelate):
    name = "word_winograd_correlate"
    free_knobs = ()

    @cached_property
    def product_atom(self) -> Atom:
        return atom_of(self.target)

    def limitation(self) -> str | None:
        return objection(self.problem, self.target) or super().limitation()

    def candidates(self) -> Iterator[WinogradCorrelateKnobs]:
        return (knobs for knobs in super().candidates() if knobs.tiles <= self._most_summed(knobs))

    def check(self, knobs: WinogradCorrelateKnobs) -> None:
        super().check(knobs)
        require(
            self._most_summed(knobs) > 0, "this tile would magnify the rounding too much; give smaller tile_outputs"
        )
        require_count("tiles", knobs.tiles, self._most_summed(knobs))

    def estimate(self, knobs: WinogradCorrelateKnobs) -> Estimate:
        floats, channels, tiling = super().estimate(knobs), self.channels, self.tiling(knobs.tile_outputs)
        tiles = self.problem.batch * tiling.per_image
        column_blocks = ceil_div(ceil_div(channels.vectors, knobs.tile_width), knobs.columns)
        of_wide = tiling.phases * channels.blocks * BLOCK * column_blocks
        of_narrow = channels.along * ceil_div(channels.blocks, knobs.chunk)
        scaled = channels.groups * tiling.points * tiles * (of_wide + of_narrow)
        sums = self.problem.filter.elements // self.problem.taps * tiling.phases * tiling.points
        converting = 2 * cost.converting(self.costs, sums * ceil_div(tiles, knobs.tiles), adds_on_stack=False)
        return floats._replace(
            arithmetic=floats.arithmetic + converting, copying=floats.copying + cost.scaling_columns(self.costs, scaled)
        )

    def lower(self, knobs: WinogradCorrelateKnobs) -> Program:
        return (_ScreenedLowering if self.is_screened else _Lowering)(self, knobs).program()

    def reasons(self, knobs: WinogradCorrelateKnobs) -> list[str]:
        return [*super().reasons(knobs), cost.describe(f"{knobs.tiles} tiles")]

    def _most_summed(self, knobs: WinogradCorrelateKnobs) -> int:
        return most_terms(self.tiling(knobs.tile_outputs).amplification)

    def _point_bytes(self, tiling: Tiling) -> int:
        return super()._point_bytes(tiling) * 3 // 2  # the integers lie beside the floats
