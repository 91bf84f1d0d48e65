"""The winograd_gather solver on 16-bit integers. The transforms stay in float32.

Each point of each tile is scaled over a chunk of its channels, and so is each point of the transformed filter.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from convplan.codegen.ir.access import Access, Guard, Home, Range, Store, variables, whole
from convplan.codegen.ir.index import Index, assign
from convplan.codegen.ir.program import Program, Stage
from convplan.codegen.ir.statements import Contract, Scaling, Statement
from convplan.codegen.ir.views import packed
from convplan.codegen.targets.atoms import Atom
from convplan.layouts.elements import FLOAT32, INT16
from convplan.layouts.memo import cached_property
from convplan.solvers.common.blocking import even_sizes
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.knobs import require, require_count
from convplan.solvers.winograd.base import Winograd
from convplan.solvers.winograd.gather import WinogradGather
from convplan.solvers.winograd.gather_cost import WinogradGatherCost
from convplan.solvers.winograd.gather_program import WinogradGatherKnobs, WinogradGatherLowering, extents
from convplan.solvers.winograd.screened_gather import ScreenedGatherLowering
from convplan.solvers.winograd.tilings import Tiling
from convplan.solvers.words import cost
from convplan.solvers.words.panels import MOST_CHUNK, WordPanels
from convplan.solvers.words.scaling import BLOCK, atom_of, most_terms, objection, scale_rows


class _Lowering(WinogradGatherLowering):
    def __init__(self, solver: Winograd[Any], knobs: WinogradGatherKnobs) -> None:
        super().__init__(solver, knobs)
        counts = self.channels.groups, *extents(self.channels, self.tiling, knobs.tile_width), self.tiling.points
        self._panels = WordPanels(self.tile, counts, knobs.chunk, self.filter_home)
        self._pairs, _ = self.channels.in_block(self.block, BLOCK, 2)
        self._rows = [self.tiling.point, self.tiles]
        self._norms = packed("input_norms", FLOAT32, self.input_home, [*self.input_items, *self._rows])
        self._sum_at = self.groups.variable, self.columns.variable, self.chunks.variable, self.tiling.point.variable

    @property
    def filter_memory(self) -> Home:
        return "shared"  # only the integers are kept

    def contraction(self, a: Access, b: Access, store: Store, steps: Range) -> Contract:
        floats = super().contraction(a, b, store, self._pairs)
        return replace(
            floats,
            tile=self.tile._replace(atom=self.solver.product_atom),
            scaling=Scaling(self._norms, self._panels.norms(self._sum_at)),
        )

    def _inputs(self) -> tuple[list[Statement], Access]:
        point, channel, block = self.tiling.point, self.solver.channel, whole("scaled block", self.knobs.chunk)
        floats = packed(
            "transformed_inputs", FLOAT32, "private", [point, self.blocks, self.tiles, channel], point, self.blocks
        )
        source = floats.given(self.blocks.variable, self.blocks.start + block.variable)
        source = source.guarded(Guard(block.variable, self.blocks.count))
        to = packed("input_words", INT16, self.input_home, [*self.input_items, *self._rows, block, channel], point)
        balance = self._panels.balance(self.groups.variable, self.chunks.variable, block.variable, channel.variable)
        scale = scale_rows(self._rows, block, channel.variable, source, balance, to, self._norms)
        access = to.where(assign([(block.variable, self.blocks.local), (channel.variable, 2 * self._pairs.variable)]))
        return [*self.transform_inputs(floats), scale], access

    def _filter(self) -> tuple[list[Stage], list[Statement], list[Statement], Access]:
        stages, _, _, floats = super()._filter()

        def read(group: Index, column: Index, block: Index, point: Index, channel: Index) -> Access:
            spans = [*self.filter_items, self.columns, self.blocks, self.points, self.inner]
            values = group, column // self.knobs.columns, block // self.knobs.chunk, column, block, point, channel
            exists = Guard(block // self.tiling.source_phases * BLOCK + channel, self.channels.others)
            return floats.where(assign(zip(variables(spans), values, strict=True))).guarded(exists)

        words = self._panels.words(self._sum_at, self.blocks.local, self._pairs.variable)
        return [*stages, *self._panels.stages(read)], [], [], words


class _ScreenedLowering(_Lowering, ScreenedGatherLowering):
    pass


class _Cost(WinogradGatherCost):
    def arithmetic(self) -> float:
        sums = self.output_bytes / FLOAT32.size * self.chunks
        return super().arithmetic() + cost.converting(self.model, sums, adds_on_stack=False)

    def _activation_transforms(self) -> float:
        elements = self.input_bytes / FLOAT32.size * self.input_repeats
        return super()._activation_transforms() + cost.scaling_rows(self.model, elements, self.summed / self.chunks)

    def _filter_transforms(self) -> float:
        if self.problem.constant_filter:
            return 0.0
        elements, footprint = self.filter_bytes / INT16.size, self.footprint + 2 * self.filter_bytes
        writing = self.model.fetch(self.factors.winograd_filter_once * 2 * self.filter_bytes, footprint)
        return (
            super()._filter_transforms()
            + writing
            + cost.scaling_filter(self.model, elements, footprint, self.knobs.threads)
        )


class WordWinograd(WinogradGather):
    name = "word_winograd"
    free_knobs = ()

    @cached_property
    def product_atom(self) -> Atom:
        return atom_of(self.target)

    def limitation(self) -> str | None:
        return objection(self.problem, self.target) or super().limitation()

    def check(self, knobs: WinogradGatherKnobs) -> None:
        super().check(knobs)
        require(knobs.pack_filter == "shared", "a filter is scaled once for all items; set pack_filter='shared'")
        most = _most_chunk(self.tiling(knobs.tile_outputs))
        require(most > 0, "this tile would magnify the rounding too much; give smaller tile_outputs")
        require_count("chunk", knobs.chunk, most)

    def estimate(self, knobs: WinogradGatherKnobs) -> Estimate:
        return _Cost(self, knobs).estimate()

    def lower(self, knobs: WinogradGatherKnobs) -> Program:
        return (_ScreenedLowering if self.is_screened else _Lowering)(self, knobs).program()

    def reasons(self, knobs: WinogradGatherKnobs) -> list[str]:
        return [*super().reasons(knobs), cost.describe(f"{knobs.chunk * BLOCK} channels")]

    def _schedules(self, tiling: Tiling, height: int, width: int, shared_images: int) -> list[WinogradGatherKnobs]:
        found = super()._schedules(tiling, height, width, shared_images) if _most_chunk(tiling) else []
        return [knobs for knobs in found if knobs.pack_filter == "shared"]

    def _chunks(self, tiling: Tiling, blocks: int, shares_inputs: bool) -> list[int]:
        return even_sizes(blocks, [min(size, _most_chunk(tiling)) for size in (8, MOST_CHUNK)])


def _most_chunk(tiling: Tiling) -> int:
    return min(most_terms(tiling.amplification) // BLOCK, MOST_CHUNK)
