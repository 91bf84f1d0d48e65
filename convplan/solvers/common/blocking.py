"""Sizes worth trying when work is cut into blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from convplan.codegen.index import ceil_div, round_up


def even_sizes(total: int, wishes: Sequence[float]) -> list[int]:
    """For each wish, the nearest size that cuts `total` into nearly equal blocks."""
    return list(dict.fromkeys(ceil_div(total, ceil_div(total, max(math.ceil(wish), 1))) for wish in wishes))


def shares(total: int, threads: int, least: int, most: int) -> list[float]:
    """Sizes, each twice the last, that cut `total` into a number of blocks that suits `threads`."""
    sizes = [total / threads * 2.0**i for i in range(-48, threads.bit_length() + 1)]
    return [size for size in sizes if min(least, total) <= size <= most] or [min(least, total)]


def boxes(sizes: Sequence[int], wishes: Sequence[float], multiple: int = 1) -> Iterator[tuple[int, ...]]:
    """Blocks of about each wished number of points, filled from the innermost axis."""
    seen = set()
    for wish in wishes:
        box: list[int] = []
        for size in reversed(sizes):
            (even,) = even_sizes(size, [wish / math.prod(box)])
            box.insert(0, even if box or even == size else min(round_up(even, multiple), size))
        if tuple(box) not in seen:
            seen.add(tuple(box))
            yield tuple(box)


def part_counts(threads: int, blocks: int, most: int) -> list[int]:
    """Into how many parts to cut a sum that has only `blocks` independent results."""
    wishes = [1, threads // math.gcd(threads, blocks), ceil_div(4 * threads, blocks)] if threads > 1 else [1]
    return list(dict.fromkeys(min(wish, most) for wish in wishes))
