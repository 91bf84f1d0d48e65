"""Reduces a filter gradient to the correlate solver's GEMMs, less the products with a zero of the input:

    filter[k, c, t] = sum over those images n and pixels q where input[n, c, position(q, t)] is not zero

Each block of pixels is first marked. If it has many non-zeros, it runs the correlate solver's own code.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.ir.access import Guard
from convplan.codegen.ir.index import ceil_div
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.statements import Contract
from convplan.solvers.common.blocking import count_blocks
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct.correlate import Correlate
from convplan.solvers.direct.correlate_operands import CorrelateKnobs
from convplan.solvers.direct.correlate_program import CorrelateLowering
from convplan.solvers.knobs import require, require_choice
from convplan.solvers.sparse.base import Sparse
from convplan.solvers.sparse.cost import SkipCost, marking, objection
from convplan.solvers.sparse.skipping import MOST_WORDS, ColumnCut, SkipKnobs, Skipping, check_skip_knobs


@dataclass(frozen=True, kw_only=True)
class SparseCorrelateKnobs(CorrelateKnobs, SkipKnobs):
    pass


class SparseCorrelate(Sparse, Correlate):
    name, knob_type = "sparse_correlate", SparseCorrelateKnobs
    free_knobs = ()

    def limitation(self) -> str | None:
        if self.problem.transposed and self.problem.taps > 1:
            return "in a transposed layer each tap would mark the input again, and read the gradient at a stride"
        if self.problem.must_skip_any_padding:
            return "its padding crops the gradient"
        return objection(self.problem, self._operands(self._lanes, 1).atom)

    def with_skipping(self, dense: CorrelateKnobs) -> Iterator[SparseCorrelateKnobs]:
        if not dense.by_piece and self._has_few_words(dense):
            cost = self._skip_cost(dense)
            for skipping in cost.proposals(self._rows(dense), dense.tile_height, prefetch=False):
                yield SparseCorrelateKnobs(**vars(dense), **vars(skipping))

    def check(self, knobs: SparseCorrelateKnobs) -> None:  # type: ignore[override]
        require_choice("lanes", knobs.lanes, (self._lanes,))
        require_choice("by_piece", knobs.by_piece, (False,))
        super().check(knobs)
        require(self._has_few_words(knobs), "a work item would need too many marks; use a smaller block or chunk")
        check_skip_knobs(knobs, knobs.tile_width)

    def estimate(self, knobs: SparseCorrelateKnobs) -> Estimate:  # type: ignore[override]
        operands = self._operands(knobs.lanes, knobs.tile_width)
        channels = operands.channels
        cost, dense = self._skip_cost(knobs), super().estimate(knobs)
        rows = channels.groups * channels.others * self.problem.taps
        blocks = math.prod(operands.sizes) / math.prod(knobs.block)
        marked = rows * math.prod(operands.sizes) * ceil_div(operands.columns, knobs.columns)
        copying = dense.copying
        copying += self.costs.factors.mark_for_upd * marking(self.costs, operands.atom, marked, channels.block)
        copying += self.costs.copy(self.problem.filter.elements * knobs.parts, channels.lanes, "straight")
        if 100 * cost.taken > knobs.dense_above:
            return dense._replace(copying=copying)
        per_block = cost.per_column(knobs, self._rows(knobs), cost.taken * operands.inside)
        empty = cost.per_column(knobs, self._rows(knobs), 0) * (count_blocks(operands.sizes, knobs.block) - blocks)
        penalty = 0.0 if knobs.pack_wide else operands.wide.penalty
        penalty += 0.0 if knobs.pack_narrow else operands.narrow.penalty + self.costs.factors.skip_in_place
        arithmetic = rows * operands.columns * (blocks * per_block + empty) * (1 + penalty)
        return dense._replace(arithmetic=arithmetic, copying=copying)

    def lower(self, knobs: SparseCorrelateKnobs) -> Program:  # type: ignore[override]
        operands = self._operands(knobs.lanes, knobs.tile_width)
        dense = CorrelateLowering(operands, knobs)
        item = dense.item
        copies, a, b = dense.read_operands()
        route = item.route(operands.stores_in_place, from_zero=True)

        # Padding is all zeros, so it is skipped like any other.
        marked = a
        if not knobs.pack_wide and not operands.wide.gives_lanes:
            for walk, pixels, tap in zip(operands.walks, dense.pixels[1:], item.taps, strict=True):
                marked = marked.guarded(Guard(walk.position(pixels.variable, tap.variable), walk.source_size))
        rows = [item.blocks, *item.taps, item.inner]
        uncut = Contract(
            dense.tile, rows, item.columns, dense.pixels, marked, b, route.finished, meanwhile=dense.fetches()
        )
        skipping = Skipping(uncut, knobs, self._skip_cost(knobs).columns)
        step = skipping.statements([dense.sweep(a, b, route)], adds_to_result=True)
        return item.program("correlate", [*copies, *step], route)

    def reasons(self, knobs: SparseCorrelateKnobs) -> list[str]:  # type: ignore[override]
        return [self._skip_cost(knobs).describe(knobs), *super().reasons(knobs)]

    @property
    def _lanes(self) -> str:
        """The `lanes` knob that makes the layer's input supply the rows of a tile, which skipping needs."""
        return "wide" if self.problem.transposed else "narrow"

    def _lane_options(self) -> list[str]:
        return [self._lanes]

    def _rows(self, knobs: CorrelateKnobs) -> int:
        channels = self._operands(knobs.lanes, knobs.tile_width).channels
        return channels.in_chunk(knobs.chunk) * self.problem.taps

    def _has_few_words(self, knobs: CorrelateKnobs) -> bool:
        return self._rows(knobs) * math.prod(knobs.block) <= 16 * MOST_WORDS

    def _skip_cost(self, knobs: CorrelateKnobs) -> SkipCost:
        operands = self._operands(knobs.lanes, knobs.tile_width)
        counts = list(knobs.block)
        counts[knobs.paired_axis] //= operands.atom.depth
        columns = ColumnCut(operands.columns, knobs.columns)
        lanes = operands.channels.lanes
        return SkipCost(self.costs, operands.atom, operands.width, lanes, tuple(counts), self.density, columns)
