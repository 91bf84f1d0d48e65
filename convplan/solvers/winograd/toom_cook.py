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

from convplan.codegen.ir.statements import Matrix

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
    amplification: float  # the rounding error over that of the direct algorithm, on random data
    divisor: int  # integer matrices give this multiple of the result


def most_products(integer: bool) -> int:
    return len(_INTEGER_POINTS) + 1 if integer else max(_POINTS)


@functools.cache
def filtering(outputs: int, taps: int, integer: bool = False, with_zero: bool = False) -> Filtering:
    """The matrices of F(outputs, taps). `with_zero` asks for zero among the interpolation points."""
    if outputs == 1 and taps > 1:
        return _plain_products(taps)
    size = outputs + taps - 1
    finite = _INTEGER_POINTS[: size - 1] if integer else _real_points(size, with_zero)
    points = [Fraction(point) for point in finite]  # the last product is for the point at infinity

    # Lagrange interpolation: for each point, the polynomial that is zero at the others, and its value at that point.
    polynomials, scales = [], []
    for point in points:
        others = [other for other in points if other != point]
        polynomials.append(_polynomial(others, size))
        scales.append(math.prod((point - other for other in others), start=Fraction(1)))
    b = (*polynomials, _polynomial(points, size))
    scales.append(Fraction(1))

    ones = [Fraction(1)] * size
    if integer:  # scale A so that it holds whole numbers, and divide the result at the very end
        divisor = math.lcm(*(int(scale) for scale in scales))
        a = _powers(points, outputs, [divisor / scale for scale in scales])
        return Filtering(a, _powers(points, taps, ones), b, amplification=0, divisor=divisor)
    # The divisions go to the filter, where they are done least often.
    a = _powers(points, outputs, ones)
    g = _powers(points, taps, [1 / scale for scale in scales])
    return _real_filtering(a, g, b)


@functools.cache
def phase_by_phase(outputs: int, taps: int, stride: int) -> Filtering:
    """The matrices for a strided filter whose phases each have their own points, and so may differ in their taps.

    The transform reads all inputs of the tile. With two outputs it is local, and three taps at stride 2 take 5
    products.
    """
    inputs = (outputs - 1) * stride + taps
    a: list[tuple[float, ...]] = []
    g, b = [], []
    for phase in range(stride):
        own = filtering(outputs, len(range(phase, taps, stride)), with_zero=True)
        a += own.outputs
        g += [_spread(row, phase, stride, taps) for row in own.taps]
        b += [_spread(row, phase, stride, inputs) for row in own.inputs]
    return _real_filtering(tuple(a), tuple(g), tuple(b))


def _spread(row: Sequence[float], first: int, step: int, length: int) -> tuple[float, ...]:
    spread = [0.0] * length
    spread[first::step] = row
    return tuple(spread)


def _real_filtering(a: Matrix, g: Matrix, b: Matrix) -> Filtering:
    energy = sum(math.prod(map(_energy, rows)) for rows in zip(a, g, b, strict=True))
    return Filtering(a, g, b, amplification=math.sqrt(energy / (len(a[0]) * len(g[0]))), divisor=1)


def _powers(points: Sequence[Fraction], count: int, factors: Sequence[Fraction]) -> Matrix:
    """A row of `count` powers for each point and then for infinity, each row times its factor."""
    rows = []
    for point, factor in zip(points, factors[:-1], strict=True):
        rows.append(tuple(float(point**i * factor) for i in range(count)))
    at_infinity = [0.0] * (count - 1) + [float(factors[-1])]
    return (*rows, tuple(at_infinity))


def _energy(row: Sequence[float]) -> float:
    return sum(x * x for x in row)


def _real_points(size: int, with_zero: bool) -> list[float]:
    if with_zero and size in _UNPAIRED_POINTS:
        return [*_real_points(size - 1, with_zero), _UNPAIRED_POINTS[size]]
    pairs: list[float] = []
    for point in _POINTS[size]:
        pairs += [point, -point]
    return pairs if size % 2 else [0, *pairs]


def _plain_products(taps: int) -> Filtering:
    """F(1, r), which transforms nothing: it lets a tile be direct along one of its axes."""
    identity = tuple(tuple(float(i == j) for j in range(taps)) for i in range(taps))
    return Filtering(((1.0,),) * taps, identity, identity, amplification=1, divisor=1)


def _polynomial(roots: list[Fraction], size: int) -> tuple[float, ...]:
    """The coefficients of the product of (x - root), lowest power first."""
    coefficients = [Fraction(1)] + [Fraction(0)] * (size - 1)
    for root in roots:
        shifted = [Fraction(0), *coefficients[:-1]]
        coefficients = [lower - root * own for lower, own in zip(shifted, coefficients, strict=True)]
    return tuple(float(coefficient) for coefficient in coefficients)
