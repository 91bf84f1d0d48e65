"""Pooling in a time that does not depend on the window, one axis after another.

An axis is cut into segments as long as the window. A window is then the end of one segment and the start of the next,
and two running totals give those for every window. Nothing is subtracted, so sums stay accurate.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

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


class SlidingPool(CompanionSolver):
    name = "sliding_pool"
    descriptor_type = PoolDescriptor
    target_type = CpuTarget
    lane_choices = ("channels",)

    def declines(self) -> str | None:
        if not self.is_forward or "winners" in self.problem.views:
            return "it computes only fwd, and does not record which tap won"
        if any(varies(each.taps) or each.taps > _MOST_TAPS or each.dilation > 1 for each in windows(self.descriptor)):
            return f"a window is dilated, has a Size, or has more than {_MOST_TAPS} taps along an axis"
        return None

    @property
    def instructions(self) -> float:
        total, inputs_per_output = 0.0, 1.0
        for window in windows(self.descriptor):
            inputs_per_output *= typical(_segments(window) * window.taps) / typical(window.outputs)
            total += _INSTRUCTIONS * inputs_per_output
        return total

    def stages(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]:
        each_axis = windows(self.descriptor)
        sizes = [*space.sizes[: CHANNEL + 1], *(window.size for window in each_axis)]
        read: Reader = partial(self._read_input, tensors)
        stages = []
        for axis, window in reversed(list(enumerate(each_axis, CHANNEL + 1))):
            sizes[axis] = _segments(window)
            segments = replace(space, sizes=tuple(sizes))
            sizes[axis] = window.outputs
            next_read, write = self._between(replace(space, sizes=tuple(sizes)), axis)
            if axis == CHANNEL + 1:
                write = partial(self._write_output, tensors)
            phase = at_points(segments, partial(self._segment, axis, window, read, write))
            stages.append(segments.stage("slide", segments.block_of(knobs.item_vectors // window.taps), phase))
            read = next_read
        return stages

    def _segment(self, axis: int, window: Window, read: Reader, write: Writer, code: Recorder, point: Point) -> None:
        """Record the windows that start in one segment."""
        is_max = self.descriptor.kind == "max"
        element = self.problem.working if is_max else chain_element(self.problem.working, window.taps)
        nothing, operation = code.constant(self._nothing, element), "max" if is_max else "add"
        step, start = whole("step", window.taps), point[axis] * window.taps
        ends = packed(f"ends {axis}", element, "private", [step, whole("lane", code.lane.high + 1)])

        def along(position: Index) -> Point:
            return [*point[:axis], position, *point[axis + 1 :]]

        total = code.cell(nothing)
        for number in code.loop(step, unroll=0):
            tap = window.taps - 1 - number
            total.value = total.value.apply(operation, read(code, along(start + tap - window.low)).to(element))
            code.write(Store(ends.given(step.variable, tap)), total.value)
        total = code.cell(nothing)
        for tap in code.loop(step, unroll=0):
            output, phase = divmod(start + tap, window.stride)
            for is_wanted in code.cases([Guard(phase, 1), Guard(output, window.outputs)]):
                if is_wanted:
                    found = code.reload(ends, element).apply(operation, total.value)
                    write(code, along(output), found.to(self.problem.working))
            following = along(start + window.taps + tap - window.low)
            total.value = total.value.apply(operation, read(code, following).to(element))

    @property
    def _nothing(self) -> float:
        """The value of padding."""
        return -math.inf if self.descriptor.kind == "max" else 0

    def _read_input(self, tensors: Tensors, code: Recorder, point: Point) -> Recorded:
        value = tensors.read_again(code, "input", point)
        return value.where(tensors.place("input", point).guards, self._nothing) if self._nothing else value

    def _write_output(self, tensors: Tensors, code: Recorder, point: Point, value: Recorded) -> None:
        if self.descriptor.kind == "average":
            value /= reduce(operator.mul, counts_of_taps(code, self.descriptor, point[CHANNEL + 1 :], value.element))
        tensors.write(code, "output", point, value)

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


def _segments(window: Window) -> int:
    return ceil_div((window.outputs - 1) * window.stride + 1, window.taps)
