"""Pooling in a time that does not depend on the window, one axis after another.

An axis is cut into segments as long as the window. A window is then the end of one segment and the start of the next,
and two running totals give those for every window. Nothing is subtracted, so sums stay accurate.
A dilated axis is several interleaved ones. The gradient of a sum is a sum too, over the output's with zeros inserted.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

from convplan.codegen.ir.access import Access, Buffer, Guard, Store, whole
from convplan.codegen.ir.index import Index, ceil_div, index, ravel
from convplan.codegen.ir.program import Stage
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.ir.sizes import typical, varies
from convplan.codegen.ir.views import packed
from convplan.codegen.targets.cpu import CpuTarget
from convplan.problem.companions.pool import PoolDescriptor, Window, windows
from convplan.solvers.companions.base import CompanionKnobs, CompanionSolver
from convplan.solvers.companions.pool import counts_of_taps
from convplan.solvers.companions.space import CHANNEL, Point, Space, at_points
from convplan.solvers.companions.sums import chain_element
from convplan.solvers.companions.tensors import Tensors

_MOST_TAPS = 1 << 16  # each has a vector in a thread's scratch
_INSTRUCTIONS = 18  # for each vector that a stage reads, and the traffic that the stage adds

Reader: TypeAlias = Callable[[Recorder, Point], Recorded]
Writer: TypeAlias = Callable[[Recorder, Point, Recorded], None]


class _Slide(NamedTuple):
    """Along one axis: result `q` combines the places `q * stride - low + tap * dilation`."""

    sources: int
    spacing: int  # the places from one source to the next. Those between hold zeros
    results: int
    taps: int
    stride: int
    dilation: int
    low: int

    @classmethod
    def forward(cls, window: Window) -> _Slide:
        return cls(window.size, 1, window.outputs, window.taps, window.stride, window.dilation, window.low)

    @classmethod
    def backward(cls, window: Window) -> _Slide:
        low = window.reach - 1 - window.low
        return cls(window.outputs, window.stride, window.size, window.taps, 1, window.dilation, low)

    @property
    def segments(self) -> int:
        return ceil_div((self.results - 1) * self.stride + 1, self.taps * self.dilation) * self.dilation


class SlidingPool(CompanionSolver):
    name = "sliding_pool"
    descriptor_type = PoolDescriptor
    target_type = CpuTarget
    lane_choices = ("channels",)

    def declines(self) -> str | None:
        if "winners" in self.problem.views:
            return "it does not record which tap won"
        if any(varies(each.taps) or each.taps > _MOST_TAPS for each in windows(self.descriptor)):
            return f"a window has a Size, or has more than {_MOST_TAPS} taps along an axis"
        return None

    @property
    def slides(self) -> list[_Slide]:
        return list(map(_Slide.forward if self.is_forward else _Slide.backward, windows(self.descriptor)))

    @property
    def instructions(self) -> float:
        total, others = 0.0, 1.0  # the sources for each result, along the axes that come later
        for slide in self.slides:
            total += _INSTRUCTIONS * others * typical(slide.segments * slide.taps) / typical(slide.results)
            others *= typical(slide.sources) / typical(slide.results)
        return total

    def stages(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]:
        sizes = [*space.sizes[: CHANNEL + 1], *(slide.sources for slide in self.slides)]
        read: Reader = partial(self._read_source, tensors)
        stages = []
        for axis, slide in reversed(list(enumerate(self.slides, CHANNEL + 1))):
            sizes[axis] = slide.segments
            segments = replace(space, sizes=tuple(sizes))
            sizes[axis] = slide.results
            next_read, write = self._between(replace(space, sizes=tuple(sizes)), axis)
            if axis == CHANNEL + 1:
                write = partial(self._write_result, tensors)
            phase = at_points(segments, partial(self._segment, axis, slide, read, write))
            stages.append(segments.stage("slide", segments.block_of(knobs.item_vectors // slide.taps), phase))
            read = next_read
        return stages

    def _segment(self, axis: int, slide: _Slide, read: Reader, write: Writer, code: Recorder, point: Point) -> None:
        """Record the windows that start in one segment."""
        is_max = self.descriptor.kind == "max"
        element = self.problem.working if is_max else chain_element(self.problem.working, slide.taps)
        nothing, operation = code.constant(self._nothing, element), "max" if is_max else "add"
        step, (segment, remainder) = whole("step", slide.taps), divmod(point[axis], slide.dilation)
        ends = packed(f"ends {axis}", element, "private", [step, whole("lane", code.lane.high + 1)])

        def along(position: Index) -> Point:
            return [*point[:axis], position, *point[axis + 1 :]]

        def place_of(tap: Index) -> Index:
            return (segment * slide.taps + tap) * slide.dilation + remainder

        def term(tap: Index) -> Recorded:
            source, phase = divmod(place_of(tap) - slide.low, slide.spacing)
            return read(code, along(source)).where([Guard(phase, 1)]).to(element)

        total = code.cell(nothing)
        for number in code.loop(step, unroll=0):
            tap = slide.taps - 1 - number
            total.value = total.value.apply(operation, term(tap))
            code.write(Store(ends.given(step.variable, tap)), total.value)
        total = code.cell(nothing)
        for tap in code.loop(step, unroll=0):
            result, phase = divmod(place_of(tap), slide.stride)
            for is_wanted in code.cases([Guard(phase, 1), Guard(result, slide.results)]):
                if is_wanted:
                    found = code.reload(ends, element).apply(operation, total.value)
                    write(code, along(result), found.to(self.problem.working))
            total.value = total.value.apply(operation, term(slide.taps + tap))

    @property
    def _nothing(self) -> float:
        """The value of padding."""
        return -math.inf if self.descriptor.kind == "max" else 0

    def _read_source(self, tensors: Tensors, code: Recorder, point: Point) -> Recorded:
        if not self.is_forward:
            return self._shared_out(code, point, tensors.read_again(code, "grad_output", point))
        value = tensors.read_again(code, "input", point)
        return value.where(tensors.place("input", point).guards, self._nothing) if self._nothing else value

    def _write_result(self, tensors: Tensors, code: Recorder, point: Point, value: Recorded) -> None:
        if self.is_forward:
            tensors.write(code, "output", point, self._shared_out(code, point, value))
        else:
            tensors.write(code, "grad_input", point, value)

    def _shared_out(self, code: Recorder, output: Point, value: Recorded) -> Recorded:
        if self.descriptor.kind != "average":
            return value
        return value / reduce(operator.mul, counts_of_taps(code, self.descriptor, output[CHANNEL + 1 :], value.element))

    def _between(self, space: Space, axis: int) -> tuple[Reader, Writer]:
        """How the next stage reads what the stage of `axis` leaves, and how that writes it."""
        buffer = Buffer(f"pooled {axis}", self.problem.working, "shared", math.prod(space.steps) * space.width)

        def place(point: Point) -> Access:
            image, channel, *pixels = point
            block = channel.given(space.lane, 0) // space.width
            offset = ravel([image, block, *pixels], space.steps) * space.width + space.lane
            return Access(buffer, index(offset)).guarded(Guard(point[axis - 1], space.sizes[axis - 1]))

        def read(code: Recorder, point: Point) -> Recorded:
            value = code.load(place(point), buffer.element)
            return value.where(place(point).guards, self._nothing) if self._nothing else value

        return read, lambda code, point, value: code.write(Store(place(point)), value)
