"""The loop nest of the correlate solver.

for each work item (part, group, columns, chunk of channels):
    for each block of pixels in the part:
        pack either operand, if asked
        contract each tap, or all of them at once, or each piece
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from convplan.codegen.ir.access import ONCE, Access, Range, whole
from convplan.codegen.ir.index import Index, assign, index, maximum, minimum
from convplan.codegen.ir.program import Program
from convplan.codegen.ir.statements import Contract, Fetch, Loop, Map, Scaling, Statement
from convplan.layouts.layout import default_block
from convplan.layouts.memo import cached_property
from convplan.problem.contraction import Axis
from convplan.solvers.common.fetching import lines_of, shared_by
from convplan.solvers.common.filter_parts import FilterItem, PixelBlocks, Route
from convplan.solvers.common.walks import Walk, runs
from convplan.solvers.common.windows import BlockWindow, batch_window, pack_windows
from convplan.solvers.direct.correlate_operands import ActivationOperand, CorrelateKnobs, CorrelateOperands

_FEW_PIECES = 9


class CorrelateLowering:
    def __init__(self, operands: CorrelateOperands, knobs: CorrelateKnobs) -> None:
        self.operands = operands
        self.knobs = knobs
        self.problem = operands.problem
        self.channels = operands.channels
        self.tile = operands.channels.tile(operands.atom, knobs.tile_height, knobs.tile_width)
        blocks = PixelBlocks(self.problem, knobs.block)
        self.item = FilterItem(operands.channels, self.tile, knobs.columns, knobs.chunk, knobs.parts, blocks.count)
        self.pixels = blocks.at(self.item.step.variable, knobs.paired_axis, operands.atom.depth)

    @cached_property
    def scaling(self) -> Scaling | None:
        return None

    def program(self) -> Program:
        copies, a, b = self.read_operands()
        route = self.item.route(self.operands.stores_in_place, from_zero=self.knobs.by_piece)
        return self.item.program("correlate", [*copies, self.sweep(a, b, route)], route)

    def read_operands(self) -> tuple[list[Statement], Access, Access]:
        """Returns the copies that pack the operands, if any, and the accesses for the tile's rows and for its lanes."""
        operands, knobs = self.operands, self.knobs
        unmoved = [Walk(Axis.pointwise(axis.narrow)) for axis in self.problem.axes]
        wide_copy, wide = self._operand("wide_block", operands.wide, operands.walks, knobs.pack_wide)
        narrow_copy, narrow = self._operand("narrow_block", operands.narrow, unmoved, knobs.pack_narrow)
        a, b = (narrow, wide) if operands.wide.gives_lanes else (wide, narrow)
        return [*wide_copy, *narrow_copy], a, b

    def sweep(self, a: Access, b: Access, route: Route) -> Loop:
        """The contractions of one block of pixels."""
        return self._by_piece(a, b, route) if self.knobs.by_piece else self._by_tap(a, b, route)

    def _by_tap(self, a: Access, b: Access, route: Route) -> Loop:
        """Loop over the taps that are not rows of a tile. Each sums over the pixels that it meets."""
        item = self.item
        first = self.operands.first_row_axis(self.knobs)
        rows = [item.blocks, *item.taps[first:], item.inner]
        sums = [self.pixels[0], *(self._clipped(number) for number in range(len(self.problem.axes)))]
        contract = Contract(self.tile, rows, item.columns, sums, a, b, route.finished, route.unfinished, item.remaining)
        fetches = [shared_by(item.taps[:first], fetch) for fetch in self.fetches()]
        return Loop(item.taps[:first], [replace(contract, meanwhile=fetches, scaling=self.scaling)])

    def fetches(self) -> list[Fetch]:
        """The prefetches of the next block of pixels."""
        item, channels = self.item, self.channels
        found = []
        for operand in (self.operands.wide, self.operands.narrow):
            if not self.operands.is_fetched_ahead(operand, self.knobs):
                continue
            strides = [axis.stride if operand.view is self.problem.wide else 1 for axis in self.problem.axes]
            pixels, positions = [self.pixels[0]], [self.pixels[0].variable]
            for span, stride, axis in zip(self.pixels[1:], strides, self.problem.axes, strict=True):
                read = min(stride, axis.taps)  # the pixels that are read in each stride
                pixels.append(Range(span.variable, span.count * read, span.start * read) if read == stride else span)
                positions.append(span.variable if read == stride else span.variable * stride)
            if operand.gives_lanes:
                access = channels.along_at(operand.view, item.place, *positions)
                spans = [item.columns, self.tile.vector, self.tile.lane]
            else:
                access = channels.other_at(operand.view, item.place, *positions)
                spans = [item.blocks, item.inner]
            found.append(lines_of(access, [*spans, *pixels]).after([item.step]))
        return found

    def _by_piece(self, a: Access, b: Access, route: Route) -> Loop:
        """Loop over the pieces. Each sums over its own pixels, with all its taps as rows."""
        item = self.item
        pieces = [walk.pieces(True) for walk in self.operands.walks]
        contractions = [pieces]  # the pieces along each axis that one contraction loops over, through tables
        if math.prod(len(each) for each in pieces) <= _FEW_PIECES:  # each gets its own code, with constant taps
            contractions = []
            for combination in itertools.product(*pieces):
                contractions.append([(piece,) for piece in combination])
        body = []
        for chosen in contractions:
            axes = [runs(str(i), walk, chosen[i], self.pixels[i + 1]) for i, walk in enumerate(self.operands.walks)]
            taps = assign((tap.variable, axis.tap) for tap, axis in zip(item.taps, axes, strict=True))
            rows = [item.blocks, *(axis.taps for axis in axes), item.inner]
            sums = [self.pixels[0], *(axis.points for axis in axes)]
            store = route.finished.where(taps)
            contract = Contract(self.tile, rows, ONCE, sums, a.where(taps), b, store)
            body.append(Loop([axis.piece for axis in axes], [contract]))
        return Loop([item.columns], body)

    def _clipped(self, number: int) -> Range:
        """The pixels along one spatial axis that the current tap sums over."""
        axis = self.problem.axes[number]
        pixels = self.pixels[number + 1]
        tap = self.item.taps[number]
        if not self.operands.skips_padding(self.knobs, number):
            return pixels
        shift = tap.variable * axis.dilation - axis.pad
        start = maximum(pixels.start, -(shift // axis.stride))
        stop = minimum(pixels.start + pixels.count, -((shift - axis.wide) // axis.stride))
        return Range(pixels.variable, maximum(stop - start, 0), start)

    def _operand(
        self, name: str, operand: ActivationOperand, walks: list[Walk], packs: bool
    ) -> tuple[list[Statement], Access]:
        """The copy that packs an operand, if any, and how to read the operand."""
        if packs:
            copy, access = self._packed(name, operand, walks)
            return [copy], access
        at = self.channels.along_at if operand.gives_lanes else self.channels.other_at
        return [], at(operand.view, self.item.place, *(window.position for window in self._windows(walks)))

    def _windows(self, walks: list[Walk]) -> list[BlockWindow]:
        windows = [batch_window(self.pixels[0])]
        for walk, pixels, taps in zip(walks, self.pixels[1:], self.item.taps, strict=True):
            tap = taps.variable if walk.axis.taps > 1 else index(0)
            windows.append(BlockWindow(walk, pixels, tap, walk.position(pixels.variable, tap)))
        return windows

    def _packed(self, name: str, operand: ActivationOperand, walks: list[Walk]) -> tuple[Map, Access]:
        channels, item, atom = self.channels, self.item, self.operands.atom
        view, windows = operand.view, self._windows(walks)
        at = channels.along_at if operand.gives_lanes else channels.other_at
        if atom.depth > 1:
            paired = self.knobs.paired_axis
            windows[paired] = windows[paired]._replace(group=whole("member", atom.depth))
        inner = whole("channel", channels.block if channels.across_groups else default_block(channels.block))
        place = item.place._replace(other=item.blocks.variable * channels.block + inner.variable)
        vector = [self.tile.vector, self.tile.lane]
        if operand.gives_lanes:
            spans = [item.columns], vector
        elif channels.across_groups:
            spans = [item.columns, item.blocks, inner], vector
        else:
            spans = [item.blocks], [inner]

        def read(*position: Index) -> Access:
            access = at(view, place, *position)
            return access if operand.gives_lanes else access.guarded(channels.other_is_stored(view, place))

        element = atom.b if operand.gives_lanes else atom.a
        copy, access = pack_windows(name, element, read, windows, spans, self.problem.padding_mode)
        return copy, access.where(assign([(inner.variable, item.inner.variable)]))
