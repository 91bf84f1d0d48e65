"""Block sizes that are worth trying when work is cut up."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from convplan.codegen.ir.access import Range
from convplan.codegen.ir.index import ceil_div, round_up
from convplan.codegen.ir.sizes import bounds, larger, smaller, typical, varies
from convplan.codegen.ir.statements import MAX_ROWS

MAX_FILTER_BYTES = 256 << 20  # the most for a transformed filter, or for its partial gradients
_MOST_ROUND_BYTES = 256 << 20


def images_per_round(image_bytes: int, round_bytes: int) -> int:
    """How many images of typical size fill `round_bytes`. Fewer, if at their largest they would take far more."""
    return max(min(round_bytes // typical(image_bytes), _MOST_ROUND_BYTES // bounds(image_bytes)[1]), 1)


def count_blocks(sizes: Sequence[int], block: Sequence[int]) -> int:
    """How many blocks cover a box of these sizes."""
    count = 1
    for size, each in zip(sizes, block, strict=True):
        count *= ceil_div(size, each)
    return count


def count_bands(sizes: Sequence[int], block: Sequence[int]) -> int:
    """How many bands of whole rows the blocks form. Tall blocks that lie side by side are one band."""
    axes = next((axis + 1 for axis, size in enumerate(block) if size > 1), len(block))
    return count_blocks(sizes[:axes], block[:axes])


def has_row_table(block: Sequence[int]) -> bool:
    """Whether the pixels of a block lie along several axes, so that a tile looks its rows up."""
    return sum(size > 1 for size in block) > 1


def stretched(totals: Sequence[int], block: Sequence[int], threads: int, multiple: int = 1) -> list[int]:
    """Adapt `block`, which was planned for the typical `totals`, to the totals at run time.

    Along each axis that varies, the blocks stay nearly equal, and as easy to share between the threads. They may grow
    by a quarter. Along the innermost axis they take a multiple of `multiple` points.
    """
    largest = [size + size // 4 if varies(total) else size for total, size in zip(totals, block, strict=True)]
    if math.prod(largest) > MAX_ROWS:
        largest = list(block)
    found = []
    for axis, (total, size, most) in enumerate(zip(totals, block, largest, strict=True)):
        if varies(total) and size > 1:
            count = larger(ceil_div(total - (most - size), size), 1)
            count = round_up(count, math.gcd(ceil_div(typical(total), size), threads))
            unit = multiple if axis == len(block) - 1 else 1
            size = smaller(round_up((total - 1) // count + 1, unit), most)
        found.append(size)
    return found


def describe_block(block: Sequence[int]) -> str:
    return "x".join(str(size) for size in block)


def even_size(total: int, wish: float) -> int:
    """The size near `wish` that cuts `total` into nearly equal blocks."""
    blocks = ceil_div(total, max(math.ceil(wish), 1))
    return ceil_div(total, blocks)


def even_sizes(total: int, wishes: Sequence[float]) -> list[int]:
    """The `even_size` for each wish, without repeats."""
    return list(dict.fromkeys(even_size(total, wish) for wish in wishes))


def in_even_runs(name: str, span: Range, most: int) -> tuple[Range, Range]:
    """Cut `span` into equal runs of at most about `most` values. Returns what `Range.in_runs` does."""
    return span.in_runs(name, even_size(max(span.count.high, 1), most))


def shares(total: int, threads: int, least: int, most: int) -> list[float]:
    """Block sizes, each twice the last, that cut `total` into a number of blocks that suits `threads`."""
    sizes = [total / threads * 2.0**i for i in range(-48, threads.bit_length() + 1)]
    in_range = [size for size in sizes if min(least, total) <= size <= most]
    return in_range or [min(least, total)]


def boxes(sizes: Sequence[int], wishes: Sequence[float], multiple: int = 1) -> Iterator[tuple[int, ...]]:
    """Block shapes with about each wished number of points, filled from the innermost axis outward.

    Where a block cuts the innermost axis, it takes a multiple of `multiple` points.
    """
    seen = set()
    for wish in wishes:
        box: list[int] = []
        for size in reversed(sizes):
            length = even_size(size, wish / math.prod(box))
            is_innermost = not box
            if is_innermost:
                length = min(round_up(length, multiple), size)
            box.insert(0, length)
        if tuple(box) not in seen:
            seen.add(tuple(box))
            yield tuple(box)


def part_counts(threads: int, blocks: int, most: int) -> list[int]:
    """The numbers of parts worth trying for a sum that has only `blocks` independent results."""
    wishes = [1]
    if threads > 1:
        wishes.append(threads // math.gcd(threads, blocks))  # the fewest that give all threads equally many items
        wishes.append(ceil_div(4 * threads, blocks))  # about four items for each thread
    if threads > 2:
        wishes.append(2 * wishes[1])
    return list(dict.fromkeys(min(wish, most) for wish in wishes))
