"""Turns a dense `Contract` into one that skips the zeros of `a`:

    mark, for each row and each panel of the sum, the steps at which `a` is not zero
    if few are marked:
        for each column and panel:    so that this panel of `b` stays in L1
            if the panel is not finite: mark all its steps, since 0 * inf and 0 * nan are NaN
            for each row: add up the marked steps
    else: the dense statements

Rows share few loads of `b`, so a tile is one or two rows high and several dense columns wide.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from convplan.codegen.ir.access import ONCE, Access, Guard, Range, Step, Store, add_earlier, whole
from convplan.codegen.ir.index import Index, Term, assign, ceil_div, index, minimum, product, round_up, unravel
from convplan.codegen.ir.program import Stage, each_item
from convplan.codegen.ir.statements import WORD, WORD_BITS, Contract, Either, Fetch, Loop, Map, Mark, Statement
from convplan.codegen.ir.views import packed
from convplan.solvers.common.blocking import even_size
from convplan.solvers.common.fetching import lines_of, shared_by
from convplan.solvers.knobs import require_choice, require_count

MOST_VECTORS = 16  # in a row of a tile
MOST_WORDS = 1 << 20  # words of marks in one work item


@dataclass(frozen=True, kw_only=True)
class SkipKnobs:
    joined_rows: int  # one, or two that share the loads of the steps that both take
    joined_columns: int  # dense columns of tiles that one row takes at once
    panel_steps: int  # the most steps of the sum in a panel
    panel_prefetch: bool  # the next panel is fetched while this one is in use
    dense_above: int  # a block with more than this percentage of steps to take runs the dense kernel


def check_skip_knobs(knobs: SkipKnobs, width: int) -> None:
    require_count("joined_rows", knobs.joined_rows, 2)
    require_count("joined_columns", knobs.joined_columns, MOST_VECTORS // width)
    require_count("panel_steps", knobs.panel_steps, WORD_BITS)
    require_choice("panel_prefetch", knobs.panel_prefetch, (False, True))
    require_count("dense_above", knobs.dense_above, 100, least=0)


class ColumnCut(NamedTuple):
    """How the dense kernel's columns are divided among work items."""

    total: int
    per_item: int

    def waste(self, joined: int) -> float:
        """The ratio of computed columns to real ones, if a row takes `joined` columns at once."""
        full_items, rest = divmod(self.total, self.per_item)
        return (full_items * round_up(self.per_item, joined) + round_up(rest, joined)) / self.total


class Cut(NamedTuple):
    """Where a sum is cut into panels. The ranges after `axis` are whole in each, and those before it have one point."""

    axis: int
    size: int  # a panel's length along `axis`
    steps: int  # in a whole panel
    panels: int


