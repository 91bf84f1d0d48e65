"""Emits a share of a `Fetch`. A burst of prefetches would stall as loads do, so each tile issues only a few."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convplan.codegen.cpu.vectors import Vectors
from convplan.codegen.ir.access import Access, Range
from convplan.codegen.ir.index import Index, ceil_div, index, recombined, unravel
from convplan.codegen.ir.statements import Fetch

_RUN = 8  # lines that share one computed address


def emit_fetch_share(memory: Vectors, fetch: Fetch, slot: Index, slots: int) -> None:
    """Prefetch the share of `fetch` that falls to `slot`, one of the `slots` in this turn."""
    *outer, last = (max(span.count.high, 1) for span in fetch.lines)
    run = ceil_div(last, ceil_div(last, _RUN))
    counts = [*outer, ceil_div(last, run)]
    total = math.prod(counts)
    per_slot = ceil_div(total, fetch.turns * slots)
    first = memory.value((fetch.turn * slots + slot) * per_slot)
    with memory.fn.when(first < total):
        own = Range(memory.fresh(0, total + per_slot), index(per_slot), memory.fresh(0, total - 1, first))
        with memory.over(own):
            *digits, which_run = unravel(own.variable, counts)
            for i in range(run):
                memory.prefetch(at_point(fetch.access, fetch.lines, [*digits, which_run * run + i]), index(0))


def at_point(access: Access, spans: Sequence[Range], distances: Sequence[Index]) -> Access:
    """`access` at these distances from the start of each range."""
    for span, distance in reversed(list(zip(spans, distances, strict=True))):  # a start may use the ranges before it
        access = access.given(span.variable, span.start + distance)
    return access.rewrite(recombined)
