"""Groups too narrow for a matrix product. Memory is the limit, so threads read it directly, a vector of channels each.

A thread takes a few neighbouring points of the last axis, whose windows overlap, and loads what they share once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.cuda.statements import ONCE, Sweep, lanes_for
from convplan.codegen.cuda.sweep import THREADS
from convplan.codegen.index import ceil_div, index, ravel, unravel
from convplan.codegen.program import IMAGES, Guard, Program, Range, Stage, share, whole
from convplan.layouts.layout import default_block
from convplan.solvers.base import require_choice
from convplan.solvers.cost.cpu import Estimate
from convplan.solvers.gpu import base

_MOST_CHANNELS = 4  # on the narrower side of a group
_MOST_LANES, _MOST_UNROLLED_TAPS = 8, 9
_SLICES = 4  # threads of a block that share one part of the sum for one tap, about
_STATISTICS_RUN = 8  # strips that share one slot of batch statistics


@dataclass(frozen=True)
class DepthwiseKnobs:
    points: int
    split: int


class Depthwise(base.GpuSolver[DepthwiseKnobs]):
    name, knob_type = "depthwise", DepthwiseKnobs

    def declines(self) -> str | None:
        narrowest = min(self.operands.own_channels, self.operands.source_channels)
        return f"a group has more than {_MOST_CHANNELS} channels on both sides" if narrowest > _MOST_CHANNELS else None

    def candidates(self) -> Iterator[DepthwiseKnobs]:
        for points in sorted({min(size, self.operands.points[-1]) for size in (1, 2, 4)}):
            results, terms = self._extent(points)
            wanted = ceil_div(self.target.busy_threads * self._lanes, _SLICES * results)
            yield from (DepthwiseKnobs(points, min(split, self.most_parts(results, terms))) for split in (1, wanted))

    def check(self, knobs: DepthwiseKnobs) -> None:
        require_choice("points", knobs.points, range(1, 9))
        self.check_split(knobs.split, *self._extent(knobs.points))

    def estimate(self, knobs: DepthwiseKnobs) -> Estimate:
        problem, operands, walk = self.problem, self.operands, self.operands.walks[-1]
        rounding = ceil_div(walk.points, knobs.points) * knobs.points / walk.points
        loads = (walk.window(knobs.points) + walk.axis.taps) / (knobs.points * walk.axis.taps)  # for each product
        is_vector = (
            operands.own_channels == operands.source_channels == 1 and operands.source.axes[1].factors[-1][1] == 1
        )
        instructions = 1 + loads * (1 + 6 / (self._lanes if is_vector else 1))
        cycles = problem.products * rounding * instructions / base.INSTRUCTIONS_PER_CYCLE
        blocks = ceil_div(operands.dense.elements, self._lanes * knobs.points * THREADS)
        if operands.updates:
            blocks = knobs.split * ceil_div(problem.filter.elements * _SLICES, self._lanes * THREADS)
        return Estimate(cycles, 0, self.traffic(knobs.split), blocks, self.target.multiprocessors)

    def reasons(self, knobs: DepthwiseKnobs) -> list[str]:
        return [f"a thread takes {self._lanes} channels of {knobs.points} points", f"split: {knobs.split}"]

    def lower(self, knobs: DepthwiseKnobs) -> Program:
        problem, operands, epilogue = self.problem, self.operands, self.problem.epilogue
        channels, point = operands.dense.axes[1].size, whole("point", knobs.points)
        lane, pack = whole("lane", self._lanes), whole("pack", ceil_div(channels, self._lanes))
        result_channel, channel = pack.variable * lane.count + lane.variable, whole("channel", operands.source_channels)
        taps = [whole(f"tap {i}", count) for i, count in enumerate(operands.taps)]
        strips = [*operands.points[:-1], ceil_div(operands.points[-1], knobs.points)]
        images, part = whole("image", IMAGES), whole("part", knobs.split)
        serial = whole("serial", _STATISTICS_RUN) if epilogue.batch_stats else ONCE
        run = whole("run", ceil_div(math.prod(strips), serial.count.constant))
        if operands.updates:
            summed = share("strip", IMAGES * math.prod(strips), part)
            image, strip = divmod(summed.variable, math.prod(strips))
        else:
            image, strip = images.variable, run.variable * serial.count + serial.variable
        *points, last = unravel(strip, strips)
        points.append(last * knobs.points + point.variable)

        group, own = divmod(result_channel, operands.own_channels) if problem.groups > 1 else (index(0), result_channel)
        exists, inside = Guard(result_channel, channels), Guard(points[-1], operands.points[-1])
        window = channel.variable, [tap.variable for tap in taps]
        source = operands.source_at(image, points, group, *window).guarded(*[exists] * (problem.groups > 1))
        dense = operands.dense_at(image, points, group, own).guarded(inside, Guard(strip, math.prod(strips)), exists)
        weights = operands.filter_at(group, own, *window).guarded(exists)

        if operands.updates:
            held = _trailing(taps)
            outer = [*taps[: len(taps) - len(held)], channel, pack]
            store, adding = self.in_parts(part, [*held, *outer], lane, epilogue.store(weights, exists))
            source = source.guarded(inside)  # or a NaN past the last point would meet the zero there
            sweep = Sweep(
                [part, *outer],
                source,
                store,
                problem.total,
                [summed],
                factor=dense,
                lane=lane,
                held=held,
                unrolled=[point],
            )
            return epilogue.around(Program([Stage("depthwise", 1, [sweep]), *adding]))
        runs, unrolled = [*operands.phases, run], _trailing(taps[-1:])
        parts = Range(ravel([r.variable for r in runs], [r.count for r in runs]), index(base.points_in(runs)))
        factor_zero = problem.filter.zero_point_at(result_channel)
        sweep = Sweep(
            [images, run, *operands.phases, pack],
            source,
            epilogue.store(dense, exists, result_channel, image, parts),
            problem.total,
            [channel, *taps[: len(taps) - len(unrolled)]],
            factor=weights,
            source_zero=operands.source.zero_point_at(),
            factor_zero=factor_zero,
            lane=lane,
            held=[point],
            unrolled=unrolled,
            serial=serial,
        )
        return epilogue.around(Program([Stage("depthwise", 1, [sweep])]), parts.count.constant)

    @property
    def _lanes(self) -> int:
        return default_block(
            self.operands.dense.axes[1].size, min(lanes_for(self.operands.source.element), _MOST_LANES)
        )

    def _extent(self, points: int) -> tuple[int, int]:
        """The results of a sum that can be split, and its terms."""
        pixels = self.problem.batch * math.prod(self.operands.points)
        return self.problem.filter.elements, ceil_div(pixels, points) if self.operands.updates else 1


def _trailing(taps: list[Range]) -> list[Range]:
    """The innermost taps that are few enough to unroll."""
    fits = not any(tap.count.terms for tap in taps) and base.points_in(taps) <= _MOST_UNROLLED_TAPS
    return taps if fits else _trailing(taps[1:])
