"""The points of a tensor, cut into vectors, and those into the blocks that are work items."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from convplan.codegen.ir.access import Guard, Range, block, doubtful, whole
from convplan.codegen.ir.index import Index, Int, ceil_div, index, variable
from convplan.codegen.ir.program import Stage, When, each_item
from convplan.codegen.ir.recorder import Recorder
from convplan.codegen.ir.sizes import is_sure, typical

IMAGE, CHANNEL = 0, 1  # axes; those of the pixels follow
_ROWS = CHANNEL + 1

Point: TypeAlias = Sequence[Index]  # an element's indices, one of which holds the lane
Region: TypeAlias = Sequence[Range]  # for each axis, a range of steps
Phase: TypeAlias = Callable[[Recorder, Region], None]  # records what a work item does with its region


@dataclass(frozen=True)
class Space:
    """The points of a tensor, in steps. A step is one vector along the lane axis, and one element along any other."""

    sizes: tuple[int, ...]  # the first is the most images in a round
    images: Int  # the images in this round
    order: tuple[int, ...]  # the axes from outermost in memory to innermost, but always the images first
    lane_axis: int
    width: int
    # If above 1, each image's first axis of pixels is cut into at least this many bands, and the items of a band are
    # neighbours. A thread then gets the pixels that it has in the convolutions before and after.
    bands: int = 1

    @property
    def lane(self) -> Index:
        return variable("lane", self.width)

    @property
    def steps(self) -> list[int]:
        return [max(ceil_div(size, self.step(axis)), 1) for axis, size in enumerate(self.sizes)]

    @property
    def pixel_axes(self) -> range:
        return range(CHANNEL + 1, len(self.sizes))

    def step(self, axis: int) -> int:
        return self.width if axis == self.lane_axis else 1

    def extent(self, axis: int) -> Int:
        """The number of steps along an axis at run time."""
        return self.images if axis == IMAGE else self.steps[axis]

    def collapsed(self, axes: Collection[int]) -> Space:
        """The space that is left after summing over `axes`."""
        return replace(
            self,
            sizes=tuple(1 if axis in axes else size for axis, size in enumerate(self.sizes)),
            images=1 if IMAGE in axes else self.images,
            width=1 if self.lane_axis in axes else self.width,
        )

    def block_of(self, vectors: int, axes: Collection[int] | None = None) -> list[int]:
        """The steps along each axis of a block of about this many vectors, grown along `axes` from the innermost."""
        found = [1] * len(self.sizes)
        for axis in reversed(self.order):
            if axes is None or axis in axes:
                steps = typical(self.steps[axis])
                if axis == _ROWS and axes is None:
                    steps = ceil_div(steps, self.bands)
                found[axis] = ceil_div(steps, ceil_div(steps, max(vectors, 1)))  # so that the last is not short
                vectors //= steps
        return found

    def blocks(self, sizes: Sequence[int]) -> int:
        return math.prod(ceil_div(steps, size) for steps, size in zip(self.steps, sizes, strict=True))

    def stage(
        self, name: str, sizes: Sequence[int], *phases: Phase, parts: Sequence[Range] = (), when: When = "round"
    ) -> Stage:
        """A stage with a work item for each block of these sizes and each point of `parts`. Items run all `phases`."""
        places, region = self.cut(sizes)
        routines = []
        for phase in phases:
            code = Recorder(self.lane)
            phase(code, region)
            routines.append(code.routine)
        order = sorted(self.order[1:], key=lambda axis: axis != _ROWS) if self.bands > 1 else self.order[1:]
        return each_item(name, [places[IMAGE], *parts, *(places[axis] for axis in order)], routines, when)

    def cut(self, sizes: Sequence[int]) -> tuple[list[Range], Region]:
        """Cut the space into blocks. Returns, by axis, the ranges over the blocks and over the steps of one block."""
        places, region = [], []
        for axis, size in enumerate(sizes):
            extent = self.extent(axis)
            is_whole = is_sure(size >= self.steps[axis])
            places.append(whole(f"block {axis}", 1 if is_whole else ceil_div(index(extent), size)))
            name = f"step {axis}"
            region.append(whole(name, extent) if is_whole else block(name, extent, size, places[-1].variable))
        return places, region

    def split(self, code: Recorder, region: Region, axes: Collection[int], unroll: int = 1) -> Iterator[Region]:
        """Loop over `axes`, giving what is left of `region` at each of their steps. Each writes only its own memory."""
        looped = [axis for axis in self.order if axis in axes]
        for steps in code.nest([region[axis] for axis in looped], unroll, are_apart=True):
            yield fixed(region, dict(zip(looped, steps, strict=True)))

    def points(self, code: Recorder, region: Region, unroll: int = 1) -> Iterator[Point]:
        """Loop over all of `region`, in the order of memory."""
        for rest in self.split(code, region, self.order, unroll):
            yield self.first(rest)

    def first(self, region: Region) -> Point:
        point = [span.start for span in region]
        point[self.lane_axis] = point[self.lane_axis] * self.width + self.lane
        return point

    def exists(self, point: Point) -> tuple[Guard, ...]:
        """The guard that fails for the lanes past the end of the lane axis."""
        return doubtful([Guard(point[self.lane_axis], self.sizes[self.lane_axis])])

    def in_all_lanes(self, guards: Sequence[Guard]) -> list[Guard]:
        """Guards that hold if `guards` hold in every lane. Their positions must never fall from lane to lane."""
        ends = [guard.given(self.lane, lane) for guard in guards for lane in (0, self.width - 1)]
        return list(dict.fromkeys(ends))


def fixed(region: Region, steps: Mapping[int, Index]) -> Region:
    """`region` with only one step along some axes."""
    return [Range(steps[axis], index(1), steps[axis]) if axis in steps else span for axis, span in enumerate(region)]


def at_points(space: Space, record: Callable[[Recorder, Point], None]) -> Phase:
    """The phase that calls `record` for each point of its region."""

    def phase(code: Recorder, region: Region) -> None:
        for point in space.points(code, region):
            record(code, point)

    return phase
