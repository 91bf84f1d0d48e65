"""The loop nest of the gather solver."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from convplan.codegen.atoms import Atom
from convplan.codegen.index import assign, ceil_div, index, minimum, unravel, variable
from convplan.codegen.program import (
    IMAGES,
    ITEM,
    Access,
    Contract,
    Guard,
    Home,
    Loop,
    Map,
    Program,
    Range,
    Stage,
    Step,
    Store,
    block,
    each_item,
    whole,
)
from convplan.codegen.views import View, packed
from convplan.contraction import Contraction
from convplan.layouts.layout import default_block
from convplan.solvers.channels import Channels, Place, along
from convplan.solvers.walks import Run, Walk, Window, batch_window, in_order_of, pack_windows, runs


@dataclass(frozen=True)
class GatherKnobs:
    lanes: str  # run along the result's "channels" in a group, across "groups", or along the "sum" over channels
    tile_height: int  # pixels in a register tile
    tile_width: int  # vectors in a register tile
    block: tuple[int, ...]  # images, then points along each axis, in a work item
    columns: int  # columns of tiles in a work item
    chunk: int  # blocks of source channels summed at a time
    pack_source: bool
    skipped_axes: int  # along this many leading axes, taps that fall in padding are left out
    filter: str  # "in place", or repacked "per item" or once, "shared"
    filter_outside: bool  # neighbouring work items share their filter, not their source
    by_line: bool  # a tile stays within one image row, whose pieces each get code of their own
    stream: bool  # results bypass the caches
    threads: int


class Fit(NamedTuple):
    """How the operands lie under a tile of some width."""

    channels: Channels
    atom: Atom
    block: int  # source channels in the innermost loop
    source_in_place: bool  # whether it can be read without a copy
    filter_in_place: bool
    source_penalty: float  # the slowdown if it is
    filter_penalty: float
    source_copy: str  # what kind of copy packs it
    filter_copy: str
    result_copy: str  # empty if tiles can be stored where they belong

    @property
    def blocks(self) -> int:
        return ceil_div(self.channels.others, self.block)


def gather_program(problem: Contraction, source: View, walks: Sequence[Walk], fit: Fit, knobs: GatherKnobs) -> Program:
    return _Lowering(problem, source, walks, fit, knobs).program()


class _Lowering:
    def __init__(self, problem: Contraction, source: View, walks: Sequence[Walk], fit: Fit, knobs: GatherKnobs) -> None:
        self.problem, self.source, self.walks, self.fit, self.knobs = problem, source, walks, fit, knobs
        channels = self.channels = fit.channels
        self.tile = channels.tile(fit.atom, knobs.tile_height, knobs.tile_width)
        self.all_columns = ceil_div(channels.vectors, knobs.tile_width)
        counts = [ceil_div(walk.points, size) for walk, size in zip(walks, knobs.block[1:], strict=True)]
        image_blocks, channel_blocks = (
            (IMAGES + (knobs.block[0] - 1)) // knobs.block[0],
            ceil_div(self.all_columns, knobs.columns),
        )

        # An item is normally one block of pixels. Batch statistics need memory for each, so there it is a longer part.
        self.parts = pixel_blocks = math.prod(counts)
        if problem.epilogue.batch_stats:
            others = ceil_div(problem.batch, knobs.block[0]) * channel_blocks * channels.groups
            self.parts = min(pixel_blocks, ceil_div(8 * knobs.threads, others))
        if knobs.filter_outside:
            group, channel_block, image_block, self.part = unravel(
                ITEM, [channels.groups, channel_blocks, image_blocks, self.parts]
            )
        else:
            image_block, group, self.part, channel_block = unravel(
                ITEM, [image_blocks, channels.groups, self.parts, channel_blocks]
            )
        self.items = image_blocks * (self.parts * channels.groups * channel_blocks)
        first, stop = (pixel_blocks * part // self.parts for part in (self.part, self.part + 1))
        self.pixel_block = Range(variable("pixel block", pixel_blocks), stop - first, first)

        self.images = block("image", IMAGES, knobs.block[0], image_block)
        places = zip(walks, knobs.block[1:], unravel(self.pixel_block.variable, counts), strict=True)
        self.points = [block(f"point {i}", walk.points, size, place) for i, (walk, size, place) in enumerate(places)]
        self.pieces = [walk.pieces(i < knobs.skipped_axes) for i, walk in enumerate(walks)]
        self.axes = [runs(str(i), *axis) for i, axis in enumerate(zip(walks, self.pieces, self.points, strict=True))]
        self.columns = block("column", self.all_columns, knobs.columns, channel_block)
        self.chunk = whole("chunk", ceil_div(fit.blocks, knobs.chunk))
        self.blocks = block("block", fit.blocks, knobs.chunk, self.chunk.variable)
        depth = fit.atom.depth
        inner = fit.block // depth
        self.inner = Range(
            variable("inner", inner), minimum(inner, ceil_div(channels.others, depth) - self.blocks.variable * inner)
        )
        self.place = Place(
            group, along(self.columns, self.tile), self.blocks.variable * fit.block + self.inner.variable * depth
        )

    def program(self) -> Program:
        *leading, last = self.axes
        source_copy, _ = self._source(self.axes)
        filter_stages, filter_copy, _ = self._filter(self.axes)
        result_copy, *_ = self._result(self.axes)
        if self.knobs.by_line:
            lines = [runs("last", self.walks[-1], [piece], self.points[-1]) for piece in self.pieces[-1]]
            loops = [self.images, *(span for axis in leading for span in (axis.piece, axis.points))]
            sweep = Loop(loops, [self._contract([*leading, line], [line.points]) for line in lines])
        else:
            rows = [self.images, *(axis.points for axis in self.axes)]
            sweep = Loop([axis.piece for axis in self.axes], [self._contract(self.axes, rows)])
        # A panel of the filter serves all its pieces while it is in cache.
        columns = Loop([self.columns], [*filter_copy, sweep]) if self._by_column else sweep
        item = Loop([self.pixel_block], [Loop([self.chunk], [*source_copy, columns]), *result_copy])
        return self.problem.epilogue.around(Program([*filter_stages, Stage("gather", self.items, [item])]), self.parts)

    @property
    def _by_column(self) -> bool:
        return self.knobs.by_line or self.knobs.filter == "per item" or any(len(pieces) > 1 for pieces in self.pieces)

    def _contract(self, axes: Sequence[Run], rows: Sequence[Range]) -> Contract:
        a, b, (_, store, unfinished) = self._source(axes)[1], self._filter(axes)[2], self._result(axes)
        columns = whole("one column", 1) if self._by_column else self.columns
        sums, remaining = (
            [self.blocks, *(axis.taps for axis in axes), self.inner],
            self.chunk.count - 1 - self.chunk.variable,
        )
        return Contract(self.tile, rows, columns, sums, a, b, store, unfinished, remaining)

    def _source(self, axes: Sequence[Run]) -> tuple[list[Map], Access]:
        channels, source, place, fit = self.channels, self.source, self.place, self.fit
        if not self.knobs.pack_source:
            padded = [(w, a) for w, a in zip(self.walks, axes, strict=True)][self.knobs.skipped_axes :]
            access = channels.other_at(source, place, self.images.variable, *(axis.source for axis in axes))
            return [], access.guarded(*(Guard(a.source, w.source_size) for w, a in padded if w.is_padded))
        if channels.across_groups:
            inner = whole("channel", fit.block)
            spans = [self.columns, self.blocks, inner], [self.tile.vector, self.tile.lane]
        else:
            inner = whole("channel", default_block(fit.block))
            spans = [self.blocks], [inner]
        copied = place._replace(other=self.blocks.variable * fit.block + inner.variable)
        exists = Guard(
            copied.other, source.capacity(1) if self.problem.groups == 1 and not source.zero_point else channels.others
        )
        windows = [Window(w, p, a.tap, a.source) for w, p, a in zip(self.walks, self.points, axes, strict=True)]
        copy, access = pack_windows(
            "source_block",
            fit.atom.a,
            lambda *position: channels.other_at(source, copied, *position).guarded(exists),
            [batch_window(self.images), *windows],
            spans,
            self.problem.padding_mode,
            source.zero_point and Access(source.zero_point, index(0)),
        )
        return [copy], access.where(assign([(inner.variable, self.inner.variable * fit.atom.depth)]))

    def _filter(self, axes: Sequence[Run]) -> tuple[list[Stage], list[Map], Access]:
        channels, weights, atom = self.channels, self.problem.filter, self.fit.atom
        if self.knobs.filter == "in place":
            return [], [], channels.filter_at(weights, self.place, *(axis.tap for axis in axes))
        taps = [whole(f"filter tap {i}", walk.axis.taps) for i, walk in enumerate(self.walks)]
        member, group = whole("member", atom.depth), whole("group", channels.groups)
        panel = [*taps, whole("inner", self.inner.variable.high + 1), self.tile.vector, self.tile.lane, member]
        shared = self.knobs.filter == "shared"
        place = Place(
            group.variable if shared else self.place.group, self.place.along, self.place.other + member.variable
        )
        source = channels.filter_at(weights, place, *(tap.variable for tap in taps)).guarded(
            Guard(place.other, channels.others)
        )
        zero_point = weights.zero_point and Access(weights.zero_point, channels.flat(place), source.guards)
        steps = (Step("sub", zero_point.guarded(channels.exists(place))),) if zero_point else ()
        asked = [*zip((t.variable for t in taps), (a.tap for a in axes), strict=True), (member.variable, 0)]

        def repack(outer: list[Range], home: Home, inside: int) -> tuple[Map, Access]:
            to = packed("filter_panels", atom.b, home, [*outer, *panel])
            spans = [*outer[inside:], *panel]
            order = [*in_order_of(source, spans[:-4]), *spans[-4:]]
            return Map(order, source, Store(to, steps), atom.b), to.where(
                assign([*asked, (group.variable, self.place.group)])
            )

        if not shared:
            copy, access = repack([self.blocks], "private", 0)
            return [], [copy], access
        outer = [group, whole("column", self.all_columns), whole("block", self.fit.blocks)]
        constant = self.problem.constant_filter
        copy, access = repack(outer, "prepared" if constant else "shared", 2)
        return [each_item("pack_filter", outer[:2], [copy], "bind" if constant else "start")], [], access

    def _result(self, axes: Sequence[Run]) -> tuple[list[Map], Store, Store | None]:
        """The copy from the private block if there is one, and where finished and unfinished sums go."""
        problem, channels, place = self.problem, self.channels, self.place
        epilogue, destination, image = problem.epilogue, problem.destination, self.images.variable
        outs = [
            Range(
                variable(f"out {i}", w.out_size),
                minimum(p.count * w.out_step, w.out_size - p.start * w.out_step),
                p.start * w.out_step,
            )
            for i, (w, p) in enumerate(zip(self.walks, self.points, strict=True))
        ]
        spans = [self.columns, self.images, *outs, self.tile.vector, self.tile.lane]
        private = packed("result_block", problem.total, "private", spans)
        to = channels.along_at(destination, place, image, *(out.variable for out in outs))
        store = epilogue.store(to, channels.exists(place), channels.flat(place), image, self.part, self.parts)
        copies, store, unfinished = [], store._replace(streams=self.knobs.stream), Store(private)
        if self.fit.result_copy:
            copies, store = [Map(in_order_of(to, spans), private, store, problem.total)], Store(private)
        elif destination.element == problem.total and not epilogue.reads_destination and not self.knobs.stream:
            unfinished = Store(to, live=store.live)
        here = assign((out.variable, axis.out) for out, axis in zip(outs, axes, strict=True))
        if self.chunk.count == 1:
            return copies, store.where(here), None
        so_far = Step("add", unfinished.to.guarded(Guard(self.chunk.variable - 1, self.chunk.count)))
        last, earlier = store.after(so_far).where(here), unfinished.after(so_far).where(here)
        return copies, last, None if last == earlier else earlier
