"""Where the sums of a filter gradient go: straight to the result, through a private block, or into parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from convplan.codegen.index import Index, assign, ceil_div, index, minimum, unravel, variable
from convplan.codegen.program import ITEM, Access, Guard, Map, Range, Stage, Step, Store, Tile, block, each_item, whole
from convplan.codegen.views import packed
from convplan.solvers.channels import Channels, Place, along
from convplan.solvers.walks import in_order_of


class Route(NamedTuple):
    finished: Store  # for the last step of a work item
    unfinished: Store | None  # for the others, if it differs
    copies: list[Map]  # at the end of a work item
    stages: list[Stage]  # after all of them
    clear: list[Map]  # at the start of a work item


class FilterItem:
    """A work item of a filter gradient: a block of the filter, and one part of the steps that sum into it."""

    def __init__(self, channels: Channels, tile: Tile, columns: int, chunk: int, parts: int, steps: Index) -> None:
        self.channels, self.tile, self.parts = channels, tile, parts
        self.all_columns = ceil_div(channels.vectors, tile.vector.count.constant)
        counts = [parts, channels.groups, ceil_div(self.all_columns, columns), ceil_div(channels.blocks, chunk)]
        self.count = math.prod(counts)
        self.part, group, column_block, chunk_number = unravel(ITEM, counts)
        self.columns = block("column", self.all_columns, columns, column_block)
        self.blocks = block("block", channels.blocks, chunk, chunk_number)
        start = self.blocks.variable * channels.block
        self.inner = Range(variable("inner", channels.block), minimum(channels.block, channels.others - start))
        self.place = Place(group, along(self.columns, tile), start + self.inner.variable)
        self.taps = [whole(f"tap {i}", axis.taps) for i, axis in enumerate(channels.problem.axes)]
        first, stop = (steps * part // parts for part in (self.part, self.part + 1))
        self.step = Range(variable("step", steps.high), stop - first, first)
        self.remaining = self.step.count - 1 - self.step.local

    def route(self, in_place: bool, from_zero: bool = False) -> Route:
        """`in_place`: vectors can be stored where they belong in the result. `from_zero`: a step may add many times."""
        problem, channels, place = self.channels.problem, self.channels, self.place
        panel = [*self.taps, Range(self.inner.variable, index(channels.block)), self.tile.vector, self.tile.lane]

        def result(group: Index) -> Store:
            to = channels.filter_at(problem.filter, place._replace(group=group), *(tap.variable for tap in self.taps))
            return problem.epilogue.store(to, channels.exists(place))

        def copy(spans: Sequence[Range], source: Access, store: Store, sums: Sequence[Range] = ()) -> Map:
            store = store.with_accesses(lambda access: access.guarded(Guard(place.other, channels.others)))
            return Map(in_order_of(store.to, spans), source, store, problem.total, sums)

        def summing(finished: Store, unfinished: Store, copies: list[Map], stages: list[Stage]) -> Route:
            if from_zero:
                clear = Map([self.columns, self.blocks, *panel], None, unfinished, problem.total)
                return Route(finished.after(Step("add", finished.to)), None, copies, stages, [clear])
            so_far = Step("add", unfinished.to.guarded(Guard(self.step.local - 1, self.step.variable.high + 1)))
            earlier = None if finished == unfinished else unfinished.after(so_far)
            return Route(finished.after(so_far), earlier, copies, stages, [])

        if self.parts == 1:
            spans, store = [self.columns, self.blocks, *panel], result(place.group)
            private = Store(packed("result_block", problem.total, "private", spans))
            if (
                in_place
                and not from_zero
                and problem.filter.element == problem.total
                and not problem.epilogue.reads_destination
            ):
                return summing(store, Store(store.to, live=store.live), [], [])
            return summing(private, private, [copy(spans, private.to, store)], [])
        part, group = whole("part", self.parts), whole("group", channels.groups)
        outer = [group, whole("column", self.all_columns), whole("block", channels.blocks)]
        partial = packed("partial_filters", problem.total, "shared", [part, *outer, *panel])
        add = each_item("add_parts", outer, [copy(panel, partial, result(group.variable), [part])])
        own = Store(partial.where(assign([(part.variable, self.part), (group.variable, place.group)])))
        return summing(own, own, [], [add])
