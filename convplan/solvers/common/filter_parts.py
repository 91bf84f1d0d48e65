"""The work items of a filter gradient, and where their sums go: to the result, a private block or partial sums."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from convplan.codegen.ir.access import Access, Guard, Range, Step, Store, add_earlier, block, in_blocks, share, whole
from convplan.codegen.ir.index import Index, ceil_div, clamp, index, minimum, product, unravel, variable
from convplan.codegen.ir.program import IMAGES, Program, Stage, each_item
from convplan.codegen.ir.sizes import ranges_in
from convplan.codegen.ir.statements import Loop, Map, Statement, Tile
from convplan.codegen.ir.views import in_order_of, packed
from convplan.problem.contraction import Contraction
from convplan.solvers.common.channels import ChannelIndex, Channels

_FEW_PARTS = 16


class Route(NamedTuple):
    """How the sums of a work item reach the result."""

    finished: Store  # the store of a work item's last step
    unfinished: Store | None  # the store of its other steps, if that differs
    copies: list[Map]  # at the end of a work item
    stages: list[Stage]  # after all work items
    clear: list[Map]  # at the start of a work item


class PixelBlocks:
    """The narrow tensor's images and pixels, cut into the blocks that a work item sums one after another."""

    def __init__(self, problem: Contraction, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._totals = [IMAGES, *(index(axis.narrow) for axis in problem.axes)]
        self._counts = [ceil_div(total, size) for total, size in zip(self._totals, sizes, strict=True)]
        self.count = product(self._counts)

    def at(self, number: Index, paired_axis: int = 0, depth: int = 1) -> list[Range]:
        """The ranges of one block. Along `paired_axis`, each value stands for `depth` neighbouring pixels."""
        spans = []
        for i, position in enumerate(unravel(number, self._counts)):
            step = depth if i == paired_axis else 1
            spans.append(block(f"pixel {i}", ceil_div(self._totals[i], step), self._sizes[i] // step, position))
        return spans


class FilterItem:
    """A work item of a filter gradient: a block of the filter, and one part of the steps that sum into it."""

    def __init__(self, channels: Channels, tile: Tile, columns: int, chunk: int, parts: int, steps: Index) -> None:
        self.channels = channels
        self.tile = tile
        self.all_columns = ceil_div(channels.vectors, tile.vector.count.constant)
        # Where sizes vary there may be fewer steps than parts, and a part without a step would hold no sums.
        self.part = whole("part", clamp(steps, 1, parts) if ranges_in(channels.problem) else parts)
        group = whole("group", channels.groups)
        column_blocks, self.columns = in_blocks("column", self.all_columns, columns)
        chunks, self.blocks = in_blocks("block", channels.blocks, chunk)
        self.items = [self.part, group, column_blocks, chunks]
        start = self.blocks.variable * channels.block
        self.inner = Range(variable("inner", channels.block), minimum(channels.block, channels.others - start))
        self.place = ChannelIndex(
            group.variable, channels.in_column(self.columns.variable, tile), start + self.inner.variable
        )
        self.taps = [whole(f"tap {i}", axis.taps) for i, axis in enumerate(channels.problem.axes)]
        self.step = share("step", steps, self.part)
        self.remaining = self.step.count - 1 - self.step.local

    def program(self, name: str, step: Sequence[Statement], route: Route) -> Program:
        """The whole program, given the statements of one step."""
        stage = each_item(name, self.items, [*route.clear, Loop([self.step], step), *route.copies])
        return self.channels.problem.epilogue.around(Program([stage, *route.stages]))

    def route(self, in_place: bool, from_zero: bool = False) -> Route:
        """Choose how the sums reach the result. `in_place` says that vectors can be stored where they belong in it.

        With `from_zero` the sums are cleared first, because one step may add to a sum several times or never.
        """
        channels = self.channels
        problem = channels.problem
        place = self.place
        panel = [*self.taps, Range(self.inner.variable, index(channels.block)), self.tile.vector, self.tile.lane]

        to = channels.filter_at(problem.filter, place, *(tap.variable for tap in self.taps))
        result = problem.epilogue.store(to, channels.exists(place))

        def copy(spans: Sequence[Range], source: Access, sums: Sequence[Range] = ()) -> Map:
            store = result.with_accesses(lambda access: access.guarded(Guard(place.other, channels.others)))
            return Map(in_order_of(to, spans), source, store, problem.total, sums)

        def summing(finished: Store, unfinished: Store, copies: list[Map], stages: list[Stage]) -> Route:
            if from_zero:
                clear = Map([self.columns, self.blocks, *panel], None, unfinished, problem.total)
                return Route(finished.after(Step("add", finished.to)), None, copies, stages, [clear])
            so_far = add_earlier(unfinished.to, self.step)
            earlier = None if finished == unfinished else unfinished.after(so_far)
            return Route(finished.after(so_far), earlier, copies, stages, [])

        if self.part.count == 1:
            if in_place and not from_zero and problem.can_sum_in_place:
                return summing(result, Store(to, live=result.live), [], [])
            spans = [self.columns, self.blocks, *panel]
            private = Store(packed("result_block", problem.total, "private", spans))
            return summing(private, private, [copy(spans, private.to)], [])
        outer = [whole("group", channels.groups), whole("column", self.all_columns), whole("block", channels.blocks)]
        partial = Store(packed("partial_filters", problem.total, "shared", [self.part, *outer, *panel]))
        apart = self.taps if self.part.count.high > _FEW_PARTS else []  # many parts mean many threads to keep busy
        add_parts = each_item("add_parts", [*outer, *apart], [copy(panel[len(apart) :], partial.to, [self.part])])
        return summing(partial, partial, [], [add_parts])
