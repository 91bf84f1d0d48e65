"""What a solver expects a plan to cost."""

from __future__ import annotations

import math
from typing import NamedTuple

from convplan.codegen.index import ceil_div

_EXPOSED = 0.4  # of the shorter of arithmetic and traffic, the share that the longer does not hide
_ITEM_CYCLES = 120  # to take a work item


class Estimate(NamedTuple):
    """Cycles, summed over all threads."""

    arithmetic: float
    copying: float
    traffic: float
    items: int
    threads: int

    @property
    def cycles(self) -> float:
        """Until the last thread is done."""
        longer = max(self.arithmetic, self.traffic)
        shorter = min(self.arithmetic, self.traffic)
        total = longer + _EXPOSED * shorter + self.copying + _ITEM_CYCLES * self.items
        # Threads run unevenly, so on average they end part of an item apart.
        straggling = 0.12 if self.threads > 1 else 0
        return total / self.items * (ceil_div(self.items, self.threads) + straggling)

    def times(self, rounds: float) -> Estimate:
        """For a batch that takes this many rounds, if this is the estimate of a full one."""
        items = self.items * math.ceil(rounds)
        return Estimate(self.arithmetic * rounds, self.copying * rounds, self.traffic * rounds, items, self.threads)
