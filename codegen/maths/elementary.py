"""Elementary functions of f32 and f64 values, accurate to a few ulp with or without fused multiply-add.

No coefficient is tabulated: `_fit` derives each polynomial on first use from the function that it stands for.
"""

from __future__ import annotations

import decimal
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from convplan.codegen.maths.arithmetic import N
from convplan.codegen.maths.casts import WIDE_FLOATS, absolute, at_least, bits_kind, clamp, exponent_bias, times_sign

_DIGITS = decimal.Context(prec=60, rounding=decimal.ROUND_HALF_EVEN, traps=[])  # whatever the caller's context is
_PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494")
_LN2 = Fraction(_DIGITS.ln(2))
_TAIL_CENTRE = 3  # the argument that `_scaled_normal_tail` maps to the middle of its range
# The intervals on which polynomials are fitted, each a little wider than what the range reduction leaves.
_EXP_INTERVAL = (-0.35, 0.35)  # ln(2) / 2
_LOG_INTERVAL = (0.0, 0.0295)  # ((sqrt(2) - 1) / (sqrt(2) + 1))^2
_SINE_INTERVAL = (0.0, 0.62)  # (pi / 4)^2
_COARSE_TAIL_INTERVAL = (0.0, 3.0)  # beyond it the tail is so small that an extrapolation will do
_ERF_SERIES_END, _ERF_TERMS = 0.75, {"f32": 9, "f64": 15}
_COARSE_TAIL_END = 5.5  # from here on the tail is lost beside 1
GELU_TANH_WEIGHTS = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # the weights of x and x^3


@dataclass(frozen=True)
class _Precision:
    exp_terms: int
    log_terms: int
    sine_terms: int  # for the cosine too
    tail_terms: int
    underflow: float  # exp(-x) is zero from here on, even multiplied by x
    saturation: float  # exp(-x) is lost beside 1 from here on
    quadrant_bits: int  # sin and cos reduce arguments of up to 2 ** quadrant_bits themselves


_PRECISIONS = {
    "f32": _Precision(
        exp_terms=5,
        log_terms=3,
        sine_terms=3,
        tail_terms=11,
        underflow=112.0,
        saturation=20.0,
        quadrant_bits=12,
    ),
    "f64": _Precision(
        exp_terms=11,
        log_terms=7,
        sine_terms=6,
        tail_terms=24,
        underflow=760.0,
        saturation=40.0,
        quadrant_bits=20,
    ),
}


def exp(x: N) -> N:
    limit = _PRECISIONS[x.kind].underflow
    exponent, excess = _reduce_exp(clamp(x, -limit, limit))
    # In two factors, so that only their product overflows or underflows.
    half = exponent >> 1
    power = _power_of_two(exponent - half, x.kind)
    return power.fma(excess, power) * _power_of_two(half, x.kind)


def decay(x: N) -> N:
    """exp(x) for x <= 0."""
    head, scale = _decay_factors(at_least(x, -_PRECISIONS[x.kind].underflow))
    return head * scale


def flushed_decay(x: N) -> N:
    """exp(x) for x <= 0, or zero where that would be subnormal. It is cheaper than `decay`, and so are its products."""
    exponent, excess = _reduce_exp(at_least(x, -exponent_bias(WIDE_FLOATS[x.kind]) * math.log(2)))
    power = _power_of_two(exponent, x.kind)
    return power.fma(excess, power)


def expm1_of_negative(x: N) -> N:
    """exp(x) - 1 for x < 0."""
    exponent, excess = _reduce_exp(at_least(x, -_PRECISIONS[x.kind].saturation))
    power = _power_of_two(exponent, x.kind)
    return power.fma(excess, power - 1.0)


def tanh(x: N) -> N:
    change = expm1_of_negative(absolute(x) * -2.0)
    return times_sign(absolute(change) / (change + 2.0), x)


def sigmoid(x: N) -> N:
    precision = _PRECISIONS[x.kind]
    head, scale = _decay_factors(-absolute(clamp(x, -precision.underflow, precision.saturation)))
    small = head * scale
    return (x < 0.0).select(small, 1.0) / (small + 1.0)


def sigmoid_and_slope(x: N) -> tuple[N, N]:
    """sigmoid(x) and its derivative. The derivative is not computed from 1 - sigmoid(x), which would cancel."""
    small = decay(-absolute(x))
    larger = x.constant(1.0) / (small + 1.0)
    smaller = small * larger
    return (x < 0.0).select(smaller, larger), smaller * larger


