"""Pooling. Each result gathers what it needs, in bwd too, so no two work items write the same place.

A test at each point sends those far from the borders to code that checks no bounds.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from convplan.codegen.ir.access import Guard, Range, whole
from convplan.codegen.ir.index import Index, Int, ceil_div, index, maximum, minimum, ravel
from convplan.codegen.ir.program import Stage
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.ir.sizes import bounds, smaller, varies
from convplan.layouts.elements import INT16, INT32, Element
from convplan.problem.companions.pool import PoolDescriptor, Window, windows
from convplan.solvers.companions.base import CompanionKnobs, CompanionSolver
from convplan.solvers.companions.space import Point, Region, Space
from convplan.solvers.companions.sums import chain_element
from convplan.solvers.companions.tensors import Tensors

_UNROLLED_TAPS = 32


class PoolSolver(CompanionSolver):
    name = "pool"
    descriptor_type = PoolDescriptor

    @property
    def instructions(self) -> float:
        spans = _taps(windows(self.descriptor)) if self.is_forward else _readers(windows(self.descriptor))
        return 8 + 3 * math.prod(span.count.constant for span in spans)

    def stages(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]:
        def each_point(code: Recorder, region: Region) -> None:
            pooling = _PoolRecorder(code, space, tensors, self.descriptor)
            for point in space.points(code, region):
                (pooling.forward if self.is_forward else pooling.backward)(point)

        return [space.stage("pool", self.block(space, knobs), each_point)]


class _ReadingOutput(NamedTuple):
    """An output whose window may hold a given input, along one axis."""

    output: Index
    tap: Index
    guards: tuple[Guard, ...]  # these hold if the window does contain the input


class _PoolRecorder:
    def __init__(self, code: Recorder, space: Space, tensors: Tensors, descriptor: PoolDescriptor) -> None:
        self.code = code
        self.space = space
        self.tensors = tensors
        self.descriptor = descriptor
        self.windows = windows(descriptor)
        self.working = tensors.problem.working

    def forward(self, point: Point) -> None:
        starts = [output * window.stride - window.low for output, window in zip(point[2:], self.windows, strict=True)]
        fits = [Guard(start, each.size - each.reach + 1) for start, each in zip(starts, self.windows, strict=True)]
        for row in self._new_rows():
            self.tensors.fetch_ahead(self.code, "input", self._source(point, starts, [*row, index(0)]))
        for inside in self._cases(fits):
            if self.descriptor.kind == "max":
                self._maximum(point, starts, inside)
            else:
                self._sum(point, starts, inside)

    def backward(self, point: Point) -> None:
        code, tensors = self.code, self.tensors
        is_average = self.descriptor.kind == "average"
        plain = []  # guards: every output that may read this point exists and, for an average, has the usual divisor
        for position, window in zip(point[2:], self.windows, strict=True):
            first, stop = self._full_windows(window) if is_average else (0, window.outputs)
            for turn in (0, _reader_count(window) - 1):
                plain.append(Guard(_reader(window, position, index(turn)).output - first, stop - first))
        last_readers = [_reader(*each, index(0)).output for each in zip(self.windows, point[2:], strict=True)]
        tensors.fetch_ahead(code, "grad_output", [*point[:2], *last_readers])
        adding = chain_element(self.working, math.prod(map(_reader_count, self.windows)))
        for inside in self._cases(plain):
            total = code.cell(code.constant(0, adding))
            for turns in self._nest(_readers(self.windows)):
                readers = [_reader(*each) for each in zip(self.windows, point[2:], turns, strict=True)]
                guards = [guard for reader in readers for guard in reader.guards]
                per_lane = [guard for guard in guards if guard.position.uses(self.space.lane)]
                for holds in code.cases([guard for guard in guards if guard not in per_lane]):
                    if holds:
                        total.value += self._share_of(point, readers, per_lane, inside).to(adding)
            share = code.constant(1, adding) / code.position(math.prod(self.descriptor.kernel), adding)
            tensors.write(code, "grad_input", point, total.value * share if is_average and inside else total.value)

    def _share_of(
        self, point: Point, readers: Sequence[_ReadingOutput], guards: Sequence[Guard], inside: bool
    ) -> Recorded:
        """The part of one output's gradient that goes to `point`. Far from the borders, an average divides later."""
        code, outputs = self.code, [reader.output for reader in readers]
        place = self.tensors.place("grad_output", [*point[:2], *outputs], inside)
        gradient = code.load(place.guarded(*guards), self.working)
        if self.descriptor.kind == "max":
            winner = code.load(self.tensors.place("winners", [*point[:2], *outputs], inside), INT32)
            return winner.eq(self._number([reader.tap for reader in readers])).select(gradient, 0)
        if inside or self.descriptor.kind == "sum":
            return gradient
        return gradient * reduce(operator.mul, (gradient.like(1) / count for count in self._counts(outputs)))

    def _maximum(self, point: Point, starts: Sequence[Index], inside: bool) -> None:
        """Record max pooling. As in PyTorch, the first of equal values wins, and the last of several NaNs."""
        code, tensors = self.code, self.tensors
        has_floats = tensors.element("input").is_float or tensors.element("output").is_float
        in_integers = not has_floats and not tensors.is_quantised
        element, least = (INT16, -256) if in_integers else (self.working, -math.inf)
        best = code.cell(code.constant(least, element))
        first_taps = [_taps_before(0, start, each) for start, each in zip(starts, self.windows, strict=True)]
        winner = code.cell(self._number([0] * len(starts) if inside else first_taps))
        for taps in self._nest(_taps(self.windows)):
            source = self._source(point, starts, taps)
            place = tensors.place("input", source, inside)
            value = code.load(place, element) if in_integers else tensors.read_again(code, "input", source, inside)
            if not inside:
                value = value.where(place.guards, least)
            so_far = best.value
            wins = so_far < value if in_integers else (so_far < value) | value.is_nan()
            best.value = wins.select(value, so_far)
            winner.value = wins.select(self._number(taps), winner.value)
        tensors.write(code, "output", point, best.value)
        if "winners" in tensors:
            tensors.write(code, "winners", point, winner.value)

    def _sum(self, point: Point, starts: Sequence[Index], inside: bool) -> None:
        """Record a sum or an average. It adds a row at a time, which keeps a large window accurate."""
        code = self.code
        *rows, columns = _taps(self.windows)
        *outer_taps, row_taps = self.descriptor.kernel
        adding = chain_element(self.working, max(bounds(math.prod(outer_taps))[1], bounds(row_taps)[1]))
        total = code.cell(code.constant(0, adding))
        for row in code.nest(rows, self._unroll(_taps(self.windows))):
            of_row = code.cell(code.constant(-0.0, adding))
            for column in code.loop(columns, _UNROLLED_TAPS // 4):
                source = self._source(point, starts, [*row, column])
                of_row.value += self.tensors.read_again(code, "input", source, inside).to(adding)
            total.value += of_row.value
        result = total.value.to(self.working)
        if self.descriptor.kind == "average":
            all_taps = code.position(math.prod(self.descriptor.kernel), self.working)
            result /= all_taps if inside else reduce(operator.mul, self._counts(point[2:]))
        self.tensors.write(code, "output", point, result)

    def _new_rows(self) -> Iterator[list[Index]]:
        """The taps, along all axes but the last, that the window before has not read."""
        spans = []
        for span, window in zip(_taps(self.windows)[:-1], self.windows, strict=False):
            count = minimum(window.stride, span.count)
            spans.append(Range(span.variable, count, span.start + span.count - count))
        return self._nest(spans)

    def _source(self, point: Point, starts: Sequence[Index], taps: Sequence[Index]) -> Point:
        axes = zip(starts, taps, self.windows, strict=True)
        return [*point[:2], *(start + tap * window.dilation for start, tap, window in axes)]

    def _counts(self, outputs: Sequence[Index]) -> Iterator[Recorded]:
        return counts_of_taps(self.code, self.descriptor, outputs, self.working)

    def _full_windows(self, window: Window) -> tuple[int, int]:
        """The (start, stop) of the outputs whose taps all count."""
        first, stop = _counted(self.descriptor, window)
        last = (stop + window.low - window.reach) // window.stride
        return ceil_div(first + window.low, window.stride), smaller(last + 1, window.outputs)

    def _number(self, taps: Sequence[Int]) -> Recorded:
        return self.code.position(ravel(taps, self.descriptor.kernel), INT32)

    def _cases(self, guards: Sequence[Guard]) -> Iterator[bool]:
        if any(index(guard.size).high <= 0 for guard in guards):  # no point is far from the borders
            return iter([False])
        return self.code.cases(self.space.in_all_lanes(guards))

    def _nest(self, spans: Sequence[Range]) -> Iterator[list[Index]]:
        return self.code.nest(spans, self._unroll(spans))

    def _unroll(self, spans: Sequence[Range]) -> int:
        return _UNROLLED_TAPS if math.prod(span.count.high for span in spans) <= _UNROLLED_TAPS else 1


def counts_of_taps(
    code: Recorder, descriptor: PoolDescriptor, outputs: Sequence[Index], element: Element
) -> Iterator[Recorded]:
    """The number of taps that count along each axis. It is at least one, so a window of only padding gives zero."""
    for output, window in zip(outputs, windows(descriptor), strict=True):
        first, stop = _counted(descriptor, window)
        start = output * window.stride - window.low
        count = _taps_before(stop, start, window) - _taps_before(first, start, window)
        yield code.position(maximum(count, 1), element)


def _counted(descriptor: PoolDescriptor, window: Window) -> tuple[int, int]:
    """The (start, stop) of the positions that count towards an average."""
    return (-window.low, window.size + window.high) if descriptor.count_padding else (0, window.size)


def _taps(each_axis: Sequence[Window]) -> list[Range]:
    """The taps that meet the input in some window. Models pool a whole image with a kernel far larger than it."""
    spans = []
    for axis, window in enumerate(each_axis):
        if varies(window.size):
            spans.append(whole(f"tap {axis}", window.taps))
            continue
        stop = min(ceil_div(window.size + window.low, window.dilation), window.taps)
        first = min(max(ceil_div(window.low - (window.outputs - 1) * window.stride, window.dilation), 0), stop - 1)
        spans.append(whole(f"tap {axis}", window.taps)._replace(count=index(stop - first), start=index(first)))
    return spans


def _taps_before(limit: int, start: Index, window: Window) -> Index:
    """How many taps of the window that begins at `start` lie below `limit`."""
    return minimum(ceil_div(maximum(limit - start, 0), window.dilation), window.taps)


def _readers(each_axis: Sequence[Window]) -> list[Range]:
    return [whole(f"reader {axis}", _reader_count(window)) for axis, window in enumerate(each_axis)]


def _reader_count(window: Window) -> int:
    """The length of the shortest list that holds an input's readers: the outputs near it, all outputs, or the taps."""
    counts = ceil_div(window.reach, window.stride), window.outputs, window.taps
    return min(count for count in counts if not varies(count))


def _reader(window: Window, position: Index, turn: Index) -> _ReadingOutput:
    padded, count = position + window.low, _reader_count(window)
    if count == ceil_div(window.reach, window.stride):
        last, phase = divmod(padded, window.stride)
        output, distance = last - turn, phase + turn * window.stride
    elif count == window.outputs:
        output, distance = turn, padded - turn * window.stride
    else:
        output, phase = divmod(padded - turn * window.dilation, window.stride)
        return _ReadingOutput(output, turn, (Guard(phase, 1),))
    tap, between_taps = divmod(distance, window.dilation)
    return _ReadingOutput(output, tap, (Guard(tap, window.taps), Guard(between_taps, 1)))
