"""For layers that combine the channels of each pixel: softmax, and the layer and RMS norms."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from convplan.codegen.index import Index, ceil_div
from convplan.codegen.program import Range, block, whole
from convplan.codegen.recorder import Recorder, Traced
from convplan.layouts.elements import Element
from convplan.solvers.companions.space import CHANNEL, Point, Region, Space, fixed
from convplan.solvers.companions.sums import RUN, Terms

_TOGETHER = 2  # pixels


def unrolled_steps(instructions: float) -> int:
    """Up to this many vectors of channels stay in registers from one sweep to the next. Long code is repeated less."""
    return 8 if instructions < 30 else 4


def pixel_block(space: Space, vectors: int) -> list[int]:
    """For a work item that takes all channels of some pixels."""
    channels = space.steps[CHANNEL]
    sizes = space.block_of(vectors // channels, _other_axes(space))
    sizes[CHANNEL] = channels
    return sizes


class Pixel:
    """All channels of one pixel or, if the lanes run along pixels, of one vector of them."""

    def __init__(self, code: Recorder, space: Space, region: Region, working: Element, unroll: int) -> None:
        self._code = code
        self._space = space
        self._region = region
        self._working = working
        self._unroll = unroll
        self._is_across_lanes = space.lane_axis == CHANNEL

    @property
    def place(self) -> Point:
        """For what is the same in all channels."""
        return self._space.first(self._region)

    def points(self) -> Iterator[Point]:
        return self._space.points(self._code, self._region, self._unroll)

    def sums(self, count: int, terms: Terms) -> list[Traced]:
        """Of each of the `count` terms over the channels. A long sum goes in runs, which keeps it accurate."""
        code, steps = self._code, self._space.steps[CHANNEL]
        if steps <= RUN:
            totals = self._run(self._region, count, terms)
        else:
            cells = [code.cell(code.constant(0, self._working)) for _ in range(count)]
            for run in code.loop(whole("run of channels", ceil_div(steps, RUN))):
                region = list(self._region)
                region[CHANNEL] = block("step in run", steps, RUN, run)
                for cell, total in zip(cells, self._run(region, count, terms), strict=True):
                    cell.value += total
            totals = [cell.value for cell in cells]
        return [total.across() if self._is_across_lanes else total for total in totals]

    def greatest(self, term: Callable[[Point], Traced]) -> Traced:
        """It may or may not notice a NaN."""
        best = self._code.cell(self._code.constant(float("-inf"), self._working))
        for point in self.points():
            best.value = best.value.apply("greater", self._if_real(term(point), point, float("-inf")))
        return best.value.across("greater") if self._is_across_lanes else best.value

    def _run(self, region: Region, count: int, terms: Terms) -> list[Traced]:
        # Adding to -0.0 changes nothing, so the compiler drops the first addition.
        cells = [self._code.cell(self._code.constant(-0.0, self._working)) for _ in range(count)]
        for point in self._space.points(self._code, region, self._unroll):
            for cell, term in zip(cells, terms(point), strict=True):
                cell.value += self._if_real(term, point, 0)
        return [cell.value for cell in cells]

    def _if_real(self, value: Traced, point: Point, otherwise: float) -> Traced:
        return value.where(self._space.exists(point), otherwise) if self._is_across_lanes else value


def pixels(code: Recorder, space: Space, region: Region, working: Element, unroll: int) -> Iterator[list[Pixel]]:
    """Loop over the pixels of `region`, which has all channels, a few at a time.

    Each pixel is one long chain of results. Taking a few through it side by side keeps the processor busy.
    """
    *outer, inner = _other_axes(space)
    if space.steps[inner] == 1:
        *outer, inner = inner, *outer
    for line in space.split(code, region, outer):
        span = line[inner]

        def pixel(step: Index, line: Region = line) -> Pixel:
            return Pixel(code, space, fixed(line, {inner: step}), working, unroll)

        together, left = divmod(span.count, _TOGETHER)
        for group in code.loop(whole("pixels together", together)):
            yield [pixel(span.start + group * _TOGETHER + i) for i in range(_TOGETHER)]
        for step in code.loop(Range(span.variable, left, span.start + span.count - left)):
            yield [pixel(step)]


def _other_axes(space: Space) -> list[int]:
    return [axis for axis in space.order if axis != CHANNEL]