def silu(x: N) -> N:
    """x * sigmoid(x), as x / (1 + exp(-x)) wherever that exponential is finite."""
    precision = _PRECISIONS[x.kind]
    exponent, excess = _reduce_exp(at_least(-x, -precision.saturation))
    power = _power_of_two(exponent, x.kind)

    def far_tail() -> N:
        distance = absolute(at_least(x, -precision.underflow))
        return _ramp(x) - _logistic_shortfall(distance, -distance)

    overflow = (exponent_bias(WIDE_FLOATS[x.kind]) - 1) * math.log(2)
    return (x / power.fma(excess, power + 1.0)).patched(x < -overflow, far_tail)


def gelu_tanh(x: N) -> N:
    """x * (1 + tanh(z)) / 2 with z = sqrt(2 / pi) * (x + 0.044715 x^3), as x * sigmoid(2 z), which does not cancel.

    In the negative tail the rounding of z is magnified |2 z| times, much as that of x itself is.
    """
    precision = _PRECISIONS[x.kind]
    linear, cubic = GELU_TANH_WEIGHTS
    # Beyond these the cubic term alone makes the sigmoid 0 or 1.
    low = round((precision.underflow / cubic) ** (1 / 3), 1)
    high = round((precision.saturation / cubic) ** (1 / 3), 1)
    distance = absolute(clamp(x, -low, high))
    return _ramp(x) - _logistic_shortfall(distance, (distance * distance).fma(-cubic, -linear) * distance)


def gelu(x: N) -> N:
    """x times the probability that a standard normal variable is below x."""
    distance, head, scale = _bell(x)
    ratio = distance / (distance + _TAIL_CENTRE)
    return _ramp(x) - _tail_over_bell(ratio) * ratio * head * scale


def gelu_coarse(x: N) -> N:
    """`gelu` to within a few ulp of x, not of the result. In float32 that halves the work.

    Its negative tail ends in zeros, where `gelu` gives subnormal numbers that slow the next layer down.
    """
    if x.kind != "f32":
        return gelu(x)
    distance = absolute(x)
    logarithm = _polynomial(distance, _fit(_log2_of_normal_tail, *_COARSE_TAIL_INTERVAL, 9))
    twos, exponent = _nearest_whole(logarithm, 1.0)
    power = _polynomial(logarithm - twos, _fit(_exp2, -0.5, 0.5, 6)) * _power_of_two(exponent, x.kind)
    tail = (distance < _COARSE_TAIL_END).select(power, 0.0)
    return x * (x < 0.0).select(tail, x.constant(1.0) - tail)


def erf(x: N) -> N:
    """The error function: its series near zero, and beyond that 1 minus both tails of the normal distribution."""
    powers = range(_ERF_TERMS[x.kind])
    series = tuple(2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in powers)
    distance, head, scale = _bell(absolute(x) * math.sqrt(2))
    inverse = x.constant(1.0) / (distance + _TAIL_CENTRE)
    far = (_tail_over_bell(distance * inverse) * inverse * head * scale).fma(-2.0, 1.0)
    return (absolute(x) < _ERF_SERIES_END).select(_polynomial(x * x, series) * x, times_sign(far, x))


def gelu_slope(x: N) -> N:
    distance, head, scale = _bell(x)
    inverse = x.constant(1.0) / (distance + _TAIL_CENTRE)
    tail = _tail_over_bell(distance * inverse) * inverse
    on_the_left = distance.fma(-1 / math.sqrt(2 * math.pi), tail) * head * scale
    return (x < 0.0).select(on_the_left, x.constant(1.0) - on_the_left)


