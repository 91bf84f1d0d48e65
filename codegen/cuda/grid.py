"""Lays a statement's ranges over a one-dimensional grid, which is not limited to 65,535 blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from convplan.codegen.cuda.writer import Writer
from convplan.codegen.ir.access import Guard, Range
from convplan.codegen.ir.index import Index, ceil_div, round_up, unravel, variable
from convplan.codegen.ir.sizes import may_be, size_of
from convplan.layouts.errors import UnsupportedError

_MOST_BLOCKS = 2**31 - 1


class Grid(NamedTuple):
    points: Index  # resolved, so it depends on nothing but the number of images and the run-time sizes
    points_per_block: int
    threads: int
    shared_bytes: int
    resident: int = 1  # the blocks that must fit one multiprocessor's registers


def most_points(code: Writer, spans: Sequence[Range]) -> list[int]:
    """An upper bound, perhaps a `Size`, on the count of each range. A count may depend on the ranges before it."""
    counts = []
    for span in spans:
        count = code.resolve(span.count)
        counts.append(max(count.high, 1) if count.variables or count.low < 1 else size_of(count))
        code.enter(span, variable(code.name("any"), counts[-1]))
    return counts


def spread(code: Writer, spans: Sequence[Range], points_per_block: int) -> tuple[Index, list[Guard]]:
    """Give this thread a point of `spans`. Returns the number of points, and the guards that this one exists."""
    counts = most_points(code, spans)
    if may_be(ceil_div(math.prod(counts), points_per_block) > _MOST_BLOCKS):
        raise UnsupportedError(f"this layer needs over {_MOST_BLOCKS} blocks of threads; run it a part at a time")
    number = "block_index()"
    if points_per_block > 1:
        number = f"i64({number}) * {points_per_block} + u32(thread_index()) % {points_per_block}"
    point = code.fresh(round_up(math.prod(counts), points_per_block), number)
    points = code.resolve(spans[0].count) * math.prod(counts[1:])
    guards = []
    if points_per_block > 1:  # the last block may have threads to spare
        guards.append(Guard(point, points))
    for span, count, digit in zip(spans, counts, unravel(point, counts), strict=True):
        position = code.fresh(count, code.integer(digit))
        if span is not spans[0]:  # only the first range is launched with its true count
            guards.append(Guard(position, code.resolve(span.count)))
        code.enter(span, position)
    return points, guards
