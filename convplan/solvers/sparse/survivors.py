"""Reduces bwd under a ReLU's mask to one dot product for each gradient that survives it:

    grad_input[n, c, p] = sum over k of grad_output[n, k, p] * filter[k, c], only where input[n, c, p] is not zero

It serves pointwise layers. A work item first marks its block of the input, and if much of that survives, it runs the
gather solver's own code.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from convplan.codegen.ir.access import Access, Guard, Range, Store, whole
from convplan.codegen.ir.index import ceil_div, product
from convplan.codegen.ir.program import Program, Stage
from convplan.codegen.ir.statements import WORD, WORD_BITS, Dots, Either, Loop, Map, Mark, Statement
from convplan.codegen.ir.views import packed
from convplan.solvers.common.channels import ChannelIndex
from convplan.solvers.common.filter_home import FilterHome
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.direct.gather import Gather
from convplan.solvers.direct.gather_operands import GatherKnobs, GatherOperands
from convplan.solvers.direct.gather_program import GatherLowering
from convplan.solvers.knobs import require, require_choice, require_count
from convplan.solvers.sparse import cost
from convplan.solvers.sparse.base import Sparse

_MOST_HELD = 16


@dataclass(frozen=True, kw_only=True)
class SurvivorKnobs(GatherKnobs):
    held_vectors: int  # vectors of one pixel's grad_output that stay in registers
    dense_above: int  # a block in which more than this percentage survives runs the dense kernel


class _SurvivorLowering(GatherLowering):
    knobs: SurvivorKnobs

    def program(self) -> Program:
        problem, tile = self.problem, self.tile
        _, products = self.products()
        uncut = GatherLowering(self.operands, replace(self.knobs, chunk=self.operands.blocks))
        rows = [self.images, *self.points]
        pixel = [span.variable for span in rows]
        nest = uncut.nest(uncut.runs(), rows)
        bits = [tile.vector, tile.lane]

        mask = replace(problem.destination, buffer=problem.epilogue.relu_input or problem.destination.buffer)
        word = packed("nonzeros", WORD, "private", [self.columns, *rows])
        survives = self.channels.along_at(mask, self.place, *pixel).guarded(self.channels.exists(self.place))
        mark = Mark([self.columns, *rows], bits, survives, word)

        lane = whole("summed lane", self.operands.costs.target.vector_bytes // problem.total.size)
        held = whole("held", self.knobs.held_vectors)
        parts = whole("summed part", ceil_div(self.channels.others, held.count.constant * lane.count.constant))
        summed = (parts.variable * held.count + held.variable) * lane.count + lane.variable
        place = self.place._replace(other=summed)
        exists = Guard(summed, self.channels.others)
        a = self.channels.other_at(problem.source, place, *pixel).guarded(exists)
        stage, b = self._filter_rows(place, exists, [parts, *bits, held, lane])

        spans = [self.columns, *rows, *bits]
        sums = packed("surviving_sums", problem.total, "private", spans)
        few: list[Statement] = [
            Map(spans, None, Store(sums), problem.total),
            Loop([self.columns, parts], [Dots(tile.atom, rows, bits, held, lane.variable, a, b, word, sums)]),
            Map(spans, sums, nest.contract.store, problem.total),
        ]
        many = [Loop([self.chunks], [*self.nest(self.runs(), rows).source_copy, products])]
        most = product(span.count for span in spans) * self.knobs.dense_above // 100
        nest = nest._replace(filter_stages=[*nest.filter_stages, stage])
        return self.assembled(nest, [mark, Either([self.columns, *rows], word, most, few, many)])

    def _filter_rows(self, place: ChannelIndex, exists: Guard, panel: list[Range]) -> tuple[Stage, Access]:
        """The stage that copies the filter with each channel's weights together, and how to read the copy."""
        home = FilterHome("shared", self.problem.constant_filter)
        items = [self.groups, whole("column", self.operands.columns)]
        taps = [0] * len(self.problem.axes)
        source = self.channels.filter_at(self.problem.filter, place, *taps).guarded(exists)
        rows = packed("filter_rows", self.problem.total, home.memory, [*items, *panel])
        return home.stage("line_up_filter", items, [Map(panel, source, Store(rows), self.problem.total)]), rows


