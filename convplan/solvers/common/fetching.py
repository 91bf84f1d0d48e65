"""Builds the `Fetch` that prefetches a block while the block before it is multiplied."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convplan.codegen.ir.access import CACHE_LINE, Access, Range
from convplan.codegen.ir.index import ceil_div, index, ravel, variable
from convplan.codegen.ir.statements import Fetch
from convplan.codegen.ir.views import in_order_of, stride_along


def lines_of(access: Access, spans: Sequence[Range]) -> Fetch:
    """The cache lines that `access` touches over `spans`, in the order of memory."""
    access = Access(access.buffer, access.offset)
    lines: list[Range] = []
    covered = CACHE_LINE // access.buffer.element.size  # elements that one line holds
    for span in in_order_of(access, spans):
        stride = stride_along(access, span)
        if stride == 0:
            access = access.given(span.variable, span.start)
        elif stride < covered:  # several points share a line
            together = covered // int(stride)
            count = ceil_div(span.count.high, together)
            line = Range(variable(f"line {len(lines)}", count), index(count))
            access = access.given(span.variable, span.start + line.variable * together)
            lines.append(line)
        else:
            lines.append(span)
    return Fetch([span for span in lines if span.variable.terms] or [Range(index(0), index(1))], access)


def shared_by(loops: Sequence[Range], fetch: Fetch) -> Fetch:
    """`fetch`, divided among the executions of a contraction inside these loops."""
    counts = [max(span.count.high, 1) for span in loops]
    return fetch._replace(turn=ravel([span.local for span in loops], counts), turns=math.prod(counts))
