"""Which elements each result of a resize reads along one axis, and with what weights.

Output `q` lies at `(q + shift) * scale - shift` in the input. That is worked out in floating point as PyTorch does it,
rounding included, once in each run, into a table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from convplan.codegen.ir.access import Access, Buffer, Store, whole
from convplan.codegen.ir.index import Index, Int, minimum
from convplan.codegen.ir.program import Stage
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.ir.sizes import is_sure, larger, smaller, varies, whole_ratio
from convplan.codegen.ir.views import View
from convplan.layouts.elements import FLOAT32, FLOAT64, Element
from convplan.problem.companions.resize import (
    LONGEST_IN_FLOAT32,
    ExactResize,
    ResizeDescriptor,
    TabledResize,
    copies_along,
)
from convplan.solvers.companions.space import Space, at_points

_FIRST, _COUNT = range(2)  # a table's entries: the first element that a result reads, and how many


class WeightedSource(NamedTuple):
    position: Index
    weight: Recorded | None = None  # None stands for a weight of one


class GivenAxis:
    """The axis of a `TabledResize`, whose table is bound. It has only a forward pass."""

    has_table = False  # the caller binds the table, so no stage fills one

    def __init__(self, desc: TabledResize, views: Mapping[str, View], working: Element) -> None:
        self._inputs, self._views, self._working = desc.input_shape[2 + desc.axis], views, working
        self.is_nearest = not desc.terms
        self.most_terms = max(desc.terms, 1)

    def terms(self, code: Recorder, result: Index) -> Iterator[WeightedSource]:
        for term in code.loop(whole("given term", self.most_terms), unroll=2):
            entry = result * self.most_terms + term
            position = code.locate(code.load(Access(self._views["positions"].buffer, entry), FLOAT64), self._inputs)
            weight = None if self.is_nearest else code.load(Access(self._views["weights"].buffer, entry), self._working)
            yield WeightedSource(position, weight)


class ExactAxis:
    """An axis of an `ExactResize`. It has only a forward pass."""

    has_table = is_nearest = True
    most_terms = 1

    def __init__(self, desc: ExactResize, number: int) -> None:
        self._inputs, self._outputs = desc.input_shape[2 + number], desc.output_size[number]
        self._line = desc.lines[number]
        self._table = Buffer(f"bounds{number}", FLOAT64, "shared", self._outputs)

    def terms(self, code: Recorder, result: Index) -> Iterator[WeightedSource]:
        yield WeightedSource(code.locate(code.load(Access(self._table, result), FLOAT64), self._inputs))

    def table_stage(self, item_size: int) -> Stage:
        return _table_stage(self._outputs, item_size, self._fill)

    def _fill(self, code: Recorder, output: Index) -> None:
        """Write an output's position. Integers are exact in float64, and no quotient rounds up to a whole number."""
        slope, offset, divisor = (code.position(number, FLOAT64) for number in self._line)
        place = code.position(output, FLOAT64).fma(slope, offset) / divisor
        code.write(Store(Access(self._table, output)), place.apply("relu"))  # `locate` limits the other end


