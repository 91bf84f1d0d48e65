"""The mean and the variance of each group of channels, from one pass over the data.

Sums of squares about zero would cancel where the mean is large. So each run is summed about one of its own elements,
and then moved, in float64, to be about the first element of its channel and at last of its group.
"""

from __future__ import annotations

from typing import NamedTuple

from convplan.codegen.ir.access import Guard, whole
from convplan.codegen.ir.index import index
from convplan.codegen.ir.program import FIRST_IMAGE, IMAGES
from convplan.codegen.ir.recorder import Recorded, Recorder
from convplan.layouts.elements import FLOAT64
from convplan.problem.companions.norm import NormDescriptor
from convplan.solvers.companions.groups import Groups
from convplan.solvers.companions.norm import Formulas, Statistics
from convplan.solvers.companions.space import CHANNEL, IMAGE, Point, Region, fixed
from convplan.solvers.companions.sums import Sums
from convplan.solvers.companions.tensors import Tensors


class _Powers(NamedTuple):
    """Over a number of `elements`: the sum of their distances from `origin`, and the sum of the squared distances."""

    origin: Recorded
    elements: Recorded
    distances: Recorded
    squares: Recorded

    def about(self, origin: Recorded) -> _Powers:
        shift = self.origin - origin
        distances = self.elements.fma(shift, self.distances)
        return _Powers(origin, self.elements, distances, (self.distances + distances).fma(shift, self.squares))


class Moments:
    def __init__(self, descriptor: NormDescriptor, tensors: Tensors, sums: Sums, groups: Groups) -> None:
        self._descriptor = descriptor
        self._tensors = tensors
        self._sums = sums
        self._groups = groups

    def add_up(self, code: Recorder, region: Region) -> None:
        for run in self._sums.runs(code, region):
            for column in self._sums.columns(code, run):
                powers = self._of_run(code, column).about(self._origin(code, self._sums.space.first(column)))
                self._sums.add(code, column, [powers.distances, powers.squares])

    def combine(self, code: Recorder, group: Point) -> None:
        """Save the statistics for each channel of `group`."""
        descriptor, tensors, working = self._descriptor, self._tensors, self._tensors.problem.working
        if descriptor.statistics == "running":
            mean, variance = (tensors.read(code, f"running_{name}", group).to(FLOAT64) for name in ("mean", "variance"))
            origin = mean.like(0)
        else:
            origin, count, distances, squares = self._of_group(code, group)
            mean = distances / count
            variance = mean.fma(-mean, squares / count).apply("relu")
            if descriptor.momentum is not None:
                self._update(code, "running_mean", group, origin + mean, descriptor.momentum)
                self._update(code, "running_variance", group, variance * count / (count - 1), descriptor.momentum)
        rounded = (origin + mean).to(working)
        rest = origin - rounded.to(FLOAT64) + mean
        statistics = Statistics(rounded, rest, (variance + descriptor.epsilon).apply("rsqrt"))
        for channel in self._groups.channels(code, group):
            Formulas(code, tensors, descriptor).save(channel, statistics)

    def _of_run(self, code: Recorder, column: Region) -> _Powers:
        """The sums of one run, for each lane."""
        origin = self._typical(code, column)

        def terms(point: Point) -> list[Recorded]:
            distance = self._tensors.read(code, "input", point) - origin
            return [origin.like(1), distance, distance * distance]

        sums = self._sums.per_lane(code, column, origin.element, 3, terms)
        return _Powers(*(value.to(FLOAT64) for value in (origin, *sums)))

    def _typical(self, code: Recorder, column: Region) -> Recorded:
        """The median of a run's first, middle and last elements. Any element would do, but an outlier costs digits."""
        values = []
        for halves in range(3):
            steps = {axis: span.start + (span.count - 1) * halves // 2 for axis, span in enumerate(column)}
            values.append(self._tensors.read_again(code, "input", self._sums.space.first(fixed(column, steps))))
        first, middle, last = values
        return first.apply("min", middle).apply("max", first.apply("max", middle).apply("min", last))

    def _origin(self, code: Recorder, point: Point) -> Recorded:
        """The value about which a channel's sums are taken."""
        if self._descriptor.statistics == "batch_stats":
            return code.constant(0, FLOAT64)
        first = [index(0) if axis in self._sums.summed else position for axis, position in enumerate(point)]
        return self._tensors.read(code, "input", first).to(FLOAT64)

    def _of_group(self, code: Recorder, group: Point) -> _Powers:
        origin = self._origin(code, [group[IMAGE], group[CHANNEL] * self._groups.size, *group[CHANNEL + 1 :]])
        distances, squares = code.cell(origin.like(0)), code.cell(origin.like(0))
        for channel in self._groups.channels(code, group):
            own = _Powers(self._origin(code, channel), self._groups.per_channel(code), *self._totals(code, channel))
            moved = own.about(origin)
            distances.value += moved.distances
            squares.value += moved.squares
        return _Powers(origin, self._groups.count(code), distances.value, squares.value)

    def _totals(self, code: Recorder, channel: Point) -> list[Recorded]:
        """A channel's sums of distances and of squares, whether this layer made them or the convolution before it."""
        if self._descriptor.statistics == "input":
            return self._sums.totals(code, channel)
        given = self._tensors.problem.views["batch_stats"]
        exists = Guard(channel[CHANNEL], given.axes[-1].size)
        cells = [code.cell(code.constant(0, FLOAT64)) for _ in range(2)]
        is_over_images = IMAGE in self._sums.summed
        for image in code.loop(whole("image", IMAGES)) if is_over_images else [channel[IMAGE]]:
            for power, cell in enumerate(cells):
                cell.value += code.load(given.at(power, FIRST_IMAGE + image, channel[CHANNEL]).guarded(exists), FLOAT64)
        return [cell.value for cell in cells]

    def _update(self, code: Recorder, role: str, channel: Point, new: Recorded, momentum: float) -> None:
        old = code.reload(self._tensors.place(role, channel), FLOAT64)
        self._tensors.write(code, role, channel, old.fma(1 - momentum, new * momentum))
