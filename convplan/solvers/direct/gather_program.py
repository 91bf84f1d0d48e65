"""The loop nest of the gather solver.

for each work item (images, pixels, group, columns):
    for each chunk of source channels:
        pack the source, if asked
        for each column: repack its panel of the filter, if asked; contract each piece
    copy the result from the private block, if it has one
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from convplan.codegen.ir.access import (
    CACHE_LINE,
    ONCE,
    Access,
    Buffer,
    Guard,
    Range,
    Store,
    add_earlier,
    block,
    in_blocks,
    share,
    whole,
)
from convplan.codegen.ir.index import Index, Int, assign, ceil_div, index, minimum, unravel, variable
from convplan.codegen.ir.program import IMAGES, Program, Stage, each_item
from convplan.codegen.ir.sizes import typical
from convplan.codegen.ir.statements import Contract, Fetch, Loop, Map, Statement
from convplan.codegen.ir.views import in_order_of, packed, period
from convplan.layouts.elements import Element
from convplan.layouts.layout import default_block
from convplan.problem.passes import STANDARD_THREADS
from convplan.solvers.common.blocking import stretched
from convplan.solvers.common.channels import ChannelIndex
from convplan.solvers.common.fetching import fetching_together, lines_of
from convplan.solvers.common.filter_home import FilterHome
from convplan.solvers.common.walks import Run, runs
from convplan.solvers.common.windows import BlockWindow, batch_window, pack_windows
from convplan.solvers.direct.gather_operands import GatherKnobs, GatherOperands

_BUSY_CYCLES = 160  # with more work than this for each cache line, the hardware prefetcher keeps up


class Nest(NamedTuple):
    """A contraction over some pieces, and the copies around it, which are the same for all pieces."""

    contract: Contract
    filter_stages: list[Stage]
    source_copy: Sequence[Statement]
    filter_copy: list[Map]
    result_copy: list[Map]


class GatherLowering:
    def __init__(self, operands: GatherOperands, knobs: GatherKnobs, stretch: int = 1) -> None:
        """`stretch` is how many neighbouring points are best kept in one block."""
        self.operands = operands
        self.knobs = knobs
        self.problem = operands.problem
        self.channels = channels = operands.channels
        self.tile = channels.tile(operands.atom, knobs.tile_height, knobs.tile_width)
        image_blocks, self.images = in_blocks("image", IMAGES, knobs.block[0])
        channel_blocks, self.columns = in_blocks("column", operands.columns, knobs.columns)
        totals = [walk.points for walk in operands.walks]
        threads = STANDARD_THREADS if self.problem.reproducible and self.problem.epilogue.batch_stats else knobs.threads
        sizes = stretched([1, *totals], knobs.block, threads, stretch)[1:]
        counts = [ceil_div(total, size) for total, size in zip(totals, sizes, strict=True)]

        # An item is normally one block of an image's pixels. Batch statistics need memory for each item, so with them
        # an image is cut into only as many parts as keep the threads busy.
        parts = pixel_blocks = math.prod(counts)
        if self.problem.epilogue.batch_stats:
            image_count = 1 if self.problem.reproducible else ceil_div(operands.sizes[0], knobs.block[0])
            per_part = image_count * channel_blocks.count.constant * channels.groups
            parts = min(typical(pixel_blocks), ceil_div(8 * threads, per_part))
        self.parts = whole("part", parts)
        self.groups = whole("group", channels.groups)
        if knobs.filter_outside:
            self.items = [self.groups, channel_blocks, image_blocks, self.parts]
        else:
            self.items = [image_blocks, self.groups, self.parts, channel_blocks]
        self.pixel_blocks = share("pixel block", pixel_blocks, self.parts)

        places = zip(operands.walks, sizes, unravel(self.pixel_blocks.variable, counts), strict=True)
        self.points = [block(f"point {i}", walk.points, size, place) for i, (walk, size, place) in enumerate(places)]
        self.pieces = [walk.pieces(i < knobs.skipped_axes) for i, walk in enumerate(operands.walks)]

        self.chunks, self.blocks = in_blocks("block", operands.blocks, knobs.chunk)
        self.inner, summed = channels.in_block(self.blocks.variable, operands.block, operands.atom.depth)
        self.place = ChannelIndex(self.groups.variable, channels.in_column(self.columns.variable, self.tile), summed)

    def program(self) -> Program:
        nest, products = self.products()
        return self.assembled(nest, [Loop([self.chunks], [*nest.source_copy, products])])

    def assembled(self, nest: Nest, body: Sequence[Statement]) -> Program:
        """The whole program, given the statements that compute one block of pixels."""
        item = Loop([self.pixel_blocks], [*body, *nest.result_copy])
        program = Program(
            [*nest.filter_stages, *self._fetching(nest.contract.b.buffer), each_item("gather", self.items, [item])]
        )
        return self.problem.epilogue.around(program, self.parts.count.constant)

    def _fetching(self, weights: Buffer) -> list[Stage]:
        size = self.problem.filter.bytes if weights.home == "bound" else weights.bytes
        is_wanted = self.knobs.prefetch and self.operands.fetches_filter_together(self.knobs)
        return [fetching_together(weights, size, self.knobs.threads)] if is_wanted else []

    def runs(self) -> list[Run]:
        return [runs(str(i), walk, self.pieces[i], self.points[i]) for i, walk in enumerate(self.operands.walks)]

    def products(self) -> tuple[Nest, Loop]:
        """The contractions of one chunk, and the copies that go with them."""
        walks = self.operands.walks
        axes = self.runs()
        if self.knobs.by_line:  # loop over the outer axes, with a contraction for each piece of the last
            loops = [self.images]
            for axis in axes[:-1]:
                loops += [axis.piece, axis.points]
            lines = [runs("last", walks[-1], [piece], self.points[-1]) for piece in self.pieces[-1]]
            nests = [self.nest([*axes[:-1], line], [line.points]) for line in lines]
        else:  # loop over the pieces, with one contraction whose rows are all their pixels
            loops = [axis.piece for axis in axes]
            nests = [self.nest(axes, [self.images, *(axis.points for axis in axes)])]
        pieces = Loop(loops, [nest.contract for nest in nests])
        return nests[0], Loop([self.columns], [*nests[0].filter_copy, pieces]) if self._by_column else pieces

    @property
    def _by_column(self) -> bool:
        """Whether the loop over columns goes outside the contractions, so that they share a panel of the filter."""
        several_pieces = any(len(pieces) > 1 for pieces in self.pieces)
        return self.knobs.by_line or self.knobs.pack_filter == "per item" or several_pieces

    @property
    def columns_within(self) -> Range:
        """The columns of one contraction."""
        return ONCE if self._by_column else self.columns

    def pack_source(
        self, element: Element, place: ChannelIndex, axes: Sequence[Run], spans: tuple[Sequence[Range], Sequence[Range]]
    ) -> tuple[Map, Access]:
        """`pack_windows` for this block of the source. `spans` go through the channels of `place`."""
        channels, source = self.channels, self.operands.source

        def read(*position: Index) -> Access:
            return channels.other_at(source, place, *position).guarded(channels.other_is_stored(source, place))

        windows = [batch_window(self.images)]
        for walk, points, axis in zip(self.operands.walks, self.points, axes, strict=True):
            windows.append(BlockWindow(walk, points, axis.tap, axis.source))
        mode, prologue = self.problem.padding_mode, partial(channels.prologue_at, place)
        return pack_windows("source_block", element, read, windows, spans, mode, source.zero_point_at(), prologue)

    def nest(self, axes: Sequence[Run], rows: Sequence[Range]) -> Nest:
        source_copy, a = self._source(axes)
        filter_stages, filter_copy, b = self._filter(axes)
        result_copy, store, unfinished = self._result(axes)
        sums = [self.blocks, *(axis.taps for axis in axes), self.inner]
        prefetch = period(b, self.columns) if self.knobs.prefetch else 0
        remaining = self.chunks.count - 1 - self.chunks.variable
        zero_point = self.operands.source.zero_point_at() if self.operands.keeps_zero_point else None
        contract = Contract(
            self.tile, rows, self.columns_within, sums, a, b, store, unfinished, remaining, prefetch, zero_point
        )
        if self.operands.filter_zero_point:
            of_lane = Access(self.operands.filter_zero_point, self.channels.flat(self.place))
            contract = replace(contract, b_zero_point=of_lane.guarded(self.channels.exists(self.place)))
        if self._waits_for_source:
            contract = replace(contract, meanwhile=self.source_fetches())
        return Nest(contract, filter_stages, source_copy, filter_copy, result_copy)

    def source_fetches(self) -> list[Fetch]:
        """Prefetches of what the next chunk or work item reads of the source, at each point's first tap."""
        operands = self.operands
        if self.pixel_blocks.count != 1 or not operands.costs.is_worth_fetching_between_tiles(operands.source):
            return []
        places = zip(operands.walks, self.points, strict=True)
        positions = [walk.position(points.variable, index(0)) for walk, points in places]
        access = self.channels.other_at(operands.source, self.place, self.images.variable, *positions)
        lines = lines_of(access, [self.images, self.blocks, *self.points, self.inner])
        lines = lines.where(assign([(self.pixel_blocks.variable, self.pixel_blocks.start)]))
        return [lines.after([*self.items, self.chunks])]

    @property
    def _waits_for_source(self) -> bool:
        """Whether a line of the source gives too little work for the hardware's own prefetching to keep up."""
        atom = self.operands.atom
        if self._by_column or self.knobs.lanes != "channels" or atom.rows > 1:
            return False
        steps = CACHE_LINE / self.operands.source.element.size / atom.depth * self.problem.taps
        return self.operands.costs.products(atom, steps * self.knobs.columns * self.operands.width) <= _BUSY_CYCLES

    def _source(self, axes: Sequence[Run]) -> tuple[list[Map], Access]:
        """The copy that packs the source, if any, and how to read the source."""
        channels = self.channels
        operands = self.operands
        source = operands.source
        if not self.knobs.pack_source:
            access = channels.other_at(source, self.place, self.images.variable, *(axis.source for axis in axes))
            for i, walk in enumerate(operands.walks):
                if i >= self.knobs.skipped_axes and walk.is_padded:
                    access = access.guarded(Guard(axes[i].source, walk.source_size))
            return [], access
        if channels.across_groups:
            inner = whole("channel", operands.block)
            spans = [self.columns, self.blocks, inner], [self.tile.vector, self.tile.lane]
        else:
            inner = whole("channel", default_block(operands.block, CACHE_LINE))
            spans = [self.blocks], [inner]
        place = self.place._replace(other=self.blocks.variable * operands.block + inner.variable)
        copy, access = self.pack_source(operands.atom.a, place, axes, spans)
        return [copy], access.where(assign([(inner.variable, self.inner.variable * operands.atom.depth)]))

    def _filter(self, axes: Sequence[Run]) -> tuple[list[Stage], list[Map], Access]:
        """The stage or the copy that repacks the filter, if any, and how to read the filter."""
        channels = self.channels
        weights = self.problem.filter
        atom = self.operands.atom
        if self.knobs.pack_filter == "in place":
            place = channels.within_filter(weights, self.place)
            return [], [], channels.filter_at(weights, place, *(axis.tap for axis in axes))
        taps = [whole(f"filter tap {i}", walk.axis.taps) for i, walk in enumerate(self.operands.walks)]
        member = whole("member", atom.depth)
        place = self.place._replace(other=self.place.other + member.variable)
        source = channels.filter_at(weights, place, *(tap.variable for tap in taps))

        home = FilterHome(self.knobs.pack_filter, self.problem.constant_filter)
        if home.is_shared:
            items = [self.groups, whole("column", self.operands.columns)]
            outer = [whole("block", self.operands.blocks), *taps]
        else:
            items = []
            outer = [self.blocks, *taps]
        inner = [whole("inner", self.inner.variable.high + 1), self.tile.vector, self.tile.lane, member]
        panels = packed("filter_panels", atom.b, home.memory, [*items, *outer, *inner])
        # Going backward, the filter's blocks lie far apart, so the copy prefetches them.
        ahead = 0 if channels.along_narrow else 2 * period(source, self.blocks)
        copy = channels.filter_copy(place, source, [*in_order_of(source, outer), *inner], panels, ahead)
        asked: list[tuple[Index, Int]] = [(tap.variable, axis.tap) for tap, axis in zip(taps, axes, strict=True)]
        access = panels.where(assign([*asked, (member.variable, 0)]))
        if home.is_shared:
            return [home.stage("pack_filter", items, [copy])], [], access
        return [], [copy], access

    def _result(self, axes: Sequence[Run]) -> tuple[list[Map], Store, Store | None]:
        """The copy from the private block, if any, and where finished and unfinished sums go."""
        problem = self.problem
        channels = self.channels
        place = self.place
        image = self.images.variable
        outs = []
        for i, (walk, points) in enumerate(zip(self.operands.walks, self.points, strict=True)):
            start = points.start * walk.out_step
            count = minimum(points.count * walk.out_step, walk.out_size - start)
            outs.append(Range(variable(f"out {i}", walk.out_size), count, start))
        spans = [self.columns, self.images, *outs, self.tile.vector, self.tile.lane]
        private = packed("result_block", problem.total, "private", spans)
        to = channels.along_at(problem.destination, place, image, *(out.variable for out in outs))
        store = problem.epilogue.store(to, channels.exists(place), channels.flat(place), image, self.parts)
        store = store._replace(streams=self.knobs.bypass_cache)
        unfinished = Store(private)
        copies = []
        if self.operands.result_copy:
            copies.append(Map(in_order_of(to, spans), private, store, problem.total))
            store = Store(private)
        elif problem.can_sum_in_place and not self.knobs.bypass_cache:
            unfinished = Store(to, live=store.live)
        here = assign((out.variable, axis.out) for out, axis in zip(outs, axes, strict=True))
        if self.chunks.count == 1:
            return copies, store.where(here), None
        so_far = add_earlier(unfinished.to, self.chunks)
        last = store.after(so_far).where(here)
        earlier = unfinished.after(so_far).where(here)
        return copies, last, None if last == earlier else earlier
