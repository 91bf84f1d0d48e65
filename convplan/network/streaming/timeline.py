"""How much of each tensor is decided once some of a signal has come, as formulas of that amount: the time."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from convplan.codegen.ir.index import Index, Term, index
from convplan.codegen.ir.sizes import SizeRange, size_of, smaller
from convplan.layouts.errors import UnsupportedError
from convplan.network.running.stream_image import TIME, VAST, Clock, sizes_at


class Trend(NamedTuple):
    """A formula lies between `rate * time + low` and `rate * time + high`."""

    rate: Fraction
    low: Fraction
    high: Fraction


class Irregular(UnsupportedError):
    """A size does not grow in proportion to the signal."""


class Timeline:
    def __init__(self) -> None:
        self.definitions: dict[str, int] = {}  # of formulas that others use by name, which keeps those shallow
        self._names: dict[int, int] = {}
        self._trends = {index(TIME.size).term: Trend(Fraction(1), Fraction(0), Fraction(0))}

    def trend(self, formula: int | Index) -> Trend:
        rate, low, high = Fraction(0), Fraction(index(formula).constant), Fraction(index(formula).constant)
        for term, weight in index(formula).terms.items():
            if term not in self._trends:
                self._trends[term] = self._trend_of_term(term)
            own = self._trends[term]
            rate += weight * own.rate
            low += min(weight * own.low, weight * own.high)
            high += max(weight * own.low, weight * own.high)
        return Trend(rate, low, high)

    def most(self, formula: int) -> int:
        """An upper bound, for all time, of a formula that does not grow."""
        rate, _, high = self.trend(formula)
        if rate > 0:
            raise Irregular
        return math.floor(high)

    def least_of(self, formulas: Iterable[int]) -> int:
        return functools.reduce(self._lesser, dict.fromkeys(formulas))

    def never_falling(self, formula: int) -> int:
        """A formula that never falls, and is at no time above any later value of this one."""
        if _never_falls(index(formula)):
            return formula
        rate, low, _ = self.trend(formula)
        scale = math.lcm(rate.denominator, low.denominator)
        return (TIME.size * int(rate * scale) + int(low * scale)) // scale

    def value(self, formula: int, time: int) -> int:
        return sizes_at(self.definitions, time).of(formula)

    def count_at(self, clock: Clock, time: int) -> int:
        return clock.count_at(sizes_at(self.definitions, time))

    def first_time(self, formula: int, wanted: int, since: int) -> int:
        """The first time, from `since` on, at which a formula that never falls has reached `wanted`."""
        rate, low, high = self.trend(formula)
        if rate <= 0:
            raise Irregular
        earliest, latest = (max(since, math.ceil((wanted - offset) / rate)) for offset in (high, low))
        return earliest + bisect.bisect_left(range(earliest, latest), wanted, key=lambda at: self.value(formula, at))

    def _lesser(self, first: int, second: int) -> int:
        rate, low, high = self.trend(first - second)
        if rate <= 0 and high < 1:
            return first
        if rate >= 0 and low > -1:
            return second
        formula = smaller(first, second)
        if formula not in self._names:
            name = SizeRange(f"least{len(self._names)}", -VAST, VAST, 0, 1)
            self._trends[index(name.size).term] = self.trend(formula)
            self.definitions[name.name], self._names[formula] = formula, name.size
        return self._names[formula]

    def _trend_of_term(self, term: Term) -> Trend:
        first, second = map(self.trend, term.operands)
        if term.operation in ("min", "max") and first.rate == second.rate:
            choose = min if term.operation == "min" else max
            return Trend(first.rate, choose(first.low, second.low), choose(first.high, second.high))
        divisor = size_of(term.operands[1])
        if term.operation == "div" and isinstance(divisor, int):
            return Trend(first.rate / divisor, (first.low - divisor + 1) / divisor, first.high / divisor)
        if term.operation == "mod" and isinstance(divisor, int):
            return Trend(Fraction(0), Fraction(0), Fraction(divisor - 1))
        raise Irregular


def _never_falls(formula: Index) -> bool:
    return all(
        weight > 0 and term.operation != "mod" and all(map(_never_falls, term.operands))
        for term, weight in formula.terms.items()
    )
