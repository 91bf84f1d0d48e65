"""Prefetching: of a block while the block before it is multiplied, and of a filter while the layer before ends."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from convplan.codegen.ir.access import CACHE_LINE, Access, Buffer, Range, share, whole
from convplan.codegen.ir.index import ceil_div, index, ravel, variable
from convplan.codegen.ir.program import Stage, each_item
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


def fetching_together(buffer: Buffer, size: int, threads: int) -> Stage:
    """A stage in which each thread fetches its share of `size` bytes of constants, once it has nothing else to do.

    Otherwise all the threads that read those bytes would wait for memory to deliver them to the first.
    """
    parts = whole("part", threads)
    lines = share("line", size // CACHE_LINE, parts)
    fetch = Fetch([lines], Access(buffer, lines.variable * (CACHE_LINE // buffer.element.size)))
    return replace(each_item("fetch_filter", [parts], [fetch], "start"), is_early=True)
