"""What skipping zeros costs, and the shapes of row that are worth trying."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from convplan.codegen.ir.access import CACHE_LINE
from convplan.codegen.ir.statements import WORD_BITS
from convplan.codegen.targets.atoms import Atom
from convplan.problem.contraction import Contraction
from convplan.solvers.cost.cpu import Costs
from convplan.solvers.sparse.skipping import MOST_VECTORS, ColumnCut, SkipKnobs, cut_into_panels

_MOST_PERCENT = 80  # the limit on `dense_above`; with more steps taken, skipping gains too little to be worth the risk
_MOST_OVERLAPPING_STEPS = 512


def objection(problem: Contraction, atom: Atom) -> str | None:
    if problem.input.zero_point or atom.flips:
        return "a zero point, or an instruction that wants the other signedness, gives the input's zeros a value"
    return None


def marking(costs: Costs, atom: Atom, elements: float, run: int) -> float:
    """Cycles to mark this many elements. Only `run` of them are contiguous, so a vector holds at most that many."""
    return costs.factors.mark * elements / min(run, atom.depth * costs.target.vector_bytes // atom.total.size)


def branching(costs: Costs) -> float:
    """The cycles of the branch miss at the end of a row that its last products do not hide."""
    return costs.factors.skip_branch_on_shared_ports if costs.target.shares_ports else costs.factors.skip_branch


def finding(costs: Costs) -> float:
    """The slowdown of a loop from finding its marked steps."""
    return costs.factors.skip_on_shared_ports if costs.target.shares_ports else 1


def spilling(costs: Costs, panel_bytes: int) -> float:
    """The slowdown of a loop whose panel does not stay in L1."""
    return 1 + costs.factors.skip_l1_misses * min(max(panel_bytes / costs.target.l1 - 0.9, 0), 0.6)


@functools.cache
def _shapes(width: int, registers: int, prefetch: bool) -> list[SkipKnobs]:
    found = []
    for height, joined, steps in itertools.product((1, 2), range(1, MOST_VECTORS + 1), (WORD_BITS, 48, 32)):
        if joined * width <= MOST_VECTORS and height * joined * width <= registers - 4:
            shape = {"joined_rows": height, "joined_columns": joined, "panel_steps": steps}
            found.append(SkipKnobs(**shape, panel_prefetch=prefetch, dense_above=0))
    return found


class SkipCost(NamedTuple):
    """The cost of rows that skip zeros. Their sums are loops of these `counts`, and a column is `width` vectors."""

    costs: Costs
    atom: Atom
    width: int
    lanes: int
    counts: tuple[int, ...]
    input_density: float
    columns: ColumnCut

    @property
    def taken(self) -> float:
        """The share of steps that are not skipped. A step is skipped only if all the atom's elements are zero."""
        return 1 - (1 - self.input_density) ** self.atom.depth

    def proposals(self, rows: int, dense_height: int, prefetch: bool) -> Iterator[SkipKnobs]:
        """The best shape of row, if it beats a dense tile of `dense_height` rows."""
        best = self._best_shape(rows, prefetch)
        if best is None:
            return
        dense_step = self.costs.step(self.atom, dense_height, self.width, 0) / dense_height  # for one row
        empty, full = self.per_column(best, rows, 0), self.per_column(best, rows, 1)
        # The time is nearly linear in the share of steps taken, and equals the dense kernel's at this one.
        break_even = (dense_step * self._steps - empty) / (full - empty)
        if self.taken < break_even:
            yield replace(best, dense_above=min(round(100 * break_even), _MOST_PERCENT))

    def steady(self, rows: int, prefetch: bool, most_rows: int) -> Iterator[SkipKnobs]:
        """The best shape for reproducible sums. It always skips, or a row's bits would depend on its block's others."""
        if best := self._best_shape(rows, prefetch, most_rows):
            yield replace(best, dense_above=100)

    @functools.lru_cache(maxsize=256)  # noqa: B019  (these are small values, which many dense plans have in common)
    def _best_shape(self, rows: int, prefetch: bool, most_rows: int = 2) -> SkipKnobs | None:
        shapes = _shapes(self.width, self.costs.target.registers, prefetch)
        return min(
            (each for each in shapes if each.joined_rows <= most_rows),
            key=lambda knobs: self.per_column(knobs, rows, self.taken),
            default=None,
        )

    def per_column(self, knobs: SkipKnobs, rows: float, taken: float) -> float:
        """Cycles for one row's whole sum in one dense column, if `rows` share each panel."""
        costs, cut = self.costs, cut_into_panels(self.counts, knobs.panel_steps)
        factors, vectors = costs.factors, knobs.joined_columns * self.width
        # A step loads once for each product and once for `a`. In a narrow row it waits for the step before.
        alone = factors.skip_alone * max(
            costs.products(self.atom, vectors + 1), 4 if costs.target.registers <= 16 else 3
        )
        if knobs.joined_rows == 1:
            per_step, loops = taken * alone, 1.0
        else:
            shared = factors.skip_shared * max(costs.products(self.atom, vectors), 2)
            per_step, loops = taken * (taken * shared + (1 - taken) * alone), 1.5
            if self._pairs_overlap and vectors > 4:
                per_step *= factors.skip_overlapping
        per_step *= spilling(costs, cut.steps * vectors * self.lanes * self.atom.depth * self.atom.b.size)
        per_step *= finding(costs)
        ends = loops * branching(costs) + factors.skip_vector * vectors * costs.target.vector_cycles
        first_touch = factors.skip_first_touch * cut.steps * vectors / rows
        share = self.columns.waste(knobs.joined_columns) / knobs.joined_columns
        return (per_step * self._steps + cut.panels * (ends + first_touch)) * share

    def describe(self, knobs: SkipKnobs) -> str:
        cut = cut_into_panels(self.counts, knobs.panel_steps)
        return (
            f"skipping: in a tile of {knobs.joined_rows} by {knobs.joined_columns * self.width} vectors, "
            f"a row takes about {self.taken:.0%} of {cut.steps} steps; "
            f"a block that needs over {knobs.dense_above}% takes the dense tile instead"
        )

    @property
    def _pairs_overlap(self) -> bool:
        """Whether each loop of a pair of rows hides the start of the next. They must be narrow, and not miss cache."""
        target = self.costs.target
        takes_whole_lines = self.width * target.vector_bytes % CACHE_LINE == 0
        return target.registers <= 16 and takes_whole_lines and self._steps <= _MOST_OVERLAPPING_STEPS

    @property
    def _steps(self) -> int:
        return math.prod(self.counts)