class ResizeAxis:
    def __init__(self, desc: ResizeDescriptor, number: int, working: Element, is_forward: bool) -> None:
        self._number = number
        self._is_forward = is_forward
        self._working = working
        self._inputs = inputs = desc.input_shape[2 + number]
        self._outputs = outputs = desc.output_size[number]
        self._results, self._sources = (outputs, inputs) if is_forward else (inputs, outputs)
        self.is_nearest = desc.kind == "nearest" or inputs == outputs
        self._copies = copies_along(desc, number)
        self.has_table = not self._copies

        self._element = FLOAT32 if self.is_nearest else working
        if is_sure(inputs > LONGEST_IN_FLOAT32) or is_sure(outputs > LONGEST_IN_FLOAT32):
            self._element = FLOAT64
        self._shift = 0.0 if self.is_nearest or desc.align_corners else 0.5
        # The scale is the ratio of these two. A single output lies at zero whatever it is.
        ends = int(desc.align_corners)
        self._read, self._written = inputs - ends, larger(outputs - ends, 1)
        self.most_terms = 2
        if not is_forward:
            per_input = whole_ratio(outputs, inputs) if varies(inputs) and not ends else None
            reach = 2 * per_input if per_input else 2 * self._written // larger(self._read, 1) + 1
            before_first = reach // 4 + 1 if self._shift else 0  # outputs that lie before the first input
            self.most_terms = smaller(before_first + reach + 2, outputs)

    def terms(self, code: Recorder, result: Index) -> Iterator[WeightedSource]:
        """The sources that the result at this position sums, with their weights."""
        if not self.has_table:
            yield from self._of_copies(code, result)
            return
        first = code.locate(code.load(self._bound(result, _FIRST), FLOAT64), self._sources + (not self._is_forward))
        if self._is_forward:
            count: Int = 1 if self.is_nearest else 2
        else:
            count = code.locate(code.load(self._bound(result, _COUNT), FLOAT64), self.most_terms + 1)
            count = minimum(count, self._sources - first)
        for term in code.loop(whole(f"term {self._number}", count), unroll=2):
            position = minimum(first + term, self._sources - 1) if self._is_forward else first + term
            yield WeightedSource(
                position, None if self.is_nearest else code.load(self._weight(result, term), self._working)
            )

    def table_stage(self, item_size: int) -> Stage:
        fill = self._fill_for_output if self._is_forward else self._fill_for_input
        return _table_stage(self._results, item_size, fill)

    def _of_copies(self, code: Recorder, result: Index) -> Iterator[WeightedSource]:
        copies = self._copies or 1
        if self._is_forward:
            yield WeightedSource(result // copies)
        else:
            for copy in code.loop(whole(f"term {self._number}", copies), unroll=2):
                yield WeightedSource(result * copies + copy)

    def _fill_for_output(self, code: Recorder, output: Index) -> None:
        place = self._unclamped(code.position(output, self._element)).apply("relu")  # `locate` limits the other end
        code.write(Store(self._bound(output, _FIRST)), place)
        if not self.is_nearest:
            beyond = place - code.position(code.locate(place, self._inputs), self._element)
            code.write(Store(self._weight(output, 0)), beyond.like(1) - beyond)
            code.write(Store(self._weight(output, 1)), beyond)

    def _fill_for_input(self, code: Recorder, position: Index) -> None:
        here = code.position(position, self._element)
        first = self._first_reaching(here if self.is_nearest else here - 1)
        if self._shift:  # outputs before the first input also read the second, with a weight of zero that passes NaN
            first = (here < here.like(2)).select(first.like(0), first)
        code.write(Store(self._bound(position, _FIRST)), first)
        code.write(Store(self._bound(position, _COUNT)), self._first_reaching(here + 1) - first)
        if not self.is_nearest:
            for term in code.loop(whole("term", self.most_terms)):
                place = self._place(first + code.position(term, self._element))
                # Rounded as in fwd, so that a tiny weight survives.
                weight = (place < here).select(place - (here - 1), place.like(1) - (place - here))
                code.write(Store(self._weight(position, term)), weight)

    def _bound(self, result: Index, which: int) -> Access:
        each = 1 if self._is_forward else 2
        return Access(Buffer(f"bounds{self._number}", FLOAT64, "shared", each * self._results), each * result + which)

    def _weight(self, result: Index, term: Int) -> Access:
        buffer = Buffer(f"weights{self._number}", self._working, "shared", self._results * self.most_terms)
        return Access(buffer, result * self.most_terms + term)

    def _place(self, output: Recorded) -> Recorded:
        return self._unclamped(output).apply("relu").apply("min", self._real(output, self._inputs - 1))

    def _unclamped(self, output: Recorded) -> Recorded:
        scale = self._real(output, self._read) / self._real(output, self._written)
        return (output + self._shift).fma(scale, -self._shift) if self._shift else output * scale

    def _first_reaching(self, position: Recorded) -> Recorded:
        """The first output that lies at `position` or beyond. If none does, the number of outputs."""
        inputs, outputs = self._real(position, self._inputs), self._real(position, self._outputs)
        # The inverse rounds too, but its nearest whole number is the answer or one short of it.
        inverse = self._real(position, self._written) / self._real(position, larger(self._read, 1))
        near = (position + self._shift).fma(inverse, -self._shift).apply("round")
        found = (self._unclamped(near) < position).select(near + 1, near)
        return (position < inputs).select(found.apply("relu").apply("min", outputs), outputs)

    def _real(self, beside: Recorded, number: int) -> Recorded:
        return beside.code.position(number, self._element)


def _table_stage(length: int, item_size: int, fill: Callable[[Recorder, Index], None]) -> Stage:
    line = Space((1, length), images=1, order=(0, 1), lane_axis=1, width=1)
    each_entry = at_points(line, lambda code, point: fill(code, point[1]))
    return line.stage("weights", line.block_of(item_size), each_entry, when="start")