def _bell(x: N) -> tuple[N, N, N]:
    """Returns |x|, clamped to the range that matters, and two factors of exp(-x^2 / 2)."""
    element, precision = WIDE_FLOATS[x.kind], _PRECISIONS[x.kind]
    distance = absolute(clamp(x, -math.sqrt(2 * precision.underflow), math.sqrt(2 * precision.saturation)))
    # exp would magnify the rounding of the square, so square the leading bits exactly and pass the rest separately.
    leading_mask = -(1 << (element.mantissa_bits // 2 + 1))
    leading = (distance.bitcast(bits_kind(element)) & leading_mask).bitcast(x.kind)
    return distance, *_decay_factors(leading * leading * -0.5, (leading - distance) * (leading + distance) * 0.5)


def _tail_over_bell(ratio: N) -> N:
    """`_scaled_normal_tail`, given x / (x + c)."""
    precision = _PRECISIONS[ratio.kind]
    furthest = math.sqrt(2 * precision.underflow)
    tail = _fit(_scaled_normal_tail, -0.5, furthest / (furthest + _TAIL_CENTRE) - 0.5, precision.tail_terms)
    return _polynomial(ratio - 0.5, tail)


def log(x: N) -> N:
    element = WIDE_FLOATS[x.kind]
    integer, width = bits_kind(element), element.mantissa_bits
    subnormal = x < 2.0 ** (1 - exponent_bias(element))
    bits = subnormal.select(x * 2.0**width, x).bitcast(integer)
    # x = 2^exponent * (1 + excess), with 1 + excess between sqrt(1/2) and sqrt(2).
    exponent = (bits - x.constant(math.sqrt(0.5)).bitcast(integer)) >> width
    excess = (bits - (exponent << width)).bitcast(x.kind) - 1.0
    twos = subnormal.select(exponent - width, exponent).to("i32").to(x.kind)
    # log(1 + excess) = 2 atanh(ratio), and 2 ratio = excess - ratio * excess leaves the leading term exact.
    ratio = excess / (excess + 2.0)
    square = ratio * ratio
    series = _polynomial(square, _fit(_atanh_remainder, *_LOG_INTERVAL, _PRECISIONS[x.kind].log_terms))
    ln2_high, ln2_low = _split(_LN2, width - element.exponent_bits, 2)
    result = twos.fma(ln2_high, ratio.fma(series.fma(square, -excess), twos * ln2_low) + excess)
    special = x.eq(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def softplus(x: N) -> N:
    """log(1 + exp(x)). What adding 1 rounds away is put back after the logarithm."""
    small = decay(-absolute(x))
    rounded = small + 1.0
    return at_least(x, 0.0) + (log(rounded) + (small - (rounded - 1.0)) / rounded)


def sin(x: N) -> N:
    return _with_huge_arguments(times_sign(_shifted_sine(absolute(x), 0), x), x, "sin")


def cos(x: N) -> N:
    return _with_huge_arguments(_shifted_sine(absolute(x), 1), x, "cos")


def _with_huge_arguments(result: N, x: N, name: str) -> N:
    """`result`, except that the maths library takes over where `x` is too large for our range reduction."""
    return result.patched(absolute(x) > 2.0 ** _PRECISIONS[x.kind].quadrant_bits, lambda: x.library(name))


def _shifted_sine(x: N, quadrants: int) -> N:
    """sin(x + quadrants * pi / 2) for x >= 0."""
    element, precision = WIDE_FLOATS[x.kind], _PRECISIONS[x.kind]
    count, quadrant = _nearest_whole(x, 2 / math.pi)
    # Four parts of pi / 2 keep the result's relative accuracy next to its zeros.
    for part in _split(Fraction(_PI) / 2, element.mantissa_bits + 1 - precision.quadrant_bits, 4):
        x = count.fma(-part, x)
    square = x * x
    sine_series = _fit(_sine_remainder, *_SINE_INTERVAL, precision.sine_terms)
    cosine_series = _fit(_cosine_remainder, *_SINE_INTERVAL, precision.sine_terms)
    sine = (x * square).fma(_polynomial(square, sine_series), x)
    cosine = _polynomial(square, (1.0, -0.5, *cosine_series))
    if quadrants:
        quadrant = quadrant + quadrants
    # Bit 1 of the quadrant is the sign, and bit 0 chooses between sine and cosine.
    sign = (quadrant << (8 * element.size - 2)).bitcast(x.kind)
    return times_sign((quadrant & 1).eq(0).select(sine, cosine), sign)


def _ramp(x: N) -> N:
    """The asymptotes of x * gate(x). As in that product, negative numbers give -0 and minus infinity gives NaN."""
    return x * (x < 0.0).select(0.0, x.constant(1.0))


def _logistic_shortfall(distance: N, argument: N) -> N:
    """distance * sigmoid(argument) for argument <= 0, accurate even where the sigmoid alone would be subnormal."""
    head, scale = _decay_factors(argument)
    return distance * head / head.fma(scale, 1.0) * scale


def _decay_factors(x: N, correction: N | None = None) -> tuple[N, N]:
    """Two normal numbers whose product is exp(x + correction) for x <= 0, so that only that product underflows."""
    exponent, excess = _reduce_exp(x, correction)
    lift = exponent_bias(WIDE_FLOATS[x.kind]) // 2
    power = _power_of_two(exponent, x.kind, lift)
    return power.fma(excess, power), x.constant(2.0**-lift)


def _reduce_exp(x: N, correction: N | None = None) -> tuple[N, N]:
    """exp(x + correction) as 2^exponent * (1 + excess). Only the low bits of the integer `exponent` are meaningful."""
    element = WIDE_FLOATS[x.kind]
    twos, exponent = _nearest_whole(x if correction is None else x + correction, float(1 / _LN2))
    ln2_high, ln2_low = _split(_LN2, element.mantissa_bits - element.exponent_bits, 2)
    rest = twos.fma(-ln2_high, x)
    rest = twos.fma(-ln2_low, rest) if correction is None else rest + twos.fma(-ln2_low, correction)
    series = _polynomial(rest, _fit(_exp_remainder, *_EXP_INTERVAL, _PRECISIONS[x.kind].exp_terms))
    return exponent, (rest * rest).fma(series, rest)


def _nearest_whole(x: N, factor: float) -> tuple[N, N]:
    """The whole number nearest to x * factor: as a float, and in the low bits of an integer."""
    element = WIDE_FLOATS[x.kind]
    anchor = 1.5 * 2.0**element.mantissa_bits  # its last place is 1
    anchored = x.fma(factor, anchor)
    return anchored - anchor, anchored.bitcast(bits_kind(element))


def _power_of_two(exponent: N, kind: str, more: int = 0) -> N:
    element = WIDE_FLOATS[kind]
    return ((exponent + (more + exponent_bias(element))) << element.mantissa_bits).bitcast(kind)


def _polynomial(x: N, coefficients: tuple[float, ...]) -> N:
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _split(number: Fraction, bits: int, count: int) -> list[float]:
    """`count` floats that sum to `number`. All but the last have only `bits` bits, so small multiples are exact."""
    parts = []
    for _ in range(count - 1):
        step = Fraction(2) ** (math.frexp(number)[1] - bits)
        parts.append(round(number / step) * step)
        number -= parts[-1]
    return [*map(float, parts), float(number)]


@functools.cache
def _fit(function: Callable[[Decimal], Decimal], low: float, high: float, terms: int) -> tuple[float, ...]:
    """The polynomial that equals `function` at the Chebyshev nodes of an interval, which is close to the best one.

    Coefficients come lowest first. Nodes are rounded so that the result does not depend on the platform's cosine.
    """
    with decimal.localcontext(_DIGITS):
        angles = (math.pi * (i + 0.5) / terms for i in range(terms))
        points = [(low + high + (high - low) * math.cos(angle)) / 2 for angle in angles]
        nodes = [Decimal(f"{point:.6f}") for point in points]
        differences = [function(node) for node in nodes]
        for order in range(1, terms):  # Newton's divided differences
            for i in reversed(range(order, terms)):
                differences[i] = (differences[i] - differences[i - 1]) / (nodes[i] - nodes[i - order])
        # Expand Newton's form: each step multiplies by (x - node) and adds the difference.
        coefficients: list[Decimal] = []
        for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
            pairs = zip([difference, *coefficients], [*coefficients, Decimal(0)], strict=True)
            coefficients = [raised - node * kept for raised, kept in pairs]
        return tuple(map(float, coefficients))


def _series(x: Decimal, divisor: Callable[[int], int], terms: int = 24) -> Decimal:
    """The sum of x^k / divisor(k) over the first `terms` values of k."""
    total = Decimal(0)
    for k in reversed(range(terms)):
        total = total * x + Decimal(1) / divisor(k)
    return total


def _exp_remainder(x: Decimal) -> Decimal:
    """(exp(x) - 1 - x) / x^2."""
    return _series(x, lambda k: math.factorial(k + 2))


def _atanh_remainder(square: Decimal) -> Decimal:
    """2 (atanh(x) - x) / x^3."""
    return 2 * _series(square, lambda k: 2 * k + 3)


def _sine_remainder(square: Decimal) -> Decimal:
    """(sin(x) - x) / x^3."""
    return -_series(-square, lambda k: math.factorial(2 * k + 3))


def _cosine_remainder(square: Decimal) -> Decimal:
    """(cos(x) - 1 + x^2 / 2) / x^4."""
    return _series(-square, lambda k: math.factorial(2 * k + 4))


def _scaled_normal_tail(position: Decimal) -> Decimal:
    """(x + c) exp(x^2 / 2) P(normal > x), where position = x / (x + c) - 1/2. It is smooth all the way to infinity."""
    x = _TAIL_CENTRE * (1 + 2 * position) / (1 - 2 * position)
    if x < 4:
        integral = x * _series(x * x, lambda k: math.prod(range(1, 2 * k + 2, 2)), 80)
        return (x + _TAIL_CENTRE) * ((x * x / 2).exp() / 2 - integral / (2 * _PI).sqrt())
    fraction = x  # Laplace's continued fraction, where the series would cancel
    for k in range(100, 0, -1):
        fraction = x + k / fraction
    return (x + _TAIL_CENTRE) / fraction / (2 * _PI).sqrt()


def _log2_of_normal_tail(x: Decimal) -> Decimal:
    scaled = _scaled_normal_tail(x / (x + _TAIL_CENTRE) - Decimal("0.5"))
    return ((scaled / (x + _TAIL_CENTRE)).ln() - x * x / 2) / Decimal(2).ln()


def _exp2(x: Decimal) -> Decimal:
    return Decimal(2) ** x