@functools.lru_cache(maxsize=256)
def cut_into_panels(counts: tuple[int, ...], most_steps: int) -> Cut:
    axis = len(counts) - 1
    while axis > 0 and math.prod(counts[axis:]) <= most_steps:
        axis -= 1
    inner = math.prod(counts[axis + 1 :])
    size = even_size(counts[axis], most_steps // inner)
    return Cut(axis, size, size * inner, math.prod(counts[:axis]) * ceil_div(counts[axis], size))


class Skipping:
    def __init__(
        self,
        dense: Contract,
        knobs: SkipKnobs,
        cut: ColumnCut,
        loops: Sequence[Range] = (),
        constant_parts: Sequence[Range] = (),
    ) -> None:
        """`loops` are the loops around `dense` that its rows or sums depend on.

        If `b` is constant, `constant_parts` are the ranges of work items that read different parts of it.
        """
        self.dense = dense
        self.knobs = knobs
        self.loops = loops
        self.constant_parts = constant_parts
        self._cut_sums()
        self.word = packed("nonzeros", WORD, "private", [*loops, self.panel, *dense.rows])

        width = dense.tile.vector.count.constant
        self.vector = whole("joined vector", knobs.joined_columns * width)
        self.column = whole("joined column", ceil_div(dense.columns.count, knobs.joined_columns))
        within, vector = divmod(self.vector.variable, width)
        local = self.column.variable * knobs.joined_columns + within
        self.is_real: list[Guard] = []
        if cut.waste(knobs.joined_columns) > 1:  # a column past the last repeats that one, and is not stored
            self.is_real.append(Guard(local, dense.columns.count))
            local = minimum(local, dense.columns.count - 1)
        column = dense.columns.start + local
        self.values |= assign([(dense.columns.variable, column), (dense.tile.vector.variable, vector)])

        # A word for the panel, which is not zero if that holds a NaN or an infinity.
        self.panels = [*loops, self.column, self.panel]
        if constant_parts:
            self.not_finite = packed("not_finite", WORD, "prepared", [*constant_parts, *self.panels])
        else:
            self.not_finite = packed("not_finite", WORD, "private", [ONCE])

    def _cut_sums(self) -> None:
        sums = self.dense.sums
        counts = tuple(max(span.count.high, 1) for span in sums)
        cut = cut_into_panels(counts, self.knobs.panel_steps)
        self.panel = whole("panel", cut.panels)
        *digits, part = unravel(self.panel.variable, [*counts[: cut.axis], ceil_div(counts[cut.axis], cut.size)])

        self.values: dict[Term, Index] = {}  # the values of the dense contraction's variables
        self.exists: list[Guard] = []  # a range may be shorter than its greatest length
        for span, digit in zip(sums, digits, strict=False):
            span = span.where(self.values)
            self.values |= assign([(span.variable, span.start + digit)])
            self.exists.append(Guard(digit, span.count))
        span, *inner = (span.where(self.values) for span in sums[cut.axis :])
        first = part * cut.size
        self.steps = [Range(span.variable, minimum(cut.size, span.count - first), span.start + first), *inner]

    def statements(
        self, otherwise: Sequence[Statement], adds_to_result: bool = False, inside: Sequence[Guard] = ()
    ) -> list[Statement]:
        """The statements that mark a block, and then skip its zeros or fall back to `otherwise`.

        With `adds_to_result` the dense store accumulates, so each panel can go straight through it. `inside` are the
        guards that fail in padding that `a` holds, but that the dense statements leave out.
        """
        dense = self.dense
        words = [*self.loops, self.panel, *dense.rows]
        a = dense.a.where(self.values).guarded(*self.exists)
        mark = Mark(words, self.steps, a, self.word, dense.tile.atom.depth)

        store = dense.store.where(self.values)
        store = store._replace(to=store.to.guarded(*self.is_real))
        unfinished = None
        if self.panel.count != 1 and not adds_to_result:
            store, unfinished = self._through_partial_sums(store)
        b = dense.b.where(self.values)
        sparse = Contract(
            tile=dense.tile._replace(height=self.knobs.joined_rows, vector=self.vector),
            rows=dense.rows,
            columns=ONCE,
            sums=self.steps,
            a=a,
            b=b,
            store=store,
            unfinished=unfinished,
            remaining=self.panel.count - 1 - self.panel.variable,
            meanwhile=self._fetches(b),
            nonzeros=self.word,
        )
        few = Loop(self.panels, [*self._keep_zeros_if_not_finite(a.guarded(*inside).where(self.values)), sparse])
        return [mark, Either(words, self.word, self._most_steps(), [few], otherwise)]

    def stages(self) -> list[Stage]:
        """The stage that examines a constant `b` once, when it is bound."""
        if not (self.constant_parts and self.dense.tile.atom.total.is_float):
            return []
        return [each_item("examine_filter", self.constant_parts, [Loop(self.panels, self._examine_panel())], "bind")]

    def _keep_zeros_if_not_finite(self, a: Access) -> list[Statement]:
        if not self.dense.tile.atom.total.is_float:
            return []
        fill, one = self._one()
        mark_all = Mark(self.dense.rows, self.steps, one.guarded(*a.guards), self.word)
        examine = [] if self.constant_parts else self._examine_panel()
        return [*examine, Either([ONCE], self.not_finite, index(0), [], [fill, mark_all])]

    def _examine_panel(self) -> list[Statement]:
        """Test whether a panel of `b` is finite: sum it, which also brings it into L1, and multiply by zero.

        Finite values whose sum overflows only lose the skipping.
        """
        tile = self.dense.tile._replace(height=1, vector=self.vector)
        element, lanes = tile.atom.total, [tile.lane]
        fill, one = self._one()
        all_steps = packed("all_steps", WORD, "private", [ONCE])
        sums = packed("panel_sums", element, "private", [self.vector, *lanes])
        nans = packed("panel_nans", element, "private", lanes)
        b = self.dense.b.where(self.values)
        return [
            fill,
            Mark([ONCE], self.steps, one.guarded(*self.exists), all_steps),
            Contract(tile, [ONCE], ONCE, self.steps, one, b, Store(sums), nonzeros=all_steps),
            Map(lanes, sums, Store(nans, (Step("mul", numbers=(0.0,)),)), element, [self.vector]),
            Mark([ONCE], lanes, nans, self.not_finite),
        ]

    def _one(self) -> tuple[Map, Access]:
        """The statement that writes an `a` of ones, and how to read that."""
        atom = self.dense.tile.atom
        member = whole("member", atom.depth)
        ones = packed("ones", atom.a, "private", [member])
        fill = Map([member], None, Store(ones, (Step("add", numbers=(1.0,)),)), atom.total)
        return fill, ones.given(member.variable, 0)

    def _through_partial_sums(self, store: Store) -> tuple[Store, Store]:
        """The stores of the last panel and of the others."""
        tile = self.dense.tile
        partial = packed("partial_sums", tile.atom.total, "private", [*self.dense.rows, self.vector, tile.lane])
        return store.after(Step("add", partial)), Store(partial).after(add_earlier(partial, self.panel))

    def _fetches(self, b: Access) -> list[Fetch]:
        """The prefetches, with the next panel's: steps are visited at random, which defeats the hardware prefetcher."""
        fetches = [shared_by(self.panels, fetch) for fetch in self.dense.meanwhile]
        if self.knobs.panel_prefetch:
            fetches.append(
                lines_of(b, [*self.steps, self.vector, self.dense.tile.lane]).after([self.column, self.panel])
            )
        return fetches

    def _most_steps(self) -> Index:
        """The most marks for which the block still skips. A count that varies in the block is taken at its greatest."""
        spans = [*self.loops, *self.dense.rows, *self.dense.sums]
        counts = []
        for span in spans:
            varies = any(other.bounds_any([Range(span.variable, span.count)]) for other in spans)
            counts.append(index(span.count.high) if varies else span.count)
        return product(counts) * self.knobs.dense_above // 100
