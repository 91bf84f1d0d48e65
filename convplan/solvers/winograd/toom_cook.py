"""Winograd's minimal filtering along one axis, with matrices generated from interpolation points.

F(m, r) gives m outputs of an r-tap filter from m + r - 1 products. With the three matrices below,

    sum over i, t of outputs[i] * taps[t] * inputs[i + t] = sum over p of (A outputs)[p] * (G taps)[p] * (B inputs)[p]

so any one of the three sides is the transpose of its matrix applied to the product of the other two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from convplan.codegen.program import Matrix

# For each number of products, the positive points. Each stands with its negative, which halves the additions, and
# infinity joins them; so does zero if the number is even. They have few bits, so A and B are exact, and were found by
# searching multiples of 1/8 for the least `amplification`.
_POINTS = {1: (), 2: (), 3: (1,), 4: (1,), 5: (0.375, 1.25), 6: (0.625, 1.5), 7: (0.25, 0.875, 1.75), 8: (0.5, 1, 2)}
# With zero among its points, F(2, r) is local: each of its outputs reads only its own window. For an odd number of
# products, that takes the points of the number before, and this one more.
_UNPAIRED_POINTS = {3: 1, 5: 2, 7: 3}
_INTEGER_POINTS = (0, 1, -1, 2)  # with more, transformed bytes would not fit in 16 bits


class Filtering(NamedTuple):
    outputs: Matrix  # A
    taps: Matrix  # G
    inputs: Matrix  # B
    amplification: float  # of rounding errors in the products, over the plain algorithm's, on random data
    divisor: int  # integer matrices give this multiple of the result


def most_products(integer: bool) -> int:
    return len(_INTEGER_POINTS) + 1 if integer else max(_POINTS)


@functools.cache
def filtering(outputs: int, taps: int, integer: bool = False, with_zero: bool = False) -> Filtering:
    """F(outputs, taps). `with_zero` asks for zero among the points."""
    if outputs == 1 and taps > 1:
        return _plain_products(taps)
    size = outputs + taps - 1
    points = [Fraction(point) for point in (_INTEGER_POINTS[: size - 1] if integer else _real_points(size, with_zero))]
    others = [[q for q in points if q != p] for p in points]
    scales = [math.prod((p - q for q in rest), start=Fraction(1)) for p, rest in zip(points, others, strict=True)]

    def powers(count: int, factors: Sequence[Fraction]) -> Matrix:
        rows = [*([p**i for i in range(count)] for p in points), [Fraction(i == count - 1) for i in range(count)]]
        return tuple(tuple(float(x * factor) for x in row) for row, factor in zip(rows, factors, strict=True))

    # The divisions of the interpolation go to the filter, where they are done least often. Integers put them off.
    divisor = math.lcm(*map(int, scales)) if integer else 1
    plain, divided = [Fraction(1)] * size, [divisor / scale for scale in (*scales, Fraction(1))]
    a, g = powers(outputs, divided if integer else plain), powers(taps, plain if integer else divided)
    b = tuple(_polynomial(roots, size) for roots in (*others, points))
    energy = sum(math.prod(sum(x * x for x in row) for row in rows) for rows in zip(a, g, b, strict=True))
    return Filtering(a, g, b, 0 if integer else math.sqrt(energy / (outputs * taps)), divisor)


def _real_points(size: int, with_zero: bool) -> list[float]:
    if with_zero and size in _UNPAIRED_POINTS:
        return [*_real_points(size - 1, with_zero), _UNPAIRED_POINTS[size]]
    pairs = [sign * point for point in _POINTS[size] for sign in (1, -1)]
    return pairs if size % 2 else [0, *pairs]


def _plain_products(taps: int) -> Filtering:
    """F(1, r), which transforms nothing: it lets a tile be direct along one of its axes."""
    identity = tuple(tuple(float(i == j) for j in range(taps)) for i in range(taps))
    return Filtering(((1.0,),) * taps, identity, identity, amplification=1, divisor=1)


def _polynomial(roots: list[Fraction], size: int) -> tuple[float, ...]:
    coefficients = [Fraction(1)] + [Fraction(0)] * (size - 1)
    for root in roots:
        shifted = [Fraction(0), *coefficients[:-1]]
        coefficients = [lower - root * own for lower, own in zip(shifted, coefficients, strict=True)]
    return tuple(map(float, coefficients))
