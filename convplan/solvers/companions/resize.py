"""Resizing, as a weighted sum along each axis in turn. bwd gathers too, so no two work items write the same place.

Where an output lies in the input is worked out in floating point as PyTorch does it, rounding included.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convplan.codegen.index import Index, minimum, variable
from convplan.codegen.program import Range, Stage, whole
from convplan.codegen.recorder import Recorder, Traced
from convplan.layouts.elements import FLOAT32, FLOAT64, Element
from convplan.problem.companions.resize import ResizeDescriptor
from convplan.solvers.companions.base import CompanionKnobs, CompanionSolver
from convplan.solvers.companions.space import Point, Region, Space
from convplan.solvers.companions.tensors import Tensors

_LONGEST_IN_FLOAT32 = 2**20  # beyond it, float32 would misplace an output by a good part of an element


class _Term(NamedTuple):
    position: Index
    weight: Traced | None = None  # None for one


class ResizeSolver(CompanionSolver):
    name = "resize"
    descriptor_type = ResizeDescriptor
    lane_choices = ("channels",)  # so that all lanes share their weights

    def stages(self, space: Space, tensors: Tensors, knobs: CompanionKnobs) -> list[Stage]:
        desc, working = self.descriptor, self.problem.working
        source, result = ("input", "output") if self.is_forward else ("grad_output", "grad_input")
        is_copy = self.is_forward and desc.kind == "nearest" and not tensors.is_quantised

        def read(code: Recorder, point: Point) -> Traced:
            if is_copy:
                return code.load(tensors.place(source, point, inside=True), tensors.element(source))
            return tensors.read(code, source, point, inside=True)

        def weighted_sum(code: Recorder, axes: Sequence[_Axis], point: Point, chosen: Point) -> Traced:
            """`chosen` has the indices of the source along the axes that are done."""
            if not axes:
                return read(code, chosen)
            terms = (axes[0].inputs if self.is_forward else axes[0].outputs)(code, point[len(chosen)])
            if self.is_forward and axes[0].is_nearest:
                return weighted_sum(code, axes[1:], point, [*chosen, next(terms).position])
            total = code.cell(code.constant(-0.0 if self.is_forward else 0, working))
            for position, weight in terms:
                value = weighted_sum(code, axes[1:], point, [*chosen, position])
                total.value = value.fma(weight.to(working), total.value) if weight else total.value + value
            return total.value

        def each_point(code: Recorder, region: Region) -> None:
            sizes = zip(desc.input_shape[2:], desc.output_size, strict=True)
            axes = [_Axis(number, *pair, desc, working) for number, pair in enumerate(sizes)]
            for point in space.points(code, region):
                tensors.write(code, result, point, weighted_sum(code, axes, point, point[:2]))

        return [space.stage("resize", self.block(space, knobs), each_point)]


class _Axis:
    """Output `q` lies at `(q + shift) * scale - shift` in the input."""

    def __init__(self, number: int, size: int, outputs: int, desc: ResizeDescriptor, working: Element) -> None:
        self._number = number
        self._size = size
        self._outputs = outputs
        self.is_nearest = desc.kind == "nearest" or size == outputs
        ratio, rest = divmod(outputs, size)
        # A power of two makes the floating point exact, so integers can take its place.
        self._copies = ratio if self.is_nearest and not rest and ratio & (ratio - 1) == 0 else None
        self._element = FLOAT32 if self.is_nearest else working
        if max(size, outputs) > _LONGEST_IN_FLOAT32:
            self._element = FLOAT64
        self._shift = 0.0 if self.is_nearest or desc.align_corners else 0.5
        ends = int(desc.align_corners)
        real = np.dtype(self._element.name).type
        self._scale = float(real(size - ends) / real(outputs - ends)) if outputs > ends else 0.0

    def inputs(self, code: Recorder, output: Index) -> Iterator[_Term]:
        """Those that `output` reads."""
        if self._copies:
            yield _Term(output // self._copies)
            return
        place = self._place(code.position(output, self._element))
        below = code.locate(place, self._size)
        if self.is_nearest:
            yield _Term(below)
            return
        beyond = place - code.position(below, self._element)
        yield _Term(below, beyond.like(1) - beyond)
        yield _Term(minimum(below + 1, self._size - 1), beyond)

    def outputs(self, code: Recorder, position: Index) -> Iterator[_Term]:
        """Those that read the input at `position`."""
        name = f"reader {self._number}"
        if self._copies:
            for copy in code.loop(whole(name, self._copies), unroll=2):
                yield _Term(position * self._copies + copy)
            return
        here = code.position(position, self._element)
        first = self._first_reaching(code, here if self.is_nearest else here - 1)
        stop = self._first_reaching(code, here + 1)
        for output in code.loop(Range(variable(name, self._outputs), stop - first, first)):
            if self.is_nearest:
                yield _Term(output)
            else:
                distance = self._place(code.position(output, self._element)) - here
                yield _Term(output, distance.like(1) - distance.apply("abs"))

    def _place(self, output: Traced) -> Traced:
        return self._unclamped(output).apply("clamp", numbers=(0, self._size - 1))

    def _unclamped(self, output: Traced) -> Traced:
        return (output + self._shift).fma(self._scale, -self._shift) if self._shift else output * self._scale

    def _first_reaching(self, code: Recorder, position: Traced) -> Index:
        """The first output that lies at `position` or beyond. If none does, the number of outputs."""
        first = position.like(self._outputs)
        if self._scale:
            # The inverse rounds too, but its nearest whole number is the answer or one short of it.
            near = (position + self._shift).fma(1 / self._scale, -self._shift).apply("rint")
            found = (self._unclamped(near) < position).select(near + 1, near)
            first = (position < self._size).select(found.apply("clamp", numbers=(0, self._outputs)), first)
        return code.locate((position.like(0) < position).select(first, 0), self._outputs + 1)
