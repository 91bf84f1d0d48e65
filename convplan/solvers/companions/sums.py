"""Sums over some axes of a space, for each point of the others.

Each short run is summed in the working type, and the runs' sums in float64. The runs are dealt out to parts, which are
added in a fixed order, so the result does not depend on the threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence

from convplan.codegen.ir.access import Access, Buffer, Guard, Range, Store, share, whole
from convplan.codegen.ir.index import Int, assign, product, ravel, unravel
from convplan.codegen.ir.program import Stage, When
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.codegen.ir.statements import Map
from convplan.layouts.elements import FLOAT64, Element
from convplan.solvers.companions.space import Phase, Point, Region, Space

RUN = 64  # the vectors in a run, which are few enough to add up in float32
_LONGEST_CHAIN = 256
_UNROLLED_PARTS = 4
_MOST_UNFOLDED_PARTS = 32  # that one thread of a GPU adds in less time than another launch would take

Terms = Callable[[Point], Sequence[Recorded]]


def chain_element(working: Element, terms: int) -> Element:
    """The type in which this many terms can be added one after another without losing accuracy."""
    return working if terms <= _LONGEST_CHAIN else FLOAT64


class Sums:
    def __init__(
        self,
        space: Space,
        summed: Collection[int],
        count: int,
        parts: int,
        on_gpu: bool,
        own_block: Sequence[int] | None = None,
    ) -> None:
        """There are `count` sums for each point, each in `parts` parts.

        If the item that makes a block's sums is also the last to use them, `own_block` bounds the scratch by its sizes.
        """
        self._folds = on_gpu and parts > _MOST_UNFOLDED_PARTS
        self.space = space
        self.summed = summed
        self.kept = [axis for axis in space.order if axis not in summed]
        self.part = whole("part", parts)
        self._count = count
        self._axes = sorted(self.kept, key=lambda axis: axis == space.lane_axis)  # scratch order: lanes innermost
        self._own_block = own_block
        steps = own_block or space.steps
        self._sizes = [parts, count, *(steps[axis] * space.step(axis) for axis in self._axes)]
        self._buffer = Buffer("partial_sums", FLOAT64, "private" if own_block else "shared", math.prod(self._sizes))

    @property
    def images(self) -> Range:
        """The range over the images that have sums of their own. If images are summed over, it has one value."""
        return whole("image", self.space.collapsed(self.summed).images)

    def stages(self, name: str, sizes: Sequence[int], add_up: Phase, when: When = "round") -> list[Stage]:
        """The stage that makes the parts. If they are many on a GPU, a second folds them into the first, in a tree."""
        making = self.space.stage(name, sizes, add_up, parts=[self.part], when=when)
        if not self._folds:
            return [making]
        slot = whole("slot", math.prod(self._sizes[1:]))
        part = Access(self._buffer, self.part.variable * slot.count + slot.variable)
        fold = Map([slot], part, Store(Access(self._buffer, slot.variable)), FLOAT64, [self.part])
        return [making, Stage("fold_parts", 1, [fold], when)]

    def runs(self, code: Recorder, region: Region, length: int = RUN) -> Iterator[Region]:
        """Clear this part's sums for `region`, then loop over its runs."""
        for column in self.columns(code, region):
            for which in range(self._count):
                code.write(Store(self._slot(self.part.variable, which, self.space.first(column))), _zero(code))
        places, blocks = self.space.cut(self.space.block_of(length, self.summed))
        axes = [axis for axis in self.space.order if axis in self.summed]
        counts = [places[axis].count for axis in axes]
        for number in code.loop(share("run", product(counts), self.part)):
            values = assign(zip((places[axis].variable for axis in axes), unravel(number, counts), strict=True))
            run = list(region)
            for axis in axes:
                run[axis] = blocks[axis].where(values)
            yield run

    def columns(self, code: Recorder, region: Region) -> Iterator[Region]:
        """Loop over the kept axes."""
        return self.space.split(code, region, self.kept)

    def counted(self, point: Point) -> tuple[Guard, ...]:
        """The guards that fail for the unused lanes, where those would spoil a sum."""
        return self.space.exists(point) if self.space.lane_axis in self.summed else ()

    def add_terms(self, code: Recorder, run: Region, working: Element, terms: Terms) -> None:
        """Add the terms of every point of a run."""
        for column in self.columns(code, run):
            self.add(code, column, self.per_lane(code, column, working, self._count, terms))

    def per_lane(self, code: Recorder, column: Region, working: Element, count: int, terms: Terms) -> list[Recorded]:
        totals = [code.cell(code.constant(0, working)) for _ in range(count)]
        for point in self.space.points(code, column):
            for total, term in zip(totals, terms(point), strict=True):
                total.value += term.where(self.counted(point))
        return [total.value for total in totals]

    def add(self, code: Recorder, column: Region, per_lane: Sequence[Recorded]) -> None:
        for which, value in enumerate(per_lane):
            if self.space.lane_axis in self.summed:
                value = value.across()
            slot = self._slot(self.part.variable, which, self.space.first(column))
            code.write(Store(slot), code.reload(slot, FLOAT64) + value.to(FLOAT64))

    def totals(self, code: Recorder, point: Point) -> list[Recorded]:
        """The sums over all parts, once those are done. Only the kept axes of `point` matter."""
        totals = [code.cell(_zero(code)) for _ in range(self._count)]
        for part in code.loop(whole("done part", 1 if self._folds else self.part.count), _UNROLLED_PARTS):
            for which, total in enumerate(totals):
                total.value += code.load(self._slot(part, which, point), FLOAT64)
        return [total.value for total in totals]

    def _slot(self, part: Int, which: int, point: Point) -> Access:
        space, positions = self.space, []
        for axis in self._axes:
            position = point[axis]
            if self._own_block:
                step = position.given(space.lane, 0) // space.step(axis)
                position += (step % self._own_block[axis] - step) * space.step(axis)
            positions.append(position)
        return Access(self._buffer, ravel([part, which, *positions], self._sizes))


def _zero(code: Recorder) -> Recorded:
    return code.constant(0, FLOAT64)
