"""What a solver expects a plan to cost."""

from __future__ import annotations

import math
from typing import NamedTuple

from convplan.codegen.ir.index import ceil_div
from convplan.solvers.cost.factors import Factors


def lateness(threads: int, most: int) -> float:
    """How many times longer than two threads these wait for the last among them. That is once for each doubling."""
    return min(math.log2(threads), most)


class Estimate(NamedTuple):
    """The cycles that a plan takes, by kind of work. Each term is summed over all threads."""

    arithmetic: float
    copying: float
    traffic: float
    items: int
    threads: int
    factors: Factors = Factors()
    largest: float = 1  # the largest item over the mean one

    @property
    def cycles(self) -> float:
        """The time until the last thread is done."""
        longer = max(self.arithmetic, self.traffic)
        shorter = min(self.arithmetic, self.traffic)
        total = longer + self.factors.exposed * shorter + self.copying + self.factors.item * self.items
        straggling = self.factors.straggling * lateness(self.threads, most=2)
        return total / self.items * (max(ceil_div(self.items, self.threads), self.largest) + straggling)

    @property
    def terms(self) -> dict[str, float]:
        """`cycles` as a sum: a thread's share of each kind of work, less what other work hides, and its idle time."""
        arithmetic_share = 1 if self.arithmetic >= self.traffic else self.factors.exposed
        traffic_share = self.factors.exposed if self.arithmetic >= self.traffic else 1
        work = {
            "arithmetic": arithmetic_share * self.arithmetic,
            "copying": self.copying,
            "traffic": traffic_share * self.traffic,
            "taking items": self.factors.item * self.items,
        }
        shares = {name: cycles / self.threads for name, cycles in work.items()}
        return shares | {"idle": round(self.cycles - sum(shares.values()))}

    def times(self, rounds: float) -> Estimate:
        """The estimate for a batch of this many rounds, given this estimate of one full round."""
        items = self.items * math.ceil(rounds)
        terms = self.arithmetic * rounds, self.copying * rounds, self.traffic * rounds
        return Estimate(*terms, items, self.threads, self.factors, self.largest)
