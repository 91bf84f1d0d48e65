"""The loop nest of the correlate solver."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from convplan.codegen.atoms import Atom
from convplan.codegen.index import Index, assign, index, maximum, minimum, unravel
from convplan.codegen.program import (
    IMAGES,
    Access,
    Contract,
    Guard,
    Loop,
    Map,
    Program,
    Range,
    Stage,
    block,
    whole,
)
from convplan.contraction import Axis, Contraction
from convplan.layouts.layout import default_block
from convplan.solvers.channels import Channels
from convplan.solvers.filter_parts import FilterItem
from convplan.solvers.walks import Walk, Window, batch_window, pack_windows, runs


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
    by_piece: bool  # borders are cut from the pixels, not from each tap, so that taps can share a tile without a copy
    paired_axis: int  # where an atom takes several pixels at once, they are neighbours along this axis of `block`
    threads: int


class Fit(NamedTuple):
    """How the operands lie under a tile of some width. `a` gives the rows and `b` the lanes."""

    channels: Channels
    atom: Atom
    a_penalty: float  # the slowdown if it is read in place
    b_penalty: float
    a_copy: str  # what kind of copy packs it
    b_copy: str
    result_copy: str
    stores_in_place: bool


def correlate_program(problem: Contraction, fit: Fit, knobs: CorrelateKnobs, first_row_axis: int) -> Program:
    return _Lowering(problem, fit, knobs).program(first_row_axis)


class _Lowering:
    def __init__(self, problem: Contraction, fit: Fit, knobs: CorrelateKnobs) -> None:
        self.problem, self.fit, self.knobs = problem, fit, knobs
        channels = self.channels = fit.channels
        self.tile = channels.tile(fit.atom, knobs.tile_height, knobs.tile_width)
        sizes: list[Index] = [IMAGES, *(index(axis.narrow) for axis in problem.axes)]
        block_counts = [(size + (each - 1)) // each for size, each in zip(sizes, knobs.block, strict=True)]
        steps = block_counts[0] * math.prod(count.constant for count in block_counts[1:])
        self.item = FilterItem(channels, self.tile, knobs.columns, knobs.chunk, knobs.parts, steps)
        self.member = whole("member", fit.atom.depth)
        self.pixels = []
        for i, position in enumerate(unravel(self.item.step.variable, block_counts)):
            depth = fit.atom.depth if i == knobs.paired_axis else 1
            self.pixels.append(
                block(f"pixel {i}", (sizes[i] + (depth - 1)) // depth, knobs.block[i] // depth, position)
            )

    def program(self, first_row_axis: int) -> Program:
        knobs, axes, item = self.knobs, self.problem.axes, self.item
        wide_copy, wide = self._operand("wide", axes, knobs.pack_wide)
        narrow_copy, narrow = self._operand(
            "narrow", tuple(Axis(a.narrow, a.narrow, 1) for a in axes), knobs.pack_narrow
        )
        a, b = (narrow, wide) if knobs.lanes == "wide" else (wide, narrow)
        route, columns = item.route(self.fit.stores_in_place, knobs.by_piece), item.columns
        if knobs.by_piece:
            cut = [runs(str(i), Walk(axis), Walk(axis).pieces(True), self.pixels[i + 1]) for i, axis in enumerate(axes)]
            taps = assign((tap.variable, run.tap) for tap, run in zip(item.taps, cut, strict=True))
            rows, sums = (
                [item.blocks, *(run.taps for run in cut), item.inner],
                [self.pixels[0], *(run.points for run in cut)],
            )
            a, store = a.where(taps), route.finished.where(taps)
            sweep = Loop(
                [columns, *(run.piece for run in cut)],
                [Contract(self.tile, rows, whole("one column", 1), sums, a, b, store)],
            )
        else:
            sums = [self.pixels[0], *map(self._clipped, axes, self.pixels[1:], item.taps)]
            rows = [item.blocks, *item.taps[first_row_axis:], item.inner]
            contract = Contract(self.tile, rows, columns, sums, a, b, route.finished, route.unfinished, item.remaining)
            sweep = Loop(item.taps[:first_row_axis], [contract])
        body = [*route.clear, Loop([item.step], [*wide_copy, *narrow_copy, sweep]), *route.copies]
        return self.problem.epilogue.around(Program([Stage("correlate", item.count, body), *route.stages]))

    def _clipped(self, axis: Axis, pixels: Range, tap: Range) -> Range:
        """The pixels for which this tap does not fall in padding."""
        if self.knobs.pack_wide or not axis.is_padded:
            return pixels
        shift = tap.variable * axis.dilation - axis.pad
        start = maximum(pixels.start, -(shift // axis.stride))
        stop = minimum(pixels.start + pixels.count, -((shift - axis.wide) // axis.stride))
        return Range(pixels.variable, maximum(stop - start, 0), start)

    def _operand(self, name: str, axes: tuple[Axis, ...], packs: bool) -> tuple[list[Map], Access]:
        problem, channels, fit, item = self.problem, self.channels, self.fit, self.item
        view, gives_lanes = getattr(problem, name), (name == "narrow") == channels.along_narrow
        at = channels.along_at if gives_lanes else channels.other_at
        windows = [batch_window(self.pixels[0])]
        for axis, pixels, taps in zip(axes, self.pixels[1:], item.taps, strict=True):
            tap = taps.variable if name == "wide" else index(0)
            windows.append(Window(Walk(axis), pixels, tap, pixels.variable * axis.stride + Walk(axis).shift(tap)))
        if not packs:
            return [], at(view, item.place, *(window.position for window in windows))
        if fit.atom.depth > 1:
            windows[self.knobs.paired_axis] = windows[self.knobs.paired_axis]._replace(group=self.member)
        inner = whole("channel", channels.block if channels.across_groups else default_block(channels.block))
        place, vector = (
            item.place._replace(other=item.blocks.variable * channels.block + inner.variable),
            [self.tile.vector, self.tile.lane],
        )
        if gives_lanes:
            spans, exists = ([item.columns], vector), []
        else:
            spans = ([item.columns, item.blocks, inner], vector) if channels.across_groups else ([item.blocks], [inner])
            exists = [Guard(place.other, view.capacity(1) if problem.groups == 1 else channels.others)]
        element, mode = fit.atom.b if gives_lanes else fit.atom.a, problem.padding_mode
        copy, access = pack_windows(
            f"{name}_block", element, lambda *p: at(view, place, *p).guarded(*exists), windows, spans, mode
        )
        return [copy], access.where(assign([(inner.variable, item.inner.variable)]))
