"""The loop nest of the correlate solver.

for each work item (part, group, columns, chunk of channels):
    for each block of pixels in the part:
        pack either operand, if asked
        contract each tap, or all of them at once, or each piece
"""

from __future__ import annotations

import itertools
import math

from convplan.codegen.index import Index, assign, ceil_div, index, maximum, minimum, unravel
from convplan.codegen.program import IMAGES, Access, Contract, Guard, Loop, Map, Program, Range, block, whole
from convplan.layouts.layout import default_block
from convplan.problem.contraction import Axis
from convplan.solvers.common.filter_parts import FilterItem, Route
from convplan.solvers.common.walks import Walk, runs
from convplan.solvers.common.windows import Window, batch_window, pack_windows
from convplan.solvers.direct.correlate_operands import CorrelateFit, CorrelateKnobs, Operand

_FEW_PIECES = 9


class CorrelateLowering:
    def __init__(self, fit: CorrelateFit, knobs: CorrelateKnobs) -> None:
        self.fit, self.knobs, self.problem, self.channels = fit, knobs, fit.problem, fit.channels
        self.tile = fit.channels.tile(fit.atom, knobs.tile_height, knobs.tile_width)
        sizes = [IMAGES, *map(index, fit.sizes[1:])]
        counts = [ceil_div(size, each) for size, each in zip(sizes, knobs.block, strict=True)]
        steps = counts[0] * math.prod(count.constant for count in counts[1:])
        self.item = FilterItem(fit.channels, self.tile, knobs.columns, knobs.chunk, knobs.parts, steps)
        self.pixels = []
        for i, position in enumerate(unravel(self.item.step.variable, counts)):
            depth = fit.atom.depth if i == knobs.paired_axis else 1
            self.pixels.append(block(f"pixel {i}", ceil_div(sizes[i], depth), knobs.block[i] // depth, position))

    def program(self) -> Program:
        fit, knobs = self.fit, self.knobs
        unmoved = [Walk(Axis(size, size, 1)) for size in fit.sizes[1:]]
        wide_copy, wide = self._operand("wide_block", fit.wide, fit.walks, knobs.pack_wide)
        narrow_copy, narrow = self._operand("narrow_block", fit.narrow, unmoved, knobs.pack_narrow)
        a, b = (narrow, wide) if fit.wide.gives_lanes else (wide, narrow)
        route = self.item.route(fit.stores_in_place, from_zero=knobs.by_piece)
        sweep = self._by_piece(a, b, route) if knobs.by_piece else self._by_tap(a, b, route)
        return self.item.program("correlate", [*wide_copy, *narrow_copy, sweep], route)

    def _by_tap(self, a: Access, b: Access, route: Route) -> Loop:
        item, first = self.item, self.fit.first_row_axis(self.knobs)
        rows = [item.blocks, *item.taps[first:], item.inner]
        sums = [self.pixels[0], *map(self._clipped, range(len(self.problem.axes)))]
        contract = Contract(self.tile, rows, item.columns, sums, a, b, route.finished, route.unfinished, item.remaining)
        return Loop(item.taps[:first], [contract])

    def _by_piece(self, a: Access, b: Access, route: Route) -> Loop:
        """A few pieces each get code of their own, in which taps are constants. More share it, through tables."""
        item, pieces = self.item, [walk.pieces(True) for walk in self.fit.walks]
        few = math.prod(map(len, pieces)) <= _FEW_PIECES
        body = []
        for chosen in itertools.product(*([(piece,) for piece in each] if few else [each] for each in pieces)):
            axes = [runs(str(i), walk, chosen[i], self.pixels[i + 1]) for i, walk in enumerate(self.fit.walks)]
            taps = assign((tap.variable, axis.tap) for tap, axis in zip(item.taps, axes, strict=True))
            rows = [item.blocks, *(axis.taps for axis in axes), item.inner]
            sums = [self.pixels[0], *(axis.points for axis in axes)]
            store = route.finished.where(taps)
            contract = Contract(self.tile, rows, whole("one column", 1), sums, a.where(taps), b, store)
            body.append(Loop([axis.piece for axis in axes], [contract]))
        return Loop([item.columns], body)

    def _clipped(self, number: int) -> Range:
        """The pixels along one spatial axis that the current tap sums over."""
        axis, pixels, tap = self.problem.axes[number], self.pixels[number + 1], self.item.taps[number]
        if not self.fit.skips_padding(self.knobs, number):
            return pixels
        shift = tap.variable * axis.dilation - axis.pad
        start = maximum(pixels.start, -(shift // axis.stride))
        stop = minimum(pixels.start + pixels.count, -((shift - axis.wide) // axis.stride))
        return Range(pixels.variable, maximum(stop - start, 0), start)

    def _operand(self, name: str, operand: Operand, walks: list[Walk], packs: bool) -> tuple[list[Map], Access]:
        """The copy that packs it, if any, and how to read it."""
        channels, item, atom, view = self.channels, self.item, self.fit.atom, operand.view
        at = channels.along_at if operand.gives_lanes else channels.other_at
        windows = [batch_window(self.pixels[0])]
        for walk, pixels, taps in zip(walks, self.pixels[1:], item.taps, strict=True):
            tap = taps.variable if walk.axis.taps > 1 else index(0)
            windows.append(Window(walk, pixels, tap, walk.position(pixels.variable, tap)))
        if not packs:
            return [], at(view, item.place, *(window.position for window in windows))
        if atom.depth > 1:
            paired = self.knobs.paired_axis
            windows[paired] = windows[paired]._replace(group=whole("member", atom.depth))
        inner = whole("channel", channels.block if channels.across_groups else default_block(channels.block))
        place = item.place._replace(other=item.blocks.variable * channels.block + inner.variable)
        vector = [self.tile.vector, self.tile.lane]
        if operand.gives_lanes:
            spans, exists = ([item.columns], vector), []
        else:
            spans = ([item.columns, item.blocks, inner], vector) if channels.across_groups else ([item.blocks], [inner])
            exists = [Guard(place.other, channels.room_for_others(view))]

        def read(*position: Index) -> Access:
            return at(view, place, *position).guarded(*exists)

        element = atom.b if operand.gives_lanes else atom.a
        copy, access = pack_windows(name, element, read, windows, spans, self.problem.padding_mode)
        return [copy], access.where(assign([(inner.variable, item.inner.variable)]))
