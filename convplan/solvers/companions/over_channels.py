"""Sweeps for the layers that reduce over the channels of each pixel: softmax, and the layer and RMS norms.

A layer sweeps over a patch of pixels several times, and only the first sweep misses the cache. Each goes in order of
memory, a few blocks of channels at a time. Taking all blocks of one pixel together would be several times slower
wherever an image's size is a multiple of 64, because the blocks then share a cache set.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from convplan.codegen.ir.access import Access, Buffer, Range, Store, whole
from convplan.codegen.ir.index import index, ravel
from convplan.codegen.ir.recorder import Cell, Recorded, Recorder
from convplan.codegen.ir.sizes import bounds
from convplan.layouts.elements import Element
from convplan.solvers.companions.space import CHANNEL, Point, Region, Space, fixed
from convplan.solvers.companions.sums import RUN

_LEAST_PIXELS, _MOST_PIXELS = 32, 256  # the size of a patch, in steps
_STREAMS = 4  # blocks of channels that are walked side by side
_MOST_CHUNKS = 256  # the most chunks whose sums are added one after another
# What each operation starts from. Adding to -0.0 changes nothing, so the compiler drops the first addition.
_IDENTITY = {"add": -0.0, "greater": -math.inf}

Values: TypeAlias = Sequence[Recorded]
Terms: TypeAlias = Iterator[tuple[Point, Values]]  # at each point of a run


class ChannelRun(NamedTuple):
    """Some channels of one pixel or, if the lanes run along pixels, of one vector of pixels."""

    place: Point  # addresses the values that are the same in all channels
    points: Iterator[Point]


def patch_block(space: Space, vectors: int) -> list[int]:
    """The shape of a patch: all channels of some pixels, about this many vectors in all."""
    channels = space.steps[CHANNEL]
    least = 2 if _are_channels_innermost(space) else _LEAST_PIXELS
    pixels = min(max(vectors // channels, min(least, vectors)), _MOST_PIXELS)
    sizes = space.block_of(pixels, _other_axes(space))
    sizes[CHANNEL] = channels
    return sizes


def patches(code: Recorder, space: Space, region: Region, working: Element, has_scratch: bool) -> Iterator[Patch]:
    """The patches of `region`, which has all channels. Without scratch, as on a GPU, each pixel is a patch."""
    for part in [region] if has_scratch else space.split(code, region, _other_axes(space)):
        yield Patch(code, space, part, working)


class Patch:
    def __init__(self, code: Recorder, space: Space, region: Region, working: Element) -> None:
        self._code = code
        self._space = space
        self._region = region
        self._working = working
        self._axes = _other_axes(space)
        self._is_across_lanes = space.lane_axis == CHANNEL
        self._buffer_names = (f"patch_{number}" for number in itertools.count())
        # The steps along the channels that a run has. A sweep that writes keeps to one stream, because a load from
        # the next would wait for a streaming store at the same place in its page.
        steps = space.steps[CHANNEL]
        reading, writing = (RUN, RUN) if _are_channels_innermost(space) else (_STREAMS, 1)
        self._reading_steps = min(max(reading, steps // _MOST_CHUNKS), steps)
        self._writing_steps = min(writing, steps)

    def runs(self) -> Iterator[ChannelRun]:
        """The sweep that writes the results."""
        return self._sweep(self._writing_steps)

    def combined(
        self,
        count: int,
        terms: Callable[[ChannelRun], Terms],
        finish: Callable[[Point, Values], Values] = lambda place, totals: totals,
        operation: str = "add",
    ) -> Callable[[Point], Values]:
        """Reduce each of `count` terms over the channels in one sweep, and keep what `finish` makes of the totals.

        Returns a function that gives the kept values for a place in a later sweep.
        """
        code, space = self._code, self._space
        identity = code.constant(_IDENTITY[operation], self._working)
        so_far, finished = self._kept(in_lanes=True), self._kept(in_lanes=not self._is_across_lanes)

        def of_run(run: ChannelRun) -> Values:
            cells = [code.cell(identity) for _ in range(count)]
            for point, values in terms(run):
                exists = space.exists(point) if self._is_across_lanes else ()
                for cell, value in zip(cells, values, strict=True):
                    cell.value = cell.value.apply(operation, value.where(exists, _IDENTITY[operation]))
            return [cell.value for cell in cells]

        def end(place: Point, totals: Values) -> None:
            totals = [total.across(operation) if self._is_across_lanes else total for total in totals]
            finished.put(place, finish(place, totals))

        if self._reading_steps == space.steps[CHANNEL]:
            for run in self._sweep(self._reading_steps):
                end(run.place, of_run(run))
            return finished.get
        for place in self._places():
            so_far.put(place, [identity] * count)
        for run in self._sweep(self._reading_steps):
            pairs = zip(of_run(run), so_far.get(run.place), strict=True)
            so_far.put(run.place, [new.apply(operation, old) for new, old in pairs])
        for place in self._places():
            end(place, so_far.get(place))
        return finished.get

    def _sweep(self, steps: int) -> Iterator[ChannelRun]:
        for chunk in self._chunks(steps):
            region = [chunk if axis == CHANNEL else span for axis, span in enumerate(self._region)]
            for pixel in self._space.split(self._code, region, self._axes):
                yield ChannelRun(self._space.first(pixel), self._space.points(self._code, pixel, _STREAMS))

    def _chunks(self, size: int) -> Iterator[Range]:
        """The chunks of channels. The last is peeled from the loop, so that only it needs to mask its lanes."""
        steps, name = self._space.steps[CHANNEL], self._region[CHANNEL].variable
        before_last = (steps - 1) // size
        for chunk in self._code.loop(whole("chunk", before_last)):
            yield Range(name, index(size), chunk * size)
        yield Range(name, index(steps - before_last * size), index(before_last * size))

    def _places(self) -> Iterator[Point]:
        return self._space.points(self._code, fixed(self._region, {CHANNEL: index(0)}))

    def _kept(self, in_lanes: bool) -> _InRegisters | _InScratch:
        space, region = self._space, self._region
        if all(region[axis].count == 1 for axis in self._axes):
            return _InRegisters(self._code)
        sizes = [min(region[axis].count.high, bounds(space.steps[axis])[1]) for axis in self._axes]
        name, width = next(self._buffer_names), space.width if in_lanes else 1

        def slot(which: int, place: Point) -> Access:
            steps = [place[axis].given(space.lane, 0) // space.step(axis) - region[axis].start for axis in self._axes]
            buffer = Buffer(f"{name}_{which}", self._working, "private", math.prod(sizes) * width)
            return Access(buffer, ravel(steps, sizes) * width + (space.lane if in_lanes else 0))

        return _InScratch(self._code, slot)


class _InScratch:
    """Values for each pixel of a patch, kept in scratch."""

    def __init__(self, code: Recorder, slot: Callable[[int, Point], Access]) -> None:
        self._code = code
        self._slot = slot
        self._count = 0

    def put(self, place: Point, values: Values) -> None:
        self._count = len(values)
        for which, value in enumerate(values):
            self._code.write(Store(self._slot(which, place)), value)

    def get(self, place: Point) -> Values:
        slots = [self._slot(which, place) for which in range(self._count)]
        return [self._code.reload(slot, slot.buffer.element) for slot in slots]


class _InRegisters:
    """Values for a patch of one pixel, kept in registers."""

    def __init__(self, code: Recorder) -> None:
        self._code = code
        self._cells: list[Cell] = []

    def put(self, place: Point, values: Values) -> None:
        self._cells = self._cells or [self._code.cell(value) for value in values]
        for cell, value in zip(self._cells, values, strict=True):
            cell.value = value

    def get(self, place: Point) -> Values:
        return [cell.value for cell in self._cells]


def _are_channels_innermost(space: Space) -> bool:
    return all(space.steps[axis] == 1 for axis in space.order[space.order.index(CHANNEL) + 1 :])


def _other_axes(space: Space) -> list[int]:
    return [axis for axis in space.order if axis != CHANNEL]
