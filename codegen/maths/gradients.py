"""The backward pass of each post-op. Where a derivative does not exist, these take the value that PyTorch takes.

Each function is given the gradient of the post-op's result, then the post-op's own operands.
"""

from __future__ import annotations

import math

from convplan.codegen.maths import elementary
from convplan.codegen.maths.arithmetic import N
from convplan.codegen.maths.casts import clamp as clamped


def relu(g: N, x: N) -> N:
    return (x <= 0.0).select(0.0, g)


def clamp(g: N, x: N, low: float, high: float) -> N:
    return ((x >= low) & (x <= high)).select(g, 0.0)


def hardtanh(g: N, x: N, low: float, high: float) -> N:
    return ((x > low) & (x < high)).select(g, 0.0)


def hardsigmoid(g: N, x: N) -> N:
    return hardtanh(g * (1 / 6), x, -3.0, 3.0)


def leaky_relu(g: N, x: N, slope: N | float) -> N:
    return (x > 0.0).select(g, g * slope)


def of_slope(g: N, x: N, slope: N) -> N:
    return (x > 0.0).select(0.0, g * x)


def elu(g: N, x: N, alpha: float) -> N:
    return (x > 0.0).select(g, g * (elementary.exp(x) * alpha))


def gelu(g: N, x: N) -> N:
    return g * elementary.gelu_slope(x)


def erf(g: N, x: N) -> N:
    return g * (elementary.decay(-(x * x)) * (2 / math.sqrt(math.pi)))


def none(g: N, *operands: N) -> N:
    """The gradient of a post-op that is flat between its steps."""
    return g.constant(0.0)


def gelu_tanh(g: N, x: N) -> N:
    linear, cubic = elementary.GELU_TANH_WEIGHTS
    x = clamped(x, -30.0, 30.0)  # the slope is 0 or 1 long before, and the cube must not overflow
    gate, gate_slope = elementary.sigmoid_and_slope((x * x).fma(cubic, linear) * x)
    return g * gate_slope.fma((x * x).fma(3 * cubic, linear) * x, gate)


def silu(g: N, x: N) -> N:
    gate, gate_slope = elementary.sigmoid_and_slope(x)
    return g * gate_slope.fma(x, gate)


def sigmoid(g: N, x: N) -> N:
    return g * elementary.sigmoid_and_slope(x)[1]


def softplus(g: N, x: N) -> N:
    return g * elementary.sigmoid(x)


def tanh(g: N, x: N) -> N:
    return g * (elementary.sigmoid_and_slope(x * 2.0)[1] * 4.0)


def hardswish(g: N, x: N) -> N:
    return (x <= -3.0).select(0.0, (x >= 3.0).select(g, g * x.fma(1 / 3, 0.5)))


def absolute(g: N, x: N) -> N:
    return g * (x > 0.0).select(1.0, (x < 0.0).select(-1.0, x.constant(0.0)))


def square(g: N, x: N) -> N:
    return g * (x + x)


def sqrt(g: N, x: N) -> N:
    return g / (x.sqrt() * 2.0)


def rsqrt(g: N, x: N) -> N:
    return g * -0.5 / (x * x.sqrt())


def exp(g: N, x: N) -> N:
    return g * elementary.exp(x)


def log(g: N, x: N) -> N:
    return g / x


def sin(g: N, x: N) -> N:
    return g * elementary.cos(x)


def cos(g: N, x: N) -> N:
    return -g * elementary.sin(x)


def unchanged(g: N, *operands: N) -> N:
    return g


def negated(g: N, *operands: N) -> N:
    return -g


def times_residual(g: N, x: N, residual: N) -> N:
    return g * residual


def times_value(g: N, x: N, residual: N) -> N:
    return g * x


def of_dividend(g: N, x: N, residual: N) -> N:
    return g / residual


def of_divisor(g: N, x: N, residual: N) -> N:
    return -g * (x / residual / residual)


def unless_less(g: N, x: N, residual: N) -> N:
    """The gradient of max(x, residual) for x. A tie is shared equally."""
    return (x < residual).select(0.0, x.eq(residual).select(g * 0.5, g))


def unless_greater(g: N, x: N, residual: N) -> N:
    return unless_less(g, residual, x)


def if_selected(g: N, x: N, residual: N) -> N:
    return x.ne(0.0).select(g, 0.0)
