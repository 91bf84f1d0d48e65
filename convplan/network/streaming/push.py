"""The numbers that change from push to push. Each is a named size, with a formula of the push's own three."""

from __future__ import annotations

import math

from convplan.codegen.ir.index import index, power_of_two_at_least
from convplan.codegen.ir.sizes import SizeRange, larger, ranges_in, smaller, substituted, varies
from convplan.network.running.stream_image import ENDS, LENGTH, LONGEST_CHUNK, PAST, TIME, VAST, Clock
from convplan.network.streaming.timeline import Timeline


class PushSizes:
    def __init__(self, timeline: Timeline, chunk: int) -> None:
        """Plans are made for a chunk of length `chunk`."""
        self.definitions: list[tuple[str, int]] = []
        self._timeline, self._chunk = timeline, chunk
        self._names: dict[int, int] = {}
        self._columns: dict[Clock, int] = {}
        self._gates: dict[str, int] = {}
        self._at_start, self._at_end = self._moment(PAST.size), self._moment(PAST.size + LENGTH.size)
        has_begun = self.is_positive(self.at_end(TIME.size))  # an empty signal has no results
        self.ends = self.named(ENDS.size * has_begun, 0, 1)

    def named(self, formula: int, least: int = -VAST, most: int = VAST) -> int:
        if varies(formula) and formula not in self._names:
            self._names[formula] = self._defined(SizeRange(f"push{len(self.definitions)}", least, most, 0, 1), formula)
        return self._names.get(formula, formula)

    def is_positive(self, formula: int) -> int:
        """1 or 0."""
        return self.named(smaller(larger(formula, 0), 1), 0, 1)

    def at_end(self, formula: int) -> int:
        """A formula of the time, at the end of the chunk."""
        return self.named(substituted(formula, self._at_end))

    def reaches(self, time: int) -> int:
        """Whether this is the push that passes this time, or that ends the signal before it."""
        has_reached = larger(self.is_positive(self.at_end(TIME.size) - time + 1), self.ends)
        return self.named(has_reached - self.is_positive(PAST.size - time + 1), 0, 1)

    def before(self, clock: Clock) -> int:
        """The columns that earlier pushes have computed."""
        return self._count(clock, self._at_start)

    def new(self, clock: Clock) -> int:
        """The columns that this push computes."""
        so_far = self._count(clock, self._at_end)
        return self.named(so_far + self.ends * self.named(self.at_end(clock.total) - so_far) - self.before(clock), 0)

    def columns(self, clock: Clock) -> int:
        """`new` as a size for shapes, which cannot be zero. If there are no new columns, the steps do not run."""
        parts = [index(clock.so_far), index(clock.total)]
        factor = math.gcd(*(number for each in parts for number in (each.constant, *each.terms.values())))
        unit = Clock(clock.so_far // factor, clock.start, clock.total // factor)  # so that multiples are seen to be
        if unit not in self._columns:
            rate, low, high = self._timeline.trend(unit.so_far)
            spare = abs(low) + abs(high) + abs(self._timeline.trend(unit.total).high)
            most = power_of_two_at_least(math.ceil(rate * (LONGEST_CHUNK + unit.start) + spare) + 2)
            size = SizeRange(f"time{len(self._columns)}", 1, most, math.ceil(rate * self._chunk), 1)
            self._gates[size.name] = self.is_positive(self.new(unit))
            self._columns[unit] = self._defined(size, larger(self.new(unit), 1))
        return self._columns[unit] * factor

    def has_columns(self, shapes: tuple[tuple[int, ...], ...]) -> int:
        """Whether tensors of these shapes have anything to compute in this push."""
        return math.prod(self._gates[each.name] for each in ranges_in(shapes))

    def _count(self, clock: Clock, moment: dict[str, int]) -> int:
        has_started = self.is_positive(moment[TIME.name] - clock.start + 1)
        return self.named(has_started * self.named(substituted(clock.so_far, moment)), 0)

    def _moment(self, time: int) -> dict[str, int]:
        """What each name of the timeline stands for at this time."""
        names = {TIME.name: time}
        for name, formula in self._timeline.definitions.items():
            names[name] = self.named(substituted(formula, names))
        return names

    def _defined(self, size: SizeRange, formula: int) -> int:
        self.definitions.append((size.name, formula))
        return size.size
