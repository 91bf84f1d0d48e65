"""Winograd's minimal filtering along one axis, with matrices generated from interpolation points.

F(m, r) gives m outputs of an r-tap filter from m + r - 1 products. With the three matrices below,

    sum over i, t of outputs[i] * taps[t] * inputs[i + t] = sum over p of (A outputs)[p] * (G taps)[p] * (B inputs)[p]

so any one of the three sides is the transpose of its matrix applied to the product of the other two.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import NamedTuple

from convplan.codegen.program import Matrix

# For each number of products, the positive points. Each stands with its negative, which halves the additions, and
# infinity joins them; so does zero if the number is even. They have few bits, so A and B are exact, and were found by
# searching such numbers for the least `amplification`.
_POINTS = {1: (), 2: (), 3: (1,), 4: (1,), 5: (0.375, 1.25), 6: (0.625, 1.5), 7: (0.25, 0.875, 1.75), 8: (0.5, 1, 2)}
MAX_PRODUCTS = max(_POINTS)


class Filtering(NamedTuple):
    outputs: Matrix  # A
    taps: Matrix  # G
    inputs: Matrix  # B
    amplification: float  # of rounding errors in the products, over the plain algorithm's, on random data


@functools.cache
def filtering(outputs: int, taps: int) -> Filtering:
    size = outputs + taps - 1
    points = [Fraction(0)] * (1 - size % 2) + [sign * Fraction(p) for p in _POINTS[size] for sign in (1, -1)]

    def powers(count: int, scales: list[Fraction]) -> Matrix:
        finite = (tuple(float(p**i / scale) for i in range(count)) for p, scale in zip(points, scales, strict=True))
        return (*finite, (0.0,) * (count - 1) + (1.0,))

    others = [[q for q in points if q != p] for p in points]
    scales = [math.prod((p - q for q in rest), start=Fraction(1)) for p, rest in zip(points, others, strict=True)]
    a, g = powers(outputs, [Fraction(1)] * len(points)), powers(taps, scales)
    b = tuple(_polynomial(roots, size) for roots in (*others, points))
    energy = sum(math.prod(sum(x * x for x in row) for row in rows) for rows in zip(a, g, b, strict=True))
    return Filtering(a, g, b, math.sqrt(energy / (outputs * taps)))


def _polynomial(roots: list[Fraction], size: int) -> tuple[float, ...]:
    coefficients = [Fraction(1)] + [Fraction(0)] * (size - 1)
    for root in roots:
        coefficients = [lower - root * own for lower, own in zip([0, *coefficients], coefficients, strict=False)]
    return tuple(map(float, coefficients))
