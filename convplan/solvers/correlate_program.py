"""The loop nest of the correlate solver."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from convplan.codegen.atoms import Atom
from convplan.codegen.index import Index, Int, assign, ceil_div, index, maximum, minimum, unravel, variable
from convplan.codegen.program import (
    IMAGES,
    ITEM,
    Access,
    Contract,
    Guard,
    Loop,
    Map,
    Program,
    Range,
    Stage,
    Step,
    Store,
    block,
    whole,
)
from convplan.codegen.views import packed
from convplan.contraction import Axis, Contraction
from convplan.layouts.layout import default_block
from convplan.solvers.channels import Channels, Place, along
from convplan.solvers.walks import Walk, Window, batch_window, in_order_of, pack_windows


@dataclass(frozen=True)
class CorrelateKnobs:
    lanes: str  # run along the "narrow" or "wide" tensor's channels, or the narrow one's across "groups"
    tile_height: int  # channels and taps in a register tile
    tile_width: int  # vectors in a register tile
    block: tuple[int, ...]  # images, then pixels along each axis, summed at a time
    columns: int  # columns of tiles in a work item
    chunk: int  # blocks of the other tensor's channels in a work item
    parts: int  # partial filter gradients
    pack_wide: bool
    pack_narrow: bool
    paired_axis: int  # where an atom takes several pixels at once, they are neighbours along this axis of `block`
    threads: int


class Fit(NamedTuple):
    """How the operands lie under a tile of some width. `a` gives the rows and `b` the lanes."""

    channels: Channels
    atom: Atom
    block: int  # channels in a block of rows
    a_penalty: float  # the slowdown if it is read in place
    b_penalty: float
    a_copy: str  # what kind of copy packs it
    b_copy: str
    result_copy: str
    stores_in_place: bool

    @property
    def blocks(self) -> int:
        return ceil_div(self.channels.others, self.block)


def correlate_program(problem: Contraction, fit: Fit, knobs: CorrelateKnobs, first_row_axis: int) -> Program:
    return _Lowering(problem, fit, knobs).program(first_row_axis)


class _Lowering:
    def __init__(self, problem: Contraction, fit: Fit, knobs: CorrelateKnobs) -> None:
        self.problem, self.fit, self.knobs = problem, fit, knobs
        channels = self.channels = fit.channels
        self.tile = channels.tile(fit.atom, knobs.tile_height, knobs.tile_width)
        self.all_columns = ceil_div(channels.vectors, knobs.tile_width)
        counts = [knobs.parts, channels.groups, ceil_div(self.all_columns, knobs.columns), ceil_div(fit.blocks, knobs.chunk)]
        self.items = math.prod(counts)
        self.part, group, column_block, chunk = unravel(ITEM, counts)
        self.columns = block("column", self.all_columns, knobs.columns, column_block)
        self.blocks = block("block", fit.blocks, knobs.chunk, chunk)
        self.inner = Range(variable("inner", fit.block), minimum(fit.block, channels.others - self.blocks.variable * fit.block))
        self.place = Place(group, along(self.columns, self.tile), self.blocks.variable * fit.block + self.inner.variable)
        self.taps = [whole(f"tap {i}", axis.taps) for i, axis in enumerate(problem.axes)]

        sizes: list[Index] = [IMAGES, *(index(axis.narrow) for axis in problem.axes)]
        block_counts = [(size + (each - 1)) // each for size, each in zip(sizes, knobs.block, strict=True)]
        steps = block_counts[0] * math.prod(count.constant for count in block_counts[1:])
        first, stop = (steps * part // knobs.parts for part in (self.part, self.part + 1))
        self.step = Range(variable("step", steps.high), stop - first, first)
        self.member = whole("member", fit.atom.depth)
        self.pixels = []
        for i, position in enumerate(unravel(self.step.variable, block_counts)):
            depth = fit.atom.depth if i == knobs.paired_axis else 1
            self.pixels.append(block(f"pixel {i}", (sizes[i] + (depth - 1)) // depth, knobs.block[i] // depth, position))

    def program(self, first_row_axis: int) -> Program:
        knobs, axes = self.knobs, self.problem.axes
        wide_copy, wide = self._operand("wide", axes, knobs.pack_wide)
        narrow_copy, narrow = self._operand("narrow", tuple(Axis(a.narrow, a.narrow, 1) for a in axes), knobs.pack_narrow)
        a, b = (narrow, wide) if knobs.lanes == "wide" else (wide, narrow)
        sums = [self.pixels[0], *map(self._clipped, axes, self.pixels[1:], self.taps)]
        rows = [self.blocks, *self.taps[first_row_axis:], self.inner]
        copies, stages, store, unfinished = self._result()
        so_far = Step("add", unfinished.to.guarded(Guard(self.step.local - 1, self.step.variable.high + 1)))
        remaining = self.step.count - 1 - self.step.local
        earlier = None if store == unfinished else unfinished.after(so_far)
        contract = Contract(self.tile, rows, self.columns, sums, a, b, store.after(so_far), earlier, remaining)
        steps = Loop([self.step], [*wide_copy, *narrow_copy, Loop(self.taps[:first_row_axis], [contract])])
        return self.problem.epilogue.around(Program([Stage("correlate", self.items, [steps, *copies]), *stages]))

    def _clipped(self, axis: Axis, pixels: Range, tap: Range) -> Range:
        """The pixels for which this tap does not fall in padding."""
        if self.knobs.pack_wide or not axis.is_padded:
            return pixels
        shift = tap.variable * axis.dilation - axis.pad
        start = maximum(pixels.start, -(shift // axis.stride))
        stop = minimum(pixels.start + pixels.count, -((shift - axis.wide) // axis.stride))
        return Range(pixels.variable, maximum(stop - start, 0), start)

    def _operand(self, name: str, axes: tuple[Axis, ...], packs: bool) -> tuple[list[Map], Access]:
        problem, channels, fit = self.problem, self.channels, self.fit
        view, gives_lanes = getattr(problem, name), (name == "narrow") == channels.along_narrow
        at = channels.along_at if gives_lanes else channels.other_at
        windows = [batch_window(self.pixels[0])]
        for axis, pixels, taps in zip(axes, self.pixels[1:], self.taps, strict=True):
            tap = taps.variable if name == "wide" else index(0)
            windows.append(Window(Walk(axis), pixels, tap, pixels.variable * axis.stride + Walk(axis).shift(tap)))
        if not packs:
            return [], at(view, self.place, *(window.position for window in windows))
        if fit.atom.depth > 1:
            windows[self.knobs.paired_axis] = windows[self.knobs.paired_axis]._replace(group=self.member)
        inner = whole("channel", fit.block if channels.across_groups else default_block(fit.block))
        place, vector = self.place._replace(other=self.blocks.variable * fit.block + inner.variable), [self.tile.vector, self.tile.lane]
        if gives_lanes:
            spans, exists = ([self.columns], vector), []
        else:
            spans = ([self.columns, self.blocks, inner], vector) if channels.across_groups else ([self.blocks], [inner])
            exists = [Guard(place.other, view.capacity(1) if problem.groups == 1 else channels.others)]
        element, mode = fit.atom.b if gives_lanes else fit.atom.a, problem.padding_mode
        copy, access = pack_windows(f"{name}_block", element, lambda *p: at(view, place, *p).guarded(*exists), windows, spans, mode)
        return [copy], access.where(assign([(inner.variable, self.inner.variable)]))

    def _result(self) -> tuple[list[Map], list[Stage], Store, Store]:
        """What follows the sums, within an item and as a stage, and where finished and unfinished sums go."""
        problem, channels, parts = self.problem, self.channels, self.knobs.parts
        inner = Range(self.inner.variable, index(self.fit.block))
        panel = [*self.taps, inner, self.tile.vector, self.tile.lane]

        def final(group: Int) -> Store:
            place = self.place._replace(group=index(group))
            to = channels.filter_at(problem.filter, place, *(tap.variable for tap in self.taps))
            return problem.epilogue.store(to, channels.exists(place))

        def copy(spans: list[Range], source: Access, store: Store, sums: list[Range]) -> Map:
            store = store.with_accesses(lambda access: access.guarded(Guard(self.place.other, channels.others)))
            return Map(in_order_of(store.to, spans), source, store, problem.total, sums)

        if parts == 1:
            spans, store = [self.columns, self.blocks, *panel], final(self.place.group)
            private = Store(packed("result_block", problem.total, "private", spans))
            if not self.fit.stores_in_place:
                return [copy(spans, private.to, store, [])], [], private, private
            in_place = problem.filter.element == problem.total and not problem.epilogue.reads_destination
            return [], [], store, Store(store.to, live=store.live) if in_place else private
        part, group = whole("part", parts), whole("group", channels.groups)
        outer = [group, whole("column", self.all_columns), whole("block", self.fit.blocks)]
        partial = packed("partial_filters", problem.total, "shared", [part, *outer, *panel])
        counts = [span.count.constant for span in outer]
        item = [Range(span.variable, index(1), digit) for span, digit in zip(outer, unravel(ITEM, counts), strict=True)]
        add = Stage("add_parts", math.prod(counts), [Loop(item, [copy(panel, partial, final(group.variable), [part])])])
        own = Store(partial.where(assign([(part.variable, self.part), (group.variable, self.place.group)])))
        return [], [add], own, own