class SparseSurvivors(Sparse, Gather):
    name, knob_type = "sparse_survivors", SurvivorKnobs
    free_knobs = ()
    lane_choices = ("channels",)
    lowering_type = _SurvivorLowering

    def limitation(self) -> str | None:
        if self.problem.reproducible:
            return "how it sums a pixel depends on the others in its block"
        problem = self.problem
        if not problem.epilogue.relu_input:
            return "it serves bwd with relu_mask"
        if not all(axis.is_pointwise for axis in problem.axes):
            return "the layer is not pointwise"
        if self._operands("channels", 1).atom.depth > 1 or not problem.total.is_float:
            return "it multiplies floats one by one"
        return None

    def with_skipping(self, dense: GatherKnobs) -> Iterator[SurvivorKnobs]:
        operands = self._operands("channels", dense.tile_width)
        if dense.pack_filter != "per item" and self._fits_a_word(operands):
            held = min(range(1, self._most_held + 1), key=lambda held: self._column(operands, held, self.density))
            in_full = self.costs.products(operands.atom, operands.channels.others * operands.width)
            empty, full = self._column(operands, held, 0), self._column(operands, held, 1)
            even = (in_full - empty) / (full - empty)
            if self.density < even:
                yield SurvivorKnobs(**vars(dense), held_vectors=held, dense_above=min(round(100 * even), 100))

    def check(self, knobs: SurvivorKnobs) -> None:  # type: ignore[override]
        require_choice("by_line", knobs.by_line, (False,))
        super().check(knobs)
        require(self._fits_a_word(self._operands("channels", knobs.tile_width)), "use a smaller tile_width")
        require_count("held_vectors", knobs.held_vectors, self._most_held)
        require_count("dense_above", knobs.dense_above, 100, least=0)

    def estimate(self, knobs: SurvivorKnobs) -> Estimate:  # type: ignore[override]
        operands = self._operands("channels", knobs.tile_width)
        dense, lanes = super().estimate(knobs), operands.channels.lanes
        results = self.problem.destination.elements
        copying = dense.copying + cost.marking(self.costs, operands.atom, results, lanes)
        if not self.problem.constant_filter:
            copying += self.costs.copy(self.problem.filter.elements, lanes, "straight")
        if 100 * self.density > knobs.dense_above:
            return dense._replace(copying=copying)
        columns = math.prod(operands.sizes) * operands.channels.groups * operands.columns
        arithmetic = columns * self._column(operands, knobs.held_vectors, self.density)
        return dense._replace(arithmetic=arithmetic, copying=copying + 2 * self.costs.copy(results, lanes, "straight"))

    def reasons(self, knobs: SurvivorKnobs) -> list[str]:  # type: ignore[override]
        skipping = (
            f"skipping: a dot product of {knobs.held_vectors} vectors at a time for each gradient that survives; "
            f"a block where over {knobs.dense_above}% do takes the dense tile instead"
        )
        return [skipping, *super().reasons(knobs)]

    @property
    def _most_held(self) -> int:
        return min(_MOST_HELD, self.target.registers - 4)

    def _fits_a_word(self, operands: GatherOperands) -> bool:
        return operands.width * operands.channels.lanes <= WORD_BITS

    def _column(self, operands: GatherOperands, held: int, density: float) -> float:
        """Cycles for one pixel of one column."""
        channels = operands.width * operands.channels.lanes
        parts = ceil_div(operands.channels.others * operands.atom.total.size, held * self.target.vector_bytes)
        products = self.costs.products(operands.atom, held)
        dot = products + self.costs.factors.survivor_sum
        dot *= cost.spilling(self.costs, channels * held * self.target.vector_bytes)
        dot *= cost.finding(self.costs)
        return parts * (cost.branching(self.costs) + products + density * channels * dot)
