"""Reduces a pass whose groups are too narrow for a matrix product to independent sums, a vector of channels a thread:

    fwd, bwd:  dense[pixel, own] = sum over the window of source[pixel, window] * filter[own, window]
    upd:       filter[own, window] = sum over pixels of source[pixel, window] * dense[pixel, own]

Memory is the limit, so threads read it directly. A thread takes a strip: a few neighbouring points of the last axis.
Their windows overlap, and it loads what they share once. `operands.py` explains the other names.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from convplan.codegen.cuda.statements import Sweep
from convplan.codegen.cuda.sweep import THREADS
from convplan.codegen.ir.access import ONCE, Guard, Range, share, whole
from convplan.codegen.ir.index import ceil_div, index, ravel, unravel
from convplan.codegen.ir.program import IMAGES, Program, Stage
from convplan.codegen.targets.gpu import lanes_for
from convplan.layouts.layout import default_block
from convplan.solvers.cost.estimate import Estimate
from convplan.solvers.gpu import base
from convplan.solvers.gpu.rates import INSTRUCTIONS_PER_CYCLE
from convplan.solvers.knobs import require_choice, require_count

_MOST_CHANNELS = 4  # on the narrower side of a group
_MOST_LANES = 8
_MOST_UNROLLED_TAPS = 9
_SLICES = 4  # threads of a block that share one part of the sum for one tap, about
_STATISTICS_RUN = 8  # strips that share one slot of batch statistics


@dataclass(frozen=True)
class DepthwiseKnobs:
    points: int  # neighbouring points in a strip
    split: int  # parts of a filter gradient's sum


class Depthwise(base.GpuSolver[DepthwiseKnobs]):
    name, knob_type = "depthwise", DepthwiseKnobs

    def declines(self) -> str | None:
        narrowest = min(self.operands.own_channels, self.operands.source_channels)
        return f"a group has more than {_MOST_CHANNELS} channels on both sides" if narrowest > _MOST_CHANNELS else None

    def candidates(self) -> Iterator[DepthwiseKnobs]:
        for points in sorted({min(size, self.operands.points[-1]) for size in (1, 2, 4)}):
            results, terms = self._extent(points)
            wanted = ceil_div(self.target.busy_threads * self._lanes, _SLICES * results)
            for split in (1, wanted):
                yield DepthwiseKnobs(points, min(split, self.most_parts(results, terms)))

    def check(self, knobs: DepthwiseKnobs) -> None:
        require_choice("points", knobs.points, range(1, 9))
        require_count("split", knobs.split, self.most_parts(*self._extent(knobs.points)))

    def estimate(self, knobs: DepthwiseKnobs) -> Estimate:
        problem, operands = self.problem, self.operands
        walk = operands.walks[-1]
        rounding = ceil_div(walk.points, knobs.points) * knobs.points / walk.points  # the last strip is part empty
        loads = (walk.window(knobs.points) + walk.axis.taps) / (knobs.points * walk.axis.taps)  # for each product
        _, channel_stride = operands.source.axes[1].factors[-1]
        loads_vectors = operands.own_channels == 1 and operands.source_channels == 1 and channel_stride == 1
        lanes_per_load = self._lanes if loads_vectors else 1
        instructions = 1 + loads * (1 + 6 / lanes_per_load)
        cycles = problem.products * rounding * instructions / INSTRUCTIONS_PER_CYCLE
        if operands.updates:
            blocks = knobs.split * ceil_div(problem.filter.elements * _SLICES, self._lanes * THREADS)
        else:
            blocks = ceil_div(operands.dense.elements, self._lanes * knobs.points * THREADS)
        busiest = cycles / blocks * ceil_div(blocks, self.target.multiprocessors)
        return self.estimate_from(busiest, problem.destination.elements, knobs.split)

    def reasons(self, knobs: DepthwiseKnobs) -> list[str]:
        return [f"a thread takes {self._lanes} channels of {knobs.points} points", f"split: {knobs.split}"]

    def lower(self, knobs: DepthwiseKnobs) -> Program:
        problem, operands = self.problem, self.operands
        epilogue = problem.epilogue

        # The loops over channels and taps.
        channels = operands.dense.axes[1].size
        lane = whole("lane", self._lanes)
        pack = whole("pack", ceil_div(channels, self._lanes))
        result_channel = pack.variable * lane.count + lane.variable
        channel = whole("channel", operands.source_channels)
        taps = [whole(f"tap {i}", count) for i, count in enumerate(operands.taps)]

        # The loops over pixels.
        point = whole("point", knobs.points)
        strips = [*operands.points[:-1], ceil_div(operands.points[-1], knobs.points)]
        images = whole("image", IMAGES)
        part = whole("part", knobs.split)
        serial = whole("serial", _STATISTICS_RUN) if epilogue.batch_stats else ONCE
        run = whole("run", ceil_div(math.prod(strips), serial.count.constant))
        if operands.updates:
            summed = share("strip", IMAGES * math.prod(strips), part)
            image, strip = divmod(summed.variable, math.prod(strips))
        else:
            image = images.variable
            strip = run.variable * serial.count + serial.variable
        *points, last = unravel(strip, strips)
        points.append(last * knobs.points + point.variable)

        exists = Guard(result_channel, channels)
        inside = Guard(points[-1], operands.points[-1])
        tap_indices = [tap.variable for tap in taps]
        group, own = divmod(result_channel, operands.own_channels) if problem.groups > 1 else (index(0), result_channel)
        source = operands.source_at(image, points, group, channel.variable, tap_indices)
        if problem.groups > 1:  # each lane reads its own group's channel
            source = source.guarded(exists)
        dense = operands.dense_at(image, points, group, own).guarded(inside, Guard(strip, math.prod(strips)), exists)
        weights = operands.filter_at(group, own, channel.variable, tap_indices).guarded(exists)

        if operands.updates:
            held = _trailing(taps)
            outer = [*taps[: len(taps) - len(held)], channel, pack]
            store, adding = self.in_parts(part, [*held, *outer], lane, epilogue.store(weights, exists))
            source = source.guarded(inside)  # or a NaN past the last point would meet the zero there
            if problem.must_skip_any_padding:
                dense = dense.guarded(*operands.in_source(points, tap_indices))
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

        unrolled = _trailing(taps[-1:])
        runs = [*operands.phases, run]  # each has its own slot of batch statistics
        slot = ravel([span.variable for span in runs], [span.count for span in runs])
        parts = Range(slot, index(base.points_in(runs)))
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
        return epilogue.around(Program([Stage("depthwise", 1, [sweep])]), base.points_in(runs))

    @property
    def _lanes(self) -> int:
        most = min(lanes_for(self.operands.source.element), _MOST_LANES)
        return default_block(self.operands.dense.axes[1].size, most)

    def _extent(self, points: int) -> tuple[int, int]:
        """Returns (results, terms of each) for splitting the sum. Only a filter gradient has more than one term."""
        pixels = self.problem.batch * math.prod(self.operands.points)
        terms = ceil_div(pixels, points) if self.operands.updates else 1
        return self.problem.filter.elements, terms


def _trailing(taps: list[Range]) -> list[Range]:
    """The innermost taps that are few enough to unroll."""
    are_constant = not any(tap.count.terms for tap in taps)
    fits = are_constant and base.points_in(taps) <= _MOST_UNROLLED_TAPS
    return taps if fits else _trailing(taps[1:])
