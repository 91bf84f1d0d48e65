"""Moves values between the lanes of vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from convplan.codegen.cpu.builder import LlvmValue
from convplan.codegen.ir.index import power_of_two_at_least

SMALLEST_TRANSPOSE = 4


def concatenate(vectors: Sequence[LlvmValue]) -> LlvmValue:
    """Join vectors of equal length end to end. The last is repeated until their number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = power_of_two_at_least(len(vectors)) // 2
    vectors = [*vectors, *[vectors[-1]] * (2 * half - len(vectors))]
    low, high = concatenate(vectors[:half]), concatenate(vectors[half:])
    return low.shuffle(range(2 * low.lanes), high)


def interleave(vectors: Sequence[LlvmValue]) -> LlvmValue:
    """The first lane of each vector, then the second of each, and so on."""
    lanes = vectors[0].lanes
    return concatenate(vectors).shuffle([vector * lanes + i for i in range(lanes) for vector in range(len(vectors))])


def across_lanes(value: LlvmValue, combine: Callable[[LlvmValue, LlvmValue], LlvmValue]) -> LlvmValue:
    """Reduce a vector to one lane, halving it in a fixed order."""
    while value.lanes > 1:
        half = value.lanes // 2
        value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
    return value


def transpose(rows: list[LlvmValue]) -> list[LlvmValue]:
    """Transpose a square block: first within each 4 by 4 tile, where x86 shuffles are cheapest, then between tiles."""
    rows = _unpack(_unpack(rows))
    side = SMALLEST_TRANSPOSE
    while side < len(rows):
        rows = _exchange_tiles(rows, side)
        side *= 2
    return rows


def _unpack(rows: list[LlvmValue]) -> list[LlvmValue]:
    """Within each 4 by 4 tile, interleave row 0 with row 2 and row 1 with row 3. Done twice, that transposes it."""
    count = len(rows)
    low_halves: list[int] = []
    for tile in range(0, count, 4):
        low_halves += [tile, count + tile, tile + 1, count + tile + 1]
    high_halves = [pick + 2 for pick in low_halves]
    result = []
    for top in range(0, count, 4):
        for i in (top, top + 1):
            result.append(rows[i].shuffle(low_halves, rows[i + 2]))
            result.append(rows[i].shuffle(high_halves, rows[i + 2]))
    return result


def _exchange_tiles(rows: list[LlvmValue], side: int) -> list[LlvmValue]:
    """In each square of four tiles of this side, exchange the top right tile and the bottom left one."""
    count = len(rows)
    left_tiles = [count + i - side if i & side else i for i in range(count)]
    right_tiles = [pick + side for pick in left_tiles]
    result = []
    for i in range(count):
        upper, lower = rows[i & ~side], rows[i | side]
        result.append(upper.shuffle(right_tiles if i & side else left_tiles, lower))
    return result
